import csv
import io
import json

import numpy as np
import pytest
import torch
from conftest import TINY, command, reseal
from PIL import Image

from builder import options
from builder.commands import demo
from sdk import Guard


@pytest.fixture
def files(guard, pixels, tmp_path):
    noise = np.random.default_rng(0).integers(2, size=(20, 16, 16), dtype=np.uint8) * 255
    Image.fromarray(pixels[guard.check(pixels).score.argmin(), 0]).save(tmp_path / "clean.png")
    Image.fromarray(noise[guard.check(noise).score.argmax()]).save(tmp_path / "odd.png")
    (tmp_path / "broken.png").write_text("not a picture")
    return [tmp_path / name for name in ("clean.png", "odd.png", "broken.png")]


def test_check_tells_clean_from_flagged_from_failed(bundle, files):
    assert [command("check", bundle, *files[:count])[0] for count in (1, 2, 3)] == [0, 1, 2]
    _, printed, errors = command("check", bundle, *reversed(files), "--json")
    assert [(row["flagged"], bool(row["error"])) for row in json.loads(printed)] == [
        (True, True),
        (True, False),
        (False, False),
    ]
    assert "broken.png" in errors
    assert command("check", bundle.parent / "absent", files[0])[0] == 2


def test_file_names_stay_text(bundle, files, monkeypatch):
    monkeypatch.chdir(files[0].parent)
    name = files[0].rename('=SUM(1,2) "x"\n\x1b[2J.png').name
    (row,) = csv.DictReader(io.StringIO(command("check", bundle, name, "--csv")[1]))
    assert row["file"] == '\'=SUM(1,2) "x"\\n\\x1b[2J.png'
    table = command("check", bundle, name)[1]
    assert "\x1b" not in table and len(table.splitlines()) == 2
    assert json.loads(command("check", bundle, name, "--json")[1])[0]["file"] == name


def test_inspect(bundle):
    assert "at most 5% false alarms" in command("inspect", bundle)[1]
    assert json.loads(command("inspect", bundle, "--json")[1])["format_version"] == 2


def test_class_names_cannot_steer_the_terminal(bundle_copy):
    printed = command("inspect", reseal(bundle_copy, classes=["\x1b[2J\nPromise"] * 10))[1]
    assert "\x1b" not in printed and printed.count("\nPromise") == 1


def test_pack_from_the_command_line(model, test_folder, tmp_path, monkeypatch, one_graph):
    monkeypatch.setitem(options.EFFORTS, "quick", TINY)
    torch.export.save(torch.export.export(model, (torch.zeros(2, 1, 16, 16),)), tmp_path / "model.pt2")
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    status, printed, _ = command(
        *(
            "pack",
            "--model",
            tmp_path / "model.pt2",
            "--holdout",
            test_folder,
            "--out",
            tmp_path / "out",
            "--effort",
            "quick",
        ),
        *("--eps", "16/255", "--size", "16x16", "--key-file", tmp_path / "key", "--precisions", "none"),
    )
    assert status == 0 and "Latency" in printed and "Caught, DeepFool" in printed
    assert Guard.load(tmp_path / "out").bundle.manifest.about.eps == 16 / 255


def test_demo(monkeypatch, one_graph):
    monkeypatch.setattr(demo, "EFFORT", TINY)
    status, printed, _ = command("demo")
    assert status == 0 and "DeepFool  fooled the classifier" in printed
