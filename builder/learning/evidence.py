"""The rows that the fusion head is fitted on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from builder.attacks import Kind
from builder.compute import Model, batch_size, predict
from builder.learning import tuning
from builder.learning.experts import fit_experts
from builder.learning.tails import share_out
from builder.networks.fusion import FEATURES, Fusion, features
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.twin import Twin


def observe(twin: Twin, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The fusion's features and the strangeness, on the CPU."""
    with torch.no_grad():
        parts = [twin(batch) for batch in images.split(batch_size(images))]
    twin_logits, strangeness, *hardened = map(torch.cat, zip(*parts, strict=True))
    return features(logits.to(twin_logits), twin_logits, *hardened).cpu(), strangeness.cpu()


@dataclass(frozen=True)
class Evidence:
    benign: Tensor
    strangeness: Tensor  # of the benign rows
    attacked: dict[str, Tensor]  # by the expert that they are for
    pretrained_trunks: int = 0

    @classmethod
    def gather(
        cls,
        classifier: Model,
        twin: Twin,
        benign: Iterable[tuple[Tensor, Tensor]],
        attacks: Sequence[tuple[Kind, Tensor]],
        only_correct: bool,
    ) -> "Evidence":
        """With `only_correct`, the classifier's wrong answers do not count as benign."""
        parts = []
        for images, labels in benign:
            logits = predict(classifier, images)
            parts.append((*observe(twin, images, logits), (logits.argmax(1) == labels).cpu()))
        rows, strangeness, right = map(torch.cat, zip(*parts, strict=True))
        counted = right if only_correct and right.sum() >= 2 * tuning.FEWEST_EXAMPLES else slice(None)
        groups = defaultdict(list)
        for kind, images in attacks:
            if len(images):
                expert = kind.name if len(images) >= tuning.FEWEST_FOR_OWN_EXPERT else kind.family
                groups[expert].append(observe(twin, images, predict(classifier, images))[0])
        attacked = {name: torch.cat(found) for name, found in groups.items()}
        pretrained = sum(isinstance(trunk, PretrainedTrunk) for trunk in (twin.trunk, twin.hardened))
        return cls(rows[counted], strangeness[counted], attacked, pretrained)

    def fusion(self, allowed: Sequence[str] = tuple(FEATURES)) -> Fusion:
        """`allowed` limits the features of the texture test."""
        # The bundle's holder can shape the divergence, so a hardened trunk's margin is better alone.
        allowed = [name for name in allowed if self.pretrained_trunks or name != "divergence"]
        experts = fit_experts(self.benign, self.attacked, allowed, flags_ties=self.pretrained_trunks == 1)
        return share_out(experts, self.benign, self.strangeness, self.pretrained_trunks)
