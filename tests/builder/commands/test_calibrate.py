from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import command, reseal, write_folder

import builder
from builder import attacks
from sdk import Guard, GuardError


def test_calibrate_moves_the_threshold_to_the_field(bundle, guard, splits, tmp_path):
    images, labels = splits["test"]
    noise = torch.randint(180, images.shape, generator=torch.Generator().manual_seed(0))
    field = (images + noise).clamp(0, 255).byte()
    folder = write_folder(tmp_path / "field", field, labels)
    status, printed, _ = command(
        "calibrate",
        bundle,
        "--holdout",
        folder,
        "--out",
        tmp_path / "new",
        "--allow-weaker",
        "--false-alarms-of",
        "all",
    )
    assert status == 0 and f"(it was {guard.threshold:.3f})" in printed
    assert f"{(Guard.load(bundle).check(field).label == labels).float().mean():.1%} on the holdout" in printed
    renewed = Guard.load(tmp_path / "new", precision="fp32")
    assert renewed.check(field).flagged.float().mean() <= 0.05 < guard.check(field).flagged.float().mean()
    np.testing.assert_allclose(renewed.check(field).score, guard.check(field).score, atol=2e-3)
    status, _, errors = command(
        "calibrate", bundle, "--holdout", folder, "--out", tmp_path / "x", "--false-alarm-rate", "0.1%"
    )
    assert status == 2 and "2995" in errors


def test_labels_decide_what_is_counted(bundle, splits, tmp_path):
    assert builder.calibrate(bundle, holdout=splits["test"], out=tmp_path / "a").manifest.false_alarms_of == "correct"
    summary = builder.calibrate(bundle, holdout=splits["test"][0], out=tmp_path / "b", allow_weaker=True)
    assert summary.manifest.false_alarms_of == "all" and "Classifier accuracy" not in str(summary)


def test_attacks_or_missing_classes_do_not_blind_the_guard(bundle, model, splits, tmp_path):
    images, labels = splits["test"]
    hostile = attacks.run_attack(attacks.ATTACKS["PGD"].at(0.25), model, images[:80] / 255, attacks.Goal(labels[:80]))[
        0
    ]
    mixed = torch.cat([images[80:], (hostile * 255).round().byte()])
    with pytest.raises(
        GuardError, match=r"let through \d+ of these images and \d+ of the \d+ trial attacks.*--allow-weaker"
    ):
        builder.calibrate(bundle, holdout=mixed, out=tmp_path / "new")
    with pytest.raises(GuardError, match="of its 10 classes"):
        builder.calibrate(bundle, holdout=images[labels < 3], out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_only_a_verified_bundle_is_signed(bundle_copy, splits, tmp_path):
    def calibrate(folder, out, **options):
        builder.calibrate(folder, holdout=splits["test"], out=tmp_path / out, sign=tmp_path / "key", **options)
        return Guard.load(tmp_path / out, public_key=tmp_path / "key.pub").bundle.folder

    command("keygen", tmp_path / "key")
    for graph in bundle_copy.glob("guard-[fi]*[68].onnx"):  # reduced precisions only take time here
        graph.unlink()
    reseal(bundle_copy, calibration={"fp32": [0.0] * 99}, calibration_correct={"fp32": [9.0] * 99})
    with pytest.raises(GuardError, match="--trust-unsigned"):
        calibrate(bundle_copy, "signed")
    signed = calibrate(calibrate(bundle_copy, "first", trust_unsigned=True), "signed")
    signature = (signed / "manifest.sig").read_bytes()
    (signed / "manifest.sig").unlink()
    (reseal(signed, false_alarm_rate=0.02) / "manifest.sig").write_bytes(signature)
    with pytest.raises(GuardError, match="signature"):
        calibrate(signed, "forged", trust_unsigned=True)


def test_a_steep_rise_is_refused_even_if_the_trial_attacks_stay_caught(bundle_copy, guard, splits, tmp_path):
    reseal(bundle_copy, about=replace(guard.bundle.manifest.about, attack_scores={"DeepFool": [1e4] * 50}))
    images = splits["test"][0].clone()
    images[:60] = torch.randint(256, images[:60].shape, generator=torch.Generator().manual_seed(0))
    with pytest.raises(GuardError, match="0 of the 50 trial attacks"):
        builder.calibrate(bundle_copy, holdout=images, out=tmp_path / "new")
