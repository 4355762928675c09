"""How files become the classifier's input: from the options, a transform, timm's configuration and the images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from builder.images.sources import Source
from builder.options import Options
from builder.progress import note
from sdk.contract import FULL_SCALE, Contract, is_complex, pixel_kind
from sdk.errors import GuardError
from sdk.files.fitting import resized_size

FIRST_IMAGES = 8
PIPELINE = ("size", "resize", "fit", "interpolation", "grey", "mean", "std")


def first_images(holdout: Source, channels: int | None) -> list[np.ndarray]:
    return [holdout.pixels(row, channels) for row in range(min(len(holdout), FIRST_IMAGES))]


def input_channels(network: nn.Module) -> int | None:
    return next((weight.shape[1] for weight in network.parameters() if weight.ndim == 4), None)


def complete(options: Options, network: nn.Module, images: Sequence[np.ndarray], is_pretrained: bool) -> Options:
    """The options, with what `preprocess` or timm says of the pipeline.

    A checkpoint may have been trained with any pipeline. It gets timm's only if the user states no size, and the
    images have no one size either.
    """
    stated = {name for name in PIPELINE if getattr(options, name) is not None}
    if options.preprocess is not None:
        from builder.subject.transforms import read_transform  # imports torchvision and timm, which takes seconds

        if stated:
            raise GuardError(f"preprocess= states the whole pipeline. Leave out {', '.join(sorted(stated))}.")
        return replace(options, preprocess=None, **read_transform(options.preprocess))
    config = timm_config(network)
    has_geometry = bool(stated & {"resize", "fit"})
    needs_size = not has_geometry and "size" not in stated and len({image.shape[:2] for image in images}) > 1
    if config is None or not (is_pretrained or needs_size):
        return options
    size = options.size or tuple(config["input_size"][1:])
    own = {"size": size, "interpolation": config["interpolation"]}
    if not has_geometry and (geometry := timm_geometry(config, size)):
        own |= geometry
    elif not has_geometry and "size" not in stated:
        raise GuardError("This timm model pads its images, which a bundle cannot. Choose with --resize or --fit.")
    if is_pretrained or len(config["mean"]) == input_channels(network):
        own |= {"mean": config["mean"], "std": config["std"]}
    if own := {name: value for name, value in own.items() if name not in stated}:
        note(f"From timm's configuration: {as_flags(own)}")
    return replace(options, **own)


def timm_config(network: nn.Module) -> Mapping[str, Any] | None:
    config = getattr(network, "pretrained_cfg", None)
    return config if isinstance(config, Mapping) and "input_size" in config else None


def timm_geometry(config: Mapping[str, Any], size: tuple[int, ...]) -> dict[str, Any] | None:
    """The resize and crop of timm's evaluation transform at this size, or None where a bundle has no equivalent."""
    sides = tuple(math.floor(side / (config.get("crop_pct") or 0.875)) for side in size)
    mode = config.get("crop_mode") or "center"
    if mode == "squash":
        return {"resize": sides, "fit": "crop"}
    return {"resize": sides[0], "fit": "crop"} if mode == "center" and sides[0] == sides[1] else None


def contract_for(images: Sequence[np.ndarray], channels: int, options: Options) -> Contract:
    """The depth comes from the first images, and so does the size unless it is given."""
    first = images[0]
    kind = "float" if is_complex(first) else pixel_kind(first)
    if kind == "float" and not options.range and all(_is_8_bit(image) for image in images):
        kind = "uint8"  # 8-bit images after ToTensor: attacks on them must survive 8-bit rounding too
    if kind not in FULL_SCALE and not options.range:
        raise GuardError(f"Pixels of type {kind} have no known range. Declare it with --range LOW,HIGH.")
    height, width = options.size or resized_size(first.shape[0], first.shape[1], options.resize)
    low, high = options.range or (0, FULL_SCALE[kind])
    return Contract(
        channels,
        height,
        width,
        options.fit or (None if not options.size else "crop" if options.resize else "resize"),
        kind,
        low,
        high,
        resize=options.resize,
        interpolation=options.interpolation or "bilinear",
        grey=options.grey,
        magnitude=options.magnitude,
        stated_range=options.range is not None,
    )


def as_flags(settings: Mapping[str, Any]) -> str:
    """As they are typed on the command line."""
    words = []
    for name, value in settings.items():
        if name in ("mean", "std"):
            value = ",".join(f"{part:.3g}" for part in value)
        elif isinstance(value, tuple):
            value = value[0] if name == "size" and value[0] == value[1] else "x".join(map(str, value))
        words.append(f"--{name}" if value is True else f"--{name} {value}" if value else f"no --{name}")
    return " ".join(words)


def _is_8_bit(image: np.ndarray) -> bool:
    return not is_complex(image) and abs(255.0 * image - (255.0 * image).round()).max() < 1e-3
