import numpy as np
import pytest
import torch
from conftest import write_folder
from torch import nn
from torch.utils.data import TensorDataset

from builder.commands.pack import prepare
from builder.learning.stages import Stages
from builder.options import Options
from builder.subject.classifier import Classifier
from sdk import GuardError

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture
def holdout(splits):
    return tuple(part[:200] for part in splits["holdout"])


@pytest.fixture
def prepared(model, holdout, tmp_path):
    def run(network=model, holdout=holdout, train=None, **options):
        return prepare(network, train, holdout, Options(device="cpu", **options), Stages(tmp_path))[0]

    return run


def accuracy(recipe):
    images = recipe.splits.calibration
    return (recipe.subject.classifier(images.images()).argmax(1) == images.labels()).float().mean()


def test_a_wrong_class_order_is_named_and_its_fix_works(prepared, holdout, tmp_path):
    folder = write_folder(tmp_path / "data", *holdout, WORDS)
    with pytest.raises(GuardError, match=f"--classes {','.join(WORDS)}"):
        prepared(holdout=folder)
    assert accuracy(prepared(holdout=folder, classes=WORDS)) > 0.9


def test_two_swapped_classes_are_caught(prepared, holdout, tmp_path):
    with pytest.raises(GuardError, match="--classes a,c,b,d"):
        prepared(holdout=write_folder(tmp_path / "data", *holdout, "acbdefghij"))


class Spread(nn.Module):
    """Twelve outputs, of which the digits take `places`."""

    def __init__(self, model, places):
        super().__init__()
        self.model, self.mix = model, nn.Linear(10, 12)
        self.mix.weight.data, self.mix.bias.data = torch.eye(12)[:, places], torch.full((12,), -50.0)
        self.mix.bias.data[places] = 0

    def forward(self, x):
        return self.mix(self.model(x))


@pytest.mark.parametrize(
    "order", [[str(n) for n in range(12)], sorted(str(n) for n in range(12)), list("abcdefghijkl")]
)
def test_numbered_folders_and_missing_classes_get_the_right_labels(prepared, model, holdout, tmp_path, order):
    places = [0, 1, 2, 3, 5, 6, 7, 9, 10, 11]
    recipe = prepared(Spread(model, places), write_folder(tmp_path / "data", *holdout, [order[p] for p in places]))
    assert [recipe.subject.classes[p] for p in places] == [order[p] for p in places]
    assert accuracy(recipe) > 0.9


def test_missing_and_doubled_normalisation(prepared, model):
    expects_normalised = Classifier(model, (-1.0,), (2.0,))  # undoes (x - 0.5) / 0.5
    sensitive = Classifier(model, (0.0,), (255.0,))  # takes 0..255
    with pytest.raises(GuardError, match=r"--mean 0 --std 0\.00392"):
        prepared(sensitive)
    assert accuracy(prepared(expects_normalised, mean=0.5, std=0.5)) > 0.9
    with pytest.raises(GuardError, match="--mean"):
        prepared(mean=3, std=0.2)
    with pytest.raises(GuardError, match="one value for each"):
        prepared(mean=(0.4, 0.4, 0.4), std=(0.2, 0.2, 0.2))


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([nn.Softmax(1)], "softmax"),
        ([nn.LogSoftmax(1)], "softmax"),
        ([nn.Linear(10, 1), nn.Sigmoid()], "sigmoid"),
        ([nn.BatchNorm1d(10, track_running_stats=False), nn.Linear(10, 10)], "batch"),
        ([nn.Unflatten(1, (2, 5))], "one row of logits"),
    ],
)
def test_outputs_that_cannot_be_guarded(prepared, model, ending, message):
    with pytest.raises(GuardError, match=message):
        prepared(nn.Sequential(model, *ending))


def test_too_few_images_says_how_many(prepared, holdout):
    with pytest.raises(GuardError, match="2995 to calibrate"):
        prepared(holdout=tuple(part[:50] for part in holdout), false_alarm_rate=0.001)


def test_no_image_is_in_two_splits(prepared, splits, holdout):
    mixed = tuple(torch.cat([held, seen[:40], held[:5]]) for held, seen in zip(holdout, splits["train"], strict=True))
    sets = prepared(holdout=mixed, train=splits["train"]).splits
    assert sets.duplicates == 45
    digests = np.concatenate([np.unique(part.digests) for part in (sets.train, sets.fit, sets.calibration)])
    assert len(digests) == len(set(digests)) and len(sets.fit) + len(sets.calibration) == 200
    with pytest.raises(GuardError, match="200 duplicates"):
        prepared(train=holdout)


def test_every_form_of_data_gives_the_same_images(prepared, holdout, tmp_path):
    images, labels = holdout
    np.savez_compressed(tmp_path / "last.npz", images=images.permute(0, 2, 3, 1), labels=labels[:, None])
    np.savez(tmp_path / "named.npz", images=images[:, 0], labels=labels, classes=WORDS)
    np.savez(tmp_path / "one-hot.npz", images=images, labels=np.eye(10)[labels])
    folder = write_folder(tmp_path / "folder", *holdout)
    (folder / ".DS_Store").touch()
    expected = prepared().splits.calibration.fingerprint()
    for data in (*tmp_path.glob("*.npz"), folder, TensorDataset(*holdout), TensorDataset(images / 255, labels)):
        assert prepared(holdout=data).splits.calibration.fingerprint() == expected
    assert prepared(holdout=tmp_path / "named.npz").subject.classes == WORDS


def test_bad_data_is_named(prepared, holdout, tmp_path):
    folder = write_folder(tmp_path / "data", *holdout)
    (folder / "3/broken.png").write_text("not a picture")
    np.savez(tmp_path / "keys.npz", x=holdout[0])
    for data, message in (
        (folder, r"broken\.png"),
        (tmp_path / "keys.npz", "no `images`"),
        (tmp_path / "absent", "does not exist"),
        ((holdout[0] / 255 - 0.5, holdout[1]), "do not normalise"),
    ):
        with pytest.raises(GuardError, match=message):
            prepared(holdout=data)


class Ending(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: (x.flatten(1) - 0.5, model(x)),
        lambda model, x: {"maps": x, "probabilities": model(x).softmax(1), "out": model(x)},
        lambda model, x: model(x).squeeze(),
        lambda model, x: torch.autocast("cpu")(model)(x),
    ],
)
def test_models_with_their_usual_outputs(prepared, model, holdout, call):
    classifier, images = prepared(Ending(model, call)).subject.classifier, holdout[0] / 255
    for count in (1, 3):
        torch.testing.assert_close(classifier(images[:count]), model(images[:count]), atol=0.3, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"key": ""},
        {"key": 7},
        {"seed": -1},
        {"eps": 1e-3},
        {"weights_key": "ema"},
        {"magnitude": "db"},
        {"interpolation": "cubic"},
        {"size": 16, "resize": 18, "fit": "resize"},
        {"pretrained_twin": "timm:nonesuch"},
        {"masks": "absent"},
        {"bgr": True},
    ],
)
def test_a_bad_option_is_found_before_training(prepared, options):
    with pytest.raises(GuardError, match=list(options)[-1].replace("_", "-")):
        prepared(**options)
