"""Calibration: a logistic regression of the outcome on the held-out log-odds."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Numeric, not_none
from jaxstab.metrics._readings import Decoder
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms

CERTAIN = Kind(
    "infinite-logit",
    "A held-out probability is 0 or 1 in {rows}, so its log-odds are infinite and calibration is undefined",
    "Use the Brier score or js.plot.calibration, or a learner whose probabilities stay between 0 and 1.",
)
# In the usual table, which a learner of votes must not fail.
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
    band, outcomes = not_none(table.band), table.outcomes[:, 0]
    rows, shares = table.kept()

    def bias(is_class: Array) -> Array:
        def mean(removed: Array) -> Array:
            removals = table.scorer.units.total(removed)[band.order][band.neighbours()]
            weight = (shares * is_class[rows])[:, None] * removals[..., None]
            return safe_divide(jnp.sum(weight * moved), jnp.sum(weight))

        return mean(is_class) - mean(jnp.ones_like(is_class))

    return jnp.where(outcomes == 1, bias(outcomes), bias(1 - outcomes))


def _logistic_fit(design: Array, offset: Array, outcomes: Array, share: Array) -> tuple[Array, Array, Array]:
    """The coefficients, the inverse of the information, and whether Newton's method converged."""

    def newton(coefficients: Array) -> tuple[Array, Array]:
        fitted = jax.nn.sigmoid(offset + design @ coefficients)
        h = (design.T * (share * fitted * (1 - fitted))[None]) @ design
        if len(h) == 1:
            inverse = safe_divide(1, h)
        else:
            inverse = safe_divide(
                jnp.trace(h) * jnp.eye(2, dtype=h.dtype) - h, h[0, 0] * h[1, 1] - h[0, 1] ** 2
            )
        return inverse @ (design.T @ (share * (outcomes - fitted))), inverse

    def advance(step: Array, coefficients: Array) -> Array:
        move = newton(coefficients)[0]
        # The limit shrinks, so that steps across a flat stretch cannot cycle.
        longest = _LONGEST_STEP * 0.95 ** step.astype(move.dtype) + jnp.abs(coefficients[1:]).sum()
        return coefficients + move / jnp.maximum(1, jnp.max(jnp.abs(move)) / longest)

    start = jnp.zeros(design.shape[1], design.dtype)
    coefficients = jax.lax.fori_loop(0, _NEWTON_STEPS, lambda k, c: advance(jnp.asarray(k), c), start)
    move, inverse = newton(coefficients)
    settled = jnp.max(jnp.abs(move)) < 1e-3 * (1 + jnp.max(jnp.abs(coefficients)))
    return coefficients, inverse, settled & (inverse[-1, -1] > 0)


def _log_odds(decoder: Decoder, scores: Array) -> tuple[Array, Array]:
    """The scores as log-odds, and where those are infinite, and so were put to 0."""
    if decoder.output != "probabilities":
        return scores, jnp.zeros(scores.shape, bool)
    at_end = (scores <= 0) | (scores >= 1)
    return jax.scipy.special.logit(jnp.where(at_end, 0.5, scores)), at_end


class Recalibration(ScoreStatistic):
    """The estimating equation is solved once, and its influence function then treated as a loss."""

    slope: bool
    is_asked_for: bool = True

    def terms(self, table: ScoreTable) -> Terms:
        units, outcomes, slope = table.scorer.units, table.outcomes[:, 0], self.slope
        rows = table.kept()[0]
        logits, at_end = _log_odds(table.scorer.decoder, table.first.scores[:, 0])
        after, later = _log_odds(table.scorer.decoder, table.after()[..., 0])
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
            lows, highs = (
                [f(logits, where=side, initial=end) for side in sides]
                for f, end in ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
            )
            centre = share @ logits
            spread = safe_sqrt(share @ (logits - centre) ** 2)
            is_flat = spread <= 1000 * float(jnp.finfo(logits.dtype).eps) * (1 + jnp.abs(centre))
            defined &= (highs[0] > lows[1]) & (highs[1] > lows[0]) & ~is_flat
            unit = jnp.where(is_flat, 1, spread)

        def design(z: Array) -> Array:
            return jnp.stack([jnp.ones_like(z), (z - centre) / unit][: 1 + slope], axis=-1)

        coefficients, inverse, converged = _logistic_fit(
            design(logits), logits * float(not slope), outcomes, share
        )
        defined = (defined & converged & ~certain.any()) | jnp.isnan(logits).any()

        def influence(z: Array, y: Array) -> Array:
            fitted = jax.nn.sigmoid(z * float(not slope) + design(z) @ coefficients)
            return jnp.where(defined, design(z) @ inverse[-1] * (y - fitted) / unit, 0)

        own = influence(logits, outcomes)
        values = jnp.where(defined, coefficients[-1] / unit, 0) + units.mean_within(units.total(own))
        flags = (
            Flags()
            .add(CERTAIN if self.is_asked_for else CERTAIN_ADVICE, certain)
            .add(NO_FIT, ~defined & ~certain.any())
        )
        changes = influence(logits[rows][:, None] + moved, outcomes[rows][:, None]) - own[rows][:, None]
        return table.terms(values, changes, flags, defined)
