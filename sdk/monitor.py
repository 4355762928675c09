"""Watches a guard's verdicts for more alarms than clean images would raise."""

import math
import threading
from dataclasses import dataclass

from sdk import calibration
from sdk.errors import GuardError
from sdk.guard import Guard
from sdk.verdict import Verdict

DRIFT_TAIL = 0.25  # the drift test watches this share of clean images, those with the smallest p-values


@dataclass(frozen=True)
class Alert:
    kind: str  # "burst": most recent images are flagged; "drift": small p-values have become more common
    at_image: int  # how many images the monitor had seen


@dataclass
class _Cusum:
    """Page's test that scores exceed `cut` at the rate `suspected` rather than at most `promised`."""

    kind: str
    cut: float
    promised: float
    suspected: float
    evidence: float = 0.0

    def add(self, score: float) -> float:
        high = score > self.cut
        ratio = self.suspected / self.promised if high else (1 - self.suspected) / (1 - self.promised)
        self.evidence = max(0.0, self.evidence + math.log(ratio))
        return self.evidence


class Monitor:
    """Counts verdicts and runs sequential tests on them, in constant memory. Safe under threads.

    On independent clean images like the holdout, and while the calibration's promises hold, each kind of alert
    comes on average at most once in `images_per_false_alert` images.
    """

    def __init__(self, guard: Guard, images_per_false_alert: float = 1e6) -> None:
        if not images_per_false_alert > 1:
            raise GuardError("images_per_false_alert must be more than 1.")
        rate = guard.calibration.flag_rate  # a stream has no labels, so its wrong answers count too
        tail = max(DRIFT_TAIL, rate)
        tail_cut = calibration.threshold(guard.calibration.scores, tail)
        self._tests = [
            _Cusum("burst", guard.threshold, rate, (2 + rate) / 3),
            _Cusum("drift", tail_cut, tail, tail + (1 - tail) / 6),
            _Cusum("drift", guard.threshold, rate, 2 * rate / (1 + rate)),
        ]
        self._limit = math.log(2 * images_per_false_alert)  # two tests share the drift alert
        self._lock = threading.Lock()
        self.images = self.flagged = 0
        self.alerts = {"burst": 0, "drift": 0}

    @property
    def flag_rate(self) -> float:
        return self.flagged / self.images if self.images else 0.0

    def update(self, verdict: Verdict) -> list[Alert]:
        """Take in one verdict and return the alerts it raises. After an alert, every test starts afresh."""
        raised = []
        scores, flagged = verdict.score.tolist(), int(verdict.flagged.sum())
        with self._lock:
            self.flagged += flagged
            for score in scores:
                self.images += 1
                if fired := [test.kind for test in self._tests if test.add(score) > self._limit]:
                    raised.append(Alert(fired[0], self.images))
                    self.alerts[fired[0]] += 1
                    for test in self._tests:
                        test.evidence = 0.0
        return raised

    def __repr__(self) -> str:
        return f"Monitor({self.flagged} of {self.images} flagged, alerts {self.alerts})"
