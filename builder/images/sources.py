"""The forms that users' data comes in: folders, .npz files, arrays and torch Datasets. Pixels are read on demand."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sdk import inputs
from sdk.arrays import to_numpy
from sdk.errors import GuardError
from sdk.files import listing
from sdk.files.formats import FORMAT_NAMES
from sdk.files.npy import to_channels_last
from sdk.files.reading import decode


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    item: Callable[[int], Any]  # a path, PIL image or array
    labels: Sequence[str] | None  # each image's class by name; None if unlabelled
    classes: Sequence[str] = ()  # every class that the data names
    ordered: bool = False  # whether `classes` is known to be in the order of the classifier's outputs

    def __len__(self) -> int:
        return len(self.names)

    def pixels(self, index: int, channels: int | None) -> np.ndarray:
        """H x W x C, as saved. `channels` tells the layout of arrays."""
        item = self.item(index)
        return decode(item, channels).pixels if inputs.is_file(item) else to_channels_last(item, channels)


def open_source(data: Any) -> Source:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if not path.exists():
            raise GuardError(f"{path} does not exist. Pass a folder of class folders, a folder of images or an .npz.")
        source = _folder(path) if path.is_dir() else _npz(path)
    elif isinstance(data, tuple) and len(data) == 2 and np.ndim(data[1]) == 1:
        source = _indexed(len(data[0]), data[0].__getitem__, to_numpy(data[1]), None)
    else:
        source = _dataset(data)
    if not len(source):
        raise GuardError(f"Found no images in {data}. The formats are {FORMAT_NAMES}.")
    return source


def _folder(folder: Path) -> Source:
    paths = listing.list_images(folder)
    relative = [path.relative_to(folder) for path in paths]
    names = [path.as_posix() for path in relative]
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return Source(names, paths.__getitem__, None)
    if loose:
        raise GuardError(f"{folder / loose[0]} lies beside the class folders. Move it into its class, or remove it.")
    classes = [entry.name for entry in listing.visible_entries(folder) if entry.is_dir()]
    return Source(names, paths.__getitem__, [path.parts[0] for path in relative], classes)


def _npz(path: Path) -> Source:
    try:
        with np.load(path, allow_pickle=False) as archive:
            if "images" not in archive:
                raise GuardError(
                    f"{path} holds {', '.join(archive)}, but no `images`. Save images, labels and classes."
                )
            labels, classes = archive.get("labels"), archive.get("classes")
            item, count = _rows_of(archive.zip, "images.npy")
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise GuardError(f"Cannot read {path} as an .npz of plain arrays: {error}") from error
    return _indexed(count, item, labels, classes)


def _rows_of(archive: zipfile.ZipFile, member: str) -> tuple[Callable[[int], np.ndarray], int]:
    """np.load cannot map an array inside an archive, so it is unpacked to a file that lives as long as the reader."""
    unpacked = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with archive.open(member) as packed:
        shutil.copyfileobj(packed, unpacked)
    unpacked.flush()
    images = np.load(unpacked.name, mmap_mode="r", allow_pickle=False)
    images.owner = unpacked
    return images.__getitem__, len(images)


def _dataset(dataset: Any) -> Source:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise GuardError(
            f"Cannot take data from a {type(dataset).__name__}. Pass a path, an array or a map-style Dataset."
        )
    if not len(dataset) or not isinstance(dataset[0], tuple | list | dict):
        return _indexed(len(dataset), dataset.__getitem__, None, None)
    first = dataset[0]
    image, label = ("image", "label") if isinstance(first, dict) else (0, 1)
    labelled = label in first if isinstance(first, dict) else len(first) > 1
    labels = np.array([np.asarray(dataset[i][label]) for i in range(len(dataset))]) if labelled else None
    return _indexed(len(dataset), lambda i: dataset[i][image], labels, getattr(dataset, "classes", None))


def _indexed(count: int, item: Callable[[int], Any], labels: Any, classes: Any) -> Source:
    def read(index: int) -> Any:
        image = item(int(index))
        return image if inputs.is_file(image) else np.asarray(to_numpy(image))

    names = [f"image {index}" for index in range(count)]
    listed = [] if classes is None else np.asarray(classes).astype(str).tolist()
    if labels is None:
        return Source(names, read, None, listed, bool(listed))
    labels = np.asarray(labels)
    if len(labels) != count:
        raise GuardError(f"There are {count} images but {len(labels)} labels.")
    if labels.size != count:  # one-hot rows
        labels = labels.argmax(1)
    labels = labels.reshape(count)
    if labels.dtype.kind in "US":
        texts = labels.astype(str).tolist()
        return Source(names, read, texts, listed or sorted(set(texts)), bool(listed))
    if count and ((labels % 1 != 0).any() or labels.min() < 0 or (listed and labels.max() >= len(listed))):
        raise GuardError("Labels must be class names, or whole numbers from 0 that index `classes`.")
    texts = [listed[label] if listed else str(label) for label in labels.astype(int).tolist()]
    return Source(names, read, texts, listed or sorted(set(texts), key=int), bool(listed))
