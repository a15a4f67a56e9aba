"""A learner, a loss, a sample and new rows, checked and brought to one precision."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import Metadata, MixedTable, RowNumbers
from jaxstab._contracts.learner import OUTPUTS, Learner, outline_of, overrides, requested
from jaxstab._contracts.predictions import Outline
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flagged, Flags, Kind, Wording, rows_shown, worded
from jaxstab._core.hyperparameters import ByName, with_places
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import (
    Array,
    Module,
    PyTree,
    evolve,
    field,
    is_concrete,
    is_float,
    is_tracing,
    row_count,
)
from jaxstab._data import checks
from jaxstab._data.arrays import (
    Table,
    as_inputs,
    as_narwhals,
    as_targets,
    column_names,
    column_position,
    is_pytree,
    naming_rows,
    require_aligned,
    row_labels,
    time_order,
)
from jaxstab._data.groups import Folds, Grouping, encode_groups, encode_labels, is_text
from jaxstab._data.survival import Survival, check_survival
from jaxstab._data.tables import Schema, label_flags, numbers_in, read_table, read_table_like
from jaxstab._data.weights import (
    Weights,
    as_weights,
    clean_offset,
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
    # That of a prediction, if it is a pytree.
    outline: Outline | None = None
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
        faults = [learner.bad_fit for learner in learners if learner.bad_fit]
        remedies = {fault.name: fault.remedy for fault in faults}
        shown = () if self.labels is None else rows_shown(result)
        return worded(result, Wording.of(self.unit, self.labels, shown, remedies))

    def outlined(self, rows: int | None = None) -> "Problem":
        """With its `outline`, which its loss knows too. `rows` is the size of a fit, if not the sample's."""
        outline = outline_of(self.learner, self.X, self.y, self.metadata, rows or row_count(self.X))
        loss = None if self.loss is None else evolve(self.loss, _outline=outline)
        return evolve(self, outline=outline, loss=loss)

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


def bind_loss(loss: Any, learner: Learner, outline: Outline | None = None) -> Loss:
    """Any loss as a `Loss` that knows what the learner outputs."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise TypeError(f"loss must be an instance: write {loss.__name__}().")
    return (loss if isinstance(loss, Loss) else Loss(loss))._for_output(learner.output, outline)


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
    if isinstance(data, Survival):
        return Survival(to_floats(data.time, dtype), to_floats(data.event, dtype))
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


def with_columns(learners: PyTree, names: Any, inputs: PyTree) -> PyTree:
    """The learners, whose penalties by name now know the columns of X."""

    def places(penalty: ByName) -> list[int]:
        if not isinstance(inputs, MixedTable) and getattr(inputs, "ndim", None) != 2:
            raise ValueError("A penalty by name needs X as one table, such as a DataFrame.")
        count = inputs.layout.width if isinstance(inputs, MixedTable) else inputs.shape[1]
        named = {column_position(column, names or None, count): k for k, column in enumerate(penalty.columns)}
        return [named.get(position, len(penalty.columns)) for position in range(count)]

    return with_places(learners, places)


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
        problem = evolve(problem, flags=problem.flags.without((checks.DUPLICATES,)))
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
    flags = check_survival(as_targets(y), learner, loss) if isinstance(y, Survival) else Flags()
    loss = None if loss is None else bind_loss(loss, learner)
    if isinstance(learner, HostLearner):
        inputs = HostData(learner.read_table(X))
    else:
        inputs = read_table(X, learner.intake)
    learner = learner if classes is None else learner.replace(classes=classes)
    learner = evolve(learner, _layout=inputs.layout if isinstance(inputs, MixedTable) else None)
    learner = with_columns(learner, column_names(X), inputs)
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

    flags |= checks.value_flags(numbers, targets, as_given, names)
    flags |= label_flags(inputs, column_names(X))
    if grouping is None:
        flags |= checks.duplicate_flags(_comparable(X) if isinstance(inputs, HostData) else inputs, targets)
    else:
        flags = checks.per_group(flags, grouping)
    if labelled:
        flags |= checks.class_flags(targets, len(classes), grouping)
    learner, loss = cast((learner, loss), dtype)
    problem = Problem(learner, loss, inputs, targets, dtype, flags, grouping, device, metadata)
    return evolve(
        problem, labels=group_labels, schema=Schema.of(X, inputs), target_schema=Schema.of(y, targets)
    )


def open_problem(*args: Any, fitted_rows: int | None = None, **options: Any) -> Problem:
    """`prepare`, for an `entry_point`: the rest of the call computes in this problem's precision."""
    problem = prepare(*args, **options)
    current_call().open(problem)
    return problem.outlined(fitted_rows)


def column_positions(columns: Any, names: list[Any] | None, count: int) -> list[int]:
    if isinstance(columns, slice):
        return list(range(count)[columns])
    columns = np.asarray(columns).tolist() if hasattr(columns, "shape") else columns
    columns = [columns] if np.ndim(columns) == 0 else list(columns)
    if columns and all(isinstance(column, bool | np.bool_) for column in columns):
        if len(columns) != count:
            raise ValueError(f"This mask of columns has {len(columns)} entries, but X has {count} columns.")
        return np.flatnonzero(columns).tolist()
    return [column_position(column, names, count) for column in columns]


def choose_columns(X: Any, columns: Any) -> Any:
    """Columns by name, position, slice or mask; None keeps all."""
    if columns is None:
        return X
    if isinstance(X, dict):
        return {name: X[name] for name in columns}
    if is_pytree(X):
        raise ValueError("columns needs X as one table, or as a dict.")
    frame = as_narwhals(X)
    if isinstance(frame, nw.DataFrame):
        positions = column_positions(columns, frame.columns, frame.shape[1])
        return frame[:, positions].to_native() if positions else np.empty((len(frame), 0), np.int32)
    values = Table(X, "X").parts[0].values
    values = values[:, None] if values.ndim == 1 else values
    return values[:, column_positions(columns, None, values.shape[1])]


def open_each(
    learners: Sequence[Learner], X: Any, y: Any, loss: Any, columns: Sequence[Any], **options: Any
) -> list[Problem]:
    """As `open_problem`: a problem for each learner, all in one precision."""
    if isinstance(columns, str) or len(columns) != len(learners):
        raise ValueError(
            f"columns must have one entry for each of the {len(learners)} learners (None for all)."
        )

    def prepare_all(**options: Any) -> list[Problem]:
        pairs = zip(learners, columns, strict=True)
        return [prepare(learner, choose_columns(X, own), y, loss, **options) for learner, own in pairs]

    problems = prepare_all(**options)
    if len({problem.dtype for problem in problems}) > 1:
        problems = prepare_all(**{**options, "dtype": np.float64})
    current_call().open(*problems)
    return [problem.outlined() for problem in problems]


NEW_NOT_FINITE = Kind("data-not-finite", "The new rows hold NaN or infinity", "Drop or impute them.")
NEW_UNKNOWN_LABEL = Kind("unknown-label", "y_valid holds a label outside classes=", "List every label.")


@contextlib.contextmanager
def _in(name: str) -> Iterator[None]:
    """The reader calls every table X or y."""
    try:
        yield
    except ValueError as error:
        if name == "X":
            raise
        raise ValueError(f"In {name}: {error}") from error


def read_new_rows(learner: Learner, schema: Schema, X: Any, dtype: np.dtype, name: str = "X") -> PyTree:
    """The one reader of rows to predict on, for a learner whose sample had this `schema`."""
    if X is None:
        raise ValueError(f"{name} is None. Pass the rows to predict on.")
    X = schema.select(X, name)
    with _in(name), naming_rows(row_labels(X=X)), transfers_meant():
        if isinstance(learner, HostLearner):
            return HostData(learner.read_table(X))
        points = to_floats(read_table_like(X, learner.intake, learner._layout), dtype)
        numbers, names = numbers_in(points, column_names(X), learner.intake)
        checks.require_finite(numbers, "X", names)
    schema.require_shapes(points, X, name)
    return points


def _like(new: PyTree, sample: PyTree, gaps: bool = False) -> tuple[PyTree, Flags]:
    """`new` in the types of the sample. With `gaps` it may hold NaN."""
    flags = Flags()
    for leaf in jax.tree.leaves(new):
        if is_float(leaf) and not is_concrete(leaf):
            flags = flags.add(NEW_NOT_FINITE, jnp.any(jnp.isinf(leaf) if gaps else ~jnp.isfinite(leaf)))
    new = jax.tree.map(lambda leaf, own: leaf.astype(own.dtype) if is_float(own) else leaf, new, sample)
    return new, flags


def _as_one(flags: Flags) -> Flags:
    """Flags over the new rows, which must not be read as naming rows of the sample."""
    kinds = (
        dataclasses.replace(kind, cause=kind.cause.replace("{rows}", "the new rows")) for kind in flags.kinds
    )
    return Flags(tuple(kinds), tuple(namespace(mask).any(mask, keepdims=True) for mask in flags.masks))


def read_points(problem: Problem, X_new: Any, offset: Any, suffix: str) -> tuple[PyTree, Flags]:
    """The arguments `X_<suffix>` and `offset_<suffix>`."""
    name, flags = f"X_{suffix}", Flags()
    points = read_new_rows(problem.learner, problem.schema, X_new, problem.dtype, name)
    if not count_rows(**{name: points}):
        raise ValueError(f"{name} has no rows.")
    if not isinstance(problem.learner, HostLearner):
        points, flags = _like(points, problem.X, problem.learner.intake.gaps)
    if offset is None and problem.offset_shape is not None:
        raise ValueError(f"The fit has an offset, so the rows of {name} need theirs: pass offset_{suffix}=.")
    with _in(f"offset_{suffix}"):
        return clean_offset(points, X_new, offset, problem.offset_shape, problem.dtype), flags


class Validation(NamedTuple):
    """Rows to score the refits on. Their `shares` add up to 1."""

    points: PyTree
    y: PyTree
    shares: Array


def read_validation(
    problem: Problem, X_valid: Any, y_valid: Any, weights: Any, offset: Any
) -> tuple[Validation, Flags]:
    points, flags = read_points(problem, X_valid, offset, "valid")
    if (y_valid is None) != (problem.y is None):
        raise ValueError("y and y_valid must both be given, or both be None.")
    require_aligned(X_valid=X_valid, y_valid=y_valid, weights_valid=weights, offset_valid=offset)
    schema = problem.target_schema
    y_valid = schema.select(y_valid, "y_valid")
    with _in("y_valid"), naming_rows(row_labels(X=X_valid, y=y_valid)):
        if problem.learner.classes is not None:
            targets, _ = encode_labels(y_valid, problem.learner.classes)
            flags = flags.add(NEW_UNKNOWN_LABEL, (targets < 0).any())
        else:
            targets = to_floats(as_targets(y_valid), problem.dtype)
            checks.require_finite(targets, "y", column_names(y_valid))
        problem.learner.require_targets(targets)
    schema.require_shapes(targets, y_valid, "y_valid")
    targets, more = _like(targets, problem.y)
    count = count_rows(X_valid=points, y_valid=targets)
    with _in("weights_valid"):
        weights, bad = read_row_weights(np.ones(count) if weights is None else weights, count, problem.dtype)
    return Validation(points, targets, weights / weights.sum()), flags | more | _as_one(bad)
