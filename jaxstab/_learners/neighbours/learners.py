"""k nearest neighbours, with every refit read from the k + 1 nearest other rows."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import IMPRECISE, Doubles, Refits, Singles, SparseRefits, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import expand_to
from jaxstab._core.outliers import bulk_size, central_row
from jaxstab._core.pytree import Array
from jaxstab._core.weights import read_weights
from jaxstab._learners.base import BuiltInLearner
from jaxstab._learners.neighbours.search import (
    Table,
    nearest,
    queries_in_tile,
    search,
    search_in_tiles,
    table_of,
)
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance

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

    def _targets(self, y: Array, dtype: jnp.dtype) -> Array:
        return jnp.asarray(y, dtype)

    def _mean(self, total: Array) -> Array:
        return total / self.k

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
        mean = self._mean(jnp.asarray(model.targets)[rows].sum(axis=0))
        return jnp.where(jnp.isfinite(distances[-1]), mean, jnp.nan)

    def input_flags(self, X: Array, y: Array) -> Flags:
        spread, limits = jnp.max(jnp.ptp(X, axis=0)), jnp.finfo(jnp.result_type(X, 1.0))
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

    def _targets(self, y: Array, dtype: jnp.dtype) -> Array:
        return self._one_hot(y, dtype)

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
        prediction = jnp.where(
            expand_to(jnp.isfinite(distances[:, -1]), total), self.learner._mean(total), jnp.nan
        )
        return Singles(prediction, self._status(distances), _Lists(rows, distances, total))

    def _status(self, distances: Array) -> Array:
        """From a row far enough from all others, rounding makes unequal distances tie."""
        eps, last = jnp.finfo(distances.dtype).eps, distances[:, -1]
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
            own_place, places = jnp.sum((distances == 0) & (others < row)), jnp.arange(len(others))
            voters = jnp.where(
                places == own_place, row, others[jnp.where(places > own_place, places - 1, places)]
            )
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
        mean = self.learner._mean(targets[:k].sum(axis=0))
        fitted = jnp.where(expand_to(jnp.isfinite(distances[:, -1]), mean), mean, jnp.nan)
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

        held = (targets.size + removed.width * nearest_rows.size) * targets.dtype.itemsize
        size = max(1, min(len(removed.rows), Device.current().tile_bytes // held))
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
            pairs = max(1, Device.current().tile_bytes // (256 * entries))
            return Work(queries_in_tile(self.table), pairs, 16.0 * entries)
        n, d = self.X.shape
        entries = width * n * (2 * d + 4)
        tile = max(1, Device.current().tile_bytes // (entries * self.X.dtype.itemsize))
        return Work(tile, tile, 4.0 * entries + 8.0 * width * n * self.learner.k)
