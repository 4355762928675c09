"""What the guard must let pass: the user's images, and the same after harmless changes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning import tuning


def varied(batch: ImageSet, eps: float) -> Tensor:
    """Changes that leave a texture of their own: optics, noise and, for 8-bit images, compression."""
    images, levels = batch.images(), batch.contract.levels
    images[::2] = augment.vary_optics(images[::2])
    images = augment.round_to(augment.add_some_noise(images, eps), levels)
    if levels == 255:
        images[::5] = augment.jpeg(images[::5], int(torch.randint(*tuning.JPEG_QUALITIES, ())))
    return images


def with_copies(images: ImageSet, count: int, eps: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches with their labels: each image as it is, then shifted copies up to `count`, half of them varied."""
    for batch in images.batches():
        yield batch.images(), batch.labels()
    if count > len(images):
        for batch in images.sample(count - len(images)).batches(2 * tuning.BRANCH_BATCH):
            copies = batch.images()
            copies[::2] = varied(batch[::2], eps)
            yield augment.shift(copies), batch.labels()
