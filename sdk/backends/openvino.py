"""The OpenVINO backend: the bundle's ONNX graphs on a CPU."""

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdk.arrays import to_numpy
from sdk.backends import Runtime
from sdk.bundle import DETECTOR_ONNX, Bundle, guard_onnx

# Importing openvino also imports its model converter, which reports the import to an analytics service.
# openvino carries on without a converter that cannot be imported.
_CONVERTER = "openvino.tools.ovc"
_converter_is_hidden = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
try:
    import openvino
finally:
    if _converter_is_hidden:
        del sys.modules[_CONVERTER]


class Backend:
    name, device = "openvino", "cpu"
    adopt = staticmethod(to_numpy)

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        # Without the precision hint, OpenVINO computes in bfloat16 where it can, and labels change.
        self._settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": runtime.threads or 0}
        self._settings["ENABLE_CPU_PINNING"] = False
        self._guard = self._compile(bundle.read(guard_onnx(runtime.precision)))
        self._detector_graph = bundle.read(DETECTOR_ONNX)
        self._lock = threading.Lock()  # a request serves one call at a time, on all its threads

    def run(self, images: np.ndarray, logits: np.ndarray | None) -> Sequence[np.ndarray]:
        with self._lock:
            if logits is None:
                return self._infer(self._guard, [images])
            return logits, *self._infer(self._detector, [images, logits])

    @functools.cached_property
    def _detector(self) -> Any:
        return self._compile(self._detector_graph)

    def _compile(self, graph: bytes) -> Any:
        core = openvino.Core()
        return core.compile_model(core.read_model(graph), "CPU", self._settings).create_infer_request()

    @staticmethod
    def _infer(request: Any, inputs: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        return request.infer(inputs, share_inputs=True).to_tuple()
