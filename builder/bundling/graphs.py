"""Writes each graph that this torch and this classifier allow, and keeps those that equal the eager model."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from builder.bundling import export, onnx_graphs, seal
from sdk import backends, parity
from sdk.backends.graphs import Parts
from sdk.bundle import DETECTOR_ONNX, EXPORTED, TORCHSCRIPT, Bundle, guard_onnx
from sdk.errors import GuardError
from sdk.manifest import Manifest

PARITY_BATCHES = (1, 3, 8)  # none is the size that the graphs are traced at
FILES = {
    "TorchScript": [TORCHSCRIPT],
    "torch.export": list(EXPORTED.values()),
    "onnx": [guard_onnx("fp32"), DETECTOR_ONNX],
}


def write_graphs(parts: Parts, sample: Tensor, manifest: Manifest, folder: Path) -> dict[str, str]:
    """Returns what was left out, and why. A bundle needs one of the two torch graphs."""
    left_out: dict[str, str] = {}
    weights: export.Weights = {}
    for graph, write in (("TorchScript", export.write_torchscript), ("torch.export", export.write_exported)):
        with _optional(graph, folder, left_out):
            weights |= write(parts, sample[:2], folder)
            export.write_weights(weights, folder)
            bundle = seal.open_unsealed(folder, manifest)
            hidden = [TORCHSCRIPT] * (graph != "TorchScript")  # the loader would prefer it
            check_parity(parts, sample, _without(bundle, hidden), "torch")
    if len(left_out) == 2:
        reasons = "; ".join(f"{graph}: {why}" for graph, why in left_out.items())
        raise GuardError(f"The classifier has no torch graph. {reasons}. {export.TRACING_ADVICE}")

    with _optional("onnx", folder, left_out):
        onnx_graphs.write_onnx(parts, sample[:2], folder)
        check_parity(parts, sample, bundle := seal.open_unsealed(folder, manifest), "onnx")
    if "onnx" not in left_out and backends.is_installed("openvino"):
        with seal.leaving_out("openvino", left_out):
            seal.require_openvino_survives(folder, "fp32", manifest.input)
            check_parity(parts, sample, bundle, "openvino")
    return left_out


@torch.no_grad()
def check_parity(parts: Parts, sample: Tensor, bundle: Bundle, name: str) -> None:
    backend = backends.start(bundle, name, backends.Runtime(name, "cpu"))
    for size in PARITY_BATCHES:
        expected = parts(images := sample[-size:])
        for given in (None, backend.adopt(expected[0])):
            with backends.blaming(name):
                found = backend.run(backend.adopt(images), given)
            if any(parity.excess(*pair, "export") for pair in zip(found, expected, strict=True)):
                raise GuardError(f"it differs from the eager model at batch {size}")


@contextlib.contextmanager
def _optional(graph: str, folder: Path, left_out: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):  # no fault of the model's
        raise
    except Exception as error:  # the exporters raise many types
        left_out[graph] = export.reason(error)
        for name in FILES[graph]:
            (folder / name).unlink(missing_ok=True)


def _without(bundle: Bundle, names: Iterable[str]) -> Bundle:
    files = {name: entry for name, entry in bundle.manifest.files.items() if name not in names}
    return replace(bundle, manifest=replace(bundle.manifest, files=files))
