import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from builder.compute import seeded
from builder.learning.level import fit_level
from sdk.scoring import energy

CPU = torch.device("cpu")


def two_sets():
    benign = torch.rand(200, 1, 4, 4)
    return benign, benign[:100] + torch.eye(4)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_the_level_parts_the_energies_and_keeps_every_probability(seed, classes):
    with seeded(seed):
        network, sets = nn.Sequential(nn.Flatten(), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, classes)), two_sets()
    before = copy.deepcopy(network.requires_grad_(False))
    fit_level(network, sets, (-5, -1), CPU)
    assert energy(network(sets[0])).quantile(0.95) < -3 < energy(network(sets[1])).quantile(0.05)
    for images in sets:
        torch.testing.assert_close(network(images).softmax(1), before(images).softmax(1))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(1, 3, 4), nn.Flatten()],
        lambda: [nn.Flatten(), nn.Linear(16, 3, bias=False)],
        lambda: [nn.Flatten(), nn.Linear(16, 3), nn.ReLU(inplace=True)],
        lambda: [nn.Flatten(), *[nn.Linear(16, 16)] * 2],
    ],
    ids=["convolution", "no bias", "not the last step", "used twice"],
)
def test_a_classifier_whose_logits_come_from_elsewhere_stays_as_it_is(layers):
    with seeded(0):
        network, sets = nn.Sequential(*layers()).requires_grad_(False), two_sets()
    before = network(sets[0])
    fit_level(network, sets, (-5, -1), CPU)
    assert torch.equal(network(sets[0]), before)
