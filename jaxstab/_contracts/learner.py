"""The learner contract, and the general way to refit any learner."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import (
    Intake,
    Layout,
    Metadata,
    Points,
    Predicted,
    RowSets,
    accepted,
    groups_kept,
    less_groups,
    serves,
    split_offset,
    with_offset,
)
from jaxstab._contracts.predictions import Outline, host_outputs, is_tree, packed
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import with_values
from jaxstab._core.numerics import map_where, namespace
from jaxstab._core.pytree import (
    Array,
    Module,
    Numeric,
    PyTree,
    Span,
    evolve,
    field,
    is_built_in,
    reset_if_stale,
    row_count,
    shaped,
    take,
    undefined,
)
from jaxstab._runtime.compilation import XLA_WIDE_VECTORS, CompilerOptions, cached_jit
from jaxstab._runtime.device import batch_size, cost_of
from jaxstab._runtime.precision import HostData

OUTPUTS = ("value", "logits", "probabilities", "margin")

# Bits of a refit's status; 0 is a good fit. The engine itself looks for values that are not finite.
NOT_CONVERGED, UNDETERMINED, IMPRECISE, NOT_FINITE, OUT_OF_RANGE = 1, 2, 4, 8, 16
_SHARE_DROPPED = 0.05


class Learner(Module):
    """Two pure JAX functions, `fit` and `predict`, with their hyperparameters as annotated fields.

    Class attributes that a learner may set:

    - `output`: what `predict` returns: "value", or for a classifier "logits", "probabilities" or
      "margin". A classifier returns one score for each class, or one for class 1 against class 0, and its
      `fit` gets the labels as integers 0..K−1.
    - `symmetric`: True if the order of the rows does not matter. A new `fit` or `predict` must say so again.
    - `fit_metadata`: the keywords that `fit` takes: the kept rows' "groups", "weights" and "offset" when
      there are any, and "rows", their numbers in the full data. `predict` gets its row's `offset=` too.
    - `takes_survival`: True if y may be a `Survival`. It then predicts a risk, higher for an earlier event.

    `classes` lists a classifier's labels, or counts them. It is read from `y` unless `y` is traced.

    >>> class Mean(js.Learner):
    ...     def fit(self, X, y):
    ...         return jnp.mean(y)
    ...
    ...     def predict(self, model, x):
    ...         return model
    >>> js.leave_one_out(Mean(), [0, 0, 0], [1, 3, 5])
    array([4., 3., 2.])
    """

    classes: Any = field(static=True, default=None, kw_only=True)
    # How the reader coded the categories of the data, and so must code those of new rows.
    _layout: Layout | None = field(static=False, default=None, init=False, repr=False)

    output: ClassVar[str] = "value"
    symmetric: ClassVar[bool] = False
    takes_survival: ClassVar[bool] = False
    fit_metadata: ClassVar[tuple[str, ...]] = ()
    # Its remedy is added to every finding of its name.
    bad_fit: ClassVar[Kind | None] = None
    _describes: ClassVar = {
        "refits": ("fit", "predict", "converged"),
        "prepare_grid": ("refits",),
        "fit_weighted": ("fit",),
    }

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not is_built_in(next(each for each in cls.__mro__ if {"fit", "predict"} & vars(each).keys())):
            reset_if_stale(cls, Learner, "symmetric", "fit", "predict")

    def fit(self, X: PyTree, y: PyTree) -> PyTree:
        """The model fitted to these rows, as any pytree of arrays."""
        raise undefined(self, "fit(self, X, y)")

    def predict(self, model: PyTree, x: PyTree) -> PyTree:
        """The model's output on one input: an array, or for a learner of values any pytree of arrays."""
        raise undefined(self, "predict(self, model, x)")

    def converged(self, model: PyTree) -> Array | bool:
        """Optional: False for a bad fit, which is then flagged."""
        return True

    def fit_weighted(self, X: PyTree, y: PyTree, weights: Array) -> PyTree:
        """Optional: `fit` on the rows of weight 1, ignoring those of weight 0. Groups then compile less.

        If `fit` takes `weights=`, this gets any weights too, and must agree with it. Where `fit` gets
        `offset=` or `groups=`, this is used only if it has that keyword.
        """
        raise undefined(self, "fit_weighted")

    def refits(self, X: PyTree, y: PyTree) -> "Refits":
        """Optional: a fast path, which prepares once and then answers many removals."""
        return Refits(self, X, y)

    def prepare_grid(self, X: PyTree, y: PyTree) -> PyTree:
        """Optional: what `select` can prepare once, or None. The leaves of `self` run over the grid."""
        return None

    def refits_in_grid(self, shared: PyTree, X: PyTree, y: PyTree) -> "Refits":
        """`refits` for one member of a grid, given what `prepare_grid` returned."""
        raise NotImplementedError

    def for_labels(self) -> "Learner":
        """Optional, for a learner that can be of either kind: the one to use when y holds class labels."""
        return self

    def at_grid_point(self, point: Mapping[str, Any]) -> "Learner":
        """A copy with these hyperparameters, named as in the `grid` of `select`."""
        return with_values(self, point)

    @property
    def training_steps(self) -> int | None:
        """Optional, with `stopped_at`: how many steps a fit takes."""
        return None

    def stopped_at(self, steps: tuple[int, ...], index: Array) -> "Learner":
        """Optional: a copy whose `fit` returns the model after `steps[index]` steps, for `training_path`.

        `index` is traced. Keep a model for each of the rising `steps` and pick last, and one run serves all.
        """
        raise undefined(self, "stopped_at")

    @property
    def printed_name(self) -> str:
        """What results and messages call this learner."""
        return type(self).__name__

    def class_count(self, y: Array) -> int:
        """The number of classes in the full data, which a refit keeps even if one has vanished from `y`."""
        if self.classes is not None:
            return self.classes if isinstance(self.classes, int) else len(self.classes)
        if isinstance(y, jax.core.Tracer):
            raise ValueError(
                f"y is traced, so its labels cannot be read: give {type(self).__name__} classes=."
            )
        labels = np.asarray(y)
        if labels.dtype.kind not in "biuf" or labels.min() < 0 or np.any(labels % 1):
            raise ValueError("fit takes labels 0..K−1. js.fit(learner, X, y) takes any labels.")
        return max(2, int(labels.max()) + 1)

    def fit_status(self, model: PyTree) -> Array:
        """Optional: 0 for a good fit, or else its cause: `NOT_CONVERGED`, `UNDETERMINED` or `IMPRECISE`."""
        return jnp.where(jnp.all(jnp.asarray(self.converged(model))), jnp.int32(0), jnp.int32(NOT_CONVERGED))

    def status_flags(self, status: Array) -> Flags:
        """Optional: causes of a failed fit that only this learner can read from its status."""
        return Flags()

    @property
    def compiler_options(self) -> CompilerOptions:
        """Pairs of an XLA:CPU option and its value, with which long runs of real refits are compiled."""
        return XLA_WIDE_VECTORS

    @property
    def refits_are_fits(self) -> bool:
        """Whether each refit is a whole fit, so that one learner's tile already fills the device."""
        return not overrides(self, Learner.refits)

    @property
    def has_fit_weighted(self) -> bool:
        """Whether `fit_weighted` may be called."""
        return overrides(self, Learner.fit_weighted)

    @property
    def may_predict_pytrees(self) -> bool:
        """Optional: False promises that a prediction is one array, which saves a trace of the fit."""
        return not is_built_in(type(self).predict)

    @property
    def intake(self) -> Intake:
        """Optional: whether X may hold gaps and categories. By default they are refused."""
        return Intake()

    def require_targets(self, y: PyTree) -> None:
        """Optional: raise for concrete targets that only this learner knows to be unusable."""

    def input_flags(self, X: PyTree, y: PyTree) -> Flags:
        """Optional: faults in traced data or hyperparameters that only this learner knows of."""
        return Flags()


def overrides(instance: Module, default: Callable[..., Any]) -> bool:
    """Whether an optional method of the contract is defined."""
    return getattr(type(instance), default.__name__) is not default


def float_dtype(*trees: PyTree) -> Any:
    floats = [leaf for leaf in jax.tree.leaves(trees) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    return jnp.result_type(*floats) if floats else jnp.result_type(float)


def require_class_scores(learner: Learner, shape: tuple[int, ...]) -> None:
    # A class without a score would be given a loss of 0.
    if learner.output == "value" or not isinstance(learner.classes, tuple):
        return
    count = len(learner.classes)
    if shape != (count,) and not (count == 2 and shape in ((), (1,))):
        raise ValueError(
            f"{type(learner).__name__}.predict returned shape {shape}, but there are {count} classes. "
            "Return one score for each; self.class_count(y) gives their number."
        )


def requested(learner: Learner, metadata: Metadata) -> Metadata:
    return accepted(learner.fit, {name: metadata[name] for name in metadata if name in learner.fit_metadata})


def fit_rows(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata) -> PyTree:
    keywords = requested(learner, metadata)
    if isinstance(X, HostData):
        return learner.fit(X.table, y, **{name: value.table for name, value in keywords.items()})
    if "weights" in metadata and "weights" not in learner.fit_metadata:
        # These only mask rows, since a user's weights have been refused.
        return learner.fit_weighted(X, y, metadata["weights"], **keywords)
    return learner.fit(X, y, **keywords)


def refits_of(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, shared: PyTree = None) -> "Refits":
    """The learner's refits, which hand `metadata` on to each real fit. `shared` is from `prepare_grid`."""
    if not serves(learner.refits, metadata):
        refits = Refits(learner, X, y)
    elif shared is None:
        refits = learner.refits(X, y, **accepted(learner.refits, metadata))
    else:
        refits = learner.refits_in_grid(shared, X, y, **accepted(learner.refits_in_grid, metadata))
    return evolve(refits, _metadata=metadata) if metadata else refits


def predict_trees(learner: Learner, model: PyTree, X: PyTree) -> PyTree:
    """Predictions on many rows, as floats in the data's precision. X may come from `with_offset`."""
    X, keywords = split_offset(X)
    if isinstance(X, HostData):
        tables = {name: value.table for name, value in keywords.items()}
        return host_outputs(learner, learner.predict(model, X.table, **tables), X.shape[0])
    predictions = jax.vmap(lambda x, keywords: learner.predict(model, x, **keywords))(X, keywords)
    is_classifier = learner.output != "value" or learner.classes is not None
    if not jax.tree.leaves(predictions) or (is_classifier and is_tree(predictions)):
        wanted = "one array, as for any classifier" if is_classifier else "an array or a pytree of arrays"
        raise TypeError(f"{type(learner).__name__}.predict must return {wanted}, not {type(predictions)}.")
    return jax.tree.map(lambda leaf: leaf.astype(float_dtype(X, learner)), predictions)


def predict_rows(learner: Learner, model: PyTree, X: PyTree) -> Array:
    """`predict_trees`, as the one array that the engine carries."""
    return packed(predict_trees(learner, model, X))


@cached_jit
def _fit_and_predict_trees(
    learner: Learner, X: PyTree, y: PyTree, at: PyTree, metadata: Metadata
) -> tuple[PyTree, Array]:
    model = fit_rows(learner, X, y, metadata)
    return predict_trees(learner, model, at), learner.fit_status(model)


def fit_and_predict(
    learner: Learner, X: PyTree, y: PyTree, at: PyTree, metadata: Metadata
) -> tuple[Array, Array]:
    """One real fit: its predictions on the rows `at`, and its status."""
    predictions, status = _fit_and_predict_trees(learner, X, y, at, metadata)
    return packed(predictions), status


def outline_of(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata, rows: int) -> Outline | None:
    """The outline of the predictions of a fit to so many rows like these, or None if each is one array."""
    if isinstance(X, HostData) or learner.output != "value" or not learner.may_predict_pytrees:
        return None
    data = shaped(rows, (X, y, with_offset(X, metadata), metadata))
    # A new function, since JAX would keep a trace that the user's outer variables may outdate.
    predictions, _ = jax.eval_shape(lambda *operands: _fit_and_predict_trees(*operands), learner, *data)
    return Outline.of(predictions) if is_tree(predictions) else None


class Singles(NamedTuple):
    """Fits without row i: the prediction on row i, the status, and what the fast path wants to keep."""

    prediction: Array
    status: Array
    state: PyTree = None


class Doubles(NamedTuple):
    """Fits without rows i and j: the predictions (or their changes) on row j and on row i, and the status."""

    on_j: Array
    on_i: Array
    status: Array


class Work(NamedTuple):
    """Static sizes: refits in a tile of `without_one` and of `without_two`, and the operations for a pair."""

    single_tile: int
    pair_tile: int
    pair_flops: float
    # What a refit without one row costs, in refits without two.
    single_cost: float = 1.0
    options: CompilerOptions = XLA_WIDE_VECTORS


class Refits(Module):
    """The refits of one learner on one sample. The base class computes them by `vmap` of real fits.

    A fast path subclasses it, adds what it prepared as fields, and overrides `without`. The other ways to ask
    for a refit are derived from that, and are overridden only for speed. A status of 0 is a good fit.
    """

    learner: Learner
    X: PyTree
    y: PyTree
    _metadata: Metadata = field(static=False, default_factory=dict, kw_only=True, repr=False)

    # True if `without_two` returns changes from the leave-one-out predictions, which keeps their digits.
    changes: ClassVar[bool] = False

    @property
    def n(self) -> int:
        """The number of rows."""
        return row_count(self.X)

    @property
    def predict_inputs(self) -> PyTree:
        """All rows as `predict` gets them: X, or `(X, offset)` if there is an offset."""
        return with_offset(self.X, self._metadata)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        """The fits without each set of rows: their predictions on those rows, and at new points if given."""
        new = None if at is None else at.rows
        groups = removed.groups if "groups" in self._metadata else removed.groups[:1]
        shapes = list(itertools.product(removed.sizes, groups))
        if len(shapes) == 1:
            predictions, status = jax.vmap(functools.partial(self._refit, *shapes[0], new))(removed.rows)
        elif refits_by_weights(self.learner, self._metadata):
            models = jax.vmap(functools.partial(self._fit_weighted, *shapes[0]))(removed.kept)
            return self.predictions_of(models, removed, at)
        else:
            predictions, status = self._refit_by_shape(shapes, new, removed)
        held_out, after = jnp.split(predictions, [removed.width], axis=1)
        return Predicted(held_out, status, None if at is None else after)

    def predictions_of(self, models: PyTree, removed: RowSets, at: Points | None) -> Predicted:
        """The answer to `without`, from a stack of what `fit` would return for each set."""

        def predicted(model: PyTree, rows: Array) -> Predicted:
            held_out = predict_rows(self.learner, model, take(self.predict_inputs, rows))
            after = None if at is None else predict_rows(self.learner, model, at.rows)
            return Predicted(held_out, self.learner.fit_status(model), after)

        return jax.vmap(predicted)(models, removed.indices)

    def refit_cost(self, width: int) -> Work:
        """How many refits to run at once, and what one costs, by which `pairs="auto"` decides.

        `width` is 1 for `without_one` and `without_two`, and otherwise that of the sets of `without`. The
        base class reads the cost of a real fit from its trace.
        """
        X, y, metadata = shaped(self.n - 2, (self.X, self.y, self._metadata))
        cost = cost_of(_fit_and_predict_trees, self.learner, X, y, shaped(2, self.predict_inputs), metadata)
        copied = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((X, y)))
        cost = cost._replace(flops=cost.flops + copied, bytes=cost.bytes + copied)
        return Work(batch_size(cost), batch_size(cost), cost.flops, options=self.learner.compiler_options)

    def without_one(self, i: Array) -> Singles:
        """For each row of the vector i: `(prediction on it, status, state)` of the fit without it."""
        found = Predicted(*self.without(RowSets.of(i[:, None], self.n)))
        return Singles(found.held_out[:, 0], found.status)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        """For each pair: `(prediction on row j, prediction on row i, status)` of the fit without both.

        `singles` holds `without_one` of all rows. Pairs may repeat, and `i[t] != j[t]`.
        """
        found = Predicted(*self.without(RowSets.of(namespace(i, j).stack([j, i], axis=1), self.n)))
        return Doubles(found.held_out[:, 0], found.held_out[:, 1], found.status)

    def predictions_and_changes(self, singles: Singles, i: Array, j: Array) -> tuple[Doubles, Doubles]:
        """With `changes`: `without_two` in both forms. Override it if their sum would lose a prediction."""
        changes = Doubles(*self.without_two(singles, i, j))
        on_j = singles.prediction[j] + changes.on_j
        on_i = singles.prediction[i] + changes.on_i
        return Doubles(on_j, on_i, changes.status), changes

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        """The predictions on `rows` of the fit without each i, of shape (len(i), len(rows), ...).

        Override it only if `singles` holds what they need.
        """
        points = self.read_points(take(self.predict_inputs, rows), (1,))

        def predictions(i: Array) -> Array:
            return Predicted(*self.without(RowSets.of(i[None, None], self.n), points)).at(points)[0]

        size = fits_at_once(self, RowSets.of(i[:1, None], self.n), points)
        # A remainder would compile the fit a second time.
        size = max(k for k in range(1, min(len(i), size) + 1) if len(i) % k == 0)
        return jax.lax.map(predictions, i, batch_size=size)

    def read_points(self, X: PyTree, sizes: tuple[int, ...]) -> Points:
        """New rows as `without` gets them, for sets of these `sizes`. The base class makes one real fit."""
        return Points(X, *fit_and_predict(self.learner, self.X, self.y, X, self._metadata))

    def point_size(self, width: int) -> int:
        """How many numbers `read_points` shares for each point. Many points are then taken in turns."""
        return 0

    def fitted(self) -> Array:
        """The predictions on all rows of the fit to all rows."""
        return fit_and_predict(self.learner, self.X, self.y, self.predict_inputs, self._metadata)[0]

    def rounding(self) -> Array | None:
        """A fast path's rounding: of a classifier's scores, or else as a share of the largest target."""
        return None

    def preparation_flags(self) -> Flags:
        """Failures and advice that the preparation found."""
        return Flags()

    def _refit(self, size: int, groups: int, new: PyTree, removed: Array) -> tuple[Array, Array]:
        """One real fit without `size` rows: its predictions on `removed` and on `new`, and its status."""
        kept = _rows_kept(removed, size, self.n)
        metadata = self._metadata
        if "groups" in metadata:
            metadata = less_groups(metadata, jnp.zeros(self.n, bool).at[kept].set(True), groups)
        X, y, metadata = jax.tree.map(
            lambda leaf: jnp.asarray(leaf).at[kept].get(mode="promise_in_bounds"), (self.X, self.y, metadata)
        )
        at = take(self.predict_inputs, removed % self.n if size < len(removed) else removed)
        if new is not None:
            at = jax.tree.map(lambda *both: jnp.concatenate(both), at, new)
        return fit_and_predict(self.learner, X, y, at, metadata)

    def _refit_by_shape(self, shapes: list[tuple[int, int]], new: PyTree, removed: RowSets) -> PyTree:
        """`_refit` of each set, under one vmap for each number of rows and of groups that it may hold."""

        def refit(shape: tuple[int, int], positions: Array) -> PyTree:
            # The padding repeats a set of this shape.
            positions = jnp.where(positions < len(removed.rows), positions, positions[0])
            return jax.vmap(functools.partial(self._refit, *shape, new))(removed.rows[positions])

        sizes = removed.is_row.sum(axis=1)
        counts: Numeric = shapes[0][1]
        if (groups := self._metadata.get("groups")) is not None and len(removed.groups) > 1:
            counts = groups.count - jax.vmap(groups_kept, (None, 0))(groups, removed.kept).sum(axis=1)
        like = jax.eval_shape(functools.partial(refit, shapes[0]), jnp.arange(len(sizes)))
        found = jax.tree.map(jnp.zeros_like, like)
        # Each shape's last chunk is partly padding.
        chunk = max(1, len(sizes) // (2 * len(shapes)))
        for size, count in shapes:
            belongs = (sizes == size) & (counts == count)
            found = map_where(belongs, functools.partial(refit, (size, count)), found, chunk)
        return found

    def _fit_weighted(self, size: int, groups: int, kept: Array) -> PyTree:
        """One fit that lacks at least `size` rows and so many `groups`, by weights of 0."""
        weights = self._metadata.get("weights", jnp.ones(self.n, float_dtype(self.X, self.learner)))
        keywords = less_groups(_beside_weights(self._metadata), kept, groups)
        data: PyTree = (self.X, self.y, jnp.where(kept, weights, 0), keywords)
        # Dropping a large share repays the copy. A fit that draws by the rows' numbers must get them all.
        if size > _SHARE_DROPPED * self.n and "rows" not in self._metadata:
            rows = jnp.argsort(~kept, stable=True)[: self.n - size]
            data = jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], data)
        *arguments, keywords = data
        return self.learner.fit_weighted(*arguments, **keywords)


def _beside_weights(metadata: Metadata) -> Metadata:
    return {name: value for name, value in metadata.items() if name not in ("weights", "rows")}


def refits_by_weights(learner: Learner, metadata: Metadata) -> bool:
    """Whether `fit_weighted` can stand for the fits that get this metadata."""
    keywords = _beside_weights(metadata)
    if "groups" in keywords and "groups" not in inspect.signature(learner.fit_weighted).parameters:
        return False
    return learner.has_fit_weighted and serves(learner.fit_weighted, keywords)


def _rows_kept(removed: Array, size: int, n: int) -> Array:
    """The rows that are not among `removed`, which holds `size` rows and padding, in their order."""
    kept = jnp.arange(n - size, dtype=removed.dtype)
    # XLA sorts and searches slowly, and most refits lack one row or two.
    if len(removed) == size <= 2:
        ends = [jnp.min(removed), jnp.max(removed) - 1][:size]
        return kept + sum((kept >= end).astype(kept.dtype) for end in ends)
    skips = jnp.sort(removed)[:size] - jnp.arange(size, dtype=removed.dtype)
    return kept + jnp.searchsorted(skips, kept, side="right").astype(kept.dtype)


def fits_at_once(refits: Refits, one: RowSets, at: Points) -> int:
    """How many refits like `one` to run at once at these points."""
    work = refits.refit_cost(one.width)
    size = min(work.single_tile, work.pair_tile)
    if at.shared is None:  # each model predicts for itself, which may hold far more than its fit
        size = min(size, batch_size(cost_of(refits.without, one, at)))
    return size


class BlockRefits(Refits):
    """Refits that are cheapest by the rectangle, as when a matrix product serves every pair."""

    def without_block(self, singles: Singles, rows: Array | Span, columns: Array | Span) -> Doubles:
        """`without_two` for every combination, with the leading shape (rows, columns). Read both by `take`.

        Entries with equal indices are ignored, but must be finite. Every failure must show in the status.
        """
        raise undefined(self, "without_block")


class SparseRefits(Refits):
    """Refits in which few pairs change a prediction, so that all pairs cost only those."""

    def changing_pairs(self, singles: Singles) -> tuple[Array, Array, Array]:
        """`(i, j, valid)`: the valid entries list, once each, all pairs that change a prediction."""
        raise undefined(self, "changing_pairs")
