"""The attacks of the detection benchmark. A cell is one attack in one region."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from builder import attacks

EPS = 8 / 255
REGIONS = ("global", "R1", "R2", "R3")


@dataclass(frozen=True)
class Cell:
    attack_name: str
    family: str
    attack: attacks.Attack
    region: str = "global"
    targeted: bool = False
    cheap: bool = False  # a few gradients an image, so it gets more images

    @property
    def name(self) -> str:
        return f"{self.attack_name} {self.region}"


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
    """Each paper's attacks, with its settings."""
    if dataset == "mstar":
        return [
            Cell(name, family, attack, region, cheap=family == "dense")
            for name, family, attack in (
                ("FGSM", "dense", partial(attacks.fgsm, eps=EPS)),
                ("BIM", "dense", partial(attacks.bim, eps=EPS, steps=4)),
                ("CW", "minimal", partial(attacks.carlini_wagner, steps=30)),
                ("DeepFool", "minimal", partial(attacks.deepfool, steps=30)),
            )
            for region in REGIONS
        ]
    return [
        Cell("FGSM", "dense", partial(attacks.fgsm, eps=EPS), targeted=True, cheap=True),
        Cell("PGD", "dense", partial(attacks.pgd, eps=EPS, steps=20), targeted=True),
        Cell("CW", "minimal", partial(attacks.carlini_wagner, steps=50, searches=2, constant=0.1), targeted=True),
        Cell("JSMA", "sparse", attacks.jsma, targeted=True),
    ]


def family_cells(dataset: str) -> list[Cell]:
    """The paper's cells, and one more for each family that they lack."""
    patch = Cell("Patch", "patch", partial(attacks.patch, steps=10))
    sparse = Cell("JSMA", "sparse", partial(attacks.jsma, steps=24))
    return [*paper_cells(dataset), *[sparse] * (dataset == "mstar"), patch]


def size_cells(dataset: str) -> list[Cell]:
    """Budgets from 1/255 to 16/255, and the SAR paper's larger ones in R3."""
    cells = [
        Cell(f"{name} {size}/255", "dense", partial(attack, eps=size / 255), cheap=name == "FGSM")
        for name, attack in (("FGSM", attacks.fgsm), ("BIM", attacks.bim))
        for size in (1, 2, 4, 16)
    ]
    in_target = [Cell(f"FGSM {s}/255", "dense", partial(attacks.fgsm, eps=s / 255), "R3", cheap=True) for s in (16, 32)]
    return cells + in_target * (dataset == "mstar")
