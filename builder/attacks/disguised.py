"""What an attacker tries next when plain attacks are caught: examples that do not look like them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Ball, Best, Goal, gradient
from builder.attacks.gradient_sign import TRAVEL, bim, pgd
from builder.compute import Model
from builder.images import augment


def under_noise(model: Model, images: Tensor, goal: Goal, *, eps: float, share: float = 1, steps: int = 12) -> Tensor:
    """An attack with a `share` of the budget, made to survive the Gaussian noise of sigma `eps` that then hides it."""

    def noisy(batch: Tensor) -> Tensor:
        return (batch + goal.confine(eps * torch.randn_like(batch))).clamp(0, 1)

    faintest = 1 / goal.levels if goal.levels else 0
    return noisy(pgd(lambda batch: model(noisy(batch)), images, goal, eps=max(share * eps, faintest), steps=steps))


def through_jpeg(model: Model, images: Tensor, goal: Goal, *, eps: float, quality: int = 75, steps: int = 12) -> Tensor:
    """An attack that is saved as a JPEG. The gradient passes the codec as if it were not there."""

    def compressed(batch: Tensor) -> Tensor:
        return batch + goal.confine(augment.jpeg(batch.detach(), quality) - batch.detach())

    return compressed(pgd(lambda batch: model(compressed(batch)), images, goal, eps=eps, steps=steps))


def then_jpeg(model: Model, images: Tensor, goal: Goal, *, eps: float, quality: int = 75) -> Tensor:
    """A plain attack, saved as a JPEG afterwards. It fools less often and less firmly, so a guard sees less of it."""
    return augment.jpeg(pgd(model, images, goal, eps=eps).detach(), quality)


def smooth(model: Model, images: Tensor, goal: Goal, *, eps: float, coarseness: int = 4, steps: int = 12) -> Tensor:
    """An attack on a coarse grid, which leaves no fine texture."""
    eps, best = goal.budget(eps), Best(images)
    grid = torch.zeros_like(images[:, :, ::coarseness, ::coarseness])
    ball = Ball(grid - eps, grid + eps)
    for _ in range(steps + 1):
        saved = goal.render(images, images + F.interpolate(grid.requires_grad_(), images.shape[2:], mode="bilinear"))
        logits = model(saved)
        best.offer(saved, goal.lead(logits))
        grid = ball.step(grid, gradient(goal.gain(logits), grid), TRAVEL * eps / steps)
    return best.images


def from_noise(model: Model, images: Tensor, goal: Goal, *, reach: float = 0.1, steps: int = 10) -> Tensor:
    """Noise in place of the image, pushed until the classifier is sure of a class.

    Half of it is uniform, and half has the image's own brightness and contrast.
    """
    spread, mean = torch.std_mean(images, (2, 3), keepdim=True)
    alike = (mean + spread * torch.randn_like(images)).clamp(0, 1)
    noise = goal.render(images, torch.where(augment.uniform(images, 0, 1) < 0.5, torch.rand_like(images), alike))
    with torch.no_grad():
        likeliest = model(noise).scatter(1, goal.labels[:, None], -torch.inf).argmax(1)
    aim = Goal(goal.labels if goal.targeted else likeliest, True, goal.mask, goal.levels)
    return bim(model, noise, aim, eps=reach, steps=steps)
