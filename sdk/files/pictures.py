"""The formats that Pillow reads, and PIL images."""

import io
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from sdk.errors import GuardError
from sdk.files.formats import has_second_image
from sdk.files.raster import ORIENTATION_TAG, SEVERAL_IMAGES, Raster, check_size, upright

MPO_ENTRIES_TAG = 0xB002
PNG_DEPTH_OFFSET = 24


def read_picture(content: bytes, name: str, channels: int | None) -> Raster:
    with open_picture(io.BytesIO(content), name) as image:
        if "mp" not in image.info and has_second_image(content, name):  # a JPEG with an index lists its previews
            raise GuardError(SEVERAL_IMAGES)
        if name != "PNG" or content[PNG_DEPTH_OFFSET] != 16:
            return from_pillow(image, channels)
        import imagecodecs  # Pillow would cut 16-bit colour to 8 bits

        _check_whole(image)
        return Raster(upright(np.atleast_3d(imagecodecs.png_decode(content)), image.getexif().get(ORIENTATION_TAG, 1)))


def open_picture(file: IO[bytes], name: str) -> Image.Image:
    """By that format's decoder alone: some of Pillow's others start another program."""
    if name == "HEIC":
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    return Image.open(file, formats=[name])


def from_pillow(image: Image.Image, channels: int | None) -> Raster:
    _check_whole(image)
    return frame_pixels(image, channels)


def frame_pixels(image: Image.Image, channels: int | None) -> Raster:
    image.load()  # a PNG's orientation may follow its pixels
    if image.getexif().get(ORIENTATION_TAG, 1) != 1:  # Pillow would copy an upright photograph too
        image = ImageOps.exif_transpose(image)
    if image.mode == "I":  # how Pillow holds some 16-bit files
        pixels = np.atleast_3d(np.asarray(image))
        return Raster(pixels.astype(np.uint16) if pixels.min() >= 0 and pixels.max() <= 65535 else pixels)
    if not image.mode.startswith(("I;16", "F")) and len(image.getbands()) != (channels if channels in (2, 4) else 0):
        if image.mode in ("P", "PA"):
            image = image.convert("RGBA")
        grey = channels == 1 or image.mode in ("1", "L", "LA")
        mode = "L" if grey else "RGBA" if image.mode == "RGBA" else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return Raster(np.atleast_3d(np.asarray(image)))


def _check_whole(image: Image.Image) -> None:
    check_size(image.width * image.height * len(image.getbands()))
    if getattr(image, "is_animated", False) and not (image.format == "MPO" and _others_are_previews(image)):
        raise GuardError(SEVERAL_IMAGES)


def _others_are_previews(photo: Any) -> bool:
    """Phones and cameras save a photo with its previews, depth or gain map as MPO. So do stereo cameras two photos."""
    types = [entry["Attribute"]["MPType"] for entry in photo.mpinfo[MPO_ENTRIES_TAG]]
    if photo.tell() or any(name.startswith("Multi-Frame") for name in types):
        return False
    area = photo.width * photo.height
    try:
        for frame in range(1, len(types)):
            photo.seek(frame)
            if photo.width * photo.height >= area and photo.mode != "L" and "Thumbnail" not in types[frame]:
                return False
    except (OSError, ValueError, SyntaxError):  # editors drop the previews and keep their index
        pass
    finally:
        photo.seek(0)
    return True
