"""Detection results as a Markdown page."""

from collections.abc import Callable, Sequence
from typing import Any

from bench.harness.markdown import table
from bench.papers import published
from builder.statistics import Share

Methods = dict[str, dict[str, Any]]

TITLES = {
    "sizes": "Other budgets",
    "others": "Other attacks",
    "unfamiliar": "Images of no class",
    "unseen": "Families that the pack never saw",
    "ablation": "Ablation",
    "lambda": "FED's weight, on FGSM",
    "twin-paper": "The twin paper's detector",
}
COUNTED = {"sources": "Files of other sources", "precision": "The default precision against fp32"}


def render(network: str, results: dict[str, Any], figures: Sequence[str]) -> str:
    machines = " and ".join(sorted({part["machine"] for part in results.values()}))
    blocks = [
        f"# Detection: {network}",
        f"Written by `python -m bench detection {network}` on {machines}. Shares are percentages, with 95% intervals "
        "in brackets. False alarms are of the classifier's right answers, except in the columns for all images. "
        "The method is in [benchmarks](../benchmarks.md).",
        table(["Part", "Flags"], [[name, f"`{part['flags']}`"] for name, part in results.items()]),
    ]
    main = {
        name: m
        for part in ("guard", "baselines", "fed")
        for name, m in results.get(part, {}).get("methods", {}).items()
    }
    if main:
        blocks += ["## Every method", _means(main, published.SAR_MEANS.get(network, {})), *_notes(results)]
        blocks += ["### Caught at 5% false alarms", _cells(main, _caught, results.get("guard"), network)]
        blocks += ["### AUROC", _cells(main, _auroc)]
    for name, title in TITLES.items():
        if name not in results:
            continue
        methods = results[name]["methods"]
        blocks += [f"## {title}", _means(methods, {})]
        if name in ("sizes", "others", "unfamiliar"):
            blocks += ["Caught at 5% false alarms:", _cells(methods, _caught, results[name], network)]
            blocks += [_shipped(results[name])] if name != "sizes" else []
        if name == "twin-paper" or (name == "unseen" and network.startswith("cifar")):
            blocks += ["AUROC:", _cells(methods, _auroc)]
        if name == "twin-paper":
            fitted = {key: value for key, value in main.items() if key.startswith("Mahalanobis")} | methods
            paper = [[key, *(_fixed(value) for value in values)] for key, values in published.TWIN_PAPER.items()]
            blocks += ["Accuracy, on equal shares of benign and attacked images:", _cells(fitted, _accuracy)]
            blocks += ["Published, for ResNet-18:", table(["", "FGSM", "PGD", "CW", "JSMA"], paper)]
    for part, title in COUNTED.items():
        if rows := results.get(part, {}).get("rows"):
            counts = [[name, *map("{0[count]} of {0[total]}".format, row.values())] for name, row in rows.items()]
            blocks += [f"## {title}", table(["At the bundle's threshold", *next(iter(rows.values()))], counts)]
    return "\n\n".join(blocks + [f"![{name.removesuffix('.png')}]({name})" for name in figures]) + "\n"


def _percent(value: float | None) -> str:
    return "" if value is None else f"{100 * value:.1f}"


def _fixed(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _caught(cell: dict[str, Any], interval: bool) -> str:
    share = cell["caught_5"]
    return _percent(share["value"]) + f" ({100 * share['low']:.0f}-{100 * share['high']:.0f})" * interval


def _auroc(cell: dict[str, Any], interval: bool) -> str:
    return f"{cell['auroc']:.4f}" + " ({:.3f}-{:.3f})".format(*cell["auroc_interval"]) * interval


def _accuracy(cell: dict[str, Any], interval: bool) -> str:
    return _fixed(cell["accuracy"])


def _means(methods: Methods, paper: dict[str, tuple[float, float]]) -> str:
    extras = [
        k for k in ("accuracy", "twin_accuracy", "twin_accuracy_under_pgd") if any(k in m for m in methods.values())
    ]
    header = ["Mean over cells", "Examples", "Caught at 5%", "Worst cell", "Caught at 1%", "AUROC"]
    header += ["All images: caught at 5%", "At 1%", "AUROC"]
    header += [key.replace("_", " ").capitalize().replace("pgd", "PGD") for key in extras]
    header += ["Published: caught at 5%", "Published: AUROC"] * bool(paper)
    rows = []
    for name, method in methods.items():
        if method["cells"]:
            low, high = map(_percent, method["caught_5_interval"])
            row = [name, method["examples"], f"{_percent(method['caught_5'])} ({low}-{high})"]
            row += [_percent(method["worst_cell"]), _percent(method["caught_1"]), f"{method['auroc']:.4f}"]
            row += [_percent(method["caught_5_all"]), _percent(method["caught_1_all"]), f"{method['auroc_all']:.4f}"]
            row += [_percent(method.get(key)) for key in extras]
            auroc, caught = paper.get(name, (None, None))
            rows.append(row + [_percent(caught), _fixed(auroc)] * bool(paper))
    return table(header, rows)


def _cells(
    methods: Methods,
    show: Callable[[dict[str, Any], bool], str],
    guard: dict[str, Any] | None = None,
    network: str = "",
) -> str:
    """With `guard`, also each attack's success. Intervals are shown for the first method; the JSON has them all."""
    success, paper = guard.get("success", {}) if guard else {}, published.SUCCESS.get(network, {})
    rows = []
    for cell in dict.fromkeys([*success, *(cell for method in methods.values() for cell in method["cells"])]):
        row = [cell]
        if success:
            row.append("{} of {}".format(*success[cell]) + (f" (paper: {paper[cell]:.0%})" if cell in paper else ""))
        shown = [show(m["cells"][cell], i == 0) if cell in m["cells"] else "" for i, m in enumerate(methods.values())]
        rows.append(row + shown)
    return table(["Cell", *["Attacks that succeed"] * bool(success), *methods], rows)


def _shipped(part: dict[str, Any]) -> str:
    shares = (f"{name}, {Share(**values).counted}" for name, values in part["shipped_threshold"].items())
    return f"At the bundle's own threshold: {'; '.join(shares)}."


def _notes(results: dict[str, Any]) -> list[str]:
    notes = []
    if guard := results.get("guard"):
        clean, noisy = guard["accuracy"].values()
        notes.append(f"The classifier is {clean:.1%} accurate on clean images and {noisy:.1%} on noisy ones.")
        notes.append(_shipped(guard))
    if "fed" in results:
        notes.append(f"FED changes {results['fed']['labels_changed']:.1%} of the clean test labels, on average.")
    return [" ".join(notes)] if notes else []
