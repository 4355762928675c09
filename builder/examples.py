"""Benign and adversarial images for fitting the fusion head and for the closing summary."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from builder import attacks, augment
from builder.attacks import Attack, Goal, run_attack
from builder.attacks.goal import other_classes, round_to
from builder.compute import Model, batch_size, predict
from builder.data import ImageSet
from builder.progress import track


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
