"""The SAR paper's FED of the classifier: one for each attack, with its optimiser and examples fixed before tuning."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.harness.cells import Cell, paper_cells
from bench.harness.experiment import Experiment, score_cells, usable
from bench.harness.metrics import Scores, measure
from bench.papers.baselines import energy_detector
from builder.attacks import PAPER_WEIGHT
from builder.learning import fed
from builder.subject import ChannelsLast
from sdk.scoring import energy

PAPER_EPOCHS, PAPER_RATE = 30, 1e-6
BATCH = 8  # clean images, and as many examples
MOST_PER_EPOCH = 500
WEIGHTS = (0.0, 0.02, 0.1, 1.0)
SWEEP_BENIGN = 250


def tuned(experiment: Experiment, cells: Sequence[Cell], epochs: float, weight: float = PAPER_WEIGHT) -> Experiment:
    """The same experiment with a tuned copy of the classifier."""
    holdout = experiment.split("holdout")[:MOST_PER_EPOCH]
    found = [experiment.examples("holdout", cell) for cell in cells]
    found = [seen for seen in found if len(seen)] or [
        experiment.examples("holdout", paper_cells(experiment.dataset)[0])
    ]
    pixels, classifier = torch.cat([seen.pixels for seen in found]), copy.deepcopy(experiment.classifier)

    def next_batch() -> fed.Batch:
        clean = holdout.sample(BATCH)
        return clean.images(), clean.labels(), pixels[torch.randint(len(pixels), (BATCH,))].to(experiment.device) / 255

    def tune() -> dict[str, Tensor]:
        clean_logits = experiment.benign("holdout").logits.chunk(2)[0]
        bounds = fed.energy_bounds(energy(clean_logits), energy(torch.cat([seen.logits for seen in found])))
        optimiser = torch.optim.Adam(classifier.parameters(), PAPER_RATE * PAPER_EPOCHS / epochs, fused=True)
        steps = max(int(epochs * len(holdout) / BATCH), 1)
        fed.tune_energy(ChannelsLast(classifier, holdout[:2].images()), next_batch, optimiser, steps, weight, bounds)
        return classifier.state_dict()

    inputs = experiment.fingerprint, list(cells), len(pixels), epochs, weight, holdout.fingerprint(), PAPER_RATE, BATCH
    classifier.load_state_dict(experiment.stages.run("paper-fed", inputs, tune))
    return experiment.with_classifier(classifier)


def fed_results(
    experiment: Experiment, cells: Sequence[Cell], epochs: float, per_cell: bool, fresh: bool
) -> dict[str, Any]:
    """On examples made before tuning, as in the paper; with `fresh`, also on new ones against the tuned weights."""
    attacks, papers, before = usable(experiment, cells), paper_cells(experiment.dataset), experiment.benign("test")
    stale: dict[str, Scores] = {}
    renewed: dict[str, Scores] = {}
    groups: dict[tuple[Cell, ...], list[Cell]] = defaultdict(list)  # by the cells that their FED learns from
    for cell in cells:
        relatives = tuple(one for one in papers if cell.attack_name == one.attack_name)
        if cell.name in attacks and relatives:
            groups[(cell,) if per_cell else relatives].append(cell)
    changed = []
    for learned, group in groups.items():
        after = tuned(experiment, learned, epochs)
        benign = after.benign("test")
        changed.append((before.logits.argmax(1) != benign.logits.argmax(1)).chunk(2)[0])
        for cell in group:
            old = attacks[cell.name]
            stale |= score_cells(energy_detector, benign, {cell.name: after.observe(old.pixels, old.sources)})
            if fresh and len(seen := after.examples("test", cell, max(experiment.images // 3, 12))):
                renewed |= score_cells(energy_detector, benign, {cell.name: seen})
    untuned = score_cells(energy_detector, before, attacks)
    panels = {"Before FED": untuned, "FED, stale attacks": stale} | ({"FED, fresh attacks": renewed} if fresh else {})
    return {
        "methods": {name: measure(scores) for name, scores in panels.items() if scores is not untuned},
        "labels_changed": float(torch.cat(changed).float().mean()),
        "energies": {name: _histogram_data(scores) for name, scores in panels.items()},
    }


def weight_sweep(experiment: Experiment, epochs: float) -> dict[str, Any]:
    """Lambda against detection of FGSM and against accuracy, with a FED for that attack alone."""
    cell, rows = paper_cells(experiment.dataset)[0], {}
    for weight in WEIGHTS:
        after = tuned(experiment, [cell], epochs, weight)
        after.benign_count = SWEEP_BENIGN
        benign, old = after.benign("test"), experiment.examples("test", cell)
        scores = score_cells(energy_detector, benign, {cell.name: after.observe(old.pixels, old.sources)})
        rows[f"lambda {weight:g}"] = measure(scores) | {"accuracy": float(np.split(benign.right, 2)[0].mean())}
    return {"methods": rows}


def _histogram_data(cells: dict[str, Scores]) -> dict[str, list[float]]:
    """Each attack has its own FED, so energies are given from the median of its benign images."""
    shown = {name: scores for name, scores in cells.items() if name.endswith("global")}
    sets = {"benign": np.concatenate([benign - np.median(benign) for benign, *_ in shown.values()])}
    sets |= {name: attacks - np.median(benign) for name, (benign, attacks, *_) in shown.items()}
    return {name: values[:: len(values) // 500 + 1].tolist() for name, values in sets.items()}
