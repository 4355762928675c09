import errno
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import BACKENDS, HAS_TORCHSCRIPT, Wrapped
from torch import nn

from builder.bundling import export, onnx_graphs
from builder.compute import seeded
from builder.networks import keyed
from sdk import Guard, GuardError
from sdk.backends.graphs import Parts


def test_the_keyed_transforms_export(tiny_pack, monkeypatch):
    """One pack serves all three: they run one after another."""
    makers = [keyed.TRANSFORMS[name] for name in ("shuffle", "flip", "ffx")]
    monkeypatch.setitem(keyed.TRANSFORMS, "ffx", lambda *given: nn.Sequential(*(make(*given) for make in makers)))
    summary, _ = tiny_pack(transform="ffx", every_graph=True)
    assert summary.manifest.about.left_out.keys() == (set() if HAS_TORCHSCRIPT else {"TorchScript"})


def test_a_model_without_an_onnx_form_still_packs(tiny_pack, model, pixels):
    network = Wrapped(model, after=lambda logits: logits + 0 * logits.kthvalue(2, 1, True).values)
    summary, out = tiny_pack(network, precisions=["int8"], every_graph=True)
    assert "kthvalue" in summary.manifest.about.left_out["onnx"] and "Left out: int8" in str(summary)
    assert len(Guard.load(out).check(pixels)) == len(pixels)
    with pytest.raises(GuardError, match="no ONNX"):
        Guard.load(out, backend="onnx")


def test_adaptive_pooling_to_any_size_runs_on_every_backend(tiny_pack, pixels):
    with seeded(0):
        pools = map(nn.AdaptiveAvgPool2d, [(7, 7), (3, None), 2])
        network = nn.Sequential(nn.Conv2d(1, 4, 3, 4, 1), nn.ReLU(), *pools, nn.Flatten(), nn.LazyLinear(10))
        expected = network(torch.from_numpy(pixels) / 255).detach()
    _, out = tiny_pack(network, holdout=pixels[:100], min_accuracy=0, every_graph=True)
    for backend in BACKENDS:
        np.testing.assert_allclose(Guard.load(out, "cpu", backend).check(pixels).logits, expected, atol=1e-4)


@pytest.mark.skipif("openvino" not in BACKENDS, reason="needs OpenVINO")
def test_a_crash_inside_openvino_leaves_only_openvino_out(tiny_pack, monkeypatch):
    run, crash = subprocess.run, [sys.executable, "-c", "import os; os._exit(139)"]
    monkeypatch.setattr(subprocess, "run", lambda _, **options: run(crash, **options))
    summary, out = tiny_pack(precisions=["int8"], every_graph=True)
    assert {"openvino", "int8-openvino"} <= summary.manifest.about.left_out.keys()
    assert Guard.load(out, "cpu").backend == "onnx"


def test_a_trace_that_baked_in_the_batch_size_is_refused(tiny_pack, model):
    with pytest.raises(GuardError, match="batch"):
        tiny_pack(Wrapped(model, after=lambda logits: logits.index_select(0, torch.arange(len(logits)))))


def test_an_export_that_differs_is_never_published(tiny_pack, model, tmp_path, monkeypatch):
    name = "write_torchscript" if HAS_TORCHSCRIPT else "write_exported"
    write, skewed = getattr(export, name), Wrapped(model, after=lambda logits: logits * 1.01)
    monkeypatch.setattr(export, name, lambda parts, *rest: write(Parts(skewed, parts.twin, parts.fusion), *rest))
    with pytest.raises(GuardError, match="differs"):
        tiny_pack()
    assert not (tmp_path / "bundle").exists()


def test_a_full_disk_stops_the_pack(tiny_pack, monkeypatch):
    monkeypatch.setattr(onnx_graphs, "write_onnx", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(GuardError, match="disk is full"):
        tiny_pack()
