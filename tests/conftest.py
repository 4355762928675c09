import contextlib
import io
import shutil
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image
from torch import nn

import builder
from builder.bundling import assemble, export, onnx_graphs
from builder.bundling.seal import open_unsealed
from builder.cli import main
from builder.commands import demo
from builder.options import Effort
from sdk import Guard, GuardError, backends
from sdk.manifest import Manifest

torch.set_num_threads(1)  # the tests run in two processes, on tensors too small to share out
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SMALL = Effort(16, 12, 12_000, 150, 1, (96, 96))
TINY = Effort(16, 1, 128, 2, 1, (4, 4))
HAS_TORCHSCRIPT = backends.is_installed("torchscript")
BACKENDS = list(filter(backends.is_installed, ("torch", "torchscript", "onnx", "openvino")))
WITHOUT_TORCH = [name for name in BACKENDS if not name.startswith("torch")]
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs advguard[torchscript]")
KEY = "a key that must never be printed"


@pytest.fixture(scope="session")
def splits():
    return dict(zip(("train", "holdout", "test"), demo.digits(), strict=True))


@pytest.fixture(scope="session")
def model(splits):
    return demo.train_classifier(*splits["train"], epochs=5)


@pytest.fixture(scope="session")
def pixels(splits):
    return splits["test"][0].numpy()


@pytest.fixture(scope="session")
def bundle(model, splits, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed") / "bundle"
    data = {name: splits[name] for name in ("train", "holdout")}
    with patch.object(assemble, "FEWEST_MACS", 0):  # so that even this classifier gets a first pass
        builder.pack(model, **data, out=out, eps=demo.EPS, effort=SMALL, key=KEY, size=16, fit="crop", device="cpu")
    return out


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="session")
def exported_bundle(bundle, tmp_path_factory):
    """As the latest torch packs it: without TorchScript."""
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("exported") / "bundle")
    (folder / "graph.pt").unlink(missing_ok=True)
    return reseal(folder)


@pytest.fixture(scope="session", params=BACKENDS)
def any_guard(bundle, exported_bundle, request):
    return Guard.load(exported_bundle if request.param == "torch" else bundle, "cpu", request.param, "fp32")


@pytest.fixture(scope="session")
def guard(bundle):
    return Guard.load(bundle, "cpu", "onnx", "fp32")


@pytest.fixture
def one_graph(monkeypatch):
    """Exports take most of a tiny pack's time, so packs write one torch graph. Call this to get them all again."""
    writers = [(onnx_graphs, "write_onnx"), *[(export, "write_exported")] * HAS_TORCHSCRIPT]
    originals = [(module, name, getattr(module, name)) for module, name in writers]
    for module, name in writers:
        monkeypatch.setattr(module, name, Mock(side_effect=GuardError("not needed here")))
    return lambda: [monkeypatch.setattr(*original) for original in originals]


@pytest.fixture
def tiny_pack(model, splits, tmp_path, one_graph):
    """Packs with next to no training, for tests of everything around it."""

    def pack(network=model, out=tmp_path / "bundle", every_graph=False, **options):
        if every_graph:
            one_graph()
        holdout = tuple(part[:120] for part in splits["holdout"])
        defaults = {"holdout": holdout, "effort": TINY, "precisions": (), "key": KEY, "device": "cpu"}
        defaults |= {} if "twin_from" in options else {"pretrained_twin": "none"}
        return builder.pack(network, out=out, **defaults | options), out

    return pack


def reseal(folder, **changes):
    """A manifest that fits the folder's present files."""
    manifest = Manifest.from_bytes((folder / "manifest.json").read_bytes())
    (folder / "manifest.json").unlink()
    (folder / "manifest.json").write_bytes(open_unsealed(folder, replace(manifest, **changes)).manifest.to_bytes())
    return folder


@pytest.fixture(scope="session")
def test_folder(splits, tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), *splits["test"])


def write_folder(folder, images, labels, names=tuple("0123456789")):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(folder / names[label] / f"{index}.png")
    return folder


def command(*arguments):
    """The exit status, standard output and standard error of `python -m builder`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))
