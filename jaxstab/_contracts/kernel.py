"""What a kernel is."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import Constrained
from jaxstab._core.pytree import Array, reset_if_stale
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import evaluate


class Kernel(Constrained):
    """To write a kernel with parameters, subclass this, annotate them, and define `__call__`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("matrix", "_matrix"):
            reset_if_stale(cls, Kernel, name, "__call__")

    def __call__(self, x: Array, x2: Array) -> Array:
        """The kernel's value on two single inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x, x2).")

    def matrix(self, X: Array, X2: Array | None = None) -> Array:
        """Entry [i, j] is the value on `X[i]` and `X2[j]`. `X2` defaults to `X`."""
        return evaluate(_matrix, self, X, X if X2 is None else X2, like=(X, X2))

    def _matrix(self, X: Array, X2: Array) -> Array:
        values = jax.vmap(jax.vmap(self.__call__, (None, 0)), (0, None))(X, X2)
        if values.size != len(X) * len(X2):
            raise ValueError(f"A kernel must return one number for two rows, not shape {values.shape[2:]}.")
        return values.reshape(len(X), len(X2)).astype(X.dtype)

    def input_flags(self) -> Flags:
        """Faults in traced parameters."""
        return self._constraint_flags()


@cached_jit
def _matrix(kernel: Kernel, X: Array, X2: Array) -> Array:
    dtype = jnp.result_type(X, X2, 1.0)
    X, X2 = (jnp.asarray(rows[:, None] if rows.ndim == 1 else rows, dtype) for rows in (X, X2))
    if X.shape[1:] != X2.shape[1:]:
        raise ValueError(f"The rows of X have shape {X.shape[1:]}, but those of X2 have {X2.shape[1:]}.")
    return kernel._matrix(X, X2)
