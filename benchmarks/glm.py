"""Logistic regression: all leave-two-out refits of the breast cancer data, against scikit-learn's loop."""

import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, alone, disagreement, sampled_pairs, standardized, timed

_TILE = 4096


@jax.jit
def _inspect(X: Any, y: Any, i: Any, j: Any) -> tuple[Any, Any]:
    """For tiles of pairs: each refit's largest gradient entry in the columns as given, and its logit on j."""
    refits: Any = js.Logistic(classes=2).refits(X, y)
    rows, removal = jnp.arange(len(X)), refits.removal
    singles = refits.without_one(rows)
    columns = jnp.c_[X, jnp.ones(len(X))]
    to_coef = jnp.linalg.pinv(columns).at[-1].set(0)

    def tile(pairs: tuple[Any, Any]) -> tuple[Any, Any]:
        i, j = pairs
        thetas = removal.full.theta[None] + refits.pair_shifts(singles, i, j).shift
        logits = thetas @ removal.objective.design.T
        residuals = jnp.where((rows == i[:, None]) | (rows == j[:, None]), 0, jax.nn.sigmoid(logits) - y)
        gradient = residuals @ columns + logits @ to_coef.T
        return jnp.max(jnp.abs(gradient), axis=1), logits[jnp.arange(len(j)), j]

    return jax.lax.map(tile, (i, j))


def _peer_logits(X: np.ndarray, y: np.ndarray, removals: list[Any]) -> tuple[np.ndarray, float]:
    """scikit-learn's logit on the last row of each removal, and its seconds for one refit."""
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    model, logits = LogisticRegression(C=1.0, solver="newton-cholesky", tol=1e-10), []
    # At this size threads only slow the peer down.
    with threadpool_limits(1):
        model.fit(X, y)
        start = time.perf_counter()
        for rows in removals:
            model.fit(np.delete(X, rows, axis=0), np.delete(y, rows))
            logits.append(X[rows[-1]] @ model.coef_[0] + model.intercept_[0])
        return np.array(logits), (time.perf_counter() - start) / len(removals)


def logistic_pairs(quick: bool) -> list[Row]:
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    X, n = standardized(X), len(X)
    ours = timed(
        lambda: js.stability(js.Logistic(1.0), X, y, loss=js.losses.Log(), pairs="all"), 1 if quick else 2
    )
    ours.result.check()
    pairs = sampled_pairs(n, 30 if quick else 300)
    with alone():
        expected, seconds = _peer_logits(X, y, pairs)

    note = f"none unconverged; peer timed on {len(pairs)} pairs"
    if quick:
        rows = [j for _, j in pairs]
        held_out = js.leave_one_out(js.Logistic(1.0), X, y)[rows]
        apart = disagreement(held_out, _peer_logits(X, y, [[j] for j in rows])[0])
    else:
        listed = np.concatenate([np.transpose(pairs), np.triu_indices(n, 1)], axis=1)
        i, j = (np.resize(rows, (-(-len(rows) // _TILE), _TILE)) for rows in listed)
        with jax.enable_x64(True):
            gradients, logits = (np.ravel(result) for result in _inspect(X, y, i, j))
        if not gradients.max() < 1e-8:
            raise AssertionError(f"A refit stopped at a gradient of {gradients.max():.1e}.")
        apart = disagreement(logits[: len(pairs)], expected)
        note = f"largest gradient {gradients.max():.1e}, {note}"
    return [
        Row(
            work=f"logistic, breast cancer {n}×{X.shape[1]}, all pairs",
            dtype="float64",
            compile_s=ours.compile,
            run_s=ours.run,
            peer="scikit-learn loop (newton-cholesky)",
            peer_s=seconds * math.comb(n, 2),
            target=200,
            disagreement=apart,
            note=note,
        )
    ]


CASES = (logistic_pairs,)
