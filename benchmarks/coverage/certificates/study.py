"""Certify many samples of one problem, and score the intervals against the true risk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

import jaxstab as js
from benchmarks.coverage.certificates.problems import Problem, Table
from benchmarks.coverage.runner import Found, Outcome, Report, coverage_where_ok, score

DELTA = 0.05
_PREMISES = js.bounds.Premises(x_range=(-1, 1))


def losses_of(model: js.Fitted, loss: js.Loss, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In NumPy, so that the truth does not rest on the scoring under study."""
    if isinstance(loss, js.losses.ZeroOne):
        return (model.predict(X) != y).astype(float)
    if isinstance(loss, js.losses.Brier):
        return (expit(model.outputs(X)) - y) ** 2
    return np.minimum(abs(model.predict(X) - y), loss.clip)


def true_risk(model: Any, loss: js.Loss, table: Table) -> float:
    if isinstance(model, tuple):
        return true_risk(model[0], loss, table) - true_risk(model[1], loss, table)
    if isinstance(model, js.Mixture):
        return float(model.weights @ [true_risk(each, loss, table) for each in model.models])
    return float(losses_of(model, loss, *table).mean())


def plug_in_betting(losses: np.ndarray, delta: float = DELTA) -> tuple[float, float]:
    """The usual exact interval for a mean in [0, 1]: Waudby-Smith and Ramdas's, with predictable stakes."""
    price, counts = np.log(2 / delta), np.arange(1, len(losses) + 1)

    def lower(p: np.ndarray) -> float:
        means = (0.5 + np.cumsum(p) - p) / counts
        variances = (0.25 + np.cumsum((p - means) ** 2) - (p - means) ** 2) / counts
        stakes, refuted = np.sqrt(2 * price / (len(p) * variances)), 0.0
        for step in 0.5 ** np.arange(1, 25):
            mean = refuted + step
            if np.log1p(np.minimum(stakes, 0.95 / mean) * (p - mean)).cumsum().max() >= price:
                refuted = mean
        return refuted

    return lower(losses), 1 - lower(1 - losses)


def _certified(problem: Problem, method: str, X: np.ndarray, y: np.ndarray) -> Any:
    # One key serves every sample, since their rows are drawn independently.
    options: dict[str, Any] = {"loss": problem.loss, "delta": DELTA, "method": method, "key": 0}
    options["premises"] = _PREMISES if method == "bridge" else None
    options["groups"] = np.arange(len(X)) // problem.group if problem.group > 1 else None
    if len(problem.learners) > 2:
        return js.certify_best(problem.learners, X, y, **options)
    return (js.certify if len(problem.learners) == 1 else js.certify_difference)(
        *problem.learners, X, y, **options
    )


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Any]]:
    n, table = problem.n, problem.table(problem.n)
    is_smooth = len(problem.learners) == 1 and problem.group == 1 and problem.loss != js.losses.ZeroOne()
    for _ in range(repeats):
        drawn = rng.integers(len(table[0]) // problem.group, size=n)
        rows = (problem.group * drawn[:, None] + np.arange(problem.group)).ravel()
        X, y = (part[rows] for part in table)
        found: dict[str, Any] = {}
        for method in (*problem.methods, "holdout"):
            cert = _certified(problem, method, X, y)
            truth = true_risk(cert.model, problem.loss, table) if cert.ok else np.nan
            found[method] = Outcome.of(cert, truth)
        if is_smooth and cert.ok:
            held_out, top = np.delete(np.arange(n), cert.fitted_rows), problem.loss.limits[1]
            lower, upper = plug_in_betting(
                losses_of(cert.model, problem.loss, X[held_out], y[held_out]) / top
            )
            found["usual width"] = top * abs(upper - lower)
        yield found


def summarize(problem: Problem, found: Found) -> Report:
    """For each method, its coverage, and its mean width over the hold-out's."""
    unit = score(Outcome.stack(found["holdout"]), 1)["width"]
    scores = {method: score(Outcome.stack(found[method]), unit) for method in (*problem.methods, "holdout")}
    return {
        "holdout_width": round(unit, 6),
        "usual_width": round(np.mean(found["usual width"]) / unit, 4) if "usual width" in found else None,
        "methods": {
            method: {
                "coverage": round(coverage_where_ok(each), 4),
                "width": round(each["width"], 4),
                "failed": each["failed"],
            }
            for method, each in scores.items()
        },
    }
