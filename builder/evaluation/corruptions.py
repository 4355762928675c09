"""Harmless changes that a deployed guard will meet."""

from collections.abc import Callable

from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from builder.images.augment import add_noise, jpeg


def corruptions(eps: float) -> dict[str, Callable[[Tensor], Tensor]]:
    return {
        "None": lambda images: images,
        f"Gaussian noise, sigma {255 * eps:.3g}/255": lambda images: add_noise(images, eps),
        "Blur, sigma 0.7 pixels": lambda images: gaussian_blur(images, [3, 3], [0.7, 0.7]),
        "20% darker": lambda images: 0.8 * images,
        "20% brighter": lambda images: 1.2 * images,
        "JPEG, quality 75": lambda images: jpeg(images, 75),
    }
