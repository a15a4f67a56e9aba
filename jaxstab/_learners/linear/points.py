"""Ridge and kernel ridge at new points, from the weight that their fit gives each target."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.removals import Points
from jaxstab._contracts.smoother import WIDEST_CLOSED_FORM, FactoredSmoother, SmootherRefits, StoredSmoother
from jaxstab._core.pytree import Array
from jaxstab._learners.class_weights import with_class_weights


class Weighing(NamedTuple):
    """At x, target i has the weight `slopes[i] @ learner._features(x − centre, state) + levels[i]`."""

    slopes: Array
    levels: Array
    centre: Array
    state: Array | None = None


class _Extended(SmootherRefits):
    """Of a learner with `_weighing` and `_features`. Only a call with new points pays for them."""

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        if max(sizes) > WIDEST_CLOSED_FORM:
            return super().read_points(X, sizes)
        learner: Any = self.learner
        weights = with_class_weights(learner, self.y, self._metadata.get("weights"), self.t.dtype)
        slopes, levels, centre, state = learner._weighing(jnp.asarray(self.X, self.t.dtype), weights)
        features = jnp.pad(learner._features(X - centre[None], state), ((0, 0), (0, 1)), constant_values=1)
        origin = jax.lax.stop_gradient(jnp.average(self.targets, 0, weights)) if learner.intercept else 0.0
        return self.points_from(X, jnp.column_stack([slopes, levels]), features, origin)


class Factored(_Extended, FactoredSmoother):
    def point_size(self, width: int) -> int:
        return self.U.shape[1] + 1


class Stored(_Extended, StoredSmoother):
    def point_size(self, width: int) -> int:
        return max(self.X.shape) + 1
