"""The problems. Each population is finite and drawn from with replacement, so true values are known."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import stats
from sklearn import datasets

import jaxstab as js

CALLS = ("accuracy", "recall", "specificity", "precision", "npv", "f1", "balanced_accuracy", "mcc")
MARGINS = ("roc_auc", *CALLS)
LOGITS = (*MARGINS, "calibration_intercept", "calibration_slope", "skill")
VALUES = ("rmse", "r2", "skill", "concordance", "relative error")
# Ridge's margins, read as log-odds, give probabilities between 0.25 and 0.75.
RARE_EVENTS = ("average_precision", "net_benefit@0.35", "net_benefit@0.5")
DECISIONS = ("average_precision", *(f"net_benefit@{cut}" for cut in (0.1, 0.2, 0.5, 0.8)))
WITHIN = ("roc_auc", "accuracy", "recall", "calibration_slope", "brier_score", *RARE_EVENTS[:2])
OWN = {
    "relative error": js.metrics.OfMeans(lambda p, y: (jnp.abs(p - y), jnp.abs(y)), jnp.divide, name="own"),
    **{f"net_benefit@{cut}": js.metrics.NetBenefit(cut) for cut in (0.1, 0.2, 0.35, 0.5, 0.8)},
}
ROWS, GROUP_ROWS = 3000, 6


@dataclasses.dataclass(frozen=True)
class Problem:
    """`n` counts rows, or groups of 2 to 6 rows. With `rivals`, it is a comparison or a selection."""

    setting: str
    name: str
    learner: js.Learner
    population: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
    metrics: tuple[str, ...]
    n: int = 80
    pairs: Any = "all"
    rivals: tuple[js.Learner, ...] = ()
    # The share of the repeats, where a sample is dear.
    effort: float = 1.0
    # X is padded to this many with zeros, which change no fit, so that problems share a compilation.
    columns: int = 0
    folds: int | None = None
    # The sizes of subgroups, which the first column tells apart. With groups, a row's place in its own does.
    by: tuple[int, ...] = ()

    @property
    def design(self) -> str:
        """How the sample is drawn and used: what follows the comma in `setting`, if it has one."""
        return self.setting.rpartition(", ")[2]


def gaussian(d: int, signal: float, shares: tuple[float, ...] = (), shared: float = 0.0) -> Callable:
    """y is linear in X, plus noise; with `shares`, cut into classes of those sizes.

    `shared` of each variance, of X and of the noise, is common to the rows of a group.
    """

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        common = np.repeat(rng.standard_normal((ROWS // GROUP_ROWS, d + 1)), GROUP_ROWS, axis=0)
        values = shared**0.5 * common + (1 - shared) ** 0.5 * rng.standard_normal((ROWS, d + 1))
        y = (signal * values[:, : min(d, 5)].sum(axis=1) / min(d, 5) ** 0.5 + values[:, d]) / np.hypot(
            signal, 1
        )
        return values[:, :d], np.digitize(y, stats.norm.ppf(np.cumsum(shares)[:-1])) if shares else y

    return draw


def categories(shares: tuple[float, ...]) -> Callable:
    """Two columns of 0 and 1, so that a model gives only four scores."""

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        X, y = gaussian(2, 1.5, shares)(rng)
        return 1.0 * (X > 0.5), y

    return draw


def clusters(d: int, distance: float, shares: tuple[float, ...]) -> Callable:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        y = rng.choice(len(shares), ROWS, p=shares)
        return rng.standard_normal((ROWS, d)) + distance * np.eye(d)[y], y

    return draw


def table(name: str, columns: int | None = None) -> Callable:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        order, y = rng.permutation(len(y)), (y - y.mean()) / y.std() if name == "diabetes" else y
        return ((X - X.mean(axis=0)) / X.std(axis=0))[order, :columns], y[order]

    return draw


class BestColumn(js.Learner):
    """The one column that best separates two classes' means: a hard choice among many near-equal rules."""

    output = "margin"

    def fit(self, X: Any, y: Any) -> Any:
        sign = 2 * y.astype(X.dtype) - 1
        covariances = (sign - sign.mean()) @ X
        return jnp.sign(covariances) * (jnp.abs(covariances) == jnp.abs(covariances).max()).astype(X.dtype)

    def predict(self, model: Any, x: Any) -> Any:
        return x @ model


class RidgeLogits(js.RidgeClassifier):
    """Ridge's margins read as log-odds: a miscalibrated model, whose refits are cheap."""

    output = "logits"


EVEN, RARE, THIRD, THREE = (0.5, 0.5), (0.85, 0.15), (0.7, 0.3), (0.5, 0.3, 0.2)
RIDGE, SCORER, VOTE = js.Ridge(5.0), RidgeLogits(5.0), js.RidgeClassifier(5.0)
_Case = tuple[str, Callable]


def _family(
    setting: str, learner: js.Learner, metrics: tuple[str, ...], *cases: _Case, **options: Any
) -> list[Problem]:
    """Problems that share one compilation, if their columns are as many."""
    name = "ridge classifier" if isinstance(learner, js.RidgeClassifier) else learner.printed_name
    return [Problem(setting, f"{name}, {words}", learner, draw, metrics, **options) for words, draw in cases]


_WIDE, _SAMPLED = {"columns": 60}, {"n": 200, "pairs": 24 * 200, "columns": 60, "effort": 0.6}
_FEW = 400 / 1500
_SUBGROUPS = {"n": 90, "by": (10, 50, 5, 25), "effort": _FEW}
_EVENTS = (
    ("d=10, even classes", gaussian(10, 1, EVEN)),
    ("d=10, no signal", gaussian(10, 0, THIRD)),
    ("d=10, 15% positive", gaussian(10, 1.5, RARE)),
)
PROBLEMS = (
    *_family(
        "groups",
        SCORER,
        LOGITS,
        ("d=10", gaussian(10, 1, EVEN, 0.5)),
        ("d=10, 15% positive", gaussian(10, 1.5, RARE, 0.5)),
        n=30,
    ),
    *_family(
        "weights",
        SCORER,
        LOGITS,
        ("d=10", gaussian(10, 1, EVEN)),
        ("d=10, 15% positive", gaussian(10, 1.5, RARE)),
    ),
    *_family(
        "many classes",
        VOTE,
        MARGINS,
        ("3 classes", clusters(10, 1.5, THREE)),
        ("3 classes, no signal", clusters(10, 0, (0.4, 0.3, 0.3))),
        ("wine", table("wine", 10)),
        n=60,
    ),
    *_family(
        "sampled pairs",
        SCORER,
        LOGITS,
        ("d=60", gaussian(60, 1.5, EVEN)),
        ("d=20, 15% positive", gaussian(20, 2, RARE)),
        **_SAMPLED,
    ),
    *_family(
        "rows",
        SCORER,
        LOGITS,
        ("d=10", gaussian(10, 1, EVEN)),
        ("d=10, no signal", gaussian(10, 0, EVEN)),
        ("d=10, 15% positive", gaussian(10, 1.5, RARE)),
        ("d=60", gaussian(60, 2, EVEN)),
        ("breast cancer", table("breast_cancer", 10)),
        **_WIDE,
    ),
    *_family(
        "rows",
        RIDGE,
        VALUES,
        ("d=10", gaussian(10, 1)),
        ("d=10, no signal", gaussian(10, 0)),
        ("d=60", gaussian(60, 2)),
        ("diabetes", table("diabetes")),
        **_WIDE,
    ),
    *_family("groups", RIDGE, VALUES, ("d=10", gaussian(10, 1, shared=0.5)), n=30),
    *_family("weights", RIDGE, VALUES, ("d=10", gaussian(10, 1))),
    *_family(
        "differences",
        VOTE,
        ("roc_auc", "f1"),
        ("α=5 and 100", gaussian(20, 1.5, EVEN)),
        ("α=5 and 100, 30% positive", gaussian(20, 1.5, THIRD)),
        n=60,
        rivals=(js.RidgeClassifier(100.0),),
    ),
    *_family("sampled pairs", RIDGE, VALUES, ("d=60", gaussian(60, 2)), **_SAMPLED),
    *_family(
        "known weak",
        BestColumn(),
        ("roc_auc", "mcc"),
        ("100 useless columns", gaussian(100, 0, EVEN)),
        effort=0.4,
    ),
    *_family(
        "rows", js.KNNClassifier(5), ("roc_auc", "recall", "mcc"), ("d=5", gaussian(5, 1.5, EVEN)), n=60
    ),
    *_family("rows", js.Logistic(), ("roc_auc", *LOGITS[-3:]), ("d=5", gaussian(5, 1, EVEN)), n=60),
    *_family("differences", RIDGE, ("r2",), ("α=5 and 100", gaussian(20, 1)), rivals=(js.Ridge(100.0),)),
    *_family(
        "selection",
        VOTE,
        ("roc_auc",),
        ("4 penalties", gaussian(20, 1, EVEN)),
        n=50,
        rivals=tuple(map(js.RidgeClassifier, (0.1, 50.0, 500.0))),
    ),
    *_family("many classes", VOTE, MARGINS, ("6 classes", clusters(10, 2, (1 / 6,) * 6)), effort=0.5),
    *_family(
        "rare events",
        SCORER,
        RARE_EVENTS,
        *_EVENTS,
        ("d=60", gaussian(60, 2, THIRD)),
        ("four scores", categories(THIRD)),
        ("breast cancer", table("breast_cancer", 10)),
        effort=_FEW,
        **_WIDE,
    ),
    *_family(
        "rare events",
        RidgeLogits(1000.0),
        RARE_EVENTS[:2],
        ("α=1000", gaussian(10, 1.5, THIRD)),
        effort=_FEW,
        **_WIDE,
    ),
    *_family(
        "rare events, folds",
        js.Logistic(),
        DECISIONS,
        *_EVENTS,
        ("d=10, 5% positive", gaussian(10, 1.5, (0.95, 0.05))),
        ("four scores", categories(RARE)),
        n=300,
        folds=10,
        columns=10,
        effort=_FEW,
    ),
    *_family(
        "rare events, folds",
        js.KNNClassifier(5),
        DECISIONS,
        ("d=5", gaussian(5, 1.5, THIRD)),
        n=100,
        folds=10,
        effort=_FEW,
    ),
    *_family(
        "rare events, sampled pairs",
        SCORER,
        RARE_EVENTS,
        ("d=20, 15% positive", gaussian(20, 2, RARE)),
        n=300,
        pairs=24 * 300,
        effort=_FEW,
    ),
    *_family(
        "rare events, groups",
        SCORER,
        RARE_EVENTS,
        ("d=10, 30% positive", gaussian(10, 1.5, THIRD, 0.5)),
        n=30,
        effort=_FEW,
    ),
    *_family(
        "rare events, weights",
        SCORER,
        RARE_EVENTS,
        ("d=10, 30% positive", gaussian(10, 1.5, THIRD)),
        effort=_FEW,
    ),
    *_family(
        "rare events, differences",
        SCORER,
        RARE_EVENTS[:2],
        ("α=5 and 100", gaussian(20, 1.5, THIRD)),
        rivals=(RidgeLogits(100.0),),
        effort=_FEW,
    ),
    *_family("subgroups", SCORER, WITHIN, ("d=20", gaussian(20, 1.5, EVEN)), **_SUBGROUPS),
    *_family("subgroups", RIDGE, ("rmse", "r2", "concordance"), ("d=40", gaussian(40, 1.5)), **_SUBGROUPS),
    *_family(
        "subgroups, folds",
        SCORER,
        WITHIN,
        ("d=20", gaussian(20, 1.5, EVEN)),
        n=200,
        by=(20, 130, 50),
        folds=10,
        effort=_FEW,
    ),
    *_family(
        "subgroups, folds",
        RIDGE,
        ("concordance",),
        ("d=20", gaussian(20, 1.5)),
        n=200,
        by=(20, 130, 50),
        folds=10,
        effort=0.4,
    ),
    *_family(
        "subgroups, sampled pairs",
        SCORER,
        WITHIN[:2],
        ("d=60", gaussian(60, 1.5, EVEN)),
        n=300,
        by=(30, 210, 60),
        pairs=24 * 300,
        effort=0.4,
    ),
    *_family(
        "subgroups, groups",
        SCORER,
        WITHIN[:5],
        ("d=10", gaussian(10, 1, EVEN, 0.5)),
        n=30,
        by=(60, 60),
        effort=_FEW,
    ),
    *_family(
        "subgroups, centres",
        SCORER,
        WITHIN,
        ("d=10", gaussian(10, 1.5, EVEN)),
        n=150,
        by=(20, 90, 40),
        effort=_FEW,
    ),
)
