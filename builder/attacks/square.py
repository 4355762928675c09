"""The Square attack in L-infinity: random search that needs scores but no gradients."""

import math

import torch
from torch import Tensor

from builder.attacks.apgd import Objective
from builder.attacks.goal import Goal
from builder.images.augment import random_boxes
from builder.progress import track

FIRST_AREA = 0.3  # of the image; the squares shrink to a fiftieth of that


@torch.no_grad()
def square(objective: Objective, images: Tensor, goal: Goal, *, eps: float, queries: int) -> Tensor:
    eps = goal.budget(eps)
    count, channels, _, width = images.shape

    def signs(*shape: int) -> Tensor:
        return eps * (2 * torch.randint(2, shape, device=images.device) - 1)

    best, best_value = images.clone(), images.new_full((count,), -torch.inf)
    for query in track(range(queries), f"Querying at {255 * eps:.3g}/255"):
        if not len(rows := (best_value < torch.inf).nonzero()[:, 0]):
            break
        if query == 0:
            candidate = images + signs(count, channels, 1, width)  # vertical stripes
        else:
            side = math.sqrt(FIRST_AREA * 0.02 ** math.sqrt(query / queries))
            inside = random_boxes(images[rows], side, side)
            candidate = torch.where(inside, images[rows] + signs(len(rows), channels, 1, 1), best[rows])
        candidate = goal[rows].render(images[rows], candidate)
        value, won = objective(candidate, rows)
        value = value.masked_fill(won, torch.inf)
        better = value > best_value[rows]
        best[rows[better]], best_value[rows[better]] = candidate[better], value[better]
    return best
