"""`importance`, against real refits on tables that lack the columns."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import estimate_by_folds, fold_table, names, refit_table, regression, ridge_predictor
from scipy import sparse, stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import jaxstab as js

pytestmark = pytest.mark.usefixtures("x64")

N = 40
X, Y = regression(N, 3)
FOLDS = np.arange(N) % 10
SQUARED = js.losses.Squared()
CITY = np.array(["a", "b", "c"])[np.arange(N) // 2 % 3]
FRAME = pd.DataFrame({"age": X[:, 0], "city": CITY, "dose": X[:, 1]}, index=np.arange(N)[::-1] + 100)
CODED = np.c_[X[:, :2], CITY[:, None] == np.unique(CITY)]
OF_CODED = {"age": [0], "city": [2, 3, 4], "dose": [1]}


def differences(table_of, inputs, removed, y=Y, **options):
    """The squared errors of ridge without these columns, less those with them."""
    with_all, without = (
        (table_of(ridge_predictor(1.0), each, y, **options) - y) ** 2
        for each in (inputs, np.delete(inputs, removed, axis=1))
    )
    return without - with_all


def by_folds(inputs, removed, **data):
    return estimate_by_folds(differences(fold_table, inputs, removed, folds=FOLDS), FOLDS, **data)[0]


@pytest.fixture(scope="module")
def result():
    with jax.enable_x64(True):
        return js.importance(js.Ridge(), X, Y, loss=SQUARED)


def test_each_interval_is_that_of_a_comparison_at_the_shared_delta(result):
    assert result.names == (0, 1, 2) and result.fits == 4 * (1 + N + N * (N - 1) // 2)
    for k in result:
        columns = (np.arange(3) != k, None)
        alone = js.compare(
            js.Ridge(), js.Ridge(), X, Y, loss=SQUARED, columns=columns, delta=result.column_delta
        )
        np.testing.assert_allclose((result[k].lower, result[k].upper), (alone.lower, alone.upper))
        assert result[k].estimate == pytest.approx(np.diag(differences(refit_table, X, k)).mean())
    assert result.estimate == pytest.approx(alone.estimates[1])


def test_the_shared_delta_is_that_of_the_differences_joint_normal_law(result):
    tables = np.array([differences(refit_table, X, k) for k in range(3)])
    losses = np.diagonal(tables, axis1=1, axis2=2)
    D = tables - losses[:, None]
    values, vectors = np.linalg.eigh(np.einsum("kij,lji->kl", D, D) / (N * (N - 1)))
    influence = D.sum(axis=2) / (N - 1)
    covariance = (np.cov(losses) + influence @ influence.T) / N + vectors * values.clip(0) @ vectors.T
    reach = stats.norm.isf(result.column_delta / 2) * np.sqrt(np.diag(covariance))
    assert stats.multivariate_normal(cov=covariance).cdf(reach, lower_limit=-reach) == pytest.approx(
        0.95, abs=0.006
    )
    # Copies of one statement cost nothing.
    copies = js.importance(js.Ridge(), X, Y, loss=SQUARED, columns=dict.fromkeys("abc", 0))
    assert copies.column_delta == pytest.approx(0.05, abs=0.006)


@pytest.mark.slow
@pytest.mark.parametrize("figure", [{"metric": "roc_auc"}, {"loss": js.losses.ZeroOne()}], ids=["auc", "0-1"])
def test_a_classifiers_figures_by_folds_are_those_of_a_comparison(figure):
    learner, options = js.RidgeClassifier(), {"folds": FOLDS, **figure}
    found = js.importance(learner, X, Y > 0, columns={"two": [0, 2]}, **options)
    alone = js.compare(learner, learner, X, Y > 0, columns=([1], None), delta=found.column_delta, **options)
    np.testing.assert_allclose((found["two"].lower, found["two"].upper), (alone.lower, alone.upper))
    assert ("Below 0" if "metric" in figure else "Above 0") in repr(found)


def test_categories_go_whole_with_groups_and_weights():
    groups, weights = np.arange(N) % 20, np.linspace(0.5, 2, N)
    learner = js.Pipeline(js.OneHot(columns=["city"]), js.Ridge())
    data = {"groups": groups, "weights": js.Weights(weights, fit=False)}
    found = js.importance(learner, FRAME, Y, loss=SQUARED, folds=FOLDS, **data)
    assert list(found) == sorted(found.to_pandas().index) == list(FRAME)
    for name, removed in OF_CODED.items():
        assert found[name].estimate == pytest.approx(by_folds(CODED, removed, weights=weights, groups=groups))


def encoding(city, numbers):
    # A logarithm would fail on a column of zeros.
    steps = (OneHotEncoder(handle_unknown="ignore"), [city]), (FunctionTransformer(np.log), numbers)
    return make_pipeline(make_column_transformer(*steps), Ridge())


POSITIVE = FRAME.assign(age=np.exp(FRAME.age), dose=np.exp(FRAME.dose))


@pytest.mark.parametrize(
    ("estimator", "table", "column", "removed"),
    [
        (encoding("city", ["age", "dose"]), POSITIVE, "city", [2, 3, 4]),
        (encoding("city", ["age", "dose"]), pl.DataFrame(POSITIVE.to_dict("list")), "dose", [1]),
        (
            encoding(1, [0, 2]),
            POSITIVE.assign(city=np.unique(CITY, return_inverse=True)[1]).to_numpy(),
            0,
            [0],
        ),
        (Ridge(fit_intercept=True), pd.DataFrame(CODED), 1, [1]),
        (Ridge(np.ones(1), tol=1e-12), sparse.csr_array(CODED), 1, [1]),
    ],
    ids=["by name", "polars", "by position", "bare", "sparse"],
)
def test_a_scikit_learn_model_keeps_the_other_columns_in_place(estimator, table, column, removed):
    learner = js.from_sklearn(estimator, n_jobs=1)
    found = js.importance(learner, table, Y, loss=SQUARED, columns=[column], folds=FOLDS)
    assert found[column].estimate == pytest.approx(by_folds(CODED, removed))


@pytest.mark.slow
def test_a_bare_estimator_gets_no_constant_to_use_as_an_intercept():
    learner, shifted = js.from_sklearn(Ridge(fit_intercept=False), n_jobs=1), X + 5
    found = js.importance(learner, shifted, Y + 9, loss=SQUARED, columns=[0], folds=FOLDS)
    alone = js.compare(learner, learner, shifted, Y + 9, loss=SQUARED, columns=([1, 2], None), folds=FOLDS)
    assert found[0].estimate == pytest.approx(alone.estimate)


class Ratio(js.Learner):
    """It fails without "b", and reads its inputs by name."""

    def fit(self, X, y):
        return X["a"] @ y / (X["b"] @ X["b"])

    def predict(self, model, x):
        return model * x["a"]


def test_a_column_without_which_the_fit_fails_leaves_the_others_standing():
    found = js.importance(Ratio(), {"b": X[:, 1], "a": X[:, 0]}, Y, loss=SQUARED, folds=FOLDS)
    assert not found.ok and names(found["b"], fails=True) and found["b"].upper == np.inf
    assert found["a"].ok and found["a"].estimate == pytest.approx(np.mean(Y**2) - found.estimate)
    assert "FAILED: Without b:" in repr(found) and "constant-column" in names(found["b"], fails=True)


def test_it_is_traced_and_stored(result):
    def lower(alpha):
        return js.importance(js.Ridge(alpha), X, Y, loss=SQUARED)[0].lower

    assert jax.jit(lower)(1.0) == pytest.approx(result[0].lower)
    assert (
        js.from_dict(json.loads(json.dumps(result.to_dict()))) == result == pickle.loads(pickle.dumps(result))
    )


def test_the_plot_puts_the_most_useful_column_first(result):
    ax = js.plot.importance(result, top=2)
    best = np.argsort([-result[k].estimate for k in result])[:2]
    assert [label.get_text() for label in ax.get_yticklabels()] == list(map(str, best))
    np.testing.assert_allclose(ax.lines[0].get_xdata(), (result[best[0]].lower, result[best[0]].upper))


@pytest.mark.parametrize(
    ("inputs", "columns", "message"),
    [(X, ["age"], "no column 'age'"), (X, {"none": []}, "empty"), ((X, X), None, "one table")],
)
def test_bad_columns_are_refused(inputs, columns, message):
    with pytest.raises(ValueError, match=message):
        js.importance(js.Ridge(), inputs, Y, loss=SQUARED, columns=columns)
