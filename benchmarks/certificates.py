"""What a certificate costs beyond its fits."""

import functools

import jax
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, timed

_SECONDS_ALLOWED = 1.0


class FewRows(js.Learner):
    """A linear model whose fit is next to free, since it reads only 100 rows."""

    def fit(self, X: jax.Array, y: jax.Array) -> jax.Array:
        return 3 * y[:100] @ X[:100] / 100

    def predict(self, model: jax.Array, x: jax.Array) -> jax.Array:
        return x @ model


def beyond_the_fits(quick: bool) -> list[Row]:
    n, rng = 10_000 if quick else 1_000_000, np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 10))
    y = X[:, 0] + rng.normal(size=n) / 2
    certify = functools.partial(js.certify, FewRows(), X, y, loss=js.losses.Absolute(clip=1.5), key=0)
    rows = []
    for method in ("holdout", "ladder", "progressive", "bridge"):
        premises = js.bounds.Premises(x_range=(-1, 1)) if method == "bridge" else None
        ours = timed(functools.partial(certify, method=method, premises=premises), repeats=7)
        ours.result.check()
        work = f"certify, {method}, {n:,}×10, free fits"
        rows.append(Row(work, "float64", ours.compile, ours.run, "one second", _SECONDS_ALLOWED, 1.0))
    return rows


CASES = (beyond_the_fits,)
