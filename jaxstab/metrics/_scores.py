"""Metrics of the scores: how they rank the rows, and whether they are calibrated."""

import math

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, known
from jaxstab._inference.approximate import standard_error
from jaxstab._inference.metrics.limits import Limits, effective_limits, quantile
from jaxstab._inference.metrics.measuring import Need
from jaxstab._inference.metrics.spread import JointMoments
from jaxstab._refits.readings import Decoder
from jaxstab._results.moments import Stability
from jaxstab.metrics._metric import Linear, Metric, Shape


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
        trials = known(joint.trials)
        prior = 1 / (2 * joint.size * trials)
        return effective_limits(
            linear.estimate, standard_error(s) ** 2, quantile(delta, trials), prior, 2 * trials
        )


class AUC(_Ranking):
    """The area under the ROC curve, with each pair ranked by the one model that saw neither of its rows.

    For many classes it is the mean over each class against the rest.
    """

    _name, _label = "roc_auc", "AUC"

    def _title(self, decoder: Decoder) -> str:
        return super()._title(decoder) + (" (macro)" if decoder.positive is None else "")

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        self._require_classifier(decoder, 'Use "concordance", which for a y of two values is the AUC.')
        return "ranking"


class Concordance(_Ranking):
    """The share of pairs with different y that the predictions put in the right order. A tie counts ½."""

    _name, _label = "concordance", "Concordance"

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        if not decoder.classes and (shape is None or math.prod(shape) != 1):
            raise ValueError(
                "concordance needs one number in each row of y. Censored outcomes, such as (time, event), "
                "are not supported: a censored time is only a lower limit, so one column of it would give "
                "a wrong number. For Harrell's C, use scikit-survival or lifelines."
            )
        self._require_one_value(decoder, shape, 'Use "roc_auc".')
        return "ranking"


class _Calibration(_OfScores):
    higher_is_better = None

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        if decoder.output not in ("logits", "probabilities"):
            raise ValueError(
                f"{self.name} needs probabilities or logits; this learner gives a {decoder.output}."
            )
        if decoder.positive is None:
            raise ValueError(f"{self.name} is for one class against the rest. Name that class in positive=.")
        return self._name.removeprefix("calibration_")


class CalibrationIntercept(_Calibration):
    """Calibration in the large: what the log-odds lack, if they are to predict the number of positives."""

    _name, _label = "calibration_intercept", "Calibration in the large"


class CalibrationSlope(_Calibration):
    """The slope of a logistic regression of y on the log-odds. Below 1, the model is too sure of itself."""

    _name, _label = "calibration_slope", "Calibration slope"
