"""Image files and PIL images, decoded and fitted the same way for `pack` and `check`."""

import io
import os
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from sdk.contract import MAX_VALUES, Contract, pixel_kind
from sdk.errors import GuardError

Source: TypeAlias = str | os.PathLike[str] | io.BytesIO | Image.Image

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".npy", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
PILLOW_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # none of these starts another program
ORIENTATION_TAG = 274
LUMA = np.array([0.299, 0.587, 0.114])


def visible_entries(folder: Path) -> list[Path]:
    """In a fixed order, and without what file managers and archivers leave behind."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir")]


def list_images(folder: Path) -> list[Path]:
    found = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            if not folder.resolve().is_relative_to(entry.resolve()):  # a link back up would never end
                found += list_images(entry)
        elif entry.suffix.lower() in SUFFIXES:
            found.append(entry)
    return found


def read_image(source: Source, contract: Contract) -> np.ndarray:
    """C x H x W pixels of the contract's shape, at the depth they were saved with."""
    pixels = decode(source, contract.channels)
    try:
        return conform(pixels, contract)
    except GuardError as error:
        raise GuardError(f"{_name(source)}: {error}") from None


def conform(pixels: np.ndarray, contract: Contract) -> np.ndarray:
    """From H x W x C to the contract's channels and size; values out of its range are refused."""
    planes = fit(_with_channels(pixels, contract.channels), contract)
    contract.to_unit(planes[None])
    return planes


def decode(source: Source, channels: int | None = None) -> np.ndarray:
    """Upright H x W x C pixels. `channels` tells the layout of files that do not record one."""
    try:
        pixels = _from_pillow(source, channels) if isinstance(source, Image.Image) else _from_file(source, channels)
        _check_size(pixels.size)
        pixel_kind(pixels)
        return pixels
    except Exception as error:  # decoders raise many types on damaged files
        raise GuardError(f"Cannot read {_name(source)}: {error}") from error


def fit(pixels: np.ndarray, contract: Contract) -> np.ndarray:
    """Centre-crop or resize H x W x C pixels, and put the channels first."""
    height, width = pixels.shape[:2]
    planes = np.moveaxis(pixels, 2, 0)
    if (height, width) == (contract.height, contract.width):
        return planes
    if contract.fit == "resize":
        size, dtype = (contract.width, contract.height), pixels.dtype.type
        planes = planes if dtype is np.uint8 else planes.astype(np.float32)
        resized = np.array([Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes])
        return resized.round().astype(dtype) if dtype is np.uint16 else resized
    top, left = (height - contract.height) // 2, (width - contract.width) // 2
    if contract.fit == "crop" and top >= 0 and left >= 0:
        return planes[:, top : top + contract.height, left : left + contract.width]
    fix = "It is too small to crop." if contract.fit else "Pack with --size and --fit to take other sizes."
    raise GuardError(f"it is {height} x {width}, not {contract.height} x {contract.width}. {fix}")


def _name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def _from_file(source: str | os.PathLike[str] | io.BytesIO, channels: int | None) -> np.ndarray:
    """The content decides the format, not the name."""
    with nullcontext(source) if isinstance(source, io.BytesIO) else open(source, "rb") as file:
        file.seek(0)
        header = file.read(26)
        file.seek(0)
        if header.startswith(b"\x93NUMPY"):
            _check_size(file.seek(0, os.SEEK_END) // 8)
            file.seek(0)
            return to_channels_last(np.load(file, allow_pickle=False), channels)
        if header[:2] in (b"II", b"MM") and (pixels := _deep_tiff(file)) is not None:
            return pixels
        with Image.open(file, formats=PILLOW_FORMATS) as image:
            if image.format != "PNG" or header[24] != 16:
                return _from_pillow(image, channels)
            import imagecodecs  # Pillow would cut 16-bit colour to 8 bits

            _check_size(image.width * image.height * len(image.getbands()))
            orientation = image.getexif().get(ORIENTATION_TAG, 1)
            file.seek(0)
            return _upright(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)


def _deep_tiff(file: IO[bytes]) -> np.ndarray | None:
    """More than 8 bits, or bands that are not colours. None for an ordinary picture, which Pillow reads."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        _check_size(series.size)
        is_bands = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK and page.samplesperpixel > 2
        if page.bitspersample <= 8 and page.samplesperpixel <= 4 and len(series.pages) == 1 and not is_bands:
            return None
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise GuardError("a deep TIFF must be grey with 0 as black, or RGB. Save it that way.")
        pixels = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        return _upright(pixels.reshape(*pixels.shape[:2], -1), page.tags.valueof(ORIENTATION_TAG, 1))


def _from_pillow(image: Image.Image, channels: int | None) -> np.ndarray:
    _check_size(image.width * image.height * len(image.getbands()))
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # phones save a photo plus previews as MPO
        raise GuardError("it holds several frames. Save the frame to check as a file of its own.")
    image = ImageOps.exif_transpose(image)
    if image.mode == "I":  # how Pillow holds some 16-bit files
        pixels = np.asarray(image)
        return np.atleast_3d(pixels.astype(np.uint16) if pixels.min() >= 0 and pixels.max() <= 65535 else pixels)
    if not image.mode.startswith(("I;16", "F")) and len(image.getbands()) != (channels if channels in (2, 4) else 0):
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA")
        grey = channels == 1 or image.mode in ("1", "L", "LA")
        image = image.convert("L" if grey else "RGBA" if image.mode == "RGBA" else "RGB")
    return np.atleast_3d(np.asarray(image))


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise GuardError(f"it has {values:,} values, over the limit of {MAX_VALUES:,}. Cut it into chips first.")


def to_channels_last(array: np.ndarray, channels: int | None) -> np.ndarray:
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim != 3:
        raise GuardError(f"an array of shape {array.shape} is not one image.")
    front, back = array.shape[0], array.shape[2]
    if front == back and front > 1 and (channels == front or array.shape[1] == front):
        raise GuardError(f"the layout of {array.shape} is ambiguous. Save it as a TIFF, which records its layout.")
    is_first = front == channels if channels in (front, back) else front < back
    return np.moveaxis(array, 0, 2) if is_first else array


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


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
