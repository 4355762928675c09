"""Adversarial training of the twin's trunk, on whole images and on regions."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Goal, gradient
from builder.attacks.scatterers import random_scatterers, suits_scatterers
from builder.compute import Model, in_mixed_precision, predict
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.learning import tuning
from builder.learning.optimiser import Optimiser
from builder.networks.twin import Trunk
from builder.progress import track


def keeps_labels_when_mirrored(classifier: Model, images: Tensor) -> bool:
    plain, mirrored = (predict(classifier, batch).argmax(1) for batch in (images, images.flip(3)))
    return bool((plain == mirrored).float().mean() > tuning.MIRROR_AGREEMENT)


def choose_view(
    make: Callable[[float], Trunk], splits: Splits, mirror: bool, views: Sequence[float], samples: int
) -> tuple[float, float]:
    """The smallest share of each side whose centre is enough to tell the classes apart, and the doubt that it leaves.

    Each gets a short training. At the same cost, a smaller view has finer blocks and gives an attacker fewer pixels.
    """

    @functools.cache
    def left(view: float) -> float:
        harden(trunk := make(view), splits.train, samples, 0, mirror, f"Trying a view of {view:.0%}")
        return doubt(trunk, splits.fit)

    for view in views:
        if left(view) <= tuning.MOST_DOUBT and left(view) <= left(1.0) + tuning.ADDED_DOUBT:
            return view, left(view)
        if min(left(view), left(1.0)) > tuning.MOST_DOUBT + tuning.ADDED_DOUBT:
            break
    return 1.0, left(1.0)


def doubt(trunk: Model, held_out: ImageSet) -> float:
    """The cross-entropy, as a share of a guess's."""
    judged = held_out[: tuning.SCOUT_IMAGES]
    logits = torch.cat([predict(trunk, images) for images in judged.unit_batches()])
    return float(F.cross_entropy(logits, judged.labels())) / math.log(logits.shape[1])


def harden(
    trunk: Trunk, train: ImageSet, samples: int, eps: float, mirror: bool, description: str = "Training the twin"
) -> float:
    """Train in place, and return the budget that was reached.

    The budget rises towards `eps` only while the trunk gets most attacked images right.
    """
    size = tuning.HARDENING_BATCH
    steps = max(samples // size, 1)
    optimiser, forward = Optimiser(trunk.train(), steps), in_mixed_precision(trunk)
    strength = 0.0
    schedule = train.sample(steps * size)
    for step in track(range(steps), description):
        batch = schedule[step * size : (step + 1) * size]
        (images, masks), labels = augmented(batch, mirror, trunk.in_view), batch.labels()
        if strength:
            regions = augment.random_regions(images, masks, tuning.WHOLE_IMAGE_SHARE)
            images = attacked(forward, images, Goal(labels, mask=regions, levels=None), strength * eps, strength)
        logits = forward(images)
        optimiser.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimiser.step()
        if eps:
            is_coping = (logits.argmax(1) == labels).float().mean() > tuning.RIGHT_UNDER_ATTACK
            strength += (1 if is_coping else -1) / (tuning.RAMP * steps)
            strength = min(max(strength, 0.0), 1.0)
    trunk.eval().requires_grad_(False)
    return strength * eps


def augmented(batch: ImageSet, mirror: bool, crop: Model) -> tuple[Tensor, Tensor | None]:
    """The images and their masks, which move with them."""
    images, masks = batch.images(), batch.masks()
    moved = crop(augment.shift(images if masks is None else torch.cat([images, masks], 1)))
    moved = augment.mirror(moved) if mirror else moved
    images = moved[:, : images.shape[1]] * augment.uniform(images, -tuning.GAIN_JITTER, tuning.GAIN_JITTER).exp()
    soft = images[len(images) - int(tuning.SOFTENED_SHARE * len(images)) :]
    soft.lerp_(augment.soften(soft), augment.uniform(soft, 0.3, 1))
    return images.clamp_(max=1), None if masks is None else moved[:, -1:] > 0


def attacked(forward: Model, images: Tensor, goal: Goal, eps: float, brightness: float) -> Tensor:
    """One step from a random start. The same gradient places scatterers of that `brightness` on some images."""
    probe = (images + torch.empty_like(images[:1]).uniform_(-eps, eps)).requires_grad_()
    slope = gradient(goal.gain(forward(probe)), probe)
    found = goal.ball(images, eps).step(probe, slope, tuning.HARDENING_STEP * eps)
    if suits_scatterers(images) and (count := int(tuning.SCATTERED_SHARE * len(images))):
        echoes = random_scatterers(images[:count], goal[:count].confine(slope[:count]))
        found[:count].add_(echoes, alpha=brightness).clamp_(max=1)
    return found
