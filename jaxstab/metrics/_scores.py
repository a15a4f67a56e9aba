"""Metrics that are no means: each is computed afterwards, from a table of the refits' scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Module, PyTree, evolve, not_none
from jaxstab.metrics._readings import FirstPass, Means, Need, Scorer
from jaxstab.metrics._readout import Band, CrossSums


class Terms(NamedTuple):
    """One learner's errors, as those of a loss. The tables have a row for each place of the band.

    With folds, `changes[a, b]` is the change on fold b when a is left out too.
    """

    values: PyTree
    changes: Array  # on the row's unit, when its neighbour is removed
    moves: Array | None  # on each neighbour, when the row's unit is removed
    flags: Flags
    defined: Array
    concordance: Array | None = None
    baseline: Array | None = None


class ScoreTable(Module):
    """One learner's `first` pass, and what `MetricSums` holds of its pairs. Folds have no `band`."""

    scorer: Scorer
    band: Band | None
    first: FirstPass
    table: Array
    scales: Array
    concordance: Array

    @property
    def outcomes(self) -> Array:
        return self.scorer.decoder.outcomes(self.scorer.y, self.table.dtype)

    @property
    def folds(self) -> Array:
        """Each row's fold."""
        return not_none(self.scorer.units.folds).rows.codes

    def kept(self) -> tuple[Array, Array]:
        """The rows that `after` holds, and their shares: each of shape (places, kept rows)."""
        units = self.scorer.units
        if self.band is None:
            return np.arange(len(units.share), dtype=np.int32)[:, None], units.share[:, None]
        rows, shares = units.kept()
        return jnp.asarray(rows)[self.band.order], jnp.asarray(shares)[self.band.order]

    def by_row(self, table: Array) -> Array:
        """A table of `MetricSums`, with the axes (places, removals, kept rows, ...) for folds too."""
        return table if self.band is not None else jnp.asarray(table).transpose(2, 0, 1, 3)

    def after(self) -> Array:
        """The scores when a neighbour, or a fold, is removed too: (places, removals, kept rows, views)."""
        table = jnp.asarray(self.by_row(self.table))
        if self.band is not None:
            return table
        return table.at[jnp.arange(len(table)), self.folds, 0].set(self.first.scores.astype(table.dtype))

    def bare(self) -> "ScoreTable":
        """Without the statistics, so that a metric's program serves whatever is asked for beside it."""
        first = self.first._replace(values=(), means=Means((), ()), null=None, reported=None)
        return evolve(self, scorer=evolve(self.scorer, statistics=()), first=first)

    def by_fold(self, changes: Array) -> Array:
        """From each row's part in a change, of shape (folds, rows), to (folds, folds)."""
        folds = not_none(self.scorer.units.folds)
        totals = jax.vmap(lambda line: folds.rows.reduce(line, "sum"))(changes)
        return jnp.where(jnp.eye(folds.count, dtype=bool), 0, totals) * self.scorer.units.fold_scale

    def terms(self, values: Array, changes: Array, flags: Flags, defined: Array | bool = True) -> Terms:
        """Given the units' `values`, and the `changes` in each row's term, laid out as `after` is."""
        shares = self.kept()[1][:, None]
        changes = jnp.sum(jnp.where(shares > 0, shares * changes, 0), axis=2)
        if self.band is None:
            return Terms(values, self.by_fold(changes.T), None, flags, jnp.asarray(defined))
        return Terms(values, changes, self.band.mirrored(changes), flags, jnp.asarray(defined))


class ScoreStatistic(Need):
    """What a metric of scores is computed by."""

    def terms(self, table: ScoreTable) -> Terms:
        raise NotImplementedError


def sums_of(terms: Terms, band: Band | None) -> CrossSums:
    """The sums over all pairs, estimated from the band's. The first axis of `terms` is over the channels."""
    changes = terms.changes
    if band is None:
        cross = jnp.einsum("kab,lba->kl", changes, changes) / 2
        squares = jnp.zeros_like(cross)
        return CrossSums(jnp.sum(changes, axis=2).T, cross, squares[None][:0], squares)
    mirror, moves = jax.vmap(band.mirrored)(changes), not_none(terms.moves)
    influence = jnp.mean(moves, axis=2)
    scatter = moves - influence[..., None]
    reach = 0 if band.is_whole else band.reach
    return CrossSums(
        influence.T[band.places] * (band.n - 1),
        jnp.einsum("kia,lia->kl", changes, mirror) * ((band.n - 1) / (2 * band.width)),
        jnp.einsum("kia,lia->akl", changes[..., :reach], mirror[..., :reach]),
        jnp.einsum("kia,lia->kl", scatter, scatter),
    )
