"""Learners written from public names alone get what the built-ins get."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import assert_moments_match, names, refit_table, regression, ridge_predictor

import jaxstab as js
from jaxstab import extend

X, Y = regression(12, 2)
SQUARED = js.losses.Squared()
TABLE = refit_table(ridge_predictor(1.0, intercept=False), X, Y)
GROUPS = np.array([0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 4])


class Ridge(js.Learner):
    def fit(self, X, y):
        return jnp.linalg.solve(X.T @ X + jnp.eye(X.shape[1]), X.T @ y)

    def predict(self, model, x):
        return x @ model


class Factored(Ridge):
    def refits(self, X, y):
        U = X @ jnp.linalg.inv(jnp.linalg.cholesky(X.T @ X + jnp.eye(X.shape[1]))).T
        return extend.FactoredSmoother.of(self, X, y, U)


class Stored(Ridge):
    def refits(self, X, y):
        return extend.StoredSmoother.of(self, X, y, jnp.linalg.inv(X @ X.T + jnp.eye(len(X))), 1.0)


class Blocks(extend.BlockRefits):
    hat: jax.Array

    def without_two(self, singles, i, j):
        raise AssertionError("all pairs must come by blocks")

    def without_block(self, singles, rows, columns):
        m, e = 1 - jnp.diag(self.hat), self.y - self.hat @ self.y
        i, j = extend.indices(rows)[:, None], extend.indices(columns)[None]
        h = jnp.where(i == j, 0, self.hat[i, j])
        on_j, on_i = (
            self.y[b] - (m[a] * e[b] + h * e[a]) / (m[a] * m[b] - h**2) for a, b in ((i, j), (j, i))
        )
        return on_j, on_i, jnp.zeros(h.shape, jnp.int32)

    def refit_cost(self, width):
        return extend.Work(single_tile=self.n, pair_tile=1024, pair_flops=20)


class ByBlocks(Ridge):
    def refits(self, X, y):
        return Blocks(self, X, y, X @ jnp.linalg.solve(X.T @ X + jnp.eye(X.shape[1]), X.T))


@pytest.mark.parametrize("learner", [Factored(), Stored(), ByBlocks()], ids=repr)
def test_a_ridge_from_public_names_takes_the_blocked_path(learner, monkeypatch):
    monkeypatch.setattr(extend.FactoredSmoother.__base__, "without_two", Blocks.without_two)
    assert_moments_match(js.stability(learner, X, Y, loss=SQUARED, pairs="all"), (TABLE - Y) ** 2)


def test_a_smoother_gets_groups_and_the_fused_kernel():
    predict = ridge_predictor(1.0, intercept=False)
    expected = np.concatenate([predict(X[g != GROUPS], Y[g != GROUPS], X[g == GROUPS]) for g in range(5)])
    np.testing.assert_allclose(js.leave_one_out(Factored(), X, Y, groups=GROUPS), expected, rtol=1e-9)
    fused = js.stability(Factored(), X, Y, loss=SQUARED, pairs="all", backend="pallas")
    assert_moments_match(fused, (TABLE - Y) ** 2)


def test_fields_with_everyday_names_are_no_hooks():
    class Prepared(js.Refits):
        cost: float
        status: float
        flags: float
        block: float

    class Named(Ridge):
        cost: float = 1.0
        status: str = "new"
        options: tuple[int, ...] = ()

        def refits(self, X, y):
            return Prepared(self, X, y, 1.0, 2.0, 3.0, 4.0)

    np.testing.assert_allclose(js.leave_one_out(Named(), X, Y), np.diag(TABLE), rtol=1e-9)


class OnHost(extend.HostLearner):
    def fit(self, table, y):
        table = np.asarray(table)
        return np.linalg.solve(table.T @ table + np.eye(2), table.T @ y)

    def predict(self, model, table):
        return np.asarray(table) @ model


@pytest.mark.parametrize("hold", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
def test_a_host_learner_gets_rows_of_any_table(hold):
    np.testing.assert_allclose(js.leave_two_out(OnHost(), hold(X), Y), TABLE, rtol=1e-9)
    np.testing.assert_allclose(js.fit(OnHost(), hold(X), Y).predict(hold(X)), X @ OnHost().fit(X, Y))


def test_a_host_learners_bad_refit_is_flagged_with_its_row():
    class NeedsTheLargest(OnHost):
        def fit(self, table, y):
            return super().fit(table, y), y.max() == Y.max()

        def predict(self, model, table):
            return super().predict(model[0], table)

        def converged(self, model):
            return model[1]

    result = js.assess(NeedsTheLargest(), X, Y, loss=SQUARED)
    assert (result.findings[0].name, result.findings[0].rows) == ("not-converged", (Y.argmax(),))


class Same(extend.Wrapper):
    learner: js.Learner


class Odd(Ridge):
    ODD = extend.Kind("odd", "The inputs are odd", "Mend them.")

    def fit_status(self, model):
        return jnp.int32(extend.UNDETERMINED)

    def status_flags(self, status):
        return extend.Flags().add(extend.Kind("cause", "It has a cause", "Mend it."), status != 0)

    def input_flags(self, X, y):
        return extend.Flags().add(self.ODD, True)


@pytest.mark.parametrize("wrap", [Same, js.Pipeline, lambda learner: Same(js.Pipeline(learner))])
def test_a_wrapper_forwards_the_whole_contract(wrap):
    assert set(names(js.fit(wrap(Odd()), X, Y))) == {"odd", "cause", "undetermined"}
    with pytest.raises(ValueError, match="negative"):
        js.fit(wrap(js.Poisson()), X, Y)
    wrapped = wrap(js.Logistic(classes=3))
    assert (wrapped.output, wrapped.classes, wrapped.has_fit_weighted) == ("logits", 3, True)
    assert wrapped.compiler_options == js.Logistic().compiler_options
    assert not wrap(Ridge()).has_fit_weighted


def test_tuned_refuses_what_its_learner_refuses():
    with pytest.raises(ValueError, match="negative"):
        js.assess(js.Tuned(js.Poisson()), X, Y, loss=SQUARED)


@pytest.mark.parametrize(
    "learner",
    [
        js.Pipeline(js.Standardize(), js.Tuned(js.Ridge(), steps=4)),
        js.Tuned(js.Pipeline(js.Standardize(), js.Ridge()), steps=4),
    ],
    ids=["tuned-inside", "tuned-outside"],
)
def test_tuned_and_pipeline_nest_in_either_order_with_groups(learner):
    groups = np.arange(12) // 3
    found = js.leave_two_out(learner, X, Y, groups=groups, loss=SQUARED)
    for g, h in itertools.permutations(range(4), 2):
        kept, held = ~np.isin(groups, [g, h]), groups == h
        fitted = js.fit(learner, X[kept], Y[kept], groups=groups[kept])
        expected = np.mean((fitted.predict(X[held]) - Y[held]) ** 2)
        np.testing.assert_allclose(found[g, h], expected, rtol=1e-6)


def test_a_wrapper_on_the_host_refits_on_the_host():
    class Mean(js.extend.HostLearner):
        def fit(self, words, y):
            return np.mean(y)

        def predict(self, mean, words):
            return np.full(len(words), mean)

    class Around(js.extend.Wrapper, js.extend.HostLearner):
        learner: js.Learner

    assert js.leave_one_out(Around(Mean()), ["a", "b", "c"], [1, 3, 5]).tolist() == [4, 3, 2]
