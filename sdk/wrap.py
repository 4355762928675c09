"""Calibration of a live classifier, for `Guard.wrap`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sdk import calibration, inputs
from sdk.arrays import to_numpy
from sdk.backends.live import Backend
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.inputs import chunk_size
from sdk.outputs import PROBE_IMAGES, logits_key
from sdk.scoring import refuse_probabilities

FIT_SHARE = 0.2
FEWEST_TO_FIT = 5


def calibrate_live(
    model: Callable[[Any], Any],
    holdout: Any,
    false_alarm_rate: float,
    classes: Sequence[str] | None,
    channels_last: bool | None,
) -> tuple[Backend, Contract, int, np.ndarray]:
    """The backend, its input contract, the number of classes and the calibration scores."""
    needed = calibration.images_needed(false_alarm_rate) + FEWEST_TO_FIT
    if inputs.is_file(holdout) or len(holdout) < needed:
        raise GuardError(f"A false-alarm rate of {false_alarm_rate:g} takes a batch of at least {needed} clean images.")
    backend, contract = Backend(model), _contract_of(holdout[0], channels_last)
    first = backend.adopt(next(inputs.chunks(holdout, contract, PROBE_IMAGES, channels_last)))
    with torch.no_grad():
        class_count = len(classes) if classes else None
        backend.module.logits_key = logits_key(backend.module.raw_output, contract.to_unit(first)[0], class_count)
    rows = []
    for chunk in inputs.chunks(holdout, contract, chunk_size(contract, backend.device), channels_last):
        images, finite = contract.to_unit(backend.adopt(chunk))
        rows.append(backend.run(images, None)[0])
        if (finite is not None and not finite.all()) or not rows[-1].isfinite().all():
            raise GuardError("Some holdout images, or their logits, hold NaN or infinity. Remove those images.")
    logits = torch.cat(rows)
    refuse_probabilities(logits)

    # The promise needs calibration images that nothing was fitted on.
    logits = logits[np.random.default_rng(0).permutation(len(logits)).tolist()]
    fit_count = FEWEST_TO_FIT + min(int(FIT_SHARE * len(logits)), len(logits) - needed)
    backend.module.fit(logits[:fit_count])
    return backend, contract, logits.shape[1], to_numpy(backend.module.score(logits[fit_count:]))


def _contract_of(image: Any, channels_last: bool | None) -> Contract:
    if inputs.is_file(image):
        from sdk.files.reading import decode

        height, width, channels = decode(image).pixels.shape
        return Contract(channels - (channels in (2, 4)), height, width)  # without alpha
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) not in (2, 3):
        raise GuardError("The holdout must be a batch or a list of images, without labels.")
    if len(shape) == 2:
        return Contract(1, *shape)
    is_last = shape[2] < shape[0] if channels_last is None else channels_last
    return Contract(shape[2], shape[0], shape[1]) if is_last else Contract(shape[0], shape[1], shape[2])
