"""From a `--model` SPEC and a checkpoint to a torch module."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sdk.backends.torchscript import using_jit
from sdk.errors import GuardError

SPEC_FORMS = "torchvision:NAME, timm:NAME, file.py:factory, package.module:factory, a TorchScript .pt or a .pt2"
NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net")


class Exported(nn.Module):
    """An exported program, which raises on `eval()` because its mode is fixed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.program = torch.export.load(path).module(check_guards=False)  # the guards pin the example's batch size

    def forward(self, images: Tensor) -> Any:
        return self.program(images)

    def train(self, mode: bool = True) -> "Exported":
        self.training = mode
        return self


def load_model(spec: str, weights: Path | None) -> nn.Module:
    origin, _, name = spec.rpartition(":")
    is_named = origin in ("torchvision", "timm")
    if origin == "torchvision" and weights is None:
        raise GuardError(f"{spec} is an architecture only. Pass its checkpoint with --weights.")
    try:
        if Path(spec).suffix in (".pt", ".pth", ".ts", ".jit", ".pt2") or Path(spec).is_file():
            model = _from_file(Path(spec))
        elif origin == "torchvision":
            model = importlib.import_module("torchvision").models.get_model(name)
        elif spec.startswith("timm:"):
            model = importlib.import_module("timm").create_model(spec.removeprefix("timm:"), pretrained=weights is None)
        elif origin:
            model = functools.reduce(getattr, name.split("."), _import(origin))()
        else:
            raise GuardError(f"Cannot read the model {spec!r}. The forms are {SPEC_FORMS}.")
    except GuardError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise GuardError(f"Cannot build the model {spec}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise GuardError(f"{spec} returned a {type(model).__name__}, not a torch.nn.Module.")
    if weights is not None:
        load_weights(model, weights, adapt_ends=is_named)
    return model


def load_weights(model: nn.Module, path: Path, adapt_ends: bool = False) -> None:
    """With `adapt_ends`, the input channels and the number of classes follow the checkpoint."""
    state, own = _unwrapped(read_checkpoint(path)), _unwrapped(model.state_dict())
    shared_prefix = next(iter(state)).partition(".")[0] + "."
    if not state.keys() & own.keys() and all(key.startswith(shared_prefix) for key in state):
        state = {key.removeprefix(shared_prefix): value for key, value in state.items()}  # as Lightning saves
    if adapt_ends:
        for key in state.keys() & own.keys():
            _adapt_end(model, key, own[key].shape, state[key].shape)
    full_names = dict(zip(own, model.state_dict(), strict=True))
    try:
        model.load_state_dict({full_names.get(key, key): value for key, value in state.items()})
    except RuntimeError as error:
        raise GuardError(
            f"{path} does not fit the model. If you changed the architecture, pass --model file.py:factory. "
            f"{' '.join(str(error).split())[:400]}"
        ) from error


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise GuardError(f"The weights file {path} does not exist.") from None
    except Exception as error:
        raise GuardError(
            f"Cannot read {path} as plain weights. It is damaged, or holds pickled objects, which could run code. "
            "Save it again with torch.save(model.state_dict(), ...)."
        ) from error
    while isinstance(content, Mapping) and (keys := [k for k in NESTING_KEYS if isinstance(content.get(k), Mapping)]):
        content = content[keys[0]]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise GuardError(f"{path} holds no state dict, neither on its own nor under {', '.join(NESTING_KEYS)}.")
    return dict(content)


def _unwrapped(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefixes that DataParallel and torch.compile add."""
    return {re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", "")): value for key, value in state.items()}


def _adapt_end(model: nn.Module, key: str, own: torch.Size, saved: torch.Size) -> None:
    takes_image = len(own) == 4 and own[1] == 3 and saved == (own[0], *saved[1:2], *own[2:])
    gives_classes = len(own) > 0 and own[0] == getattr(model, "num_classes", 1000) and saved[1:] == own[1:]
    if own != saved and (takes_image or gives_classes):
        owner, _, leaf = key.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(torch.empty(saved)))


def _from_file(path: Path) -> nn.Module:
    if not path.is_file():
        raise GuardError(f"The model file {path} does not exist.")
    if path.suffix == ".pt2":
        return Exported(path)
    try:
        with using_jit():
            return torch.jit.load(path, map_location="cpu")
    except RuntimeError as error:
        raise GuardError(
            f"{path} is not a TorchScript file. If it holds weights, pass it as --weights and name the architecture "
            f"with --model: {SPEC_FORMS}."
        ) from error


def _import(origin: str) -> Any:
    """The folder goes on sys.path, as for a script, so that the module can import its neighbours."""
    folder = str(Path(origin).resolve().parent if origin.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not origin.endswith(".py"):
        return importlib.import_module(origin)
    spec = importlib.util.spec_from_file_location(f"user_{Path(origin).stem}", origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
