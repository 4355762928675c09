"""Reads files ahead on other threads, so that decoding overlaps inference."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4  # each holds a whole decoded photograph
SMALL_FILE = 2**16  # bytes: handing such a file to a thread takes longer than decoding it


def read_ahead(read: Callable[[Item], Result], items: Sequence[Item], ahead: int) -> Iterator[Result]:
    """`map`, with large files read up to `ahead` items early. Errors come in their turn."""
    threads, waiting = min(os.cpu_count() or 1, MOST_THREADS), deque[Future[Result] | None]()
    pool = ThreadPoolExecutor(threads)  # it starts no thread before its first task
    try:
        for index, item in enumerate(items):
            for later in items[index + len(waiting) : index + ahead + threads]:
                waiting.append(pool.submit(read, later) if len(items) > 1 and _is_large_file(later) else None)
            yield read(item) if (future := waiting.popleft()) is None else future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _is_large_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isfile(item) and os.path.getsize(item) > SMALL_FILE
