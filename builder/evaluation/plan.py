"""What each effort spends on an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    images: int = 200  # attacked
    clean_images: int = 2000  # for the false alarms
    steps: int = 100
    targets: int = 3  # wrong classes tried for each image
    weights: tuple[float, ...] = (10, 1)  # of the score, in the penalty attack
    transfer_steps: int = 50
    queries: int = 2000
    query_images: int = 24
    check_images: int = 8
    surrogate_samples: int = 150_000
    every_image: bool = False  # whether joint attacks also run where even dictated logits would be flagged
    attackers: Sequence[str] = ("classifier", "no_key", "queries", "bundle")
    budgets: tuple[float, ...] = (0.5, 1, 2)  # times the bundle's


PLANS = {
    "quick": Plan(
        images=12,
        clean_images=300,
        targets=2,
        weights=(10,),
        transfer_steps=30,
        queries=1000,
        query_images=3,
        check_images=2,
        surrogate_samples=20_000,
    ),
    "default": Plan(),
    "thorough": Plan(
        images=1000,
        clean_images=10_000,
        steps=200,
        targets=9,
        weights=(10, 1, 100, 0.1),
        transfer_steps=200,
        queries=10_000,
        query_images=1000,
        check_images=64,
        surrogate_samples=600_000,
        every_image=True,
    ),
}

LARGE_IMAGE = 2**16  # values: every pass over such an image costs so much that `quick` makes fewer
QUICK_WHEN_LARGE = {"budgets": (1,), "steps": 40, "queries": 300, "query_images": 2, "surrogate_samples": 6000}
