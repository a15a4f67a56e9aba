"""Metrics by folds, against real refits and sums over all pairs."""

import jax
import numpy as np
import pytest
from reference import (
    classification,
    estimate_by_folds,
    fold_table,
    regression,
    ridge_predictor,
    variance_between_folds,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.tree import DecisionTreeClassifier

import jaxstab as js

pytestmark = pytest.mark.usefixtures("x64")

N = 63
X, Y = regression(N, 3)
POSITIVE = Y > 0.2
FOLDS = np.arange(N) // 3 % 10
GROUPS = np.arange(N) // 3
WEIGHTS = np.random.default_rng(2).uniform(0.2, 2, N)
ROWS = np.arange(N)


def ranking_by_folds(table, y, folds, shares=1.0, groups=ROWS):
    """The estimate and its standard error, from the scores of a `fold_table`."""
    shares = shares * np.ones(N)
    order = np.sign(y[:, None] - 1.0 * y)
    partners = (
        np.abs(order) * np.outer(shares, shares) * (folds[:, None] == folds) * (groups[:, None] != groups)
    )

    def wins(scores):
        return (partners * (1 + order * np.sign(scores[:, None] - scores)) / 2).sum(axis=1)

    own, total, units = wins(table[folds, ROWS]), partners.sum(), groups.max() + 1
    estimate = own.sum() / total
    errors = np.bincount(groups, 2 * (own - estimate * partners.sum(axis=1)) / total)
    # Each pair's own square is in the errors of both its rows, and a concordance counts it once.
    scores = table[folds, ROWS]
    squares = partners * ((1 + order * np.sign(scores[:, None] - scores)) / 2 - estimate) ** 2
    twice = 2 * shares @ squares.sum(axis=1) * np.average(shares, weights=shares) / total**2
    variance = np.sum(errors**2)
    if y.dtype != bool:
        variance -= np.clip(variance - 2 * twice, 0, twice)
    D = np.array([10 * np.bincount(folds, wins(line) - own) / total for line in table])
    return estimate, np.sqrt(variance * units / (units - 1) + variance_between_folds(D))


@pytest.mark.parametrize(
    ("metric", "y"), [("roc_auc", POSITIVE), ("concordance", Y.round())], ids=["auc", "concordance"]
)
@pytest.mark.parametrize("grouped", [False, True], ids=["rows", "weighted groups"])
def test_a_difference_of_rankings_is_that_of_all_pairs_within_folds(metric, y, grouped):
    # The constant has an AUC of a half in every refit, so the difference has the first one's error.
    learner = js.RidgeClassifier() if metric == "roc_auc" else js.Ridge()
    data = {"groups": GROUPS, "weights": js.Weights(WEIGHTS, fit=False)} if grouped else {}
    result = js.compare(learner, js.Baseline(), X, y, metric=metric, folds=FOLDS, **data)
    table = fold_table(ridge_predictor(1.0), X, 1.0 * y, FOLDS)
    estimate, error = ranking_by_folds(table, y, FOLDS, *((WEIGHTS, GROUPS) if grouped else ()))
    np.testing.assert_allclose((result.estimates[0], result.standard_error), (estimate, error), rtol=1e-9)
    assert result.estimates[1] == pytest.approx(0.5)


@pytest.mark.slow
def test_the_variance_of_a_concordance_in_small_folds_is_kendalls():
    class FirstColumn(js.Baseline):
        def predict(self, model, x):
            return x[0]

    def variance(scores):
        options = {"metric": "concordance", "folds": np.arange(100) % 10}
        return (
            js.compare(FirstColumn(), js.Baseline(), scores, np.arange(100.0), **options).standard_error ** 2
        )

    found = jax.lax.map(variance, np.random.default_rng(0).normal(size=(200, 100)))
    # Counting each pair twice gives 1.36 times this.
    assert found.mean() == pytest.approx(2 * (2 * 10 + 5) / (9 * 10 * 9) / 4 / 10, rel=0.06)


def test_a_trees_figures_are_scikit_learns():
    inputs, labels = classification(60, 3, classes=3)
    tree, splitter = DecisionTreeClassifier(max_depth=2, random_state=0), StratifiedKFold(10)
    report = js.evaluate(
        js.from_sklearn(tree), inputs, labels, metrics=["roc_auc", "accuracy"], folds=splitter
    )
    for name, scoring in (("roc_auc", "roc_auc_ovr"), ("accuracy", "accuracy")):
        expected = cross_val_score(tree, inputs, labels, cv=splitter, scoring=scoring).mean()
        assert report[name].estimate == pytest.approx(expected)
        assert report[name].lower < expected < report[name].upper
    assert (report.folds, report.fits, report.balance_bias) == (10, 56, None)
    assert "60 rows, 10 folds, 56 fits" in repr(report)


def test_losses_and_skill_follow_from_the_same_refits():
    report = js.evaluate(js.Ridge(), X, Y, metrics=[js.losses.Squared(), "skill"], folds=FOLDS)
    alone = js.assess(js.Ridge(), X, Y, loss=js.losses.Squared(), folds=FOLDS)
    found = report["mean_squared_error"]
    np.testing.assert_allclose((found.lower, found.upper), (alone.lower, alone.upper))

    own, null = ((fold_table(ridge_predictor(alpha), X, Y, FOLDS) - Y) ** 2 for alpha in (1.0, 1e18))
    means = [losses[FOLDS, ROWS].mean() for losses in (own, null)]
    difference = js.compare(js.Ridge(), js.Baseline(), X, Y, metric="skill", folds=FOLDS)
    linear = (means[0] / means[1] * null - own) / means[1]
    assert report["skill"].estimate == pytest.approx(1 - means[0] / means[1])
    assert difference.standard_error == pytest.approx(estimate_by_folds(linear, FOLDS)[1], rel=1e-6)


def test_calibration_is_fitted_to_the_held_out_logits():
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    splits = [(np.flatnonzero(k != FOLDS), np.flatnonzero(k == FOLDS)) for k in range(10)]
    logits = cross_val_predict(model, X, POSITIVE, cv=splits, method="decision_function")
    slope = model.set_params(C=1e12).fit(logits[:, None], POSITIVE).coef_.item()
    metrics = ["calibration_slope", "recall"]
    report = js.evaluate(js.Logistic(), X, POSITIVE, metrics=metrics, folds=FOLDS)
    assert report["calibration_slope"].estimate == pytest.approx(slope, rel=1e-5)
    assert report["recall"].estimate == pytest.approx(np.mean(logits[POSITIVE] > 0))


def test_a_selection_by_auc_under_jit():
    def select(X):
        grid = {"alpha": [1.0, 1e6]}
        return js.select(js.RidgeClassifier(), X, POSITIVE, grid=grid, metric="roc_auc", folds=FOLDS)

    plain, traced = select(X), jax.jit(select)(X)
    table = fold_table(ridge_predictor(1e6), X, 1.0 * POSITIVE, FOLDS)
    assert plain.estimates[1] == pytest.approx(ranking_by_folds(table, POSITIVE, FOLDS)[0])
    np.testing.assert_allclose(traced.lowers, plain.lowers, rtol=1e-6)


def test_folds_that_never_hold_both_classes_fail():
    folds = np.where(POSITIVE, ROWS % 5, 5 + ROWS % 5)
    report = js.evaluate(js.from_sklearn(LogisticRegression()), X, POSITIVE, metrics=["roc_auc"], folds=folds)
    with pytest.raises(js.ResultError, match="no fold holds rows of different outcomes"):
        report.check()
