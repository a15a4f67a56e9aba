"""What metrics read from one prediction: a class, a score, or statistics whose means they are made of."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, Numeric, PyTree
from jaxstab._refits.units import Shares
from jaxstab.losses import _predicted_class


class Decoder(Module):
    """How a learner's outputs are read. With a `positive` class, all others count as one.

    `classes` is 0 for a learner of values. Scores within `tie` of each other are equal but for rounding.
    """

    output: str
    classes: int
    positive: int | None
    threshold: Numeric | None = None
    tie: Array | None = None
    grouped: bool = False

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

    def margin(self, prediction: Array) -> Array:
        """How far the positive class's log-odds, or its margin, lie above those of the threshold."""
        margin, cut = self.scores(prediction)[0], self.threshold
        if self.output == "probabilities":
            margin = jax.scipy.special.logit(margin)
        if cut is not None:
            margin -= cut if self.output == "margin" else jax.scipy.special.logit(cut)
        return margin if self.tie is None else jnp.where(jnp.abs(margin) <= self.tie, 0, margin)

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


class Statistic(Module):
    """Numbers that a row gives, whose means make up a metric."""

    @property
    def needs_null(self) -> bool:
        """Whether `moving` reads the null learner's prediction."""
        return False

    def moving(self, decoder: Decoder, prediction: Array, null: Array | None, y: PyTree) -> Array:
        """Those that depend on a prediction, as a vector. `null` is the kept rows' mean target."""
        raise NotImplementedError

    def fixed(self, decoder: Decoder, held_out: Array, y: PyTree, units: Shares) -> Array:
        """The units' totals of those that do not: of shape (units, count)."""
        return jnp.zeros((units.count, 0), units.share.dtype)

    def split(self, decoder: Decoder, y: PyTree) -> "tuple[Statistic, Array] | None":
        """If y decides which one of `moving` may not be 0: their sum, and for all rows which one that is."""
        return None
