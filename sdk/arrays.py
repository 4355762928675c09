"""Lets one piece of code serve numpy arrays and torch tensors, without importing torch."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a numpy array or a torch tensor


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def namespace(array: Array) -> Any:
    """The library that `array` belongs to."""
    return sys.modules["torch"] if is_tensor(array) else np


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else array.dtype.type.__name__


def to_float32(array: Array) -> Array:
    """A contiguous float32 array; no copy if it already is one."""
    return array.float().contiguous() if is_tensor(array) else np.ascontiguousarray(array, np.float32)


def to_numpy(array: Array) -> np.ndarray:
    if is_tensor(array):
        return (array.float() if dtype_name(array) == "bfloat16" else array).numpy(force=True)
    return array


def to_tensor(array: Array) -> Array:
    if is_tensor(array):
        return array.detach()
    # torch takes neither negative strides, foreign byte order nor read-only memory.
    return sys.modules["torch"].from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
