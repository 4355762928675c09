import argparse
import collections
import datetime
import enum
import functools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from builder.subject.checkpoints import load_weights
from builder.subject.models import load_model
from builder.subject.unpickling import read_tensors
from sdk import GuardError


def network(depth=1):
    body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)), nn.Identity())
    return nn.Sequential(collections.OrderedDict(body=body, norm=nn.BatchNorm1d(4), head=nn.Linear(4, 3)))


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


class Settings(dict):
    pass


class Phase(enum.Enum):
    TRAIN = 1


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


TRAINED, AVERAGED = network(), network()
STATE = TRAINED.state_dict()
EXTRAS = {
    "args": argparse.Namespace(data=Path("data"), phase=Phase.TRAIN, make=functools.partial(nn.Linear, 2)),
    "best": {Phase.TRAIN: np.float64(0.97)},
    "history": collections.defaultdict(list, loss=[np.float32(1)]),
    "recent": collections.deque([1.0], 5),
    "settings": Settings(seen={1, 2}, when=datetime.datetime(2020, 1, 1), epochs=range(3)),
    "random": (np.random.RandomState(0), np.random.default_rng(0), random.Random(0), np.arange(3)),
    "optimizer": torch.optim.Adam(TRAINED.parameters()).state_dict(),
}


@pytest.fixture
def load(tmp_path):
    def run(checkpoint, key=None, model=None, **saving):
        torch.save(checkpoint, tmp_path / "model.pth", **saving)
        load_weights(model := model or network(), tmp_path / "model.pth", key=key)
        return model.head.weight

    return run


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": STATE, **EXTRAS},
        {"run": {"weights_g": prefixed("net.module.", STATE)}},
        {"state_dict": prefixed("model.", STATE) | {"criterion.weight": torch.ones(3), "steps": torch.ones(())}},
        STATE | {"epoch": 3, "total_ops": torch.ones(1), "head.total_ops": torch.ones(1)},
        {name.replace("body.", "body.module."): value for name, value in STATE.items() if "tracked" not in name},
        {"last": STATE, "best": STATE, "critic": nn.Linear(2, 2).state_dict()},
        [STATE, 3],
        TRAINED,
    ],
)
def test_the_one_set_that_fits_is_loaded(load, checkpoint):
    assert torch.equal(load(checkpoint), TRAINED.head.weight)


def test_a_checkpoint_from_before_zip_files(load):
    checkpoint = {"model": STATE, "args": argparse.Namespace(data=Path("data")), "best": np.float64(1)}
    assert torch.equal(load(checkpoint, _use_new_zipfile_serialization=False), STATE["head.weight"])


def test_no_code_runs(load, tmp_path):
    assert torch.equal(load({"model": STATE, "hook": Touch(tmp_path / "ran")}), TRAINED.head.weight)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": STATE, "ema": prefixed("module.", AVERAGED.state_dict())},
        {"state_dict": prefixed("model.", STATE) | prefixed("ema.", AVERAGED.state_dict())},
        {"model": STATE, "ema": dict(AVERAGED.named_parameters())},
        {"model": STATE, "ema": AVERAGED},
    ],
)
def test_the_user_chooses_between_plain_and_averaged_weights(load, checkpoint):
    with pytest.raises(GuardError, match=r"model, .*ema.*--weights-key"):
        load(checkpoint)
    assert torch.equal(load(checkpoint, "ema"), AVERAGED.head.weight)
    assert torch.equal(load(checkpoint, "model"), TRAINED.head.weight)
    with pytest.raises(GuardError, match="no weights under 'best'"):
        load(checkpoint, "best")


def test_a_deeper_or_shallower_network_does_not_fit(load):
    with pytest.raises(GuardError, match=r"the model has no body\.1"):
        load(network(2).state_dict())
    with pytest.raises(GuardError, match=r"lacks body\.1"):
        load(STATE, model=network(2))


def test_a_lazy_layer_takes_its_shape_from_the_weights(load):
    model = network()
    model.head = nn.LazyLinear(3)
    assert torch.equal(load(STATE, model=model), TRAINED.head.weight)


def test_googlenet_loads_as_torchvision_loads_its_published_weights(tmp_path):
    original = torchvision.models.googlenet(num_classes=5, transform_input=True, init_weights=False).eval()
    torch.save(original.state_dict(), tmp_path / "w.pth")
    loaded, images = load_model("torchvision:googlenet", tmp_path / "w.pth").eval(), torch.rand(1, 3, 32, 32)
    assert loaded.transform_input and torch.equal(loaded(images), original(images))


def test_densenets_early_names(tmp_path):
    original, loaded = (torchvision.models.DenseNet(2, (1, 1), 4, num_classes=3) for _ in range(2))
    early = {re.sub(r"(layer\d\.[a-z]+)(\d)", r"\1.\2", name): value for name, value in original.state_dict().items()}
    torch.save(early, tmp_path / "w.pth")
    load_weights(loaded, tmp_path / "w.pth")
    assert early.keys() != loaded.state_dict().keys()
    assert all(map(torch.equal, original.parameters(), loaded.parameters()))


def test_the_old_format_gives_what_the_new_one_gives_and_runs_no_code(tmp_path):
    shared = torch.arange(24.0).view(4, 6)
    content = {"whole": shared, "view": shared.T[1:, ::2], "half": shared.half(), "count": torch.tensor(3)}
    content |= {"none": torch.zeros(0), "layer": torch.nn.Linear(2, 3), "trap": Touch(tmp_path / "ran")}
    torch.save(content, tmp_path / "new.pth")
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    new, old = read_tensors(tmp_path / "new.pth"), read_tensors(tmp_path / "old.pth")
    assert len(old) == 7 and all(torch.equal(value, old[name]) for name, value in new.items())
    assert not (tmp_path / "ran").exists()
    (tmp_path / "old.pth").write_bytes((tmp_path / "old.pth").read_bytes()[:-2])
    with pytest.raises(GuardError, match="damaged"):
        read_tensors(tmp_path / "old.pth")
