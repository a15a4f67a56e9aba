"""Ranking and calibration, whose terms need a table of the scores of neighbouring pairs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import safe_divide, safe_sqrt, tie_width
from jaxstab._core.pytree import Array, Numeric, not_none
from jaxstab._engine.units import Shares
from jaxstab.metrics._moments import effective_count
from jaxstab.metrics._readings import Decoder, FirstPass, Scorer, rightly_ranked, tie_between
from jaxstab.metrics._readout import Band, CrossSums

FEW_PARTNERS = Kind(
    "few-partners",
    "A ranking needs three rows on its rarer side, and the sample has fewer, or weights that count as fewer",
    "Collect more of them, merge rare classes, or cap the largest weights.",
)
FEW_GROUPS = Kind(
    "few-partners",
    "The ranking pairs rows of different groups, and its interval needs each outcome spread over three "
    "groups or more. Here an outcome counts as fewer, since a small group weighs as much as a large one",
    "Add groups. To weigh them by size, pass each row's group size as js.Weights(sizes, fit=False). "
    "For new rows from these same groups, leave groups= out.",
)
MOSTLY_TIES = Kind(
    "mostly-ties",
    "Nearly all pairs of held-out scores tie, and count as one half",
    "The learner predicts a constant, or nearly.",
    fails=False,
)
RANKS_LOST = Kind(
    "precision",
    "The scores differ by so little that rounding decides their order",
    "Compute in float64, rescale X, or lower the penalty.",
)
CERTAIN = Kind(
    "infinite-logit",
    "A held-out probability is 0 or 1 in {rows}, so its log-odds are infinite and calibration is undefined",
    "Use the Brier score or js.plot.calibration, or a learner whose probabilities stay between 0 and 1.",
)
NO_FIT = Kind(
    "undefined",
    "The held-out scores separate the classes, or are all equal, so this calibration figure has no estimate",
    "It needs more rows.",
    fails=False,
)
_NEWTON_STEPS, _LONGEST_STEP = 40, 4.0
# Three, less rounding.
_FEWEST_PARTNERS = 2.999
# Scores are blurred if their standard deviation is under this many widths of a tie. So few may then tie.
_BLURRED_WIDTHS, _MOST_BLURRED = 100, 0.01


class Terms(NamedTuple):
    """One learner's errors, as those of a loss. The tables have a row for each place of the band.

    With folds, `changes[a, b]` is the change on fold b when a is left out too.
    """

    values: Array
    changes: Array  # on the row's unit, when its neighbour is removed
    moves: Array | None  # of the metric, when the row's unit is removed, as seen from each neighbour
    flags: Flags
    defined: Array
    concordance: Array | None = None


def _rarer_side(scorer: Scorer) -> Array:
    """The effective number of units outside the commonest outcome; of the views together, if several."""
    units = scorer.units
    outcomes = scorer.decoder.outcomes(scorer.y, units.share.dtype)
    size = effective_count(units.sum(units.share))
    if not scorer.decoder.classes:
        values = jnp.where(units.share > 0, outcomes[:, 0], jnp.nan)
        ordered = jnp.sort(values)
        equal = jnp.searchsorted(ordered, values, side="right") - jnp.searchsorted(ordered, values)
        commonest = jnp.max(jnp.where(units.share > 0, equal, 0)).astype(size.dtype)
        return (size * (1 - commonest / jnp.sum(units.share > 0).astype(size.dtype)))[None]
    return jnp.minimum(*(effective_count(units.total(each).T) for each in (outcomes, 1 - outcomes)))


def ranking_trials(scorer: Scorer) -> Array:
    """The effective number of units on the rarer side."""
    sides = _rarer_side(scorer)
    trials = len(sides) ** 2 / jnp.sum(1 / jnp.maximum(sides, 1))
    return jnp.minimum(trials, effective_count(scorer.units.sum(scorer.units.share)))


def ranking_flags(scorer: Scorer, tie: Array | None, tied: Array, width: Array, deviation: Array) -> Flags:
    """`tied` is the share of some pairs whose scores, of this standard `deviation`, lie within `width`."""
    is_blurred = deviation < _BLURRED_WIDTHS * width
    # A constant is exact, unless float32 made it one by losing a fast path's slopes beside its intercept.
    if tie is None or not scorer.decoder.classes or tied.dtype == jnp.float64:
        is_blurred &= deviation > 0
    few = FEW_GROUPS if scorer.decoder.grouped else FEW_PARTNERS
    flags = Flags().add(few, jnp.min(_rarer_side(scorer)) < _FEWEST_PARTNERS)
    flags = flags.add(RANKS_LOST, jnp.mean(jnp.where(is_blurred, tied, 0)) > _MOST_BLURRED)
    return flags.add(MOSTLY_TIES, flags.ok & (jnp.mean(tied) > 0.9))


def _removal_effects(scorer: Scorer, band: Band, table: Array) -> Array:
    """How each neighbour's scores move when the row's unit is removed, from their median over removals."""
    in_fit = jnp.asarray(scorer.units.sum(scorer.units.in_fit) > 0)[band.order]
    removes = in_fit[band.neighbours()][:, :, None, None]
    usual = jnp.nanmedian(jnp.where(removes, table, jnp.nan), axis=1, keepdims=True)
    return band.mirrored(jnp.where(removes, table - usual, 0))


def ranking_errors(units: Shares, wins: Array, partners: Array) -> tuple[Array, Array, Array]:
    """The estimate, each line's part in its error, and the factor from each view's wins to such parts."""
    total = jnp.sum(partners, axis=0)
    scale = safe_divide(2 * jnp.sum(units.share), total)[None]
    estimates = safe_divide(jnp.sum(wins, axis=0), total)
    errors = jnp.mean(scale * (wins - estimates[None] * partners), axis=1)
    return jnp.where(jnp.all(total > 0), jnp.mean(estimates), jnp.nan), errors, scale


def _ranking(
    scorer: Scorer, band: Band, tie: Array | None, table: Array, scales: Array, concordance: Array
) -> Terms:
    """Leave-pair-out. A refit without three units is stood for by adding the effects of two removals.

    Those compare the scores of different refits, so each refit's are first standardised.
    """
    units, n, width, neighbours = scorer.units, band.n, band.width, band.neighbours()
    wins, partners = jnp.split(concordance, 2, axis=1)
    estimate, errors, scale = ranking_errors(units, wins, partners)

    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())
    outcomes = scorer.decoder.outcomes(scorer.y, table.dtype)[rows]
    mean, deviation = jnp.split(scales, 2, axis=2)
    mirror = band.mirrored(table)
    close = tie_between(table, mirror, tie)
    flags = ranking_flags(
        scorer, tie, (jnp.abs(table - mirror) <= close).astype(table.dtype), close, deviation
    )
    ties = safe_divide(tie_between(table, table, tie), deviation) + tie_width(table.dtype)
    table = safe_divide(table - mean, deviation)
    mirror, moved = band.mirrored(table), _removal_effects(scorer, band, table)
    their_outcomes, their_shares = outcomes[neighbours][:, :, None], shares[neighbours][:, :, None, :, None]

    def flips(column: Array) -> Array:
        """For each unit i and its neighbour j in this column: what removing i adds to j's wins."""
        j, columns = neighbours[:, column], band.column(band.offsets - jnp.asarray(band.offsets)[column])
        # The axes are i, k, j's rows, k's rows and the views.
        first = jnp.take(table[j], columns, axis=1, mode="clip")[:, :, :, None]
        second = jnp.take(mirror[j], columns, axis=1, mode="clip")[:, :, None]
        on_j, on_k = moved[:, column][:, None, :, None], moved[:, :, None]
        order = jnp.sign(outcomes[j][:, None, :, None] - their_outcomes)
        close = jnp.take(ties[j], columns, axis=1, mode="clip")[:, :, :, None]
        # Rows that tie, as in one leaf of a tree, move alike but not equally: their own removals differ.
        stay_tied = (jnp.abs(first - second) <= close) & (
            2 * jnp.abs(on_j - on_k) < jnp.abs(on_j) + jnp.abs(on_k)
        )
        after = rightly_ranked(first - second + jnp.where(stay_tied, 0, on_j - on_k), order, close)
        change = (after - rightly_ranked(first - second, order, close)) * jnp.abs(order)
        if not units.plain:
            change *= shares[j][:, None, :, None, None] * their_shares
        seen = (columns < width).astype(table.dtype)
        return jnp.einsum("ikrsv,k->iv", change, seen * (n - 2) / jnp.sum(seen))

    effects = jnp.moveaxis(jax.lax.map(flips, jnp.arange(width, dtype=np.int32)), 0, 1) * scale[None]
    moves = effects * ((n - 1) / (2 * jnp.sum(units.share)))
    # The change in the metric itself is taken out, or it would be counted again.
    changes = effects - (scale * partners)[band.order][neighbours] * jnp.mean(moves, axis=1, keepdims=True)
    # A block marks a failed pair only by NaN, which a comparison of scores would lose.
    failed = jnp.isnan(table).any(axis=(1, 2, 3)) | jnp.isnan(wins).any(axis=1)[band.order]
    moves = jnp.where(failed[:, None], jnp.nan, jnp.mean(moves, axis=2))
    values = estimate + units.mean_within(errors)
    return Terms(
        values, band.mirrored(jnp.mean(changes, axis=2)), moves, flags, jnp.asarray(True), concordance
    )


def _balance_bias(scorer: Scorer, band: Band, outcomes: Array, moved: Array) -> Array:
    """For each class, how much more a row's log-odds move when a row of its own class is removed."""
    units, neighbours = scorer.units, band.neighbours()
    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())

    def bias(is_class: Array) -> Array:
        def mean(removed: Array) -> Array:
            removals = units.total(removed)[band.order][neighbours]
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


def log_odds(decoder: Decoder, scores: Array) -> tuple[Array, Array]:
    """The scores as log-odds, and where those are infinite, and so were put to 0."""
    if decoder.output != "probabilities":
        return scores, jnp.zeros(scores.shape, bool)
    at_end = (scores <= 0) | (scores >= 1)
    return jax.scipy.special.logit(jnp.where(at_end, 0.5, scores)), at_end


def calibrated(
    slope: bool, units: Shares, logits: Array, outcomes: Array, certain: Array
) -> tuple[Array, Callable[[Array, Array], Array], Flags, Array]:
    """The estimating equation is solved once, and its influence function then treated as a loss.

    Returns the units' values, that function of log-odds and outcomes, flags, and whether it has a solution.
    """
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
    defined = (defined & converged) | jnp.isnan(logits).any()

    def influence(z: Array, y: Array) -> Array:
        fitted = jax.nn.sigmoid(z * float(not slope) + design(z) @ coefficients)
        return jnp.where(defined, design(z) @ inverse[-1] * (y - fitted) / unit, 0)

    own = influence(logits, outcomes)
    values = jnp.where(defined, coefficients[-1] / unit, 0) + units.mean_within(units.total(own))
    flags = Flags().add(CERTAIN, certain).add(NO_FIT, ~defined & ~certain.any())
    return values, influence, flags, defined


def _calibration(slope: bool, scorer: Scorer, band: Band, scores: Array, table: Array) -> Terms:
    units = scorer.units
    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())
    logits, own_at_end = log_odds(scorer.decoder, scores[:, 0])
    table, at_end = log_odds(scorer.decoder, table[..., 0])
    certain = (units.sum(own_at_end.astype(table.dtype)) > 0) | jnp.any(at_end, axis=(1, 2))[band.places]
    outcomes = scorer.decoder.outcomes(scorer.y, table.dtype)[:, 0]
    moved = table - logits[rows][:, None]
    if slope:
        logits = logits - _balance_bias(scorer, band, outcomes, moved)
    values, influence, flags, defined = calibrated(slope, units, logits, outcomes, certain)
    after = influence(logits[rows][:, None] + moved, outcomes[rows][:, None])
    changes = jnp.sum(shares[:, None] * (after - influence(logits, outcomes)[rows][:, None]), axis=2)
    return Terms(values, changes, band.mirrored(changes), flags, defined)


def band_terms(
    kind: str, scorer: Scorer, band: Band, first: FirstPass, table: Array, scales: Array, concordance: Array
) -> Terms:
    """One learner's terms. `kind` names the metric."""
    if kind == "ranking":
        return _ranking(scorer, band, *jax.lax.stop_gradient((first.rank_tie, table, scales, concordance)))
    return _calibration(kind == "slope", scorer, band, first.scores, table)


def band_sums(kind: str, scorer: Scorer, band: Band, terms: Terms) -> CrossSums:
    """The sums over all pairs, estimated from the band's. The first axis of `terms` is over the learners."""
    mirror, moves = jax.vmap(band.mirrored)(terms.changes), not_none(terms.moves)
    influence = jnp.mean(moves, axis=2)
    scatter = moves - influence[..., None]
    squares = jnp.einsum("kia,lia->kl", scatter, scatter)
    reach = 0 if band.is_whole else band.reach
    batches = jnp.einsum("kia,lia->akl", terms.changes[..., :reach], mirror[..., :reach])
    cross = jnp.einsum("kia,lia->kl", terms.changes, mirror) * ((band.n - 1) / (2 * band.width))
    if kind == "ranking":
        # Each flipped pair is seen from both of its units.
        squares *= 2
        influence *= jnp.sum(scorer.units.share) - 1
    else:
        influence *= band.n - 1
    return CrossSums(influence.T[band.places], cross, batches, squares)
