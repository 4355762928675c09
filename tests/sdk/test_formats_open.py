"""A bundle of each released format still gives the verdicts that it gave."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BACKENDS, HAS_TORCHSCRIPT, command

import builder
from sdk import Guard, GuardError, backends
from sdk.bundle import Bundle

TESTS = Path(__file__).parents[1]


def fixture(version):
    expected = json.loads((TESTS / f"format-{version}/expected.json").read_text())
    return TESTS / f"format-{version}/bundle", np.array(expected["images"], np.uint8), expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("version", [1, 2])
def test_each_format_gives_its_verdicts(version, backend):
    folder, images, expected = fixture(version)
    if (version, backend, HAS_TORCHSCRIPT) == (1, "torch", False):
        with pytest.raises(GuardError, match=r"advguard\[torchscript\]"):
            Guard.load(folder, "cpu", backend)
        return
    guard = Guard.load(folder, "cpu", backend)
    verdict = guard.check(images)
    assert (verdict.label.tolist(), verdict.flagged.tolist()) == (expected["label"], expected["flagged"])
    np.testing.assert_allclose(verdict.score, expected["score"], atol=5e-3)
    assert guard.false_alarms_of == {1: "all", 2: "correct"}[version]


@pytest.mark.parametrize("version", [1, 2] if HAS_TORCHSCRIPT else [2])
def test_each_format_has_gradients_and_its_parts(version):
    folder, images, expected = fixture(version)
    module, images = Guard.load(folder).differentiable(), (torch.from_numpy(images) / 255).requires_grad_()
    logits, twin_logits, score = module(images)
    np.testing.assert_allclose(score.detach(), expected["score"], atol=5e-3)
    assert torch.allclose(module.twin(images), twin_logits) and torch.allclose(module.classifier(images), logits)
    assert torch.allclose(module.fusion(logits, twin_logits), score) or version > 1
    assert module.fusion(logits.roll(1, 1), twin_logits).mean() > module.fusion(logits, twin_logits).mean()
    assert torch.autograd.grad(score.sum(), images)[0].abs().sum() > 0


def test_format_1_is_calibrated_into_format_1(splits, tmp_path):
    folder, images, expected = fixture(1)
    builder.calibrate(folder, holdout=splits["test"], out=tmp_path / "new")
    old, new = (json.loads((path / "manifest.json").read_text()) for path in (folder, tmp_path / "new"))
    assert new.keys() == old.keys() and (new["format_version"], new["input"]) == (1, old["input"])
    np.testing.assert_allclose(Guard.load(tmp_path / "new").check(images).score, expected["score"], atol=5e-3)
    assert "Caught, DeepFool             29 of 29" in command("inspect", folder)[1]
    with pytest.raises(GuardError, match="format 2"):
        Guard.load(folder, false_alarms_of="correct")


def test_without_torchscript_the_extra_is_named_and_the_rest_works(monkeypatch):
    installed = backends.is_installed
    monkeypatch.setattr(backends, "is_installed", lambda name: name != "torchscript" and installed(name))
    (old, *_), (new, images, expected) = fixture(1), fixture(2)
    for call in (lambda: Guard.load(new, backend="torchscript"), Guard.load(old).differentiable):
        with pytest.raises(GuardError, match=r"^[^.]*advguard\[torchscript\]\)\.$"):
            call()
    assert backends.usable(Bundle.open(new), backends.Runtime())[-1] == "torch"
    assert Guard.load(new, backend="torch").check(images).flagged.tolist() == expected["flagged"]


def test_an_idle_gpu_is_pointed_out(monkeypatch):
    monkeypatch.setattr(backends, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(RuntimeWarning, match="there is a GPU"):
        assert Guard.load(fixture(2)[0]).device == "cpu"
