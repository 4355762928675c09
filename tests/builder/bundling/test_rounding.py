import numpy as np
import onnxruntime
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

from builder.bundling import onnx_graphs, rounding
from builder.compute import seeded


def test_weights_land_on_a_seven_bit_grid_with_far_less_error_than_the_nearest(monkeypatch):
    monkeypatch.setattr(rounding, "WIDEST", 100)
    with seeded(0):
        layers = nn.Conv2d(3, 16, (3, 5), 2, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 3)
        network, images = nn.Sequential(*layers).eval(), F.interpolate(torch.rand(24, 3, 4, 4), 24, mode="bilinear")
    model = onnx_graphs._to_onnx(network.requires_grad_(False), {"images": images[:2]}, ("logits",))
    rounding.round_weights(model, images[:16].numpy())
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images[16:].numpy()})

    kernels = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.dims[1:2] in ([3], [16])]
    levels = [64 * kernel / np.abs(kernel).max((1, 2, 3), keepdims=True) for kernel in kernels]
    assert len(levels) == 2 and all(np.abs(values - values.round()).max() < 1e-3 for values in levels)
    exact = network(images[16:]).numpy()
    for layer in (layers[0], layers[3]):
        step = layer.weight.abs().amax((1, 2, 3), True) / 64
        layer.weight.data = (layer.weight / step).round() * step
    assert np.abs(found - exact).mean() < 0.5 * np.abs(network(images[16:]).numpy() - exact).mean()
