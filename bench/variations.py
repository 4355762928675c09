"""Guards that differ from the default in one way: unseen attack families, the ablation, and the twin paper's design."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor, nn

from bench.baselines import fit_scorer
from bench.cells import EPS, Cell, family_cells, paper_cells
from bench.comparison import usable
from bench.experiment import Experiment, Seen
from bench.metrics import measure
from builder.attacks import Goal, pgd, run_attack
from builder.compute import predict, seeded
from builder.fusion import CLASSIFIER_FEATURES, FEATURES, features, fit_fusion
from builder.options import FAMILIES
from builder.recipe import Recipe
from builder.twin import Twin

ROBUSTNESS_IMAGES = 250


def unseen_results(experiment: Experiment) -> dict[str, Any]:
    """For each family, a guard whose FED and fusion never saw it, measured on that family alone."""
    methods = {}
    for family in FAMILIES:
        recipe = _varied(experiment, families=[other for other in FAMILIES if other != family])
        cells = [cell for cell in family_cells(experiment.dataset) if cell.family == family]
        methods[f"without {family}"] = _fused(experiment, recipe, recipe.twin()[0], cells, [tuple(FEATURES)])[0]
    return {"methods": methods}


def ablation_results(experiment: Experiment, share: float) -> dict[str, Any]:
    """Retrained trunks get `share` of the default training, so they are compared with a default of that length."""
    cells, recipe = paper_cells(experiment.dataset), experiment.recipe
    default = recipe.twin()[0]
    subsets = {"default": tuple(FEATURES)}
    subsets |= {f"without {name}": tuple(other for other in FEATURES if other != name) for name in FEATURES}
    subsets |= {"twin margin alone": ("twin margin",), "no twin": CLASSIFIER_FEATURES}
    methods = dict(zip(subsets, _fused(experiment, recipe, default, cells, list(subsets.values())), strict=True))
    methods["without FED"] = methods.pop("without twin energy")
    methods["default"] |= _twin_accuracy(experiment, default)
    changes: dict[str, dict[str, Any]] = {
        "default": {},
        "no key": {"transform": "none"},
        "no hardening": {"harden": False},
    }
    for name, change in changes.items():
        varied = _varied(experiment, share, fed="none", **change)
        twin = varied.twin()[0]
        twin.branch = default.branch
        results = _fused(experiment, varied, twin, cells, [tuple(FEATURES)])[0]
        methods[f"retrained: {name}"] = results | _twin_accuracy(experiment, twin)
    return {"methods": methods}


def twin_paper_results(experiment: Experiment, share: float) -> dict[str, Any]:
    """A keyed twin without hardening, and for each attack a detector on the two logit vectors."""
    cells, methods = paper_cells(experiment.dataset), {}
    attacks = usable(experiment, cells)
    for transform in ("shuffle", "flip", "ffx"):
        twin = _varied(experiment, share, transform=transform, harden=False, fed="none").twin()[0]

        def rows(seen: Seen, trunk: nn.Module = twin.trunk) -> np.ndarray:
            return torch.cat([seen.logits, _logits(experiment, trunk, seen)], 1).numpy()

        held_benign, benign = rows(experiment.benign("holdout"))[::4], rows(experiment.benign("test"))
        scorers = {
            cell.name: fit_scorer(held_benign, rows(held), SVC(C=10, class_weight="balanced"))
            for cell in cells
            if cell.name in attacks and len(held := experiment.examples("holdout", cell))
        }
        on_cw = dict.fromkeys(scorers, scorers["CW global"])
        for label, chosen in ((transform, scorers), (f"{transform}, fitted on CW", on_cw)):
            scores = {name: (scorer(benign), scorer(rows(attacks[name]))) for name, scorer in chosen.items()}
            methods[label] = measure(scores) | _twin_accuracy(experiment, twin, attack=False)
    return {"methods": methods}


def _varied(experiment: Experiment, share: float = 1, **changes: Any) -> Recipe:
    recipe, budget = experiment.recipe, experiment.recipe.options.budget
    shorter = replace(
        budget, twin_epochs=round(share * budget.twin_epochs), twin_samples=round(share * budget.twin_samples)
    )
    return replace(recipe, options=replace(recipe.options, effort=shorter, **changes))


def _logits(experiment: Experiment, network: nn.Module, seen: Seen) -> Tensor:
    return predict(lambda pixels: network(pixels.to(experiment.device) / 255), seen.pixels).cpu()


def _fused(
    experiment: Experiment, recipe: Recipe, twin: Twin, cells: Sequence[Cell], subsets: Sequence[Sequence[str]]
) -> list[dict[str, Any]]:
    """One result for each subset of the fusion's features."""
    with seeded(recipe.options.seed):
        fitting = recipe.fusion_rows(twin)
    sets = {"benign": experiment.benign("test"), **usable(experiment, cells)}
    rows = {name: features(seen.logits, _logits(experiment, twin, seen)) for name, seen in sets.items()}
    benign, results = rows.pop("benign"), []
    for subset in subsets:
        score = fit_fusion(*fitting, subset).score
        results.append(measure({name: (score(benign).numpy(), score(found).numpy()) for name, found in rows.items()}))
    return results


def _twin_accuracy(experiment: Experiment, twin: Twin, attack: bool = True) -> dict[str, float]:
    test = experiment.split("test")
    results = {"twin_accuracy": float((predict(twin, test.images()).argmax(1) == test.labels()).float().mean())}
    if attack:
        few = test[:ROBUSTNESS_IMAGES]
        with seeded(0):
            logits = run_attack(partial(pgd, eps=EPS, steps=20), twin.trunk, few.images(), Goal(few.labels()))[1]
        results["twin_accuracy_under_pgd"] = float((logits.argmax(1) == few.labels()).float().mean())
    return results
