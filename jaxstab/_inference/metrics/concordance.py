"""Concordance counts within sets of rows, by sorting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.pytree import Array


class Counts(NamedTuple):
    """For each row, the weight of its pairs with rows of another outcome: a tie is half a win."""

    wins: Array
    ties: Array
    partners: Array


def _binary_counts(sets: tuple[Array, ...], is_high: Array, scores: Array, weights: Array) -> Counts:
    """Rows are paired if they agree in all of `sets`, and differ in `is_high`."""
    n = len(weights)
    keys = jnp.tile(jnp.stack(sets), 3)
    order = jnp.lexsort((scores.ravel(), *keys))
    sides = jnp.where(jnp.stack([~is_high, is_high], axis=1), weights[:, None], 0)
    totals = jnp.cumulative_sum(jnp.pad(sides, ((n, n), (0, 0)))[order], axis=0, include_initial=True)
    low, own, high = jnp.zeros_like(order).at[order].set(jnp.arange(3 * n, dtype=order.dtype)).reshape(3, n)
    runs = jnp.cumsum(jnp.any(keys[:, order] != jnp.roll(keys[:, order], 1, axis=1), axis=0))
    start, end = (jnp.searchsorted(runs, runs[own], side=side) for side in ("left", "right"))
    # The weight of the other side, up to each of these places in the order.
    start, low, high, end = (totals[place, jnp.where(is_high, 0, 1)] for place in (start, low, high, end))
    wins = jnp.where(is_high, low - start, end - high) + (high - low) / 2
    return Counts(weights * wins, weights * (high - low), weights * (end - start))


def concordance_counts(sets: Array, outcomes: Array, scores: Array, weights: Array, binary: bool) -> Counts:
    """Over the pairs of rows that are in one of `sets`. Outcomes that are `binary` are 0 or 1.

    `scores` has three lines: the least that ties with each row's score, that score, and the greatest.
    """
    if binary:
        return _binary_counts((sets,), outcomes == 1, scores, weights)
    ranks = jnp.searchsorted(jnp.sort(outcomes), outcomes).astype(jnp.int32)

    # Two ranks are paired at the highest bit in which they differ.
    def at_bit(bit: Array) -> Counts:
        return _binary_counts((ranks >> (bit + 1), sets), (ranks >> bit) % 2 == 1, scores, weights)

    by_bit = jax.lax.map(at_bit, jnp.arange(len(ranks).bit_length(), dtype=jnp.int32))
    return Counts(*(each.sum(axis=0) for each in by_bit))
