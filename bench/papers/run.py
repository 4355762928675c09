"""`python -m bench papers`: each paper's own experiment, with its tables beside ours."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.harness.cells import REGIONS, Cell, paper_cells
from bench.harness.experiment import LOWEST_SUCCESS, Experiment
from bench.harness.twins import varied_recipe
from bench.machine import describe_machine
from bench.papers import baselines, pages, sar, twin_pair
from builder.subject import Classifier
from sdk import GuardError
from sdk.backends.torch import resolve_device

SCALED = [
    Cell("FGSM", region, eps=size / 255, cheap=True)
    for region, size in (("global", 2), ("global", 4), ("R3", 16), ("R3", 32))
]
ADAPTIVE = [Cell("energy-aware FGSM"), Cell("energy-aware BIM")]
SAR_CELLS = {cell.name: cell for cell in (*paper_cells("mstar"), *SCALED, *ADAPTIVE)}
# Only on request: at a budget that matches the paper's success on the whole image, these compare the regions.
FAINT = [Cell("FGSM", region, eps=size / 255, cheap=True) for size in (1, 2, 3, 4) for region in REGIONS]
KNOWN_CELLS = SAR_CELLS | {cell.name: cell for cell in FAINT}
METHODS = ("success", "baselines", "fed", *sar.VARIATIONS, "pack")


def papers(
    network: str,
    data: Path,
    weights: Path | None,
    train_epochs: int,
    cells: Sequence[str] | None,
    methods: Sequence[str],
    images: int,
    fed_epochs: float,
    key_file: Path | None,
    cache: Path,
    out: Path,
    device: str,
) -> None:
    """Whatever is not asked for keeps its earlier result, and every step is cached, so a run can resume."""
    is_sar = network.startswith("mstar")
    variations = [method.split("+") for method in methods if "+" in method or method in sar.VARIATIONS]
    for flag, asked, known in (
        ("cells", cells or (), KNOWN_CELLS),
        ("methods", [method for method in methods if "+" not in method], METHODS),
        ("methods, joined by +,", [change for changes in variations for change in changes], sar.VARIATIONS),
    ):
        if unknown := set(asked) - set(known):
            raise GuardError(f"--{flag} takes {', '.join(known)}, not {min(unknown)!r}.")
    place = resolve_device(device)
    experiment = Experiment(network, data, weights, train_epochs, images, None, key_file, cache, place, plain=is_sar)
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"paper-{network}{'-plain' * (is_sar and weights is None)}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = describe_machine(str(place))
    if is_sar:
        results["accuracy"] = float(experiment.benign("test").right.reshape(2, -1)[0].mean())
        tunings = [sar.Tuning.varied(fed_epochs)] * ("fed" in methods)
        tunings += [sar.Tuning.varied(fed_epochs, changes) for changes in variations]
        for name, found in _sar_results(experiment, cells or list(SAR_CELLS), methods, tunings):
            results.setdefault("cells", {}).setdefault(name, {}).update(found)
            path.write_text(json.dumps(results))
    else:
        results |= twin_pair.pair_results(experiment)
        path.write_text(json.dumps(results))
    print(page := (pages.sar if is_sar else pages.twin)(network, results))
    path.with_suffix(".md").write_text(page)


def _sar_results(
    experiment: Experiment, names: Sequence[str], methods: Sequence[str], tunings: Sequence[sar.Tuning]
) -> Iterator[tuple[str, dict[str, Any]]]:
    @functools.cache
    def mahalanobis() -> baselines.Features:
        return baselines.mahalanobis(experiment.reference, experiment.reference.labels)

    @functools.cache
    def packed() -> Classifier:
        (recipe := varied_recipe(experiment, fed="classifier")).tune_classifier()
        return recipe.subject.classifier

    shape = experiment.data.contract.shape
    for name in names:
        cell = KNOWN_CELLS[name]
        trial = sar.Trial(experiment, cell)
        found = trial.examples("test")
        yield name, {"success": [len(found), found.attempts]}
        is_rare = len(found) < LOWEST_SUCCESS * found.attempts
        if set(methods) <= {"success"} or cell in ADAPTIVE or is_rare or not trial.examples("holdout"):
            continue
        if "baselines" in methods:
            yield name, trial.untuned(experiment.reference, mahalanobis())
        for tuning in tunings:
            yield name, {tuning.label: trial.after_fed(tuning)}
        if "pack" in methods:
            yield name, {"pack --fed classifier": trial.tuned(packed, packed().fingerprint(shape), fresh=True)}
