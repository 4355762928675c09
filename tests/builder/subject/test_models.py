import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from conftest import HAS_TORCHSCRIPT

from builder.subject.models import load_model
from sdk import Guard, GuardError, backends
from sdk.backends.graphs import using_jit
from sdk.scoring import as_logits

FACTORY = "from torch import nn\n\ndef make():\n    return nn.Sequential(nn.Flatten(), nn.Linear(4, 3))\n"


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed("module.", state), "best_prec1": 93.4},
        lambda state: {"model": prefixed("_orig_mod.module.", state), "epoch": 3},
        lambda state: {"state_dict": prefixed("model.", state)},
    ],
)
def test_checkpoints_as_users_save_them(wrap, tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    state = load_model(f"{tmp_path}/net.py:make", None).state_dict()
    torch.save(wrap(state), tmp_path / "weights.th")
    assert torch.equal(load_model(f"{tmp_path}/net.py:make", tmp_path / "weights.th")[1].weight, state["1.weight"])


def test_a_module_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_models").mkdir()
    (tmp_path / "my_models/net.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    assert load_model("my_models.net:make", None)(torch.ones(1, 4)).shape == (1, 3)


@pytest.mark.parametrize("spec", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_classes_and_channels_come_from_the_weights(spec, tmp_path):
    if spec.startswith("timm"):
        original = timm.create_model("test_resnet", num_classes=7, in_chans=5)
    else:
        original = torchvision.models.squeezenet1_1(num_classes=7)
        original.features[0] = torch.nn.Conv2d(5, 64, 3, 2)
    safetensors.torch.save_file(original.state_dict(), tmp_path / "w.safetensors")
    images = torch.rand(2, 5, 40, 40)
    assert torch.equal(load_model(spec, tmp_path / "w.safetensors").eval()(images), original.eval()(images))


@pytest.mark.parametrize("form", ["scripted.pt"] * HAS_TORCHSCRIPT + ["exported.pt2"])
def test_saved_graphs_pack(form, tiny_pack, model, pixels, tmp_path):
    images = torch.from_numpy(pixels) / 255
    with using_jit():
        if form == "scripted.pt":
            torch.jit.script(model).save(tmp_path / form)
        else:
            torch.export.save(torch.export.export(model, (images[:1],)), tmp_path / form)
    _, out = tiny_pack(str(tmp_path / form), every_graph=True)
    np.testing.assert_allclose(Guard.load(out, backend="onnx").check(images).logits, model(images), atol=1e-3)


def test_mistakes_name_their_fix(tmp_path):
    torch.save({"args": argparse.Namespace()}, tmp_path / "pickled.pt")
    torch.save({"other.weight": torch.ones(1), "more.weight": torch.ones(1)}, tmp_path / "other.pt")
    for spec, weights, message in (
        ("resnet18", None, "torchvision:NAME"),
        ("torchvision:resnet18", None, "--weights"),
        ("torchvision:nonesuch", "other.pt", "nonesuch"),
        ("torchvision:squeezenet1_1", "pickled.pt", "could run code"),
        ("torchvision:squeezenet1_1", "other.pt", "does not fit"),
        (str(tmp_path / "other.pt"), None, "not a TorchScript file"),
    ):
        with pytest.raises(GuardError, match=message):
            load_model(spec, weights and tmp_path / weights)


def test_logits_are_found_in_any_output():
    logits = torch.randn(2, 3)
    for output in (
        (logits, None),
        [logits],
        {"out": logits},
        {"logits": logits, "x": 1},
        argparse.Namespace(logits=logits),
    ):
        assert as_logits(output) is logits
    assert as_logits(logits[:, :, None, None]).shape == (2, 3)
    assert as_logits(torch.tensor([2.0, -2.0])).tolist() == [[-1, 1], [1, -1]]


def test_a_torchscript_file_without_torchscript_names_the_extra(monkeypatch):
    monkeypatch.setattr(backends, "is_installed", lambda name: name != "torchscript")
    with pytest.raises(GuardError, match=r"advguard\[torchscript\]"):
        load_model(str(Path(__file__).parents[2] / "format-1/bundle/graph.pt"), None)
