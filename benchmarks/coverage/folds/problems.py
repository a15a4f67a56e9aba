"""The problems. A table is the whole population, and is drawn from with replacement, so truths are exact."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import datasets, ensemble, preprocessing
from statsmodels.datasets import fair, randhie

import jaxstab as js
from benchmarks.harness import standardized


class Table(NamedTuple):
    """With `group_size`, so many consecutive rows are a group, and a draw takes 1 to that many of them.

    With `chances`, rows are drawn unevenly, and weighted back.
    """

    X: np.ndarray
    y: np.ndarray
    group_size: int | None = None
    chances: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """One learner is evaluated, two are compared, and more are selected from, by each of the `metrics`.

    The peers serve the first metric, if it is a loss. Nested CV runs on one sample in `nested`.
    """

    name: str
    n: int
    table: Callable[[], Table]
    learners: tuple[Any, ...]
    metrics: tuple[str, ...]
    effort: float = 1.0
    nested: int | None = None


def affairs(least: float = 0.0) -> Table:
    """Fair's survey of 6,366 women: 32% report more than no time in affairs, and 12% more than 1.5."""
    data = fair.load_pandas()
    return Table(standardized(data.exog.to_numpy()), (data.endog.to_numpy() > least).astype(int))


def surveyed_affairs() -> Table:
    """The less happily married are drawn up to three times as often."""
    table = affairs()
    return table._replace(chances=np.clip(np.exp(-table.X[:, 0] / 2), 0.6, 1.8))


def visits(degree: int = 1) -> Table:
    """The logarithm of visits to a doctor, in a random 6,000 rows of the RAND health insurance experiment."""
    data = randhie.load_pandas()
    rows = np.random.default_rng(0).permutation(len(data.endog))[:6000]
    X = preprocessing.PolynomialFeatures(degree, interaction_only=True).fit_transform(
        data.exog.to_numpy()[rows]
    )
    X = X[:, X.std(axis=0) > 0]
    return Table(standardized(X), np.log1p(data.endog.to_numpy()[rows]))


def digits() -> Table:
    X, y = datasets.load_digits(return_X_y=True)
    return Table(X / 16, y)


def diabetes() -> Table:
    X, y = datasets.load_diabetes(return_X_y=True)
    return Table(standardized(X), standardized(y))


def clinics(as_classes: bool) -> Table:
    """Simulated: 1,000 groups of 5 rows, which share half the variance of X and of the noise."""
    rng = np.random.default_rng(0)
    values = (np.repeat(rng.normal(size=(1000, 16)), 5, axis=0) + rng.normal(size=(5000, 16))) / 2**0.5
    y = values[:, :3].sum(axis=1) / 2 + values[:, -1]
    return Table(values[:, :-1], (y > 0.4).astype(int) if as_classes else y, group_size=5)


def _host(estimator: Any) -> js.Learner:
    return js.from_sklearn(estimator, n_jobs=1)


_BOOSTING = {"n_estimators": 20, "num_leaves": 6, "min_child_samples": 5, "learning_rate": 0.2}
_QUIET = {"n_jobs": 1, "verbose": -1}
FOREST = _host(ensemble.RandomForestClassifier(10, min_samples_leaf=3))
BOOSTING = _host(LGBMClassifier(**_BOOSTING, **_QUIET))
RANKED = ("brier_score", "accuracy", "roc_auc")
CALLS = ("recall", "precision", "f1", "balanced_accuracy", "mcc")
CALIBRATION = ("calibration_intercept", "calibration_slope")
VALUES = ("mean_squared_error", "mean_absolute_error", "r2", "concordance")
PENALTIES = tuple(js.Ridge(alpha) for alpha in np.geomspace(1, 3000, 10))
wide_visits = functools.partial(visits, 2)

PROBLEMS = [
    Problem("affairs, logistic", 200, affairs, (js.Logistic(),), RANKED + CALLS + CALIBRATION, nested=2),
    Problem("rare affairs, logistic", 200, functools.partial(affairs, 1.5), (js.Logistic(),), RANKED),
    Problem("affairs, weighted, logistic", 200, surveyed_affairs, (js.Logistic(),), (*RANKED, "recall")),
    Problem("visits, ridge, 40 columns", 150, wide_visits, (js.Ridge(30.0),), VALUES, nested=2),
    Problem("diabetes, 3-NN", 100, diabetes, (js.KNNRegressor(3),), VALUES, nested=2),
    Problem("digits, ridge classifier", 200, digits, (js.RidgeClassifier(),), ("accuracy", "roc_auc", "f1")),
    Problem("clinics as groups, ridge", 40, functools.partial(clinics, False), (js.Ridge(),), VALUES),
    Problem("clinics as groups, logistic", 40, functools.partial(clinics, True), (js.Logistic(),), RANKED),
    Problem("compare: ridge α=30 and 300", 150, wide_visits, (js.Ridge(30.0), js.Ridge(300.0)), VALUES[::3]),
    Problem("compare: logistic and 9-NN", 200, affairs, (js.Logistic(), js.KNNClassifier(9)), RANKED, 0.5),
    Problem("select: 10 ridge penalties", 150, wide_visits, PENALTIES, VALUES[:1]),
    Problem("visits, LightGBM", 200, visits, (_host(LGBMRegressor(**_BOOSTING, **_QUIET)),), VALUES, 0.3),
    Problem("affairs, LightGBM", 200, affairs, (BOOSTING,), (*RANKED, "f1"), 0.3, nested=5),
    Problem("digits, network", 100, digits, (js.MLPClassifier(hidden=(8,), steps=60),), RANKED[1:], 0.3),
    Problem(
        "diabetes, random forest", 100, diabetes, (_host(ensemble.RandomForestRegressor(10)),), VALUES, 0.3
    ),
    Problem("affairs, random forest", 200, affairs, (FOREST,), (*RANKED, "f1"), 0.3),
]
