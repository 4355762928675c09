"""From a pretrained network to a trunk for the user's classes: a distilled head, and then fine-tuning."""

import math

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.nn import functional as F

from builder.attacks.goal import Goal
from builder.compute import in_mixed_precision, predict, set_layout
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning import hardening, tuning
from builder.networks.pretrained import PretrainedTrunk
from builder.progress import track


@torch.no_grad()
def distil(trunk: PretrainedTrunk, own_head: nn.Module, images: ImageSet, logits: Tensor) -> None:
    """Regress the classifier's `logits`, which say something of every class, even one without any image.

    If the network's `own_head` is for the classifier's classes, it is kept: it has seen far more images.
    """
    batches = track(list(images.batches()), "Distilling the twin's head")
    features = torch.cat([predict(trunk.features, batch.images()) for batch in batches]).cpu()
    target, head = _centred(logits.cpu()), trunk.head
    if isinstance(own_head, nn.Linear) and own_head.weight.shape == head.weight.shape:
        guess = _centred(own_head.cpu()(features))
        if F.cosine_similarity(guess.flatten(), target.flatten(), 0) > tuning.SAME_CLASSES:
            head.weight.copy_(own_head.weight)
            head.bias.copy_(own_head(0 * features[0]))
            return
    ridge = RidgeCV(np.logspace(-2, 4, 13) * float(features.var(0).sum())).fit(features.double(), target.double())
    head.weight.copy_(torch.from_numpy(ridge.coef_))
    head.bias.copy_(torch.from_numpy(ridge.intercept_))


def fine_tune(trunk: PretrainedTrunk, train: ImageSet, samples: int, eps: float, mirror: bool, harden: bool) -> None:
    """In place: under attacks of `eps` if `harden`, and otherwise under noise of that size."""
    size = tuning.TRANSFER_BATCH
    window = min(trunk.size, train.contract.shape[1:], key=math.prod)
    # Attacks, and images that must be enlarged, call for other features. A head for the old ones would hold them back.
    relearns = harden or window != trunk.size
    steps, rate = max(samples // size, 4), tuning.RELEARNING_RATE if relearns else tuning.KEEPING_RATE
    if relearns:
        nn.init.zeros_(trunk.head.weight)
    set_layout(trunk.train().requires_grad_(True), torch.channels_last)
    optimiser = torch.optim.AdamW(trunk.parameters(), rate, weight_decay=0.05, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(10 * (step + 1), steps - step) / steps)
    forward, schedule = in_mixed_precision(trunk), train.sample(steps * size)
    for step in track(range(steps), f"Training the {'hardened' if harden else 'accurate'} trunk"):
        batch = schedule[step * size : (step + 1) * size]
        images, labels = augment.random_crops(batch.images(), window), batch.labels()
        images = augment.mirror(images) if mirror else images
        images = images.mul_(augment.uniform(images, -tuning.GAIN_JITTER, tuning.GAIN_JITTER).exp()).clamp_(0, 1)
        if harden:
            strength = min(step / (tuning.TRANSFER_RAMP * steps), 1)
            images = hardening.attacked(forward, images, Goal(labels, levels=None), strength * eps, strength)
        else:
            images = augment.add_some_noise(images, eps)
        optimiser.zero_grad()
        F.cross_entropy(forward(images), labels, label_smoothing=tuning.SMOOTHING).backward()
        optimiser.step()
        rates.step()
    trunk.eval().requires_grad_(False).zero_grad()


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
