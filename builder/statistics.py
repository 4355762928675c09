"""Shares with their confidence intervals."""

from dataclasses import dataclass

from scipy.stats import binomtest


@dataclass(frozen=True)
class Share:
    count: int
    total: int
    value: float | None
    low: float  # the 95% Wilson interval
    high: float

    def __str__(self) -> str:
        return "none to count" if self.value is None else f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def share(count: int, total: int) -> Share:
    count, total = int(count), int(total)
    if not total:
        return Share(0, 0, None, 0.0, 1.0)
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return Share(count, total, count / total, float(low), float(high))
