"""Loads a TorchScript archive onto any device, whichever one it was traced on."""

import io
import re
import zipfile
from typing import Any

import torch

DEVICE = re.compile(rb'torch\.device\("[\w:]+"\)')
CONSTANT = re.compile(rb"CONSTANTS\.c\d+\b")
# Tracing keeps whole numbers, such as those that sizes are divided by, as tensors. On a GPU, reading one would stop
# the host, which no CUDA graph allows. Freezing folds this choice away.
ON_HOST_IF_A_COUNT = rb"(\g<0> if torch.dim(\g<0>) > 0 or torch.is_floating_point(\g<0>) else torch.cpu(\g<0>))"


def load_script(archive: bytes, device: str | torch.device) -> Any:
    """`map_location` moves the tensors, but not the devices that tracing wrote into the code."""
    moved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(moved, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".py"):
                content = DEVICE.sub(f'torch.device("{torch.device(device)}")'.encode(), content)
                content = content if torch.device(device).type == "cpu" else CONSTANT.sub(ON_HOST_IF_A_COUNT, content)
            if not name.endswith(".debug_pkl"):  # its places in the code would be wrong
                target.writestr(name, content)
    moved.seek(0)
    return torch.jit.load(moved, map_location=device)
