"""The results of `bench papers` as Markdown pages. Published figures stand in brackets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bench.harness.markdown import table
from bench.papers import published, twin_pair

RULES = {
    "paper": "All, with noise like the attack's",
    "right answers": "Right answers, with that noise",
    "clean alone": "All, without noise",
    "strong noise": "All, with noise of 8/255",
}
Cells = dict[str, dict[str, Any]]


def sar(network: str, results: dict[str, Any]) -> str:
    cells, is_published = results["cells"], network == "mstar-resnet34"
    success = published.SUCCESS.get(network, {}) | (published.OTHER_SUCCESS if is_published else {})
    rows = [
        [
            name,
            "{} of {}".format(*cell["success"]),
            _beside(100 * cell["success"][0] / cell["success"][1], paper and 100 * paper),
        ]
        for name, cell in cells.items()
        for paper in [success.get(name)]
    ]
    blocks = [*_heading(network, results), f"The classifier is {results['accuracy']:.1%} accurate."]
    blocks += ["## Attacks that succeed", table(["Cell", "Images", "Percent"], rows)]
    blocks += ["## Caught at 5% false alarms", _main(cells, "caught", published.SAR_CAUGHT if is_published else {})]
    blocks += ["## AUROC", _main(cells, "auroc", published.SAR_AUROC if is_published else {})]
    for name, cell in cells.items():
        if any(method.startswith(("FED, ", "pack")) for method in cell):
            blocks += [
                f"## {name}, one change at a time",
                "Percent caught, by the benign images that count:",
                _causes(cell),
            ]
    return "\n\n".join(blocks) + "\n"


def twin(network: str, results: dict[str, Any]) -> str:
    names = list(results["accuracy"])
    accuracy = [
        [model, *(_beside(results["accuracy"][name][model], paper, 3) for name, paper in _padded(names, values))]
        for model, values in published.TWIN_ACCURACY.items()
    ]
    rows = []
    for detector in twin_pair.DETECTORS:
        for label, rule, key in (
            (", AUROC", "all", "auroc"),
            (", accuracy", "all", "accuracy"),
            (" fitted on CW, accuracy", "fitted on CW", "accuracy"),
            (", AUROC on examples that fool", "fooled", "auroc"),
            (", accuracy where both classifiers get the clean image right", "both right", "accuracy"),
        ):
            pairs = _padded(names[1:], published.TWIN_PAPER.get(detector + label, ()))
            rows.append(
                [detector + label, *(_beside(results[detector][n].get(rule, {}).get(key), p, 3) for n, p in pairs)]
            )
    rows.append(
        ["Examples that fool", *(results["Keyed twin"][n].get("fooled", {}).get("examples", 0) for n in names[1:])]
    )
    blocks = [*_heading(network, results), "## Accuracy of the two classifiers", table(["", *names], accuracy)]
    blocks += ["## Detectors", "Fitted on {:,} pairs and tested on {:,}.".format(*results["images"])]
    return "\n\n".join([*blocks, table(["", *names[1:]], rows)]) + "\n"


def _heading(network: str, results: dict[str, Any]) -> list[str]:
    return [
        f"# The paper's experiment: {network}",
        f"Written by `python -m bench papers {network}` on {results['machine']}. Published figures are in brackets. "
        "The method is in [the papers](../papers.md).",
    ]


def _main(cells: Cells, key: str, paper: Mapping[str, Sequence[float]]) -> str:
    rows = []
    for name, methods in cells.items():
        for shown, cell in _by_length(name, methods):
            pairs = _padded(published.SAR_METHODS, paper.get(name, ()))
            row = [_beside(_percent(cell.get(method, {}).get("paper"), key), value) for method, value in pairs]
            fresh = cell.get("FED", {}).get("fresh")
            rows.append([shown, *row, f"{_beside(_percent(fresh, key))} of {fresh['of']}" if fresh else ""])
    return table(["Cell", *published.SAR_METHODS, "FED, fresh attacks"], rows)


def _by_length(name: str, cell: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The cell's row, then one for each shortened FED."""
    if any(method in cell for method in published.SAR_METHODS):
        yield name, cell
    for method, figures in cell.items():
        if re.fullmatch(r"FED, [\d.]+ epochs", method):
            yield f"{name} ({method})", {"FED": figures}


def _causes(cell: dict[str, Any]) -> str:
    rows = [
        [
            method,
            *(_beside(_percent(figures.get(rule), "caught")) for rule in (*RULES, "held", "fresh")),
            _beside(figures.get("accuracy") and 100 * figures["accuracy"]),
            " / ".join(map(_beside, figures.get("mean energy", ()))),
        ]
        for method, figures in cell.items()
        if method != "success"
    ]
    others = "Holdout's examples", "Fresh attacks", "Accuracy", "Mean energy, clean / examples"
    return table(["Method", *RULES.values(), *others], rows)


def _padded(names: Sequence[str], values: Sequence[float | None]) -> list[tuple[str, float | None]]:
    return list(zip(names, [*values, *[None] * len(names)], strict=False))


def _percent(figures: dict[str, float] | None, key: str) -> float | None:
    return None if figures is None else 100 * figures[key] / (figures["of"] if key == "caught" else 1)


def _beside(ours: float | None, paper: float | None = None, digits: int = 1) -> str:
    return "" if ours is None else f"{ours:.{digits}f}" + ("" if paper is None else f" ({paper:.{digits}f})")
