"""Fits to the first rows of a sample, none of which can see a later row."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import NOT_CONVERGED, NOT_FINITE, Learner, fit_rows, float_dtype, predict_rows
from jaxstab._contracts.metadata import Metadata
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, PyTree, Span, field, row_count, take
from jaxstab._refits.job import Job, Options
from jaxstab._runtime.compilation import CompilerOptions, staged
from jaxstab._runtime.cost import batch_size, cost_of
from jaxstab._runtime.precision import HostData, to_host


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


def predict_in_batches(learner: Learner, model: PyTree, X: PyTree, size: int | None = None) -> Array:
    """A model that keeps its rows would otherwise hold a number for every pair of rows."""
    n = row_count(X)
    size = size or batch_size(cost_of(predict_rows, learner, model, take(X, slice(1))))
    if size >= n:
        return predict_rows(learner, model, X)
    # The last batch is moved back to end at the last row, so that all have one shape.
    starts = np.minimum(np.arange(0, n, size), n - size)
    batches = jax.lax.map(lambda start: predict_rows(learner, model, take(X, Span(start, size))), starts)
    whole = batches[:-1].reshape(-1, *batches.shape[2:])
    return jnp.concatenate([whole, batches[-1, len(whole) - starts[-1] :]])


@staged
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
