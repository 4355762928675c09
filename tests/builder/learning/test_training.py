from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import write_folder
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from builder.attacks import Goal, pgd, run_attack
from builder.compute import seeded
from builder.images import decode, decode_labelled, open_source
from builder.images.splits import Splits
from builder.learning import Stages, hardening, perturbations, tuning
from builder.networks.twin import Trunk
from builder.options import FAMILIES
from builder.subject import Classifier
from sdk.contract import Contract

CONTRACT, CPU, EPS = Contract(1, 16, 16), torch.device("cpu"), 0.15


@pytest.fixture(scope="module")
def train(splits):
    return decode_labelled(open_source(splits["train"]), CONTRACT, CPU)


@pytest.fixture(scope="module")
def bank(model, train):
    with seeded(0):
        parts = perturbations.collect(model, train, 64, EPS)
    return perturbations.Bank(train[parts["rows"].numpy()], parts["gradients"], parts["iterated"])


def test_hardening_resists_many_steps(train, splits):
    images, labels = splits["test"][0][:100] / 255, splits["test"][1][:100]
    right = {}
    for eps in (0, EPS):
        with seeded(0):
            trunk = Trunk(CONTRACT.shape, 10, 16, b"", "none")
            assert hardening.harden(trunk, train, 6400, eps, False) >= 0.5 * eps
            logits = run_attack(partial(pgd, eps=EPS), trunk, images, Goal(labels))[1]
        right[eps] = (logits.argmax(1) == labels).float().mean()
    assert right[EPS] > right[0] + 0.15


def test_hardening_holds_back_where_nothing_can_be_learned(train):
    with seeded(0):
        confused = replace(train, classes=np.random.default_rng(0).permutation(train.classes))
        assert hardening.harden(Trunk(CONTRACT.shape, 10, 16, b"", "none"), confused, 640, EPS, False) == 0


@pytest.mark.parametrize(("corner", "view"), [(8, 0.5), (0, 1)])
def test_the_view_holds_the_subject(splits, corner, view):
    images, labels = splits["train"]
    scenes = torch.zeros(len(images), 1, 32, 32, dtype=torch.uint8)
    scenes[..., corner : corner + 16, 8:24] = images
    scenes[..., 8:, :] *= corner > 0
    data = decode_labelled(open_source((scenes, labels)), Contract(1, 32, 32), CPU)
    with seeded(0):
        make = partial(Trunk, (1, 32, 32), 10, 16, b"", "none")
        assert hardening.choose_view(make, Splits(data[100:], data[:100], data[:0], 0), False, [0.5], 2560)[0] == view


def test_masks_move_with_their_images(splits, tmp_path):
    images, labels = (part[:40] for part in splits["train"])
    masks = write_folder(tmp_path / "masks", (images > 0).byte(), labels)
    batch = decode(open_source(write_folder(tmp_path / "images", images, labels)), CONTRACT, CPU, masks=masks)
    with seeded(0):
        moved, moved_masks = hardening.augmented(batch, mirror=True, crop=lambda images: images[..., 2:-2])
    assert torch.equal(moved[:32] > 0, moved_masks[:32])  # the rest are also softened
    assert not torch.equal(moved_masks, batch.masks()[..., 2:-2])


def test_mirroring_is_used_only_where_it_keeps_the_labels(model, splits):
    images = splits["test"][0][:60] / 255
    assert not hardening.keeps_labels_when_mirrored(model, images)
    assert hardening.keeps_labels_when_mirrored(lambda batch: model(batch) + model(batch.flip(3)), images)


@pytest.mark.parametrize("family", FAMILIES)
def test_perturbations_are_saved_images_that_work_against_the_classifier(bank, model, family):
    with seeded(0):
        clean, perturbed = bank.perturb(300, [family], EPS)
    goal = Goal(model(clean).argmax(1))
    assert torch.equal(perturbed, goal.render(clean, perturbed))
    assert (goal.lead(model(perturbed)) > goal.lead(model(clean))).float().mean() > 0.7
    assert family != "dense" or (perturbed - clean).abs().max() <= 2 * EPS + 1 / 255


@given(st.integers(0, 99), st.integers(97, 150), st.integers(97, 150))
def test_photographs_of_any_shape_are_cropped_resized_and_disguised(seed, rows, columns):
    with seeded(seed):
        pixels = torch.randint(256, (4, 3, rows, columns), dtype=torch.uint8)
        sources = decode(open_source(pixels), Contract(3, rows, columns), CPU)
        slope = torch.randn(pixels.shape)
        clean, perturbed = perturbations.Bank(sources, slope, slope.sign()).perturb(14, FAMILIES, 4 / 255)
    assert clean.shape == perturbed.shape == (14, 3, min(rows, 128), min(columns, 128))
    assert torch.equal(perturbed, Goal(clean).render(clean, perturbed)) and (perturbed != clean).any()


@given(st.integers(0, 99), st.floats(0, 0.2))
def test_sparse_changes_stay_few_and_inside_a_small_region(seed, share):
    with seeded(seed):
        images, slope, region = torch.rand(8, 3, 32, 32), torch.randn(8, 3, 32, 32), torch.rand(8, 1, 32, 32) < share**2
        change = perturbations._sparse(images, slope, slope, region, EPS)
    assert not (change * ~region).any() and (change != 0).sum((1, 2, 3)).max() <= 300


def test_a_stage_is_made_again_for_another_revision_or_another_forward(model, tmp_path, monkeypatch):
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.model, self.factor = model, factor

        def forward(self, images):
            return self.model(images) * self.factor

    made = []

    def run(factor):
        inputs = Classifier(Scaled(factor)).fingerprint(CONTRACT.shape)
        Stages(tmp_path).run("stage", inputs, lambda: made.append(factor) or {"value": torch.ones(1)})

    for factor in (1, 1, 1.05):
        run(factor)
    monkeypatch.setattr(tuning, "REVISION", tuning.REVISION + 1)
    run(1)
    assert made == [1, 1.05, 1]
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.iterdir())
