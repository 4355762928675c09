"""Brings scores of any unit to one scale: how rare they are among benign images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from builder.learning import tuning
from builder.networks.fusion import FAR, Fusion

NARROWEST = 1e-2  # for a score that hardly varies, so that rounding errors stay small beside it


def tail_scaling(benign: np.ndarray) -> tuple[float, float]:
    """The scale and offset after which the tail starts at 0, and each further unit is e times rarer."""
    start = float(np.quantile(benign, 1 - tuning.TAIL))
    scale = 1 / max(float((benign[benign >= start] - start).mean()), NARROWEST)
    return scale, -scale * start


def share_out(fusion: Fusion, rows: Tensor, strangeness: Tensor, pretrained_trunks: int = 0) -> Fusion:
    """Scale the tests on benign images so that at any one threshold, each flags about its share of them.

    With pretrained trunks, the agreement test's share is split among its measures. Otherwise the margin has it all.
    """
    if cuts := tuning.CUTS.get(pretrained_trunks):
        fusion.cut_scales, fusion.cut_offsets = _shared(fusion.disagreements(rows), cuts)
    shares = tuning.PAIR_SHARES if pretrained_trunks == 2 else tuning.SHARES
    fusion.scales, fusion.offsets = _shared(fusion.tests(rows, strangeness), shares)
    return fusion


def _shared(scores: Tensor, shares: Sequence[float]) -> tuple[Tensor, Tensor]:
    scales, offsets = torch.tensor([tail_scaling(column.numpy()) for column in scores.T]).T
    return scales.contiguous(), offsets + torch.tensor(
        [math.log(share / tuning.TAIL) if share else -FAR for share in shares]
    )
