"""How metrics read a refit's predictions: as classes, as scores, and as statistics to average."""

import math
import numbers
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits
from jaxstab._contracts.predictions import Outline, probabilities, require_mean, unpacked
from jaxstab._core.numerics import safe_sqrt, unit_scale
from jaxstab._core.pytree import (
    Array,
    Module,
    Numeric,
    PyTree,
    evolve,
    is_concrete,
    not_none,
    plain_values,
    take,
)
from jaxstab._data.problem import Problem
from jaxstab._data.survival import Survival
from jaxstab._engine.candidates import Candidate
from jaxstab._engine.faults import mark_failed
from jaxstab._engine.held_out import PairStatistic, Side
from jaxstab._engine.units import Shares
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast
from jaxstab.losses import _predicted_class

# Two scores of one fit tie if they are closer than this share of the range of its scores.
_TIED_SHARE = 1e-5


class Decoder(Module):
    """How a learner's outputs and y are read. With a `positive` class, all others count as one."""

    output: str
    classes: int  # 0 for a learner of values
    shape: tuple[int, ...] | None  # of a row of y, if y is one array
    has_offset: bool
    censored: bool  # the scores are then risks, and a scorer's y is each row's `urgency`
    outline: Outline | None = None
    positive: int | None = None
    threshold: Numeric | None = None
    tie: Array | None = None  # scores so close are equal but for rounding

    @property
    def has_one_target(self) -> bool:
        return self.shape is not None and math.prod(self.shape) == 1

    @property
    def sides(self) -> int:
        """The number of classes, with all but a `positive` one merged."""
        return self.classes if self.positive is None else 2

    @property
    def viewed(self) -> np.ndarray:
        """The classes that are scored against the rest."""
        return np.arange(self.classes) if self.positive is None else np.array([self.positive])

    @property
    def views(self) -> int:
        """The number of scores that a prediction gives."""
        return max(len(self.viewed), 1)

    def side(self, y: Array) -> Array:
        return y if self.positive is None else (y == self.positive).astype(np.int32)

    def predicted(self, prediction: Array) -> Array:
        if self.threshold is None:
            return self.side(_predicted_class(prediction, self.output, self.tie))
        return self.exceeds(self.scores(prediction)[0]).astype(np.int32)

    def exceeds(self, scores: Array) -> Array:
        cut = not_none(self.threshold)
        if self.output == "logits":
            cut = jax.scipy.special.logit(cut)
        return scores > cut + (0 if self.tie is None else self.tie)

    def scores(self, prediction: Array) -> Array:
        """A value, or for each viewed class its probability, log-odds or margin against the rest."""
        flat = require_mean(unpacked(self.outline, prediction)).reshape(-1)
        if len(flat) == 1 and self.positive == 0:
            return 1 - flat if self.output == "probabilities" else -flat
        if len(flat) == 1:
            return flat
        if self.output == "probabilities" or (self.output == "margin" and len(flat) > 2):
            return flat[self.viewed]
        others = jnp.where(self.viewed[:, None] == np.arange(len(flat)), -math.inf, flat[None])
        return flat[self.viewed] - jax.nn.logsumexp(others, axis=1)

    def targets(self, y: Array, dtype: np.dtype) -> Array:
        """What the null learner averages, for all rows."""
        return jax.nn.one_hot(y, self.classes, dtype=dtype) if self.classes else y.reshape(len(y), -1)

    def outcomes(self, y: Array, dtype: np.dtype) -> Array:
        """What `scores` should rank, of shape (rows, views)."""
        if not self.classes:
            return y.reshape(-1, 1).astype(y.dtype if self.censored else dtype)
        return (y[:, None] == self.viewed.astype(y.dtype)[None]).astype(dtype)

    def order(self, first: Array, second: Array, dtype: np.dtype) -> Array:
        """1 if the first outcome should score higher, −1 if lower, and 0 if that is unknown."""
        order = jnp.sign(first - second).astype(dtype)
        return jnp.where(jnp.maximum(first, second) % 2 == 1, order, 0) if self.censored else order


def decoder_of(problem: Problem, positive: Any, threshold: Any) -> Decoder:
    output, classes = problem.learner.output, problem.learner.classes
    decoder = Decoder(
        output,
        classes=0 if output == "value" else len(classes),
        shape=problem.y.shape[1:] if hasattr(problem.y, "shape") else None,
        has_offset="offset" in problem.metadata,
        censored=isinstance(problem.y, Survival),
        outline=problem.outline,
    )
    if output == "value":
        if not (positive is threshold is None):
            raise ValueError("positive= and threshold= are for a classifier; this learner predicts values.")
        return decoder
    code = 1 if len(classes) == 2 else None
    if positive is not None:
        label = plain_values(positive) if isinstance(positive, np.generic) else positive
        if np.ndim(label) or label not in classes:
            raise ValueError(f"positive must be one of the classes {classes}; got {positive!r}.")
        code = classes.index(label)
    if threshold is not None and code is None:
        raise ValueError(f"With {len(classes)} classes, a threshold needs its class, as positive=.")
    if threshold is not None and is_concrete(threshold):
        is_number = isinstance(threshold, numbers.Real) or getattr(threshold, "shape", None) == ()
        if not (is_number and (np.isfinite(threshold) if output == "margin" else 0 < threshold < 1)):
            wanted = "a margin" if output == "margin" else "a probability between 0 and 1"
            raise ValueError(f"For this learner, threshold must be {wanted}; got {threshold!r}.")
        threshold = float(threshold)
    return decoder.replace(positive=code, threshold=cast(threshold, problem.dtype))


class Statistic(Module):
    """Numbers that each row gives, whose means make up a metric."""

    _needs_null: ClassVar[bool] = False

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        """A vector of those that depend on the refit. With `_needs_null`, `null` is its mean target."""
        raise NotImplementedError

    def _fixed(self, decoder: Decoder, y: PyTree, units: Shares) -> Array:
        """The units' totals of those that do not, of shape (units, count)."""
        return jnp.zeros((units.count, 0), units.share.dtype)


class Subgroups(Module):
    """Row r is in subgroup `codes[r]` of `count`, and has the `share` there that `Shares` would give."""

    codes: Array
    share: Array
    count: int
    are_groups: bool  # their units are then the rows


class FirstPass(NamedTuple):
    """What one learner's leave-one-out pass gave."""

    values: tuple[Array, ...]  # for each statistic: (rows, moving ones)
    means: tuple[Array, ...]  # for each statistic: (moving and fixed ones, units)
    reported: PyTree  # the predictions, as probabilities where there are any
    scores: Array | None  # (rows, views)
    tie: Array | None
    rank_tie: Array | None  # between two scores of one fit
    # For each set left out, the weighted sum of its targets and then their weight; and the same of all.
    null: tuple[Array, Array] | None


class PairValues(NamedTuple):
    """What the fit without two units gives. Each pair of arrays is for the unit j and then i."""

    changes: tuple[Array, Array]  # in the unit's total of each statistic
    concordance: Array | None
    tables: dict[str, tuple[Array, Array]]


def rightly_ranked(lead: Array, order: Array, tie: Array) -> Array:
    """1, ½ or 0 as a `lead` in score agrees with the sign `order`, is a tie, or disagrees."""
    return jnp.where(jnp.abs(lead) <= tie, 0.5, (lead * order > 0).astype(lead.dtype))


def tie_between(first: Array, second: Array, rounding: Array | None) -> Array:
    relative = 4 * float(jnp.finfo(first.dtype).eps) * (jnp.abs(first) + jnp.abs(second))
    return relative if rounding is None else relative + rounding


@cached_jit
def _rank_tie(decoder: Decoder, rounding: Array, refits: Refits) -> Array:
    """The width of a tie within one fit: `rounding` allows for an intercept, which its scores share."""
    scores = jax.vmap(decoder.scores)(jax.lax.stop_gradient(refits.fitted()))
    spread = jnp.max(jnp.ptp(scores, axis=0))
    least = 32 * float(jnp.finfo(rounding.dtype).eps)
    return jnp.where(spread > least, jnp.clip(_TIED_SHARE * spread, least, rounding), rounding)


def _mean_of(sums: Array) -> Array:
    return sums[:-1] / sums[-1]


def _as_set(side: Side) -> Side:
    if side.is_row is not None:
        return side
    rows, y, after = take((side.rows, side.y, side.after), None)
    return side._replace(rows=rows, y=y, after=after, is_row=jnp.ones(1, bool))


def _shares(side: Side, share: Array) -> Array:
    return jnp.where(not_none(side.is_row), share[side.rows], 0)


class Scorer(PairStatistic):
    """Reads from every refit the `statistics`, and if it `ranks` the concordance of a pair's rows.

    `keeps` names the tables to fill: the rows' scores "after" the removal, their "changes" in the
    statistics, and the "scale" of the scores at the `points`.
    """

    decoder: Decoder
    statistics: tuple[Statistic, ...]
    units: Shares
    y: PyTree
    ranks: bool
    keeps: tuple[str, ...]
    by: Subgroups | None
    first: Any = None  # the `FirstPass`, once it has run
    point_shares: Array | None = None

    def _values(self, tie: Array | None, prediction: Array, null: Any, y: PyTree) -> list[Array]:
        decoder = evolve(self.decoder, tie=tie, outline=None)
        prediction = unpacked(self.decoder.outline, prediction)
        dtype = self.units.share.dtype
        return [each._moving(decoder, prediction, null, y).astype(dtype) for each in self.statistics]

    def means(self, values: tuple[Array, ...], units: Shares) -> tuple[Array, ...]:
        means = []
        for statistic, own in zip(self.statistics, values, strict=True):
            # An infinite loss in one subgroup must not spoil the others.
            moving = units.total(jnp.where(units.share[:, None] > 0, own, 0))
            fixed = statistic._fixed(self.decoder, self.y, units)
            means.append(units.mean_within(jnp.hstack([moving, fixed])).T)
        return tuple(means)

    def first_pass(self, candidate: Candidate) -> FirstPass:
        held_out = candidate.held_out
        first = self._first_pass(held_out.rounding, held_out.singles.prediction, candidate.losses)
        if self.ranks and self.decoder.classes and first.tie is not None:
            return first._replace(rank_tie=_rank_tie(self.decoder, first.tie, held_out.refits))
        return first

    @cached_jit
    def _first_pass(self, tie: Array | None, predictions: Array, losses: Array) -> FirstPass:
        decoder, units, dtype = self.decoder, self.units, self.units.share.dtype
        scores = null = nulls = None
        if "after" in self.keeps:
            scores = jax.vmap(decoder.scores)(predictions)
            if not decoder.classes:
                least = 16 * float(jnp.finfo(dtype).eps)
                size = jnp.nanmax(jnp.abs(predictions if decoder.censored else self.y)).astype(dtype)
                tie = jnp.maximum(least if tie is None else tie, least) * size
        if any(each._needs_null for each in self.statistics):
            targets = jnp.pad(decoder.targets(self.y, dtype), ((0, 0), (0, 1)), constant_values=1)
            own = sums = targets * units.in_fit[:, None]
            if (sets := units.left_out) is not None:
                sums = jnp.asarray(sets.reduce(sums, "sum"))
                own = sums[sets.codes]
            null = sums, jnp.sum(sums, axis=0)
            nulls = jax.vmap(_mean_of)(null[1][None] - own)
        values = tuple(jax.vmap(self._values, (None, 0, 0, 0))(tie, predictions, nulls, self.y))
        reported = unpacked(decoder.outline, predictions)
        if decoder.output in ("logits", "probabilities"):
            reported = jax.vmap(lambda each: probabilities(each, decoder.output))(predictions)
        failed = jnp.isnan(losses if units.grouping is None else losses[units.grouping.codes])
        values, reported, scores = jax.tree.map(
            lambda leaf: mark_failed(leaf, failed.astype(np.int32)), (values, reported, scores)
        )
        tie = jax.lax.stop_gradient(tie)
        return FirstPass(values, self.means(values, units), reported, scores, tie, tie, null)

    def _changes(self, side: Side, null: Array | None) -> Array:
        if not self.statistics:
            return jnp.zeros((len(side.rows), 0), self.units.share.dtype)
        after = jax.vmap(self._values, (None, 0, None, 0))(self.first.tie, not_none(side.after), null, side.y)
        return jnp.hstack(after) - jnp.hstack(take(self.first.values, side.rows))

    def _total(self, side: Side, changes: Array) -> Array:
        units = self.units
        if not units.plain:
            changes = changes * _shares(side, units.share)[:, None]
        total = jnp.sum(changes, axis=0)
        return total if units.folds is None else total * units.fold_scale

    def _concordance(self, j: Side, i: Side, scores_j: Array, scores_i: Array) -> Array:
        """For each view, the weight of the pairs of rows that are ranked rightly; then that of all pairs.

        The same follows for the pairs within a subgroup: for a row its own, and for a group each in turn.
        """
        decoder, dtype = self.decoder, scores_j.dtype
        of_j, of_i = (
            decoder.outcomes(self.y[side.rows] if decoder.censored else side.y, dtype) for side in (j, i)
        )
        order = decoder.order(of_j[:, None], of_i[None], dtype)
        first, second = scores_j[:, None], scores_i[None]
        right = rightly_ranked(first - second, order, tie_between(first, second, self.first.rank_tie))

        def by_row(share: Array, paired: Array | bool = True) -> Array:
            weights = jnp.where(paired, _shares(j, share)[:, None] * _shares(i, share)[None], 0)
            partners = jnp.abs(order) * weights[:, :, None]
            return jnp.hstack([jnp.sum(each, axis=1) for each in (partners * right, partners)])

        whole = by_row(self.units.share).sum(axis=0)
        if (by := self.by) is None:
            return whole
        within = by_row(by.share, by.codes[j.rows][:, None] == by.codes[i.rows][None])
        if self.units.grouping is not None:
            within = jax.nn.one_hot(by.codes[j.rows], by.count, dtype=dtype).T @ within
        return jnp.append(whole, within)

    def _kept(self, side: Side, values: Array) -> Array:
        """The rows' values that a table keeps: a few of a group's, and all of a fold's, with padding."""
        units = self.units
        if units.left_out is None:
            return values
        places = units.kept_places()[side.unit] if units.folds is None else np.arange(units.width)
        return values[jnp.minimum(places, len(values) - 1)]

    def _scale(self, predictions: Array) -> Array:
        """The mean and the standard deviation of the scores at the points."""
        shares = not_none(self.point_shares)
        scores = jax.vmap(self.decoder.scores)(jax.lax.stop_gradient(predictions)).astype(shares.dtype)
        origin = scores[jnp.argmax(shares)]  # so that a constant has no spread
        scores -= origin[None]
        mean = shares @ scores
        size = unit_scale(scores, axis=0)
        deviation = size * safe_sqrt(shares @ ((scores - mean[None]) / size[None]) ** 2)
        return jnp.stack([origin + mean, deviation])

    def of_pair(self, j: Side, i: Side) -> tuple[PairValues, Array]:
        j, i = _as_set(j), _as_set(i)
        null = concordance = None
        if self.first.null is not None:
            own, total = self.first.null
            null = _mean_of(total - own[j.unit] - own[i.unit])
        on_j, on_i = self._changes(j, null), self._changes(i, null)
        tables = {}
        if self.ranks or "after" in self.keeps:
            score = jax.vmap(self.decoder.scores)
            scores_j, scores_i = (score(not_none(side.after)).astype(on_j.dtype) for side in (j, i))
        if self.ranks:
            concordance = self._concordance(j, i, scores_j, scores_i)
        if "after" in self.keeps:
            tables["after"] = self._kept(j, scores_j), self._kept(i, scores_i)
        if "changes" in self.keeps:
            tables["changes"] = self._kept(j, on_j), self._kept(i, on_i)
        if "scale" in self.keeps:
            tables["scale"] = (self._scale(not_none(j.at_points)),) * 2
        return PairValues((self._total(j, on_j), self._total(i, on_i)), concordance, tables), jnp.int32(0)
