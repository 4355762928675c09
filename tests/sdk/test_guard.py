import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from conftest import BACKENDS, WITHOUT_TORCH, reseal
from hypothesis import given
from hypothesis import strategies as st

from bench.machine import proc_field
from builder import attacks
from builder.commands import demo
from sdk import Guard, GuardError, Reason
from sdk.contract import Contract


def same(one, other):
    assert one.label.tolist() == other.label.tolist()
    np.testing.assert_allclose(one.score, other.score, atol=2e-3, rtol=1e-3)


def test_labels_are_the_classifiers_and_backends_agree(any_guard, guard, model, pixels):
    verdict = any_guard.check(pixels)
    logits = model(torch.from_numpy(pixels) / 255)
    assert verdict.label.tolist() == logits.argmax(1).tolist()
    np.testing.assert_allclose(verdict.energy, -logits.logsumexp(1), atol=1e-3)
    assert (
        verdict.flagged.tolist()
        == (verdict.score > any_guard.threshold).tolist()
        == guard.check(pixels).flagged.tolist()
    )


@pytest.mark.parametrize("attack", [partial(attacks.pgd, eps=demo.EPS), attacks.deepfool, attacks.jsma])
def test_attacks_are_flagged_and_clean_images_are_not(attack, guard, model, splits):
    pixels, labels = splits["test"]
    clean = guard.check(pixels)
    verdict = guard.check(attacks.run_attack(attack, model, pixels / 255, attacks.Goal(labels))[0])
    fooled = (clean.label == labels) & (verdict.label != labels)
    assert fooled.sum() > 100
    assert verdict.flagged[fooled].float().mean() > 0.85
    assert clean.flagged.float().mean() < 0.07


FORMS = [
    lambda x: x[:, 0],
    lambda x: x.transpose(0, 2, 3, 1),
    lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
    lambda x: np.repeat(x, 2, 3)[..., ::2],
    np.asfortranarray,
    lambda x: np.broadcast_to(x, x.shape),
    lambda x: x.astype(x.dtype.newbyteorder(">")),
    lambda x: torch.from_numpy(x),
    lambda x: torch.from_numpy(x).permute(0, 2, 3, 1),
    list,
]
DEPTHS = [lambda x: x, lambda x: x.astype(np.uint16) * 257, lambda x: x / 255, lambda x: x / np.float32(255) - 3e-8]


@given(st.sampled_from(FORMS), st.sampled_from(DEPTHS), st.integers(1, 5))
def test_layout_and_depth_do_not_matter(any_guard, pixels, form, depth, count):
    same(any_guard.check(form(depth(pixels[:count]))), any_guard.check(pixels[:count]))


@given(st.lists(st.integers(0, 296), min_size=1, max_size=300))
def test_a_verdict_does_not_depend_on_the_batch(any_guard, pixels, rows):
    np.testing.assert_allclose(any_guard.check(pixels[rows]).score, any_guard.check(pixels).score[rows], atol=2e-3)


def test_one_image_and_no_images(any_guard, pixels):
    for single in (pixels[0], pixels[0, 0], pixels[0].transpose(1, 2, 0)):
        same(any_guard.check(single), any_guard.check(pixels[:1]))
    for empty in (pixels[:0], torch.empty(0, 1, 16, 16), []):
        verdict = any_guard.check(empty)
        assert (len(verdict), tuple(verdict.logits.shape), verdict.reason) == (0, (0, 10), [])
        assert tuple(verdict.tests.shape) == (0, 3)


def test_tensors_give_tensors_and_arrays_give_arrays(any_guard, pixels):
    images = torch.from_numpy(pixels[:2]) / 255
    for name in ("label", "flagged", "score", "p_value", "logits", "energy", "twin_label"):
        assert isinstance(getattr(any_guard.check(images.clone().requires_grad_()), name), torch.Tensor)
        assert isinstance(getattr(any_guard.check(pixels[:2]), name), np.ndarray)
    assert any_guard.check(images.bfloat16()).label.tolist() == any_guard.check(images).label.tolist()


def test_the_hosts_autocast_changes_nothing(any_guard, pixels):
    with torch.autocast("cpu"):
        inside = any_guard.check(pixels[:8])
    same(inside, any_guard.check(pixels[:8]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_image_is_flagged_and_the_rest_are_unaffected(any_guard, pixels, value):
    images = pixels[:3] / np.float32(255)
    images[1, 0, 4, 4] = value
    verdict = any_guard.check(images)
    assert (verdict.flagged[1], verdict.label[1], verdict.reason[1]) == (True, -1, Reason.NON_FINITE_INPUT)
    np.testing.assert_allclose(verdict.score[::2], any_guard.check(pixels[:3]).score[::2], atol=2e-3)
    assert json.loads(verdict.to_json())[1]["score"] is None
    assert not np.isfinite(images[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.astype(np.float32), r"\[0, 1\].*255"),
        (lambda x: (x / 255 - 0.5) / 0.25, "do not normalise"),
        (lambda x: x.astype(np.int64), "int64"),
        (lambda x: x[:, :, :15], "never resized"),
        (lambda x: np.repeat(x, 3, 1), "1 x 16 x 16"),
        (lambda x: None, "NoneType"),
    ],
)
def test_wrong_input_is_refused_with_its_fix(any_guard, pixels, change, message):
    with pytest.raises(GuardError, match=message):
        any_guard.check(change(pixels[:2]))


def test_only_an_ambiguous_layout_needs_saying():
    contract, images = Contract(4, 4, 4), np.arange(64, dtype=np.uint8).reshape(1, 4, 4, 4)
    with pytest.raises(GuardError, match="ambiguous"):
        contract.as_batch(images)
    assert (contract.as_batch(images.transpose(0, 2, 3, 1), channels_last=True) == images).all()


def test_logits_from_elsewhere(any_guard, model, pixels):
    logits = model(torch.from_numpy(pixels) / 255)
    for given_logits in (logits, logits.numpy(), logits.tolist(), {"logits": logits}):
        same(any_guard.check(pixels, logits=given_logits), any_guard.check(pixels))
    same(any_guard.check(pixels[0], logits=logits[0]), any_guard.check(pixels[0]))
    assert any_guard.check(pixels, logits=logits.roll(1, 1)).flagged.mean() > 0.8
    broken = logits[:2].clone()
    broken[0, 3] = torch.nan
    assert any_guard.check(pixels[:2], logits=broken).reason[0] == "non_finite_output"
    for wrong, message in (
        (logits[:5], "one for each"),
        (torch.cat([logits, logits]), "one for each"),
        (logits[:, :4], "Expected 10"),
        (logits.softmax(1), "softmax"),
        (logits.log_softmax(1), "softmax"),
    ):
        with pytest.raises(GuardError, match=message):
            any_guard.check(pixels, logits=wrong)


def test_differentiable_matches_check_and_has_gradients(guard, pixels):
    images = (torch.from_numpy(pixels[:3]) / 255).requires_grad_()
    outputs = guard.differentiable()(images)
    np.testing.assert_allclose(outputs[2].detach(), guard.check(images).score, atol=2e-3)
    for output in outputs:
        assert torch.autograd.grad(output.square().sum(), images, retain_graph=True)[0].abs().sum() > 0


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_each_precision_has_its_own_calibration(bundle, bundle_copy, guard, pixels, precision):
    manifest, variant = guard.bundle.manifest, {"int8": "int8-onnx"}.get(precision, precision)
    reduced = Guard.load(bundle, "cpu", "onnx", precision)
    assert reduced.calibration_scores.tolist() == manifest.calibration[variant] != manifest.calibration["fp32"]
    assert (reduced.check(pixels).label == guard.check(pixels).label).mean() > 0.98
    assert 1e-5 < np.abs(reduced.check(pixels).logits - guard.check(pixels).logits).mean() < 0.5
    reseal(bundle_copy, calibration={"fp32": manifest.calibration["fp32"]})
    with pytest.raises(GuardError, match=f"no {precision}"):
        Guard.load(bundle_copy, "cpu", "onnx", precision)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tensorflow"},
        {"precision": "int4"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"providers": ["None"]},
    ],
)
def test_what_cannot_run_is_refused(bundle, options):
    with pytest.raises(GuardError):
        Guard.load(bundle, **options)


def test_verdicts_read_well(guard, pixels):
    verdict = guard.check(pixels[:6])
    assert repr(verdict).startswith(f"Verdict({verdict.flagged.sum()} of 6 flagged")
    assert [row["reason"] for row in json.loads(verdict.to_json())] == verdict.reason
    first = verdict.records()[0]
    assert [first[name] for name in ("agreement", "texture", "familiarity")] == verdict.tests[0].tolist()
    assert first["twin_class"] == guard.classes[verdict.twin_label[0]]
    assert all(reason.description for reason in Reason)
    with pytest.raises(TypeError, match="flagged"):
        bool(verdict)


def test_threads_get_the_same_verdicts(any_guard, pixels):
    expected = any_guard.check(pixels).score
    with ThreadPoolExecutor(8) as pool:
        for start, found in enumerate(pool.map(lambda i: any_guard.check(pixels[i : i + 1 + i % 3]), range(200))):
            np.testing.assert_allclose(found.score, expected[start : start + len(found)], atol=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_100_000_calls(bundle, pixels):
    guard, image = Guard.load(bundle, "cpu", "onnx", threads=1), pixels[:1]

    def kibibytes_after(calls):
        for _ in range(calls):
            guard.check(image)
        return int(proc_field("self/status", "VmRSS").split()[0])

    assert -kibibytes_after(1000) + kibibytes_after(100_000) < 2048


def test_a_pickled_guard_loads_and_verifies_again(bundle_copy, pixels):
    original = Guard.load(bundle_copy, false_alarm_rate=0.1)
    saved = pickle.dumps(original)
    assert pickle.loads(saved).threshold == original.threshold
    same(pickle.loads(saved).check(pixels), original.check(pixels))
    (bundle_copy / "weights.safetensors").write_bytes(b"")
    with pytest.raises(GuardError, match=r"weights\.safetensors"):
        pickle.loads(saved)


@pytest.mark.parametrize("backend", WITHOUT_TORCH)
def test_no_torch_no_telemetry_and_no_global_change(bundle, backend):
    program = f"""
import logging, os, sys, warnings, numpy
state = lambda: (list(warnings.filters), dict(os.environ), numpy.geterr(), list(logging.root.handlers))
before = state()
from sdk import Guard
assert state() == before
Guard.load({str(bundle)!r}, backend={backend!r}).check(numpy.zeros((16, 16), "uint8"))
assert not {{"torch", "openvino_telemetry"}} & set(sys.modules)
assert "onnxruntime" not in sys.modules or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    untouched = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", program], check=True, env=untouched)


@pytest.mark.skipif("openvino" not in BACKENDS or not hasattr(os, "fork"), reason="needs OpenVINO and fork")
def test_openvino_after_fork_is_refused_and_the_next_backend_serves(bundle):
    program = f"""
import os, numpy
from sdk import Guard, GuardError
guard, image = Guard.load({str(bundle)!r}), numpy.zeros((16, 16), "uint8")
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
try:
    guard.check(image)
except GuardError as error:
    os._exit("fork" not in str(error) or Guard.load({str(bundle)!r}).backend != "onnx")
os._exit(2)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=60)


def test_of_equal_top_logits_the_label_is_judged(any_guard, model, pixels):
    logits = model(torch.from_numpy(pixels[:40]) / 255).numpy()
    rows, labels = np.arange(40), logits.argmax(1)
    logits[rows, (labels + 3) % 10] = logits.max(1)
    nudged = logits.copy()
    nudged[rows, logits.argmax(1)] += 1e-5
    tied, clear = (any_guard.check(pixels[:40], logits=given) for given in (logits, nudged))
    assert 0 < (tied.label == labels).sum() < 40
    np.testing.assert_allclose(tied.tests[:, 0], clear.tests[:, 0], atol=2e-3)


def test_each_test_has_its_reason(any_guard, model, pixels):
    random = np.random.default_rng(0)
    noise = random.integers(256, size=(100, 16, 16), dtype=np.uint8)
    blank = np.linspace(0, 255, 20).astype(np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    assert set(any_guard.check(noise).reason) == set(any_guard.check(blank).reason) == {"unfamiliar"}
    clean = any_guard.check(pixels)
    np.testing.assert_allclose(clean.score, clean.tests.max(1), atol=1e-5)
    disowned = any_guard.check(pixels[~clean.flagged], logits=np.roll(clean.logits[~clean.flagged], 1, 1))
    assert disowned.reason.count("twin_disagrees") > 0.9 * len(disowned)
    overconfident = any_guard.check(pixels[~clean.flagged], logits=clean.logits[~clean.flagged] + 100)
    assert set(overconfident.reason) == {"high_score"}


def test_wrap_guards_a_live_model_and_leaves_it_alone(splits, pixels):
    live = demo.train_classifier(*splits["train"], epochs=2).train().requires_grad_(True)
    before = {name: value.clone() for name, value in live.state_dict().items()}
    wrapped = Guard.wrap(live, splits["holdout"][0])
    clean = wrapped.check(pixels)
    assert live.training and all(weight.requires_grad for weight in live.parameters())
    assert all(torch.equal(value, before[name]) for name, value in live.state_dict().items())
    assert clean.flagged.mean() < 0.08
    assert wrapped.check(pixels[0]).score == pytest.approx(clean.score[0], abs=1e-3)
    same(pickle.loads(pickle.dumps(wrapped)).check(pixels), clean)
    goal = attacks.Goal(torch.from_numpy(clean.label))
    attacked = attacks.run_attack(attacks.deepfool, live.eval(), torch.from_numpy(pixels) / 255, goal)[0]
    np.testing.assert_allclose(wrapped.differentiable()(attacked)[2], wrapped.check(attacked).score, atol=1e-3)
    assert wrapped.check(attacked).flagged.float().mean() > 0.6


def test_wrap_refuses_softmax_and_too_few_images(model, splits):
    with pytest.raises(GuardError, match="softmax"):
        Guard.wrap(torch.nn.Sequential(model, torch.nn.Softmax(1)), splits["holdout"][0])
    with pytest.raises(GuardError, match="at least 64"):
        Guard.wrap(model, splits["holdout"][0][:20])
