"""Lets a long training carry on where a stopped run left it."""

import contextlib
import io
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from builder.learning import write_whole

SAVE_SECONDS = 60.0


@contextlib.contextmanager
def resumed(path: Path, network: nn.Module, optimiser: torch.optim.Optimizer) -> Iterator[int]:
    """Yields the steps already taken. Their state is kept at `path` until the block ends without an error."""
    steps, saved_at = 0, time.monotonic()
    if path.exists():
        state = torch.load(path, "cpu", weights_only=True)
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        steps = state["steps"]

    def save(*_: object) -> None:
        nonlocal steps, saved_at
        steps += 1
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            saved = io.BytesIO()
            torch.save({"network": network.state_dict(), "optimiser": optimiser.state_dict(), "steps": steps}, saved)
            write_whole(path, saved.getvalue())
            saved_at = time.monotonic()

    with optimiser.register_step_post_hook(save):
        yield steps
    path.unlink(missing_ok=True)
