"""A guard's view of a set of images."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from sdk import Guard, Verdict
from sdk.arrays import Array, to_numpy


@dataclass(frozen=True)
class Judged:
    """Verdicts without their logits, so that many fit in memory."""

    label: np.ndarray
    flagged: np.ndarray
    score: np.ndarray
    energy: np.ndarray
    tests: np.ndarray


def check_unit(guard: Guard, images: Array, logits: Array | None = None) -> Verdict:
    """`Guard.check` on N x C x H x W floats in [0, 1], whatever the bundle's range."""
    return guard.check(guard.contract.from_unit(images), logits, channels_last=False)


def judge(guard: Guard, batches: Iterable[Array]) -> Judged:
    """On one or more such batches."""
    verdicts = (check_unit(guard, batch) for batch in batches)
    names = [field.name for field in fields(Judged)]
    rows = [[to_numpy(getattr(verdict, name)) for name in names] for verdict in verdicts]
    return Judged(*map(np.concatenate, zip(*rows, strict=True)))
