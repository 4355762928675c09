"""Plots of detection results."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def write(network: str, results: dict[str, Any], folder: Path) -> list[str]:
    """Returns the names of the files written."""
    figures = {}
    if "guard" in results and "baselines" in results:
        parts = [results[part]["methods"] for part in ("guard", "baselines", "fed") if part in results]
        figures[f"{network}-missed.png"] = _missed({name: m for part in parts for name, m in part.items()}, network)
    if "fed" in results:
        figures[f"{network}-energies.png"] = _energies(results["fed"]["energies"])
    for name, figure in figures.items():
        figure.savefig(folder / name, dpi=90)
    return list(figures)


def _missed(methods: dict[str, Any], network: str) -> Figure:
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    names = sorted(methods, key=lambda name: methods[name]["caught_5"])
    missed = [100 * (1 - methods[name]["caught_5"]) for name in names]
    bars = axes.barh(names, missed, color=["#1b7f5c" if name == "advguard" else "#9aa5b1" for name in names])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlabel="Attacks missed at 5% false alarms (%)", title=network)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _energies(panels: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure((10, 3), layout="constrained")
    for axes, (title, sets) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        bins = np.histogram_bin_edges(np.concatenate(list(sets.values())), 30).tolist()
        for name, values in sets.items():
            axes.hist(
                values, bins, density=True, label=name, histtype="stepfilled" if name == "benign" else "step", alpha=0.7
            )
        axes.set(title=title, xlabel="Energy above the benign median", yticks=[])
    figure.axes[0].legend(fontsize="small")
    return figure
