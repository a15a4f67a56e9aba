"""Folds: sets of whole units that are left out together. They are dealt at random, or are the user's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.metadata import RowGroups
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, evolve, field
from jaxstab._core.tracing import is_concrete
from jaxstab._data.grouping import Grouping
from jaxstab._data.labels import encode_groups
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host


class Folds(Module):
    """Unit u is in the fold `of_unit[u]`. `rows` groups the rows by fold.

    `units` lists in order how many units a fold may hold.
    """

    of_unit: Array
    rows: Grouping
    units: tuple[int, ...] = field(static=True)

    @property
    def count(self) -> int:
        return self.rows.count

    @staticmethod
    def of(of_unit: Array, grouping: Grouping | None, pattern: np.ndarray, sizes: np.ndarray) -> "Folds":
        """`of_unit` may be traced. Shapes follow from `pattern`, the folds of units with so many rows."""
        codes = of_unit if grouping is None else of_unit[grouping.codes]
        rows = namespace(codes).argsort(codes, stable=True).astype(np.int32)
        shaped = Grouping.of(np.repeat(pattern, sizes))
        return Folds(of_unit, evolve(shaped, codes=codes, rows=rows), _counts(pattern))


def _counts(pattern: np.ndarray) -> tuple[int, ...]:
    return tuple(np.unique(np.bincount(pattern)).tolist())


@functools.partial(staged, static_argnames=("count",))
def _uniform(key: Array, count: int) -> Array:
    return jax.random.uniform(key, (count,), np.float32)


def uniform_draws(key: Any, count: int) -> Array:
    """Numbers between 0 and 1, of which more only add to the end. None is a fixed seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.random.default_rng(key or 0).random(count).astype(np.float32)
    return to_host(_uniform(key, count))


def _in_order(key: Any, present: Array, *strata: Array) -> Array:
    """The units in random order within their strata, the last of which counts most.

    Those that are not `present` change nothing for the others, so a weight of 0 is as good as a dropped row.
    """
    draws = uniform_draws(key, len(present))
    xp = namespace(draws, present, strata)
    draws = xp.asarray(draws)[xp.cumsum(present) - 1]
    return xp.lexsort((draws, *strata[:1], ~present, *strata[1:]))


def _balanced(sizes: np.ndarray, count: int) -> np.ndarray:
    """Folds for groups of falling `sizes`: in each round the largest goes to the fold with the fewest rows.

    Folds of like size compile few fits.
    """
    pattern = np.zeros(len(sizes), np.int32)
    totals = np.zeros(count, int)
    for start in range(0, len(sizes), count):
        dealt = sizes[start : start + count]
        lightest = np.argsort(totals, kind="stable")[: len(dealt)]
        pattern[start : start + count] = lightest
        totals[lightest] += dealt
    return pattern


def deal(count: int, key: Any, grouping: Grouping | None, classes: Array, present: Array) -> Folds:
    """Folds of equally many units, each with its share of the `classes` and of the groups' sizes."""
    units = len(present)
    pattern = np.arange(units, dtype=np.int32) % count
    sizes = np.ones(units, int)
    if grouping is None:
        order = _in_order(key, present, classes)
    elif isinstance(grouping.counts, np.ndarray):
        sizes = np.sort(grouping.counts)[::-1]
        pattern = _balanced(sizes, count)
        order = _in_order(key, present, classes, -grouping.counts)
    else:
        return _of_traced_groups(pattern, _in_order(key, present, classes), grouping)
    xp = namespace(order)
    return Folds.of(xp.asarray(pattern)[xp.argsort(order)], grouping, pattern, sizes)


def _of_traced_groups(pattern: np.ndarray, order: Array, grouping: Grouping) -> Folds:
    """Within a fit. How many rows a fold has is then unknown, so only `fit_weighted` can leave it out."""
    count = int(pattern.max()) + 1
    units = _counts(pattern)
    of_unit = jnp.asarray(pattern)[jnp.argsort(order)]
    # A row of no group is in no fold.
    codes = of_unit.at[grouping.codes].get(mode="fill", fill_value=count)
    widest = min(units[-1] * grouping.sizes[-1][-1], len(codes) - 1)
    rows = Grouping.of_kept(RowGroups(codes, count, (1, widest)))
    return Folds(of_unit, rows, units)


def deal_blindly(count: int, draws: Array, grouping: Grouping | None) -> Folds:
    """Folds that depend only on a random number for each unit, as the theorem of CV+ needs."""
    pattern = np.arange(len(draws), dtype=np.int32) % count
    xp = namespace(draws)
    of_unit = xp.asarray(pattern)[xp.argsort(draws)]
    if grouping is None:
        return Folds.of(of_unit, None, pattern, np.ones(len(draws), int))
    if not is_concrete(of_unit):
        raise ValueError("Folds of groups fix array shapes, so the key cannot be traced. Pass an integer.")
    return stated(of_unit, grouping)


def stated(of_unit: Any, grouping: Grouping | None) -> Folds:
    """The folds that these codes name."""
    sizes = np.ones(len(of_unit), int) if grouping is None else np.asarray(grouping.counts)
    return Folds.of(of_unit, grouping, of_unit, sizes)


def _labels_of_splitter(splitter: Any, y: Any, grouping: Grouping | None, n: int) -> np.ndarray:
    if not is_concrete(y):
        raise ValueError("A splitter cannot read a traced y. Pass folds=10, or a label for each row.")
    groups = {} if grouping is None else {"groups": grouping.codes}
    labels = np.full(n, -1)
    tested = 0
    for fold, (train, test) in enumerate(splitter.split(np.zeros((n, 1)), y, **groups)):
        labels[test] = fold if len(train) + len(test) == n else -1
        tested += len(test)
    if tested != n or labels.min() < 0:
        raise ValueError(
            f"{type(splitter).__name__} does not test each row once and train on all the others. "
            "Use KFold, StratifiedKFold or GroupKFold, or folds=10."
        )
    return labels


def read_folds(folds: Any, y: Any, grouping: Grouping | None, n: int) -> Folds:
    """The folds of a label for each row, or of a scikit-learn splitter."""
    if hasattr(folds, "get_n_splits"):
        folds = _labels_of_splitter(folds, y, grouping, n)
    codes = encode_groups(folds, n, "folds")[0].codes
    if grouping is None:
        return stated(codes, None)
    of_group = codes[grouping.rows[grouping.starts]]
    if np.any(of_group[grouping.codes] != codes):
        raise ValueError(
            "These folds split a group, so a model would be tested on a group that it has seen. "
            "Use folds=10, or GroupKFold."
        )
    return stated(of_group, grouping)
