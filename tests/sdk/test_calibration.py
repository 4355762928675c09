import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from sdk import Guard, GuardError, calibration


@pytest.mark.parametrize(("count", "rate"), [(59, 0.05), (388, 0.05), (1000, 0.01)])
def test_the_promise_holds_over_many_calibrations(count, rate):
    draws = np.sort(np.random.default_rng(0).random((4000, count)), 1)
    true_rates = np.array([1 - calibration.threshold(scores, rate) for scores in draws])
    assert 0.015 < (true_rates > rate).mean() < 0.05 + 0.01


@given(st.integers(300, 50_000), st.floats(0.01, 0.9))
def test_the_threshold_is_the_lowest_that_keeps_the_promise(count, rate):
    above = count - 1 - calibration.threshold(np.arange(count), rate)
    assert binom.cdf(above, count, rate) <= 0.05 + 1e-9 < binom.cdf(above + 1, count, rate) + 2e-9


def test_too_few_images_says_how_many_it_takes():
    with pytest.raises(GuardError, match="at least 2995"):
        calibration.threshold(np.arange(50), 0.001)


@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, float("nan"), "5%"])
def test_a_rate_outside_zero_and_one_is_refused(rate):
    with pytest.raises(GuardError, match="between 0 and 1"):
        calibration.images_needed(rate)


def test_p_values_count_ties_and_the_image_itself():
    found = calibration.p_values(np.array([1.0, 2.0, 3.0]), np.array([0.0, 2.0, 9.0]))
    assert found.tolist() == [1.0, 0.75, 0.25]


def test_another_rate_needs_no_rebuild(bundle, guard):
    assert Guard.load(bundle, false_alarm_rate=0.2).threshold < guard.threshold
    assert Guard.load(bundle, false_alarm_rate=0.01).threshold > guard.threshold


@given(st.integers(1, 3000), st.floats(0, 1))
def test_the_upper_bound_is_clopper_and_pearsons(count, share):
    events = int(share * count)
    expected = binomtest(events, count, alternative="less").proportion_ci().high
    assert calibration.upper_bound(events, count) == pytest.approx(expected, abs=1e-6)


def test_the_promise_counts_right_answers_unless_told_otherwise(bundle, guard):
    of_all = Guard.load(bundle, false_alarms_of="all")
    assert (guard.false_alarms_of, of_all.false_alarms_of) == ("correct", "all")
    assert guard.threshold == calibration.threshold(guard.calibration.correct, 0.05) < of_all.threshold
    assert of_all.threshold == calibration.threshold(guard.calibration_scores, 0.05)
    assert pickle.loads(pickle.dumps(of_all)).threshold == of_all.threshold
    with pytest.raises(GuardError, match="correct or all"):
        Guard.load(bundle, false_alarms_of="some")
