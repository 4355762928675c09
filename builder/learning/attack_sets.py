"""Adversarial images for fitting the texture test, and for the closing summary."""

from collections import defaultdict

import torch
from torch import Tensor

from builder.attacks import ATTACKS, Goal, Kind, other_classes, run_attack
from builder.attacks.disguised import under_noise
from builder.attacks.table import CUT
from builder.compute import Model, batch_size, in_mixed_precision, predict
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.options import is_photograph
from builder.progress import track


def trial_kinds(images: ImageSet) -> list[Kind]:
    example = images[:1].images()
    return [kind for kind in ATTACKS.values() if kind.brief is not None and kind.suits(example)]


def learned_kinds(images: ImageSet) -> list[Kind]:
    """The energy branch learns to see through noise only on photographs, which have the pixels to show it."""
    sees_through = is_photograph(images.contract.shape)
    return [kind for kind in trial_kinds(images) if sees_through or kind.function is not under_noise]


def adversarial(
    classifier: Model, images: ImageSet, kinds: list[Kind], eps: float, description: str
) -> dict[str, Tensor]:
    """By kind, the examples that turn a right label wrong after rounding; under "KIND labels", the right labels.

    Every third batch is targeted, and half of the images are attacked in a region only.
    """
    found: dict[str, list[Tensor]] = defaultdict(list)
    quick = in_mixed_precision(classifier)
    batches = list(images.batches(min(batch_size(images[:1].images()), max(len(images) // 3, 4))))
    for index, batch in enumerate(track(batches, description)):
        clean, labels = batch.images(), batch.labels()
        logits = predict(classifier, clean)
        targeted = index % 3 == 2
        aims = other_classes(labels, logits.shape[1]) if targeted else labels
        for kind in kinds:
            goal = Goal(aims, targeted, augment.random_regions(clean, batch.masks(), 0.5), images.contract.levels)
            attack = kind.at(eps, **kind.brief or {})
            attacked, attacked_logits = run_attack(
                attack, classifier, clean, goal, None if kind.reach == CUT else quick
            )
            fooled = (logits.argmax(1) == labels) & (attacked_logits.argmax(1) != labels)
            found[kind.name].append(attacked[fooled].cpu())
            found[f"{kind.name} labels"].append(labels[fooled].cpu())
    return {name: torch.cat(parts).contiguous() for name, parts in found.items()}
