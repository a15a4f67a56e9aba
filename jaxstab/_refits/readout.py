"""The pass over the pairs for metrics: any statistics of any number of learners, in memory of order n."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.removals import Points
from jaxstab._core.numerics import ceil_div, namespace
from jaxstab._core.pytree import Array, Module, evolve, known, take
from jaxstab._refits.band import Band
from jaxstab._refits.candidates import Candidate, Candidates
from jaxstab._refits.faults import BITS
from jaxstab._refits.held_out import TileValues
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._refits.plans import Bands, Blocks, Tile, Tiling, planned
from jaxstab._refits.points import AtPoints
from jaxstab._refits.reader import FirstPass, PairReading, Reader, Readout
from jaxstab._refits.references import reference_rows, references_of
from jaxstab._refits.stack import Family
from jaxstab._results.moments import Pairs
from jaxstab._runtime.device import Device

# Sampled pairs are dealt into batches, whose spread gives the error of any combination of the statistics.
BATCHES = 16


class Tally(NamedTuple):
    """Weighted sums over pairs, for L learners with K statistics and V views each."""

    influence: jax.Array  # (n, L·K): Σ_j D_ij
    cross: jax.Array  # (L·K, L·K): Σ D_ij·D′_ji
    batches: jax.Array  # (batches, L·K, L·K): the same over the sampled pairs, unweighted
    squares: jax.Array  # (L·K, L·K): Σ D_ij·D′_ij over the sampled pairs, in both orders
    contests: jax.Array  # (n, L·2·V): each unit's wins, and its partners
    table: jax.Array  # (n, band, L, kept rows, V): the scores of a unit without it and its neighbour
    scales: jax.Array  # (n, band, L, 2, V): for a ranking, the `scale` of that fit
    failures: jax.Array  # (L, n)
    causes: jax.Array  # (L, bits)


@compiled_if_eager
def _read(family: Family, reader: Reader, first: FirstPass, points: Points | None, tile: Tile) -> TileValues:
    def read(member: Candidate, first: FirstPass, points: Points | None = points) -> TileValues:
        return member.held_out.read_pairs(tile, PairReading(reader, first, points=points))

    return family.each(read, first) if family.alone else family.each(read, first, points)


def _by_channel(values: Array) -> Array:
    """From (learners, *pairs, count) to (learners·count, *pairs)."""
    values = jnp.moveaxis(values, -1, 1)
    return values.reshape(math.prod(values.shape[:2]), *values.shape[2:])


def _add_margins(totals: jax.Array, tile: Tile, for_i: Array, for_j: Array) -> jax.Array:
    if not len(for_i):
        return totals
    if tile.spans is not None:
        for_i, for_j = (
            for_i @ jnp.ones(len(tile.j), totals.dtype),
            jnp.ones(len(tile.i), totals.dtype) @ for_j,
        )
    return totals.at[tile.i].add(for_i.T).at[tile.j].add(for_j.T)


def _add_sampled(tally: Tally, tile: Tile, on_j: Array, on_i: Array) -> Tally:
    count, rounds = len(tile.i), ceil_div(len(tile.i), BATCHES)
    on_j, on_i = (
        jnp.pad(
            jnp.where(jnp.asarray(tile.is_sampled)[None], half, 0), ((0, 0), (0, rounds * BATCHES - count))
        )
        for half in (on_j, on_i)
    )
    dealt = jnp.einsum("krb,lrb->bkl", *(half.reshape(len(half), rounds, BATCHES) for half in (on_j, on_i)))
    return tally._replace(
        # By a pair's position in the plan, so that the size of a tile changes nothing.
        batches=tally.batches + jnp.roll(dealt, tile.number % BATCHES * (count % BATCHES), axis=0),
        squares=tally.squares + on_j @ on_j.T + on_i @ on_i.T,
    )


def _add_to_table(table: jax.Array, band: Band, tile: Tile, for_j: Array, for_i: Array) -> jax.Array:
    i, j = (tile.i, tile.j) if tile.spans is None else jnp.broadcast_arrays(tile.i[:, None], tile.j[None])
    for own, other, scores in ((j, i, for_j), (i, j, for_i)):
        column = jnp.where(tile.valid, band.column(band.places[other] - band.places[own]), band.width)
        table = table.at[band.places[own], column].add(jnp.moveaxis(scores, 0, -3), mode="drop")
    return table


@compiled_if_eager
def _add(tally: Tally, band: Band | None, tile: Tile, parts: list[TileValues]) -> Tally:
    read, status = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    on_j, on_i, contests = (_by_channel(x) for x in (read.on_j, read.on_i, read.contests))
    weight = jnp.broadcast_to(jnp.asarray(tile.weight, on_j.dtype), tile.valid.shape)[None]
    flat = (len(on_j), tile.valid.size)
    tally = tally._replace(
        influence=_add_margins(tally.influence, tile, weight * on_j, weight * on_i),
        cross=tally.cross + (weight * on_j).reshape(flat) @ on_i.reshape(flat).T,
        contests=_add_margins(tally.contests, tile, weight * contests, weight * contests),
    )
    if len(tally.batches):
        tally = _add_sampled(tally, tile, on_j, on_i)
    if band is not None:
        tally = tally._replace(table=_add_to_table(tally.table, band, tile, read.scores_j, read.scores_i))
    if read.scale.size:
        tally = tally._replace(scales=_add_to_table(tally.scales, known(band), tile, read.scale, read.scale))
    if tile.spans is not None:  # a block reports failure only as NaN
        return tally
    failures, causes = jax.vmap(count_failures, (0, 0, None, 0))(tally.failures, tally.causes, tile, status)
    return tally._replace(failures=failures, causes=causes)


def _add_split(tally: Tally, which: Array, tile: Tile, read: Readout) -> Tally:
    """A block of one number, which counts towards the statistic that each row's entry in `which` marks."""
    on_j, on_i = read.on_j[0, ..., 0], read.on_i[0, ..., 0]
    of_i, of_j = (take(which, span).astype(on_j.dtype) for span in known(tile.spans))
    influence = tally.influence.at[tile.i].add(on_j @ of_j).at[tile.j].add((of_i.T @ on_i).T)
    return tally._replace(influence=influence, cross=tally.cross + ((on_j * on_i) @ of_j).T @ of_i)


class Panel(Module):
    """Families of learners, with each one's reader and what that read from its leave-one-out pass."""

    families: tuple[Family, ...]
    readers: tuple[Reader, ...]
    held: tuple[FirstPass, ...]

    @property
    def learners(self) -> int:
        return sum(family.size for family in self.families)

    @property
    def statistics(self) -> int:
        return self.held[0].values.shape[-1] if self.readers[0].statistics else 0


class _Counting(Accumulator):
    panel: Panel
    band: Band | None
    sampled: bool
    references: tuple[AtPoints, ...]  # for each family, if a ranking needs them
    which: Array | None = None

    def shapes(self, n: int) -> list[tuple[int, ...]]:
        learners, reader = self.panel.learners, self.panel.readers[0]
        channels = learners * self.panel.statistics if self.which is None else self.which.shape[1]
        views = reader.reading.views
        width = 0 if self.band is None else self.band.width
        return [
            (n, channels),
            (channels, channels),
            (BATCHES * (self.sampled and channels > 0), channels, channels),
            (channels, channels),
            (n, learners * 2 * views * reader.ranks),
            (n, width, learners, reader.units.kept_count, views),
            (n, width if self.references else 0, learners, 2, views),
            (learners, n),
            (learners, len(BITS)),
        ]

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        (tiling,) = super().tilings(candidates, plan, options)
        if self.references:
            size = min(candidates.work.pair_tile, *(each.work.pair_tile for each in self.references))
            tiling = planned(plan, options.tile or size)
        if options.tile is not None:
            return [tiling]
        entries = self.panel.learners * self.panel.readers[0].entries(self.panel.statistics)
        most = max(1, Device.current().tile_bytes // (8 * candidates.losses.dtype.itemsize * entries))
        assert not isinstance(tiling, Bands)
        if isinstance(tiling, Blocks):
            most = math.isqrt(most)
        return [evolve(tiling, size=min(tiling.size, most))]

    def empty(self, candidates: Candidates) -> Tally:
        zeros = namespace(candidates.losses).zeros
        return Tally._make(zeros(shape, candidates.losses.dtype) for shape in self.shapes(candidates.n))

    def add(self, carry: Tally, candidates: Candidates, tile: Tile) -> Tally:
        points: list[Points | None] = [each.points for each in self.references]
        points = points or [None] * len(self.panel.families)
        members = zip(self.panel.families, self.panel.readers, self.panel.held, points, strict=True)
        parts = [_read(*member, tile) for member in members]
        if self.which is not None:
            return _add_split(carry, self.which, tile, parts[0].values)
        return _add(carry, self.band, tile, parts)


def _in_one_number(counting: _Counting) -> _Counting:
    """A closed form's blocks cost little beside reading them, so half as many numbers take half the time."""
    panel, (reader, *_), (held, *_) = counting.panel, counting.panel.readers, counting.panel.held
    alone = panel.learners == len(reader.statistics) == 1 and not (reader.ranks or reader.keeps)
    if not alone or (split := reader.statistics[0].split(reader.reading, reader.y)) is None:
        return counting
    held = held._replace(values=held.values.sum(axis=-1, keepdims=True))
    panel = evolve(panel, readers=(evolve(reader, statistics=split[:1]),), held=(held,))
    return evolve(counting, panel=panel, which=split[1])


def _tally(
    candidates: Candidates, panel: Panel, plan: Pairs, band: Band | None, options: Options, scaled: bool
) -> Tally:
    """`scaled` asks for the `scale` of each refit in the band."""
    readers = tuple(evolve(reader, keeps=band is not None) for reader in panel.readers)
    references: tuple[AtPoints, ...] = ()
    if scaled:
        rows, shares = reference_rows(readers[0].units, known(band))
        readers = tuple(evolve(reader, reference_shares=shares) for reader in readers)
        references = tuple(references_of(family, rows) for family in panel.families)
    counting = _Counting(evolve(panel, readers=readers), band, not plan.is_all, references)
    itemsize, device = candidates.losses.dtype.itemsize, Device.current()
    device.require_room(
        f"Reading metrics of {panel.learners:,} learners on {candidates.n:,} units",
        6.0 * sum(map(math.prod, counting.shapes(candidates.n))) * itemsize,
        "Use fewer candidates, classes or rows.",
    )
    if plan.is_all and candidates.block_outputs:
        counting = _in_one_number(counting)
    return sum_over_pairs(candidates, plan, counting, options)


def read_pairs(
    candidates: Candidates, panel: Panel, plan: Pairs, band: Band | None, options: Options
) -> Tally:
    """One visit to each pair of `plan`. `candidates` stands for the whole panel, and decides the tiles."""
    ranks = panel.readers[0].ranks
    shortcut = all(family.members.held_out.has_shortcut for family in panel.families)
    if band is None or band.is_whole or not (plan.is_all and shortcut):
        return _tally(candidates, panel, plan, band, options, ranks)
    # Picking the band out of a shortcut's pairs would cost more than computing its pairs again.
    bare = tuple(evolve(reader, statistics=(), ranks=False) for reader in panel.readers)
    listed = _tally(candidates, evolve(panel, readers=bare), band.plan(), band, options, ranks)
    if not (panel.statistics or ranks):
        return listed
    tally = _tally(candidates, panel, plan, None, options, scaled=False)
    return tally._replace(table=listed.table, scales=listed.scales)
