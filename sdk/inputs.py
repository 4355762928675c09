"""Whatever a caller passes to `check`, as a stream of N x C x H x W chunks."""

import io
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from sdk.arrays import Array, is_tensor, namespace, to_numpy
from sdk.contract import Contract, is_complex, pixel_kind
from sdk.errors import GuardError
from sdk.prefetch import read_ahead

CPU_CHUNK_VALUES = 2**18  # activations stay in cache
GPU_CHUNK_VALUES = 2**23
MAX_CHUNK = 256


def chunk_size(contract: Contract, device: str) -> int:
    budget = CPU_CHUNK_VALUES if device == "cpu" else GPU_CHUNK_VALUES
    return max(1, min(MAX_CHUNK, budget // math.prod(contract.shape)))


def chunks(images: Any, contract: Contract, size: int, channels_last: bool | None) -> Iterator[Array]:
    """At least one chunk, each of at most `size` images of one pixel type. Files are read a chunk ahead."""
    if _is_array(images):
        batch = contract.as_batch(images, channels_last)
        for start in range(0, max(len(batch), 1), size):
            yield _real(batch[start : start + size], contract)
        return
    pending: list[Array] = []
    items = images if isinstance(images, list | tuple) else [images]
    for image in read_ahead(lambda item: _one_image(item, contract, channels_last), items, size):
        if pending and (len(pending) == size or not _stackable(pending[0], image)):
            yield namespace(pending[0]).stack(pending)
            pending = []
        pending.append(image)
    yield namespace(pending[0]).stack(pending) if pending else np.empty((0, *contract.shape), np.uint8)


def count(images: Any, contract: Contract, channels_last: bool | None) -> int:
    if _is_array(images):
        return len(contract.as_batch(images, channels_last))
    return len(images) if isinstance(images, list | tuple) else 1


def first_tensor(images: Any) -> Array | None:
    """The tensor whose device the verdict goes to, if the caller passed tensors."""
    first = images[0] if isinstance(images, list | tuple) and images else images
    return first if is_tensor(first) else None


def is_file(item: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, str | os.PathLike | io.BytesIO) or (pillow is not None and isinstance(item, pillow.Image))


def _is_array(item: object) -> bool:
    return isinstance(item, np.ndarray) or is_tensor(item)


def _real(batch: Array, contract: Contract) -> Array:
    return contract.from_complex(to_numpy(batch)) if is_complex(batch) else batch


def _stackable(one: Array, other: Array) -> bool:
    return is_tensor(one) == is_tensor(other) and pixel_kind(one) == pixel_kind(other)


def _one_image(item: Any, contract: Contract, channels_last: bool | None) -> Array:
    if is_file(item):
        from sdk.files import read_image

        return read_image(item, contract)
    if not _is_array(item):
        raise GuardError(
            f"Cannot check a {type(item).__name__}. Pass a tensor, array, PIL image, path or list of them."
        )
    batch = contract.as_batch(item, channels_last)
    if len(batch) != 1:
        raise GuardError(f"Each item of a list must be one image, but one has shape {tuple(item.shape)}.")
    batch = _real(batch, contract)
    return batch[0] if is_tensor(batch) and batch.is_cuda else to_numpy(batch[0])
