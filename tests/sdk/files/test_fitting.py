import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from sdk import GuardError
from sdk.contract import FORMAT_1_FIELDS, INTERPOLATIONS, Contract
from sdk.files import read_image

SIDES = st.integers(5, 40)
SIZES = st.tuples(SIDES, SIDES)


def photo(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


@given(SIZES, SIDES | SIZES, SIZES, st.sampled_from(INTERPOLATIONS))
def test_resize_then_crop_gives_torchvisions_pixels(given_size, resize, crop, interpolation):
    steps = [transforms.Resize(resize, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(crop)]
    wanted = transforms.Compose([*steps, transforms.PILToTensor()])(photo(*given_size))
    contract = Contract(3, *crop, "crop", resize=resize, interpolation=interpolation)
    assert np.array_equal(read_image(photo(*given_size), contract), wanted)


@given(st.integers(0, 9), st.integers(0, 9))
def test_new_bundles_crop_as_torchvision_and_format_1_as_before(down, across):
    image, contract = photo(8 + down, 8 + across), Contract(3, 8, 8, "crop")
    assert np.array_equal(read_image(image, contract), transforms.PILToTensor()(transforms.CenterCrop(8)(image)))
    old = Contract.from_manifest(contract.to_manifest(1), 1)
    assert np.array_equal(
        read_image(image, old).transpose(1, 2, 0), np.array(image)[down // 2 :, across // 2 :][:8, :8]
    )


def test_a_contract_survives_its_manifest():
    contract = Contract(3, 8, 8, "crop", resize=(9, 10), interpolation="bicubic", grey="after", magnitude="peak")
    assert Contract.from_manifest(json.loads(json.dumps(contract.to_manifest(2))), 2) == contract
    assert tuple(contract.to_manifest(1)) == FORMAT_1_FIELDS


@pytest.mark.parametrize("white", [np.float32(1), np.uint16(65535)])
def test_overshoot_at_edges_stays_in_range(white, tmp_path):
    np.save(tmp_path / "edge.npy", (np.eye(8) * white).astype(white.dtype))
    found = read_image(tmp_path / "edge.npy", Contract(1, 20, 20, "resize", interpolation="lanczos"))
    assert (found.dtype, found.min(), found.max()) == (white.dtype, 0, white)


def test_a_crop_does_not_keep_its_file_in_memory():
    assert read_image(photo(200, 200), Contract(3, 8, 8, "crop")).flags.owndata


def test_a_sliver_is_not_enlarged_past_the_limit():
    with pytest.raises(GuardError, match="limit"):
        read_image(photo(1, 5000), Contract(3, 224, 224, "crop", resize=256))
