"""The image, the label and the class names in a Dataset, as torchvision and Hugging Face give them."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdk import inputs
from sdk.arrays import to_numpy
from sdk.errors import GuardError
from sdk.files.formats import SUFFIXES

IMAGE_COLUMNS = ("image", "img", "pixel_values")
LABEL_COLUMNS = ("label", "labels", "target", "targets", "class", "category", "y")


def image_key(row: Any) -> Any:
    """The column or position of a row's image; pixels come before a path."""
    fields = _fields(row)
    images = [key for key in (*IMAGE_COLUMNS, *fields) if key in fields and is_image(as_image(fields[key]))]
    if not images:
        raise GuardError(f"A row of the data set holds no image: its fields are {', '.join(map(str, fields))}.")
    return min(images, key=lambda key: isinstance(fields[key], str | os.PathLike))


def label_key(row: Any, image: Any, features: Mapping[str, Any]) -> Any:
    """The column or position of a row's label, or None."""
    fields = {key: value for key, value in _fields(row).items() if value is not None and key != image}
    if not isinstance(row, Mapping):
        others = [key for key, value in fields.items() if not is_image(value)]
        return min(others, key=lambda key: key < image, default=None)
    if known := [key for key in LABEL_COLUMNS if key in fields]:
        return known[0]
    likely = [key for key in fields if hasattr(features.get(key), "names")]
    likely = likely or [key for key in fields if any(word in str(key).lower() for word in ("label", "class"))]
    if len(likely) > 1:
        raise GuardError(f"The rows have several labels: {', '.join(likely)}. Rename the classifier's to `label`.")
    return next(iter(likely), None)


def as_image(field: Any) -> Any:
    """Hugging Face leaves an image that it has not decoded as its bytes and path."""
    if isinstance(field, Mapping) and field.keys() == {"bytes", "path"}:
        field = field["bytes"] or field["path"]
    return io.BytesIO(field) if isinstance(field, bytes) else field


def as_label(field: Any) -> np.ndarray:
    """A label may come with more: first in a tuple, or in a dict."""
    if isinstance(field, Mapping):
        if (key := label_key(field, None, {})) is None:
            raise GuardError(f"The targets hold {', '.join(map(str, field))}, but no `label`.")
        return as_label(field[key])
    is_pair = isinstance(field, tuple) or (isinstance(field, list) and not all(map(np.isscalar, field)))
    return as_label(field[0]) if is_pair else np.asarray(to_numpy(field))


def features_of(dataset: Any) -> Mapping[str, Any]:
    """The columns of a Hugging Face data set, also inside a Subset."""
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return features
    return features_of(dataset.dataset) if hasattr(dataset, "dataset") else {}


def class_names(dataset: Any, label: Any) -> Sequence[str] | None:
    """In the order of the labels' numbers."""
    if parts := getattr(dataset, "datasets", None):  # ConcatDataset
        named = {tuple(names) for part in parts if (names := class_names(part, label))}
        if len(named) > 1:
            raise GuardError("The joined data sets have different classes, so their labels do not mean the same.")
        return next(iter(named), None)
    names = getattr(features_of(dataset).get(label), "names", getattr(dataset, "classes", None))
    if names is None:
        return class_names(dataset.dataset, label) if hasattr(dataset, "dataset") else None
    return [str(name[0] if isinstance(name, tuple) else name) for name in names]  # ImageNet lists synonyms


def _fields(row: Any) -> Mapping[Any, Any]:
    return row if isinstance(row, Mapping) else dict(enumerate(row))


def is_image(field: Any) -> bool:
    if isinstance(field, str | os.PathLike):
        return Path(field).suffix.lower() in SUFFIXES or os.path.isfile(field)
    is_nested_list = isinstance(field, list) and bool(field) and isinstance(field[0], list)
    return inputs.is_file(field) or is_nested_list or getattr(field, "ndim", 0) >= 2
