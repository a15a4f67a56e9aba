"""Metrics of predicted probabilities: calibration, and net benefit (Vickers and Elkin, 2006)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Numeric, evolve, field, not_none
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import _reach, standard_error
from jaxstab.metrics._means import Limits, Linear, Metric, ScoreMetric
from jaxstab.metrics._moments import JointMoments, quantile
from jaxstab.metrics._ranking import rarer_side
from jaxstab.metrics._scoring import Decoder
from jaxstab.metrics._table import ScoreStatistic, ScoreTable, Terms

CERTAIN = Kind(
    "infinite-logit",
    "A held-out probability is 0 or 1 in {rows}, so its log-odds are infinite and calibration is undefined",
    "Use the Brier score or js.plot.calibration, or a learner whose probabilities stay between 0 and 1.",
)
# For the default metrics, which must not fail a learner that counts votes.
CERTAIN_ADVICE = dataclasses.replace(CERTAIN, fails=False)
NO_FIT = Kind(
    "undefined",
    "The held-out scores separate the classes, or are all equal, so this calibration figure has no estimate",
    "It needs more rows.",
    fails=False,
)
_NEWTON_STEPS, _LONGEST_STEP = 40, 4.0


def _balance_bias(table: ScoreTable, moved: Array) -> Array:
    """For each class, how much more a row's log-odds move when a row of its own class is removed."""
    band = not_none(table.band)
    outcomes = table.outcomes[:, 0]
    rows, shares = table.kept()

    def bias(is_class: Array) -> Array:
        def mean(removed: Array) -> Array:
            removals = table.units.total(removed)[band.order][band.neighbours()]
            weight = (shares * is_class[rows])[:, None] * removals[..., None]
            return safe_divide(jnp.sum(weight * moved), jnp.sum(weight))

        return mean(is_class) - mean(jnp.ones_like(is_class))

    return jnp.where(outcomes == 1, bias(outcomes), bias(1 - outcomes))


def _logistic_fit(design: Array, offset: Numeric, outcomes: Array, share: Array) -> tuple[Array, ...]:
    """The coefficients, the inverse of the information, and whether Newton's method converged."""

    def newton(coefficients: Array) -> tuple[Array, Array]:
        fitted = jax.nn.sigmoid(offset + design @ coefficients)
        h = (design.T * (share * fitted * (1 - fitted))[None]) @ design
        if len(h) == 1:
            inverse = safe_divide(1, h)
        else:
            adjugate = jnp.trace(h) * jnp.eye(2, dtype=h.dtype) - h
            inverse = safe_divide(adjugate, h[0, 0] * h[1, 1] - h[0, 1] ** 2)
        return inverse @ (design.T @ (share * (outcomes - fitted))), inverse

    def advance(step: Array, coefficients: Array) -> Array:
        move = newton(coefficients)[0]
        # The limit shrinks, so that steps across a flat stretch cannot cycle.
        longest = _LONGEST_STEP * 0.95 ** jnp.asarray(step, move.dtype) + jnp.abs(coefficients[1:]).sum()
        return coefficients + move / jnp.maximum(1, jnp.max(jnp.abs(move)) / longest)

    start = jnp.zeros(design.shape[1], design.dtype)
    coefficients = jax.lax.fori_loop(0, _NEWTON_STEPS, advance, start)
    move, inverse = newton(coefficients)
    settled = jnp.max(jnp.abs(move)) < 1e-3 * (1 + jnp.max(jnp.abs(coefficients)))
    return coefficients, inverse, settled & (inverse[-1, -1] > 0)


def _log_odds(decoder: Decoder, scores: Array) -> tuple[Array, Array]:
    """The scores as log-odds, and where those are infinite, and so were put to 0."""
    if decoder.output != "probabilities":
        return scores, jnp.zeros(scores.shape, bool)
    at_end = (scores <= 0) | (scores >= 1)
    return jax.scipy.special.logit(jnp.where(at_end, 0.5, scores)), at_end


class Calibration(ScoreMetric):
    """A logistic regression of y on the held-out log-odds, whose influence function is treated as a loss."""

    _is_asked_for: bool = field(default=True, init=False, repr=False)

    _reads = "probabilities"
    higher_is_better = None

    def _terms(self, table: ScoreTable) -> Terms:
        units, rows = table.units, table.kept()[0]
        outcomes = table.outcomes[:, 0]
        slope = isinstance(self, CalibrationSlope)
        logits, at_end = _log_odds(table.decoder, table.scores[:, 0])
        after, later = _log_odds(table.decoder, table.after[..., 0])
        at_end = jnp.asarray(at_end, after.dtype).at[rows].add(later.any(axis=1).astype(after.dtype))
        certain = units.total(at_end) > 0
        moved = after - logits[rows][:, None]
        if slope and table.band is not None:
            logits = logits - _balance_bias(table, moved)

        share = units.share / jnp.sum(units.share)
        sides = [(outcomes == side) & (share > 0) for side in (0, 1)]
        defined = sides[0].any() & sides[1].any()
        centre: Numeric = 0.0
        unit: Numeric = 1.0
        if slope:
            lows = [jnp.min(logits, where=side, initial=jnp.inf) for side in sides]
            highs = [jnp.max(logits, where=side, initial=-jnp.inf) for side in sides]
            centre = share @ logits
            spread = safe_sqrt(share @ (logits - centre) ** 2)
            is_flat = spread <= 1000 * float(jnp.finfo(logits.dtype).eps) * (1 + jnp.abs(centre))
            defined &= (highs[0] > lows[1]) & (highs[1] > lows[0]) & ~is_flat
            unit = jnp.where(is_flat, 1, spread)

        def model(z: Array) -> tuple[Array, Numeric]:
            """The design matrix and the offset."""
            if slope:
                return jnp.stack([jnp.ones_like(z), (z - centre) / unit], axis=-1), 0.0
            return jnp.ones_like(z)[..., None], z

        coefficients, inverse, converged = _logistic_fit(*model(logits), outcomes, share)
        defined = (defined & converged & ~certain.any()) | jnp.isnan(logits).any()

        def influence(z: Array, y: Array) -> Array:
            design, offset = model(z)
            fitted = jax.nn.sigmoid(offset + design @ coefficients)
            return jnp.where(defined, design @ inverse[-1] * (y - fitted) / unit, 0)

        own = influence(logits, outcomes)
        values = jnp.where(defined, coefficients[-1] / unit, 0) + units.mean_within(units.total(own))
        flags = Flags().add(CERTAIN if self._is_asked_for else CERTAIN_ADVICE, certain)
        flags = flags.add(NO_FIT, ~defined & ~certain.any())
        changes = influence(logits[rows][:, None] + moved, outcomes[rows][:, None]) - own[rows][:, None]
        return Terms(values, table.of_units(changes), flags, defined=defined, trials=rarer_side(table)[0])


class CalibrationIntercept(Calibration):
    """Calibration in the large: what the log-odds lack, if they are to predict the number of positives."""

    _name, _label = "calibration_intercept", "Calibration in the large"


class CalibrationSlope(Calibration):
    """The slope of a logistic regression of y on the log-odds. Below 1, the model is too sure of itself."""

    _name, _label = "calibration_slope", "Calibration slope"


# A limit is judged by the variance that more treated rows would bring. This share is set by simulation.
_SHARE = 1 / 3


class _Benefits(ScoreStatistic):
    """A mean, but read from the table, since the sums over pairs grow as the square of the thresholds."""

    threshold: Numeric

    def _terms(self, table: ScoreTable) -> Terms:
        units, rows = table.units, table.kept()[0]
        decoder = evolve(table.decoder, threshold=self.threshold, tie=table.tie)
        gain = jnp.where(table.outcomes[:, 0] == 1, 1, -self.threshold / (1 - self.threshold))

        def benefit(scores: Array, gain: Array) -> Array:
            return jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(decoder.exceeds(scores), gain, 0))

        own = benefit(table.scores[:, 0], gain)
        changes = benefit(table.after[..., 0], gain[rows][:, None]) - own[rows][:, None]
        treating_all = units.share @ gain / jnp.sum(units.share)
        return Terms(units.mean_within(units.total(own)), table.of_units(changes), baseline=treating_all)


class NetBenefit(Metric):
    """The net benefit of treating rows whose probability exceeds the `threshold` t: `(TP − FP·t/(1 − t))/n`.

    Its baseline is that of treating all; treating none has 0. A list of thresholds gives a row for each,
    which `js.plot.decision` draws.

    >>> js.metrics.NetBenefit(0.2).name
    'net_benefit@0.2'
    """

    threshold: Any = field(static=True)

    _reads = "probabilities"

    def __post_init__(self) -> None:
        given = np.ravel(self.threshold).tolist()
        if not (given and all(isinstance(each, float) and 0 < each < 1 for each in given)):
            raise ValueError(f"NetBenefit takes probabilities between 0 and 1; got {self.threshold!r}.")

    @property
    def name(self) -> str:
        return f"net_benefit@{self.threshold:g}" if np.ndim(self.threshold) == 0 else "net_benefit"

    @property
    def _range(self) -> tuple[float, float]:  # type: ignore[override]
        return -self.threshold / (1 - self.threshold), 1.0

    def _title(self, joint: JointMoments) -> str:
        return f"Net benefit at {self.threshold:g}"

    def _statistic(self, decoder: Decoder) -> ScoreStatistic:
        if np.ndim(self.threshold):
            raise ValueError("Only js.evaluate takes many thresholds. Pass one, as in NetBenefit(0.2).")
        return _Benefits(self.threshold)

    def _linear(self, joint: JointMoments) -> Linear:
        unseen = (1 + self._range[0] ** 2) / joint.rows**2
        return super()._linear(joint)._replace(trials=joint.size, unseen=unseen)

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        t = quantile(delta, joint.size)
        error = safe_sqrt(standard_error(s) ** 2 + linear.unseen)
        down, up = _reach(t, error, _SHARE * np.abs(self._range, dtype=t.dtype) / joint.rows)
        return linear.estimate - down, linear.estimate + up
