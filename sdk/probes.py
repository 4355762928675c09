"""Synthetic images stored with their outputs from pack time, to confirm that a runtime reproduces them."""

import numpy as np
import safetensors.numpy

from sdk import parity
from sdk.arrays import to_numpy
from sdk.backends import Backend, variant
from sdk.bundle import PROBES, Bundle
from sdk.errors import GuardError

OUTPUTS = ("logits", "twin_logits", "score", "tests")  # format 1 has the first three


def probe_outputs(backend: Backend, images: np.ndarray) -> dict[str, np.ndarray]:
    """One image at a time, which keeps a fresh process small and warms up the commonest batch size."""
    rows = [backend.run(backend.adopt(image[None] / np.float32(255)), None) for image in images]
    columns = (np.concatenate([to_numpy(part) for part in column]) for column in zip(*rows, strict=True))
    return dict(zip(OUTPUTS, columns, strict=False))


def confirm(bundle: Bundle, backend: Backend, precision: str) -> None:
    stored = safetensors.numpy.load(bundle.read(PROBES))
    for name, found in probe_outputs(backend, stored["images"]).items():
        if gap := parity.excess(found, stored[f"{variant(backend.name, precision)}.{name}"], precision):
            raise GuardError(
                f"The {backend.name} backend on {backend.device} does not reproduce the {precision} {name} stored in "
                f"{PROBES} (off by {gap:.1%}), so the calibration would not hold. Use another backend or precision, "
                "or run `builder calibrate` on this machine."
            )
