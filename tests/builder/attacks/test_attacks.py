from functools import partial

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builder import attacks
from builder.attacks import Goal, run_attack
from builder.attacks.apgd import apgd
from builder.attacks.square import square
from builder.compute import seeded


def by_objective(search):
    def attack(model, images, goal, eps):
        return search(lambda x, rows: ((lead := goal[rows].lead(model(x))), lead > 0), images, goal, eps)

    return attack


BOUNDED = {
    "fgsm": attacks.fgsm,
    "bim": attacks.bim,
    "adaptive bim": partial(attacks.bim, energy_weight=0.1),
    "pgd": attacks.pgd,
    "apgd": by_objective(lambda objective, images, goal, eps: apgd(objective, images, goal, eps=eps, steps=15)[0]),
    "square": by_objective(lambda objective, images, goal, eps: square(objective, images, goal, eps=eps, queries=60)),
}
UNBOUNDED = {
    "cw": partial(attacks.carlini_wagner, rate=0.3, constant=10),
    "deepfool": attacks.deepfool,
    "jsma": partial(attacks.jsma, gamma=0.2),
    "patch": partial(attacks.patch, side=0.6),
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
