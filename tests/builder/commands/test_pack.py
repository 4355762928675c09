import copy
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from conftest import KEY, TINY, Wrapped, write_folder
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from builder.bundling.seal import representative
from builder.commands import demo
from builder.commands import pack as pipeline
from builder.compute import seeded
from builder.learning import fed, hardening, tuning
from sdk import Guard, GuardError
from sdk.bundle import Bundle
from sdk.calibration import threshold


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


def test_fed_of_the_classifier_changes_a_copy_and_has_a_limit(tiny_pack, model, pixels, tmp_path, monkeypatch):
    live = copy.deepcopy(model).train()
    summary, out = tiny_pack(live, fed="both", effort=replace(TINY, fed_steps=20), max_accuracy_drop=0.5)
    assert "Labels changed by FED" in str(summary)
    assert not np.allclose(Guard.load(out).check(pixels).logits, model(torch.from_numpy(pixels) / 255), atol=1e-3)
    assert live.training and all(map(torch.equal, live.state_dict().values(), model.state_dict().values()))
    monkeypatch.setattr(tuning, "CLASSIFIER_RATE", 1.0)
    with pytest.raises(GuardError, match="--max-accuracy-drop"):
        tiny_pack(out=tmp_path / "ruined", fed="classifier", effort=replace(TINY, fed_steps=10))


def test_a_compiled_parallel_model_that_calls_view(tiny_pack, model, pixels):
    layers = [*model[:-2], Wrapped(model[-1], before=lambda maps: maps.view(maps.shape[0], -1))]
    _, out = tiny_pack(torch.compile(nn.DataParallel(nn.Sequential(*layers))))
    np.testing.assert_allclose(Guard.load(out).check(pixels).logits, model(torch.from_numpy(pixels) / 255), atol=1e-3)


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


def test_a_frame_that_repeats_is_named(tiny_pack, splits):
    rows = [*range(200), *[7] * 30]
    with pytest.raises(GuardError, match="image 7 repeats 31 times"):
        tiny_pack(holdout=tuple(part[rows] for part in splits["holdout"]))


@given(st.lists(st.tuples(st.floats(-9, 9), st.integers(1, 6)), min_size=59, max_size=200))
def test_the_promise_holds_with_and_without_the_repeats(images):
    scores, copies = map(np.array, zip(*images, strict=True))
    cut = threshold(representative(scores, copies), 0.05)
    assert cut >= threshold(np.sort(scores), 0.05) and (scores.repeat(copies) > cut).mean() <= 0.05
    assert representative(scores, 3 + 0 * copies).tolist() == sorted(scores)


def test_what_the_promise_counts(tiny_pack, splits):
    images, labels = (part[:120] for part in splits["holdout"])
    sloppy = torch.where(torch.arange(120) % 5 == 0, (labels + torch.arange(120) % 9 + 1) % 10, labels)
    summary, out = tiny_pack(holdout=(images, sloppy))
    assert 59 <= len(Guard.load(out).calibration.correct) < 0.9 * len(Guard.load(out).calibration_scores)
    assert all(row in str(summary) for row in ("Right answers lost", "All images flagged", "Accuracy of what passes"))
    with pytest.raises(GuardError, match="labelled"):
        tiny_pack(holdout=images, false_alarms_of="correct")
    with pytest.raises(GuardError, match="--false-alarms-of all"):
        tiny_pack(holdout=(images[:100], sloppy[:100]))


def test_a_retrained_classifier_keeps_the_twin(tiny_pack, bundle, guard, splits, pixels, monkeypatch):
    monkeypatch.setattr(hardening, "harden", lambda *_: pytest.fail("a twin was trained"))
    retrained = demo.train_classifier(*splits["train"], epochs=2)
    summary, out = tiny_pack(retrained, twin_from=bundle, size=16, fit="crop")
    new, old = Guard.load(out).check(pixels), guard.check(pixels)
    np.testing.assert_allclose(new.logits, retrained(torch.from_numpy(pixels) / 255), atol=1e-3)
    assert new.twin_label.tolist() == old.twin_label.tolist() and new.flagged.mean() < 0.15
    assert summary.manifest.about.twin_eps == guard.bundle.manifest.about.twin_eps
    with pytest.raises(GuardError, match="another input"):
        tiny_pack(twin_from=bundle, size=16, fit="resize")
