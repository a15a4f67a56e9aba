"""Ridge regression and classification, with exact refits."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points
from jaxstab._contracts.learner import IMPRECISE, Refits
from jaxstab._contracts.smoother import WIDEST_CLOSED_FORM, FactoredSmoother, SmootherRefits, StoredSmoother
from jaxstab._core.hyperparameters import NON_NEGATIVE, is_by_name
from jaxstab._core.numerics import expand_to, linear_scores, namespace, safe_divide, safe_sqrt, stop_gradient
from jaxstab._core.pytree import Array, Numeric, is_concrete
from jaxstab._learners.base import BALANCED, BuiltInLearner, ClassWeighted, class_weight_field
from jaxstab._runtime.compilation import XLA_FAST_COMPILE
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import (
    Shift,
    Whitening,
    inverse_cholesky,
    map_over_chunks,
    shifted,
    sum_over_chunks,
    tolerance,
    whiten,
)

# How far from orthogonal the whitened columns may be, in units of the error that `whiten` would have.
_MOST_DEFECT = 16


class Spectrum(NamedTuple):
    """`AᵀA = vectors·diag(values)·vectorsᵀ`. `norms` are those of A's columns, squared."""

    vectors: Array
    values: Array
    norms: Array


def _condition(spectrum: Spectrum, penalty: Numeric) -> Array:
    """How much whitening magnifies relative errors in A's columns."""
    xp, (vectors, values, norms) = namespace(spectrum, penalty), spectrum
    return xp.sqrt(xp.max((norms + penalty) * (vectors**2 @ (1 / (values + penalty)))))


def _right_vectors(A: Array) -> Array:
    xp = namespace(A)
    return xp.linalg.svd(xp.linalg.qr(A, mode="r"))[2].T


def _gram(A: Array) -> Array:
    return A.T @ A


def _polished(vectors: Array, gram: Array) -> Array:
    """All the tiny Jacobi rotations at once: a badly scaled column magnifies the rounding of its entries."""
    xp = namespace(gram)
    gaps = xp.diag(gram)[None] - xp.diag(gram)[:, None]
    tiny = xp.abs(gram) < np.finfo(gram.dtype).eps ** 0.5 / len(gram) * xp.abs(gaps)
    return vectors + vectors @ xp.where(tiny, gram / gaps, 0)


def spectrum_of(A: Array, offsets: Numeric, least_penalty: Array, dtype: np.dtype) -> tuple[Spectrum, Array]:
    """The spectrum of a tall A, and whether it is as accurate as `whiten` for all penalties from the least.

    That is measured on A itself, and denied wherever `whiten` might drop a column or raise a flag. `offsets`
    were subtracted from A's columns.
    """
    xp, eps = namespace(A, least_penalty), float(np.finfo(dtype).eps)
    norms = xp.sum(A**2, axis=0)
    # With the largest columns first, small singular values keep their digits.
    order = xp.argsort(-norms)
    # Concurrent batches of LAPACK calls can deadlock.
    decompose = _right_vectors if xp is np else jax.custom_batching.sequential_vmap(_right_vectors)
    vectors = decompose(xp.nan_to_num(A[:, order], posinf=0, neginf=0))[xp.argsort(order)]
    vectors = _polished(vectors, _gram(A @ vectors))
    gram = _gram(A @ vectors)
    spectrum = Spectrum(vectors, xp.diag(gram), norms)

    # A larger penalty only shrinks what lies off the diagonal.
    scales = (spectrum.values + least_penalty) ** -0.5
    defect = xp.max(
        xp.linalg.norm(scales[:, None] * (gram - xp.diag(spectrum.values)) * scales[None], axis=0)
    )
    error = eps * (1 + _condition(spectrum, least_penalty))
    with_offsets = eps * _condition(spectrum._replace(norms=norms + len(A) * offsets**2), least_penalty)
    accurate = (defect < _MOST_DEFECT * error) & (_MOST_DEFECT * error < tolerance(dtype))
    accurate &= with_offsets < 0.01
    # Under vmap an unused branch still runs, and its NaN would reach a gradient.
    unit = Spectrum(xp.eye(len(norms)), xp.ones(len(norms)), xp.ones(len(norms)))
    return jax.tree.map(lambda a, b: xp.where(accurate, a, b).astype(dtype), spectrum, unit), accurate


@jax.custom_jvp
def _following(basis: Array, A: Array, penalty: Array) -> Array:
    """`basis`, with the derivatives that keep it whitening: those of singular vectors can be infinite."""
    return basis


@_following.defjvp
@jax.default_matmul_precision("highest")
def _following_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    def whitened(basis: Array, A: Array, penalty: Array) -> Array:
        columns = A @ basis
        return basis @ inverse_cholesky(columns.T @ columns + penalty * (basis.T @ basis)).T

    return jax.jvp(whitened, primals, tangents)


def whiten_by(spectrum: Spectrum, A: Array, penalty: Numeric) -> Whitening:
    """`whiten(A, penalty)`, without a factorisation."""
    fixed = jax.lax.stop_gradient(penalty)
    basis = _following(spectrum.vectors * jax.lax.rsqrt(spectrum.values + fixed)[None], A, penalty)
    error = jnp.finfo(A.dtype).eps * (1 + _condition(spectrum, fixed))
    return Whitening(basis, error, jnp.zeros(len(basis), bool))


class LinearSmoother(BuiltInLearner):
    """A learner whose fit is linear in the targets, and whose model estimates its own rounding `error`."""

    def converged(self, model: Any) -> Array:
        return model.error < tolerance(model.error.dtype)

    def fit_status(self, model: Any) -> Array:
        return jnp.where(super().fit_status(model) == 0, jnp.int32(0), jnp.int32(IMPRECISE))

    def _target_weights(self, X: Array, weights: Array | None, new: Array) -> tuple[Array, Array, Array]:
        """At `new[p]`, target i has the weight `slopes[i] @ features[p] + levels[i]`. Returns those three."""
        raise NotImplementedError


class _Extended(SmootherRefits):
    """Of a `LinearSmoother`. Only a call with new points pays for its targets' weights."""

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        if max(sizes) > WIDEST_CLOSED_FORM:
            return super().read_points(X, sizes)
        learner: Any = self.learner
        rows, weights = learner._read_table(self.X, self.y, self._metadata.get("weights"))
        slopes, features, levels = learner._target_weights(rows, weights, X)
        features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
        origin = jax.lax.stop_gradient(jnp.average(self.targets, 0, weights)) if learner.intercept else 0.0
        return self.points_from(X, jnp.column_stack([slopes, levels]), features, origin)


class Factored(_Extended, FactoredSmoother):
    def point_size(self, width: int) -> int:
        return self.U.shape[1] + 1


class Stored(_Extended, StoredSmoother):
    def point_size(self, width: int) -> int:
        return max(self.X.shape) + 1


class RidgeModel(NamedTuple):
    """Predicts `(x − x_mean) @ coef + y_mean`. `error` estimates the fit's relative rounding error."""

    coef: Array
    x_mean: Array
    y_mean: Array
    error: Array

    @property
    def intercept(self) -> Array:
        return self.y_mean - self.x_mean @ self.coef


def centre(values: Array, weights: Array | None, intercept: bool, mask: bool = True) -> tuple[Array, Array]:
    """The rows less their weighted mean (as they are, without an intercept), and that mean.

    With `mask`, rows of weight 0 become 0.
    """
    kept = 1 if weights is None or not mask else expand_to(weights != 0, values).astype(values.dtype)
    if not intercept:
        return values * kept, jnp.zeros(values.shape[1:], values.dtype)
    # Subtracting one row first is exact for a large offset, and leaves a constant column exactly zero.
    origin = jax.lax.stop_gradient(values[0 if weights is None else jnp.argmax(weights)])
    shifted = values - origin[None]
    total = len(values) if weights is None else jnp.sum(weights)
    mean = (jnp.ones(len(values), values.dtype) if weights is None else weights) @ shifted / total
    return (shifted - mean[None]) * kept, origin + mean


def row_penalties(alpha: Numeric, weights: Array, size: Array) -> Array:
    """`alpha/weights`, the diagonal that a weighted dual problem adds to a matrix with entries up to `size`.

    A weight of 0 gets so much that no other row can feel it, while the inverse still gives its predictions.
    """
    penalties = safe_divide(alpha, weights)
    overwhelming = jax.lax.stop_gradient(size + jnp.max(penalties)) / jnp.finfo(weights.dtype).eps ** 2
    return jnp.where(weights == 0, overwhelming, penalties)


def _dual_solution(X: Array, targets: Array, alpha: Numeric, basis: Array) -> Array:
    """`Xᵀ(K + αI)⁻¹y`, refined twice: a large column's small coefficient is a sum that cancels."""
    directions, whitened = X.T @ basis, basis.T @ targets
    coef = directions @ whitened
    for _ in range(2):
        step = basis.T @ (targets - X @ coef - alpha * (basis @ whitened))
        coef, whitened = coef + directions @ step, whitened + step
    return coef


def _unit_scales(alpha: Array) -> Array:
    """Factors that give every column a penalty of 1, and 0 for a column that has none."""
    return jnp.where(alpha == 0, 0, jax.lax.rsqrt(jnp.where(alpha == 0, 1, alpha)))[None]


class _Freed(NamedTuple):
    """A dual problem with its unpenalised columns let in. `M` turns targets into dual coefficients.

    `slopes` turns them into the coefficients of the `columns`, which are padded with the count of all.
    """

    M: Array
    slopes: Array
    columns: Array
    error: Array

    @staticmethod
    def of(basis: Array, error: Array, X: Array, alpha: Array, dependent_in: Array) -> "_Freed":
        """`basis` whitens the problem without them. Those that are dependent in `dependent_in` stay out."""
        # The zeros may be traced, so there is room for as many as can be independent.
        room = min(X.shape)
        columns = jnp.nonzero(alpha == 0, size=room, fill_value=len(alpha))[0]
        free, seen = (jnp.take(each, columns, axis=1, fill_value=0) for each in (X, dependent_in))
        dependent = whiten(jax.lax.stop_gradient(seen), 0.0).dropped
        # These penalties are 0, but their derivatives are not.
        penalties = jnp.where(dependent, 0, jnp.take(alpha, columns, fill_value=0))
        whitened = basis.T @ jnp.where(dependent[None], 0, free)
        inner = whiten(whitened, penalties)
        directions = whitened @ inner.basis
        fitted = basis @ directions
        rest = basis - fitted @ directions.T
        slopes = fitted @ inner.basis.T

        # What the free columns leave of a row keeps the rounding of the whole. If nothing, it has leverage 1.
        error = jnp.where(jnp.count_nonzero(alpha == 0) > room, jnp.inf, error + inner.error)
        before, after = (jnp.linalg.norm(jax.lax.stop_gradient(each), axis=1) for each in (basis, rest))
        determined = after * tolerance(X.dtype) > error * before
        rest = jnp.where(determined[:, None], rest, 0)
        growth = jnp.max(before / after, where=determined, initial=1)
        return _Freed(rest @ rest.T + (slopes * penalties[None]) @ slopes.T, slopes, columns, error * growth)

    def solution(self, X: Array, targets: Array, alpha: Array) -> Array:
        """`_dual_solution`, for a penalty for each column."""
        directions = safe_divide(X.T @ self.M, alpha[:, None])
        directions = jnp.asarray(directions).at[self.columns].set(self.slopes.T, mode="drop")
        coef, dual = directions @ targets, self.M @ targets
        for _ in range(2):
            misfit = targets - X @ coef - dual
            coef, dual = coef + directions @ misfit, dual + self.M @ misfit
        return coef


class _RidgeBase(LinearSmoother):
    alpha: float | Any = 1.0
    intercept: bool = True

    compiler_options = XLA_FAST_COMPILE

    _constraints: ClassVar = {"alpha": NON_NEGATIVE}
    _by_column = True

    def _targets(self, y: Array, dtype: jnp.dtype) -> Array:
        return jnp.asarray(y, dtype)

    def _require_table(self, X: Array, y: Array) -> None:
        super()._require_table(X, y)
        side = min(X.shape)
        size = 6.0 * side**2 * X.dtype.itemsize
        Device.current().require_room(f"Ridge's {side:,}×{side:,} matrix", size, "Use fewer columns or rows.")

    def _is_dual(self, X: Array) -> bool:
        return X.shape[1] + self.intercept >= X.shape[0]

    def _dual_matrix(self, centred: Array, roots: Array) -> Array:
        """`roots` are those of the weights, by which the rows have been scaled."""
        if not self.intercept:
            return centred.T
        # Centring makes `roots` a null vector; lifting it to a typical eigenvalue changes no fit.
        xp = namespace(centred, roots)
        typical = stop_gradient(
            xp.sqrt(xp.sum(centred**2) / xp.sum(roots**2) / xp.sum(roots > 0, dtype=roots.dtype))
        )
        return xp.concatenate([centred.T, typical * roots[None]])

    def _whiten_dual(
        self, centred: Array, roots: Array, alpha: Numeric, spectrum: Spectrum | None = None
    ) -> tuple[Array, Array]:
        """A basis P with `P Pᵀ = (K + αI)⁻¹` on the centred targets of the rows kept, and its error."""
        A = self._dual_matrix(centred, roots)
        if spectrum is None:
            basis, error, dropped = whiten(A, alpha + (roots == 0).astype(A.dtype))
        else:
            basis, error, dropped = whiten_by(spectrum, A, alpha)
        scales = roots[:, None]
        basis = scales * centre(safe_divide(basis, scales), roots**2, self.intercept)[0]
        return basis, jnp.where(dropped.any(), jnp.inf, error)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> RidgeModel:
        X, weights = self._read_table(X, y, weights)
        X, x_mean = centre(X, weights, self.intercept)
        targets, y_mean = centre(self._targets(y, X.dtype), weights, self.intercept)
        roots: Array = jnp.ones(len(X), X.dtype)
        offsets = x_mean
        if weights is not None:
            roots, offsets = safe_sqrt(weights), x_mean * jnp.sqrt(jnp.mean(weights))
            X, targets = (expand_to(roots, rows) * rows for rows in (X, targets))
        alpha = self._penalty(X)
        if not self._is_dual(X):
            basis, error, _ = whiten(X, alpha, offsets)
            coef = basis @ (basis.T @ (X.T @ targets))
        elif alpha.ndim:
            freed = _Freed.of(*self._whiten_dual(X * _unit_scales(alpha), roots, 1.0), X, alpha, X)
            coef, error = freed.solution(X, targets, alpha), freed.error
        else:
            basis, error = self._whiten_dual(X, roots, alpha)
            coef = _dual_solution(X, targets, alpha, basis)
        return RidgeModel(coef, x_mean, y_mean, error)

    fit_weighted = fit

    def predict(self, model: RidgeModel, x: Array) -> Array:
        if self.output == "margin":
            return linear_scores(x - model.x_mean, model.coef, model.y_mean, self.intercept)
        return (x - model.x_mean) @ model.coef + model.y_mean

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        X, weights = self._read_table(X, y, weights)
        return self._refits(X, y, None) if weights is None else self._weighted_refits(X, y, weights)

    def prepare_grid(self, X: Array, y: Array) -> tuple[Spectrum, Array | None] | None:
        """One spectrum for all penalties, and whether it may be used, if that is not known yet."""
        self._require_table(X, y)
        if is_by_name(self.alpha) or np.ndim(self.alpha) > 1:
            return None
        dtype, xp = X.dtype, namespace(X, self.alpha)
        X, alpha = (np.asarray(X, float), self.alpha) if xp is np else stop_gradient((X, self.alpha))
        with np.errstate(all="ignore"):
            A, offsets = X, 0.0
            if self.intercept:
                A = X - X[:1]
                A, offsets = A - A.mean(axis=0)[None], X.mean(axis=0)
            if self._is_dual(X):
                A, offsets = self._dual_matrix(A, xp.ones(len(X), X.dtype)), 0.0
            spectrum, accurate = spectrum_of(A, offsets, xp.min(alpha), dtype)
        if is_concrete(accurate):
            return (spectrum, None) if accurate else None
        return spectrum, accurate

    def refits_in_grid(self, shared: tuple[Spectrum, Array | None], X: Array, y: Array) -> Refits:
        spectrum, accurate = shared
        X, _ = self._read_table(X, y)
        if accurate is None:
            return self._refits(X, y, spectrum)
        return jax.lax.cond(accurate, lambda: self._refits(X, y, spectrum), lambda: self._refits(X, y, None))

    def _target_weights(self, X: Array, weights: Array | None, new: Array) -> tuple[Array, Array, Array]:
        n = len(X)
        if self._is_dual(X):
            model = Ridge(self.alpha, self.intercept).fit(X, jnp.eye(n, dtype=X.dtype), weights)
            return model.coef.T, new - model.x_mean[None], model.y_mean
        centred, x_mean = centre(X, weights, self.intercept)
        weights = jnp.ones(n, X.dtype) if weights is None else weights
        basis = self._whiten_weighted(centred, x_mean, weights).basis
        levels = float(self.intercept) * weights / jnp.sum(weights)
        return weights[:, None] * (centred @ basis), (new - x_mean[None]) @ basis, levels

    def _refits(self, X: Array, y: Array, spectrum: Spectrum | None) -> Refits:
        n = len(X)
        alpha = self._penalty(X)
        if self._is_dual(X) and alpha.ndim:
            return self._weighted_refits(X, y, jnp.ones(n, X.dtype))
        regressed = self._regressed(y, None, X.dtype)
        if self._is_dual(X):
            centred, _ = centre(X, None, self.intercept)
            basis, error = self._whiten_dual(centred, jnp.ones(n, X.dtype), alpha, spectrum)
            return Stored.of(self, X, y, basis @ basis.T, alpha, error=error, **regressed)
        shift: Shift = ()
        if self.intercept:
            # `centre`, without its copy of X.
            origin = jax.lax.stop_gradient(X[0])
            shift = origin, sum_over_chunks(lambda rows: jnp.sum(rows - origin[None], axis=0), X) / n
        if spectrum is None:
            basis, error, _ = whiten(X, alpha, shift=shift)
        else:
            basis, error, _ = whiten_by(spectrum, shifted(X, shift), alpha)
        U = map_over_chunks(lambda rows: self._with_constant(shifted(rows, shift) @ basis, n**-0.5), X)
        return Factored.of(self, X, y, U, error=error, **regressed)

    def _weighted_refits(self, X: Array, y: Array, weights: Array) -> Refits:
        # Rows of weight 0 are predicted on too, so they are shifted as the others are.
        centred, x_mean = centre(X, weights, self.intercept, mask=False)
        regressed = self._regressed(y, weights, X.dtype)
        if self._is_dual(X):
            alpha = self._penalty(X)
            scaled, common = (centred * _unit_scales(alpha), 1.0) if alpha.ndim else (centred, alpha)
            A = self._dual_matrix(scaled, jnp.ones(len(X), X.dtype))
            penalties = row_penalties(common, weights, jnp.max(jnp.sum(A**2, axis=0)))
            basis, error, dropped = whiten(A, penalties)
            if self.intercept:
                constant = jnp.sum(basis, axis=0)
                basis -= (basis @ constant)[:, None] * (constant / jnp.sum(constant**2))[None]
            error = jnp.where(dropped.any(), jnp.inf, error)
            if not alpha.ndim:
                return Stored.of(self, X, y, basis @ basis.T, penalties, error=error, **regressed)
            freed = _Freed.of(basis, error, centred, alpha, safe_sqrt(weights)[:, None] * centred)
            return Stored.of(self, X, y, freed.M, penalties, error=freed.error, **regressed)
        basis, error, _ = self._whiten_weighted(centred, x_mean, weights)
        U = self._with_constant(centred @ basis, jnp.sum(weights) ** -0.5)
        return Factored.of(self, X, y, U, error=error, weights=weights, **regressed)

    def _regressed(self, y: Array, weights: Array | None, dtype: Any) -> dict[str, Array]:
        targets = self._targets(y, dtype)
        return {"targets": targets, "centred": centre(targets, weights, self.intercept, mask=False)[0]}

    def _whiten_weighted(self, centred: Array, x_mean: Array, weights: Array) -> Whitening:
        offsets = x_mean * jnp.sqrt(jnp.mean(weights))
        return whiten(safe_sqrt(weights)[:, None] * centred, self._penalty(centred), offsets)

    def _with_constant(self, columns: Array, value: Numeric) -> Array:
        return jnp.pad(columns, ((0, 0), (0, int(self.intercept))), constant_values=value)


class Ridge(_RidgeBase):
    """Minimises `Σ‖y − xᵀw − b‖² + alpha·‖w‖²`, with the intercept b unpenalised. `y` may have columns.

    `alpha=0` is least squares, of least norm where there are more columns than rows. `alpha` may list a
    penalty for each column, or map names to penalties, as in `{"age": 0, ...: 10}`.

    >>> js.fit(js.Ridge(0.0), [0, 1, 2], [1, 3, 5]).predict([3]).round(6)
    array([7.])
    """


class RidgeClassifier(ClassWeighted, _RidgeBase):
    """Ridge on targets of ±1: one margin for two classes, or else one for each class against the rest.

    `class_weight` is as for `Logistic`. "balanced" changes every weight in every refit, so refits are real.
    """

    class_weight: Any = class_weight_field()

    output = "margin"

    @property
    def refits_are_fits(self) -> bool:
        return self.class_weight == BALANCED or super().refits_are_fits

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        return Refits(self, X, y) if self.class_weight == BALANCED else super().refits(X, y, weights)

    def prepare_grid(self, X: Array, y: Array) -> tuple[Spectrum, Array | None] | None:
        return super().prepare_grid(X, y) if self.class_weight is None else None

    def _targets(self, y: Array, dtype: jnp.dtype) -> Array:
        signs = 2 * self._one_hot(y, dtype) - 1
        return signs[..., 1] if signs.shape[-1] == 2 else signs
