"""A model's losses on the rows, brought into [0, 1]."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import NOT_FINITE, OUT_OF_RANGE, Learner, require_class_scores
from jaxstab._core.numerics import all_finite
from jaxstab._core.pytree import Array, Module, PyTree
from jaxstab._inference.certificates.order import Segments
from jaxstab._refits.faults import loss_status
from jaxstab._results import text
from jaxstab._runtime.compilation import staged
from jaxstab.losses import Loss


class Scored(NamedTuple):
    """A loss for each row or group, and status bits for all of them together."""

    losses: Array
    status: Array


def require_bounded(loss: Loss) -> None:
    if all(map(math.isfinite, loss.limits)):
        return
    name = text.describe(loss)
    example = "js.Loss(fn, range=(0, M), clip=M)" if loss.limits[0] == -math.inf else f"{name}(clip=M)"
    raise ValueError(
        f"A certificate needs a bounded loss, but {name} loss has the range {loss.limits}: rows too rare to "
        f"be in the sample could carry any risk. Cap it with clip=, as in {example}, and choose M without "
        "looking at these rows."
    )


@staged
def score(loss: Loss, outputs: Array, y: PyTree, units: Segments | None) -> Scored:
    """A row without a finite loss counts as the worst, so that a poor early model only costs width."""
    losses, (low, high) = jax.vmap(loss)(outputs, y).astype(outputs.dtype), loss.limits
    finite = all_finite(outputs, 1) & jnp.isfinite(losses)
    outside = finite & (loss_status(losses, loss) != 0)
    status = jnp.where(finite.all(), 0, NOT_FINITE) | jnp.where(outside.any(), OUT_OF_RANGE, 0)
    scaled = jnp.where(finite, (losses - low) / (high - low), 1)
    # Unlike `clip`, this keeps the whole gradient of a loss at the end of its range.
    scaled = jnp.where(scaled < 0, 0, jnp.where(scaled > 1, 1, scaled))
    return Scored(scaled if units is None else units.means(scaled), status.astype(jnp.int32))


class Scorer(Module):
    """Reads a model's `Scored` on these rows."""

    learner: Learner
    loss: Loss
    X: PyTree
    y: PyTree
    units: Segments | None
    dtype: str

    def outputs(self, predict: Callable[[PyTree], Array], X: PyTree) -> Array:
        outputs = predict(X).astype(self.dtype)
        require_class_scores(self.learner, outputs.shape[1:])
        return outputs

    def __call__(self, predict: Callable[[PyTree], Array]) -> Scored:
        return score(self.loss, self.outputs(predict, self.X), self.y, self.units)
