"""How far a low precision may be off, and so which of its results must be computed again."""

from dataclasses import dataclass

import numpy as np

from sdk.arrays import Array, is_tensor, namespace

COST = {"int8": 0.3, "bf16": 0.45, "fp16": 0.5}  # of fp32's time, on hardware made for each


@dataclass(frozen=True)
class Bands:
    margin: float  # a lead of the top logit under this could be fp32's loss
    score: float  # a score this far under the threshold could be fp32's flag
    reruns: float  # the share of the holdout that was in doubt

    def __post_init__(self) -> None:
        if not (self.margin > 0 and self.score > 0 and 0 <= self.reruns <= 1):
            raise ValueError("bands must be positive")

    def in_doubt(self, logits: Array, score: Array, threshold: float) -> Array:
        """Every flag is in doubt: attacks and unfamiliar images are where the errors are largest."""
        is_finite = namespace(score).isfinite(logits).all(1) & namespace(score).isfinite(score)
        return ~(is_finite & self.settles(top_margin(logits), score, threshold))

    def settles(self, margin: Array, score: Array, threshold: float) -> Array:
        return (margin > self.margin) & (score < threshold - self.score)


def top_margin(logits: Array) -> Array:
    top = logits.topk(2).values if is_tensor(logits) else np.partition(logits, -2, 1)[:, -2:]
    with np.errstate(invalid="ignore"):
        return abs(top[:, 0] - top[:, 1])
