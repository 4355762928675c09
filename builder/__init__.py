"""advguard's builder: `builder.pack(model, holdout=..., out=...)`, or `python -m builder`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from builder.commands.calibrate import calibrate
    from builder.commands.pack import pack
    from builder.evaluation import evaluate

__all__ = ["calibrate", "evaluate", "pack"]

_HOMES = {"calibrate": "commands.calibrate", "evaluate": "evaluation", "pack": "commands.pack"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `builder check` runs without torch."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"builder.{_HOMES[name]}"), name)
