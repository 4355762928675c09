"""Carlini and Wagner's L2 attack."""

import torch
from torch import Tensor

from builder.attacks.goal import Goal, gradient
from builder.compute import Model


def carlini_wagner(
    model: Model,
    images: Tensor,
    goal: Goal,
    *,
    steps: int = 30,
    searches: int = 1,
    rate: float = 0.01,
    constant: float = 1.0,
    confidence: float = 0.0,
) -> Tensor:
    """Minimise distance^2 + c * hinge in tanh space, with `searches` rounds of bisection on c.

    The model sees each iterate as it would be saved, so the closest success survives rounding.
    """
    best = images.clone()
    best_distance = images.new_full((len(images),), torch.inf)
    weight, too_low, enough = (torch.full_like(best_distance, value) for value in (constant, 0.0, torch.inf))
    origin = torch.atanh((2 * images - 1) * (1 - 1e-6))
    for _ in range(searches):
        offset = torch.zeros_like(images, requires_grad=True)
        optimiser = torch.optim.Adam([offset], lr=rate)
        succeeded = torch.zeros_like(best_distance, dtype=torch.bool)
        for _ in range(steps):
            candidate = (torch.tanh(origin + goal.confine(offset)) + 1) / 2
            saved = goal.render(images, candidate)
            lead = goal.lead(model(saved)) - confidence
            loss = (candidate - images).square().sum((1, 2, 3)) + weight * (-lead).relu()
            offset.grad = gradient(loss, offset)
            optimiser.step()

            distance = (saved.detach() - images).square().sum((1, 2, 3))
            closer = (lead > 0) & (distance < best_distance)
            best[closer], best_distance[closer] = saved.detach()[closer], distance[closer]
            succeeded |= lead > 0
        enough, too_low = torch.where(succeeded, weight, enough), torch.where(succeeded, too_low, weight)
        weight = torch.where(enough.isinf(), weight * 10, (too_low + enough) / 2)
    return best
