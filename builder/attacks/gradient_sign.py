"""Attacks that follow the sign of the gradient inside an L-infinity ball."""

from dataclasses import replace

import torch
from torch import Tensor

from builder.attacks.goal import Goal, gradient
from builder.compute import Model
from builder.images.augment import random_boxes
from sdk.scoring import energy


def pgd(
    model: Model,
    images: Tensor,
    goal: Goal,
    *,
    eps: float,
    steps: int = 10,
    step_size: float | None = None,
    random_start: bool = True,
    energy_weight: float = 0.0,
) -> Tensor:
    """Projected gradient descent. `energy_weight` is the SAR paper's adaptive term: loss minus lambda times energy."""
    eps = goal.budget(eps)
    step_size = step_size or 2.5 * eps / steps
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    current = images
    if random_start:
        current = (images + goal.confine(torch.empty_like(images).uniform_(-eps, eps))).clamp(low, high)
    for _ in range(steps):
        current = current.detach().requires_grad_()
        logits = model(current)
        objective = goal.gain(logits)
        if energy_weight:
            cross_entropy = torch.nn.functional.cross_entropy(logits, goal.labels, reduction="none")
            objective = (-cross_entropy if goal.targeted else cross_entropy) - energy_weight * energy(logits)
        step = step_size * goal.confine(gradient(objective, current).sign())
        current = (current.detach() + step).clamp(low, high)
    return current


def bim(model: Model, images: Tensor, goal: Goal, *, eps: float, steps: int = 4, energy_weight: float = 0.0) -> Tensor:
    """The basic iterative method: equal steps from the image itself."""
    return pgd(
        model,
        images,
        goal,
        eps=eps,
        steps=steps,
        step_size=eps / steps,
        random_start=False,
        energy_weight=energy_weight,
    )


def fgsm(model: Model, images: Tensor, goal: Goal, *, eps: float, energy_weight: float = 0.0) -> Tensor:
    return bim(model, images, goal, eps=eps, steps=1, energy_weight=energy_weight)


def patch(model: Model, images: Tensor, goal: Goal, *, side: float = 0.15, steps: int = 10) -> Tensor:
    """Any values inside one random box, whose sides are `side` of the image's."""
    box = random_boxes(images, side, side)
    inside = replace(goal, mask=box if goal.mask is None else box & goal.mask)
    return pgd(model, images, inside, eps=1.0, steps=steps, step_size=1 / steps, random_start=False)
