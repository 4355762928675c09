"""FED: fine-tuning that widens the energy gap between clean and adversarial images, for either network."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from builder.attacks import PAPER_WEIGHT
from builder.compute import in_mixed_precision
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning import tuning
from builder.learning.benign import varied
from builder.learning.optimiser import Optimiser
from builder.learning.perturbations import Bank
from builder.networks.texture import Texture
from builder.progress import track
from sdk.scoring import energy

Batch = tuple[Tensor, Tensor, Tensor]  # clean images, their labels, adversarial images


def energy_bounds(clean: Tensor, adversarial: Tensor) -> tuple[float, float]:
    """Equation 22: the mean energies. Iterated attacks can lie below clean images, which would invert the bounds
    and teach nothing, so the upper bound stays above the lower."""
    lower, upper = float(clean.mean()), float(adversarial.mean())
    return lower, max(upper, lower + tuning.ENERGY_GAP)


def energy_hinge(clean: Tensor, adversarial: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Equation 21."""
    return (clean - bounds[0]).relu().mean() + (bounds[1] - adversarial).relu().mean()


def tune_energy(
    network: nn.Module,
    batch_at: Callable[[int], Batch],
    optimiser: Any,
    steps: range,
    weight: float = PAPER_WEIGHT,
    bounds: tuple[float, float] | None = None,
    exact: bool = False,
) -> None:
    """Equation 19, in place: cross-entropy plus `weight` times the hinge. Bounds default to the first batch's.

    `exact` keeps float32, for a rate so low that bfloat16's rounding would hide each step.
    """
    network.requires_grad_(True)
    forward = network if exact else in_mixed_precision(network)
    for step in track(steps, "FED fine-tuning"):
        clean, labels, adversarial = batch_at(step)
        logits = forward(torch.cat([clean, adversarial]))
        low, high = energy(logits).split([len(clean), len(adversarial)])
        bounds = bounds or energy_bounds(low.detach(), high.detach())
        optimiser.zero_grad()
        (F.cross_entropy(logits[: len(clean)], labels) + weight * energy_hinge(low, high, bounds)).backward()
        optimiser.step()
    network.eval().requires_grad_(False).zero_grad()


def tune_branch(
    branch: nn.Sequential, bank: Bank, train: ImageSet, families: Sequence[str], eps: float, steps: int
) -> None:
    """The twin's energy branch has one output, so it has no cross-entropy and cannot disturb the trunk."""

    def batch_at(step: int) -> Batch:
        clean, adversarial = bank.perturb(tuning.BRANCH_BATCH, families, eps)
        others = train[torch.randint(len(train), (tuning.BRANCH_BATCH - tuning.PAIRED,)).numpy()]
        window = augment.random_window(train.contract.shape[1:], clean.shape[2:])
        changed = varied(others.images()[window], train.contract.levels, eps)
        benign = torch.cat([clean[: tuning.PAIRED], changed])
        # Shifting both alike keeps the branch from learning positions, or the grid of a compressed image.
        return (
            augment.shift(benign),
            benign.new_zeros(tuning.BRANCH_BATCH, dtype=torch.long),
            augment.shift(adversarial),
        )

    with cast(Texture, branch[0]).whitened(train, eps):
        tune_energy(branch.train(), batch_at, Optimiser(branch, steps), range(steps), weight=1.0)
