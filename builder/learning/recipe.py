"""The training stages in order: the classifier's FED if asked, the twin's trunk, its energy, and the three tests."""

import math
from typing import Any

import torch
from torch import Tensor

from builder.attacks import ATTACKS, Kind
from builder.compute import Model, predict, seeded, set_layout
from builder.images.image_set import ImageSet
from builder.learning import attack_sets, benign, classifier_fed, fed, perturbations, tuning
from builder.learning.evidence import Evidence
from builder.learning.familiar import fit_familiarity
from builder.learning.job import Job
from builder.learning.reuse import twin_of
from builder.learning.trunks import Trunks
from builder.networks.twin import Twin
from builder.progress import note
from sdk.backends.graphs import Parts
from sdk.bundle import Bundle
from sdk.errors import GuardError


class Recipe(Job):
    def train(self) -> tuple[Parts, dict[str, Any]]:
        """The guard, and facts about its training for the manifest."""
        facts = self.tune_classifier() if self.options.fed in ("classifier", "both") else {}
        twin, twin_facts = self.twin()
        fusion = self.evidence(twin).fusion().to(self.splits.fit.device)
        return Parts(self.subject.classifier, twin, fusion), facts | twin_facts

    def tune_classifier(self) -> dict[str, Any]:
        classifier, holdout = self.subject.classifier, (self.splits.fit, self.splits.calibration)
        steps = math.ceil(tuning.CLASSIFIER_FED_SHARE * self.options.budget.fed_steps)

        def tune() -> dict[str, Tensor]:
            train = self.splits.train
            most = perturbations.most_kept(train)
            examples = [
                self.attacked(f"{name}-examples", train, min(times * self.attack_count, most), [ATTACKS[name]])[name]
                for name, times in tuning.CLASSIFIER_EXAMPLES.items()
            ]
            classifier_fed.tune_classifier(self.target, train, examples, self.eps, steps)
            return classifier.state_dict()

        def holdout_labels() -> Tensor:
            return torch.cat([predict(classifier, b.images()).argmax(1) for part in holdout for b in part.batches()])

        if not list(classifier.parameters()):
            raise GuardError("This classifier is frozen, so FED cannot tune it. Use --fed twin.")
        truth, before = torch.cat([part.labels() for part in holdout]), holdout_labels()
        classifier.load_state_dict(self.stages.run("tuned-classifier", self.inputs(self.splits.train, steps), tune))
        del self.fingerprint
        after = holdout_labels()
        changed = int((before != after).sum())
        drop = float((before == truth).sum() - (after == truth).sum()) / len(truth)
        note(f"FED changed {changed} of {len(truth)} holdout labels; accuracy changed by {-100 * drop:+.1f} points.")
        if drop > self.options.max_accuracy_drop:
            raise GuardError(
                f"FED lowered the classifier's accuracy by {100 * drop:.1f} points, over the limit of "
                f"{100 * self.options.max_accuracy_drop:g}. Use --fed twin, or raise --max-accuracy-drop."
            )
        return {"fed_changed_labels": [changed, len(truth)]}

    def twin(self) -> tuple[Twin, dict[str, Any]]:
        earlier, fit = self.options.twin_from, self.splits.fit
        twin, facts = self._trained_twin() if earlier is None else twin_of(Bundle.open(earlier), self.subject)
        set_layout(twin.to(fit.device).eval().requires_grad_(False), torch.channels_last)
        facts["twin_accuracy"] = _accuracy(twin.trunk, fit)
        return twin, facts | ({} if twin.hardened is None else {"hardened_accuracy": _accuracy(twin.hardened, fit)})

    def _trained_twin(self) -> tuple[Twin, dict[str, Any]]:
        options, steps, train = self.options, self.branch_steps, self.splits.train
        twin, facts = Trunks(self).twin()
        twin.to(train.device)

        def train_branch() -> dict[str, Tensor]:
            fed.tune_branch(twin.branch, self._bank(), train, options.families, self.eps, steps)
            return twin.branch.state_dict()

        if options.fed in ("twin", "both"):
            inputs = self.inputs(train, self.secret, tuple(options.families), steps)
            twin.branch.load_state_dict(self.stages.run("energy", inputs, train_branch))
        set_layout(twin.eval(), torch.channels_last)
        with seeded(options.seed):
            fit_familiarity(twin, train, self.splits.fit, self.eps)
        return twin, facts

    def evidence(self, twin: Twin) -> Evidence:
        """What both networks make of the fitting images: as they are, varied, and attacked."""
        fit, options = self.splits.fit, self.options
        found = self.attacked("fusion-examples", fit, self.attack_count, attack_sets.learned_kinds(fit))
        note("Fitting the three tests")
        count = max(tuning.BENIGN_PER_ATTACK_IMAGE * self.attack_count, 3 * len(fit))
        kinds = [kind for kind in attack_sets.learned_kinds(fit) if kind.family in options.families]
        with seeded(options.seed):
            return Evidence.gather(
                self.target,
                twin,
                benign.with_copies(fit, count, self.eps),
                [(kind, found[kind.name].to(fit.device)) for kind in kinds],
                only_correct=options.false_alarms_of != "all",
            )

    def attacked(self, name: str, images: ImageSet, count: int, kinds: list[Kind]) -> dict[str, Tensor]:
        def attack() -> dict[str, Tensor]:
            return attack_sets.adversarial(self.target, images.sample(count), kinds, self.eps, f"Making {name}")

        settings = [(kind.name, kind.settings, kind.brief) for kind in kinds]
        return self.stages.run(name, self.inputs(images, count, settings), attack)

    def _bank(self) -> perturbations.Bank:
        train, count = self.splits.train, tuning.BANK_PER_ATTACK_IMAGE * self.attack_count
        parts = self.stages.run(
            "gradients", self.inputs(train), lambda: perturbations.collect(self.target, train, count, self.eps)
        )
        return perturbations.Bank(train[parts["rows"].numpy()], parts["gradients"], parts["iterated"])


def _accuracy(trunk: Model, images: ImageSet) -> float:
    return sum(int((predict(trunk, b.images()).argmax(1) == b.labels()).sum()) for b in images.batches()) / len(images)
