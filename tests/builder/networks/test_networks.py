import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from builder.compute import seeded
from builder.images import image_set
from builder.images.sources import open_source
from builder.networks.fusion import features
from builder.networks.keyed import BitFlip, BlockCipher, BlockShuffle
from builder.networks.texture import Texture
from builder.networks.twin import Stem, Trunk, Twin, choose_width
from sdk.contract import Contract


@given(st.binary(max_size=8), st.integers(1, 5), st.integers(2, 5))
def test_the_shuffle_is_one_permutation_for_all_blocks(key, channels, block):
    shuffle = BlockShuffle(key, (channels, block, block), block)
    one_block = torch.arange(channels * block**2.0).view(1, -1, block, block)
    images = one_block.repeat(1, 1, 2, 3)
    assert torch.equal(shuffle(images), shuffle(one_block).repeat(1, 1, 2, 3))
    assert torch.equal(shuffle(one_block).flatten().sort().values, one_block.flatten())


def test_the_shuffle_moves_pixels_between_the_first_layers_blocks():
    def heard_at(transform):
        images = torch.rand(1, 3, 8, 8, requires_grad=True)
        Stem((3, 8, 8), b"k", transform).eval()(images)[0, :, 0, 0].sum().backward()
        return images.grad != 0

    assert heard_at("none").sum() == heard_at("shuffle").sum() and not torch.equal(
        heard_at("none"), heard_at("shuffle")
    )


def test_keys_differ_and_the_other_transforms_change_half_of_each_block():
    assert not torch.equal(BlockShuffle(b"a", (3, 4, 4), 4).order, BlockShuffle(b"b", (3, 4, 4), 4).order)
    images = torch.full((1, 3, 8, 8), 51 / 255)
    assert BitFlip(b"a", (3, 8, 8), 4)(images).mul(255).round().unique(return_counts=True)[1].tolist() == [96, 96]
    cipher = BlockCipher(b"a", (3, 8, 8), 4)
    assert (cipher(images) != images).sum() == 96
    assert (cipher.table * 255).round().sort().values.tolist() == list(range(256))


def test_the_twin_sees_every_pixel_and_follows_the_classifiers_cost():
    images = torch.rand(2, 2, 7, 9, requires_grad=True)
    Twin((2, 7, 9), Trunk((2, 7, 9), 3, 16, b"k", "shuffle")).eval()(images)[0][:, 0].sum().backward()
    assert (images.grad != 0).all()
    assert choose_width((3, 32, 32), 10, 10**6, 48) < choose_width((3, 32, 32), 10, 10**9, 48)


@given(st.integers(2, 12), st.integers(0, 99))
def test_features_do_not_depend_on_which_class_is_which(classes, seed):
    with seeded(seed):
        logits, twin_logits, order = torch.randn(4, classes), torch.randn(4, classes), torch.randperm(classes)
    assert torch.allclose(features(logits, twin_logits), features(logits[:, order], twin_logits[:, order]), atol=1e-5)


@given(st.integers(1, 4), st.integers(1, 20), st.integers(1, 20), st.integers(2, 9))
def test_the_texture_layer_reads_every_pixel_of_any_shape(channels, rows, columns, block):
    images = torch.rand(2, channels, rows, columns, requires_grad=True)
    Texture((channels, rows, columns), 4, block).eval()(images).square().sum().backward()
    assert (images.grad != 0).all()


def test_whitened_filters_hear_a_faint_perturbation_and_survive_tf32():
    with seeded(0):
        smooth = F.interpolate(torch.rand(64, 3, 3, 3), size=32, mode="bicubic").clamp(0, 1)
        images = image_set.decode(open_source((255 * smooth).byte()), Contract(3, 32, 32), torch.device("cpu"))
        texture, clean = Texture((3, 32, 32), 32, 2).eval(), images.images()
        perturbed = clean + torch.randn_like(clean).sign() / 255
        assert texture(perturbed).std() < 1.01 * texture(clean).std()
        with texture.whitened(images, 8 / 255):
            pass
    assert texture(perturbed).std() > 1.5 * texture(clean).std()
    assert (texture.conv.weight.view(torch.int32) % 2**13 == 0).all()
