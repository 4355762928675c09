"""A checkpoint's weights, read without running code and matched to the model."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from sdk.errors import GuardError

NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net")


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
