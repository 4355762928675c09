"""Inert stand-ins for the classes and functions that a checkpoint names."""

import pickle
from collections import OrderedDict
from typing import IO, Any

# torch.save writes Python 2's names, and torch.load looks up today's.
MODERN_NAMES = {"__builtin__": "builtins", "copy_reg": "copyreg", "xrange": "range", "long": "int", "unicode": "str"}


class StandIn:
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


class Survey(pickle.Unpickler):
    """A dry run that imports nothing. It learns the names in a pickle, and which stand-in each one needs."""

    def __init__(self, file: IO[bytes], stand_ins: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")
        self.stand_ins = stand_ins

    def persistent_load(self, record: Any) -> Any:
        return record[1] if record[0] == "module" else None

    def find_class(self, module: str, name: str) -> type:
        key, stand_ins = full_name(module, name), self.stand_ins
        stand_ins.setdefault(key, StandIn)

        class Probe(StandIn):
            def __setitem__(self, *_: Any) -> None:
                stand_ins[key] = _Dict

            def append(self, _: Any) -> None:
                stand_ins[key] = _List

        return Probe


def full_name(module: str, name: str) -> str:
    return f"{MODERN_NAMES.get(module, module)}.{MODERN_NAMES.get(name, name)}"
