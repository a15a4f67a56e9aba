"""The Pallas kernel: from a smoother's rows to the moments of D, with no table in memory.

A program owns `BLOCK` rows i and walks over a span of blocks of columns j. Each coupling c_ij serves D_ij
and D_ji. Programs write separate partial sums and use no atomics, so results do not depend on their order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxstab._contracts.loss import Loss
from jaxstab._contracts.smoother import Pair
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array

# Tensor cores read rows of 128 bytes.
DEPTH_STEP = 64
# Two blocks of this depth take 192 kB of the 227 kB of shared memory that a program can have.
_DEEPEST = 768
# A row is scaled to this length, near the top of float16, so that its small entries keep their low halves.
_LENGTH = 2.0**14


class Split(NamedTuple):
    """`c = (left @ right.T) · left_scale[:, None] · right_scale`, the product being of float16 matrices."""

    left: jax.Array
    right: jax.Array
    left_scale: Array
    right_scale: Array
    noise: Array  # times `right_scale`: the error of 1 − c², in units of the tolerance


def product_error(depth: int) -> float:
    """An estimate, on the high side, of the error of a product of two rows of length 1.

    Each factor's halves, and the omitted product of the low ones, lose up to 2⁻²². The rest is for scaling
    the rows, and for the tensor cores' sums, which truncate at every step.
    """
    return (4 + depth / 64) * 2.0**-22


def can_split(factor: Array) -> bool:
    return factor.dtype == np.float32 and 3 * factor.shape[1] <= _DEEPEST


def _halves(rows: Array) -> tuple[Array, Array, Array]:
    """`rows = (high + low) · scale[:, None]`."""
    # The squares of a row that a large penalty has shrunk would underflow.
    peak = jnp.max(jnp.abs(rows), axis=1, keepdims=True)
    scale = peak * jnp.linalg.norm(safe_divide(rows, peak), axis=1, keepdims=True) / _LENGTH
    rows = safe_divide(rows, scale)
    # XLA may drop a cast to float16 and back, which would leave the low half zero.
    high = jax.lax.reduce_precision(rows, exponent_bits=5, mantissa_bits=10)
    return high.astype(jnp.float16), (rows - high).astype(jnp.float16), scale[:, 0]


def split(left: Array, right: Array, tolerance: float) -> Split:
    """`left @ right.T`, as one product three times as deep. Its small terms come first, to lose least."""
    left_high, left_low, left_scale = _halves(left)
    right_high, right_low, right_scale = _halves(right)
    padding = jnp.zeros((len(left), -3 * left.shape[1] % DEPTH_STEP), jnp.float16)
    depth = 3 * left.shape[1] + padding.shape[1]
    return Split(
        jnp.concatenate([left_low, left_high, left_high, padding], axis=1),
        jnp.concatenate([right_high, right_low, right_high, padding], axis=1),
        left_scale,
        right_scale,
        left_scale * (2 * product_error(depth) * _LENGTH**2 / tolerance),
    )


BLOCK = 64


class Side(NamedTuple):
    """The rows, or the columns, of a tile. The last axis runs over them."""

    rank: Array  # a pair counts if the row's rank is below the column's
    inverse_root: Array
    noise: Array
    t: Array  # (outputs, side), as are the next two
    held_out: Array
    y: Array


class Partials(NamedTuple):
    """Sums over each program's columns, of shape (spans, side); `on_i` has a row for each block of rows."""

    largest: jax.Array
    powers: tuple[jax.Array, ...]  # in units of `largest`
    cross: jax.Array
    on_j: jax.Array  # Σ_j D_ij
    on_i: jax.Array  # Σ_i D_ji


class Walk(NamedTuple):
    """A program's block of rows, and its blocks of `width` columns from `start` up to `stop`."""

    row_block: jax.Array
    span: jax.Array
    start: jax.Array
    stop: jax.Array
    width: int

    @staticmethod
    def of(row_block: jax.Array, span: jax.Array, on_diagonal: Any, out: Partials, width: int) -> "Walk":
        spans, side = out.cross.shape
        length = side // (spans * width)
        stop = (span + 1) * length
        # On a tile of the diagonal, no pair below it counts. Those blocks' `on_i` is not written.
        first = jnp.maximum(span * length, row_block * (BLOCK // width) * on_diagonal[0])
        return Walk(row_block, span, jnp.minimum(first, stop), stop, width)

    @property
    def rows(self) -> Any:
        return stretch(self.row_block, BLOCK)

    def columns(self, block: jax.Array) -> Any:
        return stretch(block, self.width)

    def down(self, per_row: Array) -> jax.Array:
        """A block from a value for each row. Mosaic has no layout for the shape (BLOCK, 1) on the way."""
        return jax.lax.broadcast_in_dim(per_row, (BLOCK, self.width), (0,))

    def across(self, per_column: Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(per_column, (BLOCK, self.width), (1,))


class Coupling(NamedTuple):
    """A block of c, and what an inexact product adds to the determinant's noise."""

    c: jax.Array
    noise: jax.Array | None = None


class Lanes(NamedTuple):
    """Between a block and the `width` columns of running totals that it folds into."""

    width: int
    sum: Callable[[Array], jax.Array]
    max: Callable[[jax.Array], jax.Array]
    repeat: Callable[[jax.Array, int], jax.Array]


def stretch(number: jax.Array, length: int) -> Any:
    return pl.ds(pl.multiple_of(number * length, length), length)


def sum_of(term: Callable[[Any], Any], count: int, zeros: Any) -> Any:
    """A loop, since unrolled it would hold every term's operands at once and outgrow the registers."""
    if count == 1:
        return term(jnp.int32(0))
    return jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(count), lambda k, total: jax.tree.map(jnp.add, total, term(k)), zeros
    )


def power(x: Array, q: float) -> Array:
    """For x ≥ 0. Mosaic has `**` only for whole exponents above 1."""
    if q == 1:
        return x
    return x ** int(q) if q.is_integer() else jnp.exp(q * jnp.log(x))


def _loss_changes(
    loss: Loss, walk: Walk, block: jax.Array, coupling: Coupling, i: Side, j: Side
) -> tuple[jax.Array, jax.Array]:
    """D_ij and D_ji: 0 for a pair that does not count, and NaN for one that is undetermined."""

    def of_i(ref: Any, *output: Any) -> jax.Array:
        return walk.down(ref[*output, walk.rows])

    def of_j(ref: Any, *output: Any) -> jax.Array:
        return walk.across(ref[*output, walk.columns(block)])

    noise = of_i(i.noise) + of_j(j.noise)
    if coupling.noise is not None:
        noise += coupling.noise
    # On a GPU a division is a dozen instructions and a branch.
    pair = Pair.of(coupling.c, noise, divide=False)
    change = jax.vmap(jax.vmap(loss.change))

    def of_output(k: Any) -> tuple[Array, Array]:
        t_i, t_j = of_i(i.t, k), of_j(j.t, k)
        on_j = change(of_j(j.held_out, k), pair.change(t_i, t_j, of_j(j.inverse_root)), of_j(j.y, k))
        on_i = change(of_i(i.held_out, k), pair.change(t_j, t_i, of_i(i.inverse_root)), of_i(i.y, k))
        return on_j, on_i

    zeros = jnp.zeros_like(noise)
    on_j, on_i = sum_of(of_output, i.t.shape[0], (zeros, zeros))
    counts = of_i(i.rank) < of_j(j.rank)
    fill = jnp.where(counts, jnp.nan, 0).astype(noise.dtype)
    kept = counts & pair.determined
    return jnp.where(kept, on_j, fill), jnp.where(kept, on_i, fill)


def _inverse(largest: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(largest, jnp.finfo(largest.dtype).tiny)


def _ratio(part: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.where(part == whole, 1, part * _inverse(whole))


def program(
    walk: Walk,
    coupling: Callable[[jax.Array], Coupling],
    lanes: Lanes,
    rows: Side,
    columns: Side,
    loss: Loss,
    out: Partials,
    *,
    orders: tuple[float, ...],
) -> None:
    """`coupling` is called for each block of columns of the walk, in order."""
    loss = jax.tree.map(lambda ref: ref[0], loss)

    def add(column_block: jax.Array, carry: Any) -> Any:
        previous, powers, cross, influence = carry
        on_j, on_i = _loss_changes(loss, walk, column_block, coupling(column_block), rows, columns)
        # The walk never returns to these columns, so this one reduction cannot wait for its end.
        out.on_i[walk.row_block, walk.columns(column_block)] = jnp.sum(on_i, axis=0)
        # Under a unit fixed beforehand, which can only be a loose bound, high powers would underflow. The
        # maximum may drop NaN; the sums keep it.
        largest = jnp.maximum(previous, lanes.max(jnp.maximum(jnp.abs(on_j), jnp.abs(on_i))))
        unit = lanes.repeat(_inverse(largest), walk.width)
        ratio = _ratio(previous, largest)
        size_j, size_i = jnp.abs(on_j) * unit, jnp.abs(on_i) * unit
        powers = tuple(
            total * power(ratio, q) + lanes.sum(power(size_j, q) + power(size_i, q))
            for q, total in zip(orders, powers, strict=True)
        )
        return largest, powers, cross + lanes.sum(on_j * on_i), influence + lanes.sum(on_j)

    zeros = jnp.zeros((BLOCK, lanes.width), out.cross.dtype)
    start = (zeros, (zeros,) * len(orders), zeros, zeros)
    by_lane, powers, *sums = jax.lax.fori_loop(walk.start, walk.stop, add, start)
    largest = jnp.max(by_lane, axis=1)
    ratio = _ratio(by_lane, walk._replace(width=lanes.width).down(largest))
    sums = [total * power(ratio, q) for q, total in zip(orders, powers, strict=True)] + sums
    totals = [largest, *(jnp.sum(total, axis=1) for total in sums)]
    for ref, total in zip(jax.tree.leaves(out[:4]), totals, strict=True):
        ref[walk.span, walk.rows] = total
