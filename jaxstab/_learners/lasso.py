"""The lasso and the elastic net, whose refits are followed from the full fit.

Leaving a row out equals giving it an unpenalised column of its own. As those columns are let in, the optimum
moves along a broken line, which bends where a coefficient reaches 0 or a gradient reaches the penalty. Each
bend is one sweep (Goodnight, The American Statistician, 1979) of the full fit's tableau. All refits share
that tableau, and each keeps only its own sweeps, as a list of vectors. The diagonal starts at 1.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Doubles, Refits, Singles, Work
from jaxstab._core.hyperparameters import POSITIVE, SHARE
from jaxstab._core.numerics import ceil_div, map_where, safe_divide
from jaxstab._core.pytree import Array, Module
from jaxstab._learners.base import LinearLearner, LinearModel, in_chunks, tile_size
from jaxstab._learners.lasso_solver import (
    Gaussian,
    SparseFit,
    differentiable,
    fit_sparse,
    least_share,
    violation,
)
from jaxstab._learners.ridge import centre
from jaxstab._runtime.compilation import XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import diagonal, inverse_cholesky, one_at_a_time, tolerance

_BLOCK = 8
_MOST_BENDS = 126


def sweeps(columns: int, removed: int) -> int:
    """The most sweeps in a refit."""
    return ceil_div(removed + min(columns + 2, _MOST_BENDS), _BLOCK) * _BLOCK


class _Path(NamedTuple):
    """For each refit, over the columns and then its removed rows.

    `moved` is the change from the full fit: of the coefficient where `basic`, and else of the correlation.
    It changes at `rate`, and may go from `low` to `high`. `left` is the share of the way still to go.
    """

    moved: Array
    rate: Array
    low: Array
    high: Array
    basic: Array
    left: Array
    failed: Array


class Tableau(Module):
    """The Gram matrix swept on the `basic` columns, with the full fit's coefficients and correlations.

    A column with a coefficient that is not basic depends on those that are, and keeps its coefficient.
    """

    swept: Array
    basic: Array
    theta: Array
    correlations: Array
    l1: Array

    @staticmethod
    def of(gram: Array, theta: Array, correlations: Array, l1: Array) -> "Tableau":
        """`gram` includes the L2 penalty, and `correlations` is minus the gradient."""
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        least = least_share(gram.dtype)

        def factor(among: Array, lift: float) -> Array:
            return inverse_cholesky(jnp.where(among[:, None] & among[None], gram + lift * identity, identity))

        basic = (theta != 0) & (least * diagonal(factor(theta != 0, least / 32)) ** 2 < 1)
        root = jnp.where(basic[None], factor(basic, 0), 0)
        # The sweeps of all basic columns at once, in the form that `follow` gives one.
        half = root @ (gram - identity)
        swept = gram - half.T @ half - 2 * jnp.where(basic[None], identity, 0)
        return Tableau(swept, basic, theta, correlations, l1)

    def border(self, rows: Array) -> Array:
        """The swept entries between the columns and each row's own column."""
        return jnp.where(self.basic[None], 0, rows) - jnp.where(self.basic[None], rows, 0) @ self.swept

    def _limits(self, columns: Array, basic: Array, signs: Array) -> tuple[Array, Array]:
        theta, correlations, l1 = self.theta[columns], self.correlations[columns], self.l1[columns]
        # A coefficient without a penalty passes through 0.
        signs = jnp.where(l1 == 0, 0, signs)
        low = jnp.where(basic, jnp.where(signs > 0, -theta, -jnp.inf), -l1 - correlations)
        return low, jnp.where(basic, jnp.where(signs < 0, -theta, jnp.inf), l1 - correlations)

    def _start(self, residuals: Array) -> _Path:
        count, width = residuals.shape
        size = len(self.theta)

        def for_each(values: Array, on_rows: float) -> Array:
            return jnp.tile(jnp.pad(values, (0, width), constant_values=on_rows)[None], (count, 1))

        low, high = self._limits(jnp.arange(size), self.basic, jnp.sign(self.theta))
        frozen = (self.theta != 0) & ~self.basic
        low, high = jnp.where(frozen, -jnp.inf, low), jnp.where(frozen, jnp.inf, high)
        rate = jnp.pad(residuals, ((0, 0), (size, 0)))
        limits = for_each(low, -jnp.inf), for_each(high, jnp.inf)
        ahead = jnp.ones(count, rate.dtype)
        return _Path(jnp.zeros_like(rate), rate, *limits, for_each(self.basic, False), ahead, ahead == 0)

    def follow(self, border: Array, corner: Array, residuals: Array) -> tuple[Array, Array, Array]:
        """For each refit: the change in θ, the correlations' last rates (NaN if basic), and if it arrived.

        `border` is (refits, rows, columns), and `corner` holds the swept entries among the rows' own columns.
        """
        count, width, size = border.shape
        dtype = border.dtype
        room = sweeps(size, width)
        refits = jnp.arange(count, dtype=jnp.int32)
        places = jnp.arange(size + width, dtype=jnp.int32)[None]
        was_basic = jnp.pad(self.basic, (0, width))
        by_row = jnp.concatenate([border, corner], axis=2)

        def column(done: Array, vectors: Array, inverses: Array, q: Array) -> Array:
            """Column q of each refit's own tableau, but for a term on the diagonal."""

            def subtract(block: Array, total: Array) -> Array:
                part, scale = (jax.lax.dynamic_index_in_dim(a, block, 0, False) for a in (vectors, inverses))
                shares = vectors[block, :, refits, q].T * scale
                return total - sum(shares[k][:, None] * part[k] for k in range(_BLOCK))

            inside = jnp.minimum(q, size - 1)
            shared = jnp.concatenate([self.swept[inside], border[refits, :, inside]], axis=1)
            first = jnp.where(done < width, by_row[:, jnp.minimum(done, width - 1)], shared)
            return jax.lax.fori_loop(0, (done + _BLOCK - 1) // _BLOCK, subtract, first)

        def bend(state: tuple[Array, jax.Array, jax.Array, _Path]) -> tuple[Array, Array, Array, _Path]:
            done, vectors, inverses, path = state
            # The removed rows' columns are swept first, before any move.
            forced = done < width
            limit = jnp.where(path.rate > 0, path.high, path.low)
            reach = jnp.where(path.rate == 0, jnp.inf, jnp.maximum((limit - path.moved) / path.rate, 0))
            nearest = jnp.min(reach, axis=1)
            # An argmin takes several times as long on a CPU.
            q = jnp.min(jnp.where(reach == nearest[:, None], places, size - 1).astype(jnp.float32), axis=1)
            q = jnp.where(forced, size + done, q.astype(jnp.int32))
            length = jnp.where(forced, 0, jnp.minimum(nearest, path.left))
            bends = length < path.left

            leaves, rate = path.basic[refits, q], path.rate[refits, q]
            vector = column(done, vectors, inverses, q)
            pivot = vector[refits, q] - 2 * (leaves.astype(dtype) - was_basic[q].astype(dtype))
            sense = jnp.where(leaves, -1, 1).astype(dtype)
            turns = bends & (sense * pivot > least_share(dtype))
            inverse = jnp.where(turns, 1 / pivot, 0)
            at = (places == q[:, None]) & bends[:, None]
            vector = jnp.where(at, (pivot - sense)[:, None], vector)

            inside = jnp.minimum(q, size - 1)
            low, high = self._limits(inside, ~leaves, rate)
            origin = jnp.where(leaves, jnp.where(rate < 0, high, low), -self.theta[inside])
            # A dependent column stays as it is, and the conditions of optimality say whether it may.
            free = forced | ~turns
            path = _Path(
                jnp.where(at & ~free[:, None], origin[:, None], path.moved + length[:, None] * path.rate),
                path.rate - (rate * inverse)[:, None] * vector,
                jnp.where(at, jnp.where(free, -jnp.inf, low)[:, None], path.low),
                jnp.where(at, jnp.where(free, jnp.inf, high)[:, None], path.high),
                path.basic ^ (at & turns[:, None]),
                path.left - length,
                path.failed | (forced & ~turns),
            )
            place = (done // _BLOCK, done % _BLOCK)
            return done + 1, vectors.at[place].set(vector), inverses.at[place].set(inverse), path

        def under_way(state: tuple[Array, Array, Array, _Path]) -> Array:
            return (state[0] < room) & jnp.any((state[3].left > 0) & ~state[3].failed)

        vectors = jnp.zeros((room // _BLOCK, _BLOCK, count, size + width), dtype)
        start = (jnp.int32(0), vectors, vectors[..., 0], self._start(residuals))
        path = jax.lax.while_loop(under_way, bend, start)[3]  # type: ignore[arg-type]
        basic = path.basic[:, :size]
        frozen = (self.theta != 0) & ~self.basic
        shift = jnp.where(basic, path.moved[:, :size], jnp.where(frozen, 0, -self.theta)[None])
        return shift, jnp.where(basic, jnp.nan, path.rate[:, :size]), (path.left == 0) & ~path.failed


# Only so many columns may change in a refit: for each row, and at least and at most.
_SCREEN_PER_ROW, _LEAST_SCREEN, _MOST_SCREEN = 4, 256, 2048


class Downdate(Module):
    """The rows are centred and scaled by the roots of their weights, and the Hessian has a diagonal of 1.

    `screen` lists the columns that a refit may change. All columns are checked, so it costs no accuracy.
    The product of `gram` is the Gram matrix between those and all columns, and `share` is the unit vector
    of the intercept, or 0.
    """

    rows: Array
    residuals: Array
    share: Array
    norms: Array
    total: Array
    coef: Array
    theta: Array
    gradient: Array
    l1: Array
    l2: Array
    allowed: Array
    screen: Array
    gram: tuple[Array, ...]
    tableau: Tableau

    @staticmethod
    def of(fit: SparseFit) -> "Downdate":
        objective = fit.objective
        n, d = len(objective.design), len(fit.x_mean)
        roots = jnp.sqrt(objective.weights[:, 0])
        total = jnp.sqrt(jnp.sum(objective.weights))
        rows = roots[:, None] * objective.design[:, :d]
        norms = jnp.sqrt(jnp.sum(rows**2, axis=0) + objective.l2[:d, 0])
        norms = jnp.where(norms > 0, norms, 1)
        rows /= norms[None]
        coef = fit.coef[:, 0]
        theta = coef * norms
        l1, l2 = objective.l1[:d, 0] / norms, objective.l2[:d, 0] / norms**2
        residuals = roots * (objective.targets - objective.scores(fit.theta))[:, 0]
        gradient = l2 * theta - residuals @ rows
        share = roots / total if len(fit.theta) > d else jnp.zeros_like(roots)

        eps = float(jnp.finfo(theta.dtype).eps)
        scale = jnp.linalg.norm(residuals) + jnp.sum(jnp.abs(theta))
        allowed = max(16 * eps, eps**0.8) * (scale + l2 * jnp.abs(theta))
        if d >= n:
            # The penalty alone then chooses among fits that the loss cannot tell apart.
            chooses = tolerance(theta.dtype) * (l1 + l2 * scale)
            allowed = jnp.where(l1 + l2 > 0, jnp.minimum(allowed, chooses), allowed)

        size = min(d, max(_LEAST_SCREEN, min(_SCREEN_PER_ROW * n, _MOST_SCREEN)))
        screen: Array = jnp.arange(d)
        if size < d:
            # A row's removal pulls on each gradient by about twice its own term, as the other rows give way.
            pulled = jnp.max(jnp.abs(gradient[None] + 2 * residuals[:, None] * rows), axis=0)
            slack = jnp.where(theta != 0, -jnp.inf, l1 - jnp.maximum(pulled, jnp.abs(gradient)))
            screen = jnp.sort(jnp.argsort(slack)[:size])
        chosen = rows[:, screen].T
        gram = (chosen @ rows,) if size <= n else (chosen, rows)
        among = gram[0][:, screen] if size <= n else chosen @ chosen.T
        swept = Tableau.of(among + jnp.diag(l2[screen]), theta[screen], -gradient[screen], l1[screen])
        return Downdate(
            rows, residuals, share, norms, total, coef, theta, gradient, l1, l2, allowed, screen, gram, swept
        )

    def spread(self, screened: Array) -> Array:
        """From the screened columns to all, with 0 elsewhere."""
        size, d = len(self.screen), len(self.theta)
        if size == d:
            return screened
        places = jnp.full(d, size).at[self.screen].set(jnp.arange(size))
        return jnp.pad(screened, ((0, 0), (0, 1)))[:, places]

    def without(self, removed: Array, anywhere: bool) -> tuple[Array, Array]:
        """For each set of rows, padded with n: the change in `coef` and the level, and if it is optimal.

        It must hold on the sample's rows, or else `anywhere`.
        """
        rows, residuals, share = (
            jnp.take(each, removed, axis=0, fill_value=0) for each in (self.rows, self.residuals, self.share)
        )
        chosen = rows if len(self.screen) == len(self.theta) else rows[..., self.screen]
        border = self.tableau.border(chosen.reshape(-1, len(self.screen))).reshape(chosen.shape)
        on_basic = jnp.where(self.tableau.basic[None, None], chosen, 0)
        explained = jnp.sum(on_basic[:, :, None] * border[:, None], axis=3)
        identity = jnp.eye(removed.shape[1], dtype=rows.dtype)
        corner = identity[None] - share[:, :, None] * share[:, None] - explained
        shift, rates, arrived = self.tableau.follow(border, corner, residuals)

        misfit = residuals - jnp.sum(chosen * shift[:, None], axis=2)
        level = -safe_divide(jnp.sum(share * misfit, axis=1), 1 - jnp.sum(share**2, axis=1))
        misfit -= share * level[:, None]
        everywhere = self.spread(shift)
        pull = shift
        for factor in self.gram:
            pull = pull @ factor
        pull += self.l2[None] * everywhere + jnp.sum(rows * misfit[..., None], axis=1)
        theta, gradient = self.theta[None] + everywhere, self.gradient[None] + pull
        l1, allowed = self.l1[None], self.allowed[None]

        # Columns that differ only in the removed rows tie just as the path ends. Which of them it chose would
        # leak those rows into the refit.
        noise = float(jnp.finfo(rows.dtype).eps) ** 0.5 * jnp.linalg.norm(residuals, axis=1, keepdims=True)
        # Columns that are equal on all rows tie throughout, which matters only at other points.
        harmless = jnp.isnan(rates) if anywhere else ~(jnp.abs(rates) > noise)
        still = self.spread(harmless.astype(rows.dtype)) > 0
        tied = (jnp.abs(gradient) > l1 - allowed) & (self.l2[None] == 0) & ~still
        sound = (violation(theta, gradient, l1) <= allowed) & ~tied
        # A derivative tells the columns in use by their coefficients, so the others must end at exactly 0.
        change = jnp.where(theta == 0, -self.coef[None], everywhere / self.norms[None])
        return jnp.column_stack([change, level / self.total]), arrived & jnp.all(sound, axis=1)


# Refits advance together until the slowest has arrived, so on a CPU few go at once.
_CPU_CHUNK_ENTRIES = 2**12
_CHUNKS_IN_TILE = 8
# To remove more rows than this, a real fit is quicker.
_MOST_REMOVED = 64


class LassoRefits(Refits):
    """Each refit is followed from the full fit and then checked. One that fails goes to the solver.

    The state of a leave-one-out fit is its change in θ, and how far it moves the prediction on its row.
    """

    learner: "_SparseRegression"
    weights: Array
    model: LinearModel
    fit: SparseFit
    downdate: Downdate

    changes = True

    def _chunk(self, width: int) -> int:
        size = len(self.downdate.screen) + width
        theta = self.fit.theta
        nbytes = (sweeps(size, width) * size + (width + 8) * len(theta)) * theta.dtype.itemsize
        return tile_size(2 * nbytes, max(4, _CPU_CHUNK_ENTRIES // size) if Device.current().is_cpu else 2**13)

    def design_at(self, X: Array) -> Array:
        """Any rows, as θ multiplies them."""
        offsets = jnp.asarray(X, self.fit.theta.dtype) - self.model.x_mean[None]
        return jnp.pad(offsets, ((0, 0), (0, len(self.fit.theta) - X.shape[1])), constant_values=1)

    def _shifts(self, removed: Array, anywhere: bool) -> tuple[Array, Array]:
        size = ceil_div(len(removed), ceil_div(len(removed), self._chunk(removed.shape[1])))
        follow = one_at_a_time(lambda downdate, removed: downdate.without(removed, anywhere))
        shifts, optimal = in_chunks(lambda removed: follow(self.downdate, removed), size, removed)
        full = self.model

        def solved(position: Array) -> tuple[Array, Array]:
            kept = jnp.asarray(self.weights).at[jnp.asarray(removed)[position]].set(0, mode="drop")
            model = self.learner._solve(self.X, self.y, kept, self.fit.theta)[0]
            rise = (full.x_mean - model.x_mean) @ model.coef + (model.level - full.level)
            return jnp.append(model.coef - full.coef, rise), model.status

        followed = shifts, jnp.broadcast_to(full.status, len(removed))
        chunk = 1 if Device.current().is_cpu else 32
        shifts, status = map_where(~optimal & (full.status == 0), jax.vmap(solved), followed, chunk)
        return shifts[:, : len(self.fit.theta)], status

    def optima(self, removed: Array, anywhere: bool = False) -> tuple[Array, Array, Array]:
        """For each refit: the change in θ, that in the predictions on its rows, and the status."""
        fixed = jax.lax.stop_gradient(self)
        shifts, status = fixed._shifts(removed, anywhere)
        thetas = differentiable(self.fit.objective, (fixed.fit.theta.T + shifts)[..., None], removed)
        # This difference gives only the derivative, since it loses digits.
        difference = thetas[..., 0] - self.fit.theta.T
        shifts += difference - jax.lax.stop_gradient(difference)
        moves = jnp.sum(jax.vmap(self.design_at)(self.X[removed % self.n]) * shifts[:, None], axis=2)
        return shifts, moves, status

    def fitted_at(self, rows: Array) -> Array:
        return self.model.scores(self.X[rows.ravel()]).reshape(rows.shape)

    def without_one(self, i: Array) -> Singles:
        shifts, moves, status = self.optima(i[:, None])
        return Singles(self.fitted_at(i) + moves[:, 0], status, (shifts, moves[:, 0]))

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        _, moves, status = self.optima(jnp.stack([j, i], axis=1))
        alone = singles.state[1]
        return Doubles(moves[:, 0] - alone[j], moves[:, 1] - alone[i], status)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        if removed.width > _MOST_REMOVED:
            return super().without(removed, at)
        shifts, moves, status = self.optima(removed.rows, anywhere=at is not None)
        change = None if at is None else shifts @ at.shared.T
        return Predicted(self.fitted_at(removed.indices) + moves, status, change=change)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        moves = singles.state[0][i] @ self.design_at(self.X[rows]).T
        return jnp.where(singles.status[i][:, None] == 0, self.fitted_at(rows)[None] + moves, jnp.nan)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        return Points(X, self.model.scores(X), self.model.status, self.design_at(X))

    def fitted(self) -> Array:
        return self.model.scores(self.X)

    def rounding(self) -> Array:
        return jnp.asarray(16 * jnp.finfo(self.fit.theta.dtype).eps, self.fit.theta.dtype)

    def refit_cost(self, width: int) -> Work:
        if width > _MOST_REMOVED:
            return super().refit_cost(width)
        width = max(width, 2)
        size = len(self.downdate.screen) + width
        tile = _CHUNKS_IN_TILE * self._chunk(width)
        bends = width + 2 + min(size, self.n) // 4
        flops = bends * size * (bends + 100) + 2 * sum(factor.size for factor in self.downdate.gram)
        # A low cost leaves the few singles unoptimised, which saves seconds of compiling.
        return Work(tile, tile, float(flops), single_cost=0.1, options=XLA_FAST_LEVEL_1)


class _SparseRegression(LinearLearner):
    alpha: float | Any = 1.0

    compiler_options = XLA_FAST_LEVEL_1
    max_iter: ClassVar[int] = 200

    _constraints: ClassVar = {"alpha": POSITIVE}
    _by_column = True

    @cached_jit
    def _solve(
        self: Any, X: Array, y: Array, weights: Array, near: Array | None = None
    ) -> tuple[LinearModel, SparseFit]:
        targets, y_mean = centre(y[:, None], weights, self.intercept)
        fit = fit_sparse(self, Gaussian(), X, targets, weights, jnp.zeros_like(targets), near)
        return LinearModel(fit.coef[:, 0], fit.x_mean, (fit.level + y_mean)[0], fit.status), fit

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> LinearModel:
        X, y, weights = self._as_floats(X, y, weights)
        if y.ndim == 1:
            return self._solve(X, y, weights)[0]
        each = jax.lax.map(lambda column: self._solve(X, column, weights)[0], y.T)
        return LinearModel(each.coef.T, each.x_mean[0], each.level, jnp.max(each.status))

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        if y.ndim != 1:
            return Refits(self, X, y)
        X, y, weights = self._as_floats(X, y, weights)
        model, fit = self._solve(X, y, weights)
        return LassoRefits(self, X, y, weights, model, fit, Downdate.of(jax.lax.stop_gradient(fit)))


class Lasso(_SparseRegression):
    """Minimises `½Σ(y − xᵀw − b)² + alpha·‖w‖₁`, with the intercept b unpenalised. `y` may have columns.

    That is scikit-learn's `Lasso(alpha / rows)`. Every fit and refit meets the conditions of optimality to
    rounding, or is flagged. `alpha` may differ by column, as for `Ridge`.

    >>> js.fit(js.Lasso(1.0), [[0, 1], [1, 0], [2, 1]], [1, 3, 5]).model.coef.round(6)
    array([1.5, 0. ])
    """

    intercept: bool = True

    l1_ratio: ClassVar[float] = 1.0


class ElasticNet(_SparseRegression):
    """`Lasso` with the penalty `alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2)`.

    That is scikit-learn's `ElasticNet(alpha / rows, l1_ratio=l1_ratio)`.

    >>> js.fit(js.ElasticNet(2.0, 0.5), [[0, 1], [1, 0], [2, 1]], [1, 3, 5]).model.coef.round(6)
    array([1., 0.])
    """

    l1_ratio: float = 0.5
    intercept: bool = True

    _constraints: ClassVar = {"alpha": POSITIVE, "l1_ratio": SHARE}
