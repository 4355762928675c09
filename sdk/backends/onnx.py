"""The onnxruntime backend. It never imports torch."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdk.arrays import to_numpy
from sdk.backends import Runtime
from sdk.bundle import DETECTOR_ONNX, Bundle, guard_onnx
from sdk.errors import GuardError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read at import
import onnxruntime

ON_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


class Backend:
    name = "onnx"
    adopt = staticmethod(to_numpy)

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        kind, _, index = runtime.device.partition(":")
        on_cuda = [("CUDAExecutionProvider", {"device_id": int(index or 0)})]
        self._providers = runtime.providers or (on_cuda if kind == "cuda" else ["CPUExecutionProvider"])
        self._threads, graph = runtime.threads or 0, bundle.read(guard_onnx(runtime.precision))
        self._providers = [_with_engine_cache(provider, bundle, runtime.precision) for provider in self._providers]
        self._guard = self._session(graph)
        self._detector_graph = bundle.read(DETECTOR_ONNX)
        self.device = f"cuda:{index or 0}" if self._guard.get_providers()[0] in ON_CUDA else "cpu"

    def run(self, images: np.ndarray, logits: np.ndarray | None) -> Sequence[np.ndarray]:
        if logits is None:
            return self._guard.run(None, {"images": images})
        return logits, *self._detector.run(None, {"images": images, "logits": logits})

    @functools.cached_property
    def _detector(self) -> onnxruntime.InferenceSession:
        return self._session(self._detector_graph)

    def _session(self, graph: bytes) -> onnxruntime.InferenceSession:
        wanted = [provider if isinstance(provider, str) else provider[0] for provider in self._providers]
        _require(wanted, onnxruntime.get_available_providers())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 3
        # Spinning between calls would take the cores from the host program and from its other sessions.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(graph, options, providers=self._providers)
        _require(wanted, session.get_providers())  # onnxruntime falls back to the CPU silently
        session.disable_fallback()
        return session


def _with_engine_cache(provider: Any, bundle: Bundle, precision: str) -> Any:
    """TensorRT takes minutes to build an engine. Engines hold the weights, so their folder is private."""
    name, options = (provider, {}) if isinstance(provider, str) else provider
    if name != "TensorrtExecutionProvider" or any(key.startswith("trt_engine_cache") for key in options):
        return provider
    graph = bundle.manifest.files[guard_onnx(precision)]["sha256"]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "advguard", graph[:32])
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return name, {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder), **options}


def _require(wanted: list[str], available: list[str]) -> None:
    if missing := [name for name in wanted if name not in available]:
        raise GuardError(
            f"onnxruntime cannot use {', '.join(missing)}; it has {', '.join(available)}. "
            "CUDA and TensorRT need onnxruntime-gpu and a driver."
        )
