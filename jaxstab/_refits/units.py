"""The independent draws of a sample, which are its rows or its groups, and their weights."""

import numpy as np

from jaxstab._core.numerics import held, namespace, safe_divide
from jaxstab._core.pytree import Array, Module
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem
from jaxstab._runtime.compilation import summary


class Units(Module):
    """Rows, or the groups of `grouping`. What is left out together is the `Partition`'s matter.

    The units' sampling `weights` add up to the number of units in the sample, which leaves out those of
    weight 0 unless the fit still sees them. `within` is each row's weight in its group, of mean 1 there.
    """

    grouping: Grouping | None
    weights: Array | None = None
    within: Array | None = None

    @staticmethod
    def of(problem: Problem) -> "Units":
        if problem.weights is None:
            return Units(problem.grouping)
        keeps_all = np.bool_(problem.risk_weights is not None)
        return Units(problem.grouping, *_scaled_weights(problem.weights, problem.grouping, keeps_all))


@summary
def _scaled_weights(
    weights: Array, grouping: Grouping | None, keeps_all: Array
) -> tuple[Array, Array | None]:
    xp = namespace(weights)
    weights = weights / held(xp.max(weights))
    within = None
    if grouping is not None:
        means = grouping.reduce(weights, "mean")
        around = means[grouping.codes]
        within = xp.where(around == 0, 1, safe_divide(weights, around))
        # A group weighs the mean of its rows' weights, and a row of weight 0 is no row of it.
        weights = safe_divide(means, grouping.reduce((weights > 0).astype(weights.dtype), "mean"))
    count = xp.sum((weights > 0) | keeps_all, dtype=weights.dtype)
    return weights * (count / xp.sum(weights)), within
