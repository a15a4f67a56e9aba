"""`certify` as a user meets it. Most tests share one shape of data, and so their compilations."""

import dataclasses
import json
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import count_compilations
from sklearn.compose import make_column_transformer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxstab as js
from benchmarks.coverage.certificates import STUDY, study
from jaxstab._certify.limits import holdout
from jaxstab._data.problem import prepare, unlisted_columns

N, RNG = 1000, np.random.default_rng(0)
X = RNG.uniform(-1, 1, (N, 2))
Y = X[:, 0] + RNG.normal(size=N) / 2
LABELS = np.where(Y > 0, "high", "low")
LOSS, ZERO_ONE = js.losses.Absolute(clip=1.5), js.losses.ZeroOne()
BOX = js.bounds.Premises(x_range=(-1, 1))
METHODS = ("ladder", "holdout", "progressive", "bridge")
# The order in which key=0 takes the rows.
ORDER = np.random.default_rng(0).permutation(N)


class Slopes(js.Learner):
    """A linear learner that compiles quickly. It fails on fewer than `fewest` rows, and `bend` curves it."""

    shrink: float = 1.0
    fewest: float = 0.0
    bend: float = 0.0

    def fit(self, X, y):
        return self.fit_weighted(X, y, jnp.ones(len(X)))

    def fit_weighted(self, X, y, weights):
        slopes = self.shrink * (weights * y) @ X / (weights @ X**2)
        return jnp.where(weights.sum() < self.fewest, jnp.nan, slopes)

    def predict(self, model, x):
        return x @ model + self.bend * x[0] ** 2


class Unweighted(Slopes):
    def fit(self, X, y):
        return Slopes.fit_weighted(self, X, y, jnp.ones(len(X)))


class Careless(Slopes):
    """Scales by all the rows that it is handed, whatever their weights."""

    def fit_weighted(self, X, y, weights):
        return Slopes.fit_weighted(self, X, y, weights) / jnp.max(abs(y))


def certify(learner=None, X=X, y=Y, method="ladder", loss=LOSS, key=0, **options):
    options.setdefault("premises", BOX if method == "bridge" else None)
    return js.certify(learner or Slopes(), X, y, loss=loss, method=method, key=key, **options)


def limits(cert):
    return np.array([cert.lower, cert.upper])


def names(result):
    return {finding.name for finding in result.findings}


def slopes_on(rows):
    return Y[rows] @ X[rows] / np.sum(X[rows] ** 2, axis=0)


@pytest.mark.parametrize("method", METHODS)
def test_the_result_carries_its_model_says_so_and_is_stored(method):
    cert, size = certify(method=method), N if method == "bridge" else 800
    assert cert.ok and cert.guarantee == "proved" and 0.3 < cert.lower < cert.estimate < cert.upper < 0.5
    assert cert.fitted_rows.tolist() == ORDER[:size].tolist() and cert.sizes[-1] == size
    models = cert.model.models if method == "progressive" else [cert.model]
    for model, rows in zip(models, cert.sizes, strict=True):
        np.testing.assert_allclose(model.predict(X[:5]), X[:5] @ slopes_on(ORDER[:rows]))
    assert ("not a fit to all" in cert.covers) == (method != "bridge") and f"{size:,}" in cert.covers
    assert cert.covers in " ".join(str(cert).split())
    assert cert.holdout_width == pytest.approx(np.ptp(limits(certify(method="holdout"))))
    assert (f"hold-out's is {cert.holdout_width:.3f}"[:-1] in str(cert)) == (method != "holdout")
    assert pickle.loads(pickle.dumps(cert)) == js.from_dict(json.loads(json.dumps(cert.to_dict()))) == cert


def test_without_a_key_each_call_draws_its_own_and_says_which():
    first, second = certify(key=None), certify(key=None)
    assert first.fitted_rows.tolist() != second.fitted_rows.tolist()
    assert certify(key=first.key) == first and f"key={first.key}." in str(first)
    best = js.certify_best([Slopes(), Slopes(0.3)], X, Y, loss=LOSS)
    assert [each.key for each in best.certificates] == [best.key] * 2 and f"key={best.key}." in str(best)
    with pytest.raises(ValueError, match="Pass key="):
        jax.jit(lambda X: certify(X=X, key=None))(X)


@pytest.mark.parametrize("key", [2**70, np.int64(3), jax.random.key(3)], ids=["wide", "numpy", "jax"])
def test_any_key_is_stored_and_repeats_the_call(key):
    cert = certify(key=key)
    stored = js.from_dict(json.loads(json.dumps(cert.to_dict())))
    np.testing.assert_array_equal(certify(key=stored.key).fitted_rows, cert.fitted_rows)


def test_labels_given_as_counts_and_so_in_sorted_order_are_covered(monkeypatch):
    """With key=0 in every call, the hold-out would almost never cover these rows."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    n, covered = 10_000, []
    for count in np.random.default_rng(0).binomial(n, 0.85, 60):
        counts = js.Weights([n - count, count], "frequency")
        cert = certify(js.Baseline(), [0, 0], [False, True], "holdout", ZERO_ONE, None, weights=counts)
        covered.append(cert.lower <= 0.15 <= cert.upper)
    assert np.mean(covered) >= 0.88


class Wide(Slopes):
    """Depends on how many columns there are, as a network's random start does."""

    def predict(self, model, x):
        return x @ jnp.nan_to_num(model) + len(x) / 10


@pytest.mark.parametrize("label", ["ab", None])
@pytest.mark.parametrize("method", ["holdout", pytest.param("progressive", marks=pytest.mark.slow)])
def test_a_later_rows_category_or_gap_shapes_no_earlier_model(method, label):
    learner = js.Pipeline(js.OneHot(), Wide())
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")})
    frame.loc[ORDER[750], "kind"] = "c"
    changed = frame.copy()
    changed.loc[ORDER[900], "kind"] = label
    before, after = (certify(learner, table, method=method) for table in (frame, changed))
    # A mixture's weights are the stakes, which do follow the later losses.
    models = getattr(after.model, "models", (after.model,))
    assert getattr(before.model, "models", (before.model,)) == models
    alone = js.fit(learner, changed.iloc[after.fitted_rows], Y[after.fitted_rows])
    np.testing.assert_allclose(models[-1].predict(changed), alone.predict(changed))
    if method == "holdout":
        losses = np.minimum(abs(alone.predict(changed) - Y), 1.5)
        assert after.estimate == pytest.approx(losses[ORDER[800:]].mean())


@pytest.mark.parametrize(
    ("learner", "shaped"),
    [
        (js.Ridge(), False),
        (js.Tuned(js.KernelRidge(kernel=js.kernels.RBF())), False),
        (js.KernelRidge(kernel=lambda x, x2: jnp.mean(x * x2)), True),
        (js.MLP(), True),
        (js.Tuned(js.MLP()), True),
    ],
)
def test_fits_share_a_layout_only_if_an_empty_column_cannot_change_them(learner, shaped):
    problem = prepare(js.Pipeline(js.OneHot(), learner), LABELS, Y)
    assert unlisted_columns(problem) == ([0] if shaped else None)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [js.MLP(2, steps=5), js.Ridge()], ids=["MLP", "Ridge"])
def test_a_held_out_rows_label_does_not_move_a_built_in_model(learner):
    changed = np.where(np.arange(N) == ORDER[900], "a", LABELS)
    pipeline = js.Pipeline(js.OneHot(), learner)
    before, after = (certify(pipeline, rows, method="holdout").model for rows in (LABELS, changed))
    np.testing.assert_allclose(after.predict(changed), before.predict(changed), atol=1e-12)


def test_each_fit_has_the_categories_of_its_own_rows_and_those_listed():
    table = np.c_[X[:, 0] > 0, X[:, 1] > 0].astype(float)
    table[ORDER[750]] = -1
    learner = js.Pipeline(js.OneHot(columns={0: None, 1: (-1, 0, 1)}), Wide())
    models = certify(learner, table, method="progressive").model.models
    assert [len(each.model.model) for each in models] == [5] * 7 + [6]
    with pytest.raises(ValueError, match="pass an integer key, or list"):
        jax.jit(lambda key: certify(learner, table, key=key))(jax.random.key(0))


def test_it_states_its_premises_and_loses_its_label_when_edited():
    plain, bridged = certify(), certify(method="bridge")
    assert plain.premises == () and "Premise: X lies within x_range" in str(bridged)
    assert plain.replace(model=bridged.model).guarantee == "assumed"


def test_it_is_plotted_beside_other_intervals():
    from matplotlib.figure import Figure

    cert = certify()
    ax = js.plot.intervals([cert, certify(method="bridge")], ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["ladder (proved)", "bridge (proved)"]
    assert ax.lines[0].get_xdata().tolist() == limits(cert).tolist()


def test_a_mixture_draws_its_models_by_their_weights():
    mixture, same = certify(method="progressive").model, np.ones((N, 2))
    each = [model.predict(same)[0] for model in mixture.models]
    drawn = np.concatenate([mixture.predict(same, key=key) for key in range(20)])
    np.testing.assert_allclose(
        [np.isclose(drawn, one, 1e-12).mean() for one in each], mixture.weights, atol=0.01
    )
    assert len({mixture.predict(same)[0] for _ in range(30)}) > 2


def test_weights_slices_and_the_host_give_one_result():
    np.testing.assert_allclose(limits(certify(Unweighted())), limits(certify()))
    ours = certify(js.Ridge(3.0), method="bridge")
    theirs = certify(js.from_sklearn(Ridge(3.0)), pd.DataFrame(X, columns=["a", "b"]), method="bridge")
    np.testing.assert_allclose(limits(ours), limits(theirs))
    stored = js.from_dict(json.loads(json.dumps(ours.to_dict())))
    np.testing.assert_allclose(stored.model.predict(X), Ridge(3.0).fit(X, Y).predict(X))


@pytest.mark.slow
def test_tuned_leaves_out_the_groups_of_its_own_rows():
    learner, groups = js.Tuned(js.Ridge(), steps=5), np.arange(200) // 4
    cert = certify(learner, X[:200], Y[:200], "holdout", groups=groups)
    rows = cert.fitted_rows
    expected = js.fit(learner, X[rows], Y[rows], groups=groups[rows])
    np.testing.assert_allclose(cert.model.model.learner.alpha, expected.model.learner.alpha, rtol=1e-6)


class OfADict(js.Learner):
    def fit(self, X, y):
        return y.mean()

    def predict(self, model, x):
        return model * x["a"][0]


def test_a_learner_with_weights_is_traced_once(capsys):
    class Counted(Slopes):
        def fit_weighted(self, X, y, weights):
            print(X.shape)
            return super().fit_weighted(X, y, weights)

    certify(Counted())
    certify(Counted(0.5), key=1, delta=0.1)
    # The first trace only reads the structure of a prediction.
    assert capsys.readouterr().out == "(1000, 2)\n(800, 2)\n"


@pytest.mark.parametrize(
    "learner",
    [
        Careless(),
        js.from_sklearn(make_pipeline(StandardScaler(copy=False), Ridge(50.0))),
        pytest.param(js.Pipeline(js.Standardize(), js.Ridge(50.0)), marks=pytest.mark.slow),
        pytest.param(js.Tuned(js.Ridge(), steps=3), marks=pytest.mark.slow),
        pytest.param(js.KNNRegressor(), marks=pytest.mark.slow),
        pytest.param(js.KernelRidge(), marks=pytest.mark.slow),
        pytest.param(js.MLP(hidden=(4,), steps=20), marks=pytest.mark.slow),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_later_rows_never_reach_an_earlier_model(learner):
    changed_X, changed_y = X.copy(), Y.copy()
    changed_X[ORDER[300:]] *= 50
    changed_y[ORDER[300:]] += 100
    before, after = (certify(learner, *data, "progressive") for data in ((X, Y), (changed_X, changed_y)))
    pairs = zip(before.model.models, after.model.models, strict=True)
    same = [np.array_equal(a.predict(X.copy()), b.predict(X.copy())) for a, b in pairs]
    assert same == [True] * 3 + [False] * 5


def test_a_learner_that_changes_its_table_spoils_no_other_fit():
    copying, in_place = (
        js.from_sklearn(make_pipeline(StandardScaler(copy=c), Ridge())) for c in (True, False)
    )
    np.testing.assert_allclose(limits(certify(in_place, X + 5)), limits(certify(copying, X + 5)))


def test_a_later_category_reaches_no_earlier_model():
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")})
    frame.loc[ORDER[300:310], "kind"] = "late"

    def encoded(unknown):
        encoder = make_column_transformer((OneHotEncoder(handle_unknown=unknown), ["kind"]))
        return js.from_sklearn(make_pipeline(encoder, Ridge()))

    models = certify(encoded("ignore"), frame.astype({"kind": "category"}), method="progressive").model.models
    assert [len(each.model.estimator[-1].coef_) for each in models] == [2] * 3 + [3] * 5
    with pytest.raises(ValueError, match=r"(?s)unknown categories.*fitted on 100 rows"):
        certify(encoded("error"), frame)


def test_a_later_class_must_be_stated_and_then_a_failed_early_fit_is_only_advice():
    labels, learner = LABELS.copy(), js.from_sklearn(LogisticRegression())
    labels[ORDER[:100]] = "low"
    with pytest.raises(ValueError, match=r"100 rows, which lack the class 'high'.*classes="):
        certify(learner, y=labels, loss=ZERO_ONE)
    with pytest.warns(RuntimeWarning, match="first 100 rows raised ValueError"):
        cert = certify(learner, y=labels, loss=ZERO_ONE, classes=["high", "low"])
    assert cert.ok and names(cert) == {"early-fit"} and set(cert.model.predict(X)) == {"high", "low"}


def test_frames_and_text_labels_give_what_arrays_do():
    learner, frame = js.RidgeClassifier(), pd.DataFrame(X, columns=["a", "b"], index=np.arange(N)[::-1])
    cert = certify(learner, frame, pd.Series(LABELS, index=frame.index), loss=ZERO_ONE)
    theirs = js.from_sklearn(RidgeClassifier())
    np.testing.assert_allclose(limits(cert), limits(certify(theirs, y=(Y <= 0).astype(int), loss=ZERO_ONE)))
    np.testing.assert_array_equal(cert.model.outputs(frame[["b", "a"]]), cert.model.outputs(X))


def test_groups_stay_whole_and_count_once():
    """Doubling every row changes no fit of this learner, and must not narrow the interval."""
    groups = np.array([f"g{k:04}" for k in range(N)] * 2)
    cert = certify(X=np.tile(X, (2, 1)), y=np.tile(Y, 2), groups=groups)
    np.testing.assert_allclose(limits(cert), limits(certify()))
    assert cert.n == N and "800 of the 1,000 groups" in cert.covers


def test_unequal_groups_are_scored_by_their_means():
    groups, learner = np.r_[np.arange(N), np.zeros(500, int), np.arange(N)], js.from_sklearn(Ridge())
    rows = np.random.default_rng(1).integers(N, size=len(groups))
    cert = certify(learner, X[rows], Y[rows], "holdout", groups=groups)
    fitted = np.isin(groups, ORDER[:800])
    assert sorted(cert.fitted_rows) == np.flatnonzero(fitted).tolist()
    losses = np.minimum(abs(Ridge().fit(X[rows][fitted], Y[rows][fitted]).predict(X[rows]) - Y[rows]), 1.5)
    assert cert.estimate == pytest.approx(pd.Series(losses[~fitted]).groupby(groups[~fitted]).mean().mean())


def test_a_fit_that_asks_gets_its_own_groups_and_no_others():
    class Counts(js.Learner):
        fit_metadata = ("groups",)

        def fit(self, X, y, groups=None):
            return jnp.stack([groups.count, groups.codes.max() + 1, max(groups.sizes), len(X)]).astype(float)

        def predict(self, model, x):
            return model[0]

    class Labels(js.extend.HostLearner):
        fit_metadata = ("groups",)

        def fit(self, X, y, groups=None):
            return groups

        def predict(self, model, x):
            return np.zeros(len(x))

    groups = np.r_[np.arange(N), np.arange(N), [ORDER[-1]] * 5]
    data = {"X": X[groups], "y": Y[groups], "method": "holdout", "groups": groups}
    assert certify(Counts(), **data).model.model.tolist() == [800, 800, 2, 1600]
    assert certify(Labels(), **data).model.model.tolist() == np.repeat(ORDER[:800], 2).tolist()


def test_a_precomputed_kernel_is_cut_to_each_fits_rows():
    linear, given = (js.from_sklearn(KernelRidge(kernel=name)) for name in ("linear", "precomputed"))
    cert, kernel = certify(given, X @ X.T), X @ X.T
    np.testing.assert_allclose(limits(cert), limits(certify(linear)))
    assert cert.model.predict(kernel[:3, cert.fitted_rows]).shape == (3,)


def test_messages_name_the_users_rows():
    frame = pd.DataFrame(X, columns=["a", "b"], index=[f"r{k}" for k in range(N)])
    frame.iloc[9], y = frame.iloc[3], np.where(np.arange(N) == 9, Y[3], Y)
    assert "row 'r9'" in str(certify(X=frame, y=y))
    frame.iloc[7, 1] = 2
    with pytest.raises(ValueError, match=r"Column 'b' .* row 'r7'"):
        certify(X=frame, method="bridge")


def test_one_sided_limits_spend_all_of_delta():
    both, upper, lower = certify(delta=0.1), certify(side="upper"), certify(side="lower")
    np.testing.assert_allclose([limits(upper), limits(lower)], [[0, both.upper], [both.lower, 1.5]])
    assert "95% upper limit" in str(upper) and not upper.vacuous
    assert upper.holdout_width + lower.holdout_width == pytest.approx(both.holdout_width)


def test_few_rows_get_the_hold_out_and_a_range_may_start_anywhere():
    shifted = js.Loss(lambda prediction, y: jnp.minimum(abs(prediction - y), 1.5) - 4, range=(-4, -2.5))
    plain, moved = (certify(X=X[:3], y=Y[:3], loss=loss) for loss in (LOSS, shifted))
    assert moved.premises == ("every loss lies in [-4, -2.5]",)
    assert (plain.method, plain.sizes) == ("holdout", (2,))
    np.testing.assert_allclose(limits(moved) + 4, limits(plain), atol=1e-6)
    np.testing.assert_allclose(moved.estimate + 4, plain.estimate)


def test_only_a_covered_fit_must_be_good():
    early, last = certify(Slopes(fewest=250)), certify(Slopes(fewest=900))
    assert early.ok and names(early) == {"early-fit"} and early.lower < certify().estimate < early.upper
    for failed in (last, *(certify(Slopes(fewest=250), method=m) for m in ("progressive", "bridge"))):
        assert not failed.ok and limits(failed).tolist() == [-np.inf, np.inf] and "FAILED" in str(failed)
        assert names(failed) == {"not-finite"} and np.isnan([failed.estimate, failed.holdout_width]).all()
    with pytest.raises(js.ResultError, match="not finite"):
        last.model.predict(X)


def test_a_loss_outside_its_stated_range_fails():
    learner = js.from_sklearn(Ridge())
    assert names(certify(learner, loss=js.losses.Absolute(range=1.0))) == {"out-of-range"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": js.losses.Squared()}, r"bounded loss.*Squared\(clip=M\)"),
        ({"loss": js.Loss(lambda p, y: p - y, clip=1)}, r"range=\(0, M\), clip=M"),
        ({"method": "best"}, "method must be one of"),
        ({"side": "top"}, "side must be one of"),
        ({"delta": 5}, "delta must be"),
        ({"premises": BOX}, 'pass method="bridge"'),
        ({"method": "bridge", "premises": js.bounds.Premises(x_norm=2)}, "x_range="),
        ({"method": "bridge", "loss": ZERO_ONE}, "0-1 loss jumps"),
        ({"method": "bridge", "loss": js.Loss(lambda p, y: p - y, range=1)}, "lipschitz="),
        ({"method": "bridge", "learner": OfADict(), "X": {"a": X}}, "one table"),
        ({"method": "bridge", "X": np.where(np.arange(N)[:, None] == 7, [0, 2], X)}, r"Column 1 .* row 7\."),
        ({"method": "bridge", "premises": js.bounds.Premises(x_range=([0, 0, 0], 1))}, "2 columns"),
        ({"method": "bridge", "premises": js.bounds.Premises(x_range={0: (-1, 1)})}, "column 1"),
        ({"method": "bridge", "learner": js.from_sklearn(Ridge()), "y": X}, "one output"),
        (
            {"method": "bridge", "learner": js.KNNClassifier(), "y": LABELS, "loss": js.losses.Brier()},
            "linear",
        ),
    ],
)
def test_refusals_name_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        certify(**options)


@pytest.mark.parametrize("stated", [(1, -1), (0, np.inf), 3, ("a", "b"), {"x": (0, 1, 2)}])
def test_a_range_must_be_one(stated):
    with pytest.raises(ValueError, match="x_range must be"):
        js.bounds.Premises(x_range=stated)


def test_the_bridge_refuses_more_columns_than_it_can_hold():
    with pytest.raises(MemoryError, match="fewer columns"):
        certify(X=np.zeros((3, 500_000)), y=Y[:3], method="bridge")


def test_the_bridge_checks_linearity_and_a_stated_slope():
    assert "not linear" in str(certify(Slopes(bend=1e-4), method="bridge"))
    true, false = (certify(method="bridge", premises=BOX.replace(lipschitz=slope)) for slope in (1.0, 0.9))
    np.testing.assert_allclose(limits(true), limits(certify(method="bridge")))
    assert not false.ok and "lipschitz" in str(false)


def test_the_bridge_does_not_depend_on_the_columns_units():
    learner, frame = (
        js.from_sklearn(Ridge(0.0)),
        pd.DataFrame(X * [1000, 0.01] + [5000, 3], columns=["a", "b"]),
    )
    stated = js.bounds.Premises(x_range={"b": (2.99, 3.01), "a": (4000, 6000)})
    found, expected = (
        certify(learner, frame, method="bridge", premises=stated),
        certify(learner, method="bridge"),
    )
    np.testing.assert_allclose(limits(found), limits(expected))
    assert 0 < found.interval.terms["bridge"] < found.interval.radius


@pytest.mark.slow
@pytest.mark.parametrize(("n", "stated"), [(1000, (0.056, 0.072)), (3000, (0.031, 0.033))])
def test_the_manuals_widths_of_half_held_out_and_of_the_ladder(n, stated, x64):
    widths, half = [], n // 2
    limits_of = jax.jit(lambda losses: holdout(losses, jnp.full(1, 0.025), False))
    for rng in map(np.random.default_rng, range(20)):
        rows = rng.uniform(-1, 1, (n, 4))
        y = rows[:, 0] + rng.normal(size=n) / 2
        errors = js.fit(js.Ridge(), rows[:half], y[:half]).predict(rows[half:]) - y[half:]
        held_out, ladder = limits_of(np.minimum(abs(errors) / 1.5, 1)), certify(js.Ridge(), rows, y)
        widths.append((1.5 * (held_out.upper - held_out.lower)[0], ladder.upper - ladder.lower))
    np.testing.assert_allclose(np.mean(widths, axis=0), stated, atol=5e-4)


def test_a_difference_covers_the_pair_and_is_antisymmetric():
    pair = Slopes(), Slopes(0.0)
    cert, mirrored = (js.certify_difference(*order, X, Y, loss=LOSS, key=0) for order in (pair, pair[::-1]))
    np.testing.assert_allclose(limits(cert), -limits(mirrored)[::-1], atol=1e-7)
    rng = np.random.default_rng(1)
    fresh = rng.uniform(-1, 1, (100_000, 2))
    truth = study.true_risk(cert.model, LOSS, (fresh, fresh[:, 0] + rng.normal(size=len(fresh)) / 2))
    assert cert.lower < truth < cert.upper < 0
    assert names(js.certify_difference(Slopes(), Slopes(fewest=900), X, Y, loss=LOSS, key=0)) == {
        "not-finite"
    }


def test_a_choice_splits_delta_and_passes_over_a_failure():
    candidates = [Slopes(fewest=900), Slopes(0.3), Slopes(), Slopes(2.0)]
    best = js.certify_best(candidates, X, Y, loss=LOSS, key=0)
    assert best.ok and best.index == 2 and best.learner == Slopes() and names(best) == {"some-failed"}
    np.testing.assert_allclose(limits(best), limits(certify(delta=0.05 / 4)))
    np.testing.assert_allclose(best.model.model, slopes_on(ORDER[:800]))
    assert best.delta == 0.05 and best.table.index[0] == 2 and "best of 4" in str(best)
    assert str(js.from_dict(json.loads(json.dumps(best.to_dict())))) == str(best)
    assert not js.certify_best(Slopes(), X, Y, loss=LOSS, key=0, grid={"fewest": [900, 950]}).ok


def test_jit_and_vmap_over_keys_and_data(x64):
    keys, inputs = jax.random.split(jax.random.key(0)), np.stack([X, X * [1, 1.01]])
    found = jax.jit(jax.vmap(lambda key, X: certify(X=X, method="bridge", key=key)))(keys, inputs)
    np.testing.assert_allclose(limits(found)[:, 0], limits(certify(method="bridge", key=keys[0])))
    assert found.ok.tolist() == [True, False] and "outside x_range" in found.findings[0].message
    with pytest.raises(ValueError, match="must be an integer"):
        jax.jit(lambda key: certify(groups=np.arange(N), key=key))(keys[0])


@pytest.mark.parametrize(
    "method",
    ["holdout", *(pytest.param(m, marks=pytest.mark.slow) for m in ("ladder", "progressive", "bridge"))],
)
def test_gradients_match_finite_differences(method, x64):
    def ends(shrink):
        cert = certify(Slopes(shrink), method=method)
        return cert.upper + 2 * cert.lower

    assert jax.jit(jax.grad(ends))(0.7) == pytest.approx((ends(0.7001) - ends(0.6999)) / 2e-4, rel=0.02)


@pytest.mark.slow
def test_a_choice_under_jit_in_float32():
    def choose(shrinks, delta):
        return js.certify_best(Unweighted(shrinks), X, Y, loss=LOSS, key=0, delta=delta)

    traced, shrinks = jax.jit(choose), np.array([0.3, 1.0])
    np.testing.assert_allclose(limits(traced(shrinks, 0.05)), limits(choose(shrinks, 0.05)), atol=1e-5)
    assert traced(shrinks, 0.05).index == 1 and "bad-delta" in names(traced(shrinks, 1.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [js.Logistic(), js.SVM(), js.AdaBoost(5), js.KNNClassifier()],
    ids=lambda each: type(each).__name__,
)
def test_a_built_in_classifiers_model_is_its_fit_to_those_rows_and_is_stored(learner):
    cert = certify(learner, X[:200], LABELS[:200], "progressive", ZERO_ONE)
    stored, rows = js.from_dict(json.loads(json.dumps(cert.to_dict()))), cert.fitted_rows[: cert.sizes[2]]
    np.testing.assert_allclose(
        stored.model.models[2].outputs(X), js.fit(learner, X[rows], LABELS[rows]).outputs(X), atol=1e-7
    )


@pytest.mark.parametrize(
    "name",
    [
        "diabetes, ridge, absolute",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("memorises", "risk 0.1", "difference: diabetes")
        ),
    ],
)
def test_coverage_of_a_known_risk(name):
    problem = next(problem for problem in STUDY.problems if problem.name.startswith(name))
    report = STUDY.run(dataclasses.replace(problem, effort=1), repeats=60)
    assert all(score["coverage"] >= 0.88 and not score["failed"] for score in report["methods"].values())
    assert report["methods"]["ladder"]["width"] < (0.9 if name.startswith("diabetes") else 1.7)
    assert name in STUDY.tables([report])


def test_a_repeated_call_compiles_none_of_its_many_fits_again():
    certify(Unweighted(), method="bridge")
    with count_compilations() as compiled:
        certify(Unweighted(), method="bridge")
    assert compiled == []
