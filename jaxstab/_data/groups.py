"""Class labels, groups and folds, as codes for each row."""

import datetime
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import RowGroups
from jaxstab._core.flags import RowsError, label_text
from jaxstab._core.numerics import expand_to, namespace, safe_divide
from jaxstab._core.pytree import Array, Module, evolve, field, is_concrete, plain_values
from jaxstab._data.arrays import Column, Table
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import to_host

# Each size class costs a compilation, so one may be padded to this many times its rows.
_PADDING_ALLOWED = 3


def _argsort(codes: Array) -> Array:
    return codes.argsort(stable=True).astype(np.int32)


class Grouping(Module):
    """Row r is in group `codes[r]`, and group g holds the `counts[g]` entries of `rows` from `starts[g]` on.

    `classes` lists the groups of like size, the smallest first, so that a large group pads no small one.
    `sizes` lists each class's sizes in order and twice at most, which gives the row counts of all pairs.
    """

    codes: Array
    rows: Array
    starts: Array
    counts: Array
    classes: tuple[Array, ...]
    places: Array  # of the groups, when the classes are laid end to end
    sizes: tuple[tuple[int, ...], ...] = field(static=True)

    @staticmethod
    def of(codes: np.ndarray) -> "Grouping":
        counts = np.bincount(codes).astype(np.int32)
        distinct, repeats = np.unique(counts, return_counts=True)
        classes: tuple[Array, ...] = ()
        sizes: tuple[tuple[int, ...], ...] = ()
        while len(distinct):
            groups, rows = np.cumsum(repeats[::-1]), np.cumsum((repeats * distinct)[::-1])
            taken = np.count_nonzero(groups * distinct[-1] <= _PADDING_ALLOWED * rows)
            classes = (np.flatnonzero(np.isin(counts, distinct[-taken:])).astype(np.int32), *classes)
            sizes = (tuple(np.repeat(distinct[-taken:], np.minimum(repeats[-taken:], 2)).tolist()), *sizes)
            distinct, repeats = distinct[:-taken], repeats[:-taken]
        starts = np.cumsum(counts, dtype=np.int32) - counts
        return Grouping(codes, _argsort(codes), starts, counts, classes, _argsort(np.hstack(classes)), sizes)

    @staticmethod
    def of_kept(groups: RowGroups) -> "Grouping":
        """Within a fit, whose codes may be traced. Sizes are then unknown, so there is one class."""
        codes = groups.codes
        every = np.arange(groups.count, dtype=np.int32)
        counts = jnp.bincount(codes, length=groups.count).astype(jnp.int32)
        starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        sizes = tuple(size for size in groups.sizes if size < len(codes))
        return Grouping(codes, _argsort(codes), starts, counts, (every,), every, (sizes or (1,),))

    @property
    def row_groups(self) -> RowGroups:
        return RowGroups(self.codes, self.count, tuple(size for sizes in self.sizes for size in sizes))

    @property
    def count(self) -> int:
        return int(self.counts.shape[-1])

    def members(self, groups: Array, width: int) -> Array:
        """The rows of each group, padded with the row count."""
        xp = namespace(self.rows, groups)
        place = np.arange(width, dtype=np.int32)[None]
        rows, starts, counts = map(xp.asarray, (self.rows, self.starts, self.counts))
        found = rows[xp.minimum(starts[groups][:, None] + place, len(rows) - 1)]
        return xp.where(place < counts[groups][:, None], found, len(rows))

    def tables(self) -> list[Array]:
        """`members` of each class."""
        return [
            self.members(groups, sizes[-1]) for groups, sizes in zip(self.classes, self.sizes, strict=True)
        ]

    def joined(self, parts: list[Array]) -> Array:
        """The arrays of the classes as one, in the order of the groups."""
        if len(parts) == 1:
            return parts[0]
        return namespace(parts, self.places).concatenate(parts)[self.places]

    def mean(self, values: Array) -> Array:
        """Each group's mean of a vector. Within a fit a group may have no rows, and then gets 0."""
        return safe_divide(self.reduce(values, "sum"), self.counts.astype(values.dtype))

    def reduce(self, values: Array, reduction: str, **options: object) -> Array:
        """For each group, the NumPy reduction of this name over its rows' values."""
        xp = namespace(values, self.rows)
        n = len(self.rows)
        parts = []
        for table in self.tables():
            gathered = xp.asarray(values)[table % n]
            parts.append(
                getattr(xp, reduction)(gathered, axis=1, where=expand_to(table < n, gathered), **options)
            )
        return self.joined(parts)


def _portable(label: Any) -> Any:
    """A label in the form that it keeps in every precision of floats and every unit of time: nanoseconds."""
    if isinstance(label, float | np.floating) and label % 1:
        return float(np.float32(label))
    if isinstance(label, datetime.date | np.datetime64) and not getattr(label, "tzinfo", None):
        return 1000 * int(np.array(label, "M8[us]").astype(np.int64))
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return 1000 * int(np.timedelta64(label, "us").astype(np.int64))
    return label


def codes_of(values: Array, labels: Sequence[Any]) -> Array:
    """Each value's position among the labels, or −1."""
    if not is_concrete(values):
        matches = jnp.stack([values == label for label in labels], axis=1)
        return jnp.where(matches.any(axis=1), jnp.argmax(matches, axis=1), -1).astype(jnp.int32)
    exact = {label: k for k, label in enumerate(labels)}
    near = {_portable(label): k for k, label in enumerate(labels)}
    codes = [exact[each] if each in exact else near.get(_portable(each), -1) for each in plain_values(values)]
    return np.array(codes, np.int32)


def _one_per_row(data: Any, name: str) -> Column:
    columns = Table(data, name).columns
    if len(columns) != 1:
        raise ValueError(f"{name} must hold one label for each row; it has {len(columns)} columns.")
    column = columns[0]
    if is_concrete(column.values):
        missing = ~np.isfinite(column.values) if column.values.dtype.kind == "f" else column.gaps
        if missing.any():
            message = f"{name} has no usable label in {{rows}}. Fill the gaps, or drop those rows."
            raise RowsError(message, np.flatnonzero(missing))
    return column


def _distinct(column: Column) -> tuple[np.ndarray, np.ndarray]:
    try:
        distinct, codes = np.unique(column.values, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{column.name} mixes labels of no common order, as text and numbers.") from error
    return distinct, codes.astype(np.int32)


def encode_labels(y: Any, classes: Any) -> tuple[Array, tuple[Any, ...]]:
    """Codes 0..K−1 and the K labels. A traced label that is no class becomes −1."""
    if y is None:
        raise ValueError("A classifier needs labels, but y is None.")
    column = _one_per_row(y, "y")
    values = column.values
    if classes is not None:
        # Dates of two types or units need not be equal, so the classes take those of y.
        listed = np.asarray(classes, values.dtype if values.dtype.kind in "mM" else None)
        classes = tuple(plain_values(listed) if listed.ndim else range(classes))
        if len(classes) < 2 or len(set(classes)) < len(classes):
            raise ValueError(f"classes must list at least two different labels; got {classes}.")
    if not is_concrete(values):
        if classes is None or any(isinstance(label, str) for label in classes):
            raise ValueError(
                "y is traced, so its labels cannot be read. Pass their values, as in classes=(0, 1), "
                "or close over y instead of passing it through jit, vmap or grad."
            )
        return codes_of(values, classes), classes
    distinct, codes = _distinct(column)
    seen = plain_values(distinct)
    if classes is None:
        if len(seen) < 2:
            raise ValueError(f"y holds only {seen}; a classifier needs two classes. Name them in classes=.")
        if len(seen) > 2 and any(isinstance(label, float) and label % 1 for label in seen):
            raise ValueError(
                f"y looks continuous ({len(seen)} values, not all whole), but this learner is a classifier. "
                "Use a regressor, or list the labels in classes=."
            )
        if len(seen) > 2 and not all(str(label).lstrip("+-").isdigit() for label in seen):
            column.refuse_numbers_as_text(" If they are classes, use a categorical type, or classes=.")
        column.refuse_respelled("list them in classes=")
        classes = tuple(seen[k] for k in _argsort(codes_of(distinct, column.order)))
    codes = np.asarray(codes_of(distinct, classes))[codes]
    if (codes < 0).any():
        label = values[codes.argmin()]
        message = f"y holds {label_text(label)} in {{rows}}, which is not among classes={classes}."
        raise RowsError(message, np.flatnonzero(values == label))
    return codes, classes


def encode_groups(
    groups: Any, n: int, name: str = "groups", *, check_spelling: bool = False
) -> tuple[Grouping, np.ndarray]:
    """The groups and their labels, both in the labels' sorted order."""
    column = _one_per_row(groups, name)
    if not is_concrete(column.values):
        raise ValueError(f"{name} fixes array shapes, so it cannot be traced. Close over it instead.")
    if len(column.values) != n:
        raise ValueError(f"{name} has {len(column.values)} entries, but X has {n} rows.")
    labels, codes = _distinct(column)
    if check_spelling:
        column.refuse_respelled("number them")
    return Grouping.of(codes), labels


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


def _counts(pattern: Array) -> tuple[int, ...]:
    return tuple(np.unique(np.bincount(pattern)).tolist())


def stated(of_unit: Array, grouping: Grouping | None) -> Folds:
    codes = of_unit if grouping is None else of_unit[grouping.codes]
    return Folds(of_unit, Grouping.of(np.asarray(codes)), _counts(of_unit))


_uniform = cached_jit(jax.random.uniform, static_argnames=("shape", "dtype"))


def uniform_draws(key: Any, count: int) -> Array:
    """Numbers between 0 and 1, of which more only add to the end. None is a fixed seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.random.default_rng(key or 0).random(count).astype(np.float32)
    return to_host(_uniform(key, shape=(count,), dtype="float32"))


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
    """Folds of equally many units, each with its share of the `classes` and of the groups' sizes.

    Units that are not `present` change nothing for the others, so a weight of 0 is as good as a dropped row.
    """
    pattern = np.arange(len(present), dtype=np.int32) % count
    strata = [classes, ~present]
    if grouping is not None and isinstance(grouping.counts, np.ndarray):
        pattern = _balanced(np.sort(grouping.counts)[::-1], count)
        strata.append(-grouping.counts)
    draws = uniform_draws(key, len(present))
    xp = namespace(draws, strata)
    order = xp.lexsort((xp.asarray(draws)[xp.cumsum(present) - 1], *strata))
    return _dealt(pattern, order, grouping)


def deal_blindly(count: int, draws: Array, grouping: Grouping | None) -> Folds:
    """Folds that depend only on a random number for each unit, as the theorem of CV+ needs."""
    if grouping is not None and not is_concrete(draws):
        raise ValueError("Folds of groups fix array shapes, so the key cannot be traced. Pass an integer.")
    return _dealt(np.arange(len(draws), dtype=np.int32) % count, draws, grouping)


def _dealt(pattern: np.ndarray, order: Array, grouping: Grouping | None) -> Folds:
    """The folds `pattern[argsort(order)]`. Groups in a traced order must come from large to small."""
    xp = namespace(order)
    of_unit = xp.asarray(pattern)[xp.argsort(order)]
    if grouping is not None and not isinstance(grouping.counts, np.ndarray):
        # Within a fit, a fold's rows cannot be counted, so only `fit_weighted` can leave it out.
        count = int(pattern.max()) + 1
        units = _counts(pattern)
        # A row of no group is in no fold.
        codes = jnp.asarray(of_unit).at[grouping.codes].get(mode="fill", fill_value=count)
        widest = min(units[-1] * grouping.sizes[-1][-1], len(codes) - 1)
        return Folds(of_unit, Grouping.of_kept(RowGroups(codes, count, (1, widest))), units)
    if xp is np:
        return stated(of_unit, grouping)
    codes, example = of_unit, pattern
    if grouping is not None:
        codes, example = of_unit[grouping.codes], np.repeat(pattern, np.sort(grouping.counts)[::-1])
    return Folds(of_unit, evolve(Grouping.of(example), codes=codes, rows=_argsort(codes)), _counts(pattern))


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
