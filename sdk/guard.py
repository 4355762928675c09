"""The guard: images in, labels and flags out."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sdk import backends, inputs, loading
from sdk.arrays import Array, is_tensor, namespace, to_float32, to_numpy, to_tensor
from sdk.backends.cascade import Cascade
from sdk.bundle import Bundle
from sdk.calibration import Calibration, p_values
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.outputs import given_logits
from sdk.scoring import energy
from sdk.verdict import NO_LABEL, TESTS, Verdict


class Guard:
    """Make one with `Guard.load` or `Guard.wrap`. One guard may serve many threads."""

    def __init__(
        self,
        backend: backends.Backend,
        contract: Contract,
        classes: Sequence[str],
        calibration: Calibration,
        precision: str = "fp32",
        bundle: Bundle | None = None,
        reload: Callable[[], "Guard"] | None = None,
    ) -> None:
        self.contract, self.classes, self.calibration, self.bundle = contract, list(classes), calibration, bundle
        self.backend, self.device, self.precision = backend.name, backend.device, precision
        self.threshold, self.false_alarm_rate = calibration.threshold, calibration.rate
        self.false_alarms_of, self.calibration_scores = calibration.of, calibration.scores
        self._backend, self._class_names, self._reload = backend, tuple(classes), reload
        self._scores_on_device = backend.adopt(calibration.counted)
        self._chunk_size = inputs.chunk_size(contract, backend.device)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Any = "auto",
        backend: str = "auto",
        precision: str = "auto",
        false_alarm_rate: float | None = None,
        public_key: Any = None,
        *,
        false_alarms_of: str | None = None,
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        cuda_graphs: bool | None = False,
    ) -> "Guard":
        """Verify a bundle and start it. With `public_key`, only a bundle signed with its private half is opened."""
        runtime = backends.Runtime(backend, str(device), precision, threads, providers, cuda_graphs)
        return _load(path, runtime, false_alarm_rate, false_alarms_of, public_key)

    @classmethod
    def wrap(
        cls,
        model: Callable[[Any], Any],
        holdout_images: Any,
        false_alarm_rate: float = 0.05,
        *,
        classes: Sequence[str] | None = None,
        channels_last: bool | None = None,
    ) -> "Guard":
        """A guard on the logits alone of a live classifier that takes N x C x H x W floats in [0, 1].

        It needs no training, and catches far less than a packed guard.
        """
        from sdk.wrap import calibrate_live

        backend, contract, class_count, scores = calibrate_live(
            model, holdout_images, false_alarm_rate, classes, channels_last
        )
        if classes is not None and len(classes) != class_count:
            raise GuardError(f"The classifier has {class_count} classes, but {len(classes)} names were given.")
        names = classes or [str(index) for index in range(class_count)]
        return cls(backend, contract, names, Calibration(scores, false_alarm_rate))

    def check(self, x: Any, logits: Any = None, *, channels_last: bool | None = None) -> Verdict:
        """Label and judge one image or a batch: tensors, arrays, PIL images, paths, or a list of them.

        With `logits`, the classifier's output for `x`, only the twin runs.
        """
        if logits is not None:
            logits = given_logits(logits, inputs.count(x, self.contract, channels_last), len(self.classes))
            logits = to_float32(self._backend.adopt(logits))
        parts, done = [], 0
        for chunk in inputs.chunks(x, self.contract, self._chunk_size, channels_last):
            parts.append(self._run(chunk, None if logits is None else logits[done : done + len(chunk)]))
            done += len(chunk)

        outputs, tensor = parts[0], inputs.first_tensor(x)
        if len(parts) > 1:
            outputs = [namespace(column[0]).concatenate(column) for column in zip(*parts, strict=True)]
        if tensor is None or not tensor.is_cuda:  # numpy is far quicker than torch on so few values
            outputs = [to_numpy(column) for column in outputs]
        columns = self._judge(*outputs)
        if tensor is not None:
            columns = [to_tensor(column).to(tensor.device) for column in columns]
        return Verdict(*columns, self._class_names, self.threshold)  # type: ignore[call-arg]

    @property
    def first_pass(self) -> str | None:
        """The low precision that `precision="auto"` runs first, if any."""
        return self._backend.precision if isinstance(self._backend, Cascade) else None

    @property
    def reruns(self) -> tuple[int, int]:
        """Of a guard with a first pass: how many images it ran in fp32, and how many in all."""
        return (self._backend.reruns, self._backend.images) if isinstance(self._backend, Cascade) else (0, 0)

    def pin_first_pass(self) -> "Guard":
        """For red teams: never skip the first pass after a run of reruns, as an attacker could arrange."""
        if isinstance(self._backend, Cascade):
            self._backend.may_skip = False
        return self

    def differentiable(self) -> Any:
        """A torch module for red teams: float N x C x H x W in [0, 1] -> (logits, twin_logits, score), in fp32."""
        if self.bundle is None:
            return self._backend.module  # type: ignore[attr-defined]
        if why := backends.obstacle(self.bundle, "torch", backends.Runtime()):
            raise GuardError(f"Gradients need a torch graph, but {why}.")
        from sdk.backends.graphs import Differentiable, load_parts

        return Differentiable(load_parts(self.bundle, self.device), self.bundle.manifest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A loaded guard pickles as its path and options, so each process loads and verifies its own copy."""
        return super().__reduce_ex__(protocol) if self._reload is None else (self._reload, ())

    def __repr__(self) -> str:
        precision = f"{self.first_pass} then fp32" if self.first_pass else self.precision.replace("auto", "fp32")
        return (
            f"Guard({len(self.classes)} classes, input {self.contract.shape}, {self.backend} {precision} on "
            f"{self.device}, false alarms <= {self.false_alarm_rate:g})"
        )

    def _run(self, chunk: Array, given: Array | None) -> list[Array]:
        """The arguments of `_judge`."""
        images, finite_input = self.contract.to_unit(self._backend.adopt(chunk))
        if len(images):
            logits, twin_logits, score, *tests = self._backend.run(images, given)
        else:
            logits = twin_logits = images.reshape(0, len(self.classes))
            has_tests = self.bundle is not None and self.bundle.manifest.format_version > 1
            score, tests = logits[:, 0], [images.reshape(0, len(TESTS) * has_tests)]
        if finite_input is None:
            finite_input = namespace(score).ones_like(score, dtype=bool)
        return [logits, twin_logits, score, finite_input, tests[0] if tests else logits[:, :0]]

    def _judge(self, logits: Array, twin_logits: Array, score: Array, finite_input: Array, tests: Array) -> list[Array]:
        """The verdict's columns, in order."""
        xp = namespace(score)
        usable = xp.isfinite(score) & xp.isfinite(logits).all(1) & xp.isfinite(tests).all(1) & finite_input
        score = xp.where(usable, score, math.inf)
        logits = xp.where(usable[:, None], logits, math.nan)
        label, twin_label = (xp.where(usable, values.argmax(1), NO_LABEL) for values in (logits, twin_logits))
        p_value = p_values(self._scores_on_device if is_tensor(score) else self.calibration.counted, score)
        return [label, score > self.threshold, score, p_value, logits, energy(logits), twin_label, finite_input, tests]


def _load(
    path: str | os.PathLike[str],
    runtime: backends.Runtime,
    rate: float | None,
    false_alarms_of: str | None,
    public_key: Any,
    expected: Bundle | None = None,
) -> Guard:
    if public_key is not None:
        from sdk.signing import public_key_pem

        public_key = public_key_pem(public_key)
    bundle = Bundle.open(path, public_key)
    manifest = bundle.manifest
    if expected is not None and manifest != expected.manifest:
        raise GuardError(f"The bundle at {bundle.folder} has changed since this guard was pickled. Load it again.")
    exact = replace(runtime, precision="fp32") if runtime.precision == "auto" else runtime
    backend = loading.first_that_works(bundle, exact)
    calibration = manifest.calibration_for(backends.variant(backend.name, exact.precision), rate, false_alarms_of)
    if why := backends.gpu_left_idle(bundle, backend, exact):
        warnings.warn(f"The guard runs on the CPU, though there is a GPU: {why}.", RuntimeWarning, stacklevel=3)
    if runtime.precision == "auto":
        backend = loading.behind_first_pass(bundle, backend, runtime, calibration.threshold)
    reload = functools.partial(_load, bundle.folder, runtime, rate, false_alarms_of, public_key, bundle)
    return Guard(backend, manifest.input, manifest.classes, calibration, runtime.precision, bundle, reload)
