from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from conftest import BACKENDS, TINY
from torch import nn
from torch.nn import functional as F

import builder
from builder.attacks.adaptive import WhiteBox
from builder.commands.pack import prepare
from builder.compute import seeded
from builder.evaluation.plan import Plan
from builder.images import decode, open_source
from builder.learning import Stages, hardening, origins, transfer
from builder.learning.trunks import Trunks
from builder.networks.pretrained import PretrainedTrunk
from builder.options import Options
from sdk import Guard, GuardError
from sdk.contract import Contract

SPEC = "timm:test_resnet"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Seeded weights stand in for a download. Returns the list of downloads; put None first to cut the line."""
    create, downloads = timm.create_model, []

    def seeded_model(name, pretrained=False):
        if pretrained and downloads[:1] == [None]:
            raise ConnectionError("no route")
        downloads.extend([name] * pretrained)
        with seeded(0):
            return create(name, zero_init_last=False)

    monkeypatch.setattr(timm, "create_model", seeded_model)
    monkeypatch.setattr(origins, "ACCURATE", SPEC)
    monkeypatch.setattr(origins, "HARDENED", SPEC)
    return downloads


def in_colour(images):
    return F.interpolate(images.repeat(1, 3, 1, 1), 32)


@pytest.fixture
def photographs(model, splits):
    """A classifier of 32-pixel colour images, and `pack`'s keywords for it."""
    network = nn.Sequential(nn.Conv2d(3, 1, 2, 2, bias=False), model)
    nn.init.constant_(network[0].weight, 1 / 12)
    sets = {name: (in_colour(splits[name][0][:200]), splits[name][1][:200]) for name in ("train", "holdout")}
    return network, sets


@pytest.fixture
def twin_for(photographs, tmp_path):
    def make(train_count=200, **options):
        network, sets = photographs
        train = tuple(part[:train_count] for part in sets["train"])
        settings = Options(**{"effort": TINY, "key": "k", "device": "cpu"} | options)
        return Trunks(prepare(network, train, sets["holdout"], settings, Stages(tmp_path))[0]).twin()

    return make


@pytest.mark.parametrize(
    ("fresh", "pretrained", "is_pretrained", "downloads"),
    [(0.2, 0.1, False, 0), (0.6, 0.55, False, 1), (0.6, 0.2, True, 2)],
)
def test_held_out_images_choose_the_trunk(twin_for, hub, monkeypatch, fresh, pretrained, is_pretrained, downloads):
    monkeypatch.setattr(
        hardening, "doubt", lambda trunk, _: pretrained if isinstance(trunk, PretrainedTrunk) else fresh
    )
    twin, facts = twin_for()
    assert isinstance(twin.trunk, PretrainedTrunk) == (twin.hardened is not None) == is_pretrained
    assert len(hub) == downloads and f"{1 - fresh:.0%}" in facts["twin_choice"]


def test_without_the_hub_the_pack_stops_and_a_file_serves(twin_for, hub, tmp_path):
    hub.append(None)
    with pytest.raises(GuardError, match=r"huggingface.co.*FIRST,SECOND.*--pretrained-twin none"):
        twin_for()
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path / "weights.safetensors")
    for asked in (file, f"{SPEC}={file},{file}"):
        assert twin_for(pretrained_twin=asked)[1]["pretrained_twin"] == f"{SPEC},{SPEC}"
    for wrong in ("resnet18", "timm:nonesuch", f"{SPEC},", f"{SPEC},{SPEC},{SPEC}"):
        with pytest.raises(GuardError, match="--pretrained-twin takes"):
            twin_for(pretrained_twin=wrong)


def test_grey_chips_need_no_hub_and_the_summary_says_so(tiny_pack, model, splits, hub):
    hub.append(None)
    network = nn.Sequential(nn.AvgPool2d(2), model)
    chips = F.interpolate(splits["holdout"][0][:200], 32), splits["holdout"][1][:200]
    assert "the hub gave no pretrained trunk" in str(tiny_pack(network, holdout=chips, pretrained_twin=None)[0])


def test_the_key_decides_both_trunks_unless_there_are_too_few_images_to_tune(twin_for):
    one, other = (twin_for(pretrained_twin=SPEC, key=key)[0] for key in "ab")
    assert not torch.equal(one.trunk.head.weight, other.trunk.head.weight)
    assert not torch.equal(one.hardened.head.weight, other.hardened.head.weight)
    twin, facts = twin_for(train_count=19)
    assert twin.hardened is None and not facts["twin_is_tuned"] and "under 2 training images" in facts["twin_choice"]


def test_a_networks_own_head_is_kept_only_for_the_same_classes(splits):
    images = decode(open_source(splits["train"][0][:40]), Contract(1, 16, 16), torch.device("cpu"))
    own_head = (network := origins.Origin(SPEC).load()).get_classifier()
    trunk = PretrainedTrunk(network, (1, 16, 16), 1000, 32).requires_grad_(False)
    logits = own_head(trunk.features(images.images())).detach()
    transfer.distil(trunk, own_head, images, 3 * logits + 5)
    assert torch.equal(trunk.head.weight, own_head.weight)
    transfer.distil(trunk, own_head, images, logits.roll(1, 1))
    assert (trunk(images.images()).argmax(1) == logits.roll(1, 1).argmax(1)).float().mean() > 0.9


def test_two_trunks_go_through_every_graph_the_attackers_and_a_second_pack(tiny_pack, photographs, hub, tmp_path):
    (network, sets), effort = photographs, replace(TINY, twin_samples=2000, twin_epochs=2)
    summary, out = tiny_pack(network, **sets, pretrained_twin=SPEC, every_graph=True, effort=effort)
    assert f"from {SPEC} at 64 pixels, hardened at 8.0/255" in str(summary) and not summary.manifest.about.left_out
    pixels = sets["holdout"][0][:20]
    scores = [Guard.load(out, "cpu", backend).check(pixels).score for backend in BACKENDS]
    np.testing.assert_allclose(scores, [scores[0]] * len(scores), atol=0.02, rtol=0.01)

    module = Guard.load(out, "cpu").differentiable()
    logits, twin_logits, _ = module(pixels / 255)
    assert module.fusion(logits, twin_logits).shape == (20,)
    seen = module.parts.see(pixels / 255)
    assert [part.shape for part in seen] == [(20, 10), (20,), (20, 10)]
    assert torch.equal(WhiteBox(module.classifier, module.parts, 0).twin(pixels / 255), seen[2])
    agreeing = F.one_hot(logits.argmax(1), 10) * 50.0
    assert (module.parts.fusion(logits, logits, seen[1], -agreeing)[1][:, 0] > 10).all()  # either trunk can object

    plan = Plan(2, 30, 2, 1, (10,), 2, 0, 1, 1, 64, attackers=("no_key",))
    assert builder.evaluate(out, data=sets["holdout"], out=tmp_path / "report", effort=plan, eps=0.03).evasion["no_key"]
    hub[:] = [None]
    again = tiny_pack(network, tmp_path / "again", **sets, twin_from=out)[1]
    assert Guard.load(again, "cpu").check(pixels).twin_label.tolist() == twin_logits.argmax(1).tolist()


@pytest.mark.parametrize(("shape", "levels"), [((3, 224, 224), 4), ((3, 32, 32), 8), ((1, 128, 128), 8)])
def test_the_default_budget_suits_the_images(shape, levels):
    assert Options().eps_for(Contract(*shape)) == levels / 255
    assert Options(eps=0.1).eps_for(Contract(*shape)) == 0.1
