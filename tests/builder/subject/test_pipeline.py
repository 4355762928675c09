import numpy as np
import pytest
import timm
import torch
from conftest import write_folder
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

from builder.images.image_set import read_item
from builder.images.sources import open_source
from builder.options import Options
from builder.subject import pipeline
from builder.subject.classifier import Classifier
from builder.subject.preflight import examine
from sdk import GuardError
from sdk.files import read_image

PHOTO = np.random.default_rng(0).integers(256, size=(45, 62, 3), dtype=np.uint8)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
CPU = torch.device("cpu")


def assert_same_input(options, transform):
    wanted = transform(Image.fromarray(PHOTO))
    contract = pipeline.contract_for([PHOTO], len(wanted), options)
    unit = torch.from_numpy(contract.to_unit(read_image(Image.fromarray(PHOTO), contract)[None])[0])
    found = Classifier(nn.Identity(), options.mean, options.std).raw_output(unit)[0]
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(24), v1.CenterCrop(19), v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [
            v1.Compose([v1.Resize((20, 30), Image.BICUBIC)]),
            v1.ToTensor(),
            v1.Normalize(1, 2),
            v1.Normalize(MEAN, STD),
        ],
        [v1.Resize(24), v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
        [v1.ToTensor(), v1.CenterCrop((20, 31))],
        [v1.Resize((20, 20)), v1.Grayscale(), v1.ToTensor()],
        [v1.Grayscale(3), v1.Resize(20), v1.CenterCrop(20), v1.ToTensor()],
        [v2.Resize(24, v1.InterpolationMode.NEAREST_EXACT), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        [v2.Resize(24), v2.CenterCrop(19), v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120], [60])],
        [models.ResNet50_Weights.IMAGENET1K_V2.transforms()],
        [timm.data.create_transform(32, crop_pct=0.9, interpolation="bicubic")],
    ],
)
def test_a_transform_is_read_into_the_same_input(steps):
    transform = v1.Compose(steps)
    assert_same_input(pipeline.complete(Options(preprocess=transform), nn.Identity(), [PHOTO], False), transform)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v1.RandomResizedCrop(8), v1.ToTensor()], "RandomResizedCrop"),
        ([v1.ToTensor(), lambda image: image * 2], "function"),
        ([v1.ToTensor(), v1.Resize(8)], "resizes a tensor"),
        ([v1.CenterCrop(9), v1.Resize(8), v1.ToTensor()], "Resize"),
        ([v1.Resize(8, max_size=9), v1.ToTensor()], "Resize"),
        ([v1.Resize(8)], "ToTensor"),
        ([timm.data.create_transform(32, crop_mode="border")], "ResizeKeepRatio"),
    ],
)
def test_a_transform_without_an_equivalent_is_refused(steps, message):
    with pytest.raises(GuardError, match=message):
        pipeline.complete(Options(preprocess=v1.Compose(steps)), nn.Identity(), [PHOTO], False)


def timm_like(name):
    network = nn.Conv2d(3, 4, 1)
    network.pretrained_cfg = timm.get_pretrained_cfg(name).to_dict()
    return network


@pytest.mark.parametrize("size", [None, 96])
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "convnext_base.fb_in22k_ft_in1k_384", "volo_d4_448.sail_in1k"])
def test_a_pretrained_timm_model_brings_its_pipeline(name, size):
    network = timm_like(name)
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": size}, model=network))
    assert_same_input(pipeline.complete(Options(size=size), network, [PHOTO], True), transform)


def test_a_checkpoint_gets_timms_pipeline_only_where_nothing_else_gives_a_size():
    network, mixed = timm_like("resnet18.a1_in1k"), [PHOTO, PHOTO[1:]]
    for options, images in ((Options(size=224, resize=256), mixed), (Options(), [PHOTO])):
        assert pipeline.complete(options, network, images, False) == options
    assert pipeline.complete(Options(), network, mixed, False).resize == 235


def test_arrays_of_the_final_size_are_not_resized_again():
    contract = pipeline.contract_for([PHOTO], 3, Options(size=(45, 62), resize=50))
    assert np.array_equal(read_item(open_source(PHOTO[None]), 0, contract), PHOTO.transpose(2, 0, 1))


def test_a_wrong_crop_is_named_and_its_fix_works(model, splits, tmp_path):
    images, labels = (part[:100] for part in splits["holdout"])
    large = F.interpolate(F.pad(images.float(), (1, 1, 1, 1)), scale_factor=3).byte()
    sources = [open_source(write_folder(tmp_path, large, labels))]
    with pytest.raises(GuardError, match=r"with --size 16 --resize 18\."):
        examine(model, sources, Options(size=16, fit="crop"), CPU)
    assert examine(model, sources, Options(size=16, resize=18), CPU).contract.fit == "crop"


def test_a_bgr_model_is_named_and_its_fix_works(model, splits):
    images, labels = (part[:100] for part in splits["holdout"])
    blue = torch.cat([images.roll(1, 0), images.roll(2, 0), images], 1)
    first_channel = nn.Conv2d(3, 1, 1, bias=False)
    first_channel.weight.data = torch.eye(3)[:1, :, None, None]
    network, sources = nn.Sequential(first_channel, model), [open_source((blue, labels))]
    with pytest.raises(GuardError, match=r"with --bgr\."):
        examine(network, sources, Options(), CPU)
    subject = examine(network, sources, Options(bgr=True), CPU)
    assert torch.equal(subject.classifier(blue / 255).argmax(1), model(images / 255).argmax(1))
