"""Ridge: the closed form near the hardware's limit, and a user's own version on the general path."""

import functools
import importlib.util
import itertools
import math
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets, linear_model, model_selection

import jaxstab as js
from benchmarks.harness import (
    Row,
    added_memory_mb,
    alone,
    compiled_memory_mb,
    disagreement,
    gemm_rate,
    regression,
    sampled_pairs,
    standardized,
    timed,
    timed_in_turn,
)

SQUARED = js.losses.Squared()
# Those that the manual gives for a user's own `jit` on a CPU.
JIT_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_prefer_vector_width": 512}


def tiled_numpy(X: np.ndarray, y: np.ndarray, tile: int = 256) -> np.ndarray:
    """β at the default orders, cross and v_del, by the same closed form and symmetry."""
    n, d = X.shape
    X, y = X - X.mean(axis=0), y - y.mean()
    U = X @ np.linalg.inv(np.linalg.cholesky(X.T @ X + np.eye(d, dtype=X.dtype))).T
    U = np.c_[U, np.full(n, n**-0.5, X.dtype)]
    m = 1 - np.einsum("nd,nd->n", U, U)
    V, t = U / np.sqrt(m)[:, None], (y - U @ (U.T @ y)) / np.sqrt(m)
    powers, largest, cross, influence = np.zeros(5), 0.0, 0.0, np.zeros(n)
    for a, b in itertools.combinations_with_replacement(range(0, n, tile), 2):
        i, j = slice(a, a + tile), slice(b, b + tile)
        c = V[i] @ V[j].T
        c = np.triu(c, 1) if a == b else c
        gain, t_i, t_j = c / (1 - c * c), t[i, None], t[None, j]
        on_j, on_i = gain * (t_i + c * t_j), gain * (t_j + c * t_i)
        on_j *= (2 * t_j + on_j) / m[None, j]
        on_i *= (2 * t_i + on_i) / m[i, None]
        cross += np.vdot(on_j, on_i)
        influence[i] += on_j.sum(axis=1)
        influence[j] += on_i.sum(axis=0)
        for change in (on_j, on_i):
            np.abs(change, out=change)
            peak = float(change.max())
            largest = max(largest, peak)
            powers[0] += change.sum()
            # Subnormal powers would slow NumPy on some processors: hence this unit, and the floor below.
            unit = (peak or 1) / 64
            change /= unit
            for k in range(1, 5):
                powers[k] += float(np.vdot(change, change)) * unit**2**k
                if k < 4:
                    change *= change
                if k == 3:
                    np.maximum(change, 1e-15, out=change)
    losses = t**2 / m
    v_del = np.sum(((losses - losses.mean() - influence) / (n - 1)) ** 2)
    return np.array(
        [*(powers / (n * (n - 1))) ** 0.5 ** np.arange(5), largest, cross / math.comb(n, 2), v_del]
    )


def all_pairs(quick: bool) -> list[Row]:
    n = 5000 if quick else 20_000
    X, y = regression(n, 32)

    def measure(alpha: Any = 1.0, X: Any = X, y: Any = y, tile: int | None = None) -> js.Stability:
        return js.stability(js.Ridge(alpha), X, y, loss=SQUARED, pairs="all", tile=tile)

    def upper(alpha: Any, X: Any, y: Any) -> Any:
        return js.assess(js.Ridge(alpha), X, y, loss=SQUARED, pairs="all").upper

    jitted, value, gradient = jax.jit(measure), jax.jit(upper), jax.jit(jax.grad(upper))
    with_options = jax.jit(functools.partial(measure, tile=256), compiler_options=JIT_OPTIONS)
    ours, traced, tuned, value_time, slope, peer = timed_in_turn(
        measure,
        lambda: jitted(1.0, X, y),
        lambda: with_options(1.0, X, y),
        lambda: value(1.0, X, y),
        lambda: gradient(1.0, X, y),
        lambda: tiled_numpy(X, y),
        rounds=3,
        repeats=2,
    )
    work, limit = f"ridge, all pairs, {n:,}×32", 2 * n**2 * 32 / gemm_rate()
    error = disagreement(
        np.array([*ours.result.betas, ours.result.cross, ours.result.v_del]) / peer.result, np.ones(8)
    )
    return [
        Row(
            work,
            "float32",
            ours.compile,
            ours.run,
            "tiled NumPy",
            peer.run,
            4,
            error,
            added_memory_mb(measure),
            limit / ours.run,
        ),
        Row(work, "float32", ours.compile, ours.run, "its 2·n²·d operations in a large product", limit, 0.6),
        Row(
            f"{work}, under jit",
            "float32",
            traced.compile,
            traced.run,
            "the plain call",
            ours.run,
            0.7,
            None,
            compiled_memory_mb(jitted, 1.0, X, y),
            limit / traced.run,
        ),
        Row(
            f"{work}, under jit with options", "float32", tuned.compile, tuned.run, "the plain call", ours.run
        ),
        Row(
            f"{work}, gradient of the upper limit",
            "float32",
            slope.compile,
            slope.run,
            "its value, under jit",
            value_time.run,
            1 / 4,
            None,
            compiled_memory_mb(gradient, 1.0, X, y),
        ),
    ]


class OwnRidge(js.Learner):
    """The manual's ridge, from public names alone."""

    alpha: float = 1.0

    def gram(self, X: jax.Array) -> jax.Array:
        return X.T @ X + self.alpha * jnp.eye(X.shape[1], dtype=X.dtype)

    def fit(self, X: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.linalg.solve(self.gram(X), X.T @ y)

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return x @ model

    def refits(self, X: jax.Array, y: jax.Array) -> js.Refits:
        U = X @ jnp.linalg.inv(jnp.linalg.cholesky(self.gram(X))).T
        return js.extend.FactoredSmoother.of(self, X, y, U)


def own_fast_path(quick: bool) -> list[Row]:
    X, y = regression(5000 if quick else 20_000, 32)
    ours, peer = timed_in_turn(
        lambda: js.stability(OwnRidge(), X, y, loss=SQUARED, pairs="all"),
        lambda: js.stability(js.Ridge(intercept=False), X, y, loss=SQUARED, pairs="all"),
        rounds=3,
        repeats=2,
    )
    work = f"a user's ridge with a fast path, all pairs, {len(X):,}×32"
    error = disagreement(ours.result.betas, peer.result.betas)
    return [Row(work, "float32", ours.compile, ours.run, "js.Ridge", peer.run, 1 / 1.2, error)]


class UserRidge(js.Learner):
    alpha: float = 1.0

    def fit(self, X: jax.Array, y: jax.Array) -> Any:
        x_mean, y_mean = X.mean(axis=0), y.mean()
        X = X - x_mean
        coef = jnp.linalg.solve(X.T @ X + self.alpha * jnp.eye(X.shape[1]), X.T @ (y - y_mean))
        return coef, y_mean - x_mean @ coef

    def predict(self, model: Any, x: jax.Array) -> jax.Array:
        return x @ model[0] + model[1]


@jax.jit
def _plain_vmap(X: jax.Array, y: jax.Array, kept: jax.Array, held: jax.Array) -> jax.Array:
    learner = UserRidge()
    return jax.vmap(lambda kept, held: learner.predict(learner.fit(X[kept], y[kept]), X[held]))(kept, held)


def _cvmatrix(X: np.ndarray, y: np.ndarray) -> Any:
    from cvmatrix.cvmatrix import CVMatrix

    products = CVMatrix(scale_X=False, scale_Y=False, backend="jax")
    products.fit(X, y[:, None])

    def refit(held: jax.Array) -> jax.Array:
        (gram, moment), (x_mean, _, y_mean, _) = products.training_XTX_XTY(held)
        return (
            (jnp.asarray(X)[held] - x_mean) @ jnp.linalg.solve(gram + jnp.eye(len(gram)), moment) + y_mean
        )[:, 0]

    return jax.jit(lambda held: jax.lax.map(refit, held, batch_size=128))


def general_path(quick: bool) -> list[Row]:
    X, y = datasets.load_diabetes(return_X_y=True)
    X, y = standardized(X)[: 150 if quick else None], y[: 150 if quick else None]
    total, table = math.comb(len(X), 2), js.leave_two_out(js.Ridge(), X, y)
    ours = timed(lambda: js.stability(UserRidge(), X, y, loss=SQUARED, pairs="all"))
    closed = timed(lambda: js.stability(js.Ridge(), X, y, loss=SQUARED, pairs="all"), 10)
    splits = list(itertools.islice(model_selection.LeavePOut(2).split(X), 500))
    loop = timed(
        lambda: [linear_model.Ridge().fit(X[kept], y[kept]).predict(X[held]) for kept, held in splits], 2
    )
    error = disagreement(ours.result.betas, closed.result.betas)
    loop_error = disagreement([table[held[::-1], held] for _, held in splits], loop.result)
    user, built_in = "a user's ridge, all pairs, diabetes", "ridge, all pairs, diabetes"
    rows = [
        Row(
            user,
            "float64",
            ours.compile,
            ours.run,
            "scikit-learn's LeavePOut(2) loop",
            loop.run * total / 500,
            50,
            max(error, loop_error),
            note="peer timed on 500 fits",
        )
    ]
    with jax.enable_x64(True):
        held = np.array(sampled_pairs(len(X), 8192))
        kept, expected = (
            np.array([np.delete(np.arange(len(X)), pair) for pair in held]),
            table[held[:, ::-1], held],
        )
        peer = timed(lambda: _plain_vmap(X, y, kept, held))
        note = "peer timed on 8,192 pairs"
        rows.append(
            Row(
                user,
                "float64",
                ours.compile,
                ours.run,
                "a plain vmap",
                peer.run * total / 8192,
                None,
                disagreement(peer.result, expected),
                note=note,
            )
        )
        if importlib.util.find_spec("cvmatrix"):
            refits = _cvmatrix(X, y)
            peer = timed(lambda: refits(held))
            rows.append(
                Row(
                    built_in,
                    "float64",
                    closed.compile,
                    closed.run,
                    "cvmatrix, JAX back end",
                    peer.run * total / 8192,
                    None,
                    disagreement(peer.result, expected),
                    note=note,
                )
            )
    return rows


def million_rows(quick: bool) -> list[Row]:
    n = 100_000 if quick else 1_000_000
    X, y = regression(n, 32)

    def assess() -> Any:
        return js.assess(js.Ridge(), X, y, loss=SQUARED)

    ours, peer = timed(assess), timed(lambda: linear_model.RidgeCV([1.0]).fit(X, y))
    error, note = (
        disagreement(ours.result.estimate, -peer.result.best_score_),
        f"the data is {(X.nbytes + y.nbytes) / 1e6:.0f} MB",
    )
    work = f"assess, ridge, {n:,}×32"
    return [
        Row(
            work,
            "float32",
            ours.compile,
            ours.run,
            "RidgeCV's leave-one-out alone",
            peer.run,
            1 / 4,
            error,
            added_memory_mb(assess),
            note=note,
        )
    ]


def ten_times_the_rows(quick: bool) -> list[Row]:
    rows = []
    for pairs, n, growth in (
        ("all", 2000 if quick else 6000, 100),
        ("auto", 30_000 if quick else 100_000, 10),
    ):
        timings, memory = [], []
        for X, y in (regression(n, 32), regression(10 * n, 32)):

            def measure(X: Any = X, y: Any = y, pairs: str = pairs) -> js.Stability:
                return js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=pairs)

            timings.append(timed(measure, 2))
            memory.append(compiled_memory_mb(jax.jit(measure), X, y))
        note = f"time up {timings[1].run / timings[0].run:.1f}-fold, memory {memory[1] / memory[0]:.1f}-fold"
        work, peer = f'ridge, pairs="{pairs}", {10 * n:,}×32', f"{growth} runs at {n:,} rows"
        rows.append(
            Row(
                work,
                "float32",
                timings[1].compile,
                timings[1].run,
                peer,
                growth * timings[0].run,
                1,
                None,
                memory[1],
                note=note,
            )
        )
    return rows


_FIRST_CALL = """
import sys, time
import numpy as np
table = np.frombuffer(sys.stdin.buffer.read()).reshape(-1, 11)
import jaxstab as js
assert js.assess(js.Ridge(), table[:, 1:], table[:, 0], loss=js.losses.Squared()).upper > 3000
"""


def first_call(quick: bool) -> list[Row]:
    X, y = datasets.load_diabetes(return_X_y=True)

    def process_seconds(script: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], input=np.c_[y, standardized(X)].tobytes(), check=True)
        return time.perf_counter() - start

    with alone():
        turns = [[process_seconds(s) for s in ("import jax", _FIRST_CALL)] for _ in range(1 if quick else 3)]
    bare, ours = np.min(turns, axis=0).tolist()
    work, peer = "a new process: import, compile and assess diabetes", "2.5 bare imports of jax, plus 1 s"
    return [
        Row(work, "float64", 0.0, ours, peer, 2.5 * bare + 1, 1, note=f"a bare import takes {bare:.2f} s")
    ]


CASES = (all_pairs, own_fast_path, general_path, million_rows, ten_times_the_rows, first_call)
