"""Attacks that follow the sign of the gradient inside an L-infinity ball."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Best, Goal, gradient
from builder.compute import Model
from builder.images.augment import random_boxes
from sdk.scoring import energy

TRAVEL = 2.5  # budgets that the steps of a run add up to: enough to cross the ball from any start (Madry et al., 2018)


def pgd(model: Model, images: Tensor, goal: Goal, *, eps: float, steps: int = 10, restarts: int = 1) -> Tensor:
    """Projected gradient descent from a random start, keeping each image's best step. Failures start again."""
    ball, best = goal.ball(images, eps), Best(images)
    current = ball.project(images + torch.empty_like(images).uniform_(-eps, eps))
    for step in range(steps + 1):
        saved = goal.render(images, current).requires_grad_(step < steps)
        logits = model(saved)
        best.offer(saved, goal.lead(logits))
        if step < steps:
            current = ball.step(current, gradient(goal.gain(logits), saved), TRAVEL * goal.budget(eps) / steps)
    if restarts > 1 and (failed := best.values <= 0).any():
        best.images[failed] = pgd(model, images[failed], goal[failed], eps=eps, steps=steps, restarts=restarts - 1)
    return best.images


def bim(model: Model, images: Tensor, goal: Goal, *, eps: float, steps: int = 4, energy_weight: float = 0.0) -> Tensor:
    """The basic iterative method: equal steps from the image itself.

    `energy_weight` is the SAR paper's adaptive term: the loss minus lambda times the energy.
    """
    ball, current = goal.ball(images, eps), images
    for _ in range(steps):
        current = current.detach().requires_grad_()
        logits = model(current)
        objective = goal.gain(logits)
        if energy_weight:
            cross_entropy = F.cross_entropy(logits, goal.labels, reduction="none")
            objective = (-cross_entropy if goal.targeted else cross_entropy) - energy_weight * energy(logits)
        current = ball.step(current, gradient(objective, current), goal.budget(eps) / steps)
    return current


def fgsm(model: Model, images: Tensor, goal: Goal, *, eps: float, energy_weight: float = 0.0) -> Tensor:
    return bim(model, images, goal, eps=eps, steps=1, energy_weight=energy_weight)


def patch(model: Model, images: Tensor, goal: Goal, *, side: float = 0.15, steps: int = 10) -> Tensor:
    """Any values inside one random box, whose sides are `side` of the image's."""
    return bim(model, images, replace(goal, mask=goal.confine(random_boxes(images, side, side))), eps=1.0, steps=steps)
