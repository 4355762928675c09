"""From a path, an open file or a PIL image to the pixels that a bundle takes."""

import io
import os
import stat
from contextlib import nullcontext
from typing import IO, TypeAlias

import numpy as np
from PIL import Image

from sdk.contract import MAX_VALUES, Contract, is_complex, pixel_kind
from sdk.errors import GuardError
from sdk.files.fitting import conform
from sdk.files.formats import FORMAT_NAMES, HEADER_BYTES, format_of
from sdk.files.mstar import read_mstar
from sdk.files.netpbm import read_netpbm
from sdk.files.npy import read_npy
from sdk.files.pictures import from_pillow, read_picture
from sdk.files.raster import Raster, check_size

Source: TypeAlias = str | os.PathLike[str] | io.BytesIO | Image.Image

MAX_FILE_BYTES = 8 * MAX_VALUES + 2**20  # all but TIFF, which is not read whole


def read_image(source: Source, contract: Contract) -> np.ndarray:
    """C x H x W pixels of the contract's shape, in the type that they were saved with."""
    raster = decode(source, 3 if contract.grey == "after" else contract.channels, contract.file_rules)
    keeps_values = raster.white is None or (contract.has_own_range and pixel_kind(raster.pixels) == contract.kind)
    try:
        return conform(raster.pixels if keeps_values else raster.at_full_scale(), contract)
    except GuardError as error:
        raise GuardError(f"{_name(source)}: {error}") from None


def decode(source: Source, channels: int | None = None, file_rules: int = 2) -> Raster:
    """The one image in a file. `channels` tells the layout of files that do not record one."""
    try:
        if isinstance(source, Image.Image):
            raster = from_pillow(source, channels)
        else:
            with nullcontext(source) if isinstance(source, io.BytesIO) else _open(source) as file:
                raster = _from_file(file, channels, file_rules)
        check_size(raster.pixels.size)
        if not is_complex(raster.pixels):
            pixel_kind(raster.pixels)
        return raster
    except Exception as error:  # decoders raise many types on damaged files
        raise GuardError(f"Cannot read {_name(source)}: {error}") from error


def _name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def _open(path: str | os.PathLike[str]) -> IO[bytes]:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise GuardError("it is a folder; in a scan, one that cannot be listed or a link that leads in a circle.")
    if not stat.S_ISREG(mode):
        raise GuardError("it is a pipe, socket or device, not a file.")
    return open(path, "rb")


def _from_file(file: IO[bytes], channels: int | None, file_rules: int) -> Raster:
    """The content decides the format, not the name."""
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    name = format_of(file.read(HEADER_BYTES))
    file.seek(0)
    if name is None:
        raise GuardError(f"it is not an image in a known format. These are {FORMAT_NAMES}.")
    if name == "TIFF":
        from sdk.files.tiff import read_tiff  # tifffile takes long to import

        return read_tiff(file, channels, file_rules)
    if length > MAX_FILE_BYTES:
        raise GuardError(f"it has {length:,} bytes, over the limit of {MAX_FILE_BYTES:,}. Cut it into chips first.")
    if name == "NPY":
        return read_npy(file, channels)
    if name == "MSTAR":
        return read_mstar(file.read())
    if name == "PPM":
        return read_netpbm(file.read(), channels, file_rules)
    return read_picture(file.read(), name, channels)
