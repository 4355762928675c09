"""`precision="auto"`: a first pass in low precision, and fp32 again wherever that could have changed the result."""

from collections.abc import Sequence

from sdk.arrays import Array, namespace
from sdk.backends import Backend
from sdk.bands import Bands


class Cascade:
    def __init__(self, quick: Backend, exact: Backend, precision: str, bands: Bands, threshold: float) -> None:
        self.name, self.device, self.adopt, self.precision = exact.name, exact.device, quick.adopt, precision
        self._quick, self._exact, self._bands, self._threshold = quick, exact, bands, threshold
        self.images = self.reruns = 0

    def run(self, images: Array, logits: Array | None) -> Sequence[Array]:
        if logits is not None:
            return self._exact.run(images, logits)
        outputs = self._quick.run(images, None)
        doubtful = self._bands.in_doubt(outputs[0], outputs[2], self._threshold)
        (rows,) = namespace(doubtful).where(doubtful)
        self.images, self.reruns = self.images + len(images), self.reruns + len(rows)
        if len(rows):
            for column, exact in zip(outputs, self._exact.run(images[rows], None), strict=True):
                column[rows] = exact
        return outputs
