import pytest
import torch

from bench import networks


@pytest.mark.parametrize(
    ("architecture", "channels", "millions"),
    [
        ("resnet34", 1, 21.28),
        ("densenet121", 1, 6.96),
        ("vgg16", 1, 134.31),
        ("resnet18", 3, 11.17),
        ("resnet10", 3, 0.97),
        ("resnet56", 3, 0.85),
    ],
)
def test_the_papers_networks(architecture, channels, millions):
    with torch.device("meta"):
        network = networks.build(architecture, channels)
        outputs = networks.logits_and_layers(network, torch.empty(2, channels, 32, 32))
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)
    assert outputs["logits"].shape == (2, 10) and len(outputs) >= 5
