"""The SAR paper's protocol: each detector is fitted and measured on one cell at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.harness.cells import Cell, region_mask
from bench.harness.experiment import Experiment, Seen, to_bytes
from bench.harness.metrics import auroc, caught
from bench.papers import baselines, fed
from builder.attacks import Goal, run_attack
from builder.images import augment
from builder.subject import ChannelsLast, Classifier
from sdk.scoring import energy

FEW_EXAMPLES = 16
# One change each from the paper's recipe.
VARIATIONS: dict[str, tuple[str, Callable[[fed.Settings], fed.Settings]]] = {
    "bounds": ("upper bound kept above the lower", partial(replace, keeps_gap=True)),
    "examples": (f"{FEW_EXAMPLES} examples", partial(replace, most_examples=FEW_EXAMPLES)),
    "noise": ("no noisy images in tuning", partial(replace, learns_noise=False)),
    "statistics": ("batch normalisation learning", partial(replace, learns_statistics=True)),
    "rate": ("ten times the rate", lambda settings: replace(settings, rate=10 * settings.rate)),
}

Figures = dict[str, Any]
Scored = dict[str, np.ndarray]  # by the name of the set


@dataclass(frozen=True)
class Tuning:
    label: str
    settings: fed.Settings
    fresh: bool  # also attacked after tuning

    @classmethod
    def varied(cls, epochs: float, changes: Sequence[str] = ()) -> "Tuning":
        """The paper's recipe with these `VARIATIONS`. They explain its stale figures, so only it gets fresh attacks."""
        labels = ["FED"] if epochs == fed.PAPER_EPOCHS else ["FED", f"{epochs:g} epochs"]
        settings = fed.Settings.shortened(epochs)
        for label, vary in (VARIATIONS[change] for change in changes):
            labels.append(label)
            settings = vary(settings)
        return cls(", ".join(labels), settings, fresh=not changes)


@dataclass
class Trial:
    experiment: Experiment
    cell: Cell

    def examples(self, split: str) -> Seen:
        """The whole holdout is attacked, as in the paper."""
        count = len(self.experiment.split(split)) if split == "holdout" else None
        return self.experiment.examples(split, self.cell, count)

    @cached_property
    def sets(self) -> dict[str, dict[str, Seen]]:
        """By split: clean images, noise as strong as the examples' changes, our benchmark's noise, and examples."""
        found = {}
        for split in ("holdout", "test"):
            benign, examples = self.experiment.benign(split), self.examples(split)
            clean, strong = benign[: len(benign) // 2], benign[len(benign) // 2 :]
            found[split] = {
                "clean": clean,
                "noisy": self._noisy(split, clean, examples),
                "strong": strong,
                "examples": examples,
            }
        return found

    def untuned(self, reference: Seen, mahalanobis: baselines.Features) -> dict[str, Figures]:
        def everywhere(features: baselines.Features) -> Callable[[str], baselines.Features]:
            return lambda split: features

        methods: dict[str, Callable[[str], baselines.Features]] = {
            "STD": everywhere(baselines.soft_threshold),
            "ED": everywhere(lambda seen: baselines.energy_detector(seen)[:, None]),
            "LID": lambda split: baselines.dimension_in_batches(self.sets[split]["clean"]),
            "LID, among training images": everywhere(baselines.local_intrinsic_dimension(reference)),
            "MD": everywhere(mahalanobis),
        }
        results = {"ED, high energy alone": self._energies({n: seen.logits for n, seen in self.sets["test"].items()})}
        for method, features in methods.items():
            held, test = (
                {name: features(split)(seen) for name, seen in sets.items()} for split, sets in self.sets.items()
            )
            for name, most in ((method, None), (f"{method}, {FEW_EXAMPLES} examples", FEW_EXAMPLES)):
                scorer = baselines.fit_scorer(np.concatenate([held["clean"], held["noisy"]]), held["examples"][:most])
                results[name] = self._measure({name: scorer(rows) for name, rows in test.items()})
        return results

    def after_fed(self, tuning: Tuning) -> Figures:
        held, settings = self.sets["holdout"], tuning.settings
        tune = partial(fed.tune, self.experiment, held["clean"], held["noisy"], [held["examples"]], settings)
        return self.tuned(tune, settings, tuning.fresh)

    def tuned(self, make: Callable[[], Classifier], how: object, fresh: bool) -> Figures:
        """Its energy on the examples made before tuning, as in the paper; with `fresh`, also on new ones."""
        experiment, held, test = self.experiment, self.sets["holdout"], self.sets["test"]

        def run() -> dict[str, Tensor]:
            after = experiment.with_classifier(make())
            logits = {name: after.observe(seen.pixels, seen.sources).logits for name, seen in test.items()}
            logits["held"] = after.observe(held["examples"].pixels, held["examples"].sources, "holdout").logits
            return logits | (self._attack_again(after.classifier, logits["clean"]) if fresh else {})

        sizes = [experiment.images, *(len(seen) for seen in (*held.values(), *test.values()))]
        logits = experiment.stages.run("paper-trial", (experiment.fingerprint, self.cell, how, fresh, sizes), run)
        return self._energies(logits)

    def _energies(self, logits: dict[str, Tensor]) -> Figures:
        scores = {name: energy(values).numpy() for name, values in logits.items()}
        figures = self._measure(scores)
        figures["accuracy"] = float((logits["clean"].argmax(1) == self.sets["test"]["clean"].labels).float().mean())
        figures["mean energy"] = [float(scores[name].mean()) for name in ("clean", "examples")]
        for name in ("held", "fresh"):
            if len(scores.get(name, ())):
                figures[name] = self._measure(scores | {"examples": scores[name]})["paper"]
        return figures

    def _attack_again(self, tuned: torch.nn.Module, clean_logits: Tensor) -> dict[str, Tensor]:
        images = self.experiment.split("test")[: len(clean_logits)]
        images = images[clean_logits.argmax(1).cpu().numpy() == images.classes][: self.experiment.images]
        goal = Goal(images.labels(), mask=region_mask(self.experiment.regions(images), self.cell.region))
        logits = run_attack(self.cell.attack, ChannelsLast(tuned, images[:2].images()), images.images(), goal)[1]
        return {"fresh": logits[goal.lead(logits) > 0]}

    def _noisy(self, split: str, clean: Seen, examples: Seen) -> Seen:
        """Gaussian noise in the cell's region, with the mean power of the examples' changes."""
        experiment = self.experiment

        def make() -> dict[str, Tensor]:
            mask = region_mask(experiment.regions(experiment.split(split)[: len(clean)]), self.cell.region)
            region = torch.ones_like(clean.pixels[:, :1]) if mask is None else mask.cpu()
            change = (examples.pixels.float() - clean.pixels[examples.sources]) / 255
            sigma = (change.square().mean(1).sum() / region[examples.sources].sum()).sqrt()
            return {"pixels": to_bytes(augment.add_noise(clean.pixels / 255, sigma * region))}

        inputs = experiment.fingerprint, self.cell, split, len(clean), len(examples)
        return experiment.observe(experiment.stages.run("noisy", inputs, make)["pixels"], clean.sources, split)

    def _measure(self, scores: Scored) -> Figures:
        """At 5% false alarms, under each rule for who counts as benign."""
        test = self.sets["test"]
        paired = np.isin(test["clean"].sources, test["examples"].sources) & test["noisy"].right
        rules = {
            "paper": np.append(scores["clean"], scores["noisy"]),
            "right answers": np.append(scores["clean"][paired], scores["noisy"][paired]),
            "clean alone": scores["clean"],
            "strong noise": np.append(scores["clean"], scores["strong"]),
        }
        attacks = scores["examples"]
        return {
            rule: {
                "caught": int(caught(benign, attacks, 0.05).sum()),
                "of": len(attacks),
                "auroc": auroc(benign, attacks),
            }
            for rule, benign in rules.items()
        }
