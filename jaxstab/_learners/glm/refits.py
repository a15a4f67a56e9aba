"""The fast path of generalised linear models, in the terms of the refit engine."""

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import NOT_CONVERGED, Doubles, Refits, Singles, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.numerics import tie_width
from jaxstab._core.pytree import Array, PyTree, known, take
from jaxstab._learners.glm.families import Objective
from jaxstab._learners.glm.points import Coordinates, PointDesign
from jaxstab._learners.glm.removal import Removal, in_chunks, weighted
from jaxstab._runtime.compilation import BRISK
from jaxstab._runtime.device import Device

_CPU_CHUNK_BYTES = 2**19
_CPU_TILE_FLOPS = 4e9
_CHUNKS_IN_TILE = 64
_FEWEST_CHUNKS_SORTED = 12  # for fewer, a sort saves less than it takes to compile
_TYPICAL_ROUNDS = 4
_TYPICAL_SET_ROUNDS = 30
_SETS_PER_PASS = 24  # so that the pairs of ten folds make two tiles
# Every pair starts from two leave-one-out fits and is measured against them, so those are solved further.
_SINGLES_MARGIN = 1e-2


def chunk_width(objective: Objective) -> int:
    """How many refits to iterate at once. On a CPU their scores should stay in cache."""
    (n, outputs), columns = objective.targets.shape, len(objective.penalty)
    size = (n + outputs * columns) * outputs * objective.design.dtype.itemsize
    if Device.current().is_cpu:
        return max(16, min(_CPU_CHUNK_BYTES // size // 16 * 16, 64))
    return max(1, min(Device.current().tile_bytes // (16 * size), 2**14))


def _status(solved: Array, earlier: Array) -> Array:
    return jnp.where(solved | (earlier != 0), earlier, NOT_CONVERGED).astype(jnp.int32)


class SetRefits(Refits):
    """Refits without any sets of rows, which need no Hessian. `status` is the full fit's."""

    removal: Removal
    status: Array
    coordinates: Coordinates

    def _residuals(self, theta: Array, removed: Array) -> Array:
        objective = self.removal.objective
        return objective.residuals(objective.scores(theta), self.removal.weights_without(removed))

    def _full_fit(self) -> tuple[Array, Array]:
        """θ and the residuals, with a last axis of one fit."""
        theta = self.removal.theta[..., None]
        return theta, self._residuals(theta, jnp.full((1, 1), self.n, jnp.int32))  # no such row

    def _scores_at(self, points: PointDesign) -> Array:
        theta, residuals = self._full_fit()
        return points.scores(self.removal.objective.family.expand(theta), residuals) + points.offset[None]

    def read_points(self, X: PyTree, sizes: tuple[int, ...]) -> Points:
        points = PointDesign.of(X, self.X, self.coordinates, self.learner.intercept)  # type: ignore[attr-defined]
        fitted = self.removal.objective.family.predict(self._scores_at(points)[0])
        return Points(X, fitted, self.status, points)

    def point_size(self, width: int) -> int:
        return 2 * len(self.removal.theta)

    def _shifts(self, removed: RowSets) -> tuple[Array, Array, Array]:
        """The shifts, the predictions on the rows removed, and the status."""
        objective, theta = self.removal.objective, self.removal.theta
        shifts, solved = self.removal.any_shifts(removed.rows, self.status == 0, self.coordinates.alpha > 0)
        scores = objective.scores(theta[..., None] + shifts.T.reshape(*theta.shape, -1))
        held_out = scores[removed.indices, :, jnp.arange(len(shifts))[:, None]]
        return shifts, objective.family.predict(held_out), _status(solved, self.status)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        shifts, held_out, status = self._shifts(removed)
        if at is None:
            return Predicted(held_out, status)
        family = self.removal.objective.family
        theta, residuals = self._full_fit()
        shifts = shifts.T.reshape(*theta.shape[:2], -1)
        before = self._scores_at(at.shared)
        moves = at.shared.scores(
            family.expand(shifts), self._residuals(theta + shifts, removed.rows) - residuals
        )
        change = family.prediction_change(family.predict(before), moves)
        return Predicted(held_out, status, family.predict(before + moves), change)

    def fitted(self) -> Array:
        objective = self.removal.objective
        return objective.family.predict(objective.scores(self.removal.theta))

    def refit_cost(self, width: int) -> Work:
        removal = self.removal
        targets = removal.objective.targets
        flops = _TYPICAL_SET_ROUNDS * targets.size * (4 * len(removal.theta) + 32)
        room = Device.current().tile_bytes // (targets.size * targets.dtype.itemsize)
        tile = max(1, min(max(removal.width, _SETS_PER_PASS), room))
        return Work(tile, tile, flops, options=BRISK)


class LinearModelRefits(SetRefits):
    """With the Hessian, one row or two take a few rounds. The state of a leave-one-out fit is its shift.

    `threshold` is the norm of the gradient at which such a refit stops.
    """

    threshold: Array

    changes = True

    def _scores(self, shifts: Array, rows: Array) -> Array:
        """What each shift adds to the scores of its own row."""
        objective = self.removal.objective
        shifts = shifts.reshape(len(rows), *self.removal.theta.shape)
        return objective.family.expand(jnp.sum(objective.design[rows][..., None] * shifts, axis=1))

    def _predictions(self, shifts: Array, rows: Array) -> Array:
        scores = self._scores(self.removal.theta.reshape(1, -1) + shifts, rows)
        return self.removal.objective.family.predict(self.removal.objective.offset_by(scores, rows))

    def _first_steps(self, i: Array) -> tuple[Array, Array]:
        """The Newton step from the full fit without each row, and its norm."""
        removal = jax.lax.stop_gradient(self.removal)
        objective, rows = removal.objective, removal.objective.design[i]
        family = objective.family
        scores = objective.offset_by(rows @ family.expand(removal.theta), i)
        residuals = weighted(take(removal.weights, i), family.residual(scores, objective.targets[i]))
        pulls = (rows[..., None] * family.contract(residuals)[:, None]).reshape(len(i), -1)
        if removal.balance is not None:
            by_class = objective.loss_gradient(
                removal.residuals()[..., None] * removal.balance.members[:, None]
            )
            growth = in_chunks(lambda i: removal.class_growth(i[:, None]).T, removal.width, i)
            pulls -= growth @ by_class.reshape(pulls.shape[1], -1).T
        steps = known(removal.geometry).preconditioner(i[:, None])(pulls.T).T
        return steps, jnp.sqrt(jnp.abs(jnp.sum(pulls * steps, axis=1)))

    def _solve(
        self, removed: Array, start: Array, sizes: Array, threshold: Array, status: Array
    ) -> tuple[Array, Array]:
        """Shifts and statuses. `sizes` holds the norm of each removed row's own step."""
        removal = self.removal
        rounding = jnp.finfo(start.dtype).eps * (64 + 8 * jnp.sqrt(known(removal.geometry).condition))
        arguments = (removed, start, jnp.maximum(threshold, rounding * jnp.sum(sizes, axis=1)), status == 0)
        if len(removed) < _FEWEST_CHUNKS_SORTED * removal.width:
            shifts, solved = removal.shifts(*arguments)
        else:
            # A chunk iterates until its hardest refit is done, so like goes with like.
            difficulty = jnp.prod(sizes, axis=1) * jnp.max(sizes, axis=1)
            order = jnp.argsort(difficulty.astype(jnp.float32), stable=False)
            back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
            shifts, solved = (result[back] for result in removal.shifts(*(a[order] for a in arguments)))
        return shifts, _status(solved, status)

    def set_shifts(self, removed: Array) -> tuple[Array, Array, Array]:
        """Without one row or two, solved from the full fit: the shifts, each row's own step, the status."""
        steps, sizes = zip(*map(self._first_steps, removed.T), strict=True)
        own, status = jnp.stack(sizes, axis=1), jnp.broadcast_to(self.status, len(removed))
        shifts, found = self._solve(
            removed, sum(steps[1:], steps[0]), own, _SINGLES_MARGIN * self.threshold, status
        )
        return shifts, own, found

    def without_one(self, i: Array) -> Singles:
        shifts, sizes, status = self.set_shifts(i[:, None])
        return Singles(self._predictions(shifts, i), status, (shifts, sizes[:, 0]))

    def pair_shifts(self, singles: Singles, i: Array, j: Array) -> tuple[Array, Array]:
        """The shift from the full fit without both rows, and the status."""
        (alone, sizes), removed = singles.state, jnp.stack([i, j], axis=1)
        # Removing more rows never restores a minimum.
        status = singles.status[i] | singles.status[j]
        return self._solve(removed, alone[i] + alone[j], sizes[removed], self.threshold, status)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        return self._changes(singles, i, j, *self.pair_shifts(singles, i, j))

    def _changes(self, singles: Singles, i: Array, j: Array, shifts: Array, status: Array) -> Doubles:
        alone, change = singles.state[0], self.removal.objective.family.prediction_change
        on_j, on_i = (change(singles.prediction[k], self._scores(shifts - alone[k], k)) for k in (j, i))
        return Doubles(on_j, on_i, status)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        objective, theta = self.removal.objective, self.removal.theta
        thetas = theta[..., None] + singles.state[0][i].T.reshape(*theta.shape, -1)
        scores = jnp.einsum("np,pki->ink", objective.design[rows], objective.family.expand(thetas))
        scores = scores if objective.offset is None else scores + objective.offset[rows][None]
        return objective.family.predict(jnp.where(singles.status[i][:, None, None] == 0, scores, jnp.nan))

    def _shifts(self, removed: RowSets) -> tuple[Array, Array, Array]:
        if removed.width > 2 or removed.sizes != (removed.width,):
            return super()._shifts(removed)
        shifts, _, status = self.set_shifts(removed.rows)
        return shifts, jnp.stack([self._predictions(shifts, rows) for rows in removed.rows.T], axis=1), status

    def refit_cost(self, width: int) -> Work:
        if width > 2:
            return super().refit_cost(width)
        removal, size = self.removal, self.removal.theta.size
        n, outputs = removal.objective.targets.shape
        flops = _TYPICAL_ROUNDS * (n * outputs * (4 * len(removal.theta) + 8) + 2 * size**2)
        chunks = min(
            _CHUNKS_IN_TILE,
            Device.current().tile_bytes // (8 * removal.width * size * removal.theta.dtype.itemsize),
        )
        if Device.current().is_cpu:
            chunks = min(chunks, int(_CPU_TILE_FLOPS / (flops * removal.width)))
        tile = max(1, chunks) * removal.width
        return Work(tile, tile, flops, options=BRISK)


class LogitRefits(LinearModelRefits):
    def rounding(self) -> Array:
        """What the solver's tolerance and rounding leave in a logit."""
        removal = jax.lax.stop_gradient(self.removal)
        size = jnp.minimum(jnp.max(jnp.abs(removal.objective.scores(removal.theta))), 1)
        size = jnp.maximum(size, int(self.learner.intercept))  # type: ignore[attr-defined]
        reach = known(removal.geometry).reach
        return jnp.minimum(self.threshold * reach, 1e-6) + tie_width(size.dtype) * size


class CountRefits(LinearModelRefits):
    def predictions_and_changes(self, singles: Singles, i: Array, j: Array) -> tuple[Doubles, Doubles]:
        """A mean may fall by more orders of magnitude than its change has digits."""
        shifts, status = self.pair_shifts(singles, i, j)
        predictions = Doubles(self._predictions(shifts, j), self._predictions(shifts, i), status)
        return predictions, self._changes(singles, i, j, shifts, status)
