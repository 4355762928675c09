"""The choice between a trunk trained from nothing and pretrained ones, and the training of either."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from builder.compute import count_macs, predict, seeded, set_layout
from builder.learning import hardening, transfer, tuning
from builder.learning.forecast import minutes_left
from builder.learning.job import Job
from builder.learning.origins import FRESH, NoHub, Origin, origins
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.twin import FINEST_BLOCK, Trunk, Twin, block_size, choose_width
from builder.progress import note, track
from sdk.errors import GuardError

Facts = dict[str, Any]


@dataclass
class Trunks:
    job: Job

    def twin(self) -> tuple[Twin, Facts]:
        """With trained trunks, and an energy branch that is not."""
        with seeded(self.job.secret):
            is_pretrained, why = self._choice()
            note(f"The twin is {'pretrained' if is_pretrained else 'trained from nothing'}: {why}.")
            trunks, facts = self._pretrained() if is_pretrained else self._fresh()
        with seeded(self.job.secret + 1):
            return Twin(self._shape, *trunks), facts | {"twin_width": self._width, "twin_choice": why}

    def _choice(self) -> tuple[bool, str]:
        options, has_channels = self.job.options, self._shape[0] in (1, 3)
        if options.pretrained_twin:
            if options.pretrained_twin != FRESH and not has_channels:
                raise GuardError("--pretrained-twin needs grey or colour images.")
            return options.pretrained_twin != FRESH, "--pretrained-twin asks for that"
        if options.transform != "none":
            return False, "a keyed transform needs that"
        if not has_channels or min(self._shape[1:]) < tuning.SMALLEST_PRETRAINED:
            return False, "pretrained networks take no images of this shape"
        if self._images_per_class < tuning.FEWEST_TO_SCOUT:
            return True, f"there are under {tuning.FEWEST_TO_SCOUT} training images of each class"
        fresh = self._scouted[1]
        if fresh <= tuning.MOST_DOUBT:
            return False, f"a short training already removes {1 - fresh:.0%} of the doubt about held-out labels"
        try:
            pretrained = hardening.doubt(self._accurate, self.job.splits.fit)
        except NoHub:
            if self._shape[0] == 3:
                raise
            # Radar users often have no network, and networks trained on photographs do badly on their chips.
            return False, "the hub gave no pretrained trunk to compare; for grey photographs, pass --pretrained-twin"
        return pretrained < fresh - tuning.ADDED_DOUBT, (
            f"of the doubt about held-out labels, a pretrained trunk removes {1 - pretrained:.0%} and a short "
            f"training from nothing {max(1 - fresh, 0):.0%}"
        )

    def _fresh(self) -> tuple[list[Any], Facts]:
        view = self._scouted[0] if self._views else 1.0
        with seeded(self.job.secret):
            trunk = self._blank(view)
        self._forecast([(trunk, self._samples, bool(self._hardening_eps))])

        def train() -> dict[str, Tensor]:
            reached = hardening.harden(trunk, self.job.splits.train, self._samples, self._hardening_eps, self._mirror)
            return {**trunk.state_dict(), "reached": torch.tensor(reached)}

        state = self.job.stages.run("trunk", (self._fresh_inputs, self.job.secret, self._samples, view), train)
        facts = {"twin_eps": float(state.pop("reached")), "twin_view": view}
        trunk.load_state_dict(state)
        return [trunk], facts

    def _pretrained(self) -> tuple[list[Any], Facts]:
        trunks, sides = [self._accurate], [self._accurate_side]
        is_tuned = self._images_per_class >= tuning.FEWEST_TO_TUNE
        if is_tuned and self._hardening_eps:
            sides.append(min(tuning.HARDENED_SIDE, sides[0]))
            trunks.append(self._headless(self._origins[1].load(), sides[1]))
        training = [
            (trunk, is_tuned * int(min(share * self._samples, tuning.TRANSFER_VALUES / math.prod(trunk.size))), harden)
            for trunk, share, harden in zip(trunks, tuning.TRANSFER_SHARES, (False, True), strict=False)
        ]
        self._forecast(training)
        for trunk, samples, harden in training * is_tuned:
            self._tune(trunk, samples, harden)
        return trunks, {
            "pretrained_twin": ",".join(origin.spec for origin in self._origins[: len(trunks)]),
            "twin_sides": sides,
            "twin_is_tuned": is_tuned,
            "twin_eps": self._hardening_eps * (len(trunks) > 1),
        }

    def _forecast(self, training: list[tuple[Any, int, bool]]) -> None:
        note(f"The rest of the pack should take about {math.ceil(minutes_left(self.job, training))} min.")

    def _tune(self, trunk: PretrainedTrunk, samples: int, harden: bool) -> None:
        job = self.job

        def train() -> dict[str, Tensor]:
            transfer.fine_tune(trunk, job.splits.train, samples, job.eps, self._mirror, harden)
            return trunk.state_dict()

        start = f"{sum(float(weight.double().abs().sum()) for weight in trunk.network.parameters()):.6g}"
        inputs = job.inputs(job.splits.train, job.secret, start, trunk.size, samples, self._mirror)
        trunk.load_state_dict(job.stages.run("hardened-trunk" if harden else "accurate-trunk", inputs, train))
        trunk.eval()

    def _headless(self, network: Any, side: int) -> PretrainedTrunk:
        trunk = PretrainedTrunk(network, self._shape, len(self.job.subject.classes), side)
        set_layout(trunk.to(self.job.splits.train.device).requires_grad_(False), torch.channels_last)
        return trunk

    @cached_property
    def _accurate(self) -> PretrainedTrunk:
        """Not yet fine-tuned."""
        job, network = self.job, self._origins[0].load()
        own_head, trunk = network.get_classifier(), self._headless(network, self._accurate_side)
        count = max(tuning.DISTILLED_PER_ATTACK_IMAGE * job.attack_count, 10 * len(job.subject.classes))
        images = job.splits.train[np.random.default_rng(0).permutation(len(job.splits.train))[:count]]

        def classify() -> dict[str, Tensor]:
            batches = track(list(images.batches()), "Asking the classifier")
            return {"logits": torch.cat([predict(job.target, batch.images()) for batch in batches])}

        transfer.distil(trunk, own_head, images, job.stages.run("logits", job.inputs(images), classify)["logits"])
        return trunk

    def _blank(self, view: float) -> Trunk:
        job = self.job
        trunk = Trunk(self._shape, len(job.subject.classes), self._width, job.key, job.options.transform, view)
        return trunk.to(job.splits.train.device)

    @cached_property
    def _scouted(self) -> tuple[float, float]:
        """A fresh trunk's view, and the doubt that a short training leaves."""
        job, samples = self.job, min(tuning.SCOUT_SAMPLES, self._samples // 3)

        def scout() -> dict[str, Tensor]:
            found = hardening.choose_view(self._blank, job.splits, self._mirror, self._views, samples)
            return {"found": torch.tensor(found)}

        inputs = self._fresh_inputs, job.options.seed, job.splits.fit.fingerprint(), self._views, samples
        view, doubt = job.stages.run("view", inputs, scout)["found"].tolist()
        return view, doubt

    @cached_property
    def _accurate_side(self) -> int:
        """The largest multiple of 32 that costs little beside the classifier. Small images are doubled."""
        own = math.sqrt(math.prod(self._shape[1:]))
        least = min(tuning.ACCURATE_SIDE, 32 * math.ceil(own / 16))
        trunk = PretrainedTrunk(self._origins[0].blank(), self._shape, 2, least)
        affordable = tuning.PRETRAINED_COST * self.job.subject.macs / count_macs(trunk, torch.zeros(1, *self._shape))
        return max(least, 32 * int(min(least * math.sqrt(affordable), own, tuning.LARGEST_SIDE) / 32))

    @cached_property
    def _mirror(self) -> bool:
        with seeded(self.job.options.seed):
            sample = self.job.splits.train.sample(int(np.clip(self.job.attack_count, *tuning.MIRROR_SAMPLE))).images()
        return hardening.keeps_labels_when_mirrored(self.job.target, sample)

    @cached_property
    def _width(self) -> int:
        subject = self.job.subject
        with seeded(0):
            return choose_width(self._shape, len(subject.classes), subject.macs, self.job.options.budget.twin_width)

    @property
    def _origins(self) -> list[Origin]:
        return origins(self.job.options.pretrained_twin)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.job.subject.contract.shape

    @property
    def _images_per_class(self) -> float:
        return len(self.job.splits.train) / len(self.job.subject.classes)

    @property
    def _hardening_eps(self) -> float:
        return self.job.eps * self.job.options.harden

    @property
    def _samples(self) -> int:
        budget = self.job.options.budget
        return min(budget.twin_epochs * max(len(self.job.splits.train), tuning.SHORTEST_EPOCH), budget.twin_samples)

    @property
    def _views(self) -> tuple[float, ...]:
        is_worth_it = self._samples >= tuning.SCOUT_TIMES * tuning.SCOUT_SAMPLES
        return tuple(tuning.VIEWS) * (is_worth_it and block_size(*self._shape[1:]) > FINEST_BLOCK)

    @property
    def _fresh_inputs(self) -> object:
        job = self.job
        settings = job.options.transform, len(job.subject.classes), self._width, self._hardening_eps, self._mirror
        return job.splits.train.fingerprint(), *settings
