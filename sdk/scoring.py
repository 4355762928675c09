"""Functions of logits, shared by the guard, training and the attacks. Each takes arrays or tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdk.arrays import Array, namespace, to_numpy
from sdk.errors import GuardError

ROUNDING = 1e-2  # how far from 1 probabilities may sum after bfloat16
FEWEST_SIGMOIDS = 8  # fewer logits of a two-class model may lie in [0, 1] by chance


def energy(logits: Array) -> Array:
    """E(x) = -log sum_i exp f_i(x): low where the network has seen much data like x."""
    xp = namespace(logits)
    top = xp.amax(logits, 1)
    return -top - xp.log(xp.exp(logits - top[:, None]).sum(1))


def as_logits(output: Any, count: Any = None) -> Array:
    """N x classes logits from whatever a classifier returns. A single logit z becomes (-z/2, z/2).

    With `count`, the number of images, a batch of one may have lost its axis to `squeeze()`.
    """
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and ("logits" in output or len(output) == 1):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if hasattr(output, "ndim") and output.ndim < 2 and isinstance(count, int) and count == 1:  # never while tracing
        output = output[None]
    if not hasattr(output, "ndim") or output.ndim == 0 or any(side != 1 for side in output.shape[2:]):
        raise GuardError(
            "The classifier must return one row of logits per image: a tensor, or a tuple, dict or object that holds "
            "one."
        )
    if output.ndim != 2 or count is not None:  # a traced graph repeats this, and so restores the axis too
        output = output.reshape(-1, int(output.shape[1]) if output.ndim > 1 else 1)
    if output.shape[1] == 1:
        return namespace(output).concatenate([-output / 2, output / 2], 1)
    return output


def refuse_probabilities(logits: Array) -> None:
    """Softmax, log-softmax and sigmoid outputs have lost their energy, so a guard on them would be blind."""
    if name := squashed_by(logits):
        raise GuardError(
            f"These are {name} outputs, not logits. Remove the classifier's final {name} so that it returns the raw "
            "values before it."
        )


def squashed_by(logits: Array) -> str | None:
    """The function that made probabilities of these rows, if one did."""
    rows = to_numpy(logits).astype(float)
    rows = rows[np.isfinite(rows).all(1)]
    if not rows.size:
        return None
    if rows.max() <= 0 and abs(energy(rows)).max() < ROUNDING:
        return "log-softmax"
    if rows.min() >= 0 and abs(rows.sum(1) - 1).max() < ROUNDING:
        return "softmax"
    if rows.shape[1] == 2 and (rows[:, 0] == -rows[:, 1]).all():  # made of a single output
        rows = 2 * rows[:, 1:]
    is_enough = rows.shape[1] > 2 or rows.size >= FEWEST_SIGMOIDS
    return "sigmoid" if is_enough and rows.min() >= 0 and rows.max() <= 1 and (rows % 1).any() else None
