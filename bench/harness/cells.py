"""The attacks of the detection benchmark. A cell is one attack in one region."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench.harness.data_sets import DATA_SETS, PHOTOGRAPHS
from builder.attacks import ATTACKS, Attack, Kind

EPS = 8 / 255
REGIONS = ("global", "R1", "R2", "R3")
SAR_ATTACKS = ("FGSM", "BIM", "CW", "DeepFool")
DISGUISED = ("PGD", "smooth PGD", "PGD under noise", "faint PGD under noise", "PGD through JPEG", "PGD, then JPEG")


@dataclass(frozen=True)
class Cell:
    attack_name: str
    region: str = "global"
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # where they differ from the table's
    eps: float = EPS
    targeted: bool = False
    cheap: bool = False  # a few gradients an image, so it gets more images

    @property
    def kind(self) -> Kind:
        return ATTACKS[self.attack_name]

    @property
    def attack(self) -> Attack:
        return self.kind.at(self.eps, **self.settings)

    @property
    def name(self) -> str:
        return f"{self.attack_name}{f' {255 * self.eps:.0f}/255' * (self.eps != EPS)} {self.region}"


def region_mask(labels: Tensor | None, region: str) -> Tensor | None:
    """From SARBake labels (1 target, 2 shadow). R1: the box round both; R2: both; R3: the target."""
    if region == "global" or labels is None:
        return None
    if region != "R1":
        return labels > 0 if region == "R2" else labels == 1

    def between(line: Tensor, axis: int) -> Tensor:
        return (line.cumsum(axis) > 0) & (line.flip(axis).cumsum(axis).flip(axis) > 0)

    return between(torch.any(labels > 0, 3, True), 2) & between(torch.any(labels > 0, 2, True), 3)


def paper_cells(dataset: str) -> list[Cell]:
    """Each paper's attacks, with its settings. On photographs, the usual four at the usual budgets."""
    if dataset == "mstar":
        return [Cell(name, region, cheap=name in ("FGSM", "BIM")) for name in SAR_ATTACKS for region in REGIONS]
    if dataset in PHOTOGRAPHS:
        sized = [Cell(name, eps=size / 255, cheap=name == "FGSM") for name in ("FGSM", "PGD") for size in (1, 2, 4, 8)]
        return [*sized, Cell("CW"), Cell("DeepFool", settings={"rivals": 4})]
    return [
        Cell("FGSM", targeted=True, cheap=True),
        Cell("PGD", settings={"steps": 20}, targeted=True),
        Cell("CW", settings={"steps": 50, "searches": 2, "constant": 0.1}, targeted=True),
        Cell("JSMA", settings={"steps": 160}, targeted=True),
    ]


def other_cells(dataset: str) -> list[Cell]:
    """What the papers lack: disguises on photographs; elsewhere a patch and, on radar, JSMA and scatterers."""
    if dataset in PHOTOGRAPHS:
        return [Cell(name, eps=DATA_SETS[dataset].eps) for name in DISGUISED]
    return [Cell("patch"), *[Cell("JSMA"), Cell("scatterers", "R2")] * (dataset == "mstar")]


def size_cells(dataset: str) -> list[Cell]:
    """Budgets from 1/255 to 16/255, and the SAR paper's larger ones in R3."""
    cells = [Cell(name, eps=size / 255, cheap=name == "FGSM") for name in ("FGSM", "BIM") for size in (1, 2, 4, 16)]
    return cells + [Cell("FGSM", "R3", eps=size / 255, cheap=True) for size in (16, 32)] * (dataset == "mstar")
