"""Learners that stand for another: one in a field, or one outside JAX."""

import functools
import operator
import time
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import Metadata, Points, Predicted, RowSets, split_offset, with_offset
from jaxstab._contracts.learner import (
    NOT_CONVERGED,
    Learner,
    Refits,
    Singles,
    Work,
    fit_rows,
    float_dtype,
    overrides,
    predict_rows,
)
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, row_count, take
from jaxstab._runtime.call import current_call
from jaxstab._runtime.precision import HostData


def _forwarded(name: str) -> Any:
    return property(operator.attrgetter(f"learner.{name}"), doc="The inner learner's.")


class Wrapper(Learner):
    """A learner around the one in its field `learner`, to which it forwards the whole contract.

    A subclass annotates that field and overrides what it changes. The inner fast path is never forwarded,
    since it describes the inner fit, and neither is `fit_weighted` once `fit` is overridden. A new `fit`
    takes `**metadata`, and hands it on by `super().fit`; so does a new `predict`, for an offset.
    """

    if TYPE_CHECKING:  # each subclass places it among its own fields
        learner: Learner

    output = _forwarded("output")
    takes_survival = _forwarded("takes_survival")
    fit_metadata = _forwarded("fit_metadata")
    bad_fit = _forwarded("bad_fit")
    intake = _forwarded("intake")
    compiler_options = _forwarded("compiler_options")
    training_steps = _forwarded("training_steps")

    def __post_init__(self) -> None:
        if self.classes is None:
            object.__setattr__(self, "classes", self.learner.classes)

    @property
    def inner(self) -> Learner:
        """`learner`, knowing the classes of the full data."""
        return evolve(self.learner, classes=self.classes)

    def for_labels(self) -> Learner:
        return evolve(self, learner=self.learner.for_labels())

    def inner_fit(self, model: PyTree) -> tuple[Learner, PyTree]:
        """The inner learner and its model, within what this `fit` returned."""
        return self.inner, model

    def inner_inputs(self, X: PyTree, y: PyTree) -> PyTree:
        """The X that the inner learner is fitted to."""
        return X

    @property
    def may_predict_pytrees(self) -> bool:
        return super().may_predict_pytrees or self.learner.may_predict_pytrees

    @property
    def has_fit_weighted(self) -> bool:
        return super().has_fit_weighted and self.learner.has_fit_weighted

    def fit(self, X: PyTree, y: PyTree, **metadata: Any) -> PyTree:
        return fit_rows(self.inner, X, y, metadata)

    def fit_weighted(self, X: PyTree, y: PyTree, weights: Array) -> PyTree:
        return self.inner.fit_weighted(X, y, weights)

    def predict(self, model: PyTree, x: PyTree, **metadata: Any) -> PyTree:
        learner, model = self.inner_fit(model)
        return learner.predict(model, x, **metadata)

    def converged(self, model: PyTree) -> Array:
        return self._inner_status(model) == 0

    def fit_status(self, model: PyTree) -> Array:
        own = super().fit_status(model)
        cause = self._inner_status(model)
        return namespace(own, cause).where((own == NOT_CONVERGED) & (cause != 0), cause, own)

    def status_flags(self, status: Array) -> Flags:
        return self.inner.status_flags(status)

    def stopped_at(self, steps: tuple[int, ...], index: Array) -> Learner:
        return evolve(self, learner=self.learner.stopped_at(steps, index))

    def require_targets(self, y: PyTree) -> None:
        self.inner.require_targets(y)

    def input_flags(self, X: PyTree, y: PyTree) -> Flags:
        return self.inner.input_flags(self.inner_inputs(X, y), y)

    def _inner_status(self, model: PyTree) -> Array:
        learner, model = self.inner_fit(model)
        return learner.fit_status(model)


# So costly that pairs="auto" takes its smallest sample.
HOST_FLOPS = 1e12
_TILE = 256


class HostLearner(Learner):
    """A learner in plain Python, which is never traced: it offers no jit, vmap or gradients.

    `fit(table, y)` and `predict(model, table)` get rows of X in the form that the user passed, so they may
    hold text or gaps, and `predict` answers for all of them at once. A refit that raises is flagged.

    `fit_metadata` may name "groups", an array of the user's labels, and "targets", the rows of y as passed.
    "weights" and "offset" are NumPy arrays.
    """

    # What the user is told if the fit to all rows is bad. Its remedy is added for a bad refit too.
    bad_fit: ClassVar[Kind] = Kind(
        "not-converged", "The fit to all rows did not converge, or failed", "Look at it with js.fit."
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # These refits are real, so unlike a fast path they survive a new `fit`.
        if cls.refits is Learner.refits:
            cls.refits = HostLearner.refits  # type: ignore[method-assign]

    @property
    def fits_inside(self) -> int:
        """Optional: how many fits one `fit` makes, as a search does. `folds="auto"` counts them."""
        return 1

    def read_table(self, X: Any) -> Any:
        """The user's X in the form that the other methods want."""
        return X

    def take_rows(self, table: Any, rows: np.ndarray) -> Any:
        """The rows at these positions, of an array, a list or a frame."""
        if isinstance(table, list):
            return [table[row] for row in rows]
        table = nw.from_native(table, pass_through=True, allow_series=True)
        return nw.to_native(table[rows], pass_through=True)

    def split_table(self, table: Any, kept: np.ndarray, at: np.ndarray) -> tuple[Any, Any]:
        """What `fit` gets for the rows `kept`, and what `predict` then gets for the rows `at`."""
        return self.take_rows(table, kept), self.take_rows(table, at)

    def new_table(self, points: Any, kept: np.ndarray, n: int) -> Any:
        """What `predict` gets for new `points` after a fit to the rows `kept` of n, like `split_table`."""
        if overrides(self, HostLearner.split_table) and not overrides(self, HostLearner.new_table):
            raise TypeError(
                f"{self.printed_name} defines split_table, so to predict at new points it must define "
                "new_table(points, kept, n) too."
            )
        return self.take_rows(points, np.arange(HostData(points).shape[0]))

    def fit_status(self, model: PyTree) -> Array:
        return np.int32(not np.all(self.converged(model)))  # type: ignore[return-value]

    def predict_codes(self, model: PyTree, table: Any) -> np.ndarray | None:
        """Optional: each row's class as 0..K−1, where that need not be the class of the top score."""
        return None

    def for_loss(self, loss: Loss | None) -> "HostLearner":
        """Optional: the learner whose outputs this loss is to score."""
        return self

    def for_targets(self, y: Any) -> "HostLearner":
        """Optional: the learner for a y of this form, as the user passed it."""
        return self

    def map_refits(self, refit: Callable[[list], list], tasks: list, pass_seconds: float) -> Iterable:
        """The results of `refit(tasks)` as they come. Their whole pass takes about `pass_seconds`."""
        return (result for task in tasks for result in refit([task]))

    def refits(self, X: HostData, y: PyTree, **metadata: Any) -> Refits:
        refits = _HostRefits(self, X, jax.tree.map(np.asarray, y), _metadata=metadata)
        rows = np.arange(refits.n)
        started = time.perf_counter()
        # On copies, as for every refit: a fit that works in place would change the rows for all the others.
        model, inputs = refits.fit(rows, rows)
        seconds = time.perf_counter() - started
        outputs = predict_rows(self, model, inputs).astype(float_dtype(y))
        return evolve(refits, outputs=outputs, status=self.fit_status(model), fit_seconds=seconds)


def rows_of(learner: HostLearner, metadata: Metadata, rows: np.ndarray) -> Metadata:
    return {name: HostData(learner.take_rows(value.table, rows)) for name, value in metadata.items()}


class _HostRefits(Refits):
    """Real refits, at concrete indices. The fields describe the fit to all rows."""

    learner: HostLearner
    outputs: Any = None
    status: Any = None
    fit_seconds: float = 0.0

    def fit(self, kept: np.ndarray, at: np.ndarray) -> tuple[PyTree, PyTree]:
        """The model of the rows `kept`, and its inputs for the rows `at`."""
        learner = self.learner
        train, test = map(HostData, learner.split_table(self.X.table, kept, at))
        model = fit_rows(learner, train, take(self.y, kept), rows_of(learner, self._metadata, kept))
        return model, with_offset(test, rows_of(learner, self._metadata, at))

    def _at_points(self, model: PyTree, points: Any, kept: np.ndarray) -> Array:
        rows, metadata = split_offset(points)
        table = HostData(self.learner.new_table(rows.table, kept, self.n))
        return predict_rows(self.learner, model, with_offset(table, metadata))

    def _try_refit(self, points: Any, removed: np.ndarray, at: np.ndarray) -> tuple[Any, Any]:
        """The outputs on the rows `at` and then at `points`, or the error; and the status."""
        kept = np.delete(np.arange(self.n), removed[removed < self.n])
        try:
            with warnings.catch_warnings(record=True):  # the fit to all rows has shown them once
                model, inputs = self.fit(kept, at)
            outputs = predict_rows(self.learner, model, inputs)
            if points is not None:
                outputs = np.concatenate([outputs, self._at_points(model, points, kept)])
            return outputs, self.learner.fit_status(model)
        except Exception as error:
            return f"{type(error).__name__}: {error}", NOT_CONVERGED

    def _refit_each(self, points: Any, tasks: list) -> list:
        return [self._try_refit(points, *task) for task in tasks]

    def _run(self, removed: np.ndarray, at: np.ndarray, points: Any = None) -> tuple[Array, Array]:
        """Row t of `removed` (padded with n) is left out to predict on row t of `at`, then at `points`."""
        # Tiles are padded with repeats.
        distinct, position = np.unique(np.hstack([removed, at]), axis=0, return_inverse=True)
        tasks = [np.split(task, [removed.shape[1]]) for task in distinct]
        refit = functools.partial(self._refit_each, points)
        pass_seconds = self.fit_seconds * max(len(tasks), self.n // removed.shape[1])
        count = at.shape[1] + (0 if points is None else row_count(points))
        outputs = np.full((len(tasks), count, *self.outputs.shape[1:]), np.nan, self.outputs.dtype)
        statuses = np.zeros(len(tasks), np.int32)
        errors = []
        for t, (result, status) in enumerate(self.learner.map_refits(refit, tasks, pass_seconds)):
            statuses[t] = status
            if isinstance(result, str):
                errors.append(result)
            else:
                outputs[t] = result.reshape(outputs.shape[1:])
            current_call().progress.count_fit(HOST_FLOPS)
        if errors:
            message = f"A refit raised {errors[0]} (in {self.learner.printed_name})"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return take((outputs, statuses), position.ravel())

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        rows = np.asarray(removed.rows)
        own = np.where(rows < self.n, rows, rows.min(axis=1, keepdims=True))
        outputs, status = self._run(rows, own, None if at is None else at.rows)
        held_out, after = np.split(outputs, [removed.width], axis=1)
        return Predicted(held_out, status, None if at is None else after)

    def read_points(self, X: Any, sizes: tuple[int, ...]) -> Points:
        # Not by `_try_refit`, so that a fault in the points is raised.
        rows = np.arange(self.n)
        with warnings.catch_warnings(record=True):  # the preparation has shown them once
            model, _ = self.fit(rows, rows[:1])
        outputs = self._at_points(model, X, rows).astype(self.outputs.dtype)
        # With something shared, no cost is read from a trace.
        return Points(X, outputs, self.learner.fit_status(model), shared=())

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        return self._run(np.asarray(i)[:, None], np.tile(np.asarray(rows), (len(i), 1)))[0]

    def fitted(self) -> Array:
        return self.outputs

    def refit_cost(self, width: int) -> Work:
        return Work(_TILE, _TILE, HOST_FLOPS)

    def preparation_flags(self) -> Flags:
        return Flags().add(self.learner.bad_fit, bool(self.status != 0))
