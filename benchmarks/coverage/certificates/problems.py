"""Each problem draws rows with replacement from a table, so the mean loss on the table is the true risk."""

import dataclasses
import functools
import importlib.util
import pathlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.tree import DecisionTreeClassifier

import jaxstab as js

Table = tuple[np.ndarray, np.ndarray]
ZERO_ONE, BRIER = js.losses.ZeroOne(), js.losses.Brier()
# A real table's target is divided by its deviation, so this clips at two.
ABSOLUTE = js.losses.Absolute(clip=2.0)


@dataclasses.dataclass(frozen=True)
class Problem:
    """One learner is certified, two give a difference, and more a choice. `table(n)` is the population.

    With a `group` above 1, that many consecutive rows of the table are drawn together.
    """

    name: str
    table: Callable[[int], Table]
    learners: tuple[js.Learner, ...]
    loss: js.Loss
    methods: tuple[str, ...] = ("ladder", "progressive")
    sizes: tuple[int, ...] = (1000, 3000, 10_000)
    effort: float = 1.0
    group: int = 1
    # The rows or groups in a sample: one of `sizes`.
    n: int = 0

    def at_each_size(self) -> Iterator["Problem"]:
        for n in self.sizes:
            share = 0.5 if n < 3000 else 1 if n < 10_000 else 0.2
            yield dataclasses.replace(self, n=n, effort=share * self.effort)


def _diamonds() -> Table:
    import pandas as pd

    package = importlib.util.find_spec("plotnine")
    if package is None or package.origin is None:
        raise ImportError('The diamonds come with plotnine: pip install ".[bench]"')
    frame = pd.read_csv(pathlib.Path(package.origin).parent / "data" / "diamonds.csv")
    columns = [frame["carat"], frame["depth"], frame["table"]]
    for name, grades in (("color", "J I H G F E D"), ("clarity", "I1 SI2 SI1 VS2 VS1 VVS2 VVS1 IF")):
        columns.append(frame[name].map(grades.split().index))
    return np.stack(columns, axis=1, dtype=float), np.log(frame["price"].to_numpy(float))


def _from_statsmodels(name: str) -> Table:
    data = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas()
    return data.exog.to_numpy(float), np.log1p(data.endog.to_numpy(float))


_TABLES: dict[str, Callable[[], Table]] = {
    "diamonds": _diamonds,
    "doctor visits": functools.partial(_from_statsmodels, "randhie"),
    "affairs": functools.partial(_from_statsmodels, "fair"),
    "diabetes": functools.partial(datasets.load_diabetes, return_X_y=True),
    "breast cancer": functools.partial(datasets.load_breast_cancer, return_X_y=True),
}


@functools.cache
def _real(name: str, classify: bool) -> Table:
    """Columns span [−1, 1]. The class is whether the target is above 0, or if all are, above the median."""
    X, y = _TABLES[name]()
    X = np.clip(2 * (X - X.min(axis=0)) / np.ptp(X, axis=0) - 1, -1, 1)
    return X, (y > (np.median(y) if y.min() > 0 else 0)).astype(int) if classify else y / y.std()


def real(name: str, classify: bool) -> Callable[[int], Table]:
    return lambda n: _real(name, classify)


def _labelled_ids(n: int) -> Table:
    return np.arange(n // 2, dtype=float)[:, None], np.random.default_rng(1).integers(2, size=n // 2)


def _ones(share: float, otherwise: float = 0) -> Callable[[int], Table]:
    """x runs evenly over (0, 1), and y is 1 on this share of it."""
    x = (np.arange(1000) + 0.5) / 1000
    return lambda n: (x[:, None], np.where(x < share, 1, otherwise))


def _noise(n: int) -> Table:
    rng = np.random.default_rng(1)
    return rng.uniform(-1, 1, (5000, 10)), rng.integers(2, size=5000)


def _families(n: int) -> Table:
    """Each four rows share most of their noise."""
    rng = np.random.default_rng(1)
    X = rng.uniform(-1, 1, (8000, 3))
    return X, X[:, 0] + np.repeat(rng.normal(size=2000), 4) + rng.normal(size=8000) / 4


def _with_unit_weights(learner: js.Learner, X: jax.Array, y: jax.Array) -> jax.Array:
    return learner.fit_weighted(X, y, jnp.ones(len(X), X.dtype))


class Memoriser(js.Learner):
    """Recalls the label of each id that it has seen, and otherwise says 0."""

    output = "margin"
    fit = _with_unit_weights

    def fit_weighted(self, X: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.zeros(8192, X.dtype).at[X[:, 0].astype(int)].max(weights * y.astype(X.dtype))

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return model[x[0].astype(int)] - 0.5


class Parity(js.Learner):
    """Where y is always 0, its risk is 0.1 after an even number of rows and 0.6 after an odd number."""

    output = "margin"
    fit = _with_unit_weights

    def fit_weighted(self, X: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        return 0.1 + jnp.sum(weights) % 2 / 2

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return model - x[0]


class Majority(js.Learner):
    output = "margin"
    fit = _with_unit_weights

    def fit_weighted(self, X: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        return weights @ (y - 0.5).astype(weights.dtype)

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return model


class Fixed(js.Learner):
    """A linear rule that ignores the rows."""

    direction: np.ndarray
    output: str = js.field(default="margin", kw_only=True)  # type: ignore[misc]
    fit = _with_unit_weights

    def fit_weighted(self, X: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        return self.direction

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return x @ model


_LOGISTIC, _RIDGE = js.Logistic(0.1, classes=2), js.Ridge(1.0)
_ALL = ("ladder", "progressive", "bridge")
# Every other tenth of these is odd.
_ODD = (1010, 3010, 10_010)
_CLASSIFIED = ("affairs", "doctor visits", "diamonds", "breast cancer")

PROBLEMS = (
    *(Problem(f"{name}, logistic, 0-1", real(name, True), (_LOGISTIC,), ZERO_ONE) for name in _CLASSIFIED),
    *(
        Problem(f"{name}, logistic, Brier", real(name, True), (_LOGISTIC,), BRIER, _ALL)
        for name in _CLASSIFIED
    ),
    *(
        Problem(f"{name}, ridge, absolute", real(name, False), (_RIDGE,), ABSOLUTE, _ALL)
        for name in ("diabetes", "doctor visits", "diamonds")
    ),
    Problem(
        "affairs, unpruned tree, 0-1",
        real("affairs", True),
        (js.from_sklearn(DecisionTreeClassifier()).replace(classes=2),),
        ZERO_ONE,
        effort=0.5,
    ),
    Problem(
        "memorises n/2 labels, 0-1", _labelled_ids, (Memoriser(classes=2),), ZERO_ONE, sizes=_ODD, effort=3
    ),
    Problem(
        "risk 0.1 at even sizes, 0.6 at odd", _ones(0), (Parity(classes=2),), ZERO_ONE, sizes=_ODD, effort=3
    ),
    Problem("majority vote, 49 to 51", _ones(0.49), (Majority(classes=2),), ZERO_ONE, sizes=_ODD, effort=3),
    Problem(
        "loss 1e-6, but 1 in 2% of rows",
        _ones(0.02, 1e-6),
        (Fixed(np.zeros(1), output="value"),),
        js.losses.Absolute(clip=1.0),
        sizes=_ODD,
        effort=3,
    ),
    Problem("groups of 4, ridge, absolute", _families, (_RIDGE,), ABSOLUTE, _ALL, sizes=(3000,), group=4),
    Problem(
        "difference: affairs, logistic α=0.1 and 300, 0-1",
        real("affairs", True),
        (_LOGISTIC, _LOGISTIC.replace(alpha=300.0)),
        ZERO_ONE,
    ),
    Problem(
        "difference: diabetes, ridge α=1 and 30, absolute",
        real("diabetes", False),
        (_RIDGE, js.Ridge(30.0)),
        ABSOLUTE,
        _ALL,
    ),
    Problem(
        "choice: 10 useless rules, 0-1",
        _noise,
        tuple(Fixed(row, classes=2) for row in np.eye(10)),
        ZERO_ONE,
        ("ladder",),
        sizes=(3000,),
    ),
)
