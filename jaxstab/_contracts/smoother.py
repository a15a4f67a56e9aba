"""Exact refits of penalised least squares, from the matrix M that turns targets into residuals.

Without a set S of rows, the residuals on S are `M_SS⁻¹ (M y)_S`. Everything here is that identity, with M
scaled to a unit diagonal: `c_ij = −M_ij/√(M_ii M_jj)` and `t_i = (M y)_i/√M_ii`. M may have any scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import (
    IMPRECISE,
    UNDETERMINED,
    BlockRefits,
    Doubles,
    Learner,
    Refits,
    Singles,
    Work,
)
from jaxstab._core.numerics import expand_to, namespace, tie_width
from jaxstab._core.pytree import Array, Numeric, PyTree, Span, indices, take
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import inverse_cholesky, map_over_chunks, tolerance

_CPU_PAIR_TILE = 8192
WIDEST_CLOSED_FORM = 128
# Gathering and scoring a row of a group takes as long as this many operations in a product.
_ROW_FLOPS = 500
_PAIR_ERRORS = 4


def _undetermined_unless(determined: Array) -> Array:
    # jaxlib 0.10 can crash while compiling an `or` of integers narrowed from int64, so none is made.
    return jnp.where(determined, jnp.int32(0), jnp.int32(UNDETERMINED))


class _Side(NamedTuple):
    """What the pair formula needs of the first rows, or of the second."""

    index: Array  # type: ignore[assignment]  # hides the method of tuple
    noise: Array
    t: Array
    inverse_root: Array


class Pair(NamedTuple):
    """The 2×2 solve, entry by entry, for XLA and the Pallas kernel alike."""

    c: Array
    gain: Array
    determined: Array

    @staticmethod
    def of(c: Array, noise: Array, *, divide: bool = True) -> "Pair":
        determinant = (1 - c) * (1 + c)
        gain = -c / determinant if divide else -c * jax.lax.rsqrt(determinant) ** 2
        return Pair(c, gain, determinant > noise)

    def change(self, t_removed: Array, t: Array, inverse_root: Array) -> Array:
        """How a row's held-out prediction moves when the other row is removed too."""
        return self.gain * (t_removed + self.c * t) * inverse_root


def _doubles(c: Array, i: _Side, j: _Side) -> Doubles:
    # Masking before the division keeps gradients finite on a block's diagonal.
    pair = Pair.of(jnp.where(i.index == j.index, 0, c), i.noise + j.noise)
    by_output = Pair(*(expand_to(part, i.t) for part in pair))
    on_j = by_output.change(i.t, j.t, expand_to(j.inverse_root, j.t))
    on_i = by_output.change(j.t, i.t, expand_to(i.inverse_root, i.t))
    return Doubles(on_j, on_i, _undetermined_unless(pair.determined))


class SmootherRefits(BlockRefits):
    """A linear smoother's refits. Subclasses hold M's off-diagonal entries in some form."""

    targets: Array
    t: Array
    inverse_root: Array  # 1/√M_ii
    residual_scale: Array  # the full fit's residuals are this times M y: a number, or one for each row
    noise: Array  # relative error of M_ii, in units of the tolerance
    status: Array
    error: Array  # the whole fit's, relative

    changes = True

    def rounding(self) -> Array:
        least = 0 if self.learner.output == "value" else tie_width(self.t.dtype)
        return namespace(self.error).clip(4 * self.error, least, tolerance(self.t.dtype))

    def _coupling(self, i: Array, j: Array) -> Array:
        """`c` for zipped indices."""
        raise NotImplementedError

    def _coupling_block(self, i: Array | Span, j: Array | Span) -> Array:
        raise NotImplementedError

    @property
    def _coupling_flops(self) -> int:
        raise NotImplementedError

    def _scaled(self, values: Array, rows: Array | Span) -> Array:
        return values * expand_to(take(self.inverse_root, rows), values)

    def without_one(self, i: Array) -> Singles:
        held_out = self.targets - self.t * expand_to(self.inverse_root, self.t)
        return Singles(*take((held_out, self.status), i))

    def _side(self, rows: Array | Span) -> _Side:
        return _Side(indices(rows), *take((self.noise, self.t, self.inverse_root), rows))

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        return _doubles(self._coupling(i, j), self._side(i), self._side(j))

    def without_block(self, singles: Singles, i: Array | Span, j: Array | Span) -> Doubles:
        rows, columns = take(self._side(i), np.s_[:, None]), take(self._side(j), None)
        return _doubles(self._coupling_block(i, j), rows, columns)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        t_i, t_k = self.t[i][:, None], self.t[rows][None]
        moved = t_k + expand_to(self._coupling_block(i, rows), t_i) * t_i
        residuals = moved * expand_to((self.residual_scale / self.inverse_root)[rows][None], moved)
        own = expand_to(i[:, None] == rows[None], moved)
        return jnp.where(own, singles.prediction[i][:, None], self.targets[rows][None] - residuals)

    def fitted(self) -> Array:
        return self.targets - self.t * expand_to(self.residual_scale / self.inverse_root, self.t)

    def _factor_on(self, rows: Array, real: Array) -> tuple[Array, Array]:
        """`c` on the `real` ones of `rows`, and the inverse Cholesky factor of `C = I − c`."""
        identity = jnp.eye(len(rows), dtype=self.t.dtype)
        c = jnp.where(real[:, None] & real[None] & (identity == 0), self._coupling_block(rows, rows), 0)
        return c, inverse_cholesky(identity - c)

    def _solve_on(self, rows: Array, real: Array) -> tuple[Array, Array]:
        """`C⁻¹t` and the diagonal of `C⁻¹`."""
        _, inverse = self._factor_on(rows, real)
        return inverse.T @ (inverse @ self.t[rows]), jnp.sum(inverse**2, axis=0)

    def _status_without(self, rows: Array, real: Array, inflation: Array) -> Array:
        """`inflation` is the diagonal of `C⁻¹`."""
        determined = jnp.all(inflation * self.noise[rows] < 1, where=real)
        status = jnp.max(jnp.where(real, self.status[rows], 0)) | _undetermined_unless(determined)
        return status.astype(jnp.int32)

    def _side_to_solve(self, width: int) -> int:
        return width

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        """The fit without some rows is the fit to all, with their targets replaced by their held-out values.

        So at a new point it moves by those rows' weights there, times their held-out residuals.
        """
        if removed.width > WIDEST_CLOSED_FORM or (at is not None and at.shared is None):
            return super().without(removed, at)
        residuals, status = self._residuals_without(removed.rows)
        held_out = self.targets[removed.indices] - residuals
        if at is None:
            return Predicted(held_out, status)
        loadings, features = at.shared
        residuals = jnp.where(expand_to(removed.is_row, residuals), residuals, 0)
        coef = -jnp.einsum("fwp,fw...->f...p", loadings[removed.indices], residuals)
        return Predicted(held_out, status, change=jnp.moveaxis(coef @ features.T, -1, 1))

    def points_from(self, X: PyTree, loadings: Array, features: Array, origin: Numeric = 0.0) -> Points:
        """The answer to `read_points`, if target i has the weight `loadings[i] @ features[p]` at point p.

        `origin` is a value that the fit reproduces, such as a typical target where there is an intercept.
        """
        origin = jnp.broadcast_to(jnp.asarray(origin, self.t.dtype), self.targets.shape[1:])[None]
        coef = jnp.tensordot(loadings, self.targets - origin, (0, 0))
        return Points(X, features @ coef + origin, self.status[0] & IMPRECISE, (loadings, features))

    def _residuals_without(self, removed: Array) -> tuple[Array, Array]:
        """On each set of rows, the residuals of the fit without it, and that fit's status."""
        if removed.shape[1] == 1:
            return self._scaled(self.t[removed], removed), self.status[removed[:, 0]]

        def solve(removed: Array) -> tuple[Array, Array]:
            real = removed < self.n
            rows = removed % self.n
            solved, inflation = self._solve_on(rows, real)
            return self._scaled(solved, rows), self._status_without(rows, real, inflation)

        return jax.vmap(solve)(removed)

    def refit_cost(self, width: int) -> Work:
        if width > WIDEST_CLOSED_FORM:
            return super().refit_cost(width)
        if width == 1:
            flops = self._coupling_flops + 60 * self.t[0].size
            tile = max(1, Device.current().tile_bytes // (4 * flops * self.t.dtype.itemsize))
            return Work(self.n, min(tile, _CPU_PAIR_TILE if Device.current().is_cpu else 2**22), flops)
        side = self._side_to_solve(width)
        held = width * (4 * side + self._coupling_flops) * self.t.dtype.itemsize
        tile = max(1, min(Device.current().tile_bytes // held, 256 if Device.current().is_cpu else 2**16))
        return Work(tile, tile, 2e4 + width * (side * (side + self._coupling_flops) + _ROW_FLOPS))


def _shared_fields(targets: Array, m: Array, e: Array, error: Array, m_error: Array) -> dict[str, Any]:
    """`error` is the whole fit's relative error, and `m_error` the absolute error of `m = diag M`."""
    allowed = tolerance(m.dtype)
    determined = m * allowed > m_error
    m = jnp.where(determined, m, 1)
    status = jnp.where(error < allowed, jnp.where(determined, 0, UNDETERMINED), IMPRECISE)
    return {
        "targets": targets,
        "t": e * expand_to(jax.lax.rsqrt(m), e),
        "inverse_root": jax.lax.rsqrt(m),
        "noise": jax.lax.stop_gradient(m_error / (2 * allowed * m)),
        "status": status.astype(jnp.int32),
        "error": jax.lax.stop_gradient(error).astype(m.dtype),
    }


class FactoredSmoother(SmootherRefits):
    """All refits of penalised least squares whose fitted values are `U Uᵀ y`, for a tall U."""

    U: Array

    @classmethod
    def of(
        cls,
        learner: Learner,
        X: PyTree,
        y: Array,
        U: Array,
        *,
        targets: Array | None = None,
        centred: Array | None = None,
        error: Array | None = None,
        weights: Array | None = None,
    ) -> Refits:
        """`targets` is what was regressed, if not `y`; `centred` is that less its mean, with an intercept.

        `error` is U's relative error, by which refits are flagged; by default, that of rounding alone.
        With `weights`, the fitted values are `U Uᵀ (weights·y)`.
        """
        targets = y if targets is None else targets
        centred = targets if centred is None else centred
        error = jnp.asarray(jnp.finfo(U.dtype).eps * U.shape[1] if error is None else error)
        squares = map_over_chunks(lambda rows: jnp.sum(rows**2, axis=1), U)
        weighted = centred if weights is None else expand_to(weights, centred) * centred
        residuals = centred - U @ (weighted.T @ U).T
        if weights is None:
            fields = _shared_fields(targets, 1 - squares, residuals, error, error)
            scale = jnp.ones((), U.dtype)
        else:
            # M is `W − (W U)(W U)ᵀ`. A row of weight 0 gets one that no other row can feel, so that M still
            # gives its predictions.
            unit = jax.lax.stop_gradient(jnp.mean(weights))
            faint = jax.lax.stop_gradient(jnp.finfo(U.dtype).eps ** 2 / (1 + unit * squares))
            w = jnp.where(weights == 0, faint, weights / unit)
            m = w * (1 - weights * squares)
            fields = _shared_fields(targets, m, expand_to(w, residuals) * residuals, error, error * w)
            scale = 1 / w
            U = (w * jnp.sqrt(unit))[:, None] * U
        # Where `1 − c²` is small, the errors of c add to those of M_ii and M_jj, and a loss squares the sum.
        fields["noise"] *= _PAIR_ERRORS / (1 + 2 * (_PAIR_ERRORS - 1) * fields["noise"])
        return cls(learner, X, y, residual_scale=scale, U=U, **fields)

    def _coupling(self, i: Array, j: Array) -> Array:
        return jnp.sum(self.U[i] * self.U[j], axis=-1) * self.inverse_root[i] * self.inverse_root[j]

    def _coupling_block(self, i: Array | Span, j: Array | Span) -> Array:
        left, row_scale = take((self.U, self.inverse_root), i)
        right, column_scale = take((self.U, self.inverse_root), j)
        return left @ right.T * row_scale[:, None] * column_scale[None]

    def _side_to_solve(self, width: int) -> int:
        return min(width, self.U.shape[1])

    def _solve_on(self, rows: Array, real: Array) -> tuple[Array, Array]:
        if self._side_to_solve(len(rows)) == len(rows):
            return super()._solve_on(rows, real)
        # Woodbury: `(I − V Vᵀ)⁻¹ = I + W Wᵀ`, with `W = V L⁻ᵀ` for `L Lᵀ = I − VᵀV`.
        V = jnp.where(real[:, None], self.U[rows], 0)
        root = 1 / self.inverse_root[rows]
        if self.residual_scale.ndim:
            unweighting = jnp.sqrt(self.residual_scale[rows])
            V, root = V * unweighting[:, None], root * unweighting
        W = V @ inverse_cholesky(jnp.eye(V.shape[1], dtype=V.dtype) - V.T @ V).T
        residuals = self.t[rows] * expand_to(root, self.t)
        solved = (residuals + W @ (W.T @ residuals)) * expand_to(root, self.t)
        return solved, (1 + jnp.sum(W**2, axis=1)) * root**2

    @property
    def _coupling_flops(self) -> int:
        return 2 * self.U.shape[1]


class StoredSmoother(SmootherRefits):
    """All refits of a kernel method from `G = (K + αI)⁻¹`, restricted to centred targets by an intercept."""

    G: Array

    @classmethod
    def of(
        cls,
        learner: Learner,
        X: PyTree,
        y: Array,
        G: Array,
        alpha: Numeric,
        *,
        targets: Array | None = None,
        centred: Array | None = None,
        error: Array | None = None,
    ) -> Refits:
        """The keywords are those of `FactoredSmoother.of`. `error` is inf if G could not be computed.

        For weighted rows, `alpha` is the vector `α/weights`, which takes the place of `αI` in G.
        """
        targets = y if targets is None else targets
        centred = targets if centred is None else centred
        error = jnp.asarray(jnp.finfo(G.dtype).eps * len(G) if error is None else error)
        m = jnp.diag(G)
        fields = _shared_fields(targets, m, G @ centred, error, error * jnp.abs(m))
        return cls(learner, X, y, residual_scale=jnp.asarray(alpha, G.dtype), G=G, **fields)

    def _coupling(self, i: Array, j: Array) -> Array:
        return -self.G[i, j] * self.inverse_root[i] * self.inverse_root[j]

    def _coupling_block(self, i: Array | Span, j: Array | Span) -> Array:
        if isinstance(i, Span) and isinstance(j, Span):
            starts, lengths = (i.start, j.start), (i.length, j.length)
            block = jax.lax.dynamic_slice(self.G, starts, lengths, allow_negative_indices=False)
            return -block * take(self.inverse_root, i)[:, None] * take(self.inverse_root, j)[None]
        return self._coupling(indices(i)[:, None], indices(j)[None, :])

    @property
    def _coupling_flops(self) -> int:
        return 8
