"""What the built-in learners share: the checks of their hyperparameters, rows and weights."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Learner, require_class_room
from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import Constrained
from jaxstab._core.pytree import Array, Module, PyTree
from jaxstab._core.weights import read_weights


def optional_weights(owner: Module, weights: Array | None, dtype: Any) -> Array | None:
    return None if weights is None else read_weights(owner, weights, dtype)


class BuiltInLearner(Constrained, Learner):
    symmetric = True
    fit_metadata: ClassVar[tuple[str, ...]] = ("weights",)

    def input_flags(self, X: PyTree, y: PyTree) -> Flags:
        return self._constraint_flags()

    def _row_weights(self, y: Array, weights: Array | None, dtype: Any) -> Array | None:
        return optional_weights(self, weights, dtype)

    def _require_table(self, X: Any, y: Any) -> None:
        if getattr(X, "ndim", None) != 2 or not hasattr(y, "ndim") or y.ndim > 2:
            raise ValueError(
                f"{type(self).__name__} needs X as one table of rows and columns, and y as an array."
            )

    def _read_table(self, X: Array, y: Array, weights: Array | None = None) -> tuple[Array, Array | None]:
        """X and the rows' weights, as floats."""
        self._require_table(X, y)
        self._require_scalars()
        X = jnp.asarray(X, jnp.result_type(X, 1.0))
        return X, self._row_weights(y, weights, X.dtype)

    def _one_hot(self, y: Array, dtype: Any) -> Array:
        count = self.class_count(y)
        require_class_room(self, len(y), count, dtype)
        return jax.nn.one_hot(jnp.asarray(y, jnp.int32), count, dtype=dtype)
