"""What a deployed guard will meet besides attacks: harmless changes, and frames that show nothing."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from builder.images.augment import add_noise, jpeg, uniform

UNFAMILIAR: dict[str, Callable[[Tensor], Tensor]] = {
    "Uniform noise": torch.rand_like,
    "Blank frames": lambda images: uniform(images, -0.1, 1.1).clamp(0, 1).expand_as(images),
}


def corruptions(eps: float) -> dict[str, Callable[[Tensor], Tensor]]:
    return {
        "None": lambda images: images,
        f"Gaussian noise, sigma {255 * eps:.3g}/255": lambda images: add_noise(images, eps),
        "Blur, sigma 0.7 pixels": lambda images: gaussian_blur(images, [3, 3], [0.7, 0.7]),
        "20% darker": lambda images: 0.8 * images,
        "20% brighter": lambda images: 1.2 * images,
        "Resized to 90% and back": _resized_and_back,
        "JPEG, quality 75": lambda images: jpeg(images, 75),
    }


def _resized_and_back(images: Tensor) -> Tensor:
    """Without antialiasing, as OpenCV resizes."""
    smaller = F.interpolate(images, [math.ceil(0.9 * side) for side in images.shape[2:]], mode="bilinear")
    return F.interpolate(smaller, images.shape[2:], mode="bilinear")
