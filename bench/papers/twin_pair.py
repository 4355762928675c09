"""The twin paper's protocol: a plain and a keyed ResNet, and a detector on their logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor, nn

from bench import networks
from bench.harness.cells import Cell
from bench.harness.experiment import Experiment, to_bytes
from bench.harness.metrics import auroc
from bench.papers import baselines
from builder.attacks import Goal, run_attack
from builder.compute import predict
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
FITTED_SHARE = 0.8
DETECTORS: dict[str, tuple[list[str], Callable[[], object]]] = {  # what each reads, and its model
    "Keyed twin": (["plain", "keyed"], lambda: SVC(C=10)),
    "Lee's Mahalanobis": (["Lee"], lambda: None),
}


def keyed_classifier(experiment: Experiment) -> nn.Module:
    shape, train = experiment.data.contract.shape, experiment.split("train")

    def fresh() -> nn.Module:
        network = networks.build(experiment.network.partition("-")[2], shape[0])
        shuffle = BlockShuffle(experiment.key, shape, BLOCK)
        return Classifier(nn.Sequential(shuffle, network), *experiment.data.normalisation).to(experiment.device)

    def trained() -> dict[str, Tensor]:
        networks.train(learner := fresh(), train, experiment.train_epochs)
        return learner.state_dict()

    keyed, inputs = fresh(), (experiment.network, experiment.key, experiment.train_epochs, train.fingerprint())
    keyed.load_state_dict(experiment.stages.run("keyed", inputs, trained))
    return keyed.eval().requires_grad_(False)


def outputs(experiment: Experiment, name: str) -> dict[str, Tensor]:
    """For each image of the holdout and the test split, attacked if `name` is a cell's: what each detector reads."""
    splits = [experiment.split(split)[: experiment.images] for split in ("holdout", "test")]

    def run() -> dict[str, Tensor]:
        images, labels = torch.cat([one.images() for one in splits]), torch.cat([one.labels() for one in splits])
        if cell := CELLS.get(name):
            note(f"Attacking {len(images)} images: {name}")
            aims = torch.randint_like(labels, experiment.data.class_count) if cell.targeted else labels
            model = ChannelsLast(experiment.classifier, images[:2])
            images = run_attack(cell.attack, model, images, Goal(aims, cell.targeted))[0]
        seen, reference = experiment.observe(to_bytes(images), np.zeros(len(images), int)), experiment.reference
        distances = torch.from_numpy(baselines.mahalanobis(reference, reference.labels)(seen))
        return {
            "labels": labels,
            "plain": seen.logits,
            "keyed": predict(keyed_classifier(experiment), images),
            "Lee": distances,
        }

    pair = experiment.fingerprint, experiment.train_epochs, experiment.key
    inputs = pair, CELLS.get(name), [one.fingerprint() for one in splits]
    return experiment.stages.run("pair-outputs", inputs, run)


def pair_results(experiment: Experiment) -> dict[str, Any]:
    """Each classifier's accuracy, and each detector's figures on the last fifth of the images."""
    found = {name: outputs(experiment, name) for name in ("clean", *CELLS)}
    right = {
        name: {model: (seen[model].argmax(1) == seen["labels"]).numpy() for model in ("plain", "keyed")}
        for name, seen in found.items()
    }
    fits = np.arange(len(found["clean"]["labels"])) < FITTED_SHARE * len(found["clean"]["labels"])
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
                rule: _measure(scorer(rows["clean"][~fits]), scorer(rows[name])[~fits & counted])
                for rule, scorer, counted in (
                    ("all", scorers[name], True),
                    ("fooled", scorers[name], fooled),
                    ("fitted on CW", scorers["CW"], True),
                )
                if (~fits & counted).any()
            }
    return results


def _measure(clean: np.ndarray, attacked: np.ndarray) -> dict[str, float]:
    accuracy = ((clean <= 0).mean() + (attacked > 0).mean()) / 2
    return {"auroc": auroc(clean, attacked), "accuracy": float(accuracy), "examples": len(attacked)}
