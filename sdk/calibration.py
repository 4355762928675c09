"""From the scores of clean images to a threshold with a guaranteed false-alarm rate, and to p-values."""

import math
from collections.abc import Sequence

import numpy as np

from sdk.arrays import Array, namespace, to_float32
from sdk.errors import GuardError

CONFIDENCE = 0.95
COUNTED = ("correct", "all")  # what a promise can be about: the classifier's right answers, or every clean image

Scores = Sequence[float] | np.ndarray


class Calibration:
    """The scores of clean images, and the threshold that keeps a promise on images like them."""

    def __init__(self, scores: Scores, rate: float, correct: Scores | None = None, of: str = "all") -> None:
        """`correct` holds the scores of the images that the classifier got right, where labels were known."""
        require_countable(of, correct is not None)
        self.rate, self.of = rate, of
        self.scores = np.sort(np.asarray(scores, np.float32))
        self.correct = None if correct is None else np.sort(np.asarray(correct, np.float32))
        self.counted = self.scores if of == "all" or self.correct is None else self.correct
        if len(self.counted) < images_needed(rate) <= len(self.scores):
            raise GuardError(
                f"A false-alarm rate of {rate:g} takes at least {images_needed(rate)} calibration images that the "
                f"classifier gets right, and there are {len(self.counted)} among {len(self.scores)}. Check the labels, "
                "add images, or count false alarms of all images."
            )
        self.threshold = threshold(self.counted, rate)

    @property
    def flag_rate(self) -> float:
        """A bound on the share of all clean images that are flagged: at worst, every wrong answer is."""
        wrong = 0.0 if self.of == "all" else upper_bound(len(self.scores) - len(self.counted), len(self.scores))
        return wrong + (1 - wrong) * self.rate


def require_countable(of: str, has_labels: bool) -> None:
    if of not in COUNTED:
        raise GuardError(f"False alarms are counted of {' or '.join(COUNTED)} images, not {of!r}.")
    if of == "correct" and not has_labels:
        raise GuardError(
            "Counting false alarms of correct answers takes a format 2 bundle, calibrated on labelled images. "
            "Count them of all images, or pack with a labelled holdout."
        )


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
    above = max(int((_binomial_cdf(count, false_alarm_rate) <= 1 - CONFIDENCE).sum()) - 1, 0)
    return float(sorted_scores[count - 1 - above])


def upper_bound(events: int, count: int) -> float:
    """Clopper and Pearson's one-sided bound on the rate of what happened `events` times in `count`."""
    low, high = 0.0, 1.0
    for _ in range(30 if events < count else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if _binomial_cdf(count, middle)[events] > 1 - CONFIDENCE else (low, middle)
    return high


def _binomial_cdf(count: int, rate: float) -> np.ndarray:
    """P(X <= k) for each k under `count`."""
    k = np.arange(1, count)
    log_ratios = np.log((count - k + 1) / k * rate / (1 - rate))
    return np.exp(count * math.log1p(-rate) + np.concatenate([[0], log_ratios.cumsum()])).cumsum()


def p_values(sorted_scores: Array, scores: Array) -> Array:
    """The share of clean images that score at least as high, counting the image itself."""
    count = len(sorted_scores)
    return to_float32(count + 1 - namespace(scores).searchsorted(sorted_scores, scores)) / (count + 1)
