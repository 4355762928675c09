"""The TorchScript backend, on a CPU or on CUDA."""

import contextlib
import functools
import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sdk.arrays import Array, to_tensor
from sdk.backends import Runtime
from sdk.backends.cuda_graphs import CudaGraphs
from sdk.bundle import GRAPH, WEIGHTS, Bundle
from sdk.errors import GuardError

_jit_lock = threading.RLock()  # neither concurrent loads nor warning filters are thread-safe


@contextlib.contextmanager
def using_jit() -> Iterator[None]:
    """Wraps our own torch.jit calls, each of which warns that TorchScript is deprecated."""
    with _jit_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def set_tensor(module: Any, name: str, value: Tensor) -> None:
    *path, leaf = name.split(".")
    setattr(functools.reduce(getattr, path, module), leaf, value)


def load_module(bundle: Bundle, device: str | torch.device) -> Any:
    """The unfrozen graph with its weights: images -> (logits, twin logits, score), with gradients to the images."""
    with using_jit():
        module = torch.jit.load(io.BytesIO(bundle.read(GRAPH)), map_location=device)
    for name, tensor in safetensors.torch.load(bundle.read(WEIGHTS)).items():
        layout = torch.channels_last if tensor.ndim == 4 and name.startswith("twin.") else torch.contiguous_format
        set_tensor(module, name, tensor.to(device, copy=True, memory_format=layout))
    return module.eval()


def resolve_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise GuardError(f"torch sees no CUDA device {name!r}. Use the device 'cpu', or install a CUDA build of torch.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@contextlib.contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """No gradients, and none of the host program's autocast, which would change the calibrated scores."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _optimised_for_cpu(classifier: Any, shape: tuple[int, int, int]) -> Any:
    """The optimised graph lacks some forms of operators, such as VGG's pooling, and fails only once it runs."""
    with contextlib.suppress(RuntimeError), inference(torch.device("cpu")), torch.jit.optimized_execution(False):
        optimised = torch.jit.optimize_for_inference(torch.jit.freeze(classifier))
        optimised(torch.zeros(1, *shape))
        return optimised
    return torch.jit.freeze(classifier)


class Backend:
    name = "torchscript"

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self._device = resolve_device(runtime.device)
        self.device = str(self._device)
        if runtime.threads is not None and runtime.threads != torch.get_num_threads():
            raise GuardError("torch has one thread count for the whole process. Set it with torch.set_num_threads.")
        if runtime.cuda_graphs and self._device.type != "cuda":
            raise GuardError("cuda_graphs=True needs a CUDA device.")
        self._dtype = torch.float16 if runtime.precision == "fp16" else torch.float32
        module = load_module(bundle, self._device)
        with using_jit():
            self._twin, self._fusion = torch.jit.freeze(module.twin), torch.jit.freeze(module.fusion)
            if self._device.type == "cpu" and runtime.precision == "fp32":
                self._classifier = _optimised_for_cpu(module.classifier, bundle.manifest.input.shape)
            else:
                self._classifier = torch.jit.freeze(module.classifier.to(self._dtype))
        self._graphs = None
        if runtime.cuda_graphs:
            with inference(self._device), torch.jit.optimized_execution(False):
                shape = bundle.manifest.input.shape
                self._graphs = CudaGraphs(self.classify, self._twin, self._fusion, shape, self._device)

    def adopt(self, array: Array) -> Tensor:
        tensor = to_tensor(array)
        if self._graphs is not None and not tensor.is_cuda:
            return tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def run(self, images: Tensor, logits: Tensor | None) -> Sequence[Tensor]:
        # The graphs are optimised at load. The profiling executor would stall on each new batch size to do it again.
        with inference(self._device), torch.jit.optimized_execution(False):
            if logits is None:
                if self._graphs is not None:
                    return self._graphs.run(images)
                logits = self.classify(images)
            twin_logits = self._twin(images)
            return logits, twin_logits, self._fusion(logits, twin_logits)

    def classify(self, images: Tensor) -> Tensor:
        return self._classifier(images.to(self._dtype)).float()
