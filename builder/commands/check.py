"""`builder check`: verdicts for files, as a table, JSON or CSV."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from builder.text import printable
from sdk import Guard, GuardError
from sdk.files import read_image
from sdk.files.listing import list_entries
from sdk.inputs import chunk_size
from sdk.prefetch import read_ahead
from sdk.verdict import TESTS

Row = dict[str, Any]

COLUMNS = ("file", "class", "label", "flagged", "score", "p_value", "energy", "twin_label", "reason", "error")
DETAILS = ("twin_class", *TESTS)


def scan(bundle: Path, files: Sequence[Path], style: str = "table", **loading: Any) -> int:
    """Print one row per file and return the exit status: 0 all clean, 1 some flagged, 2 some unreadable."""
    guard = Guard.load(bundle, **loading)
    paths = [found for path in files for found in (list_entries(path, hidden_images=True) if path.is_dir() else [path])]
    if not paths:
        raise GuardError(f"Found no images in {', '.join(map(str, files))}.")
    status = unjudged = 0

    def rows() -> Iterator[Row]:
        nonlocal status, unjudged
        for row in judge_files(guard, paths):
            status = max(status, 2 if row["error"] else int(row["flagged"]))
            if row["error"]:
                unjudged += 1
                print(f"error: {printable(row['error'])}", file=sys.stderr)
            yield row

    {"table": _write_table, "json": _write_json, "csv": _write_csv}[style](rows())
    if unjudged:
        print(f"error: {unjudged} of {len(paths)} files were not judged.", file=sys.stderr)
    return status


def judge_files(guard: Guard, paths: Sequence[Path]) -> Iterator[Row]:
    """A file that cannot be judged is flagged, with its error, and does not disturb the others."""
    size = chunk_size(guard.contract, guard.device)

    def read(path: Path) -> np.ndarray | GuardError:
        try:
            return read_image(path, guard.contract)
        except GuardError as error:
            return GuardError(str(error))  # without the frames, which hold the file

    decoded = read_ahead(read, paths, size)
    for start in range(0, len(paths), size):
        rows, readable, images = [], [], []
        for path in paths[start : start + size]:
            row: Row = dict.fromkeys(COLUMNS + DETAILS) | {"file": str(path)}
            rows.append(row)
            if isinstance(image := next(decoded), GuardError):
                row |= {"flagged": True, "reason": "unreadable", "error": str(image)}
            else:
                readable.append(row)
                images.append(image)
        for row, record in zip(readable, guard.check(images, channels_last=False).records(), strict=True):
            row |= record
        yield from rows


def _write_table(rows: Iterable[Row]) -> None:
    print(f"{'verdict':<8} {'class':<16} {'p-value':>8}  {'reason':<18} {'twin sees':<16} file")
    for row in rows:
        verdict = "FAILED" if row["error"] else "FLAGGED" if row["flagged"] else "clean"
        p_value = "" if row["p_value"] is None else f"{row['p_value']:.4f}"
        label, twin = row["class"] or "", row["twin_class"] or ""
        print(printable(f"{verdict:<8} {label:<16} {p_value:>8}  {row['reason']:<18} {twin:<16} {row['file']}"))


def _write_json(rows: Iterable[Row]) -> None:
    for index, row in enumerate(rows):
        print("[" if index == 0 else ",", json.dumps(row))
    print("]")


def _write_csv(rows: Iterable[Row]) -> None:
    writer = csv.DictWriter(sys.stdout, COLUMNS + DETAILS, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({name: _as_cell(value) if isinstance(value, str) else value for name, value in row.items()})


def _as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)
