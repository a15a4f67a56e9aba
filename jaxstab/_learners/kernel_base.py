"""What kernel ridge and the SVM share: their hyperparameters, and the kernel matrix of the rows."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import NON_NEGATIVE
from jaxstab._core.pytree import Array
from jaxstab._learners.base import BuiltInLearner
from jaxstab._runtime.device import Device
from jaxstab.kernels import Kernel, Linear, _as_kernel


class KernelLearner(BuiltInLearner):
    alpha: float
    kernel: Kernel | Callable[[Array, Array], Array]
    intercept: bool

    _constraints: ClassVar = {"alpha": NON_NEGATIVE}

    def __post_init__(self) -> None:
        super().__post_init__()
        _as_kernel(self.kernel)

    def _shifted(self, X: Array, weights: Array | None) -> tuple[Array, Array]:
        """The rows less an origin, and that origin. It is 0 unless moving it changes no fit."""
        if not (self.intercept and type(self.kernel) is Linear):
            return X, jnp.zeros(X.shape[1], X.dtype)
        kept = None if weights is None else weights[:, None] > 0
        origin = jax.lax.stop_gradient(jnp.mean(X, axis=0, where=kept))
        return X - origin[None], origin

    def _gram(self, X: Array, copies: int) -> Array:
        """The kernel matrix, if the device can hold `copies` of it."""
        n = len(X)
        Device.current().require_room(
            f"{type(self).__name__}'s {n:,}×{n:,} kernel matrix, with its working space,",
            float(copies) * n**2 * X.dtype.itemsize,
            "Use fewer rows, or Ridge or Logistic on explicit features.",
        )
        return _as_kernel(self.kernel).matrix(X)

    def _similarities(self, x: Array, X: Array) -> Array:
        return _as_kernel(self.kernel).matrix(x[None], X)[0]

    def input_flags(self, X: Array, y: Array) -> Flags:
        return self._constraint_flags() | _as_kernel(self.kernel).input_flags()
