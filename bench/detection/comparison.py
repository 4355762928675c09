"""The default bundle, the papers' baselines and the peers, on the same examples."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from bench import peers
from bench.harness.cells import Cell, paper_cells
from bench.harness.experiment import Experiment, Scorer, score_cells, usable
from bench.harness.metrics import measure
from bench.papers import baselines
from builder.statistics import share
from sdk import Guard

REFERENCE_VALUES = 2**25
WRAP_IMAGES = 500


def _scorer_of(guard: Guard) -> Scorer:
    return lambda seen: guard.check(seen.pixels.numpy(), logits=seen.logits.numpy()).score


def guard_results(experiment: Experiment, cells: Sequence[Cell]) -> dict[str, Any]:
    guard, benign = experiment.guard, experiment.benign("test")
    scorer = _scorer_of(guard)
    found = {cell.name: experiment.examples("test", cell) for cell in cells}
    clean, noisy = np.split(scorer(benign) > guard.threshold, 2)
    flagged = np.concatenate([scorer(seen) > guard.threshold for seen in found.values()])
    labels = experiment.split("test").labels()[: len(clean)].cpu()
    right = (benign.logits.argmax(1).view(2, -1) == labels).float().mean(1).tolist()
    return {
        "methods": {"advguard": measure(score_cells(scorer, benign, usable(experiment, cells)))},
        "success": {name: [len(seen), seen.attempts] for name, seen in found.items()},
        "accuracy": dict(zip(("clean", "noisy"), right, strict=True)),
        "shipped_threshold": {
            name: asdict(share(flags.sum(), len(flags)))
            for name, flags in (("clean flagged", clean), ("noisy flagged", noisy), ("attacks flagged", flagged))
        },
    }


def baseline_results(experiment: Experiment, cells: Sequence[Cell]) -> dict[str, Any]:
    """STD, LID and Mahalanobis are fitted for each cell on the holdout, as in the papers: they know the attack."""
    benign, attacks, held_benign = experiment.benign("test"), usable(experiment, cells), experiment.benign("holdout")
    held = {cell.name: experiment.examples("holdout", cell) for cell in cells if cell.name in attacks}
    train = experiment.split("train")[
        : min(REFERENCE_VALUES // benign.pixels[0].numel(), experiment.benign_count or 10**9)
    ]
    reference, labels = experiment.observe(torch.from_numpy(train.pixels())), train.labels().cpu()

    wrapped = Guard.wrap(experiment.classifier, experiment.split("holdout")[:WRAP_IMAGES].pixels())
    methods = {"Guard.wrap": score_cells(_scorer_of(wrapped), benign, attacks)}
    methods["ED"] = score_cells(baselines.energy_detector, benign, attacks)
    for method, features in (
        ("STD", baselines.soft_threshold),
        ("LID", baselines.local_intrinsic_dimension(reference)),
        ("Mahalanobis", baselines.mahalanobis(reference, labels)),
    ):
        test_rows, held_rows = features(benign), features(held_benign)
        methods[method] = {}
        for name, seen in attacks.items():
            # A cell with no success on the holdout borrows the other cells' examples.
            learned = [held[name]] if len(held[name]) else filter(len, held.values())
            scorer = baselines.fit_scorer(held_rows, np.concatenate([features(one) for one in learned]))
            methods[method][name] = scorer(test_rows), scorer(features(seen))
            if (method, name, experiment.dataset) == ("Mahalanobis", "CW global", "cifar10"):  # the unseen-attack table
                rows = {other: (scorer(test_rows), scorer(features(found))) for other, found in attacks.items()}
                methods["Mahalanobis, fitted on CW"] = rows

    for method, peer in peers.pytorch_ood(reference.layers[-1], labels).items():
        methods[method] = score_cells(lambda s, peer=peer: peer(s.logits, s.layers[-1]).numpy(), benign, attacks)  # type: ignore[misc]
    known = torch.cat([experiment.examples("holdout", cell).pixels for cell in paper_cells(experiment.dataset)])
    art = peers.fit_art(held_benign.pixels[: max(len(known), 2000)], known)
    methods["ART"] = score_cells(lambda seen: art(seen.pixels), benign, attacks)
    return {"methods": {method: measure(scores) for method, scores in methods.items()}}
