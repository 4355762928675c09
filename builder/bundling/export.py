"""The guarded model as files: a weightless TorchScript graph, safetensors weights, and ONNX."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from builder.networks.guarded import Detector, Guarded
from sdk.backends.torchscript import set_tensor, using_jit
from sdk.bundle import DETECTOR_ONNX, GRAPH, WEIGHTS, guard_onnx
from sdk.errors import GuardError
from sdk.probes import OUTPUTS

OPSET = 17


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """torch's fused attention path has no gradient and no ONNX form."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The tracer's warnings are guesses. The comparison with the eager model that follows the export is the test."""
    with using_jit(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


class _PoolingAsProducts(TorchFunctionMode):
    """The exporter refuses adaptive pooling to a size that does not divide the input, as in VGG on small images."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.adaptive_avg_pool2d:
            return func(*args, **kwargs or {})
        maps, wanted = args
        sides = [int(side) for side in maps.shape[-2:]]
        sizes = [int(size or side) for size, side in zip(np.broadcast_to(wanted, 2), sides, strict=True)]
        if sizes == [1, 1]:
            return func(*args)
        rows, columns = (torch.from_numpy(_averaging(side, size)) for side, size in zip(sides, sizes, strict=True))
        return rows @ maps @ columns.T


def _averaging(side: int, size: int) -> np.ndarray:
    """size x side: each row averages one window of adaptive pooling."""
    window, position = np.arange(size)[:, None], np.arange(side)
    inside = (position >= window * side // size) & (position * size < (window + 1) * side)
    return (inside / inside.sum(1, keepdims=True)).astype(np.float32)


def trace(module: nn.Module, example: Tensor) -> torch.jit.ScriptModule:
    """Traced, saved and reloaded, so that it shares nothing with `module`."""
    saved = io.BytesIO()
    try:
        with _tracing():
            torch.jit.save(torch.jit.trace(module, example, check_trace=False, strict=False), saved)
            return torch.jit.load(io.BytesIO(saved.getvalue()))
    except Exception as error:
        raise GuardError(f"The classifier cannot be traced to TorchScript: {first_line(error)}") from error


def write_torchscript(guarded: Guarded, example: Tensor, folder: Path) -> None:
    module, graph = trace(guarded, example), io.BytesIO()
    weights = {name: value.clone(memory_format=torch.contiguous_format) for name, value in module.state_dict().items()}
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
    for name in weights:
        set_tensor(module, name, torch.empty(0))
    with using_jit():
        torch.jit.save(module, graph)
    # The debug records hold paths and source lines from the machine that packed.
    with zipfile.ZipFile(graph) as full, zipfile.ZipFile(folder / GRAPH, "w") as stripped:
        for name in full.namelist():
            if not name.endswith((".debug_pkl", "serialization_id")):
                stripped.writestr(zipfile.ZipInfo(name), full.read(name))


def write_onnx(guarded: Guarded, example: Tensor, folder: Path) -> None:
    with torch.no_grad():
        logits = guarded.classifier(example)
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in guarded.modules())
    whole = trace(guarded, example) if is_scripted else guarded
    _to_onnx(whole, {"images": example}, OUTPUTS, folder / guard_onnx("fp32"))
    detector = Detector(guarded.twin, guarded.fusion)
    _to_onnx(detector, {"images": example, "logits": logits}, OUTPUTS[1:], folder / DETECTOR_ONNX)


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def _to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: tuple[str, ...], path: Path) -> None:
    graph = io.BytesIO()
    with _tracing(), _PoolingAsProducts():
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            graph,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
            opset_version=OPSET,
            dynamo=False,  # the only exporter that takes TorchScript
        )
    model = onnx.load_from_string(graph.getvalue())
    for node in model.graph.node:
        node.ClearField("doc_string")
    path.write_bytes(model.SerializeToString())
