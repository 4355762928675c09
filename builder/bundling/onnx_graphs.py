"""The guard as ONNX: the classifier and the detector are exported once each, and joined."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from builder.bundling import export
from sdk.backends.graphs import Parts
from sdk.bundle import DETECTOR_ONNX, guard_onnx
from sdk.probes import OUTPUTS

OPSET = 18  # the oldest that the exporter writes; onnxruntime 1.18, as on JetPack 6, runs it


class _Detector(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts, self.training = Parts(None, parts.twin, parts.fusion), False

    def forward(self, images: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        return self.parts.judge(logits, self.parts.see(images))


class _PoolingAsProducts(TorchFunctionMode):
    """Adaptive pooling to a size that does not divide the input, as in VGG on small images, has no ONNX operator."""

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


def write_onnx(parts: Parts, example: Tensor, folder: Path) -> None:
    with torch.no_grad():
        logits = parts.classifier(example)
    classifier = _to_onnx(parts.classifier, {"images": example}, OUTPUTS[:1])
    detector = _to_onnx(_Detector(parts), {"images": example, "logits": logits}, OUTPUTS[1:])
    (folder / DETECTOR_ONNX).write_bytes(detector.SerializeToString())
    write_joined(classifier, "fp32", folder)


def write_joined(classifier: onnx.ModelProto, precision: str, folder: Path) -> None:
    """The classifier in that precision, followed by the folder's detector."""
    detector = onnx.load(folder / DETECTOR_ONNX)
    whole = onnx.compose.add_prefix(
        classifier, "classifier/", rename_inputs=False, rename_outputs=False, rename_value_infos=False
    )
    for field in ("node", "initializer", "value_info", "output"):
        getattr(whole.graph, field).extend(getattr(detector.graph, field))
    (folder / guard_onnx(precision)).write_bytes(whole.SerializeToString())


def classifier_of(whole: bytes) -> onnx.ModelProto:
    return onnx.utils.Extractor(onnx.load_from_string(whole)).extract_model(["images"], ["logits"])


def _to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: tuple[str, ...]) -> onnx.ModelProto:
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs), "opset_version": OPSET}
    with export.tracing(), _PoolingAsProducts():
        if export.is_scripted(module):  # only the old exporter takes TorchScript, and the two were removed together
            saved: Any = io.BytesIO()
            axes = {name: {0: "batch"} for name in (*inputs, *outputs)}
            traced = torch.jit.trace(module, tuple(inputs.values()), check_trace=False)
            torch.onnx.export(traced, tuple(inputs.values()), saved, dynamo=False, dynamic_axes=axes, **options)
            model = onnx.load_from_string(saved.getvalue())
        else:
            shapes = [{0: "batch"}] * len(inputs)
            program = torch.onnx.export(module, tuple(inputs.values()), dynamic_shapes=shapes, verbose=False, **options)
            assert program is not None
            model = program.model_proto
    graph = model.graph
    for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        for record in ("doc_string", "metadata_props"):  # paths and source lines from the machine that packs
            entry.ClearField(record)
    return model
