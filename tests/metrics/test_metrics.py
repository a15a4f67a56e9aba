"""`evaluate` against worked examples, and against its formulas written out on a table of real refits."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn import metrics as sk
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB

import jaxstab as js
from jaxstab.metrics import _table as band

R = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])
B = np.array([0.0, 1, 2, 4, 5, 7, 8, 11]), np.array([0, 0, 1, 0, 1, 0, 1, 1])
RNG, N = np.random.default_rng(0), 24
X = RNG.standard_normal((N, 2))
Y = (X[:, 0] + RNG.standard_normal(N) > 0.3).astype(int)
THREE = np.digitize(X[:, 0] + 0.5 * RNG.standard_normal(N), [-0.4, 0.4])
WEIGHTS = RNG.uniform(0.5, 2, N)
GROUPS = np.repeat(np.arange(9), [1, 1, 1, 1, 2, 2, 2, 2, 12])
LEARNER, SOME = js.RidgeClassifier(), ["roc_auc", "recall", "accuracy"]
ILL = np.arange(40) < 12
SCORE = np.random.default_rng(8).normal(size=40) + 1.5 * ILL


class Logits(js.RidgeClassifier):
    output = "logits"

    def predict(self, model, x):
        return 2 * super().predict(model, x)


def figures(interval):
    return [interval.estimate, interval.lower, interval.upper]


def close(ours, theirs, tolerance=1e-6):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def ridge_without(X, targets, left_out, weights=None):
    kept = ~np.isin(np.arange(len(X)), left_out)
    design, w = np.c_[X, np.ones(len(X))], kept * (1 if weights is None else weights)
    gram = design.T * w @ design + np.diag([1.0] * X.shape[1] + [0])
    return design @ np.linalg.solve(gram, design.T * w @ targets)


def pair_table(targets, X=X, standardised=False):
    def score(i, j):
        scores = ridge_without(X, targets, [i, j])
        return (stats.zscore(scores) if standardised else scores)[j]

    return np.array([[score(i, j) for j in range(len(X))] for i in range(len(X))])


def ranking_terms(P, y):
    """From standardised scores: the AUC, each row's term, the changes D and the shifts c."""
    N = len(y)
    moved = P - np.nanmedian(np.where(np.eye(N), np.nan, P), axis=0)
    order, lead = np.sign(y[:, None] - y[None]), P.T - P
    partners, H = np.abs(order), order * lead > 0
    scale, estimate = 2 * N / partners.sum(), (H * partners).sum() / partners.sum()
    after = order * (lead + moved[:, :, None] - moved[:, None]) > 0
    others = 1 - np.eye(N)
    E = scale * ((1.0 * after - H) * partners * others[:, None]).sum(axis=2) * others
    c = E.sum(axis=1) / (2 * N)
    D = (E - scale * partners.sum(axis=1) * c[:, None]) * others
    return np.array(estimate), scale * ((H - estimate) * partners).sum(axis=1), D, c


def ranking_variance(terms, D, c):
    N = len(terms)
    return terms.var(ddof=1) / N + max((D * D.T).sum() / (N * (N - 1)), 0) + np.mean(c**2)


def ranking_limits(estimate, terms, D, c, trials):
    N, variance = len(terms), ranking_variance(terms, D, c)
    k = stats.t.isf(0.025, trials - 1) ** 2 * (variance + 1 / (2 * N * trials))
    k /= estimate * (1 - estimate) + 1 / N
    half = np.sqrt(k * estimate * (1 - estimate) + k**2 / 4)
    return [estimate, (estimate + k / 2 - half) / (1 + k), (estimate + k / 2 + half) / (1 + k)]


@pytest.fixture(scope="module")
def report():
    return js.evaluate(LEARNER, X, Y, metrics=SOME)


def test_regression_examples():
    ratio = js.metrics.OfMeans(lambda p, y: ((p - y) ** 2, y), lambda error, mean: error / mean, name="ratio")
    found = js.evaluate(js.Ridge(), *R, metrics=["rmse", "r2", "skill", js.losses.Absolute(), ratio])
    close(figures(found["rmse"]), [1.302580, 0.496896, 3.414630])
    close(figures(found["r2"]), [0.321314, -4.398409, 0.919822])
    close(figures(found["skill"]), [0.457051, -2.308742, 0.916320])
    close(figures(found["mae"]), figures(js.assess(js.Ridge(), *R, loss=js.losses.Absolute())), 1e-12)
    close(found.baselines[:4], [np.std(R[1]), 0, 0, 1.2])

    errors = (
        np.array([ridge_without(R[0][:, None], R[1], [i, j])[j] for i, j in np.ndindex(5, 5)]).reshape(5, 5)
        - R[1]
    ) ** 2
    own, D = np.diag(errors), (errors - np.diag(errors)) / 3
    variance = np.var(own / 3 - R[1] * own.mean() / 9, ddof=1) / 5
    variance += max((D * D.T).sum() / 20, 0) + np.mean((D.sum(axis=1) / 4) ** 2)
    close(
        figures(found["ratio"]),
        own.mean() / 3 + np.array([0, -1, 1]) * stats.t.isf(0.025, 4) * variance**0.5,
        1e-4,
    )


def test_confusion_examples():
    y, names = (
        np.isin(np.arange(16), [1, 6, 8, 10, 12, 14, 15]),
        ["recall", "ppv", "f1", "balanced_accuracy", "mcc"],
    )
    found = js.evaluate(LEARNER, np.arange(16), y, metrics=[*names, "specificity", "npv"])
    expected = [
        [3 / 7, 0.086335, 0.827033],
        [1 / 2, 0.093576, 0.906424],
        [6 / 13, 0.052110, 0.822284],
        [0.547619, 0.198372, 0.882436],
        [0.097590, -0.612018, 0.776140],
    ]
    close([figures(found[name]) for name in names], expected)
    close([found["specificity"].estimate, found["npv"].estimate], [6 / 9, 6 / 10])


def test_ranking_and_calibration_examples():
    found = js.evaluate(Logits(), *B, metrics=["roc_auc", "calibration_intercept", "calibration_slope"])
    terms = ranking_terms(pair_table(2.0 * B[1] - 1, B[0][:, None], standardised=True), B[1])
    close(figures(found["roc_auc"]), [13 / 16, *ranking_limits(*terms, 4)[1:]])
    close(figures(found["calibration_intercept"]), [0.012285, -2.531472, 2.556041])
    close(figures(found["calibration_slope"]), [0.924996, -1.560414, 3.410405])
    curve = js.plot.calibration(found, bins=2, ax=Figure().subplots()).lines[0]
    held_out = np.array([ridge_without(B[0][:, None], 2 * B[1] - 1, [j])[j] for j in range(8)])
    close(curve.get_ydata(), B[1][np.argsort(held_out)].reshape(2, 4).mean(axis=1))
    apart = js.evaluate(Logits(), B[0] + 50 * B[1], B[1], metrics=found.names)["calibration_slope"]
    assert np.isnan(apart.estimate) and apart.upper == np.inf and "separate" in apart.advice[0]

    against = js.compare(LEARNER, js.Baseline(), *B, metric="roc_auc")
    error = np.sqrt(ranking_variance(*terms[1:]) + 2 / (4 * 8**2))
    close(figures(against), 0.3125 + np.array([0, -1, 1]) * stats.t.isf(0.025, 3) * error, 1e-4)
    close(against.estimates, [13 / 16, 0.5])
    close(against.p_value, stats.t.sf(0.3125 / error, 3), 1e-4)
    assert "higher AUC" in repr(against)


def test_auc_equals_real_refits_and_accuracy_equals_assess(report):
    terms = ranking_terms(pair_table(2.0 * Y - 1, standardised=True), Y)
    close(figures(report["roc_auc"]), ranking_limits(*terms, min(np.bincount(Y))))
    error = js.assess(LEARNER, X, Y, loss=js.losses.ZeroOne())
    close(figures(report["accuracy"]), [1 - error.estimate, 1 - error.upper, 1 - error.lower], 1e-12)
    right = 1.0 * ((pair_table(2.0 * Y - 1) > 0) == Y)
    D, ones = right - np.diag(right), Y.sum()
    close(report.balance_bias[1], (Y @ D @ Y / (ones - 1) - D.sum(axis=0) @ Y / (N - 1)) / ones)


def test_many_classes_are_macro_averages():
    scorers = [sk.balanced_accuracy_score, sk.matthews_corrcoef, sk.accuracy_score]
    found = js.evaluate(LEARNER, X, THREE, metrics=["roc_auc_ovr", "f1", "precision", *scorers])
    targets = 2.0 * np.eye(3)[THREE] - 1
    P, called = pair_table(targets, standardised=True), np.diagonal(pair_table(targets)).argmax(axis=0)
    for scorer in scorers:
        close(found[scorer].estimate, scorer(THREE, called))
    macro = sk.precision_recall_fscore_support(THREE, called, average="macro")
    close([found["precision"].estimate, found["f1"].estimate], [macro[0], macro[2]])
    each = [ranking_terms(P[..., c], 1 * (c == THREE)) for c in range(3)]
    terms = [np.mean(parts, axis=0) for parts in zip(*each, strict=True)]
    close(figures(found["roc_auc"]), ranking_limits(*terms, 9 / np.sum(1 / np.bincount(THREE))))
    assert "F1 (macro)" in repr(found) and len(js.plot.roc(found, ax=Figure().subplots()).lines) == 4


def test_the_positive_class_and_the_threshold(report):
    labels = pd.Series(np.where(Y, "ill", "well"))
    close(
        figures(js.evaluate(LEARNER, X, labels, metrics=SOME[1:], positive="ill")["recall"]),
        figures(report["recall"]),
    )
    found = js.evaluate(LEARNER, X, labels, metrics=SOME[1:], positive="ill", threshold=-0.4)
    close(found["sensitivity"].estimate, sk.recall_score(Y, js.leave_one_out(LEARNER, X, Y) > -0.4))
    assert "positive is 'ill' above -0.4" in repr(found)
    never = js.evaluate(
        LEARNER, X, labels, metrics={"a": "precision", "b": "accuracy"}, positive="ill", threshold=9
    )
    assert (
        np.isnan(never["a"].estimate)
        and figures(never["a"])[1:] == [0, 1]
        and "Advice (Precision)" in repr(never)
    )


def test_groups_and_weights_equal_real_refits():
    found = js.evaluate(LEARNER, X, Y, metrics=SOME, groups=GROUPS, weights=WEIGHTS)
    share = WEIGHTS / np.bincount(GROUPS)[GROUPS]

    def without(*left_out):
        return ridge_without(X, 2.0 * Y - 1, np.flatnonzero(np.isin(GROUPS, left_out)), WEIGHTS)

    pairs = [(j, k) for j, k in np.ndindex(N, N) if Y[j] > Y[k] and GROUPS[j] != GROUPS[k]]
    won = [np.subtract(*without(GROUPS[j], GROUPS[k])[[j, k]]) > 0 for j, k in pairs]
    close(found["roc_auc"].estimate, np.average(won, weights=[share[j] * share[k] for j, k in pairs]))
    called = [without(GROUPS[j])[j] > 0 for j in range(N)]
    close(found["recall"].estimate, sk.recall_score(Y, called, sample_weight=share))
    error = js.assess(LEARNER, X, Y, loss=js.losses.ZeroOne(), groups=GROUPS, weights=WEIGHTS)
    close(figures(found["accuracy"]), [1 - error.estimate, 1 - error.upper, 1 - error.lower], 1e-12)


def test_equal_weights_are_no_weights_and_rows_of_weight_zero_are_absent():
    names = ["precision", "f1", "f1_macro", "mcc", "calibration_slope", "calibration_intercept", "skill"]

    def limits(X, y, weights=None):
        found = js.evaluate(Logits(), X, y, metrics=[*SOME, *names], weights=weights)
        return [figures(each) for each in found.intervals]

    plain, padded = limits(X, Y), (np.r_[X, X[:3] + 1], np.r_[Y, 1, 0, 1])
    close(limits(*padded, np.r_[np.ones(N), 0, 0, 0]), plain, 1e-9)
    close(limits(*padded, np.r_[1 + 1e-5 * WEIGHTS, 0, 0, 0]), plain, 1e-4)


CENTRES = [154, 89, 84, 66, 64, 62, 57, 45, 40, 37, 36, 36, 34, 33, 31, 23, 19, 18, 14, 12, 11, 10, 7, 7, 5]


@pytest.mark.parametrize(
    ("sizes", "others"),
    [
        ([70, 9, 5, 2, 1, 1], []),
        pytest.param([*CENTRES, 4, 1, 1], ["r2"], marks=pytest.mark.slow),
        pytest.param([70, 9, 5, 2, 1, 1], ["concordance"], marks=pytest.mark.slow),
    ],
)
def test_groups_of_very_unequal_size(sizes, others):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x, y = np.random.default_rng(2).standard_normal((2, len(groups)))
    found = js.evaluate(js.Ridge(), x, y, metrics=["mse", *others], groups=groups)
    held_out = [ridge_without(x[:, None], y, np.flatnonzero(groups == g))[j] for j, g in enumerate(groups)]
    close(found["mse"].estimate, np.average((held_out - y) ** 2, weights=1 / np.bincount(groups)[groups]))
    assert found.ok


class Stretched(js.RidgeClassifier):
    """Ridge's ranking, with an origin and a unit that jump from one refit to the next."""

    def fit(self, X, y):
        return super().fit(X, y), jnp.sin(100 * jnp.sum(X))

    def predict(self, model, x):
        return jnp.exp(3 * model[1]) * super().predict(model[0], x) + 50 * model[1]

    def converged(self, model):
        return True


def test_the_origin_and_unit_of_each_refits_scores_do_not_matter(report):
    close(figures(js.evaluate(Stretched(), X, Y, metrics=["auc"])["auc"]), figures(report["auc"]))


def test_a_heavy_penalty_leaves_a_ranking_and_its_interval():
    light, heavy = js.Logistic(1.0), js.Logistic(1e6)
    found = [figures(js.evaluate(each, SCORE, ILL, metrics=["auc"])["auc"]) for each in (light, heavy)]
    close(found, [[0.747, 0.537, 0.883]] * 2, 5e-4)
    close(*found, 1e-12)
    # No pair is ranked differently, so only the allowance for rows that the sample lacks remains.
    reach = stats.t.isf(0.025, 11) * np.sqrt(2 / (4 * 40**2))
    close(figures(js.compare(light, heavy, SCORE, ILL, metric="auc")), [0, -reach, reach], 1e-5)


@pytest.mark.parametrize("learner", [js.Logistic(1.0), LEARNER])
def test_scores_in_small_units_do_not_tie(learner):
    for unit in (1e-5, 3e-6):
        found = js.evaluate(learner, unit * SCORE, ILL, metrics=["auc"])
        close(figures(found["auc"]), [0.747, 0.537, 0.883], 5e-4)
        assert not found.findings


def test_a_ranking_that_rounding_decides_fails_or_runs_again():
    def auc(unit):
        return js.evaluate(LEARNER, unit * SCORE, ILL, metrics=["auc"], dtype=np.float32)["auc"]

    close(auc(1).estimate, 251 / 336)
    for unit in (3e-4, 1e-6):
        assert [finding.name for finding in auc(unit).findings if finding.fails] == ["precision"]
        again = js.evaluate(LEARNER, np.float32(unit * SCORE), ILL, metrics=["auc"])
        close(again["auc"].estimate, 251 / 336)


def test_a_ranking_of_groups_says_what_it_pairs():
    y = np.isin(np.arange(N), [0, 4, 12])
    text = " ".join(repr(js.evaluate(LEARNER, X, y, metrics=["auc"], groups=GROUPS)).split())
    assert "AUC on pairs from different groups" in text and "a small group weighs as much" in text
    assert "rare classes" not in text
    by_size = js.Weights(np.bincount(GROUPS)[GROUPS], fit=False)
    assert js.evaluate(LEARNER, X, y, metrics=["auc"], groups=GROUPS, weights=by_size).ok


@pytest.mark.parametrize("learner", [Logits(), js.KNNClassifier(5), js.from_sklearn(GaussianNB(), n_jobs=1)])
def test_net_benefit_cuts_at_the_threshold(learner):
    def terms(margin, y):
        return (margin > 0) & (y == 1), (margin > 0) & (y == 0)

    benefit = js.metrics.OfMeans(terms, lambda tp, fp: tp - fp / 4)
    found = js.evaluate(learner, *B, metrics=[benefit], positive=0, threshold=0.2)
    outputs = js.leave_one_out(learner, *B)
    called = (special.expit(-outputs) if learner.output == "logits" else outputs[:, 0]) > 0.2
    close(found["custom"].estimate, np.mean(called * np.where(B[1] == 0, 1, -1 / 4)))


@pytest.mark.parametrize("y", [np.c_[R[1], R[1] > 2], (R[1], R[1] > 2)])
def test_concordance_refuses_censored_outcomes(y):
    with pytest.raises(ValueError, match=r"censored outcomes as js.Survival") as raised:
        js.evaluate(js.Ridge(), R[0], y, metrics=["concordance"])
    assert "one column of it would give a wrong number" in str(raised.value)


def test_a_band_or_a_sample_of_pairs_is_near_all_of_them(monkeypatch):
    rng = np.random.default_rng(1)
    wide = rng.standard_normal((150, 40))
    y = wide[:, 0] + rng.standard_normal(150)

    def run(**options):
        found = js.evaluate(js.Ridge(), wide, y, metrics=["concordance", "r2"], **options)
        return np.array([[i.estimate, i.upper - i.lower] for i in found.intervals])

    whole, sampled = run(), run(pairs=150 * 24)
    monkeypatch.setattr(band, "_TRIPLES", 1)
    narrow = run(tile=64)
    close(narrow[:, 0], whole[:, 0], 1e-12)
    np.testing.assert_allclose(narrow[:, 1], whole[:, 1], rtol=0.1)
    close(sampled[:, 0], whole[:, 0], 0.015)
    np.testing.assert_allclose(sampled[:, 1], whole[:, 1], rtol=0.15)


def test_scikit_learn_is_fitted_once_a_pair_and_keeps_its_own_calls(report):
    fits = []

    class Counted(RidgeClassifier):
        def fit(self, X, y):
            fits.append(len(X))
            return super().fit(X, y)

    theirs = js.evaluate(js.from_sklearn(Counted(), n_jobs=1), X, Y, metrics=SOME)
    close([figures(i) for i in theirs.intervals], [figures(i) for i in report.intervals])
    assert fits.count(N - 2) == N * (N - 1) // 2

    shifted = js.from_sklearn(FixedThresholdClassifier(GaussianNB(), threshold=0.1), n_jobs=1)
    found = js.evaluate(shifted, *B, metrics=["roc_auc", "accuracy"])
    plain = js.from_sklearn(GaussianNB(), n_jobs=1)
    assert found["roc_auc"] == js.evaluate(plain, *B, metrics=["roc_auc"])["roc_auc"]
    close(found["accuracy"].estimate, sk.accuracy_score(B[1], js.leave_one_out(plain, *B)[:, 1] >= 0.1))


def test_jit_and_vmap(report, x64):
    both = jax.jit(jax.vmap(lambda y: js.evaluate(LEARNER, X, y, metrics=SOME, classes=2)))(
        np.stack([Y, 0 * Y])
    )
    close([np.array(figures(i))[:, 0] for i in both.intervals], [figures(i) for i in report.intervals])
    assert both.ok.tolist() == [True, False] and both["accuracy"].ok.all()


def test_two_losses_of_one_kind_may_be_traced(x64):
    def estimates(delta):
        losses = {"narrow": js.losses.Huber(delta), "wide": js.losses.Huber(2 * delta)}
        return [each.estimate for each in js.evaluate(js.Ridge(), *R, metrics=losses).intervals]

    errors = js.leave_one_out(js.Ridge(), *R) - R[1]
    close(jax.jit(estimates)(0.5), [special.huber(delta, errors).mean() for delta in (0.5, 1)])


def test_select_by_a_metric(report):
    alphas = [1e3, 1.0, 30.0]
    chosen = js.select(LEARNER, X, Y, metric="recall", grid={"alpha": alphas})
    alone = [
        js.evaluate(js.RidgeClassifier(a), X, Y, metrics=SOME, delta=chosen.candidate_delta) for a in alphas
    ]
    close(np.c_[chosen.estimates, chosen.lowers, chosen.uppers], [figures(each["recall"]) for each in alone])
    assert chosen.index == chosen.estimates.argmax() == chosen.table.index[0] == 1
    assert 0.05 / 3 <= chosen.candidate_delta < 0.05 and chosen.contenders[1]


def test_the_one_standard_error_rule():
    y, alphas, loss = X[:, 0] + Y, np.geomspace(0.1, 100, 8), js.losses.Squared()
    best = js.select(js.Ridge(), X, y, loss=loss, grid={"alpha": alphas})
    reach = best.estimate + js.assess(best.learner, X, y, loss=loss).standard_error
    for grid in (alphas, alphas[::-1]):
        simple = js.select(js.Ridge(), X, y, loss=loss, grid={"alpha": grid}, rule="one-se")
        assert simple.learner.alpha == alphas[best.estimates <= reach].max() > best.learner.alpha
    assert "largest alpha" in repr(simple)
    by_name = js.select(js.Ridge({0: 0}), X, y, loss=loss, grid={"alpha.others": alphas}, rule="one-se")
    assert by_name.simplest == "largest alpha" and by_name.learner.alpha.others == alphas[-1]


def test_baseline_suits_its_labels():
    close(js.leave_one_out(js.Baseline(), X, np.where(Y, "b", "a"))[:, 1], (Y.sum() - Y) / (N - 1))
    close(js.fit(js.Baseline(), X, Y, classes=2).outputs(X[:1]), [[1 - Y.mean(), Y.mean()]])


def test_tables_storage_and_plots(report):
    frame = report.to_pandas()
    assert list(frame.index) == list(report) == SOME and frame.loc["roc_auc", "baseline"] == 0.5
    assert frame.loc["recall", ["estimate", "lower", "upper"]].tolist() == figures(
        report[js.metrics.Recall()]
    )
    assert report.to_markdown().splitlines()[2].startswith(f"| AUC | {report['auc'].estimate:.3f} | [")
    assert (
        js.from_dict(json.loads(json.dumps(report.to_dict()))) == report == pickle.loads(pickle.dumps(report))
    )
    x, y = js.plot.roc(report, ax=Figure().subplots()).lines[0].get_data()
    close(np.diff(x) @ y[:-1], report["roc_auc"].estimate)
    assert (
        list(js.plot.forest(report, ax=Figure().subplots()).lines[0].get_xdata())
        == figures(report["auc"])[1:]
    )


def test_a_metric_that_fails_leaves_the_others():
    found = js.evaluate(
        js.KNNClassifier(3), X, Y, metrics=["log_loss", "calibration_slope", "brier_score", "auc"]
    )
    assert [bool(i.ok) for i in found.intervals] == [False, False, True, True] and not found.ok
    assert "FAILED (Log loss)" in repr(found) and "0 or 1" in repr(found) and "output=" not in repr(found)
    close(
        figures(found["brier"]), figures(js.assess(js.KNNClassifier(3), X, Y, loss=js.losses.Brier())), 1e-12
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: js.evaluate(LEARNER, X, Y, metrics=["neg_log_loss"]), "Did you mean 'log_loss'"),
        (lambda: js.evaluate(LEARNER, X, Y, metrics=["r2"]), "is a classifier"),
        (lambda: js.evaluate(js.Ridge(), X, Y, metrics=["roc_auc"]), "concordance"),
        (lambda: js.evaluate(js.Ridge(), X, X, metrics=["r2"]), "one number"),
        (lambda: js.evaluate(LEARNER, X, Y, metrics=["calibration_slope"]), "probabilities or logits"),
        (lambda: js.evaluate(LEARNER, X, Y, metrics=["skill"]), "no margin"),
        (lambda: js.evaluate(LEARNER, X, Y, metrics=["f1", "f1"]), "Two metrics"),
        (lambda: js.evaluate(LEARNER, X, Y, positive="ill"), "one of the classes"),
        (lambda: js.evaluate(LEARNER, X, THREE, threshold=0), "needs its class"),
        (lambda: js.evaluate(js.Logistic(), X, Y, threshold=50), "between 0 and 1"),
        (lambda: js.evaluate(LEARNER, X, Y, metrics=SOME, pairs=30), "at least 144"),
        (lambda: js.assess(LEARNER, X, Y, loss="roc_auc"), "js.evaluate"),
        (lambda: js.assess(js.Ridge(), X, Y, loss=js.metrics.R2()), "js.evaluate"),
        (lambda: js.compare(LEARNER, LEARNER, X, Y, loss=js.losses.ZeroOne(), metric="f1"), "not both"),
        (lambda: js.select([js.Logistic()], X, Y, metric="calibration_slope"), "Neither end"),
        (lambda: js.select([LEARNER], X, Y, metric="f1", rule="1se"), "one-se"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()
