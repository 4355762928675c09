"""`python -m bench gpu`: all that a GPU has to show, in one run that needs no network."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.speed.latency import latency
from sdk import GuardError

TESTS = Path(__file__).parents[2] / "tests" / "test_cuda.py"
ARCHITECTURE, SIDE, EPOCHS = "resnet34", 128, 8  # as in the MSTAR benchmark
SECONDS = 2  # for each row


def gpu(bundle: Path | None, data: Path | None, device: str, out: Path) -> int:
    """Writes gpu.md and the latency files. The exit status is 1 if a test failed."""
    from sdk.backends.torch import resolve_device

    resolve_device(device)
    if bundle is None and not TESTS.exists():
        raise GuardError("Run this from a checkout of advguard, which has the tests, or pass --bundle.")
    out.mkdir(parents=True, exist_ok=True)
    sections, status = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        model, weights = None, None
        if bundle is None:
            status, printed = _run_tests()
            sections.append(f"## CUDA tests\n\n```\n{printed}\n```")
            (out / "gpu.md").write_text(sections[0])  # kept if a later step fails
            bundle, data, weights = (Path(scratch, name) for name in ("bundle", "test.npz", "weights.pt"))
            sections.append(f"## Pack\n\n```\n{_pack(bundle, data, weights, device)}\n```")
            model = f"torchvision:{ARCHITECTURE}"
        latency(bundle, data, [1, 32], device, ["torch"], model, weights, False, SECONDS, out)
    (out / "gpu.md").write_text("\n\n".join([*sections, "## Latency", (out / "latency.md").read_text()]))
    return int(status != 0)


def _run_tests() -> tuple[int, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(TESTS)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=TESTS.parents[1])
    return done.returncode, (done.stdout + done.stderr).strip()


def _pack(bundle: Path, data: Path, weights: Path, device: str) -> str:
    """The embedded digits, enlarged, stand in for a data set."""
    import torch

    import builder
    from bench import networks
    from builder.commands import demo
    from builder.images import decode_labelled, open_source
    from sdk.contract import Contract

    train, holdout, test = (
        (torch.nn.functional.interpolate(images.float(), SIDE, mode="bilinear").round().byte(), labels)
        for images, labels in demo.digits()
    )
    model = networks.build(ARCHITECTURE, channels=1).to(device)
    networks.train(model, decode_labelled(open_source(train), Contract(1, SIDE, SIDE), torch.device(device)), EPOCHS)
    torch.save(model.state_dict(), weights)
    np.savez(data, images=test[0].numpy())
    start = time.monotonic()
    settings = {"effort": "quick", "pretrained_twin": "none", "precisions": ["fp16"], "device": device}
    summary = builder.pack(model, train=train, holdout=holdout, out=bundle, **settings)
    return f"{summary}\n\nPacked in {time.monotonic() - start:.0f} s."
