"""A learner, a loss and data, checked and brought to one precision."""

from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import OUTPUTS, Learner, overrides, requested
from jaxstab._contracts.metadata import Metadata, RowNumbers
from jaxstab._contracts.table import MixedTable
from jaxstab._core.flags import Flagged, Flags, rows_shown, worded
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, is_float, row_count
from jaxstab._core.tracing import is_concrete, is_tracing
from jaxstab._core.wording import Wording
from jaxstab._data import checks
from jaxstab._data.arrays import as_inputs, as_targets, column_names, is_pytree
from jaxstab._data.duplicates import DUPLICATES, duplicate_flags
from jaxstab._data.folds import Folds
from jaxstab._data.grouping import Grouping
from jaxstab._data.index import naming_rows, require_aligned, row_labels, time_order
from jaxstab._data.labels import encode_groups, encode_labels, is_text
from jaxstab._data.tables import Schema, label_flags, numbers_in, read_table
from jaxstab._data.weights import (
    Weights,
    as_weights,
    copies_of_rows,
    read_offset,
    read_row_weights,
    repeated,
    require_taken,
)
from jaxstab._runtime.call import current_call
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, cast, own_dtype, transfers_meant, working_dtype
from jaxstab.losses import Loss, ZeroOne

_F = TypeVar("_F", bound=Flagged)


class Problem(Module):
    """`X` and `y` are clean arrays, and `learner.classes` lists a classifier's labels."""

    learner: Learner
    loss: Loss | None
    X: PyTree
    y: PyTree
    dtype: np.dtype = field(static=True)
    flags: Flags = field()
    grouping: Grouping | None = None
    # Where the user put the data, if anywhere.
    device: Device | None = field(static=True, default=None)
    # What the learner's `fit` asked for, of all rows.
    metadata: Metadata = field(static=False, default_factory=dict)
    # Sampling weights that the fit is not to see.
    risk_weights: Array | None = None
    # If the rows have a time index and no groups: one row for each time, in order.
    time_order: Array | None = None
    # What is left out together, if not each unit.
    folds: Folds | None = None
    # These are no fields, so that no stage is compiled for them. `labels` names each unit, or is None.
    labels: ClassVar[Any] = None
    schema: ClassVar[Schema]
    target_schema: ClassVar[Schema]

    def named(self, result: _F, *others: "Problem") -> _F:
        """A finished result, whose messages name the user's own rows or groups. `others` had a part in it."""
        # A simulation's messages name its repeats, which are no rows of the problem.
        if not is_concrete(result) or getattr(result, "unit", None) == "repeat":
            return result
        learners = (problem.learner for problem in (self, *others))
        faults = [learner.bad_fit for learner in learners if isinstance(learner, HostLearner)]
        remedies = {fault.name: fault.remedy for fault in faults}
        shown = () if self.labels is None else rows_shown(result)
        return worded(result, Wording.of(self.unit, self.labels, shown, remedies))

    @property
    def weights(self) -> Array | None:
        """The rows' sampling weights, as given. Frequency weights have been spent on repeating rows."""
        weights = self.metadata.get("weights", self.risk_weights)
        return weights.table if isinstance(weights, HostData) else weights

    @property
    def offset_shape(self) -> tuple[int, ...] | None:
        """That of one row's offset, if there is any."""
        return tuple(self.metadata["offset"].shape[1:]) if "offset" in self.metadata else None

    @property
    def draw(self) -> str:
        """What one independent draw consists of. Constants proved for one kind are void for another."""
        extras = ["weight"] * (self.weights is not None) + ["offset"] * ("offset" in self.metadata)
        return ", ".join([self.unit, *extras])

    @property
    def units(self) -> int:
        """How many rows, or groups, there are to leave out."""
        return row_count(self.X) if self.grouping is None else self.grouping.count

    @property
    def unit(self) -> str:
        return "row" if self.grouping is None else "group"


def check_learner_type(learner: Any) -> None:
    if not isinstance(learner, Learner):
        hint = "Subclass js.Learner."
        if isinstance(learner, type):
            hint = f"Pass an instance: {learner.__name__}()."
        elif hasattr(learner, "get_params"):
            hint = "Wrap a scikit-learn estimator with js.from_sklearn."
        raise TypeError(f"learner must be a js.Learner; got {learner!r}. {hint}")
    if learner.output not in OUTPUTS:
        raise ValueError(f"{type(learner).__name__}.output must be one of {OUTPUTS}; got {learner.output!r}.")
    if isinstance(learner, HostLearner) and is_tracing():
        raise TypeError(
            "This learner is refitted on the host, outside JAX, so it offers no jit, vmap or gradients. "
            "Call it plainly, or use a built-in learner."
        )


def bind_loss(loss: Any, learner: Learner) -> Loss:
    """Any loss as a `Loss` that knows what the learner outputs."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise TypeError(f"loss must be an instance: write {loss.__name__}().")
    return (loss if isinstance(loss, Loss) else Loss(loss))._for_output(learner.output)


def _asks_for_labels(learner: Learner, loss: Any, y: Any, classes: Any) -> bool:
    if isinstance(loss, ZeroOne) or (isinstance(loss, Loss) and "value" not in loss._reads):
        return True
    return not (classes is learner.classes is None) or is_text(y)


def _has_labels(learner: Learner, loss: Loss | None, y: Any) -> bool:
    if learner.output != "value" or learner.classes is not None:
        return True
    # A learner of values keeps numeric labels as they are, since it predicts them as they are.
    return isinstance(loss, ZeroOne) and is_text(y)


def to_floats(data: PyTree, dtype: np.dtype) -> PyTree:
    """A bare table becomes floats. In a pytree, integers stay integers: they may be indices."""
    if isinstance(data, MixedTable):
        return evolve(data, numbers=to_floats(data.numbers, dtype))
    with np.errstate(over="ignore"):
        if hasattr(data, "dtype") and not is_float(data):
            return data.astype(dtype)
        if dtype == np.float32:
            checks.require_32_bit_integers(data)
        return cast(data, dtype)


def count_rows(**named: PyTree) -> int:
    """The one length of all these tables."""
    lengths = {
        name + jax.tree_util.keystr(path): table.shape[0]
        for name, data in named.items()
        for path, table in jax.tree.leaves_with_path(data)
    }
    if len(set(lengths.values())) != 1:
        described = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The lengths differ: {described or 'there are no'} rows.")
    return next(iter(lengths.values()))


def _comparable(X: Any) -> PyTree:
    """A host learner's table as numbers, to look for duplicates, where it has that form."""
    try:
        return as_inputs(X)
    except (TypeError, ValueError):
        return HostData(X)


def _metadata(learner: Learner, n: int, y: Any, grouping: Grouping | None, group_labels: Any) -> Metadata:
    is_host = isinstance(learner, HostLearner)
    offered: Metadata = {}
    if "rows" in learner.fit_metadata:
        offered["rows"] = HostData(np.arange(n)) if is_host else RowNumbers.of_all(n)
    if grouping is not None:
        offered["groups"] = HostData(group_labels[grouping.codes]) if is_host else grouping.row_groups
    if is_host and not is_pytree(y):
        offered["targets"] = HostData(y if hasattr(y, "shape") else np.asarray(y))
    return requested(learner, offered)


def _require_groups_reach(learner: Learner, barrier: Learner | None = None) -> None:
    """A fit that missed the groups would tune on rows of the group that it scores."""
    if barrier is None and not requested(learner, {"groups": None}):
        barrier = learner
    if barrier is not None and "groups" in learner.fit_metadata:
        raise ValueError(
            f"{barrier.printed_name} drops the groups, which a fit within it needs. Write its fit as "
            'fit(self, X, y, **metadata), hand the metadata on, and list "groups" in its fit_metadata.'
        )
    for part in jax.tree.leaves(vars(learner), is_leaf=lambda node: isinstance(node, Learner)):
        if isinstance(part, Learner):
            _require_groups_reach(part, barrier)


def prepare(
    learner: Learner,
    X: Any,
    y: Any,
    loss: Any = None,
    *,
    groups: Any = None,
    classes: Any = None,
    dtype: Any = None,
    fewest: int = 3,
    by_row: bool = False,
    weights: Any = None,
    offset: Any = None,
) -> Problem:
    """The one reader of user input. It raises for what is known now, and flags the rest.

    With `by_row`, rows stay the units, and `groups` serve only the learner's `fit`.
    """
    check_learner_type(learner)
    if isinstance(learner, HostLearner):
        learner = learner.for_targets(y)
    if overrides(learner, Learner.for_labels) and _asks_for_labels(learner, loss, y, classes):
        learner = learner.for_labels()
    weights = as_weights(weights)
    require_aligned(X=X, y=y, groups=groups, weights=weights and weights.values, offset=offset)
    labels = row_labels(X=X, y=y, groups=groups)
    are_copies = weights is not None and weights.kind == "frequency"
    if weights is not None and are_copies:
        with naming_rows(labels):
            copies, n = copies_of_rows(weights.values)
            X = repeated(X, "X", copies, n, learner)
            y = repeated(y, "y", copies, n)
            groups = repeated(groups, "groups", copies, n)
            offset = repeated(offset, "offset", copies, n)
        labels = copies.tolist() if labels is None else labels[copies]
        weights = None
    with naming_rows(labels), transfers_meant():
        problem = _read(learner, X, y, loss, groups, classes, dtype, fewest, by_row)
        if weights is not None or offset is not None:
            problem = _with_weights_and_offset(problem, weights, offset, fewest)
    if are_copies:
        problem = evolve(problem, flags=problem.flags.without((DUPLICATES,)))
    if problem.grouping is not None:
        return problem
    return evolve(problem, labels=labels, time_order=time_order(labels))


def _with_weights_and_offset(problem: Problem, weights: Weights | None, offset: Any, fewest: int) -> Problem:
    n, flags = row_count(problem.X), Flags()
    offered: Metadata = {}
    if offset is not None:
        offered["offset"], flags = read_offset(offset, n, problem.dtype)
    if weights is not None:
        values, found = read_row_weights(weights.values, n, problem.dtype)
        flags, counted = flags | found, values > 0
        counted = counted if problem.grouping is None else problem.grouping.reduce(counted, "any")
        if is_concrete(counted) and counted.sum() < fewest:
            raise ValueError(
                f"At least {fewest} {problem.unit}s need a weight above 0; {counted.sum()} have one."
            )
        if weights.fit:
            offered["weights"] = values
        else:
            problem = evolve(problem, risk_weights=values)
    for name in offered:
        require_taken(problem.learner, name)
    if isinstance(problem.learner, HostLearner):
        offered = {name: HostData(value) for name, value in offered.items()}
    if problem.grouping is not None:
        flags = checks.per_group(flags, problem.grouping)
    return evolve(problem, metadata=problem.metadata | offered, flags=problem.flags | flags)


def _read(
    learner: Learner,
    X: Any,
    y: Any,
    loss: Any,
    groups: Any,
    classes: Any,
    dtype: Any,
    fewest: int,
    by_row: bool,
) -> Problem:
    loss = None if loss is None else bind_loss(loss, learner)
    if isinstance(learner, HostLearner):
        inputs = HostData(learner.read_table(X))
    else:
        inputs = read_table(X, learner.intake)
    learner = learner if classes is None else learner.replace(classes=classes)
    learner = evolve(learner, _layout=inputs.layout if isinstance(inputs, MixedTable) else None)
    if labelled := _has_labels(learner, loss, y):
        targets, classes = encode_labels(y, learner.classes)
        learner = evolve(learner, classes=classes)
    else:
        targets = as_targets(y)
    n = count_rows(X=inputs, y=targets)
    grouping = group_labels = None
    if groups is not None:
        _require_groups_reach(learner)
        grouping, group_labels = encode_groups(groups, n, check_spelling=True)
    metadata, grouping = _metadata(learner, n, y, grouping, group_labels), None if by_row else grouping
    units, unit = (n, "rows") if grouping is None else (grouping.count, "groups")
    if units < fewest:
        raise ValueError(f"At least {fewest} {unit} are needed; got n = {units}.")

    device = Device.holding((X, y))
    dtype = working_dtype((inputs, targets), dtype, device)
    as_given = is_concrete((inputs, targets)) and dtype == own_dtype((inputs, targets)) and not is_tracing()
    inputs = to_floats(inputs, dtype)
    targets = targets if labelled else to_floats(targets, dtype)
    numbers, names = numbers_in(inputs, column_names(X), learner.intake)
    checks.require_finite(numbers, "X", names)
    checks.require_finite(targets, "y", column_names(y))
    learner.require_targets(targets)

    flags = checks.value_flags(numbers, targets, as_given, names)
    flags |= label_flags(inputs, column_names(X))
    if grouping is None:
        flags |= duplicate_flags(_comparable(X) if isinstance(inputs, HostData) else inputs, targets)
    else:
        flags = checks.per_group(flags, grouping)
    if labelled:
        flags |= checks.class_flags(targets, len(classes), grouping)
    learner, loss = cast((learner, loss), dtype)
    problem = Problem(learner, loss, inputs, targets, dtype, flags, grouping, device, metadata)
    return evolve(
        problem, labels=group_labels, schema=Schema.of(X, inputs), target_schema=Schema.of(y, targets)
    )


def open_problem(*args: Any, **options: Any) -> Problem:
    """`prepare`, for an `entry_point`: the rest of the call computes in this problem's precision."""
    problem = prepare(*args, **options)
    current_call().open(problem)
    return problem
