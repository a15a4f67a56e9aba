"""How often all of `js.importance`'s intervals hold at once. A table is the whole population."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxstab as js
from benchmarks.coverage.folds import problems
from benchmarks.coverage.runner import Found, Outcome, Report, Study
from benchmarks.coverage.survival import concordance


class Problem(NamedTuple):
    name: str
    table: Callable[[], problems.Table]
    learner: js.Learner
    metric: str
    n: int
    folds: int | None


def simulated() -> problems.Table:
    """Of ten columns, two matter, a third nearly repeats the first, and seven are noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 10))
    X[:, 2] = 0.9 * X[:, 0] + 0.44 * X[:, 2]
    return problems.Table(X, X[:, 0] + X[:, 1] / 2 + rng.normal(size=len(X)))


def affairs() -> problems.Table:
    X, y, *_ = problems.affairs()
    rows = np.random.default_rng(0).permutation(len(y))[:2000]
    return problems.Table(X[rows], y[rows])


def real_fits(learner: js.Learner, X: Any, y: Any, population: Any, folds: int | None) -> tuple[Any, Any]:
    """The predictions on the `population` of the fit to all rows, and the held-out ones on X."""
    n = len(X)
    fold_of = np.arange(n) % (folds or n)
    weights = 1.0 * (np.arange(-1, folds or n)[:, None] != fold_of[None])

    def predictions(weights: Any) -> Any:
        predict = functools.partial(learner.predict, learner.fit_weighted(X, y, weights))
        return jax.vmap(predict)(jnp.concatenate([X, population]))

    found = jax.lax.map(predictions, weights)
    return found[0, n:], found[1 + fold_of, np.arange(n)]


@functools.partial(jax.jit, static_argnames=("metric", "folds"))
def _one_sample(
    learner: js.Learner, X: Any, y: Any, population: Any, metric: str, folds: int | None
) -> tuple:
    found = js.importance(learner, X, y, metric=metric, folds=folds)
    masks = 1 - np.eye(X.shape[1] + 1, X.shape[1], -1)
    fits = jax.lax.map(lambda kept: real_fits(learner, X * kept, y, population * kept, folds), masks)
    return [Outcome.of(found[k], None) for k in found], *fits


def _figure(metric: str, outputs: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Its value, and each row's part in its error."""
    if metric == "roc_auc":
        return concordance(y[:, None] > y, outputs)
    losses = (outputs - y) ** 2 if metric == "mse" else 1.0 * ((outputs > 0) != y)
    return losses.mean(), (losses - losses.mean()) / len(y)


def _true_figure(metric: str, outputs: np.ndarray, y: np.ndarray) -> float:
    if metric != "roc_auc":
        return _figure(metric, outputs, y)[0]
    return (stats.rankdata(outputs)[y == 1].mean() - (y.sum() + 1) / 2) / np.sum(y == 0)


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Outcome]]:
    """The usual intervals are the held-out differences ± z standard errors, with Bonferroni's correction."""
    X, y, *_ = problem.table()
    z = stats.norm.isf(0.025 / X.shape[1])
    population = np.resize(X, (2000, X.shape[1]))
    for rows in rng.integers(len(y), size=(repeats, problem.n)):
        found = _one_sample(problem.learner, X[rows], y[rows], population, problem.metric, problem.folds)
        ours, outputs, held_out = jax.device_get(found)
        truths = np.array([_true_figure(problem.metric, each[: len(y)], y) for each in outputs])
        pooled, errors = map(
            np.array, zip(*(_figure(problem.metric, each, y[rows]) for each in held_out), strict=True)
        )
        truth, centre = truths[1:] - truths[0], pooled[1:] - pooled[0]
        reach = z * np.linalg.norm(errors[1:] - errors[0], axis=1)
        yield {
            "default": Outcome.stack(ours)._replace(truth=truth),
            "usual": Outcome(truth, centre, centre - reach, centre + reach),
        }


def summarize(problem: Problem, found: Found) -> Report:
    """The oracle is each column's own, stretched until all hold at once. Width is the median column's."""
    stacks = {name: Outcome.stack(outcomes) for name, outcomes in found.items()}
    errors = np.abs(stacks["default"].estimate - stacks["default"].truth)
    own = np.quantile(errors, 0.95, axis=0)
    oracles = 2 * own * np.quantile(np.max(errors / own, axis=1), 0.95)
    methods = {}
    for name, (truth, _, lower, upper, ok) in stacks.items():
        ok = ok.reshape(len(truth), -1).all(axis=1)
        coverage = float(np.mean(ok & np.all((lower <= truth) & (truth <= upper), axis=1)))
        methods[name] = {
            "coverage": coverage,
            "error": (coverage * (1 - coverage) / len(ok)) ** 0.5,
            "width": float(np.median(np.mean((upper - lower)[ok], axis=0) / oracles)),
            "failed": int(np.sum(~ok)),
        }
    return {"methods": methods}


VOTE = js.RidgeClassifier(5.0, classes=2)
STUDY = Study(
    [
        Problem("diabetes, squared error, rows", problems.diabetes, js.Ridge(5.0), "mse", 100, None),
        Problem("seven useless columns, squared error, rows", simulated, js.Ridge(), "mse", 100, None),
        Problem("diabetes, squared error, folds", problems.diabetes, js.Ridge(5.0), "mse", 300, 10),
        Problem("seven useless columns, squared error, folds", simulated, js.Ridge(), "mse", 300, 10),
        Problem("affairs, error rate, rows", affairs, VOTE, "zero_one_loss", 100, None),
        Problem("affairs, AUC, folds", affairs, VOTE, "roc_auc", 200, 10),
    ],
    samples,
    repeats=500,
    summarize=summarize,
)
