"""Jackknife+'s coverage, and how values find bad labels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxstab as js
from benchmarks.coverage.runner import Report, Study
from benchmarks.harness import markdown, standardized

DELTA, NEW = 0.1, 100
Draw = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
# From a sample's own generator and its number, to what was found on it.
Trial = Callable[[np.random.Generator, int], dict[str, float]]
RANKINGS = ("at random", "lowest values", "highest held-out losses")


def linear(n: int, d: int, heavy: bool = False) -> Draw:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(n + NEW, d))
        noise = rng.standard_t(2, len(X)) * np.abs(X[:, 1]) if heavy else rng.normal(size=len(X))
        return X, X[:, 0] + noise

    return draw


SIZES = np.tile([2, 3, 5, 6], 10)
# The new rows each come from a group of their own.
GROUPS = np.repeat(np.arange(len(SIZES) + NEW), [*SIZES, *[1] * NEW])


def grouped(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of a group lie close together, and share most of their noise."""
    centres, shifts = rng.normal(size=(GROUPS.max() + 1, 20)), rng.normal(size=GROUPS.max() + 1)
    X = centres[GROUPS] + 0.2 * rng.normal(size=(len(GROUPS), 20))
    return X, X[:, 0] + shifts[GROUPS] + 0.3 * rng.normal(size=len(X))


def rare_class(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    y = (rng.random(100 + NEW) < 0.15).astype(int)
    return rng.normal(size=(len(y), 5)) + 0.7 * y[:, None], y


def interval(learner: js.Learner, draw: Draw, **options: Any) -> Trial:
    def trial(rng: np.random.Generator, key: int) -> dict[str, float]:
        X, y = draw(rng)
        band = js.predict_interval(learner, X[:-NEW], y[:-NEW], X[-NEW:], delta=DELTA, **options)
        return {
            "coverage": np.mean((band.lower <= y[-NEW:]) & (y[-NEW:] <= band.upper)),
            "width": np.median(band.upper - band.lower),
        }

    return trial


def label_sets(rng: np.random.Generator, key: int, adaptive: bool = False) -> dict[str, float]:
    X, y = rare_class(rng)
    options = {"delta": DELTA, "adaptive": adaptive, "key": key}
    sets = js.predict_set(js.Logistic(), X[:-NEW], y[:-NEW], X[-NEW:], **options).contains
    held = sets[np.arange(NEW), y[-NEW:]]
    return {"coverage": held.mean(), "rare": held[y[-NEW:] == 1].mean(), "labels": sets.sum(axis=1).mean()}


def flipped_labels(rng: np.random.Generator, key: int) -> dict[str, float]:
    """Breast cancer: 300 rows of which 30 are flipped, 135 clean ones to validate on, and 134 to test."""
    X, truth = load_breast_cancer(return_X_y=True)
    X, learner, loss = standardized(X), js.Logistic(), js.losses.Log()
    train, valid, test = np.split(rng.permutation(len(X)), [300, 435])
    y = truth[train] ^ (np.arange(300) < 30)
    rankings = (
        rng.random(300),
        js.value_rows(learner, X[train], y, X[valid], truth[valid], loss=loss).values,
        -js.leave_one_out(learner, X[train], y, loss=loss),
    )
    found = {}
    for name, scores in zip(RANKINGS, rankings, strict=True):
        dropped, kept = np.split(np.argsort(scores), [30])
        chances = js.fit(learner, X[train[kept]], y[kept]).predict_proba(X[test])
        found[f"{name}: flipped"] = np.mean(dropped < 30)
        found[f"{name}: loss"] = -np.log(chances[np.arange(len(test)), truth[test]]).mean()
    return found


class Problem(NamedTuple):
    name: str
    trial: Trial
    effort: float = 1.0


PROBLEMS = [
    Problem("ridge, 100×5", interval(js.Ridge(), linear(100, 5))),
    Problem("the same, `proved=True`", interval(js.Ridge(), linear(100, 5), proved=True)),
    Problem("ridge, heavy and uneven noise", interval(js.Ridge(), linear(100, 5, heavy=True))),
    Problem("least squares, 50×47", interval(js.Ridge(0.0), linear(50, 47))),
    Problem("1 nearest neighbour, 100×5", interval(js.KNNRegressor(1), linear(100, 5))),
    Problem("ridge, 40 groups of 2 to 6 rows", interval(js.Ridge(), grouped, groups=GROUPS[:-NEW])),
    Problem("the same, without `groups=`", interval(js.Ridge(), grouped)),
    Problem("logistic sets, 100×5, a class of 15%", label_sets),
    Problem("the same, `adaptive=True`", functools.partial(label_sets, adaptive=True)),
    Problem("flipped labels", flipped_labels, effort=0.1),
]


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, float]]:
    return map(problem.trial, rng.spawn(repeats), range(repeats))


def _mean(number: dict[str, float]) -> str:
    return f"{number['mean']:.3f} ± {number['error']:.3f}"


def tables(reports: list[Report]) -> str:
    covered, cleaned = [], []
    for report in reports:
        name, found = report["name"], report["numbers"]
        if "width" in found:
            covered.append([name, _mean(found["coverage"]), f"{found['width']['median']:.1f}"])
        elif "labels" in found:
            coverage = f"{_mean(found['coverage'])}; that class {found['rare']['mean']:.2f}"
            covered.append([name, coverage, f"{found['labels']['mean']:.2f} labels"])
        else:
            cleaned = [[by, _mean(found[f"{by}: flipped"]), _mean(found[f"{by}: loss"])] for by in RANKINGS]
    return "\n\n".join(
        [
            markdown(["problem", "coverage", "median width"], covered),
            markdown(["30 rows dropped", "share flipped", "test log loss after"], cleaned),
        ]
    )


STUDY = Study(PROBLEMS, samples, repeats=300, tables=tables, seed=lambda problem: 0, x64=False)
