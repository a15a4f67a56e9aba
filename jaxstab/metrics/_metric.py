"""What a metric is."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, Numeric, evolve
from jaxstab._inference.approximate import FEW_EFFECTIVE, UNSTABLE, _diagnostics, standard_error
from jaxstab._inference.metrics.limits import Limits, quantile
from jaxstab._inference.metrics.measuring import Need
from jaxstab._inference.metrics.spread import WHOLE_LINE, JointMoments
from jaxstab._refits.readings import Decoder
from jaxstab._results.interval import VACUOUS, Interval, make_interval
from jaxstab._results.moments import Stability

Shape = tuple[int, ...] | None
UNDEFINED = Kind(
    "undefined",
    "No row counts towards this metric's denominator, so it has no estimate",
    "A class is absent, or never predicted: collect more of it, or move the threshold.",
    fails=False,
)


class Linear(NamedTuple):
    """A metric near its estimate, which is NaN if there is none: it moves as `direction · statistics`."""

    estimate: Array
    direction: Array
    # For a bounded metric: the effective number of trials, and the variance that would come of kinds of
    # rows which the sample lacks.
    trials: Numeric | None = None
    unseen: Numeric = 0.0


class Metric(Module):
    """Base of the metrics. For one of your own, use `OfMeans` or a loss."""

    _name: ClassVar[str]
    _label: ClassVar[str]
    _range: ClassVar[tuple[float, float]] = WHOLE_LINE
    # What the null learner scores, where that is the same on any data and worth showing.
    _chance: ClassVar[float] = math.nan
    # What the user is told of an estimate that is NaN, unless the moments' own flags say it.
    _undefined: ClassVar[Kind | None] = UNDEFINED

    @property
    def name(self) -> str:
        """Its key in the result of `js.evaluate`."""
        return self._name

    @property
    def higher_is_better(self) -> bool | None:
        """None if neither end is best, as for calibration."""
        return True

    def _title(self, decoder: Decoder) -> str:
        return self._label

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        """Raises unless it suits these outputs, and a row of y of this `shape`."""
        raise NotImplementedError

    def _linear(self, joint: JointMoments) -> Linear:
        return Linear(joint.means[0], np.eye(len(joint.values), dtype=joint.values.dtype)[0])

    def _null(self, joint: JointMoments) -> Numeric:
        return self._chance

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        linear = self._linear(joint)
        s = joint.along(linear.direction)
        return self._finish(linear.estimate, self._limits(linear, s, joint, delta), s, delta)

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        # Weights can leave a calibration resting on a few heavy rows of the rarer class.
        size = joint.size if joint.trials is None else joint.towards(joint.size, joint.trials)
        reach = quantile(delta, size) * standard_error(s)
        return linear.estimate - reach, linear.estimate + reach

    def _finish(self, estimate: Array, limits: Limits, s: Stability, delta: Array) -> Interval:
        """An `estimate` of NaN gets the whole range."""
        xp, ends = namespace(estimate, s.cross), s.range if s.difference else self._range
        found, missing = _diagnostics(s), xp.isnan(estimate)
        # A bounded metric's interval has a width even where the sample shows no spread.
        if math.isfinite(ends[1] - ends[0]):
            found = found.without(
                tuple(kind for kind in found.kinds if kind not in (UNSTABLE, FEW_EFFECTIVE))
            )
        flags = s._flags | found.where(~missing)
        flags = flags if self._undefined is None else flags.add(self._undefined, missing & s.ok)
        lower, upper = (xp.where(missing, end, limit) for end, limit in zip(ends, limits, strict=True))
        interval = make_interval(
            self.name,
            estimate=xp.where(xp.isfinite(s.estimate), estimate, math.nan)[()],
            terms={"half_width": (upper - lower) / 2},
            delta=delta,
            guarantee="approximate",
            loss_range=ends,
            flags=flags,
            limits=(lower, upper),
        )
        return evolve(interval, _flags=interval._flags.without((VACUOUS,)))

    def _require_classifier(self, decoder: Decoder, instead: str) -> None:
        if not decoder.classes:
            raise ValueError(f"{self.name} is for a classifier, but this learner predicts values. {instead}")

    def _require_one_value(self, decoder: Decoder, shape: Shape, instead: str) -> None:
        if decoder.classes:
            raise ValueError(f"{self.name} is for a learner of values, but this is a classifier. {instead}")
        if shape is None or math.prod(shape) != 1:
            raise ValueError(
                f"{self.name} needs one number in each row of y. Take one column, or use a loss."
            )
