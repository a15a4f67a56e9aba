"""The README's picture."""

import pathlib
from typing import Any

from matplotlib.figure import Figure

_METHODS = {"usual": ("usual error bar", "C1", "x"), "default": ("jaxstab", "C0", "o")}


def save(reports: list[dict[str, Any]], path: pathlib.Path) -> None:
    reports = sorted(
        reports, key=lambda report: (report["weak"], -report["methods"]["0.05"]["usual"]["coverage"])
    )
    figure = Figure(figsize=(8.5, 0.9 + 0.19 * len(reports)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for ax, key, target, title in (
        (left, "coverage", 0.95, "coverage at nominal 0.95"),
        (right, "width", 1, "width over the oracle's"),
    ):
        ax.axvline(target, color="grey", linewidth=1)
        for method, (label, colour, marker) in _METHODS.items():
            values = [report["methods"]["0.05"][method][key] for report in reports]
            ax.scatter(values, range(len(reports)), s=20, color=colour, marker=marker, label=label, zorder=2)
        ax.set_xlabel(title)
        ax.grid(axis="y", linewidth=0.3)
    labels = [f"{report['name']}, n={report['n']}" + " (weak)" * report["weak"] for report in reports]
    left.set_yticks(range(len(reports)), labels, fontsize=8)
    left.set(xlim=(0, 1.02), ylim=(len(reports) - 0.5, -0.5))
    right.set_xlim(left=0)
    left.legend(loc="upper left")
    figure.savefig(path, dpi=110)
