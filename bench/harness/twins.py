"""Twins trained with other settings than the default's, and how they do."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from bench.harness.experiment import Experiment, Seen
from builder.attacks import Goal, pgd, run_attack
from builder.compute import predict, seeded
from builder.learning import Recipe
from builder.networks import Twin

ROBUSTNESS_IMAGES = 250


def varied_recipe(experiment: Experiment, share: float = 1, **changes: Any) -> Recipe:
    recipe, budget = experiment.recipe, experiment.recipe.options.budget
    shorter = replace(
        budget, twin_epochs=round(share * budget.twin_epochs), twin_samples=round(share * budget.twin_samples)
    )
    return replace(recipe, options=replace(recipe.options, effort=shorter, **changes))


def logits_of(experiment: Experiment, network: nn.Module, seen: Seen) -> Tensor:
    return predict(lambda pixels: network(pixels.to(experiment.device) / 255), seen.pixels).cpu()


def twin_accuracy(experiment: Experiment, twin: Twin, attack: bool = True) -> dict[str, float]:
    test = experiment.split("test")
    results = {"twin_accuracy": float((predict(twin.trunk, test.images()).argmax(1) == test.labels()).float().mean())}
    if attack:
        few = test[:ROBUSTNESS_IMAGES]
        with seeded(0):
            logits = run_attack(
                partial(pgd, eps=experiment.data.eps, steps=20), twin.trunk, few.images(), Goal(few.labels())
            )[1]
        results["twin_accuracy_under_pgd"] = float((logits.argmax(1) == few.labels()).float().mean())
    return results
