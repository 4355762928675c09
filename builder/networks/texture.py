"""The energy branch's first layer, which reads the faint texture that perturbations leave."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from builder.images.image_set import ImageSet

LONGEST_STRIDE = 4
FAINTEST = 0.04  # of eps: no direction is amplified more than one with this spread


class Texture(nn.Module):
    """A convolution over overlapping patches."""

    def __init__(self, shape: tuple[int, int, int], width: int, block: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.stride = min(block, LONGEST_STRIDE)
        self.size = 2 * self.stride
        right, bottom = (max(-side % self.stride, self.size - side) for side in (columns, rows))
        self.padding = (0, right, 0, bottom)
        self.patches_per_side = math.sqrt(rows * columns) / self.stride
        self.conv = nn.Conv2d(channels, width, self.size, self.stride, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, images: Tensor) -> Tensor:
        # In training, bfloat16's rounding would drown the texture.
        with torch.autocast(images.device.type, enabled=False) if self.training else contextlib.nullcontext():
            return self.norm(self.conv(self._levels(images)))

    @contextlib.contextmanager
    def whitened(self, train: ImageSet, eps: float) -> Iterator[None]:
        """Inside the block, the filters learn as mixes of the patches' principal directions, each at unit spread.

        Clean images hardly vary along most directions, and perturbations do, but plain training seldom finds those.
        """
        images = next(train.sample(len(train)).batches()).images()
        patches = F.unfold(self._levels(images), self.size, stride=self.stride).transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu())
        basis = directions.T / (variances.relu()[:, None] + (255 * FAINTEST * eps) ** 2).sqrt()
        parametrize.register_parametrization(self.conv, "weight", _Mix(basis.to(images)))
        yield
        parametrize.remove_parametrizations(self.conv, "weight")
        # Ten bits of mantissa, so that a GPU's TF32 gives what a CPU gives.
        mantissa, exponent = self.conv.weight.data.frexp()
        self.conv.weight.data = mantissa.half().float().ldexp(exponent)

    def _levels(self, images: Tensor) -> Tensor:
        return (F.pad(images, self.padding, mode="replicate") if any(self.padding) else images) * 255 - 128


class _Mix(nn.Module):
    def __init__(self, basis: Tensor) -> None:
        super().__init__()
        self.basis = basis

    def forward(self, shares: Tensor) -> Tensor:
        return (shares.flatten(1) @ self.basis).view(shares.shape)
