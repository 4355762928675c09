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
from builder.statistics import share_of
from sdk import Guard

WRAP_IMAGES = 500


def scorer_of(guard: Guard) -> Scorer:
    return lambda seen: guard.check(seen.pixels.numpy(), logits=seen.logits.numpy()).score


def guard_results(experiment: Experiment, cells: Sequence[Cell]) -> dict[str, Any]:
    guard, benign = experiment.guard, experiment.benign("test")
    scorer = scorer_of(guard)
    found = {cell.name: experiment.examples("test", cell) for cell in cells}
    benign_scores, attack_scores = scorer(benign), {name: scorer(seen) for name, seen in found.items() if len(seen)}
    cell_scores = {
        name: benign.scored(benign_scores, found[name], attack_scores[name]) for name in usable(experiment, cells)
    }
    (clean, noisy), (right, right_noisy) = np.split(benign_scores > guard.threshold, 2), np.split(benign.right, 2)
    passed = [found[name].sources[scores <= guard.threshold] for name, scores in attack_scores.items()]
    attacked = np.unique(np.concatenate([seen.sources for seen in found.values()]))
    shipped = {
        "right answers flagged": clean[right],
        "clean images flagged": clean,
        "right answers flagged under noise": noisy[right_noisy],
        "noisy images flagged": noisy,
        "attacked images on which any example passes": np.isin(attacked, np.concatenate(passed)),
    }
    return {
        "methods": {"advguard": measure(cell_scores)},
        "success": {name: [len(seen), seen.attempts] for name, seen in found.items()},
        "accuracy": {"clean": float(right.mean()), "noisy": float(right_noisy.mean())},
        "shipped_threshold": {name: asdict(share_of(flags)) for name, flags in shipped.items()},
    }


def baseline_results(experiment: Experiment, cells: Sequence[Cell]) -> dict[str, Any]:
    """STD, LID and Mahalanobis are fitted for each cell on the holdout, as in the papers: they know the attack."""
    benign, attacks, held_benign = experiment.benign("test"), usable(experiment, cells), experiment.benign("holdout")
    held = {cell.name: experiment.examples("holdout", cell) for cell in cells if cell.name in attacks}
    reference = experiment.reference
    labels = reference.labels

    wrapped = Guard.wrap(experiment.classifier, experiment.split("holdout")[:WRAP_IMAGES].pixels())
    methods = {"Guard.wrap": score_cells(scorer_of(wrapped), benign, attacks)}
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
            methods[method][name] = benign.scored(scorer(test_rows), seen, scorer(features(seen)))
            if (method, name, experiment.dataset) == ("Mahalanobis", "CW global", "cifar10"):  # the unseen-attack table
                rows = {
                    other: benign.scored(scorer(test_rows), found, scorer(features(found)))
                    for other, found in attacks.items()
                }
                methods["Mahalanobis, fitted on CW"] = rows

    for method, peer in peers.pytorch_ood(reference.layers[-1], labels).items():
        methods[method] = score_cells(lambda s, peer=peer: peer(s.logits, s.layers[-1]).numpy(), benign, attacks)  # type: ignore[misc]
    known = torch.cat([experiment.examples("holdout", cell).pixels for cell in paper_cells(experiment.dataset)])
    art = peers.fit_art(held_benign.pixels[: max(len(known), 2000)], known)
    methods["ART"] = score_cells(lambda seen: art(seen.pixels), benign, attacks)
    return {"methods": {method: measure(scores) for method, scores in methods.items()}}
