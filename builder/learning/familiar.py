"""Fits the familiarity test to the training images."""

import numpy as np
import torch
from sklearn.covariance import LedoitWolf
from torch import Tensor

from builder.compute import predict
from builder.images.image_set import ImageSet
from builder.learning import benign, tuning
from builder.learning.tails import tail_scaling
from builder.networks.familiarity import Distance, pixel_statistics
from builder.networks.twin import Twin


@torch.no_grad()
def fit_familiarity(twin: Twin, train: ImageSet, fit: ImageSet, eps: float) -> None:
    """The spread comes from the training images, and the usual distance from images that the trunk never saw."""

    def described(images: ImageSet, count: int) -> tuple[Tensor, Tensor]:
        some = images.sample(min(len(images), count // 3))
        pixels, features = [], []
        for batch, _ in benign.with_copies(some, min(count, 8 * len(some)), eps):
            pixels.append(pixel_statistics(batch))
            features.append(predict(lambda part: twin.trunk.look(part)[1], batch))
        return torch.cat(pixels), torch.cat(features)

    distances = twin.familiarity.of_pixels, twin.familiarity.of_features
    seen, unseen = described(train, tuning.FAMILIAR_IMAGES), described(fit, tuning.FAMILIAR_IMAGES // 4)
    for distance, *rows in zip(distances, seen, unseen, strict=True):
        _fit_distance(distance, *rows)


def _fit_distance(distance: Distance, seen: Tensor, unseen: Tensor) -> None:
    rows = seen.double().cpu().numpy()
    centre, spread = rows.mean(0), rows.std(0) + 1e-3
    covariance = LedoitWolf(store_precision=False).fit((rows - centre) / spread).covariance_
    whiten = np.linalg.inv(np.linalg.cholesky(covariance + tuning.RIDGE * np.eye(len(centre)))) / spread
    distance.whiten.weight.copy_(torch.from_numpy(whiten))
    distance.whiten.bias.copy_(torch.from_numpy(-whiten @ centre))
    distance.scale.weight.fill_(1)
    distance.scale.bias.zero_()
    scale, offset = tail_scaling(distance(unseen).cpu().numpy())
    distance.scale.weight.fill_(scale)
    distance.scale.bias.fill_(offset)
