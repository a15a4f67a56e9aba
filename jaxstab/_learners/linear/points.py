"""Ridge and kernel ridge at new points, from the weight that their fit gives each target."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import IMPRECISE
from jaxstab._contracts.removals import Points
from jaxstab._contracts.smoother import WIDEST_CLOSED_FORM, FactoredSmoother, SmootherRefits, StoredSmoother
from jaxstab._core.pytree import Array
from jaxstab._learners.base import BuiltInLearner
from jaxstab._runtime.linalg import tolerance


class LinearSmoother(BuiltInLearner):
    """A learner whose fit is linear in the targets, and whose model estimates its own rounding `error`."""

    def converged(self, model: Any) -> Array:
        return model.error < tolerance(model.error.dtype)

    def fit_status(self, model: Any) -> Array:
        return jnp.where(super().fit_status(model) == 0, jnp.int32(0), jnp.int32(IMPRECISE))

    def _target_weights(self, X: Array, weights: Array | None, new: Array) -> tuple[Array, Array, Array]:
        """At `new[p]`, target i has the weight `slopes[i] @ features[p] + levels[i]`. Returns those three."""
        raise NotImplementedError


class _Extended(SmootherRefits):
    """Of a `LinearSmoother`. Only a call with new points pays for its targets' weights."""

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        if max(sizes) > WIDEST_CLOSED_FORM:
            return super().read_points(X, sizes)
        learner: Any = self.learner
        rows, weights = learner._read_table(self.X, self.y, self._metadata.get("weights"))
        slopes, features, levels = learner._target_weights(rows, weights, X)
        features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
        origin = jax.lax.stop_gradient(jnp.average(self.targets, 0, weights)) if learner.intercept else 0.0
        return self.points_from(X, jnp.column_stack([slopes, levels]), features, origin)


class Factored(_Extended, FactoredSmoother):
    def point_size(self, width: int) -> int:
        return self.U.shape[1] + 1


class Stored(_Extended, StoredSmoother):
    def point_size(self, width: int) -> int:
        return max(self.X.shape) + 1
