"""The user's model behind one interface: pixels in [0, 1] to logits."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from builder.compute import set_layout
from sdk.errors import GuardError
from sdk.scoring import as_logits


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,), *, bgr: bool = False
    ) -> None:
        """`mean` and `std` are in the order of the channels that the network takes."""
        super().__init__()
        if min(std) <= 0:
            raise GuardError("--std must be positive.")
        self.network, self.bgr = network, bgr
        self.logits_key: int | str | None = None  # among the network's several outputs
        self.normalises = any(mean) or any(value != 1 for value in std)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1))
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        output = self.raw_output(images)
        logits = as_logits(output if self.logits_key is None else output[self.logits_key], images.shape[0])
        return logits if logits.dtype == images.dtype else logits.to(images.dtype)  # after the network's own autocast

    def raw_output(self, images: Tensor) -> Any:
        images = images.flip(1) if self.bgr else images
        # Either way the network gets its own copy, which it may change in place.
        return self.network((images - self.mean) / self.std if self.normalises else images.clone())

    def with_input(self, **changes: Any) -> "Classifier":
        """The same network behind another `mean`, `std` or `bgr`."""
        own: dict[str, Any] = {
            "mean": self.mean.flatten().tolist(),
            "std": self.std.flatten().tolist(),
            "bgr": self.bgr,
        }
        other = Classifier(self.network, **own | changes).to(self.mean.device)
        other.logits_key = self.logits_key
        return other

    @torch.no_grad()
    def fingerprint(self, shape: tuple[int, int, int]) -> str:
        """Of the weights, and of what `forward` makes of them on probe images, to the precision of a float16."""
        generator = torch.Generator().manual_seed(0)
        logits = self(torch.rand(2, *shape, generator=generator).to(self.mean.device)).cpu()
        digest = hashlib.sha256((logits @ torch.randn(logits.shape[1], 3, generator=generator)).half().numpy().data)
        for tensor in self.state_dict().values():
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy(force=True).data)
        return digest.hexdigest()


class ChannelsLast(nn.Module):
    """Runs a classifier channels-last, which makes its gradients faster, unless the classifier cannot."""

    def __init__(self, classifier: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.classifier, self.layout = classifier, torch.channels_last
        try:
            set_layout(classifier, self.layout)
            self(example)
        except (RuntimeError, AssertionError):  # it calls view() on a feature map
            self.layout = torch.contiguous_format
            set_layout(classifier, self.layout)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(images.clone(memory_format=self.layout))
