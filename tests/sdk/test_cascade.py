import pickle
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import WITHOUT_TORCH, reseal
from hypothesis import given
from hypothesis import strategies as st

import builder
from builder import attacks
from builder.bundling import bands
from builder.commands import demo
from builder.compute import seeded
from builder.evaluation import UNFAMILIAR, corruptions
from builder.judging import Judged
from sdk import Guard, GuardError, backends
from sdk.bands import Bands, top_margin


@pytest.fixture(scope="module")
def everything(model, splits):
    """Clean, corrupted, unfamiliar and attacked images."""
    images, goal = splits["test"][0] / 255, attacks.Goal(splits["test"][1][:100])
    with seeded(0):
        changed = [change(images) for change in (corruptions(demo.EPS) | UNFAMILIAR).values()]
        kinds = [attacks.ATTACKS[name].at(demo.EPS) for name in ("FGSM", "CW", "DeepFool")]
        changed += [attacks.run_attack(attack, model, images[:100], goal)[0] for attack in kinds]
    return (torch.cat(changed).clamp(0, 1) * 255).round().byte().numpy()


@pytest.mark.parametrize("backend", WITHOUT_TORCH)
def test_the_default_gives_the_labels_and_flags_of_fp32(bundle, pixels, everything, backend):
    auto, expected = Guard.load(bundle, "cpu", backend), Guard.load(bundle, "cpu", backend, "fp32").check(everything)
    assert auto.first_pass in ("int8", "bf16") and auto.precision == "auto"
    auto.check(pixels)
    assert 0 < auto.reruns[0] < 0.3 * auto.reruns[1]
    found = pickle.loads(pickle.dumps(auto)).pin_first_pass().check(everything)
    assert found.label.tolist() == expected.label.tolist()
    assert (found.flagged == expected.flagged).mean() >= 0.998 and not (found.flagged & ~expected.flagged).any()
    np.testing.assert_allclose(found.logits[found.flagged], expected.logits[found.flagged], atol=1e-3)
    assert np.abs(found.logits - expected.logits).max() > 1e-3


@pytest.mark.parametrize(("is_pinned", "first_passes"), [(False, 16), (True, 64)])
def test_a_stream_of_reruns_skips_most_first_passes(bundle, guard, pixels, is_pinned, first_passes):
    auto = Guard.load(bundle, "cpu", "onnx")
    auto = auto.pin_first_pass() if is_pinned else auto
    quick = auto._backend._quick = Mock(wraps=auto._backend._quick)
    noise = np.random.default_rng(0).integers(256, size=(64, *pixels.shape[1:]), dtype=np.uint8)
    scores = [auto.check(image).score[0] for image in noise]
    np.testing.assert_allclose(scores, guard.check(noise).score, rtol=1e-4)
    assert quick.run.call_count == first_passes and auto.reruns == (64, 64)
    for image in pixels[:20]:
        auto.check(image)
    assert quick.run.call_count == first_passes + 20


def test_other_arithmetic_sends_the_default_back_to_fp32(bundle_copy, guard, pixels):
    stored = safetensors.numpy.load_file(bundle_copy / "probes.safetensors")
    stored["int8-onnx.logits"][0, 0] += 0.3 * guard.bundle.manifest.bands["int8-onnx"].margin
    safetensors.numpy.save_file(stored, bundle_copy / "probes.safetensors")
    auto = Guard.load(reseal(bundle_copy), "cpu", "onnx")
    assert auto.first_pass is None and np.array_equal(auto.check(pixels).logits, guard.check(pixels).logits)
    with pytest.raises(GuardError, match="does not reproduce"):
        Guard.load(bundle_copy, "cpu", "onnx", "int8")


@pytest.mark.skipif(not backends.is_installed("openvino"), reason="needs openvino")
def test_bf16_runs_the_twin_apart_and_only_where_the_cpu_has_it(guard, pixels, monkeypatch):
    from sdk.backends import openvino

    runtime, images = backends.Runtime(precision="bf16"), pixels / np.float32(255)
    monkeypatch.setattr(openvino, "has_bf16", lambda: True)
    logits, _, score, _ = backends.start(guard.bundle, "openvino", runtime).run(images, None)
    np.testing.assert_allclose(logits, guard.check(pixels).logits, atol=0.5)
    np.testing.assert_allclose(score, guard.check(pixels, logits).score, atol=0.02)
    monkeypatch.setattr(openvino, "has_bf16", lambda: False)
    with pytest.raises(GuardError, match="no bfloat16"):
        backends.start(guard.bundle, "openvino", runtime)


def test_a_first_pass_that_may_not_run_alone_survives_calibration(bundle_copy, guard, splits, tmp_path):
    old = guard.bundle.manifest
    only_fp32 = {name: {"fp32": getattr(old, name)["fp32"]} for name in ("calibration", "calibration_correct")}
    reseal(bundle_copy, **only_fp32, bands={"int8-onnx": old.bands["int8-onnx"]})
    new = builder.calibrate(bundle_copy, holdout=splits["test"], out=tmp_path / "new", device="cpu").manifest
    assert new.bands["int8-onnx"].margin >= old.bands["int8-onnx"].margin and list(new.calibration) == ["fp32"]
    assert Guard.load(tmp_path / "new", "cpu", "onnx").first_pass == "int8"


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_ties_flags_and_overflows_are_in_doubt(array):
    logits = array([[0, 5, 1.0], [0, 5, 4.5], [0, 5, 1], [0, 5, 1], [0, np.inf, 1], [0, 5, 1], [0, 5, 1]])
    score = array([0, 0, 1.8, 9, 0, np.nan, -np.inf])
    assert Bands(1, 0.5, 0).in_doubt(logits, score, 2).tolist() == [False] + [True] * 6


@given(st.integers(0, 999), st.floats(0.001, 0.2))
def test_bands_hold_on_images_that_they_were_not_made_from(seed, error):
    generator = np.random.default_rng(seed)

    def pair():
        logits, score = generator.normal(0, 8, (500, 4)), generator.normal(-3, 1, 500)
        exact = Judged(logits.argmax(1), score > 0, score, score, score, top_margin(logits))
        logits = logits + generator.normal(0, error, logits.shape)
        return replace(exact, label=logits.argmax(1), margin=top_margin(logits)), exact

    found, (quick, exact) = bands.measure(*pair(), 500, 0), pair()
    assert (quick.label == exact.label)[found.settles(quick.margin, quick.score, 0)].all()
    with pytest.raises(GuardError, match="would run again"):
        bands.measure(replace(quick, label=quick.label + 1), exact, 500, 0)
