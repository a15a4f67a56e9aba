"""The independent draws of a sample, which are its rows or its groups, and their weights."""

import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import expand_to, namespace, safe_divide, stop_gradient
from jaxstab._core.pytree import Array, Module, not_none, row_count
from jaxstab._data.groups import Folds, Grouping
from jaxstab._data.problem import Problem
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import to_host

# The rows of a group whose scores are kept for the terms that need three units at once.
_MOST_KEPT = 4


class Units(Module):
    """Rows, or the groups of `grouping`. What is left out together is the `Partition`'s matter.

    The units' sampling `weights` add up to the number of units in the sample, which leaves out those of
    weight 0 unless the fit still sees them. `within` is each row's weight in its group, of mean 1 there.
    """

    grouping: Grouping | None
    weights: Array | None
    within: Array | None

    @staticmethod
    def of(problem: Problem) -> "Units":
        if problem.weights is None:
            return Units(problem.grouping, None, None)
        keeps_all = np.bool_(problem.risk_weights is not None)
        return Units(problem.grouping, *_scaled_weights(problem.weights, problem.grouping, keeps_all))


class Shares(Units):
    """Units with each row's `share` of a mean, times their number, and its weight `in_fit`."""

    share: Array
    in_fit: Array
    folds: Folds | None

    @staticmethod
    def of(problem: Problem) -> "Shares":
        units = to_host(Units.of(problem))
        ones = np.ones(row_count(problem.X), problem.dtype)
        share = ones if units.within is None else units.within
        if (grouping := problem.grouping) is not None:
            share = share / grouping.counts[grouping.codes].astype(problem.dtype)
        if units.weights is not None:
            share = share * (units.weights if grouping is None else units.weights[grouping.codes])
        in_fit = ones if problem.weights is None or problem.risk_weights is not None else problem.weights
        return Shares(grouping, units.weights, units.within, share, in_fit, problem.folds)

    @property
    def left_out(self) -> Grouping | None:
        """The sets that refits leave out, unless those are rows."""
        return self.grouping if self.folds is None else self.folds.rows

    def in_folds(self) -> Units:
        """The folds as units. The mean over a fold's rows is its part in the risk, times their number."""
        folds = not_none(self.folds).rows
        sizes = namespace(folds).asarray(folds.counts, self.share.dtype)[folds.codes]
        return Units(folds, None, self.share * sizes * self.fold_scale)

    @property
    def plain(self) -> bool:
        """Whether single rows of equal weight are left out."""
        return self.left_out is None and self.weights is None

    @property
    def count(self) -> int:
        return len(self.share) if self.grouping is None else self.grouping.count

    @property
    def width(self) -> int:
        """The most rows in a set that is left out."""
        return 1 if self.left_out is None else self.left_out.sizes[-1][-1]

    @property
    def kept_count(self) -> int:
        """The most rows whose scores are kept, of a refit without two sets. Folds keep all."""
        return min(self.width, _MOST_KEPT) if self.folds is None else len(self.share)

    @property
    def fold_scale(self) -> Array:
        """From a fold's total over `share` to its part in a mean, times the number of folds."""
        return not_none(self.folds).count / self.share.sum()

    def sum(self, values: Array) -> Array:
        return values if self.grouping is None else self.grouping.reduce(values, "sum")

    def total(self, values: Array) -> Array:
        """Each unit's part in the mean of `values`, times the number of units."""
        return self.sum(values * expand_to(self.share, values))

    def mean_within(self, totals: Array) -> Array:
        """From `total` to each unit's own mean."""
        return totals if self.weights is None else safe_divide(totals, expand_to(self.weights, totals))

    def kept_places(self) -> Array:
        """Where each unit's kept rows are among its own: evenly spread, or all of them."""
        places = np.arange(self.kept_count, dtype=np.int32)[None]
        if self.grouping is None:
            return np.broadcast_to(places, (self.count, 1))
        counts = self.grouping.counts[:, None]
        return namespace(counts).where(counts > _MOST_KEPT, places * counts // _MOST_KEPT, places)

    def kept(self) -> tuple[Array, Array]:
        """Each unit's kept rows, and the shares with which they stand for all of its rows."""
        if (grouping := self.grouping) is None:
            return np.arange(self.count, dtype=np.int32)[:, None], self.share[:, None]
        places = self.kept_places()
        real = places < grouping.counts[:, None]
        rows = grouping.rows[grouping.starts[:, None] + jnp.where(real, places, 0)]
        shares = jnp.where(real, self.share[rows], 0)
        return rows, shares * safe_divide(self.sum(self.share), jnp.sum(shares, axis=1))[:, None]


@numpy_or_jit
def _scaled_weights(
    weights: Array, grouping: Grouping | None, keeps_all: Array
) -> tuple[Array, Array | None]:
    xp = namespace(weights)
    weights = weights / stop_gradient(xp.max(weights))
    within = None
    if grouping is not None:
        means = grouping.mean(weights)
        around = means[grouping.codes]
        within = xp.where(around == 0, 1, safe_divide(weights, around))
        # A group weighs the mean of its rows' weights, and a row of weight 0 is no row of it.
        weights = safe_divide(means, grouping.mean((weights > 0).astype(weights.dtype)))
    count = xp.sum((weights > 0) | keeps_all, dtype=weights.dtype)
    return weights * (count / xp.sum(weights)), within
