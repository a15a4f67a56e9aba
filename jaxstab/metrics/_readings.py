"""What metrics read from a refit's predictions: classes, scores and the statistics that they average."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits
from jaxstab._contracts.predictions import Outline, require_mean, unpacked
from jaxstab._core.numerics import safe_sqrt, unit_scale
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, not_none, take
from jaxstab._engine.candidates import Candidate
from jaxstab._engine.faults import mark_failed
from jaxstab._engine.held_out import PairStatistic, Side
from jaxstab._engine.units import Shares
from jaxstab._new_rows.jackknife import probabilities
from jaxstab._runtime.compilation import cached_jit
from jaxstab.losses import _predicted_class


class Decoder(Module):
    """How a learner's outputs are read. With a `positive` class, all others count as one.

    `classes` is 0 for a learner of values. Scores within `tie` of each other are equal but for rounding.
    """

    output: str
    classes: int
    positive: int | None
    threshold: Numeric | None = None
    tie: Array | None = None
    grouped: bool = False
    # The scores are risks, and a scorer's y is each row's `urgency`.
    censored: bool = False
    outline: Outline | None = None

    @property
    def sides(self) -> int:
        """The number of classes that are told apart."""
        return self.classes if self.positive is None else 2

    @property
    def views(self) -> int:
        """The number of scores that a prediction gives."""
        return self.sides if self.sides > 2 else 1

    def side(self, y: Array) -> Array:
        return y if self.positive is None else (y == self.positive).astype(np.int32)

    def called(self, prediction: Array) -> Array:
        """The side that a prediction stands for."""
        if self.threshold is None:
            return self.side(_predicted_class(prediction, self.output, self.tie))
        return self.exceeds(self.scores(prediction)[0]).astype(np.int32)

    def exceeds(self, scores: Array) -> Array:
        """Whether scores lie above the threshold."""
        cut = not_none(self.threshold)
        cut = jax.scipy.special.logit(cut) if self.output == "logits" else cut
        return scores > cut + (0 if self.tie is None else self.tie)

    def margin(self, prediction: Array) -> Array:
        """How far the positive class's log-odds, or its margin, lie above those of the threshold."""
        margin, cut = self.scores(prediction)[0], self.threshold
        if self.output == "probabilities":
            margin = jax.scipy.special.logit(margin)
        if cut is not None:
            margin -= cut if self.output == "margin" else jax.scipy.special.logit(cut)
        return margin if self.tie is None else jnp.where(jnp.abs(margin) <= self.tie, 0, margin)

    def scores(self, prediction: Array) -> Array:
        """A value, or for each class that is viewed its probability, log-odds or margin against the rest."""
        flat = require_mean(unpacked(self.outline, prediction)).reshape(-1)
        if len(flat) == 1:
            return flat if self.positive != 0 else (1 - flat if self.output == "probabilities" else -flat)
        viewed = np.arange(len(flat)) if self.positive is None else np.array([self.positive])
        if self.output == "probabilities" or (self.output == "margin" and len(flat) > 2):
            return flat[viewed]
        others = jnp.where(viewed[:, None] == np.arange(len(flat))[None], -math.inf, flat[None])
        return flat[viewed] - jax.nn.logsumexp(others, axis=1)

    def targets(self, y: Array, dtype: np.dtype) -> Array:
        """What the null learner averages, for all rows."""
        return jax.nn.one_hot(y, self.classes, dtype=dtype) if self.classes else y.reshape(len(y), -1)

    def outcomes(self, y: Array, dtype: np.dtype) -> Array:
        """What `scores` should rank, for all rows: of shape (rows, views)."""
        if not self.classes:
            return y.reshape(-1, 1).astype(y.dtype if self.censored else dtype)
        viewed = np.arange(self.classes) if self.positive is None else np.array([self.positive])
        return (y[:, None] == viewed.astype(y.dtype)[None]).astype(dtype)

    def order(self, first: Array, second: Array, dtype: np.dtype) -> Array:
        """Of two outcomes: 1 if the first should score higher, −1 if lower, and 0 if that is unknown."""
        order = jnp.sign(first - second).astype(dtype)
        return jnp.where(jnp.maximum(first, second) % 2 == 1, order, 0) if self.censored else order


class Need(Module):
    """What a metric is computed from: the means of a `Statistic`, or a table of scores."""

    # A subgroup needs so many units. Shares need fewer, since their intervals rest less on a variance.
    fewest: ClassVar[int] = 20


class Statistic(Need):
    """Numbers that a row gives, whose means make up a metric."""

    # Whether `moving` reads the null learner's prediction.
    needs_null: ClassVar[bool] = False

    def moving(self, decoder: Decoder, prediction: Array, null: Array | None, y: PyTree) -> Array:
        """Those that depend on a prediction, as a vector. `null` is the kept rows' mean target."""
        raise NotImplementedError

    def fixed(self, decoder: Decoder, held_out: Array, y: PyTree, units: Shares) -> Array:
        """The units' totals of those that do not: of shape (units, count)."""
        return jnp.zeros((units.count, 0), units.share.dtype)

    def split(self, decoder: Decoder, y: PyTree) -> "tuple[Statistic, Array] | None":
        """If y decides which one of `moving` may not be 0: their sum, and for all rows which one that is."""
        return None


# Two scores of one fit tie if they are closer than this share of the range of its scores.
_TIED_SHARE = 1e-5


class Means(NamedTuple):
    """The units' own means of each statistic, of shape (units, count)."""

    moving: tuple[Array, ...]
    fixed: tuple[Array, ...]


class Membership(Module):
    """Row r is in the subgroup `codes[r]`, of `count`, and has the `share` there that `Shares` would give."""

    codes: Array
    share: Array
    count: int


class FirstPass(NamedTuple):
    """What one learner's leave-one-out pass gave."""

    values: tuple[Array, ...]  # for each statistic: (rows, moving ones)
    means: Means
    reported: PyTree  # the predictions, as probabilities where there are any
    scores: Array  # (rows, views)
    tie: Array | None
    rank_tie: Array | None  # between two scores of one fit
    # For each set left out, the weighted sum of its targets, and then their weight; and the same of all.
    null: tuple[Array, Array] | None


class PairScores(NamedTuple):
    """Of the fit without units i and j."""

    on_j: Array  # the changes in the statistics
    on_i: Array
    concordance: Array  # for each view, the weight of the partners ranked rightly; then that of all
    scores_j: Array  # (kept rows, views). A fold's are among zeros for the other rows
    scores_i: Array
    scale: Array  # (2, views): the mean and the standard deviation of the scores on the reference rows
    within: Array  # `concordance`, of the partners in one subgroup
    changes_j: Array  # for subgroups: (kept rows, statistics)
    changes_i: Array


def rightly_ranked(lead: Array, order: Array, tie: Array) -> Array:
    """1, ½ or 0 as a `lead` in score agrees with the sign `order`, is a tie, or disagrees."""
    return jnp.where(jnp.abs(lead) <= tie, 0.5, (lead * order > 0).astype(lead.dtype))


def tie_between(first: Array, second: Array, rounding: Array | None) -> Array:
    relative = 4 * float(jnp.finfo(first.dtype).eps) * (jnp.abs(first) + jnp.abs(second))
    return relative if rounding is None else relative + rounding


def _mean_of(sums: Array) -> Array:
    return sums[:-1] / sums[-1]


class Scorer(Module):
    """`ranks` asks for the concordance of the rows of a pair, and `keeps` for their scores.

    `by` asks for what subgroups need too: their own concordance, and the rows' changes.
    """

    decoder: Decoder
    statistics: tuple[Statistic, ...]
    units: Shares
    y: PyTree
    ranks: bool
    keeps: bool
    by: Membership | None = None
    reference_shares: Array | None = None

    def entries(self, statistics: int) -> int:
        """Roughly the numbers that reading one pair holds."""
        width, views = self.units.width, self.decoder.views
        references = 0 if self.reference_shares is None else len(self.reference_shares)
        scores = max(width, self.units.kept_count) * self.keeps + width**2 * self.ranks + references
        rows = width if self.by is None else max(width, self.units.kept_count)
        return max(1, rows * statistics + views * scores)

    def values(self, tie: Array | None, prediction: Array, null: Array | None, y: PyTree) -> list[Array]:
        decoder = evolve(self.decoder, tie=tie, outline=None)
        prediction = unpacked(self.decoder.outline, prediction)
        return [
            s.moving(decoder, prediction, null, y).astype(self.units.share.dtype) for s in self.statistics
        ]

    def means(self, values: tuple[Array, ...], held_out: PyTree) -> Means:
        units = self.units
        # An infinite loss in one subgroup must not spoil the others.
        moving = (units.total(jnp.where(units.share[:, None] > 0, each, 0)) for each in values)
        fixed = (each.fixed(self.decoder, held_out, self.y, units) for each in self.statistics)
        return Means(tuple(map(units.mean_within, moving)), tuple(map(units.mean_within, fixed)))

    def first_pass(self, candidate: Candidate) -> FirstPass:
        held_out, losses = candidate.held_out, candidate.losses
        if self.units.grouping is not None:
            losses = losses[self.units.grouping.codes]
        first = self._first_pass(held_out.rounding, held_out.singles.prediction, losses)
        if self.ranks and self.decoder.classes and first.tie is not None:
            return first._replace(rank_tie=self._rank_tie(first.tie, held_out.refits))
        return first

    @cached_jit
    def _rank_tie(self, rounding: Array, refits: Refits) -> Array:
        """A fast path's `rounding` is that of an intercept of size 1, which two scores of one fit share."""
        scores = jax.vmap(self.decoder.scores)(jax.lax.stop_gradient(refits.fitted()))
        spread = jnp.max(jnp.ptp(scores, axis=0))
        least = 32 * float(jnp.finfo(rounding.dtype).eps)
        return jnp.where(spread > least, jnp.clip(_TIED_SHARE * spread, least, rounding), rounding)

    @cached_jit
    def _first_pass(self, tie: Array | None, predictions: Array, losses: Array) -> FirstPass:
        dtype = self.units.share.dtype
        null = nulls = None
        if not self.decoder.classes and self.keeps:
            least = 16 * float(jnp.finfo(dtype).eps)
            size = jnp.nanmax(jnp.abs(predictions if self.decoder.censored else self.y)).astype(dtype)
            tie = jnp.maximum(least if tie is None else tie, least) * size
        if any(each.needs_null for each in self.statistics):
            targets = jnp.pad(self.decoder.targets(self.y, dtype), ((0, 0), (0, 1)), constant_values=1)
            sums: Array = targets * self.units.in_fit[:, None]
            own = sums
            if (sets := self.units.left_out) is not None:
                sums = sets.reduce(sums, "sum")
                own = sums[sets.codes]
            null = sums, jnp.sum(sums, axis=0)
            nulls = jax.vmap(_mean_of)(null[1][None] - own)
        failed = jnp.isnan(losses).astype(np.int32)
        found = jax.vmap(self.values, (None, 0, 0, 0))(tie, predictions, nulls, self.y)
        values = tuple(mark_failed(each, failed) for each in found)
        reported = unpacked(self.decoder.outline, predictions)
        if self.decoder.output in ("logits", "probabilities"):
            reported = jax.vmap(lambda each: probabilities(each, self.decoder.output))(predictions)
        none, scored = jnp.zeros((len(losses), 0), dtype), self.keeps or self.decoder.classes
        tie = jax.lax.stop_gradient(tie)
        return FirstPass(
            values,
            self.means(values, predictions),
            jax.tree.map(lambda leaf: mark_failed(leaf, failed), reported),
            mark_failed(jax.vmap(self.decoder.scores)(predictions), failed) if scored else none,
            tie,
            tie,
            null,
        )


class PairScorer(PairStatistic):
    """What a scorer takes from the refit without two units, given its `first` pass."""

    scorer: Scorer
    first: FirstPass

    def _with_rows(self, side: Side) -> Side:
        """A single row as a set of one."""
        if side.is_row is not None:
            return side
        rows, y, after = take((side.rows, side.y, side.after), None)
        return side._replace(rows=rows, y=y, after=after, is_row=jnp.ones(1, bool))

    def _shares(self, side: Side, share: Array) -> Array:
        return jnp.where(not_none(side.is_row), share[side.rows], 0)

    def _changes(self, side: Side, null: Array | None) -> Array:
        """Of each row's statistics."""
        if not self.scorer.statistics:
            return jnp.zeros((len(side.rows), 0), self.scorer.units.share.dtype)
        values = jax.vmap(self.scorer.values, (None, 0, None, 0))
        after = values(self.first.tie, not_none(side.after), null, side.y)
        return jnp.concatenate(after, axis=1) - jnp.concatenate(take(self.first.values, side.rows), axis=1)

    def _total(self, side: Side, changes: Array) -> Array:
        units = self.scorer.units
        total = jnp.sum(
            changes if units.plain else changes * self._shares(side, units.share)[:, None], axis=0
        )
        return total if units.folds is None else total * units.fold_scale

    def _concordance(self, j: Side, i: Side, scores_j: Array, scores_i: Array) -> tuple[Array, Array]:
        """Of all partners, and of those in one subgroup: for a row its own, and for a group each in turn."""
        scorer, decoder, dtype = self.scorer, self.scorer.decoder, scores_j.dtype
        of_j, of_i = (
            decoder.outcomes(scorer.y[side.rows] if decoder.censored else side.y, dtype) for side in (j, i)
        )
        order = decoder.order(of_j[:, None], of_i[None], dtype)
        first, second = scores_j[:, None], scores_i[None]
        right = rightly_ranked(first - second, order, tie_between(first, second, self.first.rank_tie))

        def weights(share: Array) -> Array:
            return self._shares(j, share)[:, None] * self._shares(i, share)[None]

        def counts(weights: Array, axis: int | tuple[int, ...]) -> Array:
            partners = jnp.abs(order) * weights[:, :, None]
            return jnp.concatenate([jnp.sum(each, axis) for each in (partners * right, partners)], axis=-1)

        whole = counts(weights(scorer.units.share), (0, 1))
        if (by := scorer.by) is None:
            return whole, jnp.zeros(0, dtype)
        together = jnp.where(by.codes[j.rows][:, None] == by.codes[i.rows][None], weights(by.share), 0)
        if scorer.units.grouping is None:
            return whole, counts(together, (0, 1))
        subgroups = jax.nn.one_hot(by.codes[j.rows], by.count, dtype=dtype)
        return whole, jnp.ravel(subgroups.T @ counts(together, 1))

    def _kept(self, side: Side, scores: Array) -> Array:
        units = self.scorer.units
        if units.folds is not None:
            zeros = jnp.zeros((units.kept_count, scores.shape[1]), scores.dtype)
            return zeros.at[jnp.where(not_none(side.is_row), side.rows, len(zeros))].set(scores, mode="drop")
        if units.grouping is None:
            return scores
        return scores[jnp.minimum(units.kept_places()[side.unit], len(scores) - 1)]

    def _scale(self, predictions: Array) -> Array:
        shares = not_none(self.scorer.reference_shares)
        scores = jax.vmap(self.scorer.decoder.scores)(jax.lax.stop_gradient(predictions)).astype(shares.dtype)
        origin = scores[jnp.argmax(shares)]  # so that a constant has no spread
        scores -= origin[None]
        mean = shares @ scores
        size = unit_scale(scores, axis=0)
        deviation = size * safe_sqrt(shares @ ((scores - mean[None]) / size[None]) ** 2)
        return jnp.stack([origin + mean, deviation])

    def of_pair(self, j: Side, i: Side) -> tuple[PairScores, Array]:
        scorer = self.scorer
        j, i = self._with_rows(j), self._with_rows(i)
        null = None
        if self.first.null is not None:
            own, total = self.first.null
            null = _mean_of(total - own[j.unit] - own[i.unit])
        none = jnp.zeros(0, scorer.units.share.dtype)
        on_j, on_i = self._changes(j, null), self._changes(i, null)
        found = PairScores(self._total(j, on_j), self._total(i, on_i), *[none] * 7)
        if scorer.by is not None:
            found = found._replace(changes_j=self._kept(j, on_j), changes_i=self._kept(i, on_i))
        if j.at_points is not None:
            found = found._replace(scale=self._scale(j.at_points))
        if scorer.ranks or scorer.keeps:
            scores_j, scores_i = (
                jax.vmap(scorer.decoder.scores)(not_none(side.after)).astype(none.dtype) for side in (j, i)
            )
        if scorer.ranks:
            whole, within = self._concordance(j, i, scores_j, scores_i)
            found = found._replace(concordance=whole, within=within)
        if scorer.keeps:
            found = found._replace(scores_j=self._kept(j, scores_j), scores_i=self._kept(i, scores_i))
        return found, jnp.int32(0)
