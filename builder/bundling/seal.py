"""Seals a folder of graphs: each precision is calibrated on its own outputs, through the backend that will run it."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch.nn import functional as F

import sdk
from builder.images.image_set import ImageSet
from builder.judging import Judged
from sdk import Guard, backends, probes
from sdk.bands import Bands
from sdk.bundle import PROBES, SIGNATURE, Bundle, describe, guard_onnx
from sdk.calibration import Calibration
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.manifest import MANIFEST, About, Manifest

PROBE_COUNT = 2


def open_unsealed(folder: Path, manifest: Manifest) -> Bundle:
    """The folder's present files as a bundle, for use before the manifest is written."""
    entries = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            entries[path.name] = describe(file)
    return Bundle(folder, replace(manifest, files=entries))


def start_variants(bundle: Bundle, device: str, left_out: dict[str, str]) -> Iterator[tuple[str, backends.Backend]]:
    """Each variant in the manifest, fp32 first, on the backend that this machine would choose for it.

    A reduced precision that cannot run here goes into `left_out`, with the reason.
    """
    manifest, contract = bundle.manifest, bundle.manifest.input
    variants: dict[str, list[float]] = {name: [] for name in (*manifest.calibration, *manifest.bands)}
    bundle = replace(bundle, manifest=replace(manifest, calibration=variants))
    for variant in variants:
        precision, _, only = variant.partition("-")
        runtime = backends.Runtime(only or "auto", "cpu" if only else device, precision)
        with leaving_out(variant, left_out):
            backend = backends.start(bundle, name := backends.choose(bundle, runtime)[0], runtime)
            if only == "openvino":  # it compiles at the first run
                require_openvino_survives(bundle.folder, precision, contract)
            with backends.blaming(name):
                probes.probe_outputs(backend, np.zeros((1, *contract.shape), np.uint8))
            yield variant, backend


def uncalibrated(backend: backends.Backend, manifest: Manifest) -> Guard:
    """For its labels and scores; its flags mean nothing."""
    return Guard(backend, manifest.input, manifest.classes, Calibration([0.0], 0.99))


@contextlib.contextmanager
def leaving_out(name: str, left_out: dict[str, str]) -> Iterator[None]:
    """A bundle can do without anything but fp32."""
    try:
        yield
    except GuardError as error:
        if name == "fp32":
            raise
        left_out[name] = str(error)


def require_openvino_survives(folder: Path, precision: str, contract: Contract) -> None:
    """OpenVINO's compiler crashes its process on some valid graphs, so each is first tried in a process of its own."""
    trial = "import sys; from sdk.backends.openvino import rehearse; rehearse(*sys.argv[1:])"
    graph = folder / guard_onnx(precision)
    command = [sys.executable, "-c", trial, str(graph), precision, *map(str, contract.shape)]
    if status := subprocess.run(command, capture_output=True, cwd=Path(sdk.__file__).parents[1]).returncode:
        raise GuardError(f"OpenVINO fails on {graph.name} (exit status {status})")


def make_probes(backend: backends.Backend, contract: Contract) -> np.ndarray:
    """Smooth random images. The score jumps where the top two logits swap, so the most clear-cut are kept."""
    coarse = torch.rand(8, contract.channels, 6, 6, generator=torch.Generator().manual_seed(0))
    brightness = torch.linspace(80, 255, 8).view(-1, 1, 1, 1)
    images = (F.interpolate(coarse, contract.shape[1:], mode="bilinear") * brightness).byte().numpy()
    ranked = np.sort(probes.probe_outputs(backend, images)["logits"], 1)
    return images[np.argsort(ranked[:, -2] - ranked[:, -1])[:PROBE_COUNT]]


class Sealer:
    """Collects each variant's calibration and probe outputs, then writes the manifest."""

    def __init__(self, manifest: Manifest, images: ImageSet, is_labelled: bool) -> None:
        """`images` are the calibration images."""
        self.manifest = replace(manifest, calibration={}, calibration_correct={}, bands={})
        self._images, self._is_labelled = images, is_labelled
        self._probes: dict[str, np.ndarray] = {}

    def calibration(self, clean: Judged) -> Calibration:
        """From one variant's verdicts on the calibration images."""
        copies, right = self._images.copies, clean.label == self._images.classes
        correct = representative(clean.score[right], copies[right]) if self._is_labelled else None
        rate, of = self.manifest.false_alarm_rate, self.manifest.false_alarms_of
        return Calibration(representative(clean.score, copies), rate, correct, of)

    def add(self, variant: str, backend: backends.Backend, clean: Judged) -> None:
        if not np.isfinite(clean.score).all():
            raise GuardError(f"Some clean images get no finite score in {variant}. Check the weights and --range.")
        self._add_probes(variant, backend)
        calibration = self.calibration(clean)
        self.manifest.calibration[variant] = calibration.scores.tolist()
        if calibration.correct is not None and self.manifest.format_version > 1:
            self.manifest.calibration_correct[variant] = calibration.correct.tolist()

    def add_first_pass(self, variant: str, backend: backends.Backend, bands: Bands) -> None:
        self._add_probes(variant, backend)
        self.manifest.bands[variant] = bands

    def _add_probes(self, variant: str, backend: backends.Backend) -> None:
        if not self._probes:
            self._probes["images"] = make_probes(backend, self.manifest.input)
        outputs = probes.probe_outputs(backend, self._probes["images"])
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise GuardError(f"The classifier overflows on synthetic images in {variant}.")
        self._probes |= {f"{variant}.{name}": np.ascontiguousarray(values) for name, values in outputs.items()}

    def seal(self, folder: Path, about: About, signing_key: Ed25519PrivateKey | None) -> None:
        precisions = {variant.partition("-")[0] for variant in (*self.manifest.calibration, *self.manifest.bands)}
        for graph in list(folder.glob("guard-*.onnx")):
            if graph.stem.removeprefix("guard-") not in precisions:
                graph.unlink()
        (folder / PROBES).write_bytes(safetensors.numpy.save(self._probes))
        text = open_unsealed(folder, replace(self.manifest, about=about)).manifest.to_bytes()
        (folder / MANIFEST).write_bytes(text)
        if signing_key is not None:
            (folder / SIGNATURE).write_bytes(signing_key.sign(text))


def representative(scores: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """One sorted score for each distinct image, such that the promise holds whether or not repeats recur in use.

    Each is the higher of two at its rank: with every image counted once, and with it counted as often as it came.
    """
    once, with_repeats = np.sort(scores), np.sort(scores.repeat(copies))
    ranks = -(-np.arange(1, len(once) + 1) * len(with_repeats) // max(len(once), 1))
    return np.maximum(once, with_repeats[ranks - 1])
