"""Whether the guard judges attacks or the history of a file: resized and recompressed photographs, on both sides."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from bench.harness.cells import Cell
from bench.harness.experiment import Experiment, to_bytes
from builder.attacks import ATTACKS, Goal, run_attack
from builder.images import augment
from builder.statistics import share_of
from builder.subject import ChannelsLast
from sdk import Verdict

IMAGES_PER_ATTACK = 5


def _rescaled(resize: Callable[[Tensor, int], Tensor], factor: float, images: Tensor) -> Tensor:
    """Cropped, or padded with the mirrored edge, to the square that it was."""
    side = images.shape[2]
    spare = side - round(factor * side)
    return F.pad(resize(images, side - spare), (spare // 2, spare - spare // 2) * 2, mode="reflect")


def _like_opencv(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, side, mode="bilinear")


def _lanczos(images: Tensor, side: int) -> Tensor:
    pictures = (Image.fromarray(pixels) for pixels in to_bytes(images).permute(0, 2, 3, 1).numpy())
    resized = np.stack([np.asarray(picture.resize((side, side), Image.Resampling.LANCZOS)) for picture in pictures])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).to(images) / 255


SOURCES: dict[str, Callable[[Tensor], Tensor]] = {
    "As they are": lambda images: images,
    "JPEG, quality 75": partial(augment.jpeg, quality=75),
    "Bilinear to 90%, without antialiasing": partial(_rescaled, _like_opencv, 0.9),
    "Lanczos to 115%": partial(_rescaled, _lanczos, 1.15),
    "Lanczos to 60%, sharp as a lossless original": partial(_rescaled, _lanczos, 0.6),
}


def source_results(experiment: Experiment) -> dict[str, Any]:
    """At the bundle's own threshold."""
    guard, eps = experiment.guard, experiment.data.eps
    test = experiment.split("test")[: IMAGES_PER_ATTACK * experiment.images]
    model, labels = ChannelsLast(experiment.classifier, test[:2].images()), test.labels()
    earlier = experiment.examples("test", Cell("PGD", eps=eps))

    def check(images: Tensor) -> Verdict:
        return guard.check(to_bytes(images), channels_last=False)

    rows = {}
    for name, change in SOURCES.items():
        images = augment.round_to(change(test.images()), 255)
        right = (clean := check(images)).label == labels.cpu()
        few = right.nonzero()[: experiment.images, 0]
        before = check(run_attack(ATTACKS["BIM"].at(eps), model, images[few], Goal(labels[few]))[0])
        after = check(change(earlier.pixels / 255))
        columns = {
            "Right answers flagged": clean.flagged[right],
            "By the texture test": clean.tests[right, 1] > guard.threshold,
            "BIM on such a file, caught": before.flagged[before.label != labels[few].cpu()],
            "PGD and then the change, caught": after.flagged[after.label != earlier.labels],
        }
        rows[name] = {column: asdict(share_of(flags)) for column, flags in columns.items()}
    return {"rows": rows}
