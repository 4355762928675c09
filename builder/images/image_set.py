"""Decoded images, kept on disk so that a data set may be larger than memory."""

import hashlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from builder.images.labels import to_indices
from builder.images.masks import Masks
from builder.images.sources import Source
from builder.progress import track
from sdk import files, inputs
from sdk.arrays import to_tensor
from sdk.contract import Contract, pixel_kind
from sdk.errors import GuardError
from sdk.files.fitting import conform
from sdk.files.npy import to_channels_last


class RowFile:
    """Arrays of one shape in a nameless temporary file."""

    def __init__(self, shape: Sequence[int], dtype: Any, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._shape, self._dtype = tuple(shape), np.dtype(dtype)

    def append(self, row: np.ndarray) -> bytes:
        """Returns a digest of the row."""
        content = np.ascontiguousarray(row, self._dtype).data
        self._file.write(content)
        return hashlib.sha256(content).digest()[:16]

    def read(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self._shape), self._dtype)
        for row, target in zip(rows.tolist(), batch, strict=True):
            self._file.seek(row * target.nbytes)
            self._file.readinto(target)
        return batch


@dataclass(frozen=True)
class ImageSet:
    """Index it to get a subset; ask `images()` for the pixels."""

    contract: Contract
    device: torch.device
    pixel_file: RowFile
    mask_file: RowFile | None
    rows: np.ndarray
    classes: np.ndarray  # each image's class index
    names: np.ndarray
    digests: np.ndarray  # equal for equal pixels
    mask_digest: bytes = b""
    repeats: dict[bytes, int] = field(default_factory=dict)  # by digest: how often an image came, if more than once

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "ImageSet":
        columns = {name: getattr(self, name)[index] for name in ("rows", "classes", "names", "digests")}
        return replace(self, **columns)

    def pixels(self) -> np.ndarray:
        """At the depth they were saved with, as a caller would pass them to `Guard.check`."""
        return self.pixel_file.read(self.rows)

    def images(self) -> Tensor:
        return self.contract.to_unit(to_tensor(self.pixels()).to(self.device))[0]

    def labels(self) -> Tensor:
        return torch.from_numpy(self.classes).to(self.device)

    def masks(self) -> Tensor | None:
        return None if self.mask_file is None else torch.from_numpy(self.mask_file.read(self.rows)).to(self.device)

    def sample(self, count: int) -> "ImageSet":
        """At random; no image comes twice until every image has come once."""
        rounds = [torch.randperm(len(self)) for _ in range(math.ceil(count / len(self)))]
        return self[torch.cat(rounds)[:count].numpy()]

    def batches(self, size: int | None = None) -> Iterator["ImageSet"]:
        size = size or max(1, 2**22 // math.prod(self.contract.shape))
        return (self[start : start + size] for start in range(0, len(self), size))

    def unit_batches(self) -> Iterator[Tensor]:
        return (batch.images() for batch in self.batches())

    @property
    def copies(self) -> np.ndarray:
        return np.array([self.repeats.get(digest, 1) for digest in self.digests.tolist()], int)

    def fingerprint(self) -> str:
        content = self.digests.tobytes() + self.classes.tobytes() + self.mask_digest + repr(self.contract).encode()
        return hashlib.sha256(content).hexdigest()


def read_item(source: Source, index: int, contract: Contract) -> np.ndarray:
    """One image, C x H x W, checked against the contract."""
    item = source.item(index)
    if inputs.is_file(item):
        pixels = files.read_image(item, contract)
    else:
        try:
            pixels = to_channels_last(item, contract.channels)
            is_ready = pixels.shape[:2] == contract.shape[1:]  # as `check` takes arrays: already resized and cropped
            pixels = conform(pixels, replace(contract, resize=None) if is_ready else contract)
        except GuardError as error:
            raise GuardError(f"{source.names[index]}: {error}") from None
    if pixel_kind(pixels) == "float" and not np.isfinite(pixels).all():
        raise GuardError(f"{source.names[index]} holds NaN or infinity. Remove it.")
    return pixels


def read_unit(source: Source, rows: Sequence[int], contract: Contract) -> Tensor:
    """A few images as floats in [0, 1]."""
    return torch.cat([to_tensor(contract.to_unit(read_item(source, row, contract)[None])[0]) for row in rows])


def decode(
    source: Source,
    contract: Contract,
    device: torch.device,
    *,
    rows: Sequence[int] | None = None,
    masks: Path | None = None,
    scratch: Path | None = None,
    description: str = "Reading images",
) -> ImageSet:
    """The classes are left at 0; `builder.labels` fills them in."""
    rows = range(len(source)) if rows is None else rows
    pixel_file = RowFile(contract.shape, "float32" if contract.kind == "float" else contract.kind, scratch)
    mask_file = None if masks is None else RowFile((1, contract.height, contract.width), bool, scratch)
    regions, has_region = None if masks is None else Masks(masks), False
    digests, mask_digest = [], hashlib.sha256()
    for row in track(rows, description):
        pixels = read_item(source, row, contract)
        if pixel_kind(pixels) != contract.kind:
            pixels = _to_contract_depth(pixels, contract)
        digests.append(pixel_file.append(pixels))
        if regions is not None and mask_file is not None:
            mask_digest.update(mask_file.append(inside := regions.read(source, row, contract)))
            has_region |= bool(inside.any())
    if regions is not None and not has_region:
        raise GuardError(f"Every mask in {masks} is empty. A mask is non-zero where an attacker can act.")
    names = np.array([source.names[row] for row in rows], object)
    order = np.arange(len(rows))
    return ImageSet(
        contract, device, pixel_file, mask_file, order, 0 * order, names, np.array(digests, "S16"), mask_digest.digest()
    )


def decode_labelled(source: Source, contract: Contract, device: torch.device) -> ImageSet:
    """With the classes in the source's own order, for training a classifier."""
    return replace(decode(source, contract, device), classes=to_indices(source.labels or [], source.classes))


def _to_contract_depth(pixels: np.ndarray, contract: Contract) -> np.ndarray:
    stored = contract.to_unit(pixels[None])[0][0] * (contract.high - contract.low) + contract.low
    return stored if contract.kind == "float" else stored.round()
