from functools import partial

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builder import attacks
from builder.attacks import ATTACKS, Goal, disguised, run_attack
from builder.attacks.apgd import apgd
from builder.attacks.scatterers import Scatterers, random_scatterers
from builder.attacks.square import square
from builder.attacks.sticker import _centres, _stick
from builder.compute import seeded
from sdk.scoring import energy


def by_objective(search):
    def attack(model, images, goal, eps):
        return search(lambda x, rows: ((lead := goal[rows].lead(model(x))), lead > 0), images, goal, eps)

    return attack


BOUNDED = {
    "fgsm": attacks.fgsm,
    "bim": attacks.bim,
    "adaptive bim": partial(attacks.bim, energy_weight=0.1),
    "pgd": attacks.pgd,
    "smooth": partial(disguised.smooth, coarseness=2),
    "apgd": by_objective(lambda objective, images, goal, eps: apgd(objective, images, goal, eps=eps, steps=15)[0]),
    "square": by_objective(lambda objective, images, goal, eps: square(objective, images, goal, eps=eps, queries=60)),
}
UNBOUNDED = {
    "cw": partial(attacks.carlini_wagner, rate=0.3, constant=10),
    "deepfool": attacks.deepfool,
    "jsma": partial(attacks.jsma, gamma=0.2),
    "patch": partial(attacks.patch, side=0.6),
    "under noise": partial(disguised.under_noise, eps=0.25),
    "through jpeg": partial(disguised.through_jpeg, eps=0.3),
}
EVERY = {name: partial(attack, eps=0.3) for name, attack in BOUNDED.items()} | UNBOUNDED


@pytest.fixture(scope="module")
def batch(model, splits):
    images = splits["test"][0][:48] / 255
    return images, model(images).argmax(1)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("name", EVERY)
def test_attacks_succeed_and_touch_nothing_outside_the_mask(name, targeted, model, batch):
    images, labels = batch
    with seeded(0):
        goal = Goal((labels + 1) % 10 if targeted else labels, targeted, torch.rand_like(images) < 0.7)
        raw = EVERY[name](model, images, goal).detach()
    assert ((raw - images) * ~goal.mask).abs().max() < 1e-5
    saved = goal.render(images, raw)
    assert torch.equal(saved, (saved * 255).round().byte() / 255)
    assert (goal.lead(model(saved)) > 0).float().mean() > (0.02 if targeted or name == "adaptive bim" else 0.3)
    if name == "adaptive bim":  # its energy term works against its own loss
        assert energy(model(saved)).mean() < energy(model(attacks.bim(model, images, goal, eps=0.3))).mean()
        return
    # The same amount of change in random directions must do clearly less.
    with seeded(0):
        aimless = goal.render(images, images + (saved - images) * torch.randn_like(images).sign())
    before, ours, chance = (goal.lead(model(batch)).mean() for batch in (images, saved, aimless))
    assert ours - chance > 0.25 * (ours - before) > 0


@given(st.sampled_from(list(BOUNDED)), st.floats(0.004, 0.3), st.sampled_from([255, 65535, None]))
def test_rounding_never_takes_an_attack_past_its_budget(model, batch, name, eps, levels):
    images, labels = (part[:4] for part in batch)
    found, _ = run_attack(partial(BOUNDED[name], eps=eps), model, images, Goal(labels, levels=levels))
    assert (found - images).abs().max() <= eps + 1e-6
    assert found.min() >= 0 and found.max() <= 1


@pytest.mark.parametrize(
    ("ours", "theirs", "eps"),
    [
        (partial(attacks.pgd, eps=0.06, steps=20), foolbox.attacks.LinfPGD(steps=20, rel_stepsize=0.125), 0.06),
        (
            partial(attacks.carlini_wagner, steps=50, searches=3, rate=0.05),
            foolbox.attacks.L2CarliniWagnerAttack(3, 50, 0.05, initial_const=1),
            None,
        ),
        (partial(attacks.deepfool, overshoot=0.02), foolbox.attacks.L2DeepFoolAttack(steps=30), None),
    ],
    ids=["pgd", "cw", "deepfool"],
)
def test_attacks_reach_foolbox(ours, theirs, eps, model, batch):
    images, labels = batch
    with seeded(0):
        found, logits = run_attack(ours, model, images, Goal(labels, levels=None))
        _, reference, their_wins = theirs(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=eps)
    our_wins = logits.argmax(1) != labels
    assert their_wins.sum() >= 5
    assert our_wins.sum() >= their_wins.sum() - 1
    ours_l2, theirs_l2 = ((x - images)[our_wins & their_wins].flatten(1).norm(dim=1).mean() for x in (found, reference))
    assert ours_l2 <= 1.05 * theirs_l2


def test_jsma_takes_large_images_and_keeps_its_budget():
    with seeded(0):
        linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 3))
        images = torch.rand(2, 3, 224, 224) / 2
    linear[1].bias.data[0] = 1e4  # out of reach, so that the whole budget is spent
    changed = (attacks.jsma(linear, images, Goal(torch.tensor([0, 0])), steps=6) != images).flatten(1).float().mean(1)
    assert ((changed > 0.09) & (changed <= 0.1)).all()


@pytest.mark.parametrize("name", ["scatterers", "sticker", "made from noise"])
def test_attacks_beyond_the_budget_succeed_inside_the_mask(name, model, batch):
    images, labels = batch
    mask = torch.ones_like(images, dtype=torch.bool)
    mask[..., :2] = False
    with seeded(0):
        attack = ATTACKS[name].at(0, **{"side": 0.5} if name == "sticker" else {})
        found, logits = run_attack(attack, model, images, Goal(labels, mask=mask))
    assert torch.equal(found[~mask], images[~mask])
    assert (logits.argmax(1) != labels).float().mean() > 0.4
    assert name != "scatterers" or (found >= images).all()


def test_pgd_keeps_its_best_step_and_restarts_only_its_failures():
    sizes = []

    def peaked(images):
        """Wrong only near a mean of 0.6, which long steps jump over."""
        sizes.append(len(images))
        lead = 0.02 - (images.mean((1, 2, 3)) - 0.6).abs()
        return torch.stack([torch.zeros_like(lead), lead], 1)

    images, goal = torch.full((200, 1, 1, 1), 0.5), Goal(torch.zeros(200, dtype=torch.long))
    with seeded(0):
        once = (goal.lead(peaked(attacks.pgd(peaked, images, goal, eps=0.2, steps=5))) > 0).sum()
        often = (goal.lead(peaked(attacks.pgd(peaked, images, goal, eps=0.2, steps=5, restarts=6))) > 0).sum()
    assert 60 < once < 130 and often > 180 and min(sizes) < 40


def test_a_scatterer_peaks_where_it_stands_and_a_long_one_spreads_across_the_range():
    def echo(length):
        values = (torch.tensor([[value]]) for value in (20.0, 30.0, 0.5, length, 0.0))
        return Scatterers(*values).image(torch.Size([1, 1, 48, 64]))[0, 0]

    point, plate = echo(0.0), echo(5.0)
    assert divmod(int(point.argmax()), 64) == (20, 30) and point.max() == pytest.approx(0.5, abs=1e-4)
    assert (point > 0.25).sum() <= 9 and (plate[20] > 0.25).sum() >= 5 > (plate[:, 30] > 0.25).sum()
    slope = torch.zeros(4, 1, 64, 64)
    slope[..., 8:24, 40:56] = 1
    with seeded(0):
        added = random_scatterers(torch.zeros_like(slope), slope)
    assert added[..., 4:28, 36:60].square().sum() > 0.95 * added.square().sum() > 0


def test_a_sticker_lies_on_the_region_in_a_new_pose_each_time():
    images, mask = torch.zeros(8, 1, 40, 40), torch.zeros(8, 1, 40, 40, dtype=torch.bool)
    mask[..., 4:16, 24:36] = True
    with seeded(0):
        scenes = _stick(torch.full((8, 1, 4, 4), 0.5), images, _centres(images, Goal(torch.zeros(8), mask=mask)), 0.2)
    assert (scenes > 0)[mask].sum() > 0.95 * (scenes > 0).sum() > 0
    assert len(scenes.amax((1, 2, 3)).unique()) == 8 and len((scenes > 0).sum((1, 2, 3)).unique()) > 3
