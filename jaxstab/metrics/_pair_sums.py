"""The pass over the pairs for metrics: any statistics of any number of learners, in memory of order n."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, evolve, not_none, take
from jaxstab._data.groups import Folds
from jaxstab._engine.candidates import Candidate, Candidates
from jaxstab._engine.faults import BITS
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.moments import add_to_spans
from jaxstab._engine.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._engine.plans import Bands, Blocks, Tile, Tiling, planned
from jaxstab._engine.points import AtPoints, ready_for_pairs, take_points
from jaxstab._engine.stack import Family
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab.metrics._confusion import Called, Confusion
from jaxstab.metrics._moments import CrossSums
from jaxstab.metrics._scoring import FirstPass, Scorer
from jaxstab.metrics._table import Band

# Where the band leaves pairs out, the reference rows are a sample too.
_SAMPLED_ROWS = 64
# Sampled pairs are dealt into batches, whose spread gives the error of any combination of the statistics.
_BATCHES = 16


@cached_jit
def _reference_rows(units: Shares, band: Band) -> tuple[Array, Array]:
    """The rows on which a ranking standardises each refit's scores, and their shares of 1."""
    rows, shares = band.in_order(units.kept())
    if not band.is_whole:
        weightless = shares.sum(axis=1) == 0
        chosen = jnp.argsort(weightless, stable=True)[: _SAMPLED_ROWS // units.kept_count]
        rows, shares = rows[chosen], shares[chosen]
    return rows.ravel(), shares.ravel() / shares.sum()


@cached_jit
def _as_points(family: Family, rows: Array) -> AtPoints:
    """These `rows` as points of the family's refits. Like its members, they are stacked or alone."""

    def of_member(member: Candidate) -> AtPoints:
        refits = member.held_out.refits
        ready = ready_for_pairs(member.held_out, take_points(refits.learner, refits.predict_inputs, rows))
        return evolve(ready, refits=None, partition=None)

    return of_member(family.members) if family.alone else family.each(of_member)


class MetricSums(NamedTuple):
    """The `PairValues` of L learners, added up. Their statistics and counts are laid end to end."""

    sums: CrossSums
    concordance: jax.Array  # (n, L·counts)
    tables: dict[str, jax.Array]  # (places, removals, L, kept rows, ...)
    failures: jax.Array  # (L, n)
    causes: jax.Array  # (L, bits)


@compiled_if_eager
def _read_pairs(family: Family, scorer: Scorer, tile: Tile) -> TileValues:
    def read(member: Candidate, first: FirstPass, points: Points | None = scorer.points) -> TileValues:
        return member.held_out.read_pairs(tile, evolve(scorer, first=first, points=points))

    return family.each(read, scorer.first) if family.alone else family.each(read, scorer.first, scorer.points)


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
            removal: Array = jnp.where(tile.valid, layout.column(layout.places[other] - place), layout.width)
            values = jnp.moveaxis(values, 0, -3)
        else:
            place, removal = layout.rows.members(own, values.shape[2]), other[:, None]
            values = jnp.moveaxis(values, 0, 2)[:, :, :, None]
        table = table.at[place, removal].add(values, mode="drop")
    return table


@compiled_if_eager
def _add(totals: MetricSums, layout: Band | Folds, tile: Tile, parts: list[TileValues]) -> MetricSums:
    read, status = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    sums, concordance, tables, failures, causes = totals
    weight = jnp.broadcast_to(jnp.asarray(tile.weight, failures.dtype), tile.valid.shape)[None]
    if sums.cross.size:
        sums = _add_changes(sums, tile, weight, *map(_by_channel, read.changes))
    if concordance.size:
        counts = weight * _by_channel(read.concordance)
        concordance = _add_margins(concordance, tile, counts, counts)
    tables = {name: _add_to_table(tables[name], layout, tile, each) for name, each in read.tables.items()}
    if tile.spans is None:  # a block reports failure only as NaN
        failures, causes = jax.vmap(count_failures, (0, 0, None, 0))(failures, causes, tile, status)
    return MetricSums(sums, concordance, tables, failures, causes)


class _MetricAccumulator(Accumulator):
    families: list[Family]
    scorers: list[Scorer]
    band: Band | None
    batches: int
    point_tile: int | None  # the most refits that may predict at the reference rows at once

    @property
    def learners(self) -> int:
        return sum(each.size for each in self.families)

    @property
    def statistics(self) -> int:
        scorer = self.scorers[0]
        return sum(each.shape[-1] for each in scorer.first.values) if scorer.statistics else 0

    def filled(self, n: int, fill: Callable[[tuple[int, ...]], Any]) -> MetricSums:
        """The carry, with `fill(shape)` for each array."""
        scorer, learners = self.scorers[0], self.learners
        units, views = scorer.units, scorer.decoder.views
        channels = learners * self.statistics
        matrix = (channels, channels)
        sums = CrossSums(*map(fill, [(n, channels), matrix, (self.batches, *matrix), matrix]))
        samples = 1
        if scorer.by is not None:
            samples += 1 if units.grouping is None else scorer.by.count
        concordance = fill((n, learners * samples * 2 * views if scorer.ranks else 0))
        places, removals, kept = len(units.share), n, 1
        if self.band is not None:
            places, removals, kept = n, self.band.width, units.kept_count
        cells = {"after": (kept, views), "changes": (kept, self.statistics), "scale": (2, views)}
        tables = {name: fill((places, removals, learners, *cells[name])) for name in scorer.keeps}
        return MetricSums(sums, concordance, tables, fill((learners, n)), fill((learners, len(BITS))))

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if self.point_tile:
            tiling = planned(plan, options.tile or min(candidates.work.pair_tile, self.point_tile))
        if options.tile is not None:
            return [tiling]
        scorer = self.scorers[0]
        width = scorer.units.width
        scores = width if "after" in scorer.keeps else 0
        if scorer.ranks:
            scores += width**2
        if scorer.point_shares is not None:
            scores += len(scorer.point_shares)
        per_pair = self.learners * max(1, width * self.statistics + scorer.decoder.views * scores)
        most = max(1, Device.current().tile_bytes // (8 * candidates.losses.dtype.itemsize * per_pair))
        assert not isinstance(tiling, Bands)
        if isinstance(tiling, Blocks):
            most = math.isqrt(most)
        return [evolve(tiling, size=min(tiling.size, most))]

    def empty(self, candidates: Candidates) -> MetricSums:
        losses = candidates.losses
        return self.filled(candidates.n, lambda shape: namespace(losses).zeros(shape, losses.dtype))

    def add(self, carry: MetricSums, candidates: Candidates, tile: Tile) -> MetricSums:
        parts = [_read_pairs(*each, tile) for each in zip(self.families, self.scorers, strict=True)]
        return _add(carry, self.band or self.scorers[0].units.folds, tile, parts)


class _BinaryAccumulator(_MetricAccumulator):
    """Blocks of true and false positives, read as one number: whether the row is called positive.

    A closed form's blocks cost little beside reading them, so half the numbers take half the time.
    """

    called: Array
    truth: Array  # (rows, 2): whether each is positive, and negative

    def add(self, carry: MetricSums, candidates: Candidates, tile: Tile) -> MetricSums:
        (family,), (scorer,) = self.families, self.scorers
        scorer = evolve(scorer, statistics=(Called(),), first=scorer.first._replace(values=(self.called,)))
        on_j, on_i = (each[0, ..., 0] for each in _read_pairs(family, scorer, tile).values.changes)
        of_i, of_j = (take(self.truth, span).astype(on_j.dtype) for span in not_none(tile.spans))
        influence = add_to_spans(carry.sums.influence, tile, on_j @ of_j, (of_i.T @ on_i).T)
        cross = carry.sums.cross + ((on_j * on_i) @ of_j).T @ of_i
        return carry._replace(sums=carry.sums._replace(influence=influence, cross=cross))


def sum_metrics(
    candidates: Candidates,
    families: list[Family],
    scorers: list[Scorer],
    plan: Pairs,
    band: Band | None,
    options: Options,
) -> MetricSums:
    """The sums over the pairs of `plan`. `candidates` stands for all families, and decides the tiles."""

    def run(scorers: list[Scorer], plan: Pairs, point_tile: int | None = None, **changes: Any) -> MetricSums:
        scorers = [evolve(each, **changes) for each in scorers]
        fields = (families, scorers, band, 0 if plan.is_all else _BATCHES, point_tile)
        accumulator = _MetricAccumulator(*fields)
        entries = sum(jax.tree.leaves(accumulator.filled(candidates.n, math.prod)))
        Device.current().require_room(
            f"Reading metrics of {accumulator.learners:,} learners on {plan.n:,} units",
            6.0 * entries * candidates.losses.dtype.itemsize,
            "Use fewer folds, candidates, classes or rows.",
        )
        own = scorers[0]
        binary = own.statistics == (Confusion(),) and own.decoder.sides == 2 and not (own.ranks or own.keeps)
        if binary and accumulator.learners == 1 and plan.is_all and candidates.block_outputs:
            truth = own.decoder.side(own.y)[:, None] == np.array([[1, 0]], np.int32)
            accumulator = _BinaryAccumulator(*fields, own.first.values[0].sum(axis=-1, keepdims=True), truth)
        return sum_over_pairs(candidates, plan, accumulator, options)

    if band is None:
        return run(scorers, plan, ranks=False)  # folds are ranked afterwards, from the table
    scorer = scorers[0]
    scaled, point_tile = scorers, None
    if scorer.ranks:
        rows, shares = _reference_rows(scorer.units, band)
        references = [_as_points(family, rows) for family in families]
        point_tile = min(each.work.pair_tile for each in references)
        scaled = [
            evolve(each, keeps=(*scorer.keeps, "scale"), points=at.points, point_shares=shares)
            for each, at in zip(scorers, references, strict=True)
        ]
    if band.is_whole or not (plan.is_all and all(each.members.held_out.has_shortcut for each in families)):
        return run(scaled, plan, point_tile)
    # Picking the band out of a shortcut's pairs would cost more than computing its pairs again.
    statistics = scorer.statistics if "changes" in scorer.keeps else ()
    of_band = run(scaled, band.pairs, point_tile, statistics=statistics, ranks=False)
    if not (scorer.statistics or scorer.ranks):
        return of_band
    return run(scorers, plan, keeps=())._replace(tables=of_band.tables)
