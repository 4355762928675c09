"""The training stages in order: the classifier's FED if asked, the twin's trunk, its energy, and the fusion head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from builder import keys
from builder.compute import predict, seeded, set_layout
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.learning import attack_sets, fed, hardening, perturbations
from builder.learning.attack_sets import attack_rows, feature_rows
from builder.learning.experts import fit_fusion
from builder.learning.stages import Stages
from builder.networks.guarded import Guarded
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.twin import Twin, choose_width
from builder.options import Options
from builder.progress import note
from builder.subject.classifier import ChannelsLast
from builder.subject.preflight import Subject
from sdk.errors import GuardError

SHORTEST_EPOCH = 1000  # a small set is repeated up to this, or the twin would get too few steps
BANK_PER_ATTACK_IMAGE = 10  # a gradient costs far less than a set of attacks
BENIGN_PER_ATTACK_IMAGE = 10
SMALL_SIDE = 64  # a step on such images is cheap and shows the energy branch few patches
MIRROR_SAMPLE = 24, 96
DISTILLED_SHARE = 0.03  # of the twin's samples: each costs a pass through both large networks
CLASSIFIER_FED_SHARE = 0.2  # of the twin's FED steps


@dataclass
class Recipe:
    subject: Subject
    splits: Splits
    options: Options
    stages: Stages
    key: bytes

    def train(self) -> tuple[Guarded, dict[str, object]]:
        """The guard, and facts about its training for the manifest."""
        facts = self.tune_classifier() if self.options.fed in ("classifier", "both") else {}
        twin, twin_facts = self.twin()
        with seeded(self.options.seed):
            fusion = fit_fusion(*self.fusion_rows(twin))
        return Guarded(self.subject.classifier, twin, fusion.to(self.splits.fit.device)), facts | twin_facts

    @cached_property
    def attack_count(self) -> int:
        return int(np.clip(self.options.budget.attack_macs / self.subject.macs, *self.options.budget.attack_images))

    @cached_property
    def target(self) -> ChannelsLast:
        return ChannelsLast(self.subject.classifier, self.splits.fit[:2].images())

    def tune_classifier(self) -> dict[str, object]:
        classifier, holdout = self.subject.classifier, (self.splits.fit, self.splits.calibration)
        steps = int(CLASSIFIER_FED_SHARE * self.options.budget.fed_steps)

        def tune() -> dict[str, Tensor]:
            fed.tune_classifier(self.target, self.splits.train, self.options.eps, steps)
            return classifier.state_dict()

        def holdout_labels() -> Tensor:
            return torch.cat([predict(classifier, b.images()).argmax(1) for part in holdout for b in part.batches()])

        if not list(classifier.parameters()):
            raise GuardError("This classifier is frozen, so FED cannot tune it. Use --fed twin.")
        truth, before = torch.cat([part.labels() for part in holdout]), holdout_labels()
        classifier.load_state_dict(self.stages.run("classifier", self._inputs(self.splits.train, steps), tune))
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

    def twin(self) -> tuple[Twin, dict[str, object]]:
        options, budget, train = self.options, self.options.budget, self.splits.train
        shape, class_count = self.subject.contract.shape, len(self.subject.classes)
        secret = keys.derive_seed(self.key, f"twin {options.seed}")  # the key also decides the twin's training
        with seeded(secret):
            width = choose_width(shape, class_count, self.subject.macs, budget.twin_width)
        with seeded(secret):
            twin = Twin(shape, class_count, width, self.key, options.transform).to(train.device)
        identity, reached = (secret, options.transform, class_count), 0.0
        if options.pretrained_twin:
            twin.trunk = self._distilled_trunk(options.pretrained_twin)
        else:
            reached = self._harden(twin.trunk, identity, width)

        steps = budget.fed_steps * (2 if max(shape[1:]) <= SMALL_SIDE else 1)

        def train_branch() -> dict[str, Tensor]:
            fed.tune_branch(twin.branch, self._bank(), train, options.families, options.eps, steps)
            return twin.branch.state_dict()

        if options.fed in ("twin", "both"):
            inputs = self._inputs(train, identity, tuple(options.families), steps, repr(twin.branch))
            twin.branch.load_state_dict(self.stages.run("energy", inputs, train_branch))
        twin = twin.eval().requires_grad_(False)
        set_layout(twin, torch.channels_last)
        right = sum(int((predict(twin, b.images()).argmax(1) == b.labels()).sum()) for b in self.splits.fit.batches())
        return twin, {"twin_width": width, "twin_eps": reached, "twin_accuracy": right / len(self.splits.fit)}

    def fusion_rows(self, twin: Twin) -> tuple[Tensor, dict[str, Tensor]]:
        """Features of benign images, and of attacks by family."""
        fit, eps = self.splits.fit, self.options.eps
        found = self.attacked("fusion-examples", fit, self.attack_count)
        note("Fitting the fusion head")
        benign = attack_sets.benign(fit, max(BENIGN_PER_ATTACK_IMAGE * self.attack_count, 3 * len(fit)), eps)
        attacked = attack_rows(self.target, twin, fit, found, self.options.families, eps)
        return feature_rows(self.target, twin, benign), attacked

    def attacked(self, name: str, images: ImageSet, count: int) -> dict[str, Tensor]:
        def attack() -> dict[str, Tensor]:
            return attack_sets.adversarial(self.target, images.sample(count), self.options.eps, f"Making {name}")

        kinds = [kind.name for kind in attack_sets.kinds(self.options.eps)]
        return self.stages.run(name, self._inputs(images, count, kinds), attack)

    def _harden(self, trunk: nn.Module, identity: object, width: int) -> float:
        """Returns the budget that was reached."""
        budget, train, eps = self.options.budget, self.splits.train, self.options.eps * self.options.harden
        with seeded(self.options.seed):
            sample = train.sample(int(np.clip(self.attack_count, *MIRROR_SAMPLE))).images()
        mirror = hardening.keeps_labels_when_mirrored(self.target, sample)
        samples = min(budget.twin_epochs * max(len(train), SHORTEST_EPOCH), budget.twin_samples)

        def train_trunk() -> dict[str, Tensor]:
            reached = hardening.harden(trunk, train, samples, eps, mirror)
            return {**trunk.state_dict(), "reached": torch.tensor(reached)}

        state = self.stages.run("trunk", (identity, train.fingerprint(), width, samples, eps, mirror), train_trunk)
        reached = float(state.pop("reached"))
        trunk.load_state_dict(state)
        return reached

    def _distilled_trunk(self, spec: str) -> nn.Module:
        train = self.splits.train
        trunk = PretrainedTrunk(spec, train.contract.shape, len(self.subject.classes)).to(train.device)
        count = min(len(train), int(DISTILLED_SHARE * self.options.budget.twin_samples) + SHORTEST_EPOCH)

        def distil() -> dict[str, Tensor]:
            trunk.distil(self.target, train.sample(count))
            return trunk.state_dict()

        trunk.load_state_dict(self.stages.run("distilled", self._inputs(train, spec, count), distil))
        return trunk

    def _bank(self) -> perturbations.Bank:
        train, count = self.splits.train, BANK_PER_ATTACK_IMAGE * self.attack_count
        parts = self.stages.run(
            "gradients", self._inputs(train), lambda: perturbations.collect(self.target, train, count, self.options.eps)
        )
        return perturbations.Bank(train[parts["rows"].numpy()], parts["gradients"], parts["iterated"])

    def _inputs(self, images: ImageSet, *others: object) -> object:
        """What a stage that runs the classifier on `images` depends on."""
        classifier = self.subject.classifier.fingerprint()
        return classifier, images.fingerprint(), self.options.eps, self.options.seed, self.attack_count, others
