"""What metrics read from one prediction: a class, a score, or statistics whose means they are made of."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import expand_to, namespace, safe_divide
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, row_count
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem
from jaxstab._refits import units as _units
from jaxstab._runtime.precision import to_host
from jaxstab.losses import _predicted_class

# The rows of a group whose scores are kept for the terms that need three units at once.
_MOST_KEPT = 4


class Reading(Module):
    """How a learner's outputs are read. With a `positive` class, all others count as one.

    `classes` is 0 for a learner of values. Scores within `tie` of each other are equal but for rounding.
    """

    output: str
    classes: int
    positive: int | None
    threshold: Numeric | None = None
    tie: Array | None = None

    @property
    def sides(self) -> int:
        """The number of classes that are told apart."""
        return self.classes if self.positive is None else 2

    @property
    def views(self) -> int:
        """The number of scores that a prediction gives."""
        return self.sides if self.sides > 2 else 1

    def side(self, y: Array) -> Array:
        return y if self.positive is None else (y == self.positive).astype(np.int32)

    def called(self, prediction: Array) -> Array:
        """The side that a prediction stands for."""
        if self.threshold is None:
            return self.side(_predicted_class(prediction, self.output, self.tie))
        cut = jax.scipy.special.logit(self.threshold) if self.output == "logits" else self.threshold
        return (self.scores(prediction)[0] > cut + (0 if self.tie is None else self.tie)).astype(np.int32)

    def scores(self, prediction: Array) -> Array:
        """A value, or for each class that is viewed its probability, log-odds or margin against the rest."""
        flat = prediction.reshape(-1)
        if len(flat) == 1:
            return flat if self.positive != 0 else (1 - flat if self.output == "probabilities" else -flat)
        viewed = np.arange(len(flat)) if self.positive is None else np.array([self.positive])
        if self.output == "probabilities" or (self.output == "margin" and len(flat) > 2):
            return flat[viewed]
        others = jnp.where(viewed[:, None] == np.arange(len(flat))[None], -math.inf, flat[None])
        return flat[viewed] - jax.nn.logsumexp(others, axis=1)

    def targets(self, y: Array, dtype: np.dtype) -> Array:
        """What the null learner averages, for all rows."""
        return jax.nn.one_hot(y, self.classes, dtype=dtype) if self.classes else y.reshape(len(y), -1)

    def outcomes(self, y: Array, dtype: np.dtype) -> Array:
        """What `scores` should rank, for all rows: of shape (rows, views)."""
        if not self.classes:
            return y.reshape(-1, 1).astype(dtype)
        viewed = np.arange(self.classes) if self.positive is None else np.array([self.positive])
        return (y[:, None] == viewed.astype(y.dtype)[None]).astype(dtype)


class Units(Module):
    """The rows or groups that are left out, and each row's `share` of a mean: these add up to their number.

    `weights` are the units' sampling weights, and `in_fit` those with which rows enter a fit.
    """

    grouping: Grouping | None
    share: Array
    weights: Array | None
    in_fit: Array

    @staticmethod
    def of(problem: Problem) -> "Units":
        grouping, ones = problem.grouping, np.ones(row_count(problem.X), problem.dtype)
        found = to_host(_units.Units.of(problem))
        weights, within = found.weights, found.within
        share = ones if weights is None else weights
        if grouping is not None:
            share = share[: grouping.count] / grouping.counts.astype(problem.dtype)
            share = share[grouping.codes] * (1 if within is None else within)
        in_fit = ones if problem.weights is None or problem.risk_weights is not None else problem.weights
        return Units(grouping, share, weights, in_fit)

    @property
    def plain(self) -> bool:
        """Whether a mean of indicators is a share of equal trials."""
        return self.grouping is None and self.weights is None

    @property
    def count(self) -> int:
        return len(self.share) if self.grouping is None else self.grouping.count

    @property
    def width(self) -> int:
        """The most rows in a unit."""
        return 1 if self.grouping is None else self.grouping.sizes[-1][-1]

    @property
    def kept_count(self) -> int:
        return min(self.width, _MOST_KEPT)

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


class Statistic(Module):
    """Numbers that a row gives, whose means make up a metric."""

    @property
    def needs_null(self) -> bool:
        """Whether `moving` reads the null learner's prediction."""
        return False

    def moving(self, reading: Reading, prediction: Array, null: Array | None, y: PyTree) -> Array:
        """Those that depend on a prediction, as a vector. `null` is the kept rows' mean target."""
        raise NotImplementedError

    def fixed(self, reading: Reading, held_out: Array, y: PyTree, units: Units) -> Array:
        """The units' totals of those that do not: of shape (units, count)."""
        return jnp.zeros((units.count, 0), units.share.dtype)

    def split(self, reading: Reading, y: PyTree) -> "tuple[Statistic, Array] | None":
        """If y decides which one of `moving` may not be 0: their sum, and for all rows which one that is."""
        return None
