import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builder.learning.origins import Origin
from builder.networks.fusion import divergence
from builder.networks.pretrained import PretrainedTrunk


@given(st.sampled_from([1, 3]), st.integers(32, 200), st.integers(32, 200))
def test_a_trunk_takes_any_shape_and_keeps_its_proportions(channels, rows, columns):
    trunk = PretrainedTrunk(Origin("timm:test_resnet").blank(), (channels, rows, columns), 4, 48)
    assert trunk.size[0] / trunk.size[1] == pytest.approx(rows / columns, rel=0.05)
    assert trunk(torch.rand(2, channels, rows, columns)).shape == (2, 4)


def test_the_divergence_forgives_a_near_neighbour_but_not_a_class_that_was_pushed_down():
    twin = torch.tensor([[0.0, 3, -9]])
    torn, attacked = torch.tensor([[3.0, 2, -9]]), torch.tensor([[3.0, -15, -9]])
    assert divergence(twin + 5, twin) == pytest.approx(0, abs=1e-6)
    assert divergence(torn, twin) < 1.5 and divergence(attacked, twin) > 15
