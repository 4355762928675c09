"""Batched attacks on a classifier. Each takes a `Goal`, so each can be masked, targeted or untargeted."""

from builder.attacks.carlini_wagner import carlini_wagner
from builder.attacks.deepfool import deepfool
from builder.attacks.goal import Attack, Goal, other_classes, run_attack
from builder.attacks.gradient_sign import bim, fgsm, patch, pgd
from builder.attacks.jsma import jsma
from builder.attacks.table import ATTACKS, PAPER_WEIGHT, Kind

__all__ = [
    "ATTACKS",
    "PAPER_WEIGHT",
    "Attack",
    "Goal",
    "Kind",
    "bim",
    "carlini_wagner",
    "deepfool",
    "fgsm",
    "jsma",
    "other_classes",
    "patch",
    "pgd",
    "run_attack",
]
