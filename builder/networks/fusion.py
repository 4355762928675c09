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
FEATURES |= {"divergence": 1, "hardened margin": -1}  # these two serve pretrained twins only
DISAGREEMENTS = ("twin margin", "divergence", "hardened margin")
MARGIN_FLOOR = 0.05  # keeps the logarithm of a tie finite
FAR = 1e4  # beyond any logit


def features(logits: Tensor, twin_logits: Tensor, hardened: Tensor | None = None) -> Tensor:
    """One column for each of FEATURES. None depends on which class is which, unless two tie.

    `hardened` holds the class scores of a second trunk. Without one, its margin is 0.
    """
    class_count = int(logits.shape[1])
    top = logits.topk(min(3, class_count), 1).values
    # Of equal top logits the first is the label. Runtimes break ties differently, so none is left to them.
    ranks = (logits >= top[:, :1]) * torch.ones_like(logits).cumsum(1).neg().add(class_count + 1)
    is_label = ranks >= ranks.amax(1, keepdim=True)

    def margin(scores: Tensor) -> Tensor:
        return scores.masked_fill(~is_label, -FAR).amax(1) - scores.masked_fill(is_label, -FAR).amax(1)

    columns = [
        margin(twin_logits),
        energy(twin_logits),
        (top[:, 0] - top[:, 1] + MARGIN_FLOOR).log(),
        (top[:, 0] - top[:, -1] + MARGIN_FLOOR).log(),
        energy(logits),
        divergence(logits, twin_logits),
        torch.zeros_like(top[:, 0]) if hardened is None else margin(hardened),
    ]
    return torch.stack(columns, 1)


def divergence(logits: Tensor, twin_logits: Tensor) -> Tensor:
    """Kullback and Leibler's: how firmly the classifier rules out what the twin sees.

    It is small where the two choose between near neighbours, and large where an attack has pushed a class down.
    """
    own, twins = (values + energy(values)[:, None] for values in (logits, twin_logits))
    return (twins.exp() * (twins - own)).sum(1)


class Fusion(nn.Module):
    """The score is the largest of the tests' scores, so an image must pass all three."""

    scales: Tensor
    offsets: Tensor
    cut_scales: Tensor
    cut_offsets: Tensor

    def __init__(self, experts: Sequence[np.ndarray]) -> None:
        """Each expert of the texture test is one weight per feature, then a bias."""
        super().__init__()
        table = torch.tensor(np.stack(experts), dtype=torch.float32)
        self.experts = nn.Linear(len(FEATURES), len(experts)).requires_grad_(False)
        self.experts.weight.data, self.experts.bias.data = table[:, :-1].contiguous(), table[:, -1].contiguous()
        self.register_buffer("scales", torch.ones(len(TESTS)))
        self.register_buffer("offsets", torch.zeros(len(TESTS)))
        self.register_buffer("cut_scales", torch.tensor([1.0, 0.0, 0.0]))  # at first, only the twin's margin counts
        self.register_buffer("cut_offsets", torch.tensor([0.0, -FAR, -FAR]))
        self.training = False

    def forward(
        self, logits: Tensor, twin_logits: Tensor, strangeness: Tensor, *hardened: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Tracing orders a part's inputs, and the outputs that feed them, by their first use.
        logits, twin_logits, strangeness, *others = (x.clone() for x in (logits, twin_logits, strangeness, *hardened))
        tests = self.tests(features(logits, twin_logits, *others), strangeness)
        return tests.amax(1), tests

    def tests(self, rows: Tensor, strangeness: Tensor) -> Tensor:
        """N x 3, in the order of TESTS."""
        disagreement = (self.disagreements(rows) * self.cut_scales + self.cut_offsets).amax(1)
        return torch.stack([disagreement, self.texture(rows), strangeness], 1) * self.scales + self.offsets

    def disagreements(self, rows: Tensor) -> Tensor:
        """The measures of the agreement test, each of which has its own cut."""
        return torch.stack([FEATURES[name] * rows[:, list(FEATURES).index(name)] for name in DISAGREEMENTS], 1)

    def texture(self, rows: Tensor) -> Tensor:
        """A soft OR of linear experts, each giving the log-odds of one kind of attack."""
        return -energy(self.experts(rows))
