import json
import xml.etree.ElementTree

from conftest import TINY
from torch import nn

from bench import cli, networks
from bench.speed import gpu, latency
from builder import options, subject


def test_latency_reports_every_column(bundle, tmp_path):
    arguments = [
        "latency",
        str(bundle),
        "--batches",
        "2",
        "--backends",
        "onnx",
        "--seconds",
        "0.02",
        "--out",
        str(tmp_path),
    ]
    assert cli.main(arguments) == 0
    rows = {row["name"]: row for row in json.loads((tmp_path / "latency.json").read_text())["rows"]}
    assert {"bare, traced", "guard, onnx fp32", "bare, onnx fp32"} <= set(rows)
    assert {"p50_ms", "p99_ms", "speed_up", "overhead_percent", "peak_mib"} <= set(rows["guard, onnx fp32"])
    assert xml.etree.ElementTree.parse(tmp_path / "latency.svg").getroot().tag.endswith("svg")


def test_the_gpu_command_rehearses_on_a_cpu(tmp_path, monkeypatch, one_graph):
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 10)
    for name, value in {"SIDE": 8, "EPOCHS": 3, "SECONDS": 0.02, "_run_tests": lambda: (1, "1 failed")}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(networks, "build", lambda *_, **__: nn.Sequential(*layers))
    monkeypatch.setattr(subject, "load_model", lambda *_: nn.Sequential(*layers))
    monkeypatch.setattr(latency, "_cold", lambda *_: {})
    monkeypatch.setitem(options.EFFORTS, "quick", TINY)
    assert cli.main(["gpu", "--device", "cpu", "--out", str(tmp_path)]) == 1
    page = (tmp_path / "gpu.md").read_text()
    assert all(part in page for part in ("1 failed", "Packed in", "297 real images", "guard, torch fp32"))
