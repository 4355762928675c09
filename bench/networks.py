"""The papers' classifiers, and the one recipe that trains any of them."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

from builder.compute import in_mixed_precision
from builder.images import ImageSet, augment
from builder.learning import Optimiser
from builder.progress import track
from builder.subject import load_model, load_weights

SMALLEST_BATCH, STEPS_PER_EPOCH = 32, 100
PLAIN_RATE = 1e-3
ERASED_SIDES, SMOOTHING = (0.1, 0.4), 0.1
CIFAR_RESNETS = {  # widths, strides, and blocks in a stage
    "resnet56": ((16, 16, 32, 64), (1, 1, 2, 2), 9),
    "resnet10": ((32, 48, 96, 128, 192), (2, 1, 2, 1, 2), 1),  # ResNet-18, cut down for a CPU
}


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.extra, self.stride = (outputs - inputs) // 2, stride
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept = x[:, :, :: self.stride, :: self.stride]
        shortcut = F.pad(kept, (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


class CifarResNet(nn.Sequential):
    """He et al.'s CIFAR network, with the layer names of Yerlan Idelbayev's checkpoint."""

    def __init__(self, channels: int, widths: Sequence[int], strides: Sequence[int], blocks: int) -> None:
        """`widths` and `strides` are the first convolution's, then each stage's."""
        super().__init__()
        self.conv1 = nn.Conv2d(channels, widths[0], 3, strides[0], 1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(widths[0]), nn.ReLU()
        for index, ((inputs, width), stride) in enumerate(zip(pairwise(widths), strides[1:], strict=True), 1):
            rest = (_Block(width, width) for _ in range(blocks - 1))
            self.add_module(f"layer{index}", nn.Sequential(_Block(inputs, width, stride), *rest))
        self.pool, self.flatten, self.linear = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)


def build(architecture: str, channels: int, weights: Path | None = None) -> nn.Module:
    if weights is not None and architecture in ("resnet34", "densenet121"):
        return load_model(f"torchvision:{architecture}", weights).eval()
    if architecture in CIFAR_RESNETS:
        network: nn.Module = CifarResNet(channels, *CIFAR_RESNETS[architecture])
    else:  # VGG-16 with batch normalisation, without which it does not train from scratch in a few epochs
        network = torchvision.models.get_model(architecture.replace("vgg16", "vgg16_bn"), num_classes=10)
        name, first = next((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
        size, stride = (3, 1) if architecture == "resnet18" else (first.kernel_size[0], first.stride[0])
        network.set_submodule(name, nn.Conv2d(channels, first.out_channels, size, stride, size // 2, bias=False))
        if architecture == "resnet18":
            network.maxpool = nn.Identity()
    if weights is not None:
        load_weights(network, weights)
    return network.eval()


def train(
    classifier: nn.Module, images: ImageSet, epochs: int, style: Literal["plain", "usual", "regularised"] = "usual"
) -> None:
    """In place. The usual style has Muon, shifts and mirroring; the plain one Adam alone, as the SAR paper describes.

    The regularised style adds a second shift, an erased box and smoothed labels.
    """
    size = max(len(images) // STEPS_PER_EPOCH, SMALLEST_BATCH)
    steps, forward = max(epochs * len(images) // size, 1), in_mixed_precision(classifier.train().requires_grad_(True))
    adam = torch.optim.Adam(classifier.parameters(), PLAIN_RATE, fused=True)
    optimiser = adam if style == "plain" else Optimiser(classifier, steps)
    for step, batch in enumerate(track(list(images.sample(steps * size).batches(size)), "Training the classifier")):
        adam.param_groups[0]["lr"] = PLAIN_RATE * (1 - step / steps)
        optimiser.zero_grad()
        seen = batch.images() if style == "plain" else augment.mirror(augment.shift(batch.images()))
        if style == "regularised":
            seen = augment.shift(seen).masked_fill(augment.random_boxes(seen, *ERASED_SIDES), 0.5)
        F.cross_entropy(forward(seen), batch.labels(), label_smoothing=SMOOTHING * (style == "regularised")).backward()
        optimiser.step()
    classifier.eval().zero_grad()


@torch.no_grad()
def logits_and_layers(classifier: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """The logits, then channel means at the end of each stage, then the input of the last linear layer."""
    stages = [layer for name, layer in classifier.named_modules() if _ends_stage(name, layer)]
    seen: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_hook(lambda _, __, output: seen.append(output.mean((2, 3)))))
        hooks.enter_context(last_layer(classifier).register_forward_pre_hook(lambda _, given: seen.append(given[0])))
        return {"logits": classifier(images)} | {f"layer{index}": layer for index, layer in enumerate(seen)}


def last_layer(classifier: nn.Module) -> nn.Linear:
    return [layer for layer in classifier.modules() if isinstance(layer, nn.Linear)][-1]


def _ends_stage(name: str, layer: nn.Module) -> bool:
    return isinstance(layer, nn.MaxPool2d) or name.rpartition(".")[2][:-1] in ("layer", "transition")
