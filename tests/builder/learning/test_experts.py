import pytest
import torch

from builder.compute import seeded
from builder.learning import tuning
from builder.learning.experts import fit_experts
from builder.learning.tails import share_out
from builder.networks.fusion import FEATURES


def shifted(**moves):
    return torch.randn(400, len(FEATURES)) + torch.tensor([moves.get(name.replace(" ", "_"), 0.0) for name in FEATURES])


def test_the_fusion_never_rewards_disagreement():
    with seeded(0):
        attacked = {"a": shifted(twin_margin=3, twin_energy=2), "b": shifted(twin_margin=-4)}
        head = fit_experts(shifted(), attacked)
    assert (head.experts.weight * torch.tensor(list(FEATURES.values())) >= 0).all()
    assert head.experts.weight[2].nonzero().flatten().tolist() == [1]  # the twin's energy alone


def test_a_twin_that_does_harm_is_left_out():
    with seeded(0):
        head = fit_experts(shifted(), {"a": shifted(margin=-2)})
    assert head.experts.weight[:, :2].abs().sum() == pytest.approx(0)
    assert len(head.experts.weight) == 2  # for "a", and for overconfidence


def test_overconfidence_is_flagged_without_any_example_of_it():
    with seeded(0):
        head = fit_experts(shifted(), {"a": shifted(margin=-2)})
        assert head.texture(shifted(margin=2, energy=-8)).min() > head.texture(shifted()).quantile(0.95)


def test_each_test_takes_about_its_share_and_none_excuses_another():
    with seeded(0):
        head = fit_experts(shifted(), {"a": shifted(twin_energy=4)}, ["twin energy"])
        rows = torch.empty(40_000, len(FEATURES)).exponential_() * torch.tensor([-3.0, 0.5, 1, 1, 1, 1, 0])
        strangeness = 20 * torch.empty(40_000).exponential_()
    tests = share_out(head, rows, strangeness).tests(rows, strangeness)
    shares = (tests > tests.amax(1).quantile(0.95)).float().mean(0) / 0.05
    assert shares.tolist() == pytest.approx(tuning.SHARES, abs=0.06)
    rows[:, 0] = 50  # the twin could not agree more
    assert torch.equal(head.tests(rows, strangeness)[:, 1:], tests[:, 1:])


def test_a_tie_is_flagged_without_any_example_where_that_is_asked_for():
    with seeded(0):
        benign, attacked, ties = shifted(), {"a": shifted(twin_energy=4)}, shifted(margin=-8)
        for flags_ties in (False, True):
            head = fit_experts(benign, attacked, flags_ties=flags_ties)
            assert (head.texture(ties).min() > head.texture(benign).quantile(0.95)) == flags_ties
