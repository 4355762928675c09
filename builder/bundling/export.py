"""The guard's torch graphs. Neither holds weights: both take them from one safetensors file."""

import contextlib
import io
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sdk import backends
from sdk.backends.graphs import WEIGHT_NAMES, Parts, set_tensor, using_jit
from sdk.bundle import EXPORTED, TORCHSCRIPT, WEIGHTS
from sdk.errors import GuardError

Weights = dict[str, Tensor]

TRACING_ADVICE = (
    "Tracing fixes Python values, such as the batch size in len(x), and branches on data: use x.shape[0] and tensor "
    "operations instead."
)
CHATTY_LOGGERS = ("torch.export", "torch.onnx", "onnxscript", "onnx_ir")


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
def tracing() -> Iterator[None]:
    """The exporters' warnings are guesses. The comparison with the eager model that follows is the test."""
    levels = {logger: logger.level for logger in map(logging.getLogger, CHATTY_LOGGERS)}
    with using_jit(), torch.no_grad():
        warnings.simplefilter("ignore")
        for logger in levels:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def is_scripted(module: nn.Module) -> bool:
    return backends.is_installed("torchscript") and any(isinstance(m, torch.jit.ScriptModule) for m in module.modules())


def require_traceable(classifier: nn.Module, example: Tensor) -> None:
    """Fails before the training rather than after it."""
    try:
        if backends.is_installed("torchscript"):
            _trace(classifier, example)
        else:
            _export(classifier, [example])
    except Exception as error:  # the user's code may raise anything
        raise GuardError(f"The classifier cannot be traced: {reason(error)}. {TRACING_ADVICE}") from error


def write_torchscript(parts: Parts, example: Tensor, folder: Path) -> Weights:
    """Returns the weights that the graph needs."""
    if not backends.is_installed("torchscript"):
        raise GuardError(backends.NO_TORCHSCRIPT)
    module, graph = _trace(parts, example), io.BytesIO()
    weights = module.state_dict()
    for name in weights:
        set_tensor(module, name, torch.empty(0))
    with using_jit():
        torch.jit.save(module, graph)
    _write_stripped(graph, folder / TORCHSCRIPT)
    return weights


def write_exported(parts: Parts, example: Tensor, folder: Path) -> Weights:
    """One program for each part. Returns the weights that they need."""
    if is_scripted(parts):
        raise GuardError("torch.export takes no TorchScript classifier")
    with torch.no_grad():
        seen = [parts.classifier(example), *parts.twin(example)]
    needed: Weights = {}
    for name, inputs in (("classifier", [example]), ("twin", [example]), ("fusion", seen)):
        (program, weights), saved = _export(getattr(parts, name), inputs), io.BytesIO()
        weights = {f"{name}.{key}": value for key, value in weights.items()}
        with tracing():
            torch.export.save(program, saved, extra_files={WEIGHT_NAMES: json.dumps(list(weights))})
        _write_stripped(saved, folder / EXPORTED[name])
        needed |= weights
    return needed


def write_weights(weights: Weights, folder: Path) -> None:
    plain = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in weights.items()}
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(plain))


def reason(error: BaseException) -> str:
    """The first line of the first cause: the exporters wrap it in pages of advice."""
    while error.__cause__ is not None and not isinstance(error, GuardError):
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")


def _trace(module: nn.Module, example: Tensor) -> Any:
    """Traced, saved and reloaded, so that it shares nothing with `module`."""
    saved = io.BytesIO()
    with tracing():
        torch.jit.save(torch.jit.trace(module, example, check_trace=False, strict=False), saved)
        return torch.jit.load(io.BytesIO(saved.getvalue()))


def _export(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Any, Weights]:
    """A program of the module's weights and then its inputs, at any batch size; and those weights."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    weights = {name: value.detach().clone() for name, value in named}

    class OfWeights(nn.Module):
        def forward(self, values: list[Tensor], given: list[Tensor]) -> Any:
            state = dict(zip(weights, values, strict=True))
            return torch.func.functional_call(module, state, tuple(given), tie_weights=False)

    shapes = [None] * len(weights), [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    with tracing():
        program = torch.export.export(OfWeights(), (list(weights.values()), list(inputs)), dynamic_shapes=shapes)
    program.example_inputs = None  # they are the weights, and the user's images
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            for record in ("stack_trace", "from_node"):  # paths and addresses from the machine that packs
                node.meta.pop(record, None)
    return program, weights


def _write_stripped(archive: io.BytesIO, path: Path) -> None:
    """Without the debug records, which hold paths and source lines from the machine that packs."""
    with zipfile.ZipFile(archive) as full, zipfile.ZipFile(path, "w") as stripped:
        for name in full.namelist():
            if not name.endswith((".debug_pkl", "serialization_id")):
                stripped.writestr(zipfile.ZipInfo(name), full.read(name))
