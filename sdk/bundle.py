"""A bundle on disk: its signature, and files whose every byte is verified as it is read."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sdk.errors import GuardError
from sdk.manifest import MANIFEST, Manifest

MAX_MANIFEST_BYTES = 2**24

SIGNATURE = "manifest.sig"
TORCHSCRIPT = "graph.pt"
EXPORTED = {part: f"{part}.pt2" for part in ("classifier", "twin", "fusion")}
WEIGHTS = "weights.safetensors"
PROBES = "probes.safetensors"
DETECTOR_ONNX = "detector.onnx"


def guard_onnx(precision: str) -> str:
    return f"guard-{precision.replace('bf16', 'fp32')}.onnx"  # the runtime makes bf16 of fp32


def beside(folder: Path, role: str) -> Path:
    """Where the builder keeps what belongs to the bundle at `folder` while it works."""
    return folder.with_name(f".{folder.name}.advguard-{role}")


def describe(file: BinaryIO) -> dict[str, Any]:
    """A file's entry in the manifest."""
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    return {"sha256": digest.hexdigest(), "bytes": file.tell()}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str], public_key: Any = None) -> "Bundle":
        """Check the signature, if a key is given, then the manifest, then every file."""
        folder = Path(folder).absolute()
        if not os.path.lexists(folder) and os.path.isdir(beside(folder, "old")):
            folder = beside(folder, "old")  # it is being replaced, or the process that did so was killed
        with _open(folder / MANIFEST, MAX_MANIFEST_BYTES) as file:
            text = file.read()
        if public_key is not None:
            from sdk.signing import verify

            with _open(folder / SIGNATURE, 64) as file:
                verify(text, file.read(), public_key)
        bundle = cls(folder, Manifest.from_bytes(text))
        for name, entry in bundle.manifest.files.items():
            with _open(folder / name, entry["bytes"]) as file:
                bundle._expect(name, describe(file)["sha256"])
        return bundle

    def read(self, name: str) -> bytes:
        """The very bytes that are returned are the ones verified, so a file swapped since `open` is caught."""
        if name not in self.manifest.files:
            raise GuardError(f"The bundle {self.folder} has no {name}. Pack it again.")
        with _open(self.folder / name, self.manifest.files[name]["bytes"]) as file:
            content = file.read()
        self._expect(name, hashlib.sha256(content).hexdigest())
        return content

    def _expect(self, name: str, sha256: str) -> None:
        if sha256 != self.manifest.files[name]["sha256"]:
            raise GuardError(f"{self.folder / name} is truncated or altered: its checksum differs. Copy it again.")


@contextlib.contextmanager
def _open(path: Path, max_bytes: int) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            hint = "The bundle is not signed." if path.name == SIGNATURE else "Pass the whole folder that `pack` wrote."
            raise GuardError(f"{path} is missing. {hint}")
        if path.stat().st_size > max_bytes:
            raise GuardError(f"{path} is altered or too large: it may hold at most {max_bytes:,} bytes.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise GuardError(f"Cannot read {path}: {error.strerror}.") from error
