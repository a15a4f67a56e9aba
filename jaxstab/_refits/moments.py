"""The accumulator of one candidate's moments, whose carry has a size of order n."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace, safe_divide
from jaxstab._core.pytree import Array, Span, evolve, field, known, take
from jaxstab._refits.candidates import Candidates
from jaxstab._refits.faults import BITS
from jaxstab._refits.held_out import TileValues
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.pairs import Accumulator, block_side, count_failures
from jaxstab._refits.passes import TileSums, power, reciprocal, tile_sums
from jaxstab._refits.plans import Bands, Planned, Tile, Tiling
from jaxstab._results.moments import Pairs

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


def _add_at(totals: Array, rows: Span, values: Array) -> jax.Array:
    updated = take(totals, rows) + values
    return jax.lax.dynamic_update_slice_in_dim(totals, updated, rows.start, 0, allow_negative_indices=False)


class Moments(Accumulator):
    """Everything that a `Stability` holds. `orders` are the finite ones."""

    orders: tuple[float, ...] = field(static=True)

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if not (isinstance(tiling, Planned) and candidates.block_outputs and Bands.suit(plan)):
            return [tiling]
        bands = Bands(plan, known(tiling.is_influential), options.tile or block_side(candidates) ** 2)
        return [evolve(tiling, only_influential=True), bands]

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
        ratio = jax.lax.stop_gradient(
            jnp.where(sums.largest == largest, 1, safe_divide(sums.largest, largest))
        )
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
        folds = tile.spans is None or len(tile.i) < len(carry.influence)
        sums = tile_sums(folds, self.orders, *changes.values, weight, carry.largest)
        carry = self._in_units_of(carry, sums.largest)
        carry = carry._replace(
            powers=carry.powers.at[tile.number % _SLOTS].add(sums.powers),
            cross=carry.cross.at[tile.number % _SLOTS].add(sums.cross),
            influence=_add_influence(carry.influence, tile, sums, weight),
        )
        if tile.valid.ndim == 1:
            failures, causes = count_failures(carry.failures, carry.causes, tile, changes.status)
            carry = carry._replace(failures=failures, causes=causes)
        return carry if tile.is_sampled is None else _add_sampled(carry, tile.is_sampled, sums)


def _add_influence(influence: jax.Array, tile: Tile, sums: TileSums, weight: Array) -> jax.Array:
    if tile.spans is not None:
        influence = _add_at(influence, tile.spans[0], known(sums.rows))
        return _add_at(influence, tile.spans[1], known(sums.columns))
    if tile.valid.ndim == 3:
        influence = influence.at[tile.i].add(weight * jnp.sum(sums.on_j, axis=2))
        return influence.at[tile.j].add(weight * jnp.sum(sums.on_i, axis=1))
    units = jnp.concatenate([tile.i, tile.j])
    return influence.at[units].add(jnp.concatenate([weight * sums.on_j, weight * sums.on_i]))


def _add_sampled(carry: Sums, is_sampled: Array | bool, sums: TileSums) -> Sums:
    unit = reciprocal(carry.largest)
    on_j, on_i = (jnp.where(is_sampled, half * unit, 0) for half in (sums.on_j, sums.on_i))
    return carry._replace(
        sampled_cross=carry.sampled_cross + jnp.stack([jnp.sum(on_j * on_i), jnp.sum((on_j * on_i) ** 2)]),
        sampled_square=carry.sampled_square + jnp.sum(on_j**2 + on_i**2),
    )
