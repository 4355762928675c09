"""A pytest-benchmark suite over each Python interface, for any bundle:  BUNDLE=bundle/ pytest bench/suite.py"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import foolbox
import numpy as np
import pytest
import torch

from builder import attacks
from builder.subject import ChannelsLast
from sdk import Guard, backends
from sdk.backends.torch import unprofiled
from sdk.bundle import Bundle
from sdk.files import list_images, read_image

BUNDLE = os.environ["BUNDLE"]
BACKENDS = backends.usable(Bundle.open(BUNDLE), backends.Runtime())
EPS = 8 / 255
FOOLBOX = {  # with the settings of ours
    "PGD": (foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25), EPS),
    "CW": (foolbox.attacks.L2CarliniWagnerAttack(1, 30, 0.01, 0, 1, False), None),
    "DeepFool": (foolbox.attacks.L2DeepFoolAttack(steps=30, overshoot=0.01), None),
}


@pytest.fixture(scope="module", params=BACKENDS)
def guard(request: Any) -> Guard:
    return Guard.load(BUNDLE, backend=request.param)


def images(guard: Guard, count: int) -> np.ndarray:
    """Files from the folder in IMAGES if that is set, which attacks need to be realistic; otherwise noise."""
    if "IMAGES" not in os.environ:
        return np.random.default_rng(0).integers(256, size=(count, *guard.contract.shape), dtype=np.uint8)

    paths = list_images(Path(os.environ["IMAGES"]))
    return np.stack([read_image(paths[i], guard.contract) for i in np.linspace(0, len(paths) - 1, count, dtype=int)])


@pytest.mark.parametrize("batch", [1, 32, 320])
def test_check(benchmark: Any, guard: Guard, batch: int) -> None:
    assert (
        len(
            benchmark.pedantic(
                guard.check, [images(guard, batch)], rounds=max(64 // batch, 1), warmup_rounds=batch < 99
            )
        )
        == batch
    )


@pytest.mark.parametrize("batch", [1, 32])
def test_check_with_logits(benchmark: Any, guard: Guard, batch: int) -> None:
    pixels = images(guard, batch)
    assert len(benchmark(guard.check, pixels, guard.check(pixels).logits)) == batch


def test_python_overhead(benchmark: Any, monkeypatch: Any) -> None:
    """`check` with the runtime's answer prepared, which leaves our own code."""
    guard = Guard.load(BUNDLE, backend="onnx")
    pixels = images(guard, 1)
    outputs = guard._backend.run(guard.contract.to_unit(pixels)[0], None)
    monkeypatch.setattr(guard._backend, "run", lambda *_: outputs)
    assert len(benchmark(guard.check, pixels)) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_load(benchmark: Any, backend: str) -> None:
    assert benchmark.pedantic(Guard.load, [BUNDLE], {"backend": backend}, rounds=2).backend == backend


@pytest.mark.parametrize("step", ["calibrate on 100", "check"])
def test_wrap(benchmark: Any, step: str) -> None:
    packed = Guard.load(BUNDLE)
    pixels = images(packed, 100)
    wrap = partial(Guard.wrap, packed.differentiable().classifier, pixels)
    assert benchmark.pedantic(wrap) if step != "check" else len(benchmark(wrap().check, pixels[:1])) == 1


@pytest.mark.parametrize("library", ["advguard", "foolbox"])
@pytest.mark.parametrize("name", FOOLBOX)
def test_attack(benchmark: Any, name: str, library: str) -> None:
    packed = Guard.load(BUNDLE, "cpu")
    clean = torch.from_numpy(packed.contract.to_unit(images(packed, 8))[0])
    model, (theirs, eps) = ChannelsLast(packed.differentiable().classifier, clean).eval(), FOOLBOX[name]
    ours = attacks.ATTACKS[name].at(EPS)
    labels = model(clean).argmax(1)
    with unprofiled():
        if library == "advguard":
            found = benchmark.pedantic(attacks.run_attack, [ours, model, clean, attacks.Goal(labels, levels=None)])[0]
        else:
            found = benchmark.pedantic(
                theirs, [foolbox.PyTorchModel(model, (0, 1), "cpu"), clean, labels], {"epsilons": eps}
            )[1]
    benchmark.extra_info["fooled"] = int((model(found).argmax(1) != labels).sum())
    assert benchmark.extra_info["fooled"] > 0
