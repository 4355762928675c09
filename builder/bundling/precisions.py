"""fp16 and int8 forms of the ONNX graph. The energy branch and the fusion head stay in fp32."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from sdk.bundle import guard_onnx

KEPT_IN_FP32 = ("BatchNormalization", "LayerNormalization", "Softmax")  # these have no fast, accurate int8 form


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._batches = iter(np.array_split(images, max(len(images) // 4, 1)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return None if (batch := next(self._batches, None)) is None else {"images": batch}


def write_reduced(precision: str, folder: Path, images: np.ndarray) -> None:
    """`images`, floats in [0, 1], set the ranges of int8 activations."""
    model, path = onnx.load(folder / guard_onnx("fp32")), folder / guard_onnx(precision)
    classifier = _ancestors(model, "logits")
    with _quiet():
        if precision == "fp16":
            others = [node.name for node in model.graph.node if node.name not in classifier]
            half = convert_float_to_float16(model, keep_io_types=True, node_block_list=others)
            path.write_bytes(half.SerializeToString())
            return
        # The last layer stays in fp32: logits in 256 steps would blur the margins that the fusion head reads.
        skipped = {node.name for node in model.graph.node if node.op_type in KEPT_IN_FP32}
        last = [
            node.name for node in model.graph.node if node.name in classifier and node.op_type in ("Gemm", "MatMul")
        ]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            onnx.save(model, Path(scratch, "fp32.onnx"))
            quantization.quantize_static(
                Path(scratch, "fp32.onnx"),
                path,
                _Batches(images),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=sorted(classifier - skipped - set(last[-1:])),
            )


def _ancestors(model: onnx.ModelProto, output: str) -> set[str]:
    """The names of the nodes that `output` depends on."""
    needed, names = {output}, set()
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            names.add(node.name)
            needed.update(node.input)
    return names


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converters log advice to the root logger, which installs a handler there unless it has one."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(handler)
