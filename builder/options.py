"""Everything that can be asked of `pack`, and what each effort spends."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from sdk.calibration import COUNTED, images_needed
from sdk.contract import Contract
from sdk.errors import GuardError

FAMILIES = ("dense", "minimal", "sparse", "patch")
TRANSFORMS = ("shuffle", "flip", "ffx", "none")
FED_CHOICES = ("twin", "classifier", "both", "none")
PRECISIONS = ("fp16", "bf16", "int8")
THUMBNAIL_SIDE = 96


def is_photograph(shape: Sequence[int]) -> bool:
    """By its C x H x W: in colour, and no thumbnail."""
    return shape[0] == 3 and min(shape[1:]) > THUMBNAIL_SIDE


@dataclass(frozen=True)
class Effort:
    """Budgets are counts, never seconds, so that the same seed gives the same bundle on any CPU load."""

    twin_width: int  # the widest twin
    twin_epochs: int
    twin_samples: int  # caps the epochs on large data
    fed_steps: int
    attack_macs: float  # images attacked for the fusion, times the classifier's multiply-accumulates per image
    attack_images: tuple[int, int]  # the fewest and the most of those images


EFFORTS = {
    "quick": Effort(32, 12, 30_000, 400, 2e10, (4, 96)),
    "default": Effort(48, 70, 600_000, 1500, 1e11, (24, 400)),
    "thorough": Effort(64, 300, 5_000_000, 6000, 1e12, (128, 2000)),
}


@dataclass(frozen=True)
class Options:
    """The command line's flags, which are also the keywords of `builder.pack`. docs/reference.md explains each."""

    weights: Path | None = None
    weights_key: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: Any = None  # a side, or (height, width)
    resize: Any = None  # before the crop: the shorter side, or (height, width)
    fit: str | None = None
    interpolation: str | None = None
    grey: str | None = None
    bgr: bool = False
    preprocess: Any = None  # a torchvision or timm transform, in place of the pipeline's other options
    magnitude: str = "linear"
    range: tuple[float, float] | None = None
    classes: Sequence[str] | None = None
    masks: Path | None = None
    false_alarm_rate: float = 0.05
    false_alarms_of: str | None = None  # by default "correct", where the holdout has labels
    eps: float | None = None  # by default, what suits the images
    fed: str = "twin"
    max_accuracy_drop: float = 0.01
    min_accuracy: float | None = None
    transform: str = "none"
    harden: bool = True
    pretrained_twin: str | None = None
    twin_from: Path | None = None
    families: Sequence[str] = FAMILIES
    precisions: Sequence[str] = PRECISIONS
    effort: str | Effort = "default"
    key: bytes | str | None = None
    key_file: Path | None = None
    sign: Path | None = None
    seed: int = 0
    device: str = "auto"
    work_dir: Path | None = None

    def __post_init__(self) -> None:
        for name in ("weights", "masks", "key_file", "sign", "work_dir", "twin_from"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Path(getattr(self, name)))
        if self.pretrained_twin is not None:
            object.__setattr__(self, "pretrained_twin", str(self.pretrained_twin))
        for name, repeat in (("size", 2), ("mean", 1), ("std", 1)):
            if (value := getattr(self, name)) is not None:
                values = value.tolist() if hasattr(value, "tolist") else value
                object.__setattr__(self, name, (values,) * repeat if isinstance(values, int | float) else tuple(values))
        if self.resize is not None:
            sides = np.ravel(self.resize).tolist()
            object.__setattr__(self, "resize", sides[0] if len(sides) == 1 else tuple(sides))
        self._check_values()
        images_needed(self.false_alarm_rate)
        if self.classes is not None and len(self.classes) < 2:
            raise GuardError("--classes needs two or more names: a list with commas, or a .txt file with one a line.")
        if self.eps is not None and not 0 < self.eps < 1:
            raise GuardError(f"--eps is a share of the pixel range, such as 8/255, not {self.eps:g}.")
        choices: list[tuple[str, Any, Any]] = [
            ("false-alarms-of", [self.false_alarms_of or "all"], COUNTED),
            ("fed", [self.fed], FED_CHOICES),
            ("transform", [self.transform], TRANSFORMS),
            ("families", self.families or [""], FAMILIES),
            ("precisions", self.precisions, PRECISIONS),
            ("effort", [self.effort] * isinstance(self.effort, str), EFFORTS),
        ]
        for name, values, allowed in choices:
            if unknown := set(values) - set(allowed):
                raise GuardError(f"--{name} takes {', '.join(allowed)}, not {min(unknown)!r}.")

    def _check_values(self) -> None:
        """Each of these would otherwise fail late, or be ignored."""
        has_key = self.key is not None
        faults = {
            "key= must be a non-empty str or bytes.": has_key and not (isinstance(self.key, str | bytes) and self.key),
            "Pass either key= or --key-file.": has_key and self.key_file is not None,
            "--twin-from brings its own twin: leave out --pretrained-twin.": self.twin_from and self.pretrained_twin,
            "--transform needs a twin trained from nothing: leave out --pretrained-twin.": self.transform != "none"
            and self.pretrained_twin not in (None, "none"),
            "--weights-key needs --weights.": self.weights_key is not None and self.weights is None,
            "--size takes a side, or a height and a width.": self.size is not None and len(self.size) != 2,
            "--range takes LOW,HIGH.": self.range is not None and np.shape(self.range) != (2,),
            "--mean and --std must be finite.": not np.isfinite([*(self.mean or ()), *(self.std or ())]).all(),
            "--seed must be a whole number from 0.": not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63),
            "--min-accuracy must lie between 0 and 1.": not 0 <= (self.min_accuracy or 0) <= 1,
            "--max-accuracy-drop is a share, such as 0.01.": not -1 <= self.max_accuracy_drop <= 1,
            "--magnitude db needs its range, as --range=-40,10.": self.magnitude == "db" and self.range is None,
        }
        for message, applies in faults.items():
            if applies:
                raise GuardError(message)

    def eps_for(self, contract: Contract) -> float:
        """Unless one is given, the usual budget in the literature on such images."""
        return self.eps or (4 if is_photograph(contract.shape) else 8) / 255

    @property
    def budget(self) -> Effort:
        return EFFORTS[self.effort] if isinstance(self.effort, str) else self.effort

    def __repr__(self) -> str:
        return "Options(...)"  # keeps the key out of logs and tracebacks
