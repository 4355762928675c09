"""The runtimes that run a bundle, and the choice between them."""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sdk.arrays import Array
from sdk.bundle import Bundle, guard_onnx
from sdk.errors import GuardError

PRECISIONS = {"openvino": ("fp32", "int8"), "onnx": ("fp32", "fp16", "int8"), "torchscript": ("fp32", "fp16")}
LIBRARIES = {"openvino": "openvino", "onnx": "onnxruntime", "torchscript": "torch"}  # fastest on a CPU first


@dataclass(frozen=True)
class Runtime:
    """How the caller asked for a bundle to be run."""

    backend: str = "auto"
    device: str = "auto"
    precision: str = "fp32"
    threads: int | None = None
    providers: Sequence[Any] | None = None
    cuda_graphs: bool = False


class Backend(Protocol):
    name: str
    device: str

    def adopt(self, array: Array) -> Array:
        """The same values as this backend's own kind of array, on its device."""

    def run(self, images: Array, logits: Array | None) -> Sequence[Array]:
        """Logits, twin logits and score for float32 N x C x H x W in [0, 1]. Given logits, skip the classifier."""


def variant(backend: str, precision: str) -> str:
    """The name of the calibration to use. Runtimes round int8 differently, so each has its own."""
    return f"int8-{backend}" if precision == "int8" else precision


def is_installed(backend: str) -> bool:
    return importlib.util.find_spec(LIBRARIES[backend]) is not None


def obstacle(bundle: Bundle, backend: str, runtime: Runtime) -> str | None:
    """Why `backend` cannot run this bundle as asked, or None if it can."""
    if not is_installed(backend):
        return f"{LIBRARIES[backend]} is not installed (install advguard[{backend.removesuffix('script')}])"
    if runtime.precision not in PRECISIONS[backend]:
        return f"it runs only {', '.join(PRECISIONS[backend])}"
    if runtime.providers is not None and backend != "onnx":
        return "providers are for the onnx backend"
    if runtime.cuda_graphs and backend != "torchscript":
        return "CUDA graphs are for the torchscript backend"
    if backend == "openvino" and runtime.device not in ("auto", "cpu"):
        return "it runs only on the CPU"
    if variant(backend, runtime.precision) not in bundle.manifest.calibration:
        return f"the bundle has no {runtime.precision} for it (`builder inspect` says why)"
    if backend != "torchscript" and guard_onnx(runtime.precision) not in bundle.manifest.files:
        return "the bundle has no ONNX graph (`builder inspect` says why)"
    return bundle.manifest.about["left_out"].get(backend)


def choose(bundle: Bundle, runtime: Runtime) -> list[str]:
    """The backends to try, best first."""
    if runtime.backend not in ("auto", *LIBRARIES):
        raise GuardError(f"Unknown backend {runtime.backend!r}. Choose auto, {', '.join(LIBRARIES)}.")
    if runtime.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
        raise GuardError(f"Unknown device {runtime.device!r}. Choose auto, cpu, cuda or cuda:N.")
    candidates = list(LIBRARIES) if runtime.backend == "auto" else [runtime.backend]
    obstacles = {backend: obstacle(bundle, backend, runtime) for backend in candidates}
    usable = [backend for backend, why in obstacles.items() if why is None]
    if not usable:
        reasons = "; ".join(f"{backend}: {why}" for backend, why in obstacles.items())
        raise GuardError(f"No backend can run this bundle in {runtime.precision}. {reasons}.")
    if "torchscript" in usable[1:] and _wants_cuda(runtime.device):
        return ["torchscript"]
    return usable


def start(bundle: Bundle, backend: str, runtime: Runtime) -> Backend:
    try:
        return importlib.import_module(f"sdk.backends.{backend}").Backend(bundle, runtime)
    except GuardError:
        raise
    except Exception as error:  # each runtime has its own exception types
        raise GuardError(f"The {backend} backend cannot start this bundle: {error}") from error


def _wants_cuda(device: str) -> bool:
    if device != "auto":
        return device != "cpu"
    import ctypes

    try:  # importing torch takes seconds, so ask it only where there is a driver
        ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
