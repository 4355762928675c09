"""Images that belong to no class: the familiarity test and the whole guard, beside pytorch-ood."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench import peers
from bench.harness.experiment import Experiment, Seen, score_cells, to_bytes
from bench.harness.metrics import measure
from builder.compute import seeded
from builder.evaluation import UNFAMILIAR
from builder.images import decode, open_source
from builder.statistics import share_of
from sdk import Verdict

IMAGES = 200  # of each kind


def unfamiliar_results(experiment: Experiment, others: Sequence[Path]) -> dict[str, Any]:
    """`others` are data sets of other things, which are resized to the classifier's input."""
    guard, benign, test = experiment.guard, experiment.benign("test"), experiment.split("test")[:IMAGES]
    with seeded(0):
        sets = {name: to_bytes(make(test.images())) for name, make in UNFAMILIAR.items()}
    sets |= {"/".join(path.with_suffix("").parts[-2:]): _resized(path, experiment) for path in others}
    found = {name: experiment.observe(pixels, np.arange(len(pixels)) % len(test)) for name, pixels in sets.items()}

    def verdict(seen: Seen) -> Verdict:
        return guard.check(seen.pixels.numpy(), logits=seen.logits.numpy())

    scorers = {
        "advguard": lambda seen: verdict(seen).score,
        "its familiarity test": lambda seen: verdict(seen).tests[:, 2],
    }
    for name, peer in peers.pytorch_ood(experiment.reference.layers[-1], experiment.reference.labels).items():
        scorers[name] = lambda seen, peer=peer: peer(seen.logits, seen.layers[-1]).numpy()  # type: ignore[misc]
    return {
        "methods": {name: measure(score_cells(scorer, benign, found)) for name, scorer in scorers.items()},
        "shipped_threshold": {name: asdict(share_of(verdict(seen).flagged)) for name, seen in found.items()},
    }


def _resized(path: Path, experiment: Experiment) -> Tensor:
    source, contract = open_source(path), replace(experiment.guard.contract, fit="resize")
    rows = np.random.default_rng(0).permutation(len(source))[:IMAGES].tolist()
    return torch.from_numpy(decode(source, contract, torch.device("cpu"), rows=rows).pixels())
