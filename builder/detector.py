"""The whole scoring as one differentiable module, which fitting, attacks and both exports share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from builder import augment, examples
from builder.attacks import Goal, pgd, run_attack
from builder.compute import Model, predict
from builder.data import ImageSet
from builder.fusion import TWIN_ATTACK, features
from builder.twin import Twin

FEWEST_FOR_OWN_EXPERT = 20  # kinds with fewer examples share an expert with their family


class Detector(nn.Module):
    def __init__(self, twin: nn.Module, fusion: nn.Module) -> None:
        super().__init__()
        self.twin, self.fusion, self.training = twin, fusion, False

    def forward(self, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        twin_logits = self.twin(images)
        return twin_logits, self.fusion(logits, twin_logits)


class Guarded(Detector):
    def __init__(self, classifier: nn.Module, twin: nn.Module, fusion: nn.Module) -> None:
        super().__init__(twin, fusion)
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        logits = self.classifier(images)
        return logits, *super().forward(images, logits)


def feature_rows(classifier: Model, twin: Twin, batches: Iterable[Tensor]) -> Tensor:
    return torch.cat([features(predict(classifier, batch), predict(twin, batch)).cpu() for batch in batches])


def attack_rows(
    classifier: Model, twin: Twin, fit: ImageSet, found: dict[str, Tensor], families: Sequence[str], eps: float
) -> dict[str, Tensor]:
    """The features that the fusion head learns to flag, by the expert that each set is for."""
    groups = defaultdict(list)
    for kind in examples.kinds(eps):
        if kind.family in families and len(images := found[kind.name]):
            groups[kind.name if len(images) >= FEWEST_FOR_OWN_EXPERT else kind.family].append(images.to(fit.device))
    rows = {expert: feature_rows(classifier, twin, batches) for expert, batches in groups.items()}
    rows[TWIN_ATTACK] = torch.cat([_twin_attack_rows(twin, batch, eps) for batch in fit[:512].batches()])
    return rows


def _twin_attack_rows(twin: Twin, batch: ImageSet, eps: float) -> Tensor:
    """What an attacker who holds the bundle achieves: the twin pushed towards a wrong class, which the classifier,
    being easy to steer, is taken to give."""
    images, labels = batch.images(), batch.labels()
    goal = Goal(labels, mask=augment.random_regions(images, batch.masks(), 0.5), levels=batch.contract.levels)
    twin_logits = run_attack(partial(pgd, eps=eps), twin.trunk, images, goal)[1]
    return features(twin_logits.scatter(1, labels[:, None], -1e4), twin_logits).cpu()
