"""Signs that an evaluation is fooling itself. Whatever a check wins is added to the ledger."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from pyautoattack.autopgd_base import APGDAttack
from torch import Tensor

from builder.attacks.adaptive import WhiteBox
from builder.evaluation.attackers import holds_bundle
from builder.evaluation.ledger import Arena, Ledger
from builder.evaluation.plan import Plan

BORDERLINE = 1 / 8  # of the closest images may turn on a longer attack: some always lie at the threshold
NONE_LEFT = "the attacker has won on every image"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None where there was nothing to test
    detail: str

    @property
    def outcome(self) -> str:
        return {True: "passed", False: "FAILED", None: "not run"}[self.passed]


def rises_with_budget(ledgers: Sequence[Ledger]) -> Check:
    """Before the wins of smaller budgets are carried up."""
    wins = [int(ledger.evaded.sum()) for ledger in ledgers]
    rising = all(one <= other for one, other in itertools.pairwise(wins))
    is_testable = len(wins) > 1 and any(wins)
    return Check(
        "Success rises with the budget", rising if is_testable else None, f"wins by budget: {', '.join(map(str, wins))}"
    )


def unbounded_always_wins(box: WhiteBox, arena: Arena, plan: Plan) -> Check:
    few = arena[: plan.check_images]
    ledger = Ledger(replace(few, goal=replace(few.goal, mask=None)), 1.0)
    holds_bundle(box, ledger, replace(plan, every_image=True))
    return Check(
        "An unbounded attacker always wins", bool(ledger.evaded.all()), f"{int(ledger.evaded.sum())} of {len(few)}"
    )


def never_weaker(ledger: Ledger, others: Sequence[Ledger]) -> Check:
    """Their examples are cut down to the budget, which is all that this attacker had."""
    gained = sum(ledger.absorb("a weaker attacker's example", other, bounded=True) for other in others)
    detail = f"the other attackers won {gained} images that its own attacks had not"
    return Check("The attacker who holds the bundle is the strongest", gained == 0 if others else None, detail)


def more_steps_stop_helping(box: WhiteBox, ledger: Ledger, plan: Plan, closest: Tensor) -> Check:
    name, before = "More steps stop helping", int(ledger.evaded.sum())
    if not len(closest):
        return Check(name, None, NONE_LEFT)
    holds_bundle(box, ledger, replace(plan, steps=2 * plan.steps, targets=1, weights=plan.weights[:1]), closest)
    gained = int(ledger.evaded.sum()) - before
    detail = f"twice the steps won {gained} more of the {len(closest)} closest images"
    return Check(name, gained <= BORDERLINE * len(closest), detail)


def autoattack_finds_no_more(box: WhiteBox, ledger: Ledger, steps: int, rows: Tensor) -> Check:
    """pyautoattack's APGD, on logits that are misclassified exactly where the guard is evaded."""
    name, gained = "pyautoattack finds no more", 0
    if not len(rows):
        return Check(name, None, NONE_LEFT)
    for row in rows[:, None]:  # one image at a time, as the library knows no masks
        one = ledger.arena[row]

        def guarded_logits(images: Tensor, one: Arena = one) -> Tensor:
            images = images if one.goal.mask is None else torch.where(one.goal.mask, images, one.images)
            logits, label = box.classifier(images), one.goal.labels[:, None]
            alarm = (
                logits.scatter(1, label, -torch.inf).amax(1) + box.score(logits, box.parts.see(images)) - box.threshold
            )
            return logits.scatter(1, label, torch.maximum(logits.gather(1, label), alarm[:, None]))

        attack = APGDAttack(guarded_logits, n_iter=steps, eps=ledger.eps, seed=0, device=one.images.device)
        gained += ledger.offer("pyautoattack", attack.perturb(one.images, one.goal.labels), row)
    detail = f"it won {gained} of the {len(rows)} closest images that our attacks had not"
    return Check(name, gained == 0, detail)
