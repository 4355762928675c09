import pytest
import torch

from builder.compute import seeded
from builder.learning.experts import TWIN_ATTACK, fit_fusion
from builder.networks.fusion import FEATURES


def shifted(**moves):
    return torch.randn(400, len(FEATURES)) + torch.tensor([moves.get(name.replace(" ", "_"), 0.0) for name in FEATURES])


def test_the_fusion_never_rewards_disagreement():
    with seeded(0):
        attacked = {"a": shifted(twin_margin=3, twin_energy=2), "b": shifted(twin_margin=-4)}
        head = fit_fusion(shifted(), attacked | {TWIN_ATTACK: shifted(twin_margin=-3, energy=5)})
    assert (head.experts.weight * torch.tensor(list(FEATURES.values())) >= 0).all()
    assert head.experts.weight[2].nonzero().flatten().tolist() == [0]


def test_a_twin_that_does_harm_is_left_out():
    with seeded(0):
        head = fit_fusion(shifted(), {"a": shifted(margin=-2), TWIN_ATTACK: shifted(twin_margin=-0.5)})
    assert head.experts.weight[:, :2].abs().sum() == pytest.approx(0)
    assert len(head.experts.weight) == 2  # for "a", and for overconfidence


def test_overconfidence_is_flagged_without_any_example_of_it():
    with seeded(0):
        head = fit_fusion(shifted(), {"a": shifted(margin=-2)})
        assert head.score(shifted(margin=2, energy=-8)).min() > head.score(shifted()).quantile(0.95)
