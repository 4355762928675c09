import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import TINY, write_folder
from torch import nn

from bench import cli, networks, peers
from bench.harness import experiment
from bench.harness.cells import Cell
from bench.harness.data_sets import DataSet
from builder import options
from sdk.contract import Contract


@pytest.fixture
def small_mstar(splits, tmp_path, monkeypatch, one_graph):
    """The digits stand in for the radar chips, in `tmp_path`."""

    def small(*_):
        layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(200, 10)).eval()

    monkeypatch.setattr(networks, "build", small)
    monkeypatch.setattr(peers, "ART_EPOCHS", 1)
    monkeypatch.setitem(
        experiment.DATA_SETS, "mstar", replace(experiment.DATA_SETS["mstar"], contract=Contract(1, 16, 16))
    )
    monkeypatch.setitem(options.EFFORTS, "default", TINY)
    for split, count in (("train", 600), ("holdout", 140), ("test", 80)):
        images, labels = (part[:count] for part in splits[split])
        write_folder(tmp_path / split, images, labels)
        if split != "train":
            write_folder(tmp_path / "regions" / split, (images > 20).byte() + (images > 200), labels)
    # The two splits' files share names here, so either's regions serve.
    for split in ("test", "holdout"):
        shutil.copytree(tmp_path / "regions" / split, tmp_path / "regions", dirs_exist_ok=True)


def test_every_part_of_the_detection_benchmark_runs(small_mstar, tmp_path):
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
        ",".join(parts := [part for part in cli.PARTS if part != "sources"]),
        "--device",
        "cpu",
    ]
    assert cli.main([str(word) for word in arguments + scale]) == 0
    results = json.loads((tmp_path / "out/mstar-resnet34.json").read_text())
    assert set(results) == set(parts)
    assert {"ED", "STD", "LID", "Mahalanobis", "ART", "pytorch-ood KNN"} <= set(results["baselines"]["methods"])
    assert results["baselines"]["methods"]["ED"]["auroc"] == pytest.approx(
        results["baselines"]["methods"]["pytorch-ood energy"]["auroc"], abs=1e-3
    )
    # The same figures again, from the cached examples and the bundle alone.
    again = experiment.Experiment(
        "mstar-resnet34", tmp_path, None, 3, 24, None, None, tmp_path / "cache", torch.device("cpu")
    )
    test, benign, found = again.split("test"), again.benign("test"), again.examples("test", Cell("CW", "R2"))
    change = found.pixels.int() - torch.from_numpy(test[found.sources].pixels())
    assert len(found) > 5 and change.any() and not change[again.regions(test[found.sources]) == 0].any()
    assert (again.guard.check(found.pixels.numpy()).label != test.classes[found.sources]).all()
    clean, attacked = (again.guard.check(seen.pixels.numpy()) for seen in (benign, found))
    cell = results["guard"]["methods"]["advguard"]["cells"]["CW R2"]
    for key, counted in (("auroc", clean.label == np.tile(test.classes, 2)), ("auroc_all", slice(None))):
        assert cell[key] == pytest.approx((attacked.score[:, None] > clean.score[counted]).mean(), abs=5e-3)
    assert results["unfamiliar"]["methods"]["its familiarity test"]["cells"]["Uniform noise"]["auroc"] > 0.99
    assert "FED, fresh attacks" in (tmp_path / "out/mstar-resnet34.md").read_text()


def test_the_sar_papers_protocol(small_mstar, tmp_path):
    places = ["--data", tmp_path, "--cache", tmp_path / "cache", "--out", tmp_path / "out", "--device", "cpu"]
    arguments = ["papers", "mstar-resnet34", *places, "--fed-epochs", 1, "--train-epochs", 10]
    for more in (["CW R2", "--methods", "baselines,fed,rate+statistics,pack"], ["energy-aware FGSM global"]):
        assert cli.main([*map(str, arguments), "--cells", *more]) == 0
    cells = json.loads((tmp_path / "out/paper-mstar-resnet34-plain.json").read_text())["cells"]
    assert list(cells) == ["CW R2", "energy-aware FGSM global"]
    cell = cells["CW R2"]
    tuned = cell["FED, 1 epochs"]
    assert tuned["paper"]["of"] == cell["success"][0] > 5
    # So short a tuning leaves the energies almost as they were.
    assert tuned["paper"]["auroc"] == pytest.approx(cell["ED, high energy alone"]["paper"]["auroc"], abs=0.02)
    assert cell["FED, 1 epochs, ten times the rate, batch normalisation learning"] != tuned
    assert "(92.8)" in (tmp_path / "out/paper-mstar-resnet34-plain.md").read_text()
    assert cli.main([*map(str, arguments), "--cells", "CW R9"]) == 2


def test_the_twin_papers_protocol_counts_attacks_aimed_at_the_true_class(small_mstar, tmp_path, monkeypatch):
    monkeypatch.setitem(experiment.DATA_SETS, "cifar10", experiment.DATA_SETS["mstar"])
    places = ["--data", tmp_path, "--cache", tmp_path / "cache", "--out", tmp_path / "out", "--device", "cpu"]
    assert cli.main(["papers", "cifar10-resnet18", *map(str, places), "--train-epochs", "10"]) == 0
    results = json.loads((tmp_path / "out/paper-cifar10-resnet18.json").read_text())
    assert results["images"] == [176, 44] and min(results["accuracy"]["clean"].values()) > 0.8
    assert results["accuracy"]["JSMA"]["plain"] > 0.05
    figures = results["Keyed twin"]["JSMA"]
    assert figures["fooled"]["examples"] < figures["all"]["examples"] == 44
    assert 30 < figures["both right"]["examples"] <= 44


def test_photographs_have_their_own_cells_and_the_sources_part(model, splits, tmp_path, monkeypatch, one_graph):
    network = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), model)
    nn.init.constant_(network[0].weight, 1 / 3)
    monkeypatch.setattr(experiment, "load_model", lambda *_: network)
    monkeypatch.setitem(experiment.DATA_SETS, "imagenet", DataSet(Contract(3, 16, 16), ((0.0,), (1.0,)), 10, 0.1))
    monkeypatch.setitem(options.EFFORTS, "default", TINY)
    for split in ("holdout", "test"):
        write_folder(tmp_path / split, *(part[:160] for part in splits[split]))
    places = ["--data", tmp_path, "--cache", tmp_path / "cache", "--out", tmp_path / "out", "--device", "cpu"]
    arguments = ["detection", "imagenet-resnet50", *places, "--images", 8, "--parts", "others,sources"]
    assert cli.main(list(map(str, arguments))) == 0
    results = json.loads((tmp_path / "out/imagenet-resnet50.json").read_text())
    assert any(name.startswith("PGD through JPEG") for name in results["others"]["success"])
    assert results["sources"]["rows"]["As they are"]["Right answers flagged"]["total"] > 30


def test_monitoring_raises_no_alert_on_clean_images(bundle, test_folder, capsys):
    assert cli.main(["monitoring", str(bundle), "--data", str(test_folder), "--shifted", "32"]) == 0
    assert re.search(r"\| Clean \| 297 \| .* \| none \|", capsys.readouterr().out)
