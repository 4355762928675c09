"""The one rule by which two computations of the same outputs count as equal."""

import numpy as np

from sdk.arrays import Array, to_numpy

# The largest difference allowed, as a share of the largest expected value.
TOLERANCE = {
    "export": 2e-3,  # fp32 on one CPU: only the order of the sums differs
    "fp32": 0.02,  # on any device: a GPU's TF32 has ten bits of mantissa
    "fp16": 0.05,
    "bf16": 0.1,
    "int8": 0.15,  # one activation that rounds the other way moves all after it
}


def excess(found: Array, expected: Array, kind: str) -> float | None:
    """The difference, if it is over the tolerance for `kind`. It is infinite if anything is amiss."""
    found, expected = to_numpy(found), to_numpy(expected)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf")
    gap = float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))
    return None if gap <= TOLERANCE[kind] else gap
