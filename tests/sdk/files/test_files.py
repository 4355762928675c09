import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sdk import GuardError
from sdk.contract import Contract
from sdk.files import list_images, read_image

RANDOM = np.random.default_rng(0)
COLOUR = (RANDOM.integers(4, size=(6, 9, 3)) * 85).astype(np.uint8)
DEEP = RANDOM.integers(65536, size=(6, 9, 5)).astype(np.uint16)


def planes(pixels):
    return np.moveaxis(np.atleast_3d(pixels), 2, 0)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.BMP"),
        ("RGBA", "a.png"),
        ("P", "a.png"),
        ("P", "a.gif"),
        ("P", "a.tif"),
        ("CMYK", "a.tif"),
        ("RGBA", "a.tif"),
    ],
)
def test_colour_modes_read_as_the_clean_file(mode, name, tmp_path):
    image = Image.fromarray(COLOUR)
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name)
    assert (read_image(tmp_path / name, Contract(3, 6, 9)) == planes(COLOUR)).all()
    assert (read_image(tmp_path / name, Contract(1, 6, 9)) == np.asarray(image.convert("L"))).all()


@pytest.mark.parametrize("mode", ["L", "LA", "RGB"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_files_suit_either_channel_count(mode, channels):
    found = read_image(Image.fromarray(COLOUR[..., 0]).convert(mode), Contract(channels, 6, 9))
    assert found.shape == (channels, 6, 9) and (found == COLOUR[..., 0]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("pixels", [COLOUR[..., 0], DEEP[..., 0]], ids=["8-bit", "16-bit"])
def test_exif_rotation_is_applied(orientation, suffix, pixels, tmp_path):
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    image.save(tmp_path / f"a{suffix}", exif=image.getexif())
    upright = np.asarray(ImageOps.exif_transpose(image))
    assert (read_image(tmp_path / f"a{suffix}", Contract(1, *upright.shape)) == upright).all()


SAVERS = {
    "png": lambda file, x: file.write(imagecodecs.png_encode(np.ascontiguousarray(x))),
    "tiff": lambda file, x: tifffile.imwrite(file, x.squeeze(), byteorder=">", compression="lzw"),
    "planar tiff": lambda file, x: tifffile.imwrite(
        file, planes(x), photometric="minisblack", planarconfig="separate" if x.shape[2] > 1 else None
    ),
    "npy": np.save,
    "npy, channels first": lambda file, x: np.save(file, planes(x)),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("form", SAVERS)
def test_16_bit_files_keep_their_depth(form, channels):
    SAVERS[form](file := io.BytesIO(), DEEP[..., :channels])
    found = read_image(file, Contract(channels, 6, 9))
    assert found.dtype.type is np.uint16 and (found == planes(DEEP[..., :channels])).all()


def test_float_chips_use_the_declared_range(tmp_path):
    chip = RANDOM.uniform(-40, 10, (6, 9)).astype(np.float32)
    tifffile.imwrite(tmp_path / "chip.tif", chip)
    decibels = Contract(1, 6, 9, None, "float", -40, 10)
    unit, _ = decibels.to_unit(read_image(tmp_path / "chip.tif", decibels)[None])
    np.testing.assert_allclose(unit[0, 0], (chip + 40) / 50, atol=1e-6)
    with pytest.raises(GuardError, match=r"chip\.tif.*--range"):
        read_image(tmp_path / "chip.tif", Contract(1, 6, 9))


def test_crop_and_resize():
    image = Image.fromarray(COLOUR)
    assert (read_image(image, Contract(3, 4, 4, "crop")) == planes(COLOUR[1:5, 2:6])).all()
    assert (
        read_image(image, Contract(3, 4, 5, "resize")) == planes(np.asarray(image.resize((5, 4), Image.BILINEAR)))
    ).all()
    assert (
        read_image(Image.fromarray(np.full((6, 9), 40_000, np.uint16)), Contract(1, 4, 5, "resize")) == 40_000
    ).all()
    for contract, message in ((Contract(3, 8, 8, "crop"), "too small"), (Contract(3, 4, 4), "--fit")):
        with pytest.raises(GuardError, match=message):
            read_image(image, contract)


def test_paths_and_pil_images_give_the_arrays_verdict(guard, pixels, tmp_path):
    padded = Image.fromarray(np.pad(pixels[0, 0], 3, constant_values=200))
    padded.save(tmp_path / "8.png")
    Image.fromarray(pixels[0, 0].astype(np.uint16) * 257).save(tmp_path / "16.png")
    sources = [tmp_path / "8.png", str(tmp_path / "16.png"), padded, Image.open(tmp_path / "16.png"), pixels[0]]
    np.testing.assert_allclose(guard.check(sources).score, guard.check(pixels[[0] * 5]).score, atol=1e-3)
    assert len(guard.check(tmp_path / "8.png")) == 1


def test_unreadable_and_oversized_files_are_named(guard, tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:60])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for name, cause in (("cut.png", ""), ("absent.png", ""), ("huge.png", "limit"), ("pickled.npy", "pickle")):
        with pytest.raises(GuardError, match=f"{name}.*{cause}"):
            guard.check(tmp_path / name)


def test_clutter_in_folders_is_skipped(tmp_path):
    for name in ("a/x.JPG", "a/.DS_Store", "a/._x.JPG", "Thumbs.db", "__MACOSX/a/x.png", ".ipynb_checkpoints/x.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / "a/x.JPG"]
