"""The accumulator that keeps each row's prediction without its own fold and each other one."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, known
from jaxstab._refits.candidates import Candidate, Candidates
from jaxstab._refits.faults import BITS
from jaxstab._refits.held_out import TileValues
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._refits.plans import Tile, Tiling, planned
from jaxstab._refits.stack import Family
from jaxstab._refits.statistics import PairStatistic, Side
from jaxstab._results.moments import Pairs
from jaxstab._runtime.device import Device


class FoldTable(NamedTuple):
    """Of one family, over whose learners the first axes run."""

    predictions: jax.Array  # (learners, folds, rows, ...): 0 at a row's own fold
    failures: jax.Array
    causes: jax.Array


class _OnAllRows(PairStatistic):
    """The predictions on a fold, among zeros for the other rows."""

    n: int

    def of_side(self, side: Side) -> tuple[Array, Array]:
        after = known(side.after)
        rows = jnp.where(known(side.is_row), side.rows, self.n)
        zeros = jnp.zeros((self.n, *after.shape[1:]), after.dtype)
        return zeros.at[rows].set(after, mode="drop"), jnp.int32(0)


@compiled_if_eager
def _read(family: Family, tile: Tile) -> TileValues:
    def read(member: Candidate) -> TileValues:
        return member.held_out.read_pairs(tile, _OnAllRows(len(member.held_out.singles.prediction)))

    return family.each(read)


@compiled_if_eager
def _enter(table: FoldTable, tile: Tile, found: TileValues) -> FoldTable:
    on_j, on_i = (values.astype(table.predictions.dtype) for values in found.values)
    counts = jax.vmap(count_failures, (0, 0, None, 0))(table.failures, table.causes, tile, found.status)
    return FoldTable(table.predictions.at[:, tile.i].add(on_j).at[:, tile.j].add(on_i), *counts)


class _Tables(Accumulator):
    families: tuple[Family, ...]

    def shapes(self, folds: int) -> list[tuple[int, ...]]:
        return [
            (family.size, folds, *family.members.held_out.singles.prediction.shape[not family.alone :])
            for family in self.families
        ]

    def tilings(self, candidates: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        each = sum(map(math.prod, self.shapes(2))) * candidates.losses.dtype.itemsize
        most = max(1, Device.current().tile_bytes // each)
        return [planned(plan, options.tile or min(candidates.work.pair_tile, most))]

    def empty(self, candidates: Candidates) -> list[FoldTable]:
        zeros, dtype = namespace(candidates.losses).zeros, candidates.losses.dtype
        return [
            FoldTable(zeros(shape, dtype), zeros(shape[:2], np.int32), zeros((shape[0], len(BITS)), dtype))
            for shape in self.shapes(candidates.n)
        ]

    def add(self, carry: list[FoldTable], candidates: Candidates, tile: Tile) -> list[FoldTable]:
        both = zip(carry, self.families, strict=True)
        return [_enter(table, tile, _read(family, tile)) for table, family in both]


def fold_tables(
    candidates: Candidates, families: tuple[Family, ...], plan: Pairs, options: Options
) -> list[FoldTable]:
    """One visit to every two folds. `candidates` stands for all the families, and decides the tiles."""
    tables = _Tables(families)
    Device.current().require_room(
        f"Holding the predictions of {plan.sets:,} folds",
        6.0 * sum(map(math.prod, tables.shapes(plan.sets))) * candidates.losses.dtype.itemsize,
        "Use fewer folds, candidates, classes or rows.",
    )
    return sum_over_pairs(candidates, plan, tables, options)
