"""The AUC, concordance and average precision, with two rows ranked by a model that saw neither."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, tie_width
from jaxstab._core.pytree import Array, Module, evolve, not_none
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import _score_limits, standard_error
from jaxstab.metrics._means import Limits, Linear, ScoreMetric
from jaxstab.metrics._moments import JointMoments, effective_count, quantile
from jaxstab.metrics._scoring import Decoder, rightly_ranked, tie_between
from jaxstab.metrics._table import ScoreTable, Terms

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
NOT_POOLED = Kind(
    "not-pooled",
    "The scores differ more between refits than between rows, so average precision has no interval",
    "The learner is nearly constant. Lower its penalty, or use the AUC.",
)
_FEWEST_PARTNERS = 2.999  # 3, less rounding
# Scores are blurred if their standard deviation is under this many widths of a tie. So few may then tie.
_BLURRED_WIDTHS, _MOST_BLURRED = 100, 0.01
# The share of the rows above a positive one that may fall below it when one model scores both.
_MOST_REVERSED = 0.5
# With folds, each row meets this many others.
_PARTNERS = 64
_KNOTS = 12


def rarer_side(table: ScoreTable) -> tuple[Array, Flags]:
    """The effective number of units outside the commonest outcome, or with a usable event; and if too few."""
    units, decoder, outcomes = table.units, table.decoder, table.outcomes
    size = effective_count(units.sum(units.share))
    if decoder.censored:
        last = jnp.min(outcomes, where=units.share[:, None] > 0, initial=2 * len(outcomes))
        by_view = effective_count(units.total(decoder.order(outcomes, last, size.dtype).clip(0)).T)
    elif decoder.classes:
        by_view = jnp.minimum(*(effective_count(units.total(each).T) for each in (outcomes, 1 - outcomes)))
    else:
        values = jnp.where(units.share > 0, outcomes[:, 0], jnp.nan)
        ordered = jnp.sort(values)
        equal = jnp.searchsorted(ordered, values, side="right") - jnp.searchsorted(ordered, values)
        commonest = jnp.max(jnp.where(units.share > 0, equal, 0)).astype(size.dtype)
        by_view = (size * (1 - commonest / jnp.sum(units.share > 0).astype(size.dtype)))[None]
    trials = len(by_view) ** 2 / jnp.sum(1 / jnp.maximum(by_view, 1))
    few = FEW_PARTNERS if units.grouping is None else FEW_GROUPS
    return jnp.minimum(trials, size), Flags().add(few, ~(jnp.min(by_view) >= _FEWEST_PARTNERS))


def _with_flags(table: ScoreTable, terms: Terms, tied: Array, width: Array, deviation: Array) -> Terms:
    """The terms with their flags. The share `tied` of scores of this `deviation` lie within `width`."""
    trials, flags = rarer_side(table)
    is_blurred = deviation < _BLURRED_WIDTHS * width
    # A constant is exact, unless float32 made it one by losing a fast path's slopes beside its intercept.
    if table.rank_tie is None or not table.decoder.classes or tied.dtype == jnp.float64:
        is_blurred &= deviation > 0
    flags = flags.add(RANKS_LOST, jnp.mean(jnp.where(is_blurred, tied, 0)) > _MOST_BLURRED)
    flags = flags.add(MOSTLY_TIES, flags.ok & (jnp.mean(tied) > 0.9))
    partners = jnp.split(not_none(terms.concordance), 2, axis=1)[1]
    flags = flags.add(NO_PAIRS, flags.ok & jnp.any(jnp.sum(partners, axis=0) == 0))
    return terms._replace(flags=flags, trials=trials)


def _errors(units: Shares, wins: Array, partners: Array) -> tuple[Array, Array, Array]:
    """The estimate, each row's part in its error, and the factor from each view's wins to such parts."""
    total = jnp.sum(partners, axis=0)
    scale = safe_divide(2 * jnp.sum(units.share), total)[None]
    estimates = safe_divide(jnp.sum(wins, axis=0), total)
    errors = jnp.mean(scale * (wins - estimates[None] * partners), axis=1)
    return jnp.where(jnp.all(total > 0), jnp.mean(estimates), jnp.nan), errors, scale


def _ranking_by_band(table: ScoreTable) -> Terms:
    """Leave-pair-out. A refit without three units is approximated by adding two removals' effects.

    Those compare the scores of different refits, so each refit's are first standardised.
    """
    units, by, tie = table.units, table.by, table.rank_tie
    band = not_none(table.band)
    n, neighbours = band.n, band.neighbours()
    wins, partners = jnp.split(table.concordance, 2, axis=1)
    estimate, errors, scale = _errors(units, wins, partners)

    rows, shares = table.kept()
    outcomes = table.outcomes[rows]
    raw = table.after
    mean, deviation = jnp.split(not_none(table.scale), 2, axis=2)
    ties = safe_divide(tie_between(raw, raw, tie), deviation) + tie_width(raw.dtype)
    scores = safe_divide(raw - mean, deviation)
    mirror = band.mirrored(scores)
    # How each neighbour's scores move when the unit is removed, from their median over removals.
    removes = band.in_order(units.sum(units.in_fit) > 0)[neighbours][:, :, None, None]
    usual = jnp.nanmedian(jnp.where(removes, scores, jnp.nan), axis=1, keepdims=True)
    moved = band.mirrored(jnp.where(removes, scores - usual, 0))
    their_outcomes, their_shares = outcomes[neighbours][:, :, None], shares
    if by is not None:
        # Each row meets those of its own subgroup, so the costly part is the same for all subgroups.
        codes = by.codes[rows]
        their_shares = band.in_order(evolve(units, share=by.share).kept()[1])
    their_shares = their_shares[neighbours][:, :, None, :, None]

    def flips(column: Array) -> Array:
        """For each unit i and its neighbour j in this column: what removing i adds to j's wins."""
        j = neighbours[:, column]
        columns = band.column(band.offsets - jnp.asarray(band.offsets)[column])
        # The axes are i, k, j's rows, k's rows and the views.
        first, second, close = (jnp.take(x[j], columns, axis=1, mode="clip") for x in (scores, mirror, ties))
        lead = first[:, :, :, None] - second[:, :, None]
        close = close[:, :, :, None]
        on_j, on_k = moved[:, column][:, None, :, None], moved[:, :, None]
        order = table.decoder.order(outcomes[j][:, None, :, None], their_outcomes, raw.dtype)
        # Rows that tie, as in one leaf of a tree, move alike but not equally: their own removals differ.
        stay_tied = (jnp.abs(lead) <= close) & (2 * jnp.abs(on_j - on_k) < jnp.abs(on_j) + jnp.abs(on_k))
        after = rightly_ranked(lead + jnp.where(stay_tied, 0, on_j - on_k), order, close)
        change = (after - rightly_ranked(lead, order, close)) * jnp.abs(order)
        if not units.plain:
            change *= their_shares
        if by is not None:
            together = codes[j][:, None, :, None] == codes[neighbours][:, :, None]
            change = jnp.where(together[..., None], change, 0)
        seen = (columns < band.width).astype(raw.dtype)
        return jnp.einsum("ikrsv,k->irv", change, seen * (n - 2) / jnp.sum(seen))

    flipped = jax.lax.map(flips, jnp.arange(band.width, dtype=np.int32))
    effects = jnp.einsum("jirv,ijr->ijv", flipped, shares[neighbours]) * scale[None]
    moves = effects * ((n - 1) / (2 * jnp.sum(units.share)))
    # The change in the metric itself is taken out, or it would be counted again.
    overall = jnp.mean(moves, axis=1, keepdims=True)
    changes: Array = effects - (scale * partners)[band.order][neighbours] * overall
    # A block marks a failed pair only by NaN, which a comparison of scores would lose.
    failed = jnp.isnan(scores).any(axis=(1, 2, 3)) | jnp.isnan(wins).any(axis=1)[band.order]
    moves = jnp.where(failed[:, None], jnp.nan, jnp.mean(moves, axis=2))
    moves *= (jnp.sum(units.share) - 1) / (n - 1)
    # Each flipped pair is seen from both of its units, so their scatter must count twice.
    moves += (2**0.5 - 1) * (moves - jnp.mean(moves, axis=1, keepdims=True))
    changes = band.mirrored(jnp.mean(changes, axis=2))
    terms = Terms(estimate + units.mean_within(errors), changes, moves=moves, concordance=table.concordance)
    other = band.mirrored(raw)
    close = tie_between(raw, other, tie)
    return _with_flags(table, terms, (jnp.abs(raw - other) <= close).astype(raw.dtype), close, deviation)


class Counts(NamedTuple):
    """For each row, the weight of its pairs with rows of another outcome: a tie is half a win."""

    wins: Array
    ties: Array
    partners: Array


def _binary_counts(sets: tuple[Array, ...], is_high: Array, scores: Array, weights: Array) -> Counts:
    """The counts of the pairs that agree in all of `sets` and differ in `is_high`.

    `scores` has three lines: the least that ties with each row's score, that score, and the greatest.
    """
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


def _counts(table: ScoreTable, sets: Array, outcomes: Array, scores: Array) -> Counts:
    """The counts of the pairs of rows that are in one of `sets`, and whose order is known."""
    decoder, weights = table.decoder, table.units.share
    width = tie_between(scores, scores, table.rank_tie)
    scores = jnp.stack([scores - width, scores, scores + width])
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
    units, codes, outcomes = table.units, table.folds, table.outcomes
    scores = table.after[:, :, 0].swapaxes(0, 1)

    def counts(view: tuple[Array, Array]) -> Counts:
        in_fold = _counts(table, codes, *view)
        if units.grouping is None:
            return in_fold
        return jax.tree.map(jnp.subtract, in_fold, _counts(table, units.grouping.codes, *view))

    # The axes are the other fold, the view and the row.
    found = jax.lax.map(lambda line: jax.lax.map(counts, (outcomes.T, line.T)), scores)
    wins, ties, partners = (jnp.asarray(each)[codes, :, jnp.arange(len(codes))] for each in found)
    estimate, errors, scale = _errors(units, wins, partners)
    errors = units.sum(errors)
    # An AUC keeps that surplus: with a few rows of a class in each fold, it covers too seldom without.
    if not table.decoder.classes:
        errors = _each_pair_once(units, Counts(wins, ties, partners), scale, errors)
    # Each pair is counted at both of its rows.
    changes = jnp.mean(scale[None] * (found.wins.mT - wins[None]), axis=2) / 2
    estimate = jnp.where(jnp.isnan(table.scores).any(), jnp.nan, estimate)
    values = estimate + units.mean_within(errors)
    terms = Terms(values, table.by_fold(changes), concordance=jnp.hstack([wins, partners]))
    tied = safe_divide(jnp.sum(ties, axis=0), jnp.sum(partners, axis=0))
    typical = jnp.mean(jnp.abs(table.scores), axis=0)
    width = tie_between(typical, typical, table.rank_tie)
    return _with_flags(table, terms, tied, width, jnp.std(table.scores, axis=0))


def _partners(table: ScoreTable, after: Array) -> tuple[Array, Array, Array, float]:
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


def _average_precision(table: ScoreTable, scores: Array, y: Array, after: Array) -> tuple[Array, ...]:
    """For one class: the units' values, the rows' changes, the share of rows reversed, and the prevalence.

    The influence function at the pooled held-out scores is treated as a loss.
    """
    units = table.units
    rows, shares = table.kept()
    share = jnp.asarray(units.share)
    order = jnp.argsort(scores)
    ranked = scores[order]
    prevalence = share @ y / jnp.sum(share)

    def least(scores: Array) -> Array:
        """The lowest score that ties."""
        return scores - tie_between(scores, scores, table.rank_tie)

    def above(amounts: Array, scores: Array) -> Array:
        totals = jnp.cumulative_sum(amounts[order][::-1], include_initial=True)[::-1]
        return totals[jnp.searchsorted(ranked, least(scores))]

    def below(amounts: Array, scores: Array) -> Array:
        totals = jnp.cumulative_sum(amounts[order], include_initial=True)
        return totals[jnp.searchsorted(least(ranked), scores, side="right")]

    calls, hits = above(share, scores), above(share * y, scores)
    precision = safe_divide(hits, calls)

    # The pooled scores come from different models. Correct for pairs that one model orders otherwise.
    others, own, theirs, scale = _partners(table, after)
    pooled = scores[rows][others][:, :, None] >= least(scores)[rows][:, None, :, None]
    together = theirs[:, :, None] >= least(own)[..., None]
    gained = scale * shares[others][:, :, None] * (together.astype(y.dtype) - pooled.astype(y.dtype))
    more_calls = jnp.sum(gained, axis=(1, 3))
    surplus = jnp.einsum("pors,pos->pr", gained, y[rows][others]) - precision[rows] * more_calls
    all_calls = jnp.maximum(calls[rows] + more_calls, scale * share[rows])
    paired = precision[rows] + safe_divide(surplus, all_calls)
    positives = shares * y[rows]
    reversed_share = -safe_divide(jnp.vdot(positives, safe_divide(more_calls, calls[rows])), positives.sum())
    extra: Array = jnp.zeros_like(share).at[rows].add(positives * (jnp.clip(paired, 0, 1) - precision[rows]))
    extra = safe_divide(extra, share)
    estimate = safe_divide(share @ (y * precision + extra), share @ y)

    # A row also moves the precision of each positive below it, by as much as its removal would.
    reach = safe_divide(share * y, jnp.maximum(calls - share, share))

    def term(side: Array | float, scores: Array) -> Array:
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
    errors += safe_divide(extra, prevalence)
    errors -= share @ errors / jnp.sum(share)
    return estimate + units.mean_within(units.total(errors)), changes, reversed_share, prevalence


class RankingMetric(ScoreMetric):
    _range = (0.0, 1.0)
    _chance = 0.5
    _fewest = 3

    def _title(self, joint: JointMoments) -> str:
        title = self._label
        if joint.unit == "group" and isinstance(self, PairRanking):
            title += " on pairs from different groups"
        return f"{title} (macro)" if joint.decoder.views > 1 else title

    def _linear(self, joint: JointMoments) -> Linear:
        trials = not_none(joint.trials)[0]
        return super()._linear(joint)._replace(trials=trials, unseen=1 / (4 * joint.size**2))

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        """Wilson's limits at the sample size that has this variance, or at twice the trials if that is 0."""
        trials, estimate = not_none(linear.trials), linear.estimate
        prior = 1 / (2 * joint.size * trials)
        t = quantile(delta, trials)
        k = t**2 * (standard_error(s) ** 2 + prior) / (estimate * (1 - estimate) + 2 * prior * trials)
        lower, upper = _score_limits(estimate, k, 0)
        xp = namespace(lower)
        return xp.minimum(lower, estimate), xp.maximum(upper, estimate)


class PairRanking(RankingMetric):
    def _terms(self, table: ScoreTable) -> Terms:
        table = jax.lax.stop_gradient(table)
        return _ranking_by_folds(table) if table.band is None else _ranking_by_band(table)


class AUC(PairRanking):
    """The area under the ROC curve, with each pair ranked by the one model that saw neither of its rows.

    For many classes it is the mean over each class against the rest.
    """

    _name, _label = "roc_auc", "AUC"
    _reads, _instead = "classes", 'Use "concordance", which for a y of two values is the AUC.'


class Concordance(PairRanking):
    """The share of pairs with different y that the predictions put in the right order. A tie counts ½.

    For a `Survival` it is Harrell's C: of two rows, the one known to end first should have the higher risk.
    """

    _name, _label = "concordance", "Concordance"
    _reads, _instead = "value", 'Use "roc_auc".'

    def _checked(self, decoder: Decoder) -> Module:
        if decoder.censored:
            return self
        if not (decoder.classes or decoder.has_one_target):
            raise ValueError(
                "concordance needs one number in each row of y. Pass censored outcomes as js.Survival(time, "
                "event): a censored time is only a lower limit, so one column of it would give a wrong "
                "number."
            )
        return super()._checked(decoder)


class AveragePrecision(RankingMetric):
    """The area under the precision–recall curve: the mean precision at the positive rows' scores.

    Its baseline is the share of positives. For many classes it is the mean over each against the rest.
    """

    _name, _label = "average_precision", "Average precision"
    _reads, _instead = "classes", 'Use "concordance".'

    def _terms(self, table: ScoreTable) -> Terms:
        table = jax.lax.stop_gradient(table)
        by_class = jax.vmap(_average_precision, (None, -1, -1, -1))
        found = by_class(table, table.scores, table.outcomes, table.after)
        values, changes, reversed_share, prevalence = (each.mean(axis=0) for each in found)
        # A comparison of scores would lose the NaN of a failed refit.
        values = jnp.where(jnp.isnan(table.scores).any(), jnp.nan, values)
        changes = jnp.where(jnp.isnan(table.after).any(axis=-1), jnp.nan, changes)
        trials, flags = rarer_side(table)
        flags = flags.add(NOT_POOLED, flags.ok & (reversed_share > _MOST_REVERSED))
        return Terms(values, table.of_units(changes), flags, trials=trials, baseline=prevalence)
