"""Arithmetic in NumPy and JAX: safe at zero, robust to outliers, weighted, and for parts of a batch."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, Numeric, PyTree, is_concrete, is_tracing


def namespace(*trees: PyTree) -> Any:
    """NumPy for concrete values, since it compiles nothing, and `jax.numpy` for traced ones."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    # Inside a trace, any operation on a JAX array gives a tracer, even if that array is concrete.
    return jnp if arrays and (is_tracing() or not is_concrete(arrays)) else np


def stop_gradient(tree: PyTree) -> PyTree:
    return tree if is_concrete(tree) else jax.lax.stop_gradient(tree)


def safe_power(x: Numeric, exponent: Numeric) -> Array:
    """`max(x, 0) ** exponent` with gradient 0 at 0. NaN passes through."""
    if np.ndim(x) and np.ndim(exponent):
        x, exponent = same_rank(x, exponent)
    xp = namespace(x, exponent)
    vanishes = x <= 0
    return xp.where(vanishes, 0, xp.where(vanishes, 1, x) ** exponent)


def safe_sqrt(x: Numeric) -> Array:
    """`sqrt(max(x, 0))` with gradient 0 at 0. NaN passes through."""
    xp = namespace(x)
    vanishes = x <= 0
    return xp.where(vanishes, 0, xp.sqrt(xp.where(vanishes, 1, x)))


def safe_divide(numerator: Numeric, denominator: Numeric) -> Array:
    """The quotient, or 0 where the denominator is 0."""
    xp = namespace(numerator, denominator)
    vanishes = denominator == 0
    return xp.where(vanishes, 0, numerator / xp.where(vanishes, 1, denominator))


def unit_scale(x: Array, axis: int | None = None) -> Array:
    """The largest magnitude in `x` (1 if none), held constant: divide by it before taking powers."""
    xp = namespace(x)
    largest = stop_gradient(xp.max(xp.abs(x), axis=axis))
    return xp.where(largest > 0, largest, 1)


def mean_norm(x: Array, q: Numeric) -> Array:
    """`mean(|x|^q)^(1/q)` over the last axis, for finite q, without overflow or underflow."""
    scale = unit_scale(x, axis=-1)
    return scale * safe_power(safe_power(namespace(x).abs(x) / scale[..., None], q).mean(axis=-1), 1 / q)


def unless_failed(ok: Array | np.bool_, value: Numeric, fill: Numeric) -> Array:
    """`value` if `ok`, else `fill` with a NaN gradient: a zero one would look like convergence."""
    if is_concrete((ok, value, fill)):
        return np.asarray(np.where(ok, value, fill))[()]
    return _unless_failed(ok, value, fill)


@jax.custom_jvp
def _unless_failed(ok: Array | np.bool_, value: Numeric, fill: Numeric) -> Array:
    return jnp.where(ok, value, fill)


@_unless_failed.defjvp
def _unless_failed_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    result = _unless_failed(*primals)
    return result, tangents[1] * jnp.where(primals[0], jnp.ones_like(result), np.nan)


def all_finite(x: Array, leading: int) -> Array:
    """Whether everything is finite, for each entry of the first `leading` axes."""
    return jnp.all(jnp.isfinite(x), axis=tuple(range(leading, x.ndim)))


def expand_to(x: Array, other: Array) -> Array:
    """Append axes to `x` until it broadcasts against `other` from the left."""
    return x.reshape(x.shape + (1,) * (other.ndim - x.ndim))


def for_each_row(x: Array, rows: Array) -> Array:
    """Prepend axes to `x` until it broadcasts against `rows`, be that one row or many."""
    return x.reshape((1,) * (rows.ndim - x.ndim) + x.shape)


def same_rank(*values: Numeric) -> list[Any]:
    """The values with axes prepended, for a formula that is meant to broadcast over any leading ones."""
    xp = namespace(values)
    rank = max(map(np.ndim, values))
    return [xp.reshape(value, (1,) * (rank - np.ndim(value)) + np.shape(value)) for value in values]


def normal_quantile(tail: float | Array) -> Array:
    """The z that a standard normal exceeds with probability `tail`."""
    if not is_concrete(tail):
        return -jax.scipy.special.ndtri(tail)
    # Importing SciPy's would add a tenth to a first call.
    inverse = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[np.result_type(tail)])
    inside = (tail > 0) & (tail < 1)
    return np.where(inside, -inverse(np.where(inside, tail, 0.5)), (0.5 - tail) * np.inf)[()]


def incomplete_beta(a: float, b: float, x: Array) -> Array:
    """The regularised incomplete beta function."""
    if not is_concrete(x):
        return jax.scipy.special.betainc(a, b, x)
    from scipy.special import betainc

    return betainc(a, b, x).astype(x.dtype)


def student_quantile(tails: Array, dof: Array) -> Array:
    """The t with `P(|T| > t) = tails`, traceable in both arguments, for `dof >= 2`.

    Hill's expansion (CACM Algorithm 396, 1970); JAX has no inverse of Student's distribution.
    """
    xp = namespace(tails, dof)
    a = 1 / (dof - 0.5)
    b = 48 / a**2
    c = ((20700 * a / b - 98) * a - 16) * a + 96.36
    d = ((94.5 / (b + c) - 3) / b + 1) * xp.sqrt(a * np.pi / 2) * dof
    y = (d * tails) ** (2 / dof)

    x = -normal_quantile(tails / 2)
    c = c + xp.where(dof < 5, 0.3 * (dof - 4.5) * (x + 0.6), 0)
    c = (((0.05 * d * x - 5) * x - 7) * x - 2) * x + b + c
    deviate = (((((0.4 * x**2 + 6.3) * x**2 + 36) * x**2 + 94.5) / c - x**2 - 3) / b + 1) * x
    near_normal = xp.expm1(a * deviate**2)

    correction = 1 / (((dof + 6) / (dof * y) - 0.089 * d - 0.822) * (dof + 2) * 3) + 0.5 / (dof + 4)
    far_tail = (correction * y - 1) * (dof + 1) / (dof + 2) + 1 / y

    square = xp.where(y > 0.05 + a, near_normal, far_tail)
    return xp.sqrt(dof * xp.where(dof <= 2, 1 / (tails * (2 - tails)) - 1, square))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def tie_width(dtype: Any) -> float:
    """How far rounding may move a score of size 1 in a fit of ordinary condition."""
    return max(32 * float(np.finfo(dtype).eps), 1e-11)


def settle_ties(scores: Array, width: Numeric, *, lone: bool) -> Array:
    """One row's scores, with those within `width` of the best made equal to it; a `lone` score ties with 0.

    Otherwise rounding, and so the order of the rows, would choose the class. Gradients are unchanged.
    """
    xp = jnp if isinstance(scores, jax.Array) else np
    fixed = stop_gradient(scores)
    best = 0 if lone else xp.max(fixed, axis=-1, keepdims=True)
    return xp.where(abs(fixed - best) < width, best + (scores - fixed), scores)[()]


def linear_scores(x: Array, coef: Array, level: Array, intercept: bool) -> Array:
    """A linear classifier's `x @ coef + level`, with its ties settled."""
    scores = x @ coef + level
    xp = namespace(x, coef)
    width = tie_width(scores.dtype) * stop_gradient(xp.abs(x) @ xp.abs(coef) + int(intercept))
    return settle_ties(scores, width, lone=coef.ndim == 1)


# XLA sorts slowly on a CPU, so medians are those of about this many rows.
_SAMPLED = 256


def _sorted_sample(values: Array) -> Array:
    return namespace(values).sort(stop_gradient(values)[:: ceil_div(len(values), _SAMPLED)], axis=0)


def central_row(values: Array) -> Array:
    """About the median of each column."""
    ordered = _sorted_sample(values)
    return ordered[len(ordered) // 2]


def bulk_size(sizes: Array) -> Array:
    """For each column, about the median of the positive `sizes` but the two largest; 0 if none is left."""
    xp = namespace(sizes)
    ordered = _sorted_sample(sizes)
    zeros = xp.sum(ordered <= 0, axis=0, keepdims=True)
    middle = xp.maximum((zeros + len(ordered) - 3) // 2, 0)
    return xp.take_along_axis(ordered, middle, axis=0)[0]


def read_weights(owner: Module, weights: Any, dtype: Any, *, only_masks: bool = False) -> jax.Array:
    """The weights as floats. With `only_masks`, the owner can keep a row or drop it, and no more.

    Bad ones are refused when they are at hand, and turned to NaN when they are traced.
    """
    xp: Any = np if is_concrete(weights) else jnp
    weights = xp.asarray(weights, dtype if xp is jnp else None)
    allowed = weights == 1 if only_masks else (weights > 0) & (weights < np.inf)
    usable = xp.all(allowed | (weights == 0)) & xp.any(weights > 0)
    if xp is np and not usable:
        rule = "0 or 1 (repeat a row to count it twice)" if only_masks else "finite and at least 0"
        raise ValueError(f"The weights of this {type(owner).__name__} must be {rule}, and not all 0.")
    return jnp.where(usable, jnp.asarray(weights, dtype), np.nan)


def unit_weights(rows: int, dtype: Any) -> jax.Array:
    """Ones that XLA cannot see through: it would spend seconds folding the sums of a long constant."""
    return jax.lax.optimization_barrier(jnp.ones(rows, dtype))


def weighted_mean(values: Array, weights: Array | None) -> Array:
    """The mean of a vector. Equal values give that value exactly, as they do without weights."""
    xp = namespace(values, weights)
    if weights is None:
        return xp.mean(values)
    origin = stop_gradient(xp.asarray(values)[xp.argmax(weights)])
    return origin + xp.sum(weights * (values - origin)) / xp.sum(weights)


def linearised(values: Array, mean: Array, weights: Array | None) -> Array:
    """Terms whose plain mean varies between samples as the weighted `mean` does. Weights have mean 1."""
    return values if weights is None else mean[..., None] + weights * (values - mean[..., None])


def sample_size(n: int, weights: Array | None) -> Any:
    """How many of the n units are in the sample, given weights that add up to that."""
    return n if weights is None else stop_gradient(namespace(weights).sum(weights, axis=-1))


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """`count`, or under vmap its maximum over the batch. A cond on it still skips the branch not taken."""
    return count


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(count, axis=0) if batched[0] else count), False


# A GPU waits for the host at each test of a chunk, so more chunks than these are tested in groups first.
_MOST_TESTS = 64


def map_where(needed: Array, function: Callable[[Array], PyTree], otherwise: PyTree, chunk: int) -> PyTree:
    """`function(positions)` where `needed`, for `chunk` positions at a time, and `otherwise` elsewhere.

    The last chunk is padded with the position `len(needed)`, whose results are dropped.
    """
    count = len(needed)
    chunk = min(chunk, count)
    shape: tuple[int, ...] = (ceil_div(count, chunk), chunk)
    if shape[0] > _MOST_TESTS:
        group = math.isqrt(shape[0])
        shape = (ceil_div(shape[0], group), group, chunk)
    chunks = jnp.nonzero(needed, size=math.prod(shape), fill_value=count)[0].reshape(shape)

    def skip(positions: Array) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.zeros(positions.shape + leaf.shape[1:], leaf.dtype), otherwise)

    def apply_if_any(positions: Array) -> PyTree:
        apply = function if positions.ndim == 1 else apply_to_each
        return jax.lax.cond(batch_max(count - positions.ravel()[0]) > 0, apply, skip, positions)

    def apply_to_each(parts: Array) -> PyTree:
        return jax.lax.map(jax.checkpoint(apply_if_any, prevent_cse=False), parts)

    found = apply_to_each(chunks)
    return jax.tree.map(lambda old, new: old.at[chunks].set(new, mode="drop"), otherwise, found)
