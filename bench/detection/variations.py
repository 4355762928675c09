"""Guards that differ from the default in one way: unseen attack families, and the ablation."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.harness.cells import Cell, other_cells, paper_cells
from bench.harness.experiment import Experiment, usable
from bench.harness.metrics import measure
from bench.harness.twins import twin_accuracy, varied_recipe
from builder.learning import Recipe, observe
from builder.networks import FEATURES, Twin
from builder.options import FAMILIES
from sdk.verdict import TESTS


def unseen_results(experiment: Experiment) -> dict[str, Any]:
    """For each family, a guard whose FED and fusion never saw it, measured on that family alone."""
    methods: dict[str, Any] = {}
    for family in FAMILIES:
        recipe = varied_recipe(experiment, families=[other for other in FAMILIES if other != family])
        cells = [
            cell
            for cell in paper_cells(experiment.dataset) + other_cells(experiment.dataset)
            if cell.kind.family == family
        ]
        methods |= _fused(experiment, recipe, recipe.twin()[0], cells, {f"without {family}": tuple(FEATURES)})
    return {"methods": methods}


def ablation_results(experiment: Experiment, share: float) -> dict[str, Any]:
    """With a `share` of the default training, trunks are also retrained, beside a default of that length."""
    cells, recipe = paper_cells(experiment.dataset), experiment.recipe
    default = recipe.twin()[0]
    subsets = {"default": tuple(FEATURES)}
    subsets |= {
        f"texture test without {name}": tuple(other for other in FEATURES if other != name) for name in FEATURES
    }
    methods = _fused(experiment, recipe, default, cells, subsets, each_test=True)
    methods["default"] |= twin_accuracy(experiment, default)
    changes: dict[str, dict[str, Any]] = {
        "retrained": {},
        "retrained with the keyed shuffle": {"transform": "shuffle"},
        "retrained without hardening": {"harden": False},
    }
    for name, change in changes.items() if share else ():
        varied = varied_recipe(experiment, share, fed="none", **change)
        twin = varied.twin()[0]
        twin.branch = default.branch
        methods |= _fused(experiment, varied, twin, cells, {name: tuple(FEATURES)})
        methods[name] |= twin_accuracy(experiment, twin)
    return {"methods": methods}


def _fused(
    experiment: Experiment,
    recipe: Recipe,
    twin: Twin,
    cells: Sequence[Cell],
    subsets: Mapping[str, Sequence[str]],
    each_test: bool = False,
) -> dict[str, Any]:
    """One result for each subset of the texture test's features. `each_test` adds each test by itself."""
    evidence, benign, attacks = recipe.evidence(twin), experiment.benign("test"), usable(experiment, cells)
    sets = {"benign": benign, **attacks}
    rows = {name: observe(twin, seen.pixels.to(experiment.device) / 255, seen.logits) for name, seen in sets.items()}
    scores = {}
    for label, subset in subsets.items():
        fusion = evidence.fusion(subset)
        tests = {name: fusion.tests(*observed).numpy() for name, observed in rows.items()}
        scores[label] = {name: values.max(1) for name, values in tests.items()}
        for index, test in enumerate(TESTS * (each_test and len(scores) == 1)):
            scores[f"{test} test alone"] = {name: values[:, index] for name, values in tests.items()}
    return {
        label: measure({name: benign.scored(found["benign"], seen, found[name]) for name, seen in attacks.items()})
        for label, found in scores.items()
    }
