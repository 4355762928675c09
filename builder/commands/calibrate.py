"""`builder calibrate`: the same networks with new thresholds, from clean images of the field."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from builder import keys
from builder.bundling import variants
from builder.bundling.publish import publishing
from builder.images import image_set, splits
from builder.images.sources import open_source
from builder.progress import note
from builder.summary import Summary
from sdk import calibration
from sdk.bundle import SIGNATURE, Bundle
from sdk.errors import GuardError


def calibrate(
    bundle: str | os.PathLike[str],
    *,
    holdout: Any,
    out: str | os.PathLike[str],
    false_alarm_rate: float | None = None,
    public_key: Any = None,
    sign: Path | None = None,
    device: str = "auto",
) -> Summary:
    """Every precision is calibrated on its own outputs on this machine, and the probes are recorded here too."""
    original, signing_key, source = Bundle.open(bundle, public_key), keys.read_signing_key(sign), open_source(holdout)
    manifest = original.manifest
    rate = manifest.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
    calibration.threshold(np.zeros(min(len(source), splits.MAX_CALIBRATION_IMAGES)), rate)  # too few images?
    if signing_key is None and (original.folder / SIGNATURE).exists():
        if Path(out).resolve() == original.folder.resolve():
            raise GuardError("This would replace a signed bundle with an unsigned one. Pass --sign, or another --out.")
        note("The new bundle is unsigned. Pass --sign to sign it.")

    with publishing(Path(out).resolve()) as staging:
        rows = np.random.default_rng(0).permutation(len(source))[: splits.MAX_CALIBRATION_IMAGES].tolist()
        decoded = image_set.decode(source, manifest.input, torch.device("cpu"), rows=rows, scratch=staging)
        images = splits.distinct(decoded, decoded.digests[:0])
        calibration.threshold(np.zeros(len(images)), rate)

        sealer, left_out = variants.Sealer(manifest.input), dict(manifest.about["left_out"])
        for variant, backend in variants.start_variants(original, device, left_out):
            sealer.add(variant, backend, variants.run(backend, manifest.input, variants.unit_batches(images)).scores)
        for name in manifest.files:
            (staging / name).write_bytes(original.read(name))
        about = {name: value for name, value in manifest.about.items() if name != "caught"}  # was at the old threshold
        about |= {
            "images": about["images"] | {"calibration": len(images)},
            "duplicates": len(decoded) - len(images),
            "left_out": left_out,
        }
        sealer.seal(staging, replace(manifest, false_alarm_rate=rate, about=about), signing_key)
        return Summary(Bundle.open(staging).manifest)
