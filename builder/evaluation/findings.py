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


@dataclass
class Findings:
    """Everything here goes into report.json."""

    budgets: list[float]
    headline_budget: float
    masked: bool
    model_labelled: bool
    threshold: float
    promised_false_alarm_rate: float
    effort: dict[str, Any]
    accuracy: Share
    false_alarms: Share
    false_alarms_by_class: dict[str, Share]
    false_alarms_under: dict[str, Share] = field(default_factory=dict)
    errors_under: dict[str, Share] = field(default_factory=dict)
    evasion: dict[str, list[Share]] = field(default_factory=dict)  # by attacker, one per budget
    wins_by_attack: dict[str, dict[str, int]] = field(default_factory=dict)  # at the headline budget
    checks: list[Check] = field(default_factory=list)

    def headline(self, attacker: str) -> Share:
        return self.evasion[attacker][self.budgets.index(self.headline_budget)]

    def __str__(self) -> str:
        lines = [
            f"Clean images flagged: {self.false_alarms}",
            f"The attacker wins, at {255 * self.headline_budget:.3g}/255:",
        ]
        lines += [
            f"  {title:<40} {self.headline(name)} of {self.headline(name).total}" for name, title in TITLES.items()
        ]
        lines += [f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}" for check in self.checks]
        return "\n".join(lines)
