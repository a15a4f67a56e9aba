"""The table of docs/certificates.md."""

import itertools
from typing import Any

import numpy as np

from benchmarks.harness import markdown

_METHODS = ("ladder", "progressive", "bridge")


def table(reports: list[dict[str, Any]]) -> str:
    """For each problem, the widths at each size, and each method's coverage over all sizes."""
    rows = []
    for name, group in itertools.groupby(reports, lambda report: report["name"]):
        cells = list(group)
        widths = [
            " ".join(f"{cell['methods'][method]['width']:.2f}" for cell in cells if method in cell["methods"])
            for method in _METHODS
        ]
        usual = " ".join(f"{cell['usual_width']:.2f}" for cell in cells if cell["usual_width"])
        coverages, failed = [], 0
        for method in (each for each in (*_METHODS, "holdout") if each in cells[0]["methods"]):
            scores = [cell["methods"][method] for cell in cells]
            counts = [cell["repeats"] - score["failed"] for cell, score in zip(cells, scores, strict=True)]
            coverages.append(f"{np.average([score['coverage'] for score in scores], weights=counts):.3f}")
            failed += sum(score["failed"] for score in scores)
        samples = f"{sum(cell['repeats'] for cell in cells):,}" + f" ({failed} failed)" * (failed > 0)
        rows.append([name, *widths, usual, " ".join(coverages), samples])
    return markdown(["problem", *_METHODS, "usual hold-out", "coverage", "samples"], rows)
