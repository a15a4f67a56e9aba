"""The leave-one-out models scored on all rows, a strip of models at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits, Singles, overrides
from jaxstab._contracts.loss import Loss
from jaxstab._core.numerics import all_finite, ceil_div
from jaxstab._core.pytree import Array, Module, PyTree
from jaxstab._refits.job import Job
from jaxstab._refits.once import computed_once
from jaxstab._results.curves import loss_change
from jaxstab._runtime.cost import batch_size, cost_of
from jaxstab._runtime.device import Device

# Up to this many rows, every pair is kept. Beyond it, about SAMPLED_PAIRS are.
ALL_PAIRS_ROWS, SAMPLED_PAIRS = 1024, 2**18
_CPU_STRIP_ENTRIES, _FEWEST_MODELS = 2**19, 16


class Partners(Module):
    """Which entries of the n×n table are kept: `columns[i]` for model i.

    The first `count` of them are i's partners j, drawn independently and uniformly among the other rows.
    `mirror[i]` says where in the flattened table model j's entry for row i is.
    """

    columns: Array
    mirror: Array

    @property
    def count(self) -> int:
        return int(self.mirror.shape[1])


@functools.lru_cache(maxsize=4)
def draw_partners(n: int, seed: int) -> Partners:
    count = ceil_div(SAMPLED_PAIRS, n)
    chooser = np.repeat(np.arange(n, dtype=np.int32), count)
    chosen = (chooser + np.random.default_rng(seed).integers(1, n, len(chooser), np.int32)) % n
    order, times = np.argsort(chosen, kind="stable"), np.bincount(chosen, minlength=n)
    slot = np.empty_like(chosen)
    slot[order] = count + np.arange(len(order)) - np.repeat(np.cumsum(times) - times, times)
    columns = np.zeros((n, count + times.max()), np.int32)
    columns[:, :count], columns[chosen, slot] = chosen.reshape(n, count), chooser
    return Partners(columns, (chosen * columns.shape[1] + slot).astype(np.int32).reshape(n, count))


class Changes(NamedTuple):
    """Of `E_ik`, the loss on row k of the model without i, less that of the model fitted to all rows."""

    totals: jax.Array  # (n,): Σ_k E_ik over k ≠ i; NaN if a prediction or a loss is not finite
    highest: Array  # (n,): max_i E_ik over i ≠ k
    lowest: Array
    kept: jax.Array  # (n, columns)
    on_probes: jax.Array  # (n, probes)


def row_losses(loss: Loss, predictions: Array, y: PyTree) -> Array:
    """The loss on each row; NaN where the prediction is not finite, which a 0-1 loss would score."""
    losses = jax.vmap(loss)(predictions, y).astype(predictions.dtype)
    return jnp.where(all_finite(predictions, 1), losses, jnp.nan)


class StripJob(Job):
    refits: Refits
    singles: Singles
    loss: Loss
    # The predictions and the losses of the model fitted to all rows, and their typical sizes.
    fitted: tuple[Array, Array]
    sizes: tuple[Array, Array]
    columns: Array | None
    probes: Array
    size: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.refits.n, self.size)

    @property
    def flops(self) -> float:
        return 200.0 * self.refits.n**2

    def empty(self) -> Changes:
        n, full = self.refits.n, functools.partial(jnp.full, dtype=self.fitted[1].dtype)
        kept = (n, n) if self.columns is None else self.columns.shape
        return Changes(
            full(n, 0), full(n, -jnp.inf), full(n, jnp.inf), full(kept, 0), full((n, len(self.probes)), 0)
        )

    def merge(self, first: Changes, second: Changes) -> Changes:
        return Changes(*super().merge(first, second))._replace(
            highest=jnp.maximum(first.highest, second.highest),
            lowest=jnp.minimum(first.lowest, second.lowest),
        )

    def step(self, carry: Changes, tile: Array) -> Changes:
        n, width = self.refits.n, ceil_div(self.refits.n, self.tiles)
        position = tile * width + jnp.arange(width, dtype=jnp.int32)
        i, rows = jnp.minimum(position, n - 1), jnp.arange(n, dtype=jnp.int32)
        predictions = self.refits.predict_without(self.singles, i, rows).astype(carry.totals.dtype)
        own = i[:, None] == rows[None]

        def changes(predictions: Array) -> Array:
            losses = jax.vmap(lambda row: row_losses(self.loss, row, self.refits.y))(predictions)
            return jnp.where(own, 0, loss_change((predictions, losses), self.fitted, self.sizes))

        strip = computed_once(tile, changes, predictions)
        kept = strip if self.columns is None else jnp.take_along_axis(strip, self.columns[i], axis=1)
        return Changes(
            carry.totals.at[position].add(strip @ jnp.ones(n, strip.dtype), mode="drop"),
            jnp.maximum(carry.highest, jnp.max(jnp.where(own, -jnp.inf, strip), axis=0)),
            jnp.minimum(carry.lowest, jnp.min(jnp.where(own, jnp.inf, strip), axis=0)),
            carry.kept.at[position].add(kept, mode="drop"),
            carry.on_probes.at[position].add(strip[:, self.probes], mode="drop"),
        )


def strip_size(refits: Refits, singles: Singles) -> int:
    """How many models to score at once."""
    n, entry_bytes = refits.n, singles.prediction.size // refits.n * singles.prediction.dtype.itemsize
    size = max(1, Device.current().tile_bytes // (8 * n * entry_bytes))
    if Device.current().is_cpu:
        size = min(size, max(_FEWEST_MODELS, _CPU_STRIP_ENTRIES // n))
    if not overrides(refits, Refits.predict_without):
        cost = cost_of(Refits.fitted, refits)
        Device.current().require_room(
            "Scoring one model on all rows", cost.bytes / 8, "Use a subset of the rows."
        )
        size = min(size, batch_size(cost))
    return min(size, n)
