"""A bundle on disk: its manifest, its signature, and files whose every byte is verified as it is read."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sdk.contract import Contract
from sdk.errors import GuardError

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 2**24

MANIFEST = "manifest.json"
SIGNATURE = "manifest.sig"
GRAPH = "graph.pt"
WEIGHTS = "weights.safetensors"
PROBES = "probes.safetensors"
DETECTOR_ONNX = "detector.onnx"


def guard_onnx(precision: str) -> str:
    return f"guard-{precision}.onnx"


@dataclass(frozen=True)
class Manifest:
    input: Contract
    classes: tuple[str, ...]
    false_alarm_rate: float
    calibration: dict[str, list[float]]  # sorted scores of clean images, by variant
    files: dict[str, dict[str, Any]]  # name -> {"sha256", "bytes"}
    about: dict[str, Any] = field(default_factory=dict)  # how it was packed, and what was left out

    def to_bytes(self) -> bytes:
        content = json.loads(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, allow_nan=False))
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> "Manifest":
        try:
            content = json.loads(text)
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise GuardError(
                    f"it has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
                    "Upgrade advguard."
                )
            if content.pop("checksum") != _checksum(content) or content.pop("format_version") != FORMAT_VERSION:
                raise GuardError("it was altered after packing. Restore it; `builder calibrate` changes thresholds.")
            manifest = cls(**{**content, "input": Contract(**content["input"]), "classes": tuple(content["classes"])})
            manifest._validate()
        except GuardError as error:
            raise GuardError(f"Cannot use {MANIFEST}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            raise GuardError(f"{MANIFEST} is damaged ({error!r}). Copy the bundle again.") from error
        return manifest

    def _validate(self) -> None:
        for name, entry in self.files.items():
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*\.[a-z]+", name):
                raise GuardError(f"the name {name!r} is not a plain file inside the bundle.")
            if not isinstance(entry["sha256"], str) or not isinstance(entry["bytes"], int):
                raise ValueError(f"no checksum for {name}")
        if not isinstance(self.about["left_out"], dict):
            raise ValueError("left_out must be an object")
        if len(self.classes) < 2 or not all(isinstance(name, str) for name in self.classes):
            raise ValueError("the classes must be two or more names")
        for variant, scores in self.calibration.items():
            values = np.array(scores, np.float32)
            if values.ndim != 1 or not np.isfinite(values).all() or (np.diff(values) < 0).any():
                raise ValueError(f"the {variant} calibration scores are not finite and sorted")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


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
