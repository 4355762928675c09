"""Arrays, which do not record which of their axes holds the channels."""

from typing import IO

import numpy as np

from sdk.errors import GuardError
from sdk.files.raster import SEVERAL_IMAGES, Raster, check_size


def read_npy(file: IO[bytes], channels: int | None) -> Raster:
    array = np.load(file, allow_pickle=False)
    if file.read(1):
        raise GuardError(SEVERAL_IMAGES)
    pixels = to_channels_last(array, channels)
    is_stack = pixels.shape != array.shape and (channels, pixels.shape[2]) in ((1, 2), (1, 3), (1, 4), (3, 2))
    if is_stack and (pixels != pixels[:, :, :1]).any():
        raise GuardError(
            f"an array of {array.shape} may be {len(array)} images, or one with more channels than the classifier's "
            f"{channels}. Save each image on its own, or put the channels last."
        )
    return Raster(pixels)


def to_channels_last(array: np.ndarray, channels: int | None) -> np.ndarray:
    check_size(array.size)
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3:
        raise GuardError(f"an array of shape {array.shape} is not one image.")
    front, back = array.shape[0], array.shape[2]
    if front == back and front > 1 and (channels == front or array.shape[1] == front):
        raise GuardError(f"the layout of {array.shape} is ambiguous. Save it as a TIFF, which records its layout.")
    is_first = front == channels if channels in (front, back) else front < back
    return np.moveaxis(array, 0, 2) if is_first else array
