"""What a bundle takes as input, and how arrays are brought to that form."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sdk.arrays import Array, dtype_name, namespace, to_float32
from sdk.errors import GuardError

FULL_SCALE = {"uint8": 255, "uint16": 65535, "float": 1}
UNSCALED_KINDS = ("int8", "int16", "int32", "uint32")  # these mean nothing without a declared range
TOLERANCE = 1e-3  # de-normalising, or half precision, leaves pixels this far outside their range
MAX_VALUES = 2**26  # in one image
MAX_SATURATED = 0.1  # of a radar chip's pixels, unless a range is declared

INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "box", "hamming", "lanczos")
MAGNITUDES = ("linear", "peak", "db")
FORMAT_1_FIELDS = ("channels", "height", "width", "fit", "kind", "low", "high")
CHOICES = {
    "fit": (None, "crop", "resize"),
    "kind": (*FULL_SCALE, *UNSCALED_KINDS),
    "interpolation": INTERPOLATIONS,
    "grey": (None, "before", "after"),
    "magnitude": MAGNITUDES,
    "file_rules": (1, 2),
}


def pixel_kind(pixels: Array) -> str:
    name = dtype_name(pixels)
    kind = "float" if "float" in name else name
    if kind not in CHOICES["kind"]:
        raise GuardError(f"Pixels of type {name} have no known range. Pass uint8, uint16, or floats in [0, 1].")
    return kind


def is_complex(pixels: Array) -> bool:
    return "complex" in dtype_name(pixels)


@dataclass(frozen=True)
class Contract:
    channels: int
    height: int
    width: int
    fit: str | None = None  # how files of another size are brought to this one: "crop", "resize" or not at all
    kind: str = "uint8"  # the pixels that the bundle was packed with
    low: float = 0  # pixels of that kind span [low, high]; other kinds span their full scale
    high: float = 255
    resize: int | tuple[int, int] | None = None  # before the crop: the shorter side, or (height, width)
    interpolation: str = "bilinear"
    grey: str | None = None  # colour files turn grey "before" or "after" they are fitted, whatever the channels
    magnitude: str = "linear"  # how complex values become pixels
    stated_range: bool = False  # the user gave [low, high], even if it is the kind's full scale
    file_rules: int = 2  # 1 crops and decodes as bundles of format 1 do

    def __post_init__(self) -> None:
        if isinstance(self.resize, list):
            object.__setattr__(self, "resize", tuple(self.resize))
        if not all(type(side) is int and side > 0 for side in self.shape):
            raise GuardError(f"Image sides must be positive integers, not {self.shape}.")
        if self.channels * self.height * self.width > MAX_VALUES:
            raise GuardError(f"Images of {self.shape} pass the limit of {MAX_VALUES:,} values. Use a smaller size.")
        for name, allowed in CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise GuardError(f"Unknown {name} {value!r}. Choose from {', '.join(map(str, filter(None, allowed)))}.")
        if not 0 < self.high - self.low < float("inf"):
            raise GuardError(f"The pixel range {self.low},{self.high} must be finite and go from low to high.")
        if self.resize is not None:
            sides = self.resize if isinstance(self.resize, tuple) else (self.resize,) * 2
            if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
                raise GuardError(f"--resize takes a shorter side or a height and width, not {self.resize}.")
            if self.fit == "resize":
                raise GuardError("--resize comes before a crop. Leave out --fit resize, which takes the whole image.")

    @classmethod
    def from_manifest(cls, fields: dict[str, Any], format_version: int) -> "Contract":
        return cls(**fields, file_rules=1) if format_version == 1 else cls(**fields)

    def to_manifest(self, format_version: int) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FORMAT_1_FIELDS} if format_version == 1 else asdict(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def levels(self) -> int | None:
        """Steps between the darkest and the brightest pixel; None for floats."""
        return None if self.kind == "float" else round(self.high - self.low)

    @property
    def has_own_range(self) -> bool:
        return self.stated_range or (self.low, self.high) != (0, FULL_SCALE.get(self.kind))

    def span(self, kind: str) -> tuple[float, float]:
        """The values that stand for 0 and 1 in pixels of this kind."""
        if kind in FULL_SCALE and kind != self.kind:
            return 0, FULL_SCALE[kind]
        if kind != self.kind and not self.has_own_range:
            raise GuardError(
                f"Pixels of type {kind} have no known range. Pass uint8, uint16, or floats in [0, 1], or declare "
                "theirs with `pack --range LOW,HIGH`."
            )
        return self.low, self.high

    def as_batch(self, pixels: Array, channels_last: bool | None = None) -> Array:
        """An N x C x H x W view of one image or a batch, in either layout."""
        given = tuple(pixels.shape)
        first = given[-3:] == self.shape and channels_last is not True
        last = given[-3:] == (self.height, self.width, self.channels) and channels_last is not False
        if first and last and self.channels > 1:
            raise GuardError(f"The layout of {given} is ambiguous. Pass channels_last=True or channels_last=False.")
        if len(given) in (3, 4) and (first or last):
            batch = pixels if len(given) == 4 else pixels[None]
            return batch if first else namespace(batch).moveaxis(batch, 3, 1)
        if len(given) in (2, 3) and (1, *given[-2:]) == self.shape:
            return pixels[:, None] if len(given) == 3 else pixels[None, None]
        if given == (0,):
            return pixels.reshape(0, *self.shape)
        raise GuardError(
            f"Expected images of {self.channels} x {self.height} x {self.width} (channels first or last), got an array "
            f"of shape {given}. Arrays are never resized: resize it yourself, or pass files or PIL images."
        )

    def to_unit(self, batch: Array) -> tuple[Array, Array | None]:
        """float32 pixels in [0, 1], and which images are finite (None if all are). The others come back black."""
        kind = pixel_kind(batch)
        low, high = self.span(kind)
        unit = to_float32(batch)
        if (low, high) != (0, 1):
            unit = (unit - low if low else unit) / (high - low)
        if not len(unit) or (kind != "float" and (low, high) == (0, FULL_SCALE.get(kind))):
            return unit, None
        if (unit.min() >= 0) & (unit.max() <= 1):  # false for NaN
            return unit, None
        xp = namespace(unit)
        finite = xp.isfinite(batch).reshape(len(batch), -1).all(1) if kind == "float" else None
        if finite is not None:
            unit = xp.where(finite[:, None, None, None], unit, xp.zeros_like(unit))
        darkest, brightest = float(unit.min()), float(unit.max())
        if darkest < -TOLERANCE or brightest > 1 + TOLERANCE:
            raise GuardError(
                f"{kind} pixels must lie in [{low:g}, {high:g}], but these span "
                f"[{low + darkest * (high - low):.4g}, {low + brightest * (high - low):.4g}]. Divide 0..255 floats by "
                "255 and do not normalise: the bundle does that. Another range is declared by `pack --range LOW,HIGH`."
            )
        return unit.clip(0, 1), finite

    def from_unit(self, unit: Array) -> Array:
        """Floats that `to_unit` maps back to `unit`."""
        return unit * (self.high - self.low) + self.low if self.kind == "float" else unit

    def from_complex(self, samples: np.ndarray) -> np.ndarray:
        """Float pixels from the magnitudes of radar chips, which fill the last three axes. Outliers saturate."""
        level = np.abs(samples).astype(np.float32)
        finite, tiny, axes = np.isfinite(level), np.finfo(np.float32).tiny, (-3, -2, -1)
        level = np.where(finite, level, 0)
        if self.magnitude == "peak":
            level = level / level.max(axes, keepdims=True).clip(tiny)
        elif self.magnitude == "db":
            level = 20 * np.log10(level.clip(tiny))
        if self.has_own_range:
            level = (level - self.low) / (self.high - self.low)
        elif ((level > 1).mean(axes) > MAX_SATURATED).any():
            raise GuardError(
                f"over {MAX_SATURATED:.0%} of the magnitudes pass 1, up to {level.max():.4g}, and would turn white. "
                "Declare their scale with `pack --range LOW,HIGH`, or use `--magnitude peak`."
            )
        return self.from_unit(np.where(finite, level.clip(0, 1), np.float32("nan")))
