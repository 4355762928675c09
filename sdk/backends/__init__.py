"""The runtimes that run a bundle, and the choice between them."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sdk.arrays import Array
from sdk.bands import COST
from sdk.bundle import EXPORTED, TORCHSCRIPT, Bundle, guard_onnx
from sdk.errors import GuardError

PRECISIONS = {  # fastest on a CPU first
    "openvino": ("fp32", "bf16", "int8"),
    "onnx": ("fp32", "fp16", "int8"),
    "torchscript": ("fp32", "fp16"),
    "torch": ("fp32", "fp16"),
}
LIBRARIES = {"openvino": "openvino", "onnx": "onnxruntime", "torchscript": "torch", "torch": "torch"}
OLDEST_FOR_EXPORT = (2, 11)  # the oldest torch that the builder takes
NO_TORCHSCRIPT = "this torch has no TorchScript (install advguard[torchscript])"


@dataclass(frozen=True)
class Runtime:
    """How the caller asked for a bundle to be run."""

    backend: str = "auto"
    device: str = "auto"
    precision: str = "fp32"
    threads: int | None = None
    providers: Sequence[Any] | None = None
    cuda_graphs: bool | None = False  # None: wherever they can be captured


class Backend(Protocol):
    name: str
    device: str

    def adopt(self, array: Array) -> Array:
        """The same values as this backend's own kind of array, on its device."""

    def run(self, images: Array, logits: Array | None) -> Sequence[Array]:
        """Logits, twin logits, score and, from format 2 on, the tests' scores, for float32 N x C x H x W in [0, 1].

        Given logits, it skips the classifier.
        """


def variant(backend: str, precision: str) -> str:
    """The name of the calibration to use. Runtimes round int8 and bf16 differently, so each has its own."""
    return f"{precision}-{backend}" if precision in ("int8", "bf16") else precision


def first_passes(bundle: Bundle, backend: Backend) -> list[str]:
    """The low precisions that save time on this backend's device, the cheapest with its reruns first."""
    bands = {
        precision: bundle.manifest.bands[variant(backend.name, precision)]
        for precision in PRECISIONS[backend.name]
        if variant(backend.name, precision) in bundle.manifest.bands
        and (precision == "fp16") == (backend.device != "cpu")
    }
    return sorted(bands, key=lambda precision: COST[precision] + bands[precision].reruns)


@functools.cache
def is_installed(backend: str) -> bool:
    if importlib.util.find_spec(LIBRARIES[backend]) is None:
        return False
    return backend != "torchscript" or _torch_release() < (2, 16)


def runs_torchscript(bundle: Bundle) -> bool:
    return TORCHSCRIPT in bundle.manifest.files and is_installed("torchscript")


def obstacle(bundle: Bundle, backend: str, runtime: Runtime) -> str | None:
    """Why `backend` cannot run this bundle as asked, or None if it can."""
    library = LIBRARIES[backend]
    if importlib.util.find_spec(library) is None:
        return f"{library} is not installed (install advguard[{backend}])"
    if runtime.precision not in PRECISIONS[backend]:
        return f"it runs only {', '.join(PRECISIONS[backend])}"
    if runtime.providers is not None and backend != "onnx":
        return "providers are for the onnx backend"
    if runtime.cuda_graphs and library != "torch":
        return "CUDA graphs are for the torch backend"
    if backend == "openvino" and runtime.device not in ("auto", "cpu"):
        return "it runs only on the CPU"
    if variant(backend, runtime.precision) not in bundle.manifest.calibration:
        return f"the bundle has no {runtime.precision} for it (`builder inspect` says why)"
    if library == "torch":
        return _torch_obstacle(bundle, backend)
    if guard_onnx(runtime.precision) not in bundle.manifest.files:
        return "the bundle has no ONNX graph (`builder inspect` says why)"
    return bundle.manifest.about.left_out.get(backend)


def _torch_obstacle(bundle: Bundle, backend: str) -> str | None:
    can_export = backend == "torch" and EXPORTED["classifier"] in bundle.manifest.files
    if runs_torchscript(bundle) or (can_export and _torch_release() >= OLDEST_FOR_EXPORT):
        return None
    if is_installed("torchscript"):
        return "the bundle has no TorchScript graph (pack it with advguard[torchscript])"
    return NO_TORCHSCRIPT


@functools.cache
def _torch_release() -> tuple[int, ...]:
    """From the package's record, as importing torch takes seconds."""
    return tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def choose(bundle: Bundle, runtime: Runtime) -> list[str]:
    """The backends to try, best first."""
    if runtime.backend not in ("auto", *LIBRARIES):
        raise GuardError(f"Unknown backend {runtime.backend!r}. Choose auto, {', '.join(LIBRARIES)}.")
    if runtime.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
        raise GuardError(f"Unknown device {runtime.device!r}. Choose auto, cpu, cuda or cuda:N.")
    if runtime.backend != "auto":
        if why := obstacle(bundle, runtime.backend, runtime):
            raise GuardError(f"The {runtime.backend} backend cannot run this bundle: {why}.")
        return [runtime.backend]
    if not (names := usable(bundle, runtime)):
        reasons = "; ".join(f"{name}: {obstacle(bundle, name, runtime)}" for name in ("openvino", "onnx", "torch"))
        raise GuardError(f"No backend can run this bundle in {runtime.precision}. {reasons}.")
    return names[-1:] if LIBRARIES[names[-1]] == "torch" and _wants_cuda(runtime.device) else names


def usable(bundle: Bundle, runtime: Runtime) -> list[str]:
    """One backend for each library that can run the bundle, fastest on a CPU first."""
    names = [name for name in LIBRARIES if obstacle(bundle, name, runtime) is None]
    return [name for name in names if name != "torch" or "torchscript" not in names]


def gpu_left_idle(bundle: Bundle, backend: Backend, runtime: Runtime) -> str | None:
    """Why, if the choice was left to us and fell on the CPU beside a GPU."""
    is_ours = (runtime.backend, runtime.device, runtime.providers) == ("auto", "auto", None)
    if not is_ours or backend.device != "cpu" or not _has_gpu():
        return None
    return obstacle(bundle, "torch", runtime) or "this build of torch cannot use it"


def start(bundle: Bundle, backend: str, runtime: Runtime) -> Backend:
    with blaming(backend):
        module = importlib.import_module(f"sdk.backends.{backend.removesuffix('script')}")
        return module.Backend(bundle, runtime)


@contextlib.contextmanager
def blaming(backend: str) -> Iterator[None]:
    """Each runtime has its own exception types, which become ours."""
    try:
        yield
    except GuardError:
        raise
    except Exception as error:
        raise GuardError(f"The {backend} backend cannot run this bundle: {error}") from error


def _wants_cuda(device: str) -> bool:
    if device != "auto":
        return device != "cpu"
    return _has_gpu() and importlib.import_module("torch").cuda.is_available()


def _has_gpu() -> bool:
    """Asks the driver, as importing torch takes seconds."""
    try:
        return ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
