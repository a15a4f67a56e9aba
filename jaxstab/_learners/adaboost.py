"""AdaBoost on decision stumps. Many weightings of one table are boosted at once, along a last axis."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Refits, Singles, Work, predict_rows
from jaxstab._core.hyperparameters import COUNT, POSITIVE
from jaxstab._core.numerics import read_weights, settle_ties, tie_width
from jaxstab._core.pytree import Array, Module, PyTree, take
from jaxstab._learners.base import BuiltInLearner, tile_size
from jaxstab._runtime.compilation import XLA_FAST_COMPILE
from jaxstab._runtime.device import Device

_CPU_TILE = 32


class Stumps(NamedTuple):
    """Round t gives `vote[t]` to class `above[t]` if `x[feature[t]] > threshold[t]`, else to `below[t]`.

    Rounds after a perfect stump, or from one no better than chance, have a vote of 0.
    """

    feature: Array
    threshold: Array
    below: Array
    above: Array
    vote: Array
    # The vote that a class loses to a stump that names another: 1/(K − 1), for each class.
    against: Array


class _Table(Module):
    """The data with each column's row order. `cuts[p, f]`: sorted column f rises after position p."""

    X: Array
    y: Array
    order: Array
    cuts: Array
    classes: int


def _whole_units(weights: Array, kept: Array) -> Array:
    """Weights that add up to 1, as whole numbers whose sums are exact.

    So neither the order of the rows nor rows of weight 0 can tip a tie between two splits.
    """
    narrow = weights.dtype.itemsize < 8
    units = jnp.maximum(jnp.round(jax.lax.stop_gradient(weights) * 2.0 ** (30 if narrow else 52)), 1)
    return jnp.where(kept, units, 0).astype(jnp.int32 if narrow else weights.dtype)


def _purity(left: Array, total: Array, dtype: jnp.dtype) -> Array:
    """A constant less the weighted Gini impurity of a split, from class masses on the last axis but one."""

    def side(mass: Array) -> Array:
        classes = [mass[..., k, :] for k in range(mass.shape[-2])]
        return sum(part.astype(dtype) ** 2 for part in classes) / jnp.maximum(sum(classes), 1).astype(dtype)

    return side(left) + side(total - left)


def _first_best(values: Array) -> Array:
    """The position of the largest along the first axis; of those that tie to rounding, the first."""
    return jnp.argmax(values * (1 + tie_width(values.dtype)) >= values.max(axis=0, keepdims=True), axis=0)


def _best_cuts(table: _Table, mass: jax.Array) -> tuple[Array, Array]:
    """Each column's best purity and its position."""
    dtype = table.X.dtype
    total = mass.sum(axis=0, dtype=mass.dtype)[None]
    if not Device.current().is_cpu:
        left = jnp.cumsum(mass[table.order], axis=0, dtype=mass.dtype)
        purity = jnp.where(table.cuts[..., None], _purity(left, total[None], dtype), 0)
        return purity.max(axis=0), _first_best(purity)

    # On a CPU a sweep is several times faster than a cumulative sum.
    def step(carry: tuple[Array, ...], at: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        left, best, where = carry
        position, rows, cuts = at
        left += mass.at[rows].get(mode="promise_in_bounds")
        purity = _purity(left, total, dtype)
        better = cuts[:, None] & (purity > best * (1 + tie_width(dtype)))
        return (left, jnp.where(better, purity, best), jnp.where(better, position, where)), None

    n, d = table.order.shape
    best = jnp.zeros((d, mass.shape[-1]), dtype)
    first: PyTree = jnp.zeros((d, *mass.shape[1:]), mass.dtype), best, best.astype(jnp.int32)
    return jax.lax.scan(step, first, (jnp.arange(n, dtype=jnp.int32), table.order, table.cuts))[0][1:]


def _best_split(table: _Table, mass: jax.Array, kept: Array) -> tuple[Array, Array]:
    purity, positions = _best_cuts(table, mass)
    feature = _first_best(purity)
    position = jnp.take_along_axis(positions, feature[None], axis=0)[0]
    column = table.X[:, feature]
    is_above = column > table.X[table.order[position, feature], feature][None]
    low = jnp.max(jnp.where(kept & ~is_above, column, -jnp.inf), axis=0)
    high = jnp.min(jnp.where(kept & is_above, column, jnp.inf), axis=0)
    middle = low / 2 + high / 2
    # Between neighbouring floats the midpoint may round up to the higher one.
    return feature, jnp.where(middle < high, middle, low)


def _boost(learner: "AdaBoost", table: _Table, weights: Array) -> Stumps:
    """One model for each column of `weights`, along a first axis."""
    dtype = table.X.dtype
    count = table.classes
    rate = jnp.asarray(learner.learning_rate, dtype)
    weights = weights.astype(dtype)
    kept = weights > 0
    is_class = (table.y[:, None] == jnp.arange(count, dtype=table.y.dtype)[None])[..., None]
    chance = 1 - 1 / count - tie_width(dtype)

    def one_round(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        weights, going = carry
        units = _whole_units(weights, kept)
        mass = jnp.where(is_class, units[:, None], 0)
        feature, threshold = _best_split(table, mass, kept)
        is_above = table.X[:, feature] > threshold[None]
        total = mass.sum(axis=0, dtype=mass.dtype)
        right = jnp.where(is_above[:, None], mass, 0).sum(axis=0, dtype=mass.dtype)
        # A split that gains nothing, or has an empty side, is a constant.
        constant = (right.sum(axis=0) == 0) | (right == total).all(axis=0)
        below = _first_best(jnp.where(constant, total, total - right).astype(dtype))
        above = _first_best(jnp.where(constant, total, right).astype(dtype))
        wrong = jnp.where(is_above, above, below).astype(table.y.dtype) != table.y[:, None]

        # The value comes from the exact sums, and the gradient from the weights themselves.
        smooth = jnp.where(wrong, weights, 0).sum(axis=0) / weights.sum(axis=0)
        exact = jnp.where(wrong, units, 0).sum(axis=0).astype(dtype) / units.sum(axis=0).astype(dtype)
        error = exact + (smooth - jax.lax.stop_gradient(smooth))
        perfect = going & (error <= 0)
        going &= (error > 0) & (error < chance)
        error = jnp.where(going, error, 0.5)
        vote = jnp.where(going, rate * (jnp.log1p(-error) - jnp.log(error) + math.log(count - 1)), 0)
        shrink = jnp.exp(-vote)
        weights *= jnp.where(wrong, 1, shrink) / (error + (1 - error) * shrink)[None]
        return (weights, going), (feature, threshold, below, above, jnp.where(perfect, 1, vote))

    first: tuple[Array, Array] = weights / weights.sum(axis=0)[None], jnp.ones(weights.shape[1], bool)
    stumps = jax.lax.scan(one_round, first, length=learner.rounds)[1]
    against = jnp.full((weights.shape[1], count), 1 / (count - 1), dtype)
    feature, threshold, below, above, vote = (part.T for part in stumps)
    return Stumps(feature, jnp.where(jnp.isfinite(threshold), threshold, 0), below, above, vote, against)


class AdaBoost(BuiltInLearner):
    """Discrete AdaBoost (SAMME for more than two classes) on decision stumps of least Gini impurity.

    The margin is the `decision_function` of scikit-learn's `AdaBoostClassifier(n_estimators=rounds)`, which
    for two classes lies in [−2, 2]. Tied splits go to the first column and then to the lowest threshold, so
    the order of the rows never matters. If no stump beats chance, every margin is 0.

    >>> js.fit(js.AdaBoost(rounds=3), [0, 1, 2, 3, 4], ["a", "a", "b", "b", "a"]).predict([2.2, 5]).tolist()
    ['b', 'a']
    """

    rounds: int = 50
    learning_rate: float = 1.0

    output = "margin"

    _constraints: ClassVar = {"rounds": COUNT, "learning_rate": POSITIVE}

    def _table(self, X: Array, y: Array) -> _Table:
        X, _ = self._read_table(X, y)
        needed = self._bytes(X, y)
        Device.current().require_room("AdaBoost's sweep", needed, "Use fewer rows, columns or classes.")
        X = X.astype(np.promote_types(X.dtype, np.float32))
        order = jnp.argsort(X, axis=0).astype(jnp.int32)
        ranked = jnp.take_along_axis(X, order, axis=0)
        cuts = jnp.concatenate([ranked[:-1] < ranked[1:], jnp.zeros_like(ranked[:1], bool)])
        return _Table(X, jnp.asarray(y), order, cuts, self.class_count(y))

    def _bytes(self, X: Array, y: Array) -> int:
        """The working memory of one fit."""
        n, d = X.shape
        return int(4 * X.dtype.itemsize * self.class_count(y) * (n + d if Device.current().is_cpu else n * d))

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> Stumps:
        table = self._table(X, y)
        weights = read_weights(self, jnp.ones(len(X), bool) if weights is None else weights, table.X.dtype)
        models = _boost(self, table, weights[:, None])
        models = models._replace(vote=jnp.where(jnp.isnan(weights[0]), jnp.nan, models.vote))
        return take(models, 0)

    fit_weighted = fit

    def predict(self, model: Stumps, x: Array) -> Array:
        named = jnp.where(jnp.asarray(x)[model.feature] > model.threshold, model.above, model.below)
        count = len(model.against)
        is_named = named[:, None] == jnp.arange(count, dtype=named.dtype)[None]
        scores = model.vote @ jnp.where(is_named, 1, -model.against)
        total = model.vote.sum()
        scores /= jnp.where(total == 0, 1, total)
        scores = scores[1] - scores[0] if count == 2 else scores
        return settle_ties(scores, tie_width(scores.dtype), lone=count == 2)

    def refits(self, X: Array, y: Array) -> Refits:
        return _BoostedRefits(self, X, y, self._table(X, y))


class _BoostedRefits(Refits):
    """Real refits that share one sort of the columns. A removed row has weight 0."""

    learner: AdaBoost
    table: _Table

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        return self.predictions_of(_boost(self.learner, self.table, removed.kept.T), removed, at)

    def without_one(self, i: Array) -> Singles:
        removed = RowSets.of(i[:, None], self.n)
        models = _boost(self.learner, self.table, removed.kept.T)
        found = self.predictions_of(models, removed, None)
        return Singles(found.held_out[:, 0], found.status, models)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        X = self.table.X[rows]
        models = take(singles.state, i)
        tile = tile_size(X.dtype.itemsize * len(rows) * models.vote.shape[1] * 4, len(i))
        return jax.lax.map(lambda m: predict_rows(self.learner, m, X), models, batch_size=tile)

    def refit_cost(self, width: int) -> Work:
        tile = tile_size(self.learner._bytes(self.X, self.y), _CPU_TILE if Device.current().is_cpu else 4096)
        flops = 10.0 * self.learner.rounds * self.X.size * self.learner.class_count(self.y)
        return Work(tile, tile, flops, options=XLA_FAST_COMPILE)
