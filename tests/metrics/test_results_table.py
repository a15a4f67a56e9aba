"""Subgroups, held-out predictions, average precision and net benefit, against real refits."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from reference import (
    classification,
    estimate_by_folds,
    fold_table,
    names,
    refit_table,
    regression,
    ridge_predictor,
)
from scipy import special, stats
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, PredefinedSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB

import jaxstab as js

N = 60
X, Y = classification(N, 3, seed=1)
ROWS = np.arange(N)
FOLDS = ROWS % 10
SITE = np.random.default_rng(0).permutation(np.repeat(["north", "south", "tiny"], [32, 24, 4]))
INDEX = pd.Index([f"p{k}" for k in ROWS], name="patient")
FRAME, LABELS = pd.DataFrame(X, INDEX), pd.Series(np.where(Y, "yes", "no"), INDEX)
# Its interval is the estimate ± t standard errors.
ERROR = js.metrics.OfMeans(lambda p, y: jnp.where(y, p - 1, p + 1) ** 2, lambda mean: mean, name="error")
METRICS = ["roc_auc", "accuracy", ERROR, "average_precision", js.metrics.NetBenefit([0.4, 0.5])]
RIDGE = ridge_predictor(1.0)


class Logits(js.RidgeClassifier):
    output = "logits"


def figures(interval):
    return np.array([interval.estimate, interval.lower, interval.upper])


def close(ours, theirs, tolerance=1e-9):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def variance_of(table):
    """Of the mean of a table's diagonal, where entry [i, j] is j's term without i too."""
    n, D = len(table), table - np.diag(table)
    cross = (D * D.T).sum() / (n * (n - 1))
    return np.diag(table).var(ddof=1) / n + max(cross, 0) + np.mean((D.sum(axis=1) / (n - 1)) ** 2)


def within(error, n):
    return np.array([0, -1, 1]) * stats.t.isf(0.025, n - 1) * error


def around_benefit(variance, n, odds):
    """Each limit's distance d solves d² = t²·(variance + that of two rows + d·gain/3n)."""
    square, gains = stats.t.isf(0.025, n - 1) ** 2, np.array([odds, 1])
    half = square * gains / (6 * n)
    return np.r_[0, [-1, 1] * (half + np.sqrt(half**2 + square * (variance + gains @ gains / n**2)))]


def auc_of(P, y, weights=None, paired=True):
    """`P[i, j]` is row j's score by the model that saw neither i nor j."""
    weights = np.ones(len(y)) if weights is None else weights
    pairs = np.outer(weights * (1 - y), weights * y) * paired
    return np.sum(pairs * (1 + np.sign(P - P.T)) / 2) / pairs.sum()


def average_precision_of(P, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    above = (P.T >= P - 1e-12) * weights[:, None]
    return np.average(y @ above / np.maximum(above.sum(axis=0), 1e-300), weights=weights * y)


def axes():
    return Figure().subplots()


@pytest.fixture(scope="module")
def report():
    return js.evaluate(Logits(), FRAME, LABELS, metrics=METRICS, by=pd.Series(SITE, INDEX))


@pytest.fixture(scope="module")
def pairs():
    return refit_table(RIDGE, X, 2.0 * Y - 1)


@pytest.mark.parametrize("site", ["all", "north", "south"])
def test_a_subgroup_is_a_sample_of_its_own(report, pairs, site):
    rows = ROWS if site == "all" else np.flatnonzero(site == SITE)
    part, P, y, n = report.by.get(site, report), pairs[np.ix_(rows, rows)], Y[rows], len(rows)
    assert part.ok
    close(part["roc_auc"].estimate, auc_of(P, y))
    close(part["average_precision"].estimate, average_precision_of(P, y))
    close(part["accuracy"].estimate, np.mean((np.diag(P) > 0) == y))
    errors = (P - 2 * y + 1) ** 2
    close(figures(part["error"]), np.diag(errors).mean() + within(variance_of(errors) ** 0.5, n), 1e-5)
    gain = np.where(y, 1, -2 / 3)
    benefits = (special.expit(P) > 0.4) * gain
    reach = around_benefit(variance_of(benefits), n, 2 / 3)
    close(figures(part["net_benefit@0.4"]), np.diag(benefits).mean() + reach, 1e-5)
    close(part.table["baseline"][:: 1 + len(part.by)][3:5], [y.mean(), gain.mean()])


def test_a_small_subgroup_says_so_and_the_rest_stands(report):
    tiny = report.by["tiny"]
    assert report.ok and not tiny.ok and tiny["accuracy"].ok
    assert names(tiny["error"], fails=True) == {"small-subgroup"}
    assert names(tiny["roc_auc"], fails=True) == {"few-partners"}
    assert "Net benefit at 0.5 in 'tiny'): The subgroup counts as fewer than 20" in " ".join(
        repr(report).split()
    )


def test_predictions_are_probabilities_under_the_users_index(report, pairs):
    chance = special.expit(np.diag(pairs))
    expected = pd.DataFrame({"no": 1 - chance, "yes": chance}, INDEX)
    pd.testing.assert_frame_equal(report.predictions, expected)
    pd.testing.assert_frame_equal(report.by["south"].predictions, expected[SITE == "south"])


def test_subgroups_in_tables_storage_and_plots(report):
    frame, north = report.to_pandas(), report.by["north"]
    assert frame.loc["accuracy", "subgroup"].tolist() == ["all", "north", "south", "tiny"]
    assert frame.loc["accuracy", "n"].tolist() == [60, 32, 24, 4]
    assert frame.loc["accuracy", "upper"].iloc[1] == north["accuracy"].upper
    assert (
        report.to_markdown().splitlines()[3].startswith(f"|  | north | 32 | {north['auc'].estimate:.3f} | [")
    )
    assert "32 rows in 'north'" in repr(north)
    for copy in (js.from_dict(json.loads(json.dumps(report.to_dict()))), pickle.loads(pickle.dumps(report))):
        assert copy == report and repr(copy) == repr(report)
        pd.testing.assert_frame_equal(copy.predictions, report.predictions)

    forest = js.plot.forest(report, metrics=["accuracy"], ax=axes())
    assert [each.get_text() for each in forest.get_yticklabels()][:2] == ["Accuracy", "north (n = 32)"]
    close(forest.lines[2].get_xdata(), figures(north["accuracy"])[1:])
    x, y = js.plot.roc(north, ax=axes()).lines[0].get_data()
    close(np.diff(x) @ y[:-1], north["roc_auc"].estimate)
    model, treat_all, treat_none = js.plot.decision(report, ax=axes()).lines
    close(model.get_data(), [[0.4, 0.5], [report[js.metrics.NetBenefit(t)].estimate for t in (0.4, 0.5)]])
    close([treat_all.get_ydata(), treat_none.get_ydata()], [[1 / 2 - 1 / 3, 0], [0, 0]])


def test_a_subgroup_named_all_is_told_from_the_whole():
    found = js.evaluate(Logits(), X, Y, metrics=METRICS, by=np.where(SITE == "north", "all", SITE))
    rows = found.to_pandas().loc["accuracy"]
    assert dict(zip(rows["subgroup"], rows["n"], strict=True)) == {
        "(all)": 60,
        "all": 32,
        "south": 24,
        "tiny": 4,
    }
    assert "| Accuracy | (all) | 60 |" in found.to_markdown()


@pytest.mark.slow
def test_a_subgroup_without_weight_fails_alone(pairs):
    weights = js.Weights(1.0 * (SITE != "tiny"), fit=False)
    found = js.evaluate(Logits(), X, Y, metrics=METRICS[:2], by=SITE, weights=weights)
    close(found.by["north"]["roc_auc"].estimate, auc_of(pairs, Y, 1.0 * (SITE == "north")))
    assert found.by["north"].ok and "small-subgroup" in names(found.by["tiny"]["accuracy"], fails=True)


def test_scikit_learn_by_folds_is_fitted_no_more_for_subgroups():
    fits = []

    class Counted(LogisticRegression):
        def fit(self, X, y):
            fits.append(len(X))
            return super().fit(X, y)

    def predict(X, y, at):
        return LogisticRegression().fit(X, y).predict_proba(at)[:, 1]

    learner = js.from_sklearn(Counted(), n_jobs=1)
    found = js.evaluate(learner, X, Y, metrics=METRICS[3:], folds=FOLDS, by=SITE)
    assert sum(size < N for size in fits) == 55
    table, rows = fold_table(predict, X, Y, FOLDS), SITE == "north"
    close(found.predictions[:, 1], table[FOLDS, ROWS])
    close(found["average_precision"].estimate, average_precision_of(table[FOLDS], Y))
    north = found.by["north"]
    close(north["average_precision"].estimate, average_precision_of(table[FOLDS], Y, 1.0 * rows))
    estimate, error = estimate_by_folds((table > 0.5) * (2.0 * Y - 1), FOLDS, 1.0 * rows)
    close(figures(north["net_benefit@0.5"]), estimate + around_benefit(error**2, 32, 1), 1e-5)


def test_each_centre_is_a_test_set_for_the_model_without_it():
    inputs, y = regression(N, 3)
    centres = ROWS % 3
    by = pd.Categorical(centres, [2, 0, 1], ordered=True)
    index = pd.period_range("2020-01", periods=N, freq="M")
    mean = js.metrics.OfMeans(lambda p, y: p - y, lambda mean: mean, name="bias")
    found = js.evaluate(js.Ridge(), inputs, pd.Series(y, index), metrics=[mean], groups=centres, by=by)
    assert list(found.by) == [2, 0, 1]
    for centre, part in found.by.items():
        own = centres == centre
        predicted = RIDGE(inputs[~own], y[~own], inputs[own])
        pd.testing.assert_series_equal(part.predictions, pd.Series(predicted, index[own], name="prediction"))
        errors = predicted - y[own]
        close(figures(part["bias"]), errors.mean() + within(stats.sem(errors), 20), 1e-5)
    assert "for the model fitted without it" in repr(found) and "20 rows in 2" in repr(found.by[2])


@pytest.mark.slow
def test_centres_have_their_own_auc_and_calibration():
    centres = ROWS % 3
    found = js.evaluate(js.from_sklearn(GaussianNB(), n_jobs=1), X, Y, groups=centres, by=centres)
    chances = cross_val_predict(GaussianNB(), X, Y, cv=PredefinedSplit(centres), method="predict_proba")[:, 1]
    for centre, part in found.by.items():
        y, p = Y[centres == centre], chances[centres == centre]
        close(part["roc_auc"].estimate, sk.roc_auc_score(y, p))
        close(part["brier_score"].estimate, sk.brier_score_loss(y, p))
        close(np.mean(special.expit(special.logit(p) + part["calibration_intercept"].estimate)), y.mean())
        assert part.labels[0] == "AUC"


@pytest.mark.slow
def test_subgroups_leave_the_whole_as_it_is_and_trace(report, x64):
    plain = js.evaluate(Logits(), X, Y, metrics=METRICS)
    close([figures(each) for each in report.intervals], [figures(each) for each in plain.intervals])
    traced = jax.jit(lambda X: js.evaluate(Logits(), X, Y, metrics=METRICS, by=SITE))(X)
    for ours, theirs in zip(traced.by["south"].intervals, report.by["south"].intervals, strict=True):
        close(figures(ours), figures(theirs), 1e-7)
    close(traced.predictions, report.predictions)


@pytest.mark.slow
def test_a_subgroups_intervals_are_those_of_a_learner_that_holds_the_other_rows(x64):
    inside = SITE == "north"

    class WithTheRest(Logits):
        def fit(self, own, y):
            return super().fit(
                jnp.concatenate([own, X[~inside]]), jnp.concatenate([y, Y[~inside].astype(y.dtype)])
            )

    asked = ["accuracy", "recall", "f1", "mcc", "brier_score", "calibration_slope", "calibration_intercept"]
    ours = js.evaluate(Logits(), X, Y, metrics=asked, by=SITE).by["north"]
    theirs = js.evaluate(WithTheRest(), X[inside], Y[inside], metrics=asked)
    close([figures(each) for each in ours.intervals], [figures(each) for each in theirs.intervals], 1e-7)


@pytest.mark.slow
def test_subgroups_that_cut_through_weighted_groups():
    groups, sides = ROWS // 3, np.array([0, 0, 1] * 10 + [0, 1, 1] * 10)
    weights = np.random.default_rng(1).uniform(0.8, 1.2, N)
    risk_weights = js.Weights(weights, fit=False)
    found = js.evaluate(Logits(), X, Y, metrics=METRICS, groups=groups, weights=risk_weights, by=sides)
    P = fold_table(RIDGE, X, 2.0 * Y - 1, groups)[groups]
    for side, part in found.by.items():
        shares = (sides == side) * weights / np.bincount(groups, sides == side)[groups]
        close(part["roc_auc"].estimate, auc_of(P, Y, shares, groups[:, None] != groups))
        close(part["average_precision"].estimate, average_precision_of(P, Y, shares))
        close(part["accuracy"].estimate, np.average((np.diag(P) > 0) == Y, weights=shares))
        assert part["average_precision"].ok and "20 groups, weighted" in repr(part)


@pytest.mark.slow
def test_many_subgroups_of_many_rows_are_near_all_their_pairs(monkeypatch):
    inputs, y = regression(400, 60)

    def run():
        found = js.evaluate(js.Ridge(), inputs, y, metrics=["concordance", "r2"], by=np.arange(400) % 20)
        return np.array([[figures(each) for each in part.intervals] for part in found.by.values()])

    band = run()
    monkeypatch.setattr("jaxstab.metrics._table._TRIPLES", 2**28)
    whole = run()
    close(band[..., 0], whole[..., 0])
    np.testing.assert_allclose(np.diff(band[..., 1:]), np.diff(whole[..., 1:]), rtol=0.15)
    held_out = js.leave_one_out(js.Ridge(), inputs, y)
    close(whole[19, 1, 0], 1 - np.mean((held_out - y)[19::20] ** 2) / y[19::20].var(ddof=1))


@pytest.mark.slow
def test_frequencies_repeat_the_subgroups_and_the_index():
    counts = 1 + ROWS % 2
    weights, copies = js.Weights(counts, "frequency"), np.repeat(ROWS, counts)
    ours = js.evaluate(Logits(), FRAME, LABELS, metrics=["brier"], by=SITE, weights=weights)
    theirs = js.evaluate(
        Logits(), FRAME.iloc[copies], LABELS.iloc[copies], metrics=["brier"], by=SITE[copies]
    )
    close(figures(ours.by["south"]["brier"]), figures(theirs.by["south"]["brier"]))
    pd.testing.assert_frame_equal(ours.predictions, theirs.predictions)


@pytest.mark.slow
def test_subgroups_of_censored_times_and_of_a_mean_with_a_variance():
    inputs, y = regression(N, 2)
    north = SITE == "north"
    found = js.evaluate(js.GaussianProcess(js.kernels.RBF()), inputs, y, by=SITE).by["north"]
    mean, variance = js.leave_one_out(js.GaussianProcess(js.kernels.RBF()), inputs, y)
    close(found.predictions, [mean[north], variance[north]])
    close(found["mae"].estimate, np.abs(mean - y)[north].mean())

    time, event = np.exp(-y), ROWS % 3 > 0
    found = js.evaluate(js.Cox(), inputs, js.Survival(time, event), groups=FOLDS % 3, by=FOLDS % 3)
    risk, own = found.predictions, FOLDS % 3 == 0
    known = (time[:, None] < time) & event[:, None] & np.outer(own, own)
    close(found.by[0]["concordance"].estimate, (risk[:, None] > risk)[known].mean())


@pytest.mark.slow
def test_an_infinite_loss_fails_only_its_subgroup():
    x = np.r_[np.arange(20.0), 100 + np.arange(20)]
    y = np.r_[np.arange(20) % 4 < 2, np.arange(20) == 9]
    found = js.evaluate(js.KNNClassifier(5), x, y, metrics=["log_loss"], by=x > 50)
    assert [bool(each.ok) for each in (found, *found.by.values())] == [False, True, False]


@pytest.mark.slow
def test_the_usual_table_has_calibration_and_votes_do_not_fail_it():
    assert js.evaluate(js.Logistic(), X, Y).names[-2:] == ("calibration_intercept", "calibration_slope")
    votes = js.evaluate(js.KNNClassifier(3), X, Y)
    assert votes.ok and np.isnan(votes["calibration_slope"].estimate) and "0 or 1" in " ".join(votes.advice)


@pytest.mark.slow
def test_predictions_stay_probabilities_when_the_learner_overrules_them():
    shifted = js.from_sklearn(FixedThresholdClassifier(GaussianNB(), threshold=0.1), n_jobs=1)
    expected = cross_val_predict(GaussianNB(), X, Y, cv=PredefinedSplit(FOLDS), method="predict_proba")
    for asked in (["accuracy"], ["accuracy", "brier"]):
        found = js.evaluate(shifted, X, Y, metrics=asked, folds=FOLDS, by=SITE)
        close(found.predictions, expected)
        close(
            found.by["north"]["accuracy"].estimate, np.mean(((expected[:, 1] >= 0.1) == Y)[SITE == "north"])
        )


@pytest.mark.slow
def test_average_precision_of_ties_of_many_classes_and_of_a_near_constant():
    close(js.evaluate(js.Baseline(), X, Y, metrics=["average_precision"]).intervals[0].estimate, Y.mean())
    inputs, three = classification(N, 3, classes=3)
    P = refit_table(RIDGE, inputs, 2 * np.eye(3)[three] - 1)
    found = js.evaluate(js.RidgeClassifier(), inputs, three, metrics=[sk.average_precision_score])
    close(
        found.intervals[0].estimate,
        np.mean([average_precision_of(P[..., c], 1 * (three == c)) for c in range(3)]),
    )
    # Leaving a row out moves the intercept by more than the scores differ.
    flat = js.evaluate(js.RidgeClassifier(1e6), X[:, 0] + 3 * Y, Y, metrics=["average_precision", "roc_auc"])
    assert names(flat["average_precision"], fails=True) == {"not-pooled"} and flat["roc_auc"].ok


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["average_precision", js.metrics.NetBenefit(0.4)])
def test_compare_and_select_take_them(report, metric):
    grid = {"alpha": [1.0, 30.0]}
    chosen = js.select(Logits(), X, Y, grid=grid, metric=metric)
    close(chosen.estimates[0], report[metric].estimate)
    close(js.compare(Logits(), Logits(30.0), X, Y, metric=metric).estimate, -np.diff(chosen.estimates)[0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: js.evaluate(Logits(), X, Y, by=X[:, 0]), "Cut it into a few subgroups"),
        (lambda: js.evaluate(Logits(), X, Y, by=SITE[1:]), "by has 59 entries"),
        (lambda: js.evaluate(Logits(), X, Y, by=np.c_[SITE, SITE]), "has 2 columns. Join them"),
        (lambda: js.evaluate(Logits(), FRAME, Y, by=FRAME[[0, 1]] > 0), "has 2 columns. Join them"),
        (lambda: js.evaluate(Logits(), FRAME, Y, by="site"), "label for each row"),
        (lambda: js.evaluate(Logits(), FRAME, Y, by=pd.Series(SITE, INDEX[::-1])), "different indexes"),
        (lambda: js.evaluate(Logits(), FRAME, Y, by=[None, *SITE[1:]]), "no usable label in row 'p0'"),
        (lambda: js.evaluate(Logits(), X, Y, metrics=["net_benefit"]), "needs its threshold"),
        (
            lambda: js.evaluate(js.SVM(), X, Y, metrics=[js.metrics.NetBenefit(0.2)]),
            "probabilities or logits",
        ),
        (lambda: js.evaluate(js.Ridge(), X, Y, metrics=["average_precision"]), "for a classifier"),
        (lambda: js.compare(Logits(), Logits(), X, Y, metric=METRICS[-1]), "many thresholds"),
        (lambda: js.metrics.NetBenefit(20), "between 0 and 1"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()
