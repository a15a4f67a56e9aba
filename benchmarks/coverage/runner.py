"""What the studies share: seeds, repeats, scores and a table.

A study lists its problems, and says what each method finds on a sample of one. `weights.py` is a short one.
"""

import collections
import dataclasses
import importlib
import pathlib
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.harness import markdown

Report = dict[str, Any]
# By name, what was found on each sample of a problem.
Found = dict[str, list[Any]]


class Outcome(NamedTuple):
    """An interval beside the truth: numbers for one sample, or vectors for many."""

    truth: Any
    estimate: Any
    lower: Any
    upper: Any
    ok: Any = True

    @classmethod
    def of(cls, interval: Any, truth: Any) -> "Outcome":
        return cls(truth, interval.estimate, interval.lower, interval.upper, interval.ok)

    @classmethod
    def stack(cls, outcomes: Iterable["Outcome"]) -> "Outcome":
        return cls(*map(np.array, zip(*outcomes, strict=True)))

    def oracle(self, delta: float = 0.05) -> float:
        """The ideal width: twice the 1 − δ quantile of the estimate's true error."""
        return float(2 * np.nanquantile(np.abs(self.estimate - self.truth), 1 - delta))


def score(outcomes: Outcome, unit: float) -> dict[str, float]:
    """Coverage, its Monte Carlo error, and the mean width in `unit`s. A flagged failure counts as a miss."""
    truth, _, lower, upper, ok = outcomes
    coverage = float(np.mean(ok & (lower <= truth) & (truth <= upper)))
    return {
        "coverage": coverage,
        "error": (coverage * (1 - coverage) / len(truth)) ** 0.5,
        "width": float(np.mean((upper - lower)[ok]) / unit) if ok.any() else np.nan,
        "failed": int(np.sum(~ok)),
        "repeats": len(truth),
    }


def coverage_where_ok(score: dict[str, float]) -> float:
    succeeded = score["repeats"] - score["failed"]
    return score["coverage"] * score["repeats"] / succeeded if succeeded else np.nan


def summarize(problem: Any, found: Found) -> Report:
    """Scores for each `Outcome`, with widths over the first one's oracle; and averages for each number."""
    methods, numbers = {}, {}
    for name, values in found.items():
        if isinstance(values[0], Outcome):
            methods[name] = Outcome.stack(values)
        else:
            numbers[name] = {
                "mean": float(np.mean(values)),
                "error": float(np.std(values) / len(values) ** 0.5),
                "median": float(np.median(values)),
            }
    unit = next(iter(methods.values())).oracle() if methods else np.nan
    return {"methods": {name: score(each, unit) for name, each in methods.items()}, "numbers": numbers}


def table(reports: list[Report]) -> str:
    rows = [
        [report["name"], method, f"{s['coverage']:.3f} ± {s['error']:.3f}", f"{s['width']:.2f}", s["failed"]]
        for report in reports
        for method, s in report["methods"].items()
    ]
    return markdown(["problem", "method", "coverage", "width", "failed"], rows)


@dataclasses.dataclass(frozen=True)
class Study:
    """Problems, and the methods to try on them.

    Args:
        problems: each has the attributes in `keys`, and may have an `effort`, which scales its repeats.
        samples: `samples(problem, rng, repeats)` yields, for each sample, what each method found, by name.
        repeats: how many samples a problem gets by default.
        summarize: from all that was found on a problem to its report.
        tables: from the reports to Markdown.
        figure: saves a picture of the reports.
        keys: the attributes that tell problems apart. They begin each report.
        seed: a problem's seed. By default a checksum of its keys, so a new problem moves no other's figures.
        x64: whether JAX computes in float64.
    """

    problems: Sequence[Any]
    samples: Callable[[Any, np.random.Generator, int], Iterable[dict[str, Any]]]
    repeats: int = 1000
    summarize: Callable[[Any, Found], Report] = summarize
    tables: Callable[[list[Report]], str] = table
    figure: Callable[[list[Report], pathlib.Path], None] | None = None
    keys: tuple[str, ...] = ("name",)
    seed: Callable[[Any], int] | None = None
    x64: bool = True

    def identify(self, problem: Any) -> Report:
        return {key: getattr(problem, key) for key in self.keys}

    def title(self, report: Report, separator: str = ": ") -> str:
        return separator.join(str(report[key]) for key in self.keys)

    def run(self, problem: Any, repeats: int) -> Report:
        started, report = time.process_time(), self.identify(problem)
        seed = self.seed(problem) if self.seed else checksum(self.title(report, " "))
        repeats = max(1, round(repeats * getattr(problem, "effort", 1)))
        found: Found = collections.defaultdict(list)
        with jax.enable_x64(self.x64):
            for sample in self.samples(problem, np.random.default_rng(seed), repeats):
                for name, value in sample.items():
                    found[name].append(value)
            report["repeats"] = max(map(len, found.values()))
            report |= self.summarize(problem, found)
        return report | {"seconds": time.process_time() - started}


def checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def load(name: str) -> Study:
    return importlib.import_module(f"benchmarks.coverage.{name}").STUDY


def run_problem(study_name: str, index: int, repeats: int) -> Report:
    """A worker's task. It finds the problem by its place, since a problem may hold lambdas."""
    study = load(study_name)
    return study.run(study.problems[index], repeats)
