"""What the built-in transforms share."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.table import MixedTable
from jaxstab._contracts.transform import Transform
from jaxstab._core.pytree import Array, PyTree


def as_matrix(step: Transform, X: PyTree) -> Array:
    """X as floats, if it is one table of numbers."""
    if getattr(X, "ndim", None) != 2:
        raise ValueError(f"{type(step).__name__} needs X as one table of rows and columns.")
    return jnp.asarray(X, X.dtype if jnp.issubdtype(X.dtype, jnp.floating) else float)


def kept_weights(weights: Array | None, removed: Array, n: int, dtype: Any) -> Array:
    """The rows' weights, or ones, with 0 for those `removed`, which may be padded with n."""
    every = jnp.ones(n, dtype) if weights is None else jnp.asarray(weights, dtype)
    return every.at[removed].set(0, mode="drop")


def category_totals(X: MixedTable, weights: Array | None) -> list[Array]:
    """For each column of codes, the weight of each label and then that of the gaps."""
    weights = jnp.ones(len(X.codes), X.numbers.dtype) if weights is None else weights
    return [
        weights @ (X.codes[:, k, None] == np.arange(count + 1, dtype=np.int32)[None]).astype(weights.dtype)
        for k, count in enumerate(X.counts)
    ]
