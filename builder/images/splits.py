"""Three sets that share no image: one trains the twin, one fits the fusion head, one calibrates."""

from dataclasses import dataclass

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


def distinct(images: ImageSet, seen: np.ndarray) -> ImageSet:
    """Each image once, and none whose digest is in `seen`, in an order that depends on the pixels alone."""
    digests, first = np.unique(images.digests, return_index=True)
    return images[first[~np.isin(digests, seen)]]


def split(train: ImageSet | None, holdout: ImageSet, false_alarm_rate: float, seed: int) -> Splits:
    fresh = distinct(holdout, holdout.digests[:0] if train is None else train.digests)
    duplicates = len(holdout) - len(fresh)
    require_enough(len(fresh), false_alarm_rate, train is not None, duplicates)
    fresh = fresh[np.random.default_rng(seed).permutation(len(fresh))]
    spare = len(fresh) - images_needed(false_alarm_rate)
    if train is None:
        count = max(FEWEST, min(int(TRAIN_SHARE * len(fresh)), spare - FEWEST))
        train, fresh, spare = fresh[:count], fresh[count:], spare - count
    count = max(FEWEST, min(int(FIT_SHARE * len(fresh)), spare, MOST_TO_FIT))
    return Splits(train, fresh[:count], fresh[count : count + MAX_CALIBRATION_IMAGES], duplicates)
