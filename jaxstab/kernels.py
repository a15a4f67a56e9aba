"""Kernels for `KernelRidge` and `SVM`. Any positive semi-definite function `k(x, x2)` serves too."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE, POSITIVE, Constrained
from jaxstab._core.numerics import safe_sqrt, unit_scale
from jaxstab._core.pytree import Array, field, undefined
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import evaluate

__all__ = ["RBF", "Kernel", "Linear", "Matern", "Polynomial"]

# Up to this many columns, subtracting is as fast as a matrix product.
_FEW_COLUMNS = 4


class Kernel(Constrained):
    """To write a kernel with parameters, subclass this, annotate them, and define `__call__`."""

    _describes: ClassVar = {"matrix": ("__call__",), "_matrix": ("__call__",)}

    def __call__(self, x: Array, x2: Array) -> Array:
        """The kernel's value on two single inputs."""
        raise undefined(self, "__call__(self, x, x2)")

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


@cached_jit
def _value(kernel: "_BuiltIn", x: Array, x2: Array) -> Array:
    return kernel._value(jnp.ravel(x), jnp.ravel(x2))


class _Function(Kernel):
    function: Callable[[Array, Array], Array]

    def __call__(self, x: Array, x2: Array) -> Array:
        return self.function(x, x2)


def _as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type):
        raise TypeError(f"kernel must be an instance: write {kernel.__name__}().")
    if not callable(kernel) or type(kernel).__module__.startswith("sklearn."):
        raise TypeError(
            f"kernel must be one of js.kernels, such as js.kernels.RBF(1.0), or a JAX function k(x, x2) of "
            f"two rows; got {kernel!r}."
        )
    return _Function(kernel)


def _squared_distances(A: Array, B: Array) -> Array:
    """`‖a − b‖²` for all pairs of rows, by matrix products.

    `‖a‖² + ‖b‖² − 2a·b` cancels for near rows. So each row is split into a head, on a grid so coarse that
    the heads' products are exact, and a small tail, which alone is rounded (Ozaki et al., 2012).
    """
    limits = jnp.finfo(A.dtype)
    bits = (limits.nmant - 1 - math.ceil(math.log2(A.shape[1]))) // 2
    grid = jnp.ldexp(jnp.ones((), A.dtype), jnp.frexp(unit_scale(B))[1] - bits)

    def split(rows: Array) -> tuple[Array, Array, Array]:
        # The clip keeps a preceding product from fusing into the sums below, each with its own rounding.
        rows = jnp.clip(rows, limits.min, limits.max)
        head = jax.lax.stop_gradient(jnp.round(rows / grid) * grid)
        return head, rows - head, rows + head

    head_a, tail_a, sum_a = split(A)
    head_b, tail_b, sum_b = split(B)
    heads = jnp.sum(head_a**2, axis=1)[:, None] + jnp.sum(head_b**2, axis=1)[None] - 2 * (head_a @ head_b.T)
    own_a, own_b = tail_a * sum_a, tail_b * sum_b
    crossed = jnp.hstack([tail_a, sum_a]) @ jnp.hstack([sum_b, tail_b]).T
    squares = heads + (jnp.sum(own_a, axis=1)[:, None] + jnp.sum(own_b, axis=1)[None] - crossed)
    # Equal rows must be at distance exactly 0, where a root has no usable gradient.
    sizes = jnp.sum(jnp.abs(own_a), axis=1)[:, None] + jnp.sum(jnp.abs(own_b), axis=1)[None]
    return jnp.where(squares <= 4 * limits.eps * sizes, 0, squares)


class _BuiltIn(Kernel):
    def __call__(self, x: Array, x2: Array) -> Array:
        x, x2 = (np.asarray(row, float) if isinstance(row, list | tuple) else row for row in (x, x2))
        return evaluate(_value, self, x, x2, like=(x, x2))

    def _value(self, x: Array, x2: Array) -> Array:
        raise NotImplementedError


class _Stationary(_BuiltIn):
    lengthscale: float | Array = 1.0

    _constraints: ClassVar = {"lengthscale": POSITIVE}

    def _profile(self, squared_distance: Array) -> Array:
        raise NotImplementedError

    def _lengthscales(self, columns: int) -> Array:
        lengthscale = jnp.asarray(self.lengthscale)
        if lengthscale.shape not in ((), (columns,)):
            raise ValueError(
                f"{type(self).__name__}'s lengthscale must be one number, or one for each of the {columns} "
                f"columns; it has shape {lengthscale.shape}. For a grid, use js.select or jax.vmap."
            )
        return jnp.broadcast_to(lengthscale, (columns,))

    def _value(self, x: Array, x2: Array) -> Array:
        return self._profile(jnp.sum(((x - x2) / self._lengthscales(len(x))) ** 2))

    def _matrix(self, X: Array, X2: Array) -> Array:
        columns = X.shape[1]
        scales = (1 / self._lengthscales(columns)).astype(X.dtype)
        if columns <= _FEW_COLUMNS:
            squares = sum(((X[:, k, None] - X2[None, :, k]) * scales[k]) ** 2 for k in range(columns))
            return self._profile(squares)  # type: ignore[arg-type]
        # The row nearest the mean, since one outlier would carry the mean itself far from all others.
        central = jnp.argmin(jnp.sum(jnp.abs(X2 - jnp.mean(X2, axis=0, keepdims=True)), axis=1))
        origin = jax.lax.stop_gradient(X2[central])[None]
        return self._profile(_squared_distances((X - origin) * scales[None], (X2 - origin) * scales[None]))


class RBF(_Stationary):
    """`exp(−r²/2)`, where `r = ‖(x − x2)/lengthscale‖`. Give one lengthscale, or one for each column."""

    def _profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-squared_distance / 2)


class Matern(_Stationary):
    """The Matérn kernel of smoothness `nu`: 0.5 (the exponential kernel), 1.5 or 2.5."""

    nu: float = field(static=True, default=1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern's nu must be 0.5, 1.5 or 2.5; got {self.nu!r}. RBF is nu = infinity.")

    def _profile(self, squared_distance: Array) -> Array:
        r = safe_sqrt(2 * self.nu * squared_distance)
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[self.nu] * jnp.exp(-r)


class _DotProduct(_BuiltIn):
    def _matrix(self, X: Array, X2: Array) -> Array:
        return self._value(X, X2.T)


class Polynomial(_DotProduct):
    """`(gamma·x·x2 + coef0)^degree`."""

    degree: int = 3
    gamma: float = 1.0
    coef0: float = 1.0

    _constraints: ClassVar = {"degree": COUNT, "gamma": POSITIVE, "coef0": NON_NEGATIVE}

    def _value(self, x: Array, x2: Array) -> Array:
        self._require_scalars()
        return (self.gamma * (x @ x2) + self.coef0) ** self.degree


class Linear(_DotProduct):
    """`x·x2`."""

    def _value(self, x: Array, x2: Array) -> Array:
        return x @ x2
