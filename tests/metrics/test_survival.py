"""Censored outcomes: Cox against statsmodels' refits, and Harrell's C against sums over all pairs."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import names, refit_table, regression
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.duration.hazard_regression import PHReg

import jaxstab as js

pytestmark = pytest.mark.usefixtures("x64")

N = 30
X, SIGNAL = regression(N, 3, seed=1)
# Whole numbers, so that events tie with each other and with censored times.
TIME = np.ceil(4 * np.exp(-SIGNAL / 2))
EVENT = np.random.default_rng(0).random(N) < 0.7
Y, BOTH = js.Survival(TIME, EVENT), np.c_[TIME, EVENT]
FOLDS = np.arange(N) % 10
COX = js.Cox(alpha=0.0)
KNOWN_FIRST = EVENT[:, None] & ((TIME[:, None] < TIME) | ((TIME[:, None] == TIME) & ~EVENT))


class FirstColumn(js.Learner):
    takes_survival = True

    def fit(self, X, y):
        return None

    def predict(self, model, x):
        return x[0]


def phreg(X, y, at):
    return (at - X.mean(axis=0)) @ PHReg(y[:, 0], X, status=y[:, 1], ties="efron").fit(tol=1e-12).params


def harrell(own, other, pairs=1.0):
    """From the risks [i, j] of row i and of row j, under the model that ranks them."""
    weights = KNOWN_FIRST * pairs
    return np.sum(weights * (1 + np.sign(own - other)) / 2) / weights.sum()


def by_folds(inputs, pairs):
    risks = np.zeros(N)
    for k in range(10):
        risks[k == FOLDS] = phreg(inputs[k != FOLDS], BOTH[k != FOLDS], inputs[k == FOLDS])
    return harrell(risks[:, None], risks, pairs)


@pytest.fixture(scope="module")
def table():
    return refit_table(phreg, X, BOTH)


@pytest.mark.slow
def test_coxs_refits_are_statsmodels(table):
    assert len(set(TIME[EVENT])) < EVENT.sum() / 2 and set(TIME[EVENT]) & set(TIME[~EVENT])
    np.testing.assert_allclose(js.leave_two_out(COX, X, Y), table, atol=1e-7)


def test_concordance_is_harrells_by_leave_pair_out(table):
    frame = pd.DataFrame({"time": TIME.astype(int), "event": EVENT})
    report = js.evaluate(COX, X, js.Survival(frame.time, frame.event))
    found = report["concordance"]
    assert report.names == ("concordance",) and report.ok
    assert found.lower < found.estimate == pytest.approx(harrell(table.T, table))
    np.testing.assert_allclose(report.predictions, np.diag(table), atol=1e-7)
    assert js.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_held_out_risks_do_not_depend_on_a_columns_origin(table):
    in_years = pd.DataFrame(X + np.array([2000, 0, 0]))
    np.testing.assert_allclose(js.evaluate(COX, in_years, Y).predictions, np.diag(table), atol=1e-7)


@pytest.mark.slow
def test_subgroups_pair_their_own_rows(table):
    site = np.arange(N) % 2
    report = js.evaluate(COX, X, Y, by=site)
    for k in (0, 1):
        expected = harrell(table.T, table, np.outer(site == k, site == k))
        assert report.by[k]["concordance"].estimate == pytest.approx(expected)


@pytest.mark.slow
def test_a_centre_left_out_is_ranked_by_the_model_of_the_others():
    site = np.arange(N) % 3
    found = js.evaluate(COX, X, Y, groups=site, by=site).by[0]["concordance"]
    risks = phreg(X[site != 0], BOTH[site != 0], X)
    assert found.estimate == pytest.approx(harrell(risks[:, None], risks, np.outer(site == 0, site == 0)))


def test_folds_pair_rows_within_them_with_groups_and_weights():
    groups, weights = np.arange(N) % 20, np.linspace(0.5, 2, N)
    y = js.Survival(pl.Series(TIME), EVENT.astype(int).tolist())
    found = js.evaluate(
        FirstColumn(), X, y, folds=FOLDS, groups=groups, weights=js.Weights(weights, fit=False)
    )
    shares = weights / np.bincount(groups)[groups]
    pairs = np.outer(shares, shares) * (FOLDS[:, None] == FOLDS) * (groups[:, None] != groups)
    assert found["concordance"].estimate == pytest.approx(harrell(X[:, :1], X[:, 0], pairs))


def efron(w, X, weights, alpha):
    """The weighted objective, one time after another, as in Therneau and Grambsch."""
    scores, total = X @ w, jnp.sum(alpha * w**2) / 2
    for time in np.unique(TIME[EVENT & (weights > 0)]):
        dead, hazards = EVENT & (weights > 0) & (time == TIME), weights * jnp.exp(scores)
        at_risk = hazards[time <= TIME].sum() - np.arange(dead.sum()) / dead.sum() * hazards[dead].sum()
        total += weights[dead].mean() * jnp.log(at_risk).sum() - weights[dead] @ scores[dead]
    return total


def test_a_weighted_fit_with_a_penalty_by_name_is_at_the_minimum():
    weights = np.linspace(0, 2, N)
    frame = pd.DataFrame(X + 1000, columns=["age", "dose", "sex"])
    fitted = js.fit(js.Cox({"age": 0, ...: 3}), frame, Y, weights=weights)
    coef, centred = fitted.model.coef, frame - np.average(frame, axis=0, weights=weights)
    gradient = jax.jit(jax.grad(lambda w: efron(w, X, weights, np.array([0.0, 3, 3]))))(coef)
    np.testing.assert_allclose(gradient, 0, atol=1e-8)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fitted)).predict(frame), centred @ coef)


@pytest.mark.slow
def test_a_likelihood_without_a_maximum_fails():
    assert names(js.fit(COX, np.c_[X[:, :2], -TIME], Y), fails=True) == {"not-converged"}


@pytest.mark.slow
def test_importance_takes_a_column_from_an_unpenalised_model():
    found = js.importance(COX, X, Y, metric="concordance", columns=[0], folds=FOLDS)
    expected = by_folds(X[:, 1:], FOLDS[:, None] == FOLDS)
    assert found.ok and found.estimate + found[0].estimate == pytest.approx(expected)


@pytest.mark.slow
def test_cox_keeps_the_contract_and_is_chosen_in_a_pipeline():
    js.check_learner(js.Cox(), X, Y).check()
    pipeline = js.Pipeline(js.Standardize(), js.Cox())
    options = {"metric": "concordance", "folds": 10}
    chosen = js.select(pipeline, X, Y, grid={"learner.alpha": [0.1, 100.0]}, **options)
    both = jax.jit(lambda y: js.compare(*chosen.candidates, X, y, **options).estimates)(Y)
    np.testing.assert_allclose(chosen.estimates, both)


def test_scikit_survivals_models_give_risks_in_the_order_of_their_own_score():
    models = pytest.importorskip("sksurv.linear_model")
    y = np.array(list(zip(EVENT, TIME, strict=True)), [("event", bool), ("time", float)])
    # This one predicts times, so its order is the other way round.
    search = GridSearchCV(make_pipeline(StandardScaler(), models.IPCRidge()), {}, cv=2)
    risks = js.fit(js.from_sklearn(search), X, Y).predict(X)
    assert harrell(risks[:, None], risks) == pytest.approx(search.fit(X, y).score(X, y))

    theirs = js.from_sklearn(models.CoxPHSurvivalAnalysis(ties="efron"), n_jobs=1)
    np.testing.assert_allclose(js.fit(theirs, X + 20, Y).predict(X + 20), phreg(X, BOTH, X), atol=1e-5)
    found = js.importance(theirs, X, Y, metric="concordance", columns=[0], folds=FOLDS)
    expected = [by_folds(inputs, FOLDS[:, None] == FOLDS) for inputs in (X, X[:, 1:])]
    np.testing.assert_allclose((found.estimate, found.estimate + found[0].estimate), expected)


@pytest.mark.parametrize("folds", [10, StratifiedKFold(10)], ids=["count", "splitter"])
def test_folds_get_their_share_of_the_events(folds):
    fold_of = js.evaluate(FirstColumn(), X, Y, folds=folds).pairs.fold_of
    assert np.ptp(np.bincount(fold_of, EVENT)) <= 1


def test_events_that_precede_no_time_do_not_count():
    y = js.Survival(np.minimum(np.arange(N), 20), (np.arange(N) >= 20) | (np.arange(N) < 2))
    assert "few-partners" in names(js.evaluate(FirstColumn(), X, y, folds=FOLDS), fails=True)


def test_a_traced_status_of_2_is_flagged():
    fitted = jax.jit(lambda event: js.fit(FirstColumn(), X, js.Survival(TIME, event)))(EVENT + 1)
    assert names(fitted, fails=True) == {"bad-outcome"}


SQUARED = {"loss": js.losses.Squared()}
REFUSED = {
    "assess": lambda: js.assess(COX, X, Y, **SQUARED),
    "own loss": lambda: js.stability(COX, X, Y, loss=lambda risk, y: risk * y.time),
    "certify": lambda: js.certify(COX, X, Y, loss=js.losses.Absolute(clip=1)),
    "compare": lambda: js.compare(COX, COX, X, Y, metric="r2"),
    "select": lambda: js.select([COX], X, Y, **SQUARED),
    "importance": lambda: js.importance(COX, X, Y, **SQUARED),
    "tune": lambda: js.tune(js.Cox(), X, Y, **SQUARED),
    "diagnose": lambda: js.diagnose(COX, X, Y, **SQUARED),
    "value_rows": lambda: js.value_rows(COX, X, Y, X, Y, **SQUARED),
    "predict_interval": lambda: js.predict_interval(COX, X, Y, X),
    "predict_set": lambda: js.predict_set(js.Logistic(), X, Y, X),
    "rmse": lambda: js.evaluate(COX, X, Y, metrics=["concordance", "rmse"]),
    "auc": lambda: js.evaluate(COX, X, Y, metrics=["roc_auc"]),
    "ridge": lambda: js.evaluate(js.Ridge(), X, Y),
    "baseline": lambda: js.fit(js.Baseline(), X, Y),
    "network": lambda: js.fit(js.Pipeline(js.Standardize(), js.MLP()), X, Y),
    "scikit-learn": lambda: js.fit(js.from_sklearn(LinearRegression()), X, Y),
    "Tuned": lambda: js.fit(js.Tuned(js.Cox()), X, Y),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_nothing_treats_a_censored_time_as_observed(call):
    with pytest.raises(ValueError, match=r'treat a censored time as observed.*metric="concordance"'):
        call()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (TIME, r"Pass y as js.Survival"),
        (js.Survival(EVENT, TIME), "time comes first"),
        (js.Survival(TIME, EVENT + 1), "status == 2"),
        (js.Survival(-TIME, EVENT), "negative time"),
        (js.Survival(TIME, np.where(EVENT, 1, np.nan)), "missing"),
        (js.Survival(np.r_[np.nan, TIME[1:]], EVENT), "NaN"),
        (js.Survival(TIME, 0 * EVENT), "no event"),
        (js.Survival(TIME, EVENT[1:]), "lengths differ"),
        (js.Survival(BOTH, EVENT), "two vectors"),
        (js.Survival("time", "event"), "not its name"),
        (js.Survival(pd.Series(TIME), pd.Series(EVENT)[::-1]), "different indexes"),
    ],
)
def test_bad_outcomes_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        js.fit(COX, X, y)
