"""`builder calibrate`: the same networks with new thresholds, from clean images of the field."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from builder import keys
from builder.bundling import bands, seal
from builder.bundling.publish import publishing
from builder.images import image_set, labels, splits
from builder.images.sources import Source, open_source
from builder.judging import Judged, judge
from builder.progress import note
from builder.summary import Summary
from sdk import calibration
from sdk.bundle import SIGNATURE, Bundle
from sdk.errors import GuardError
from sdk.manifest import Manifest

LOST_ATTACKS = 0.1  # of those that the bundle catches: a new threshold that passes more must be asked for
LARGEST_RISE = 3.0  # or one that passes what is twenty times rarer among clean images, as subtler attacks would be
OVERRIDE = "If that is what you want, pass --allow-weaker."


def calibrate(
    bundle: str | os.PathLike[str],
    *,
    holdout: Any,
    out: str | os.PathLike[str],
    false_alarm_rate: float | None = None,
    false_alarms_of: str | None = None,
    public_key: Any = None,
    sign: Path | None = None,
    trust_unsigned: bool = False,
    allow_weaker: bool = False,
    device: str = "auto",
) -> Summary:
    """Every precision is calibrated on its own outputs on this machine, and the probes are recorded here too."""
    signing_key, source, folder = keys.read_signing_key(sign), open_source(holdout), Path(out).resolve()
    original = _open_verified(Path(bundle), public_key, signing_key, trust_unsigned, folder)
    old = original.manifest
    rate = old.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
    calibration.threshold(np.zeros(min(len(source), splits.MAX_CALIBRATION_IMAGES)), rate)  # too few images?
    truth = _labels(source, old)
    is_labelled = truth is not None and old.format_version > 1
    # Labels make `correct` the default, unless the bundle's own holdout had them and `all` was chosen.
    of = false_alarms_of or (old.false_alarms_of if old.calibration_correct else "correct")
    of = of if is_labelled or false_alarms_of else "all"
    calibration.require_countable(of, is_labelled)

    with publishing(folder) as staging:
        rows = np.random.default_rng(0).permutation(len(source))[: splits.MAX_CALIBRATION_IMAGES].tolist()
        decoded = image_set.decode(source, old.input, torch.device("cpu"), rows=rows, scratch=staging)
        decoded = decoded if truth is None else replace(decoded, classes=truth[rows])
        images = splits.distinct(decoded, decoded.digests[:0], rate)

        about = replace(
            old.about,
            images=old.about.images | {"calibration": len(images)},
            duplicates=len(decoded) - len(images),
            model_labelled=sorted(
                {*old.about.model_labelled} - {"holdout"} | ({"holdout"} if truth is None else set())
            ),
            caught=None,  # format 1's counts were at the old threshold
            left_out=dict(old.about.left_out),
        )
        sealer = seal.Sealer(replace(old, false_alarm_rate=rate, false_alarms_of=of), images, is_labelled)
        for variant, backend in seal.start_variants(original, device, about.left_out):
            clean = judge(seal.uncalibrated(backend, old), images.unit_batches())
            if variant in old.calibration:
                with seal.leaving_out(variant, about.left_out):
                    sealer.add(variant, backend, clean)
            if variant == "fp32":
                exact = clean
                accuracy = None if truth is None else float((clean.label == images.classes).mean())
                about = replace(about, accuracy=accuracy)
                if not allow_weaker:
                    _refuse_few_classes(old, clean)
                    _refuse_blinding(old, sealer.manifest, clean, false_alarms_of)
            elif variant in old.bands:
                with seal.leaving_out(f"{variant} first", about.left_out):
                    found = bands.measure(
                        clean, exact, len(images), sealer.calibration(exact).threshold, old.bands[variant]
                    )
                    sealer.add_first_pass(variant, backend, found)
        for name in old.files:
            (staging / name).write_bytes(original.read(name))
        sealer.seal(staging, about, signing_key)
        return Summary(Bundle.open(staging).manifest, before=old)


def _open_verified(
    folder: Path, public_key: Any, signing_key: Ed25519PrivateKey | None, trust_unsigned: bool, out: Path
) -> Bundle:
    """What is to be signed must have been signed before: whoever can change a bundle can also remove its signature."""
    is_signed = ((bundle := Bundle.open(folder, public_key)).folder / SIGNATURE).exists()
    if signing_key is None and is_signed:
        if out == bundle.folder.resolve():
            raise GuardError("This would replace a signed bundle with an unsigned one. Pass --sign, or another --out.")
        note("The new bundle is unsigned. Pass --sign to sign it.")
    if signing_key is None or public_key is not None or (trust_unsigned and not is_signed):
        return bundle
    if not is_signed:
        raise GuardError(
            f"{folder} is not signed, so nothing shows that it is the bundle that you packed. If you are sure of it, "
            "pass --trust-unsigned."
        )
    return Bundle.open(folder, signing_key.public_key())


def _labels(source: Source, manifest: Manifest) -> np.ndarray | None:
    """Folders that are not the bundle's classes, such as one for each day, are no labels."""
    try:
        return None if source.labels is None else labels.to_indices(source.labels, manifest.classes)
    except GuardError:
        note("The holdout's folders or labels are not the bundle's classes, so its images count as unlabelled.")
        return None


def _refuse_few_classes(manifest: Manifest, clean: Judged) -> None:
    count, seen = len(manifest.classes), len(np.unique(clean.label))
    if seen < count * (1 - (1 - 1 / count) ** len(clean.label)) / 2:  # half of what an even draw would show
        raise GuardError(
            f"The classifier sees only {seen} of its {count} classes in these images, so the promise would not cover "
            f"the others. {OVERRIDE}"
        )


def _refuse_blinding(old: Manifest, new: Manifest, clean: Judged, asked_of: str | None) -> None:
    """The old calibration is read at the promise that was asked for, so that only the images' own effect counts."""
    of = asked_of if asked_of and old.calibration_correct else old.false_alarms_of
    can_keep = len(old.calibration_for("fp32", of=of).counted) >= calibration.images_needed(new.false_alarm_rate)
    before = old.calibration_for("fp32", new.false_alarm_rate if can_keep else None, of)
    after = new.calibration_for("fp32").threshold
    caught, still = (sum(count for count, _ in old.caught(cut).values()) for cut in (before.threshold, after))
    if caught - still > max(LOST_ATTACKS * caught, 1) or after > before.threshold + LARGEST_RISE:
        passed = int(((clean.score > before.threshold) & (clean.score <= after)).sum())
        trial = f" and {caught - still} of the {caught} trial attacks" * bool(caught)
        hint = "; without labels, the classifier's wrong answers raise it too" * (new.false_alarms_of != of)
        raise GuardError(
            f"The threshold would rise from {before.threshold:.3g} to {after:.3g}, and let through {passed} of these "
            f"images{trial} that are flagged now. The images may hold attacks, or be so unlike the training images "
            f"that it is better to pack again{hint}. {OVERRIDE}"
        )
