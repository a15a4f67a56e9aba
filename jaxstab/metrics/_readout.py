"""The pass over the pairs for metrics: any statistics of any number of learners, in memory of order n."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points
from jaxstab._core.numerics import ceil_div, namespace
from jaxstab._core.pytree import Array, Module, evolve, not_none, take
from jaxstab._engine.candidates import Candidate, Candidates
from jaxstab._engine.faults import BITS
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.moments import add_to_spans
from jaxstab._engine.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._engine.plans import Bands, Blocks, Tile, Tiling, planned, shuffled
from jaxstab._engine.points import AtPoints, ready_for_pairs
from jaxstab._engine.stack import Family
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, to_host
from jaxstab.metrics._readings import FirstPass, PairScorer, PairScores, Scorer

# Triples of units that are worth their time. Up to this many, the band holds every pair.
_TRIPLES = 2**24
_LEAST_REACH = 16


class Band(Module):
    """The units at most `reach` apart in `order`. Tables have a row for each place in that order.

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

    def plan(self) -> Pairs:
        """Its pairs alone."""
        return Pairs(self.n, self.reach * self.n, self.order[:1], self.order)

    @property
    def pairs(self) -> Pairs:
        """Its pairs, as a result describes them."""
        return Pairs(self.n) if self.is_whole else self.plan()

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


# Where the band leaves pairs out, the reference rows are a sample too.
_SAMPLED_ROWS = 64


@cached_jit
def reference_rows(units: Shares, band: Band) -> tuple[Array, Array]:
    """The rows, and their shares of 1."""
    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())
    if not band.is_whole:
        weightless = shares.sum(axis=1) == 0
        chosen = jnp.argsort(weightless, stable=True)[: _SAMPLED_ROWS // units.kept_count]
        rows, shares = rows[chosen], shares[chosen]
    return rows.ravel(), shares.ravel() / shares.sum()


def _at_rows(candidate: Candidate, rows: Array) -> AtPoints:
    refits: Any = candidate.held_out.refits

    def at_rows(leaf: Any) -> Any:
        if isinstance(leaf, HostData):
            return HostData(refits.learner.take_rows(leaf.table, np.asarray(rows)))
        return leaf[rows]

    ready = ready_for_pairs(candidate.held_out, jax.tree.map(at_rows, refits.predict_inputs))
    return evolve(ready, refits=None, partition=None)


@cached_jit
def references_of(family: Family, rows: Array) -> AtPoints:
    """The reference `rows` as points of the family's refits. Like its members, they are stacked or alone."""
    if family.alone:
        return _at_rows(family.members, rows)
    return family.each(lambda member: _at_rows(member, rows))


# Sampled pairs are dealt into batches, whose spread gives the error of any combination of the statistics.
BATCHES = 16


class CrossSums(NamedTuple):
    """Weighted sums over pairs of the changes in K statistics."""

    influence: jax.Array  # (n, K): Σ_j D_ij
    cross: jax.Array  # (K, K): Σ D_ij·D′_ji
    batches: jax.Array  # (batches, K, K): the same over the sampled pairs, unweighted
    squares: jax.Array  # (K, K): Σ D_ij·D′_ij over the sampled pairs, in both orders

    def pick(self, index: Array) -> "CrossSums":
        """Those of the statistics at `index`."""
        return CrossSums(
            self.influence[:, index], *(each[..., index[:, None], index[None]] for each in self[1:])
        )


class MetricSums(NamedTuple):
    """What the pairs give for L learners with V views each. Their statistics are laid end to end.

    With folds, `table[a, 0]` has each row's scores without its own fold and the fold a.
    """

    sums: CrossSums
    concordance: jax.Array  # (n, L·2·V): each unit's wins, and its partners
    table: jax.Array  # (n, band, L, kept rows, V): the scores of a unit without it and its neighbour
    scales: jax.Array  # (n, band, L, 2, V): for a ranking, the `scale` of that fit
    within: jax.Array  # for subgroups: `concordance`, of the partners within each
    changes: jax.Array  # for subgroups: like `table`, of the changes in the statistics
    failures: jax.Array  # (L, n)
    causes: jax.Array  # (L, bits)


class ScoredFamily(Module):
    """A family of learners, its scorer, and what that took from their leave-one-out pass."""

    family: Family
    scorer: Scorer
    first: FirstPass
    references: AtPoints | None = None

    @staticmethod
    def of(family: Family, scorer: Scorer) -> "ScoredFamily":
        if family.alone:
            return ScoredFamily(family, scorer, take(to_host(scorer.first_pass(family.members)), None))
        return ScoredFamily(family, scorer, to_host(_first_passes(family, scorer)))

    def with_scorer(self, **changes: Any) -> "ScoredFamily":
        return evolve(self, scorer=evolve(self.scorer, **changes))

    @compiled_if_eager
    def read_pairs(self, tile: Tile) -> TileValues:
        points = None if self.references is None else self.references.points

        def read(member: Candidate, first: FirstPass, points: Points | None = points) -> TileValues:
            return member.held_out.read_pairs(tile, PairScorer(self.scorer, first, points=points))

        own = (self.first,) if self.family.alone else (self.first, points)
        return self.family.each(read, *own)


@cached_jit
def _first_passes(family: Family, scorer: Scorer) -> FirstPass:
    return family.each(scorer.first_pass)


def _by_channel(values: Array) -> Array:
    """From (learners, *pairs, count) to (learners·count, *pairs)."""
    values = jnp.moveaxis(values, -1, 1)
    return values.reshape(math.prod(values.shape[:2]), *values.shape[2:])


def _add_margins(totals: jax.Array, tile: Tile, for_i: Array, for_j: Array) -> jax.Array:
    if not totals.size:
        return totals
    if tile.spans is None:
        return totals.at[tile.i].add(for_i.T).at[tile.j].add(for_j.T)
    rows = for_i @ jnp.ones(len(tile.j), totals.dtype)
    columns = jnp.ones(len(tile.i), totals.dtype) @ for_j
    return add_to_spans(totals, tile, rows.T, columns.T)


def _add_sampled(sums: CrossSums, tile: Tile, on_j: Array, on_i: Array) -> CrossSums:
    count, rounds = len(tile.i), ceil_div(len(tile.i), BATCHES)
    on_j, on_i = (
        jnp.pad(
            jnp.where(jnp.asarray(tile.is_sampled)[None], half, 0), ((0, 0), (0, rounds * BATCHES - count))
        )
        for half in (on_j, on_i)
    )
    dealt = jnp.einsum("krb,lrb->bkl", *(half.reshape(len(half), rounds, BATCHES) for half in (on_j, on_i)))
    return sums._replace(
        # By a pair's position in the plan, so that the size of a tile changes nothing.
        batches=sums.batches + jnp.roll(dealt, tile.number % BATCHES * (count % BATCHES), axis=0),
        squares=sums.squares + on_j @ on_j.T + on_i @ on_i.T,
    )


def _add_to_table(table: jax.Array, band: Band | None, tile: Tile, for_j: Array, for_i: Array) -> jax.Array:
    if not table.size:
        return table
    for_j, for_i = (jnp.moveaxis(scores, 0, -3) for scores in (for_j, for_i))
    if band is None:
        return table.at[tile.i, 0].add(for_j).at[tile.j, 0].add(for_i)
    i, j = (tile.i, tile.j) if tile.spans is None else jnp.broadcast_arrays(tile.i[:, None], tile.j[None])
    for own, other, scores in ((j, i, for_j), (i, j, for_i)):
        column = jnp.where(tile.valid, band.column(band.places[other] - band.places[own]), band.width)
        table = table.at[band.places[own], column].add(scores, mode="drop")
    return table


@compiled_if_eager
def _add(totals: MetricSums, band: Band | None, tile: Tile, parts: list[TileValues]) -> MetricSums:
    read, status = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    on_j, on_i, concordance, within = map(_by_channel, (read.on_j, read.on_i, read.concordance, read.within))
    weight = jnp.broadcast_to(jnp.asarray(tile.weight, on_j.dtype), tile.valid.shape)[None]
    flat = (len(on_j), tile.valid.size)
    sums = totals.sums._replace(
        influence=_add_margins(totals.sums.influence, tile, weight * on_j, weight * on_i),
        cross=totals.sums.cross + (weight * on_j).reshape(flat) @ on_i.reshape(flat).T,
    )
    totals = totals._replace(
        sums=_add_sampled(sums, tile, on_j, on_i) if len(sums.batches) else sums,
        concordance=_add_margins(totals.concordance, tile, weight * concordance, weight * concordance),
        table=_add_to_table(totals.table, band, tile, read.scores_j, read.scores_i),
        scales=_add_to_table(totals.scales, band, tile, read.scale, read.scale),
        within=_add_margins(totals.within, tile, weight * within, weight * within),
        changes=_add_to_table(totals.changes, band, tile, read.changes_j, read.changes_i),
    )
    if tile.spans is not None:  # a block reports failure only as NaN
        return totals
    failures, causes = jax.vmap(count_failures, (0, 0, None, 0))(totals.failures, totals.causes, tile, status)
    return totals._replace(failures=failures, causes=causes)


def _add_split(sums: CrossSums, which: Array, tile: Tile, read: PairScores) -> CrossSums:
    """A block of one number, which counts towards the statistic that each row's entry in `which` marks."""
    on_j, on_i = read.on_j[0, ..., 0], read.on_i[0, ..., 0]
    of_i, of_j = (take(which, span).astype(on_j.dtype) for span in not_none(tile.spans))
    influence = add_to_spans(sums.influence, tile, on_j @ of_j, (of_i.T @ on_i).T)
    return sums._replace(influence=influence, cross=sums.cross + ((on_j * on_i) @ of_j).T @ of_i)


class _MetricAccumulator(Accumulator):
    scored: list[ScoredFamily]
    band: Band | None
    sampled: bool
    which: Array | None = None

    @property
    def learners(self) -> int:
        return sum(each.family.size for each in self.scored)

    @property
    def statistics(self) -> int:
        return (
            sum(each.shape[-1] for each in self.scored[0].first.values)
            if self.scored[0].scorer.statistics
            else 0
        )

    def shapes(self, n: int) -> list[tuple[int, ...]]:
        learners, scorer = self.learners, self.scored[0].scorer
        channels = learners * self.statistics if self.which is None else self.which.shape[1]
        views = scorer.decoder.views
        # Folds have one line for each removal. Rows without a band are not kept.
        width = int(scorer.units.folds is not None) if self.band is None else self.band.width
        kept = (n, width, learners, scorer.units.kept_count)
        subgroups = 0 if scorer.by is None else 1 if scorer.units.grouping is None else scorer.by.count
        return [
            (n, channels),
            (channels, channels),
            (BATCHES * (self.sampled and channels > 0), channels, channels),
            (channels, channels),
            (n, learners * 2 * views * scorer.ranks),
            (*kept, views if scorer.keeps else 0),
            (n, 0 if scorer.reference_shares is None else width, learners, 2, views),
            (n, subgroups * 2 * views * scorer.ranks),
            (*kept, self.statistics if subgroups else 0),
            (learners, n),
            (learners, len(BITS)),
        ]

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if sizes := [each.references.work.pair_tile for each in self.scored if each.references is not None]:
            tiling = planned(plan, options.tile or min(candidates.work.pair_tile, *sizes))
        if options.tile is not None:
            return [tiling]
        entries = self.learners * self.scored[0].scorer.entries(self.statistics)
        most = max(1, Device.current().tile_bytes // (8 * candidates.losses.dtype.itemsize * entries))
        assert not isinstance(tiling, Bands)
        if isinstance(tiling, Blocks):
            most = math.isqrt(most)
        return [evolve(tiling, size=min(tiling.size, most))]

    def empty(self, candidates: Candidates) -> MetricSums:
        xp = namespace(candidates.losses)
        zeros = [xp.zeros(shape, candidates.losses.dtype) for shape in self.shapes(candidates.n)]
        return MetricSums(CrossSums(*zeros[:4]), *zeros[4:])

    def add(self, carry: MetricSums, candidates: Candidates, tile: Tile) -> MetricSums:
        parts = [each.read_pairs(tile) for each in self.scored]
        if self.which is not None:
            return carry._replace(sums=_add_split(carry.sums, self.which, tile, parts[0].values))
        return _add(carry, self.band, tile, parts)

    def in_one_number(self) -> "_MetricAccumulator":
        """A closed form's blocks cost little beside reading them, so half the numbers take half the time."""
        scorer, first = self.scored[0].scorer, self.scored[0].first
        alone = self.learners == len(scorer.statistics) == 1 and not (scorer.ranks or self.band)
        if not alone or (split := scorer.statistics[0].split(scorer.decoder, scorer.y)) is None:
            return self
        first = first._replace(values=(first.values[0].sum(axis=-1, keepdims=True),))
        scored = evolve(self.scored[0], first=first).with_scorer(statistics=split[:1])
        return evolve(self, scored=[scored], which=split[1])


def _one_pass(
    candidates: Candidates, scored: list[ScoredFamily], plan: Pairs, band: Band | None, options: Options
) -> MetricSums:
    accumulator = _MetricAccumulator(scored, band, not plan.is_all)
    Device.current().require_room(
        f"Reading metrics of {accumulator.learners:,} learners on {plan.n:,} units",
        6.0 * sum(map(math.prod, accumulator.shapes(candidates.n))) * candidates.losses.dtype.itemsize,
        "Use fewer folds, candidates, classes or rows.",
    )
    if plan.is_all and candidates.block_outputs:
        accumulator = accumulator.in_one_number()
    return sum_over_pairs(candidates, plan, accumulator, options)


def sum_metrics(
    candidates: Candidates, scored: list[ScoredFamily], plan: Pairs, band: Band | None, options: Options
) -> MetricSums:
    """One visit to each pair of `plan`. `candidates` stands for all the families, and decides the tiles."""
    if band is None:
        # Folds are ranked afterwards, from the table.
        return _one_pass(candidates, [each.with_scorer(ranks=False) for each in scored], plan, None, options)
    scorer, scaled = scored[0].scorer, scored
    if scorer.ranks:
        rows, shares = reference_rows(scorer.units, band)
        scaled = [
            evolve(each.with_scorer(reference_shares=shares), references=references_of(each.family, rows))
            for each in scored
        ]
    if band.is_whole or not (
        plan.is_all and all(each.family.members.held_out.has_shortcut for each in scored)
    ):
        return _one_pass(candidates, scaled, plan, band, options)
    # Picking the band out of a shortcut's pairs would cost more than computing its pairs again.
    statistics = () if scorer.by is None else scorer.statistics
    bare = [each.with_scorer(statistics=statistics, ranks=False) for each in scaled]
    listed = _one_pass(candidates, bare, band.plan(), band, options)
    if not (scorer.statistics or scorer.ranks):
        return listed
    totals = _one_pass(candidates, [each.with_scorer(keeps=False) for each in scored], plan, None, options)
    return totals._replace(table=listed.table, scales=listed.scales, changes=listed.changes)
