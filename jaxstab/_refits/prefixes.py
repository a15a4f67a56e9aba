"""Fits to the first rows of a sample, none of which can see a later row."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import NOT_CONVERGED, NOT_FINITE, Learner, fit_rows, float_dtype, predict_rows
from jaxstab._contracts.metadata import Metadata
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, Module, PyTree, field, row_count, take
from jaxstab._refits.driver import run
from jaxstab._refits.job import Job, Options
from jaxstab._runtime.compilation import CompilerOptions, staged
from jaxstab._runtime.cost import batch_size, cost_of
from jaxstab._runtime.precision import HostData, to_host


class Reader(Module):
    """What to keep of each model."""

    def __call__(self, predict: Callable[[PyTree], Array]) -> PyTree:
        """Arrays of the same shapes for every model. `predict` takes many rows."""
        raise NotImplementedError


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


def _predict_in_batches(learner: Learner, model: PyTree, X: PyTree) -> Array:
    """A model that keeps its rows would otherwise hold a number for every pair of rows."""
    n, one = row_count(X), take(X, slice(1))
    size = batch_size(cost_of(predict_rows, learner, model, one))
    if size >= n:
        return predict_rows(learner, model, X)
    # The last batch is moved back to end at the last row, so that all have one shape.
    starts = np.minimum(np.arange(0, n, size), n - size)

    def predict_from(start: Array) -> Array:
        rows = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), X)
        return predict_rows(learner, model, rows)

    batches = jax.lax.map(predict_from, starts)
    whole = batches[:-1].reshape(-1, *batches.shape[2:])
    return jnp.concatenate([whole, batches[-1, len(whole) - starts[-1] :]])


@staged
def _fit_and_read(
    learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, end: Array | None, reader: Reader
) -> PyTree:
    """The model, its reading and its status: on all these rows, or by weights on those before `end`."""
    if end is None:
        model = fit_rows(learner, X, y, metadata)
    else:
        # Later rows become copies of the first, so that none can leak past a weight of 0 or stay in a model.
        seen = jnp.arange(row_count(X), dtype=end.dtype) < end
        X, y = jax.tree.map(lambda leaf: jnp.where(expand_to(seen, leaf), leaf, leaf[:1]), (X, y))
        model = learner.fit_weighted(X, y, seen.astype(float_dtype(X, learner)))
    reading = reader(functools.partial(_predict_in_batches, learner, model))
    return model, reading, jnp.asarray(learner.fit_status(model), jnp.int32)


class _Prefixes(Job):
    """A tile for each end. The carry is a `PrefixFits`, with the models of the last `kept` ends."""

    learner: Learner
    X: PyTree
    y: PyTree
    metadata: tuple[Metadata, ...]
    reader: Reader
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

    def _fit(self, tile: Any) -> PyTree:
        raise NotImplementedError

    def empty(self) -> PrefixFits:
        shapes = [jax.eval_shape(lambda tile=tile: self._fit(tile)) for tile in self._kept_tiles]
        stacks = jax.tree.map(lambda leaf: jnp.zeros((self.tiles, *leaf.shape), leaf.dtype), shapes[0][1:])
        models = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), [each[0] for each in shapes])
        return PrefixFits(*stacks, tuple(models))  # type: ignore[call-arg]

    @staticmethod
    def _entered(carry: PrefixFits, tile: Array, found: PyTree, models: tuple[PyTree, ...]) -> PrefixFits:
        readings, status = jax.tree.map(lambda stack, new: stack.at[tile].set(new), carry[:2], found)
        return PrefixFits(readings, status, models)


class _Weighted(_Prefixes):
    """One program serves every end."""

    def _fit(self, tile: Any) -> PyTree:
        X, y = take((self.X, self.y), slice(self.ends[-1]))
        return _fit_and_read(self.learner, X, y, {}, jnp.asarray(self.ends, jnp.int32)[tile], self.reader)

    def step(self, carry: PrefixFits, tile: Array) -> PrefixFits:
        model, reading, status = self._fit(tile)
        models = tuple(
            jax.tree.map(functools.partial(jnp.where, tile == own), model, old)
            for own, old in zip(self._kept_tiles, carry.models, strict=True)
        )
        return self._entered(carry, tile, (reading, status), models)


class _Sliced(_Prefixes):
    """A branch for each end, since `fit` gets no other rows."""

    def _fit(self, tile: int) -> PyTree:
        X, y = take((self.X, self.y), slice(self.ends[tile]))
        return _fit_and_read(self.learner, X, y, self.metadata[tile], None, self.reader)

    def step(self, carry: PrefixFits, tile: Array) -> PrefixFits:
        def branch(tile: int, models: tuple[PyTree, ...]) -> PyTree:
            model, reading, status = self._fit(tile)
            pairs = zip(self._kept_tiles, models, strict=True)
            return (reading, status), tuple(model if own == tile else old for own, old in pairs)

        branches = [functools.partial(branch, own) for own in range(self.tiles)]
        return self._entered(carry, tile, *jax.lax.switch(tile, branches, carry.models))


class _OnHost(_Prefixes):
    """In rising order and on copies, so that a learner with state, or one that writes, leaks nothing."""

    learner: HostLearner

    def empty(self) -> PrefixFits:
        return PrefixFits((), (), ())

    def _predict(self, model: PyTree, end: int, X: HostData) -> Array:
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

    def step(self, carry: PrefixFits, tile: Array) -> PrefixFits:
        learner, end, is_kept = self.learner, self.ends[tile], tile in self._kept_tiles
        table = learner.split_table(self.X.table, self.X.rows[:end], self.X.rows[:1])[0]
        try:
            model = fit_rows(learner, HostData(table), pick(self.y, np.arange(end)), self.metadata[tile])
        except Exception as error:
            if is_kept:
                raise
            message = f"The fit to the first {end:,} rows raised {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return PrefixFits(
                (*carry.readings, None), (*carry.status, NOT_CONVERGED | NOT_FINITE), carry.models
            )
        reading = to_host(self.reader(functools.partial(self._predict, model, end)))
        models = (*carry.models, model) if is_kept else carry.models
        return PrefixFits((*carry.readings, reading), (*carry.status, learner.fit_status(model)), models)

    def eagerly(self, options: Options) -> PrefixFits:
        """A fit that raised reads as zeros."""
        readings, status, models = super().eagerly(options)
        readings = [jax.tree.map(np.zeros_like, readings[-1]) if each is None else each for each in readings]
        return PrefixFits(
            jax.tree.map(lambda *each: np.stack(each), *readings), np.array(status, np.int32), models
        )


def fit_prefixes(
    learner: Learner,
    X: PyTree,
    y: PyTree,
    metadata: tuple[Metadata, ...],
    ends: tuple[int, ...],
    kept: int,
    reader: Reader,
    options: Options,
) -> PrefixFits:
    """Fit on the rows before each of the rising `ends`, read each model, and keep the last `kept`.

    X and y come from `pick`. `metadata` has an entry for each fit.
    """
    by_weights = learner.has_fit_weighted and len(ends) > 1 and not any(metadata)
    job: Any = _OnHost if isinstance(learner, HostLearner) else _Weighted if by_weights else _Sliced
    return run(job(learner, X, y, metadata, reader, ends, kept), options)
