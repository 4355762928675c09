"""Progress and notes, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from builder.text import printable

Item = TypeVar("Item")

LOG_SECONDS = 30


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return _logged(items, description)
    import rich.console  # here, as `bench latency` loads models where only the SDK's libraries are installed
    import rich.progress

    console = rich.console.Console(stderr=True)
    return rich.progress.track(items, f"{description:<28}", console=console, refresh_per_second=2, update_period=0.5)


def note(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def _logged(items: Sequence[Item], description: str) -> Iterator[Item]:
    """A bar shows nothing in a log file until it ends."""
    start = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last > LOG_SECONDS and done < len(items):
            last, left = now, (now - start) * (len(items) / done - 1)
            note(f"{description}: {done / len(items):.0%}, about {left / 60:.1f} min left")
    note(f"{description}: done in {time.monotonic() - start:.0f} s")
