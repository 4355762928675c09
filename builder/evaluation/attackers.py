"""The four attackers. Each fills one ledger per budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from builder.attacks import ATTACKS, Kind, run_attack
from builder.attacks.adaptive import WhiteBox
from builder.attacks.apgd import Objective, apgd
from builder.attacks.square import square
from builder.attacks.table import BEYOND, CUT, DISGUISED
from builder.compute import Model, in_mixed_precision, predict
from builder.evaluation.ledger import Arena, Ledger
from builder.evaluation.plan import Plan
from builder.progress import track

CANDIDATE_TARGETS = 9
RANKING_STEPS = 10
REFINING_STRIDE = 0.5  # of the budget: joint attacks start from a point that already suits the twin
REACH = 1.0  # in score


class Lead(NamedTuple):
    """For each image: a wrong class, a starting point that suits the twin, and its score with dictated logits."""

    targets: Tensor
    starts: Tensor
    bound: Tensor


def knows_classifier(classifier: Model, ledgers: Sequence[Ledger], beyond: Ledger) -> None:
    """Every attack of the table. Those with limits of their own go into `beyond`."""
    arena, quick = beyond.arena, in_mixed_precision(classifier)

    def run(kind: Kind, eps: float) -> Tensor:
        guide = None if kind.reach == CUT else quick
        return run_attack(kind.at(eps), classifier, arena.images, arena.goal, guide)[0]

    for kind in track([kind for kind in ATTACKS.values() if kind.suits(arena.images)], "Attacker with the classifier"):
        once = run(kind, 1) if kind.reach in (CUT, BEYOND) else None
        for ledger in [beyond] if kind.reach == BEYOND else ledgers:
            ledger.offer(kind.name, run(kind, ledger.eps) if once is None else once, bounded=kind.reach != DISGUISED)


def has_own_twin(surrogate: WhiteBox, ledger: Ledger, plan: Plan) -> None:
    """With no feedback from the real guard, the attacker pushes their own as far as it goes."""
    arena = ledger.arena
    target, start, _ = _scout(surrogate, arena, ledger.eps, plan.transfer_steps, 1)[0]
    ledger.offer("transfer from an own twin", start)
    objective = surrogate.penalised(arena.goal.labels, target, max(plan.weights))
    ledger.offer("transfer from an own twin", _refine(objective, arena, ledger.eps, plan.transfer_steps, start))


def only_queries(ledger: Ledger, queries: int) -> None:
    """The attacker reads the whole verdict: first the logits, to turn the label, and then the score."""
    arena = ledger.arena

    def objective(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        verdict = arena.check(images)
        lead = arena.goal[rows].lead(verdict.logits)
        return torch.where(lead > 0, 1000 - verdict.score, lead), (lead > 0) & ~verdict.flagged

    ledger.offer("Square", square(objective, arena.images, arena.goal, eps=ledger.eps, queries=queries))


def holds_bundle(box: WhiteBox, ledger: Ledger, plan: Plan, rows: Tensor | None = None) -> Lead:
    """Attacks `rows` (default: all), and returns their most promising leads."""
    rows = ledger.open_rows() if rows is None else rows
    leads = _scout(box, ledger.arena[rows], ledger.eps, plan.steps, plan.targets)
    for rank, (targets, starts, bound) in enumerate(leads):
        ledger.offer("twin alone", starts, rows)
        objectives: dict[str, Callable[[Tensor, Tensor], Objective]] = {
            f"penalty {weight:g}": partial(box.penalised, weight=weight)
            for weight in plan.weights[: 1 if rank else None]
        }
        objectives |= {} if rank else {"agreement": box.agreement, "selective": box.selective}
        for index, (name, make) in enumerate(objectives.items()):
            # The first attack also covers a margin of images that look out of reach, in case they are not.
            in_reach = bound <= box.threshold + (torch.inf if plan.every_image else REACH * (index == rank == 0))
            if (todo := in_reach & ~ledger.evaded[rows]).any():
                part = ledger.arena[rows[todo]]
                found = _refine(make(part.goal.labels, targets[todo]), part, ledger.eps, plan.steps, starts[todo])
                ledger.offer(name, found, rows[todo])
    return leads[0]


def aims_at_other_thresholds(box: WhiteBox, ledger: Ledger, plan: Plan, lead: Lead, cuts: Sequence[float]) -> None:
    """The holder's attacks stop at the bundle's threshold, and skip what cannot pass it. This one serves all `cuts`."""
    rows = ((lead.bound <= max(cuts)) & (ledger.scores > min(cuts))).nonzero()[:, 0]
    if len(rows):
        part, lowest = ledger.arena[rows], replace(box, threshold=min(cuts))
        objective = lowest.penalised(part.goal.labels, lead.targets[rows], max(plan.weights))
        found = _refine(objective, part, ledger.eps, plan.transfer_steps, lead.starts[rows])
        ledger.offer("aimed at other thresholds", found, rows)


def _scout(box: WhiteBox, arena: Arena, eps: float, steps: int, count: int) -> list[Lead]:
    """Attack the twin alone, for each image's `count` most promising wrong classes, best first."""
    climb = partial(apgd, images=arena.images, goal=arena.goal, eps=eps)
    others = predict(box.twin, arena.images).scatter(1, arena.goal.labels[:, None], -torch.inf)
    candidates = others.topk(min(CANDIDATE_TARGETS, others.shape[1] - 1)).indices
    reached = torch.stack([climb(box.twin_margin(c), steps=RANKING_STEPS, stride=1)[1] for c in candidates.T], 1)
    targets = candidates.gather(1, reached.topk(min(count, reached.shape[1])).indices).T
    starts, values = map(torch.stack, zip(*(climb(box.free_logits(t), steps=steps) for t in targets), strict=True))
    rows = torch.arange(len(arena), device=values.device)
    return [Lead(targets[i, rows], starts[i, rows], -values[i, rows]) for i in values.argsort(0, descending=True)]


def _refine(objective: Objective, arena: Arena, eps: float, steps: int, start: Tensor) -> Tensor:
    return apgd(objective, arena.images, arena.goal, eps=eps, steps=steps, start=start, stride=REFINING_STRIDE)[0]
