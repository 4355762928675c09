"""Synthetic images stored with their outputs from pack time, to confirm that a runtime reproduces them."""

import numpy as np
import safetensors.numpy

from sdk.arrays import to_numpy
from sdk.backends import Backend, variant
from sdk.bundle import PROBES, Bundle
from sdk.errors import GuardError

OUTPUTS = ("logits", "twin_logits", "score")
TOLERANCE = {"fp32": 0.02, "fp16": 0.05, "int8": 0.15}  # of the largest value; fp32 leaves room for a GPU's TF32


def probe_outputs(backend: Backend, images: np.ndarray) -> dict[str, np.ndarray]:
    """One image at a time, which keeps a fresh process small and warms up the commonest batch size."""
    rows = [backend.run(backend.adopt(image[None] / np.float32(255)), None) for image in images]
    return {name: np.concatenate([to_numpy(row[i]) for row in rows]) for i, name in enumerate(OUTPUTS)}


def deviation(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, relative to the largest expected value. Infinite if anything is amiss."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf")
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))


def confirm(bundle: Bundle, backend: Backend, precision: str) -> None:
    stored = safetensors.numpy.load(bundle.read(PROBES))
    found = probe_outputs(backend, stored["images"])
    for name in OUTPUTS:
        if (gap := deviation(found[name], stored[f"{variant(backend.name, precision)}.{name}"])) > TOLERANCE[precision]:
            raise GuardError(
                f"The {backend.name} backend on {backend.device} does not reproduce the {precision} {name} stored in "
                f"{PROBES} (off by {gap:.1%}), so the calibration would not hold. Use another backend or precision, "
                "or run `builder calibrate` on this machine."
            )
