"""The torch backend, on a CPU or on CUDA."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdk.arrays import Array, to_tensor
from sdk.backends import Runtime, is_installed, runs_torchscript
from sdk.backends.cuda_graphs import CudaGraphs
from sdk.backends.graphs import Parts, load_parts, using_jit
from sdk.bundle import Bundle
from sdk.errors import GuardError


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


def unprofiled() -> contextlib.AbstractContextManager[Any]:
    """TorchScript's profiling executor would stall on each new batch size, to optimise the graph again."""
    return torch.jit.optimized_execution(False) if is_installed("torchscript") else contextlib.nullcontext()


def _freeze(module: Any) -> Any:
    with using_jit(), torch.jit.optimized_execution(True):  # without it, freezing leaves calls that cannot run
        return torch.jit.freeze(module)


class _OptimisedForCpu:
    """The optimised graph lacks some forms of operators, such as VGG's pooling. The first probe shows it."""

    def __init__(self, classifier: Any) -> None:
        with using_jit():
            self._plain, self._graph = classifier, torch.jit.optimize_for_inference(_freeze(classifier))

    def __call__(self, images: Tensor) -> Tensor:
        if self._plain is not None:
            plain, self._plain = self._plain, None
            with contextlib.suppress(RuntimeError):
                return self._graph(images)
            self._graph = _freeze(plain)
        return self._graph(images)


class Backend:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.name = "torchscript" if runs_torchscript(bundle) and runtime.backend != "torch" else "torch"
        self._device = resolve_device(runtime.device)
        self.device = str(self._device)
        if self._device.type == "cpu" and runtime.threads not in (None, torch.get_num_threads()):
            raise GuardError("torch has one thread count for the whole process. Set it with torch.set_num_threads.")
        if runtime.cuda_graphs and self._device.type != "cuda":
            raise GuardError("cuda_graphs=True needs a CUDA device.")
        self._dtype = torch.float16 if runtime.precision == "fp16" else torch.float32
        self._parts, self._graphs = load_parts(bundle, self._device), None
        self._parts.classifier.to(self._dtype)
        shape = bundle.manifest.input.shape
        if self._device.type == "cuda":
            self._prefer_channels_last(torch.zeros(2, *shape, device=self._device))
        if runs_torchscript(bundle):
            prepare = _OptimisedForCpu if (self._device.type, runtime.precision) == ("cpu", "fp32") else _freeze
            self._parts = Parts(prepare(self._parts.classifier), _freeze(self._parts.twin), _freeze(self._parts.fusion))
        if self._device.type == "cuda" and runtime.cuda_graphs is not False:
            optional = contextlib.nullcontext() if runtime.cuda_graphs else contextlib.suppress(RuntimeError)
            with optional, inference(self._device), unprofiled():
                self._graphs = CudaGraphs(self.classify, self._parts.see, self._parts.judge, shape, self._device)

    def _prefer_channels_last(self, example: Tensor) -> None:
        """cuDNN otherwise changes the layout around each convolution. A model that calls view() may not allow it."""
        try:
            with inference(self._device), unprofiled():
                self._parts.classifier.to(memory_format=torch.channels_last)
                self.classify(example)
        except RuntimeError:
            self._parts.classifier.to(memory_format=torch.contiguous_format)

    def adopt(self, array: Array) -> Tensor:
        tensor = to_tensor(array)
        if self._graphs is not None and not tensor.is_cuda:
            return tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def run(self, images: Tensor, logits: Tensor | None) -> Sequence[Tensor]:
        with inference(self._device), unprofiled():
            if logits is None:
                if self._graphs is not None:
                    return self._graphs.run(images)
                logits = self.classify(images)
            return logits, *self._parts.judge(logits, self._parts.see(images))

    def classify(self, images: Tensor) -> Tensor:
        return self._parts.classifier(images.to(self._dtype)).float()
