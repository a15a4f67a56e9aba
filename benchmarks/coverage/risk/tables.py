"""The tables of docs/coverage.md."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.coverage.risk import peers, study
from benchmarks.coverage.runner import Report
from benchmarks.harness import markdown

_BOUNDS = ("basic", "efron_stein", "second_moment", "bernstein", "moment", "bousquet_elisseeff")


def _cell(score: dict[str, float] | None, with_error: bool = False) -> str:
    if score is None:
        return ""
    error = f" ±{score['error']:.3f}" if with_error else ""
    width = f"{score['width']:.2f}" if score["width"] < 10 else f"{score['width']:,.0f}"
    failed = f", {score['failed']} failed" if score["failed"] else ""
    return f"{score['coverage']:.{3 if score['repeats'] >= 400 else 2}f}{error} ({width}{failed})"


def _by_problem(reports: list[Report], delta: str, methods: Iterable[str]) -> str:
    methods = list(methods)
    rows = [
        [
            r["name"] + " (weak)" * r["weak"],
            r["n"],
            *(_cell(r["methods"][delta].get(m), m == "default") for m in methods),
        ]
        for r in reports
    ]
    return markdown(["problem", "n", *methods], rows)


def _summary(reports: list[Report]) -> str:
    rows = []
    for method in ("default", "auto", "sampled", *_BOUNDS, "usual", *peers.REFITTING):
        row: list[Any] = [method]
        for delta in map(str, study.DELTAS):
            scores = [
                r["methods"][delta][method]
                for r in reports
                if not r["weak"] and method in r["methods"][delta]
            ]
            coverages, widths = (
                [score[key] for score in scores] or [np.nan] for key in ("coverage", "width")
            )
            row += [f"{min(coverages):.3f}", f"{np.mean(coverages):.3f}", f"{np.median(widths):.2f}"]
        rows += [[method, len(scores), *row[1:]]] if scores else []
    columns = [f"{what} at {1 - delta:g}" for delta in study.DELTAS for what in ("least", "mean", "width")]
    return markdown(["method", "problems", *columns], rows)


def _warnings(reports: list[Report]) -> str:
    healthy = [r for r in reports if not r["weak"]]
    rows = []
    for name, group in [("all healthy problems", healthy), *((r["name"], [r]) for r in reports if r["weak"])]:
        totals = {"all": sum(r["repeats"] for r in group), "misses": sum(r["misses"] for r in group)}
        cells = [
            " / ".join(
                f"{sum(r['warnings'][w][k] for r in group) / max(total, 1):.0%}"
                for k, total in totals.items()
            )
            for w in (*study.WARNINGS, "any")
        ]
        rows.append([name, *cells])
    return markdown(["samples: all / misses", *study.WARNINGS, "any"], rows)


def tables(reports: list[Report]) -> str:
    sections = {
        "All methods, over the problems not marked weak": _summary(reports),
        "Each problem at 0.95": _by_problem(
            reports, "0.05", ("default", "sampled", "usual", *peers.REFITTING)
        ),
        "Warnings": _warnings(reports),
    }
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in sections.items())
