import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_moments_match, classification, names, refit_table, regression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxstab as js
from jaxstab._learners import neighbours as neighbours_search

ZERO_ONE, N = js.losses.ZeroOne(), 14


def nearest_rows(X, at, k, exclude_own=False):
    """The tie rule in NumPy: squares added column by column, then a stable sort."""
    distances = sum((at[:, None, c] - X[:, c]) ** 2 for c in range(X.shape[1]))
    if exclude_own:
        np.fill_diagonal(distances, np.inf)
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def vote_shares(X, y, at, k=3):
    return np.eye(3)[y[nearest_rows(X, at, k)]].sum(axis=1) / k


def features(kind, n, d=3, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "continuous": rng.normal(size=(n, d)),
        "discrete": rng.integers(2, size=(n, d)).astype(float),
        # Equal in exact arithmetic, and told apart only by rounding.
        "tenths": rng.integers(n // 100 + 4, size=(n, d)) * 0.1,
        "duplicates": rng.normal(size=(n // 4, d))[rng.integers(n // 4, size=n)],
        "offset": 1e4 + rng.normal(size=(n, d)),
        "far clusters": 1e3 * rng.integers(2, size=(n, 1)) + 0.01 * rng.normal(size=(n, d)),
        "constant": np.ones((n, d)),
    }[kind]


KINDS = ["continuous", "discrete", "tenths", "duplicates", "offset", "far clusters", "constant"]


class SlowKNN(js.KNNClassifier):
    def fit(self, X, y):
        return super().fit(X, y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_fast_path_and_real_refits_follow_the_tie_rule(dtype):
    for seed, kind in enumerate(KINDS):
        X, y = features(kind, N, seed=seed).astype(dtype), classification(N, 1, 3, seed)[1]
        expected = refit_table(vote_shares, X, y).astype(dtype)
        for learner in (js.KNNClassifier(3), SlowKNN(3)):
            if kind == "offset" and dtype == np.float32:
                X = X - 9_900  # beyond this the engine flags the data's lost digits
            table = js.leave_two_out(learner, X, y)
            assert table.dtype == dtype
            np.testing.assert_array_equal(table, expected, err_msg=kind)


@pytest.mark.parametrize("tile", [None, 7])
def test_moments_from_the_changing_pairs_alone(tile):
    for seed, kind in enumerate(KINDS):
        X, y = features(kind, N, seed=seed), classification(N, 1, 3, seed)[1]
        s = js.stability(js.KNNClassifier(3), X, y, loss=ZERO_ONE, tile=tile)
        assert_moments_match(s, 1.0 * (refit_table(vote_shares, X, y).argmax(axis=2) != y))
        assert s.pairs.is_all and s.beta(2) ** 2 <= 3 / (N - 1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_shortlist_never_changes_a_neighbour(dtype, monkeypatch):
    monkeypatch.setattr(neighbours_search, "_FEWEST_ROWS", 0)
    n, count = 701, 4

    @jax.jit
    def lists(X):
        table = neighbours_search.table_of(X, jnp.ones(n, bool), count)
        assert table.sketch is not None
        return neighbours_search.search(table, X, jnp.arange(n), count).rows

    with jax.enable_x64(dtype == np.float64):
        for kind in KINDS:
            X = features(kind, n).astype(dtype)
            np.testing.assert_array_equal(lists(X), nearest_rows(X, X, count, exclude_own=True), err_msg=kind)


def test_fit_and_predict_agree_with_scikit_learn_on_many_rows():
    X, y = classification(2100, 10, classes=3)
    labels, at = np.array(["x", "y", "z"])[y], X[::-1] + 0.1
    fitted, theirs = js.fit(js.KNNClassifier(), X, labels), KNeighborsClassifier().fit(X, labels)
    np.testing.assert_array_equal(fitted.outputs(at), theirs.predict_proba(at))
    np.testing.assert_array_equal(fitted.predict(at), theirs.predict(at))


def test_regression_with_several_outputs_and_a_large_k():
    X, y = regression(38, 2, outputs=2)
    table, reference = js.leave_two_out(js.KNNRegressor(35), X, y), KNeighborsRegressor(35)
    np.testing.assert_allclose(table, refit_table(lambda X, y, at: y[nearest_rows(X, at, 35)].mean(1), X, y))
    np.testing.assert_allclose(table[0, 0], reference.fit(X[1:], y[1:]).predict(X[:1])[0])


def test_refits_predict_on_any_row(x64):
    @jax.jit
    def everything(X, y):
        refits, rows = js.KNNClassifier(3, classes=3).refits(X, y), jnp.arange(N)
        return refits.predict_without(refits.without_one(rows), rows, rows), refits.fitted()

    for kind in KINDS:
        X, y = features(kind, N), classification(N, 1, 3)[1]
        without, fitted = everything(X, y)
        np.testing.assert_array_equal(fitted, vote_shares(X, y, X))
        np.testing.assert_array_equal(
            without, [vote_shares(np.delete(X, i, 0), np.delete(y, i), X) for i in range(N)]
        )


def test_ties_go_to_the_earlier_row_and_the_first_class():
    np.testing.assert_array_equal(
        js.leave_one_out(js.KNNClassifier(1), [0, 1, 2], [0, 0, 1])[:, 1], [0, 0, 0]
    )
    np.testing.assert_array_equal(
        js.leave_one_out(js.KNNClassifier(1), [2, 1, 0], [1, 0, 0])[:, 1], [0, 1, 0]
    )
    assert js.fit(js.KNNClassifier(2), [0, 2], ["b", "a"]).predict([0, 2]).tolist() == ["a", "a"]


def test_a_row_is_left_out_by_index_not_by_distance():
    held_out = js.leave_one_out(js.KNNRegressor(1), [0, 0, 0, 0, 5], [1, 2, 3, 4, 5])
    np.testing.assert_array_equal(held_out, [2, 1, 1, 1, 1])


def test_duplicate_rows_are_named_and_groups_mend_them():
    rng = np.random.default_rng(1)
    X, y = np.tile(rng.normal(size=(50, 3)), (2, 1)), np.tile(rng.integers(2, size=50), 2)
    s = js.stability(js.KNNClassifier(1), X, y, loss=ZERO_ONE)
    assert s.ok and s.estimate == 0 and "duplicates" in names(s)
    grouped = js.leave_one_out(js.KNNClassifier(1), X, y, loss=ZERO_ONE, groups=np.tile(np.arange(50), 2))
    np.testing.assert_array_equal(grouped, y[nearest_rows(X[:50], X[:50], 1, True)[:, 0]] != y[:50])
    assert abs(grouped.mean() - 0.5) < 0.2


def test_unequal_groups_use_weights():
    X, y, groups = features("discrete", N), classification(N, 1, 3)[1], np.arange(N) % 4
    expected = [vote_shares(X[groups != g], y[groups != g], X[j : j + 1])[0] for j, g in enumerate(groups)]
    np.testing.assert_array_equal(js.leave_one_out(js.KNNClassifier(3), X, y, groups=groups), expected)


def test_a_vanished_class_keeps_its_column():
    X, y = features("continuous", N), np.append(np.arange(N - 1) % 2, 2)
    s = js.stability(js.KNNClassifier(3), X, y, loss=ZERO_ONE)
    assert s.ok and s.losses[-1] == 1
    assert [(f.name, f.rows) for f in s.findings] == [("class-vanishes", (N - 1,))]


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_distances_beyond_the_range_of_floats_are_flagged(scale):
    s = js.stability(js.KNNClassifier(3), scale * features("continuous", N), np.arange(N) % 3, loss=ZERO_ONE)
    assert "precision" in names(s, fails=True)


def test_memory_is_linear_in_the_rows():
    def estimate(X, y):
        return js.stability(js.KNNClassifier(classes=2), X, y, loss=ZERO_ONE).cross

    n = 200_000
    shapes = jax.ShapeDtypeStruct((n, 4), np.float32), jax.ShapeDtypeStruct((n,), np.int32)
    held = jax.jit(estimate).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert held < 4 * n * n / (500 if jax.default_backend() == "cpu" else 10)


def test_refusals():
    X, y = regression(6, 2)
    run = functools.partial(js.stability, X=X, y=y, loss=js.losses.Squared())
    for k in (0, 2.5, True):
        with pytest.raises(ValueError, match="positive integer"):
            js.KNNRegressor(k)
    with pytest.raises(ValueError, match="k = 7 rows, but this fit has 6"):
        js.fit(js.KNNRegressor(7), X, y)
    with pytest.raises(ValueError, match="k = 5 rows, but leaving 2 of 6 out keeps 4"):
        run(js.KNNRegressor(5))
    with pytest.raises(ValueError, match="leaving 3 of 6 out keeps 3"):
        run(js.KNNRegressor(4), groups=[0, 0, 0, 1, 1, 2])
