"""A torchvision or timm transform, read into the options that give the same pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import transforms as timm_transforms
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

from sdk.errors import GuardError

# What `weights.transforms()` returns for torchvision's classifiers.
PRESET = type(models.ResNet18_Weights.DEFAULT.transforms())
# Steps are matched by their exact type, as a subclass may do anything.
TO_UNIT_TENSOR = (v1.ToTensor, v2.ToTensor, timm_transforms.MaybeToTensor)
TO_BYTE_TENSOR = (v1.PILToTensor, v2.PILToTensor, v2.ToImage, timm_transforms.MaybePILToTensor)
TO_FLOAT = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
HARMLESS = (torch.nn.Identity, v2.Identity, v2.RGB, v2.ToPureTensor)


def read_transform(transform: Any) -> dict[str, Any]:
    """Keywords of `Options`. Anything but a resize, a centre crop, grey and normalisation is refused."""
    found: dict[str, Any] = {}
    holds = "picture"  # then "bytes", then "floats", which are (pixels in [0, 1] - mean) / std
    mean, std = np.zeros(1), np.full(1, 1 / 255)
    for step in _steps(transform):
        kind = type(step)
        if kind in (v1.Resize, v2.Resize) and not found.keys() & {"resize", "size"} and step.max_size is None:
            if holds != "picture":
                raise _refusal(step, "It resizes a tensor, which gives other pixels than resizing a PIL image.")
            sides = np.ravel(step.size).tolist()
            found |= {"resize": sides[0] if len(sides) == 1 else tuple(sides), "interpolation": _interpolation(step)}
        elif kind in (v1.CenterCrop, v2.CenterCrop) and "size" not in found:
            found |= {"size": tuple(step.size), "fit": "crop"}
        elif kind in (v1.Grayscale, v2.Grayscale) and holds == "picture":
            found.setdefault("grey", "after" if "resize" in found else "before")
        elif kind in TO_UNIT_TENSOR and holds == "picture":
            holds, std = "floats", np.ones(1)
        elif kind in TO_BYTE_TENSOR:
            holds = "bytes" if holds == "picture" else holds
        elif kind in TO_FLOAT and holds != "picture" and step.dtype in (torch.float32, torch.float64):
            std = np.ones(1) if holds == "bytes" and getattr(step, "scale", True) else std
            holds = "floats"
        elif kind in TO_FLOAT and holds == "bytes" and step.dtype == torch.uint8:
            pass
        elif kind in (v1.Normalize, v2.Normalize) and holds == "floats":
            mean, std = mean + std * np.ravel(step.mean), std * np.ravel(step.std)
        elif kind not in HARMLESS and not (kind in (v1.ToPILImage, v2.ToPILImage) and holds == "picture"):
            raise _refusal(step, "A bundle can resize once, then crop the centre, turn grey and normalise.")
    if holds != "floats":
        raise GuardError("preprocess= must end in the float tensor that the model takes. Add ToTensor().")
    if "size" not in found and isinstance(found.get("resize"), tuple):
        found |= {"size": found.pop("resize"), "fit": "resize"}
    return found | {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform) in (v1.Compose, v2.Compose, torch.nn.Sequential):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    elif type(transform) is PRESET:
        yield v1.Resize(transform.resize_size, transform.interpolation)
        yield from (v1.CenterCrop(transform.crop_size), v1.ToTensor(), v1.Normalize(transform.mean, transform.std))
    else:
        yield transform


def _interpolation(resize: Any) -> str:
    mode = resize.interpolation
    name = Image.Resampling(mode).name.lower() if isinstance(mode, int) else getattr(mode, "value", mode)
    return name.removesuffix("-exact")  # Pillow's nearest is the exact one


def _refusal(step: Any, cause: str) -> GuardError:
    return GuardError(
        f"The step {type(step).__name__} of preprocess= has no equivalent in a bundle. {cause} Pass the transform that "
        "you serve with, or state it with size, resize, interpolation, bgr, mean and std."
    )
