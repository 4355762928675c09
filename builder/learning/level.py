"""The level of a classifier's logits. Raising all alike moves the energy, and no probability or label."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from builder.compute import predict
from builder.learning import fed, tuning
from sdk.scoring import energy


def fit_level(classifier: nn.Module, sets: Sequence[Tensor], bounds: tuple[float, float], device: torch.device) -> None:
    """In place: minimise FED's hinge by adding one row to every row of the linear layer that gives the logits.

    `sets` are the benign images, then each attack's examples. A classifier without such a layer stays as it is.
    """
    if (head := _head(classifier, sets[0][:2].to(device))) is None:
        return
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, given: inputs.append(given[0].float().clone())):
        before = torch.cat([energy(predict(lambda batch: classifier(batch.to(device)), images)) for images in sets])
    features = torch.cat(inputs)
    centre, spread = features.mean(0), features.std(0).mean().clamp(min=torch.finfo().eps)
    features = (features - centre) / spread
    row, offset = torch.zeros_like(centre, requires_grad=True), centre.new_zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS([row, offset], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        benign, *attacked = (before - features @ row - offset).split([len(images) for images in sets])
        hinge = torch.stack([fed.energy_hinge(benign, one, bounds) for one in attacked]).mean()
        (total := hinge + tuning.LEVEL_RIDGE * row.square().sum()).backward()
        return total.detach()

    optimiser.step(loss)
    head.weight.data += row.detach() / spread
    head.bias.data += (offset - centre @ row / spread).detach()


@torch.no_grad()
def _head(classifier: nn.Module, images: Tensor) -> nn.Linear | None:
    """The linear layer with a bias that runs once, and whose output is the logits."""
    outputs: dict[nn.Linear, list[Tensor]] = {
        layer: [] for layer in classifier.modules() if isinstance(layer, nn.Linear) and layer.bias is not None
    }
    with contextlib.ExitStack() as hooks:
        for layer in outputs:
            hooks.enter_context(layer.register_forward_hook(lambda own, _, made: outputs[own].append(made.clone())))
        logits = classifier(images)
    return next((one for one, made in outputs.items() if len(made) == 1 and logits.equal(made[0].to(logits))), None)
