"""What every training stage works from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from builder import keys
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.learning import tuning
from builder.learning.stages import Stages
from builder.options import Options
from builder.subject.classifier import ChannelsLast
from builder.subject.preflight import Subject


@dataclass
class Job:
    subject: Subject
    splits: Splits
    options: Options
    stages: Stages
    key: bytes

    @property
    def eps(self) -> float:
        return self.options.eps_for(self.subject.contract)

    @property
    def secret(self) -> int:
        """The seed of the twin's training."""
        return keys.derive_seed(self.key, f"twin {self.options.seed}")

    @cached_property
    def attack_count(self) -> int:
        return int(np.clip(self.options.budget.attack_macs / self.subject.macs, *self.options.budget.attack_images))

    @property
    def trial_count(self) -> int:
        return min(max(self.attack_count // 2, self.options.budget.attack_images[0]), len(self.splits.calibration))

    @property
    def branch_steps(self) -> int:
        return self.options.budget.fed_steps * (2 if max(self.subject.contract.shape[1:]) <= tuning.SMALL_SIDE else 1)

    @cached_property
    def target(self) -> ChannelsLast:
        return ChannelsLast(self.subject.classifier, self.splits.fit[:2].images())

    @cached_property
    def fingerprint(self) -> str:
        return self.subject.classifier.fingerprint(self.subject.contract.shape)

    def inputs(self, images: ImageSet, *others: object) -> object:
        """What a stage that runs the classifier on `images` depends on."""
        return self.fingerprint, images.fingerprint(), self.eps, self.options.seed, self.attack_count, others
