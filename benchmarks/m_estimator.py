"""A robust regression written as an `MEstimator`, against cold Newton under `vmap`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, disagreement, regression, sampled_pairs, timed_in_turn

_PEER_BATCH = 8


class Robust(js.MEstimator):
    alpha: float = 1.0

    def init(self, X: Any, y: Any) -> Any:
        return jnp.zeros(X.shape[1])

    def row_loss(self, params: Any, x: Any, y: Any) -> Any:
        return jnp.sqrt(1 + (x @ params - y) ** 2)

    def penalty(self, params: Any) -> Any:
        return self.alpha / 2 * params @ params

    def predict(self, params: Any, x: Any) -> Any:
        return x @ params


@jax.jit
def _cold_newton(X: Any, y: Any, pairs: Any) -> Any:
    """The prediction on the second row of each pair: full steps from 0, until the gradient is below 1e-8."""

    def refit(pair: Any) -> Any:
        weights = jnp.ones(len(X)).at[pair].set(0)

        def objective(params: Any) -> Any:
            return Robust().objective(params, X, y, weights)

        def step(state: Any) -> Any:
            params, gradient = state
            params -= jnp.linalg.solve(jax.hessian(objective)(params), gradient)
            return params, jax.grad(objective)(params)

        start = jnp.zeros(X.shape[1])
        state = (start, jax.grad(objective)(start))
        return X[pair[1]] @ jax.lax.while_loop(lambda s: jnp.max(jnp.abs(s[1])) > 1e-8, step, state)[0]

    return jax.lax.map(refit, pairs, batch_size=_PEER_BATCH)


@jax.jit
def _warm(X: Any, y: Any, pairs: Any) -> Any:
    refits = Robust().refits(X, y)
    return refits.without_two(refits.without_one(jnp.arange(len(X))), *pairs.T).on_j


def _row(n: int, d: int, pairs: int, peer_pairs: int, target: float) -> Row:
    X, y = regression(n, d, np.float64)
    sample = np.array(sampled_pairs(n, peer_pairs))
    ours, peer = timed_in_turn(
        lambda: js.stability(Robust(), X, y, loss=js.losses.Squared(), pairs=pairs),
        jax.enable_x64(True)(lambda: _cold_newton(X, y, sample)),
        rounds=2,
        repeats=1,
    )
    ours.result.check()
    with jax.enable_x64(True):
        apart = disagreement(_warm(X, y, sample), peer.result)
    return Row(
        work=f"MEstimator, robust regression {n:,}×{d}, {pairs:,} pairs",
        dtype="float64",
        compile_s=ours.compile,
        run_s=ours.run,
        peer="cold Newton under vmap",
        peer_s=peer.run / peer_pairs * (n + pairs),
        target=target,
        disagreement=apart,
        note=f"peer timed on {peer_pairs} pairs",
    )


def robust_regression(quick: bool) -> list[Row]:
    if quick:
        return [_row(512, 30, 4096, 64, 20)]
    return [_row(512, 30, math.comb(512, 2), 1024, 20), _row(2048, 100, 32 * 2048, 64, 50)]


CASES = (robust_regression,)
