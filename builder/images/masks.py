"""Masks: for each image, the region where an attacker can act."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from builder.images.sources import Source
from sdk import inputs
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.files import list_images
from sdk.files.fitting import fit
from sdk.files.formats import HEADER_BYTES, format_of
from sdk.files.pictures import open_picture
from sdk.files.raster import ORIENTATION_TAG, upright
from sdk.files.reading import decode

LOSSY_FORMATS = ("AVIF", "HEIC", "JPEG", "WEBP")
PALETTE_FORMATS = ("BMP", "GIF", "PNG", "TIFF")
MOST_EXACT_LEVELS = 4  # more than this are artefacts, in a format that may or may not be lossy
INSIDE_SHARE = 0.4  # of the brightest value, in a lossy mask
FAINTEST_LOSSY = 16


class Masks:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise GuardError(f"The masks folder {folder} does not exist.")
        self._folder = folder
        self._paths = {path.relative_to(folder).with_suffix(""): path for path in list_images(folder)}

    def read(self, source: Source, row: int, contract: Contract) -> np.ndarray:
        """1 x H x W, fitted as its image is. A mask may also have the contract's own size."""
        name = Path(source.names[row])
        if (path := self._paths.get(name) or self._paths.get(name.with_suffix(""))) is None:
            raise GuardError(f"{self._folder} has no mask for {name}. Each image needs one of the same name.")
        inside = drawn_region(path)
        size = source.pixels(row, contract.channels).shape[:2]
        if inside.shape == contract.shape[1:] and not (size == inside.shape and inputs.is_file(source.item(row))):
            return inside[None]
        if inside.shape != size and contract.fit != "resize" and contract.resize is None:
            raise GuardError(f"The mask {path} is {inside.shape}, but its image is {size}. Give them one size.")
        smooth = replace(contract, interpolation="bilinear")  # sharper kernels ring outside the region
        try:
            return fit(inside[:, :, None].astype(np.float32), smooth)[None, :, :, 0] > 0
        except GuardError as error:
            raise GuardError(f"The mask {path}: {error}") from None


def drawn_region(path: Path) -> np.ndarray:
    """H x W: where a mask is not 0, or is not transparent."""
    pixels = decode(path).pixels
    if pixels.shape[2] == 4 and (alpha := pixels[:, :, 3]).any() and not alpha.all():
        return alpha != 0
    with path.open("rb") as file:
        name = format_of(file.read(HEADER_BYTES))
        if name in PALETTE_FORMATS and pixels.dtype == np.uint8 and pixels.shape[2] == 4:  # as a palette is decoded
            file.seek(0)
            if (image := open_picture(file, name)).mode == "P":
                return _from_palette(image, pixels[:, :, :3].any(2))
    colours = pixels[:, :, :3]
    if name in LOSSY_FORMATS and len(np.unique(colours)) > (2 if name == "JPEG" else MOST_EXACT_LEVELS):
        brightness = decode(path, 1).pixels[:, :, 0]
        if brightness.max() < FAINTEST_LOSSY:
            raise GuardError(f"The mask {path} is too faint to tell from {name}'s artefacts. Save it as a PNG.")
        return brightness > INSIDE_SHARE * brightness.max()
    return (colours != 0).any(2)


def _from_palette(image: Image.Image, is_coloured: np.ndarray) -> np.ndarray:
    """Label maps keep the background at index 0, whatever its colour. Editors order a palette as they like."""
    indices = upright(np.asarray(image), image.getexif().get(ORIENTATION_TAG, 1))
    is_all_white = not indices.any() and (image.getpalette() or [])[:3] == [255] * 3
    black_is_elsewhere = is_coloured[indices == 0].any() and not is_coloured.all()
    return is_coloured if is_all_white or black_is_elsewhere else indices != 0
