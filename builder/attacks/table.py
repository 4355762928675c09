"""Every attack on the classifier alone. `pack`, `evaluate`, the demo and the benchmarks all choose from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from builder.attacks.carlini_wagner import carlini_wagner
from builder.attacks.deepfool import deepfool
from builder.attacks.disguised import from_noise, smooth, then_jpeg, through_jpeg, under_noise
from builder.attacks.goal import Attack
from builder.attacks.gradient_sign import bim, fgsm, patch, pgd
from builder.attacks.jsma import jsma
from builder.attacks.scatterers import scatterers, suits_scatterers
from builder.attacks.sticker import sticker

PAPER_WEIGHT = 0.1  # the SAR paper's lambda, in FED and in its adaptive attacks

# How an attack relates to the budget.
WITHIN = "within"  # every pixel stays within it
CUT = "cut"  # it seeks the smallest change, which is then cut down to the budget
DISGUISED = "disguised"  # it stays within it, and then passes through noise or compression
BEYOND = "beyond"  # it has limits of its own


@dataclass(frozen=True)
class Kind:
    name: str
    function: Callable[..., Tensor]
    family: str
    reach: str = WITHIN
    settings: Mapping[str, Any] = field(default_factory=dict)
    brief: Mapping[str, Any] | None = None  # the cheaper settings at which `pack` tries it, if it does
    eps_share: float = 1
    in_papers: bool = False
    suits: Callable[[Tensor], bool] = field(default=lambda images: True, repr=False)

    def at(self, eps: float, **changes: Any) -> Attack:
        budget = {"eps": eps * self.eps_share} if self.reach in (WITHIN, DISGUISED) else {}
        return partial(self.function, **{**budget, **self.settings, **changes})


ATTACKS = {
    kind.name: kind
    for kind in (
        Kind("FGSM", fgsm, "dense", brief={}, in_papers=True),
        Kind("BIM", bim, "dense", brief={}, in_papers=True),
        Kind("weak BIM", bim, "dense", brief={}, eps_share=1 / 3),
        Kind("PGD", pgd, "dense", settings={"restarts": 3}, brief={"steps": 7, "restarts": 1}, in_papers=True),
        Kind("CW", carlini_wagner, "minimal", CUT, brief={"steps": 20}, in_papers=True),
        Kind("DeepFool", deepfool, "minimal", CUT, brief={"steps": 12, "rivals": 2}, in_papers=True),
        Kind("energy-aware FGSM", fgsm, "dense", settings={"energy_weight": PAPER_WEIGHT}, in_papers=True),
        Kind("energy-aware BIM", bim, "dense", settings={"energy_weight": PAPER_WEIGHT}, in_papers=True),
        Kind("smooth PGD", smooth, "dense", brief={"steps": 4}),
        Kind("PGD under noise", under_noise, "dense", DISGUISED, brief={"steps": 4}),
        Kind("faint PGD under noise", under_noise, "dense", DISGUISED, {"share": 0.5}),
        Kind("PGD through JPEG", through_jpeg, "dense", DISGUISED, brief={"steps": 4}),
        Kind("PGD, then JPEG", then_jpeg, "dense", DISGUISED),
        Kind("JSMA", jsma, "sparse", BEYOND, {"steps": 24}, brief={"steps": 8, "gamma": 0.02}),
        Kind("scatterers", scatterers, "sparse", BEYOND, brief={"count": 6, "steps": 0}, suits=suits_scatterers),
        Kind("patch", patch, "patch", BEYOND, brief={"steps": 5}),
        Kind("sticker", sticker, "patch", BEYOND),
        Kind("made from noise", from_noise, "dense", BEYOND),
    )
}
