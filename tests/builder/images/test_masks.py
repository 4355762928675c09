import numpy as np
import pytest
import torch
from PIL import Image

from builder.images import image_set
from builder.images.masks import drawn_region
from builder.images.sources import open_source
from sdk import GuardError
from sdk.contract import Contract

REGION = np.hypot(*np.mgrid[-13:19, -17:15]) < 9
WHITE = Image.fromarray(REGION.astype(np.uint8) * 255)


def with_palette(indices, *colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.jpg", WHITE),
        ("a.jpg", Image.fromarray(REGION[:, :, None] * np.uint8([255, 0, 0]))),
        ("a.webp", WHITE),
        ("a.gif", WHITE),
        ("a.png", Image.fromarray(REGION.astype(np.uint8))),
        ("a.png", with_palette(REGION, (68, 1, 84), (253, 231, 37))),
        ("a.tif", with_palette(REGION, (255, 255, 255), (255, 0, 0))),
        ("a.png", with_palette(REGION, (0, 0, 0), (0, 0, 0))),
        ("a.png", with_palette(~REGION, (255, 255, 255), (0, 0, 0))),
        ("a.png", Image.merge("RGBA", [Image.new("L", WHITE.size)] * 3 + [WHITE])),
    ],
)
def test_a_mask_is_the_region_that_was_drawn(name, image, tmp_path):
    image.save(tmp_path / name)
    assert np.array_equal(drawn_region(tmp_path / name), REGION)


def test_masks_follow_their_images_and_bad_ones_are_named(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        WHITE.save(tmp_path / name / "a.png")

    def decode(**settings):
        contract = Contract(1, 20, 20, "crop", **settings)
        return image_set.decode(
            open_source(tmp_path / "images"), contract, torch.device("cpu"), masks=tmp_path / "masks"
        )

    images = decode(resize=24)
    assert images.masks()[images.images() > 0].all() and not images.masks().all()
    for mask, message in ((WHITE.resize((40, 40)), "one size"), (Image.new("L", WHITE.size), "empty")):
        mask.save(tmp_path / "masks/a.png")
        with pytest.raises(GuardError, match=message):
            decode()
