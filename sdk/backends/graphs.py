"""The two loaders of a bundle's torch graph. Both give the same three parts, over the same weights."""

import contextlib
import functools
import io
import json
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sdk.backends import runs_torchscript
from sdk.backends.scripts import load_script
from sdk.bundle import EXPORTED, TORCHSCRIPT, WEIGHTS, Bundle
from sdk.manifest import Manifest

WEIGHT_NAMES = "weight_names.json"  # inside each exported program: its leading inputs

_loading = threading.RLock()  # neither concurrent loads nor warning filters are thread-safe


class Parts(nn.Module):
    """The whole scoring. The twin gives its logits and the image's strangeness, the fusion the score and the tests.

    A twin with a second trunk also gives its class scores. In format 1, each of the two gives only the first.
    """

    def __init__(self, classifier: Any, twin: Any, fusion: Any) -> None:
        super().__init__()
        self.classifier, self.twin, self.fusion, self.training = classifier, twin, fusion, False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits = self.classifier(images)
        return logits, *self.judge(logits, self.see(images))

    def see(self, images: Tensor) -> tuple[Tensor, ...]:
        return _several(self.twin(images))

    def judge(self, logits: Tensor, seen: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From what the twin saw to the twin's logits, the score and the tests."""
        return seen[0], *_several(self.fusion(logits, *seen))


class Differentiable(nn.Module):
    """What `Guard.differentiable` gives: one output from each part, and three from the whole."""

    def __init__(self, parts: Parts, manifest: Manifest) -> None:
        super().__init__()
        is_format_1, trunks = manifest.format_version == 1, len(manifest.about.twin_sides or [0])
        self.parts, self.classifier, self.training = parts, parts.classifier, False
        self.twin = parts.twin if is_format_1 else _TwinLogits(parts.twin)
        self.fusion = parts.fusion if is_format_1 else _ScoreOfLogits(parts.fusion, trunks)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.parts(images)[:3]


class _TwinLogits(nn.Module):
    def __init__(self, twin: nn.Module) -> None:
        super().__init__()
        self.twin = twin

    def forward(self, images: Tensor) -> Tensor:
        return self.twin(images)[0]


class _ScoreOfLogits(nn.Module):
    """Logits do not show how strange the image is, so it counts as familiar. Both trunks count as one."""

    def __init__(self, fusion: nn.Module, trunks: int) -> None:
        super().__init__()
        self.fusion, self._others = fusion, trunks - 1

    def forward(self, logits: Tensor, twin_logits: Tensor) -> Tensor:
        return self.fusion(logits, twin_logits, torch.zeros_like(logits[:, 0]), *[twin_logits] * self._others)[0]


def load_parts(bundle: Bundle, device: str | torch.device) -> Parts:
    """Unfrozen, with gradients to the images. TorchScript where both the bundle and torch have it."""
    weights = {}
    for name, tensor in safetensors.torch.load(bundle.read(WEIGHTS)).items():
        layout = torch.channels_last if tensor.ndim == 4 and name.startswith("twin.") else torch.contiguous_format
        weights[name] = tensor.to(device, copy=True, memory_format=layout)
    with _loading:
        if runs_torchscript(bundle):
            return _load_torchscript(bundle.read(TORCHSCRIPT), weights, device)
        return Parts(*(_Exported(bundle.read(name), weights, device) for name in EXPORTED.values()))


def _load_torchscript(graph: bytes, weights: dict[str, Tensor], device: str | torch.device) -> Parts:
    with using_jit():
        module = load_script(graph, device).eval()
    for name in module.state_dict():
        set_tensor(module, name, weights[name])
    return Parts(module.classifier, module.twin, module.fusion)


class _Exported(nn.Module):
    """A program of weights and then inputs. Its bare graph is called, which saves checking each weight each time."""

    def __init__(self, content: bytes, weights: dict[str, Tensor], device: str | torch.device) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        extras = {WEIGHT_NAMES: ""}
        program = move_to_device_pass(torch.export.load(io.BytesIO(content), extra_files=extras), str(device))
        program.graph_module.recompile()  # torch 2.11 moves the graph, but not the code made from it
        constants = [program.constants[spec.target] for spec in program.graph_signature.input_specs if spec.target]
        for index, tensor in enumerate(constants + [weights[name] for name in json.loads(extras[WEIGHT_NAMES])]):
            self.register_buffer(f"input{index}", tensor)
        self._graph: Callable[..., tuple[Tensor, ...]] = program.graph_module.forward
        self.training = False

    def forward(self, *inputs: Tensor) -> Any:
        leading = [tensor for _, tensor in self.named_buffers(recurse=False, remove_duplicate=False)]
        outputs = self._graph(*leading, *inputs)
        return outputs[0] if len(outputs) == 1 else outputs


@contextlib.contextmanager
def using_jit() -> Iterator[None]:
    """Wraps our own torch.jit calls, each of which warns that TorchScript is deprecated."""
    with _loading, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def set_tensor(module: Any, name: str, value: Tensor) -> None:
    *path, leaf = name.split(".")
    setattr(functools.reduce(getattr, path, module), leaf, value)


def _several(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
