"""`precision="auto"`: a first pass in low precision, and fp32 again wherever that could have changed the result."""

from collections.abc import Sequence

from sdk.arrays import Array, namespace
from sdk.backends import Backend
from sdk.bands import Bands

PATIENCE = 8  # images in a row that all ran again: an attack or a broken sensor, on which first passes are wasted
SKIPPED = 3  # times as many images then go straight to fp32


class Cascade:
    def __init__(self, quick: Backend, exact: Backend, precision: str, bands: Bands, threshold: float) -> None:
        self.name, self.device, self.adopt, self.precision = exact.name, exact.device, quick.adopt, precision
        self._quick, self._exact, self._bands, self._threshold = quick, exact, bands, threshold
        self.images = self.reruns = self._streak = self._to_skip = 0
        self.may_skip = True

    def run(self, images: Array, logits: Array | None) -> Sequence[Array]:
        if logits is not None:
            return self._exact.run(images, logits)
        if self.may_skip and self._to_skip > 0:
            self._to_skip -= len(images)
            self.images, self.reruns = self.images + len(images), self.reruns + len(images)
            return self._exact.run(images, None)
        outputs = self._quick.run(images, None)
        doubtful = self._bands.in_doubt(outputs[0], outputs[2], self._threshold)
        (rows,) = namespace(doubtful).where(doubtful)
        self.images, self.reruns = self.images + len(images), self.reruns + len(rows)
        self._streak = self._streak + len(rows) if len(rows) == len(images) else 0
        if self._streak >= PATIENCE:
            self._streak, self._to_skip = 0, SKIPPED * self._streak
        if len(rows):
            for column, exact in zip(outputs, self._exact.run(images[rows], None), strict=True):
                column[rows] = exact
        return outputs
