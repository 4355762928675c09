"""How well scores tell attacks from benign images."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from builder.statistics import share, share_of

RESAMPLES = 200
RATES = (5, 1)  # percent of false alarms


class Scores(NamedTuple):
    """One cell's scores. By default every benign answer is right, and every image is its own source."""

    benign: np.ndarray
    attacks: np.ndarray
    right: np.ndarray | None = None  # where the classifier labels the benign image correctly
    benign_sources: np.ndarray | None = None  # the test image that each was made from
    attack_sources: np.ndarray | None = None

    def complete(self) -> tuple[np.ndarray, ...]:
        count = len(self.benign)
        defaults = np.ones(count, bool), np.arange(count), count + np.arange(len(self.attacks))
        return *self[:2], *(usual if given is None else given for given, usual in zip(self[2:], defaults, strict=True))


def caught(benign: np.ndarray, attacks: np.ndarray, false_alarms: float) -> np.ndarray:
    """At 5% false alarms of all benign images, this is the SAR paper's TNR at 95% TPR."""
    return attacks > np.quantile(benign, 1 - false_alarms, method="higher")


def auroc(benign: np.ndarray, attacks: np.ndarray) -> float:
    return float(roc_auc_score(np.arange(len(benign) + len(attacks)) >= len(benign), np.append(benign, attacks)))


def measure(cells: Mapping[str, Scores]) -> dict[str, Any]:
    """Each cell's figures, and their means over the cells.

    False alarms are of the classifier's right answers, or of all benign images where a name ends in `_all`.
    """
    columns = {name: Scores(*scores).complete() for name, scores in cells.items()}
    results = {name: _cell(*cell[:3]) for name, cell in columns.items()}
    if not results:
        return {"cells": {}}
    shares = [f"caught_{rate}{ending}" for rate in RATES for ending in ("", "_all")]
    return {
        "cells": results,
        **{key: float(np.mean([cell[key] for cell in results.values()])) for key in ("auroc", "auroc_all")},
        **{key: float(np.mean([cell[key]["value"] for cell in results.values()])) for key in shares},
        "caught_5_interval": _interval(list(columns.values())),
        "worst_cell": min(cell["caught_5"]["value"] for cell in results.values()),
        "examples": sum(cell["caught_5"]["total"] for cell in results.values()),
    }


def _cell(benign: np.ndarray, attacks: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    found: dict[str, Any] = {
        "accuracy": float(((benign <= 0).mean() + (attacks > 0).mean()) / 2),  # for fitted detectors
        "auroc_interval": _auroc_interval(benign[right], attacks),
    }
    for ending, counted in (("", benign[right]), ("_all", benign)):
        found[f"auroc{ending}"] = auroc(counted, attacks)
        found |= {f"caught_{rate}{ending}": asdict(share_of(caught(counted, attacks, rate / 100))) for rate in RATES}
    return found


def _interval(cells: list[tuple[np.ndarray, ...]]) -> list[float]:
    """A bootstrap over source images: one that is drawn brings its noisy copy and its example in every cell."""
    generator, draws = np.random.default_rng(0), []
    count = 1 + max(int(sources.max()) for cell in cells for sources in cell[3:])
    for _ in range(RESAMPLES):
        times, means = np.bincount(generator.integers(count, size=count), minlength=count), []
        for benign, attacks, right, benign_sources, attack_sources in cells:
            counted, drawn = benign.repeat(times[benign_sources] * right), attacks.repeat(times[attack_sources])
            means += [caught(counted, drawn, 0.05).mean()] if len(counted) and len(drawn) else []
        draws += [np.mean(means)] if means else []
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    if low == 1:  # no draw can show a miss that the sample lacks
        images = len(np.unique(np.concatenate([cell[4] for cell in cells])))
        low = share(images, images).low
    return [low, high]


def _auroc_interval(benign: np.ndarray, attacks: np.ndarray) -> list[float]:
    """DeLong's."""
    places = [np.searchsorted(np.sort(one), other) / len(one) for one, other in ((benign, attacks), (attacks, benign))]
    reach = 1.96 * np.sqrt(sum(values.var() / len(values) for values in places))
    return np.clip(auroc(benign, attacks) + np.array([-reach, reach]), 0, 1).tolist()
