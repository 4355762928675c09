"""The training stages in order: the classifier's FED if asked, the twin's trunk, its energy, and the three tests."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from builder import keys
from builder.compute import predict, seeded, set_layout
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.learning import attack_sets, benign, fed, hardening, perturbations, tuning
from builder.learning.evidence import Evidence
from builder.learning.familiar import fit_familiarity
from builder.learning.reuse import twin_of
from builder.learning.stages import Stages
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.twin import FINEST_BLOCK, Trunk, Twin, block_size, choose_width
from builder.options import Options
from builder.progress import note
from builder.subject.classifier import ChannelsLast
from builder.subject.preflight import Subject
from sdk.backends.graphs import Parts
from sdk.bundle import Bundle
from sdk.errors import GuardError


@dataclass
class Recipe:
    subject: Subject
    splits: Splits
    options: Options
    stages: Stages
    key: bytes

    def train(self) -> tuple[Parts, dict[str, Any]]:
        """The guard, and facts about its training for the manifest."""
        facts = self.tune_classifier() if self.options.fed in ("classifier", "both") else {}
        twin, twin_facts = self.twin()
        fusion = self.evidence(twin).fusion().to(self.splits.fit.device)
        return Parts(self.subject.classifier, twin, fusion), facts | twin_facts

    @cached_property
    def attack_count(self) -> int:
        return int(np.clip(self.options.budget.attack_macs / self.subject.macs, *self.options.budget.attack_images))

    @cached_property
    def target(self) -> ChannelsLast:
        return ChannelsLast(self.subject.classifier, self.splits.fit[:2].images())

    @cached_property
    def _fingerprint(self) -> str:
        return self.subject.classifier.fingerprint(self.subject.contract.shape)

    def tune_classifier(self) -> dict[str, Any]:
        classifier, holdout = self.subject.classifier, (self.splits.fit, self.splits.calibration)
        steps = int(tuning.CLASSIFIER_FED_SHARE * self.options.budget.fed_steps)

        def tune() -> dict[str, Tensor]:
            fed.tune_classifier(self.target, self.splits.train, self.options.eps, steps)
            return classifier.state_dict()

        def holdout_labels() -> Tensor:
            return torch.cat([predict(classifier, b.images()).argmax(1) for part in holdout for b in part.batches()])

        if not list(classifier.parameters()):
            raise GuardError("This classifier is frozen, so FED cannot tune it. Use --fed twin.")
        truth, before = torch.cat([part.labels() for part in holdout]), holdout_labels()
        classifier.load_state_dict(self.stages.run("classifier", self._inputs(self.splits.train, steps), tune))
        del self._fingerprint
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
        right = sum(int((predict(twin.trunk, b.images()).argmax(1) == b.labels()).sum()) for b in fit.batches())
        return twin, facts | {"twin_accuracy": right / len(fit)}

    def _trained_twin(self) -> tuple[Twin, dict[str, Any]]:
        options, budget, train = self.options, self.options.budget, self.splits.train
        shape, class_count = self.subject.contract.shape, len(self.subject.classes)
        secret = keys.derive_seed(self.key, f"twin {options.seed}")  # the key decides the twin's training
        trunk: Trunk | PretrainedTrunk
        with seeded(secret):
            width = choose_width(shape, class_count, self.subject.macs, budget.twin_width)
        with seeded(secret):
            if options.pretrained_twin:
                trunk, facts = self._distilled_trunk(options.pretrained_twin), {"twin_eps": 0.0}
            else:
                trunk, facts = self._hardened_trunk(secret, width)
        with seeded(secret + 1):
            twin = Twin(shape, trunk).to(train.device)

        steps = budget.fed_steps * (2 if max(shape[1:]) <= tuning.SMALL_SIDE else 1)

        def train_branch() -> dict[str, Tensor]:
            fed.tune_branch(twin.branch, self._bank(), train, options.families, options.eps, steps)
            return twin.branch.state_dict()

        if options.fed in ("twin", "both"):
            inputs = self._inputs(train, secret, tuple(options.families), steps)
            twin.branch.load_state_dict(self.stages.run("energy", inputs, train_branch))
        set_layout(twin.eval(), torch.channels_last)
        with seeded(options.seed):
            fit_familiarity(twin, train, self.splits.fit, options.eps)
        return twin, facts | {"twin_width": width}

    def evidence(self, twin: Twin) -> Evidence:
        """What both networks make of the fitting images: as they are, varied, and attacked."""
        fit, options = self.splits.fit, self.options
        found = self.attacked("fusion-examples", fit, self.attack_count)
        note("Fitting the three tests")
        count = max(tuning.BENIGN_PER_ATTACK_IMAGE * self.attack_count, 3 * len(fit))
        kinds = [kind for kind in attack_sets.learned_kinds(fit) if kind.family in options.families]
        with seeded(options.seed):
            return Evidence.gather(
                self.target,
                twin,
                benign.with_copies(fit, count, options.eps),
                [(kind, found[kind.name].to(fit.device)) for kind in kinds],
                only_correct=options.false_alarms_of != "all",
            )

    def attacked(self, name: str, images: ImageSet, count: int) -> dict[str, Tensor]:
        def attack() -> dict[str, Tensor]:
            return attack_sets.adversarial(self.target, images.sample(count), self.options.eps, f"Making {name}")

        kinds = [(kind.name, kind.settings, kind.brief) for kind in attack_sets.learned_kinds(images)]
        return self.stages.run(name, self._inputs(images, count, kinds), attack)

    def _hardened_trunk(self, secret: int, width: int) -> tuple[Trunk, dict[str, float]]:
        options, train, eps = self.options, self.splits.train, self.options.eps * self.options.harden
        shape, class_count = self.subject.contract.shape, len(self.subject.classes)
        with seeded(options.seed):
            sample = train.sample(int(np.clip(self.attack_count, *tuning.MIRROR_SAMPLE))).images()
        mirror = hardening.keeps_labels_when_mirrored(self.target, sample)
        samples = min(options.budget.twin_epochs * max(len(train), tuning.SHORTEST_EPOCH), options.budget.twin_samples)
        inputs = train.fingerprint(), options.transform, class_count, width, eps, mirror

        def make(view: float) -> Trunk:
            return Trunk(shape, class_count, width, self.key, options.transform, view).to(train.device)

        def scout() -> dict[str, Tensor]:
            return {"view": torch.tensor(hardening.choose_view(make, self.splits, mirror))}

        view = 1.0
        if block_size(*shape[1:]) > FINEST_BLOCK and samples >= tuning.SCOUT_TIMES * tuning.SCOUT_SAMPLES:
            view = float(self.stages.run("view", (inputs, options.seed, self.splits.fit.fingerprint()), scout)["view"])
        trunk = make(view)

        def train_trunk() -> dict[str, Tensor]:
            reached = hardening.harden(trunk, train, samples, eps, mirror)
            return {**trunk.state_dict(), "reached": torch.tensor(reached)}

        state = self.stages.run("trunk", (inputs, secret, samples, view), train_trunk)
        facts = {"twin_eps": float(state.pop("reached")), "twin_view": view}
        trunk.load_state_dict(state)
        return trunk, facts

    def _distilled_trunk(self, spec: str) -> PretrainedTrunk:
        train = self.splits.train
        trunk = PretrainedTrunk(spec, train.contract.shape, len(self.subject.classes)).to(train.device)
        count = min(len(train), int(tuning.DISTILLED_SHARE * self.options.budget.twin_samples) + tuning.SHORTEST_EPOCH)

        def distil() -> dict[str, Tensor]:
            trunk.distil(self.target, train.sample(count))
            return trunk.state_dict()

        trunk.load_state_dict(self.stages.run("distilled", self._inputs(train, spec, count), distil))
        return trunk

    def _bank(self) -> perturbations.Bank:
        train, count = self.splits.train, tuning.BANK_PER_ATTACK_IMAGE * self.attack_count
        parts = self.stages.run(
            "gradients", self._inputs(train), lambda: perturbations.collect(self.target, train, count, self.options.eps)
        )
        return perturbations.Bank(train[parts["rows"].numpy()], parts["gradients"], parts["iterated"])

    def _inputs(self, images: ImageSet, *others: object) -> object:
        """What a stage that runs the classifier on `images` depends on."""
        return self._fingerprint, images.fingerprint(), self.options.eps, self.options.seed, self.attack_count, others
