"""The AUC and concordance: the share of pairs that a model which saw neither row puts in order."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import safe_divide, tie_width
from jaxstab._core.pytree import Array, evolve, not_none
from jaxstab._engine.units import Shares
from jaxstab.metrics._moments import effective_count
from jaxstab.metrics._readings import Decoder, Scorer, rightly_ranked, tie_between
from jaxstab.metrics._readout import Band
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms

FEW_PARTNERS = Kind(
    "few-partners",
    "A ranking needs three rows on its rarer side, or three events before other times, and the sample has "
    "fewer, or weights that count as fewer",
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
NO_PAIRS = Kind(
    "few-partners",
    "A ranking has no pair: no fold holds rows of different outcomes, or no such pair was sampled",
    'Use folds=10, which stratifies them, or pairs="all".',
)
# Three, less rounding.
_FEWEST_PARTNERS = 2.999
# Scores are blurred if their standard deviation is under this many widths of a tie. So few may then tie.
_BLURRED_WIDTHS, _MOST_BLURRED = 100, 0.01


def _rarer_side(scorer: Scorer) -> Array:
    """The effective number of units outside the commonest outcome, in each view; or with a usable event."""
    units = scorer.units
    outcomes = scorer.decoder.outcomes(scorer.y, units.share.dtype)
    size = effective_count(units.sum(units.share))
    if scorer.decoder.censored:
        last = jnp.min(outcomes, where=units.share[:, None] > 0, initial=2 * len(outcomes))
        leads = scorer.decoder.order(outcomes, last, size.dtype).clip(0)
        return effective_count(units.total(leads).T)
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


def too_few(scorer: Scorer) -> Flags:
    few = FEW_GROUPS if scorer.decoder.grouped else FEW_PARTNERS
    return Flags().add(few, ~(jnp.min(_rarer_side(scorer)) >= _FEWEST_PARTNERS))


def ranking_flags(scorer: Scorer, tie: Array | None, tied: Array, width: Array, deviation: Array) -> Flags:
    """`tied` is the share of some pairs whose scores, of this standard `deviation`, lie within `width`."""
    is_blurred = deviation < _BLURRED_WIDTHS * width
    # A constant is exact, unless float32 made it one by losing a fast path's slopes beside its intercept.
    if tie is None or not scorer.decoder.classes or tied.dtype == jnp.float64:
        is_blurred &= deviation > 0
    flags = too_few(scorer).add(RANKS_LOST, jnp.mean(jnp.where(is_blurred, tied, 0)) > _MOST_BLURRED)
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


def _ranking_by_band(scores: ScoreTable) -> Terms:
    """Leave-pair-out. A refit without three units is stood for by adding the effects of two removals.

    Those compare the scores of different refits, so each refit's are first standardised.
    """
    scorer, band, table = scores.scorer, not_none(scores.band), scores.table
    tie, scales, concordance = scores.first.rank_tie, scores.scales, scores.concordance
    units, n, width, neighbours = scorer.units, band.n, band.width, band.neighbours()
    wins, partners = jnp.split(concordance, 2, axis=1)
    estimate, errors, scale = ranking_errors(units, wins, partners)

    rows, shares = scores.kept()
    outcomes = scores.outcomes[rows]
    mean, deviation = jnp.split(scales, 2, axis=2)
    mirror = band.mirrored(table)
    close = tie_between(table, mirror, tie)
    flags = ranking_flags(
        scorer, tie, (jnp.abs(table - mirror) <= close).astype(table.dtype), close, deviation
    )
    ties = safe_divide(tie_between(table, table, tie), deviation) + tie_width(table.dtype)
    table = safe_divide(table - mean, deviation)
    mirror, moved = band.mirrored(table), _removal_effects(scorer, band, table)
    their_outcomes, their_shares = outcomes[neighbours][:, :, None], shares
    if (by := scorer.by) is not None:
        # Each row meets those of its own subgroup, so the costly part is the same for all subgroups.
        codes, their_shares = by.codes[rows], evolve(units, share=by.share).kept()[1][band.order]
    their_shares = their_shares[neighbours][:, :, None, :, None]

    def flips(column: Array) -> Array:
        """For each unit i and its neighbour j in this column: what removing i adds to j's wins."""
        j, columns = neighbours[:, column], band.column(band.offsets - jnp.asarray(band.offsets)[column])
        # The axes are i, k, j's rows, k's rows and the views.
        first = jnp.take(table[j], columns, axis=1, mode="clip")[:, :, :, None]
        second = jnp.take(mirror[j], columns, axis=1, mode="clip")[:, :, None]
        on_j, on_k = moved[:, column][:, None, :, None], moved[:, :, None]
        order = scorer.decoder.order(outcomes[j][:, None, :, None], their_outcomes, table.dtype)
        close = jnp.take(ties[j], columns, axis=1, mode="clip")[:, :, :, None]
        # Rows that tie, as in one leaf of a tree, move alike but not equally: their own removals differ.
        stay_tied = (jnp.abs(first - second) <= close) & (
            2 * jnp.abs(on_j - on_k) < jnp.abs(on_j) + jnp.abs(on_k)
        )
        after = rightly_ranked(first - second + jnp.where(stay_tied, 0, on_j - on_k), order, close)
        change = (after - rightly_ranked(first - second, order, close)) * jnp.abs(order)
        if not units.plain:
            change *= their_shares
        if by is not None:
            together = codes[j][:, None, :, None] == codes[neighbours][:, :, None]
            change = jnp.where(together[..., None], change, 0)
        seen = (columns < width).astype(table.dtype)
        return jnp.einsum("ikrsv,k->irv", change, seen * (n - 2) / jnp.sum(seen))

    flipped = jax.lax.map(flips, jnp.arange(width, dtype=np.int32))
    effects = jnp.einsum("jirv,ijr->ijv", flipped, shares[neighbours]) * scale[None]
    moves = effects * ((n - 1) / (2 * jnp.sum(units.share)))
    # The change in the metric itself is taken out, or it would be counted again.
    changes = effects - (scale * partners)[band.order][neighbours] * jnp.mean(moves, axis=1, keepdims=True)
    # A block marks a failed pair only by NaN, which a comparison of scores would lose.
    failed = jnp.isnan(table).any(axis=(1, 2, 3)) | jnp.isnan(wins).any(axis=1)[band.order]
    moves = jnp.where(failed[:, None], jnp.nan, jnp.mean(moves, axis=2))
    moves *= (jnp.sum(units.share) - 1) / (n - 1)
    # Each flipped pair is seen from both of its units, so their scatter must count twice.
    moves += (2**0.5 - 1) * (moves - jnp.mean(moves, axis=1, keepdims=True))
    values = estimate + units.mean_within(errors)
    flags = flags.add(NO_PAIRS, flags.ok & jnp.any(jnp.sum(partners, axis=0) == 0))
    return Terms(
        values, band.mirrored(jnp.mean(changes, axis=2)), moves, flags, jnp.asarray(True), concordance
    )


class Counts(NamedTuple):
    """For each row, the weight of its pairs with rows of another outcome: a tie is half a win."""

    wins: Array
    ties: Array
    partners: Array


def _binary_counts(sets: tuple[Array, ...], is_high: Array, scores: Array, weights: Array) -> Counts:
    """Rows are paired if they agree in all of `sets`, and differ in `is_high`."""
    n = len(weights)
    keys = jnp.tile(jnp.stack(sets), 3)
    order = jnp.lexsort((scores.ravel(), *keys))
    sides = jnp.where(jnp.stack([~is_high, is_high], axis=1), weights[:, None], 0)
    totals = jnp.cumulative_sum(jnp.pad(sides, ((n, n), (0, 0)))[order], axis=0, include_initial=True)
    low, own, high = jnp.zeros_like(order).at[order].set(jnp.arange(3 * n, dtype=order.dtype)).reshape(3, n)
    runs = jnp.cumsum(jnp.any(keys[:, order] != jnp.roll(keys[:, order], 1, axis=1), axis=0))
    start, end = (jnp.searchsorted(runs, runs[own], side=side) for side in ("left", "right"))
    # The weight of the other side, up to each of these places in the order.
    start, low, high, end = (totals[place, jnp.where(is_high, 0, 1)] for place in (start, low, high, end))
    wins = jnp.where(is_high, low - start, end - high) + (high - low) / 2
    return Counts(weights * wins, weights * (high - low), weights * (end - start))


def concordance_counts(
    sets: Array, outcomes: Array, scores: Array, weights: Array, decoder: Decoder
) -> Counts:
    """Over the pairs of rows that are in one of `sets`, and whose order is known.

    `scores` has three lines: the least that ties with each row's score, that score, and the greatest.
    """
    if decoder.classes:
        return _binary_counts((sets,), outcomes == 1, scores, weights)
    ranks = jnp.searchsorted(jnp.sort(outcomes), outcomes).astype(jnp.int32)

    # Two ranks are paired at the highest bit in which they differ.
    def at_bit(bit: Array) -> Counts:
        is_high = (ranks >> bit) % 2 == 1
        # A censored row can only be the later of a pair.
        counted = jnp.where(is_high & (outcomes % 2 == 0), 0, weights) if decoder.censored else weights
        return _binary_counts((ranks >> (bit + 1), sets), is_high, scores, counted)

    by_bit = jax.lax.map(at_bit, jnp.arange(len(ranks).bit_length(), dtype=jnp.int32))
    return Counts(*(each.sum(axis=0) for each in by_bit))


def _each_pair_once(units: Shares, counts: Counts, scale: Array, errors: Array) -> Array:
    """The units' `errors`, shrunk so that their variance counts each pair's own square once.

    It holds that square at both units of the pair, which matters where a fold leaves them few partners.
    """
    wins, ties, partners = (each[:, 0] for each in counts)
    estimate = safe_divide(jnp.sum(wins), jnp.sum(partners))
    squares = (1 - 2 * estimate) * wins + estimate**2 * partners - ties / 4
    # The counts hold each pair's weight, and the square needs it again. A partner's share is the typical one.
    weights = units.share * jnp.sum(units.share**2) / jnp.sum(units.share)
    twice = scale[0, 0] ** 2 * (weights @ squares) / 2
    surplus = safe_divide(twice, jnp.sum(errors**2))
    # It is a half if each unit has one partner. So few pairs give a rough variance, which needs the surplus.
    return errors * jnp.sqrt(1 - jnp.clip(1 - 2 * surplus, 0, surplus))


def _ranking_by_folds(table: ScoreTable) -> Terms:
    """Rows are ranked only within a fold, so no two models' scores are ever compared."""
    scorer, first, codes = table.scorer, table.first, table.folds
    units, outcomes = scorer.units, table.outcomes
    scores = table.after()[:, :, 0].swapaxes(0, 1)
    tie = first.rank_tie

    def counts(view: tuple[Array, Array]) -> Counts:
        outcome, score = view
        width = tie_between(score, score, tie)
        within = functools.partial(
            concordance_counts,
            outcomes=outcome,
            scores=jnp.stack([score - width, score, score + width]),
            weights=units.share,
            decoder=scorer.decoder,
        )
        if units.grouping is None:
            return within(codes)
        return jax.tree.map(jnp.subtract, within(codes), within(units.grouping.codes))

    # The axes are the other fold, the view and the row.
    found = jax.lax.map(lambda line: jax.lax.map(counts, (outcomes.T, line.T)), scores)
    wins, ties, partners = (jnp.asarray(each)[codes, :, jnp.arange(len(codes))] for each in found)
    estimate, errors, scale = ranking_errors(units, wins, partners)
    total = jnp.sum(partners, axis=0)
    errors = units.sum(errors)
    # An AUC keeps that surplus: with a few rows of a class in each fold, it covers too seldom without.
    if not scorer.decoder.classes:
        errors = _each_pair_once(units, Counts(wins, ties, partners), scale, errors)
    # Each pair is counted at both of its rows.
    changes = jnp.mean(scale[None] * (found.wins.mT - wins[None]), axis=2) / 2
    estimate = jnp.where(jnp.isnan(first.scores).any(), jnp.nan, estimate)
    tied = safe_divide(jnp.sum(ties, axis=0), total)
    typical = jnp.mean(jnp.abs(first.scores), axis=0)
    flags = ranking_flags(
        scorer, tie, tied, tie_between(typical, typical, tie), jnp.std(first.scores, axis=0)
    )
    return Terms(
        estimate + units.mean_within(errors),
        table.by_fold(changes),
        None,
        flags.add(NO_PAIRS, flags.ok & ~jnp.all(total > 0)),
        jnp.asarray(True),
        jnp.concatenate([wins, partners], axis=1),
    )


class Ranking(ScoreStatistic):
    fewest = 3

    def terms(self, table: ScoreTable) -> Terms:
        table = jax.lax.stop_gradient(table)
        return _ranking_by_folds(table) if table.band is None else _ranking_by_band(table)
