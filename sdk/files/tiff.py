"""TIFF, as cameras, GIS tools and radar processors write it."""

import itertools
import math
from typing import IO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT

from sdk.contract import MAX_VALUES
from sdk.errors import GuardError
from sdk.files.pictures import frame_pixels, open_picture
from sdk.files.raster import ORIENTATION_TAG, SEVERAL_IMAGES, Raster, check_size, upright

MAX_PAGES = 64  # the image, its overviews and their masks
MAX_TILE_PIXELS = 2048**2  # unless the image itself is large
GIS_CODECS = {COMPRESSION[name] for name in ("LERC", "WEBP", "ZSTD", "LZMA", "JPEG2000", "JPEGXL", "PNG")}


def read_tiff(file: IO[bytes], channels: int | None, file_rules: int) -> Raster:
    # These dialects would read every page, or other files, before anything could be checked.
    with tifffile.TiffFile(file, is_ome=False, is_lsm=False, is_ndpi=False, is_scanimage=False) as tiff:
        page = tiff.pages.first
        check_size(page.size)
        _check_tiles(page)
        _check_one_image(tiff)
        is_signed = page.sampleformat != SAMPLEFORMAT.UINT and file_rules > 1
        if page.bitspersample in (1, 2, 4, 8) and not is_signed and not _is_beyond_pillow(page, channels):
            file.seek(0)
            with open_picture(file, "TIFF") as image:
                return frame_pixels(image, channels)
        if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            raise GuardError("a deep TIFF must be grey with 0 as black, or RGB. Save it that way.")
        pixels = np.moveaxis(page.asarray(), [page.axes.index("Y"), page.axes.index("X")], [0, 1])
        pixels = upright(pixels.reshape(*pixels.shape[:2], -1), page.tags.valueof(ORIENTATION_TAG, 1))
        is_shallow = pixels.dtype.kind == "u" and page.bitspersample < 8 * pixels.itemsize <= 16 and file_rules > 1
        return Raster(pixels, 2**page.bitspersample - 1 if is_shallow else None)


def _is_beyond_pillow(page: tifffile.TiffPage, channels: int | None) -> bool:
    """Bands that are not colours, and the codecs and byte order that only GIS tools use."""
    if page.samplesperpixel > (2 if page.photometric == PHOTOMETRIC.MINISBLACK else 4):
        return True
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or page.bitspersample < 8:
        return False
    has_extra_band = EXTRASAMPLE.UNSPECIFIED in page.extrasamples and (channels != 1 or page.samplesperpixel == 2)
    is_big_endian_bigtiff = page.parent.is_bigtiff and page.parent.byteorder == ">"
    return has_extra_band or is_big_endian_bigtiff or page.compression in GIS_CODECS


def _check_tiles(page: tifffile.TiffPage) -> None:
    """Tiles are decoded whole, however little of them the image covers."""
    if page.is_tiled:
        sides = page.imagedepth, page.imagelength, page.imagewidth
        tile = page.tiledepth, page.tilelength, page.tilewidth
        covered = math.prod(math.ceil(side / step) * step for side, step in zip(sides, tile, strict=True))
        if covered > max(4 * math.prod(sides), MAX_TILE_PIXELS) or covered * page.samplesperpixel > 2 * MAX_VALUES:
            raise GuardError(f"its tiles of {tile[1]} x {tile[2]} are over the limit for its size. Use smaller tiles.")


def _check_one_image(tiff: tifffile.TiffFile) -> None:
    """Further pages may only be overviews of the first, or masks."""
    first = tiff.pages.first
    if len(first.subifds or ()) > MAX_PAGES or first.imagedepth > 1:
        raise GuardError(SEVERAL_IMAGES)
    others = itertools.chain(itertools.islice(tiff.pages, 1, None), first.pages or ())
    for count, page in enumerate((other.aspage() for other in others), 2):
        is_overview = page.is_reduced and page.imagelength * page.imagewidth < first.imagelength * first.imagewidth
        is_mask = page.is_mask and page.photometric == PHOTOMETRIC.MASK
        if count > MAX_PAGES or not (is_overview or is_mask):
            raise GuardError(SEVERAL_IMAGES)
    if tiff.series[0].size > first.size:  # ImageJ keeps a whole stack behind one page
        raise GuardError(SEVERAL_IMAGES)
