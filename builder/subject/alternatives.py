"""Whether a common pipeline suits the classifier clearly better than the one given."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from builder.compute import predict
from builder.images.image_set import read_unit
from builder.images.sources import Source
from builder.subject import pipeline
from builder.subject.classifier import Classifier
from sdk.contract import Contract
from sdk.errors import GuardError

Settings = dict[str, Any]

MOST_IMAGES = 160
CLEAR_GAIN = 0.05  # of accuracy
NEAR_BEST = 0.03  # an earlier, more common pipeline is preferred within this of the best
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = (0.408, 0.458, 0.485)  # in BGR order
COMMON_NORMALISATIONS = (((0.0,), (1.0,)), IMAGENET, ((0.5,), (0.5,)), ((0.0,), (1 / 255,)))
USUAL_CROP = 0.875  # 224 of 256


@dataclass(frozen=True)
class Sample:
    """Labelled holdout images, and whether the given pipeline labels each one rightly."""

    source: Source
    rows: Sequence[int]
    images: Tensor
    truth: np.ndarray
    right: np.ndarray


def refuse_worse_pipeline(classifier: Classifier, contract: Contract, sample: Sample) -> None:
    """The channels and normalisation are tried first, and the best of them with each resize and crop."""
    given = sample.right[:MOST_IMAGES]

    def with_colours(settings: Settings, chosen: np.ndarray) -> np.ndarray:
        return _is_right(classifier.with_input(**settings), sample.images[chosen], sample.truth[chosen])

    colours, right = _clearly_best(_colour_settings(classifier, sample.images), with_colours, given)

    def with_geometry(settings: Settings, chosen: np.ndarray) -> np.ndarray:
        try:
            images = read_unit(sample.source, [sample.rows[index] for index in chosen], replace(contract, **settings))
        except GuardError:  # too small for this crop
            return np.zeros(len(chosen), bool)
        return _is_right(classifier.with_input(**colours), images.to(sample.images.device), sample.truth[chosen])

    geometry, right = _clearly_best(_geometry_settings(classifier, contract, sample), with_geometry, right)
    if colours or geometry:
        cause = "resize or crop" if geometry else "channel order" if "bgr" in colours else "normalisation"
        flags = pipeline.as_flags(({"size": contract.shape[1:]} if geometry else {}) | _stated(geometry) | colours)
        raise GuardError(
            f"The {cause} looks wrong: holdout accuracy is {given.mean():.0%}, but {right.mean():.0%} with {flags}. "
            "Pass the pipeline that the classifier was trained with, or --min-accuracy 0 if yours is right."
        )


def _stated(geometry: Settings) -> Settings:
    return {name: value for name, value in geometry.items() if value and not (name == "fit" and geometry["resize"])}


def _is_right(classifier: Classifier, images: Tensor, truth: np.ndarray) -> np.ndarray:
    return predict(classifier, images).argmax(1).cpu().numpy() == truth


def _clearly_best(
    candidates: Iterator[Settings], judge: Callable[[Settings, np.ndarray], np.ndarray], right: np.ndarray
) -> tuple[Settings, np.ndarray]:
    """The candidate that wins by a wide margin that chance does not explain, if any, and which images it gets right."""

    def is_clear(won: int, lost: int) -> bool:
        return won - lost > max(CLEAR_GAIN * len(right), 3 * math.sqrt(won + lost))

    winners = []
    for settings in candidates if is_clear((~right).sum(), 0) else ():
        other = right.copy()
        other[~right] = judge(settings, np.flatnonzero(~right))  # most candidates end here, after few images
        if is_clear(won := other[~right].sum(), 0):
            if right.any():
                other[right] = judge(settings, np.flatnonzero(right))
            if is_clear(won, (~other[right]).sum()):
                winners.append((settings, other))
    best = max((other.mean() for _, other in winners), default=0)
    return next((winner for winner in winners if winner[1].mean() >= best - NEAR_BEST), ({}, right))


def _colour_settings(classifier: Classifier, images: Tensor) -> Iterator[Settings]:
    is_colour, flipped = images.shape[1] == 3, {"bgr": not classifier.bgr}
    normalisations: list[tuple[Any, Any]] = [*COMMON_NORMALISATIONS]
    if config := pipeline.timm_config(classifier.network):
        normalisations.append((config["mean"], config["std"]))
    if getattr(classifier.network, "transform_input", False):  # undone, for an Inception that was trained without it
        mean, std = np.array(IMAGENET)
        gain, offset = 2 * std, 2 * mean - 1
        normalisations += [(m + offset * s, gain * s) for m, s in COMMON_NORMALISATIONS]
    own = images.mean((0, 2, 3)).tolist(), images.std((0, 2, 3)).clamp(min=1e-3).tolist()
    if is_colour:
        yield flipped
    yield from ({"mean": m, "std": s} for m, s in (*normalisations, own) if len(m) in (1, images.shape[1]))
    if is_colour:
        for_bgr = (*COMMON_NORMALISATIONS, (IMAGENET[0][::-1], IMAGENET[1][::-1]), (CAFFE_MEAN, (1 / 255,)))
        yield from (flipped | {"mean": m, "std": s} for m, s in for_bgr)


def _geometry_settings(classifier: Classifier, contract: Contract, sample: Sample) -> Iterator[Settings]:
    size = contract.shape[1:]
    shapes = {sample.source.pixels(row, contract.channels).shape[:2] for row in sample.rows[: pipeline.FIRST_IMAGES]}
    if shapes == {size} and contract.resize is None:
        return
    candidates: list[Settings] = [
        {"resize": round(max(size) / USUAL_CROP), "fit": "crop"},
        {"resize": max(size), "fit": "crop"},
        {"resize": None, "fit": "resize"},
        {"resize": None, "fit": "crop"},
    ]
    if (config := pipeline.timm_config(classifier.network)) and (own := pipeline.timm_geometry(config, size)):
        candidates.append(own | {"interpolation": config["interpolation"]})
    yield from (settings for settings in candidates if replace(contract, **settings) != contract)
