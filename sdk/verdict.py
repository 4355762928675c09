"""What `Guard.check` returns."""

import json
import math
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest
from typing import Any

from sdk.arrays import Array

NO_LABEL = -1
TESTS = ("agreement", "texture", "familiarity")


class Reason(str, Enum):
    """Why an image got its verdict. Each compares equal to its value; `description` is for people."""

    description: str

    def __new__(cls, value: str, description: str = "") -> "Reason":
        reason = str.__new__(cls, value)
        reason._value_, reason.description = value, description
        return reason

    def __str__(self) -> str:
        return self.value

    CLEAN = "clean", "The score is within the range of clean images."
    TWIN_DISAGREES = "twin_disagrees", "The hardened twin sees another class, or backs this one too weakly."
    HIGH_SCORE = "high_score", "Texture, energy or confidence is unlike that of clean images."
    UNFAMILIAR = "unfamiliar", "The image is unlike the training images."
    NON_FINITE_INPUT = "non_finite_input", "The image holds NaN or infinity, so it has no label."
    NON_FINITE_OUTPUT = "non_finite_output", "The logits or the score came out as NaN or infinity."


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """One entry per image in every field: tensors if tensors were checked, else arrays."""

    label: Array  # the classifier's own; -1 where the image or the logits are not finite
    flagged: Array
    score: Array
    p_value: Array
    logits: Array
    energy: Array
    twin_label: Array
    finite_input: Array
    tests: Array  # one score for each of TESTS, of which `score` is the largest; no columns if the guard has one test
    classes: tuple[str, ...]
    threshold: float

    def __len__(self) -> int:
        return len(self.label)

    def __bool__(self) -> bool:
        raise TypeError("A verdict is neither true nor false. Test `verdict.flagged.any()`.")

    @property
    def reason(self) -> list[Reason]:
        columns = self.finite_input, self.label, self.flagged, self.twin_label, self.tests > self.threshold
        return [_reason(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]

    def records(self) -> list[dict[str, Any]]:
        """One dict of plain values per image. Numbers that are not finite, and tests that are absent, become None."""
        names = ("label", "flagged", "score", "p_value", "energy", "twin_label")
        columns = (getattr(self, name).tolist() for name in names)
        records = []
        for reason, tests, *values in zip(self.reason, self.tests.tolist(), *columns, strict=True):
            record = dict(zip(names, map(_finite, values), strict=True))
            named = self._name(values[0]), self._name(values[-1])
            scores = dict(zip_longest(TESTS, map(_finite, tests if values[0] != NO_LABEL else ())))
            records.append({"class": named[0], **record, "reason": reason.value, "twin_class": named[1], **scores})
        return records

    def _name(self, label: int) -> str | None:
        return None if label == NO_LABEL else self.classes[label]

    def to_json(self) -> str:
        return json.dumps(self.records(), allow_nan=False)

    def __repr__(self) -> str:
        shown = [f"{row['class']!r}: {row['reason']} (p={row['p_value']:.3g})" for row in self.records()[:4]]
        listing = ", ".join(shown + ["..."] * (len(self) > 4))
        return f"Verdict({int(self.flagged.sum())} of {len(self)} flagged; {listing})"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _reason(finite_input: bool, label: int, flagged: bool, twin_label: int, failed: list[bool]) -> Reason:
    if label == NO_LABEL:
        return Reason.NON_FINITE_OUTPUT if finite_input else Reason.NON_FINITE_INPUT
    if not flagged:
        return Reason.CLEAN
    disagrees, _, is_unfamiliar = failed or (twin_label != label, True, False)
    return Reason.UNFAMILIAR if is_unfamiliar else Reason.TWIN_DISAGREES if disagrees else Reason.HIGH_SCORE
