"""The papers' classifiers, and the one recipe that trains any of them."""

import contextlib
from pathlib import Path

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


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.extra else 1, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + shortcut)


class ResNet56(nn.Module):
    """He et al.'s CIFAR network, with the layer names of Yerlan Idelbayev's checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(inputs, width), *(_Block(width, width) for _ in range(8)))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))).mean((2, 3)))


def build(architecture: str, channels: int, weights: Path | None = None) -> nn.Module:
    if weights is not None and architecture in ("resnet34", "densenet121"):
        return load_model(f"torchvision:{architecture}", weights).eval()
    if architecture == "resnet56":
        network: nn.Module = ResNet56()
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


def train(classifier: nn.Module, images: ImageSet, epochs: int, plain: bool = False) -> None:
    """In place, with Muon, shifts and mirroring; or, if `plain`, with Adam alone, as the SAR paper describes."""
    size = max(len(images) // STEPS_PER_EPOCH, SMALLEST_BATCH)
    steps, forward = max(epochs * len(images) // size, 1), in_mixed_precision(classifier.train().requires_grad_(True))
    adam = torch.optim.Adam(classifier.parameters(), PLAIN_RATE, fused=True)
    optimiser = adam if plain else Optimiser(classifier, steps)
    for step, batch in enumerate(track(list(images.sample(steps * size).batches(size)), "Training the classifier")):
        adam.param_groups[0]["lr"] = PLAIN_RATE * (1 - step / steps)
        optimiser.zero_grad()
        seen = batch.images() if plain else augment.mirror(augment.shift(batch.images()))
        F.cross_entropy(forward(seen), batch.labels()).backward()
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
