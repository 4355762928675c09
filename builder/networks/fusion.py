"""The fusion head: one score from both networks' logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sdk.scoring import energy

# Each feature's name, and the sign that its weight must have (0 for either). With these signs, no image scores
# lower because the twin agrees less or sees more perturbation.
FEATURES = {"twin margin": -1, "cross-entropy": 1, "twin energy": 1, "margin": 0, "third margin": 0, "energy": 0}
MARGIN_FLOOR = 0.05


def features(logits: Tensor, twin_logits: Tensor) -> Tensor:
    """N x 6, in the order of FEATURES. None depends on which class is which."""
    top, ranked = logits.topk(min(3, int(logits.shape[1])), 1)
    label = ranked[:, :1]
    twin_energy = energy(twin_logits)
    twin_top, twin_ranked = twin_logits.topk(2, 1)
    best_other = torch.where(twin_ranked[:, 0] == label[:, 0], twin_top[:, 1], twin_top[:, 0])
    columns = [
        twin_logits.gather(1, label)[:, 0] - best_other,
        -(logits.softmax(1) * twin_logits).sum(1) - twin_energy,
        twin_energy,
        (top[:, 0] - top[:, 1] + MARGIN_FLOOR).log(),
        (top[:, 0] - top[:, -1] + MARGIN_FLOOR).log(),
        energy(logits),
    ]
    return torch.stack(columns, 1)


class Fusion(nn.Module):
    """A soft OR of linear experts, each giving the log-odds of one kind of attack. An attacker must pass all."""

    def __init__(self, experts: Sequence[np.ndarray]) -> None:
        """Each expert is one weight per feature, then a bias."""
        super().__init__()
        table = torch.tensor(np.stack(experts), dtype=torch.float32)
        self.experts = nn.Linear(len(FEATURES), len(experts)).requires_grad_(False)
        self.experts.weight.data, self.experts.bias.data = table[:, :-1].contiguous(), table[:, -1].contiguous()

    def forward(self, logits: Tensor, twin_logits: Tensor) -> Tensor:
        return self.score(features(logits, twin_logits))

    def score(self, rows: Tensor) -> Tensor:
        return -energy(self.experts(rows))
