"""What an attacker wants and may touch. Every attack takes a `Goal`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from builder.compute import Model, batch_size


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The logit of `labels` minus the best other logit."""
    index = labels[:, None]
    return logits.gather(1, index)[:, 0] - logits.scatter(1, index, -1e30).amax(1)


@dataclass(frozen=True)
class Goal:
    labels: Tensor  # classes to leave, or to reach if `targeted`
    targeted: bool = False
    mask: Tensor | None = None  # N x 1 x H x W, true where the attacker can act
    levels: int | None = 255  # examples are rounded to multiples of 1 / levels; None keeps floats

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return replace(self, labels=self.labels[rows], mask=None if self.mask is None else self.mask[rows])

    def lead(self, logits: Tensor) -> Tensor:
        """Positive where the goal is met."""
        return margin(logits, self.labels) * (1 if self.targeted else -1)

    def gain(self, logits: Tensor) -> Tensor:
        """Rises with the attacker's cross-entropy and has its gradient's direction, but never saturates."""
        index = self.labels[:, None]
        log_odds = logits.gather(1, index)[:, 0] - logits.scatter(1, index, -1e30).logsumexp(1)
        return log_odds if self.targeted else -log_odds

    def confine(self, change: Tensor) -> Tensor:
        return change if self.mask is None else change * self.mask

    def budget(self, eps: float) -> float:
        """The largest budget within `eps` that rounding cannot exceed."""
        return eps if self.levels is None else math.floor(eps * self.levels + 1e-6) / self.levels

    def render(self, images: Tensor, candidate: Tensor) -> Tensor:
        """`candidate` as it would be saved: clipped, rounded and masked. Gradients pass through the rounding."""
        saved = round_to(candidate.detach(), self.levels) + (candidate - candidate.detach())
        return saved if self.mask is None else torch.where(self.mask, saved, images)


Attack = Callable[[Model, Tensor, Goal], Tensor]


def round_to(images: Tensor, levels: int | None) -> Tensor:
    images = images.clamp(0, 1)
    return images if levels is None else (images * levels).round() / levels


def gradient(values: Tensor, inputs: Tensor, keep_graph: bool = False) -> Tensor:
    return torch.autograd.grad(values.sum(), inputs, retain_graph=keep_graph)[0]


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def other_classes(labels: Tensor, class_count: int) -> Tensor:
    """A random target class for each image."""
    return (labels + torch.randint_like(labels, 1, class_count)) % class_count


def run_attack(attack: Attack, model: Model, images: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
    """The examples as they would be saved, and the model's logits on them; `goal.lead` tells which succeeded."""
    examples, logits = [], []
    size = batch_size(images)
    for start in range(0, len(images), size):
        batch, part = images[start : start + size], goal[start : start + size]
        with torch.enable_grad():
            examples.append(part.render(batch, attack(model, batch, part)).detach())
        with torch.no_grad():
            logits.append(model(examples[-1]))
    return torch.cat(examples), torch.cat(logits)
