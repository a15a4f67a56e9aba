"""What a user says of each row besides X and y: its weight, and its offset."""

from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import accepted
from jaxstab._contracts.learner import Learner, requested
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.flags import Flags, Kind, RowsError
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, field, is_concrete
from jaxstab._data.arrays import Table, as_narwhals, is_table, squeeze_column
from jaxstab._data.checks import flag_or_raise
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
    # A fit that ignored the weights or the offset would give a wrong number silently.
    methods = (learner.fit, learner.predict) if name == "offset" else (learner.fit,)
    remedy = _REMEDIES[name]
    if isinstance(learner, Wrapper) and name in learner.learner.fit_metadata:
        require_taken(learner.learner, name)
        remedy = "Give its fit and its predict the argument **metadata, and hand that on."
    if name not in learner.fit_metadata or not all(accepted(method, {name: None}) for method in methods):
        raise ValueError(f"{learner.printed_name} takes no {name}. {remedy}")


def require_groups_reach(learner: Learner, barrier: Learner | None = None) -> None:
    # A fit that missed the groups would tune on rows of the group that it scores.
    if barrier is None and not requested(learner, {"groups": None}):
        barrier = learner
    if barrier is not None and "groups" in learner.fit_metadata:
        raise ValueError(
            f"{barrier.printed_name} drops the groups, which a fit within it needs. Write its fit as "
            'fit(self, X, y, **metadata), hand the metadata on, and list "groups" in its fit_metadata.'
        )
    for part in jax.tree.leaves(vars(learner), is_leaf=lambda node: isinstance(node, Learner)):
        if isinstance(part, Learner):
            require_groups_reach(part, barrier)


def _one_for_each_row(values: Any, name: str, n: int | None, dtype: Any, most_axes: int = 1) -> Array:
    table = squeeze_column(Table(values, name).numbers())
    if not 1 <= table.ndim <= most_axes or n not in (None, len(table)):
        rows = "row" if n is None else f"of the {n} rows"
        raise ValueError(f"{name} must have one number for each {rows}; got shape {table.shape}.")
    with np.errstate(over="ignore"):
        return cast(table.astype(dtype), dtype)


def _weight_flags(weights: Array) -> Flags:
    flags = flag_or_raise(BAD_WEIGHT, ~((weights >= 0) & (weights < np.inf)))
    return flags | flag_or_raise(NO_WEIGHT, (weights == 0).all())


def read_row_weights(values: Any, n: int, dtype: np.dtype) -> tuple[Array, Flags]:
    """Sampling weights. One of 0 drops its row, so nothing is differentiated in it."""
    weights = _one_for_each_row(values, "weights", n, dtype)
    if not is_concrete(weights):
        return jax.numpy.where(weights == 0, 0, weights), _weight_flags(weights)
    given = _one_for_each_row(values, "weights", n, float)
    _weight_flags(given)
    limits = np.finfo(dtype)
    # The fits multiply weights by each other, and by squares of the data.
    rows = np.flatnonzero((given > float(limits.max) ** 0.5) | ((given > 0) & (weights < limits.tiny)))
    if len(rows):
        raise RowsError(f"The weight is too large or too small for {dtype} in {{rows}}. Rescale them.", rows)
    return weights, Flags()


def read_offset(values: Any, name: str, n: int, dtype: np.dtype) -> tuple[Array, Flags]:
    """A number for each row, or one for each row and class."""
    offset = _one_for_each_row(values, name, n, dtype, most_axes=2)
    return offset, flag_or_raise(BAD_OFFSET, ~namespace(offset).isfinite(offset.reshape(n, -1)).all(axis=1))


def copies_of_rows(frequencies: Any) -> tuple[np.ndarray, int]:
    """For each copy, the row that it repeats; and the number of rows."""
    counts = _one_for_each_row(frequencies, "weights", None, float)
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
    """The data in the user's own form, with a row for each copy. A `HostLearner` repeats its own table."""
    if isinstance(learner, HostLearner):
        data = learner.read_table(data)
    elif not is_table(data):
        return jax.tree.map(lambda part: repeated(part, name, copies, n), data, is_leaf=is_table)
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
