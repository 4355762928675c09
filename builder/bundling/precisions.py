"""fp16 and int8 forms of the ONNX graph. The twin and the fusion head stay in fp32."""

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
from onnxruntime.transformers.onnx_model import OnnxModel

from builder.bundling.onnx_graphs import classifier_of, write_joined
from builder.bundling.rounding import round_weights
from sdk.bundle import guard_onnx


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._batches = iter(np.array_split(images, max(len(images) // 4, 1)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return None if (batch := next(self._batches, None)) is None else {"images": batch}


def write_reduced(precision: str, folder: Path, images: np.ndarray) -> None:
    """`images`, floats in [0, 1], set the ranges of int8 activations."""
    classifier = classifier_of((folder / guard_onnx("fp32")).read_bytes())
    with _quiet():
        reduced = _to_fp16(classifier) if precision == "fp16" else _to_int8(classifier, images, folder)
    write_joined(reduced, precision, folder)


def _to_fp16(classifier: onnx.ModelProto) -> onnx.ModelProto:
    half = OnnxModel(convert_float_to_float16(classifier, keep_io_types=True))
    half.topological_sort(is_deterministic=True)  # the converter puts its casts last
    return half.model


def _to_int8(classifier: onnx.ModelProto, images: np.ndarray, folder: Path) -> onnx.ModelProto:
    """The last layer stays in fp32: logits in 256 steps would blur the margins that the fusion head reads.

    Weights get seven bits, so that their products cannot saturate on a CPU without VNNI.
    """
    last = [node.name for node in classifier.graph.node if node.op_type in ("Gemm", "MatMul")][-1:]
    round_weights(classifier, images)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        onnx.save(classifier, path := Path(scratch, "fp32.onnx"))
        quantization.quantize_static(
            path,
            quantised := Path(scratch, "int8.onnx"),
            _Batches(images),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=last,
        )
        return onnx.load(quantised)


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
