"""Tables of the refits' scores, for the metrics that are not means."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Module, PyTree, evolve, not_none, take
from jaxstab._engine.plans import shuffled
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab.metrics._moments import CrossSums, Fields
from jaxstab.metrics._scoring import Decoder, Subgroups

# Triples of units that are worth their time. Up to this many, the band holds every pair.
_TRIPLES = 2**24
_LEAST_REACH = 16


class Band(Module):
    """The pairs of units at most `reach` apart in `order`. Tables have a row for each place in that order.

    Column c of row a is about the units at the places a and `a + offsets[c]`, round the circle.
    """

    order: Array
    places: Array
    reach: int

    @staticmethod
    def within(plan: Pairs, per_triple: int, key: object) -> "Band":
        """The widest affordable band within the pairs of `plan`. A triple of units costs `per_triple`."""
        n = plan.n
        reach = min(max(_LEAST_REACH, math.isqrt(_TRIPLES // (n * per_triple)) // 2 + 1), n // 2)
        if plan.order is None:
            order = np.arange(n, dtype=np.int32) if reach == n // 2 else shuffled(key, n)
        elif plan.sampled < 4 * n:
            raise ValueError(
                f"Subgroups, the AUC and other metrics of scores need more than {plan.count:,} pairs of "
                f'{n:,}: pass pairs="auto", "all", or at least {6 * n:,}.'
            )
        else:
            order, reach = plan.order, min(reach, plan.sampled // n)
        return Band(order, order.argsort().astype(np.int32), reach)

    @property
    def n(self) -> int:
        return len(self.order)

    @property
    def offsets(self) -> np.ndarray:
        """Ascending, so that the columns in reverse are those of the opposite offsets."""
        steps = np.arange(1, self.reach + 1, dtype=np.int32)
        return np.union1d(steps, self.n - steps)

    @property
    def width(self) -> int:
        return min(2 * self.reach, self.n - 1)

    @property
    def is_whole(self) -> bool:
        return self.width == self.n - 1

    @property
    def pairs(self) -> Pairs:
        if self.is_whole:
            return Pairs(self.n)
        return Pairs(self.n, self.reach * self.n, self.order[:1], self.order)

    def column(self, offset: Array) -> Array:
        """The column of an offset, or `width` if there is none."""
        offset = offset % self.n
        back = self.n - offset
        column = jnp.where(offset <= self.reach, offset - 1, self.width - back)
        return jnp.where((offset > 0) & (jnp.minimum(offset, back) <= self.reach), column, self.width)

    def in_order(self, arrays: PyTree) -> PyTree:
        """Arrays over the units, as arrays over the places."""
        return jax.tree.map(lambda array: jnp.asarray(array)[self.order], arrays)

    def neighbours(self) -> Array:
        """The place of the other unit, for each entry of a table."""
        return (jnp.arange(self.n, dtype=np.int32)[:, None] + self.offsets[None]) % self.n

    def mirrored(self, table: Array) -> Array:
        """The table with the two units of each pair exchanged."""
        return jnp.asarray(table)[self.neighbours(), np.arange(self.width, dtype=np.int32)[None, ::-1]]


class Terms(NamedTuple):
    """One learner's metric, linearised as the mean of the units' `values`. See `JointMoments` for the rest.

    `changes[a, c]` is the change in the term at place a of the band when its neighbour c is removed too.
    With folds, it is the change on fold c when fold a is.
    """

    values: Array
    changes: Array
    flags: Flags = Flags()
    moves: Array | None = None  # the neighbours' changes when the unit is removed, if not those mirrored
    defined: Array | np.bool_ = np.True_
    trials: Array | None = None
    baseline: Array | None = None
    concordance: Array | None = None


class ScoreTable(Module):
    """The scores of a family's refits. The fields from `scores` on have a first axis over its members.

    A table has the axes (places, removals, kept rows, ...). Without a `band`, the places are the rows and
    the removals are the folds.
    """

    decoder: Decoder
    units: Shares
    y: PyTree
    band: Band | None
    scores: Array
    tie: Array | None
    rank_tie: Array | None
    after: Array  # the table of scores when a neighbour, or a fold, is removed too
    scale: Array | None
    concordance: Array
    by: Subgroups | None = None

    def member(self, learner: Array | int) -> "ScoreTable":
        names = ("scores", "tie", "rank_tie", "after", "scale", "concordance")
        own = take({name: getattr(self, name) for name in names}, learner)
        if self.band is None:
            rows = jnp.arange(len(self.folds))
            own["after"] = own["after"].at[rows, self.folds, 0].set(own["scores"].astype(self.after.dtype))
        return evolve(self, **own)

    @property
    def outcomes(self) -> Array:
        return self.decoder.outcomes(self.y, self.units.share.dtype)

    @property
    def folds(self) -> Array:
        return not_none(self.units.folds).rows.codes

    def kept(self) -> tuple[Array, Array]:
        """The rows that a table holds, and their shares: each of shape (places, kept rows)."""
        if self.band is None:
            return np.arange(len(self.folds), dtype=np.int32)[:, None], self.units.share[:, None]
        return self.band.in_order(self.units.kept())

    def by_fold(self, changes: Array) -> Array:
        """The rows' parts in a change, of shape (folds, rows), added up to (folds, folds)."""
        totals = not_none(self.units.left_out).reduce(changes.T, "sum").T
        return jnp.where(jnp.eye(len(totals), dtype=bool), 0, totals) * self.units.fold_scale

    def of_units(self, changes: Array) -> Array:
        """A table of the changes in the kept rows' terms, added up to `Terms.changes`."""
        shares = self.kept()[1][:, None]
        changes = jnp.sum(jnp.where(shares > 0, shares * changes, 0), axis=2)
        return self.by_fold(changes.T) if self.band is None else changes

    def sums(self, changes: Array, moves: Array | None, present: Array | None) -> CrossSums:
        """The sums over all pairs, estimated from stacked `Terms`. Only removals of `present` units count."""
        if (band := self.band) is None:
            cross = jnp.einsum("kab,lba->kl", changes, changes) / 2
            squares = jnp.zeros_like(cross)
            return CrossSums(jnp.sum(changes, axis=2).T, cross, squares[None][:0], squares)
        mirror = jax.vmap(band.mirrored)(changes)
        moves = mirror if moves is None else moves
        if present is not None:
            moves = jnp.where(present[band.order][None, :, None], moves, 0)
        influence = jnp.mean(moves, axis=2)
        scatter = moves - influence[..., None]
        reach = 0 if band.is_whole else band.reach
        return CrossSums(
            influence.T[band.places] * (band.n - 1),
            jnp.einsum("kia,lia->kl", changes, mirror) * ((band.n - 1) / (2 * band.width)),
            jnp.einsum("kia,lia->akl", changes[..., :reach], mirror[..., :reach]),
            jnp.einsum("kia,lia->kl", scatter, scatter),
        )

    def summed(self, terms: Terms, present: Array | None = None) -> Fields:
        fields = terms._asdict()
        fields["sums"] = self.sums(fields.pop("changes"), fields.pop("moves"), present)
        return fields


class ScoreStatistic(Module):
    """What computes a metric from a `ScoreTable`."""

    def _terms(self, table: ScoreTable) -> Terms:
        raise NotImplementedError
