"""k nearest neighbours, with every refit read from the k + 1 nearest other rows."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, Doubles, Refits, Singles, SparseRefits, Work
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import bulk_size, central_row, expand_to, read_weights, unit_scale
from jaxstab._core.pytree import Array, Numeric
from jaxstab._learners.base import BuiltInLearner, in_chunks, tile_size
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance

# With fewer rows or queries than these, measuring every distance is quicker than compiling a shortlist.
_FEWEST_ROWS, _FEWEST_QUERIES = 2048, 16
_SPARE_CANDIDATES = 2
_MOST_PASSES = 32
_COLUMNS_UNROLLED = 8
_RECHECKED_ON_CPU, _MOST_RECHECKED = 8, 1024
_CPU_QUERIES = 64


class Neighbours(NamedTuple):
    """Rows, nearest first. A distance that is not finite marks a place that no row could fill."""

    rows: Array
    distances: jax.Array


def _squared_distances(first: Array, second: Array) -> Array:
    """Sums over the leading axis, with the same bits for any shapes, or refits would break ties apart.

    So there is no reduction, whose order is the compiler's choice, and the cap keeps it from fusing a
    product into the next sum.
    """
    cap = jnp.finfo(first.dtype).max

    def add(total: jax.Array, columns: tuple[Array, Array]) -> tuple[jax.Array, None]:
        return total + jnp.minimum((columns[0] - columns[1]) ** 2, cap), None

    zeros = jnp.zeros(jnp.broadcast_shapes(first.shape[1:], second.shape[1:]), first.dtype)
    total = jax.lax.scan(add, zeros, (first, second), unroll=_COLUMNS_UNROLLED)[0]
    return jnp.where(total < cap, total, jnp.inf)


def _first_places(values: jax.Array, count: int) -> Neighbours:
    """The `count` smallest values and their positions, the earlier first among equals."""
    places = jnp.arange(len(values), dtype=jnp.int32)
    if count > _MOST_PASSES:
        values, places = jax.lax.sort_key_val(values, places, is_stable=True)
        return Neighbours(places[:count], values[:count])

    # top_k is a hundred times slower in float64 on a CPU.
    def take_least(values: jax.Array, _: None) -> tuple[jax.Array, Neighbours]:
        place = jnp.argmin(values).astype(jnp.int32)
        return jnp.where(places == place, jnp.inf, values), Neighbours(place, values[place])

    return jax.lax.scan(take_least, values, length=count)[1]


def _smallest(distances: jax.Array, count: int) -> Neighbours:
    width = _run_width(len(distances), count)
    if width < 16:
        return _first_places(distances, count)
    # The smallest entries lie in the runs of consecutive rows that have the smallest minima.
    runs = jnp.pad(distances, (0, -len(distances) % width), constant_values=np.inf).reshape(-1, width)
    chosen, minima = _first_places(runs.min(axis=1), count)
    chosen = jnp.sort(jnp.where(minima < np.inf, chosen, len(runs)))
    places, found = _first_places(runs.at[chosen].get(mode="fill", fill_value=np.inf).ravel(), count)
    return Neighbours(chosen[places // width] * width + places % width, found)


def _measure_all(columns: Array, present: Array, x: Array, excluded: Numeric, count: int) -> Neighbours:
    allowed = present & (jnp.arange(len(present), dtype=jnp.int32) != jnp.int32(excluded))
    return _smallest(jnp.where(allowed, _squared_distances(columns, x[:, None]), jnp.inf), count)


class Sketch(NamedTuple):
    """`(X − origin)/scale` in float32, times −2 and beside its squared norms."""

    rows: Array
    origin: Array
    scale: Array


class Table(NamedTuple):
    """Rows to search, with a `sketch` if a shortlist would pay."""

    X: Array
    columns: Array
    present: Array
    sketch: Sketch | None = None


def _run_width(n: int, count: int) -> int:
    return 2 ** int(math.log2(max(n / (count + _SPARE_CANDIDATES), 1)) / 2 + 0.5)


def _shrunk_norms(points: Array) -> Array:
    """Squared norms, less a bound on all rounding in the sketch, its product and the exact distance."""
    return jnp.sum(points**2, axis=1) * (1 - (4 * points.shape[1] + 32) * float(np.finfo(np.float32).eps))


def table_of(X: Array, present: Array, count: int) -> Table:
    X = jax.lax.stop_gradient(X)
    width = _run_width(len(X), count)
    if len(X) < _FEWEST_ROWS or width < 4:
        return Table(X, X.T, present)
    origin = jnp.mean(X, axis=0, keepdims=True)
    scale = unit_scale(X - origin)
    points = ((X - origin) / scale).astype(jnp.float32)
    padding = -len(X) % width
    norms = jnp.pad(jnp.where(present, _shrunk_norms(points), 1e30), (0, padding), constant_values=1e30)
    rows = jnp.column_stack([jnp.pad(-2 * points, ((0, padding), (0, 0))), norms])
    return Table(X, X.T, present, Sketch(rows, origin, scale))


def _shortlist(sketch: Sketch, width: int, queries: Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Candidates for each query from one matrix product, and a floor under the distance to any other row."""
    points = ((queries - sketch.origin) / sketch.scale).astype(jnp.float32)
    wanted = count + _SPARE_CANDIDATES
    extended = jnp.column_stack([points, jnp.ones(len(points), jnp.float32)])
    closeness = jnp.matmul(sketch.rows, -extended.T, precision="highest").reshape(-1, width, len(points))
    runs = jax.lax.top_k(closeness.max(axis=1).T, wanted)[1]
    inside = jax.vmap(lambda closeness, runs: closeness[runs].ravel(), (2, 0))(closeness, runs)
    best, places = jax.lax.top_k(inside, wanted)
    rows = jnp.take_along_axis(runs, places // width, axis=1) * width + places % width
    # Slicing top_k's result would turn it into a full sort on a CPU. 1e-30 covers underflow in the sketch.
    floor = _shrunk_norms(points) - best.min(axis=1) - 1e-30
    return rows, floor.astype(queries.dtype) * sketch.scale**2


def search(table: Table, queries: Array, excluded: Array, count: int) -> Neighbours:
    """The `count` nearest rows to each query, other than its `excluded` one (−1 for none)."""
    X, columns, present, sketch = table
    queries = jax.lax.stop_gradient(queries)
    measure_all = jax.vmap(lambda x, excluded: _measure_all(columns, present, x, excluded, count))
    if sketch is None:
        return measure_all(queries, excluded)

    rows, floor = _shortlist(sketch, _run_width(len(X), count), queries, count)
    allowed = (rows < len(X)) & present[rows] & (rows != excluded[:, None].astype(rows.dtype))
    distances = _squared_distances(jnp.moveaxis(X[rows], 2, 0), queries.T[:, :, None])
    distances, rows = jax.lax.sort((jnp.where(allowed, distances, jnp.inf), rows), num_keys=2)
    found = Neighbours(rows[:, :count], distances[:, :count])

    size = tile_size(8 * len(X) * X.dtype.itemsize, _MOST_RECHECKED)
    if Device.current().is_cpu:
        size = _RECHECKED_ON_CPU

    # A list stands only if no other row can enter it or tie with it. The rest are measured in full.
    def recheck(state: tuple[Neighbours, jax.Array]) -> tuple[Neighbours, jax.Array]:
        found, doubtful = state
        batch = jnp.argsort(~doubtful)[:size]
        exact = measure_all(queries[batch], excluded[batch])
        found = jax.tree.map(lambda old, new: old.at[batch].set(new), found, exact)
        return found, doubtful.at[batch].set(False)

    certain = (found.distances[:, -1] < floor) & jnp.isfinite(floor)
    return jax.lax.while_loop(lambda state: state[1].any(), recheck, (found, ~certain))[0]


def queries_in_tile(table: Table) -> int:
    n = len(table.X)
    if table.sketch is None:
        return tile_size(8 * n * table.X.dtype.itemsize)
    return tile_size(8 * n, _CPU_QUERIES) if Device.current().is_cpu else tile_size(8 * n)


def search_in_tiles(X: Array, present: Array, queries: Array, count: int) -> Neighbours:
    table = table_of(X, present, count) if len(queries) >= _FEWEST_QUERIES else Table(X, X.T, present)
    size = queries_in_tile(table)
    return in_chunks(lambda tile: search(table, tile, jnp.full(len(tile), -1), count), size, queries)


def nearest(X: Array, present: Array, x: Array, count: int) -> Neighbours:
    """One query's neighbours. A vmap over many runs in tiles, and never holds all their distances."""

    def one(X: Array, present: Array, x: Array) -> Neighbours:
        return _measure_all(X.T, present, x, -1, count)

    def many(size: int, batched: list[bool], *args: Array) -> tuple[Neighbours, Neighbours]:
        if batched[0] or batched[1]:
            found = jax.vmap(one, [0 if each else None for each in batched])(*args)
        else:
            found = search_in_tiles(args[0], args[1], args[2], count)
        return found, Neighbours(True, True)  # type: ignore[arg-type]  # custom_vmap wants a tree of bools

    tiled = jax.custom_batching.custom_vmap(one)
    tiled.def_vmap(many)
    return tiled(jax.lax.stop_gradient(X), present, jax.lax.stop_gradient(x))


BEYOND_RANGE = Kind(
    "precision",
    "Squared distances between these rows are beyond this precision's range",
    "Rescale X, or compute in float64.",
)


class NeighboursModel(NamedTuple):
    """The rows, their targets (a classifier's are one-hot), and which of them may vote."""

    X: Array
    targets: Array
    present: Array


class _Neighbours(BuiltInLearner):
    k: int = 5

    symmetric = False
    fit_metadata = ()

    _constraints: ClassVar = {"k": COUNT}

    def _mean(self, total: Array) -> Array:
        return total / self.k

    def _vote(self, total: Array, distances: Array) -> Array:
        """The mean, or NaN if too few rows were found."""
        return jnp.where(expand_to(jnp.isfinite(distances[..., -1]), total), self._mean(total), jnp.nan)

    def _require_rows(self, n: int, removed: int = 0) -> None:
        if self.k > n - removed:
            left = f"leaving {removed} of {n} out keeps {n - removed}" if removed else f"this fit has {n}"
            raise ValueError(f"{type(self).__name__} needs k = {self.k} rows, but {left}. Lower k.")

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> NeighboursModel:
        X, _ = self._read_table(X, y)
        self._require_rows(len(X))
        present: Array = jnp.ones(len(X), bool)
        if weights is not None:
            present = read_weights(self, weights, X.dtype, only_masks=True) > 0
        return NeighboursModel(X, self._targets(y, X.dtype), present)

    fit_weighted = fit

    def predict(self, model: NeighboursModel, x: Array) -> Array:
        rows, distances = nearest(model.X, model.present, jnp.asarray(x, model.X.dtype), self.k)
        return self._vote(jnp.asarray(model.targets)[rows].sum(axis=0), distances)

    def input_flags(self, X: Array, y: Array) -> Flags:
        spread = jnp.max(jnp.ptp(X, axis=0))
        limits = jnp.finfo(jnp.result_type(X, 1.0))
        too_small = (spread > 0) & (spread < limits.tiny**0.5 / limits.eps)
        return Flags().add(BEYOND_RANGE, too_small | (spread > (limits.max / X.shape[1]) ** 0.5))

    def refits(self, X: Array, y: Array) -> Refits:
        model = self.fit(X, y)
        n = len(X)
        self._require_rows(n, removed=2)
        Device.current().require_room(
            f"A list of {self.k:,} neighbours for {n:,} rows", 48.0 * n * self.k, "Lower k."
        )
        spread = bulk_size(jnp.max(jnp.abs(model.X - central_row(model.X)[None]), axis=1, initial=0))
        table = table_of(model.X, model.present, self.k + 1)
        return NeighbourRefits(self, model.X, y, model.targets, table, spread)


class KNNRegressor(_Neighbours):
    """The mean target of the `k` nearest rows, the earlier first among equals. `y` may have columns.

    >>> js.leave_one_out(js.KNNRegressor(k=1), [0, 1, 3, 7], [5, 6, 7, 8])
    array([6., 5., 6., 7.])
    """


class KNNClassifier(_Neighbours):
    """Each class's share of the `k` nearest rows.

    Exactly k rows vote: equal distances go to the earlier row, and equal votes to the first class.
    """

    output = "probabilities"

    def _mean(self, total: Array) -> Array:
        # Looked up, since a compiler may divide by multiplying, and k votes of k must give exactly 1.
        return jnp.asarray(np.arange(self.k + 1) / self.k, total.dtype)[total.astype(jnp.int32)]


class _Lists(NamedTuple):
    """Each row's k + 1 nearest other rows, and the sum of the first k targets."""

    rows: Array
    distances: Array
    total: Array


class NeighbourRefits(SparseRefits):
    """Removing one of a row's k voters lets in the next nearest; any other removal changes nothing."""

    learner: _Neighbours
    targets: Array
    table: Table
    spread: Array  # how far a typical row is from the middle

    def without_one(self, i: Array) -> Singles:
        k = self.learner.k
        rows, distances = search(self.table, self.X[i], i, k + 1)
        total = self.targets[rows[:, :k]].sum(axis=1)
        prediction = self.learner._vote(total, distances)
        return Singles(prediction, self._status(distances), _Lists(rows, distances, total))

    def _status(self, distances: Array) -> Array:
        """From a row far enough from all others, rounding makes unequal distances tie."""
        eps = jnp.finfo(distances.dtype).eps
        last = distances[:, -1]
        is_far = (eps * jnp.sqrt(last) > tolerance(last.dtype) * self.spread) & (self.spread > 0)
        is_tied = last - distances[:, -2] <= 16 * eps * last
        return jnp.where(is_far & is_tied, jnp.int32(IMPRECISE), jnp.int32(0))

    def _after_removing(self, removed: Array, rows: Array, total: Array, before: Array) -> Array:
        """The prediction from one list of k + 1 `rows`, which was `before`."""
        removed = removed.astype(rows.dtype)
        if self.learner.output == "value":
            # Subtracting an outlier from the total would leave its rounding.
            targets = self.targets[rows]
            total = jnp.sum(targets, axis=0, where=expand_to(rows != removed, targets))
        else:
            total += self.targets[rows[-1]] - self.targets[removed]
        return jnp.where(jnp.any(rows[:-1] == removed), self.learner._mean(total), before)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        lists = singles.state

        def on(row: Array, removed: Array) -> Array:
            return self._after_removing(removed, lists.rows[row], lists.total[row], singles.prediction[row])

        return Doubles(jax.vmap(on)(j, i), jax.vmap(on)(i, j), singles.status[i] | singles.status[j])

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        def on(row: Array) -> Array:
            others, distances = singles.state.rows[row], singles.state.distances[row]
            # The row itself now votes, after any earlier copies of it.
            row = row.astype(others.dtype)
            own_place = jnp.sum((distances == 0) & (others < row))
            places = jnp.arange(len(others))
            voters = jnp.where(places < own_place, others, jnp.roll(others, 1))
            voters = jnp.where(places == own_place, row, voters)
            total = self.targets[voters[:-1]].sum(axis=0)
            before = self.learner._mean(total)
            return jax.vmap(lambda removed: self._after_removing(removed, voters, total, before))(i)

        return jax.vmap(on, out_axes=1)(rows)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        """One search reaches past the rows removed. It shares the nearest rows and their targets, by rank."""
        k = self.learner.k
        self.learner._require_rows(self.n, max(sizes))
        rows, distances = search_in_tiles(self.X, self.table.present, X, k + max(sizes))
        targets = self.targets[rows.T]
        fitted = self.learner._vote(targets[:k].sum(axis=0), distances)
        return Points(X, fitted, jnp.int32(0), (rows.T, targets))

    def point_size(self, width: int) -> int:
        return (self.learner.k + width) * (2 + self.targets[0].size)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        k = self.learner.k
        self.learner._require_rows(self.n, max(removed.sizes))
        if removed.width == 1:
            singles = self.without_one(removed.rows[:, 0])
            found = Predicted(singles.prediction[:, None], singles.status)
        else:
            found = super().without(removed)
        if at is None:
            return found
        nearest_rows, targets = at.shared

        def predict(rows: Array) -> Array:
            votes = jnp.all(nearest_rows[None] != rows[:, None, None], axis=0)
            same = jnp.all(votes[:k], axis=0)
            # Of k + 1 rows, either k are left or nothing changes.
            if len(nearest_rows) > k + 1:
                votes &= jnp.cumsum(votes, axis=0, dtype=jnp.int32) <= k
            total = jnp.sum(targets, axis=0, where=expand_to(votes, targets))
            return jnp.where(expand_to(same, total), at.fitted, self.learner._mean(total))

        nbytes = (targets.size + removed.width * nearest_rows.size) * targets.dtype.itemsize
        size = tile_size(nbytes, len(removed.rows))
        return found._replace(after=jax.lax.map(predict, removed.rows, batch_size=size))

    def changing_pairs(self, singles: Singles) -> tuple[Array, Array, Array]:
        k = self.learner.k
        voter, distance = singles.state.rows[:, :k], singles.state.distances[:, :k]
        row = jnp.broadcast_to(jnp.arange(self.n, dtype=voter.dtype)[:, None], voter.shape)
        # Distances are symmetric to the last bit, so the voter's own last voter tells who is on its list.
        last, reach = voter[voter, -1], distance[voter, -1]
        mutual = (distance < reach) | ((distance == reach) & (row <= last))
        return voter.ravel(), row.ravel(), (~mutual | (voter < row)).ravel()

    def refit_cost(self, width: int) -> Work:
        if width == 1:
            entries = self.learner.k + self.targets[0].size
            return Work(queries_in_tile(self.table), tile_size(256 * entries), 16.0 * entries)
        n, d = self.X.shape
        entries = width * n * (2 * d + 4)
        tile = tile_size(entries * self.X.dtype.itemsize)
        return Work(tile, tile, 4.0 * entries + 8.0 * width * n * self.learner.k)
