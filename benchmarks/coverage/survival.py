"""Harrell's C of a Cox model. A table is the whole population, drawn from with replacement."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from sksurv import column, datasets

import jaxstab as js
from benchmarks.coverage.runner import Outcome, Study
from benchmarks.harness import standardized

Z = 1.959964
# Tables are padded with columns of zeros, which change no fit, so that they share a compilation.
COLUMNS = 9


class Problem(NamedTuple):
    name: str
    table: Callable[[], tuple[np.ndarray, js.Survival]]
    n: int
    folds: int | None
    effort: float = 1.0


def trial(name: str) -> tuple[np.ndarray, js.Survival]:
    X, y = getattr(datasets, f"load_{name}")()
    event, time = (y[field].astype(float) for field in y.dtype.names)
    return standardized(column.encode_categorical(X).to_numpy(float)[:, :COLUMNS]), js.Survival(time, event)


def simulated(signal: float, follow_up: float) -> tuple[np.ndarray, js.Survival]:
    """Exponential times, censored uniformly, and rounded so that many tie."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    death, end = rng.exponential(np.exp(-signal * X[:, 0])), rng.uniform(0, follow_up, len(X))
    return X, js.Survival(np.minimum(death, end).round(1), 1.0 * (death <= end))


def known_first(y: js.Survival) -> np.ndarray:
    """Entry [i, j]: whether row i is known to end before row j."""
    same = (y.time[:, None] == y.time) & (y.event == 0)
    return (y.event[:, None] == 1) & ((y.time[:, None] < y.time) | same)


def concordance(pairs: np.ndarray, risks: np.ndarray) -> tuple[float, np.ndarray]:
    """The share of `pairs` whose first row has the higher risk, and each row's part in its error."""
    wins = pairs * (1 + np.sign(risks[:, None] - risks)) / 2
    estimate = wins.sum() / pairs.sum()
    errors = (wins - estimate * pairs) / pairs.sum()
    return estimate, errors.sum(axis=0) + errors.sum(axis=1)


@functools.partial(jax.jit, static_argnames="folds")
def _one_sample(X: Any, y: js.Survival, population: Any, folds: int | None) -> tuple:
    report = js.evaluate(js.Cox(), X, y, folds=folds)
    return Outcome.of(report["concordance"], None), population @ js.Cox().fit(X, y).coef, report.predictions


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Outcome]]:
    X, y = problem.table()
    population = np.pad(X, ((0, 1000 - len(X)), (0, COLUMNS - X.shape[1])))
    pairs = known_first(y)
    for rows in rng.integers(len(X), size=(repeats, problem.n)):
        drawn = js.Survival(y.time[rows], y.event[rows])
        ours, risks, held_out = jax.device_get(
            _one_sample(population[rows], drawn, population, problem.folds)
        )
        truth = concordance(pairs, risks[: len(X)])[0]
        pooled, errors = concordance(known_first(drawn), held_out)
        reach = Z * np.linalg.norm(errors)
        yield {
            "default": ours._replace(truth=truth),
            "usual": Outcome(truth, pooled, pooled - reach, pooled + reach),
        }


TABLES = {
    "breast cancer (GBSG2)": functools.partial(trial, "gbsg2"),
    "heart attacks (WHAS500)": functools.partial(trial, "whas500"),
    "no signal": functools.partial(simulated, 0, 3),
    "strong signal": functools.partial(simulated, 3, 3),
    "rare events": functools.partial(simulated, 1, 0.4),
}
STUDY = Study(
    [
        *(Problem(f"{name}, folds", table, 150, 10) for name, table in TABLES.items()),
        *(Problem(f"{name}, rows", table, 60, None) for name, table in TABLES.items()),
    ],
    samples,
    repeats=500,
)
