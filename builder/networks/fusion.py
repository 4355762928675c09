"""The fusion head: the three tests, and one score from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sdk.scoring import energy
from sdk.verdict import TESTS

# Each feature's name, and the sign that its weight must have (0 for either). With these signs, no image scores
# lower because the twin agrees less or sees more perturbation.
FEATURES = {"twin margin": -1, "twin energy": 1, "margin": 0, "third margin": 0, "energy": 0}
MARGIN_FLOOR = 0.05  # keeps the logarithm of a tie finite
FAR = 1e4  # beyond any logit


def features(logits: Tensor, twin_logits: Tensor) -> Tensor:
    """N x 5, in the order of FEATURES. None depends on which class is which, unless two tie."""
    class_count = int(logits.shape[1])
    top = logits.topk(min(3, class_count), 1).values
    # Of equal top logits the first is the label. Runtimes break ties differently, so none is left to them.
    ranks = (logits >= top[:, :1]) * torch.ones_like(logits).cumsum(1).neg().add(class_count + 1)
    is_label = ranks >= ranks.amax(1, keepdim=True)
    columns = [
        twin_logits.masked_fill(~is_label, -FAR).amax(1) - twin_logits.masked_fill(is_label, -FAR).amax(1),
        energy(twin_logits),
        (top[:, 0] - top[:, 1] + MARGIN_FLOOR).log(),
        (top[:, 0] - top[:, -1] + MARGIN_FLOOR).log(),
        energy(logits),
    ]
    return torch.stack(columns, 1)


class Fusion(nn.Module):
    """The score is the largest of the tests' scores, so an image must pass all three."""

    scales: Tensor
    offsets: Tensor

    def __init__(self, experts: Sequence[np.ndarray]) -> None:
        """Each expert of the texture test is one weight per feature, then a bias."""
        super().__init__()
        table = torch.tensor(np.stack(experts), dtype=torch.float32)
        self.experts = nn.Linear(len(FEATURES), len(experts)).requires_grad_(False)
        self.experts.weight.data, self.experts.bias.data = table[:, :-1].contiguous(), table[:, -1].contiguous()
        self.register_buffer("scales", torch.ones(len(TESTS)))
        self.register_buffer("offsets", torch.zeros(len(TESTS)))
        self.training = False

    def forward(self, logits: Tensor, twin_logits: Tensor, strangeness: Tensor) -> tuple[Tensor, Tensor]:
        tests = self.tests(features(logits, twin_logits), strangeness)
        return tests.amax(1), tests

    def tests(self, rows: Tensor, strangeness: Tensor) -> Tensor:
        """N x 3, in the order of TESTS."""
        return torch.stack([-rows[:, 0], self.texture(rows), strangeness], 1) * self.scales + self.offsets

    def texture(self, rows: Tensor) -> Tensor:
        """A soft OR of linear experts, each giving the log-odds of one kind of attack."""
        return -energy(self.experts(rows))
