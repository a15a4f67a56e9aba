"""What a user says of each row besides X and y: its weight, and its offset."""

from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import WithOffset, accepted
from jaxstab._contracts.learner import Learner
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.flags import Flags, Kind, RowsError
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, PyTree, field, is_concrete, row_count
from jaxstab._data.arrays import (
    Table,
    as_narwhals,
    is_list,
    is_pytree,
    naming_rows,
    require_aligned,
    row_labels,
    squeeze_column,
)
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, cast

BAD_WEIGHT = Kind(
    "bad-weight",
    "The weight is negative, missing or infinite in {rows}",
    "Weights must be finite and at least 0; a weight of 0 drops its row.",
)
NO_WEIGHT = Kind("bad-weight", "Every weight is 0", "Give some rows a weight.")
BAD_OFFSET = Kind(
    "bad-offset",
    "The offset is missing or infinite in {rows}",
    "Drop those rows. The log of an exposure of 0 is infinite.",
)
_MOST_COPIES = 10**7
_REMEDIES = {
    "weights": "To weigh only the risk, pass weights=js.Weights(w, fit=False). A learner of your own lists "
    '"weights" in fit_metadata and takes them in fit.',
    "offset": "Logistic and Poisson do; for least squares, subtract it from y. A learner of your own lists "
    '"offset" in fit_metadata and takes it in fit and in predict.',
}


class Weights(Module):
    """A weight for each row, and what it means. Pass it as `weights=`; a bare array is `Weights(array)`.

    - `kind="sampling"`: a row and its weight are one draw, and the risk is `E[w·loss]/E[w]`. The fit is
      weighted too, unless `fit=False`.
    - `kind="frequency"`: a row stands for so many independent draws, and the result is that of the table
      with each row repeated. The counts cannot be traced.

    >>> X, y, counts = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], js.Weights([1, 2, 1, 3, 1], kind="frequency")
    >>> s = js.stability(js.Ridge(), X, y, loss=js.losses.Squared(), weights=counts)
    >>> print(f"{s.n} {s.estimate:.4f}")
    8 1.3155
    """

    values: Any = field(static=False)
    kind: str = "sampling"
    fit: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.kind not in ("sampling", "frequency"):
            raise ValueError(f'kind must be "sampling" or "frequency"; got {self.kind!r}.')
        if self.kind == "frequency" and not self.fit:
            raise ValueError("Frequency weights repeat rows, so the fit sees them too. Leave fit= out.")


def as_weights(weights: Any) -> Weights | None:
    return weights if weights is None or isinstance(weights, Weights) else Weights(weights)


def refuse_sampling_weights(weights: Any, reason: str) -> None:
    if (weights := as_weights(weights)) is not None and weights.kind == "sampling":
        raise ValueError(
            f'{reason}. If the weights count repeated rows, pass js.Weights(counts, "frequency").'
        )


def require_taken(learner: Learner, name: str) -> None:
    """A fit that ignored the weights or the offset would give a wrong number silently."""
    methods = (learner.fit, learner.predict) if name == "offset" else (learner.fit,)
    if name not in learner.fit_metadata or not all(accepted(method, {name: None}) for method in methods):
        remedy = _REMEDIES[name]
        if isinstance(learner, Wrapper) and name in learner.learner.fit_metadata:
            remedy = "Give its fit and its predict the argument **metadata, and hand that on."
        raise ValueError(f"{learner.printed_name} takes no {name}. {remedy}")
    if isinstance(learner, Wrapper) and name in learner.learner.fit_metadata:
        require_taken(learner.learner, name)


def _one_for_each_row(values: Any, name: str, n: int | None, dtype: Any, most_axes: int) -> Array:
    table = squeeze_column(Table(values, name).numbers())
    if not 1 <= table.ndim <= most_axes or n not in (None, len(table)):
        rows = "row" if n is None else f"of the {n} rows"
        raise ValueError(f"{name} must have one number for each {rows}; got shape {table.shape}.")
    with np.errstate(over="ignore"):
        return cast(table.astype(dtype), dtype)


def _flag_or_raise(kind: Kind, bad: Array) -> Flags:
    if not is_concrete(bad):
        return Flags().add(kind, bad)
    if bad.any():
        message = f"{kind.cause}. {kind.remedy}"
        raise RowsError(message, np.flatnonzero(bad)) if bad.ndim else ValueError(message)
    return Flags()


def _weight_flags(weights: Array) -> Flags:
    flags = _flag_or_raise(BAD_WEIGHT, ~((weights >= 0) & (weights < np.inf)))
    return flags | _flag_or_raise(NO_WEIGHT, (weights == 0).all())


def read_row_weights(values: Any, n: int, dtype: np.dtype) -> tuple[Array, Flags]:
    """Sampling weights. One of 0 drops its row, so nothing is differentiated in it."""
    weights = _one_for_each_row(values, "weights", n, dtype, 1)
    if is_concrete(weights):
        given, limits = _one_for_each_row(values, "weights", n, float, 1), np.finfo(dtype)
        _weight_flags(given)
        # The fits multiply weights by each other, and by squares of the data.
        rows = np.flatnonzero((given > float(limits.max) ** 0.5) | ((given > 0) & (weights < limits.tiny)))
        if len(rows):
            message = f"The weight is too large or too small for {dtype} in {{rows}}. Rescale the weights."
            raise RowsError(message, rows)
    return namespace(weights).where(weights == 0, 0, weights), _weight_flags(weights)


def read_offset(values: Any, n: int, dtype: np.dtype) -> tuple[Array, Flags]:
    """A number for each row, or one for each row and class."""
    offset = _one_for_each_row(values, "offset", n, dtype, 2)
    return offset, _flag_or_raise(BAD_OFFSET, ~namespace(offset).isfinite(offset.reshape(n, -1)).all(axis=1))


def clean_offset(
    inputs: PyTree, X: Any, offset: Any, shape: tuple[int, ...] | None, dtype: np.dtype
) -> PyTree:
    """The clean `inputs` of X with their offset, for a model whose own rows each had one of this `shape`."""
    if shape is None and offset is not None:
        raise ValueError("The model was fitted without an offset, so it takes none. Pass offset= to the fit.")
    if shape is None:
        return inputs
    if offset is None:
        raise ValueError(
            "The model was fitted with an offset. Pass that of these rows as offset=, or offset=0."
        )
    n = row_count(inputs)
    if np.isscalar(offset) or getattr(offset, "shape", None) == ():
        offset = namespace(offset).full((n, *shape), offset)
    with naming_rows(row_labels(X=X)):
        values = read_offset(offset, n, dtype)[0]
    if values.shape[1:] != shape:
        raise ValueError(f"A row's offset had shape {shape} in the fit, but has {values.shape[1:]} here.")
    require_aligned(X=X, offset=offset)
    return WithOffset(inputs, HostData(values) if isinstance(inputs, HostData) else values)


def copies_of_rows(frequencies: Any) -> tuple[np.ndarray, int]:
    """For each copy, the row that it repeats; and the number of rows."""
    counts = _one_for_each_row(frequencies, "weights", None, float, 1)
    if not is_concrete(counts):
        raise TypeError(
            "Frequency weights fix the number of rows, so jit, vmap and grad cannot trace them. "
            "Close over them as a NumPy array."
        )
    _weight_flags(counts)
    if len(rows := np.flatnonzero(counts % 1)):
        message = "The frequency is no whole number in {rows}. Pass sampling weights as a bare array."
        raise RowsError(message, rows)
    if counts.sum() > _MOST_COPIES:
        raise ValueError(
            f"These frequencies stand for {counts.sum():,.0f} rows, each of which is left out in turn; the "
            f"limit is {_MOST_COPIES:,}. If a row is one subject who stands for many, pass a bare array."
        )
    return np.repeat(np.arange(len(counts)), counts.astype(int)), len(counts)


def repeated(data: Any, name: str, copies: np.ndarray, n: int, learner: Learner | None = None) -> Any:
    """The data in the user's own form, with a row for each copy. A host's `learner` cuts its own table."""
    if data is None:
        return None
    if isinstance(learner, HostLearner):
        data = learner.read_table(data)
    elif is_pytree(data):
        return jax.tree.map(lambda part: repeated(part, name, copies, n), data, is_leaf=is_list)
    elif not isinstance(data := as_narwhals(data), nw.DataFrame | nw.Series):
        data = Table(data, name).parts[0].values
    shape = HostData(data).shape
    if shape[0] != n:
        raise ValueError(f"The lengths differ: {name} has {shape[0]}, weights has {n} rows.")
    size = 16.0 * len(copies) * np.prod(shape[1:])
    Device.current().require_room(f"{name} with its rows repeated", size, "Use fewer rows or columns.")
    if isinstance(learner, HostLearner):
        return learner.split_table(data, copies, copies[:1])[0]
    return nw.to_native(data[copies], pass_through=True)
