"""`python -m bench latency`: the whole of `Guard.check` beside the baselines, in one interleaved run."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from bench.machine import describe_machine
from bench.speed import contenders
from bench.speed.contenders import Contender
from sdk import GuardError
from sdk import backends as sdk_backends
from sdk.bundle import Bundle
from sdk.contract import Contract

ROUNDS = 8
MOST_IMAGES = 1000
SETTLE_SECONDS = 0.03  # for the last contender's threads to stop spinning
COLUMNS = {
    "name": "",
    "batch": "Batch",
    "mean_ms": "Mean ms",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "images_per_second": "Images/s",
    "speed_up": "Speed-up",
    "overhead_percent": "Guard's cost %",
    "rerun_percent": "Reruns %",
    "cold_seconds": "Cold start s",
    "peak_mib": "Peak MiB",
}


def latency(
    bundle: Path,
    data: Path | None,
    batches: Sequence[int],
    device: str,
    backends: Sequence[str] | None,
    model: str | None,
    weights: Path | None,
    peers: bool,
    seconds: float,
    out: Path | None,
) -> None:
    if unknown := set(backends or ()) - sdk_backends.LIBRARIES.keys():
        raise GuardError(f"Unknown backend {min(unknown)!r}. Choose from {', '.join(sdk_backends.LIBRARIES)}.")
    opened = Bundle.open(bundle)
    field = list(contenders.guards(opened, device, backends))
    if not field:
        raise GuardError(f"No installed backend runs this bundle on {device}.")
    if sdk_backends.obstacle(opened, "torch", sdk_backends.Runtime()) is None:
        field = [*contenders.eager(opened, device, model, weights, peers), *field]
    else:
        field[:2] = field[1::-1]  # the first bare classifier is the baseline

    rows, images = [], _images(data, opened.manifest.input)
    for batch in batches:
        times = _interleaved(field, images, batch, seconds)
        rows += [_row(contender, field, times, batch) | _cold(contender, bundle, device, batch) for contender in field]

    machine = describe_machine(device)
    source = "noise" if data is None else f"{len(images)} real images"
    print(page := f"{machine}, on {source}. Speed-up is of the mean, over: {field[0].name}.\n\n{_table(rows)}\n")
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        (out / "latency.json").write_text(
            json.dumps({"machine": machine, "baseline": field[0].name, "rows": rows}, indent=1)
        )
        (out / "latency.md").write_text(page)
        (out / "latency.svg").write_text(_plot(rows))


def _images(data: Path | None, contract: Contract) -> np.ndarray:
    """In a fixed random order."""
    generator = np.random.default_rng(0)
    if data is None:
        return generator.integers(256, size=(32, *contract.shape), dtype=np.uint8)
    if data.is_dir():
        from sdk.files import list_images, read_image

        paths = list_images(data)
        return np.stack([read_image(paths[row], contract) for row in generator.permutation(len(paths))[:MOST_IMAGES]])
    pixels = contract.as_batch(max(np.load(data).values(), key=np.size))
    return np.ascontiguousarray(pixels[generator.permutation(len(pixels))[:MOST_IMAGES]])


def _interleaved(field: Sequence[Contender], images: np.ndarray, batch: int, seconds: float) -> dict[str, list[float]]:
    """Contenders take turns, so that a change in the machine's speed meets them all alike."""
    times: dict[str, list[float]] = {contender.name: [] for contender in field}
    for turn in range(ROUNDS):
        for contender in field:
            own = times[contender.name]
            time.sleep(SETTLE_SECONDS)
            if turn == 0 or own[-1] < seconds / ROUNDS:  # refill the caches, where that matters
                contender.call(images[-np.arange(batch) % len(images)])
            end = time.perf_counter() + seconds / ROUNDS
            while len(own) <= turn or time.perf_counter() < end:
                pixels, now = images[(len(own) * batch + np.arange(batch)) % len(images)], time.perf_counter()
                contender.call(pixels)
                own.append(time.perf_counter() - now)
    for contender in field:
        if contender.subtracted_from:
            part = float(np.mean(times[contender.name]))
            times[contender.name] = [max(whole - part, 1e-6) for whole in times[contender.subtracted_from]]
    return times


def _row(contender: Contender, field: Sequence[Contender], times: dict[str, list[float]], batch: int) -> dict[str, Any]:
    mean = float(np.mean(own := times[contender.name]))
    row = {"name": contender.name, "batch": batch, "mean_ms": 1e3 * mean, "images_per_second": round(batch / mean)}
    row |= {f"p{rank}_ms": 1e3 * float(np.percentile(own, rank)) for rank in (50, 95, 99)}
    row["speed_up"] = float(np.mean(times[field[0].name])) / mean
    for other in field:
        is_alike = all(
            getattr(other, key) == getattr(contender, key) for key in ("backend", "precision", "cuda_graphs")
        )
        if contender.guard and not other.guard and is_alike:
            row["overhead_percent"] = round(100 * (mean / np.mean(times[other.name]) - 1))
    if contender.guard and contender.guard.first_pass:
        row["rerun_percent"] = round(100 * np.divide(*contender.guard.reruns))
    return row


def _cold(contender: Contender, bundle: Path, device: str, batch: int) -> dict[str, Any]:
    if not contender.guard:
        return {}
    how = [device, contender.backend, contender.guard.precision, contender.cuda_graphs, batch]
    command = [sys.executable, "-m", "bench.speed.cold_start", json.dumps([time.time(), str(bundle), *how])]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return dict(zip(("cold_seconds", "peak_mib"), json.loads(printed), strict=True))


def _table(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    lines = [list(COLUMNS.values()), ["---"] * len(COLUMNS), *([cell(row.get(key)) for key in COLUMNS] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _plot(rows: Sequence[dict[str, Any]]) -> str:
    """Plain SVG, so that a device needs no plotting library."""
    scale, shapes = 360 / max(row["speed_up"] for row in rows), []
    for index, row in enumerate(rows):
        top, length = 30 + 20 * index, scale * row["speed_up"]
        colour = "#1b7f5c" if row["name"].startswith("guard") else "#9aa5b1"
        shapes.append(
            f'<text x="310" y="{top + 12}" text-anchor="end">{escape(row["name"])}, batch {row["batch"]}</text>'
            f'<rect x="318" y="{top}" width="{length:.0f}" height="15" fill="{colour}"/>'
            f'<text x="{324 + length:.0f}" y="{top + 12}">{row["speed_up"]:.2f}x</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{40 + 20 * len(rows)}" font-family="sans-serif" '
        f'font-size="13"><rect width="100%" height="100%" fill="white"/><text x="318" y="18">Speed-up over '
        f"{escape(rows[0]['name'])}</text>{''.join(shapes)}</svg>\n"
    )
