"""A patch that could be printed: it works however it is turned, sized and lit (Athalye et al., 2018)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Ball, Goal, gradient
from builder.compute import Model
from builder.images.augment import uniform

TURN = math.radians(20)
SCALES = 0.85, 1.15
LIGHT = 0.8, 1.2
PIXELS_PER_DOT = 2  # finer detail would not survive resampling


def sticker(model: Model, images: Tensor, goal: Goal, *, side: float = 0.2, steps: int = 24) -> Tensor:
    """A square of `side` times the image's, in the middle of the region. It is judged in a pose of its own."""
    dots = max(round(side * min(images.shape[2:]) / PIXELS_PER_DOT), 2)
    design = images.new_full((*images.shape[:2], dots, dots), 0.5)
    ball, centres = Ball(torch.zeros_like(design), torch.ones_like(design)), _centres(images, goal)
    for _ in range(steps):
        scene = goal.render(images, _stick(design.requires_grad_(), images, centres, side))
        design = ball.step(design, gradient(goal.gain(model(scene)), design), 3 / steps)
    return _stick(design, images, centres, side)


def _centres(images: Tensor, goal: Goal) -> Tensor:
    """N x 2: x and y, from -1 to 1."""
    region = goal.confine(torch.ones_like(images[:, :1]))[:, 0] + 1e-9
    profiles = region.sum(1), region.sum(2)
    return torch.stack([p @ torch.linspace(-1, 1, p.shape[1], device=p.device) / p.sum(1) for p in profiles], 1)


def _stick(design: Tensor, images: Tensor, centres: Tensor, side: float) -> Tensor:
    angle, size = uniform(images, -TURN, TURN).flatten(), side * uniform(images, *SCALES).view(-1, 1, 1)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2) / size
    grid = F.affine_grid(torch.cat([turn, -turn @ centres[..., None]], 2), list(images.shape), align_corners=False)
    lit = (design * uniform(images, *LIGHT)).clamp(max=1)
    colours = F.grid_sample(lit, grid, padding_mode="border", align_corners=False)
    return torch.where((grid.abs() <= 1).all(3)[:, None], colours, images)
