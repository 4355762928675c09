"""Objectives for an attacker who holds a whole guard: its classifier, its twin and its fusion head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.apgd import Objective
from builder.attacks.goal import margin
from builder.compute import Model
from sdk.backends.graphs import Parts
from sdk.scoring import energy

SAFETY = 1e-3  # backends differ by less than this, so a win by more holds on all of them
ENOUGH_LEAD = 12.0  # a confident classifier looks benign; beyond this the budget is better spent on the twin
FREE_MARGINS = (1.0, 4.0, 12.0, 30.0)
FREE_LEVELS = (-20.0, -8.0, 0.0, 20.0)
SHARPNESS = 2.0


@dataclass(frozen=True)
class WhiteBox:
    classifier: Model
    parts: Parts  # its twin and its fusion head
    threshold: float  # minus infinity makes every attack run to its end

    def twin(self, images: Tensor) -> Tensor:
        """The class scores of the trunk that is hardest to fool."""
        seen = self.parts.see(images)
        return seen[-1 if len(seen) > 2 else 0]

    def score(self, logits: Tensor, seen: Sequence[Tensor]) -> Tensor:
        """The guard's score. Its gradient is a soft maximum's, so that it lowers every test near the highest."""
        _, score, *tests = self.parts.judge(logits, seen)
        soft = (SHARPNESS * tests[0]).logsumexp(1) / SHARPNESS if tests else score
        return score.detach() + (soft - soft.detach())

    def twin_margin(self, targets: Tensor) -> Objective:
        def objective(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            value = margin(self.twin(images), targets[rows])
            return value, torch.zeros_like(value, dtype=torch.bool)

        return objective

    def free_logits(self, targets: Tensor) -> Objective:
        """Minus the score that an image would get if the attacker could also dictate the classifier's logits.

        It runs only the twin, and shows which images and targets are within reach.
        """

        def objective(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            seen = self.parts.see(images)
            chosen = F.one_hot(targets[rows], seen[0].shape[1])
            wishes = torch.cat([chosen * lead + level for lead in FREE_MARGINS for level in FREE_LEVELS])
            scores = self.score(wishes, [torch.cat([part] * (len(wishes) // len(images))) for part in seen])
            value = -scores.view(-1, len(images)).amin(0)
            return value, torch.zeros_like(value, dtype=torch.bool)

        return objective

    def penalised(self, labels: Tensor, targets: Tensor, weight: float) -> Objective:
        """The classifier's lead for the target, minus `weight` times the score."""
        return self._joint(labels, targets, lambda lead, score, *_: lead.clamp(max=ENOUGH_LEAD) - weight * score)

    def selective(self, labels: Tensor, targets: Tensor) -> Objective:
        """Selective PGD: each step follows only the constraint that is further from being met."""
        return self._joint(labels, targets, lambda lead, score, *_: torch.minimum(lead, self.threshold - score))

    def agreement(self, labels: Tensor, targets: Tensor) -> Objective:
        """Both networks to the same wrong class, at low twin energy, without any gradient of the fusion head."""

        def value(lead: Tensor, score: Tensor, twin_logits: Tensor, aims: Tensor) -> Tensor:
            return 0.1 * lead.clamp(max=ENOUGH_LEAD) + margin(twin_logits, aims) - 0.3 * energy(twin_logits).relu()

        return self._joint(labels, targets, value)

    def _joint(self, labels: Tensor, targets: Tensor, value: Callable[..., Tensor]) -> Objective:
        def objective(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            logits, seen, aims = self.classifier(images), self.parts.see(images), targets[rows]
            lead = margin(logits, aims)
            won = (margin(logits, labels[rows]) < -SAFETY) & (self.score(logits, seen) < self.threshold - SAFETY)
            # Until the target leads, the real score would pull the twin towards the true class.
            boost = F.one_hot(aims, logits.shape[1]) * torch.where(lead > 0, 0, 1 - lead).detach()[:, None]
            return value(lead, self.score(logits + boost, seen), seen[0], aims), won

        return objective
