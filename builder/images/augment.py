"""Benign changes to a batch of images, and random regions."""

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

MAX_SHIFT = 0.05  # of the image's side
SMALLEST_CROP = 0.6  # of each side
FILTERS = ("bilinear", True), ("bicubic", True), ("bilinear", False), ("bicubic", False), ("nearest", False)


def uniform(images: Tensor, low: float, high: float) -> Tensor:
    """One draw per image, shaped to broadcast over it."""
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)


def shift(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    reach = min(max(round(MAX_SHIFT * min(height, width)), 1), min(height, width) - 1)
    padded = F.pad(images, (reach,) * 4, mode="reflect")
    tops, lefts = torch.randint(2 * reach + 1, (len(images), 2), device=images.device).T
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images), device=images.device), :, tops, lefts]


def mirror(images: Tensor) -> Tensor:
    return torch.where(uniform(images, 0, 1) < 0.5, images.flip(3), images)


def random_crops(images: Tensor, size: Sequence[int]) -> Tensor:
    """A part of each image, a little stretched, at `size`."""
    sides, crops = torch.tensor(images.shape[2:]), []
    for image in images.split(1):
        shares = torch.empty(1).uniform_(SMALLEST_CROP, 1) * torch.empty(2).uniform_(0.9, 1.1)
        part = image[random_window(sides.tolist(), (shares * sides).ceil().int().tolist())]
        crops.append(F.interpolate(part, tuple(size), mode="bilinear", antialias=True))
    return torch.cat(crops)


def random_window(sides: Sequence[int], largest: Sequence[int]) -> tuple[slice, ...]:
    """An index into a batch. It draws no random number where the window is the whole image."""
    spare = [max(side - most, 0) for side, most in zip(sides, largest, strict=True)]
    starts = [int(torch.randint(room + 1, ())) if room else 0 for room in spare]
    return slice(None), slice(None), *(slice(at, at + most) for at, most in zip(starts, largest, strict=True))


def resample(images: Tensor) -> Tensor:
    """As if from a larger or a smaller file, through one of the filters that libraries use. Edges are mirrored."""
    mode, antialias = FILTERS[int(torch.randint(len(FILTERS), ()))]
    height, width = images.shape[2:]
    factor = float(torch.empty(()).uniform_(0.55, 1.2))
    sides = math.ceil(factor * height), math.ceil(factor * width)
    scaled = F.interpolate(images, sides, mode=mode, antialias=antialias).clamp_(0, 1)
    across, down = width - sides[1], height - sides[0]  # negative padding crops
    return F.pad(scaled, (across // 2, across - across // 2, down // 2, down - down // 2), mode="reflect")


def soften(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def vary_optics(images: Tensor) -> Tensor:
    """Some images come out softer or sharper, and all a little darker or brighter."""
    return (
        images.lerp(soften(images), F.softshrink(uniform(images, -1, 1.3), 0.3)) * uniform(images, 0.7, 1.4)
    ).clamp_(0, 1)


def jpeg(images: Tensor, quality: int) -> Tensor:
    """Colour images as a whole; any other number of channels one channel at a time."""
    pixels = (images * 255).round().byte().cpu().numpy()
    is_colour, decoded = pixels.shape[1] == 3, []
    for picture in np.moveaxis(pixels, 1, 3) if is_colour else pixels.reshape(-1, *pixels.shape[2:]):
        Image.fromarray(picture).save(saved := io.BytesIO(), "JPEG", quality=quality)
        decoded.append(np.asarray(Image.open(saved)))
    restored = np.moveaxis(np.stack(decoded), 3, 1) if is_colour else np.stack(decoded).reshape(pixels.shape)
    return torch.from_numpy(restored).to(images) / 255


def add_noise(images: Tensor, sigma: float | Tensor) -> Tensor:
    return (images + sigma * torch.randn_like(images)).clamp_(0, 1)


def add_some_noise(images: Tensor, eps: float) -> Tensor:
    """Half of the images get Gaussian noise, from the faintest to a little over `eps`."""
    return add_noise(images, uniform(images, -1.3 * eps, 1.3 * eps).relu())


def random_boxes(images: Tensor, smallest: float, largest: float) -> Tensor:
    """One box per image as an N x 1 x H x W mask, with sides between the given shares of the image's.

    Boxes lean towards the centre, where the subject usually is.
    """

    def span(length: int) -> Tensor:
        side = (uniform(images, smallest, largest) * length).round().clamp(min=1)
        start = ((uniform(images, 0, 0.5) + uniform(images, 0, 0.5)) * (length - side)).round()
        position = torch.arange(length, device=images.device)
        return (position >= start) & (position < start + side)

    return span(images.shape[2]).transpose(2, 3) & span(images.shape[3])


def random_regions(images: Tensor, masks: Tensor | None, whole_share: float) -> Tensor:
    """The whole image for a share of the batch; elsewhere the user's mask, or a random box if there is none."""
    return (random_boxes(images, 0.15, 0.6) if masks is None else masks) | (uniform(images, 0, 1) < whole_share)


def round_to(images: Tensor, levels: int | None) -> Tensor:
    images = images.clamp(0, 1)
    return images if levels is None else (images * levels).round() / levels
