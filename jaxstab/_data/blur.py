"""Columns that vary so little for their size that rounding blurs them, and whether that moves a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner, fit_and_predict
from jaxstab._contracts.metadata import Metadata, with_offset
from jaxstab._core.batching import batch_max
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.pytree import Array, PyTree, is_float
from jaxstab._core.tracing import is_concrete
from jaxstab._core.wording import label_text, name_rows
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import own_dtype, to_host

_CAUSE = "This precision has lost the digits of values that vary little for their size, in "
_REMEDY = "Subtract their mean beforehand, or compute in float64 (inside jit or grad, enable jax_enable_x64)."
# Rounding may blur a column, or the predictions, by this share of their spread.
_BLUR_ALLOWED = 5e-4
# A trial moves a column by this many roundings, since a learner may take a few for none.
_ROUNDINGS = 8


def _column_limits(table: Array) -> tuple[Array, Array]:
    if isinstance(table, np.ndarray) and len(table) > 4096 and table.flags.c_contiguous:
        # NumPy reduces a narrow table row by row; folding it wide is several times faster.
        width, whole = table.shape[1], len(table) // 64 * 64
        wide = table[:whole].reshape(-1, 64 * width)
        table = np.concatenate([wide.min(0), wide.max(0), table[whole:].ravel()]).reshape(-1, width)
    return table.min(axis=0), table.max(axis=0)


def _is_blurred(low: Any, high: Any, as_given: bool) -> Array:
    spacing = float(np.finfo(low.dtype).eps) * (abs(low) + abs(high)) / 2
    spread = high - low
    # A modest column that is constant up to rounding had no digits to lose, nor had one given as constant.
    constant = ((spread <= 8 * spacing) & (spacing < 1e-3)) | ((spread == 0) & (spacing < 1) & as_given)
    return (spacing > _BLUR_ALLOWED * spread) & ~constant


def _flags_of(blurred: Array, name: str, columns: list[Any] | None) -> Flags:
    """Data that is at hand and has its digits gets no kind at all, so that no stage compiles a check."""
    if not is_concrete(blurred):
        if columns:  # the positions of the numbers among all columns
            blurred = jnp.zeros(max(columns) + 1, bool).at[np.array(columns)].set(blurred)
        # The count keeps the masks of tables of different widths apart.
        cause = f"{_CAUSE}{name}, {{columns}} of {len(blurred)}"
        return Flags().add(Kind("precision", cause, _REMEDY), blurred)
    if not blurred.any():
        return Flags()
    if columns or len(blurred) > 1:
        labels = [label_text(columns[k] if columns else k) for k in np.flatnonzero(blurred)]
        name = f"{name}, {name_rows(labels, 'column')}"
    return Flags().add(Kind("precision", _CAUSE + name, _REMEDY), True)


def blur_flags(data: PyTree, name: str, as_given: bool, columns: list[Any] | None = None) -> Flags:
    """A failure that names the blurred columns of each table in `data`."""
    flags = Flags()
    for path, table in jax.tree.leaves_with_path(data):
        if is_float(table):
            blurred = _is_blurred(*_column_limits(table.reshape(len(table), -1)), as_given)
            flags |= _flags_of(blurred, name + jax.tree_util.keystr(path), None if path else columns)
    return flags


@staged
def _moves_fit(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, is_asked: Array) -> Array:
    """Whether predictions move if the blurred columns round in step with y, which is the worst case."""
    learner, X, y, metadata = jax.lax.stop_gradient((learner, X, y, metadata))
    target = jax.tree.leaves((y, X))[0]
    target = target.reshape(len(target), -1)[:, 0].astype(np.float32)
    is_high = target > jnp.mean(target)

    def where_blurred(change: Any) -> PyTree:
        def changed(table: Array) -> Array:
            if not is_float(table):
                return table
            rows = table.reshape(len(table), -1)
            blurred = _is_blurred(jnp.nanmin(rows, axis=0), jnp.nanmax(rows, axis=0), False)
            return jnp.where(blurred[None], change(rows), rows).reshape(table.shape)

        return jax.tree.map(changed, X)

    def predictions(is_nudged: Array) -> Array:
        def nudged(rows: Array) -> Array:
            step = _ROUNDINGS * float(np.finfo(rows.dtype).eps) * jnp.abs(rows)
            return jnp.where(is_nudged, rows + jnp.where(is_high[:, None], step, -step), rows)

        # New rows, since a fit that interpolates would not move on its own.
        points = with_offset(where_blurred(lambda rows: nudged(jnp.roll(rows, 1, axis=0))), metadata)
        return fit_and_predict(learner, where_blurred(nudged), y, points, metadata)[0]

    def moves() -> Array:
        before, after = jax.lax.map(predictions, np.array([False, True]))
        variance = jnp.mean(jnp.var(before, axis=0))
        if learner.output == "value" and y is not None:
            variance = jnp.maximum(variance, jnp.var(target).astype(variance.dtype))
        return ~(jnp.mean((after - before) ** 2) <= (_ROUNDINGS * _BLUR_ALLOWED) ** 2 * variance)

    return jax.lax.cond(batch_max(is_asked), moves, lambda: np.True_)


def without_harmless_blur(flags: Flags, learner: Learner, X: PyTree, y: PyTree, metadata: Metadata) -> Flags:
    """`flags`, with those of X's blurred columns lowered unless they move this learner's predictions."""
    kinds = [kind for kind in flags.kinds if kind.cause.startswith(_CAUSE + "X")]
    if own_dtype(X) == np.float64:
        # It blurs too seldom to compile one more fit into every traced call.
        kinds = [kind for kind in kinds if "{columns}" not in kind.cause]
    if not kinds:
        return flags
    others = flags.without(tuple(kinds))
    blur = flags.without(others.kinds)
    return blur.where(to_host(_moves_fit(learner, X, y, metadata, ~blur.ok))) | others
