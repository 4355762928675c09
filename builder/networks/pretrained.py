"""A trunk for many classes and few images: a frozen timm network, with a head distilled from the classifier."""

from typing import Any, cast

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.nn import functional as F

from builder.compute import Model, predict
from builder.images.image_set import ImageSet
from builder.progress import track
from builder.subject.models import load_model
from sdk.errors import GuardError


class PretrainedTrunk(nn.Module):
    mean: Tensor
    std: Tensor
    own_share: Tensor

    def __init__(self, spec: str, shape: tuple[int, int, int], class_count: int) -> None:
        super().__init__()
        if not spec.startswith("timm:") or shape[0] not in (1, 3):
            raise GuardError("--pretrained-twin takes timm:NAME, and grey or colour images.")
        self.network = cast(Any, load_model(spec, None).eval())
        config = self.network.pretrained_cfg
        self.size = None if config["input_size"][1:] == shape[1:] else config["input_size"][1:]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(1, -1, 1, 1))
        with torch.no_grad():
            maps = self._maps(torch.zeros(1, *shape))
            self.feature_count = self.network.forward_head(maps, pre_logits=True).shape[1]
        self.head = nn.Linear(self.feature_count, class_count)
        # With as many classes as the classifier, its own may be the same ones.
        self.has_own_logits = self.network.num_classes == class_count
        self.register_buffer("own_share", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        return self.look(images)[0]

    def look(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The class scores, and the pooled features."""
        maps = self._maps(images)
        logits = self.head(features := self.network.forward_head(maps, pre_logits=True))
        return logits + self.own_share * self.network.forward_head(maps) if self.has_own_logits else logits, features

    @torch.no_grad()
    def distil(self, classifier: Model, train: ImageSet) -> None:
        """Regress the classifier's logits, which say something of every class, even one without any image."""
        pooled, own, wanted = [], [], []
        for batch in track(list(train.batches(16)), "Distilling the twin"):
            maps = self._maps(images := batch.images())
            pooled.append(self.network.forward_head(maps, pre_logits=True).cpu())
            wanted.append(_centred(predict(classifier, images)).cpu())
            if self.has_own_logits:
                own.append(_centred(self.network.forward_head(maps)).cpu())
        features, target = torch.cat(pooled).double(), torch.cat(wanted).double()
        if own:
            guess = torch.cat(own)
            self.own_share.fill_((guess * target).sum() / guess.square().sum())
            target -= float(self.own_share) * guess
        ridge = RidgeCV(np.logspace(-2, 4, 13) * float(features.var(0).sum())).fit(features, target)
        self.head.weight.copy_(torch.from_numpy(ridge.coef_))
        self.head.bias.copy_(torch.from_numpy(ridge.intercept_))

    def _maps(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, self.size, mode="bilinear") if self.size else images
        return self.network.forward_features((images - self.mean) / self.std)  # a grey channel broadcasts


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
