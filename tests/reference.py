"""Independent references for the tests: real refits in plain loops, and the moments of a full table."""

import contextlib
import itertools
import os
import pathlib
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import numpy as np

import jaxstab as js

TOY_X, TOY_Y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])


def regression(n, d, seed=0, outputs=None):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    shape = () if outputs is None else (outputs,)
    return X, X @ rng.normal(size=(d, *shape)) / np.sqrt(d) + rng.normal(size=(n, *shape))


def classification(n, d, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % classes)
    return rng.normal(size=(n, d)) + rng.normal(size=(classes, d))[y] / np.sqrt(d), y


def standardized(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def ridge_predictor(alpha, intercept=True):
    """`(X, y, at) -> predictions`, by least squares on the augmented system."""

    def predict(X, y, at):
        x_mean, y_mean = (X.mean(axis=0), y.mean(axis=0)) if intercept else (0, 0)
        d = X.shape[1]
        A = np.vstack([X - x_mean, np.sqrt(alpha) * np.eye(d)])
        coef = np.linalg.lstsq(A, np.concatenate([y - y_mean, np.zeros((d, *y.shape[1:]))]), rcond=1e-12)[0]
        return (at - x_mean) @ coef + y_mean

    return predict


def refit_table(predict, X, y):
    """Entry [i, j]: the prediction on row j without rows i and j, from `predict(X, y, at)`."""
    n = len(X)
    table = np.empty((n, n, *np.shape(predict(X, y, X[:1]))[1:]))
    for i, j in itertools.combinations_with_replacement(range(n), 2):
        kept = np.setdiff1d(np.arange(n), [i, j])
        table[i, j], table[j, i] = predict(X[kept], y[kept], X[[j, i]])
    return table


def assert_moments_match(s, loss_table, rtol=1e-9):
    """Every quantity of a Stability against the full table of held-out losses."""
    n, losses = len(loss_table), np.diag(loss_table)
    D = loss_table - losses
    off = ~np.eye(n, dtype=bool)
    influence = D.sum(axis=1) / (n - 1)
    without = np.array([loss_table[i, off[i]].mean() for i in range(n)])
    close = {"rtol": rtol, "atol": rtol * np.abs(D).max()}
    assert s.ok, s.findings
    np.testing.assert_allclose(s.losses, losses, **close)
    np.testing.assert_allclose(s.influence, influence, **close)
    np.testing.assert_allclose(s.deleted_changes, losses.mean() - without, **close)
    np.testing.assert_allclose(s.v_del, np.sum((losses.mean() - without) ** 2), rtol=rtol)
    np.testing.assert_allclose(s.cross, (D * D.T)[off].mean(), rtol=rtol, atol=rtol * np.mean(D**2))
    for q in s.orders:
        norm = np.abs(D).max() if np.isinf(q) else np.mean(np.abs(D[off]) ** q) ** (1 / q)
        np.testing.assert_allclose(s.beta(q), norm, rtol=rtol)


def names(result, fails=None):
    return {finding.name for finding in result.findings if fails in (None, finding.fails)}


class Smoother(js.Learner):
    bandwidth: float = 1.0

    symmetric = True

    def fit(self, X, y):
        return X, y

    def predict(self, model, x):
        X, y = model
        return jax.nn.softmax(-((X - x[None]) ** 2).sum(axis=1) / self.bandwidth**2) @ y


class SlowRidge(js.Ridge):
    """Overriding `fit` drops the fast path, so this is Ridge by real refits."""

    def fit(self, X, y):
        return super().fit(X, y)


@contextlib.contextmanager
def count_compilations():
    compiled = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def choosing_as_on(is_cpu, *modules):
    """A context in which these modules take the path that they take on a CPU, or on an accelerator."""
    device = type("Device", (js.extend.Device,), {"is_cpu": is_cpu, "memory_bytes": 2**33})(jax.devices()[0])
    stack = contextlib.ExitStack()
    for module in modules:
        stack.enter_context(mock.patch(f"{module}.Device", current=lambda: device))
    return stack


def run_script(script):
    """What it prints in a fresh process, which has none of the tests' settings for XLA."""
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", textwrap.dedent(script)],
        cwd=pathlib.Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name != "XLA_FLAGS"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def fold_table(predict, X, y, folds):
    """Entry [a, r]: the prediction on row r without its own fold and fold a, from `predict(X, y, at)`."""
    table = np.empty((folds.max() + 1, len(X), *np.shape(predict(X, y, X[:1]))[1:]))
    for a, b in itertools.combinations_with_replacement(range(len(table)), 2):
        kept = (folds != a) & (folds != b)
        table[a, folds == b] = predict(X[kept], y[kept], X[folds == b])
        table[b, folds == a] = predict(X[kept], y[kept], X[folds == a])
    return table


def variance_between_folds(D):
    """What folds add to the squared standard error, from the change D[a, b] on fold b without fold a."""
    count = len(D)
    off = ~np.eye(count, dtype=bool)
    slope = D[off].mean()
    covariance = ((D - slope) * (D.T - slope))[off].mean()
    influences = D.sum(axis=1) / (count - 1)
    return max(covariance, 0) + influences.var(ddof=1) / 2 + (slope * (count - 2) / count) ** 2 / 2


def estimate_by_folds(losses, folds, weights=None, groups=None):
    """The estimate and its standard error, from a `fold_table` of losses."""
    count, n = losses.shape
    weights = np.ones(n) if weights is None else weights
    groups = np.arange(n) if groups is None else groups
    own = losses[folds, np.arange(n)]
    shares = weights / np.bincount(groups, weights > 0).clip(1)[groups]
    shares /= shares.sum()
    units = np.count_nonzero(np.bincount(groups, shares))
    estimate = shares @ own
    usual = np.sum(np.bincount(groups, shares * (own - estimate)) ** 2) * units / (units - 1)
    D = np.array([count * np.bincount(folds, shares * (line - own)) for line in losses])
    return estimate, np.sqrt(usual + variance_between_folds(D))
