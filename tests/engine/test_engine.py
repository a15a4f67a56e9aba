import _thread
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    SlowRidge,
    Smoother,
    assert_moments_match,
    fold_table,
    names,
    refit_table,
    regression,
    ridge_predictor,
)

import jaxstab as js
from jaxstab._data.groups import Grouping
from jaxstab._engine.moments import Moments, Sums
from jaxstab._engine.plans import Bands, Blocks, pair_count, planned, sample_pairs
from jaxstab._results.moments import Pairs

SQUARED = js.losses.Squared()


def smooth(X, y, at):
    weights = np.exp(-((at[:, None] - X) ** 2).sum(axis=2))
    return weights @ y / weights.sum(axis=1)


@pytest.mark.parametrize("n", [3, 20])
def test_general_path_equals_refits(n):
    X, y = regression(n, 3)
    table = refit_table(smooth, X, y)
    np.testing.assert_allclose(js.leave_two_out(Smoother(), X, y, loss=SQUARED), (table - y) ** 2, rtol=1e-9)
    assert_moments_match(js.stability(Smoother(), X, y, loss=SQUARED), (table - y) ** 2)


def test_a_table_filled_by_several_threads_equals_refits(monkeypatch):
    monkeypatch.setattr("jaxstab._engine.job._lane_count", lambda job: min(3, job.tiles))
    X, y = regression(9, 2)
    table = js.leave_two_out(js.Ridge(1.0), X, y, tile=4)
    np.testing.assert_allclose(table, refit_table(ridge_predictor(1.0), X, y), rtol=1e-10)


def test_fit_gets_the_kept_rows_in_order():
    class Positional(js.Learner):
        def fit(self, X, y):
            return jnp.arange(len(y), dtype=y.dtype) @ y

        def predict(self, model, x):
            return model

    X, y = regression(7, 1)
    expected = refit_table(lambda X, y, at: np.full(len(at), np.arange(len(y)) @ y), X, y)
    np.testing.assert_allclose(js.leave_two_out(Positional(), X, y), expected, rtol=1e-12)


def test_data_may_be_a_pytree_and_y_may_be_none():
    class Mean(js.Learner):
        def fit(self, X, y):
            return jnp.mean(X["a"] * X["b"].astype(float))

        def predict(self, model, x):
            return x["a"] * x["b"].astype(float) - model

    a, b = np.random.default_rng(0).normal(size=9), np.arange(9)
    s = js.stability(Mean(), {"a": a, "b": b}, loss=lambda error, y: error**2)
    np.testing.assert_allclose(s.estimate, np.var(a * b) * (9 / 8) ** 2)


def visited(tiling):
    i, j, valid = jax.device_get(
        jax.jit(jax.vmap(type(tiling).tile, (None, 0)))(tiling, np.arange(tiling.tiles, dtype=np.int32))[:3]
    )
    i, j = np.broadcast_arrays(i[:, :, None], j[:, None]) if valid.ndim == 3 else (i, j)
    return list(zip(np.minimum(i, j)[valid].tolist(), np.maximum(i, j)[valid].tolist(), strict=True))


@pytest.mark.parametrize(("n", "size"), [(3, 1), (8, 2), (9, 4), (50, 16)])
def test_tilings_visit_each_pair_once(n, size):
    expected = [(i, j) for i in range(n) for j in range(i + 1, n)]
    assert (
        sorted(visited(Blocks(len(expected), size, n)))
        == sorted(visited(planned(Pairs(n), size)))
        == expected
    )


def test_sampled_pairs_are_distinct_balanced_and_hold_the_influential():
    plan = sample_pairs(np.arange(60.0), 600, None)
    pairs = visited(planned(plan, 64))
    assert plan.count == 600 and len(set(pairs)) == len(pairs) <= 600
    top = range(60 - len(plan.influential), 60)
    assert {(i, j) for i in top for j in top if i < j} <= set(pairs)
    assert np.ptp(np.bincount(np.ravel(pairs))[: top.start]) <= 2


def test_tile_indices_do_not_wrap_at_a_million_rows():
    n = 1_000_003
    blocks = Blocks(Pairs(n).count, 256, n)
    last = blocks.tile(jnp.int32(blocks.tiles - 1))
    assert min(last.i.min(), last.j.min()) >= 0 and max(last.i.max(), last.j.max()) < n
    assert last.valid.any()


def test_sampled_moments_are_unbiased_and_their_error_is_honest():
    X, y = regression(80, 20)
    exact = js.stability(js.Ridge(), X, y, loss=SQUARED, pairs="all")
    draws = [js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=640, key=seed) for seed in range(200)]
    for read in (lambda s: s.cross, lambda s: s.beta(2) ** 2, lambda s: s.v_del, lambda s: s.influence[5]):
        values = np.array([read(s) for s in draws])
        assert abs(values.mean() - read(exact)) < 4 * values.std() / 200**0.5 + 0.01 * abs(read(exact))
    spread = np.std([s.cross for s in draws])
    assert 0.8 < np.mean([s.cross_error for s in draws]) / spread < 1.4
    assert str(draws[0].pairs) == "640 sampled pairs of 3,160"
    assert js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=draws[3].pairs) == draws[3]


def test_bands_give_the_moments_of_the_same_pairs_one_by_one(monkeypatch):
    X, y = regression(80, 20)
    listed = js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=640)
    monkeypatch.setattr(Bands, "suit", lambda plan: True)
    banded = js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=listed.pairs, tile=1024)
    for name in ("betas", "cross", "cross_error", "influence", "v_del"):
        np.testing.assert_allclose(getattr(banded, name), getattr(listed, name), rtol=1e-9)


def test_auto_takes_all_pairs_while_that_is_cheap():
    assert pair_count("auto", 1000, 100, sparse=False) == 499_500
    assert pair_count("auto", 10**6, 100, sparse=False) == 16 * 10**6
    assert pair_count("auto", 10**6, 100, sparse=True) == 10**6 * (10**6 - 1) // 2
    assert pair_count(10**9, 10, 100, sparse=False) == 45


def test_high_orders_do_not_underflow_in_float32():
    X, y = regression(20, 3)
    exact = js.stability(js.Ridge(), X, y, loss=SQUARED)
    tiny = js.stability(js.Ridge(), X, y * 1e-4, loss=SQUARED, dtype=np.float32, tile=8)
    np.testing.assert_allclose(tiny.betas, exact.betas * 1e-8, rtol=1e-4)
    assert "precision" in names(js.stability(js.Ridge(), X, y * 1e12, loss=SQUARED, dtype=np.float32, tile=8))
    with pytest.raises(ValueError, match="orders="):
        exact.beta(3)


def test_threads_give_the_traced_result_every_time(x64):
    X, y = regression(2100, 3)

    def measure():
        return js.stability(js.Ridge(), X, y, loss=SQUARED, pairs="all")

    plain, traced = measure(), jax.jit(measure)()
    assert measure() == plain
    np.testing.assert_allclose(plain.betas, traced.betas, rtol=1e-10)
    np.testing.assert_allclose(plain.influence, traced.influence, atol=1e-14)


def test_two_solves_in_one_fit_do_not_hang():
    class TwoSolves(js.Learner):
        def fit(self, X, y):
            gram, eye = X.T @ X, jnp.eye(X.shape[1])
            return (jnp.linalg.solve(gram + eye, X.T @ y) + jnp.linalg.solve(gram + 2 * eye, X.T @ y)) / 2

        def predict(self, model, x):
            return x @ model

    X, y = regression(70, 60)
    both = [js.leave_one_out(js.Ridge(alpha, intercept=False), X, y) for alpha in (1.0, 2.0)]
    s = js.stability(TwoSolves(), X, y, loss=SQUARED, pairs="all")
    np.testing.assert_allclose(s.losses, (np.mean(both, axis=0) - y) ** 2, rtol=1e-7)


class Fragile(js.Learner):
    """Fails, by NaN or by its own report, when all the rows `missing` are gone. X holds row numbers."""

    missing: tuple[int, ...]
    # A leaf, so that both ways to fail share their programs.
    reports: np.ndarray

    def fit(self, X, y):
        return jnp.mean(y), ~jnp.isin(jnp.array(self.missing, X.dtype), X[:, 0]).any()

    def predict(self, model, x):
        return jnp.where(model[1] & ~self.reports, jnp.nan, model[0])

    def converged(self, model):
        return ~(model[1] & self.reports)


@pytest.mark.parametrize(("reports", "name"), [(False, "not-finite"), (True, "not-converged")])
def test_a_failed_pair_is_named_and_never_averaged(reports, name):
    X, y = np.arange(100.0), regression(100, 1)[1]
    result = js.assess(Fragile((3, 70), np.array(reports)), X, y, loss=SQUARED)
    assert (result.ok, result.lower, result.upper) == (False, -np.inf, np.inf)
    assert [(f.name, f.rows) for f in result.findings] == [(name, (3, 70))]
    with pytest.raises(js.ResultError, match="rows 3, 70"):
        result.check()
    assert "FAILED" in str(result)


def test_failed_refits_are_nan_with_a_warning():
    with pytest.warns(RuntimeWarning, match="rows 1, 4"):
        table = js.leave_two_out(Fragile((1, 4), np.array(True)), np.arange(6.0), np.arange(6.0))
    assert np.argwhere(np.isnan(table)).tolist() == [[1, 4], [4, 1]]


def test_subtracting_rounded_losses_draws_advice():
    class Sluggish(Smoother):
        def predict(self, model, x):
            return 1e-4 * jnp.mean(model[1])

    X, y = regression(20, 3)
    assert names(js.stability(Sluggish(), X, y, loss=SQUARED, dtype=np.float32)) == {"near-rounding"}


def group_table(predict, X, y, groups):
    """Entry [i, j]: the mean loss on group j without groups i and j."""
    losses = (fold_table(predict, X, y, groups) - y) ** 2
    return np.array([np.bincount(groups, row) for row in losses]) / np.bincount(groups)


class WeightedRidge(SlowRidge):
    def fit_weighted(self, X, y, weights):
        return js.Ridge.fit_weighted(self, X, y, weights)


@pytest.mark.parametrize(
    "learner", [js.Ridge(), WeightedRidge(), Smoother()], ids=["closed", "weighted", "user"]
)
def test_unequal_groups_equal_refits(learner):
    X, y = regression(13, 3)
    groups = np.array(list("cabacdbeaedca"))
    predict = smooth if isinstance(learner, Smoother) else ridge_predictor(1.0)
    table = group_table(predict, X, y, np.unique(groups, return_inverse=True)[1])
    result = js.assess(learner, X, y, loss=SQUARED, groups=groups)
    assert_moments_match(result.stability, table)
    assert result.unit == "group"


# Three classes of size, the largest too wide for the closed form.
LOPSIDED = np.random.default_rng(0).permutation(
    np.repeat(np.arange(26), [1] * 14 + [2] * 4 + [9] * 6 + [11, 70])
)


@pytest.mark.parametrize("columns", [3, 160], ids=["tall", "wide"])
def test_groups_of_very_different_sizes_equal_refits(columns):
    X, y = regression(len(LOPSIDED), columns)

    def by_normal_equations(X, y, at):
        centred = X - X.mean(axis=0)
        coef = np.linalg.solve(centred.T @ centred + np.eye(columns), centred.T @ y)
        return (at - X.mean(axis=0)) @ coef + y.mean()

    table = group_table(by_normal_equations, X, y, LOPSIDED)
    found = js.leave_two_out(js.Ridge(), X, y, loss=SQUARED, groups=LOPSIDED)
    np.testing.assert_allclose(found, table, rtol=1e-8)


def test_groups_of_very_different_sizes_can_be_mapped_and_differentiated(x64):
    groups = np.repeat(np.arange(13), [1] * 12 + [20])
    X, y = regression(len(groups), 3)

    def beta(alpha):
        return js.stability(js.Ridge(alpha), X, y, loss=SQUARED, groups=groups, orders=2).beta(2)

    def by_refits(alpha):
        table = group_table(ridge_predictor(alpha), X, y, groups)
        return np.sqrt(np.sum((table - table.diagonal()) ** 2) / (13 * 12))

    alphas = np.array([0.5, 4.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(beta)))(alphas)
    np.testing.assert_allclose(values, list(map(by_refits, alphas)), rtol=1e-9)
    differences = [(by_refits(alpha + 1e-5) - by_refits(alpha - 1e-5)) / 2e-5 for alpha in alphas]
    np.testing.assert_allclose(slopes, differences, rtol=1e-5)


def test_a_column_that_only_one_large_group_uses_is_flagged():
    groups = np.repeat(np.arange(13), [1] * 12 + [20])
    X, y = regression(len(groups), 3)
    X[:12, 0] = 0
    result = js.stability(js.Ridge(0.0), X, y, loss=SQUARED, groups=groups)
    assert [(f.name, f.rows) for f in result.findings if f.fails] == [("undetermined", (12,))]


@pytest.mark.parametrize("seed", range(5))
def test_a_grouping_holds_each_row_once_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    sizes = np.ceil(rng.pareto(0.8, 300)).astype(int)
    codes = rng.permutation(np.repeat(np.arange(300), sizes))
    grouping, values = Grouping.of(codes), rng.normal(size=len(codes))
    rows = np.concatenate([table.ravel() for table in grouping.tables()])
    assert sorted(rows[rows < len(codes)]) == list(range(len(codes))) and len(rows) <= 3 * len(codes)
    np.testing.assert_allclose(grouping.reduce(values, "mean"), np.bincount(codes, values) / sizes)


def test_held_out_predictions_with_groups_follow_the_rows():
    X, y = regression(12, 3)
    groups = np.arange(12) % 4
    expected = [ridge_predictor(1.0)(X[groups != g], y[groups != g], X[k]) for k, g in enumerate(groups)]
    np.testing.assert_allclose(js.leave_one_out(SlowRidge(), X, y, groups=groups), expected, rtol=1e-9)


def test_a_long_run_shows_progress_and_can_be_interrupted(capsys):
    X, y = (values.astype(np.float32) for values in regression(2_000_000, 1))
    written, stop = [], threading.Event()

    def interrupt_once_running():
        while not stop.wait(0.05):
            written.append(capsys.readouterr().err)
            # The bar is drawn again only once tiles are done, when the main thread is waiting for the lanes.
            if "".join(written).count("refits") > 2:
                return _thread.interrupt_main()

    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_running).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            js.stability(js.Ridge(), X, y, loss=SQUARED, pairs="all", progress=True)
    finally:
        stop.set()
        signal.signal(signal.SIGINT, inherited)
    assert "%" in "".join(written)


def test_sizes_beyond_the_limits_are_refused_with_a_remedy():
    X, y = regression(400_000, 1)
    with pytest.raises(MemoryError, match=r"GB.*js\.stability"):
        js.leave_two_out(Smoother(), X, y)
    with pytest.raises(ValueError, match='pairs="auto"'):
        js.stability(Smoother(), X, y, loss=SQUARED, pairs="all")


def test_totals_keep_their_value_where_a_number_over_itself_is_not_one(monkeypatch):
    """As in float32 on a GPU, where the error would compound over the tiles."""
    monkeypatch.setattr("jaxstab._engine.moments.safe_divide", lambda a, b: a / b * (1 - 2**-23))
    moments = Moments((2.0, 16.0))
    sums = Sums(np.float32(3), np.ones((1, 2), np.float32), *np.ones((6, 2), np.float32))
    same = moments._in_units_of(sums, np.float32(3))
    for before, after in zip(sums, same, strict=True):
        np.testing.assert_array_equal(after, before)
    np.testing.assert_allclose(moments._in_units_of(sums, np.float32(6)).powers, [[2**-2, 2**-16]], rtol=1e-5)
