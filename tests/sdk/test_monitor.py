from types import SimpleNamespace

import numpy as np
import pytest

from sdk import Monitor, calibration

CALIBRATION = np.sort(np.random.default_rng(0).normal(size=400))
GUARD = SimpleNamespace(
    false_alarm_rate=0.05, calibration_scores=CALIBRATION, threshold=calibration.threshold(CALIBRATION, 0.05)
)


def feed(monitor, count, shift=0.0, seed=1):
    scores = np.random.default_rng(seed).normal(shift, size=count)
    return monitor.update(SimpleNamespace(score=scores, flagged=scores > GUARD.threshold))


def test_false_alerts_stay_under_the_stated_rate():
    monitor = Monitor(GUARD, images_per_false_alert=1000)
    feed(monitor, 100_000)
    assert max(monitor.alerts.values()) <= 100
    assert 0.01 < monitor.flag_rate <= 0.05
    assert feed(Monitor(GUARD), 100_000) == []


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
