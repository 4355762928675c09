"""Sign ascent on any objective inside an L-infinity ball, with APGD's momentum and step control."""

from collections.abc import Callable

import torch
from torch import Tensor

from builder.attacks.goal import Best, Goal, gradient, per_image
from builder.compute import batch_size

# Given images and which rows of the batch they are: the value to raise, and where the attack has already won.
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

MOMENTUM = 0.25
PROGRESS = 0.75  # the step is halved when fewer steps than this raised the value
LARGEST_STEP = 0.125


def apgd(
    objective: Objective,
    images: Tensor,
    goal: Goal,
    *,
    eps: float,
    steps: int,
    start: Tensor | None = None,
    stride: float = 2,
) -> tuple[Tensor, Tensor]:
    """Each image's best iterate as it would be saved, and its value: infinite where the attack won.

    The first step is `stride` budgets long.
    """
    start = images if start is None else start
    parts = [
        _ascend(objective, rows, images[rows], goal[rows], goal.budget(eps), steps, start[rows], stride)
        for rows in torch.arange(len(images), device=images.device).split(4 * batch_size(images))
    ]
    return torch.cat([best for best, _ in parts]), torch.cat([value for _, value in parts])


def _ascend(
    objective: Objective, rows: Tensor, images: Tensor, goal: Goal, eps: float, steps: int, start: Tensor, stride: float
) -> tuple[Tensor, Tensor]:
    ball = goal.ball(images, eps)
    current = previous = ball.project(start)
    best = Best(current)
    last_value = value_at_review = best.values
    size, rises = torch.full_like(best.values, min(stride * eps, LARGEST_STEP)), torch.zeros_like(best.values)
    period, since_review = max(round(0.22 * steps), 1), 0
    for _ in range(steps):
        value, slope = best.values.clone(), torch.zeros_like(images)
        if not len(active := (best.values < torch.inf).nonzero()[:, 0]):
            break
        for part in active.split(batch_size(images)):
            saved = goal[part].render(images[part], current[part]).requires_grad_()
            with torch.enable_grad():
                found, won = objective(saved, rows[part])
                slope[part] = gradient(found, saved)
            value[part] = found.detach().masked_fill(won, torch.inf)
        best.offer(current, value)
        rises, last_value = rises + (value > last_value), value

        plain = ball.step(current, slope.nan_to_num(), per_image(size))
        moved = current + (1 - MOMENTUM) * (plain - current) + MOMENTUM * (current - previous)
        previous, current, since_review = current, ball.project(moved), since_review + 1
        if since_review == period:
            stalled = (rises < PROGRESS * period) | (best.values <= value_at_review)
            size = torch.where(stalled, size / 2, size)
            current, previous = (torch.where(per_image(stalled), best.images, kept) for kept in (current, previous))
            value_at_review, rises, since_review = best.values, torch.zeros_like(rises), 0
            period = max(period - round(0.03 * steps), round(0.06 * steps), 1)
    return goal.render(images, best.images), best.values
