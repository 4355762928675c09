"""How the builder uses the machine: device, mixed precision, batches and seeds."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

Model = Callable[[Tensor], Tensor]

VALUES_PER_BATCH = 2**18


def batch_size(images: Tensor) -> int:
    """Images per pass through the classifier: few enough that their activations stay small."""
    budget = VALUES_PER_BATCH * (16 if images.is_cuda else 1)
    return max(4, min(256, budget // images.shape[1:].numel()))


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it; emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def in_mixed_precision(model: Model) -> Model:
    """A model with an operation that refuses bfloat16 runs in float32."""
    refuses = False

    def forward(images: Tensor) -> Tensor:
        nonlocal refuses
        if not refuses:
            try:
                with mixed_precision(images.device):
                    return model(images).float()
            except RuntimeError:
                refuses = True
        return model(images)

    return forward


@torch.no_grad()
def predict(model: Model, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(batch_size(images))])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


@torch.no_grad()
def count_macs(network: nn.Module, image: Tensor) -> int:
    """Multiply-accumulates for one 1 x C x H x W image: a measure of cost that is the same on every machine."""
    with FlopCounterMode(display=False) as counter:
        network(torch.cat([image, image]))
    return max(counter.get_total_flops() // 4, 1)


def set_layout(network: nn.Module, layout: torch.memory_format) -> None:
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=layout)
