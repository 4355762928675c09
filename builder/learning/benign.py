"""What the guard must let pass: the user's images, and the same after harmless changes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning import tuning
from builder.options import is_photograph


def varied(images: Tensor, levels: int | None, eps: float) -> Tensor:
    """Changes that leave a texture of their own: resizing of photographs, optics, noise and compression."""
    images = from_other_sources(images.clone())
    images[::2] = augment.vary_optics(images[::2])
    images = augment.round_to(augment.add_some_noise(images, eps), levels)
    if levels == 255:
        images[::5] = augment.jpeg(images[::5], int(torch.randint(*tuning.JPEG_QUALITIES, ())))
    return images


def from_other_sources(images: Tensor) -> Tensor:
    """In place. Photographs come at any size, so their sharpness and their JPEG grid must count for nothing."""
    if is_photograph(images.shape[1:]) and len(images) > 1:
        images[1::3] = augment.resample(images[1::3])
    return images


def copies_of(images: ImageSet, eps: float) -> Tensor:
    """Each image shifted, and half of them varied."""
    copies = images.images()
    copies[::2] = varied(copies[::2], images.contract.levels, eps)
    return augment.shift(copies)


def with_copies(images: ImageSet, count: int, eps: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches with their labels: each image as it is, then shifted copies up to `count`, half of them varied."""
    for batch in images.batches():
        yield batch.images(), batch.labels()
    if count > len(images):
        for batch in images.sample(count - len(images)).batches(2 * tuning.BRANCH_BATCH):
            yield copies_of(batch, eps), batch.labels()
