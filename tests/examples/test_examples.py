import os
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pyarrow.parquet
import pytest
import torch
import uvicorn
from conftest import TINY, write_folder
from torch import nn

from bench import networks
from builder import options
from builder.evaluation import run
from builder.evaluation.plan import Plan
from sdk.files import list_images

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, one_graph):
    monkeypatch.setitem(options.EFFORTS, "quick", TINY)
    monkeypatch.setitem(run.PLANS, "quick", Plan(2, 40, 3, 1, (10,), 2, 2, 2, 1, 64, False))

    def start(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return start


def test_quick_start(example, bundle, guard, test_folder):
    path = list_images(test_folder)[0]
    assert example("quick_start.py", bundle, path).startswith(f"{path}: {guard.check(path).label[0]}. ")


def test_own_model(example, tmp_path):
    assert "of 297 flagged" in example("own_model.py", tmp_path / "bundle")


def test_mstar_on_digits(example, splits, tmp_path, monkeypatch):
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 12 * 12, 10)
    monkeypatch.setattr(networks, "build", lambda *_, **__: nn.Sequential(*layers))
    folders = [write_folder(tmp_path / name, *splits[name]) for name in ("train", "holdout")]
    printed = example("mstar.py", *folders, tmp_path / "out", "--size", 16, "--epochs", 3, "--effort", "quick")
    assert "Holds the whole bundle" in printed and (tmp_path / "out/report/report.html").exists()


def test_photographs_on_digits(example, model, splits, tmp_path):
    (tmp_path / "net.py").write_text(
        "from builder.commands.demo import *\n"
        "def make():\n"
        "    return nn.Sequential(nn.Conv2d(3, 1, 1), train_classifier(*digits()[0], epochs=0))"
    )
    network = nn.Sequential(nn.Conv2d(3, 1, 1), model)
    network[0].weight.data = torch.tensor([0.229, 0, 0]).view(1, 3, 1, 1)  # undoes the normalisation
    network[0].bias.data.fill_(0.485)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    photos = write_folder(tmp_path / "photos", *splits["holdout"])
    flags = "--model", f"{tmp_path}/net.py:make", "--size", 16, "--effort", "quick"
    printed = example("photographs.py", photos, tmp_path / "weights.pt", tmp_path / "out", *flags)
    assert "Judgement" in printed and (tmp_path / "out/report/report.html").exists()


def test_red_team(example, bundle, test_folder):
    assert example("red_team.py", bundle, test_folder).endswith("of 32 images\n")


def test_service(bundle, guard, test_folder, monkeypatch):
    monkeypatch.setenv("BUNDLE", str(bundle))
    server = uvicorn.Server(
        uvicorn.Config(runpy.run_path(str(EXAMPLES / "service.py"))["create_app"](), log_level="error")
    )
    paths = list_images(test_folder)[::5]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=address, trust_env=False, timeout=30) as client, ThreadPoolExecutor(16) as pool:
                answers = list(pool.map(lambda path: client.post("/check", content=path.read_bytes()).json(), paths))
                assert client.post("/check", content=b"not a picture").status_code == 400
                metrics = client.get("/metrics").text
        finally:
            server.should_exit = True
            thread.join()
    records = guard.check(paths).records()
    assert answers == [
        {"class": None if row["flagged"] else row["class"], "flagged": row["flagged"]} for row in records
    ]
    assert 'advguard_verdicts_total{reason="non_finite_input"} 0.0' in metrics and 'kind="burst"} 0.0' in metrics
    assert f"advguard_batch_size_sum {len(paths)}.0" in metrics


def test_ray_scan(bundle, guard, test_folder, tmp_path):
    arguments = [sys.executable, EXAMPLES / "ray_scan.py", bundle, test_folder, tmp_path / "out"]
    on_loopback = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(arguments, check=True, timeout=240, env=on_loopback)
    found = {row["file"]: row["flagged"] for row in pyarrow.parquet.read_table(tmp_path / "out").to_pylist()}
    paths = list_images(test_folder)
    assert found == dict(zip(map(str, paths), guard.check(paths).flagged.tolist(), strict=True))
    assert "not empty" in subprocess.run(arguments, capture_output=True, text=True, timeout=60).stderr
