import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import write_folder
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from builder.images.folders import refuse_folder_of_splits
from builder.images.sources import open_source
from sdk import GuardError

IMAGES = torch.arange(6, dtype=torch.uint8).view(6, 1, 1, 1).expand(6, 1, 5, 5).contiguous()
LABELS, NAMES = [0, 0, 1, 1, 2, 2], ["ant", "bee", "cat"]
PICTURES = [Image.fromarray(image[0].numpy()) for image in IMAGES]
PAIRS = list(zip(PICTURES, LABELS, strict=True))


class Table(list):
    """As a Hugging Face data set: rows are dicts, and a column of class labels has `names`."""

    def __init__(self, rows, label):
        super().__init__(rows)
        self.features = {label: SimpleNamespace(names=NAMES)}


def undecoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def assert_kept(data, labels):
    source = open_source(data)
    assert [source.pixels(row, 1).max() for row in range(6)] == list(range(6))
    assert source.labels == [str(label) for label in labels]


@pytest.mark.parametrize(
    "data",
    [
        [IMAGES, LABELS],
        (IMAGES, np.eye(3)[LABELS]),
        (IMAGES, torch.tensor(LABELS)[:, None]),
        (PICTURES, tuple(LABELS)),
        (TensorDataset(IMAGES), LABELS),
        [(picture, f"{label}.png", label) for picture, label in PAIRS],
        [(picture, label, 99) for picture, label in PAIRS],
        [(picture, (label, "night")) for picture, label in PAIRS],
        [(picture, {"id": 7, "label": label}) for picture, label in PAIRS],
        [(label, picture) for picture, label in PAIRS],
    ],
)
def test_labels_paired_with_anything_are_kept(data):
    assert_kept(data, LABELS)


@pytest.mark.parametrize(("image", "label"), [("image", "label"), ("img", "labels"), ("photo", "species")])
@pytest.mark.parametrize("form", [lambda picture: picture, undecoded])
def test_hugging_face_rows_keep_their_names(image, label, form):
    table = Table([{"id": 3, image: form(picture), label: index} for picture, index in PAIRS], label)
    assert_kept(Subset(table, range(6)), [NAMES[index] for index in LABELS])


def test_hidden_labels_are_none_and_several_labels_are_refused():
    assert open_source(Table([{"image": picture, "label": -1} for picture in PICTURES], "label")).labels is None
    with pytest.raises(GuardError, match="fine_label, coarse_label"):
        open_source([{"img": picture, "fine_label": 0, "coarse_label": 1} for picture in PICTURES])


def test_parts_of_an_image_folder_keep_its_classes(tmp_path):
    folder = ImageFolder(write_folder(tmp_path, IMAGES, LABELS, NAMES))
    halves = [Subset(Subset(folder, range(3)), range(3)), Subset(folder, range(3, 6))]
    assert_kept(ConcatDataset(halves), [NAMES[index] for index in LABELS])
    assert open_source(halves[0]).classes == NAMES


def test_skipped_files_are_counted(tmp_path, capsys):
    write_folder(tmp_path, IMAGES, LABELS, NAMES)
    (tmp_path / "ant/0.png").rename(tmp_path / "ant/0.015")
    (tmp_path / "README.txt").touch()
    assert len(open_source(tmp_path)) == 6 and "Skipped 1 " in capsys.readouterr().err


@pytest.mark.parametrize(("outer", "class_count"), [(["train", "val"], 3), (["train", "val"], 2), (["photos"], 3)])
def test_a_folder_too_high_names_the_one_meant(tmp_path, outer, class_count):
    for name in outer:
        write_folder(tmp_path / name, IMAGES, LABELS, NAMES)
    with pytest.raises(GuardError, match=f"ant, bee, cat.*{tmp_path / outer[-1]}"):
        refuse_folder_of_splits(open_source(tmp_path), class_count, None)


def test_classes_may_have_subfolders(tmp_path):
    for name in ("bus", "car", "train"):
        write_folder(tmp_path / name, IMAGES, LABELS, ["day", "dusk", "night"])
    refuse_folder_of_splits(open_source(tmp_path), 3, None)
