from types import SimpleNamespace

import numpy as np
import pytest

from sdk import Monitor, calibration

CALIBRATION = np.sort(np.random.default_rng(0).normal(size=400))


def guard_with(calibrated):
    return SimpleNamespace(calibration=calibrated, threshold=calibrated.threshold)


GUARD = guard_with(calibration.Calibration(CALIBRATION, 0.05))


def feed(monitor, count, shift=0.0, seed=1):
    return show(monitor, np.random.default_rng(seed).normal(shift, size=count))


def show(monitor, scores, guard=GUARD):
    return monitor.update(SimpleNamespace(score=scores, flagged=scores > guard.threshold))


def test_false_alerts_stay_under_the_stated_rate():
    monitor = Monitor(GUARD, images_per_false_alert=1000)
    feed(monitor, 100_000)
    assert max(monitor.alerts.values()) <= 100
    assert 0.01 < monitor.flag_rate <= 0.05
    assert feed(Monitor(GUARD), 100_000) == []


def test_at_the_very_limit_of_the_promise_false_alerts_come_but_no_more_than_stated():
    guard = guard_with(calibration.Calibration(np.linspace(0, 1, 50_000), 0.05))
    monitor = Monitor(guard, images_per_false_alert=20)
    show(monitor, np.random.default_rng(0).random(100_000), guard)
    assert all(20 < count <= 100_000 / 20 for count in monitor.alerts.values())
    rarer = Monitor(guard, images_per_false_alert=2000)
    show(rarer, np.random.default_rng(0).random(100_000), guard)
    assert sum(rarer.alerts.values()) < sum(monitor.alerts.values()) / 30


def test_flagged_wrong_answers_raise_no_alert_and_attacks_still_do():
    def stream(count, seed):
        random = np.random.default_rng(seed)
        is_wrong = random.random(count) < 0.2
        return random.normal(8.0 * is_wrong), is_wrong

    scores, is_wrong = stream(500, 0)
    guard = guard_with(calibration.Calibration(scores, 0.05, scores[~is_wrong], "correct"))
    monitor = Monitor(guard)
    assert show(monitor, stream(50_000, 1)[0], guard) == [] and monitor.flag_rate > 0.2
    assert show(monitor, np.full(30, 4.0), guard)[0].kind == "burst"


@pytest.mark.parametrize(("shift", "kind", "within"), [(6.0, "burst", 10), (0.6, "drift", 600)])
def test_bursts_and_drift_are_told_apart(shift, kind, within):
    monitor = Monitor(GUARD)
    assert feed(monitor, 2000) == []
    first = feed(monitor, 2000, shift, seed=2)[0]
    assert first.kind == kind and first.at_image <= 2000 + within


def test_it_takes_real_verdicts(guard, pixels):
    monitor, verdict = Monitor(guard), guard.check(pixels)
    assert monitor.update(verdict) == []
    assert (monitor.images, monitor.flagged) == (len(pixels), verdict.flagged.sum())
    assert monitor.update(guard.check(np.full((10, 16, 16), np.nan)))[0].kind == "burst"
