import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from builder.networks.guarded import Guarded
from conftest import BACKENDS, KEY, TINY, write_folder
from torch import nn

from builder.bundling import export
from builder.commands import pack as pipeline
from builder.compute import seeded
from builder.learning import fed, hardening
from sdk import Guard, GuardError
from sdk.bundle import Bundle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_same_seed_and_key_give_the_same_bundle_even_after_an_interruption(
    tiny_pack, tmp_path, monkeypatch, capsys
):
    state = torch.get_rng_state()
    summary, first = tiny_pack(out=tmp_path / "first")
    assert torch.equal(state, torch.get_rng_state())
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(fed, "tune_branch", interrupt)
        tiny_pack(out=tmp_path / "second")
    assert not (tmp_path / "second").exists()
    with monkeypatch.context() as patched:
        patched.setattr(hardening, "harden", lambda *_: pytest.fail("the finished stage ran again"))
        _, second = tiny_pack(out=tmp_path / "second")
    # Within one process, torch numbers the class names in each new graph differently.
    differing = {name for name, content in contents(first).items() if content != contents(second)[name]}
    assert differing <= {"graph.pt", "manifest.json"}
    assert replace(Bundle.open(second).manifest, files={}) == replace(summary.manifest, files={})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
    assert KEY not in str(summary) + "".join(capsys.readouterr())

    _, replaced = tiny_pack(out=second, key=None)
    assert contents(replaced)["weights.safetensors"] != contents(first)["weights.safetensors"]


def test_a_failed_pack_leaves_an_existing_bundle_as_it_was(tiny_pack, bundle_copy, monkeypatch):
    before = contents(bundle_copy)
    monkeypatch.setattr(pipeline, "confirm", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny_pack(out=bundle_copy)
    assert contents(bundle_copy) == before


def test_a_users_files_are_never_replaced(tiny_pack, bundle_copy):
    (bundle_copy / "notes.txt").write_text("mine")
    with pytest.raises(GuardError, match=r"notes\.txt"):
        tiny_pack(out=bundle_copy)
    with pytest.raises(GuardError, match="Cannot write"):
        tiny_pack(out=bundle_copy / "notes.txt" / "bundle")
    assert (bundle_copy / "notes.txt").read_text() == "mine"


def test_fed_of_the_classifier_changes_a_copy_and_has_a_limit(tiny_pack, model, pixels, tmp_path, monkeypatch):
    live = copy.deepcopy(model).train()
    summary, out = tiny_pack(live, fed="both", effort=replace(TINY, fed_steps=20), max_accuracy_drop=0.5)
    assert "Labels changed by FED" in str(summary)
    assert not np.allclose(Guard.load(out).check(pixels).logits, model(torch.from_numpy(pixels) / 255), atol=1e-3)
    assert live.training and all(map(torch.equal, live.state_dict().values(), model.state_dict().values()))
    monkeypatch.setattr(fed, "CLASSIFIER_RATE", 1.0)
    with pytest.raises(GuardError, match="--max-accuracy-drop"):
        tiny_pack(out=tmp_path / "ruined", fed="classifier", effort=replace(TINY, fed_steps=10))


@pytest.mark.parametrize("transform", ["flip", "ffx"])
def test_other_keyed_transforms_export(tiny_pack, transform):
    summary, _ = tiny_pack(transform=transform)
    assert summary.manifest.about.left_out == {}


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def test_a_model_without_an_onnx_form_still_packs(tiny_pack, model, pixels):
    network = Wrapped(model, after=lambda logits: logits + 0 * logits.kthvalue(2, 1, True).values)
    summary, out = tiny_pack(network, precisions=["int8"])
    assert "kthvalue" in summary.manifest.about.left_out["onnx"] and "Left out: int8" in str(summary)
    assert len(Guard.load(out).check(pixels)) == len(pixels)
    with pytest.raises(GuardError, match="no ONNX"):
        Guard.load(out, backend="onnx")


@pytest.mark.parametrize("size", [(7, 7), (3, None), 2])
def test_adaptive_pooling_to_any_size_runs_on_every_backend(tiny_pack, pixels, size):
    with seeded(0):
        layers = nn.Conv2d(1, 4, 3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(size), nn.Flatten(), nn.LazyLinear(10)
        network = nn.Sequential(*layers)
        expected = network(torch.from_numpy(pixels) / 255).detach()
    _, out = tiny_pack(network, holdout=pixels[:100], min_accuracy=0)
    for backend in BACKENDS:
        np.testing.assert_allclose(Guard.load(out, "cpu", backend).check(pixels).logits, expected, atol=1e-4)


def test_a_compiled_parallel_model_that_calls_view(tiny_pack, model, pixels):
    layers = [*model[:-2], Wrapped(model[-1], before=lambda maps: maps.view(maps.shape[0], -1))]
    _, out = tiny_pack(torch.compile(nn.DataParallel(nn.Sequential(*layers))))
    np.testing.assert_allclose(Guard.load(out).check(pixels).logits, model(torch.from_numpy(pixels) / 255), atol=1e-3)


@pytest.mark.skipif("openvino" not in BACKENDS, reason="needs OpenVINO")
def test_a_crash_inside_openvino_leaves_only_openvino_out(tiny_pack, monkeypatch):
    run, crash = subprocess.run, [sys.executable, "-c", "import os; os._exit(139)"]
    monkeypatch.setattr(subprocess, "run", lambda _, **options: run(crash, **options))
    summary, out = tiny_pack(precisions=["int8"])
    assert {"openvino", "int8-openvino"} <= summary.manifest.about.left_out.keys()
    assert Guard.load(out, "cpu").backend == "onnx"


def test_a_trace_that_baked_in_the_batch_size_is_refused(tiny_pack, model):
    with pytest.raises(GuardError, match="batch"):
        tiny_pack(Wrapped(model, after=lambda logits: logits.view(len(logits), -1)))


def test_an_export_that_differs_is_never_published(tiny_pack, model, tmp_path, monkeypatch):
    write = export.write_torchscript
    skewed = Wrapped(model, after=lambda logits: logits * 1.01)
    monkeypatch.setattr(export, "write_torchscript", lambda g, *rest: write(Guarded(skewed, g.twin, g.fusion), *rest))
    with pytest.raises(GuardError, match="differs"):
        tiny_pack()
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(("shape", "outputs"), [((3, 9, 13), 1), ((5, 11, 8), 2), ((4, 10, 10), 1000)])
def test_odd_shapes_and_class_counts_without_labels(tiny_pack, shape, outputs):
    with seeded(0):
        images = torch.rand(100, *shape)
        network = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(images[0].numel(), momentum=1), nn.Linear(images[0].numel(), outputs)
        )
        network(images)
    summary, out = tiny_pack(Wrapped(network, after=lambda logits: {"logits": logits}), holdout=images)
    assert "labels stand in" in str(summary)
    logits = network.eval()(images).detach()
    expected = (logits[:, 0] > 0).long() if outputs == 1 else logits.argmax(1)
    assert torch.equal(Guard.load(out).check(images).label, expected)
    assert torch.equal(Guard.load(out).check(images[:2], logits=logits[:2].squeeze(1)).label, expected[:2])


def test_12_bit_chips_with_masks(tiny_pack, model, splits, tmp_path):
    images, labels = (part[:100] for part in splits["holdout"])
    chips = (images[:, 0].numpy() * (4095 / 255)).round().astype(np.uint16)
    for index, (chip, label) in enumerate(zip(chips, labels.tolist(), strict=True)):
        (tmp_path / f"chips/{label}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / f"chips/{label}/{index}.tif", chip)
    masks = write_folder(tmp_path / "masks", (images > 0).byte(), labels)
    _, out = tiny_pack(holdout=tmp_path / "chips", range=(0, 4095), masks=masks)
    guard = Guard.load(out)
    assert guard.contract.levels == 4095
    np.testing.assert_allclose(
        guard.check(chips).logits, model(torch.from_numpy(chips[:, None] / 4095).float()), atol=1e-3
    )
    with pytest.raises(GuardError, match=r"\[0, 4095\]"):
        guard.check(chips * 16)
