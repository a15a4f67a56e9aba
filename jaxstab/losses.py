"""Losses. Each scores one prediction against one target; any function `loss(prediction, y)` serves too.

`clip=M` caps a loss at M, which gives it the range that some bounds need.
"""

import math

import jax
import jax.numpy as jnp

from jaxstab._contracts.loss import Loss
from jaxstab._contracts.predictions import Normal, require_mean
from jaxstab._core.pytree import Array, PyTree, evolve, field

__all__ = [
    "Absolute",
    "Brier",
    "GaussianNLL",
    "Hinge",
    "Huber",
    "Log",
    "Loss",
    "PoissonDeviance",
    "Squared",
    "ZeroOne",
]


class _BuiltIn(Loss):
    fn: None = field(default=None, init=False, repr=False)

    _natural_range = (0.0, math.inf)

    def _read(self, prediction: PyTree) -> PyTree:
        return require_mean(super()._read(prediction))


class _OnResiduals(_BuiltIn):
    _reads = ("value",)

    @staticmethod
    def _error(prediction: Array, y: Array) -> Array:
        if y is None or jnp.size(prediction) != jnp.size(y):
            target = "y is None" if y is None else f"a row of y has shape {jnp.shape(y)}"
            raise ValueError(f"A prediction has shape {jnp.shape(prediction)}, but {target}.")
        with jax.numpy_dtype_promotion("standard"):  # either may be whole numbers
            return prediction - jnp.reshape(y, jnp.shape(prediction))

    def _is_rounding(self, predictions: Array, y: Array) -> Array | None:
        error = jnp.mean(jnp.abs(self._error(self._read(predictions), y)))
        return (error > 0) & (error < 30 * jnp.finfo(predictions.dtype).eps * jnp.mean(jnp.abs(y)))


class Squared(_OnResiduals):
    """The squared error, summed over outputs."""

    def value(self, prediction: Array, y: Array) -> Array:
        return jnp.sum(self._error(prediction, y) ** 2)

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array:
        return jnp.sum(change * (2 * self._error(prediction, y) + change))


class Absolute(_OnResiduals):
    """The absolute error, summed over outputs."""

    def value(self, prediction: Array, y: Array) -> Array:
        return jnp.sum(jnp.abs(self._error(prediction, y)))

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array:
        error = self._error(prediction, y)
        same_side = jnp.sign(error) == jnp.sign(error + change)
        across_zero = jnp.abs(error + change) - jnp.abs(error)
        return jnp.sum(jnp.where(same_side, jnp.sign(error) * change, across_zero))


class Huber(_OnResiduals):
    """Half the squared error up to `delta`, and linear beyond it; summed over outputs."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.delta, float) and not self.delta > 0:
            raise ValueError(f"Huber's delta must be positive; got {self.delta}.")

    def _slope(self, error: Array) -> Array:
        return jnp.clip(error, -self.delta, self.delta)

    def _each(self, error: Array) -> Array:
        return self._slope(error) * (error - self._slope(error) / 2)

    def value(self, prediction: Array, y: Array) -> Array:
        return jnp.sum(self._each(self._error(prediction, y)))

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array:
        old = self._error(prediction, y)
        new = old + change
        same_piece = jnp.sign(old - self._slope(old)) == jnp.sign(new - self._slope(new))
        trapezium = change * (self._slope(old) + self._slope(new)) / 2
        return jnp.sum(jnp.where(same_piece, trapezium, self._each(new) - self._each(old)))


def _log1p_deficit(ratio: Array) -> tuple[Array, Array]:
    """Whether `ratio` is small, and there `ratio − log1p(ratio)`, by a series that does not cancel."""
    is_small = (ratio > -1 / 3) & (ratio < 1 / 2)
    ratio = jnp.where(is_small, ratio, 0)
    s = ratio / (2 + ratio)  # log1p(ratio) = 2·artanh(s)
    series = 0 * s
    for order in range(21 if s.dtype.itemsize > 4 else 11, 1, -2):
        series = (1 / order + series) * s**2
    return is_small, s * (ratio - 2 * series)


class PoissonDeviance(_OnResiduals):
    """`2(y·log(y/μ) − y + μ)` for a predicted mean μ."""

    def value(self, prediction: Array, y: Array) -> Array:
        error = self._error(prediction, y)
        count, mean = jnp.where(y == 0, 1, y), jnp.where(y == 0, 1, prediction)
        is_near, excess = _log1p_deficit(error / count)
        each = jnp.where(is_near & (y > 0), y * excess, y * (jnp.log(count) - jnp.log(mean)) + error)
        return jnp.where(jnp.any(prediction < 0), jnp.nan, jnp.maximum(2 * jnp.sum(each), 0))

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array:
        ratio = jnp.where(y == 0, 0, change) / jnp.where(y == 0, 1, prediction)
        is_small, excess = _log1p_deficit(ratio)
        small = ratio * self._error(prediction, y) + y * excess
        each = jnp.where(is_small & (y > 0), small, change - y * jnp.log1p(ratio))
        return jnp.where(jnp.any(prediction + change < 0), jnp.nan, 2 * jnp.sum(each))


class GaussianNLL(_OnResiduals):
    """Minus the log density of y under a predicted `(mean, variance)`, summed over outputs.

    The prediction is a tuple in that order, or a dict or NamedTuple with those names.
    """

    _natural_range = (-math.inf, math.inf)

    def _read(self, prediction: PyTree) -> Normal:
        found = Loss._read(self, prediction)
        found = found._asdict() if hasattr(found, "_asdict") else found
        if isinstance(found, dict) and found.keys() >= set(Normal._fields):
            found = found["mean"], found["variance"]
        if type(found) not in (tuple, list) or len(found) != 2:
            raise TypeError(
                "GaussianNLL needs a learner that predicts a tuple (mean, variance), or a dict or NamedTuple "
                "with those names, such as js.GaussianProcess."
            )
        if jnp.shape(found[1]) not in ((), jnp.shape(found[0])):
            raise ValueError("GaussianNLL needs one variance, or one for each entry of the mean.")
        return Normal(*found)

    def _is_rounding(self, predictions: Array, y: Array) -> None:
        """Errors that are mere rounding leave the variance's term."""

    def value(self, prediction: Normal, y: Array) -> Array:
        mean, variance = prediction
        return jnp.sum(jnp.log(2 * math.pi * variance) + self._error(mean, y) ** 2 / variance) / 2

    def _direct_change(self, prediction: Normal, change: Normal, y: Array) -> Array:
        error = self._error(prediction.mean, y)
        growth = change.variance / prediction.variance
        squares = change.mean * (2 * error + change.mean) - growth * error**2
        return jnp.sum(jnp.log1p(growth) + squares / (prediction.variance + change.variance)) / 2


def _is_binary(prediction: Array) -> bool:
    # One score stands for class 1 against class 0.
    return jnp.size(prediction) == 1


def _is_class(prediction: Array, y: Array) -> Array:
    return jnp.arange(jnp.size(prediction), dtype=jnp.result_type(y)) == y


def _margin(scores: Array, y: Array) -> Array:
    """How far the true class's score leads the best other."""
    if _is_binary(scores):
        return jnp.where(y == 1, scores, -scores)
    own = _is_class(scores, y)
    return jnp.sum(jnp.where(own, scores, 0)) - jnp.max(jnp.where(own, -jnp.inf, scores))


def _threshold(scores: Array, output: str | None) -> float:
    return 0.5 if output == "probabilities" and _is_binary(scores) else 0


def _predicted_class(prediction: Array, output: str, tie: Array | None = None) -> Array:
    """The class that a classifier's output stands for. Scores within `tie` go to the first class."""
    if _is_binary(prediction):
        threshold = _threshold(prediction, output) + (0 if tie is None else tie)
        return (jnp.reshape(prediction, ()) > threshold).astype(jnp.int32)
    ranked = prediction if tie is None else prediction >= jnp.max(prediction) - tie
    return jnp.argmax(ranked).astype(jnp.int32)


class ZeroOne(_BuiltIn):
    """1 for a wrong class, else 0. A learner whose output is a value must predict the label itself.

    A tie goes to the first class. A built-in learner's scores tie if they agree to within their rounding.
    """

    _tie: Array | None = field(default=None, init=False, repr=False)

    _natural_range = (0.0, 1.0)

    def _for_rounding(self, rounding: Array) -> Loss:
        return self if self.output == "value" else evolve(self, _tie=rounding)

    def _is_rounding(self, predictions: Array, y: Array) -> Array | None:
        if self._tie is None:
            return None
        return jnp.mean(jnp.abs(jax.vmap(_margin)(predictions, y))) < 100 * self._tie

    def value(self, prediction: Array, y: Array) -> Array:
        if self.output not in (None, "value"):
            return _predicted_class(prediction, self.output, self._tie).astype(jnp.result_type(y)) != y
        # A score would differ from every label, and report a silent 100% error.
        is_score = (prediction != jnp.round(prediction)) & (y == jnp.round(y))
        return jnp.where(jnp.any(is_score), jnp.nan, jnp.where(jnp.any(prediction != y), 1.0, 0.0))

    def _refined(self, moved: Array, prediction: Array, change: Array, y: Array) -> Array:
        return moved

    def _sensitivity(self, held_out: Array, fitted: Array, y: Array) -> Array:
        if self.output == "value":
            return super()._sensitivity(held_out, fitted, y)
        # Only a row near the decision boundary can change its loss, and only a row that moves the fit
        # can change another's.
        threshold = _threshold(held_out, self.output)
        gap = jnp.sum(jnp.abs(_margin(held_out - threshold, y)))
        moved = jnp.sum(jnp.abs(held_out - fitted))
        return moved / (gap + moved + jnp.finfo(held_out.dtype).tiny)


# JAX's own derivative takes a logarithm, which XLA:CPU may not vectorise.
_softplus = jax.custom_jvp(jax.nn.softplus)
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


class Log(_BuiltIn):
    """Minus the natural log of the true class's probability, computed from logits where there are any."""

    _reads = ("logits", "probabilities")

    def value(self, prediction: Array, y: Array) -> Array:
        if self.output == "probabilities" and _is_binary(prediction):
            return -jnp.log(jnp.where(y == 1, prediction, 1)) - jnp.log1p(-jnp.where(y == 1, 0, prediction))
        if self.output == "probabilities":
            return -jnp.log(jnp.sum(jnp.where(_is_class(prediction, y), prediction, 0)))
        if _is_binary(prediction):
            return _softplus(-_margin(prediction, y))
        # `log_softmax` would round a confident, right prediction's loss to 0.
        own = _is_class(prediction, y)
        lowest = jnp.finfo(jnp.result_type(prediction, 1.0)).min
        others = jax.nn.logsumexp(jnp.where(own, lowest, prediction))
        return _softplus(others - jnp.sum(jnp.where(own, prediction, 0)))

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array | None:
        if self.output == "probabilities":
            return None
        if _is_binary(prediction):
            weight, shift = jax.nn.sigmoid(-_margin(prediction, y)), -_margin(change, y)
        else:
            own_change = jnp.sum(jnp.where(_is_class(change, y), change, 0))
            weight, shift = jax.nn.softmax(prediction), change - own_change
        small = jnp.max(jnp.abs(shift)) < 1
        direct = jnp.log1p(jnp.sum(weight * jnp.expm1(jnp.where(small, shift, 0))))
        return jnp.where(small, direct, self(prediction + change, y) - self(prediction, y))


class Brier(_BuiltIn):
    """Half the squared distance from the class probabilities to the truth: `(p − y)²` for two classes."""

    _reads = ("probabilities", "logits")
    _natural_range = (0.0, 1.0)

    def value(self, prediction: Array, y: Array) -> Array:
        if self.output != "logits":
            truth = jnp.asarray(y if _is_binary(prediction) else _is_class(prediction, y))
            truth = truth.astype(jnp.result_type(prediction, 1.0))
            return jnp.sum((prediction - truth) ** 2) / (1 if _is_binary(prediction) else 2)
        # From the wrong classes' probabilities, since one less the right one's would cancel.
        if _is_binary(prediction):
            miss = jax.nn.sigmoid(prediction) - jnp.asarray(y, jnp.result_type(prediction, 1.0))
            return jnp.where(y == 1, jax.nn.sigmoid(-prediction), miss) ** 2
        wrong = jnp.where(_is_class(prediction, y), 0, jax.nn.softmax(prediction))
        return (jnp.sum(wrong) ** 2 + jnp.sum(wrong**2)) / 2


class Hinge(_BuiltIn):
    """`max(0, 1 − margin)`. With more than two classes the margin is the lead over the best other class."""

    _reads = ("margin", "logits")

    def value(self, prediction: Array, y: Array) -> Array:
        return jnp.maximum(1 - _margin(prediction, y), 0)

    def _direct_change(self, prediction: Array, change: Array, y: Array) -> Array | None:
        if not _is_binary(prediction):
            return None
        slack, shift = 1 - _margin(prediction, y), -_margin(change, y)
        return jnp.sum(jnp.where(slack > 0, jnp.maximum(shift, -slack), jnp.maximum(slack + shift, 0)))
