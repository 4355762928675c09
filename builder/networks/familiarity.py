"""How strange an image is: its distance from the training images, in its pixels and in the trunk's features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BANDS = 3  # octaves of detail; a fourth value holds all that is coarser
FLOOR = (0.25 / 255) ** 2  # a contrast under a quarter of a grey level counts as none


def pixel_statistics(images: Tensor) -> Tensor:
    """Each channel's brightness, and the logarithm of its contrast in each octave. Noise and blanks stand out."""
    brightness = images.mean((2, 3), keepdim=True)
    rest, powers = images - brightness, []
    for _ in range(BANDS):
        side = 2 if min(rest.shape[2:]) >= 4 else 1
        # Each block's variance first: the difference of two whole means would drown in rounding on a smooth image.
        squares, rest = F.avg_pool2d(rest * rest, side), F.avg_pool2d(rest, side)
        powers.append((squares - rest * rest).mean((2, 3)).relu())
    octaves = torch.stack([*powers, (rest * rest).mean((2, 3))], 1)
    return torch.cat([brightness.flatten(1), (octaves + FLOOR).log().flatten(1)], 1)


class Distance(nn.Module):
    """The logarithm of a squared Mahalanobis distance, shifted and scaled to be comparable with another."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.whiten, self.scale = nn.Linear(size, size), nn.Linear(1, 1)

    def forward(self, features: Tensor) -> Tensor:
        white = self.whiten(features)
        return self.scale(((white * white).mean(1, keepdim=True) + 1e-3).log())


class Familiarity(nn.Module):
    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        self.of_pixels, self.of_features = Distance(channels * (BANDS + 2)), Distance(features)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        """Under 0 for nine in ten benign images, and higher the stranger an image is."""
        return torch.maximum(self.of_pixels(pixel_statistics(images)), self.of_features(features))[:, 0]
