"""Metrics of a classifier's table of true against predicted classes, and of its scores."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Numeric, PyTree, evolve, field, not_none
from jaxstab._engine.units import Shares
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import _score_limits, default_interval, dependence, standard_error
from jaxstab.metrics._calibration import Recalibration
from jaxstab.metrics._means import Linear, Metric, Shape
from jaxstab.metrics._moments import (
    JointMoments,
    Limits,
    effective_count,
    heavy_count,
    proportion_limits,
    quantile,
)
from jaxstab.metrics._precision_recall import PrecisionRecall
from jaxstab.metrics._ranking import Ranking
from jaxstab.metrics._readings import Decoder, Need, Statistic

# The statistics of a true positive, a false negative, a false positive and a true negative.
_CELLS = np.array([[1, 0, 0, 1], [0, 0, 0, 1], [0, 1, 1, 0], [0, 0, 1, 0]])


class _Called(Statistic):
    def moving(self, decoder: Decoder, prediction: Array, null: Array | None, y: PyTree) -> Array:
        return decoder.called(prediction)[None]


class _Calls(Statistic):
    """For two sides, the true and false positives; for more, each one's hits and calls. Then the truth."""

    fewest = 3

    def moving(self, decoder: Decoder, prediction: Array, null: Array | None, y: PyTree) -> Array:
        called, truth = decoder.called(prediction), decoder.side(y)
        if decoder.sides == 2:
            return (called == 1) & (truth == np.array([1, 0], np.int32))
        calls = called == np.arange(decoder.sides, dtype=np.int32)
        return jnp.concatenate([calls & (called == truth), calls])

    def fixed(self, decoder: Decoder, held_out: Array, y: PyTree, units: Shares) -> Array:
        return units.total(jax.nn.one_hot(decoder.side(y), decoder.sides, dtype=units.share.dtype))

    def split(self, decoder: Decoder, y: PyTree) -> tuple[Statistic, Array] | None:
        if decoder.sides != 2:
            return None
        return _Called(), decoder.side(y)[:, None] == np.array([[1, 0]], np.int32)


class _Forms(NamedTuple):
    """For each side, the combination of the statistics that counts some rows."""

    hits: np.ndarray
    calls: np.ndarray
    truth: np.ndarray

    @property
    def everything(self) -> np.ndarray:
        return self.truth.sum(axis=0, keepdims=True)

    @property
    def rejections(self) -> np.ndarray:
        return self.everything - self.truth - self.calls + self.hits


def _forms(joint: JointMoments) -> _Forms:
    sides, dtype = joint.decoder.sides, joint.values.dtype
    if sides > 2:
        return _Forms(*np.split(np.eye(3 * sides, dtype=dtype), 3))
    tp, fp, negative, positive = np.eye(4, dtype=dtype)
    calls = [negative + positive - tp - fp, tp + fp]
    return _Forms(np.array([negative - fp, tp]), np.array(calls), np.array([negative, positive]))


def _amounts(joint: JointMoments, forms: np.ndarray) -> Array:
    """Each unit's part in the share of rows that each form counts. A count of none comes out as exactly 0."""
    within = forms @ joint.values
    return joint.weighted(namespace(within).where(within > 16 * float(np.finfo(forms.dtype).eps), within, 0))


def balance_bias(joint: JointMoments) -> Array:
    """For each class, the bias in its recall that comes of a held-out row leaving its class one short."""
    forms = _forms(joint)
    truth, moves = forms.truth @ joint.values, forms.hits @ joint.sums.influence.T
    count = truth.sum(axis=1)
    by_its_own = safe_divide((truth * moves).sum(axis=1), count * (count - 1))
    return by_its_own - safe_divide(moves.sum(axis=1), count * (joint.plan.n - 1))


def _averaged(estimate: Array, direction: Array, amounts: Array, joint: JointMoments) -> Linear:
    """Of a mean of shares, given the units' `amounts` in each one's denominator."""
    xp = namespace(amounts)
    counts = xp.asarray(joint.towards(effective_count(amounts), heavy_count(amounts)))
    inverse = 1 / xp.maximum(counts, 1)
    trials = xp.minimum(len(counts) / xp.mean(inverse), joint.size)
    return Linear(estimate, direction, trials, xp.mean(inverse**2) / len(counts))


class ConfusionMetric(Metric):
    _range = (0.0, 1.0)

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        self._require_classifier(
            decoder, "Use a classifier, or js.losses.ZeroOne() if its values are labels."
        )
        return _Calls()

    def _is_macro(self, decoder: Decoder) -> bool:
        return decoder.positive is None

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        """A proportion's, at the number of trials that has this variance. `unseen` serves if none shows."""
        (low, high), trials = self._range, not_none(linear.trials)
        span = high - low
        t = quantile(delta, trials if self._is_macro(joint.decoder) else joint.degrees(trials))
        share, unseen = (linear.estimate - low) / span, linear.unseen / span**2
        usual = s.variance * (s._size - 1) / (s._size * span) ** 2
        alike = (share * (1 - share) + unseen * trials) / (usual + unseen)
        lower, upper = proportion_limits(share, alike, dependence(s) / span**2, t, delta)
        return low + span * lower, low + span * upper


class Accuracy(ConfusionMetric):
    """The share of rows classified rightly: one less the 0-1 loss, with its interval."""

    _name, _label = "accuracy", "Accuracy"

    def _linear(self, joint: JointMoments) -> Linear:
        direction = _forms(joint).hits.sum(axis=0)
        return Linear(direction @ joint.means, direction, joint.size, 1 / joint.size**2)

    def _null(self, joint: JointMoments) -> Numeric:
        return joint.means[-joint.decoder.sides :].max()

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        forms = _forms(joint)
        errors = (forms.truth - forms.hits).sum(axis=0)
        of = default_interval(joint.along(errors, None, self._range, zero_one=joint.unit == "row"), delta)
        return evolve(of, estimate=1 - of.estimate, lower=1 - of.upper, upper=1 - of.lower, name=self.name)


class _Share(ConfusionMetric):
    """A ratio of two counts: for the positive class, or with `macro` or without one, the classes' mean."""

    macro: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        """Its key in the result of `js.evaluate`."""
        return self._name + "_macro" * self.macro

    def _is_macro(self, decoder: Decoder) -> bool:
        return self.macro or decoder.positive is None

    def _title(self, decoder: Decoder) -> str:
        return self._label + " (macro)" * self._is_macro(decoder)

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _linear(self, joint: JointMoments) -> Linear:
        xp, viewed = namespace(joint.values), slice(None) if self._is_macro(joint.decoder) else slice(1, 2)
        top, bottom = (each[viewed] for each in self._counts(_forms(joint)))
        amounts = _amounts(joint, bottom)
        whole = amounts.sum(axis=1)
        shares = xp.minimum(safe_divide(_amounts(joint, top).sum(axis=1), whole), 1)
        direction = safe_divide(top - shares[:, None] * bottom, whole[:, None]).mean(axis=0)
        estimate = xp.where(xp.all(whole > 0), shares.mean(), math.nan)
        return _averaged(estimate, direction, amounts, joint)


class Recall(_Share):
    """Sensitivity: the share of positive rows that are called positive. `macro` averages over the classes."""

    _name, _label = "recall", "Sensitivity"

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return forms.hits, forms.truth


class Specificity(_Share):
    """The share of negative rows that are called negative. `macro` averages over the classes."""

    _name, _label = "specificity", "Specificity"

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return forms.rejections, forms.everything - forms.truth


class Precision(_Share):
    """The positive predictive value: the share of positive calls that are right. `macro` averages."""

    _name, _label = "precision", "Precision"

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return forms.hits, forms.calls


class NPV(_Share):
    """The negative predictive value: the share of negative calls that are right. `macro` averages."""

    _name, _label = "npv", "NPV"

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return forms.rejections, forms.everything - forms.calls


class _Jaccard(_Share):
    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return forms.hits, forms.truth + forms.calls - forms.hits


class F1(_Share):
    """The harmonic mean of precision and recall. `macro` averages over the classes."""

    _name, _label = "f1", "F1"

    def _counts(self, forms: _Forms) -> tuple[np.ndarray, np.ndarray]:
        return 2 * forms.hits, forms.truth + forms.calls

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

    def _at(self, forms: _Forms, hits: Array, calls: Array, truth: Array) -> tuple[Array, Array]:
        """The value at these shares of each side, and its gradient in the statistics."""
        raise NotImplementedError

    def _linear(self, joint: JointMoments) -> Linear:
        forms = _forms(joint)
        amounts = [_amounts(joint, each) for each in forms]
        estimate, direction = self._at(forms, *(each.sum(axis=1) for each in amounts))
        linear = _averaged(estimate, direction, amounts[2], joint)
        return linear._replace(unseen=linear.unseen * (self._range[1] - self._range[0]) ** 2)

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        if joint.decoder.sides > 2:
            return super()._interval(joint, delta)
        xp, linear = namespace(joint.values), self._linear(joint)
        # One row is added to each cell, so that an empty one still has a variance.
        n, dtype = joint.rows, joint.values.dtype
        forms, cells = _forms(joint), _CELLS.astype(dtype)
        means = (n * joint.means + cells.sum(axis=0)) / (n + 4)
        centre, direction = self._at(forms, *(each @ means for each in forms))
        s = joint.along(direction)
        of_rows = n * s.variance * (s._size - 1) / s._size**2 + s.estimate**2
        variance = (n * of_rows + xp.sum((cells @ direction) ** 2)) / ((n + 4) * (n + 3))
        t = quantile(delta, joint.degrees(not_none(linear.trials)))
        reach = t * safe_sqrt(variance + dependence(s))
        limits = xp.minimum(centre - reach, linear.estimate), xp.maximum(centre + reach, linear.estimate)
        return self._finish(linear.estimate, limits, s, delta)


class BalancedAccuracy(_OfTable):
    """The mean of the classes' recalls."""

    _name, _label = "balanced_accuracy", "Balanced accuracy"

    def _null(self, joint: JointMoments) -> Numeric:
        return 1 / joint.decoder.sides

    def _at(self, forms: _Forms, hits: Array, calls: Array, truth: Array) -> tuple[Array, Array]:
        xp, recalls = namespace(hits), safe_divide(hits, truth)
        direction = safe_divide(forms.hits - recalls[:, None] * forms.truth, truth[:, None]).mean(axis=0)
        return xp.where(xp.all(truth > 0), xp.minimum(recalls.mean(), 1), math.nan), direction


class MCC(_OfTable):
    """Matthews's correlation of true and predicted classes. It is 0 if only one class is predicted."""

    _name, _label, _range, _chance = "matthews_corrcoef", "MCC", (-1.0, 1.0), 0.0

    def _at(self, forms: _Forms, hits: Array, calls: Array, truth: Array) -> tuple[Array, Array]:
        total, spreads = truth.sum(), [each @ (each.sum() - each) for each in (calls, truth)]
        scale = safe_sqrt(spreads[0] * spreads[1])
        value = safe_divide(hits.sum() * total - calls @ truth, scale)
        slope = total * forms.hits.sum(axis=0) + (hits.sum() - calls) @ forms.truth - truth @ forms.calls
        stretch = safe_divide((total - calls) @ forms.calls, spreads[0])
        stretch = stretch + safe_divide((total - truth) @ forms.truth, spreads[1])
        return namespace(value).clip(value, -1, 1), safe_divide(slope, scale) - value * stretch


class _OfScores(Metric):
    _undefined = None

    def _linear(self, joint: JointMoments) -> Linear:
        xp, (estimate, direction, *_) = namespace(joint.values), super()._linear(joint)
        return Linear(xp.where(joint.defined[0], xp.clip(estimate, *self._range), math.nan), direction)


class _Ranking(_OfScores):
    _range, _chance = (0.0, 1.0), 0.5

    def _title(self, decoder: Decoder) -> str:
        return f"{self._label} on pairs from different groups" if decoder.grouped else self._label

    def _linear(self, joint: JointMoments) -> Linear:
        return super()._linear(joint)._replace(trials=joint.trials, unseen=1 / (4 * joint.size**2))

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        """Wilson's at the size that has this variance. If none shows, `prior` makes it twice the trials."""
        trials, estimate = not_none(joint.trials), linear.estimate
        prior, t = 1 / (2 * joint.size * trials), quantile(delta, trials)
        k = t**2 * (standard_error(s) ** 2 + prior) / (estimate * (1 - estimate) + 2 * prior * trials)
        lower, upper = _score_limits(estimate, k, 0)
        xp = namespace(lower)
        return xp.minimum(lower, estimate), xp.maximum(upper, estimate)


class AUC(_Ranking):
    """The area under the ROC curve, with each pair ranked by the one model that saw neither of its rows.

    For many classes it is the mean over each class against the rest.
    """

    _name, _label = "roc_auc", "AUC"

    def _title(self, decoder: Decoder) -> str:
        return super()._title(decoder) + (" (macro)" if decoder.positive is None else "")

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        self._require_classifier(decoder, 'Use "concordance", which for a y of two values is the AUC.')
        return Ranking()


class Concordance(_Ranking):
    """The share of pairs with different y that the predictions put in the right order. A tie counts ½.

    For a `Survival` it is Harrell's C: of two rows, the one known to end first should have the higher risk.
    """

    _name, _label = "concordance", "Concordance"

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        if decoder.censored:
            return Ranking()
        if not decoder.classes and (shape is None or math.prod(shape) != 1):
            raise ValueError(
                "concordance needs one number in each row of y. Pass censored outcomes as js.Survival(time, "
                "event): a censored time is only a lower limit, so one column of it would give a wrong "
                "number."
            )
        self._require_one_value(decoder, shape, 'Use "roc_auc".')
        return Ranking()


class AveragePrecision(_Ranking):
    """The area under the precision–recall curve: the mean precision at the positive rows' scores.

    Its baseline is the share of positives. For many classes it is the mean over each against the rest.
    """

    _name, _label = "average_precision", "Average precision"

    def _title(self, decoder: Decoder) -> str:
        return self._label + (" (macro)" if decoder.positive is None else "")

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        self._require_classifier(decoder, 'Use "concordance".')
        return PrecisionRecall()


class _Calibration(_OfScores):
    higher_is_better = None

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        self._require_probabilities(decoder)
        return Recalibration(slope=isinstance(self, CalibrationSlope))


class CalibrationIntercept(_Calibration):
    """Calibration in the large: what the log-odds lack, if they are to predict the number of positives."""

    _name, _label = "calibration_intercept", "Calibration in the large"


class CalibrationSlope(_Calibration):
    """The slope of a logistic regression of y on the log-odds. Below 1, the model is too sure of itself."""

    _name, _label = "calibration_slope", "Calibration slope"
