"""Three sets that share no image: one trains the twin, one fits the fusion head, one calibrates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from builder.images.image_set import ImageSet
from sdk.calibration import images_needed
from sdk.errors import GuardError

FIT_SHARE = 0.2  # a few weights are fitted, while every calibration image buys a lower threshold
TRAIN_SHARE = 0.4  # of the holdout, when there is no training set
FEWEST = 16  # to fit on, and to train on
MOST_TO_FIT = 4000
MAX_CALIBRATION_IMAGES = 50_000  # keeps the manifest within its limit


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    fit: ImageSet
    calibration: ImageSet
    duplicates: int  # holdout images left out because they repeat a training image or each other


def require_enough(count: int, false_alarm_rate: float, has_train: bool, duplicates: int = 0) -> None:
    to_calibrate = images_needed(false_alarm_rate)
    if to_calibrate > MAX_CALIBRATION_IMAGES:
        raise GuardError(
            f"A false-alarm rate of {false_alarm_rate:g} takes {to_calibrate} calibration images, over the limit of "
            f"{MAX_CALIBRATION_IMAGES}. Ask for a higher rate."
        )
    needed = to_calibrate + FEWEST * (1 if has_train else 2)
    if count < needed:
        overlap = f", after leaving out {duplicates} duplicates of training images or of each other" * bool(duplicates)
        raise GuardError(
            f"A false-alarm rate of {false_alarm_rate:g} takes at least {needed} holdout images ({to_calibrate} to "
            f"calibrate), and there are {count}{overlap}. Add images that the classifier never trained on, or raise "
            "--false-alarm-rate."
        )


def distinct(images: ImageSet, seen: np.ndarray, false_alarm_rate: float) -> ImageSet:
    """Each image once, and none whose digest is in `seen`, in an order that depends on the pixels alone."""
    digests, first, copies = np.unique(images.digests, return_index=True, return_counts=True)
    if (most := int(copies.max())) > 2 and most - np.median(copies) > false_alarm_rate * len(images) / 2:
        raise GuardError(
            f"{images.names[first[copies.argmax()]]} repeats {most} times among {len(images)} holdout images. Flagged, "
            "it would use up the false alarms; passed, it could set the threshold alone. Remove the repeats here, and "
            "keep such frames from the guard in use."
        )
    repeats = {digest: count for digest, count in zip(digests.tolist(), copies.tolist(), strict=True) if count > 1}
    return replace(images[first[~np.isin(digests, seen)]], repeats=repeats)


def split(
    train: ImageSet | None,
    holdout: ImageSet,
    false_alarm_rate: float,
    seed: int,
    is_right: Callable[[ImageSet], np.ndarray] | None = None,
) -> Splits:
    """With `is_right`, the promise counts only the images that it picks, so calibration needs enough of those."""
    fresh = distinct(holdout, holdout.digests[:0] if train is None else train.digests, false_alarm_rate)
    duplicates = len(holdout) - len(fresh)
    require_enough(len(fresh), false_alarm_rate, train is not None, duplicates)
    fresh = fresh[np.random.default_rng(seed).permutation(len(fresh))]
    spare = len(fresh) - _tail_holding(fresh, images_needed(false_alarm_rate), is_right)
    if spare < FEWEST * (2 if train is None else 1):
        raise GuardError(
            f"The classifier gets too few holdout images right: a false-alarm rate of {false_alarm_rate:g} takes "
            f"{images_needed(false_alarm_rate)} of them to calibrate. Add images, or pass --false-alarms-of all."
        )
    if train is None:
        count = max(FEWEST, min(int(TRAIN_SHARE * len(fresh)), spare - FEWEST))
        train, fresh, spare = fresh[:count], fresh[count:], spare - count
    count = max(FEWEST, min(int(FIT_SHARE * len(fresh)), spare, MOST_TO_FIT))
    return Splits(train, fresh[:count], fresh[count : count + MAX_CALIBRATION_IMAGES], duplicates)


def _tail_holding(images: ImageSet, needed: int, is_right: Callable[[ImageSet], np.ndarray] | None) -> int:
    """How many images from the end hold `needed` that count; all of them if there are not so many."""
    if is_right is None:
        return needed
    length = 0
    for batch in images[np.arange(len(images))[::-1]].batches(64):
        counts = is_right(batch).cumsum()
        if counts[-1] >= needed:
            return length + int(counts.searchsorted(needed)) + 1
        length, needed = length + len(batch), needed - int(counts[-1])
    return length
