import contextlib
import importlib.util
import io
import shutil

import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

import builder
from builder.cli import main
from builder.commands import demo
from builder.options import Effort
from sdk import Guard

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SMALL = Effort(16, 12, 12_000, 150, 1, (96, 96))
TINY = Effort(16, 1, 128, 2, 1, (4, 4))
BACKENDS = ["torchscript", "onnx"] + ["openvino"] * bool(importlib.util.find_spec("openvino"))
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
    builder.pack(model, **data, out=out, eps=demo.EPS, effort=SMALL, key=KEY, size=16, fit="crop", device="cpu")
    return out


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="session", params=BACKENDS)
def any_guard(bundle, request):
    return Guard.load(bundle, "cpu", request.param)


@pytest.fixture(scope="session")
def guard(bundle):
    return Guard.load(bundle, "cpu", "onnx")


@pytest.fixture
def tiny_pack(model, splits, tmp_path):
    """Packs with next to no training, for tests of everything around it."""

    def pack(network=model, out=tmp_path / "bundle", **options):
        holdout = tuple(part[:100] for part in splits["holdout"])
        defaults = {"holdout": holdout, "effort": TINY, "precisions": (), "key": KEY, "device": "cpu"}
        return builder.pack(network, out=out, **defaults | options), out

    return pack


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
