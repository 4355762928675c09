"""The OpenVINO backend: the bundle's ONNX graphs on a CPU."""

import functools
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdk.arrays import to_numpy
from sdk.backends import Runtime
from sdk.bundle import DETECTOR_ONNX, Bundle, guard_onnx
from sdk.errors import GuardError

# Importing openvino also imports its model converter, which reports the import to an analytics service.
# openvino carries on without a converter that cannot be imported.
_CONVERTER = "openvino.tools.ovc"
_converter_is_hidden = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
try:
    import openvino
finally:
    if _converter_is_hidden:
        del sys.modules[_CONVERTER]

_PROCESS = os.getpid()


def _refuse_after_fork() -> None:
    """A child has none of OpenVINO's worker threads, and would wait for them for ever."""
    if os.getpid() != _PROCESS:
        raise GuardError(
            "OpenVINO cannot run in a process forked from one that has used it. Load the guard after the fork, "
            "start workers with `spawn`, or use backend='onnx'."
        )


class _Graph:
    """Compiled on first use: once for single images, where fixed shapes are faster, and once for any batch."""

    def __init__(self, content: bytes, threads: int | None, in_bf16: bool = False) -> None:
        """`in_bf16` keeps only the classifier: the twin's texture would drown in its rounding."""
        _refuse_after_fork()
        self._core, self._content, self._in_bf16 = openvino.Core(), content, in_bf16
        # Without the precision hint, OpenVINO computes in bfloat16 where it can, and labels change.
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads or 0,
        }
        self._settings["ENABLE_CPU_PINNING"] = False
        self._requests: dict[bool, Any] = {}
        self._lock = threading.Lock()  # a request serves one call at a time, on all its threads

    @functools.cached_property
    def _model(self) -> Any:
        model, self._content = self._core.read_model(self._content), b""
        return openvino.Model(model.get_results()[:1], model.get_parameters()) if self._in_bf16 else model

    def _request(self, shapes: Sequence[tuple[int, ...]]) -> Any:
        is_single = shapes[0][0] == 1
        if is_single not in self._requests:
            model = self._model.clone()
            model.reshape({i: [1 if is_single else -1, *shape[1:]] for i, shape in enumerate(shapes)})
            self._requests[is_single] = self._core.compile_model(model, "CPU", self._settings).create_infer_request()
        return self._requests[is_single]

    def run(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        _refuse_after_fork()
        with self._lock:
            return self._request([array.shape for array in inputs]).infer(inputs, share_inputs=True).to_tuple()


class Backend:
    name, device = "openvino", "cpu"
    adopt = staticmethod(to_numpy)

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self._in_bf16 = runtime.precision == "bf16"
        if self._in_bf16 and not has_bf16():
            raise GuardError("This CPU has no bfloat16.")
        self.first_graph = _Graph(bundle.read(guard_onnx(runtime.precision)), runtime.threads, self._in_bf16)
        self._detector = _Graph(bundle.read(DETECTOR_ONNX), runtime.threads)

    def run(self, images: np.ndarray, logits: np.ndarray | None) -> Sequence[np.ndarray]:
        if logits is None and self._in_bf16:
            (logits,) = self.first_graph.run(images)
        return self.first_graph.run(images) if logits is None else (logits, *self._detector.run(images, logits))


def has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def rehearse(path: str, precision: str, *shape: str) -> None:
    """Compile and run a graph in both forms. `pack` calls this in a process that it can afford to lose."""
    graph = _Graph(Path(path).read_bytes(), None, precision == "bf16")
    for batch in (1, 2):
        graph.run(np.zeros((batch, *map(int, shape)), np.float32))
