"""From the scores of clean images to a threshold with a guaranteed false-alarm rate, and to p-values."""

import math

import numpy as np

from sdk.arrays import Array, namespace, to_float32
from sdk.errors import GuardError

CONFIDENCE = 0.95


def images_needed(false_alarm_rate: float) -> int:
    """The fewest clean images whose highest score keeps the promise."""
    if not isinstance(false_alarm_rate, int | float | np.floating) or not 0 < false_alarm_rate < 1:
        raise GuardError(f"The false-alarm rate must lie between 0 and 1 (0.05 is 5%), not {false_alarm_rate!r}.")
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-false_alarm_rate))


def threshold(sorted_scores: np.ndarray, false_alarm_rate: float) -> float:
    """The lowest score that, with 95% confidence, at most `false_alarm_rate` of clean images exceed.

    The score with k calibration images above it breaks the promise with probability P(Binomial(n, rate) <= k).
    """
    count, needed = len(sorted_scores), images_needed(false_alarm_rate)
    if count < needed:
        raise GuardError(
            f"A false-alarm rate of {false_alarm_rate:g} takes at least {needed} calibration images, and there are "
            f"{count}. Calibrate on more images, or ask for a higher rate."
        )
    k = np.arange(1, count)
    log_ratios = np.log((count - k + 1) / k * false_alarm_rate / (1 - false_alarm_rate))
    log_masses = count * math.log1p(-false_alarm_rate) + np.concatenate([[0], log_ratios.cumsum()])
    above = max(int((np.exp(log_masses).cumsum() <= 1 - CONFIDENCE).sum()) - 1, 0)
    return float(sorted_scores[count - 1 - above])


def p_values(sorted_scores: Array, scores: Array) -> Array:
    """The share of clean images that score at least as high, counting the image itself."""
    count = len(sorted_scores)
    return to_float32(count + 1 - namespace(scores).searchsorted(sorted_scores, scores)) / (count + 1)
