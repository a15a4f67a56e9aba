"""The library's main jobs, to be run on a card and on the host's CPU.

A job's `prepare(size)` makes its data and returns the call to time. That call returns a list of figures, each
of which is compared on its own scale.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes

import jaxstab as js
from benchmarks.curves import draw
from benchmarks.folds import digits_network
from benchmarks.harness import regression, standardized
from benchmarks.ridge import UserRidge

SQUARED = js.losses.Squared()
NETWORK_ROWS = 200

Data = Callable[[int], tuple[np.ndarray, np.ndarray]]
Call = Callable[[], list[Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    """`work` has a place for the size. `small` is the size of a quick run, and of any run without a card."""

    name: str
    work: str
    prepare: Callable[[int], Call]
    size: int
    small: int
    dtype: str = "float32"
    # For a job too long for a CPU: the size at which the two are compared, and the power of the size by which
    # the CPU's time is scaled up.
    host_size: int | None = None
    power: int = 2
    host_cores: int | None = None
    # The least of the CPU's time over the card's. Unless stated, it is set only for jobs that both run whole.
    target: float | None = None
    tolerance: float | None = None


def _values(columns: int, dtype: Any = np.float32) -> Data:
    return lambda n: regression(n, columns, dtype)


def _labels(columns: int) -> Data:
    def data(n: int) -> tuple[np.ndarray, np.ndarray]:
        X, y = regression(n, columns)
        return X, (y > 0).astype(int)

    return data


def _cancer(n: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = load_breast_cancer(return_X_y=True)
    return standardized(X)[:n], y[:n]


def _diabetes(n: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = load_diabetes(return_X_y=True)
    return standardized(X)[:n], y[:n]


def _tied(n: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = _labels(8)(n)
    return np.round(X), y


def _penguins(n: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = js.datasets.penguins()
    return X[:n], y[:n]


def figures(result: js.Stability) -> list[Any]:
    """`cross` may be near 0, so it is measured against β₂², which bounds it."""
    result.check()
    betas = np.asarray(result.betas)
    return [result.estimate, result.losses, *betas, [result.cross, betas[1] ** 2]]


def _limits(result: Any) -> list[Any]:
    result.check()
    return [result.estimate, result.upper - result.lower]


def _on(data: Data, function: Callable[[np.ndarray, np.ndarray], list[Any]]) -> Callable[[int], Call]:
    return lambda n: functools.partial(function, *data(n))


def _moments(learner: js.Learner, data: Data, loss: js.Loss = SQUARED) -> Callable[[int], Call]:
    return _on(data, lambda X, y: figures(js.stability(learner, X, y, loss=loss, pairs="all")))


def _assess(X: np.ndarray, y: np.ndarray, **options: Any) -> list[Any]:
    return _limits(js.assess(js.Ridge(), X, y, loss=SQUARED, **options))


def _groups(X: np.ndarray, y: np.ndarray) -> list[Any]:
    return _assess(X, y, groups=np.arange(len(y)) // 5)


def _select(X: np.ndarray, y: np.ndarray) -> list[Any]:
    found = js.select(js.Ridge(), X, y, loss=SQUARED, grid={"alpha": np.geomspace(0.1, 1000, 30)})
    found.check()
    return [found.estimates, found.uppers - found.lowers]


def _tune(X: np.ndarray, y: np.ndarray) -> list[Any]:
    # The optimum is flat, so its value is compared and not its place.
    return _limits(js.tune(js.Ridge(), X, y, loss=SQUARED))


def _evaluate(X: np.ndarray, y: np.ndarray) -> list[Any]:
    report = js.evaluate(js.RidgeClassifier(), X, y, metrics=["accuracy", "f1", "roc_auc"])
    return [[report[name].estimate for name in ("accuracy", "f1", "roc_auc")]]


def _gradient(argument: int) -> Callable[[int], Call]:
    def upper(alpha: Any, X: Any, y: Any) -> Any:
        return js.assess(js.Ridge(alpha), X, y, loss=SQUARED, pairs="all").upper

    # A strong penalty keeps the slope in alpha clear of float32's rounding.
    slope = jax.jit(jax.grad(upper, argument))
    return _on(_values(32), lambda X, y: [slope(0.1 * len(y), X, y)])


def _bound(n: int) -> Call:
    measured = js.stability(js.Ridge(), *regression(n, 10), loss=SQUARED)
    radius = jax.jit(lambda measured: js.bounds.EfronStein()(measured, delta=0.05).radius)
    return lambda: [radius(measured)]


def _network(refits: int) -> Call:
    X, y = regression(NETWORK_ROWS, 10)

    def call() -> list[Any]:
        # Hundreds of steps magnify rounding in single refits, so only averages are compared.
        result = js.stability(js.MLP(), X, y, loss=SQUARED, pairs=refits - NETWORK_ROWS)
        result.check()
        return [result.estimate, result.beta(1)]

    return call


def _digits_network(steps: int) -> Call:
    learner, X, y = digits_network(steps)
    return lambda: _limits(js.assess(learner, X, y, loss=js.losses.Log(), folds=10))


def _simulate(repeats: int) -> Call:
    def call() -> list[Any]:
        result = js.simulate(js.Ridge(), draw, n=200, loss=SQUARED, repeats=repeats, key=0)
        result.check()
        return [result.risk, result.beta(2), result.training_errors]

    return call


_RIDGE, _KERNEL = js.Ridge(), js.KernelRidge(1.0, js.kernels.RBF(5.0))
_LOG, _ZERO_ONE = js.losses.Log(), js.losses.ZeroOne()


def _neighbours(X: np.ndarray, y: np.ndarray) -> list[Any]:
    # Rounding may swap two neighbours that are almost equally far, so only averages are compared.
    result = js.stability(js.KNNClassifier(5), X, y, loss=_ZERO_ONE, pairs="all")
    result.check()
    return [result.estimate, result.beta(2)]


# fmt: off
JOBS = (
    Job("network_against_the_cpu", "MLP, 200 rows, {:,} refits", _network, 20_100, 204,
        host_size=400, power=1, host_cores=2, target=100, tolerance=1e-2),
    Job("card_network_by_folds", "an Equinox network, digits, ten folds, {} steps", _digits_network, 100, 2,
        tolerance=1e-2),
    Job("card_ridge", "ridge, all pairs, {:,}×32", _moments(_RIDGE, _values(32)), 20_000, 500),
    Job("card_penguins", "assess, ridge, {} penguins", _on(_penguins, _assess), 333, 333, "float64"),
    Job("card_bound", "the Efron–Stein bound under jit, {} rows", _bound, 400, 100),
    Job("card_user_ridge", "a user's ridge, all pairs, {}×10", _moments(UserRidge(), _values(10, np.float64)),
        442, 40, "float64"),
    Job("card_logistic", "logistic, all pairs, breast cancer, {} rows",
        _moments(js.Logistic(), _cancer, _LOG), 569, 60, "float64"),
    Job("card_svm", "RBF SVM, all pairs, breast cancer, {} rows",
        _moments(js.SVM(1.0, js.kernels.RBF(4.0)), _cancer, js.losses.Hinge()), 569, 60, "float64"),
    Job("card_kernel_ridge", "kernel ridge, all pairs, {:,}×20", _moments(_KERNEL, _values(20, np.float64)),
        2000, 100, "float64"),
    Job("card_neighbours", "5-NN, all pairs, {:,}×16", _on(_labels(16), _neighbours), 20_000, 500),
    Job("card_tied_neighbours", "5-NN, all pairs, {:,}×8 of whole numbers", _on(_tied, _neighbours),
        20_000, 500),
    Job("card_lasso", "lasso, all pairs, diabetes, {} rows", _moments(js.Lasso(44.2), _diabetes), 442, 60,
        "float64"),
    Job("card_evaluate", "three metrics, ridge, {:,}×20", _on(_labels(20), _evaluate), 20_000, 200),
    Job("card_adaboost", "AdaBoost, all pairs, {}×10", _moments(js.AdaBoost(), _labels(10), _ZERO_ONE),
        200, 30),
    Job("card_groups", "assess, ridge, {:,}×32 in groups of 5", _on(_values(32), _groups), 2000, 200),
    Job("card_select", "select among 30 ridges, {:,}×32", _on(_values(32), _select), 5000, 200),
    Job("card_tune", "tune ridge, {:,}×32", _on(_values(32), _tune), 5000, 200),
    Job("card_simulate", "{:,} simulated samples, ridge, 200×10", _simulate, 10_000, 50),
    Job("card_wide_ridge", "ridge, all pairs, {:,}×5,000", _moments(_RIDGE, _values(5000)), 2000, 100),
    Job("card_million_rows", "assess, ridge, {:,}×32", _on(_values(32), _assess), 1_000_000, 2000),
    Job("card_gradient_in_data", "gradient of the upper limit in X, {:,}×32", _gradient(1), 20_000, 300),
    Job("card_gradient", "gradient of the upper limit in alpha, {:,}×32", _gradient(0), 50_000, 300,
        host_size=20_000),
    Job("card_large_logistic", "logistic, all pairs, {:,}×32", _moments(js.Logistic(), _labels(32), _LOG),
        2000, 150, host_size=600, power=3),
    Job("card_large_kernel_ridge", "kernel ridge, all pairs, {:,}×20", _moments(_KERNEL, _values(20)),
        15_000, 200, host_size=5000, power=3),
    Job("card_large_neighbours", "5-NN, all pairs, {:,}×16", _on(_labels(16), _neighbours), 200_000, 1000,
        host_size=40_000),
)
# fmt: on
