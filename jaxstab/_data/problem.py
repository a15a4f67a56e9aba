"""A learner, a loss, a sample and new rows, checked and brought to one precision."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence, Sized
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from narwhals import dependencies

from jaxstab._contracts.inputs import Metadata, MixedTable, RowNumbers, WithOffset, with_offset
from jaxstab._contracts.learner import OUTPUTS, Learner, outline_of, overrides, requested
from jaxstab._contracts.predictions import Outline
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flagged, Flags, Wording, rows_shown, worded
from jaxstab._core.hyperparameters import ByName, with_places
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import (
    Array,
    Module,
    PyTree,
    evolve,
    field,
    is_built_in,
    is_concrete,
    is_float,
    is_tracing,
    row_count,
)
from jaxstab._data import checks
from jaxstab._data.arrays import (
    Table,
    as_targets,
    choose_columns,
    column_names,
    column_position,
    count_rows,
    is_table,
    naming_rows,
    row_labels,
)
from jaxstab._data.groups import Folds, Grouping, encode_groups, encode_labels
from jaxstab._data.survival import Survival, check_survival
from jaxstab._data.tables import Schema, as_inputs, read_table
from jaxstab._data.weights import (
    Weights,
    as_weights,
    copies_of_rows,
    read_offset,
    read_row_weights,
    repeated,
    require_groups_reach,
    require_taken,
)
from jaxstab._runtime.call import current_call
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, NeedsFloat64, cast, own_dtype, transfers_meant, working_dtype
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
    # The structure of a prediction that is a pytree.
    outline: Outline | None = None
    # Not fields, so that they cause no compilation. `labels` names each unit, or is None.
    labels: ClassVar[Any] = None
    schema: ClassVar[Schema]
    target_schema: ClassVar[Schema]
    classes_stated: ClassVar[bool]

    def named(self, result: _F, *others: "Problem") -> _F:
        """A finished result, whose messages name the user's own rows or groups. `others` had a part in it."""
        # A simulation's messages name its repeats, which are no rows of the problem.
        if not is_concrete(result) or getattr(result, "unit", None) == "repeat":
            return result
        learners = (problem.learner for problem in (self, *others))
        faults = [learner.bad_fit for learner in learners if learner.bad_fit]
        remedies = {fault.name: fault.remedy for fault in faults}
        shown = () if self.labels is None else rows_shown(result)
        return worded(result, Wording.of(self.unit, self.labels, shown, remedies))

    def outlined(self, rows: int | None = None) -> "Problem":
        """A copy that has its `outline`, as its loss does. `rows` is a fit's size, if not the sample's."""
        outline = outline_of(self.learner, self.X, self.y, self.metadata, rows or row_count(self.X))
        loss = None if self.loss is None else evolve(self.loss, _outline=outline)
        return evolve(self, outline=outline, loss=loss)

    @property
    def weights(self) -> Array | None:
        """The rows' sampling weights, as given. Frequency weights have become repeated rows."""
        weights = self.metadata.get("weights", self.risk_weights)
        return weights.table if isinstance(weights, HostData) else weights

    @property
    def may_lack_class(self) -> bool:
        """Whether the classes were read from these rows, so that the population may have another."""
        classes = self.learner.classes
        return not (classes is None or self.classes_stated or isinstance(classes[0], bool))

    @property
    def offset_shape(self) -> tuple[int, ...] | None:
        return tuple(self.metadata["offset"].shape[1:]) if "offset" in self.metadata else None

    @property
    def draw(self) -> str:
        """What one independent draw consists of. Constants proved for one kind are void for another."""
        parts = [self.unit]
        if self.weights is not None:
            parts.append("weight")
        if "offset" in self.metadata:
            parts.append("offset")
        return ", ".join(parts)

    @property
    def units(self) -> int:
        """How many rows, or groups, there are to leave out."""
        return row_count(self.X) if self.grouping is None else self.grouping.count

    @property
    def unit(self) -> str:
        return "row" if self.grouping is None else "group"


def _ignores_empty_columns(part: Any) -> bool:
    """Whether a column of zeros changes no prediction. It moves a network's start, and may a user's code."""
    if isinstance(part, tuple):
        return all(map(_ignores_empty_columns, part))
    if not isinstance(part, Module):
        return not callable(part)
    is_network = getattr(part, "training_steps", None) is not None
    return is_built_in(type(part)) and not is_network and _ignores_empty_columns(tuple(vars(part).values()))


def unlisted_columns(problem: Problem) -> list[int] | None:
    """The columns of codes whose labels were read from the rows, or None if no layout can shape the fit."""
    if not isinstance(problem.X, MixedTable) or _ignores_empty_columns(problem.learner):
        return None
    layout = problem.X.layout
    stated = problem.learner.intake.columns
    listed = {column_position(name, problem.schema.names, layout.width) for name, labels in stated if labels}
    return [k for k, position in enumerate(layout.positions) if position not in listed]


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


def bind_loss(loss: Any, learner: Learner, outline: Outline | None = None) -> Loss:
    """Any loss as a `Loss` that knows what the learner outputs."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise TypeError(f"loss must be an instance: write {loss.__name__}().")
    return (loss if isinstance(loss, Loss) else Loss(loss))._for_output(learner.output, outline)


def _to_floats(data: PyTree, dtype: np.dtype) -> PyTree:
    """A bare table becomes floats. In a pytree, integers stay integers: they may be indices."""
    if isinstance(data, MixedTable):
        return evolve(data, numbers=_to_floats(data.numbers, dtype))
    if isinstance(data, Survival):
        return Survival(_to_floats(data.time, dtype), _to_floats(data.event, dtype))
    with np.errstate(over="ignore"):
        if hasattr(data, "dtype") and not is_float(data):
            return data.astype(dtype)
        for table in jax.tree.leaves(data):
            are_integers = isinstance(table, np.ndarray) and table.dtype.kind in "iu"
            if dtype == np.float32 and are_integers and np.any(table != table.astype(np.int32)):
                raise NeedsFloat64("The data holds integers beyond 32 bits, which need float64.")
        return cast(data, dtype)


def with_columns(learners: PyTree, names: Any, inputs: PyTree) -> PyTree:
    """The learners, whose penalties by name now know the columns of X."""

    def places(penalty: ByName) -> list[int]:
        if not isinstance(inputs, MixedTable) and getattr(inputs, "ndim", None) != 2:
            raise ValueError("A penalty by name needs X as one table, such as a DataFrame.")
        count = inputs.layout.width if isinstance(inputs, MixedTable) else inputs.shape[1]
        named = {column_position(column, names, count): k for k, column in enumerate(penalty.columns)}
        return [named.get(position, len(penalty.columns)) for position in range(count)]

    return with_places(learners, places)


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
    weights = as_weights(weights)
    labels = row_labels(X=X, y=y, groups=groups, weights=weights and weights.values, offset=offset)
    are_copies = weights is not None and weights.kind == "frequency"
    if are_copies:
        with naming_rows(labels):
            copies, n = copies_of_rows(weights.values)
            X = repeated(X, "X", copies, n, learner)
            y = repeated(y, "y", copies, n)
            groups = repeated(groups, "groups", copies, n)
            offset = repeated(offset, "offset", copies, n)
        labels = copies.tolist() if labels is None else labels[copies]
        weights = None
    with naming_rows(labels), transfers_meant():
        problem = _read_sample(learner, X, y, loss, classes, dtype)
        problem = _with_metadata(problem, y, groups, weights, offset)
    problem = evolve(problem, classes_stated=classes is not None or learner.classes is not None)
    if by_row or groups is None:
        problem = evolve(problem, grouping=None, labels=labels, time_order=_time_order(labels))
    return _with_units_checked(problem, fewest, are_copies)


def _is_text(y: Any) -> bool:
    return is_table(y) and any(column.is_text for column in Table(y, "y").parts)


def _learner_for(learner: Learner, y: Any, loss: Any, classes: Any) -> Learner:
    if isinstance(learner, HostLearner):
        learner = learner.for_targets(y)
    if overrides(learner, Learner.for_labels):
        scores_classes = isinstance(loss, ZeroOne) or (isinstance(loss, Loss) and "value" not in loss._reads)
        if scores_classes or classes is not None or learner.classes is not None or _is_text(y):
            learner = learner.for_labels()
    return learner if classes is None else learner.replace(classes=classes)


def _read_sample(learner: Learner, X: Any, y: Any, loss: Any, classes: Any, dtype: Any) -> Problem:
    learner = _learner_for(learner, y, loss, classes)
    flags = check_survival(as_targets(y), learner, loss) if isinstance(y, Survival) else Flags()
    loss = None if loss is None else bind_loss(loss, learner)
    names = column_names(X)
    if isinstance(learner, HostLearner):
        inputs = HostData(learner.read_table(X))
    else:
        inputs = read_table(X, learner.intake)
    learner = evolve(learner, _layout=inputs.layout if isinstance(inputs, MixedTable) else None)
    learner = with_columns(learner, names, inputs)
    is_classifier = learner.output != "value" or learner.classes is not None
    # A learner of values keeps numeric labels as they are, since it predicts them as they are.
    if is_classifier or (isinstance(loss, ZeroOne) and _is_text(y)):
        targets, classes = encode_labels(y, learner.classes)
        learner = evolve(learner, classes=classes)
    else:
        targets = as_targets(y)
    if not count_rows(X=inputs, y=targets):
        raise ValueError("X has no rows: n = 0.")

    device = Device.holding((X, y))
    dtype = working_dtype((inputs, targets), dtype, device)
    as_given = is_concrete((inputs, targets)) and dtype == own_dtype((inputs, targets)) and not is_tracing()
    inputs = _to_floats(inputs, dtype)
    flags |= checks.finite_flags(inputs, "X", names, learner.intake.gaps)
    targets, faults = _checked_targets(learner, targets, column_names(y), dtype)
    flags |= checks.blur_flags(inputs, "X", names, learner.intake.gaps, as_given)
    flags |= checks.blur_flags(targets, "y", None, False, as_given)
    flags |= faults | checks.label_flags(inputs, names)
    learner, loss = cast((learner, loss), dtype)
    problem = Problem(learner, loss, inputs, targets, dtype, flags, device=device)
    return evolve(problem, schema=Schema.of(X, inputs), target_schema=Schema.of(y, targets))


def _checked_targets(learner: Learner, y: PyTree, names: Any, dtype: np.dtype) -> tuple[PyTree, Flags]:
    if learner.classes is None:
        y = _to_floats(y, dtype)
        flags = checks.finite_flags(y, "y", names)
    else:
        flags = checks.flag_or_raise(checks.UNKNOWN_LABEL, y < 0)
    learner.require_targets(y)
    return y, flags


def _with_metadata(problem: Problem, y: Any, groups: Any, weights: Weights | None, offset: Any) -> Problem:
    learner = problem.learner
    flags = problem.flags
    n = row_count(problem.X)
    is_host = isinstance(learner, HostLearner)
    offered: Metadata = {"rows": np.arange(n) if is_host else RowNumbers.of_all(n)}
    if is_host and is_table(y):
        offered["targets"] = y if hasattr(y, "shape") else np.asarray(y)
    if groups is not None:
        require_groups_reach(learner)
        grouping, labels = encode_groups(groups, n, check_spelling=True)
        offered["groups"] = labels[grouping.codes] if is_host else grouping.row_groups
        problem = evolve(problem, grouping=grouping, labels=labels)
    if offset is not None:
        offered["offset"], faults = read_offset(offset, "offset", n, problem.dtype)
        flags |= faults
        require_taken(learner, "offset")
    if weights is not None:
        values, faults = read_row_weights(weights.values, n, problem.dtype)
        flags |= faults
        if weights.fit:
            require_taken(learner, "weights")
            offered["weights"] = values
        else:
            problem = evolve(problem, risk_weights=values)
    metadata = requested(learner, offered)
    if is_host:
        metadata = {name: HostData(value) for name, value in metadata.items()}
    return evolve(problem, metadata=metadata, flags=flags)


def _time_order(labels: Any) -> np.ndarray | None:
    pandas = dependencies.get_pandas()
    if not pandas or not isinstance(labels, pandas.DatetimeIndex | pandas.PeriodIndex):
        return None
    return np.unique(labels.asi8, return_index=True)[1].astype(np.int32)


def _with_units_checked(problem: Problem, fewest: int, are_copies: bool) -> Problem:
    """The problem, if it has enough units to leave out. Its flags then run over those."""
    X = problem.X
    grouping = problem.grouping
    flags = problem.flags
    classes = problem.learner.classes
    if problem.units < fewest:
        raise ValueError(f"At least {fewest} {problem.unit}s are needed; got n = {problem.units}.")
    if problem.weights is not None and is_concrete(problem.weights):
        counted = problem.weights > 0
        count = np.sum(counted if grouping is None else grouping.reduce(counted, "any"))
        if count < fewest:
            raise ValueError(f"At least {fewest} {problem.unit}s need a weight above 0; {count} have one.")
    if grouping is not None:
        flags = checks.per_group(flags, grouping)
    elif not are_copies:
        if isinstance(X, HostData):
            with contextlib.suppress(TypeError, ValueError), transfers_meant():  # it may hold no numbers
                X = as_inputs(X.table)
        flags |= checks.duplicate_flags(X, problem.y)
    if classes is not None:
        flags = flags.add(checks.LONE_CLASS, checks.holds_whole_class(problem.y, len(classes), grouping))
    return evolve(problem, flags=flags)


def open_problem(*args: Any, fitted_rows: int | None = None, **options: Any) -> Problem:
    """`prepare`, for an `entry_point`: the rest of the call computes in this problem's precision."""
    problem = prepare(*args, **options)
    current_call().open(problem)
    return problem.outlined(fitted_rows)


def columns_of_each(columns: Any, count: int) -> Sequence[Any]:
    """The `columns=` of a call with so many learners, as an entry for each."""
    if columns is None:
        return [None] * count
    if isinstance(columns, str) or not isinstance(columns, Sized) or len(columns) != count:
        raise ValueError(f"columns must have one entry for each of the {count} learners (None for all).")
    return list(columns)  # type: ignore[call-overload]


def open_each(
    learners: Sequence[Learner], X: Any, y: Any, loss: Any, columns: Any, **options: Any
) -> list[Problem]:
    """As `open_problem`: a problem for each learner, all in one precision."""
    columns = columns_of_each(columns, len(learners))
    tables = [(learner, choose_columns(X, own)) for learner, own in zip(learners, columns, strict=True)]
    problems = [prepare(*each, y, loss, **options) for each in tables]
    if len({problem.dtype for problem in problems}) > 1:
        options["dtype"] = np.float64
        problems = [prepare(*each, y, loss, **options) for each in tables]
    current_call().open(*problems)
    return [problem.outlined() for problem in problems]


@contextlib.contextmanager
def _in(name: str) -> Iterator[None]:
    """Errors name this argument, since the reader calls every table X or y."""
    try:
        yield
    except ValueError as error:
        if name == "X":
            raise
        raise ValueError(f"In {name}: {error}") from error


def read_new_rows(
    learner: Learner, schema: Schema, dtype: np.dtype, X: Any, offset: Any, offset_shape: Any, suffix: str
) -> tuple[PyTree, Flags]:
    """The one reader of rows to predict on, and their offset. `suffix` ends both arguments' names."""
    name, offset_name = f"X{suffix}", f"offset{suffix}"
    if X is None:
        raise ValueError(f"{name} is None. Pass the rows to predict on.")
    if offset is not None and offset_shape is None:
        raise ValueError(f"The model was fitted without an offset, so it takes no {offset_name}=.")
    if offset is None and offset_shape is not None:
        raise ValueError(f"The model was fitted with an offset. Pass the rows' own as {offset_name}=, or 0.")
    X = schema.select(X, name)
    flags = Flags()
    labels = row_labels(**{name: X, offset_name: offset})
    with _in(name), naming_rows(labels), transfers_meant():
        if isinstance(learner, HostLearner):
            points = HostData(learner.read_table(X))
        else:
            points = _to_floats(as_inputs(X, learner._layout), dtype)
            flags = checks.finite_flags(points, "X", column_names(X), learner.intake.gaps)
            schema.require_shapes(points, name)
    if offset is None:
        return points, flags
    n = row_count(points)
    if np.isscalar(offset) or getattr(offset, "shape", None) == ():
        offset = namespace(offset).full((n, *offset_shape), offset)
    with naming_rows(labels):
        offset, faults = read_offset(offset, offset_name, n, dtype)
    if offset.shape[1:] != offset_shape:
        raise ValueError(f"A row's offset had shape {offset_shape} in the fit, but {offset.shape[1:]} here.")
    return WithOffset(points, HostData(offset) if isinstance(points, HostData) else offset), flags | faults


def _like(new: PyTree, sample: PyTree) -> PyTree:
    """`new`, with floats wherever the sample has them."""
    return jax.tree.map(lambda leaf, own: leaf.astype(own.dtype) if is_float(own) else leaf, new, sample)


def _of_new_rows(flags: Flags) -> Flags:
    """Flags over the new rows as a whole, since positions would be read as rows of the sample."""
    kinds = (
        dataclasses.replace(kind, cause=kind.cause.replace("{rows}", "the new rows")) for kind in flags.kinds
    )
    return Flags(tuple(kinds), tuple(mask.any().reshape(1) for mask in flags.masks))


def read_points(problem: Problem, X: Any, offset: Any, suffix: str) -> tuple[PyTree, Flags]:
    points, flags = read_new_rows(
        problem.learner, problem.schema, problem.dtype, X, offset, problem.offset_shape, suffix
    )
    if not count_rows(**{f"X{suffix}": points}):
        raise ValueError(f"X{suffix} has no rows.")
    return _like(points, with_offset(problem.X, problem.metadata)), _of_new_rows(flags)


def read_validation(
    problem: Problem, X: Any, y: Any, weights: Any, offset: Any
) -> tuple[PyTree, PyTree, Array, Flags]:
    """The points to score the refits on, their targets, and their shares, which add up to 1."""
    points, flags = read_points(problem, X, offset, "_valid")
    if (y is None) != (problem.y is None):
        raise ValueError("y and y_valid must both be given, or both be None.")
    labels = row_labels(X_valid=X, y_valid=y, weights_valid=weights, offset_valid=offset)
    y = problem.target_schema.select(y, "y_valid")
    learner = problem.learner
    with _in("y_valid"), naming_rows(labels):
        targets = as_targets(y) if learner.classes is None else encode_labels(y, learner.classes)[0]
        targets, bad_targets = _checked_targets(learner, targets, column_names(y), problem.dtype)
    problem.target_schema.require_shapes(targets, "y_valid")
    count = count_rows(X_valid=points, y_valid=targets)
    weights = np.ones(count) if weights is None else weights
    with _in("weights_valid"), naming_rows(labels):
        weights, bad_weights = read_row_weights(weights, count, problem.dtype)
    flags |= _of_new_rows(bad_targets | bad_weights)
    return points, _like(targets, problem.y), weights / weights.sum(), flags
