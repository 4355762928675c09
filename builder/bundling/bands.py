"""Measures how far a low precision is off fp32, for `precision="auto"`."""

import numpy as np

from builder.judging import Judged
from sdk.bands import Bands
from sdk.errors import GuardError

ROOM = 1.5  # times the error that was seen
SCORE_QUANTILE = 0.99  # a rare flag may differ, but no label may
MOST_RERUNS = 0.4  # beyond this, a first pass saves too little
# The least bands. fp16 that a CPU emulates is more exact than a GPU's.
MARGIN_SHARE, LEAST_SCORE = 0.02, 0.05


def measure(quick: Judged, exact: Judged, clean_count: int, threshold: float, earlier: Bands | None = None) -> Bands:
    """Both hold the same images: `clean_count` clean ones, and then any changed and attacked ones.

    Errors grow with the values, so they are taken from the half of the images that lies nearer to each decision.
    """
    passes, differs = quick.score <= threshold, quick.label != exact.label
    errors = np.abs(quick.margin - np.where(differs, -exact.margin, exact.margin))
    usual = float(np.median(exact.margin[:clean_count]))
    margin = ROOM * float(errors[passes & (differs | (exact.margin <= usual))].max(initial=0))
    margin = max(margin, MARGIN_SHARE * usual, earlier.margin if earlier else 1e-3)

    is_near = passes & (quick.margin > margin) & (exact.score >= np.median(exact.score[:clean_count]))
    score = ROOM * float(np.quantile(np.append((exact.score - quick.score)[is_near], 0), SCORE_QUANTILE))
    score = max(score, earlier.score if earlier else LEAST_SCORE)
    if not np.isfinite([margin, score]).all():
        raise GuardError("its errors have no bound")

    reruns = 1 - float(Bands(margin, score, 0).settles(quick.margin, quick.score, threshold)[:clean_count].mean())
    if reruns > MOST_RERUNS:
        raise GuardError(f"{reruns:.0%} of the images would run again in fp32")
    return Bands(margin, score, reruns)
