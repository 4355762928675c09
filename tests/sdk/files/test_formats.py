import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdk import GuardError, inputs
from sdk.contract import Contract
from sdk.files import read_image

COLOUR = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
GREY = COLOUR[:, :, 0]
PLAIN = Contract(3, 16, 24)


def read(content, contract=PLAIN):
    return read_image(io.BytesIO(content), contract).transpose(1, 2, 0)


def unit(content, contract=PLAIN):
    return contract.to_unit(read(content, contract)[None])[0][0]


def saved(format_name, pixels=COLOUR, **options):
    file = io.BytesIO()
    if format_name == "NPY":
        np.save(file, pixels)
    elif format_name == "HEIC":
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(file, **options)
    else:
        Image.fromarray(pixels).save(file, format_name, **options)
    return file.getvalue()


def tiff(*pages, **options):
    """Each page is its pixels, or its pixels and its own options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options.pop("file", {})) as writer:
        for page in pages:
            pixels, own = page if isinstance(page, tuple) else (page, {})
            writer.write(pixels, **{"metadata": None} | options | own)
    return file.getvalue()


def mstar(magnitude, native=b""):
    fields = f"native_header_length= {len(native)}\nNumberOfColumns= 24\nNumberOfRows= 16\nTargetType= t72\n"
    header = "\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= {:05d}\n" + fields + "[EndofPhoenixHeader]\n"
    values = np.stack([magnitude, np.full_like(magnitude, 6)]).astype(">f4")
    return header.format(len(header.format(0))).encode() + native + values.tobytes()


SECOND = {"save_all": True, "append_images": [Image.fromarray(255 - COLOUR)]}
SEVERAL = {
    "pages of two sizes": lambda: tiff(GREY.astype(np.uint16), np.zeros((8, 8), np.uint16)),
    "three grey pages": lambda: tiff(GREY, GREY, GREY),
    "an overview as large as the image": lambda: tiff(GREY, (GREY, {"subfiletype": 1})),
    "an image under the first": lambda: tiff((GREY, {"subifds": 1}), GREY),
    "too many overviews": lambda: tiff(GREY, *[(GREY[:2, :2], {"subfiletype": 1})] * 70),
    "a stack behind one page": lambda: tiff(np.stack([GREY] * 5), file={"imagej": True}, metadata={}, truncate=True),
    "16-bit animation": lambda: imagecodecs.apng_encode(np.stack([COLOUR, ~COLOUR]).astype(np.uint16)),
    **{name: lambda name=name: saved(name, **SECOND) for name in ("AVIF", "GIF", "MPO", "PNG", "WEBP")},
    **{
        f"joined {name}": lambda name=name: saved(name) * 2
        for name in ("AVIF", "BMP", "GIF", "HEIC", "JPEG", "NPY", "PNG", "PPM", "WEBP")
    },
    "joined plain PGM": lambda: b"P2 1 1 255\n7\n" * 2,
    "joined MSTAR": lambda: mstar(GREY / 255) * 2,
}


@pytest.mark.parametrize("form", SEVERAL)
def test_a_file_with_more_than_one_image_is_refused(form):
    with pytest.raises(GuardError, match="several"):
        read(SEVERAL[form]())


def test_a_stack_of_grey_arrays_is_not_one_colour_image():
    with pytest.raises(GuardError, match="may be 3 images"):
        read(saved("NPY", COLOUR.transpose(2, 0, 1)), Contract(1, 16, 24))


def test_a_photo_may_carry_previews_and_other_data():
    preview = {"save_all": True, "append_images": [Image.fromarray(COLOUR[::2, ::2])]}
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + saved("JPEG", GREY) * 2
    for content in (saved("MPO", **preview), saved("JPEG") + b"\0\0\0\x18ftypmp42", saved("JPEG", exif=thumbnail)):
        assert np.array_equal(read(content), read(saved("JPEG")))


@pytest.mark.parametrize(("name", "options"), [("AVIF", {"subsampling": "4:4:4"}), ("HEIC", {"chroma": 444})])
def test_avif_and_heic(name, options):
    assert np.abs(unit(saved(name, quality=100, **options)) - COLOUR / 255).mean() < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd", "predictor": True, "tile": (16, 16)},
        {"compression": "lerc"},
        {"compression": "webp", "compressionargs": {"lossless": True}},
        {"compression": "deflate", "tile": (512, 512)},
        {"file": {"bigtiff": True, "byteorder": ">"}},
    ],
)
def test_a_geotiff_gives_its_full_size_image(options):
    overview = COLOUR[::2, ::2], {"subfiletype": 1}
    mask = GREY > 0, {"subfiletype": 4, "photometric": "mask", "compression": None, "predictor": None}
    mask[1]["compressionargs"] = None
    assert np.array_equal(read(tiff(COLOUR, mask, overview, **options)), COLOUR)


@pytest.mark.parametrize(("bands", "photometric"), [(2, "minisblack"), (4, "minisblack"), (4, "rgb")])
def test_extra_bands_are_kept(bands, photometric):
    pixels = np.dstack([COLOUR, ~GREY])[:, :, :bands]
    extra = [0] * (1 if photometric == "rgb" else bands - 1)
    content = tiff(pixels, photometric=photometric, planarconfig="contig", extrasamples=extra)
    assert np.array_equal(read(content, Contract(bands, 16, 24)), pixels)


def test_huge_tiles_are_refused_before_they_are_decoded():
    content = tiff(GREY, tile=(32, 32))
    for tag in (322, 323):
        content = content.replace(struct.pack("<HHII", tag, 4, 1, 32), struct.pack("<HHII", tag, 4, 1, 2**15))
    with pytest.raises(GuardError, match="tiles of 32768"):
        read(content)


def netpbm(values, white, plain):
    body = " ".join(map(str, values.ravel())).encode() if plain else values.astype(">u2" if white > 255 else "u1")
    return b"P%d\n# a comment\n24 16\n%d\n" % (3 if plain else 6, white) + (body if plain else body.tobytes())


@given(st.sampled_from([15, 100, 1023, 4095, 16383, 65535]), st.sampled_from(["plain", "binary", "tiff"]))
def test_a_file_is_scaled_by_its_own_depth_unless_a_range_is_declared(white, form):
    values = (COLOUR / 255 * white).round().astype(np.uint16 if white > 255 else np.uint8)
    if form == "tiff" and white > 255:
        content = tiff(values, bitspersample=white.bit_length())
    else:
        content = netpbm(values, white, form == "plain")
    np.testing.assert_allclose(unit(content), values / white, atol=2e-3)
    for high in (white, np.iinfo(values.dtype).max):
        assert np.array_equal(
            read(content, Contract(3, 16, 24, None, values.dtype.name, 0, high, stated_range=True)), values
        )


def test_a_pnm_header_with_windows_line_ends():
    assert np.array_equal(read(b"P6\r\n24 16\r\n255\r\n" + COLOUR.tobytes()), COLOUR)


def test_format_1_reads_shallow_files_as_it_did():
    old, values = Contract.from_manifest(PLAIN.to_manifest(1), 1), COLOUR.astype(np.uint16) * 4
    assert np.array_equal(read(tiff(values, bitspersample=12), old), values)
    assert np.array_equal(read(content := netpbm(values, 1023, False), old), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("kind", ["int8", "int16", "int32"])
def test_signed_bands_need_a_range(kind):
    content = tiff((COLOUR.astype(int) - 128).astype(kind), photometric="rgb")
    np.testing.assert_allclose(unit(content, Contract(3, 16, 24, None, kind, -128, 127)), COLOUR / 255, atol=1e-6)
    with pytest.raises(GuardError, match="--range"):
        read(content)


RADAR = {
    "tiff": lambda level: tiff((level * np.exp(1j * GREY)).astype(np.complex64)),
    "npy": lambda level: saved("NPY", level * np.exp(1j * GREY.astype(float))),
    "mstar": mstar,
    "mstar with a native header": lambda level: mstar(level, bytes(512)),
}


@pytest.mark.parametrize("form", RADAR)
def test_radar_chips_are_judged_by_magnitude(form):
    level = (GREY + 1.0) / 300
    level[3, 4] = 2.18
    for settings, wanted in (
        ({}, level),
        ({"magnitude": "peak"}, level / 2.18),
        ({"kind": "float", "high": 2.5}, level / 2.5),
        ({"kind": "float", "magnitude": "db", "low": -40, "high": 0}, 1 + np.log10(level) / 2),
    ):
        found = unit(RADAR[form](level), Contract(1, 16, 24, **settings))
        np.testing.assert_allclose(found[:, :, 0], wanted.clip(0, 1), atol=2e-3)
    with pytest.raises(GuardError, match="--range"):
        read(RADAR[form](100 * level))


def test_complex_arrays_are_scaled_as_their_files_are():
    chip, contract = GREY / 200 * 1j, Contract(1, 16, 24, magnitude="peak")
    for given_chip in (chip, [chip]):
        (batch,) = inputs.chunks(given_chip, contract, 4, None)
        assert np.array_equal(batch[0, 0], read(saved("NPY", chip), contract)[:, :, 0])
    chip[0, 0] = np.inf
    assert np.isnan(contract.from_complex(chip[None])[0, 0, 0])


@given(st.sampled_from(["PPM", "NPY", "PNG", "TIFF", "MSTAR"]), st.integers(0, 400))
def test_a_truncated_file_is_refused(name, length):
    with pytest.raises(GuardError):
        read((mstar(GREY / 255) if name == "MSTAR" else saved(name))[:length])
