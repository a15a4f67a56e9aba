"""The first call in a new process, in units of a hand-written `jit` of dense ridge leave-two-out.

`python -m benchmarks.first_call NAME` prints the seconds of one job's first and second call. It uses public
names alone, so it can time another release too.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, alone, regression

SQUARED, ZERO_ONE = js.losses.Squared(), js.losses.ZeroOne()
X, Y = regression(240, 6, np.float64)
LABELS, COUNTS = (Y > 0).astype(int), np.round(np.abs(Y))


def dense_ridge(X: jax.Array, y: jax.Array, alpha: jax.Array) -> Any:
    n, d = X.shape
    A, apart = jnp.c_[X, jnp.ones(n)], ~jnp.eye(n, dtype=bool)
    H = A @ jnp.linalg.solve(A.T @ A + alpha * jnp.diag(jnp.r_[jnp.ones(d), 0]), A.T)
    e, m = y - H @ y, 1 - jnp.diag(H)
    losses = (e / m) ** 2
    errors = (m[:, None] * e + H * e[:, None]) / jnp.where(apart, m[:, None] * m - H**2, 1)
    D, pairs = jnp.where(apart, errors**2 - losses, 0), n * (n - 1)
    betas = [(jnp.sum(jnp.abs(D) ** q) / pairs) ** (1 / q) for q in (1, 2, 4, 8, 16)]
    influence = D.sum(axis=1) / (n - 1)
    v_del = jnp.sum(((losses - losses.mean()) / (n - 1) - influence) ** 2)
    return losses.mean(), losses.var(ddof=1), betas, jnp.abs(D).max(), jnp.sum(D * D.T) / pairs, v_del


def upper(X: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
    return js.assess(js.Ridge(alpha), X, y, loss=SQUARED).upper


def efron_stein(X: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
    return js.bounds.EfronStein()(js.stability(js.Ridge(alpha), X, y, loss=SQUARED), delta=0.05).upper


def logistic_upper(X: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
    return js.assess(js.Logistic(alpha, classes=2), X, (y > 0).astype(int), loss=js.losses.Log()).upper


def jitted(function: Callable[..., Any]) -> Callable[[], Any]:
    compiled = jax.jit(function)
    return jax.enable_x64(True)(lambda: jax.block_until_ready(compiled(X, Y, 1.0)))


def printed(learner: js.Learner, y: np.ndarray, loss: js.Loss, **options: Any) -> Callable[[], str]:
    return lambda: str(js.assess(learner, X[: len(y)], y, loss=loss, **options))


# Where all pairs would take longer to run than to compile, a sample stands in for them.
JOBS = {
    "unit": jitted(dense_ridge),
    "Ridge": printed(js.Ridge(), Y, SQUARED),
    "Ridge again, 233 rows": printed(js.Ridge(), Y[:233], SQUARED),
    "Logistic": printed(js.Logistic(), LABELS, js.losses.Log()),
    "jit(value_and_grad(upper))": jitted(jax.value_and_grad(upper, 2)),
    "jit(value_and_grad(efron_stein))": jitted(jax.value_and_grad(efron_stein, 2)),
    "jit(value_and_grad(logistic_upper))": jitted(jax.value_and_grad(logistic_upper, 2)),
    "RidgeClassifier": printed(js.RidgeClassifier(), LABELS, ZERO_ONE),
    "KernelRidge": printed(js.KernelRidge(), Y, SQUARED),
    "Poisson": printed(js.Poisson(), COUNTS, js.losses.PoissonDeviance()),
    "KNNClassifier": printed(js.KNNClassifier(), LABELS, ZERO_ONE),
    "KNNRegressor": printed(js.KNNRegressor(), Y, SQUARED),
    "SVM": printed(js.SVM(), LABELS, js.losses.Hinge(), pairs=16 * 240),
    "AdaBoost": printed(js.AdaBoost(), LABELS, ZERO_ONE, pairs=16 * 240),
    "MLP": printed(js.MLP(), Y, SQUARED, pairs=300),
    "MLPClassifier": printed(js.MLPClassifier(), LABELS, js.losses.Log(), pairs=300),
    "Pipeline": printed(js.Pipeline(js.Standardize(), js.Ridge()), Y, SQUARED),
    "Tuned": printed(js.Tuned(js.Ridge()), Y, SQUARED, pairs=300),
    "compare": lambda: str(js.compare(js.Ridge(), js.Ridge(10.0), X, Y, loss=SQUARED)),
    "select": lambda: str(js.select(js.Ridge(np.logspace(-1, 3, 10)), X, Y, loss=SQUARED)),
    "tune": lambda: str(js.tune(js.Ridge(), X, Y, loss=SQUARED)),
}
_FOLLOWS = {"Ridge again, 233 rows": "Ridge"}
_MAIN = ["Ridge", "Ridge again, 233 rows", "Logistic", "jit(value_and_grad(upper))"]
_MOST_UNITS = {
    "Ridge": 2,
    "Ridge again, 233 rows": 1.5,
    "Logistic": 4,
    "jit(value_and_grad(upper))": 3,
    "jit(value_and_grad(efron_stein))": 5,
    "jit(value_and_grad(logistic_upper))": 8,
    "SVM": 7,
    "MLP": 7,
    "Tuned": 7,
}


def in_new_process(name: str, **environment: str) -> list[float]:
    """The seconds of the first call and of the second."""
    inherited = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "benchmarks.first_call", name]
    with alone():
        return json.loads(subprocess.check_output(command, env=inherited | environment))


def _rows(names: list[str], rounds: int) -> list[Row]:
    turns = [[in_new_process(name) for name in ("unit", *names)] for _ in range(rounds)]
    (unit, _), *ours = np.min(turns, axis=0).tolist()
    rows = []
    for name, (first, second) in zip(names, ours, strict=True):
        work, note = f"first call, {name}", f"{first / unit:.2f} units; then {second:.3f} s a call"
        target = 1 / _MOST_UNITS[name] if name in _MOST_UNITS else None
        rows.append(
            Row(work, "float64", first - second, first, "a hand-written jit", unit, target, note=note)
        )
    return rows


def _in_brief(quick: bool) -> bool:
    """Each process has the machine to itself, and all of them would use up the time on a card."""
    return quick or jax.default_backend() != "cpu"


def main_first_calls(quick: bool) -> list[Row]:
    return _rows(_MAIN, 1 if _in_brief(quick) else 3)


def other_first_calls(quick: bool) -> list[Row]:
    names = [name for name in JOBS if name not in ("unit", *_MAIN)]
    return _rows(names[-3:] if _in_brief(quick) else names, 1)


def persistent_cache(quick: bool) -> list[Row]:
    rows = []
    for name in ("Ridge",) if _in_brief(quick) else ("Ridge", "Logistic"):
        with tempfile.TemporaryDirectory() as folder:
            cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            (cold, _), (cached, warm) = (in_new_process(name, **cache) for _ in range(2))
        work = f"first call, {name}, from JAX's persistent cache"
        rows.append(Row(work, "float64", cached - warm, cached, "the process that filled it", cold))
    return rows


CASES = (main_first_calls, other_first_calls, persistent_cache)


def _seconds(name: str) -> float:
    start = time.perf_counter()
    JOBS[name]()
    return time.perf_counter() - start


if __name__ == "__main__":
    jax.devices()
    if sys.argv[1] in _FOLLOWS:
        _seconds(_FOLLOWS[sys.argv[1]])
    print(json.dumps([_seconds(sys.argv[1]) for _ in range(2)]))
