"""The referee: every attacker's candidates are judged here, by `Guard.check`, as they would be saved."""

from dataclasses import dataclass

import torch
from torch import Tensor

from builder.attacks import Goal
from builder.judging import check_unit
from sdk import Guard, Verdict


@dataclass(frozen=True)
class Arena:
    """The guard, and test images that it labels correctly and does not flag."""

    guard: Guard
    images: Tensor
    goal: Goal

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> "Arena":
        return Arena(self.guard, self.images[rows], self.goal[rows])

    def check(self, images: Tensor) -> Verdict:
        return check_unit(self.guard, images)


class Ledger:
    """For each image, the lowest-scoring candidate with a wrong label that any attack has offered."""

    def __init__(self, arena: Arena, eps: float) -> None:
        self.arena, self.eps = arena, arena.goal.budget(eps)
        self.examples = arena.images.clone()
        self.scores = arena.images.new_full((len(arena),), torch.inf)
        self.fooled = torch.zeros_like(self.scores, dtype=torch.bool)
        self.wins: dict[str, int] = {}  # by the attack that first won
        self.tried: dict[str, Tensor] = {}  # by attack, 2 x N: where it fooled the classifier, and where it also passed

    @property
    def evaded(self) -> Tensor:
        return self.fooled & (self.scores <= self.arena.guard.threshold)

    def open_rows(self) -> Tensor:
        return (~self.evaded).nonzero()[:, 0]

    def offer(self, attack: str, candidates: Tensor, rows: Tensor | None = None, bounded: bool = True) -> int:
        """Returns the number of new wins.

        Candidates are first forced into the mask, the bit depth and, if `bounded`, the budget.
        """
        rows = torch.arange(len(candidates), device=candidates.device) if rows is None else rows
        part, before = self.arena[rows], int(self.evaded.sum())
        inside = part.goal.ball(part.images, self.eps if bounded else 1).project(candidates.detach())
        verdict = part.check(saved := part.goal.render(part.images, inside))
        wrong = verdict.label != part.goal.labels
        fooled, passed = self.tried.setdefault(attack, self.fooled.new_zeros(2, len(self.arena)))
        fooled[rows[wrong]] = passed[rows[wrong & ~verdict.flagged]] = True
        better = wrong & (verdict.score < self.scores[rows])
        self.examples[rows[better]], self.scores[rows[better]] = saved[better], verdict.score[better]
        self.fooled[rows[better]] = True
        if gained := int(self.evaded.sum()) - before:
            self.wins[attack] = self.wins.get(attack, 0) + gained
        return gained

    def absorb(self, source: str, other: "Ledger", bounded: bool = False) -> int:
        shared = min(len(self.scores), len(other.scores))
        rows = (other.scores[:shared] < self.scores[:shared]).nonzero()[:, 0]
        return self.offer(source, other.examples[rows], rows, bounded)
