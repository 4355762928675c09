"""The papers' detectors. Each maps what the classifier saw to features, which are then fitted per attack."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional as F

from bench.harness.experiment import Seen
from builder.attacks import Goal
from sdk.scoring import energy

Features = Callable[[Seen], np.ndarray]

LID_NEIGHBOURS, LID_BATCH = 20, 100


def energy_detector(seen: Seen) -> np.ndarray:
    """ED, as a score: higher energy is more suspicious."""
    return energy(seen.logits).numpy()


def soft_threshold(seen: Seen) -> np.ndarray:
    """STD: the confidence, with a threshold for each predicted class."""
    labels = seen.logits.argmax(1)
    log_odds = Goal(labels, targeted=True).gain(seen.logits)
    return torch.column_stack([log_odds, F.one_hot(labels, seen.logits.shape[1])]).numpy()


def local_intrinsic_dimension(train: Seen) -> Features:
    """LID in each layer. The neighbours are training images, so never the query's own clean original."""

    def features(seen: Seen) -> np.ndarray:
        pairs = zip(seen.layers, train.layers, strict=True)
        return torch.stack([_dimension(torch.cdist(*pair), 0) for pair in pairs], 1).numpy()

    return features


def dimension_in_batches(clean: Seen) -> Features:
    """LID as Ma et al. run it: among a batch of clean images with the query's own original, less the nearest."""

    def features(seen: Seen) -> np.ndarray:
        batches = max(len(clean) // LID_BATCH, 1)
        apart = torch.from_numpy(seen.sources[:, None] % batches != clean.sources % batches)
        distances = (torch.cdist(*pair) for pair in zip(seen.layers, clean.layers, strict=True))
        return torch.stack([_dimension(one.masked_fill(apart, torch.inf), 1) for one in distances], 1).numpy()

    return features


def _dimension(distances: Tensor, skipped: int) -> Tensor:
    nearest = distances.topk(skipped + LID_NEIGHBOURS, largest=False).values[:, skipped:] + 1e-9
    return -1 / (nearest / nearest[:, -1:]).log().mean(1).clamp(max=-1e-6)


def mahalanobis(train: Seen, labels: Tensor) -> Features:
    """Lee et al.: in each layer, the distance to the nearest class mean under one shared covariance."""
    fitted = []
    for layer in train.layers:
        means = torch.stack([layer[labels == label].mean(0) for label in labels.unique()])
        centred = layer - means[labels.unique(return_inverse=True)[1]]
        covariance = LedoitWolf(store_precision=False, assume_centered=True).fit(centred.double()).covariance_
        whiten = torch.linalg.inv(torch.linalg.cholesky(torch.from_numpy(covariance))).T.float()
        fitted.append((whiten, means @ whiten))

    def features(seen: Seen) -> np.ndarray:
        pairs = zip(seen.layers, fitted, strict=True)
        return torch.stack([torch.cdist(layer @ w, means).amin(1).square() for layer, (w, means) in pairs], 1).numpy()

    return features


def fit_scorer(benign: np.ndarray, attacks: np.ndarray, model: object = None) -> Callable[[np.ndarray], np.ndarray]:
    """A logistic regression unless another scikit-learn model is given. Scores over 0 mean attack."""
    pipeline = make_pipeline(StandardScaler(), model or LogisticRegression(class_weight="balanced", max_iter=1000))
    pipeline.fit(np.concatenate([benign, attacks]), np.arange(len(benign) + len(attacks)) >= len(benign))
    return pipeline.decision_function
