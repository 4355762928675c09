"""The optimiser for every network that is trained from scratch."""

import torch
from torch import Tensor, nn

from builder.compute import mixed_precision, set_layout

WARM_UP = 0.05
MOMENTUM = 0.9
WIDE = 256
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients published with Muon (Jordan et al., 2024)


class Optimiser:
    """Muon on the inner convolutions and AdamW on the rest, with a warm-up and then a linear decay.

    Muon reaches a given robust accuracy in a fraction of AdamW's steps, which is what makes hardening fit a CPU.
    torch's own Muon takes no convolutions and always computes in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, network: nn.Module, steps: int, rate: float = 0.02, weight_decay: float = 0.05) -> None:
        set_layout(network, torch.channels_last)
        self._network = network
        self._kernels = [weight for weight in network.parameters() if weight.ndim == 4][1:]
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        others = [weight for weight in network.parameters() if all(weight is not k for k in self._kernels)]
        # Adam moves every weight alike, so a layer with many inputs needs a smaller rate.
        groups = [
            {"params": [weight], "scale": min(1, WIDE / weight[0].numel())} for weight in others if weight.ndim > 1
        ]
        groups.append({"params": [weight for weight in others if weight.ndim <= 1], "scale": 1})
        self._adam = torch.optim.AdamW(groups, fused=True)
        self._rate, self._weight_decay, self._steps, self._done = rate, weight_decay, steps, 0

    def zero_grad(self) -> None:
        self._network.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        rate = self._rate * min((self._done + 1) / (WARM_UP * self._steps), 1 - self._done / self._steps)
        self._done += 1
        for group in self._adam.param_groups:
            group["lr"] = group["scale"] * rate / 4
        self._adam.step()
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            assert kernel.grad is not None
            momentum.lerp_(kernel.grad, 1 - MOMENTUM)
            direction = kernel.grad.lerp(momentum, MOMENTUM).permute(0, 2, 3, 1)
            update = _orthogonalise(direction.flatten(1)).reshape(direction.shape).permute(0, 3, 1, 2)
            kernel.mul_(1 - rate * self._weight_decay).sub_(update, alpha=rate)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    with mixed_precision(matrix.device):
        for _ in range(5):
            gram = matrix @ matrix.T
            matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
