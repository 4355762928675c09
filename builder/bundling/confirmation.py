"""The last step of a pack: open the sealed bundle as a user would, and time it."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from builder.images.image_set import ImageSet
from builder.summary import Summary
from sdk import Guard, GuardError, backends, parity
from sdk.bundle import Bundle


@torch.no_grad()
def confirm(folder: Path, classifier: nn.Module, images: ImageSet) -> Summary:
    bundle, sample = Bundle.open(folder), images[:8]
    pixels, unit = sample.pixels(), sample.images().cpu()
    expected = classifier(unit).numpy()
    latency = {"bare classifier": _milliseconds(partial(classifier, unit[:1]))}
    for precision in ("fp32", "int8"):
        for backend in backends.usable(bundle, backends.Runtime(precision=precision)):
            check = partial(Guard.load(folder, "cpu", backend, precision).check, channels_last=False)
            if precision == "fp32" and parity.excess(check(pixels).logits, expected, "export"):
                raise GuardError(f"The finished bundle differs from the classifier on the {backend} backend.")
            latency[f"{backend} {precision}"] = _milliseconds(partial(check, pixels[:1]))
    return Summary(bundle.manifest, latency)


def _milliseconds(call: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=15))
