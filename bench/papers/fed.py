"""The SAR paper's FED of the classifier: one for each attack, with its optimiser and examples fixed before tuning."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bench.harness.cells import Cell, paper_cells
from bench.harness.experiment import Experiment, Seen, digest, score_cells, usable
from bench.harness.metrics import Scores, measure
from bench.harness.resuming import resumed
from bench.papers.baselines import energy_detector
from builder.attacks import PAPER_WEIGHT
from builder.learning import fed
from builder.subject import ChannelsLast, Classifier
from sdk.scoring import energy

PAPER_EPOCHS, PAPER_RATE = 30, 1e-6
BATCH = 16  # clean images, with as many noisy ones and examples; the paper gives none
MOST_PER_EPOCH = 500
WEIGHTS = (0.0, 0.02, 0.1, 1.0)
SWEEP_BENIGN = 250


@dataclass(frozen=True)
class Settings:
    """By default, Algorithm 2 as we read it."""

    epochs: float = PAPER_EPOCHS
    rate: float = PAPER_RATE
    weight: float = PAPER_WEIGHT
    most_examples: int | None = None
    learns_noise: bool = True
    learns_statistics: bool = False  # of batch normalisation
    keeps_gap: bool = False  # the upper bound stays above the lower, as in `pack`

    @classmethod
    def shortened(cls, epochs: float, weight: float = PAPER_WEIGHT) -> "Settings":
        return cls(epochs, PAPER_RATE * PAPER_EPOCHS / epochs, weight)


def tune(experiment: Experiment, clean: Seen, noisy: Seen, examples: Sequence[Seen], settings: Settings) -> Classifier:
    """A tuned copy of the classifier."""
    classifier, device = copy.deepcopy(experiment.classifier), experiment.device
    count, labels = min(len(clean), MOST_PER_EPOCH), clean.labels.to(device)
    benign = [seen.pixels[:count].to(device) / 255 for seen in (clean, noisy)[: 1 + settings.learns_noise]]
    attacked = torch.cat([seen.pixels for seen in examples])[: settings.most_examples].to(device) / 255
    steps = max(int(settings.epochs * count / BATCH), 1)
    order = torch.cat([torch.randperm(count) for _ in range(math.ceil(steps * BATCH / count))]).to(device).split(BATCH)
    drawn = torch.randint(len(attacked), (steps, BATCH)).to(device)

    def batch_at(step: int) -> fed.Batch:
        rows = order[step]
        return torch.cat([images[rows] for images in benign]), labels[rows].repeat(len(benign)), attacked[drawn[step]]

    low, high = energy(clean.logits), energy(torch.cat([seen.logits for seen in examples]))
    bounds = fed.energy_bounds(low, high) if settings.keeps_gap else (float(low.mean()), float(high.mean()))
    network = ChannelsLast(classifier, attacked[:2]).train(settings.learns_statistics)
    optimiser = torch.optim.Adam(classifier.parameters(), settings.rate, fused=True)
    inputs = experiment.fingerprint, settings, [digest(values) for values in (*benign, attacked, drawn)]
    with resumed(experiment.stages.folder / experiment.stages.name_for("tuning", inputs), network, optimiser) as done:
        fed.tune_energy(network, batch_at, optimiser, range(done, steps), settings.weight, bounds, exact=True)
    return classifier


def tuned(experiment: Experiment, cells: Sequence[Cell], settings: Settings) -> Experiment:
    """The same experiment with a tuned copy of the classifier."""
    found = [seen for cell in cells if len(seen := experiment.examples("holdout", cell))]
    found = found or [experiment.examples("holdout", paper_cells(experiment.dataset)[0])]
    benign, classifier = experiment.benign("holdout"), copy.deepcopy(experiment.classifier)
    clean, noisy = benign[: len(benign) // 2], benign[len(benign) // 2 :]
    inputs = experiment.fingerprint, list(cells), list(map(len, found)), settings, len(benign), BATCH
    weights = experiment.stages.run(
        "paper-fed", inputs, lambda: tune(experiment, clean, noisy, found, settings).state_dict()
    )
    classifier.load_state_dict(weights)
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
        after = tuned(experiment, learned, Settings.shortened(epochs))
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
        after = tuned(experiment, [cell], Settings.shortened(epochs, weight))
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
