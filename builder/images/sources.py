"""The forms that users' data comes in: folders, .npz files, arrays and torch Datasets. Pixels are read on demand."""

import os
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from builder.images import datasets
from builder.progress import note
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
    folder: Path | None = None  # where the class folders lie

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
    elif isinstance(data, tuple | list) and len(data) == 2 and _are_labels(data[1], data[0]):
        source = _dataset(*data)
    else:
        source = _dataset(data)
    if not len(source):
        raise GuardError(f"Found no images in {data}. The formats are {FORMAT_NAMES}.")
    return source


def _are_labels(second: Any, first: Any) -> bool:
    """Whether a pair is (images, labels), rather than two images or two rows."""
    are_sized = all(isinstance(part, Sized) and not isinstance(part, str | Mapping) for part in (first, second))
    is_row = isinstance(second, tuple | list) and any(map(datasets.is_image, second[:1]))
    return are_sized and not is_row and getattr(first, "ndim", 3) != 2 and getattr(second, "ndim", 1) <= 2


def _folder(folder: Path) -> Source:
    entries = listing.list_entries(folder)
    paths = list(filter(listing.is_image, entries))
    if skipped := sorted(set(entries) - set(paths)):
        note(f"Skipped {len(skipped)} entries of {folder} that are not images, such as {skipped[0].name!r}.")
    relative = [path.relative_to(folder) for path in paths]
    names = [path.as_posix() for path in relative]
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return Source(names, paths.__getitem__, None)
    if loose:
        raise GuardError(f"{folder / loose[0]} lies beside the class folders. Move it into its class, or remove it.")
    classes = [entry.name for entry in listing.visible_entries(folder) if entry.is_dir()]
    return Source(names, paths.__getitem__, [path.parts[0] for path in relative], classes, folder=folder)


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


def _dataset(dataset: Any, labels: Any = None) -> Source:
    """`labels`, if given beside the data set, replace its own."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")) or isinstance(dataset, Mapping):
        hint = f" Choose one of {', '.join(map(str, dataset))}." if isinstance(dataset, Mapping) else ""
        raise GuardError(
            f"Cannot take data from a {type(dataset).__name__}. Pass a path, an array or a map-style Dataset.{hint}"
        )
    if hasattr(dataset, "iloc") and dataset.ndim == 1:  # a column of pandas is indexed by its own keys
        dataset = list(dataset)
    if not len(dataset) or not isinstance(first := dataset[0], tuple | list | Mapping):
        return _indexed(len(dataset), dataset.__getitem__, labels, datasets.class_names(dataset, None))
    image = datasets.image_key(first)
    label = datasets.label_key(first, image, datasets.features_of(dataset))
    if labels is None and label is not None:
        labels = [dataset[index][label] for index in range(len(dataset))]
    classes = datasets.class_names(dataset, label)
    return _indexed(len(dataset), lambda index: datasets.as_image(dataset[index][image]), labels, classes)


def _indexed(count: int, item: Callable[[int], Any], labels: Any, classes: Any) -> Source:
    def read(index: int) -> Any:
        image = item(int(index))
        return image if inputs.is_file(image) else np.asarray(to_numpy(image))

    names = [f"image {index}" for index in range(count)]
    listed = [] if classes is None else np.asarray(classes).astype(str).tolist()
    repeats = Counter(listed)  # ImageNet has two cranes
    listed = [name if repeats[name] == 1 else f"{name} ({index})" for index, name in enumerate(listed)]
    if labels is not None:
        try:
            labels = np.array([datasets.as_label(label) for label in labels])
        except ValueError as error:
            raise GuardError("Each image must have one label: a name, a number or a one-hot row.") from error
    if labels is None or not count or (labels.dtype.kind == "i" and (labels == -1).all()):  # Hugging Face: unknown
        return Source(names, read, None, listed, bool(listed))
    if len(labels) != count:
        raise GuardError(f"There are {count} images but {len(labels)} labels.")
    if labels.size != count:  # one-hot rows
        labels = labels.argmax(1)
    labels = labels.reshape(count)
    if labels.dtype.kind in "US":
        texts = labels.astype(str).tolist()
        return Source(names, read, texts, listed or sorted(set(texts)), bool(listed))
    if (
        labels.dtype.kind == "O"
        or (labels % 1 != 0).any()
        or labels.min() < 0
        or (listed and labels.max() >= len(listed))
    ):
        raise GuardError("Labels must be class names, or whole numbers from 0 that index `classes`.")
    texts = [listed[label] if listed else str(label) for label in labels.astype(int).tolist()]
    return Source(names, read, texts, listed or sorted(set(texts), key=int), bool(listed))
