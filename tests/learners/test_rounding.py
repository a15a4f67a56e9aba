"""Every fast path and loss against real float64 refits, on hard data. A result is right or flagged."""

import dataclasses
import functools
import warnings

import jax
import numpy as np
import pytest
from reference import assert_moments_match, names, ridge_predictor
from scipy.special import expit, logsumexp, softmax, xlogy

import jaxstab as js
from jaxstab import losses as L

N = 24
# Five times the estimated error at which a fit is flagged, since losses square it and moments add pairs.
ALLOWED = {np.float32: 1e-2, np.float64: 1e-5}


def inputs(kind, rng, d):
    X = rng.normal(size=(N, d))
    if kind == "binary":
        return 1.0 * (X > 0)
    if kind == "repeated":
        return np.round(X[np.arange(N) // 2])
    if kind == "far-row":
        X[5, 0] = 10.0 ** rng.integers(3, 13)
    if kind == "rare-column":
        X[:, 0] = 10 ** rng.uniform(-3, -1) * X[:, 0] + np.isin(np.arange(N), (2, 7))
    if kind == "offset":
        X += 10.0 ** rng.integers(1, 4)
    return X


def sample(task, kind, seed, d):
    """Rounded to float32, so that both precisions get the same numbers."""
    rng = np.random.default_rng(seed)
    X = inputs(kind, rng, d)
    signal = np.tanh(X[:, 1] - X[:, 1].mean())
    if task == "counts":
        mean = 10.0 ** rng.integers(6, 10) * np.exp(signal * 1e-5) if kind == "large" else 3 * np.exp(signal)
        y = rng.poisson(mean)
    elif task == "values":
        y = signal + rng.normal(size=N) + (10.0 ** rng.integers(2, 5) if kind == "large" else 0)
    else:
        y = np.argsort(np.argsort(signal + 2 * rng.normal(size=N))) * task // N
        return X.astype(np.float32), y
    if kind == "outlier":
        y[3] = 10.0 ** rng.integers(3, 13)
    return X.astype(np.float32), y.astype(np.float32)


def margin(p, y):
    if p.ndim == 2:
        return np.where(y == 1, p, -p)
    own = np.arange(p.shape[-1]) == y[:, None]
    return np.sum(p * own, -1) - np.where(own, -np.inf, p).max(-1)


def zero_one(p, y):
    return 1.0 * ((p > 1e-9 if p.ndim == 2 else np.argmax(p > p.max(-1, keepdims=True) - 1e-9, -1)) != y)


def log(p, y):
    return np.logaddexp(0, -margin(p, y)) if p.ndim == 2 else logsumexp(p, -1) - p[:, np.arange(N), y]


def brier(p, y):
    return np.sum((p - np.eye(p.shape[-1])[y]) ** 2, -1) / 2


def brier_of_logits(p, y):
    return (expit(p) - y) ** 2 if p.ndim == 2 else brier(softmax(p, -1), y)


def huber(p, y):
    return np.where(abs(p - y) < 1, (p - y) ** 2 / 2, abs(p - y) - 0.5)


def bounded(p, y):
    return 1 - 1 / (1 + (p - y) ** 2)


CLIPPED = (L.Squared(clip=4), lambda p, y: np.minimum((p - y) ** 2, 4))
SQUARED = (L.Squared(), lambda p, y: (p - y) ** 2)
OF_VALUES = [
    CLIPPED,
    SQUARED,
    (L.Absolute(), lambda p, y: abs(p - y)),
    (L.Huber(), huber),
    (bounded, bounded),
]
OF_COUNTS = [(L.PoissonDeviance(), lambda p, y: 2 * (xlogy(y, y / p) - y + p)), SQUARED]
OF_MARGINS = [(L.ZeroOne(), zero_one), (L.Hinge(), lambda p, y: np.maximum(1 - margin(p, y), 0))]
OF_LOGITS = [OF_MARGINS[0], (L.Log(), log), (L.Brier(), brier_of_logits), OF_MARGINS[1]]
OF_VOTES = [OF_MARGINS[0], (L.Brier(), brier)]

# A learner, its task (a number of classes, or the kind of target), its losses and its columns.
PATHS = {
    "ridge": (js.Ridge(1.0), "values", OF_VALUES, 3),
    "least squares": (js.Ridge(0.0), "values", OF_VALUES, 3),
    "wide ridge": (js.Ridge(1.0), "values", OF_VALUES[:2], 30),
    "kernel ridge": (js.KernelRidge(0.1), "values", OF_VALUES, 3),
    "wide kernel ridge": (js.KernelRidge(0.1, js.kernels.Matern(4.0), True), "values", OF_VALUES[:2], 30),
    "neighbours": (js.KNNRegressor(3), "values", OF_VALUES, 3),
    "poisson": (js.Poisson(), "counts", OF_COUNTS, 3),
    **{
        f"{name}, {classes} classes": (learner, classes, losses, 3)
        for classes in (2, 3)
        for name, learner, losses in [
            ("ridge", js.RidgeClassifier(), OF_MARGINS),
            ("logistic", js.Logistic(), OF_LOGITS),
            ("svm", js.SVM(), OF_MARGINS),
            ("kernel svm", js.SVM(kernel=js.kernels.RBF()), OF_MARGINS),
            ("votes", js.KNNClassifier(4), OF_VOTES),
            ("adaboost", js.AdaBoost(4), OF_MARGINS),
        ]
    },
}
QUICK = ("ridge", "least squares", "neighbours", "ridge, 2 classes")
KINDS = ("plain", "binary", "repeated", "far-row", "rare-column", "offset", "outlier", "large")


@functools.cache
def without_fast_path(cls):
    return type("Real", (cls,), {"refits": js.Learner.refits})


@functools.lru_cache(maxsize=64)
def with_real_refits(path, kind, seed):
    learner, task, _, d = PATHS[path]
    X, y = sample(task, kind, seed, d)
    settings = {
        field.name: getattr(learner, field.name) for field in dataclasses.fields(learner) if field.init
    }
    real = without_fast_path(type(learner))(**settings)
    return X, y, js.leave_two_out(real, X, y, dtype=np.float64)


def table_error(found, table, kind, spared):
    """Relative to an entry, or to a typical one if that is larger. NaN is a flag. `spared` may be off."""
    typical = np.full(table.shape[1:], max(np.nanmedian(abs(table)), 1e-3))
    if kind == "far-row":  # its predictions are large, and may cross 0
        typical[5] = max(typical[5].max(), np.nanmax(abs(table[:, 5])))
    errors = np.nan_to_num(abs(found - table) / (abs(table) + typical)).reshape(N * N, -1).max(axis=1)
    return np.sort(errors)[-1 - spared]


def has_near_tie(table, y):
    """Scores that differ, but by so little that float32 takes them for a tie."""
    gaps = abs(margin(table, y))
    return np.any((gaps > 1e-9) & (gaps < 1e-4))


def splits_a_tie(found, table, y):
    """An exact tie that an ill-conditioned fit has moved by more than a tie's width."""
    return np.any((abs(margin(table, y)) <= 1e-9) & (abs(margin(found, y)) > 2e-5))


def moment_error(s, table):
    held_out = np.diag(table)
    changes = (table - held_out)[~np.eye(N, dtype=bool)]
    expected = np.array(
        [held_out.mean(), abs(changes).mean(), np.hypot.reduce(changes) / len(changes) ** 0.5]
    )
    found = np.array([s.estimate, s.beta(1), s.beta(2)])
    # Changes within the rounding of the losses get advice, or cannot move an interval.
    return np.max(abs(found - expected) / (expected + 1e-4 * expected[0] + 1e-30))


def faults(path, dtype, seeds, loss_count):
    """What is wrong without a flag, and the kinds of data on which something was flagged."""
    learner, task, losses, _ = PATHS[path]
    # Two splits that float32 cannot tell apart are tied, so a few refits may take the other.
    spared = 10 if "adaboost" in path and dtype == np.float32 else 0
    wrong, flagged = [], set()
    for kind in KINDS if isinstance(task, str) else KINDS[:-2]:
        for seed in range(seeds):
            X, y, table = with_real_refits(path, kind, seed)
            found = js.leave_two_out(learner, X, y, dtype=dtype)
            errors = {"table": table_error(found, table, kind, spared)}
            flagged |= {kind} if np.isnan(found).any() else set()
            is_split = "svm" in path and kind == "rare-column" and splits_a_tie(found, table, y)
            for k, (loss, reference) in enumerate(losses[:loss_count]):
                expected = reference(table, y.astype(float) if isinstance(task, str) else y)
                s = js.stability(learner, X, y, loss=loss, dtype=dtype)
                flagged |= set() if s.ok else {kind}
                undecided = (
                    reference is zero_one and dtype == np.float32 and (is_split or has_near_tie(table, y))
                )
                if s.ok and np.isfinite(expected).all() and not undecided:
                    errors[repr(loss)] = moment_error(s, expected)
                if k == 1:
                    found = js.leave_two_out(learner, X, y, loss=loss, dtype=dtype)
                    errors["table of losses"] = table_error(found, expected, kind, spared) / 2
            wrong += [(kind, seed, *each) for each in errors.items() if not each[1] < ALLOWED[dtype]]
    return wrong, flagged


@pytest.fixture(autouse=True)
def flags_are_read_from_results():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@pytest.mark.parametrize("path", QUICK)
def test_float32_is_right_or_flagged(path):
    wrong, flagged = faults(path, np.float32, seeds=3, loss_count=1)
    assert wrong == [] and not flagged & {"plain", "binary", "repeated"}


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_every_path_and_loss_is_right_or_flagged(path):
    for dtype in ALLOWED:
        wrong, flagged = faults(path, dtype, seeds=3 if "svm" in path else 8, loss_count=None)
        assert wrong == [] and not flagged & {"plain", "binary", "repeated"}, dtype
    jax.clear_caches()


def outlying(value):
    X, y = sample("values", "plain", 0, 3)
    y[3] = value
    return X, y


def test_an_outlier_spoils_only_what_its_rounding_reaches():
    X, y = outlying(1e12)
    with pytest.warns(RuntimeWarning, match="y in row 3 is so far from the rest"):
        table = js.leave_two_out(js.Ridge(), X, y, dtype=X.dtype)
    touches = (np.arange(N) == 3)[:, None] | (np.arange(N) == 3)
    np.testing.assert_array_equal(np.isnan(table), touches)
    with pytest.warns(RuntimeWarning, match="row 3"):
        assert np.flatnonzero(np.isnan(js.leave_one_out(js.Ridge(), X, y, dtype=X.dtype))).tolist() == [3]
    clipped = js.stability(js.Ridge(), X, y, loss=CLIPPED[0], dtype=X.dtype)
    assert [(each.name, each.rows) for each in clipped.findings if each.fails] == [("precision", (3,))]
    assert js.stability(js.Ridge(), *outlying(1e8), loss=L.Squared(), dtype=X.dtype).ok
    assert js.stability(js.Ridge(), *outlying(300), loss=CLIPPED[0], dtype=X.dtype).ok


@pytest.mark.slow
def test_an_outlier_is_flagged_in_every_workflow():
    (X, y), ridge, loss = outlying(1e12), js.Ridge(), CLIPPED[0]
    assert not js.stability(ridge, X, y, loss=loss, groups=np.arange(N) // 2, dtype=X.dtype).ok
    assert not js.stability_curves(ridge, X, y, loss=loss, dtype=X.dtype).ok
    assert not js.compare(ridge, js.Ridge(2.0), X, y, loss=loss, dtype=X.dtype).ok
    assert not js.select(ridge, X, y, loss=loss, grid={"alpha": [1, 2]}, dtype=X.dtype).ok
    assert not jax.jit(lambda y: js.assess(ridge, X, y, loss=loss).ok)(y)
    assert np.isnan(jax.jit(lambda y: js.leave_one_out(ridge, X, y))(y)[3])


def test_a_wide_fit_keeps_a_large_columns_small_coefficient():
    X, y = sample("values", "plain", 0, 30)
    X[:, 0] *= 3e3
    expected = ridge_predictor(1.0)(X.astype(float), y.astype(float), X[::-1] * 2.0)
    np.testing.assert_allclose(
        js.fit(js.Ridge(), X, y, dtype=X.dtype).predict(X[::-1] * 2), expected, atol=2e-3
    )


def test_a_column_that_nearly_only_two_rows_use_is_right_or_flagged():
    X, y = sample("values", "plain", 0, 3)
    outcomes = []
    for leak in np.geomspace(1e-3, 1e-1, 40):
        rare = np.column_stack([leak * X[:, 0] + np.isin(np.arange(N), (2, 7)), X[:, 1:]]).astype(np.float32)
        narrow, wide = (js.stability(js.Ridge(0.0), rare, y, loss=L.Squared(), dtype=t) for t in ALLOWED)
        outcomes.append(narrow.ok)
        assert not narrow.ok or np.allclose(narrow.betas, wide.betas, rtol=2e-3, atol=0), leak
    assert outcomes[-1] and not outcomes[0]


def test_a_refits_vanishing_mean_is_no_failure():
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(41, 3)), np.append(rng.poisson(3, 40) + 1, 1e4)
    X[[-1, 0, 1], 0] = 3, 6, -12
    table = js.leave_two_out(without_fast_path(js.Poisson)(), X, y, dtype=X.dtype)
    assert np.min(table / np.diag(table)) < 1e-17
    s = js.stability(js.Poisson(), X, y, loss=L.PoissonDeviance(), dtype=X.dtype)
    assert_moments_match(s, OF_COUNTS[0][1](table, y), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [5e6, 1e9])
def test_large_counts_give_float64s_moments(mean):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)).astype(np.float32)
    y = rng.poisson(mean * np.exp(0.1 * X[:, 0].astype(float))).astype(np.float32)
    narrow, wide = (js.stability(js.Poisson(), X, y, loss=L.PoissonDeviance(), dtype=t) for t in ALLOWED)
    assert narrow.ok
    np.testing.assert_allclose([narrow.estimate, narrow.beta(2)], [wide.estimate, wide.beta(2)], rtol=2e-3)


@pytest.mark.parametrize(
    ("loss", "output", "prediction", "y", "expected"),
    [
        (L.PoissonDeviance(), "value", 2**30 + 2**15, 2**30, 1 - 2 / 3 * 2**-15),
        (L.PoissonDeviance(), "value", 3, 0, 6),
        (L.Log(), "logits", [30, 0, 0], 0, 2 * np.exp(-30)),
        (L.Log(), "probabilities", 1e-10, 0, 1e-10),
        (L.Brier(), "logits", 20, 1, np.exp(-40)),
        (L.Brier(), "logits", [20, 0, 0], 0, 3 * np.exp(-40)),
    ],
)
def test_no_loss_cancels(loss, output, prediction, y, expected):
    found = jax.jit(loss.replace(output=output))(np.float32(prediction), np.float32(y))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "learner",
    [
        js.RidgeClassifier(),
        *(pytest.param(each, marks=pytest.mark.slow) for each in (js.SVM(), js.Logistic())),
    ],
)
def test_ties_go_to_the_first_class_in_any_order(learner):
    """Each row has a twin of the other class, so the full fit, and one without both twins, is all ties."""
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.integers(0, 2, (N // 2, 3)), (2, 1)) * 0.3, np.arange(N) // (N // 2)
    for dtype in ALLOWED:
        for order in (rng.permutation(N) for _ in range(4)):
            table = js.leave_two_out(learner, X[order], y[order], loss=L.ZeroOne(), dtype=dtype)
            back = np.argsort(order)
            np.testing.assert_array_equal(table[np.roll(back, N // 2), back], y)
            assert not js.fit(learner, X[order], y[order], dtype=dtype).predict(X).any()


@pytest.mark.slow
def test_an_svm_on_binary_columns_has_one_estimate():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.integers(0, 2, (60, 5))
        y = X[:, 0] + X[:, 1] + rng.normal(size=60) > 1
        orders = [rng.permutation(60) for _ in range(4)]
        found = [
            js.leave_one_out(js.SVM(), X[order], y[order], loss=L.ZeroOne(), dtype=dtype).sum()
            for order in orders
            for dtype in ALLOWED
        ]
        assert len(set(found)) == 1, seed


def test_scores_that_are_all_near_a_tie_are_flagged():
    X, y = sample(2, "plain", 0, 3)
    s = js.stability(js.RidgeClassifier(1e9, intercept=False), X, y, loss=L.ZeroOne(), dtype=X.dtype)
    assert names(s, fails=True) == {"precision"}
