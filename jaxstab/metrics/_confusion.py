"""Metrics of a classifier's confusion matrix."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Numeric, PyTree, evolve, field, not_none
from jaxstab._engine.units import Shares
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import default_interval, dependence, wilson_limits
from jaxstab.metrics._means import Limits, Linear, Metric
from jaxstab.metrics._moments import JointMoments, effective_count, heavy_count, quantile
from jaxstab.metrics._scoring import Decoder, Statistic

# By the name of a count: for each side, the combination of the statistics that gives it.
Forms = dict[str, np.ndarray]
# The statistics of a true positive, a false negative, a false positive and a true negative.
_CELLS = np.array([[1, 0, 0, 1], [0, 0, 0, 1], [0, 1, 1, 0], [0, 0, 1, 0]])


class Called(Statistic):
    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        return decoder.predicted(prediction)[None]


class Confusion(Statistic):
    """For two classes, true and false positives; for more, each one's hits and calls. Then y, one-hot."""

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        called, truth = decoder.predicted(prediction), decoder.side(y)
        if decoder.sides == 2:
            return (called == 1) & (truth == np.array([1, 0], np.int32))
        calls = called == np.arange(decoder.sides, dtype=np.int32)
        return jnp.concatenate([calls & (called == truth), calls])

    def _fixed(self, decoder: Decoder, y: PyTree, units: Shares) -> Array:
        return units.total(jax.nn.one_hot(decoder.side(y), decoder.sides, dtype=units.share.dtype))


def _forms(joint: JointMoments) -> Forms:
    sides, dtype = joint.decoder.sides, joint.values.dtype
    if sides > 2:
        hits, calls, truth = np.split(np.eye(3 * sides, dtype=dtype), 3)
    else:
        tp, fp, negative, positive = np.eye(4, dtype=dtype)
        hits = np.array([negative - fp, tp])
        calls = np.array([negative + positive - tp - fp, tp + fp])
        truth = np.array([negative, positive])
    everything = truth.sum(axis=0)
    return {
        "hits": hits,
        "calls": calls,
        "truth": truth,
        "rejections": everything - truth - calls + hits,
        "not called": everything - calls,
        "not true": everything - truth,
        "called or true": truth + calls - hits,
        "mean of both": (truth + calls) / 2,
    }


def _amounts(joint: JointMoments, forms: np.ndarray) -> Array:
    """Each unit's part in the share of rows that each form counts. A count of none comes out as exactly 0."""
    within = forms @ joint.values
    return joint.weighted(namespace(within).where(within > 16 * float(np.finfo(forms.dtype).eps), within, 0))


def balance_bias(joint: JointMoments) -> Array:
    """For each class, the bias in its recall that comes of a held-out row leaving its class one short."""
    forms = _forms(joint)
    truth = forms["truth"] @ joint.values
    moves = forms["hits"] @ joint.sums.influence.T
    count = truth.sum(axis=1)
    by_its_own = safe_divide((truth * moves).sum(axis=1), count * (count - 1))
    return by_its_own - safe_divide(moves.sum(axis=1), count * (joint.plan.n - 1))


def _gamma_quantile(shape: Array, level: Array) -> Array:
    """A quantile of Gamma(1), (2) or (3) below its median, by Newton's method on the log of its series."""
    xp = namespace(shape, level)
    orders = np.arange(1, 16, dtype=level.dtype)
    target = xp.log(level * xp.where(shape > 2, 6, shape))
    log_x = target / shape
    for _ in range(3):
        series = 1 + xp.sum(xp.cumprod(xp.exp(log_x) / (shape + orders)))
        log_x = log_x - (shape * log_x - xp.exp(log_x) + xp.log(series) - target) * series / shape
    return xp.exp(log_x)


def _proportion_limits(estimate: Array, trials: Numeric, added: Array, t: Array, delta: Array) -> Limits:
    """Wilson's limits, with the dependence `added` in two ways, and Poisson's for a count of 1, 2 or 3."""
    xp = namespace(estimate, added)

    def towards_zero(share: Array, limit: Array) -> Array:
        count = xp.round(share * trials)
        if xp is np and count > 3:
            return limit
        rare = xp.minimum(limit, _gamma_quantile(xp.clip(count, 1, 3), delta / 2) / trials)
        return xp.where(count == 0, 0, xp.where(count > 3, limit, rare))

    lower, upper = wilson_limits(estimate, trials, added, t)
    return towards_zero(estimate, lower), 1 - towards_zero(1 - estimate, 1 - upper)


def _degrees(joint: JointMoments, trials: Numeric) -> Numeric:
    """The size for Student's quantile, in a share of `trials`. Equal trials have a known variance."""
    return joint.blend(joint.size, trials) if joint.unit == "row" else trials


class ConfusionMetric(Metric):
    """A function of the confusion matrix; by default the classes' mean `_ratio` of two counts."""

    _reads, _instead = "classes", "Use a classifier, or js.losses.ZeroOne() if its values are labels."
    _range = (0.0, 1.0)
    _fewest = 3
    _ratio: ClassVar[tuple[str, str]] = ("hits", "truth")

    def _statistic(self, decoder: Decoder) -> Statistic:
        return Confusion()

    def _is_macro(self, decoder: Decoder) -> bool:
        return True

    def _at(self, forms: Forms, share: Callable[[np.ndarray], Array]) -> tuple[Array, Array]:
        """The metric and its gradient in the statistics, where each form counts this `share` of the rows."""
        top, bottom = (forms[name] for name in self._ratio)
        whole = share(bottom)
        xp = namespace(whole)
        ratios = xp.minimum(safe_divide(share(top), whole), 1)
        direction = safe_divide(top - ratios[:, None] * bottom, whole[:, None]).mean(axis=0)
        return xp.where(xp.all(whole > 0), ratios.mean(), math.nan), direction

    def _linear(self, joint: JointMoments) -> Linear:
        xp = namespace(joint.values)
        forms = _forms(joint)
        if not self._is_macro(joint.decoder):
            forms = {name: each[1:] for name, each in forms.items()}
        estimate, direction = self._at(forms, lambda form: _amounts(joint, form).sum(axis=1))
        amounts = _amounts(joint, forms[self._ratio[1]])
        inverse = 1 / xp.maximum(joint.blend(effective_count(amounts), heavy_count(amounts)), 1)
        trials = xp.minimum(len(inverse) / xp.mean(inverse), joint.size)
        span = self._range[1] - self._range[0]
        return Linear(estimate, direction, trials, span**2 * xp.mean(inverse**2) / len(inverse))

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        """A proportion's limits, at the trials that have this variance. `unseen` serves if none shows."""
        low, high = self._range
        span = high - low
        trials = not_none(linear.trials)
        t = quantile(delta, trials if self._is_macro(joint.decoder) else _degrees(joint, trials))
        share, unseen = (linear.estimate - low) / span, linear.unseen / span**2
        usual = s.variance * (s._size - 1) / (s._size * span) ** 2
        size = (share * (1 - share) + unseen * trials) / (usual + unseen)
        lower, upper = _proportion_limits(share, size, dependence(s) / span**2, t, delta)
        return low + span * lower, low + span * upper


class Accuracy(ConfusionMetric):
    """The share of rows classified rightly: one less the 0-1 loss, with its interval."""

    _name, _label = "accuracy", "Accuracy"

    def _linear(self, joint: JointMoments) -> Linear:
        direction = _forms(joint)["hits"].sum(axis=0)
        return Linear(direction @ joint.means, direction, joint.size, 1 / joint.size**2)

    def _baseline(self, joint: JointMoments) -> Numeric:
        return joint.means[-joint.decoder.sides :].max()

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        forms = _forms(joint)
        errors = (forms["truth"] - forms["hits"]).sum(axis=0)
        i = default_interval(joint.along(errors, None, self._range, zero_one=joint.unit == "row"), delta)
        return evolve(i, estimate=1 - i.estimate, lower=1 - i.upper, upper=1 - i.lower, name=self.name)


class _Share(ConfusionMetric):
    """A ratio for the positive class. With `macro`, or without such a class, it is the classes' mean."""

    macro: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return f"{self._name}_macro" if self.macro else self._name

    def _is_macro(self, decoder: Decoder) -> bool:
        return self.macro or decoder.positive is None

    def _title(self, joint: JointMoments) -> str:
        return f"{self._label} (macro)" if self._is_macro(joint.decoder) else self._label


class Recall(_Share):
    """Sensitivity: the share of positive rows that are called positive. `macro` averages over the classes."""

    _name, _label = "recall", "Sensitivity"


class Specificity(_Share):
    """The share of negative rows that are called negative. `macro` averages over the classes."""

    _name, _label = "specificity", "Specificity"
    _ratio = ("rejections", "not true")


class Precision(_Share):
    """The positive predictive value: the share of positive calls that are right. `macro` averages."""

    _name, _label = "precision", "Precision"
    _ratio = ("hits", "calls")


class NPV(_Share):
    """The negative predictive value: the share of negative calls that are right. `macro` averages."""

    _name, _label = "npv", "NPV"
    _ratio = ("rejections", "not called")


class _Jaccard(_Share):
    _ratio = ("hits", "called or true")


class F1(_Share):
    """The harmonic mean of precision and recall. `macro` averages over the classes."""

    _name, _label = "f1", "F1"
    _ratio = ("hits", "mean of both")

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        if self._is_macro(joint.decoder):
            return super()._interval(joint, delta)
        # F1 is a function of TP/(TP + FP + FN), which is a proportion.
        linear = _Jaccard()._linear(joint)
        s = joint.along(linear.direction)
        shares = (linear.estimate, *self._limits(linear, s, joint, delta))
        estimate, lower, upper = (2 * each / (1 + each) for each in shares)
        return self._finish(estimate, (lower, upper), s, delta)


class _OfTable(ConfusionMetric):
    """A function of the whole table, unchanged if all counts are doubled."""

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        if joint.decoder.sides > 2:
            return super()._interval(joint, delta)
        xp = namespace(joint.values)
        linear = self._linear(joint)
        # One row is added to each cell, so that an empty one still has a variance.
        n = joint.rows
        cells = _CELLS.astype(joint.values.dtype)
        means = (n * joint.means + cells.sum(axis=0)) / (n + 4)
        centre, direction = self._at(_forms(joint), lambda form: form @ means)
        s = joint.along(direction)
        of_rows = n * s.variance * (s._size - 1) / s._size**2 + s.estimate**2
        variance = (n * of_rows + xp.sum((cells @ direction) ** 2)) / ((n + 4) * (n + 3))
        t = quantile(delta, _degrees(joint, not_none(linear.trials)))
        reach = t * safe_sqrt(variance + dependence(s))
        limits = xp.minimum(centre - reach, linear.estimate), xp.maximum(centre + reach, linear.estimate)
        return self._finish(linear.estimate, limits, s, delta)


class BalancedAccuracy(_OfTable):
    """The mean of the classes' recalls."""

    _name, _label = "balanced_accuracy", "Balanced accuracy"

    def _baseline(self, joint: JointMoments) -> Numeric:
        return 1 / joint.decoder.sides


class MCC(_OfTable):
    """Matthews's correlation of true and predicted classes. It is 0 if only one class is predicted."""

    _name, _label = "matthews_corrcoef", "MCC"
    _range = (-1.0, 1.0)
    _chance = 0.0

    def _at(self, forms: Forms, share: Callable[[np.ndarray], Array]) -> tuple[Array, Array]:
        of_hits, of_calls, of_truth = (forms[name] for name in ("hits", "calls", "truth"))
        hits, calls, truth = map(share, (of_hits, of_calls, of_truth))
        total = truth.sum()
        spreads = [each @ (each.sum() - each) for each in (calls, truth)]
        scale = safe_sqrt(spreads[0] * spreads[1])
        value = safe_divide(hits.sum() * total - calls @ truth, scale)
        slope = total * of_hits.sum(axis=0) + (hits.sum() - calls) @ of_truth - truth @ of_calls
        stretch = safe_divide((total - calls) @ of_calls, spreads[0])
        stretch = stretch + safe_divide((total - truth) @ of_truth, spreads[1])
        return namespace(value).clip(value, -1, 1), safe_divide(slope, scale) - value * stretch
