"""The fast path of the lasso and the elastic net, in the terms of the refit engine."""

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Doubles, Learner, Refits, Singles, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.batching import map_where
from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array
from jaxstab._learners.linear.ridge import centre
from jaxstab._learners.linear_model import LinearModel
from jaxstab._learners.sparse.downdate import Downdate, Shift
from jaxstab._learners.sparse.model import Penalty, SparseFit, fit_sparse
from jaxstab._learners.sparse.objective import Gaussian
from jaxstab._learners.sparse.solver import differentiable
from jaxstab._learners.sparse.tableau import sweeps
from jaxstab._runtime.compilation import LEAN, staged
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import one_at_a_time

# Refits advance together until the slowest has arrived, so on a CPU few go at once.
_CPU_CHUNK_ENTRIES = 2**12
_CHUNKS_IN_TILE = 8
# Without more rows than this, a real fit is the quicker.
_MOST_REMOVED = 64


@staged
def fit_least_squares(
    penalty: Penalty, X: Array, y: Array, weights: Array, near: Array | None = None
) -> tuple[LinearModel, SparseFit]:
    targets, y_mean = centre(y[:, None], weights, penalty.intercept)
    fit = fit_sparse(Gaussian(), penalty, X, targets, weights, jnp.zeros_like(targets), near)
    return LinearModel(fit.coef[:, 0], fit.x_mean, (fit.level + y_mean)[0], fit.status), fit


@jax.custom_jvp
def _with_slope(value: Array, twin: Array) -> Array:
    """`value`, differentiated as `twin` is, which equals it but for rounding."""
    return value


_with_slope.defjvp(lambda primals, tangents: (_with_slope(*primals), tangents[1]))


class LassoRefits(Refits):
    """Each refit is followed from the full fit and then checked. One that fails goes to the solver.

    The state of a leave-one-out fit is its θ, and how far it moves the prediction on its row.
    """

    penalty: Penalty
    weights: Array
    model: LinearModel
    fit: SparseFit
    downdate: Downdate

    changes = True

    @staticmethod
    def of(learner: Learner, penalty: Penalty, X: Array, y: Array, weights: Array) -> "LassoRefits":
        model, fit = fit_least_squares(penalty, X, y, weights)
        return LassoRefits(
            learner, X, y, penalty, weights, model, fit, Downdate.of(jax.lax.stop_gradient(fit))
        )

    def _chunk(self, width: int) -> int:
        size, device = len(self.downdate.screen) + width, Device.current()
        held = (
            sweeps(size, width) * size + (width + 8) * len(self.fit.theta)
        ) * self.fit.theta.dtype.itemsize
        fits = max(1, device.tile_bytes // (2 * held))
        return min(fits, max(4, _CPU_CHUNK_ENTRIES // size) if device.is_cpu else 2**13)

    def _followed(self, removed: Array, anywhere: bool = False) -> Shift:
        count, width = removed.shape
        chunks = ceil_div(count, self._chunk(width))
        chunk = ceil_div(count, chunks)
        padded = jnp.pad(removed, ((0, chunks * chunk - count), (0, 0)), constant_values=self.n)
        follow = one_at_a_time(lambda downdate, removed: downdate.without(removed, anywhere))
        found = jax.lax.map(
            lambda removed: follow(self.downdate, removed), padded.reshape(chunks, chunk, width)
        )
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], found)

    def design_at(self, X: Array) -> Array:
        """Any rows, as θ multiplies them."""
        offsets = jnp.asarray(X, self.fit.theta.dtype) - self.model.x_mean[None]
        return jnp.pad(offsets, ((0, 0), (0, int(self.penalty.intercept))), constant_values=1)

    def _optima(self, removed: Array, anywhere: bool) -> tuple[Array, Array, Array]:
        """For each refit, as constants: θ, the moves of the predictions on its rows, and the status."""
        shift = self._followed(removed, anywhere)
        X, full = self.X, self.model
        coef, level = shift.after, self.fit.level + shift.level
        screen = self.downdate.screen
        offsets = (X[:, screen] - full.x_mean[screen][None])[removed % self.n]
        moves = jnp.sum(offsets * shift.coef[:, None], axis=2) + shift.level[:, None]

        def solved(removed: Array) -> tuple[Array, ...]:
            kept = jnp.asarray(self.weights).at[removed].set(0, mode="drop")
            model = fit_least_squares(self.penalty, X, self.y, kept, self.fit.theta)[0]
            rise = (full.x_mean - model.x_mean) @ model.coef + (model.level - full.level)
            moves = (X[removed % self.n] - full.x_mean[None]) @ (model.coef - full.coef) + rise
            return model.coef, self.fit.level[0] + rise, moves, model.status

        coef, level, moves, status = map_where(
            ~shift.optimal & (full.status == 0),
            lambda positions: jax.vmap(solved)(jnp.asarray(removed)[positions]),
            (coef, level, moves, jnp.broadcast_to(full.status, len(removed))),
            1 if Device.current().is_cpu else 32,
        )
        return jnp.concatenate([coef, level[:, None]], axis=1)[:, : len(self.fit.theta)], moves, status

    def optima(self, removed: Array, anywhere: bool = False) -> tuple[Array, Array, Array]:
        """`_optima`, differentiable. With `anywhere`, θ also holds at points that are no rows."""
        thetas, moves, status = jax.lax.stop_gradient(self)._optima(removed, anywhere)
        thetas = differentiable(self.fit.objective, thetas[..., None], removed)[..., 0]
        shifts = thetas - self.fit.theta.T
        twins = jnp.sum(jax.vmap(self.design_at)(self.X[removed % self.n]) * shifts[:, None], axis=2)
        return thetas, _with_slope(moves, twins), status

    def fitted_at(self, rows: Array) -> Array:
        return self.model.scores(self.X[rows.ravel()]).reshape(rows.shape)

    def without_one(self, i: Array) -> Singles:
        thetas, moves, status = self.optima(i[:, None])
        return Singles(self.fitted_at(i) + moves[:, 0], status, (thetas, moves[:, 0]))

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        (_, moves, status), alone = self.optima(jnp.stack([j, i], axis=1)), singles.state[1]
        return Doubles(moves[:, 0] - alone[j], moves[:, 1] - alone[i], status)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        if removed.width > _MOST_REMOVED:
            return super().without(removed, at)
        thetas, moves, status = self.optima(removed.rows, anywhere=at is not None)
        change = None if at is None else (thetas - self.fit.theta.T) @ at.shared.T
        return Predicted(self.fitted_at(removed.indices) + moves, status, change=change)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        moves = (singles.state[0][i] - self.fit.theta.T) @ self.design_at(self.X[rows]).T
        return jnp.where(singles.status[i][:, None] == 0, self.fitted_at(rows)[None] + moves, jnp.nan)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        return Points(X, self.model.scores(X), self.model.status, self.design_at(X))

    def fitted(self) -> Array:
        return self.fitted_at(jnp.arange(self.n))

    def rounding(self) -> Array:
        return jnp.asarray(16 * jnp.finfo(self.fit.theta.dtype).eps, self.fit.theta.dtype)

    def refit_cost(self, width: int) -> Work:
        if width > _MOST_REMOVED:
            return super().refit_cost(width)
        width = max(width, 2)
        size, tile = len(self.downdate.screen) + width, _CHUNKS_IN_TILE * self._chunk(width)
        bends = width + 2 + min(size, self.n) // 4
        flops = bends * size * (bends + 100) + 2 * sum(factor.size for factor in self.downdate.gram)
        # A low cost leaves the few singles unoptimised, which saves seconds of compiling.
        return Work(tile, tile, float(flops), single_cost=0.1, options=LEAN)
