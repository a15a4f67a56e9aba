"""One repeat of a simulation: draw S and u from a population, fit with and without them, and measure."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner, Refits, Singles, overrides, predict_rows
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flags
from jaxstab._core.keys import storable
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field, is_tracing, row_count, take
from jaxstab._data.checks import NOT_FINITE_DATA, UNKNOWN_LABEL
from jaxstab._data.problem import Problem, check_learner_type, open_problem, prepare
from jaxstab._engine.faults import _kinds, first_cause, loss_status
from jaxstab._engine.job import Options
from jaxstab._engine.points import predict_in_batches
from jaxstab._results.curves import beyond_rounding, loss_change, weighted_norm
from jaxstab._risk.proved import premise_flags
from jaxstab._risk.stability import measure_problem
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import cost_of
from jaxstab._runtime.precision import computing_in, to_host, working_dtype
from jaxstab._simulation.curves import row_losses

PILOT_ROWS = 4096
# The rows that are shared by all repeats have a stream of their own.
_SHARED_STREAM = np.uint32(2**32 - 1)
# Named, since under vmap some generators give streams that depend on the batch. Philox is faster on a CPU,
# but in JAX 0.10 does not compile for a mesh of several devices.
_GENERATOR = "threefry2x32"


def seed_of(key: Any) -> Array:
    """Two words from a JAX key or an integer."""
    if isinstance(key, int):
        return np.array(divmod(key % 2**64, 2**32), np.uint32)
    words = storable(key)
    if getattr(words, "shape", None) == () and words.dtype.kind in "iu":
        return jnp.stack([jnp.zeros_like(words), words]).astype(jnp.uint32)
    if getattr(words, "dtype", None) != np.uint32 or words.shape not in ((2,), (4,)):
        raise TypeError(f"key must be one JAX key, an integer or None; got {key!r}.")
    words = namespace(words).asarray(words)
    return words if len(words) == 2 else words[:2] ^ words[2:]


def anywhere(flags: Flags, rows: str, ending: str = "") -> Flags:
    """Each kind as one boolean, with `rows` in place of the rows that it would name."""
    merged = Flags()
    for kind, mask in zip(flags.kinds, flags.masks, strict=True):
        cause = kind.cause.replace("{rows}", rows).replace("{columns}", "some columns") + ending
        merged = merged.add(dataclasses.replace(kind, cause=cause), mask.any(axis=-1, keepdims=True))
    return merged


class Population(Module):
    """`draw(key, n)`, or the clean rows of a `table` drawn with replacement."""

    seed: Array
    draw: Any = None
    table: PyTree = field(static=False, default=None)

    def key(self, stream: Array | np.uint32) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl=_GENERATOR), stream)  # type: ignore[arg-type]

    def raw(self, key: Array, size: int) -> PyTree:
        if self.table is not None:
            return take(self.table, jax.random.randint(key, (size,), 0, row_count(self.table), jnp.int32))
        rows = self.draw(key, size)
        if not isinstance(rows, tuple | list) or len(rows) != 2:
            raise TypeError("draw(key, n) must return the pair (X, y), in which y may be None.")
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(rows)]
        if any(shape[:1] != (size,) for shape in shapes):
            raise ValueError(f"draw(key, n) must return n rows, but for n = {size} its shapes were {shapes}.")
        return tuple(rows)


@cached_jit.static("size")
def shared_rows(population: Population, size: int) -> PyTree:
    key = population.key(_SHARED_STREAM)
    try:
        traced = jax.make_jaxpr(lambda key: population.raw(key, size))(key).jaxpr
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "draw must be traceable by JAX. To simulate from NumPy code, generate one large table with it "
            "and pass that as (X, y)."
        ) from error
    if not any(used is traced.invars[0] for equation in traced.eqns for used in equation.invars):
        raise ValueError("draw never uses its key, so every repeat would be the same. Draw with jax.random.")
    return population.raw(key, size)


def read_population(
    learner: Learner, draw: Any, loss: Any, key: Any, n: int, rows: int, classes: Any, dtype: Any
) -> tuple[Population, Problem]:
    """The population, and a problem made of its table or of a pilot draw of at least `rows` rows."""
    check_learner_type(learner)
    if isinstance(learner, HostLearner):
        raise TypeError(
            "simulate batches its repeats inside JAX, and this learner runs outside it. "
            "Use a built-in learner, or write a js.Learner."
        )
    seed = seed_of(key)
    if not callable(draw):
        if not isinstance(draw, tuple) or len(draw) != 2:
            raise TypeError("draw must be a function draw(key, n) -> (X, y), or a table (X, y).")
        problem = open_problem(learner, *draw, loss, classes=classes, dtype=dtype, fewest=1, fitted_rows=n)
        return Population(seed, table=(problem.X, problem.y)), problem
    population = to_host(Population(seed, draw))
    with computing_in(np.float32 if dtype is None else working_dtype((), dtype)):
        X, y = to_host(shared_rows(population, max(rows, PILOT_ROWS)))
    if is_tracing() and learner.output != "value" and classes is None and learner.classes is None:
        # Labels fix shapes, so they are read now, from a draw that no tracer enters unless draw holds one.
        with jax.ensure_compile_time_eval():
            labelled = shared_rows(evolve(population, seed=seed_of(0)), PILOT_ROWS)
            classes = prepare(learner, *labelled).learner.classes
    return population, open_problem(learner, X, y, loss, classes=classes, dtype=dtype, fitted_rows=n)


# Fresh points that each repeat draws for itself, so that repeats stay independent.
PROBES = 32
# s_q feels a risk's noise only to second order, so fewer shared points serve it.
_ROWS_FOR_SPREAD = 1024
_FIT_FAULTS = _kinds("A fit")
Values = dict[str, Array]


class Scores(NamedTuple):
    predictions: Array
    losses: Array


def _computed_once(index: Array, function: Callable[[PyTree], PyTree], operand: PyTree) -> PyTree:
    """`function(operand)`, with the operand and the result held in memory. `index` must be at least 0.

    XLA:CPU drops optimization barriers before it fuses, and then repeats a long elementwise chain inside
    each of its uses. It cannot fuse across a branch whose condition it does not know.
    """
    function = jax.jit(function)

    def never(operand: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, operand))

    return jax.lax.cond(index >= 0, function, never, operand)


class Experiment(Module):
    """What all repeats share. `pool` holds fresh rows, or the whole population if `whole_pool`."""

    learner: Learner
    loss: Loss
    population: Population
    risk: Any
    premises: Any
    n: int
    dtype: str
    orders: tuple[float, ...] = field(static=True)
    pool: PyTree = field(static=False, default=None)
    whole_pool: bool = False
    closed_form: bool = False
    pairs: Any = field(static=True, default="all")

    @property
    def exact_risk(self) -> bool:
        return self.whole_pool or self.risk is not None

    def draw(self, repeats: Array) -> tuple[PyTree, Array]:
        """For each repeat: the n raw rows of S, then u, then the probes; and a key for the rest."""
        size = self.n + 1 + (0 if self.pool is None else PROBES)
        keys = jax.vmap(lambda repeat: jax.random.split(self.population.key(repeat)))(repeats)
        rows = _computed_once(repeats[0], jax.vmap(lambda key: self.population.raw(key, size)), keys[:, 0])
        return rows, keys[:, 1]

    def cleaned(self, rows: PyTree) -> tuple[PyTree, Flags]:
        """Raw rows as the learner takes them, and what is wrong with them."""
        if self.population.table is not None:
            return rows, Flags()
        problem = prepare(self.learner, *rows, dtype=self.dtype, fewest=1)
        others = tuple(k for k in problem.flags.kinds if k not in (NOT_FINITE_DATA, UNKNOWN_LABEL))
        return (problem.X, problem.y), anywhere(problem.flags.without(others), "a drawn row")

    def score(self, model: PyTree, rows: PyTree, batch: int | None = sys.maxsize) -> Scores:
        predictions = predict_in_batches(self.learner, model, rows[0], batch)
        return Scores(predictions, row_losses(self.loss, predictions, rows[1]))


def _fits(experiment: Experiment, rows: PyTree, key: Array) -> tuple[list[PyTree], Array, Numeric]:
    """Models, their status, and i. They are of S, S with u for row i, and with a pool S∖i and S∖{i, j}."""
    count = 2 if experiment.pool is None else 4
    learner, n = experiment.learner, experiment.n
    rows = take(rows, slice(n + 1))
    if learner.symmetric and learner.has_fit_weighted:
        weights = np.ones((4, n + 1), experiment.dtype)
        weights[0, n] = weights[1, 0] = weights[2, [0, n]] = weights[3, [0, 1, n]] = 0
        stacked = jax.vmap(lambda weights: learner.fit_weighted(rows[0], rows[1], weights))(weights[:count])
        status = jnp.max(jax.vmap(learner.fit_status)(stacked))
        return [take(stacked, k) for k in range(count)], status, np.int32(0)
    xp: Any = np if learner.symmetric else jnp
    i, j = (0, 0) if learner.symmetric else jax.random.randint(key, (2,), 0, np.array([n, n - 1]))
    sample = xp.arange(n)
    replaced = xp.stack([sample, xp.where(sample == i, n, sample)])
    stacked = jax.vmap(lambda kept: learner.fit(*take(rows, kept)))(jnp.asarray(replaced))
    models = [take(stacked, 0), take(stacked, 1)]
    status = jnp.max(jax.vmap(learner.fit_status)(stacked))
    for removed in (i, j)[: count - 2]:
        sample = xp.where(xp.arange(len(sample) - 1) < removed, sample[:-1], sample[1:])
        models.append(learner.fit(*take(rows, sample)))
        status |= learner.fit_status(models[-1])
    return models, status, i


def _by_closed_form(experiment: Experiment, rows: PyTree) -> tuple[list[Scores], Array, Flags]:
    """f_S and its replacement are the fits without the last and the first of n + 1 rows."""
    refits = experiment.learner.refits(*rows)
    everyone = jnp.arange(experiment.n + 1, dtype=jnp.int32)
    singles = Singles(*refits.without_one(everyone))
    removed = jnp.array([experiment.n, 0], jnp.int32)
    predictions = refits.predict_without(singles, removed, everyone)
    scores = [Scores(each, row_losses(experiment.loss, each, rows[1])) for each in predictions]
    status = jnp.max(jnp.broadcast_to(singles.status, everyone.shape)[removed])
    return scores, status, refits.preparation_flags()


def closed_form_is_cheaper(experiment: Experiment, rows: PyTree) -> bool:
    """Whether a fast path's n + 1 leave-one-out fits cost less than two real ones."""
    learner = experiment.learner
    if not (learner.symmetric and overrides(jax.eval_shape(learner.refits, *rows), Refits.predict_without)):
        return False
    real = cost_of(lambda X, y: predict_rows(learner, learner.fit(X, y), X), *rows)
    return cost_of(_by_closed_form, experiment, rows).flops < 2 * real.flops


def _on_fresh_points(
    experiment: Experiment, models: list[PyTree], rows: PyTree, own: Scores
) -> tuple[Values, list[Array]]:
    """Risks on the pool and norms over the probes; and the losses seen. `own` is f_S's on `rows`."""
    original, replaced = (experiment.score(model, experiment.pool, None) for model in models[:2])
    change = loss_change(replaced, original, own)
    if experiment.risk is not None:
        losses: Array = jnp.array([experiment.risk(model) for model in models[:3]], change.dtype)
        if losses.size != 3:
            raise ValueError(f"risk(model) must return one number; it returned shape {losses.shape[1:]}.")
        risk, other, smaller_risk = losses.ravel()
        moved = beyond_rounding(other - risk, jnp.abs(risk))
    else:
        pool = take(experiment.pool, slice(None if experiment.whole_pool else _ROWS_FOR_SPREAD))
        losses = experiment.score(models[2], pool, None).losses
        risk, smaller_risk = jnp.mean(original.losses), jnp.mean(losses)
        moved = beyond_rounding(jnp.mean(change), jnp.mean(jnp.abs(change)))

    def noise(terms: Array) -> Array:
        return jnp.zeros_like(risk) if experiment.exact_risk else jnp.var(terms, ddof=1) / len(terms)

    def norms(values: Array) -> Array:
        return weighted_norm(jnp.abs(values), 1 / PROBES, orders)

    orders = np.asarray(experiment.orders, experiment.dtype)
    probes = slice(-PROBES, None)
    less_one, less_two = (experiment.score(model, take(rows, probes)).losses for model in models[2:])
    # A loss less the mean of the others has, by Jensen, no smaller a norm than the loss less its risk.
    ceiling = norms(less_one - jnp.mean(less_one)) * (PROBES / (PROBES - 1))
    unbiased = ceiling * math.sqrt((PROBES - 1) / PROBES)
    spread = jnp.where(orders == 2, unbiased, norms(less_one - smaller_risk))
    return {
        "risk": risk,
        "risk_variance": noise(original.losses),
        "weak_error": moved,
        "weak_error_variance": noise(change),
        "weak_hypothesis": jnp.max(jnp.abs(change)),
        "beta": norms(own.losses[probes] - less_one),
        "beta_before": norms(less_one - less_two),
        "spread": spread,
        "spread_ceiling": spread if experiment.exact_risk else jnp.where(orders == 2, unbiased, ceiling),
    }, [original.losses, replaced.losses, losses, less_one, less_two]


def _outcome(values: Values, flags: Flags) -> tuple[Values, Flags]:
    """A failed repeat stays in the results, as NaN. Masks become counts, which a job can add."""
    flags = anywhere(flags.failures(), "some rows", " (in {rows})")
    values = {name: jnp.where(flags.ok, value, jnp.nan) for name, value in values.items()}
    return values, jax.tree.map(lambda mask: jnp.asarray(mask[0], jnp.int32), flags)


def _one_repeat(experiment: Experiment, rows: PyTree, key: Array) -> tuple[Values, Flags]:
    learner, loss, n = experiment.learner, experiment.loss, experiment.n
    rows, flags = experiment.cleaned(rows)
    flags |= learner.input_flags(*take(rows, slice(n + 1)))
    if experiment.premises is not None:
        flags |= premise_flags(learner, experiment.premises, *rows)
    i: Numeric = 0
    if experiment.closed_form:
        (original, replaced), status, prepared = _by_closed_form(experiment, rows)
        flags |= prepared
    else:
        models, status, i = _fits(experiment, rows, key)
        original, replaced = (experiment.score(model, rows) for model in models[:2])
    values: Values = {}
    seen: list[Array] = []
    if experiment.pool is not None:
        values, seen = _on_fresh_points(experiment, models, rows, original)
    change = loss_change(replaced, original, original)
    shared = jnp.where(jnp.arange(n, dtype=jnp.result_type(i)) == i, 0, change[:n]) / (n - 1)
    values |= {
        "cv": jnp.abs(change[n]),
        "overlap": beyond_rounding(jnp.sum(shared), jnp.sum(jnp.abs(shared))),
        "weak_hypothesis": jnp.maximum(jnp.max(jnp.abs(change)), values.get("weak_hypothesis", 0)),
        "training_error": jnp.mean(original.losses[:n]),
    }
    for losses in (original.losses, replaced.losses, *seen):
        status |= jnp.max(loss_status(losses, loss, check_range=loss.range is not None))
    return _outcome(values, flags | Flags(_FIT_FAULTS, first_cause(jnp.asarray(status, jnp.int32)[None])))


@cached_jit
def replacements(experiment: Experiment, repeats: Array) -> tuple[Values, Flags]:
    return jax.vmap(functools.partial(_one_repeat, experiment))(*experiment.draw(repeats))


@cached_jit
def deletions(experiment: Experiment, repeats: Array) -> tuple[Values, Flags]:
    """The deleted estimate and V_DEL, on the samples S of `replacements`."""

    def one(rows: PyTree) -> tuple[Values, Flags]:
        X, y = experiment.cleaned(take(rows, slice(experiment.n)))[0]
        problem = Problem(experiment.learner, experiment.loss, X, y, np.dtype(experiment.dtype), Flags())
        measured = measure_problem(problem, 2, experiment.pairs, None, Options(), reported=False)
        return _outcome({"estimate": measured.estimate, "v_del": measured.v_del}, measured._flags)

    samples = experiment.draw(repeats)[0]
    return jax.lax.map(one, samples) if len(repeats) == 1 else jax.vmap(one)(samples)
