"""Whether `precision="auto"` gives fp32's labels and flags: on clean, corrupted, attacked and unfamiliar images."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from bench.harness.cells import other_cells, paper_cells
from bench.harness.experiment import Experiment, to_bytes
from builder.compute import seeded
from builder.evaluation import UNFAMILIAR, corruptions
from builder.statistics import share, share_of
from sdk import Guard

IMAGES_PER_ATTACK = 2


def precision_results(experiment: Experiment) -> dict[str, Any]:
    auto, test = experiment.guard, experiment.split("test")[: experiment.benign_count]
    assert auto.bundle is not None
    exact = Guard.load(auto.bundle.folder, auto.device, precision="fp32", threads=torch.get_num_threads())
    few = test[: IMAGES_PER_ATTACK * experiment.images].images().clamp(0, 1)
    changes = [change for name, change in corruptions(experiment.data.eps).items() if name != "None"]
    cells = paper_cells(experiment.dataset) + other_cells(experiment.dataset)

    def compared(pixels: Tensor) -> dict[str, Any]:
        before = auto.reruns[0]
        found, expected = (guard.check(pixels, channels_last=False) for guard in (auto, exact))
        return {
            "Same label": asdict(share_of(found.label == expected.label)),
            "Same flag": asdict(share_of(found.flagged == expected.flagged)),
            f"Run again after {auto.first_pass}": asdict(share(auto.reruns[0] - before, len(pixels))),
        }

    with seeded(0):
        sets = {
            "Clean": torch.from_numpy(test.pixels()),
            "Corrupted": torch.cat([to_bytes(change(few).clamp(0, 1)) for change in changes]),
            "Attacked": torch.cat([experiment.examples("test", cell).pixels for cell in cells]),
            "Unfamiliar": torch.cat([to_bytes(make(few)) for make in UNFAMILIAR.values()]),
        }
    return {"rows": {name: compared(pixels) for name, pixels in sets.items()}}
