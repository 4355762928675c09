import json
import os

import numpy as np
from conftest import command
from PIL import Image

from sdk.files import list_images
from sdk.files.listing import list_entries


def test_links_give_each_file_once_and_circles_are_entries(tmp_path):
    for name in ("scan/a", "scan/b", "outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "x.png").touch()
    root = tmp_path / "scan"
    links = {
        "0-latest": "scan/b",
        "a/to-b": "scan/b",
        "b/to-a": "scan/a",
        "more": "outside",
        "up": ".",
        "me": "scan/me",
    }
    for name, target in links.items():
        (root / name).symlink_to(tmp_path / target)
    names = [path.relative_to(root).as_posix() for path in list_entries(root)]
    assert names == ["a/to-b", "a/x.png", "b/to-a", "b/x.png", "me", "more/x.png", "up"]
    assert list_images(root) == [root / name for name in names if name.endswith(".png")]


def test_a_scan_judges_or_names_every_entry(bundle, pixels, tmp_path):
    images, others = ["a.png", "frame_0001", "b.jpe", ".hidden.png"], ["notes.txt", "empty.npy", "pipe.png", "loop"]
    for name in images:
        Image.fromarray(pixels[0, 0]).save(tmp_path / name, "PNG")
    (tmp_path / "notes.txt").write_text("not a picture")
    (tmp_path / ".DS_Store").write_text("clutter")
    np.save(tmp_path / "empty.npy", np.zeros((0, 0, 3), np.uint8))
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    status, printed, errors = command("check", bundle, tmp_path, "--json", "--backend", "onnx")
    failed = {os.path.basename(row["file"]): bool(row["error"]) for row in json.loads(printed)}
    assert failed == dict.fromkeys(images, False) | dict.fromkeys(others, True)
    assert status == 2 and "4 of 8 files were not judged" in errors
