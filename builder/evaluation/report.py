"""The report: one self-contained page, and the same findings as JSON."""

import base64
import io
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from builder import keys
from builder.evaluation import plots
from builder.evaluation.findings import ATTACKERS, TITLES, UNGUARDED, Findings
from builder.evaluation.ledger import Ledger
from builder.judging import Judged, judge
from sdk.arrays import to_numpy

GALLERY_ROWS = 6
THUMBNAIL = 256


def write(folder: Path, findings: Findings, clean: Judged, ledgers: dict[str, Ledger], names: np.ndarray) -> None:
    attacked = {
        ATTACKERS[name]: judge(ledger.arena.guard, [ledger.examples[ledger.fooled]])
        for name, ledger in ledgers.items()
        if ledger.fooled.any()
    }
    scores = {title: seen.score for title, seen in attacked.items()}
    energies = {title: seen.energy for title, seen in attacked.items()}
    figures = {
        "evasion": plots.evasion(findings),
        "rates": plots.by_rate(findings),
        "roc": plots.roc(clean.score, scores),
        "scores": plots.histogram(clean.score, scores, "Score", findings.threshold),
        "energies": plots.histogram(clean.energy, energies, "Classifier's energy"),
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters |= {"percent": "{:.1%}".format, "levels": lambda eps: f"{255 * eps:.3g}/255"}
    page = environment.get_template("report.html").render(
        found=findings,
        titles=TITLES,
        unguarded=UNGUARDED,
        figures={name: _svg(figure) for name, figure in figures.items()},
        caught=_gallery(ledgers["classifier"], names, missed=False),
        missed=_gallery(ledgers["bundle"], names, missed=True),
    )
    for name, text in (("report.html", page), ("report.json", json.dumps(asdict(findings), indent=1))):
        (folder / name).unlink(missing_ok=True)
        keys.write_secret(folder / name, text.encode("utf-8", "backslashreplace"))  # it holds working attacks


def _gallery(ledger: Ledger, names: np.ndarray, missed: bool) -> list[dict[str, Any]]:
    entries = []
    for row in (ledger.fooled & (ledger.evaded == missed)).nonzero()[:GALLERY_ROWS, 0].tolist():
        clean, example = ledger.arena.images[row], ledger.examples[row]
        before, after = (ledger.arena.check(image[None]).records()[0] for image in (clean, example))
        pictures = [_png(image) for image in (clean, example, 0.5 + (example - clean) / (2 * ledger.eps))]
        entries.append({"name": names[row], "before": before, "after": after, "pictures": pictures})
    return entries


def _png(image: Tensor) -> str:
    """Images with other than three channels show their first."""
    pixels = to_numpy((image.clamp(0, 1) * 255).round().byte())
    picture = Image.fromarray(np.moveaxis(pixels, 0, 2) if len(pixels) == 3 else pixels[0])
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    picture.save(saved := io.BytesIO(), "PNG")
    return _data_url("image/png", saved)


def _svg(figure: Figure) -> str:
    figure.savefig(saved := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _data_url("image/svg+xml", saved)


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
