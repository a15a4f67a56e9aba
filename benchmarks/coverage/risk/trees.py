"""Forests and boosting by scikit-learn's rules, in JAX: the study needs about a million fits of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxstab as js


class Tree(NamedTuple):
    """For each level, its nodes' columns and thresholds; and the leaves' means."""

    columns: list[jax.Array]
    thresholds: list[jax.Array]
    leaves: jax.Array

    def predict(self, x: jax.Array) -> jax.Array:
        node = jnp.int32(0)
        for columns, thresholds in zip(self.columns, self.thresholds, strict=True):
            node = 2 * node + (x[columns[node]] > thresholds[node]).astype(jnp.int32)
        return self.leaves[node]


def grow(X: jax.Array, y: jax.Array, weights: jax.Array, depth: int) -> Tree:
    """Splits of least squared error, halfway between two values. A node that cannot split sends all left."""
    n, d = X.shape
    below = (X[:, None, :] <= X[None, :, :]).reshape(n, n * d).astype(X.dtype)
    node, columns, thresholds = jnp.zeros(n, jnp.int32), [], []

    def shares(level: int) -> jax.Array:
        return jnp.where(jnp.arange(2**level, dtype=jnp.int32)[:, None] == node[None], weights[None], 0)

    for level in range(depth):
        w = shares(level)
        left, left_sum = w @ below, (w * y[None]) @ below
        right, right_sum = w.sum(1, keepdims=True) - left, (w @ y)[:, None] - left_sum
        gain = jnp.where(left * right > 0, left_sum**2 / left + right_sum**2 / right, -1)
        best = jnp.argmax(gain, axis=1)
        values, cut = X.T[best % d], X.ravel()[best][:, None]
        low = jnp.max(jnp.where((w > 0) & (values <= cut), values, -np.inf), axis=1)
        high = jnp.min(jnp.where((w > 0) & (values > cut), values, np.inf), axis=1)
        columns.append(best % d)
        thresholds.append(jnp.where(gain.max(axis=1) >= 0, (low + high) / 2, np.inf))
        goes_right = X[jnp.arange(n), columns[-1][node]] > thresholds[-1][node]
        node = 2 * node + goes_right.astype(jnp.int32)
    w = shares(depth)
    return Tree(columns, thresholds, w @ y / jnp.maximum(w.sum(axis=1), 1))


class Forest(js.Learner):
    """Its bootstrap draws by position, as scikit-learn's does, so removing a row changes every tree."""

    trees: int = 10
    depth: int = 3

    def fit(self, X: jax.Array, y: jax.Array) -> Tree:
        n = len(X)
        draws = (np.random.default_rng(tree).integers(n, size=n) for tree in range(self.trees))
        counts = np.array([np.bincount(rows, minlength=n) for rows in draws], X.dtype)
        return jax.vmap(lambda weights: grow(X, y, weights, self.depth))(counts)

    def predict(self, model: Tree, x: jax.Array) -> jax.Array:
        return jnp.mean(jax.vmap(lambda tree: tree.predict(x))(model))


class Boosting(js.Learner):
    """Gradient boosting of stumps, for the squared loss."""

    rounds: int = 30
    rate: float = 0.2

    def fit(self, X: jax.Array, y: jax.Array) -> tuple[jax.Array, Tree]:
        def step(residuals: jax.Array, _: None) -> tuple[jax.Array, Tree]:
            tree = grow(X, residuals, jnp.ones_like(y), 1)
            return residuals - self.rate * jax.vmap(tree.predict)(X), tree

        return y.mean(), jax.lax.scan(step, y - y.mean(), length=self.rounds)[1]

    def predict(self, model: tuple[jax.Array, Tree], x: jax.Array) -> jax.Array:
        return model[0] + self.rate * jnp.sum(jax.vmap(lambda tree: tree.predict(x))(model[1]))
