"""Random combinations of features, against NumPy's refits and against what must not matter.

A seed draws the learner, the weights, the groups, the folds and the precision. The full checks draw more.
"""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from reference import names

import jaxstab as js

N, COLUMNS = 30, 3
UNEQUAL_GROUPS = np.repeat(np.arange(12), [9, 5, 3, 3, 2, 2, 1, 1, 1, 1, 1, 1])
ALPHAS = (0.5, 50.0)
QUICK_SEEDS = (0, 1, 2)
SEEDS = [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]


def ridge(alpha, standardise, X, targets, weights, at):
    centre = np.average(X, 0, weights)
    scale = np.sqrt(np.average((X - centre) ** 2, 0, weights)) if standardise else 1
    Z, level = (X - centre) / scale, np.average(targets, 0, weights)
    coef = np.linalg.solve(Z.T * weights @ Z + alpha * np.eye(COLUMNS), Z.T * weights @ (targets - level))
    return (at - centre) / scale @ coef + level


@dataclasses.dataclass(frozen=True)
class Case:
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    groups: np.ndarray | None
    folds: np.ndarray | None
    classes: int
    standardise: bool
    tuned: bool
    dtype: type

    @staticmethod
    def draw(seed):
        rng = np.random.default_rng(seed)
        classes = (0, 4, 0, 2)[seed % 4]
        weighted, grouped, folded, standardise, single = rng.random(5) < (0.6, 0.6, 0.4, 0.5, 0.4)
        X = rng.normal(size=(N, COLUMNS))
        y = X[:, 0] + rng.normal(size=N)
        y = y.argsort().argsort() * classes // N if classes else y
        # Two rows of the largest group have no weight.
        weights = rng.uniform(0.3, 3, N) * ~np.isin(np.arange(N), (1, 4)) if weighted else None
        groups = UNEQUAL_GROUPS if grouped else None
        folds = (UNEQUAL_GROUPS if grouped else np.arange(N)) % 10 if folded else None
        dtype = np.float32 if single else np.float64
        return Case(X, y, weights, groups, folds, classes, standardise, seed % 4 == 2, dtype)

    def evaluate(self):
        learner = js.RidgeClassifier(ALPHAS[0]) if self.classes else js.Ridge(ALPHAS[0])
        if self.standardise:
            learner = js.Pipeline(js.Standardize(), learner)
        if self.tuned:
            learner = js.Tuned(learner, grid={"learner.alpha" if self.standardise else "alpha": ALPHAS})
        metrics = ["accuracy", "f1", "roc_auc"] if self.classes else ["mean_squared_error", "r2"]
        data = {name: getattr(self, name) for name in ("weights", "groups", "folds", "dtype")}
        # No change that is tried moves the middle column's largest value.
        positive = self.y[self.X[:, 1].argmax()] if self.classes == 2 else None
        return js.evaluate(learner, self.X, self.y, metrics=metrics, positive=positive, **data)

    def rows(self, chosen):
        parts = {name: getattr(self, name) for name in ("X", "y", "weights", "groups", "folds")}
        return dataclasses.replace(self, **{k: v[chosen] for k, v in parts.items() if v is not None})

    def estimate(self, alphas):
        """The held-out squared error or accuracy, with the best of `alphas` chosen within each fit."""
        n = len(self.y)
        weights = np.ones(n) if self.weights is None else self.weights
        groups = np.arange(n) if self.groups is None else self.groups
        sets = groups if self.folds is None else self.folds
        targets = np.where(self.y[:, None] == np.arange(self.classes), 1.0, -1) if self.classes else self.y
        values = np.zeros(n)
        for left in (sets == each for each in set(sets)):
            inner = dataclasses.replace(self.rows(~left), folds=None)
            alpha = min(alphas, key=lambda a: inner.estimate([a])) if len(alphas) > 1 else alphas[0]
            found = ridge(alpha, self.standardise, inner.X, targets[~left], weights[~left], self.X[left])
            values[left] = (
                found.argmax(axis=1) == self.y[left] if self.classes else (found - self.y[left]) ** 2
            )
        return np.average(values, weights=weights / np.bincount(groups, weights > 0).clip(1)[groups])


def figures(report):
    # A class may lie in too few groups to be ranked, which must then hold in every form of the data.
    assert names(report, fails=True) <= {"few-partners"}
    return np.array([(each.estimate, each.lower, each.upper) for each in report.intervals])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_matches_numpy_whatever_does_not_matter(seed, x64):
    case, rng = Case.draw(seed), np.random.default_rng(seed)
    close = {"rtol": 2e-3, "atol": 2e-4} if case.dtype == np.float32 else {"rtol": 1e-7, "atol": 1e-9}
    found = figures(case.evaluate())
    np.testing.assert_allclose(found[0, 0], case.estimate(ALPHAS[: 1 + case.tuned]), **close)

    # The ranking's dependence term samples the rows of a large group, so only its estimate is exact there.
    exact = np.ones_like(found, bool)
    exact[2:, 1:] = case.groups is None or case.folds is not None
    same = {
        "row order": case.rows(rng.permutation(N)),
        "column order": dataclasses.replace(case, X=case.X[:, ::-1]),
    }
    if case.standardise:
        same["units of X"] = dataclasses.replace(case, X=case.X * [1e3, 1, 1e-2] + 5)
    if case.classes:
        same["names of labels"] = dataclasses.replace(case, y=np.array(list("dbca"))[case.y])
    if case.groups is not None:
        same["names of groups"] = dataclasses.replace(
            case, groups=np.char.add("g", (20 - case.groups).astype(str))
        )
    for change, other in same.items():
        np.testing.assert_allclose(figures(other.evaluate())[exact], found[exact], err_msg=change, **close)

    if not case.classes:
        rescaled = figures(dataclasses.replace(case, y=100 * case.y - 7).evaluate())
        np.testing.assert_allclose(rescaled / [[1e4], [1]], found, **close)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40, 4))]
)
def test_a_constant_in_the_loss_moves_the_limits_by_itself(seed, x64):
    shifts = (0.0, -3.0, 2.0)
    losses = {
        f"shifted {k}": js.Loss(jax.tree_util.Partial(lambda c, p, y: abs(p - y) + c, shift))
        for k, shift in enumerate(shifts)
    }
    case = Case.draw(seed)
    data = {name: getattr(case, name) for name in ("weights", "groups", "folds")}
    found = figures(js.evaluate(js.Ridge(), case.X, case.y, metrics=losses, **data))
    np.testing.assert_allclose(found - np.array(shifts)[:, None], found[[0, 0, 0]], rtol=1e-9)


def test_the_quick_seeds_reach_every_feature():
    cases = [Case.draw(seed) for seed in QUICK_SEEDS]
    for name, is_on in itertools.product(("weights", "groups", "folds"), (False, True)):
        assert any((getattr(case, name) is not None) == is_on for case in cases), name
    assert {case.dtype for case in cases} == {np.float32, np.float64}
    assert all(any(getattr(case, name) for case in cases) for name in ("classes", "standardise", "tuned"))
