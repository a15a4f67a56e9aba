"""A penalty for each column, against plain NumPy and scikit-learn refits."""

import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import classification, refit_table, regression
from sklearn import linear_model

import jaxstab as js
from jaxstab._contracts.learner import refits_of
from jaxstab.extend import RowSets

SQUARED = js.losses.Squared()
TALL, WIDE = (20, 4), (12, 30)
# Single rows, pairs and a larger set, padded with n by `sets_of`.
SETS = [[0], [7], [0, 1], [3, 11], [2, 5, 6, 9]]

pytestmark = pytest.mark.usefixtures("x64")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def penalties(columns, seed=0):
    return np.r_[0, 0, 10 ** np.random.default_rng(seed).uniform(-0.5, 1, columns - 2)]


def ridge(alpha, intercept=True):
    def predict(X, y, at, weights=None):
        design, at = (np.c_[rows, np.full(len(rows), float(intercept))] for rows in (X, at))
        roots = np.sqrt(np.ones(len(X)) if weights is None else weights)[:, None]
        system = np.r_[roots * design, np.diag(np.sqrt(np.r_[alpha, 0]))]
        return at @ np.linalg.lstsq(system, np.r_[roots[:, 0] * y, np.zeros(design.shape[1])])[0]

    return predict


def elastic_net(alpha, l1_ratio):
    """The free columns are projected out, the L2 term becomes rows, and the L1 term a scale."""

    def predict(X, y, at, weights):
        free, roots = alpha == 0, np.sqrt(weights)[:, None]
        base, data = roots * np.c_[X[:, free], np.ones(len(X))], roots * np.c_[X[:, ~free], y]
        explained = np.linalg.lstsq(base, data)[0]
        ridge_rows = np.c_[np.diag(np.sqrt((1 - l1_ratio) * alpha[~free])), 0 * alpha[~free]]
        rest = np.r_[data - base @ explained, ridge_rows]
        lasso = linear_model.Lasso(l1_ratio / len(rest), fit_intercept=False, tol=1e-14, max_iter=10**6)
        coef = lasso.fit(rest[:, :-1] / alpha[~free], rest[:, -1]).coef_ / alpha[~free]
        return at[:, ~free] @ coef + np.c_[at[:, free], np.ones(len(at))] @ (explained @ np.r_[-coef, 1])

    return predict


def sets_of(n):
    return RowSets(np.array([rows + [n] * (4 - len(rows)) for rows in SETS], np.int32), n, (1, 2, 4))


@jax.jit
def probe(learner, X, y, weights):
    """Without each set: the predictions on it and at new points, and the status."""
    refits, sets = refits_of(learner, X, y, {"weights": weights}), sets_of(len(X))
    points = refits.read_points(X[:3] + 1, sets.sizes)
    found = refits.without(sets, points)
    return found.held_out, found.at(points), found.status


def assert_equals_refits(learner, predict, X, y, weights, atol=1e-8):
    held_out, at_points, status = probe(learner, X, y, weights)
    assert not status.any()
    for k, rows in enumerate(SETS):
        kept = np.delete(np.arange(len(X)), rows)
        expected = predict(X[kept], y[kept], np.r_[X[rows], X[:3] + 1], weights[kept])
        np.testing.assert_allclose(np.r_[held_out[k, : len(rows)], at_points[k]], expected, atol=atol)


def row_weights(n):
    return np.random.default_rng(1).uniform(0.3, 3, n) * (np.arange(n) != 7)


@pytest.mark.parametrize(("shape", "intercept"), [(TALL, True), (WIDE, True), slow(WIDE, False)])
def test_ridges_pairs_equal_refits(shape, intercept):
    X, y = regression(*shape)
    for alpha in (penalties(shape[1]), penalties(shape[1]) + 0.1, 1e-4 * penalties(shape[1])):
        table = js.leave_two_out(js.Ridge(alpha, intercept), X, y)
        np.testing.assert_allclose(table, refit_table(ridge(alpha, intercept), X, y), atol=1e-8)


@pytest.mark.parametrize("shape", [slow(TALL), WIDE])
def test_ridges_weighted_sets_and_new_points_equal_refits(shape):
    alpha = penalties(shape[1])
    assert_equals_refits(js.Ridge(alpha), ridge(alpha), *regression(*shape), row_weights(shape[0]))


@pytest.mark.parametrize("shape", [slow(TALL), WIDE])
def test_the_lassos_refits_equal_scikit_learns(shape):
    for seed, l1_ratio in enumerate([1.0, 1.0, 0.5]):
        alpha, (X, y) = (
            penalties(shape[1], seed) + np.r_[0, 0, np.ones(shape[1] - 2)],
            regression(*shape, seed),
        )
        data = (X, y, row_weights(len(X)))
        assert_equals_refits(js.ElasticNet(alpha, l1_ratio), elastic_net(alpha, l1_ratio), *data, atol=1e-7)


def test_a_free_column_of_one_row_tells_its_refit_nothing():
    (X, y), alpha = regression(*WIDE), penalties(WIDE[1])
    X[:, 0] = np.arange(len(X)) == 0
    low, high = (probe(js.ElasticNet(alpha, 1.0), X, np.r_[y0, y[1:]], np.ones(len(X))) for y0 in (-9, 9))
    np.testing.assert_allclose(low[0][0, 0], high[0][0, 0], atol=1e-9)
    assert list(probe(js.Ridge(alpha), X, y, np.ones(len(X)))[2] != 0) == [0 in rows for rows in SETS]


def test_dependent_free_columns_change_no_prediction_and_too_many_are_flagged():
    (X, y), alpha = regression(*WIDE), penalties(WIDE[1])
    X[:, 0], X[:, 1] = np.arange(len(X)) % 2, 1 - np.arange(len(X)) % 2
    np.testing.assert_allclose(
        js.leave_two_out(js.Ridge(alpha), X, y), refit_table(ridge(alpha), X, y), atol=1e-8
    )
    for count in (11, 20):
        free = 1.0 * (np.arange(WIDE[1]) >= count)
        assert probe(js.Ridge(free), *regression(*WIDE), np.ones(len(X)))[2].all()


@pytest.mark.parametrize(("learner", "shape"), [slow(js.Ridge, TALL), (js.Ridge, WIDE), slow(js.Lasso, TALL)])
def test_gradients_equal_differences_also_at_zero(learner, shape):
    (X, y), alpha = regression(*shape), penalties(shape[1])
    step = 1e-6 * np.random.default_rng(0).uniform(size=len(alpha))
    risk = jax.jit(jax.value_and_grad(lambda a: js.leave_one_out(learner(a), X, y, loss=SQUARED).mean()))
    # One-sided, and small enough beside the others that a wide table's dual stays accurate.
    for moved in (step * (alpha > 0), step * (alpha == 0)):
        (value, slope), (near, _), (far, _) = (risk(alpha + k * 30 * moved) for k in range(3))
        np.testing.assert_allclose(slope @ (30 * moved), 2 * near - 1.5 * value - far / 2, rtol=1e-4)


@pytest.mark.slow
def test_a_classifier_by_folds_equals_real_refits():
    (X, y), alpha, folds = classification(*TALL), penalties(TALL[1]), np.arange(TALL[0]) % 10
    margins = np.empty(len(y))
    for own in np.eye(10, dtype=bool)[:, folds]:
        margins[own] = ridge(alpha)(X[~own], 2.0 * y[~own] - 1, X[own])
    result = js.assess(js.RidgeClassifier(alpha), X, y, loss=js.losses.Hinge(), folds=folds)
    np.testing.assert_allclose(result.estimate, np.maximum(1 - (2 * y - 1) * margins, 0).mean())


@functools.cache
def frame():
    X, y = regression(*TALL)
    return pd.DataFrame(X, columns=["age", "dose", "u", "v"]), y


def test_names_follow_the_columns():
    table, y = frame()
    expected = ridge([0, 3, 5, 5])(table.to_numpy(), y, table.to_numpy())
    for alpha in ({"dose": 3, "age": 0, ...: 5}, pd.Series({"v": 5, "u": 5, "dose": 3, "age": 0})):
        for X in (table, table.iloc[:, ::-1]):
            np.testing.assert_allclose(js.fit(js.Ridge(alpha), X, y).predict(table), expected, atol=1e-9)
    fitted = js.fit(js.Ridge({"age": 0}), table, y)
    assert repr(fitted.learner) == "Ridge(alpha={'age': 0.0, ...: 1.0}, intercept=True)"
    expected = ridge([0, 1, 1, 1])(table.to_numpy(), y, table.to_numpy())
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fitted)).predict(table), expected)
    # A learner that has seen one order of the columns reads the next afresh.
    np.testing.assert_allclose(js.fit(fitted.learner, table.iloc[:, ::-1], y).predict(table), expected)


def test_a_name_reaches_a_columns_indicators():
    table, y = frame()
    site = np.array(list("abc"))[np.arange(len(y)) % 3]
    table = table.assign(site=site)[["age", "site", "dose"]]
    pipeline = js.Pipeline(js.Impute(), js.OneHot(drop_first=True), js.Ridge({"site": 0, "dose": 2, ...: 9}))
    design = np.c_[table.age, table.dose, site == "b", site == "c"]
    expected = np.diag(refit_table(ridge([9, 2, 0, 0]), design, y))
    np.testing.assert_allclose(js.leave_one_out(pipeline, table, y), expected, atol=1e-9)


@pytest.mark.slow
def test_grids_vary_the_other_columns_or_whole_vectors():
    (table, y), sizes = frame(), [0.1, 30.0]
    vectors = np.outer(sizes, [0, 1, 1, 1])
    expected = [
        np.mean((np.diag(refit_table(ridge(each), table.to_numpy(), y)) - y) ** 2) for each in vectors
    ]
    for learner, grid in [(js.Ridge({"age": 0}), {"alpha.others": sizes}), (js.Ridge(), {"alpha": vectors})]:
        result = js.select(learner, table, y, loss=SQUARED, grid=grid)
        np.testing.assert_allclose(result.estimates, expected)
        assert js.from_dict(json.loads(json.dumps(result.to_dict()))).learner == result.learner
        np.testing.assert_allclose(js.fit(js.Tuned(learner, grid=grid), table, y).model.estimates, expected)


def test_tuning_leaves_a_zero_as_it_is():
    table, y = frame()
    tuned = js.tune(js.Ridge([0, 300, 300, 300]), table, y, loss=SQUARED)
    assert tuned.learner.alpha[0] == 0 and tuned.values[-1] < 0.9 * tuned.values[0]
    for parameters in (None, "alpha"):
        assert js.Tuned(js.Ridge({"age": 0}), parameters=parameters).parameters == ("alpha.others",)


def test_a_proof_takes_the_least_penalty():
    premises = js.bounds.Premises(x_norm=1, y_bound=1)

    def proved(alpha):
        return js.proved_constants(js.Ridge(alpha, False), n=50, loss=SQUARED, premises=premises)

    assert proved([9, 2, 5]).beta == proved({"age": 2, ...: 7}).beta == proved(2.0).beta
    for alpha in ([9, 0, 5], {"age": 0}):
        with pytest.raises(ValueError, match="a penalty on every column"):
            proved(alpha)
    assert not jax.jit(lambda alpha: proved(alpha).ok)(jnp.array([9.0, 0, 5]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: js.Lasso([1, -1]), "at least 0"),
        (lambda X, y: js.Ridge({"age": np.nan}), "at least 0"),
        (lambda X, y: js.fit(js.Ridge([1, 1]), X, y), "each of its 4 columns"),
        (lambda X, y: js.fit(js.KernelRidge([1, 1, 1, 1]), X, y), "must be one number"),
        (lambda X, y: js.fit(js.Ridge({"height": 0}), X, y), "no column 'height'"),
        (lambda X, y: js.Ridge({0: 0}).fit(X.to_numpy(), y), "reads the names"),
        (lambda X, y: js.Pipeline(js.PCA(2), js.Ridge({"age": 0})), "keep the columns"),
        (lambda X, y: js.select(js.Ridge({"age": 0, "u": 2}), X, y, loss=SQUARED), "list of learners"),
        (lambda X, y: js.Tuned(js.Ridge([0, 1, 1, 1]), grid={"alpha": [1, 2]}), "of every column"),
        (lambda X, y: js.Tuned(js.Ridge({"age": 0}), grid={"alpha": [1, 2]}), "'alpha.others'"),
        (lambda X, y: js.fit(js.Tuned(js.Ridge(), grid={"alpha": [{"age": 0}]}), X, y), "alpha.others"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(*frame())
