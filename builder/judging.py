"""A guard's view of a set of images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sdk import Guard, Verdict
from sdk.arrays import Array, to_numpy
from sdk.bands import top_margin


@dataclass(frozen=True)
class Judged:
    """Verdicts without their logits, so that many fit in memory."""

    label: np.ndarray
    flagged: np.ndarray
    score: np.ndarray
    energy: np.ndarray
    tests: np.ndarray
    margin: np.ndarray  # of the top logit over the next

    @classmethod
    def joined(cls, parts: Iterable["Judged"]) -> "Judged":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def check_unit(guard: Guard, images: Array, logits: Array | None = None) -> Verdict:
    """`Guard.check` on N x C x H x W floats in [0, 1], whatever the bundle's range."""
    return guard.check(guard.contract.from_unit(images), logits, channels_last=False)


def judge(guard: Guard, batches: Iterable[Array]) -> Judged:
    """On one or more such batches."""
    verdicts = (check_unit(guard, batch) for batch in batches)
    rows = (
        (seen.label, seen.flagged, seen.score, seen.energy, seen.tests, top_margin(seen.logits)) for seen in verdicts
    )
    return Judged.joined(Judged(*map(to_numpy, row)) for row in rows)
