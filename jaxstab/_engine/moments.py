"""The accumulator of one candidate's moments, in as few passes over a tile as XLA allows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace, safe_divide, safe_power, stop_gradient
from jaxstab._core.pytree import Array, evolve, field, not_none, take
from jaxstab._engine.candidates import Candidates
from jaxstab._engine.faults import BITS
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.pairs import Accumulator, block_side, count_failures
from jaxstab._engine.plans import Bands, Planned, Tile, Tiling
from jaxstab._results.moments import Pairs
from jaxstab._runtime.device import Device

# XLA:CPU writes out each array that it reduces. Its only fusion with many outputs is a reduction of many
# operands, which is vectorised if the reduced axis is short enough to unroll. So a block is first folded.

_LAYERS = 8


class TileSums(NamedTuple):
    on_j: Array
    on_i: Array
    largest: Array
    powers: Array  # in units of `largest`
    cross: Array
    margins: tuple[Array, ...]  # of a block: Σ_j D_ij and Σ_i D_ji


def power(x: Array, q: float) -> Array:
    return x ** int(q) if q.is_integer() else safe_power(x, q)


def reciprocal(largest: Array) -> Array:
    return stop_gradient(1 / jnp.maximum(largest, jnp.finfo(largest.dtype).tiny))


def _together(*arrays: Array) -> tuple[Array, ...]:
    """The arrays unchanged, with what they have in common computed once."""
    return _reduce([jnp.broadcast_to(x, (2, *x.shape)) for x in arrays], lambda _, new: new)


def _reduce(arrays: list[Array], combine: Any, axis: int = 0) -> tuple[Array, ...]:
    return jax.lax.reduce(tuple(arrays), tuple(np.zeros((), x.dtype) for x in arrays), combine, (axis,))


def _larger(first: Array, second: Array) -> Array:
    # `maximum` would also look for NaN, which the sums keep anyway.
    return jnp.where(first > second, first, second)


def _fold(peaks: list[Array], terms: list[Array], axis: int = 0) -> tuple[Array, ...]:
    """The maxima of `peaks` and the sums of `terms` along an axis, in one reduction."""
    rules = [_larger] * len(peaks) + [jnp.add] * len(terms)

    def combine(old: tuple[Array, ...], new: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(rule(a, b) for rule, a, b in zip(rules, old, new, strict=True))

    return _reduce([*peaks, *terms], combine, axis)


def _in_layers(x: Array) -> Array:
    return x if x.ndim == 1 else x.reshape(math.gcd(len(x), _LAYERS), -1, *x.shape[1:])


def _sum_along(block: Array, axis: int) -> Array:
    # XLA:CPU sums fastest in its matrix kernels. A GPU fuses a plain sum with what produces it.
    if not Device.current().is_cpu:
        return jnp.sum(block, axis)
    ones = jnp.ones(block.shape[axis], block.dtype)
    return block @ ones if axis else ones @ block


def _total(x: Array) -> Array:
    return jnp.sum(_sum_along(x, 1) if x.ndim == 2 else x)


def _sums(
    folded: bool, orders: tuple[float, ...], on_j: Array, on_i: Array, weight: Array, largest: Array
) -> TileSums:
    fold = _fold if folded else lambda peaks, terms: (*peaks, *terms)
    a, b, w = (_in_layers(x) if folded else x for x in jnp.broadcast_arrays(on_j, on_i, weight))
    peak, cross, columns = fold([_larger(jnp.abs(a), jnp.abs(b))], [w * a * b, b])
    largest = jnp.maximum(largest, jnp.max(peak))
    sizes = [jnp.abs(half) * reciprocal(largest) for half in (a, b)]
    powers = fold([], [w * (power(sizes[0], q) + power(sizes[1], q)) for q in orders])
    margins = (_sum_along(on_j, 1), _sum_along(columns, 0)) if on_j.ndim == 2 else ()
    total = _total(cross) if folded else jnp.vdot(w * a, b)
    return TileSums(on_j, on_i, largest, jnp.stack([_total(x) for x in powers]), total, margins)


def _sums_along_rows(orders: tuple[float, ...], on_j: Array, on_i: Array, largest: Array) -> TileSums:
    """For a GPU: a block's sums, which have no weights, in two reductions along its rows and one down it."""
    peak, cross, rows = _fold([_larger(jnp.abs(on_j), jnp.abs(on_i))], [on_j * on_i, on_j], axis=1)
    largest = jnp.maximum(largest, jnp.max(peak))
    sizes = [jnp.abs(half) * reciprocal(largest) for half in (on_j, on_i)]
    powers = _fold([], [power(sizes[0], q) + power(sizes[1], q) for q in orders], axis=1)
    totals = jnp.sum(jnp.stack(powers), axis=1)
    return TileSums(on_j, on_i, largest, totals, jnp.sum(cross), (rows, jnp.sum(on_i, axis=0)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tile_sums(
    folded: bool, orders: tuple[float, ...], on_j: Array, on_i: Array, weight: Array, largest: Array
) -> TileSums:
    """Weighted sums over a list, a block or a stack of blocks, given the `largest` change before it."""
    if Device.current().is_cpu:
        on_j, on_i = _together(on_j, on_i)
        return _sums(folded, orders, on_j, on_i, weight, largest)
    if on_j.ndim == 2:
        return _sums_along_rows(orders, on_j, on_i, largest)
    return _sums(False, orders, on_j, on_i, weight, largest)


@_tile_sums.defjvp
@jax.default_matmul_precision("highest")
def _tile_sums_jvp(folded: bool, orders: tuple[float, ...], primals: tuple, tangents: tuple) -> Any:
    # A reduction of many operands cannot be transposed.
    return jax.jvp(functools.partial(_sums, False, orders), primals, tangents)


# Tiles add into this many separate totals, since one float32 total stops growing after 2^24 terms.
_SLOTS = 61


class Sums(NamedTuple):
    """Weighted sums over unordered pairs. Those of powers are in units of `largest`, so none underflows."""

    largest: Array
    powers: jax.Array  # (slots, orders): Σ |D_ij|^q + |D_ji|^q
    cross: jax.Array  # (slots,): Σ D_ij·D_ji
    influence: jax.Array  # (n,): Σ_j D_ij
    failures: jax.Array  # (n,): failed pairs with this row
    causes: jax.Array  # failed pairs for each status bit
    sampled_cross: Array  # unweighted Σ D_ij·D_ji and Σ (D_ij·D_ji)² over the sampled pairs
    sampled_square: Array  # unweighted Σ D_ij² + D_ji² over the sampled pairs


def add_to_spans(totals: Array, tile: Tile, for_i: Array, for_j: Array) -> jax.Array:
    """Add to the totals of a block's rows and columns. Fused into a scatter, their sums would slow a GPU."""
    for span, values in zip(not_none(tile.spans), (for_i, for_j), strict=True):
        updated = take(totals, span) + values
        totals = jax.lax.dynamic_update_slice_in_dim(
            totals, updated, span.start, 0, allow_negative_indices=False
        )
    return jnp.asarray(totals)


class Moments(Accumulator):
    """Everything that a `Stability` holds. `orders` are the finite ones."""

    orders: tuple[float, ...] = field(static=True)

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if not (isinstance(tiling, Planned) and candidates.block_outputs and Bands.suit(plan)):
            return [tiling]
        bands = Bands(plan.sampled, options.tile or block_side(candidates) ** 2, plan, tiling.is_influential)
        return [evolve(tiling, count=plan.count - plan.sampled), bands]

    def empty(self, candidates: Candidates) -> Sums:
        zeros = functools.partial(namespace(candidates.losses).zeros, dtype=candidates.losses.dtype)
        return Sums(
            largest=zeros(()),
            powers=zeros((_SLOTS, len(self.orders))),
            cross=zeros(_SLOTS),
            influence=zeros(candidates.n),
            failures=zeros(candidates.n, dtype=np.int32),
            causes=zeros(len(BITS)),
            sampled_cross=zeros(2),
            sampled_square=zeros(()),
        )

    def _in_units_of(self, sums: Sums, largest: Array) -> Sums:
        # On a GPU, x / x is not always 1 in float32, and the error would compound over the tiles.
        ratio = stop_gradient(jnp.where(sums.largest == largest, 1, safe_divide(sums.largest, largest)))
        return sums._replace(
            largest=largest,
            powers=sums.powers * jnp.stack([power(ratio, q) for q in self.orders])[None],
            sampled_cross=sums.sampled_cross * jnp.stack([ratio**2, ratio**4]),
            sampled_square=sums.sampled_square * ratio**2,
        )

    def merge(self, first: Sums, second: Sums) -> Sums:
        largest = jnp.maximum(first.largest, second.largest)
        merged = super().merge(self._in_units_of(first, largest), self._in_units_of(second, largest))
        return merged._replace(largest=largest)

    def add(self, carry: Sums, candidates: Candidates, tile: Tile) -> Sums:
        return self.add_changes(carry, tile, candidates.changes(tile))

    @compiled_if_eager
    def add_changes(self, carry: Sums, tile: Tile, changes: TileValues) -> Sums:
        weight = jnp.asarray(tile.weight, carry.largest.dtype)
        # Folding takes longer to compile, which a sample that is one block does not repay.
        folded = tile.spans is None or len(tile.i) < len(carry.influence)
        sums = _tile_sums(folded, self.orders, *changes.values, weight, carry.largest)
        carry = self._in_units_of(carry, sums.largest)
        carry = carry._replace(
            powers=carry.powers.at[tile.number % _SLOTS].add(sums.powers),
            cross=carry.cross.at[tile.number % _SLOTS].add(sums.cross),
        )
        if tile.spans is not None:
            return carry._replace(influence=add_to_spans(carry.influence, tile, *sums.margins))
        if tile.valid.ndim == 3:
            influence = carry.influence.at[tile.i].add(weight * jnp.sum(sums.on_j, axis=2))
            carry = carry._replace(influence=influence.at[tile.j].add(weight * jnp.sum(sums.on_i, axis=1)))
        else:
            units = jnp.concatenate([tile.i, tile.j])
            influence = carry.influence.at[units].add(
                jnp.concatenate([weight * sums.on_j, weight * sums.on_i])
            )
            failures, causes = count_failures(carry.failures, carry.causes, tile, changes.status)
            carry = carry._replace(influence=influence, failures=failures, causes=causes)
        if tile.is_sampled is None:
            return carry
        unit = reciprocal(carry.largest)
        on_j, on_i = (jnp.where(tile.is_sampled, half * unit, 0) for half in (sums.on_j, sums.on_i))
        products = on_j * on_i
        return carry._replace(
            sampled_cross=carry.sampled_cross + jnp.stack([jnp.sum(products), jnp.sum(products**2)]),
            sampled_square=carry.sampled_square + jnp.sum(on_j**2 + on_i**2),
        )
