"""Adversarial training of the twin's trunk, on whole images and on regions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from builder.attacks.goal import gradient
from builder.compute import Model, in_mixed_precision, predict
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning.optimiser import Optimiser
from builder.progress import track

BATCH = 64
WHOLE_IMAGE_SHARE = 0.85
STEP = 1.25  # of the budget: one such step from a random start (Wong et al., 2020)
RIGHT_UNDER_ATTACK = 0.7
RAMP = 0.15  # the budget can cross its whole range in this share of training


def keeps_labels_when_mirrored(classifier: Model, images: Tensor) -> bool:
    """True of most photographs, false of writing."""
    plain, mirrored = (predict(classifier, batch).argmax(1) for batch in (images, images.flip(3)))
    return bool((plain == mirrored).float().mean() > 0.9)


def harden(trunk: nn.Module, train: ImageSet, samples: int, eps: float, mirror: bool) -> float:
    """Train in place, and return the budget that was reached.

    The budget rises towards `eps` only while the trunk gets most attacked images right. On data that a
    small network cannot learn robustly, a full budget would cost the clean accuracy that detection depends on.
    """
    steps = max(samples // BATCH, 1)
    optimiser, forward = Optimiser(trunk.train(), steps), in_mixed_precision(trunk)
    strength = 0.0
    schedule = train.sample(steps * BATCH)
    for step in track(range(steps), "Hardening the twin" if eps else "Training the twin"):
        batch = schedule[step * BATCH : (step + 1) * BATCH]
        images, labels = augment.shift(batch.images()), batch.labels()
        images = augment.mirror(images) if mirror else images
        if budget := strength * eps:
            region = augment.random_regions(images, batch.masks(), WHOLE_IMAGE_SHARE)
            start = torch.empty_like(images[:1]).uniform_(-budget, budget)
            probe = (images + start).requires_grad_()
            change = gradient(F.cross_entropy(forward(probe), labels), probe).sign_().mul_(STEP * budget)
            images = change.add_(start).clamp_(-budget, budget).mul_(region).add_(images).clamp_(0, 1)
        logits = forward(images)
        optimiser.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimiser.step()
        if eps:
            is_coping = (logits.argmax(1) == labels).float().mean() > RIGHT_UNDER_ATTACK
            strength += (1 if is_coping else -1) / (RAMP * steps)
            strength = min(max(strength, 0.0), 1.0)
    trunk.eval().requires_grad_(False)
    return strength * eps
