import pytest
import torch

from bench.harness import resuming
from builder.compute import seeded


def test_a_stopped_training_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)

    def train(stop=None):
        with seeded(0):
            network, batches = torch.nn.Linear(3, 1), torch.randn(6, 4, 3)
        optimiser = torch.optim.Adam(network.parameters(), 0.1)
        with resuming.resumed(tmp_path / "state", network, optimiser) as done:
            for step in range(done, len(batches)):
                if step == stop:
                    raise InterruptedError
                optimiser.zero_grad()
                network(batches[step]).square().sum().backward()
                optimiser.step()
        return done, network.weight

    unbroken = train()[1]
    for stop in (2, 4):
        with pytest.raises(InterruptedError):
            train(stop)
    done, weight = train()
    assert done == 4 and torch.equal(weight, unbroken)
    assert not list(tmp_path.iterdir())
