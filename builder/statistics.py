"""Shares with their confidence intervals."""

import math
from dataclasses import dataclass
from typing import Any, SupportsInt

Z = 1.959964  # for a two-sided 95% interval


@dataclass(frozen=True)
class Share:
    count: int
    total: int
    value: float | None
    low: float  # the 95% Wilson interval
    high: float

    def __str__(self) -> str:
        return "none to count" if self.value is None else f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"

    @property
    def counted(self) -> str:
        return f"{self.count} of {self.total}: {self}"


def share(count: SupportsInt, total: int) -> Share:
    count, total = int(count), int(total)
    if not total:
        return Share(0, 0, None, 0.0, 1.0)
    # Written out, so that `inspect` needs no scipy.
    centre, reach = count + Z**2 / 2, Z * math.sqrt(count * (total - count) / total + Z**2 / 4)
    low, high = ((centre + sign * reach) / (total + Z**2) for sign in (-1, 1))
    return Share(count, total, count / total, max(low, 0.0), min(high, 1.0))


def share_of(mask: Any) -> Share:
    """Of the true values in an array or a tensor."""
    return share(mask.sum(), len(mask))
