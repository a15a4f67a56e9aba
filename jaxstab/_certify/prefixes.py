"""Fits to the first rows of a shuffled sample, none of which can see a later row, and their losses."""

import collections
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._certify.limits import Plan
from jaxstab._contracts.inputs import Metadata, RowNumbers, with_offset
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
from jaxstab._core.pytree import Array, Module, PyTree, evolve, is_concrete, is_tracing, not_none, take
from jaxstab._data.checks import LONE_CLASS, per_group
from jaxstab._data.groups import Grouping
from jaxstab._data.problem import Problem, unlisted_columns
from jaxstab._data.tables import layout_before, recoded
from jaxstab._engine.faults import certified_flags, loss_status
from jaxstab._engine.plans import shuffled
from jaxstab._engine.points import predict_in_batches
from jaxstab._new_rows.fit import Fitted
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import HostData, to_host
from jaxstab.losses import Loss

EARLY_FIT_FAILED = Kind(
    "early-fit",
    "A fit to fewer rows than the certified one failed. The interval holds, but may be wider for it",
    'Such a fit may lack a class or need a larger penalty; method="holdout" makes none.',
    fails=False,
)
LATE_CLASS = Kind(
    "late-class",
    "The first model's rows lack a class, and no model may learn of one from later rows",
    "List every label in classes=.",
)


class Order(NamedTuple):
    """The shuffled `rows`, and the rising numbers of their `groups`, which stay whole."""

    rows: Array
    groups: np.ndarray | None

    @staticmethod
    def of(problem: Problem, key: Any) -> "Order":
        units = to_host(shuffled(key, problem.units))
        if problem.grouping is None:
            return Order(units, None)
        if not is_concrete(units):
            raise ValueError("With groups the key fixes shapes, so inside jit or vmap it must be an integer.")
        groups = np.argsort(units).astype(np.int32)[problem.grouping.codes]
        return Order(np.argsort(groups, kind="stable").astype(np.int32), np.sort(groups))

    def first(self, units: int) -> Array:
        """The rows of the first so many rows or groups."""
        return self.rows[: units if self.groups is None else np.searchsorted(self.groups, units)]

    def grouping(self, start: int, end: int | None = None) -> Grouping | None:
        return None if self.groups is None else Grouping.of(self.groups[start:end] - self.groups[start])

    def pick(self, data: PyTree, start: int = 0) -> PyTree:
        """The shuffled rows from `start` on. Unlike indexing, it takes traced rows from NumPy arrays."""
        return jax.tree.map(lambda leaf: namespace(leaf, self.rows).take(leaf, self.rows[start:], 0), data)


def late_class_flags(problem: Problem, first_rows: Array) -> Flags:
    """Classes read from all of y are fair only if the first model's rows would have given the same."""
    if not problem.may_lack_class:
        return Flags()
    classes = problem.learner.classes
    labels = namespace(first_rows).asarray(problem.y)[first_rows]
    lacking = ~(labels[:, None] == np.arange(len(classes))[None]).any(axis=0)
    if is_concrete(lacking) and lacking.any():
        raise ValueError(
            f"The first model is fitted on {len(first_rows):,} rows, which lack the class "
            f"{classes[np.argmax(lacking)]!r}, and it may not learn of a class from later rows. "
            + LATE_CLASS.remedy
        )
    return Flags().add(LATE_CLASS, lacking.any())


class Scores(NamedTuple):
    """A model's losses in [0, 1], one for each row or group; its status; and what the bridge reads of it."""

    losses: Array
    status: Array
    linear: Any


class _Scorer(Module):
    """Scores models on the rows that have the targets `y`. `box` and its `probes` are the bridge's."""

    loss: Loss
    y: PyTree
    grouping: Grouping | None
    dtype: str
    box: Any
    probes: PyTree

    def __call__(self, learner: Learner, model: PyTree, X: PyTree, predict: Callable[..., Array]) -> Scores:
        outputs = predict(learner, model, X).astype(self.dtype)
        require_class_scores(learner, outputs.shape[1:])
        linear = self.box and self.box.read(outputs, predict(learner, model, self.probes))
        losses, status = _losses(self.loss, outputs, self.y, self.grouping)
        return Scores(losses, status | learner.fit_status(model), linear)


@cached_jit
def _losses(loss: Loss, outputs: Array, y: PyTree, grouping: Grouping | None) -> tuple[Array, Array]:
    """A row without a finite loss counts as the worst, so that a poor early model only costs width."""
    low, high = loss.limits
    losses = jax.vmap(loss)(outputs, y).astype(outputs.dtype)
    finite = all_finite(outputs, 1) & jnp.isfinite(losses)
    outside = finite & (loss_status(losses, loss) != 0)
    status = jnp.where(finite.all(), 0, NOT_FINITE) | jnp.where(outside.any(), OUT_OF_RANGE, 0)
    scaled = jnp.where(finite, (losses - low) / (high - low), 1)
    # Unlike `clip`, this keeps the whole gradient of a loss at the end of its range.
    scaled = jnp.where(scaled < 0, 0, jnp.where(scaled > 1, 1, scaled))
    return scaled if grouping is None else grouping.mean(scaled), status.astype(jnp.int32)


def _host_fits(
    problem: Problem, order: Order, ends: list[int], start: int, scorer: _Scorer, kept: int
) -> Iterator:
    """In rising order and on copies, so that a learner with state, or one that writes, leaks nothing.

    A fit that raises has no scores, unless it is one of the last `kept`, which must succeed.
    """
    learner = problem.learner.for_loss(problem.loss)  # type: ignore[attr-defined]
    for end in ends:
        rows = np.asarray(order.rows[:end])
        train, test = learner.split_table(problem.X.table, rows, order.rows[start:])
        metadata = rows_of(learner, problem.metadata, rows)
        try:
            model = fit_rows(learner, HostData(train), take(problem.y, rows), metadata)
        except Exception as error:
            if end in ends[-kept:]:
                raise
            message = f"The fit to the first {end:,} rows raised {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            yield problem.learner, None, None
            continue
        predict = functools.partial(_host_outputs, end)
        yield problem.learner, model, scorer(learner, model, HostData(test), predict)


def _host_outputs(end: int, learner: Any, model: PyTree, X: HostData) -> Array:
    try:
        return predict_rows(learner, model, HostData(learner.take_rows(X.table, np.arange(X.shape[0]))))
    except Exception as error:
        # Passing over this would let one later row decide the losses on all the others.
        error.add_note(
            f"This model was fitted on {end:,} rows, and must predict on any other row. "
            'An encoder of categories needs handle_unknown="ignore", or its categories listed.'
        )
        raise


@cached_jit
def _score(scorer: _Scorer, learner: Learner, model: PyTree, X: PyTree) -> Scores:
    """Apart from the fit, so that all models of one shape share a program."""
    return scorer(learner, model, X, predict_in_batches)


def _fit(learner: Learner, data: tuple, metadata: Metadata, end: int) -> PyTree:
    X, y = take(data, slice(end))
    return fit_rows(learner, X, y, metadata)


@functools.cache
def _fitter(place: int) -> cached_jit:
    """Each of a plan's fits keeps its own programs, or a repeated call would find them dropped."""
    return cached_jit(_fit, static_argnames=("end",))


@cached_jit.static("size")
def _by_weights(scorer: _Scorer, learner: Learner, data: tuple, test: PyTree, size: int, end: Array) -> tuple:
    """The model and its scores, by one program for every `end` up to `size`."""
    # Later rows become copies of the first, so that none can leak past a weight of 0 or stay in a model.
    seen = jnp.arange(size, dtype=end.dtype) < end
    X, y = jax.tree.map(lambda leaf: jnp.where(expand_to(seen, leaf), leaf[:size], leaf[:1]), data)
    model = learner.fit_weighted(X, y, seen.astype(float_dtype(X, learner)))
    return model, _score(scorer, learner, model, test)


def _jax_fits(problem: Problem, order: Order, ends: list[int], start: int, scorer: _Scorer) -> Iterator:
    """Each fit knows only the categories, groups and offsets of its own rows."""
    X = scorer.box.table if scorer.box else order.pick(problem.X)
    y, offset = order.pick((problem.y, problem.metadata.get("offset")))
    unlisted = unlisted_columns(problem)
    scorer = jax.device_put(scorer)

    def metadata_before(end: int) -> Metadata:
        known = {"rows": RowNumbers.of_all(end), "offset": take(offset, slice(end))}
        if "groups" in problem.metadata:
            known["groups"] = not_none(order.grouping(0, end)).row_groups
        return {name: known[name] for name in problem.metadata}

    def layout_at(end: int) -> Any:
        return problem.learner._layout if unlisted is None else layout_before(X, end, unlisted)

    def run(stage: cached_jit, *operands: PyTree) -> PyTree:
        return stage.program(operands, runs=len(ends), options=problem.learner.compiler_options)(*operands)

    for layout, group in itertools.groupby(ends, layout_at):
        own = list(group)
        learner = evolve(problem.learner, _layout=layout)
        table = recoded(X, layout)
        test = with_offset(table, {} if offset is None else {"offset": offset})
        data, test = jax.device_put(((table, y), take(test, slice(start, None)) if start else test))
        fit = functools.partial(run, _by_weights, scorer, learner, data, test, own[-1])
        if len(own) == 1 or problem.metadata or not learner.has_fit_weighted:
            for end in own:
                model = run(_fitter(ends.index(end)), learner, data, metadata_before(end), end)
                yield learner, model, run(_score, scorer, learner, model, test)
        elif is_tracing():
            stacked = jax.lax.map(jax.checkpoint(fit, prevent_cse=False), np.array(own, np.int32))
            yield from ((learner, *take(stacked, k)) for k in range(len(own)))
        else:
            yield from ((learner, *fit(np.int32(end))) for end in own)


class Evidence(NamedTuple):
    """The `scores` of all fits, which end at the last row or group, and the covered `models`."""

    scores: list[Scores]
    models: tuple[Fitted, ...]
    flags: Flags
    distances: Any = None


@cached_jit
def _input_flags(learner: Learner, X: PyTree, y: PyTree) -> Flags:
    return learner.input_flags(X, y)


def gather(problem: Problem, order: Order, plan: Plan, progress: bool | None, box: Any = None) -> Evidence:
    """The plan's fits, scored on the rows after the first fit's; or with the bridge's `box`, on all."""
    ends = [len(order.first(size)) for size in plan.sizes]
    start = 0 if box else ends[0]
    targets = order.pick(problem.y, start)
    probes = box and box.probes(problem.X)
    scorer = _Scorer(not_none(problem.loss), targets, order.grouping(start), problem.dtype.name, box, probes)
    if isinstance(problem.learner, HostLearner):
        fits = _host_fits(problem, order, ends, start, scorer, plan.covered)
    else:
        fits = _jax_fits(problem, order, ends, start, scorer)
    kept: collections.deque = collections.deque(maxlen=plan.covered)
    scores: list = []
    with current_call().progress.job(None, len(ends), False if is_tracing() else progress) as advance:
        for learner, model, own in fits:
            # Waiting only for the fit before this one never leaves a card idle.
            jax.block_until_ready(scores[-1:])
            advance(1)
            kept.append((learner, model))
            scores.append(own)
    raised = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), scores[-1])
    scores = [own or raised._replace(status=np.int32(NOT_CONVERGED | NOT_FINITE)) for own in scores]

    # Only the covered fits must be good: the proofs hold whatever the others predict.
    status = to_host([own.status for own in scores])
    covered = functools.reduce(operator.or_, status[-plan.covered :])
    early = functools.reduce(operator.or_, status[: -plan.covered], np.int32(0))
    # A stated range must hold for every model, though, and the bridge needs every model's weights.
    fatal = covered | (early & (OUT_OF_RANGE | (NOT_FINITE if box else 0)))
    inputs = _input_flags(problem.learner, problem.X, problem.y)
    if problem.grouping is not None:
        inputs = per_group(to_host(inputs), problem.grouping)
    faults = problem.flags.failures() | inputs | problem.learner.status_flags(covered)
    flags = problem.flags.without((LONE_CLASS,)) | faults | certified_flags(fatal)
    faults |= certified_flags(covered & ~np.int32(OUT_OF_RANGE))
    shared: Any = (problem.dtype.name, *problem.schema)
    models = tuple(Fitted(*fit, *shared, _offset_shape=problem.offset_shape, _flags=faults) for fit in kept)
    return Evidence(scores, models, flags.add(EARLY_FIT_FAILED, (early != 0) & (fatal == 0)))
