"""How well scores tell attacks from benign images."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from builder.statistics import share

RESAMPLES = 200

Scores = tuple[np.ndarray, np.ndarray]  # of benign images, and of attacks


def caught(benign: np.ndarray, attacks: np.ndarray, false_alarms: float) -> np.ndarray:
    """At 5% false alarms this is the SAR paper's TNR at 95% TPR."""
    return attacks > np.quantile(benign, 1 - false_alarms, method="higher")


def auroc(benign: np.ndarray, attacks: np.ndarray) -> float:
    return float(roc_auc_score(np.arange(len(benign) + len(attacks)) >= len(benign), np.append(benign, attacks)))


def measure(cells: Mapping[str, Scores]) -> dict[str, Any]:
    """Each cell's figures, and their means over the cells with a bootstrap 95% interval."""
    results: dict[str, Any] = {
        name: {
            "auroc": auroc(*scores),
            "accuracy": float(((scores[0] <= 0).mean() + (scores[1] > 0).mean()) / 2),  # for fitted detectors
            "auroc_interval": _auroc_interval(*scores),
            **{f"caught_{rate}": asdict(share(caught(*scores, rate / 100).sum(), len(scores[1]))) for rate in (5, 1)},
        }
        for name, scores in cells.items()
    }
    if not results:
        return {"cells": {}}
    generator, draws = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        count = len(next(iter(cells.values()))[0])
        rows = generator.integers(count, size=count)  # all cells share the benign images
        draws.append(np.mean([caught(b[rows], generator.choice(a, len(a)), 0.05).mean() for b, a in cells.values()]))
    return {
        "cells": results,
        "auroc": float(np.mean([cell["auroc"] for cell in results.values()])),
        **{key: float(np.mean([cell[key]["value"] for cell in results.values()])) for key in ("caught_5", "caught_1")},
        "caught_5_interval": np.quantile(draws, [0.025, 0.975]).tolist(),
        "worst_cell": min(cell["caught_5"]["value"] for cell in results.values()),
    }


def _auroc_interval(benign: np.ndarray, attacks: np.ndarray) -> list[float]:
    """DeLong's."""
    places = [np.searchsorted(np.sort(one), other) / len(one) for one, other in ((benign, attacks), (attacks, benign))]
    reach = 1.96 * np.sqrt(sum(values.var() / len(values) for values in places))
    return np.clip(auroc(benign, attacks) + np.array([-reach, reach]), 0, 1).tolist()
