"""How long the rest of a pack will take, from a few timed passes of each network."""

import timeit
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from builder.attacks.goal import gradient
from builder.compute import Model, batch_size, in_mixed_precision, seeded
from builder.learning import tuning
from builder.learning.job import Job
from builder.networks.twin import Twin

# In gradients of the network concerned.
ATTACK_SET = 80  # every kind of attack on one image
TRAINING_STEP, ATTACK_STEP = 1.7, 1.0  # the first with its augmentation
BRANCH_STEP = 4.0  # most of it is the making of perturbed images
PER_HOLDOUT_IMAGE = 2.5  # fitting and calibrating every precision
EXPORT_SECONDS = 60


def minutes_left(job: Job, training: Sequence[tuple[Any, int, bool]]) -> float:
    """`training` has each trunk, its samples, and whether they are attacked. Finished stages make it sooner."""
    sets, images = job.splits, job.splits.train[:32].images()
    bank = min(tuning.BANK_PER_ATTACK_IMAGE * job.attack_count, tuning.BANK_VALUES / images[0].numel())
    gradients = ATTACK_SET * (job.attack_count + job.trial_count) + 4 * bank
    gradients += PER_HOLDOUT_IMAGE * (len(sets.fit) + len(sets.calibration))
    seconds = EXPORT_SECONDS + gradients * _seconds(job.target, images[: batch_size(images)])
    for trunk, samples, is_attacked in training:
        seconds += samples * (TRAINING_STEP + ATTACK_STEP * is_attacked) * _seconds(trunk.eval(), images)
    with seeded(0):
        branch = Twin(job.subject.contract.shape, training[0][0]).branch.to(images.device).eval()
    crops = images[..., : tuning.BRANCH_SIDE, : tuning.BRANCH_SIDE]
    return (seconds + 2 * tuning.BRANCH_BATCH * job.branch_steps * BRANCH_STEP * _seconds(branch, crops)) / 60


def _seconds(network: Model, images: Tensor) -> float:
    """For one image's gradient."""
    forward, probe = in_mixed_precision(network), images.clone(memory_format=torch.channels_last).requires_grad_()
    return min(timeit.repeat(lambda: gradient(forward(probe), probe).sum().item(), number=1, repeat=2)) / len(images)
