"""What a bundle takes as input, and how arrays are brought to that form."""

from dataclasses import asdict, dataclass
from typing import Any

from sdk.arrays import Array, dtype_name, namespace, to_float32
from sdk.errors import GuardError

FULL_SCALE = {"uint8": 255, "uint16": 65535, "float": 1}
TOLERANCE = 1e-3  # de-normalising, or half precision, leaves pixels this far outside their range
MAX_VALUES = 2**26  # in one image


def pixel_kind(pixels: Array) -> str:
    name = dtype_name(pixels)
    kind = "float" if "float" in name else name
    if kind not in FULL_SCALE:
        raise GuardError(f"Pixels of type {name} have no known range. Pass uint8, uint16, or floats in [0, 1].")
    return kind


@dataclass(frozen=True)
class Contract:
    channels: int
    height: int
    width: int
    fit: str | None = None  # how files of another size are brought to this one: "crop", "resize" or not at all
    kind: str = "uint8"  # the pixels that the bundle was packed with
    low: float = 0  # pixels of that kind span [low, high]; other kinds span their full scale
    high: float = 255

    def __post_init__(self) -> None:
        if not all(type(side) is int and side > 0 for side in self.shape):
            raise GuardError(f"Image sides must be positive integers, not {self.shape}.")
        if self.channels * self.height * self.width > MAX_VALUES:
            raise GuardError(f"Images of {self.shape} pass the limit of {MAX_VALUES:,} values. Use a smaller size.")
        if self.fit not in (None, "crop", "resize") or self.kind not in FULL_SCALE:
            raise GuardError(f"Unknown fit {self.fit!r} or pixel type {self.kind!r}. The fits are crop and resize.")
        if not 0 < self.high - self.low < float("inf"):
            raise GuardError(f"The pixel range {self.low},{self.high} must be finite and go from low to high.")

    @classmethod
    def from_manifest(cls, fields: dict[str, Any], format_version: int) -> "Contract":
        return cls(**fields)

    def to_manifest(self, format_version: int) -> dict[str, Any]:
        return asdict(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def levels(self) -> int | None:
        """Steps between the darkest and the brightest pixel; None for floats."""
        return None if self.kind == "float" else round(self.high - self.low)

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
        low, high = (self.low, self.high) if kind == self.kind else (0, FULL_SCALE[kind])
        unit = to_float32(batch)
        if (low, high) != (0, 1):
            unit = (unit - low if low else unit) / (high - low)
        if not len(unit) or (kind != "float" and (low, high) == (0, FULL_SCALE[kind])):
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
