import torch

from builder.learning import fed, tuning


def test_fed_bounds_never_invert():
    clean, lower = torch.tensor([-11.0]), torch.tensor([-19.0])
    assert fed.energy_bounds(lower, clean) == (-19, -11)
    assert fed.energy_bounds(clean, lower) == (-11, -11 + tuning.ENERGY_GAP)
    assert fed.energy_hinge(torch.tensor([-10.0, -12.0]), torch.tensor([-9.0]), (-11, -7)) == 2.5
