"""The twin paper's protocol: a plain and a keyed ResNet, and a detector on their logits."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor, nn

from bench import networks
from bench.harness.cells import Cell
from bench.harness.experiment import Experiment, to_bytes
from bench.harness.metrics import auroc
from bench.harness.twins import logits_of
from bench.papers import baselines
from builder.attacks import Goal, run_attack
from builder.networks import BlockShuffle
from builder.progress import note
from builder.subject import ChannelsLast, Classifier

BLOCK = 4  # as in the robust classifier that the paper cites
# The paper's plain classifier keeps an accuracy of exactly a tenth under its strong attacks. So they are targeted,
# at a class that is the true one for a tenth of the images.
CELLS = {
    "FGSM": Cell("FGSM", targeted=True),
    "PGD": Cell("PGD", settings={"steps": 40, "restarts": 1}, targeted=True),
    "CW": Cell("CW", settings={"steps": 50, "searches": 2}, targeted=True),
    "JSMA": Cell("JSMA", settings={"steps": 160}, targeted=True),
    "untargeted FGSM": Cell("FGSM"),
}
KEYED_STYLE: Final = "regularised"  # on shuffled blocks a network overfits
KEYED_TIMES = 1.5  # as many epochs, which that style needs
FITTED_SHARE = 0.8
DETECTORS: dict[str, tuple[list[str], Callable[[], object]]] = {  # what each reads, and its model
    "Keyed twin": (["plain", "keyed"], lambda: SVC(C=10)),
    "Keyed twin on probabilities": (["plain probabilities", "keyed probabilities"], lambda: SVC(C=10)),
    "Lee's Mahalanobis": (["Lee"], lambda: None),
}


def keyed_classifier(experiment: Experiment) -> Classifier:
    shape, train = experiment.data.contract.shape, experiment.split("train")
    epochs = round(KEYED_TIMES * experiment.train_epochs)

    def fresh() -> Classifier:
        network = networks.build(experiment.network.partition("-")[2], shape[0])
        shuffle = BlockShuffle(experiment.key, shape, BLOCK)
        return Classifier(nn.Sequential(shuffle, network), *experiment.data.normalisation).to(experiment.device)

    def trained() -> dict[str, Tensor]:
        networks.train(learner := fresh(), train, epochs, KEYED_STYLE)
        return learner.state_dict()

    keyed, inputs = fresh(), (experiment.network, experiment.key, epochs, KEYED_STYLE, train.fingerprint())
    keyed.load_state_dict(experiment.stages.run("keyed", inputs, trained))
    return keyed.eval().requires_grad_(False)


def attacked(experiment: Experiment, name: str) -> dict[str, Tensor]:
    """The holdout and the test split, with their labels; attacked if `name` is a cell's."""
    splits = [experiment.split(split)[: experiment.images] for split in ("holdout", "test")]

    def run() -> dict[str, Tensor]:
        images, labels = torch.cat([one.images() for one in splits]), torch.cat([one.labels() for one in splits])
        if cell := CELLS.get(name):
            note(f"Attacking {len(images)} images: {name}")
            aims = torch.randint_like(labels, experiment.data.class_count) if cell.targeted else labels
            model = ChannelsLast(experiment.classifier, images[:2])
            images = run_attack(cell.attack, model, images, Goal(aims, cell.targeted))[0]
        return {"pixels": to_bytes(images), "labels": labels}

    inputs = experiment.fingerprint, CELLS.get(name), [one.fingerprint() for one in splits]
    return experiment.stages.run("pair-images", inputs, run)


def outputs(experiment: Experiment, keyed: Classifier, mahalanobis: baselines.Features, name: str) -> dict[str, Tensor]:
    """What each detector reads of those images."""
    found = attacked(experiment, name)
    seen = experiment.observe(found["pixels"], np.zeros(len(found["pixels"]), int))
    keyed_logits = logits_of(experiment, keyed, seen)
    return {
        "labels": found["labels"],
        "plain": seen.logits,
        "keyed": keyed_logits,
        "plain probabilities": seen.logits.softmax(1),
        "keyed probabilities": keyed_logits.softmax(1),
        "Lee": torch.from_numpy(mahalanobis(seen)),
    }


def pair_results(experiment: Experiment) -> dict[str, Any]:
    """Each classifier's accuracy, and each detector's figures on the last fifth of the images."""
    keyed = keyed_classifier(experiment)
    mahalanobis = baselines.mahalanobis(experiment.reference, experiment.reference.labels)
    found = {name: outputs(experiment, keyed, mahalanobis, name) for name in ("clean", *CELLS)}
    right = {
        name: {model: (seen[model].argmax(1) == seen["labels"]).numpy() for model in ("plain", "keyed")}
        for name, seen in found.items()
    }
    fits = np.arange(len(found["clean"]["labels"])) < FITTED_SHARE * len(found["clean"]["labels"])
    both_right = right["clean"]["plain"] & right["clean"]["keyed"]
    results: dict[str, Any] = {
        "images": [int(fits.sum()), int((~fits).sum())],
        "accuracy": {name: {model: float(one.mean()) for model, one in both.items()} for name, both in right.items()},
    }
    for detector, (columns, model) in DETECTORS.items():
        rows = {name: torch.cat([seen[column] for column in columns], 1).numpy() for name, seen in found.items()}
        scorers = {name: baselines.fit_scorer(rows["clean"][fits], rows[name][fits], model()) for name in CELLS}
        for name in CELLS:
            fooled = right["clean"]["plain"] & ~right[name]["plain"]
            results.setdefault(detector, {})[name] = {
                rule: _measure(scorer(rows["clean"][~fits & benign]), scorer(rows[name][~fits & counted]))
                for rule, scorer, benign, counted in (
                    ("all", scorers[name], True, True),
                    ("fooled", scorers[name], True, fooled),
                    ("both right", scorers[name], both_right, both_right),
                    ("fitted on CW", scorers["CW"], True, True),
                )
                if (~fits & counted).any()
            }
    return results


def _measure(clean: np.ndarray, attacked: np.ndarray) -> dict[str, float]:
    accuracy = ((clean <= 0).mean() + (attacked > 0).mean()) / 2
    return {"auroc": auroc(clean, attacked), "accuracy": float(accuracy), "examples": len(attacked)}
