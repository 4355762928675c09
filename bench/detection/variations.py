"""Guards that differ from the default in one way: unseen attack families, and the ablation."""

from collections.abc import Sequence
from typing import Any

from bench.harness.cells import Cell, family_cells, paper_cells
from bench.harness.experiment import Experiment, usable
from bench.harness.metrics import measure
from bench.harness.twins import logits_of, twin_accuracy, varied_recipe
from builder.compute import seeded
from builder.learning.experts import CLASSIFIER_FEATURES, fit_fusion
from builder.learning.recipe import Recipe
from builder.networks.fusion import FEATURES, features
from builder.networks.twin import Twin
from builder.options import FAMILIES


def unseen_results(experiment: Experiment) -> dict[str, Any]:
    """For each family, a guard whose FED and fusion never saw it, measured on that family alone."""
    methods = {}
    for family in FAMILIES:
        recipe = varied_recipe(experiment, families=[other for other in FAMILIES if other != family])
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
    methods["default"] |= twin_accuracy(experiment, default)
    changes: dict[str, dict[str, Any]] = {
        "default": {},
        "no key": {"transform": "none"},
        "no hardening": {"harden": False},
    }
    for name, change in changes.items():
        varied = varied_recipe(experiment, share, fed="none", **change)
        twin = varied.twin()[0]
        twin.branch = default.branch
        results = _fused(experiment, varied, twin, cells, [tuple(FEATURES)])[0]
        methods[f"retrained: {name}"] = results | twin_accuracy(experiment, twin)
    return {"methods": methods}


def _fused(
    experiment: Experiment, recipe: Recipe, twin: Twin, cells: Sequence[Cell], subsets: Sequence[Sequence[str]]
) -> list[dict[str, Any]]:
    """One result for each subset of the fusion's features."""
    with seeded(recipe.options.seed):
        fitting = recipe.fusion_rows(twin)
    sets = {"benign": experiment.benign("test"), **usable(experiment, cells)}
    rows = {name: features(seen.logits, logits_of(experiment, twin, seen)) for name, seen in sets.items()}
    benign, results = rows.pop("benign"), []
    for subset in subsets:
        score = fit_fusion(*fitting, subset).score
        results.append(measure({name: (score(benign).numpy(), score(found).numpy()) for name, found in rows.items()}))
    return results
