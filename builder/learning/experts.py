"""Fits the linear experts of the texture test."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

from builder.learning import tuning
from builder.learning.tails import tail_scaling
from builder.networks.fusion import FEATURES, Fusion

CLASSIFIER_FEATURES = ("margin", "third margin", "energy")
FALLBACKS = ((*CLASSIFIER_FEATURES, "twin energy"), CLASSIFIER_FEATURES)


def fit_experts(
    benign: Tensor, attacked: Mapping[str, Tensor], allowed: Sequence[str] = tuple(FEATURES), flags_ties: bool = False
) -> Fusion:
    """From the features of benign images, and of attacks by kind.

    Where the twin's trunk, or the whole twin, does not help on rows held out of the fit, the experts do without it.
    `flags_ties` is for a twin that cannot tell near neighbours apart, between which the smallest attacks stop.
    """
    attacked = {kind: rows for kind, rows in attacked.items() if len(rows) >= tuning.FEWEST_EXAMPLES}
    if not attacked:
        return _fit(benign, attacked, allowed, flags_ties)
    smaller = ([name for name in allowed if name in kept] for kept in FALLBACKS)
    choices = [allowed, *filter(None, smaller)]
    return _fit(benign, attacked, max(choices, key=lambda names: _held_out_auroc(benign, attacked, names)), flags_ties)


def _held_out_auroc(benign: Tensor, attacked: Mapping[str, Tensor], names: Sequence[str]) -> float:
    results = []
    for fitted, held in ((0, 1), (1, 0)):
        head = _fit(benign[fitted::2], {kind: rows[fitted::2] for kind, rows in attacked.items()}, names)
        rows = torch.cat([benign[held::2], *(rows[held::2] for rows in attacked.values())])
        results.append(roc_auc_score(np.arange(len(rows)) >= len(benign[held::2]), head.texture(rows)))
    return float(np.mean(results))


def _fit(benign: Tensor, attacked: Mapping[str, Tensor], names: Sequence[str], flags_ties: bool = False) -> Fusion:
    found = [_fit_expert(benign.numpy(), rows.numpy(), names) for rows in attacked.values()]
    if attacked and "twin energy" in names:  # no other feature can excuse a perturbation's texture from this one
        found.append(_fit_expert(benign.numpy(), torch.cat(list(attacked.values())).numpy(), ["twin energy"]))
    experts = [expert for expert in found if expert is not None] or [-_only("margin")]
    unusual = [name for name in ("energy", "margin")[: 1 + flags_ties] if name in names]
    return Fusion(experts + [_unusually_low(name, benign.numpy()) for name in unusual])


def _only(name: str) -> np.ndarray:
    return np.eye(len(FEATURES) + 1)[list(FEATURES).index(name)]


def _unusually_low(name: str, benign: np.ndarray) -> np.ndarray:
    """An expert that needs no examples: long attacks drive the classifier's energy down, and short ones its margin."""
    expert = -_only(name)
    scale, offset = tail_scaling(benign @ expert[:-1])
    return np.append(scale * expert[:-1], offset + tuning.UNUSUAL_ODDS)


def _fit_expert(benign: np.ndarray, attacked: np.ndarray, names: Sequence[str]) -> np.ndarray | None:
    """Logistic regression, refitted without any feature whose weight has the wrong sign."""
    rows = np.concatenate([benign, attacked]).astype(float)
    centre, spread = rows.mean(0), rows.std(0)
    signs = np.array(list(FEATURES.values()))
    used = np.isin(list(FEATURES), names) & (spread > 1e-4)
    while used.any():
        model = LogisticRegression(class_weight="balanced", max_iter=500)
        model.fit((rows - centre)[:, used] / spread[used], np.arange(len(rows)) >= len(benign))
        weights = np.zeros(len(FEATURES))
        weights[used] = model.coef_[0] / spread[used]
        if (weights * signs >= 0).all():
            return np.append(weights, model.intercept_[0] - weights @ centre)
        used[(weights * signs * spread).argmin()] = False
    return None
