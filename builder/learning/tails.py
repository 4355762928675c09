"""Brings scores of any unit to one scale: how rare they are among benign images."""

import math

import numpy as np
import torch
from torch import Tensor

from builder.learning import tuning
from builder.networks.fusion import Fusion

NARROWEST = 1e-2  # for a score that hardly varies, so that rounding errors stay small beside it


def tail_scaling(benign: np.ndarray) -> tuple[float, float]:
    """The scale and offset after which the tail starts at 0, and each further unit is e times rarer."""
    start = float(np.quantile(benign, 1 - tuning.TAIL))
    scale = 1 / max(float((benign[benign >= start] - start).mean()), NARROWEST)
    return scale, -scale * start


def share_out(fusion: Fusion, rows: Tensor, strangeness: Tensor) -> Fusion:
    """Scale the tests on benign images so that at any one threshold, each flags about its share of them."""
    scales, offsets = torch.tensor([tail_scaling(test.numpy()) for test in fusion.tests(rows, strangeness).T]).T
    fusion.scales = scales.contiguous()
    fusion.offsets = offsets + torch.tensor([math.log(share / tuning.TAIL) for share in tuning.SHARES])
    return fusion
