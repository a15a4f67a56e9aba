"""Factorisations that are accurate, differentiable through matrix products alone, and safe to batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Numeric
from jaxstab._runtime.device import Device

_CHUNK = 8192

# Rows to subtract in turn: one sum of them would round away what a large offset leaves.
Shift = tuple[Array, ...]


def tolerance(dtype: np.dtype) -> float:
    """The relative error at which a closed form is flagged: 2e-3 in float32, 5e-7 in float64."""
    return float(np.finfo(dtype).eps) ** 0.4


def diagonal(matrix: Array) -> Array:
    """`jnp.diag` as a slice, which fuses with its neighbours where a gather would not."""
    return jax.lax.slice_in_dim(matrix.ravel(), 0, None, len(matrix) + 1)


def one_at_a_time(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, whose vmap is a loop on a CPU, since concurrent batches of LAPACK calls can deadlock."""
    return jax.custom_batching.sequential_vmap(function) if Device.current().is_cpu else function


def _factor_and_invert(matrix: Array) -> Array:
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)  # type: ignore[arg-type]
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


@jax.custom_jvp
def inverse_cholesky(matrix: Array) -> Array:
    """`L⁻¹`, where `L Lᵀ = matrix`; NaN unless that is positive definite."""
    return one_at_a_time(_factor_and_invert)(matrix)


@inverse_cholesky.defjvp
@jax.default_matmul_precision("highest")
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_cholesky(primals[0])
    inner = inverse @ ((tangents[0] + tangents[0].T) / 2) @ inverse.T
    halved_triangle = jnp.tri(len(inner), dtype=inner.dtype) - jnp.eye(len(inner), dtype=inner.dtype) / 2
    return inverse, -(inner * halved_triangle) @ inverse


def sum_over_chunks(function: Callable[[Array], Array], rows: Array) -> Array:
    """`function(rows)`, for a function that adds over rows. A CPU holds one chunk's work at a time."""
    chunks = len(rows) // _CHUNK
    if chunks < 4:
        return function(rows)

    def add(total: Array, start: Array) -> tuple[Array, None]:
        return total + function(jax.lax.dynamic_slice_in_dim(rows, start, _CHUNK)), None

    last = function(rows[chunks * _CHUNK :])
    if not Device.current().is_cpu:  # a chunk alone would leave most of a GPU idle
        stacked = rows[: chunks * _CHUNK].reshape(chunks, _CHUNK, *rows.shape[1:])
        return last + jnp.sum(jax.vmap(function)(stacked), axis=0)
    return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), last, jnp.arange(chunks) * _CHUNK)[0]


def map_over_chunks(function: Callable[[Array], Array], rows: Array) -> Array:
    """`function(rows)`, for a function that treats each row alone."""
    if len(rows) < 4 * _CHUNK or not Device.current().is_cpu:
        return function(rows)

    def fill(result: Array, start: Array) -> tuple[Array, None]:
        block = function(jax.lax.dynamic_slice_in_dim(rows, start, _CHUNK))
        return jax.lax.dynamic_update_slice_in_dim(result, block, start, 0), None

    empty = jnp.zeros_like(jax.eval_shape(function, rows))
    starts = np.minimum(np.arange(0, len(rows), _CHUNK), len(rows) - _CHUNK)
    return jax.lax.scan(jax.checkpoint(fill, prevent_cse=False), empty, starts)[0]


def shifted(rows: Array, shift: Shift) -> Array:
    for row in shift:
        rows = rows - row[None]
    return rows


def _gram(rows: Array, transform: Callable[[Array], Array]) -> Array:
    def of(chunk: Array) -> Array:
        block = transform(chunk)
        return block.T @ block

    return sum_over_chunks(of, rows)


class Whitening(NamedTuple):
    """`basis` P has `P Pᵀ = (AᵀA + diag(penalty))⁻¹`, and `error` is the relative error of `A P`.

    Columns of A that depend on the others, to rounding, are `dropped`: P's column is then zero.
    """

    basis: Array
    error: Array
    dropped: Array


def _gram_in(basis: Array, A: Array, penalty: Array, shift: Shift) -> Array:
    return _gram(A, lambda rows: shifted(rows, shift) @ basis) + basis.T @ (penalty[:, None] * basis)


def _precondition(A: Array, penalty: Array, shift: Shift) -> tuple[Array, Array]:
    """A basis from two rounds of Cholesky QR, shifted so that they cannot fail, and the columns' norms."""
    n, d = A.shape
    eps = float(jnp.finfo(A.dtype).eps)
    lift = eps * (8 * d + min(n, _CHUNK) ** 0.5)
    identity = jnp.eye(d, dtype=A.dtype)
    first = _gram(A, lambda rows: shifted(rows, shift)) + jnp.diag(penalty)
    norms = jnp.sqrt(diagonal(first))

    def attempt(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, set_aside, earlier = state
        scales = jnp.where(set_aside, 0, safe_divide(1, norms))
        basis = scales[:, None] * inverse_cholesky(scales[:, None] * first * scales[None] + lift * identity).T
        second = inverse_cholesky(_gram_in(basis, A, penalty, shift) + lift * identity).T
        basis = basis @ second
        unresolved = (4 * lift * diagonal(second) ** 2 > 1) | (
            eps * norms * diagonal(basis) > tolerance(A.dtype)
        )
        return count + 1, unresolved & (norms > 0), jnp.where(set_aside, earlier, basis)

    # A column that depends on earlier ones pollutes the later ones, so they get a second attempt without it.
    start: tuple[jax.Array, ...] = (jnp.int32(0), jnp.zeros(d, bool), identity)
    basis = jax.lax.while_loop(lambda state: state[0] < jnp.where(jnp.any(state[1]), 2, 1), attempt, start)[2]
    return basis, norms


def whiten(A: Array, penalty: Numeric, offsets: Numeric = 0.0, shift: Shift = ()) -> Whitening:
    """Three rounds of Cholesky QR: the accuracy of Householder QR, from matrix products.

    The first two only precondition the third, which alone is differentiated. `offsets` were subtracted from
    A's columns already, and `shift` is subtracted here, without a copy of A.
    """
    n, d = A.shape
    eps = float(jnp.finfo(A.dtype).eps)
    penalty = jnp.broadcast_to(penalty, (d,)).astype(A.dtype)
    basis, norms = _precondition(*jax.lax.stop_gradient((A, penalty, shift)))

    third = _gram_in(basis, A, penalty, shift)
    # A column carries the rounding of its values before the shift.
    sizes = norms + n**0.5 * jnp.abs(jax.lax.stop_gradient(offsets + sum(shift)))
    dropped = diagonal(third) <= (4 * eps * jnp.linalg.norm(sizes[:, None] * basis, axis=0)) ** 2
    third = jnp.where(dropped[:, None] | dropped[None], jnp.eye(d, dtype=A.dtype), third)
    basis = jnp.where(dropped, 0, basis) @ inverse_cholesky(third).T

    condition = jnp.max(jnp.linalg.norm(norms[:, None] * jax.lax.stop_gradient(basis), axis=0))
    return Whitening(basis, jnp.where(jnp.all(jnp.isfinite(basis)), eps * (1 + condition), jnp.inf), dropped)
