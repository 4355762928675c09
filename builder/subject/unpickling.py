"""Every tensor in a checkpoint file, read without running its code.

torch's `weights_only` loader does the reading. Each class or function that it would refuse gets an inert stand-in.
"""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from builder.subject.old_checkpoints import read_old_format
from builder.subject.stand_ins import StandIn, Survey
from sdk.errors import GuardError

MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # how a pickled module nests its state dict


def read_tensors(path: Path) -> dict[str, Tensor]:
    """By dotted name, through the dicts and objects that they are nested in."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                return dict(_flattened(read_old_format(path)))
        with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _stand_ins(path).items()]):
            return dict(_flattened(torch.load(path, map_location="cpu", weights_only=True)))
    except FileNotFoundError:
        raise GuardError(f"The weights file {path} does not exist.") from None
    except Exception as error:
        raise GuardError(
            f"Cannot read {path} as plain weights. It is damaged, or is pickled in a way that could run code. "
            "Save it again with torch.save(model.state_dict(), ...)."
        ) from error


def _stand_ins(path: Path) -> dict[str, Any]:
    """For every name in the file. torch looks here only for those that it does not allow itself."""
    found: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        content = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        Survey(archive.open(content), found).load()
    return found


def _flattened(content: Any) -> Iterator[tuple[str, Tensor]]:
    """Each container is opened once, as objects refer to each other."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), content)]
    opened = set()
    while pending:
        names, value = pending.pop()
        value = value.state if isinstance(value, StandIn) else value
        if isinstance(value, Tensor):
            yield ".".join(name for name in names if name not in MODULE_PARTS), value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in opened:
            opened.add(id(value))
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            pending += [((*names, str(key)), item) for key, item in reversed(items)]
