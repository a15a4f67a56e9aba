"""The tables of docs/metrics.md: each metric's coverage at 95%, beside that of its usual method."""

from typing import Any

import numpy as np

from benchmarks.harness import markdown

LEAST_COVERAGE = 0.93
_SETTINGS_APART = ("differences", "selection", "known weak", "subgroups", "rare events, differences")


def _row(label: str, scores: list[dict[str, float]]) -> list[Any]:
    def cell(key: str, worst: Any = None) -> str:
        values = [score[key] for score in scores]
        return f"{np.median(values):.2f}" + (f" ({worst(values):.2f})" if worst else "")

    usual = [cell("usual_coverage", min), cell("usual_width")]
    return [label, len(scores), *usual, cell("coverage", min), cell("width", max)]


def tables(reports: list[dict[str, Any]]) -> str:
    """The median problem, and the worst: by metric, by setting, and then each that falls short."""
    cells = [(r["setting"], r["name"], name, score) for r in reports for name, score in r["metrics"].items()]
    head = ["cases", "usual coverage", "usual width", "coverage", "width"]
    single = [(*c[:2], c[2].partition("@")[0], c[3]) for c in cells if not c[0].startswith(_SETTINGS_APART)]
    by_metric = [_row(k, [c[3] for c in single if c[2] == k]) for k in dict.fromkeys(c[2] for c in single)]
    by_setting = [_row(k, [c[3] for c in cells if c[0] == k]) for k in dict.fromkeys(c[0] for c in cells)]
    short = [[*c[:3], f"{c[3]['coverage']:.3f}"] for c in cells if c[3]["coverage"] < LEAST_COVERAGE]
    return "\n\n".join(
        [
            markdown(["metric", *head], by_metric),
            markdown(["setting", *head], by_setting),
            markdown(["setting", "problem", "metric", "coverage"], short),
        ]
    )
