"""Every tensor in a checkpoint file, read without running its code.

torch's `weights_only` loader does the reading. Each class or function that it would refuse gets an inert stand-in.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from sdk.errors import GuardError

LEGACY_PICKLES = 4  # torch's format before 1.6: three pickles of header, then the content
MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # how a pickled module nests its state dict
# torch.save writes Python 2's names, and torch.load looks up today's.
MODERN_NAMES = {"__builtin__": "builtins", "copy_reg": "copyreg", "xrange": "range", "long": "int", "unicode": "str"}


class _Object:
    """Keeps an object's state, and nothing of its behaviour."""

    state: Any = None

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dict:
    """torch puts items only into its own containers, so this and `_List` hand it one."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _List:
    def __new__(cls, *_: Any) -> Any:
        return []


class _Survey(pickle.Unpickler):
    """A dry run that imports nothing. It learns the names in a pickle, and which stand-in each one needs."""

    def __init__(self, file: IO[bytes], stand_ins: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")
        self.stand_ins = stand_ins

    def persistent_load(self, _: Any) -> None: ...

    def find_class(self, module: str, name: str) -> type:
        full_name, stand_ins = f"{MODERN_NAMES.get(module, module)}.{MODERN_NAMES.get(name, name)}", self.stand_ins
        stand_ins.setdefault(full_name, _Object)

        class Probe(_Object):
            def __setitem__(self, *_: Any) -> None:
                stand_ins[full_name] = _Dict

            def append(self, _: Any) -> None:
                stand_ins[full_name] = _List

        return Probe


def read_tensors(path: Path) -> dict[str, Tensor]:
    """By dotted name, through the dicts and objects that they are nested in."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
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
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            _Survey(archive.open(content), found).load()
    else:
        with path.open("rb") as file:
            for _ in range(LEGACY_PICKLES):
                _Survey(file, found).load()
    return found


def _flattened(content: Any) -> Iterator[tuple[str, Tensor]]:
    """Each container is opened once, as objects refer to each other."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), content)]
    opened = set()
    while pending:
        names, value = pending.pop()
        value = value.state if isinstance(value, _Object) else value
        if isinstance(value, Tensor):
            yield ".".join(name for name in names if name not in MODULE_PARTS), value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in opened:
            opened.add(id(value))
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            pending += [((*names, str(key)), item) for key, item in reversed(items)]
