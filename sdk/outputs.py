"""The logits among a classifier's several outputs, and in what a caller passes as `logits=`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sdk.arrays import Array, is_tensor, namespace, to_numpy
from sdk.errors import GuardError
from sdk.scoring import as_logits, refuse_probabilities, squashed_by

PROBE_IMAGES = 8  # enough to tell logits from the rest


def logits_key(model: Callable[[Array], Any], images: Array, class_count: int | None) -> int | str | None:
    """Where the logits are, if the model returns several things and names none `logits`.

    They are the first entry that is as wide as the classes, unless it looks like probabilities or features.
    """
    entries = _entries(model(images), len(images), class_count)
    entries = {key: rows for key, rows in entries.items() if not squashed_by(rows)} or entries
    entries = {key: rows for key, rows in entries.items() if rows.min() != 0} or entries  # not from a ReLU
    if len({rows.shape[1] for rows in entries.values()}) > 1 and all(map(is_tensor, entries.values())):
        with namespace(images).enable_grad():
            output = model(images.clone().requires_grad_().clone())
        return next(key for key in entries if not any(_feeds(output[key], output[other]) for other in entries))
    return next(iter(entries), None)


def given_logits(given: Any, count: int, class_count: int) -> Array:
    """count x classes, from a classifier's output or a list with one row for each image."""
    if isinstance(given, list | tuple) and not _entries(given, count, None):
        given = _stacked(given)
    entries = _entries(given, count, class_count)
    logits = next((rows for rows in entries.values() if not squashed_by(rows)), next(iter(entries.values()), given))
    logits = as_logits(logits, count)
    if len(logits) != count:
        raise GuardError(f"There are {len(logits)} rows of logits, which is not one for each of {count} images.")
    if count and logits.shape[1] != class_count:
        raise GuardError(f"Expected {class_count} logits per image, got {logits.shape[1]}.")
    refuse_probabilities(logits)
    return logits


def _entries(output: Any, count: int, class_count: int | None) -> dict[Any, Array]:
    """The parts of an output that have one row for each image: those as wide as the classes, if any is."""
    if hasattr(output, "logits") or not isinstance(output, Mapping | tuple | list):
        return {}
    parts = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    if isinstance(output, tuple | list) and len(output) == count > 1 and all(np.ndim(part) < 2 for part in output):
        return {}  # these are the rows themselves
    found = {}
    for key, part in ({"logits": parts["logits"]} if "logits" in parts else parts).items():
        shape = tuple(getattr(part, "shape", ()))
        if shape[:1] == (count,) and set(shape[2:]) <= {1} and "float" in str(part.dtype):
            found[key] = as_logits(part)
    return {key: rows for key, rows in found.items() if rows.shape[1] == class_count} or found


def _stacked(rows: Any) -> np.ndarray:
    try:
        stacked = np.asarray([to_numpy(row) for row in rows], np.float32)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GuardError("The logits must be one row of numbers for each image, all of one length.") from error
    return stacked[:, 0] if stacked.ndim > 2 and stacked.shape[1] == 1 else stacked  # each row as a batch of one


def _feeds(features: Array, logits: Array) -> bool:
    """Whether the second is narrower than the first, and computed from it."""
    if not (features.requires_grad and logits.requires_grad and 1 < logits[0].numel() < features[0].numel()):
        return False
    torch = namespace(logits)
    return torch.autograd.grad(logits, features, torch.ones_like(logits), True, allow_unused=True)[0] is not None
