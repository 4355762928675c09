"""Moves all of a classifier to a device. `Module.to` leaves plain attributes and the constants of graphs behind."""

import io
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from sdk import backends
from sdk.backends.graphs import using_jit
from sdk.backends.scripts import load_script


class Exported(nn.Module):
    """An exported program, which raises on `eval()` because its mode is fixed."""

    def __init__(self, archive: bytes, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.archive, program = archive, move_to_device_pass(torch.export.load(io.BytesIO(archive)), str(device))
        self.program = program.module(check_guards=False)  # the guards pin the example's batch size

    def forward(self, images: Tensor) -> Any:
        return self.program(images)

    def train(self, mode: bool = True) -> "Exported":
        self.training = mode
        return self


def place(module: Any, device: torch.device) -> Any:
    """In place where that is possible; use what is returned."""
    if isinstance(module, Exported):
        moved = Exported(module.archive, device).requires_grad_(False)
        moved.load_state_dict(module.state_dict(), strict=False)  # a copy lists its constants too
        return moved.eval()
    if backends.is_installed("torchscript") and isinstance(module, torch.jit.ScriptModule):
        with using_jit():
            torch.jit.save(module, saved := io.BytesIO())
            return load_script(saved.getvalue(), device)
    for name, child in list(module.named_children()):
        setattr(module, name, place(child, device))
    for name, value in list(vars(module).items()):
        if not name.startswith("_") or isinstance(value, Tensor):
            vars(module)[name] = _moved(value, device)
    return module.to(device)


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else device if isinstance(value, torch.device) else value
