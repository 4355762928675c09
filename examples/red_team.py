"""Attack a bundle with foolbox, through `guard.differentiable()`. Needs foolbox.

python examples/red_team.py bundle/ images/
"""

import sys
from pathlib import Path

import foolbox
import numpy as np
import torch

from sdk import Guard
from sdk.files import list_images, read_image

EPS = 8 / 255


class Evasion(torch.nn.Module):
    """Logits that leave the right class only where the label is wrong and the image is not flagged."""

    def __init__(self, guard: Guard, labels: torch.Tensor) -> None:
        super().__init__()
        self.guarded, self.threshold, self.labels = guard.differentiable(), guard.threshold, labels[:, None]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits, _, score = self.guarded(images)
        alarm = logits.scatter(1, self.labels, -torch.inf).amax(1, True) + score[:, None] - self.threshold
        return logits.scatter(1, self.labels, torch.maximum(logits.gather(1, self.labels), alarm))


guard = Guard.load(sys.argv[1], device="cpu")
pixels = np.stack([read_image(path, guard.contract) for path in list_images(Path(sys.argv[2]))[:32]])
images = torch.from_numpy(guard.contract.to_unit(pixels)[0])
labels = guard.check(images).label

model = foolbox.PyTorchModel(Evasion(guard, labels).eval(), bounds=(0, 1), device="cpu")
_, attacked, _ = foolbox.attacks.LinfPGD(steps=50)(model, images, labels, epsilons=EPS)

verdict = guard.check((attacked * 255).round().byte())  # only what survives saving counts
print(f"Evaded on {int(((verdict.label != labels) & ~verdict.flagged).sum())} of {len(labels)} images")
