"""Average precision, with each row ranked against each other one by a model that saw neither."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Kind
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array
from jaxstab.metrics._ranking import RankingMetric, rarer_side
from jaxstab.metrics._scoring import Decoder, Need, tie_between
from jaxstab.metrics._table import ScoreStatistic, ScoreTable, Terms

NOT_POOLED = Kind(
    "not-pooled",
    "The scores differ more between refits than between rows, so average precision has no interval",
    "The learner is nearly constant. Lower its penalty, or use the AUC.",
)
# The share of the rows above a positive one that may fall below it when one model scores both.
_MOST_REVERSED = 0.5
# With folds, each row meets this many others.
_PARTNERS = 64
_KNOTS = 12


def _opponents(table: ScoreTable, after: Array) -> tuple[Array, Array, Array, float]:
    """The places that each place meets, its own scores and theirs, and how many each stands for.

    Both scores come from the model without both rows, or without both of their folds.
    """
    rows = table.kept()[0]
    if (band := table.band) is not None:
        others = band.neighbours()
        return others, after, band.mirrored(after), (band.n - 1) / band.width
    n = len(rows)
    offsets = 1 + np.random.default_rng(0).permutation(n - 1)[:_PARTNERS].astype(np.int32)
    others = (jnp.asarray(rows) + offsets[None]) % n
    folds = jnp.asarray(table.folds)
    return others, after[rows, folds[others]], after[others, folds[rows]], (n - 1) / len(offsets)


def _of_class(table: ScoreTable, scores: Array, y: Array, after: Array) -> tuple[Array, ...]:
    """For one class against the rest: the units' values, the rows' changes, and the share reversed."""
    units, (rows, shares) = table.scorer.units, table.kept()
    share, order = jnp.asarray(units.share), jnp.argsort(scores)
    prevalence = share @ y / jnp.sum(share)

    def least(scores: Array) -> Array:
        """The lowest score that ties."""
        return scores - tie_between(scores, scores, table.first.rank_tie)

    def above(amounts: Array, scores: Array) -> Array:
        totals = jnp.cumulative_sum(amounts[order][::-1], include_initial=True)[::-1]
        return totals[jnp.searchsorted(ranked, least(scores))]

    def below(amounts: Array, scores: Array) -> Array:
        totals = jnp.cumulative_sum(amounts[order], include_initial=True)
        return totals[jnp.searchsorted(least(ranked), scores, side="right")]

    ranked = scores[order]
    calls, hits = above(share, scores), above(share * y, scores)
    precision = safe_divide(hits, calls)

    # The pooled scores come from different models. Where one model orders two rows otherwise, it counts.
    others, own, theirs, scale = _opponents(table, after)
    pooled = scores[rows][others][:, :, None] >= least(scores)[rows][:, None, :, None]
    together = theirs[:, :, None] >= least(own)[..., None]
    gained = scale * shares[others][:, :, None] * (together.astype(y.dtype) - pooled.astype(y.dtype))
    more_calls = jnp.sum(gained, axis=(1, 3))
    surplus = jnp.einsum("pors,pos->pr", gained, y[rows][others]) - precision[rows] * more_calls
    all_calls = jnp.maximum(calls[rows] + more_calls, scale * share[rows])
    mended = precision[rows] + safe_divide(surplus, all_calls)
    positives = shares * y[rows]
    reversed_share = -safe_divide(jnp.vdot(positives, safe_divide(more_calls, calls[rows])), positives.sum())
    amends: Array = jnp.zeros_like(share).at[rows].add(positives * (jnp.clip(mended, 0, 1) - precision[rows]))
    amends = safe_divide(amends, share)
    estimate = safe_divide(share @ (y * precision + amends), share @ y)

    # A row also moves the precision of each positive below it, by as much as its removal would.
    reach = safe_divide(share * y, jnp.maximum(calls - share, share))

    def term(side: Array | float, scores: Array) -> Array:
        """Of rows with these outcomes and scores."""
        own = safe_divide(above(share * y, scores), above(share, scores))
        on_others = side * below(reach, scores) - below(reach * precision, scores)
        return safe_divide(side * (own - estimate) + on_others, prevalence)

    # Rows that tie move together, so the changes are those of a smoothed term, which has no step there.
    present = jnp.where(share > 0, scores, jnp.nan)
    knots = jnp.linspace(jnp.nanmin(present), jnp.nanmax(present), _KNOTS)
    if_negative, if_positive = (term(side, knots) for side in (0.0, 1.0))

    def smoothed(scores: Array) -> Array:
        negative, positive = (jnp.interp(scores, knots, each) for each in (if_negative, if_positive))
        return jnp.where(y[rows][:, None] == 1, positive, negative)

    changes = smoothed(after) - smoothed(scores[rows][:, None])
    errors = term(y, scores) - safe_divide(reach * (1 - precision), prevalence)
    errors += safe_divide(amends, prevalence)
    errors -= share @ errors / jnp.sum(share)
    return estimate + units.mean_within(units.total(errors)), changes, reversed_share, prevalence


class _PrecisionRecall(ScoreStatistic):
    """The influence function at the pooled held-out scores, treated as a loss."""

    fewest = 3

    def terms(self, table: ScoreTable) -> Terms:
        table = jax.lax.stop_gradient(table)
        by_class = jax.vmap(functools.partial(_of_class, table), -1)
        found = by_class(table.scores, table.outcomes, table.after())
        values, changes, reversed_share, prevalence = (each.mean(axis=0) for each in found)
        # A comparison of scores would lose the NaN of a failed refit.
        values = jnp.where(jnp.isnan(table.scores).any(), jnp.nan, values)
        changes = jnp.where(jnp.isnan(table.after()).any(axis=-1), jnp.nan, changes)
        trials, flags = rarer_side(table.scorer)
        flags = flags.add(NOT_POOLED, flags.ok & (reversed_share > _MOST_REVERSED))
        return Terms(values, table.of_units(changes), flags, trials=trials, baseline=prevalence)


class AveragePrecision(RankingMetric):
    """The area under the precision–recall curve: the mean precision at the positive rows' scores.

    Its baseline is the share of positives. For many classes it is the mean over each against the rest.
    """

    _name, _label = "average_precision", "Average precision"
    _reads, _instead = "classes", 'Use "concordance".'

    def _title(self, decoder: Decoder) -> str:
        return f"{self._label} (macro)" if decoder.views > 1 else self._label

    def _need(self, decoder: Decoder) -> Need:
        return _PrecisionRecall()
