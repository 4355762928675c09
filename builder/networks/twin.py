"""The twin: a small network whose class scores are hardened and whose energy is FED-tuned."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from builder.compute import count_macs
from builder.networks.familiarity import Familiarity
from builder.networks.keyed import TRANSFORMS
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.texture import Texture

BLOCKS_PER_SIDE = 32
FINEST_BLOCK = 2
NARROWEST = 16
COST_SHARE = 0.25  # of the classifier's multiply-accumulates, at most; large classifiers get a far smaller share
BRANCH_WIDTH = 32
OVERCOMPLETE = 2.5  # filters for each value of a block: the activation keeps one sign, so it takes two to lose nothing
WIDEST_STEM = 48


def block_size(height: int, width: int) -> int:
    return max(FINEST_BLOCK, round(math.sqrt(height * width) / BLOCKS_PER_SIDE))


def choose_width(shape: tuple[int, int, int], class_count: int, classifier_macs: int, widest: int) -> int:
    """Multiples of 16 fill the vector registers of a CPU."""
    for width in range(widest, NARROWEST, -16):
        trunk = Trunk(shape, class_count, width, b"", "none").eval()
        if count_macs(trunk, torch.zeros(1, *shape)) <= COST_SHARE * classifier_macs:
            return width
    return NARROWEST


class Stem(nn.Module):
    """Pads to whole blocks, applies the keyed transform if there is one, and maps each block to one vector."""

    def __init__(self, shape: tuple[int, int, int], key: bytes, transform: str) -> None:
        super().__init__()
        channels, rows, columns = shape
        block = block_size(rows, columns)
        # A shuffle inside the convolution's own blocks would only reorder its weights, so keyed blocks span four.
        whole = block if transform == "none" else 2 * block
        self.padding = (0, -columns % whole, 0, -rows % whole)
        padded = (channels, rows + self.padding[3], columns + self.padding[1])
        self.blocks_per_side = math.sqrt(padded[1] * padded[2]) / block
        self.transform = TRANSFORMS[transform](key, padded, whole)
        width = min(NARROWEST * math.ceil(OVERCOMPLETE * channels * block**2 / NARROWEST), WIDEST_STEM)
        self.conv = nn.Conv2d(channels, width, block, block, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, images: Tensor) -> Tensor:
        images = self.transform(F.pad(images, self.padding) if any(self.padding) else images)
        return self.norm(self.conv(images.mul(255).sub_(128)))  # whole numbers, which bfloat16 holds exactly


class Pool(nn.Module):
    """The mean answers to changes all over the image, the maximum to a change in one place."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features.mean((2, 3)), features.amax((2, 3))], 1)


def _first_stride(side: float) -> int:
    return 2 if side > 24 else 1


def _convolution(inputs: int, outputs: int, stride: int, activation: type[nn.Module]) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation()]


class Trunk(nn.Module):
    """Seven convolutions that give class scores."""

    def __init__(
        self, shape: tuple[int, int, int], class_count: int, width: int, key: bytes, transform: str, view: float = 1
    ) -> None:
        """It looks at the centre of the image: a share `view` of each side."""
        super().__init__()
        self.window = round(view * shape[1]), round(view * shape[2])
        stem = Stem((shape[0], *self.window), key, transform)
        self.stem, self.stages, self.feature_count = nn.Sequential(stem, nn.SiLU()), nn.ModuleList(), 0
        channels = stem.conv.out_channels
        for outputs, stride in ((width, _first_stride(stem.blocks_per_side)), (2 * width, 2), (4 * width, 2)):
            layers = _convolution(channels, outputs, stride, nn.SiLU) + _convolution(outputs, outputs, 1, nn.SiLU)
            self.stages.append(nn.Sequential(*layers))
            channels, self.feature_count = outputs, self.feature_count + outputs
        self.head = nn.Linear(channels, class_count)

    def in_view(self, images: Tensor) -> Tensor:
        (height, width), (rows, columns) = map(int, images.shape[2:]), self.window
        if (height, width) == self.window:
            return images
        return images.narrow(2, (height - rows) // 2, rows).narrow(3, (width - columns) // 2, columns)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._maps(images)[-1].mean((2, 3)))

    def look(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The class scores, and the mean of every channel after each stage."""
        means = [maps.mean((2, 3)) for maps in self._maps(images)]
        return self.head(means[-1]), torch.cat(means, 1)

    def _maps(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(self.in_view(images))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Twin(nn.Module):
    """The trunk gives class log-probabilities. The branch adds one value to all of them, and so sets the energy.

    Hardening makes a network blind to small changes and FED makes it alert to them, so each has its own weights.
    On photographs, no small trunk is both accurate and hardened, so there a second one is.
    """

    def __init__(
        self, shape: tuple[int, int, int], trunk: Trunk | PretrainedTrunk, hardened: PretrainedTrunk | None = None
    ) -> None:
        super().__init__()
        self.trunk, self.hardened, self.familiarity = trunk, hardened, Familiarity(shape[0], trunk.feature_count)
        level = nn.Linear(2 * BRANCH_WIDTH, 1)
        nn.init.zeros_(level.weight)
        texture = Texture(shape, BRANCH_WIDTH, block_size(*shape[1:]))
        self.branch = nn.Sequential(
            texture,
            nn.ReLU(),
            *_convolution(BRANCH_WIDTH, BRANCH_WIDTH, _first_stride(texture.patches_per_side), nn.ReLU),
            *_convolution(BRANCH_WIDTH, BRANCH_WIDTH, 2, nn.ReLU),
            *_convolution(BRANCH_WIDTH, BRANCH_WIDTH, 1, nn.ReLU),
            Pool(),
            level,
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The twin's logits, the image's strangeness, and the class scores of the second trunk if there is one."""
        scores, features = self.trunk.look(images)
        seen = scores.log_softmax(1) + self.branch(images), self.familiarity(images, features)
        return seen if self.hardened is None else (*seen, self.hardened(images))
