"""Checkpoints from before torch 1.6, which the safe loader of torch 2.16 refuses."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from builder.subject.stand_ins import Survey, full_name

OLD_MAGIC = 0x1950A86A20F9469CFC6C


OLD_STORAGES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool},
}


class _OldFormat(pickle.Unpickler):
    """Builds tensors and stand-ins, and nothing else."""

    def __init__(self, file: IO[bytes], stand_ins: dict[str, Any], file_bytes: int) -> None:
        super().__init__(file, encoding="latin1")
        self.stand_ins, self.spare_bytes = stand_ins, file_bytes
        self.storages: dict[str, Tensor] = {}  # filled once the content has been read

    def persistent_load(self, record: tuple[Any, ...]) -> Any:
        if record[0] != "storage":  # a pickled module's class, with its source
            return record[1]
        _, dtype, key, _, count, view = record
        if key not in self.storages:
            self.spare_bytes -= count * dtype.itemsize
            if self.spare_bytes < 0:
                raise ValueError("its tensors are larger than the file")
            self.storages[key] = torch.zeros(count, dtype=dtype)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch") and name.endswith("Storage"):
            return OLD_STORAGES[name.removesuffix("Storage")]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda values, offset, size, stride, *_: values[offset:].as_strided(size, stride)
        return self.stand_ins[full_name(module, name)]


def read_old_format(path: Path) -> Any:
    """Three pickles of header, the content, the storages' keys, and then each storage after its length."""
    with path.open("rb") as file:
        stand_ins: dict[str, Any] = {}
        magic, _protocol, _machine = (Survey(file, stand_ins).load() for _ in range(3))
        if magic != OLD_MAGIC:
            raise ValueError("not a checkpoint")
        start = file.tell()
        Survey(file, stand_ins).load()
        file.seek(start)
        content = (reader := _OldFormat(file, stand_ins, path.stat().st_size)).load()
        for key in Survey(file, {}).load():
            values = reader.storages[key].view(torch.uint8).numpy()
            if len(file.read(8)) + file.readinto(values) != 8 + len(values):
                raise EOFError(path)
    return content
