"""What a figure was measured on."""

import os
import platform
import re
from pathlib import Path


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    return f"{core_count()} cores of {proc_field('cpuinfo', 'model name') or platform.machine()}"


def proc_field(file: str, name: str) -> str | None:
    """None on systems without /proc."""
    path = Path("/proc", file)
    found = re.search(rf"^{name}\s*:\s*(.*)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else None
