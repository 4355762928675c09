"""Functions of logits, shared by the guard, training and the attacks. Each takes arrays or tensors."""

from collections.abc import Mapping
from typing import Any

from sdk.arrays import Array, is_tensor, namespace
from sdk.errors import GuardError


def energy(logits: Array) -> Array:
    """E(x) = -log sum_i exp f_i(x): low where the network has seen much data like x."""
    xp = namespace(logits)
    top = xp.amax(logits, 1)
    return -top - xp.log(xp.exp(logits - top[:, None]).sum(1))


def as_logits(output: Any) -> Array:
    """N x classes logits from whatever a classifier returns. A single logit z becomes (-z/2, z/2)."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping) and ("logits" in output or len(output) == 1):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not hasattr(output, "ndim") or output.ndim == 0 or any(side != 1 for side in output.shape[2:]):
        raise GuardError(
            "The classifier must return one row of logits per image: a tensor, a tuple that starts with one, "
            "or a dict or object with `logits`."
        )
    if output.ndim != 2:
        output = output[:, None] if output.ndim == 1 else output.reshape(output.shape[:2])
    if output.shape[1] == 1:
        return namespace(output).concatenate([-output / 2, output / 2], 1)
    return output


def refuse_probabilities(logits: Array) -> None:
    """Softmax and log-softmax outputs have lost their energy, so a guard on them would be blind."""
    rows = logits.double() if is_tensor(logits) else logits.astype(float)
    is_softmax = (rows >= 0).all() & (abs(rows.sum(1) - 1) < 1e-5).all()
    is_log_softmax = (abs(energy(rows)) < 1e-6).all()
    if is_softmax | is_log_softmax:
        raise GuardError(
            "These are softmax or log-softmax outputs, not logits. Remove the classifier's final softmax "
            "so that it returns the raw values before it."
        )
