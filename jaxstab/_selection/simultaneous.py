"""Statements that hold for all candidates at once, from the joint normal law of their estimates' errors."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import (
    ceil_div,
    namespace,
    normal_quantile,
    safe_divide,
    safe_sqrt,
    sample_size,
    stop_gradient,
    student_quantile,
)
from jaxstab._core.pytree import Array, Numeric, is_tracing, take
from jaxstab._engine.stack import for_each
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import fold_terms
from jaxstab._runtime.compilation import cached_jit
from jaxstab.metrics._means import Linear, Metric
from jaxstab.metrics._moments import JointMoments

_DRAWS = 8192
_ROWS_AT_ONCE = 32
_SPACED_RIVALS = 32
# The share of δ spent on what anchors leave unexplained.
_REMAINDER_SHARE = 1e-3


class Errors(NamedTuple):
    """The estimates' errors, of covariance `rows @ rows.T` plus the positive part of `cross`."""

    rows: Array
    cross: Array

    @classmethod
    def of(cls, losses: Array, influence: Array, cross: Array, folds: int | None) -> "Errors":
        """From a line of losses and one of influences for each candidate, and the mean `D_ij·D′_ji`."""
        xp = namespace(losses)
        n = losses.shape[1]
        centred = losses - xp.mean(losses, axis=1, keepdims=True)
        shifts = influence / n**0.5
        if folds is not None:
            shifts = fold_terms(influence)
            slopes = xp.mean(influence, axis=1)
            cross = cross - slopes[:, None] * slopes[None]
        return cls(xp.concatenate([centred / (n * (n - 1.0)) ** 0.5, shifts], axis=1), (cross + cross.T) / 2)

    @classmethod
    def of_those(cls, ok: Array, s: Stability, cross: Array) -> "Errors":
        """Candidates that are not `ok` have no errors."""
        s, cross = stop_gradient((s, cross))
        xp = namespace(s, cross)
        terms, influence = (xp.where(ok[:, None], each, 0) for each in (s._terms, s.influence))
        return cls.of(terms, influence, xp.where(ok[:, None] & ok[None], cross, 0), s.pairs.folds)

    def less_first(self) -> "Errors":
        """The errors of each other candidate's difference from the first."""
        cross = self.cross[1:] - self.cross[:1]
        return Errors(self.rows[1:] - self.rows[:1], cross[:, 1:] - cross[:, :1])


def pairs_in_sample(s: Stability) -> Numeric:
    sets = s.pairs.folds or sample_size(s.n, take(s.weights, 0))  # candidates share their weights
    return sets * (sets - 1) / 2


def _linearised(learner: Array, metric: Metric, joint: JointMoments) -> tuple[Linear, Stability]:
    own = joint.member(learner)
    linear = metric._linear(own)
    s = own.along(linear.direction)
    return linear._replace(unseen=namespace(s).asarray(linear.unseen, s.losses.dtype)), s


def metric_errors(metric: Metric, joint: JointMoments) -> tuple[Linear, Stability, Errors]:
    """Each learner's linear form of the metric and its stability, and the errors of all."""
    xp = namespace(joint)
    learners = np.arange(len(joint.defined), dtype=np.int32)
    linear, s = for_each(_linearised, (learners,), metric, joint)
    cross = joint.sums.cross.reshape(linear.direction.shape * 2)
    # A failed learner's NaN stays in its own row and column.
    cross = xp.einsum("ak,akbl,bl->ab", linear.direction, cross, linear.direction) / pairs_in_sample(s)
    return linear, s, Errors.of_those(s.ok & ~xp.isnan(linear.estimate), s, cross + xp.diag(linear.unseen))


def _root(matrix: Array) -> Array:
    """A square root of the positive part of a symmetric matrix."""
    values, vectors = namespace(matrix).linalg.eigh(matrix)
    # The symmetric root does not depend on the eigenvectors' signs, so neither do the draws.
    return (vectors * safe_sqrt(values)[None]) @ vectors.T


@cached_jit.static("count", "dtype")
def _draw_normals(*, count: int, dtype: np.dtype) -> Array:
    return jax.random.normal(jax.random.key(0), (count, _DRAWS), dtype)


@functools.lru_cache(maxsize=2)
def _kept_normals(count: int, dtype: np.dtype) -> Array:
    return np.asarray(_draw_normals(count=count, dtype=dtype))


def _normals(count: int, dtype: np.dtype) -> Array:
    """The same draws in every call."""
    return _draw_normals(count=count, dtype=dtype) if is_tracing() else _kept_normals(count, dtype)


def _tail_beyond(maxima: Array, delta: Array) -> Array:
    """The normal tail probability beyond the 1−δ quantile of `maxima`; 0 if the draws cannot resolve δ."""
    xp = namespace(maxima, delta)
    level = xp.quantile(maxima, 1 - delta)
    tail = level.dtype.type(math.erfc(level / 2**0.5) / 2) if xp is np else jax.scipy.special.ndtr(-level)
    return xp.where(delta * _DRAWS < 20, 0, xp.nan_to_num(tail))


def _gap_errors(variances: Array, covariance: Array, rivals: Array, dtype: np.dtype) -> Array:
    """The standard error of each candidate's difference from each rival."""
    rounding = 16 * np.finfo(dtype).eps
    return safe_sqrt((1 + rounding) * (variances[:, None] + variances[rivals][None]) - 2 * covariance)


def _contenders(
    gaps: Array,
    gap_errors: Array,
    usable: Array,
    most_rivals: int,
    leads: Callable[[int | np.integer], Array],
    n: Numeric,
    delta: Array,
) -> Array:
    """Hsu's multiple comparison with the best. Arrays have a row for a candidate and a column for a rival.

    A candidate stays unless a rival beats it by more standard errors of their difference than the largest
    such lead would reach if all were equal. `leads(k)` draws those of candidate k's rivals.
    """
    xp = namespace(gaps, gap_errors, delta)
    least = delta / max(most_rivals, 1)

    def stays_at(tail: Array, k: Any) -> Array:
        critical = student_quantile(xp.minimum(2 * tail, 0.999), xp.asarray(n - 1, gaps.dtype))
        return ~xp.any(usable[k] & (gaps[k] > critical * gap_errors[k]), axis=-1)

    def stays(k: int | np.integer) -> Array:
        maxima = xp.max(leads(k), axis=0, where=usable[k][:, None], initial=-np.inf)
        return stays_at(xp.clip(_tail_beyond(maxima, delta), least, delta), k)

    if xp is jnp:
        return jax.lax.map(stays, jnp.arange(len(gaps)))
    # Most verdicts are the same at both ends of the tail's range, and need no draws.
    verdicts = stays_at(delta, ...)
    for k in np.flatnonzero(verdicts != stays_at(least, ...)):
        verdicts[k] = stays(k)
    return verdicts


def _drawn(errors: Errors) -> tuple[Array, Array]:
    """The errors' covariance, and draws of them in units of their standard deviations."""
    xp = namespace(errors)
    root = _root(errors.cross)
    covariance = errors.rows @ errors.rows.T + root @ root
    scales = safe_sqrt(xp.diag(covariance))
    own = xp.eye(len(root), dtype=bool)
    # An error of variance 0 is taken to be independent.
    correlation = xp.where(own, 1, safe_divide(covariance, scales[:, None] * scales[None]))
    return covariance, _root(correlation) @ _normals(len(root), scales.dtype)


def _delta_of_each(standardised: Array, delta: Array) -> Array:
    xp = namespace(standardised, delta)
    tail = _tail_beyond(xp.max(xp.abs(standardised), axis=0), delta)
    return xp.clip(2 * tail, delta / len(standardised), delta)


def shared_delta(errors: Errors, delta: Array) -> Array:
    """The δ at which to run each interval so that all hold at once."""
    return _delta_of_each(_drawn(errors)[1], delta)


def simultaneous(
    estimates: Array, errors: Errors, n: Numeric, delta: Array, order: Array
) -> tuple[Array, Array]:
    """`shared_delta`, and which of the candidates, taken in this `order`, cannot be told from the best."""
    estimates, n = stop_gradient((estimates[order], n))
    errors = Errors(errors.rows[order], errors.cross[order][:, order])
    xp = namespace(estimates, errors, delta)
    count = len(estimates)
    covariance, standardised = _drawn(errors)
    scales = safe_sqrt(xp.diag(covariance))
    draws = scales[:, None] * standardised
    gap_errors = _gap_errors(scales**2, covariance, xp.arange(count), scales.dtype)
    return _delta_of_each(standardised, delta), _contenders(
        estimates[:, None] - estimates[None],
        gap_errors,
        xp.isfinite(estimates)[None] & ~xp.eye(count, dtype=bool),
        count - 1,
        lambda k: (draws[k][None] - draws) * safe_divide(1, gap_errors[k])[:, None],
        n,
        delta,
    )


def _anchored_factor(errors: Errors, anchors: Array, weights: Array, remainder: Array) -> tuple[Array, Array]:
    """F such that the errors are `F z` plus a rest, and a bound on the standard deviation of each rest."""
    rows = errors.rows.astype(float)
    rest = np.sqrt(np.sum((rows - weights @ rows[anchors]) ** 2, axis=1) + remainder)
    # In orthonormal coordinates, the positive part is that of the matrix of all candidates.
    triangle = np.linalg.qr(weights).R
    root = np.linalg.solve(triangle, _root(triangle @ errors.cross @ triangle.T))
    return weights @ np.linalg.qr(np.hstack([rows[anchors], root]).T).R.T, rest


def simultaneous_through_anchors(
    estimates: Array,
    errors: Errors,
    anchors: Array,
    weights: Array,
    remainder: Array,
    n: Numeric,
    delta: Array,
) -> tuple[Array, Array]:
    """`simultaneous` in time linear in the number of candidates, for concrete inputs.

    `errors.cross` covers only the `anchors`. Each error is `weights` times theirs plus a rest, to whose
    variance the pairs add at most `remainder`. All rests get a Bonferroni allowance, so poor weights cost
    width and never coverage. Hsu's comparison holds for any fixed set of rivals; the anchors among them are
    estimated from the sample, as the covariance is.
    """
    count, dtype = len(estimates), estimates.dtype
    ok = np.isfinite(estimates)
    factor, rest = _anchored_factor(errors, anchors, weights.astype(float), remainder)
    allowance = rest * normal_quantile(_REMAINDER_SHARE * delta / (2 * count))
    level = (1 - _REMAINDER_SHARE) * delta
    variances = np.sum(factor**2, axis=1)
    # A count rounded up compiles less often. Rows are normalised before they meet these in float32.
    normals = _normals(ceil_div(len(anchors), 32) * 32, np.dtype(np.float32))[: len(anchors)]

    scales = np.sqrt(variances) - rest
    tail: Numeric = 0.0
    if ok.any() and np.all(scales[ok] > 0):
        scaled = (np.c_[factor, allowance][ok] / scales[ok, None]).astype(np.float32)
        parts = np.array_split(scaled, ceil_div(len(scaled), _ROWS_AT_ONCE))
        maxima = (np.max(np.abs(part[:, :-1] @ normals) + part[:, -1:], axis=0) for part in parts)
        tail = _tail_beyond(functools.reduce(np.maximum, maxima), level)

    rivals = np.union1d(anchors, np.linspace(0, count - 1, _SPACED_RIVALS).astype(int))
    gap_errors = _gap_errors(variances, factor @ factor[rivals].T, rivals, dtype)

    def leads(k: int | np.integer) -> Array:
        return safe_divide(factor[k] - factor[rivals], gap_errors[k][:, None]).astype(np.float32) @ normals

    gaps = (estimates - allowance)[:, None] - (estimates + allowance)[rivals]
    usable = ok[rivals] & (np.arange(count)[:, None] != rivals)
    each_delta = np.clip(2 * tail, delta / count, delta).astype(dtype)
    return each_delta, _contenders(gaps, gap_errors, usable, len(rivals), leads, n, level)
