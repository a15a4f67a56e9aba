"""Faults in the values of the data."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, MixedTable, with_offset
from jaxstab._contracts.learner import Learner, fit_and_predict
from jaxstab._core.flags import Flags, Kind, RowsError, label_text, name_rows
from jaxstab._core.numerics import batch_max, namespace
from jaxstab._core.pytree import Array, PyTree, is_concrete, is_float
from jaxstab._data.arrays import named_tables
from jaxstab._data.groups import Grouping
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import own_dtype, to_host

NOT_FINITE_DATA = Kind("data-not-finite", "X or y holds NaN or infinity in {rows}", "Drop or impute them.")
UNKNOWN_LABEL = Kind("unknown-label", "y holds a label outside classes= in {rows}", "List every label.")
LONE_CLASS = Kind(
    "class-vanishes",
    "Leaving out {rows} removes a whole class, which that refit cannot learn",
    "Merge rare classes, or collect more of them.",
    fails=False,
)
DUPLICATES = Kind(
    "duplicates",
    "There are duplicates of earlier rows in {rows}; a copy left in the fit flatters the estimate",
    "Unless they coincide by chance, drop them or tie them together with groups=.",
    fails=False,
)
# In fewer rows, most labels may well stand once.
_FEWEST_ROWS_FOR_ADVICE = 12


def flag_or_raise(kind: Kind, is_bad: Array) -> Flags:
    """Raise for a fault that is known now, and flag one that is traced."""
    if not is_concrete(is_bad):
        return Flags().add(kind, is_bad)
    if is_bad.any():
        message = f"{kind.cause}. {kind.remedy}"
        raise RowsError(message, np.flatnonzero(is_bad)) if is_bad.ndim else ValueError(message)
    return Flags()


def _float_tables(data: PyTree, name: str, columns: Any) -> Iterator[tuple[str, Array, Any]]:
    """Each table of floats, as its name, its values and its columns' names."""
    if isinstance(data, MixedTable):
        layout = data.layout
        data = data.numbers
        columns = [columns[k] if columns else k for k in range(layout.width) if k not in layout.positions]
    return ((name, table, columns) for name, table in named_tables(**{name: data}).items() if is_float(table))


def finite_flags(data: PyTree, argument: str, names: Any, allows_gaps: bool = False) -> Flags:
    """`flag_or_raise` for NaN and infinity. The error names the first such column."""
    flags = Flags()
    for name, table, columns in _float_tables(data, argument, names):
        xp = namespace(table)
        is_bad = xp.isinf(table) if allows_gaps else ~xp.isfinite(table)
        if xp is jnp:
            flags = flags.add(NOT_FINITE_DATA, is_bad.any(axis=tuple(range(1, table.ndim))))
        elif is_bad.any():
            is_bad = is_bad.reshape(len(table), -1)
            column, row = np.argwhere(is_bad.T)[0].tolist()
            if table.ndim > 1:
                name = f"Column {columns[column] if columns else column!r} of {name}"
            is_gap = np.isnan(table[row].ravel()[column])
            fault = "NaN or a missing value" if is_gap else f"infinity (in {table.dtype})"
            remedy = "Drop or impute them"
            if is_gap and argument == "X":
                remedy += ": put js.Impute() first in a js.Pipeline, and each refit fills them"
            raise RowsError(f"{name} holds {fault} in {{rows}}. {remedy}.", np.flatnonzero(is_bad[:, column]))
    return flags


def label_flags(X: PyTree, names: Any) -> Flags:
    """Advice on a column of categories in which new rows will have new labels."""
    if isinstance(X, MixedTable) and is_concrete(X.codes) and len(X.codes) >= _FEWEST_ROWS_FOR_ADVICE:
        for k, codes in zip(X.layout.positions, X.codes.T, strict=True):
            if 2 * np.sum(np.bincount(codes) == 1) > len(codes):
                cause = f"Column {names[k] if names else k!r} of X gives most rows a label of their own"
                remedy = "A fit learns next to nothing from it. If it identifies the rows, drop it."
                return Flags().add(Kind("many-labels", cause, remedy, fails=False), True)
    return Flags()


def holds_whole_class(codes: Array, class_count: int, grouping: Grouping | None) -> Any:
    """For each row, or group, whether no other has one of its classes."""
    if grouping is None:
        counts = np.bincount(codes) if is_concrete(codes) else jnp.bincount(codes, length=class_count)
        return counts[codes] == 1
    holds = grouping.reduce(codes[:, None] == np.arange(class_count), "any")
    return (holds & (holds.sum(axis=0) == 1)).any(axis=1)


def per_group(flags: Flags, grouping: Grouping) -> Flags:
    n = len(grouping.rows)
    masks = (
        grouping.reduce(mask, "any") if len(mask) == n and "{columns}" not in kind.cause else mask
        for kind, mask in zip(flags.kinds, flags.masks, strict=True)
    )
    return Flags(flags.kinds, tuple(masks))


# By Markov's inequality, chance gives this many times the expected pairs in at most one sample in so many.
_TIMES_EXPECTED = 20
# So few distinct rows of whole numbers, each seen this often on average, are the cells of a table.
_FEW_CELLS = 32
_ROWS_IN_CELL = 3


def _hashes(tables: list[np.ndarray]) -> np.ndarray:
    """64 bits for each row."""
    rng = np.random.default_rng(0)
    hashes = np.zeros(len(tables[0]), np.uint64)
    for table in tables:
        rows = np.ascontiguousarray(table)
        words: np.ndarray = rows.view(np.uint32 if rows.itemsize >= 4 else np.uint8)
        salt = np.asarray(rng.integers(2**64, size=words.shape[1], dtype=np.uint64))
        hashes += np.einsum("ij,j->i", words, salt)
    return hashes


def _share_of_equal_pairs(hashes: np.ndarray) -> float:
    counts = np.unique(hashes, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1)) / (len(hashes) * (len(hashes) - 1))


def _chance_of_equal_pair(distinct: np.ndarray) -> float:
    """Rows that coincide by chance also agree often on half their columns, which copies of others do not."""
    columns = np.arange(distinct.shape[1])
    if len(columns) < 2:
        return 0.0
    # Dependent halves make the product too small, so the largest of a few splits is taken.
    splits = (columns % 2 == 0, columns < len(columns) // 2, columns < len(columns) - 1)
    return max(
        _share_of_equal_pairs(_hashes([distinct[:, half]]))
        * _share_of_equal_pairs(_hashes([distinct[:, ~half]]))
        for half in splits
    )


def _is_chance(tables: list[np.ndarray], hashes: np.ndarray, first: np.ndarray) -> bool:
    distinct = np.hstack([table[first] for table in tables])
    distinct = distinct[:, (distinct != distinct[0]).any(axis=0)]
    if len(first) <= min(_FEW_CELLS, len(hashes) / _ROWS_IN_CELL) and np.all(distinct == np.round(distinct)):
        return True
    return _share_of_equal_pairs(hashes) < _TIMES_EXPECTED * _chance_of_equal_pair(distinct)


def duplicate_flags(X: PyTree, y: PyTree) -> Flags:
    """Rows equal to an earlier one. Traced data is not searched."""
    if not all(isinstance(table, np.ndarray) for table in jax.tree.leaves((X, y))):
        return Flags()
    tables = [table.reshape(len(table), -1) for table in jax.tree.leaves((X, y))]
    hashes = _hashes(tables)
    ordered = np.sort(hashes)
    repeated = np.zeros(len(hashes), bool)
    # Where X tells no rows apart, no fit can recognise a copy.
    if (ordered[1:] == ordered[:-1]).any() and any((table != table[0]).any() for table in jax.tree.leaves(X)):
        first = np.unique(hashes, return_index=True)[1]
        repeated[:] = not _is_chance(tables, hashes, first)
        repeated[first] = False
    return Flags().add(DUPLICATES, repeated)


_CAUSE = "This precision has lost the digits of values that vary little for their size, in "
_REMEDY = "Subtract their mean beforehand, or compute in float64 (inside jit or grad, enable jax_enable_x64)."
# Rounding may blur a column, or the predictions, by this share of their spread.
_BLUR_ALLOWED = 5e-4
# A trial moves a column by this many roundings, since a learner may take a few for none.
_ROUNDINGS = 8


def _column_limits(rows: Array, has_gaps: bool) -> tuple[Any, Any]:
    if isinstance(rows, np.ndarray):
        # NumPy reduces a narrow table row by row; folding it wide is several times faster.
        width = rows.shape[1]
        whole = len(rows) // 64 * 64
        if whole > 4096 and rows.flags.c_contiguous:
            wide = rows[:whole].reshape(-1, 64 * width)
            rows = np.r_[np.fmin.reduce(wide), np.fmax.reduce(wide), rows[whole:].ravel()].reshape(-1, width)
        return np.fmin.reduce(rows), np.fmax.reduce(rows)
    if has_gaps:
        return jnp.nanmin(rows, axis=0), jnp.nanmax(rows, axis=0)
    if rows.size >= 4096:
        return rows.min(axis=0), rows.max(axis=0)
    # On a small table, XLA:CPU compiles this as one kernel and two separate reductions as four.
    ends = tuple(np.array([np.inf, -np.inf], rows.dtype))
    rows = jax.lax.stop_gradient(rows)
    return jax.lax.reduce(
        (rows, rows), ends, lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])), (0,)
    )


def _blurred_columns(table: Array, has_gaps: bool, as_given: bool) -> Array:
    low, high = _column_limits(table.reshape(len(table), -1), has_gaps)
    spacing = float(np.finfo(low.dtype).eps) * (abs(low) + abs(high)) / 2
    spread = high - low
    # A modest column that is constant up to rounding had no digits to lose, nor had one given as constant.
    constant = ((spread <= 8 * spacing) & (spacing < 1e-3)) | ((spread == 0) & (spacing < 1) & as_given)
    return (spacing > _BLUR_ALLOWED * spread) & ~constant


def blur_flags(data: PyTree, argument: str, names: Any, has_gaps: bool, as_given: bool) -> Flags:
    """The columns that have lost their digits. `as_given` data has not been rounded to a narrower type.

    Data that is at hand and has its digits gets no mask at all, so that no check is compiled.
    """
    flags = Flags()
    for name, table, columns in _float_tables(data, argument, names):
        blurred = _blurred_columns(table, has_gaps, as_given)
        if not is_concrete(blurred):
            if columns:  # the positions of the numbers among all columns
                blurred = jnp.zeros(max(columns) + 1, bool).at[np.array(columns)].set(blurred)
            # The count keeps the masks of tables of different widths apart.
            cause = f"{_CAUSE}{name}, {{columns}} of {len(blurred)}"
            flags = flags.add(Kind("precision", cause, _REMEDY), blurred)
        elif blurred.any():
            if columns or len(blurred) > 1:
                labels = [label_text(columns[k] if columns else k) for k in np.flatnonzero(blurred)]
                name += f", {name_rows(labels, 'column')}"
            flags = flags.add(Kind("precision", _CAUSE + name, _REMEDY), True)
    return flags


@cached_jit
def _moves_fit(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, is_asked: Array) -> Array:
    """Whether predictions move if the blurred columns round in step with y, which is the worst case."""
    learner, X, y, metadata = jax.lax.stop_gradient((learner, X, y, metadata))
    target = jax.tree.leaves((y, X))[0]
    target = target.reshape(len(target), -1)[:, 0].astype(np.float32)
    is_high = target > jnp.mean(target)

    def nudged(table: Array, is_nudged: Array, shift: int) -> Array:
        if not is_float(table):
            return table
        rows = table.reshape(len(table), -1)
        moved = jnp.roll(rows, shift, axis=0)
        step = _ROUNDINGS * float(np.finfo(rows.dtype).eps) * jnp.abs(moved)
        moved = jnp.where(is_nudged, moved + jnp.where(is_high[:, None], step, -step), moved)
        blurred = _blurred_columns(rows, has_gaps=True, as_given=False)
        return jnp.where(blurred[None], moved, rows).reshape(table.shape)

    def predictions(is_nudged: Array) -> Array:
        rows = jax.tree.map(lambda table: nudged(table, is_nudged, 0), X)
        # New rows, since a fit that interpolates would not move on its own.
        points = jax.tree.map(lambda table: nudged(table, is_nudged, 1), X)
        return fit_and_predict(learner, rows, y, with_offset(points, metadata), metadata)[0]

    def moves() -> Array:
        before, after = jax.lax.map(predictions, np.array([False, True]))
        variance = jnp.mean(jnp.var(before, axis=0))
        if learner.output == "value" and y is not None:
            variance = jnp.maximum(variance, jnp.var(target).astype(variance.dtype))
        return ~(jnp.mean((after - before) ** 2) <= (_ROUNDINGS * _BLUR_ALLOWED) ** 2 * variance)

    return jax.lax.cond(batch_max(is_asked), moves, lambda: np.True_)


def without_harmless_blur(flags: Flags, learner: Learner, X: PyTree, y: PyTree, metadata: Metadata) -> Flags:
    """`flags`, with those of X's blurred columns cleared unless they move this learner's predictions."""
    kinds = [kind for kind in flags.kinds if kind.cause.startswith(_CAUSE + "X")]
    if own_dtype(X) == np.float64:
        # It blurs too seldom to compile one more fit into every traced call.
        kinds = [kind for kind in kinds if "{columns}" not in kind.cause]
    if not kinds:
        return flags
    others = flags.without(tuple(kinds))
    blur = flags.without(others.kinds)
    return blur.where(to_host(_moves_fit(learner, X, y, metadata, ~blur.ok))) | others
