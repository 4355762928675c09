"""Harmless changes that a deployed guard will meet."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from builder.augment import add_noise


def corruptions(eps: float) -> dict[str, Callable[[Tensor], Tensor]]:
    return {
        "None": lambda images: images,
        f"Gaussian noise, sigma {255 * eps:.3g}/255": lambda images: add_noise(images, eps),
        "Blur, sigma 0.7 pixels": lambda images: gaussian_blur(images, [3, 3], [0.7, 0.7]),
        "20% darker": lambda images: 0.8 * images,
        "20% brighter": lambda images: 1.2 * images,
        "JPEG, quality 75": _jpeg,
    }


def _jpeg(images: Tensor) -> Tensor:
    """Colour images as a whole; any other number of channels one channel at a time."""
    pixels = (images * 255).round().byte().cpu().numpy()
    is_colour = pixels.shape[1] == 3
    decoded = []
    for picture in np.moveaxis(pixels, 1, 3) if is_colour else pixels.reshape(-1, *pixels.shape[2:]):
        Image.fromarray(picture).save(saved := io.BytesIO(), "JPEG", quality=75)
        decoded.append(np.asarray(Image.open(saved)))
    restored = np.moveaxis(np.stack(decoded), 3, 1) if is_colour else np.stack(decoded).reshape(pixels.shape)
    return torch.from_numpy(restored).to(images) / 255
