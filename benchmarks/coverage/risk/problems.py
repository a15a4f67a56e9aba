"""Problems whose true risk is known: in closed form, or because a table is the whole population."""

import dataclasses
import functools
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr
from sklearn import datasets, preprocessing

import jaxstab as js
from benchmarks.coverage.risk.trees import Boosting, Forest
from benchmarks.harness import standardized

Sample = tuple[np.ndarray, np.ndarray]
SQUARED, ABSOLUTE, ZERO_ONE = js.losses.Squared(), js.losses.Absolute(), js.losses.ZeroOne()


@dataclasses.dataclass(frozen=True)
class Population:
    """`risk(learner, loss, X, y, columns)` is the true risk of the learner fitted to that sample.

    With a `group_size`, `draw` gives n groups of so many rows, one after another.
    """

    draw: Callable[[np.random.Generator, int], Sample]
    risk: Callable[..., float]
    group_size: int | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """One learner is assessed, two are compared, and more are selected from. `effort` scales the repeats.

    A `brief` problem is costly, and tries only the default interval and the usual error bar.
    `with_peers` also tries the error bars that refit.
    """

    name: str
    n: int
    population: Callable[[], Population]
    learners: tuple[js.Learner, ...]
    loss: js.Loss
    columns: tuple[Any, ...] = (None, None)
    effort: float = 1.0
    weak: bool = False
    brief: bool = False
    with_peers: bool = True


def _linear_fit(learner: Any, X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Ridge in NumPy, so that the truth does not rest on the code under study."""
    x_mean, y_mean = (X.mean(axis=0), y.mean()) if learner.intercept else (np.zeros(X.shape[1]), 0.0)
    X, y = X - x_mean, y - y_mean
    if X.shape[1] < len(X):
        coef = np.linalg.solve(X.T @ X + learner.alpha * np.eye(X.shape[1]), X.T @ y)
    else:
        coef = X.T @ np.linalg.solve(X @ X.T + learner.alpha * np.eye(len(X)), y)
    return coef, y_mean - x_mean @ coef


def gaussian_regression(d: int, tail: float | None = None) -> Population:
    """x ~ N(0, I), and y = x₀ plus noise of variance 1: Gaussian, or Student's with `tail` degrees."""

    def draw(rng: np.random.Generator, n: int) -> Sample:
        X = rng.normal(size=(n, d))
        return X, X[:, 0] + (
            rng.normal(size=n) if tail is None else rng.standard_t(tail, n) * (1 - 2 / tail) ** 0.5
        )

    def risk(learner: Any, loss: Any, X: np.ndarray, y: np.ndarray, columns: Any) -> float:
        coef, intercept = _linear_fit(learner, X[:, columns or slice(None)], y)
        return 1 + np.sum((coef - np.eye(len(coef))[0]) ** 2) + intercept**2

    return Population(draw, risk)


def _two_classes(rng: np.random.Generator, n: int, d: int, shift: float) -> Sample:
    X, y = rng.normal(size=(n, d)), rng.integers(2, size=n)
    X[:, 0] += shift * (2 * y - 1)
    return X, y


def gaussian_classes(d: int, shift: float) -> Population:
    """Class means at ±shift along the first axis, for the ridge classifier's 0-1 loss."""

    def risk(learner: Any, loss: Any, X: np.ndarray, y: np.ndarray, columns: Any) -> float:
        coef, intercept = _linear_fit(learner, X, 2.0 * y - 1)
        return np.mean(ndtr(-(shift * coef[0] + np.array([intercept, -intercept])) / np.linalg.norm(coef)))

    return Population(functools.partial(_two_classes, d=d, shift=shift), risk)


@jax.jit
def held_out_losses(learner: js.Learner, loss: js.Loss, train: Sample, test: Sample) -> jax.Array:
    model, loss = learner.fit(*train), loss.replace(output=learner.output)
    return jax.vmap(lambda x, y: loss(learner.predict(model, x), y))(*test)


def table(X: np.ndarray, y: np.ndarray) -> Population:
    """Rows are drawn with replacement, so the mean loss on the table is the exact risk."""

    def draw(rng: np.random.Generator, n: int) -> Sample:
        rows = rng.integers(len(X), size=n)
        return X[rows], y[rows]

    def risk(learner: Any, loss: Any, inputs: np.ndarray, targets: np.ndarray, columns: Any) -> float:
        return float(np.mean(held_out_losses(learner, loss, (inputs, targets), (X, y))))

    return Population(draw, risk)


def blobs(d: int, shift: float) -> Population:
    return table(*_two_classes(np.random.default_rng(1), 5000, d, shift))


def wave() -> Population:
    rng = np.random.default_rng(1)
    X = rng.normal(size=(5000, 2))
    return table(X, np.sin(2 * X[:, 0]) + X[:, 1] / 2 + rng.normal(size=5000) / 2)


def counts() -> Population:
    rng = np.random.default_rng(1)
    X = rng.normal(size=(5000, 4))
    return table(X, rng.poisson(np.exp(1 + X[:, 0] / 2)).astype(float))


def bundled(name: str) -> Population:
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return table(standardized(X), y)


def gappy_cancer() -> Population:
    """A tenth of the values are deleted at random."""
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return table(np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X), y)


def cubic_diabetes() -> Population:
    """The ten columns, with all their products of two and of three."""
    X, y = datasets.load_diabetes(return_X_y=True)
    return table(standardized(preprocessing.PolynomialFeatures(3).fit_transform(standardized(X))[:, 1:]), y)


def diluted_diabetes() -> Population:
    """Whether the disease progressed more than the median, from its ten columns and 290 of noise."""
    X, y = datasets.load_diabetes(return_X_y=True)
    # Each patient stands ten times, with other noise.
    X, y = np.repeat(standardized(X), 10, axis=0), np.repeat(y > np.median(y), 10).astype(int)
    return table(np.hstack([X, np.random.default_rng(1).normal(size=(len(X), 290))]), y)


def _from_plotnine(name: str) -> Any:
    import pandas as pd

    package = importlib.util.find_spec("plotnine")
    if package is None or package.origin is None:
        raise ImportError('This table comes with plotnine: pip install ".[bench]"')
    return pd.read_csv(pathlib.Path(package.origin).parent / "data" / f"{name}.csv")


def texas_cities(months: int) -> Population:
    """ggplot2's house prices, with their own gaps. A group is a random city, in so many random months."""
    frame = _from_plotnine("txhousing").dropna(subset="median").sort_values("city", kind="stable")
    X = np.column_stack([np.log1p(frame[["sales", "listings", "inventory"]].to_numpy()), frame["date"]])
    y = np.log(frame["median"].to_numpy())
    _, starts, cities, sizes = np.unique(frame["city"].to_numpy(str), True, True, True)

    def draw(rng: np.random.Generator, n: int) -> Sample:
        drawn = np.repeat(rng.integers(len(sizes), size=n), months)
        rows = starts[drawn] + rng.integers(sizes[drawn])
        return X[rows], y[rows]

    def risk(learner: Any, loss: Any, inputs: np.ndarray, targets: np.ndarray, columns: Any) -> float:
        losses = held_out_losses(learner, loss, (inputs, targets), (X, y))
        return float(np.average(losses, weights=1 / sizes[cities]))

    return Population(draw, risk, months)


def diamonds(target: str, raw_sizes: bool = False) -> Population:
    """ggplot2's 53,940 diamonds, as shipped with plotnine; the three grades are coded by rank."""
    frame = _from_plotnine("diamonds")
    grades = {
        "cut": "Fair,Good,Very Good,Premium,Ideal",
        "color": "J,I,H,G,F,E,D",
        "clarity": "I1,SI2,SI1,VS2,VS1,VVS2,VVS1,IF",
    }
    for name, order in grades.items():
        frame[name] = frame[name].map(order.split(",").index)
    X = frame[["carat", "depth", "table", *grades, *("xyz" if raw_sizes else "")]].to_numpy(float)
    price = np.log(frame["price"].to_numpy(float))
    return table(standardized(X), (price > np.median(price)).astype(int) if target == "dear" else price)


def coin(chance: float, d: int = 1) -> Population:
    """Labels are 1 with this chance whatever x is."""

    def draw(rng: np.random.Generator, n: int) -> Sample:
        return rng.normal(size=(n, d)), (rng.random(n) < chance).astype(int)

    def risk(learner: Any, loss: Any, X: np.ndarray, y: np.ndarray, columns: Any) -> float:
        return chance  # the learners here predict 0, or the coin is fair

    return Population(draw, risk)


class Rule(js.Learner):
    """A fixed linear rule."""

    direction: np.ndarray

    output = "margin"

    def fit(self, X: jax.Array, y: jax.Array) -> tuple[()]:
        return ()

    def predict(self, model: tuple[()], x: jax.Array) -> jax.Array:
        return x @ self.direction


class Majority(js.Learner):
    output = "probabilities"

    def fit(self, X: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(y.astype(X.dtype))

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return model


def _ridge(alpha: float) -> js.Ridge:
    return js.Ridge(alpha, intercept=False)


def _problem(
    name: str, n: int, population: tuple[Any, ...], learners: Any, loss: js.Loss, **options: Any
) -> Problem:
    learners = [learners] if isinstance(learners, js.Learner) else learners
    # The peers call `fit` inside jit, where labels cannot be read.
    learners = tuple(each if each.output == "value" else each.replace(classes=2) for each in learners)
    return Problem(name, n, functools.partial(*population), learners, loss, **options)


PROBLEMS = (
    _problem("least squares, d=20", 100, (gaussian_regression, 20), _ridge(0), SQUARED),
    _problem("least squares, d=60", 100, (gaussian_regression, 60), _ridge(0), SQUARED),
    _problem("ridge α=10, d=80", 100, (gaussian_regression, 80), _ridge(10), SQUARED),
    _problem("ridge α=30, d=300", 100, (gaussian_regression, 300), _ridge(30), SQUARED, effort=0.5),
    _problem("ridge α=1, d=5", 30, (gaussian_regression, 5), js.Ridge(), SQUARED),
    _problem("ridge α=1, d=20", 2000, (gaussian_regression, 20), js.Ridge(), SQUARED, effort=0.5),
    _problem("ridge α=1, d=5, t₅ noise", 200, (gaussian_regression, 5, 5), js.Ridge(), SQUARED),
    _problem(
        "ridge classifier, d=1000",
        90,
        (gaussian_classes, 1000, 1.5),
        js.RidgeClassifier(),
        ZERO_ONE,
        effort=0.5,
    ),
    _problem("ridge classifier, d=50", 60, (gaussian_classes, 50, 2.0), js.RidgeClassifier(), ZERO_ONE),
    _problem(
        "ridge classifier, d=20",
        1000,
        (gaussian_classes, 20, 1.0),
        js.RidgeClassifier(),
        ZERO_ONE,
        effort=0.5,
    ),
    _problem("1-NN, d=2", 200, (blobs, 2, 0.7), js.KNNClassifier(1), ZERO_ONE, effort=0.5),
    _problem("5-NN regression", 100, (wave,), js.KNNRegressor(5), SQUARED, effort=0.5),
    _problem("constant, error rate 0.02", 100, (coin, 0.02), Rule(np.zeros(1)), ZERO_ONE),
    _problem("logistic, d=5, log loss", 100, (blobs, 5, 1.0), js.Logistic(), js.losses.Log(), effort=0.5),
    _problem("logistic, d=10, 0-1 loss", 60, (blobs, 10, 1.0), js.Logistic(), ZERO_ONE, effort=0.5),
    _problem("Poisson, deviance", 60, (counts,), js.Poisson(), js.losses.PoissonDeviance(), effort=0.5),
    _problem("kernel ridge, RBF", 100, (wave,), js.KernelRidge(0.3), SQUARED, effort=0.5),
    _problem(
        "Gaussian process, log density",
        100,
        (wave,),
        js.GaussianProcess(noise=0.3),
        js.losses.GaussianNLL(),
        effort=0.5,
    ),
    _problem(
        "network, 8 hidden units",
        30,
        (wave,),
        js.MLP(hidden=(8,), steps=60, learning_rate=0.05),
        SQUARED,
        effort=0.3,
    ),
    _problem("diabetes, ridge", 50, (bundled, "diabetes"), js.Ridge(), SQUARED),
    _problem(
        "breast cancer, ridge classifier", 100, (bundled, "breast_cancer"), js.RidgeClassifier(), ZERO_ONE
    ),
    _problem("diamonds, ridge classifier", 100, (diamonds, "dear"), js.RidgeClassifier(), ZERO_ONE),
    _problem("diamonds, absolute loss", 100, (diamonds, "price"), js.Ridge(), ABSOLUTE),
    _problem(
        "breast cancer with gaps, best 5, logistic",
        40,
        (gappy_cancer,),
        js.Pipeline(js.Impute(), js.Standardize(), js.SelectBest(5), js.Logistic()),
        ZERO_ONE,
        effort=0.3,
        brief=True,
    ),
    _problem(
        "diabetes in noise, best 10 of 300, ridge classifier",
        40,
        (diluted_diabetes,),
        js.Pipeline(js.SelectBest(10), js.RidgeClassifier()),
        ZERO_ONE,
        effort=0.3,
        brief=True,
    ),
    _problem(
        "cubic diabetes, best 10 of 285, ridge",
        40,
        (cubic_diabetes,),
        js.Pipeline(js.SelectBest(10), js.Ridge(10.0)),
        ABSOLUTE,
        effort=0.3,
        brief=True,
    ),
    _problem(
        "cubic diabetes, lasso, d=285",
        40,
        (cubic_diabetes,),
        js.Lasso(600.0),
        ABSOLUTE,
        effort=0.2,
        brief=True,
    ),
    _problem(
        "cubic diabetes, PLS, d=285", 40, (cubic_diabetes,), js.PLS(3), ABSOLUTE, effort=0.3, brief=True
    ),
    _problem("diabetes, random forest", 25, (bundled, "diabetes"), Forest(), SQUARED, effort=0.3, brief=True),
    _problem("diabetes, boosting", 25, (bundled, "diabetes"), Boosting(), SQUARED, effort=0.3, brief=True),
    _problem(
        "Texas cities as groups, ridge",
        25,
        (texas_cities, 5),
        js.Pipeline(js.Impute(), js.Standardize(), js.Ridge()),
        ABSOLUTE,
        effort=0.3,
        brief=True,
    ),
    _problem("diamonds, squared loss", 100, (diamonds, "price"), js.Ridge(), SQUARED, weak=True),
    _problem(
        "diamonds, squared loss, raw x y z", 100, (diamonds, "price", True), js.Ridge(), SQUARED, weak=True
    ),
    _problem("majority vote, balanced", 100, (coin, 0.5), Majority(), ZERO_ONE, weak=True),
    _problem(
        "compare: one useless column of 10",
        100,
        (gaussian_regression, 10),
        [_ridge(0)] * 2,
        SQUARED,
        columns=(None, range(9)),
    ),
    _problem(
        "compare: ridge α=5 and 7, d=20", 100, (gaussian_regression, 20), [_ridge(5), _ridge(7)], SQUARED
    ),
    _problem(
        "compare: logistic and 5-NN",
        60,
        (blobs, 5, 1.0),
        [js.Logistic(), js.KNNClassifier(5)],
        ZERO_ONE,
        effort=0.5,
    ),
    _problem("select: 50 useless rules", 100, (coin, 0.5, 50), map(Rule, np.eye(50)), ZERO_ONE, effort=0.4),
    _problem(
        "select: 20 ridge penalties, d=60",
        100,
        (gaussian_regression, 60),
        map(_ridge, np.geomspace(1, 1000, 20)),
        SQUARED,
        effort=0.4,
    ),
)
