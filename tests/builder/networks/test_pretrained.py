import pytest
import timm
import torch

from builder.compute import seeded
from builder.images import image_set
from builder.images.sources import open_source
from builder.networks.pretrained import PretrainedTrunk
from sdk import Guard, GuardError
from sdk.contract import Contract

SPEC = "timm:test_resnet"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Seeded weights stand in for a download."""
    create = timm.create_model

    def seeded_model(name, pretrained):
        with seeded(0):
            return create(name, pretrained_cfg_overlay={"input_size": (3, 64, 64)}, zero_init_last=False)

    monkeypatch.setattr(timm, "create_model", seeded_model)


def test_a_trunk_with_the_classifiers_own_classes_learns_all_of_them_from_a_few_images(splits):
    images = image_set.decode(open_source(splits["train"][0][:8]), Contract(1, 16, 16), torch.device("cpu"))
    trunk, unseen = PretrainedTrunk(SPEC, (1, 16, 16), 1000), splits["test"][0][:20] / 255

    def classifier(batch):
        return 3 * trunk.network.forward_head(trunk._maps(batch)) + 5

    trunk.distil(classifier, images)
    assert torch.allclose(trunk(unseen).softmax(1), classifier(unseen).softmax(1), atol=1e-6)


def test_a_pretrained_twin_is_packed_and_named_in_the_summary(tiny_pack, splits, pixels):
    summary, out = tiny_pack(pretrained_twin=SPEC, train=tuple(part[:300] for part in splits["train"]))
    assert f"from {SPEC}, neither hardened nor secret" in str(summary)
    verdict = Guard.load(out, "cpu").check(pixels)
    assert (verdict.twin_label == verdict.label).mean() > 0.5


def test_other_sources_are_refused_and_a_weak_twin_is_pointed_out(tiny_pack):
    with pytest.raises(GuardError, match="timm:NAME"):
        tiny_pack(pretrained_twin="resnet18")
    assert "--pretrained-twin" in str(tiny_pack()[0])
