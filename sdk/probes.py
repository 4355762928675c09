"""Synthetic images stored with their outputs from pack time, to confirm that a runtime reproduces them."""

import numpy as np
import safetensors.numpy

from sdk import parity
from sdk.arrays import to_numpy
from sdk.backends import Backend, variant
from sdk.bundle import PROBES, Bundle
from sdk.errors import GuardError

OUTPUTS = ("logits", "twin_logits", "score", "tests")  # format 1 has the first three
BAND_SHARE = 0.25  # of the margin's band: logits further off come from other arithmetic than the band was made for


def probe_outputs(backend: Backend, images: np.ndarray) -> dict[str, np.ndarray]:
    """One image at a time, which keeps a fresh process small and warms up the commonest batch size."""
    rows = [backend.run(backend.adopt(image[None] / np.float32(255)), None) for image in images]
    columns = (np.concatenate([to_numpy(part) for part in column]) for column in zip(*rows, strict=True))
    return dict(zip(OUTPUTS, columns, strict=False))


def confirm(bundle: Bundle, backend: Backend, precision: str) -> None:
    stored = safetensors.numpy.load(bundle.read(PROBES))
    own = variant(backend.name, precision)
    for name, found in probe_outputs(backend, stored["images"]).items():
        expected, bands = stored[f"{own}.{name}"], bundle.manifest.bands.get(own)
        gap = parity.excess(found, expected, precision)
        if name == "logits" and bands and not gap and np.abs(found - expected).max() > BAND_SHARE * bands.margin:
            gap = float(np.abs(found - expected).max() / np.abs(expected).max())
        if gap:
            raise GuardError(
                f"The {backend.name} backend on {backend.device} does not reproduce the {precision} {name} stored in "
                f"{PROBES} (off by {gap:.1%}), so the calibration would not hold. Use another backend or precision, "
                "or run `builder calibrate` on this machine."
            )
