"""Sampling and frequency weights, from the user's input to the interval."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import TOY_X, TOY_Y, Smoother, names, regression
from sklearn import linear_model, model_selection, neighbors, pipeline, preprocessing

import jaxstab as js
from benchmarks.coverage import weights as study

SQUARED = js.losses.Squared()
X, Y = regression(12, 3)
W = np.array([1, 2, 0, 0.5, 3, 1, 0, 4, 0.1, 1, 2, 1])
KEPT = W > 0
ROWS = [[row] for row in range(12)]
slow = pytest.mark.slow


def weighted_ridge(X, y, w, at, alpha=1.0):
    x_mean, y_mean = w @ X / w.sum(), w @ y / w.sum()
    A = X - x_mean
    coef = np.linalg.solve(A.T * w @ A + alpha * np.eye(X.shape[1]), A.T * w @ (y - y_mean))
    return (at - x_mean) @ coef + y_mean


def loss_table(members, w_in_fit, w=W, alpha=1.0):
    """Entry [i, j]: unit j's weighted mean loss without the units i and j, by real refits."""
    table = np.empty((len(members),) * 2)
    for i, j in np.ndindex(table.shape):
        kept, at = np.setdiff1d(np.arange(len(X)), [*members[i], *members[j]]), members[j]
        errors = weighted_ridge(X[kept], Y[kept], w_in_fit[kept], X[at], alpha) - Y[at]
        table[i, j] = np.average(errors**2, weights=w[at] if w[at].any() else None)
    return table


def assert_formulas(result, table, w):
    n, w, losses = len(w), w / w.mean(), np.diag(table)
    risk, D = np.mean(w * losses), w * (table - losses)
    cross, influence = np.sum(D * D.T) / (n * (n - 1)), D.sum(axis=1) / (n - 1)
    square = np.var(w * (losses - risk), ddof=1) / n + max(cross, 0) + np.mean(influence**2)
    found = (result.estimate, result.stability.cross, result.standard_error**2, result.stability.effective_n)
    np.testing.assert_allclose(found, (risk, cross, square, n**2 / np.sum(w**2)), rtol=1e-9)


@pytest.fixture(scope="module")
def weighted():
    return js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=W)


def test_worked_examples():
    held_out = js.leave_one_out(js.Ridge(), TOY_X, TOY_Y, weights=[1, 2, 1, 0.5, 3])
    np.testing.assert_allclose(held_out, [2.39130435, 1.84210526, 3.09543568, 3.3875969, 4.55813953])
    result = js.assess(js.Ridge(), TOY_X, TOY_Y, loss=SQUARED, weights=[1, 2, 1, 3, 1])
    np.testing.assert_allclose([result.estimate, result.standard_error**2], [2.115906, 0.682687], rtol=1e-6)
    counts = js.Weights([1, 2, 1, 3, 1], kind="frequency")
    result = js.assess(js.Ridge(), TOY_X, TOY_Y, loss=SQUARED, weights=counts)
    found = [result.estimate, result.stability.cross, result.standard_error**2]
    np.testing.assert_allclose(found, [1.315484, 0.221685, 0.358388], atol=1e-6)


def test_the_interval_follows_the_formulas_on_the_rows_of_positive_weight(weighted):
    assert_formulas(weighted, loss_table(ROWS, W)[KEPT][:, KEPT], W[KEPT])
    dropped = js.assess(js.Ridge(), X[KEPT], Y[KEPT], loss=SQUARED, weights=W[KEPT])
    np.testing.assert_allclose([weighted.lower, weighted.upper], [dropped.lower, dropped.upper], rtol=1e-9)
    assert "12 rows, weighted (effective size 7)" in repr(weighted)
    assert pickle.loads(pickle.dumps(weighted)) == js.from_dict(weighted.to_dict()) == weighted


def test_weights_may_leave_the_fit_alone():
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=js.Weights(W, fit=False))
    assert_formulas(result, loss_table(ROWS, np.ones(12)), W)


def test_a_group_weighs_the_mean_of_its_rows():
    members = [[0, 1, 2], [3, 4], [5], [6], [7, 8], [9, 10, 11]]
    groups, totals = (
        np.repeat(range(6), list(map(len, members))),
        np.array([W[m].sum() / max(1, np.count_nonzero(W[m])) for m in members]),
    )
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=W, groups=groups)
    assert_formulas(result, loss_table(members, W)[totals > 0][:, totals > 0], totals[totals > 0])


def test_a_weight_of_zero_within_a_group_is_a_dropped_row():
    groups, weights = np.arange(12) // 2, np.where(np.isin(np.arange(12), [1, 2, 7]), 0.0, 1.0)
    kept = weights > 0
    masked = js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=weights, groups=groups)
    dropped = js.assess(js.Ridge(), X[kept], Y[kept], loss=SQUARED, groups=groups[kept])
    np.testing.assert_allclose([masked.lower, masked.upper], [dropped.lower, dropped.upper], rtol=1e-9)


def test_equal_weights_give_the_unweighted_interval_for_the_zero_one_loss():
    plain, equal = (
        js.assess(js.RidgeClassifier(), X, Y > 0, loss=js.losses.ZeroOne(), weights=weights)
        for weights in (None, js.Weights(np.full(12, 7), fit=False))
    )
    np.testing.assert_allclose([equal.lower, equal.upper], [plain.lower, plain.upper], rtol=1e-12)


def test_weights_as_people_hold_them(weighted):
    frame = pd.DataFrame(X, index=list("abcdefghijkl"))
    for weights in (list(W), pd.Series(W, frame.index), pl.Series(W), W[:, None]):
        assert js.assess(js.Ridge(), frame, Y, loss=SQUARED, weights=weights).upper == weighted.upper
    with pytest.raises(ValueError, match="same index in a different order"):
        js.assess(js.Ridge(), frame, Y, loss=SQUARED, weights=pd.Series(W, frame.index)[::-1])
    with pytest.raises(ValueError, match="negative, missing or infinite in row 'c'"):
        js.assess(js.Ridge(), frame, Y, loss=SQUARED, weights=[1, 1, None, *W[3:]])


def test_frequencies_repeat_the_rows_of_any_table():
    counts = np.array([2, 0, 1, 1, 1, 0, 3, 1, 1, 1, 0, 1])
    rows, weights = np.repeat(np.arange(12), counts), js.Weights(counts, "frequency")
    expected = js.assess(js.Ridge(), X[rows], Y[rows], loss=SQUARED)
    for table in (X, X.tolist(), pd.DataFrame(X), pl.DataFrame(X)):
        found = js.assess(js.Ridge(), table, pl.Series(Y), loss=SQUARED, weights=weights)
        assert found.upper == expected.upper
        assert "duplicates" in names(expected) - names(found)
    with pytest.raises(ValueError, match="y holds NaN or a missing value in row 7"):
        js.assess(js.Ridge(), X, np.where(np.arange(12) == 7, np.nan, Y), loss=SQUARED, weights=weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": W - 0.05}, "negative, missing or infinite in rows 2, 6"),
        ({"weights": np.r_[np.inf, W[1:]]}, "infinite in row 0"),
        ({"weights": 0 * W}, "Every weight is 0"),
        ({"weights": W > 2.5}, "At least 3 rows need a weight above 0; 2 have"),
        ({"weights": W[1:]}, r"each of the 12 rows; got shape \(11,\)"),
        ({"weights": 1e200 * W}, "too large or too small for float64"),
        ({"weights": 1e-50 * W, "dtype": np.float32}, "too large or too small for float32"),
        ({"weights": js.Weights(W, "frequency")}, "no whole number in rows 3, 8"),
        ({"weights": js.Weights(1e7 * W, "frequency")}, "the limit is 10,000,000"),
        ({"weights": js.Weights([1] * 11, "frequency")}, "X has 12, weights has 11"),
        ({"weights": W, "premises": js.bounds.Premises(x_norm=9, y_bound=9)}, "without sampling weights"),
        ({"offset": np.r_[-np.inf, W[1:]]}, "offset is missing or infinite in row 0"),
        ({"offset": W}, "Ridge takes no offset"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        js.assess(js.Ridge(), X, Y, loss=SQUARED, **options)


def test_a_weight_that_dwarfs_the_others_gives_no_interval():
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=np.r_[1e3, W[1:]])
    assert names(result, fails=True) == {"few-effective-rows"}
    assert result.findings[0].rows == (0,)
    assert result.upper == np.inf


def test_what_cannot_use_weights_refuses_them():
    class Deaf(js.extend.Wrapper):
        learner: js.Learner

        def fit(self, X, y):
            return super().fit(X, y)

    for learner, remedy in [
        (Smoother(), "fit=False"),
        (js.KNNRegressor(), "fit=False"),
        (Deaf(js.Ridge()), "hand that on"),
    ]:
        with pytest.raises(ValueError, match=f"takes no weights.*{remedy}"):
            js.leave_one_out(learner, X, Y, weights=W)
    with pytest.raises(ValueError, match="no known bound"):
        js.certify(js.Ridge(), X, Y, loss=js.losses.Squared(clip=1), weights=W)
    with pytest.raises(ValueError, match="rows of equal weight"):
        js.stability_curves(js.Ridge(), X, Y, loss=SQUARED, weights=W)


def test_gradients_in_the_weights_and_flags_for_bad_ones_under_jit(weighted, x64):
    def assess(w):
        result = js.assess(js.Ridge(), X, Y, loss=SQUARED, weights=w)
        return result.upper, result

    step = 1e-6 * np.cos(np.arange(12)) * KEPT
    along = jax.jit(lambda w: jax.jvp(assess, (w,), (step,), has_aux=True))
    upper, slope, _ = along(W)
    np.testing.assert_allclose(upper, weighted.upper, rtol=1e-9)
    np.testing.assert_allclose(2 * slope, assess(W + step)[0] - assess(W - step)[0], rtol=1e-5)
    upper, _, result = along(W - 0.05)
    assert upper == np.inf
    assert (result.findings[0].name, result.findings[0].rows) == ("bad-weight", (2, 6))


def test_compare_and_diagnose_weigh_alike(weighted):
    result = js.compare(js.Ridge(), js.Ridge(30.0), X, Y, loss=SQUARED, weights=W)
    table = loss_table(ROWS, W) - loss_table(ROWS, W, alpha=30)
    assert_formulas(result, table[KEPT][:, KEPT], W[KEPT])
    np.testing.assert_allclose(result.estimates, [weighted.estimate, weighted.estimate - result.estimate])
    rows = js.diagnose(js.Ridge(), X, Y, loss=SQUARED, weights=W, top=1).rows
    assert rows.index[0] == np.argmax(np.abs(weighted.stability.influence))


@slow
def test_select_and_tune_minimise_the_weighted_estimate():
    y = Y + X.sum(axis=1)

    def assess(alpha, **options):
        return js.assess(js.Ridge(alpha), X, y, loss=SQUARED, weights=W, **options)

    chosen = js.select(js.Ridge(), X, y, loss=SQUARED, grid={"alpha": [1, 30]}, weights=W)
    uppers = [assess(alpha, delta=float(chosen.candidate_delta)).upper for alpha in (1.0, 30.0)]
    np.testing.assert_allclose(chosen.uppers, uppers, rtol=1e-9)
    best = js.tune(js.Ridge(), X, y, loss=SQUARED, weights=W)
    assert best.estimate < min(assess(best.learner.alpha * factor).estimate for factor in (0.9, 1.1))
    tuned = js.fit(js.Tuned(js.Ridge()), X, y, weights=W)
    np.testing.assert_allclose(tuned.predict(X), weighted_ridge(X, y, W, X, best.learner.alpha), rtol=1e-4)


@slow
def test_sampled_pairs_estimate_the_weighted_moments():
    (X, y), w = regression(300, 40), np.random.default_rng(0).exponential(size=300) * (np.arange(300) % 4 > 0)
    whole, sampled = (js.assess(js.Ridge(), X, y, loss=SQUARED, weights=w, pairs=p) for p in ("all", 15_000))
    assert abs(sampled.stability.cross - whole.stability.cross) < 3 * sampled.stability.cross_error
    np.testing.assert_allclose(sampled.standard_error, whole.standard_error, rtol=0.03)


def test_scikit_learn_gets_sample_weight(weighted):
    found = js.assess(js.from_sklearn(linear_model.Ridge()), X, Y, loss=SQUARED, weights=W)
    np.testing.assert_allclose([found.lower, found.upper], [weighted.lower, weighted.upper], rtol=1e-9)
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge())
    scaled = X / np.sqrt(np.cov(X.T, aweights=W, ddof=0).diagonal())
    for cv in (2, model_selection.GroupKFold(2)):
        search = js.from_sklearn(model_selection.GridSearchCV(steps, {"ridge__alpha": [1]}, cv=cv))
        fitted = js.fit(search, X, Y, weights=W, groups=np.arange(12) // 3)
        np.testing.assert_allclose(fitted.predict(X), weighted_ridge(scaled, Y, W, scaled), rtol=1e-9)
    with pytest.raises(ValueError, match="KNeighborsRegressor takes no sample_weight"):
        js.fit(js.from_sklearn(neighbors.KNeighborsRegressor()), X, Y, weights=W)


class Level(js.Learner):
    """Its fast path knows nothing of weights or offsets, so it must be passed over."""

    fit_metadata = ("weights", "offset")

    def fit(self, X, y, weights=None, offset=0.0):
        return jnp.average(y - offset, weights=weights)

    def predict(self, level, x, offset=0.0):
        return level + offset

    def refits(self, X, y):
        raise AssertionError


class HostLevel(js.extend.HostLearner):
    fit_metadata = ("weights", "offset")

    def fit(self, X, y, weights, offset):
        return np.average(y - offset, weights=weights)

    def predict(self, level, X, offset):
        return level + offset


@pytest.mark.parametrize("learner", [Level(), HostLevel()])
def test_a_learner_of_ones_own_takes_weights_and_an_offset(learner):
    offset = X[:, 0]
    expected = (W @ (Y - offset) - W * (Y - offset)) / (W.sum() - W) + offset
    np.testing.assert_allclose(js.leave_one_out(learner, X, Y, weights=W, offset=offset), expected)
    fitted, level = js.fit(learner, X, Y, weights=W, offset=offset), np.average(Y - offset, weights=W)
    np.testing.assert_allclose(fitted.predict(X, offset=Y), level + Y)
    np.testing.assert_allclose(fitted.predict(X, offset=0), level)
    with pytest.raises(ValueError, match="was fitted with an offset"):
        fitted.predict(X)


@slow
def test_poisson_with_exposures_in_every_workflow():
    counts, offset, loss = [2, 3, 9, 4, 20, 11], np.log([1, 1, 3, 1, 4, 2]), js.losses.PoissonDeviance()
    for workflow in (js.assess, js.stability_curves):
        result = workflow(js.Poisson(0), range(6), counts, loss=loss, offset=offset)
        np.testing.assert_allclose(result.estimate, 0.0882735728, rtol=1e-8)
    fitted = js.fit(js.Poisson(0), range(6), counts, offset=offset)
    np.testing.assert_allclose(fitted.predict(range(6), offset=offset).sum(), sum(counts))
    steps = js.Pipeline(js.Standardize(), js.Poisson(0))
    np.testing.assert_allclose(
        js.leave_one_out(steps, range(6), counts, loss=loss, offset=offset).mean(), 0.0882735728
    )


@slow
def test_a_certificate_with_an_offset_is_that_of_the_shifted_targets():
    (X, y), loss = regression(400, 1), js.losses.Absolute(clip=3)
    found, expected = (
        js.certify(Level(), X, y + 9 * X[:, 0], loss=loss, offset=9 * X[:, 0], key=0),
        js.certify(Level(), X, y, loss=loss, key=0),
    )
    np.testing.assert_allclose([found.lower, found.upper], [expected.lower, expected.upper])
    np.testing.assert_allclose(found.model.predict(X, offset=0), expected.model.predict(X))


def test_check_learner_finds_a_shortcut_that_ignores_the_weights():
    class Careless(Level):
        def fit_weighted(self, X, y, weights, offset=0.0):
            return jnp.mean(y - offset, where=weights > 0)

        def refits(self, X, y, weights=None, offset=None):
            return Unweighted(self, X, y)

    class Unweighted(js.Refits):
        def fitted(self):
            return jnp.full_like(self.y, jnp.mean(self.y))

    for weights, outcome in [(np.ones(12), "passed"), (W, "failed")]:
        report = js.check_learner(Careless(), X, Y, weights=weights, offset=0 * W)
        assert report["fit_weighted"] == report["fast_path"] == outcome, report


@slow
def test_the_interval_covers_a_known_weighted_risk():
    scores = study.STUDY.run(study.Problem(js.Ridge(), 100, 60, study.STRONG), repeats=300)["methods"]
    assert scores["usual"]["coverage"] < 0.75
    assert scores["default"]["coverage"] > 0.9
    assert scores["default"]["width"] < 1.25
