"""What a loss is."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxstab._contracts.predictions import Outline, unpacked
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field

# scikit-learn's metrics and scorers that are means over rows, by how their names begin.
_EQUIVALENTS = {
    "brier_score": "js.losses.Brier()",
    "log_loss": "js.losses.Log()",
    "hinge_loss": "js.losses.Hinge()",
    "zero_one_loss": "js.losses.ZeroOne()",
    "accuracy": "js.losses.ZeroOne(), whose risk is 1 minus the accuracy, or js.evaluate",
    "mean_squared_error": "js.losses.Squared()",
    "root_mean_squared_error": 'js.losses.Squared(), or js.evaluate with metrics=["rmse"]',
    "mean_absolute_error": "js.losses.Absolute()",
    "mean_poisson_deviance": "js.losses.PoissonDeviance()",
}
_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
)


class Loss(Module):
    """A function `fn(prediction, y)` of one row, with the `range` (low, high) that its values lie in.

    A number M stands for (0, M). To write a loss with parameters, subclass this and define `value`.

    >>> js.Loss(lambda prediction, y: abs(prediction - y), range=5, clip=2).limits
    (0.0, 2.0)
    """

    fn: Callable[[Array, PyTree], Array] | None = None
    range: tuple[float, float] | None = field(static=True, default=None, kw_only=True)
    clip: float | None = field(static=True, default=None, kw_only=True)
    # What the learner's `predict` returns; the library fills it in.
    output: str | None = field(default=None, kw_only=True, repr=False)
    # If set, predictions come packed.
    _outline: Outline | None = field(static=False, default=None, init=False, repr=False, compare=False)

    _reads: ClassVar[tuple[str, ...]] = ("value", "logits", "probabilities", "margin")
    _natural_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    _describes: ClassVar = {"_direct_change": ("value", "__call__")}

    def __post_init__(self) -> None:
        if self.clip is not None and not self.clip > 0:
            raise ValueError(f"clip must be positive; got {self.clip!r}.")
        stated: Any = self._natural_range if self.range is None else self.range
        stated = stated if isinstance(stated, tuple) else (0.0, stated)
        if len(stated) != 2 or not stated[0] < stated[1]:
            raise ValueError(f"range must be (low, high) with low < high; got {self.range!r}.")
        if self.range is not None:
            object.__setattr__(self, "range", tuple(map(float, stated)))
        if type(self).value is Loss.value:
            _refuse_whole_sample_metric(self.fn)

    @property
    def limits(self) -> tuple[float, float]:
        """The range in force: the stated or natural one, cut by `clip`."""
        low, high = self.range or self._natural_range
        return low, high if self.clip is None else min(high, float(self.clip))

    def value(self, prediction: PyTree, y: PyTree) -> Array:
        """The loss before clipping."""
        assert self.fn is not None
        return self.fn(prediction, y)

    def _read(self, prediction: PyTree) -> PyTree:
        """A prediction, or its change, as `value` takes it."""
        return unpacked(self._outline, prediction)

    def __call__(self, prediction: PyTree, y: PyTree) -> Array:
        prediction = self._read(prediction)
        try:
            value = jnp.asarray(self.value(prediction, y))
        except _NEEDS_VALUES as error:
            raise TypeError(
                f"The loss {getattr(self.fn, '__name__', type(self).__name__)} is traced by JAX, so it "
                "cannot call NumPy or math, or branch on its arguments. Write jnp.abs for np.abs, "
                "jnp.maximum for max and jnp.where for if (import jax.numpy as jnp), or use one of js.losses."
            ) from error
        if value.size != 1:
            raise ValueError(
                f"The loss must return one number for a row; it returned shape {value.shape} for a "
                f"prediction of shape {jax.tree.map(jnp.shape, prediction)}. Sum or average inside it."
            )
        value = value.reshape(())
        if not jnp.issubdtype(value.dtype, jnp.floating):
            value = value.astype(jnp.result_type(*jax.tree.leaves(prediction), 1.0))
        return value if self.clip is None else jnp.minimum(value, self.clip)

    def change(self, prediction: Array, change: Array, y: PyTree) -> Array:
        """`loss(prediction + change, y) − loss(prediction, y)`. Override it to avoid the cancellation."""
        after, before = self(prediction + change, y), self(prediction, y)
        direct = self._direct_change(self._read(prediction), self._read(change), y)
        if direct is None:
            return self._refined(after - before, prediction, change, y)
        if self.clip is None:
            return direct
        return jnp.where(jnp.maximum(after, before) < self.clip, direct, after - before)

    def _direct_change(self, prediction: PyTree, change: PyTree, y: PyTree) -> Array | None:
        return None

    def _refined(self, moved: Array, prediction: Array, change: Array, y: PyTree) -> Array:
        """The midpoint rule where it agrees with the subtraction to rounding: it keeps the lost digits."""
        middle, change, y, loss = jax.lax.stop_gradient(
            (jnp.asarray(prediction + change / 2), change, y, self)
        )
        value, slope_along = jax.linearize(lambda prediction: loss(prediction, y), middle)
        rounding = 2 * jnp.finfo(value.dtype).eps * (jnp.abs(value) + jnp.abs(slope_along(middle)))
        correction = slope_along(change) - jax.lax.stop_gradient(moved)
        # The slope of a maximum is infinite if XLA rounds its operand in two ways.
        agrees = (jnp.abs(correction) <= rounding) & jnp.isfinite(rounding)
        return moved + jnp.where(agrees, correction, 0)

    def _is_rounding(self, predictions: Array, y: PyTree) -> Array | None:
        """Whether the errors on a sample are mostly rounding, where that can be told."""
        return None

    def _for_rounding(self, rounding: Array) -> "Loss":
        """This loss, for a fast path's predictions, which carry that rounding."""
        return self

    def _sensitivity(self, held_out: Array, fitted: Array, y: PyTree) -> Array:
        """How likely this row is to take part in a pair with large changes in loss."""
        return jnp.abs(self(held_out, y) - self(fitted, y))

    def _for_output(self, output: str, outline: Outline | None = None) -> "Loss":
        if output not in self._reads:
            raise ValueError(
                f"{type(self).__name__} loss reads {' or '.join(self._reads)}, but this learner declares "
                f"output = {output!r}. Choose another loss, or set `output` in the learner's class."
            )
        return evolve(self, output=output, _outline=outline)


def _refuse_whole_sample_metric(fn: Any) -> None:
    from_sklearn = str(getattr(fn, "__module__", "")).startswith("sklearn.")
    if from_sklearn or isinstance(fn, str) or hasattr(fn, "higher_is_better"):
        name = str(getattr(fn, "__name__", fn))
        for start, equivalent in _EQUIVALENTS.items():
            if name.removeprefix("neg_").startswith(start):
                raise ValueError(
                    f"{name} takes whole arrays, but a loss scores one row in JAX. Use {equivalent}."
                )
        raise ValueError(
            f"{name} is no loss: a risk is a mean of losses on single rows. For such a mean, use one of "
            "js.losses, or write one row's term as loss(prediction, y) with jax.numpy. Metrics such as R², "
            "AUC and F1 are no such mean, and are undefined on one held-out row. Use "
            'js.evaluate(learner, X, y, metrics=["roc_auc"]), or metric="r2" in js.compare and js.select.'
        )
    if not callable(fn):
        raise TypeError(f"loss must be one of js.losses or a function loss(prediction, y); got {fn!r}.")
