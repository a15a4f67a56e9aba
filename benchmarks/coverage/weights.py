"""Coverage of weighted risks, beside the usual ratio estimator.

Rows are Gaussian and the models linear, so each fit's true risk in the weighted population is exact.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import stats

import jaxstab as js
from benchmarks.coverage.runner import Outcome, Report, Study, checksum, coverage_where_ok
from benchmarks.harness import markdown

DELTA = 0.05
# The distance of each class's mean from 0, along the second column.
_SEPARATION = 0.8


@dataclasses.dataclass(frozen=True)
class Weighting:
    """The population's first column has the mean `shift`, and its share of class 1 is `prevalence`.

    In the sample they are 0 and one half. The noise's variance is `exp(spread·x₁)`.
    """

    name: str
    shift: float = 0.0
    prevalence: float = 0.5
    spread: float = 0.0


@dataclasses.dataclass(frozen=True)
class Problem:
    learner: js.Learner
    n: int
    d: int
    weighting: Weighting

    @property
    def name(self) -> str:
        balanced = ", balanced" if getattr(self.learner, "class_weight", None) else ""
        return f"{self.learner.printed_name}{balanced}; {self.n}×{self.d}; {self.weighting.name}"

    @property
    def effort(self) -> float:
        return 0.4 if isinstance(self.learner, js.Logistic) else 1


MILD, STRONG = Weighting("mild shift", 0.5), Weighting("strong shift", 1.0)
NOISY = Weighting("mild shift to noisier rows", 0.5, spread=0.5)
CASES = Weighting("cases oversampled", prevalence=0.1)
PROBLEMS = [
    Problem(learner, n, d, weighting)
    for learner, n, d, weightings in [
        (js.Ridge(), 100, 5, (MILD, STRONG, NOISY)),
        (js.Ridge(), 100, 60, (MILD, STRONG)),
        (js.Ridge(), 60, 200, (MILD, STRONG)),
        (js.RidgeClassifier(classes=2), 100, 5, (MILD, STRONG, CASES)),
        (js.RidgeClassifier(classes=2), 100, 60, (MILD, STRONG, CASES)),
        (js.Logistic(classes=2), 60, 5, (STRONG, CASES)),
        (js.Logistic(classes=2, class_weight="balanced"), 60, 5, (CASES,)),
    ]
    for weighting in weightings
]


def draw(is_classifier: bool, shape: tuple[int, int, int], weighting: Weighting, rng: Any) -> tuple[Any, ...]:
    X = rng.normal(size=shape)
    weights = np.exp(weighting.shift * X[..., 0] - weighting.shift**2 / 2)
    if not is_classifier:
        noise = np.exp(weighting.spread * X[..., 0] / 2) * rng.normal(size=shape[:2])
        return X, X.sum(axis=-1) / shape[2] ** 0.5 + noise, weights
    y = rng.integers(2, size=shape[:2])
    X[..., 1] += _SEPARATION * (2 * y - 1)
    return X, y, 2 * weights * np.where(y, weighting.prevalence, 1 - weighting.prevalence)


def true_risks(is_classifier: bool, coef: Any, intercept: Any, weighting: Weighting) -> np.ndarray:
    if not is_classifier:
        error = coef - coef.shape[1] ** -0.5
        noise = np.exp(weighting.spread * weighting.shift + weighting.spread**2 / 2)
        return noise + np.sum(error**2, axis=1) + (intercept + weighting.shift * error[:, 0]) ** 2
    middle, scale = intercept + weighting.shift * coef[:, 0], np.linalg.norm(coef, axis=1)
    missed, alarms = (stats.norm.cdf((sign * middle - _SEPARATION * coef[:, 1]) / scale) for sign in (-1, 1))
    return weighting.prevalence * missed + (1 - weighting.prevalence) * alarms


@functools.partial(jax.jit, static_argnums=4)
def _assess_each(learner: Any, X: Any, y: Any, weights: Any, is_classifier: bool) -> Any:
    def assess(sample: Any) -> Any:
        X, y, weights = sample
        loss = js.losses.ZeroOne() if is_classifier else js.losses.Squared()
        model = learner.fit(X, y, weights=weights)
        result = js.assess(learner, X, y, loss=loss, weights=weights, delta=DELTA, pairs="all", orders=(2,))
        return result, model.coef, model.intercept

    return jax.lax.map(assess, (X, y, weights), batch_size=None if isinstance(learner, js.Logistic) else 10)


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Any]]:
    n, is_classifier = problem.n, problem.learner.output != "value"
    sample = draw(is_classifier, (repeats, n, problem.d), problem.weighting, rng)
    result, coef, intercept = jax.device_get(_assess_each(problem.learner, *sample, is_classifier))
    ours = Outcome.of(result, true_risks(is_classifier, coef, intercept, problem.weighting))
    reach = stats.t.isf(DELTA / 2, n - 1) * np.sqrt(result.stability.variance / n)
    for i in range(repeats):
        default = Outcome(*(values[i] for values in ours))
        yield {
            "default": default,
            "usual": default._replace(
                lower=default.estimate - reach[i], upper=default.estimate + reach[i], ok=True
            ),
            "K/n": result.stability.effective_n[i] / n,
        }


def tables(reports: list[Report]) -> str:
    usual, ours = ([report["methods"][method] for report in reports] for method in ("usual", "default"))
    columns = {
        "K/n": [report["numbers"]["K/n"]["mean"] for report in reports],
        "usual coverage": [score["coverage"] for score in usual],
        "its width": [score["width"] for score in usual],
        "coverage": [coverage_where_ok(score) for score in ours],
        "width": [score["width"] for score in ours],
    }
    rows = []
    for i, report in enumerate(reports):
        figures = [f"{values[i]:.{3 if 'coverage' in key else 2}f}" for key, values in columns.items()]
        rows.append([*report["name"].split("; "), *figures, ours[i]["failed"]])
    ranges = [
        f"{key}: median {np.median(values):.3f}, from {min(values):.3f} to {max(values):.3f}"
        for key, values in columns.items()
    ]
    return "\n".join([markdown(["learner", "size", "weights", *columns, "failed"], rows), *ranges])


STUDY = Study(
    PROBLEMS, samples, tables=tables, seed=lambda p: checksum(repr((p.learner, p.n, p.d, p.weighting)))
)
