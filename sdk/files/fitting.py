"""From decoded pixels to a bundle's channels and size, with the pixels that torchvision gives for a PIL image."""

import numpy as np
from PIL import Image

from sdk.contract import MAX_VALUES, Contract, is_complex, pixel_kind
from sdk.errors import GuardError

LUMA = np.array([0.299, 0.587, 0.114])


def conform(pixels: np.ndarray, contract: Contract) -> np.ndarray:
    """From H x W x C to the contract's C x H x W, holding no more memory. Values out of its range are refused."""
    if is_complex(pixels):
        pixels = contract.from_complex(pixels)
    if contract.grey == "before":
        pixels = _grey(pixels)
    if contract.grey == "after":
        pixels = _grey(fit(pixels, contract))
    else:
        pixels = fit(_with_channels(pixels, contract.channels), contract)
    planes = np.moveaxis(_with_channels(pixels, contract.channels), 2, 0).copy()
    contract.to_unit(planes[None])
    return planes


def fit(pixels: np.ndarray, contract: Contract) -> np.ndarray:
    """Resize and centre-crop H x W x C pixels."""
    wanted = contract.height, contract.width
    size = wanted if contract.fit == "resize" else resized_size(pixels.shape[0], pixels.shape[1], contract.resize)
    if size != pixels.shape[:2]:
        pixels = _resize(pixels, size, contract)
    if size == wanted:
        return pixels
    margins = np.subtract(size, wanted)
    if contract.fit != "crop" or (margins.min() < 0 and contract.resize is None):
        fix = "It is too small to crop." if contract.fit else "Pack with --size and --fit to take other sizes."
        raise GuardError(f"it is {size[0]} x {size[1]}, not {contract.height} x {contract.width}. {fix}")
    if margins.min() < 0:  # a crop larger than the resize has a black border
        pixels = np.pad(pixels, [*((lack // 2, lack - lack // 2) for lack in (-margins).clip(0)), (0, 0)])
    top, left = (margin // 2 if contract.file_rules == 1 else round(margin / 2) for margin in margins.clip(0).tolist())
    return pixels[top : top + contract.height, left : left + contract.width]


def resized_size(height: int, width: int, resize: int | tuple[int, int] | None) -> tuple[int, int]:
    if not isinstance(resize, int):
        return resize or (height, width)
    longer = int(resize * max(height, width) / min(height, width))
    return (longer, resize) if width <= height else (resize, longer)


def _resize(pixels: np.ndarray, size: tuple[int, int], contract: Contract) -> np.ndarray:
    if size[0] * size[1] * pixels.shape[2] > MAX_VALUES:
        raise GuardError(f"resized to {size[0]} x {size[1]}, it would pass the limit of {MAX_VALUES:,} values.")
    method, kind = Image.Resampling[contract.interpolation.upper()], pixel_kind(pixels)
    if kind == "uint8" and pixels.shape[2] == 3:
        resized = np.asarray(Image.fromarray(pixels).resize(size[::-1], method))
    else:
        planes = np.moveaxis(pixels if kind == "uint8" else pixels.astype(np.float32), 2, 0)
        resized = np.dstack([np.asarray(Image.fromarray(plane).resize(size[::-1], method)) for plane in planes])
    if contract.interpolation in ("bicubic", "lanczos") and (kind != "uint8" or contract.has_own_range):
        low, high = contract.span(kind)  # these overshoot at edges, which must not put good pixels out of range
        resized = resized.clip(min(float(pixels.min()), low), max(float(pixels.max()), high))
    return resized if kind == "float" or resized.dtype == kind else resized.round().astype(kind)


def _grey(pixels: np.ndarray) -> np.ndarray:
    """Rounded as Pillow rounds."""
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (3, 4):
        return _with_channels(pixels, 1)
    return np.atleast_3d(np.asarray(Image.fromarray(pixels).convert("L")))


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    have = pixels.shape[2]
    if have == channels:
        return pixels
    if channels not in (1, 3) or have > 4:
        raise GuardError(f"it has {have} channels, but the classifier takes {channels}.")
    colour = pixels[:, :, : 1 if have < 3 else 3]  # without alpha
    if channels == 3 or have < 3:
        return np.broadcast_to(colour, (*pixels.shape[:2], channels))
    grey = (colour @ LUMA)[:, :, None]
    return (grey if pixel_kind(pixels) == "float" else grey.round()).astype(pixels.dtype)
