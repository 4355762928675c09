"""What a bundle says of itself, and how that is written and read."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from sdk.bands import Bands
from sdk.calibration import Calibration
from sdk.contract import Contract
from sdk.errors import GuardError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class About:
    """How a bundle was packed. None stands for what was not done, or not recorded."""

    advguard: str
    images: dict[str, int]  # how many trained the twin, fitted the fusion head, and calibrated
    duplicates: int
    model_labelled: list[str]  # the sets for which the classifier's labels stood in
    effort: str
    eps: float
    fed: str
    transform: str
    harden: bool
    twin_width: int
    twin_eps: float  # the budget that hardening reached
    twin_accuracy: float
    twin_view: float | None = None  # the share of each side that its trunk sees
    twin_choice: str | None = None  # why it is pretrained, or is not
    pretrained_twin: str | None = None  # the accurate trunk's architecture, and after a comma the hardened one's
    twin_sides: list[int] | None = None  # the pixels a side that each of those sees
    twin_is_tuned: bool | None = None
    hardened_accuracy: float | None = None  # of the second trunk
    fed_changed_labels: list[int] | None = None  # so many, of so many
    accuracy: float | None = None
    caught: dict[str, list[int]] | None = None  # in format 1, by attack: so many, of so many
    attack_scores: dict[str, list[float]] | None = None  # of the trial's examples, by attack, to judge any threshold by
    labels_kept: dict[str, float] | None = None  # by variant, against fp32
    left_out: dict[str, str] = field(default_factory=dict)  # graphs, backends and variants, each with the reason


@dataclass(frozen=True)
class Manifest:
    input: Contract
    classes: tuple[str, ...]
    false_alarm_rate: float
    about: About
    false_alarms_of: str = "all"
    calibration: dict[str, list[float]] = field(default_factory=dict)  # sorted scores of clean images, by variant
    calibration_correct: dict[str, list[float]] = field(default_factory=dict)  # of those that were labelled right
    bands: dict[str, Bands] = field(default_factory=dict)  # of the variants that may serve as a first pass
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> {"sha256", "bytes"}
    format_version: int = FORMAT_VERSION

    def calibration_for(self, variant: str, rate: float | None = None, of: str | None = None) -> Calibration:
        """With the bundle's own promise, unless another is asked for."""
        rate = self.false_alarm_rate if rate is None else rate
        correct = self.calibration_correct.get(variant)
        return Calibration(self.calibration[variant], rate, correct, of or self.false_alarms_of)

    def caught(self, threshold: float) -> dict[str, list[int]]:
        """By attack: how many examples of the pack's trial score over `threshold`, and how many there are."""
        scores = self.about.attack_scores or {}
        return {kind: [sum(score > threshold for score in found), len(found)] for kind, found in scores.items()}

    def to_bytes(self) -> bytes:
        content = asdict(self) | {"input": self.input.to_manifest(self.format_version)}
        content["about"] = {name: value for name, value in content["about"].items() if value is not None}
        if self.format_version == 1:
            del content["false_alarms_of"], content["calibration_correct"], content["bands"]
        content = json.loads(json.dumps(content, allow_nan=False))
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
            if content.pop("checksum") != _checksum(content) or version not in range(1, FORMAT_VERSION + 1):
                raise GuardError("it was altered after packing. Restore it; `builder calibrate` changes thresholds.")
            typed = {
                "input": Contract.from_manifest(content["input"], version),
                "classes": tuple(content["classes"]),
                "about": About(**content["about"]),
                "bands": {variant: Bands(**bands) for variant, bands in content.get("bands", {}).items()},
            }
            manifest = cls(**content | typed)
            manifest._validate()
        except GuardError as error:
            raise GuardError(f"Cannot use {MANIFEST}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            raise GuardError(f"{MANIFEST} is damaged ({error!r}). Copy the bundle again.") from error
        return manifest

    def _validate(self) -> None:
        for name, entry in self.files.items():
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*\.[a-z0-9]+", name):
                raise GuardError(f"the name {name!r} is not a plain file inside the bundle.")
            if not isinstance(entry["sha256"], str) or not isinstance(entry["bytes"], int):
                raise ValueError(f"no checksum for {name}")
        if not isinstance(self.about.left_out, dict):
            raise ValueError("left_out must be an object")
        if len(self.classes) < 2 or not all(isinstance(name, str) for name in self.classes):
            raise ValueError("the classes must be two or more names")
        for variant, scores in (*self.calibration.items(), *self.calibration_correct.items()):
            values = np.array(scores, np.float32)
            if values.ndim != 1 or not np.isfinite(values).all() or (np.diff(values) < 0).any():
                raise ValueError(f"the {variant} calibration scores are not finite and sorted")


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
