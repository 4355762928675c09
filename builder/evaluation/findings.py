"""What an evaluation found."""

from dataclasses import dataclass, field
from typing import Any

from builder.evaluation.checks import Check
from builder.statistics import Share

UNGUARDED = "unguarded"
ATTACKERS = {
    "classifier": "Knows the classifier only",
    "no_key": "Knows the method and data, not the key",
    "queries": "Can only query the guard",
    "bundle": "Holds the whole bundle",
}
TITLES = {UNGUARDED: "No guard at all", **ATTACKERS}


@dataclass(frozen=True)
class Outcome:
    """Of one attack on the classifier alone."""

    fooled: Share  # of the attacked images
    caught: Share  # of those that it fooled


@dataclass
class Findings:
    """Everything here goes into report.json."""

    budgets: list[float]
    headline_budget: float
    masked: bool
    model_labelled: bool
    threshold: float
    promised_false_alarm_rate: float
    false_alarms_of: str
    effort: dict[str, Any]
    accuracy: Share
    false_alarms: Share  # of all clean images
    right_answers_lost: Share
    accuracy_of_passed: Share
    false_alarms_by_class: dict[str, Share]
    false_alarms_under: dict[str, Share] = field(default_factory=dict)
    right_answers_lost_under: dict[str, Share] = field(default_factory=dict)
    errors_under: dict[str, Share] = field(default_factory=dict)
    unfamiliar_flagged: dict[str, Share] = field(default_factory=dict)
    evasion: dict[str, list[Share]] = field(default_factory=dict)  # by attacker, one per budget
    evasion_by_papers_attacks: list[Share] = field(default_factory=list)  # of the attacker with the classifier
    # The rest is at the headline budget.
    evasion_by_any_attack: Share | None = None  # of the attacker with the classifier, also beyond the budget
    within_budget: dict[str, Outcome] = field(default_factory=dict)
    beyond_budget: dict[str, Outcome] = field(default_factory=dict)
    wins_by_attack: dict[str, dict[str, int]] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)  # of false alarms, that the calibration can promise
    evasion_by_rate: dict[str, list[Share]] = field(default_factory=dict)
    evasion_counting_all: dict[str, Share] = field(default_factory=dict)  # had the promise been of all images
    checks: list[Check] = field(default_factory=list)

    def headline(self, attacker: str) -> Share:
        return self.evasion[attacker][self.budgets.index(self.headline_budget)]

    @property
    def promised(self) -> Share | None:
        """The share that the promise is about. Without labels, wrong answers cannot be told from right ones."""
        if self.false_alarms_of == "all":
            return self.false_alarms
        return None if self.model_labelled else self.right_answers_lost

    def __str__(self) -> str:
        lines = [
            f"Right answers lost: {self.right_answers_lost.counted}",
            f"Clean images flagged: {self.false_alarms.counted}",
            f"Accuracy: {self.accuracy}; of what passes: {self.accuracy_of_passed}",
            f"The attacker wins, at {255 * self.headline_budget:.3g}/255:",
        ]
        lines += [
            f"  {title:<40} {self.headline(name).counted}"
            for name, title in TITLES.items()
            if self.headline(name).total
        ]
        lines += ["Caught, of attacks beyond that budget:"] * bool(self.beyond_budget)
        lines += [f"  {name:<40} {outcome.caught.counted}" for name, outcome in self.beyond_budget.items()]
        lines += [f"{check.outcome:<8}{check.name}: {check.detail}" for check in self.checks]
        return "\n".join(lines)
