"""The report's figures. No user's text goes into them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import auc, roc_curve

from builder.evaluation.findings import TITLES, Findings
from builder.statistics import Share

COLOURS = dict(zip(TITLES.values(), ("#6b7280", "#0072b2", "#e69f00", "#009e73", "#c2185b"), strict=True))


def evasion(findings: Findings) -> Figure:
    return _wins("Budget, in 255ths of the pixel range", 255 * np.array(findings.budgets), findings.evasion)


def by_rate(findings: Findings) -> Figure:
    return _wins("Promised false-alarm rate (%)", 100 * np.array(findings.rates), findings.evasion_by_rate)


def _wins(x_label: str, places: np.ndarray, by_attacker: dict[str, list[Share]]) -> Figure:
    figure, axes = _canvas(x_label, "Attacker wins (%)")
    for name, shares in by_attacker.items():
        if not shares[0].total:
            continue
        value, low, high = (
            100 * np.array([getattr(share, key) for share in shares]) for key in ("value", "low", "high")
        )
        colour = COLOURS[TITLES[name]]
        axes.errorbar(
            places,
            value,
            abs(np.stack([value - low, high - value])),
            fmt="o-",
            color=colour,
            label=TITLES[name],
            elinewidth=0.6,
            capsize=3,
        )
    axes.set(xticks=places, ylim=(-3, 103))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def roc(clean: np.ndarray, attacked: dict[str, np.ndarray]) -> Figure:
    figure, axes = _canvas("Clean images flagged (%)", "Attacks flagged (%)")
    for title, scores in attacked.items():
        values = np.nan_to_num(np.append(clean, scores))
        false, true, _ = roc_curve(np.arange(len(values)) >= len(clean), values)
        axes.plot(100 * false, 100 * true, color=COLOURS[title], label=f"{title} (AUROC {auc(false, true):.3f})")
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xticks([0, 1, 5, 20, 100], ["0", "1", "5", "20", "100"])
    if attacked:
        axes.legend(loc="lower right", frameon=False)
    return figure


def histogram(
    clean: np.ndarray, attacked: dict[str, np.ndarray], quantity: str, threshold: float | None = None
) -> Figure:
    figure, axes = _canvas(quantity, "Share of images")
    sets = {title: values[np.isfinite(values)] for title, values in ({"Clean": clean} | attacked).items()}
    bins = np.histogram_bin_edges(np.concatenate(list(sets.values())), 40).tolist()
    for title, values in sets.items():
        weights, style = np.full(len(values), 1 / max(len(values), 1)), "stepfilled" if title == "Clean" else "step"
        axes.hist(values, bins, weights=weights, histtype=style, color=COLOURS.get(title, "#cbd2d9"), label=title)  # type: ignore[arg-type]
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", label="Threshold")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _canvas(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((8.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
