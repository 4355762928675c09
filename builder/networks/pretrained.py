"""A trunk for photographs: a small timm network on a shrunken image, with a head for the user's classes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PretrainedTrunk(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, shape: tuple[int, int, int], class_count: int, side: int) -> None:
        """It takes the network over, and shows it about `side` squared pixels, in the image's proportions."""
        super().__init__()
        config, scale = network.pretrained_cfg, side / math.sqrt(shape[1] * shape[2])
        free_size = max(round(scale * shape[1]), 1), max(round(scale * shape[2]), 1)
        self.size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else free_size
        network.reset_classifier(0)
        self.network = network.eval()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(1, -1, 1, 1))
        with torch.no_grad():
            self.feature_count = self.features(torch.zeros(1, *shape)).shape[1]
        self.head = nn.Linear(self.feature_count, class_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.look(images)[0]

    def look(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The class scores, and the pooled features."""
        features = self.features(images)
        return self.head(features), features

    def features(self, images: Tensor) -> Tensor:
        return self.network((self.resized(images) - self.mean) / self.std)  # a grey channel broadcasts

    def resized(self, images: Tensor) -> Tensor:
        """Whole factors are averaged away first, as the runtimes do not agree on an antialiased resize."""
        factors = [max(int(side) // own, 1) for side, own in zip(images.shape[2:], self.size, strict=True)]
        images = F.avg_pool2d(images, factors) if max(factors) > 1 else images
        is_ready = tuple(map(int, images.shape[2:])) == self.size
        return images if is_ready else F.interpolate(images, self.size, mode="bilinear")
