"""Benign and adversarial images for fitting the fusion head and for the closing summary."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from builder import attacks
from builder.attacks import Attack, Goal, pgd, run_attack
from builder.attacks.goal import other_classes, round_to
from builder.compute import Model, batch_size, predict
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning.experts import TWIN_ATTACK
from builder.networks.fusion import features
from builder.networks.twin import Twin
from builder.progress import track

FEWEST_FOR_OWN_EXPERT = 20  # kinds with fewer examples share an expert with their family


@dataclass(frozen=True)
class Kind:
    name: str
    family: str
    attack: Attack


def kinds(eps: float) -> list[Kind]:
    return [
        Kind("FGSM", "dense", partial(attacks.fgsm, eps=eps)),
        Kind("BIM", "dense", partial(attacks.bim, eps=eps)),
        Kind("weak BIM", "dense", partial(attacks.bim, eps=eps / 3)),
        Kind("PGD", "dense", partial(attacks.pgd, eps=eps, steps=8)),
        Kind("CW", "minimal", partial(attacks.carlini_wagner, steps=20)),
        Kind("DeepFool", "minimal", partial(attacks.deepfool, steps=12, rivals=2)),
        Kind("JSMA", "sparse", partial(attacks.jsma, steps=8, gamma=0.02)),
        Kind("patch", "patch", partial(attacks.patch, steps=5)),
    ]


def adversarial(classifier: Model, images: ImageSet, eps: float, description: str) -> dict[str, Tensor]:
    """By kind, the examples that turn a right label wrong after rounding; under "KIND labels", the right labels.

    Every third batch is targeted, and half of the images are attacked in a region only.
    """
    found: dict[str, list[Tensor]] = defaultdict(list)
    batches = list(images.batches(min(batch_size(images[:1].images()), max(len(images) // 3, 4))))
    for index, batch in enumerate(track(batches, description)):
        clean, labels = batch.images(), batch.labels()
        logits = predict(classifier, clean)
        targeted = index % 3 == 2
        aims = other_classes(labels, logits.shape[1]) if targeted else labels
        for kind in kinds(eps):
            goal = Goal(aims, targeted, augment.random_regions(clean, batch.masks(), 0.5), images.contract.levels)
            attacked, attacked_logits = run_attack(kind.attack, classifier, clean, goal)
            fooled = (logits.argmax(1) == labels) & (attacked_logits.argmax(1) != labels)
            found[kind.name].append(attacked[fooled].cpu())
            found[f"{kind.name} labels"].append(labels[fooled].cpu())
    return {name: torch.cat(parts).contiguous() for name, parts in found.items()}


def benign(images: ImageSet, count: int, eps: float) -> Iterator[Tensor]:
    """Each image as it is, then shifted copies up to `count`, half of them with noise."""
    for batch in images.batches():
        yield batch.images()
    if count > len(images):
        for batch in images.sample(count - len(images)).batches():
            shifted = augment.shift(batch.images())
            noisy = augment.add_some_noise(shifted, eps)
            yield round_to(noisy, images.contract.levels)


def feature_rows(classifier: Model, twin: Twin, batches: Iterable[Tensor]) -> Tensor:
    return torch.cat([features(predict(classifier, batch), predict(twin, batch)).cpu() for batch in batches])


def attack_rows(
    classifier: Model, twin: Twin, fit: ImageSet, found: dict[str, Tensor], families: Sequence[str], eps: float
) -> dict[str, Tensor]:
    """The features that the fusion head learns to flag, by the expert that each set is for."""
    groups = defaultdict(list)
    for kind in kinds(eps):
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
