"""Scan an archive with Ray Data. Needs ray[data].

python examples/ray_scan.py bundle/ archive/ verdicts/
"""

import os
import sys
from pathlib import Path
from typing import Any

import pyarrow
import ray

from builder.commands.check import judge_files
from sdk import Guard
from sdk.files.listing import list_entries

SCHEMA = pyarrow.schema(
    {"file": "string", "class": "string", "flagged": "bool", "p_value": "float64", "reason": "string"}
)


class Judge:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard  # unpickled here, so each worker has loaded and verified its own copy

    def __call__(self, batch: dict[str, Any]) -> pyarrow.Table:
        return pyarrow.Table.from_pylist(list(judge_files(self.guard, [Path(name) for name in batch["item"]])), SCHEMA)


if __name__ == "__main__":
    bundle, archive, out = (Path(argument).resolve() for argument in sys.argv[1:])
    if out.exists() and any(out.iterdir()):  # Ray would add its rows to those already there
        sys.exit(f"{out} is not empty. Remove it, or name another folder.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init("local", include_dashboard=False)
    files = ray.data.from_items([str(path) for path in list_entries(archive, hidden_images=True)])
    workers = ray.data.ActorPoolStrategy(min_size=1, max_size=os.cpu_count())
    guard = Guard.load(bundle, backend="onnx", threads=1)
    files.map_batches(Judge, fn_constructor_args=[guard], batch_size=256, compute=workers).write_parquet(str(out))
