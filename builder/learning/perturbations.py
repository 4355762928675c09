"""Endless perturbed images for FED, made cheaply from a bank of the classifier's own gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Goal, gradient, other_classes
from builder.attacks.scatterers import random_scatterers, suits_scatterers
from builder.compute import Model, batch_size, in_mixed_precision
from builder.images import augment
from builder.images.augment import round_to
from builder.images.image_set import ImageSet
from builder.learning import benign, tuning
from builder.options import is_photograph
from builder.progress import track

STEPS = 4  # BIM's


@dataclass(frozen=True)
class Bank:
    sources: ImageSet
    gradients: Tensor  # of the attacker's loss at each image, scaled to a root mean square of 1
    iterated: Tensor  # where BIM went from each image, as a share of its budget

    def perturb(self, count: int, families: Sequence[str], eps: float) -> tuple[Tensor, Tensor]:
        """`count` images, and the same perturbed in the style of the given attack families. Large ones are cropped."""
        rows = torch.randint(len(self.sources), (count,))
        batch = self.sources[rows.numpy()]
        window = augment.random_window(batch.contract.shape[1:], (tuning.BRANCH_SIDE,) * 2)
        images, masks = benign.from_other_sources(batch.images()[window]), batch.masks()
        slope, iterated = (values[window][rows].to(images) for values in (self.gradients, self.iterated))
        region = augment.random_regions(images, None if masks is None else masks[window], 0.5)
        change = torch.empty_like(images)
        # Dense attacks come in the most forms, so they get two parts.
        styles = [family for family in families for _ in range(2 if family == "dense" else 1)]
        styles += ["disguised"] * 2 * ("dense" in families and is_photograph(images.shape[1:]))
        for index, family in enumerate(styles):
            part = slice(index, None, len(styles))
            if len(images[part]):
                change[part] = _STYLES[family](images[part], slope[part], iterated[part], region[part], eps)
        return images, round_to(images + change, batch.contract.levels)


def most_kept(train: ImageSet) -> int:
    """How many perturbed copies of such images may stay in memory."""
    return max(tuning.BANK_VALUES // math.prod(train.contract.shape), 8)


def collect(classifier: Model, train: ImageSet, count: int, eps: float) -> dict[str, Tensor]:
    """The tensors of a `Bank`, with the rows of `train` that they belong to."""
    rows = torch.randperm(len(train))[: min(count, most_kept(train))]
    forward, gradients, iterated = in_mixed_precision(classifier), [], []
    batches = list(train[rows.numpy()].batches(batch_size(train[:1].images())))
    for index, batch in enumerate(track(batches, "Collecting gradients")):
        images = current = batch.images()
        ball = Goal(batch.labels(), levels=None).ball(images, eps)
        for step in range(STEPS):
            current = current.detach().requires_grad_()
            logits = forward(current)
            if step == 0:
                labels = logits.argmax(1)
                goal = Goal(other_classes(labels, logits.shape[1]), True) if index % 2 else Goal(labels)
            slope = gradient(goal.gain(logits), current)
            if step == 0:
                gradients.append((slope / (slope.square().mean((1, 2, 3), True).sqrt() + 1e-20)).half().cpu())
            current = ball.step(current, slope, eps / STEPS)
        iterated.append(((current.detach() - images) / eps).half().cpu())
    return {"rows": rows, "gradients": torch.cat(gradients).contiguous(), "iterated": torch.cat(iterated).contiguous()}


def _log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return augment.uniform(images, math.log(low), math.log(high)).exp()


def _dense(images: Tensor, slope: Tensor, iterated: Tensor, region: Tensor, eps: float) -> Tensor:
    """One step, several steps, or several steps from a random start. Some are made smooth."""
    form = augment.uniform(images, 0, 1)
    start = torch.empty_like(images[:1]).uniform_(-1, 1) * (form > 0.7)
    direction = torch.where(form < 0.35, slope.sign(), (iterated * (1 + (form > 0.7)) + start).clamp(-1, 1))
    sizes = _log_uniform(images, eps / 8, 2 * eps)
    coarse = F.avg_pool2d(iterated[::4], int(torch.randint(2, 5, ())), ceil_mode=True).sign()
    direction[::4] = F.interpolate(coarse, images.shape[2:], mode="bilinear")
    sizes[::4] = _log_uniform(images[::4], eps / 2, 2 * eps)  # a faint smooth change leaves no trace to learn
    return direction * region * sizes


def _disguised(images: Tensor, slope: Tensor, iterated: Tensor, region: Tensor, eps: float) -> Tensor:
    """A change to the whole photograph, which is then hidden under noise or saved as a JPEG."""
    change = iterated.lerp(iterated.sign(), augment.uniform(images, 0, 1)) * _log_uniform(images, eps / 2, 1.5 * eps)
    saved = (images + change).clamp_(0, 1)
    saved[1::2] = augment.add_noise(saved[1::2], augment.uniform(saved[1::2], eps / 2, 1.3 * eps))
    saved[::2] = augment.jpeg(saved[::2], int(torch.randint(*tuning.JPEG_QUALITIES, ())))
    return saved - images


def _minimal(images: Tensor, slope: Tensor, iterated: Tensor, region: Tensor, eps: float) -> Tensor:
    return slope * region * _log_uniform(images, eps / 12, eps)


def _sparse(images: Tensor, slope: Tensor, iterated: Tensor, region: Tensor, eps: float) -> Tensor:
    """A few of the most salient values go to white, or to either extreme. Half of radar chips get scatterers."""
    salience = torch.where(augment.uniform(images, 0, 1) < 0.5, slope, slope.abs()) * region
    salience = salience * torch.empty_like(images[:1]).uniform_(0.3, 1)
    top, places = salience.flatten(1).topk(max(min(salience[0].numel() // 10, 300), 2))
    ranks = torch.arange(top.shape[1], device=top.device)
    is_chosen = (ranks < _log_uniform(images, 1.01, top.shape[1]).view(-1, 1)) & (top > 0)
    change = slope.sign() * torch.zeros_like(slope).flatten(1).scatter(1, places, is_chosen.float()).view_as(slope)
    if suits_scatterers(images):
        change[::2] = random_scatterers(images[::2], (slope * region)[::2]) * region[::2]
    return change


def _patch(images: Tensor, slope: Tensor, iterated: Tensor, region: Tensor, eps: float) -> Tensor:
    return iterated * augment.random_boxes(images, 0.06, 0.3) * _log_uniform(images, 0.15, 1)


_STYLES = {"dense": _dense, "disguised": _disguised, "minimal": _minimal, "sparse": _sparse, "patch": _patch}
