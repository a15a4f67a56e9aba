"""value_rows, predict_interval and predict_set, against plain loops and MAPIE."""

import itertools
import json
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import TOY_X, TOY_Y, classification, names, regression, ridge_predictor
from sklearn import linear_model, model_selection, naive_bayes, svm

import jaxstab as js
from jaxstab._new_rows import jackknife

N = 19
ALL_X, ALL_Y = regression(N + 7, 2)
X, Y, NEW, NEW_Y = ALL_X[:N], ALL_Y[:N], ALL_X[N:], ALL_Y[N:]
GROUPS = np.array([3, 0, 1, 5, 1, 2, 5, 5, 4, 5, 6, 7, 5, 5, 5, 5, 8, 5, 5])
SQUARED, RIDGE = js.losses.Squared(), ridge_predictor(1.0)
ON_HOST = js.from_sklearn(linear_model.Ridge(), n_jobs=1)
slow = pytest.mark.slow


def valid_loss(kept):
    return np.mean((RIDGE(X[kept], Y[kept], NEW) - NEW_Y) ** 2)


@pytest.mark.parametrize(
    ("learner", "groups"),
    [(js.Ridge(), None), (ON_HOST, GROUPS), pytest.param(js.Ridge(), GROUPS, marks=slow)],
)
def test_values_and_interactions_are_those_of_refits(learner, groups):
    units = np.arange(N) if groups is None else groups
    found = js.value_rows(learner, X, Y, NEW, NEW_Y, loss=SQUARED, groups=groups, interactions=True)
    every, full = range(units.max() + 1), valid_loss(units >= 0)
    table = np.array([[valid_loss((units != i) & (units != j)) - full for j in every] for i in every])
    values = table.diagonal().copy()
    table -= values + values[:, None]
    np.fill_diagonal(table, 0)
    np.testing.assert_allclose([found.loss, *found.values], [full, *values], atol=1e-12)
    np.testing.assert_allclose(found.interactions, table, atol=1e-12)
    assert found.ok and js.from_dict(json.loads(json.dumps(found.to_dict()))) == found


def test_values_take_frames_and_weights_and_name_a_failed_refit():
    frame = pd.DataFrame({"a": X[:, 0], "b": 1.0 * (np.arange(N) == 4)}, index=[f"r{k}" for k in range(N)])
    valid, shares = pd.DataFrame(NEW, columns=["a", "b"]), np.arange(7)
    found = js.value_rows(js.Ridge(0.0), frame, list(Y), valid, NEW_Y, loss=SQUARED, weights_valid=shares)
    errors = ridge_predictor(0.0)(frame.to_numpy(), Y, NEW) - NEW_Y
    assert np.isclose(found.loss, np.average(errors**2, weights=shares))
    assert np.flatnonzero(np.isnan(found.values)).tolist() == [4] and found.table.index[0] == "r4"
    with pytest.raises(js.ResultError, match="The fit without row 'r4' does not determine"):
        found.check()
    band = js.predict_interval(js.Ridge(0.0), frame, Y, valid, delta=0.2)
    assert np.all(band.lower == -np.inf) and np.all(band.upper == np.inf) and "row 'r4'" in repr(band)


def test_float32_keeps_the_digits_of_tiny_values_and_flipped_labels_rank_lowest():
    rng, n = np.random.default_rng(0), 20_000
    X = rng.normal(size=(n + 200, 3)).astype(np.float32)
    flipped = np.arange(n + 200) < n // 10
    y = np.where((X[:, 0] > 0) ^ flipped, 1, -1).astype(np.float32)
    found = js.value_rows(js.Ridge(), X[:n], y[:n], X[n:], y[n:], loss=SQUARED)
    wide = X.astype(float), y.astype(float)

    def loss(kept):
        return np.mean((RIDGE(*(each[kept] for each in wide), wide[0][n:]) - y[n:]) ** 2)

    expected = np.array([loss(np.delete(np.arange(n), i)) - loss(np.arange(n)) for i in range(0, n, 2000)])
    # Subtracting float32 losses would be off by some 3e-8, which is 1% of a value.
    assert found.values.dtype == np.float32 and np.median(np.abs(expected)) < 1e-5
    np.testing.assert_allclose(found.values[::2000], expected, rtol=1e-4, atol=2e-10)
    assert flipped[np.argsort(found.values)[: n // 20]].mean() > 0.6  # by chance, 0.1


class Shrunk(js.Learner):
    """A line through the origin, by real refits."""

    alpha: float = 1.0

    def fit(self, X, y):
        return X[:, 0] @ y / (X[:, 0] @ X[:, 0] + self.alpha)

    def predict(self, model, x):
        return model * x[0]


@pytest.mark.parametrize("kind", [Shrunk, pytest.param(js.Ridge, marks=slow)])
def test_values_and_limits_under_jit_vmap_and_grad(kind, x64):
    def outputs(alpha, delta, y):
        values = js.value_rows(kind(alpha), X, y, NEW, NEW_Y, loss=SQUARED, tile=7).values
        band = js.predict_interval(kind(alpha), X, y, NEW, delta=delta, tile=7)
        return jnp.concatenate([values, band.lower, band.upper])

    def with_slope(alpha):
        value, pull = jax.vjp(lambda alpha: outputs(alpha, alpha / 10, Y + 0 * alpha), alpha)
        return value, pull(jnp.ones_like(value))[0]

    values, slopes = jax.jit(jax.vmap(with_slope))(np.array([2.0, 3.0]))
    above, below = (outputs(3.0 + step, 0.3, Y) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(values[1], (above + below) / 2, atol=1e-9)
    np.testing.assert_allclose(slopes[1], np.sum(above - below) / 2e-5, rtol=1e-6)


def test_values_that_are_mostly_rounding_get_advice():
    rows = np.ones(400, np.float32)
    y = np.where(np.arange(400) % 2, 1.001, 0.999).astype(np.float32)
    found = js.value_rows(Shrunk(), rows, y, rows[:2], 3 * rows[:2], loss=SQUARED)
    assert found.ok and "near-rounding" in names(found)


def test_many_points_are_taken_in_turns(monkeypatch):
    def both():
        values = js.value_rows(ON_HOST, TOY_X, TOY_Y, np.arange(6) / 2, np.arange(6), loss=SQUARED).values
        return np.append(
            values, js.predict_interval(ON_HOST, TOY_X, TOY_Y, np.arange(6) / 2, delta=0.4).upper
        )

    at_once = both()
    monkeypatch.setattr(js.extend.Device, "tile_bytes", 6)
    np.testing.assert_allclose(both(), at_once)


def test_the_worked_example_and_what_it_claims():
    band = js.predict_interval(ON_HOST, TOY_X, TOY_Y, [5], delta=1 / 3)
    np.testing.assert_allclose([band.lower, band.upper], [[3.5], [6.681818]], atol=1e-6)
    assert band.guarantee == "approximate" and np.isclose(band.proved_coverage, 1 / 3)
    proved = js.predict_interval(ON_HOST, TOY_X, TOY_Y, [5], delta=2 / 3, proved=True)
    assert proved.upper == band.upper and proved.guarantee == "proved" and "usually" not in repr(proved)
    whole = js.predict_interval(ON_HOST, TOY_X, TOY_Y, [5])
    assert whole.ok and (whole.lower, whole.upper) == (-np.inf, np.inf) and names(whole) == {"vacuous"}
    assert pickle.loads(pickle.dumps(band)) == band


def test_intervals_equal_mapies():
    mapie = pytest.importorskip("mapie.regression")
    folds = model_selection.LeaveOneOut()
    peer = mapie.CrossConformalRegressor(linear_model.Ridge(), [0.8, 0.73], method="plus", cv=folds)
    expected = peer.fit_conformalize(X, Y).predict_interval(NEW)[1]
    for k, delta in enumerate((0.2, 0.27)):
        band = js.predict_interval(js.Ridge(), X, Y, NEW, delta=delta)
        np.testing.assert_allclose(np.c_[band.lower, band.upper], expected[..., k], atol=1e-10)
    np.testing.assert_allclose(band.prediction, RIDGE(X, Y, NEW))


def test_intervals_with_groups_follow_their_definition():
    after = np.array([RIDGE(X[g != GROUPS], Y[g != GROUPS], ALL_X) for g in range(9)])
    errors, weights = np.abs(Y - after[GROUPS, np.arange(N)]), 1 / np.bincount(GROUPS)[GROUPS]
    for delta in (0.2, 0.35):
        band = js.predict_interval(ON_HOST, X, Y, NEW, groups=GROUPS, delta=delta)
        for sign, limits in ((1, band.upper), (-1, band.lower)):
            votes = (sign * after[GROUPS, N:] + errors[:, None]).T
            least = [
                min(v for v in each if weights @ (each <= v) > 10 * (1 - delta) - 1e-9) for each in votes
            ]
            np.testing.assert_allclose(sign * limits, least)
    worst = np.array([errors[g == GROUPS].max() for g in range(9)])
    band = js.predict_interval(ON_HOST, X, Y, NEW, groups=GROUPS, whole_groups=True, delta=0.2)
    np.testing.assert_allclose(band.upper, np.sort(after[:, N:] + worst[:, None], axis=0)[-2])


def test_coverage_is_as_claimed_for_rows_and_for_groups():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(150):
        X, noise = rng.normal(size=(N + 7, 2)), rng.standard_t(2, N + 7)
        y = X[:, 0] + noise * np.abs(X[:, 1])
        band = js.predict_interval(js.Ridge(), X[:N], y[:N], X[N:], delta=0.2)
        covered.append(np.mean((band.lower <= y[N:]) & (y[N:] <= band.upper)))
    assert 0.77 < np.mean(covered) < 0.86
    # The mean of groups, of which the large ones are tight and the small ones stray.
    sizes = rng.choice([1, 8], size=(3000, 10))
    hits = []
    for each in sizes:
        codes = np.repeat(np.arange(9), each[:9])
        means = rng.normal(size=10) * np.where(each == 1, 10, 1)
        without = (means[:9].sum() - means[:9]) / 8
        votes, errors = jackknife.Votes(codes, 1 / each[codes]), np.abs(means[:9] - without)[codes]
        lower, upper = jackknife.limits(without[:, None], errors, votes, jackknife.tail_weight(0.2, 9))
        hits.append(lower[0] <= means[9] <= upper[0])
    assert 0.77 < np.mean(hits) < 0.86


POINTS, CODES = classification(N + 7, 2, classes=3)
LABELS = np.array(["cat", "dog", "eel"])[CODES]
BAYES = js.from_sklearn(naive_bayes.GaussianNB(), n_jobs=1)


def test_sets_follow_their_definition():
    refits = (
        naive_bayes.GaussianNB().fit(*(np.delete(v[:N], i, 0) for v in (POINTS, CODES))) for i in range(N)
    )
    p, shares = (
        np.array([each.predict_proba(POINTS) for each in refits]),
        np.random.default_rng(3).random(N + 7),
    )
    likelier = np.sum(p[..., None, :] * (p[..., None, :] > p[..., None]), axis=-1)
    for adaptive, scores in ((False, 1 - p), (True, likelier + shares[:, None] * p)):
        found = js.predict_set(BAYES, POINTS[:N], LABELS[:N], POINTS[N:], delta=0.3, adaptive=adaptive, key=3)
        own = scores[np.arange(N), np.arange(N), CODES[:N]]
        np.testing.assert_array_equal(
            found.contains, np.sum(own[:, None, None] >= scores[:, N:], axis=0) >= 6
        )
        assert 0 < found.contains.mean() < 1 and found.classes == ("cat", "dog", "eel")
    assert found.sets == [tuple(itertools.compress(found.classes, row)) for row in found.contains]


def test_adaptive_sets_draw_fresh_shares_so_that_one_row_a_call_is_covered(monkeypatch):
    """With one key for all calls, the new row's share is always the same, and so is its fate."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)

    def predict(**options):
        rows = np.linspace(5, 6, N) * np.where(np.arange(N) % 2, 1, -1)
        return js.predict_set(Slope(), rows, rows > 0, [5.5], delta=0.3, adaptive=True, **options)

    found = [predict() for _ in range(60)]
    assert 0.55 < np.mean([each.contains[0, 1] for each in found]) < 0.85
    assert predict(key=found[0].key) == found[0] and f"key={found[0].key}." in str(found[0])
    with pytest.raises(ValueError, match="Pass key="):
        jax.jit(predict)()


def test_classes_read_from_the_sample_are_a_premise():
    def predict(labels, **options):
        return js.predict_set(BAYES, POINTS[:N], labels[:N], POINTS[N:], delta=0.3, **options)

    read, usual = predict(LABELS, proved=True), predict(LABELS)
    assert read.guarantee == "assumed" and "state classes=" in read.premises[0]
    assert "(proved)" not in f"{read}{usual}" and "Premise: the population has no class" in str(usual)
    for stated in (predict(LABELS, proved=True, classes=np.unique(LABELS)), predict(CODES > 0, proved=True)):
        assert (stated.guarantee, stated.premises, stated.key) == ("proved", (), None)


class Latest(js.extend.HostLearner):
    """Far from symmetric: only the last two rows that it is given count."""

    def fit(self, X, y):
        return 2 * y[-1] - y[-2]

    def predict(self, model, X):
        return np.full(len(X), model)


@pytest.mark.parametrize("order", [np.arange(N), np.argsort(Y)], ids=["drawn", "sorted"])
def test_the_proof_holds_for_a_learner_that_depends_on_the_order(order):
    """Any row is as likely to be the new one, and the fit without two is the same whichever of them it is."""
    y, covered = Y[order], []
    without = np.array([[Latest().fit(None, np.delete(y, [i, j])) for j in range(N)] for i in range(N)])
    for new in range(N):
        others = np.arange(N) != new
        band = js.predict_interval(Latest(), X[others], y[others], X[:1], delta=0.4, proved=True, folds=None)
        upper = np.sort((without[new] + np.abs(y - without[new]))[others])[-int(0.2 * N)]
        assert band.guarantee == "proved" and band.upper[0] == pytest.approx(upper)
        covered.append(band.lower[0] <= y[new] <= band.upper[0])
    assert np.mean(covered) >= band.proved_coverage


@slow
@pytest.mark.parametrize("groups", [None, np.repeat(np.arange(9), [2, 2, 2, 3, 2, 2, 2, 2, 2])])
def test_a_fit_that_deals_folds_sees_only_the_order_of_the_rows_kept(groups):
    tuned = js.Tuned(js.Ridge(), grid={"alpha": np.geomspace(0.03, 30, 40)}, folds=3)
    units = np.arange(N) if groups is None else groups
    held_out = js.leave_one_out(tuned, X, Y, groups=groups)
    for unit in (0, 4, 8):
        kept = units != unit
        fitted = js.fit(tuned, X[kept], Y[kept], groups=None if groups is None else groups[kept])
        np.testing.assert_allclose(held_out[~kept], fitted.predict(X[~kept]))


class Numbered(Shrunk):
    fit_metadata = ("rows",)

    def fit(self, X, y, rows=None):
        return super().fit(X, y)


@pytest.mark.parametrize(
    ("learner", "guarantee"),
    [
        (Numbered(), "assumed"),
        (js.Pipeline(js.OneHot(columns=[0]), Shrunk()), "assumed"),
        (js.Pipeline(js.OneHot(columns={0: (0, 1)}), Shrunk()), "proved"),
        (js.Pipeline(js.OneHot(columns=[0]), js.Baseline()), "proved"),
        pytest.param(js.Pipeline(js.OneHot(columns=[0]), js.MLP(2, steps=2)), "assumed", marks=slow),
        pytest.param(js.MLP(2, steps=2, batch_size=4), "assumed", marks=slow),
    ],
)
def test_a_refit_that_knows_of_the_row_left_out_is_not_proved(learner, guarantee):
    rows = np.arange(N) % 2.0
    assert js.predict_interval(learner, rows, Y, [1.0], delta=0.4, proved=True).guarantee == guarantee


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_limits_round_outward(dtype):
    class First(js.Learner):
        def fit(self, X, y):
            return None

        def predict(self, model, x):
            return x[0]

    values = np.arange(1, 10, dtype=dtype) / 10
    for guess, target in itertools.permutations(values, 2):
        band = js.predict_interval(First(), np.full(4, guess), np.full(4, target), [guess], delta=0.4)
        assert band.lower <= target <= band.upper and band.upper - band.lower < 2 * abs(target - guess) + 1e-5


def test_sets_equal_mapies():
    mapie = pytest.importorskip("mapie.classification")
    peer = mapie.CrossConformalClassifier(
        naive_bayes.GaussianNB(), 0.73, "lac", model_selection.LeaveOneOut()
    )
    expected = peer.fit_conformalize(POINTS[:N], CODES[:N]).predict_set(POINTS[N:], agg_scores="crossval")[1]
    found = js.predict_set(BAYES, POINTS[:N], CODES[:N], POINTS[N:], delta=0.27)
    np.testing.assert_array_equal(found.contains, expected[..., 0])


def test_a_precomputed_kernel_loses_the_column_of_the_row_left_out():
    K, options = POINTS @ POINTS[:N].T, {"loss": js.losses.Hinge()}
    given, linear = (
        js.from_sklearn(svm.SVC(kernel=kernel, tol=1e-9), n_jobs=1) for kernel in ("precomputed", "linear")
    )
    found = js.value_rows(given, K[:N], LABELS[:N], K[N:], LABELS[N:], **options)
    expected = js.value_rows(linear, POINTS[:N], LABELS[:N], POINTS[N:], LABELS[N:], **options)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-6)


class Rate(js.Learner):
    fit_metadata = ("offset", "weights")

    def fit(self, X, y, offset, weights=1.0):
        return jnp.sum(weights * y) / jnp.sum(weights * offset)

    def predict(self, model, x, offset):
        return model * offset


def test_offsets_and_weights_reach_the_fits_and_the_new_rows():
    exposure, new, w = np.exp(X[:, 0]), np.exp(NEW[:, 0]), np.arange(N) % 3 + 1.0
    found = js.value_rows(
        Rate(), X, Y, NEW, NEW_Y, loss=SQUARED, weights=w, offset=exposure, offset_valid=new
    )
    rates = (w @ Y - w * Y) / (w @ exposure - w * exposure)
    np.testing.assert_allclose(
        found.values + found.loss, np.mean((rates[:, None] * new - NEW_Y) ** 2, axis=1)
    )
    with pytest.raises(ValueError, match="as offset_new=, or 0"):
        js.predict_interval(Rate(), X, Y, NEW, offset=exposure)
    counts = np.array([2, 1, 0, 3, 1])
    band = js.predict_interval(ON_HOST, TOY_X, TOY_Y, [5], delta=0.3, weights=js.Weights(counts, "frequency"))
    assert (
        band.upper
        == js.predict_interval(ON_HOST, TOY_X.repeat(counts), TOY_Y.repeat(counts), [5], delta=0.3).upper
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_traced_bad_offset_of_new_rows_is_flagged(bad):
    exposure, good = np.exp(X[:, 0]), np.exp(NEW[:, 0])
    for offset, expected in ((good, set()), (np.r_[bad, good[1:]], {"bad-offset"})):
        for result in _at_new_offsets(exposure, offset):
            failures = [finding for finding in result.findings if finding.fails]
            assert {finding.name for finding in failures} == expected
            assert all("in the new rows" in finding.message and not finding.rows for finding in failures)


@jax.jit
def _at_new_offsets(offset, new):
    return (
        js.predict_interval(Rate(), X, Y, NEW, offset=offset, offset_new=new),
        js.value_rows(Rate(), X, Y, NEW, NEW_Y, loss=SQUARED, offset=offset, offset_valid=new),
    )


class Slope(js.Learner):
    output = "logits"

    def fit(self, X, y):
        return jnp.mean(jnp.where(y == 1, X[:, 0], -X[:, 0]))

    def predict(self, model, x):
        return model * x[0]


def test_predict_proba():
    expected = naive_bayes.GaussianNB().fit(POINTS, LABELS).predict_proba(POINTS)
    np.testing.assert_allclose(js.fit(BAYES, POINTS, LABELS).predict_proba(POINTS), expected)
    found = js.fit(Slope(), [-1, 1], ["no", "yes"]).predict_proba([np.log(3), -50])
    np.testing.assert_allclose(found, [[0.25, 0.75], [1, np.exp(-50)]])
    with pytest.raises(TypeError, match="predicts a value, which is no probability"):
        js.fit(ON_HOST, X, Y).predict_proba(X)


FRAME = pd.DataFrame(X, columns=["a", "b"])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: js.predict_interval(js.Logistic(), X, Y > 0, NEW), "Use js.predict_set"),
        (lambda: js.predict_set(js.Ridge(), X, Y, NEW), "Use js.predict_interval"),
        (lambda: js.predict_set(js.SVM(), X, Y > 0, NEW, adaptive=True), "needs probabilities"),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW, weights=np.ones(N)), "drawn like the old"),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW, whole_groups=True), "needs groups="),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW, delta=1), "delta must be"),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW[0]), r"single row as X_new\[None\]"),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW[:0]), "X_new has no rows"),
        (lambda: js.predict_interval(js.Ridge(), X, Y, NEW * np.nan), "In X_new: Column 0"),
        (lambda: js.predict_interval(js.Ridge(), FRAME, Y, FRAME[["b"]]), "X_new lacks the columns"),
        (lambda: js.value_rows(js.Ridge(), X, Y, NEW, Y, loss=SQUARED), "X_valid has 7, y_valid has 19"),
        (
            lambda: js.value_rows(Slope(), X, Y > 0, NEW, [2] * 7, loss=js.losses.Log()),
            "In y_valid: .* not among",
        ),
        (
            lambda: js.value_rows(js.Ridge(), X, Y, X, Y, loss=SQUARED, offset_valid=Y),
            "without an offset, so it takes no offset_valid=",
        ),
        (
            lambda: js.value_rows(Shrunk(), *[np.arange(4e5)] * 4, loss=SQUARED, interactions=True),
            "table of inter",
        ),
    ],
)
def test_refusals(call, words):
    with pytest.raises((TypeError, ValueError, MemoryError), match=words):
        call()
