"""The twin paper's own detector."""

from typing import Any

import numpy as np
import torch
from sklearn.svm import SVC
from torch import nn

from bench.harness.cells import paper_cells
from bench.harness.experiment import Experiment, Seen, usable
from bench.harness.metrics import measure
from bench.harness.twins import logits_of, twin_accuracy, varied_recipe
from bench.papers.baselines import fit_scorer


def twin_paper_results(experiment: Experiment, share: float) -> dict[str, Any]:
    """A keyed twin without hardening, and for each attack a detector on the two logit vectors."""
    cells, methods = paper_cells(experiment.dataset), {}
    attacks, test = usable(experiment, cells), experiment.benign("test")
    for transform in ("shuffle", "flip", "ffx"):
        twin = varied_recipe(experiment, share, transform=transform, harden=False, fed="none").twin()[0]

        def rows(seen: Seen, trunk: nn.Module = twin.trunk) -> np.ndarray:
            return torch.cat([seen.logits, logits_of(experiment, trunk, seen)], 1).numpy()

        held_benign, benign = rows(experiment.benign("holdout"))[::4], rows(test)
        scorers = {
            cell.name: fit_scorer(held_benign, rows(held), SVC(C=10, class_weight="balanced"))
            for cell in cells
            if cell.name in attacks and len(held := experiment.examples("holdout", cell))
        }
        on_cw = dict.fromkeys(scorers, scorers["CW global"])
        for label, chosen in ((transform, scorers), (f"{transform}, fitted on CW", on_cw)):
            scores = {
                name: test.scored(scorer(benign), attacks[name], scorer(rows(attacks[name])))
                for name, scorer in chosen.items()
            }
            methods[label] = measure(scores) | twin_accuracy(experiment, twin, attack=False)
    return {"methods": methods}
