"""`builder demo`: the whole job on scikit-learn's embedded digits."""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from builder import attacks
from builder.commands.pack import pack
from builder.compute import seeded
from builder.options import Effort
from builder.progress import track
from sdk import Guard

EPS = 24 / 255
SIDE = 16
EFFORT = Effort(
    twin_width=16, twin_epochs=40, twin_samples=40_000, fed_steps=400, attack_macs=1, attack_images=(128, 128)
)

Labelled = tuple[Tensor, Tensor]


def digits() -> tuple[Labelled, Labelled, Labelled]:
    """Train, holdout and test: uint8 N x 1 x 16 x 16, and labels."""
    data = load_digits()
    small = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    images, labels = (F.interpolate(small, SIDE, mode="bilinear") * 255).round().byte(), torch.tensor(data.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    train, holdout, test = ((images[rows], labels[rows]) for rows in order.tensor_split([1000, 1500]))
    return train, holdout, test


def train_classifier(images: Tensor, labels: Tensor, epochs: int = 12) -> nn.Module:
    with seeded(0):
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 2)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * SIDE**2, 10))
        optimiser = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in track(range(epochs), "Training a classifier"):
            for rows in torch.randperm(len(images)).split(50):
                optimiser.zero_grad()
                F.cross_entropy(model(images[rows] / 255), labels[rows]).backward()
                optimiser.step()
    return model.eval().requires_grad_(False)


def demo(out: Path | None = None) -> None:
    train, holdout, (pixels, labels) = digits()
    model = train_classifier(*train)
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch, "bundle")
        print(pack(model, train=train, holdout=holdout, out=folder, eps=EPS, effort=EFFORT))
        guard = Guard.load(folder)

    clean = guard.check(pixels)
    print(f"\nTest images: {int(clean.flagged.sum())} of {len(clean)} clean images flagged")
    for name in ("FGSM", "PGD", "CW", "DeepFool"):
        attack = attacks.ATTACKS[name].at(EPS)
        verdict = guard.check(attacks.run_attack(attack, model, pixels / 255, attacks.Goal(labels))[0])
        fooled = (clean.label == labels) & (verdict.label != labels)
        print(
            f"{name:<9} fooled the classifier {int(fooled.sum())} times; {int(verdict.flagged[fooled].sum())} flagged"
        )

    print("\ndigit   clean image                       after DeepFool")
    for digit, *pair in list(zip(labels.tolist(), clean.records(), verdict.records(), strict=True))[:8]:
        print(f"{digit:<8}" + "".join(f"{row['class']}  p={row['p_value']:.3f}  {row['reason']:<22}" for row in pair))
