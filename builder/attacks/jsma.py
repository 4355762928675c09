"""The Jacobian saliency map attack, in memory linear in the pixels."""

import math

import torch
from torch import Tensor

from builder.attacks.goal import Goal, gradient
from builder.compute import Model

SHORTLIST = 128  # pairs are sought among this many of the most promising values, not among all


def jsma(
    model: Model, images: Tensor, goal: Goal, *, theta: float = 1.0, gamma: float = 0.1, steps: int = 160
) -> Tensor:
    """Add `theta` to the most salient pair of values until the goal is met or a share `gamma` has changed.

    Where pairs cannot spend that budget within `steps`, later steps change more values. Untargeted, each step
    aims at the runner-up class.
    """
    current = images.contiguous().clone()
    free = goal.confine(images < 1 if theta > 0 else images > 0).flatten(1)
    budget = int(gamma * free.shape[1])
    active = torch.arange(len(images), device=images.device)
    for step in range(steps):
        count = min(budget, 2 if step < steps // 2 else max(2, math.ceil(budget / (steps - step))))
        if count < 1:
            break
        budget -= count
        part = goal[active]
        saved = part.render(images[active], current[active]).requires_grad_()
        logits = model(saved)
        unfinished = (part.lead(logits) <= 0) & free[active].any(1)
        if not unfinished.any():
            break
        own = part.labels[:, None]
        target = own if goal.targeted else logits.scatter(1, own, -torch.inf).argmax(1, keepdim=True)
        target_logit = logits.gather(1, target)[:, 0]
        rest = logits.sum(1) - target_logit if goal.targeted else logits.gather(1, own)
        helps = theta * gradient(target_logit, saved, keep_graph=True).flatten(1)[unfinished]
        hinders = theta * gradient(rest, saved).flatten(1)[unfinished]

        active = active[unfinished]
        chosen = _most_salient(helps, hinders, free[active], count)
        rows = active[:, None]
        current.view(len(images), -1)[rows, chosen] += theta * free[rows, chosen]
        free[rows, chosen] = False
    return current


def _most_salient(helps: Tensor, hinders: Tensor, free: Tensor, count: int) -> Tensor:
    """The best pair of the saliency map, then the best single values."""
    promise = (helps - hinders).masked_fill(~free, -torch.inf)
    short = promise.topk(min(SHORTLIST, promise.shape[1])).indices
    alpha, beta = (
        values[:, :, None] + values[:, None]
        for values in (helps.masked_fill(~free, -torch.inf).gather(1, short), hinders.gather(1, short))
    )
    saliency = (alpha.relu() * (-beta).relu()).triu(1).flatten(1)
    strength, best = saliency.max(1)
    pair = short.gather(1, torch.stack([best // short.shape[1], best % short.shape[1]], 1))
    return torch.where(strength[:, None] > 0, promise.scatter(1, pair, torch.inf), promise).topk(count).indices
