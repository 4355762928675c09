import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdk import Guard, GuardError
from sdk.backends.cuda_graphs import BUCKETS, Recording, run_in_buckets
from sdk.backends.torch import Backend

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def doubling(size):
    images, output = torch.full((size, 1), torch.nan), torch.empty(size, 1)
    return Recording(images, [output], lambda: torch.mul(images, 2, out=output))


@given(st.lists(st.integers(1, 100), min_size=2, max_size=4))
def test_buckets_pad_split_and_never_share_their_buffers(sizes):
    recordings = {size: doubling(size) for size in BUCKETS}
    batches = [torch.rand(size, 1) for size in sizes]
    results = [run_in_buckets(recordings, batch) for batch in batches]
    assert all(torch.equal(result, 2 * batch) for (result,), batch in zip(results, batches, strict=True))


def test_models_and_graphs_move_whole_to_a_second_device(tmp_path):
    command = [sys.executable, "-c", "import runpy; runpy.run_path('tests/second_device.py', run_name='__main__')"]
    done = subprocess.run([*command, tmp_path], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.stdout.endswith("graphs ran\n"), done.stderr


@needs_cuda
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_cuda_agrees_with_the_cpu(bundle, guard, pixels, precision, graphs):
    on_gpu, expected = Guard.load(bundle, precision=precision, cuda_graphs=graphs), guard.check(pixels)
    assert on_gpu.device.startswith("cuda")
    for count in (1, 3, 33, len(pixels)):
        verdict = on_gpu.check(torch.from_numpy(pixels[:count]).cuda())
        assert verdict.score.is_cuda
        assert (verdict.label.cpu().numpy() == expected.label[:count]).mean() > 0.99
        assert (on_gpu.check(pixels[:count]).flagged == expected.flagged[:count]).mean() > 0.96


@needs_cuda
def test_graphs_under_threads_and_beside_other_cuda_work(bundle, pixels):
    on_gpu = Guard.load(bundle, precision="fp32", cuda_graphs=True)
    expected = on_gpu.check(pixels).score

    def work(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.rand(256, 256, device="cuda").square().sum()
            return on_gpu.check(pixels[start : start + 3]).score

    with ThreadPoolExecutor(8) as pool:
        for start, found in enumerate(pool.map(work, range(200))):
            np.testing.assert_allclose(found, expected[start : start + 3], atol=0.05)


@needs_cuda
def test_a_uint8_cuda_tensor_needs_no_host_sync(bundle, pixels):
    on_gpu, images = Guard.load(bundle, precision="fp32", cuda_graphs=True), torch.from_numpy(pixels[:4]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        verdict = on_gpu.check(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(verdict) == 4


@needs_cuda
def test_a_model_that_cannot_be_captured_runs_without_graphs(bundle, guard, pixels, monkeypatch):
    classify = Backend.classify
    monkeypatch.setattr(Backend, "classify", lambda self, images: classify(self, images) + 0 * images.sum().item())
    on_gpu = Guard.load(bundle, precision="fp32", cuda_graphs=None)
    assert (on_gpu.check(pixels).label == guard.check(pixels).label).mean() > 0.99
    assert torch.rand(8, device="cuda").max() < 1  # a failed capture must leave the host's random numbers working
    with pytest.raises(GuardError, match="cannot run"):
        Guard.load(bundle, precision="fp32", cuda_graphs=True)


@needs_cuda
def test_the_exported_graph_is_captured(exported_bundle, guard, pixels):
    on_gpu = Guard.load(exported_bundle, cuda_graphs=True)
    assert on_gpu.backend == "torch"
    assert (on_gpu.check(pixels).label == guard.check(pixels).label).mean() > 0.99


@needs_cuda
def test_a_bundle_packed_on_cuda_runs_on_a_cpu(tiny_pack, pixels):
    _, out = tiny_pack(device="cuda", precisions=["fp16"])
    assert len(Guard.load(out, "cpu").check(pixels)) == len(pixels)
