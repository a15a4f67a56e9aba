"""The refits' predictions at new points, a tile of refits at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Learner, Refits, fits_at_once, predict_rows
from jaxstab._core.numerics import ceil_div, namespace
from jaxstab._core.pytree import Array, Module, PyTree, Span, evolve, row_count, take
from jaxstab._engine.faults import prediction_status
from jaxstab._engine.held_out import Prepared, TileValues
from jaxstab._engine.job import Options, map_indices
from jaxstab._engine.plans import Tile
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device, batch_size, cost_of
from jaxstab._runtime.precision import HostData, to_host

# What is held for all the points of one turn may take this many tiles' memory.
_TILES_HELD = 4
_CPU_TILE_ENTRIES = 2**19
_FEWEST_FITS = 16


class PointValues(NamedTuple):
    """For each refit: what it gives at the points, its status, and a value for each row that it lacks."""

    values: PyTree
    status: Array
    of_rows: Array | None = None


class PointStatistic(Module):
    """What is kept of the refits' predictions at new points."""

    def __call__(self, removed: RowSets, found: Predicted, at: Points) -> PointValues:
        raise NotImplementedError


class AtPoints(Prepared):
    """A learner's refits, ready to predict at `points`."""

    points: Points

    def read(self, statistic: PointStatistic, removed: RowSets) -> PointValues:
        found = Predicted(*self.refits.without(removed, self.points))
        return _apply(statistic, removed, found, self.points._replace(rows=None, shared=None))

    def read_pairs(self, tile: Tile, statistic: PointStatistic) -> TileValues:
        """The statistic of the fit without each pair of a tile, as that of both its units."""
        values, status = self.map_pairs(lambda sets, *_: self.read(statistic, sets)[:2], tile.i, tile.j)
        return TileValues((values, values), status).masked(tile.valid)


@cached_jit
def _apply(statistic: PointStatistic, removed: RowSets, found: Predicted, at: Points) -> PointValues:
    return statistic(removed, found, at)


@cached_jit
def _at_points(refits: Refits, X: PyTree, widest: RowSets) -> AtPoints:
    points = Points(*refits.read_points(X, widest.sizes))
    fitted = points.fitted
    size = max(1, Device.current().tile_bytes // (4 * fitted.size * fitted.dtype.itemsize))
    size = min(size, fits_at_once(refits, widest, points))
    if Device.current().is_cpu:
        size = min(size, max(_FEWEST_FITS, _CPU_TILE_ENTRIES // fitted.size))
    points = points._replace(status=prediction_status(namespace(fitted).asarray(points.status), fitted))
    work = refits.refit_cost(widest.width)._replace(single_tile=size, pair_tile=size)
    # An output would be a second copy of the refits, so the caller puts its own back.
    return AtPoints(None, None, work, points)  # type: ignore[arg-type]


def _ready(prepared: Prepared, X: PyTree, sets: RowSets) -> AtPoints:
    found = _at_points(prepared.refits, X, take(sets, slice(1)))
    return evolve(found, refits=prepared.refits, partition=prepared.partition)


def ready_for_pairs(prepared: Prepared, X: PyTree) -> AtPoints:
    return _ready(prepared, X, prepared.pair_sets(np.zeros(1, np.int32), np.ones(1, np.int32)))


def take_points(learner: Any, X: PyTree, rows: Array | slice) -> PyTree:
    """`take`, also from a host learner's tables."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, HostData):
            return HostData(learner.take_rows(leaf.table, np.arange(leaf.shape[0])[rows]))
        return leaf[rows]

    return jax.tree.map(of_leaf, X)


def in_turns(prepared: Prepared, X: PyTree, held: int = 0) -> Iterator[tuple[slice, PyTree]]:
    """The points X, in parts that leave room for the caller to hold so many numbers for each point."""
    refits = prepared.refits
    count = row_count(X)
    widest = 2 * prepared.single_sets()[-1].width
    most = max(1, _TILES_HELD * Device.current().tile_bytes // (8 * (held + refits.point_size(widest) + 1)))
    size = ceil_div(count, ceil_div(count, most))
    for start in range(0, count, size):
        turn = slice(start, start + size)
        yield turn, take_points(refits.learner, X, turn)


def _read_tile(operand: tuple[AtPoints, PointStatistic, RowSets], i: Array) -> PointValues:
    refits, statistic, sets = operand
    return refits.read(statistic, take(sets, i))


def without_each_unit(
    prepared: Prepared, X: PyTree, statistic: PointStatistic, options: Options
) -> tuple[PointValues, Points]:
    """The statistic at the points X of the fit without each unit, and the fit to all rows there."""
    parts = []
    for sets in prepared.single_sets():
        ready = _ready(prepared, X, sets)
        size = options.tile or ready.work.single_tile
        operand = (ready, statistic, sets)
        parts.append(map_indices(_read_tile, operand, len(sets.rows), size, options, work=ready.work))
    parts, points = to_host((parts, ready.points._replace(rows=None, shared=None)))
    of_rows = parts[0].of_rows
    if (partition := prepared.partition) is None:
        return parts[0]._replace(of_rows=take(of_rows, np.s_[:, 0])), points
    if of_rows is not None:
        of_rows = to_host(partition.by_row([part.of_rows for part in parts]))
    by_unit = jax.tree.map(lambda *each: partition.sets.joined(list(each)), *[part[:2] for part in parts])
    return PointValues(*by_unit, of_rows), points  # type: ignore[call-arg]


def predict_in_batches(learner: Learner, model: PyTree, X: PyTree, size: int | None = None) -> Array:
    """`predict_rows` in batches, or a model that keeps its rows would hold a number for every pair."""
    n = row_count(X)
    size = size or batch_size(cost_of(predict_rows, learner, model, take(X, slice(1))))
    if size >= n:
        return predict_rows(learner, model, X)
    # The last batch is moved back to end at the last row, so that all have one shape.
    starts = np.minimum(np.arange(0, n, size), n - size)
    batches = jax.lax.map(lambda start: predict_rows(learner, model, take(X, Span(start, size))), starts)
    whole = batches[:-1].reshape(-1, *batches.shape[2:])
    return jnp.concatenate([whole, batches[-1, len(whole) - starts[-1] :]])
