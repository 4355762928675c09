import copy

import torch

from builder.attacks import ATTACKS
from builder.compute import seeded
from builder.images import decode_labelled, open_source
from builder.learning import fed, tuning
from builder.learning.attack_sets import adversarial
from builder.learning.classifier_fed import tune_classifier
from sdk.contract import Contract
from sdk.scoring import energy

CPU = torch.device("cpu")


def test_fed_bounds_never_invert():
    clean, lower = torch.tensor([-11.0]), torch.tensor([-19.0])
    assert fed.energy_bounds(lower, clean) == (-19, -11)
    assert fed.energy_bounds(clean, lower) == (-11, -11 + tuning.ENERGY_GAP)
    assert fed.energy_hinge(torch.tensor([-10.0, -12.0]), torch.tensor([-9.0]), (-11, -7)) == 2.5


def test_fed_of_the_classifier_raises_the_energy_of_unseen_examples(model, splits):
    train, test = (decode_labelled(open_source(splits[name]), Contract(1, 16, 16), CPU) for name in ("train", "test"))
    classifier = copy.deepcopy(model).eval().requires_grad_(False)

    def caught_and_accuracy():
        logits = classifier(test.images())
        caught = energy(classifier(unseen)) > energy(logits).quantile(0.95)
        return caught.float().mean(), (logits.argmax(1) == test.labels()).float().mean()

    with seeded(0):
        seen, unseen = (adversarial(classifier, part, [ATTACKS["FGSM"]], 0.2, "")["FGSM"] for part in (train, test))
        before = caught_and_accuracy()
        tune_classifier(classifier, train, [seen, seen[:0]], 0.2, steps=40)
    caught, accuracy = caught_and_accuracy()
    assert caught > before[0] + 0.1 and accuracy > before[1] - 0.03
