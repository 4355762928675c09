"""`python -m bench detection`: runs the parts in order, and writes JSON, Markdown and plots."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.detection import comparison, plots, precision, sources, tables, unfamiliar, variations
from bench.harness.cells import other_cells, paper_cells, size_cells
from bench.harness.experiment import Experiment
from bench.machine import describe_machine
from bench.papers import fed, keyed_twin
from sdk import GuardError
from sdk.backends.torch import resolve_device

PHOTOGRAPH_PARTS = ("guard", "baselines", "others", "sources", "precision", "unfamiliar")


def detection(
    network: str,
    data: Path,
    weights: Path | None,
    train_epochs: int,
    parts: Sequence[str] | None,
    images: int,
    benign: int | None,
    fed_epochs: float,
    fed_per_cell: bool,
    ablation_share: float,
    unrelated: Sequence[Path],
    bundle: Path | None,
    key_file: Path | None,
    cache: Path,
    out: Path,
    device: str,
) -> None:
    """Parts that are not asked for keep their earlier results, and every example is cached, so a run can resume."""
    experiment = Experiment(
        network, data, weights, train_epochs, images, benign, key_file, cache, resolve_device(device), bundle
    )
    cells, sizes, is_sar = (
        paper_cells(experiment.dataset),
        size_cells(experiment.dataset),
        experiment.dataset == "mstar",
    )

    def by_size() -> dict[str, Any]:
        results = comparison.guard_results(experiment, sizes)
        results["methods"] |= comparison.baseline_results(experiment, sizes)["methods"]
        if is_sar:
            results["methods"] |= fed.fed_results(experiment, sizes, fed_epochs, fed_per_cell, False)["methods"]
        return results

    available: dict[str, Callable[[], dict[str, Any]]] = {
        "guard": lambda: comparison.guard_results(experiment, cells),
        "baselines": lambda: comparison.baseline_results(experiment, cells),
        "fed": lambda: fed.fed_results(experiment, cells, fed_epochs, fed_per_cell, True),
        "lambda": lambda: fed.weight_sweep(experiment, fed_epochs),
        "sizes": by_size,
        "others": lambda: comparison.guard_results(experiment, other_cells(experiment.dataset)),
        "sources": lambda: sources.source_results(experiment),
        "precision": lambda: precision.precision_results(experiment),
        "unfamiliar": lambda: unfamiliar.unfamiliar_results(experiment, unrelated),
        "unseen": lambda: variations.unseen_results(experiment),
        "ablation": lambda: variations.ablation_results(experiment, ablation_share),
        "twin-paper": lambda: keyed_twin.twin_paper_results(experiment, ablation_share),
    }
    unsuited = {"mstar": ("twin-paper", "sources"), "cifar10": ("fed", "lambda", "sources")}.get(experiment.dataset)
    parts = parts or ([part for part in available if part not in unsuited] if unsuited else PHOTOGRAPH_PARTS)
    if unknown := set(parts) - available.keys():
        raise GuardError(f"--parts takes {', '.join(available)}, not {min(unknown)!r}.")

    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{network}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for part in parts:
        scale: dict[str, Any] = {"--images": images, "--benign": benign}
        scale |= {"--train-epochs": train_epochs} if weights is None and experiment.dataset != "imagenet" else {}
        scale |= {"--fed-epochs": fed_epochs} if is_sar and part in ("fed", "lambda", "sizes") else {}
        scale |= {"--ablation-share": ablation_share} if part in ("ablation", "twin-paper") else {}
        flags = (
            " ".join(f"{flag} {value:g}" for flag, value in scale.items() if value is not None)
            + " --fed-per-cell" * fed_per_cell
        )
        results[part] = available[part]() | {"flags": flags, "machine": describe_machine(str(experiment.device))}
        path.write_text(json.dumps(results))
    page = tables.render(network, results, plots.write(network, results, out))
    path.with_suffix(".md").write_text(page)
    print(page)
