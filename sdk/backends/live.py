"""The backend of `Guard.wrap`: a live classifier, scored by its logits alone."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdk.arrays import Array, to_tensor
from sdk.backends.torch import inference
from sdk.scoring import as_logits, energy


def frozen_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A copy in evaluation mode, so that the caller's object stays as it was."""
    model = dict(model.named_children()).get("_orig_mod", model)  # inside torch.compile
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return frozen_copy(model.module)
    # Tensors that a hook computed, as weight_norm's, refuse deepcopy.
    computed = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    clone = copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed if not tensor.is_leaf})
    with contextlib.suppress(NotImplementedError):  # an exported program keeps the mode it was exported in
        clone.eval()
    for parameter in clone.parameters():
        parameter.detach_()
    return clone


class LogitDetector(torch.nn.Module):
    """The score is how far the top-two margin lies below, or the energy on either side of, what is usual."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model, self.training = frozen_copy(model) if isinstance(model, torch.nn.Module) else model, False
        weight = next(self.parameters(), torch.empty(0, dtype=torch.float32))
        self.device, self._dtype = weight.device, weight.dtype
        self.logits_key: int | str | None = None
        self._centre, self._spread = torch.zeros(2, device=self.device), torch.ones(2, device=self.device)

    def fit(self, logits: Tensor) -> None:
        """Learn what is usual from the logits of clean images."""
        features = _features(logits)
        self._centre, self._spread = features.median(0).values, features.std(0).clamp(min=1e-6)

    def forward(self, images: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        if logits is None:
            output = self.raw_output(images)
            output = as_logits(output if self.logits_key is None else output[self.logits_key], len(images))
            logits = torch.as_tensor(output, dtype=torch.float32, device=self.device)
        return logits, logits, self.score(logits)

    def raw_output(self, images: Tensor) -> Any:
        return self.model(images.to(self._dtype, copy=True))  # a copy, as a model may normalise in place

    def score(self, logits: Tensor) -> Tensor:
        margin, level = ((_features(logits) - self._centre) / self._spread).unbind(1)
        return torch.maximum(-margin, level.abs())


class Backend:
    name = "live"

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        self.module = LogitDetector(model)
        self.device = str(self.module.device)

    def adopt(self, array: Array) -> Tensor:
        return to_tensor(array).to(self.device)

    def run(self, images: Tensor, logits: Tensor | None) -> Sequence[Tensor]:
        with inference(images.device):
            return self.module(images, logits)


def _features(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(1)
    return torch.stack([(first - second + 0.01).log(), energy(logits)], 1)
