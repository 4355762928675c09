"""Other libraries' detectors, run through their own interfaces."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from art.defences.detector.evasion import BinaryInputDetector
from art.estimators.classification import PyTorchClassifier
from pytorch_ood.detector import KNN, EnergyBased, Mahalanobis
from torch import Tensor, nn

from builder.compute import seeded

ART_EPOCHS = 10


def pytorch_ood(features: Tensor, labels: Tensor) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Fitted on last-layer features of training images. Each scorer takes logits and those features."""
    labels = labels.unique(return_inverse=True)[1]  # it wants an image of every class
    distance, neighbours = Mahalanobis(None).fit_features(features, labels), KNN(None).fit_features(features, labels)
    return {
        "pytorch-ood energy": lambda logits, _: EnergyBased.score(logits),
        "pytorch-ood Mahalanobis": lambda _, features: distance.predict_features(features),
        "pytorch-ood KNN": lambda _, features: neighbours.predict_features(features),
    }


def art_detector(shape: tuple[int, ...]) -> Any:
    """ART leaves the network to its user. This one is about the size of the twin's energy branch."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((shape[0], 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    return BinaryInputDetector(PyTorchClassifier(network, nn.CrossEntropyLoss(), shape, 2, optimiser))


def fit_art(benign: Tensor, attacks: Tensor) -> Callable[[Tensor], np.ndarray]:
    """On uint8 images."""
    with seeded(0), torch.enable_grad():
        detector = art_detector(tuple(benign.shape[1:]))
        attacks = attacks[torch.arange(len(benign)) % len(attacks)] if len(attacks) < len(benign) else attacks
        targets = np.eye(2, dtype=np.float32)[[0] * len(benign) + [1] * len(attacks)]
        detector.fit((torch.cat([benign, attacks]) / 255).numpy(), targets, batch_size=32, nb_epochs=ART_EPOCHS)
    return lambda pixels: np.diff(detector.detect((pixels / 255).numpy())[0]["predictions"])[:, 0]
