"""The pass over the pairs for metrics: any statistics of any number of learners, in memory of order n."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, evolve, not_none, take
from jaxstab._data.groups import Folds
from jaxstab._engine.candidates import Candidate, Candidates
from jaxstab._engine.faults import BITS
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.moments import add_to_spans
from jaxstab._engine.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._engine.plans import Bands, Blocks, Tile, Tiling, planned
from jaxstab._engine.points import AtPoints, ready_for_pairs
from jaxstab._engine.stack import Family
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, to_host
from jaxstab.metrics._confusion import Called, Calls
from jaxstab.metrics._moments import CrossSums
from jaxstab.metrics._scoring import FirstPass, PairScorer, Scorer
from jaxstab.metrics._table import Band

# Where the band leaves pairs out, the reference rows are a sample too.
_SAMPLED_ROWS = 64
# Sampled pairs are dealt into batches, whose spread gives the error of any combination of the statistics.
_BATCHES = 16


@cached_jit
def _reference_rows(units: Shares, band: Band) -> tuple[Array, Array]:
    """The rows on which a ranking standardises each refit's scores, and their shares of 1."""
    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())
    if not band.is_whole:
        weightless = shares.sum(axis=1) == 0
        chosen = jnp.argsort(weightless, stable=True)[: _SAMPLED_ROWS // units.kept_count]
        rows, shares = rows[chosen], shares[chosen]
    return rows.ravel(), shares.ravel() / shares.sum()


@cached_jit
def _as_points(family: Family, rows: Array) -> AtPoints:
    """These `rows` as points of the family's refits. Like its members, they are stacked or alone."""

    def of_member(member: Candidate) -> AtPoints:
        refits: Any = member.held_out.refits

        def at_rows(leaf: Any) -> Any:
            if isinstance(leaf, HostData):
                return HostData(refits.learner.take_rows(leaf.table, np.asarray(rows)))
            return leaf[rows]

        ready = ready_for_pairs(member.held_out, jax.tree.map(at_rows, refits.predict_inputs))
        return evolve(ready, refits=None, partition=None)

    return of_member(family.members) if family.alone else family.each(of_member)


class MetricSums(NamedTuple):
    """The `PairValues` of L learners, added up. Their statistics and counts are laid end to end."""

    sums: CrossSums
    counts: dict[str, jax.Array]  # (n, L·count)
    tables: dict[str, jax.Array]  # (places, removals, L, kept rows, ...)
    failures: jax.Array  # (L, n)
    causes: jax.Array  # (L, bits)

    def by_learner(self) -> dict[str, Array]:
        """The counts and tables, with the learners along the first axis."""
        shape = self.failures.shape[::-1]
        counts = {name: each.reshape(*shape, -1).swapaxes(0, 1) for name, each in self.counts.items()}
        return counts | {name: namespace(each).moveaxis(each, 2, 0) for name, each in self.tables.items()}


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
    if tile.spans is None:
        return totals.at[tile.i].add(for_i.T).at[tile.j].add(for_j.T)
    rows = for_i @ jnp.ones(len(tile.j), totals.dtype)
    columns = jnp.ones(len(tile.i), totals.dtype) @ for_j
    return add_to_spans(totals, tile, rows.T, columns.T)


def _add_changes(sums: CrossSums, tile: Tile, weight: Array, on_j: Array, on_i: Array) -> CrossSums:
    flat = (len(on_j), tile.valid.size)
    influence = _add_margins(sums.influence, tile, weight * on_j, weight * on_i)
    cross = sums.cross + (weight * on_j).reshape(flat) @ on_i.reshape(flat).T
    if tile.is_sampled is None:
        return sums._replace(influence=influence, cross=cross)
    count = len(tile.i)
    on_j, on_i = (jnp.where(jnp.asarray(tile.is_sampled)[None], half, 0) for half in (on_j, on_i))
    padded = (jnp.pad(half, ((0, 0), (0, -count % _BATCHES))) for half in (on_j, on_i))
    dealt = jnp.einsum("krb,lrb->bkl", *(half.reshape(len(half), -1, _BATCHES) for half in padded))
    # A pair's batch follows from its position in the plan, so that the size of a tile changes nothing.
    dealt = jnp.roll(dealt, tile.number % _BATCHES * (count % _BATCHES), axis=0)
    return CrossSums(influence, cross, sums.batches + dealt, sums.squares + on_j @ on_j.T + on_i @ on_i.T)


def _add_to_table(
    table: jax.Array, layout: Band | Folds, tile: Tile, halves: tuple[Array, Array]
) -> jax.Array:
    i, j = (tile.i, tile.j) if tile.spans is None else jnp.broadcast_arrays(tile.i[:, None], tile.j[None])
    for own, other, values in zip((j, i), (i, j), halves, strict=True):
        if isinstance(layout, Band):
            place: Array = layout.places[own]
            removal = jnp.where(tile.valid, layout.column(layout.places[other] - place), layout.width)
            values = jnp.moveaxis(values, 0, -3)
        else:
            place, removal = layout.rows.members(own, values.shape[2]), other[:, None]
            values = jnp.moveaxis(values, 0, 2)[:, :, :, None]
        table = table.at[place, removal].add(values, mode="drop")
    return table


@compiled_if_eager
def _add(totals: MetricSums, layout: Band | Folds, tile: Tile, parts: list[TileValues]) -> MetricSums:
    read, status = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    sums, counts, tables, failures, causes = totals
    weight = jnp.broadcast_to(jnp.asarray(tile.weight, failures.dtype), tile.valid.shape)[None]
    if sums.cross.size:
        sums = _add_changes(sums, tile, weight, *map(_by_channel, read.changes))
    added = {name: weight * _by_channel(each) for name, each in read.counts.items()}
    counts = {name: _add_margins(counts[name], tile, each, each) for name, each in added.items()}
    tables = {name: _add_to_table(tables[name], layout, tile, each) for name, each in read.tables.items()}
    if tile.spans is None:  # a block reports failure only as NaN
        failures, causes = jax.vmap(count_failures, (0, 0, None, 0))(failures, causes, tile, status)
    return MetricSums(sums, counts, tables, failures, causes)


class _MetricAccumulator(Accumulator):
    scored: list[ScoredFamily]
    layout: Any  # of the tables: a band, or the folds
    batches: int

    @property
    def learners(self) -> int:
        return sum(each.family.size for each in self.scored)

    @property
    def statistics(self) -> int:
        scored = self.scored[0]
        return sum(each.shape[-1] for each in scored.first.values) if scored.scorer.statistics else 0

    def filled(self, n: int, fill: Callable[[tuple[int, ...]], Any]) -> MetricSums:
        """The carry, with `fill(shape)` for each array."""
        scorer, learners = self.scored[0].scorer, self.learners
        units, views, channels = scorer.units, scorer.decoder.views, learners * self.statistics
        matrix = (channels, channels)
        sums = CrossSums(*map(fill, [(n, channels), matrix, (self.batches, *matrix), matrix]))
        counts = {}
        if scorer.ranks:
            counts["concordance"] = fill((n, learners * 2 * views))
        if scorer.ranks and scorer.by is not None:
            counts["within"] = fill((n, 2 * views * (1 if units.grouping is None else scorer.by.count)))
        places, removals, kept = len(units.share), n, 1
        if isinstance(self.layout, Band):
            places, removals, kept = n, self.layout.width, units.kept_count
        cells = {"scores": (kept, views), "changes": (kept, self.statistics), "scale": (2, views)}
        tables = {name: fill((places, removals, learners, *cells[name])) for name in scorer.keeps}
        return MetricSums(sums, counts, tables, fill((learners, n)), fill((learners, len(BITS))))

    def _entries(self) -> int:
        """Roughly the numbers that reading one pair holds."""
        scorer = self.scored[0].scorer
        width = scorer.units.width
        scores = width if "scores" in scorer.keeps else 0
        if scorer.ranks:
            scores += width**2
        if scorer.reference_shares is not None:
            scores += len(scorer.reference_shares)
        return self.learners * max(1, width * self.statistics + scorer.decoder.views * scores)

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if sizes := [each.references.work.pair_tile for each in self.scored if each.references is not None]:
            tiling = planned(plan, options.tile or min(candidates.work.pair_tile, *sizes))
        if options.tile is not None:
            return [tiling]
        most = max(1, Device.current().tile_bytes // (8 * candidates.losses.dtype.itemsize * self._entries()))
        assert not isinstance(tiling, Bands)
        if isinstance(tiling, Blocks):
            most = math.isqrt(most)
        return [evolve(tiling, size=min(tiling.size, most))]

    def empty(self, candidates: Candidates) -> MetricSums:
        losses = candidates.losses
        return self.filled(candidates.n, lambda shape: namespace(losses).zeros(shape, losses.dtype))

    def add(self, carry: MetricSums, candidates: Candidates, tile: Tile) -> MetricSums:
        return _add(carry, self.layout, tile, [each.read_pairs(tile) for each in self.scored])


class _CallAccumulator(_MetricAccumulator):
    """Blocks of true and false positives, read as one number: whether the row is `called` positive.

    A closed form's blocks cost little beside reading them, so half the numbers take half the time.
    """

    called: ScoredFamily
    truth: Array  # (rows, 2): whether each is positive, and negative

    def add(self, carry: MetricSums, candidates: Candidates, tile: Tile) -> MetricSums:
        on_j, on_i = (each[0, ..., 0] for each in self.called.read_pairs(tile).values.changes)
        of_i, of_j = (take(self.truth, span).astype(on_j.dtype) for span in not_none(tile.spans))
        influence = add_to_spans(carry.sums.influence, tile, on_j @ of_j, (of_i.T @ on_i).T)
        cross = carry.sums.cross + ((on_j * on_i) @ of_j).T @ of_i
        return carry._replace(sums=carry.sums._replace(influence=influence, cross=cross))


def sum_metrics(
    candidates: Candidates, scored: list[ScoredFamily], plan: Pairs, band: Band | None, options: Options
) -> MetricSums:
    """One visit to each pair of `plan`. `candidates` stands for all the families, and decides the tiles."""
    scorer = scored[0].scorer

    def run(families: list[ScoredFamily], plan: Pairs, **changes: Any) -> MetricSums:
        families = [each.with_scorer(**changes) for each in families]
        layout = band or scorer.units.folds
        accumulator = _MetricAccumulator(families, layout, 0 if plan.is_all else _BATCHES)
        entries = sum(jax.tree.leaves(accumulator.filled(candidates.n, math.prod)))
        Device.current().require_room(
            f"Reading metrics of {accumulator.learners:,} learners on {plan.n:,} units",
            6.0 * entries * candidates.losses.dtype.itemsize,
            "Use fewer folds, candidates, classes or rows.",
        )
        own, first = families[0].scorer, families[0].first
        only_calls = own.statistics == (Calls(),) and own.decoder.sides == 2 and not (own.ranks or own.keeps)
        if only_calls and accumulator.learners == 1 and plan.is_all and candidates.block_outputs:
            first = first._replace(values=(first.values[0].sum(axis=-1, keepdims=True),))
            called = evolve(families[0], first=first).with_scorer(statistics=(Called(),))
            truth = own.decoder.side(own.y)[:, None] == np.array([[1, 0]], np.int32)
            accumulator = _CallAccumulator(families, None, 0, called, truth)
        return sum_over_pairs(candidates, plan, accumulator, options)

    if band is None:
        return run(scored, plan, ranks=False)  # folds are ranked afterwards, from the table
    scaled = scored
    if scorer.ranks:
        rows, shares = _reference_rows(scorer.units, band)
        scaled = [
            each.with_scorer(keeps=(*scorer.keeps, "scale"), reference_shares=shares) for each in scored
        ]
        scaled = [evolve(each, references=_as_points(each.family, rows)) for each in scaled]
    has_shortcut = plan.is_all and all(each.family.members.held_out.has_shortcut for each in scored)
    if band.is_whole or not has_shortcut:
        return run(scaled, plan)
    # Picking the band out of a shortcut's pairs would cost more than computing its pairs again.
    statistics = scorer.statistics if "changes" in scorer.keeps else ()
    of_band = run(scaled, band.pairs, statistics=statistics, ranks=False)
    if not (scorer.statistics or scorer.ranks):
        return of_band
    return run(scored, plan, keeps=())._replace(tables=of_band.tables)
