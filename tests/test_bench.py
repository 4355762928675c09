import json
import re
import shutil
import xml.etree.ElementTree

import numpy as np
import pytest
import torch
from conftest import TINY, write_folder
from torch import nn

from bench import cli, experiment, metrics, networks, peers
from bench.cells import region_mask
from builder import options
from sdk.contract import Contract


def test_metrics_on_known_scores():
    found = metrics.measure({"cell": (np.arange(100.0), np.array([49.5, 96.5, 200, 300]))})
    assert (found["caught_5"], found["caught_1"]) == (0.75, 0.5)
    assert found["auroc"] == pytest.approx((0.5 + 0.97 + 2) / 4)
    low, high = found["cells"]["cell"]["auroc_interval"]
    assert low < found["auroc"] < high


def test_regions():
    labels = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 2]])[None, None]
    assert [int(region_mask(labels, name).sum()) for name in ("R1", "R2", "R3")] == [6, 2, 1]
    assert region_mask(labels, "global") is None


@pytest.mark.parametrize(
    ("architecture", "channels", "millions"),
    [
        ("resnet34", 1, 21.28),
        ("densenet121", 1, 6.96),
        ("vgg16", 1, 134.31),
        ("resnet18", 3, 11.17),
        ("resnet56", 3, 0.85),
    ],
)
def test_the_papers_networks(architecture, channels, millions):
    with torch.device("meta"):
        network = networks.build(architecture, channels)
        outputs = networks.logits_and_layers(network, torch.empty(2, channels, 32, 32))
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)
    assert outputs["logits"].shape == (2, 10) and len(outputs) >= 5


def test_every_part_of_the_detection_benchmark_runs(splits, tmp_path, monkeypatch):
    def small(*_):
        layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(200, 10)).eval()

    monkeypatch.setattr(networks, "build", small)
    monkeypatch.setattr(peers, "ART_EPOCHS", 1)
    monkeypatch.setitem(experiment.CONTRACTS, "mstar", Contract(1, 16, 16))
    monkeypatch.setitem(options.EFFORTS, "default", TINY)
    for split, count in (("train", 600), ("holdout", 100), ("test", 80)):
        images, labels = (part[:count] for part in splits[split])
        write_folder(tmp_path / split, images, labels)
        if split != "train":
            write_folder(tmp_path / "regions" / split, (images > 20).byte() + (images > 200), labels)
    # The two splits' files share names here, so either's regions serve.
    for split in ("test", "holdout"):
        shutil.copytree(tmp_path / "regions" / split, tmp_path / "regions", dirs_exist_ok=True)
    arguments = [
        "detection",
        "mstar-resnet34",
        "--data",
        tmp_path,
        "--cache",
        tmp_path / "cache",
        "--out",
        tmp_path / "out",
    ]
    scale = [
        "--train-epochs",
        3,
        "--images",
        24,
        "--fed-epochs",
        0.3,
        "--parts",
        ",".join(cli.PARTS),
        "--device",
        "cpu",
    ]
    assert cli.main([str(word) for word in arguments + scale]) == 0
    results = json.loads((tmp_path / "out/mstar-resnet34.json").read_text())
    assert set(results) == set(cli.PARTS)
    assert {"ED", "STD", "LID", "Mahalanobis", "ART", "pytorch-ood KNN"} <= set(results["baselines"]["methods"])
    assert results["baselines"]["methods"]["ED"]["auroc"] == pytest.approx(
        results["baselines"]["methods"]["pytorch-ood energy"]["auroc"], abs=1e-3
    )
    assert "FED, fresh attacks" in (tmp_path / "out/mstar-resnet34.md").read_text()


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


def test_monitoring_raises_no_alert_on_clean_images(bundle, test_folder, capsys):
    assert cli.main(["monitoring", str(bundle), "--data", str(test_folder), "--shifted", "32"]) == 0
    assert re.search(r"\| Clean \| 297 \| .* \| none \|", capsys.readouterr().out)
