"""The three keyed block transforms of the twin paper. Each treats every M x M x C block alike."""

import numpy as np
import torch
from ff3 import FF3Cipher
from torch import Tensor, nn
from torch.nn import functional as F

from builder.keys import derive


def permutation(key: bytes, length: int) -> Tensor:
    return torch.tensor(sorted(range(length), key=lambda index: derive(key, f"position {index}")))


class BlockShuffle(nn.Module):
    """One permutation of each block's values."""

    order: Tensor

    def __init__(self, key: bytes, shape: tuple[int, int, int], block: int) -> None:
        super().__init__()
        self.block = block
        self.register_buffer("order", permutation(key, shape[0] * block**2))

    def forward(self, images: Tensor) -> Tensor:
        return F.pixel_shuffle(F.pixel_unshuffle(images, self.block)[:, self.order], self.block)


class _OnKeyedHalf(nn.Module):
    chosen: Tensor

    def __init__(self, key: bytes, shape: tuple[int, int, int], block: int) -> None:
        """`shape` is C x H x W, with sides that the block divides."""
        super().__init__()
        channels, height, width = shape
        order = permutation(key, channels * block**2)
        half = (order < len(order) / 2).view(1, channels, block, block)
        self.register_buffer("chosen", half.repeat(1, 1, height // block, width // block))


class BitFlip(_OnKeyedHalf):
    """A keyed half of each block's values becomes 255 minus the value."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.where(self.chosen, 1 - images, images)


class BlockCipher(_OnKeyedHalf):
    """A keyed half of each block's 8-bit values passes through FF3-1, a cipher of the FFX family."""

    table: Tensor

    def __init__(self, key: bytes, shape: tuple[int, int, int], block: int) -> None:
        super().__init__(key, shape, block)
        # FF3-1 needs a domain of a million values; the ranks of 256 ciphertexts are a cipher on 0..255.
        cipher = FF3Cipher(derive(key, "cipher").hex(), derive(key, "tweak")[:7].hex())
        ranks = np.argsort(np.argsort([cipher.encrypt(f"{value:06d}") for value in range(256)]))
        self.register_buffer("table", torch.from_numpy(ranks) / 255)

    def forward(self, images: Tensor) -> Tensor:
        encrypted = self.table[(images.detach().clamp(0, 1) * 255).round().long()]
        # A table has no gradient. Passing the identity's through lets attacks and hardening work on it.
        return torch.where(self.chosen, encrypted + (images - images.detach()), images)


TRANSFORMS = {"none": nn.Identity, "shuffle": BlockShuffle, "flip": BitFlip, "ffx": BlockCipher}
