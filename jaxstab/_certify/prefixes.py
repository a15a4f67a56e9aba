"""Fits to the first rows of a shuffled sample, none of which can see a later row, and their losses."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, RowNumbers
from jaxstab._contracts.learner import (
    NOT_CONVERGED,
    NOT_FINITE,
    OUT_OF_RANGE,
    Learner,
    fit_rows,
    float_dtype,
    predict_rows,
    require_class_scores,
)
from jaxstab._contracts.wrapper import HostLearner, rows_of
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import all_finite, expand_to, namespace
from jaxstab._core.pytree import Array, Module, PyTree, field, is_concrete, not_none, row_count, take
from jaxstab._data.groups import Grouping
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import loss_status
from jaxstab._engine.job import Job, Options
from jaxstab._engine.plans import shuffled
from jaxstab._engine.points import predict_in_batches
from jaxstab._results import text
from jaxstab._runtime.compilation import CompilerOptions, cached_jit
from jaxstab._runtime.precision import HostData, to_host
from jaxstab.losses import Loss


class PrefixFits(NamedTuple):
    """Each fit's reading and status, stacked, and the last few models."""

    readings: PyTree
    status: PyTree
    models: tuple[PyTree, ...]


class _Picked(HostData):
    """Some rows of a host's table. Only the learner can cut them out: it may be a precomputed kernel."""

    def __init__(self, table: Any, rows: np.ndarray) -> None:
        self.table, self.rows, self.shape = table, rows, rows.shape


def pick(data: PyTree, rows: Array | slice) -> PyTree:
    """These rows of every array. Unlike indexing, it takes traced rows from NumPy arrays."""
    if isinstance(data, HostData):
        positions = data.rows if isinstance(data, _Picked) else np.arange(data.shape[0])
        return _Picked(data.table, positions[rows])
    if isinstance(rows, slice):
        return take(data, rows)
    return jax.tree.map(lambda leaf: namespace(leaf, rows).take(leaf, rows, axis=0), data)


@cached_jit
def _fit_and_read(
    learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, end: Array | None, reader: Any
) -> PyTree:
    """The model, its reading and its status: on all these rows, or by weights on those before `end`."""
    if end is None:
        model = fit_rows(learner, X, y, metadata)
    else:
        # Later rows become copies of the first, so that none can leak past a weight of 0 or stay in a model.
        seen = jnp.arange(row_count(X), dtype=end.dtype) < end
        X, y = jax.tree.map(lambda leaf: jnp.where(expand_to(seen, leaf), leaf, leaf[:1]), (X, y))
        model = learner.fit_weighted(X, y, seen.astype(float_dtype(X, learner)))
    reading = reader(functools.partial(predict_in_batches, learner, model))
    return model, reading, jnp.asarray(learner.fit_status(model), jnp.int32)


class PrefixJob(Job):
    """A fit on the rows before each of the rising `ends`. The result keeps the last `kept` models.

    X and y come from `pick`, and `metadata` has an entry for each fit. `reader` takes a model's function of
    many rows, and returns arrays of the same shapes for every model.
    """

    learner: Any
    X: PyTree
    y: PyTree
    metadata: tuple[Metadata, ...]
    reader: Any
    ends: tuple[int, ...] = field(static=True)
    kept: int

    @property
    def tiles(self) -> int:
        return len(self.ends)

    @property
    def compiler_options(self) -> CompilerOptions:
        return self.learner.compiler_options

    @property
    def _kept_tiles(self) -> range:
        return range(self.tiles - self.kept, self.tiles)

    @property
    def _by_weights(self) -> bool:
        """Whether one program serves every end. If not, each has a branch, since `fit` gets no other rows."""
        return self.learner.has_fit_weighted and self.tiles > 1 and not any(self.metadata)

    def _fit(self, tile: Any) -> PyTree:
        last = -1 if self._by_weights else tile
        end = jnp.asarray(self.ends, jnp.int32)[tile] if self._by_weights else None
        X, y = take((self.X, self.y), slice(self.ends[last]))
        return _fit_and_read(self.learner, X, y, self.metadata[last], end, self.reader)

    def empty(self) -> PrefixFits:
        shapes = [jax.eval_shape(lambda tile=tile: self._fit(tile)) for tile in self._kept_tiles]
        stacks = jax.tree.map(lambda leaf: jnp.zeros((self.tiles, *leaf.shape), leaf.dtype), shapes[0][1:])
        return PrefixFits(*stacks, jax.tree.map(jnp.zeros_like, tuple(each[0] for each in shapes)))  # type: ignore[call-arg]

    def step(self, carry: PrefixFits, tile: Array) -> PrefixFits:
        def fit(tile: Any) -> PrefixFits:
            model, reading, status = self._fit(tile)

            def keep(own: int, old: PyTree) -> PyTree:
                if self._by_weights:
                    return jax.tree.map(functools.partial(jnp.where, tile == own), model, old)
                return model if tile == own else old

            return PrefixFits(reading, status, tuple(map(keep, self._kept_tiles, carry.models)))

        branches = [functools.partial(fit, own) for own in range(self.tiles)]
        found = fit(tile) if self._by_weights else jax.lax.switch(tile, branches)
        readings, status = jax.tree.map(lambda stack, new: stack.at[tile].set(new), carry[:2], found[:2])
        return PrefixFits(readings, status, found.models)

    def _predict_on_host(self, model: PyTree, end: int, X: HostData) -> Array:
        if isinstance(X, _Picked):
            table = self.learner.split_table(X.table, self.X.rows[:end], X.rows)[1]
        else:
            table = self.learner.take_rows(X.table, np.arange(X.shape[0]))
        try:
            return predict_rows(self.learner, model, HostData(table))
        except Exception as error:
            # Passing over this would let one later row decide the losses on all the others.
            error.add_note(
                f"This model was fitted on {end:,} rows, and must predict on any other row. "
                'An encoder of categories needs handle_unknown="ignore", or its categories listed.'
            )
            raise

    def _fit_on_host(self, tile: int) -> PyTree:
        end = self.ends[tile]
        table = self.learner.split_table(self.X.table, self.X.rows[:end], self.X.rows[:1])[0]
        try:
            model = fit_rows(self.learner, HostData(table), pick(self.y, np.arange(end)), self.metadata[tile])
        except Exception as error:
            if tile in self._kept_tiles:
                raise
            message = f"The fit to the first {end:,} rows raised {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None, None, NOT_CONVERGED | NOT_FINITE
        reading = to_host(self.reader(functools.partial(self._predict_on_host, model, end)))
        return model if tile in self._kept_tiles else None, reading, self.learner.fit_status(model)

    def eagerly(self, options: Options) -> PrefixFits:
        """In rising order and on copies, so that a learner with state, or one that writes, leaks nothing."""
        fits = []
        with self.reporting(options, self.tiles) as advance:
            for tile in range(self.tiles):
                fits.append(self._fit_on_host(tile))
                advance(1)
        models, found, status = zip(*fits, strict=True)
        # A fit that raised reads as zeros.
        zeros = jax.tree.map(np.zeros_like, found[-1])
        readings = jax.tree.map(lambda *each: np.stack(each), *(each or zeros for each in found))
        return PrefixFits(readings, np.array(status, np.int32), models[-self.kept :])


_STATE_CLASSES = "List every label in classes=."
LATE_CLASS = Kind(
    "late-class",
    "The first model's rows lack a class, and no model may learn of one from later rows",
    _STATE_CLASSES,
)


class Segments(Module):
    """For rows that lie group after group: each one's group, counting from 0, and the groups' sizes."""

    codes: Array
    sizes: Array

    def means(self, values: Array) -> Array:
        sums = jax.ops.segment_sum(values, self.codes, len(self.sizes), indices_are_sorted=True)
        return sums / expand_to(self.sizes.astype(sums.dtype), sums)


class Order(NamedTuple):
    """The rows in shuffled order, and the size of each group in that order, if there are groups."""

    rows: Array
    sizes: Array | None

    def row_count(self, units: int) -> int:
        """How many rows the first `units` rows or groups hold."""
        return units if self.sizes is None else int(self.sizes[:units].sum())

    def units_from(self, first: int) -> Segments | None:
        if self.sizes is None:
            return None
        sizes = self.sizes[first:]
        return Segments(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), sizes)


def shuffle(problem: Problem, key: Any) -> Order:
    """Groups stay whole, and keep the order of their rows."""
    order, grouping = to_host(shuffled(key, problem.units)), problem.grouping
    if grouping is None:
        return Order(order, None)
    if not is_concrete(order):
        raise ValueError(
            "With groups the key fixes array shapes, so inside jit or vmap it must be an integer."
        )
    rows = np.argsort(np.argsort(order)[grouping.codes], kind="stable")
    return Order(rows.astype(np.int32), grouping.counts[order])


def metadata_of(problem: Problem, order: Order, units: int) -> Metadata:
    """What the learner asked to know of the first `units` rows or groups, and nothing of the others."""
    count = order.row_count(units)
    if isinstance(problem.learner, HostLearner):
        return rows_of(problem.learner, problem.metadata, np.asarray(order.rows[:count]))
    metadata: Metadata = {}
    if "rows" in problem.metadata:
        metadata["rows"] = RowNumbers.of_all(count)
    if "groups" in problem.metadata:
        codes = np.repeat(np.arange(units, dtype=np.int32), not_none(order.sizes)[:units])
        metadata["groups"] = Grouping.of(codes).row_groups
    if "offset" in problem.metadata:
        metadata["offset"] = pick(problem.metadata["offset"], order.rows[:count])
    return metadata


def late_class_flags(problem: Problem, first_rows: Array) -> Flags:
    """Classes read from all of y are fair only if the first model's rows would have given the same."""
    classes, xp = problem.learner.classes, namespace(first_rows)
    if classes is None or isinstance(classes[0], bool):
        return Flags()
    lacking = ~(xp.asarray(problem.y)[first_rows][:, None] == np.arange(len(classes))[None]).any(axis=0)
    if is_concrete(lacking) and lacking.any():
        raise ValueError(
            f"The first model is fitted on {len(first_rows):,} rows, which lack the class "
            f"{classes[np.argmax(lacking)]!r}, and it may not learn of a class from later rows. "
            + _STATE_CLASSES
        )
    return Flags().add(LATE_CLASS, lacking.any())


class Scored(NamedTuple):
    """A loss for each row or group, and status bits for all of them together."""

    losses: Array
    status: Array


def require_bounded(loss: Loss) -> None:
    if all(map(math.isfinite, loss.limits)):
        return
    name = text.describe(loss)
    example = "js.Loss(fn, range=(0, M), clip=M)" if loss.limits[0] == -math.inf else f"{name}(clip=M)"
    raise ValueError(
        f"A certificate needs a bounded loss, but {name} loss has the range {loss.limits}: rows too rare to "
        f"be in the sample could carry any risk. Cap it with clip=, as in {example}, and choose M without "
        "looking at these rows."
    )


@cached_jit
def score(loss: Loss, outputs: Array, y: PyTree, units: Segments | None) -> Scored:
    """A row without a finite loss counts as the worst, so that a poor early model only costs width."""
    losses, (low, high) = jax.vmap(loss)(outputs, y).astype(outputs.dtype), loss.limits
    finite = all_finite(outputs, 1) & jnp.isfinite(losses)
    outside = finite & (loss_status(losses, loss) != 0)
    status = jnp.where(finite.all(), 0, NOT_FINITE) | jnp.where(outside.any(), OUT_OF_RANGE, 0)
    scaled = jnp.where(finite, (losses - low) / (high - low), 1)
    # Unlike `clip`, this keeps the whole gradient of a loss at the end of its range.
    scaled = jnp.where(scaled < 0, 0, jnp.where(scaled > 1, 1, scaled))
    return Scored(scaled if units is None else units.means(scaled), status.astype(jnp.int32))


class Scorer(Module):
    """Reads a model's `Scored` on these rows."""

    learner: Learner
    loss: Loss
    X: PyTree
    y: PyTree
    units: Segments | None
    dtype: str

    def outputs(self, predict: Callable[[PyTree], Array], X: PyTree) -> Array:
        outputs = predict(X).astype(self.dtype)
        require_class_scores(self.learner, outputs.shape[1:])
        return outputs

    def __call__(self, predict: Callable[[PyTree], Array]) -> Scored:
        return score(self.loss, self.outputs(predict, self.X), self.y, self.units)
