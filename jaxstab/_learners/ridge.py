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
    xp = namespace(spectrum, penalty)
    vectors, values, norms = spectrum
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
    xp = namespace(A, least_penalty)
    eps = float(np.finfo(dtype).eps)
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
    off_diagonal = scales[:, None] * (gram - xp.diag(spectrum.values)) * scales[None]
    defect = xp.max(xp.linalg.norm(off_diagonal, axis=0))
    error = eps * (1 + _condition(spectrum, least_penalty))
    with_offsets = eps * _condition(spectrum._replace(norms=norms + len(A) * offsets**2), least_penalty)
    accurate = (defect < _MOST_DEFECT * error) & (_MOST_DEFECT * error < tolerance(dtype))
    accurate &= with_offsets < 0.01
    # Under vmap an unused branch still runs, and its NaN would reach a gradient.
    unit = Spectrum(xp.eye(len(norms)), xp.ones(len(norms)), xp.ones(len(norms)))
    return jax.tree.map(lambda a, b: xp.where(accurate, a, b).astype(dtype), spectrum, unit), accurate


@jax.custom_jvp
def _as_whitening(basis: Array, A: Array, penalty: Array) -> Array:
    """`basis`, with the derivatives that keep it whitening: those of singular vectors can be infinite."""
    return basis


@_as_whitening.defjvp
@jax.default_matmul_precision("highest")
def _whitening_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    def whitened(basis: Array, A: Array, penalty: Array) -> Array:
        columns = A @ basis
        return basis @ inverse_cholesky(columns.T @ columns + penalty * (basis.T @ basis)).T

    return jax.jvp(whitened, primals, tangents)


def whiten_by(spectrum: Spectrum, A: Array, penalty: Numeric) -> Whitening:
    """`whiten(A, penalty)`, without a factorisation."""
    fixed = jax.lax.stop_gradient(penalty)
    basis = _as_whitening(spectrum.vectors * jax.lax.rsqrt(spectrum.values + fixed)[None], A, penalty)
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
    """A `LinearSmoother`'s refits. Only a call with new points pays for its targets' weights."""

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


def row_penalties(alpha: Numeric, weights: Array | None, diagonal: Array) -> Numeric:
    """`alpha/weights`, which a dual problem adds to the kernel matrix's `diagonal`.

    A weight of 0 gets so much that no other row can feel it, while the inverse still gives its predictions.
    """
    if weights is None:
        return alpha
    penalties = safe_divide(alpha, weights)
    largest = jax.lax.stop_gradient(jnp.max(diagonal) + jnp.max(penalties))
    overwhelming = largest / jnp.finfo(weights.dtype).eps ** 2
    return jnp.where(weights == 0, overwhelming, penalties)


class _Dual(NamedTuple):
    """A solved dual problem, whose matrix is `K + diag(penalties)`.

    `left @ right.T` turns targets into dual coefficients, and `directions @ right.T` into the columns' own.
    """

    left: Array
    right: Array
    directions: Array
    penalties: Numeric
    error: Array

    def coefficients(self, X: Array, targets: Array) -> Array:
        """The solution, refined twice: a large column's small coefficient is a sum that cancels."""
        whitened = self.right.T @ targets
        coef = self.directions @ whitened
        penalties = expand_to(jnp.asarray(self.penalties), targets)
        for _ in range(2):
            step = self.right.T @ (targets - X @ coef - penalties * (self.left @ whitened))
            coef += self.directions @ step
            whitened += step
        return coef

    def with_free_columns(self, X: Array, alpha: Array, weights: Array | None) -> "_Dual":
        """The problem with its unpenalised columns let in, but for those that depend on the others."""
        basis = self.left
        # The zeros may be traced, so there is room for as many as can be independent.
        room = min(X.shape)
        columns = jnp.nonzero(alpha == 0, size=room, fill_value=len(alpha))[0]
        free = jnp.take(X, columns, axis=1, fill_value=0)
        dependent = whiten(jax.lax.stop_gradient(_times_roots(free, weights)), 0.0).dropped
        # These penalties are 0, but their derivatives are not.
        zeros = jnp.where(dependent, 0, jnp.take(alpha, columns, fill_value=0))
        whitened = basis.T @ jnp.where(dependent[None], 0, free)
        inner = whiten(whitened, zeros)
        span = whitened @ inner.basis
        fitted = basis @ span
        rest = basis - fitted @ span.T
        slopes = fitted @ inner.basis.T

        # What the free columns leave of a row keeps the rounding of the whole. If nothing, it has leverage 1.
        error = jnp.where(jnp.count_nonzero(alpha == 0) > room, jnp.inf, self.error + inner.error)
        before, after = (jnp.linalg.norm(jax.lax.stop_gradient(each), axis=1) for each in (basis, rest))
        determined = after * tolerance(X.dtype) > error * before
        rest = jnp.where(determined[:, None], rest, 0)
        error *= jnp.max(before / after, where=determined, initial=1)

        left = jnp.hstack([rest, slopes * zeros[None]])
        directions = jnp.asarray(safe_divide(X.T @ left, alpha[:, None]))
        of_slopes = jnp.eye(room, left.shape[1], len(rest), X.dtype)
        directions = directions.at[columns].set(of_slopes, mode="drop")
        return _Dual(left, jnp.hstack([rest, slopes]), directions, self.penalties, error)


def _times_roots(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else expand_to(safe_sqrt(weights), rows) * rows


class _RidgeBase(LinearSmoother):
    alpha: float | Any = 1.0
    intercept: bool = True

    compiler_options = XLA_FAST_COMPILE

    _constraints: ClassVar = {"alpha": NON_NEGATIVE}
    _by_column = True

    def _require_table(self, X: Array, y: Array) -> None:
        super()._require_table(X, y)
        side = min(X.shape)
        size = 6.0 * side**2 * X.dtype.itemsize
        Device.current().require_room(f"Ridge's {side:,}×{side:,} matrix", size, "Use fewer columns or rows.")

    def _is_dual(self, X: Array) -> bool:
        return X.shape[1] + self.intercept >= X.shape[0]

    def _dual_matrix(self, centred: Array) -> Array:
        """A, such that `AᵀA` serves as the kernel matrix K."""
        if not self.intercept:
            return centred.T
        # Centring leaves K singular. A constant of an eigenvalue's size mends that, and changes no fit.
        xp = namespace(centred)
        n = len(centred)
        typical = stop_gradient(xp.sqrt(xp.sum(centred**2)) / n)
        return xp.concatenate([centred.T, xp.broadcast_to(typical, (1, n))])

    def _dual(self, centred: Array, weights: Array | None, spectrum: Spectrum | None = None) -> _Dual:
        alpha = self._penalty(centred)
        scaled: Array = centred
        penalties: Numeric = alpha
        if alpha.ndim:
            # Scaled, every column has a penalty of 1. Those without one are 0 for now.
            scaled = centred * jnp.where(alpha == 0, 0, jax.lax.rsqrt(jnp.where(alpha == 0, 1, alpha)))[None]
            penalties = 1.0
        A = self._dual_matrix(scaled)
        penalties = row_penalties(penalties, weights, jnp.sum(A**2, axis=0))
        basis, error, dropped = whiten(A, penalties) if spectrum is None else whiten_by(spectrum, A, alpha)
        if self.intercept:
            constant = jnp.sum(basis, axis=0)
            basis -= (basis @ constant)[:, None] * (constant / jnp.sum(constant**2))[None]
        dual = _Dual(basis, basis, centred.T @ basis, penalties, jnp.where(dropped.any(), jnp.inf, error))
        return dual.with_free_columns(centred, alpha, weights) if alpha.ndim else dual

    def _primal(self, centred: Array, x_mean: Array, weights: Array | None) -> Whitening:
        offsets = x_mean if weights is None else x_mean * jnp.sqrt(jnp.mean(weights))
        return whiten(_times_roots(centred, weights), self._penalty(centred), offsets)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> RidgeModel:
        X, weights = self._read_table(X, y, weights)
        X, x_mean = centre(X, weights, self.intercept)
        targets, y_mean = centre(self._targets(y, X.dtype), weights, self.intercept)
        if self._is_dual(X):
            dual = self._dual(X, weights)
            return RidgeModel(dual.coefficients(X, targets), x_mean, y_mean, dual.error)
        basis, error, _ = self._primal(X, x_mean, weights)
        products = _times_roots(X, weights).T @ _times_roots(targets, weights)
        return RidgeModel(basis @ (basis.T @ products), x_mean, y_mean, error)

    fit_weighted = fit

    def predict(self, model: RidgeModel, x: Array) -> Array:
        if self.output == "margin":
            return linear_scores(x - model.x_mean, model.coef, model.y_mean, self.intercept)
        return (x - model.x_mean) @ model.coef + model.y_mean

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        return self._refits(X, y, weights=weights)

    def prepare_grid(self, X: Array, y: Array) -> tuple[Spectrum, Array | None] | None:
        """One spectrum for all penalties, and whether it may be used, if that is not known yet."""
        self._require_table(X, y)
        if is_by_name(self.alpha) or np.ndim(self.alpha) > 1:
            return None
        dtype = X.dtype
        xp = namespace(X, self.alpha)
        X, alpha = (np.asarray(X, float), self.alpha) if xp is np else stop_gradient((X, self.alpha))
        with np.errstate(all="ignore"):
            A, offsets = X, 0.0
            if self.intercept:
                A = X - X[:1]
                A = A - A.mean(axis=0)[None]
                offsets = X.mean(axis=0)
            if self._is_dual(X):
                A, offsets = self._dual_matrix(A), 0.0
            spectrum, accurate = spectrum_of(A, offsets, xp.min(alpha), dtype)
        if is_concrete(accurate):
            return (spectrum, None) if accurate else None
        return spectrum, accurate

    def refits_in_grid(self, shared: tuple[Spectrum, Array | None], X: Array, y: Array) -> Refits:
        spectrum, accurate = shared
        if accurate is None:
            return self._refits(X, y, spectrum)
        return jax.lax.cond(accurate, lambda: self._refits(X, y, spectrum), lambda: self._refits(X, y))

    def _target_weights(self, X: Array, weights: Array | None, new: Array) -> tuple[Array, Array, Array]:
        n = len(X)
        if self._is_dual(X):
            model = Ridge(self.alpha, self.intercept).fit(X, jnp.eye(n, dtype=X.dtype), weights)
            return model.coef.T, new - model.x_mean[None], model.y_mean
        centred, x_mean = centre(X, weights, self.intercept)
        basis = self._primal(centred, x_mean, weights).basis
        weights = jnp.ones(n, X.dtype) if weights is None else weights
        levels = weights / jnp.sum(weights) if self.intercept else jnp.zeros_like(weights)
        return weights[:, None] * (centred @ basis), (new - x_mean[None]) @ basis, levels

    def _refits(
        self, X: Array, y: Array, spectrum: Spectrum | None = None, weights: Array | None = None
    ) -> Refits:
        X, weights = self._read_table(X, y, weights)
        targets = self._targets(y, X.dtype)
        # Rows of weight 0 are predicted on too, so they are shifted as the others are.
        regressed = {"targets": targets, "centred": centre(targets, weights, self.intercept, mask=False)[0]}
        centred, x_mean = centre(X, weights, self.intercept, mask=False)
        if self._is_dual(X):
            left, right, _, penalties, error = self._dual(centred, weights, spectrum)
            return Stored.of(self, X, y, left @ right.T, penalties, error=error, **regressed)
        if weights is None:
            U, error = self._factor_in_chunks(X, spectrum)
        else:
            basis, error, _ = self._primal(centred, x_mean, weights)
            U = self._with_constant(centred @ basis, jnp.sum(weights) ** -0.5)
        return Factored.of(self, X, y, U, error=error, weights=weights, **regressed)

    def _factor_in_chunks(self, X: Array, spectrum: Spectrum | None) -> tuple[Array, Array]:
        """The hat matrix's factor U and its error, without a centred copy of X."""
        n = len(X)
        alpha = self._penalty(X)
        shift: Shift = ()
        if self.intercept:
            origin = jax.lax.stop_gradient(X[0])
            shift = origin, sum_over_chunks(lambda rows: jnp.sum(rows - origin[None], axis=0), X) / n
        if spectrum is None:
            basis, error, _ = whiten(X, alpha, shift=shift)
        else:
            basis, error, _ = whiten_by(spectrum, shifted(X, shift), alpha)
        U = map_over_chunks(lambda rows: self._with_constant(shifted(rows, shift) @ basis, n**-0.5), X)
        return U, error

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

    def _targets(self, y: Array, dtype: Any) -> Array:
        signs = 2 * self._one_hot(y, dtype) - 1
        return signs[..., 1] if signs.shape[-1] == 2 else signs
