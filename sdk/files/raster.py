"""What every decoder gives, and the limits that all of them keep."""

from dataclasses import dataclass

import numpy as np

from sdk.contract import MAX_VALUES
from sdk.errors import GuardError

ORIENTATION_TAG = 274
SEVERAL_IMAGES = "it holds several frames or pages. Save each one to check as a file of its own."


@dataclass(frozen=True)
class Raster:
    pixels: np.ndarray  # upright, H x W x C, with the file's own values
    white: int | None = None  # the brightest value that the file can hold, where its type could hold more

    def at_full_scale(self) -> np.ndarray:
        if self.white is None:
            return self.pixels
        stretch = np.float32(np.iinfo(self.pixels.dtype).max / self.white)
        return (self.pixels * stretch).round().astype(self.pixels.dtype)


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise GuardError(f"it has {values:,} values, over the limit of {MAX_VALUES:,}. Cut it into chips first.")
    if values <= 0:
        raise GuardError("it has no pixels.")


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
