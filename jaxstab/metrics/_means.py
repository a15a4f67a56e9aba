"""What a metric is; losses, and smooth functions of their means."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import float_dtype
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.predictions import require_mean
from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt, unless_failed
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field, is_built_in
from jaxstab._data.survival import ONLY_CONCORDANCE
from jaxstab._engine.faults import loss_status, mark_failed
from jaxstab._engine.units import Shares
from jaxstab._results import text
from jaxstab._results.interval import VACUOUS, Interval, make_interval
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import (
    FEW_EFFECTIVE,
    UNSTABLE,
    _diagnostics,
    _extremes,
    _reach,
    default_interval,
    standard_error,
)
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import to_host
from jaxstab.losses import Absolute, Brier, GaussianNLL, Hinge, Huber, Log, PoissonDeviance, Squared, ZeroOne
from jaxstab.metrics._moments import WHOLE_LINE, JointMoments, quantile
from jaxstab.metrics._scoring import Decoder, Statistic
from jaxstab.metrics._table import ScoreStatistic

Limits = tuple[Array, Array]
UNDEFINED = Kind(
    "undefined",
    "No row counts towards this metric's denominator, so it has no estimate",
    "A class is absent, or never predicted: collect more of it, or move the threshold.",
    fails=False,
)


class Linear(NamedTuple):
    """A metric's linear approximation, `direction · statistics`. `estimate` is NaN if there is none."""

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
    # It needs "classes", "probabilities" or a "value". A learner of another kind is told what to use instead.
    _reads: ClassVar[str] = ""
    _instead: ClassVar[str]
    _range: ClassVar[tuple[float, float]] = WHOLE_LINE
    # What the null learner scores, where that is the same on any data and worth showing.
    _chance: ClassVar[float] = math.nan
    # What the user is told of an estimate that is NaN, unless the moments' own flags say it.
    _undefined: ClassVar[Kind | None] = UNDEFINED
    # A subgroup needs so many units. Shares need fewer, since their intervals rest less on a variance.
    _fewest: ClassVar[int] = 20

    @property
    def name(self) -> str:
        """The metric's key in the result of `js.evaluate`."""
        return self._name

    @property
    def higher_is_better(self) -> bool | None:
        """None if neither end is best, as for calibration."""
        return True

    def _title(self, joint: JointMoments) -> str:
        return self._label

    def _statistic(self, decoder: Decoder) -> Module:
        """The `Statistic` or `ScoreStatistic` that it is computed from. Most metrics are their own."""
        return self

    def _checked(self, decoder: Decoder) -> Module:
        """Its statistic. Raises unless it suits this learner and y."""
        name = self.name
        if decoder.censored:
            raise ValueError(f"{name} {ONLY_CONCORDANCE}")
        if self._reads == "classes" and not decoder.classes:
            raise ValueError(f"{name} is for a classifier, but this learner predicts values. {self._instead}")
        if self._reads == "probabilities" and decoder.output not in ("logits", "probabilities"):
            raise ValueError(f"{name} needs probabilities or logits; this learner gives a {decoder.output}.")
        if self._reads == "probabilities" and decoder.positive is None:
            raise ValueError(f"{name} is for one class against the rest. Name that class in positive=.")
        if self._reads == "value" and decoder.classes:
            raise ValueError(f"{name} is for a learner of values, but this is a classifier. {self._instead}")
        if self._reads == "value" and not decoder.has_one_target:
            raise ValueError(f"{name} needs one number in each row of y. Take one column, or use a loss.")
        return self._statistic(decoder)

    def _linear(self, joint: JointMoments) -> Linear:
        return Linear(joint.means[0], np.eye(len(joint.values), dtype=joint.values.dtype)[0])

    def _baseline(self, joint: JointMoments) -> Numeric:
        return self._chance if joint.baseline is None else joint.baseline[0]

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        linear = self._linear(joint)
        s = joint.along(linear.direction)
        return self._finish(linear.estimate, self._limits(linear, s, joint, delta), s, delta)

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        # Weights can leave a calibration resting on a few heavy rows of the rarer class.
        size = joint.size if joint.trials is None else joint.blend(joint.size, joint.trials[0])
        reach = quantile(delta, size) * standard_error(s)
        return linear.estimate - reach, linear.estimate + reach

    def _finish(self, estimate: Array, limits: Limits, s: Stability, delta: Array) -> Interval:
        """The interval with these limits, or with the whole range if the `estimate` is NaN."""
        xp = namespace(estimate, s.cross)
        ends = s.range if s.difference else self._range
        missing = xp.isnan(estimate)
        found = _diagnostics(s)
        # A bounded metric's interval has a width even where the sample shows no spread.
        if math.isfinite(ends[1] - ends[0]):
            found = found.without(tuple(set(found.kinds) - {UNSTABLE, FEW_EFFECTIVE}))
        flags = s._flags | found.where(~missing)
        if self._undefined is not None:
            flags = flags.add(self._undefined, missing & s.ok)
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


class ScoreMetric(Metric, ScoreStatistic):
    """A metric of the table of scores, whose own flags say why it may be undefined."""

    _undefined = None

    def _linear(self, joint: JointMoments) -> Linear:
        xp = namespace(joint.values)
        estimate, direction, *_ = super()._linear(joint)
        return Linear(xp.where(joint.defined[0], xp.clip(estimate, *self._range), math.nan), direction)


# The name of each loss's mean, and its label in a table.
LOSS_NAMES: dict[type[Loss], tuple[str, str]] = {
    Squared: ("mean_squared_error", "Mean squared error"),
    Absolute: ("mean_absolute_error", "Mean absolute error"),
    Huber: ("huber_loss", "Huber loss"),
    PoissonDeviance: ("mean_poisson_deviance", "Mean Poisson deviance"),
    GaussianNLL: ("gaussian_nll", "Gaussian NLL"),
    ZeroOne: ("zero_one_loss", "Error rate"),
    Log: ("log_loss", "Log loss"),
    Brier: ("brier_score", "Brier score"),
    Hinge: ("hinge_loss", "Hinge loss"),
}
NO_RATIO = Kind(
    "no-ratio",
    "The learner's mean loss or the null learner's is not above 0, so their ratio has no interval",
    "Is y constant, or a function of X? Report the loss itself.",
)
NOT_SMOOTH = Kind(
    "not-finite",
    "The function of the means, or its gradient, is not finite at this sample's means",
    "Look for a division by 0, or a root or logarithm of 0.",
)


def _as_output(mean: Array, shape: Any, decoder: Decoder) -> Array:
    """A mean target as a prediction of this `shape`. One number stands for the second of two classes."""
    if decoder.output == "logits":
        mean = jnp.log(mean)
    if decoder.classes and math.prod(shape) == 1:
        mean = mean[1] - mean[0] if decoder.output == "logits" else mean[1]
    return mean.reshape(shape)


def _scored(loss: Loss, decoder: Decoder, prediction: Array, y: PyTree) -> Array:
    value = (loss if decoder.tie is None else loss._for_rounding(decoder.tie))(prediction, y)
    return value if loss.range is None else mark_failed(value, loss_status(value, loss))


class Risk(Metric, Statistic):
    """The mean of a loss, with the interval of `assess`."""

    loss: Loss

    higher_is_better = False

    @property
    def name(self) -> str:
        return LOSS_NAMES.get(type(self.loss), (text.describe(self.loss),))[0]

    def _title(self, joint: JointMoments) -> str:
        return LOSS_NAMES.get(type(self.loss), ("", self.name))[1]

    def _statistic(self, decoder: Decoder) -> Module:
        return Risk(self.loss._for_output(decoder.output))

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        return _scored(self.loss, decoder, prediction, y)[None]

    def _fixed(self, decoder: Decoder, y: PyTree, units: Shares) -> Array:
        """The loss of the null learner fitted to all rows, if it is known to take a mean."""
        suits_mean = decoder.output != "margin" and not isinstance(self.loss, ZeroOne | Hinge | GaussianNLL)
        is_known = self.loss.fn is None and is_built_in(type(self.loss))
        if not (suits_mean and is_known) or decoder.shape is None:
            return super()._fixed(decoder, y, units)
        mean = units.in_fit @ decoder.targets(y, units.share.dtype) / jnp.sum(units.in_fit)
        null = _as_output(mean, mean.shape if decoder.classes else decoder.shape, decoder)
        losses = jax.vmap(self.loss, (None, 0))(null, y).astype(mean.dtype)
        # It is only shown, and must not spoil the interval. Where it is not finite it is 0, and so left out.
        return units.total(jnp.where(jnp.isfinite(losses).all(), losses, 0)[:, None])

    def _baseline(self, joint: JointMoments) -> Numeric:
        if len(joint.values) == 1:
            return math.nan
        return namespace(joint.values).where(joint.means[1] > 0, joint.means[1], math.nan)

    def _is_zero_one(self, joint: JointMoments) -> bool:
        return isinstance(self.loss, ZeroOne) and self.loss.limits == (0, 1) and joint.unit == "row"

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        zero_one = self._is_zero_one(joint)
        s = joint.along(self._linear(joint).direction, None, self.loss.limits, zero_one=zero_one)
        return evolve(default_interval(s, delta), name=self.name)


class RMSE(Metric):
    """The root of the mean squared error, with the roots of that one's limits."""

    _name, _label = "root_mean_squared_error", "RMSE"
    _reads, _instead = "value", 'Use "brier_score".'
    higher_is_better = False

    def _statistic(self, decoder: Decoder) -> Module:
        return Risk(Squared())._statistic(decoder)

    def _linear(self, joint: JointMoments) -> Linear:
        mean, direction, *_ = super()._linear(joint)
        return Linear(safe_sqrt(mean), safe_divide(direction, 2 * safe_sqrt(mean)))

    def _baseline(self, joint: JointMoments) -> Numeric:
        return safe_sqrt(joint.means[1])

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        mse = Risk(Squared())._interval(joint, delta)
        estimate, lower, upper = (safe_sqrt(each)[()] for each in (mse.estimate, mse.lower, mse.upper))
        radius = (upper - lower) / 2
        lower = unless_failed(mse.ok, lower, -math.inf)
        limits = {"estimate": estimate, "lower": lower, "upper": upper, "radius": radius}
        return evolve(mse, **limits, terms={"half_width": radius}, name=self.name)


class _Ratio(Metric, Statistic):
    """One less the ratio of two means, with an interval on the scale of that ratio's logarithm."""

    _range = (-math.inf, 1.0)
    _chance = 0.0
    _undefined = NO_RATIO

    def _linear(self, joint: JointMoments) -> Linear:
        xp = namespace(joint.values)
        own, null = joint.means
        ratio = safe_divide(own, null)
        direction = safe_divide(xp.stack([-xp.ones_like(ratio), ratio]), null)
        return Linear(xp.where((own > 0) & (null > 0), 1 - ratio, math.nan), direction)

    def _interval(self, joint: JointMoments, delta: Array) -> Interval:
        means = joint.means
        xp = namespace(means)
        s = joint.along(safe_divide(np.array([1, -1], means.dtype), means))
        t = quantile(delta, joint.size)
        ratio = safe_divide(*means)
        tails = _extremes(evolve(s, difference=True))
        down, up = (xp.minimum(_reach(t, standard_error(s), tail), 30) for tail in tails)
        limits = (1 - ratio * xp.exp(up), 1 - ratio * xp.exp(-down))
        return self._finish(self._linear(joint).estimate, limits, s, delta)


class R2(_Ratio):
    """One less the mean squared error over the variance of y. A model worse than a constant is below 0."""

    _name, _label = "r2", "R²"
    _reads, _instead = "value", 'Use "skill", which is then the Brier skill score.'

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        return Squared()(prediction, y)[None]

    def _fixed(self, decoder: Decoder, y: PyTree, units: Shares) -> Array:
        y = y.reshape(-1)
        y = y - jax.lax.stop_gradient(y[jnp.argmax(units.share)])  # so that a constant has no variance
        size = jnp.sum(units.share)
        deviations = y - units.share @ y / size
        # The second term is the variance of the mean. For plain rows it makes the divisor n − 1.
        return (units.total(deviations**2) + units.total(deviations) ** 2 / (size - 1))[:, None]


class Skill(_Ratio):
    """One less the learner's risk over that of `js.Baseline()`, both fitted to the same rows.

    `loss` must not be negative. By default it is the squared error, or for a classifier the Brier score.

    >>> js.metrics.Skill(js.losses.Log()).name
    'skill'
    """

    loss: Any = None

    _name = "skill"
    _needs_null = True

    def _loss_for(self, decoder: Decoder) -> Loss:
        if self.loss is None:
            return Brier() if decoder.classes else Squared()
        return self.loss if isinstance(self.loss, Loss) else Loss(self.loss)

    def _title(self, joint: JointMoments) -> str:
        return f"Skill ({text.describe(self._loss_for(joint.decoder))} loss)"

    def _statistic(self, decoder: Decoder) -> Module:
        if decoder.has_offset:
            raise ValueError(
                "skill is against the mean of y, which knows no offset, so the offset alone would pass for "
                "skill. Use js.compare, with a heavily penalised copy of the learner as the null."
            )
        if decoder.output == "margin" or isinstance(self.loss, ZeroOne | Hinge):
            raise ValueError(
                "skill needs a loss on values or probabilities: the null learner has no margin, and its vote "
                'flips when the classes are nearly even. Use "balanced_accuracy" or "matthews_corrcoef".'
            )
        loss = self._loss_for(decoder)
        if isinstance(loss, GaussianNLL) or (decoder.outline is not None and loss.fn is not None):
            raise ValueError(
                "The null learner predicts only a mean, so skill needs a loss on that, such as Squared."
            )
        if decoder.shape is None:
            raise ValueError("skill needs y as one array, whose mean the null learner predicts.")
        return Skill(loss._for_output(decoder.output))

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        both = (prediction, _as_output(null, require_mean(prediction).shape, decoder))
        return jnp.stack([_scored(self.loss, decoder, each, y) for each in both])


def _margin(decoder: Decoder, prediction: Array) -> Array:
    """How far the positive class's log-odds, or its margin, lie above those of the threshold."""
    margin = decoder.scores(prediction)[0]
    if decoder.output == "probabilities":
        margin = jax.scipy.special.logit(margin)
    if (cut := decoder.threshold) is not None:
        margin -= cut if decoder.output == "margin" else jax.scipy.special.logit(cut)
    return margin if decoder.tie is None else jnp.where(jnp.abs(margin) <= decoder.tie, 0, margin)


@cached_jit
def _value_and_gradient(metric: "OfMeans", means: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda means: jnp.asarray(metric.function(*means)).reshape(()))(means)


class OfMeans(Metric, Statistic):
    """A smooth function of means, of your own. Its interval is the estimate ± t standard errors.

    `terms(prediction, y)` gives one row's numbers, and `function` takes their means as its arguments. Write
    both with `jax.numpy`. `select` needs `higher_is_better`.

    Where there is a positive class, `y` is 1 for it and 0 for the rest, and the prediction is one margin: its
    log-odds (or the learner's own margin) less those of `threshold=`, so above 0 where it exceeds that.
    Of many classes with none positive, `terms` gets the learner's outputs and the class, from 0.

    >>> js.metrics.OfMeans(lambda p, y: (p, y), lambda p, y: p / y - 1, name="relative bias").name
    'relative bias'
    """

    terms: Callable[[Array, PyTree], Any] = field(static=True)
    function: Callable[..., Array] = field(static=True)
    name: str = field(default="custom", kw_only=True)
    higher_is_better: bool | None = field(default=None, kw_only=True)

    _undefined = NOT_SMOOTH

    def __post_init__(self) -> None:
        if not (callable(self.terms) and callable(self.function)):
            raise TypeError("OfMeans takes two functions: terms(prediction, y), and function(*their means).")

    def _title(self, joint: JointMoments) -> str:
        return self.name

    def _statistic(self, decoder: Decoder) -> Module:
        return evolve(self, function=None, name="", higher_is_better=None)  # others may share the terms

    def _moving(self, decoder: Decoder, prediction: Array, null: Array, y: PyTree) -> Array:
        if decoder.positive is not None:
            prediction, y = _margin(decoder, prediction), decoder.side(y)
        leaves = jax.tree.leaves(self.terms(prediction, y))
        return jnp.concatenate([jnp.asarray(leaf, float_dtype(prediction)).ravel() for leaf in leaves])

    def _linear(self, joint: JointMoments) -> Linear:
        xp = namespace(joint.values)
        value, gradient = to_host(_value_and_gradient(self, joint.means))
        smooth = xp.isfinite(value) & xp.all(xp.isfinite(gradient))
        return Linear(xp.where(smooth, value, math.nan), xp.where(smooth, gradient, 0))
