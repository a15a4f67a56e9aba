"""Tables of the refits' scores, from which the metrics that are no means are computed after the pass."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Module, evolve, not_none
from jaxstab._engine.plans import shuffled
from jaxstab._results.moments import Pairs
from jaxstab.metrics._moments import CrossSums
from jaxstab.metrics._scoring import FirstPass, Need, Scorer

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
        """The widest affordable one whose pairs are all in `plan`. A triple of units costs `per_triple`."""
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
    """One learner's `first` pass, and the counts and tables `of_pairs`, as `PairValues` names them.

    A table has the axes (places, removals, kept rows, ...). Without a `band`, the places are the rows and
    the removals are the folds.
    """

    scorer: Scorer
    band: Band | None
    first: FirstPass
    of_pairs: dict[str, Array]

    @property
    def scores(self) -> Array:
        """The held-out scores."""
        return not_none(self.first.scores)

    @property
    def outcomes(self) -> Array:
        return self.scorer.decoder.outcomes(self.scorer.y, self.scorer.units.share.dtype)

    @property
    def folds(self) -> Array:
        """Each row's fold."""
        return not_none(self.scorer.units.folds).rows.codes

    def kept(self) -> tuple[Array, Array]:
        """The rows that a table holds, and their shares: each of shape (places, kept rows)."""
        units = self.scorer.units
        if self.band is None:
            return np.arange(len(units.share), dtype=np.int32)[:, None], units.share[:, None]
        rows, shares = units.kept()
        return jnp.asarray(rows)[self.band.order], jnp.asarray(shares)[self.band.order]

    def after(self) -> Array:
        """The scores when a neighbour, or a fold, is removed too."""
        table = jnp.asarray(self.of_pairs["scores"])
        if self.band is not None:
            return table
        return table.at[jnp.arange(len(table)), self.folds, 0].set(self.scores.astype(table.dtype))

    def with_scorer(self, **changes: Any) -> "ScoreTable":
        return evolve(self, scorer=evolve(self.scorer, **changes))

    def only_scores(self) -> "ScoreTable":
        """Without the statistics, so that a metric's program serves whatever is asked for beside it."""
        first = self.first._replace(values=(), means=(), null=None, reported=None)
        of_pairs = {name: each for name, each in self.of_pairs.items() if name not in ("changes", "within")}
        return evolve(self.with_scorer(statistics=(), keeps=()), first=first, of_pairs=of_pairs)

    def by_fold(self, changes: Array) -> Array:
        """The rows' parts in a change, of shape (folds, rows), added up to (folds, folds)."""
        folds = not_none(self.scorer.units.folds)
        totals = jax.vmap(lambda line: folds.rows.reduce(line, "sum"))(changes)
        return jnp.where(jnp.eye(folds.count, dtype=bool), 0, totals) * self.scorer.units.fold_scale

    def of_units(self, changes: Array) -> Array:
        """A table of the changes in the kept rows' terms, added up to `Terms.changes`."""
        shares = self.kept()[1][:, None]
        changes = jnp.sum(jnp.where(shares > 0, shares * changes, 0), axis=2)
        return self.by_fold(changes.T) if self.band is None else changes

    def sums(self, changes: Array, moves: Array | None, present: Array | None = None) -> CrossSums:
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

    def summed(self, terms: Terms, present: Array | None = None) -> dict[str, Any]:
        """The fields of `JointMoments` that come of the learners' stacked `terms`."""
        fields = terms._asdict()
        fields["sums"] = self.sums(fields.pop("changes"), fields.pop("moves"), present)
        return fields


class ScoreStatistic(Need):
    """Computes a metric from the table of scores."""

    def terms(self, table: ScoreTable) -> Terms:
        raise NotImplementedError
