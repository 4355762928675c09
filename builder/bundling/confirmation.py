"""The last step of a pack: open the sealed bundle as a user would, and time it."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from builder.images.image_set import ImageSet
from builder.summary import Summary
from sdk import Guard, GuardError, backends, parity
from sdk.arrays import Array
from sdk.bundle import Bundle


@torch.no_grad()
def confirm(folder: Path, classifier: nn.Module, images: ImageSet) -> Summary:
    bundle, sample = Bundle.open(folder), images[:8]
    pixels, unit = sample.pixels(), sample.images().cpu()
    expected = classifier(unit).numpy()
    latency = {"bare classifier": _milliseconds(classifier, unit)}
    for precision in ("fp32", "auto") if bundle.manifest.bands else ["fp32"]:
        for backend in backends.usable(bundle, backends.Runtime()):
            if precision == "auto" and not any(variant.endswith(backend) for variant in bundle.manifest.bands):
                continue
            check = partial(Guard.load(folder, "cpu", backend, precision).check, channels_last=False)
            if precision == "fp32" and parity.excess(check(pixels).logits, expected, "export"):
                raise GuardError(f"The finished bundle differs from the classifier on the {backend} backend.")
            latency[f"{backend} {precision}"] = _milliseconds(check, pixels)
    return Summary(bundle.manifest, latency)


def _milliseconds(call: Callable[[Array], object], images: Array) -> float:
    """The mean over the images, one at a time."""
    times = timeit.repeat(lambda: [call(image[None]) for image in images], number=1, repeat=2)
    return 1000 * min(times) / len(images)
