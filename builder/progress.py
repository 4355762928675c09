"""Progress bars and notes, on standard error."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    return rich.progress.track(items, f"{description:<28}", console=console, refresh_per_second=2, update_period=0.5)


def note(text: str) -> None:
    console.print(text)
