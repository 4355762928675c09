"""What an attacker wants and may touch. Every attack takes a `Goal`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from builder.compute import Model, batch_size
from builder.images.augment import round_to


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The logit of `labels` minus the best other logit."""
    index = labels[:, None]
    return logits.gather(1, index)[:, 0] - logits.scatter(1, index, -1e30).amax(1)


@dataclass(frozen=True)
class Ball:
    low: Tensor
    high: Tensor

    def project(self, images: Tensor) -> Tensor:
        return images.clamp(self.low, self.high)

    def step(self, images: Tensor, slope: Tensor, size: float | Tensor) -> Tensor:
        """The signed-gradient step of every L-infinity attack, and of hardening."""
        return slope.sign().mul_(size).add_(images.detach()).clamp_(self.low, self.high)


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

    def ball(self, images: Tensor, eps: float) -> "Ball":
        """What the attacker may reach: within `eps` of each pixel, inside the mask, and a valid image."""
        reach = self.confine(torch.full_like(images[:, :1, :1, :1], self.budget(eps)))
        return Ball((images - reach).clamp_(min=0), (images + reach).clamp_(max=1))

    def render(self, images: Tensor, candidate: Tensor) -> Tensor:
        """`candidate` as it would be saved: clipped, rounded and masked. Gradients pass through the rounding."""
        saved = round_to(candidate.detach(), self.levels) + (candidate - candidate.detach())
        return saved if self.mask is None else torch.where(self.mask, saved, images)


Attack = Callable[[Model, Tensor, Goal], Tensor]


def gradient(values: Tensor, inputs: Tensor, keep_graph: bool = False) -> Tensor:
    return torch.autograd.grad(values.sum(), inputs, retain_graph=keep_graph)[0]


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def other_classes(labels: Tensor, class_count: int) -> Tensor:
    """A random target class for each image."""
    return (labels + torch.randint_like(labels, 1, class_count)) % class_count


def run_attack(
    attack: Attack, model: Model, images: Tensor, goal: Goal, guide: Model | None = None
) -> tuple[Tensor, Tensor]:
    """The examples as they would be saved, and the model's logits on them; `goal.lead` tells which succeeded.

    The attack follows `guide` if there is one: the model in a lower precision, for attacks that go well past a tie.
    """
    examples, logits = [], []
    size = batch_size(images)
    for start in range(0, len(images), size):
        batch, part = images[start : start + size], goal[start : start + size]
        with torch.enable_grad():
            examples.append(part.render(batch, attack(guide or model, batch, part)).detach())
        with torch.no_grad():
            logits.append(model(examples[-1]))
    return torch.cat(examples), torch.cat(logits)


class Best:
    """Each image's best candidate so far."""

    def __init__(self, images: Tensor) -> None:
        self.images, self.values = images, images.new_full((len(images),), -torch.inf)

    def offer(self, candidates: Tensor, values: Tensor) -> None:
        self.images = torch.where(per_image(values > self.values), candidates.detach(), self.images)
        self.values = torch.fmax(values.detach(), self.values)
