"""One repeat of a simulation: draw S and u from a population, fit with and without them, and measure."""

import dataclasses
import functools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner, Refits, Singles, overrides, predict_rows
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import (
    Array,
    Module,
    Numeric,
    PyTree,
    evolve,
    field,
    is_concrete,
    is_tracing,
    row_count,
    take,
)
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
from jaxstab._simulation.curves import computed_once, row_losses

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
    is_key = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if is_key and key.shape == ():
        key = jax.random.key_data(key)
    elif not is_key and getattr(key, "shape", None) == () and key.dtype.kind in "iu":
        return jnp.stack([jnp.zeros_like(key), key]).astype(jnp.uint32)
    elif getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (4,)):
        raise TypeError(f"key must be one JAX key, an integer or None; got {key!r}.")
    words = np.asarray(key) if is_concrete(key) else key
    return words if len(words) == 2 else words[:2] ^ words[2:]


def anywhere(flags: Flags, rows: str) -> Flags:
    """Each kind as one boolean, with `rows` in place of the rows that it would name."""
    merged = Flags()
    for kind, mask in zip(flags.kinds, flags.masks, strict=True):
        cause = kind.cause.replace("{rows}", rows).replace("{columns}", "some columns")
        unnamed = dataclasses.replace(kind, cause=cause)
        merged = merged.add(unnamed, mask.any(axis=-1, keepdims=True))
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

    def cleaned(self, learner: Learner, rows: PyTree, dtype: Any) -> tuple[PyTree, Flags]:
        """Raw rows as the learner takes them, and what is wrong with them."""
        if self.table is not None:
            return rows, Flags()
        problem = prepare(learner, *rows, dtype=dtype, fewest=1)
        others = tuple(k for k in problem.flags.kinds if k not in (NOT_FINITE_DATA, UNKNOWN_LABEL))
        return (problem.X, problem.y), anywhere(problem.flags.without(others), "a drawn row")


@functools.partial(cached_jit, static_argnames=("size",))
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
        pilot = to_host(shared_rows(population, max(rows, PILOT_ROWS)))
    if is_tracing() and learner.output != "value" and classes is None and learner.classes is None:
        # Labels fix shapes, so they are read now, from a draw that no tracer enters unless draw holds one.
        with jax.ensure_compile_time_eval():
            labelled = shared_rows(evolve(population, seed=seed_of(0)), PILOT_ROWS)
            classes = prepare(learner, labelled[0], labelled[1]).learner.classes
    return population, open_problem(
        learner, pilot[0], pilot[1], loss, classes=classes, dtype=dtype, fitted_rows=n
    )


# Fresh points that each repeat draws for itself, so that repeats stay independent.
PROBES = 32
# s_q feels a risk's noise only to second order, so fewer shared points serve it.
_ROWS_FOR_SPREAD = 1024
_FIT_FAULTS = _kinds("A fit in {rows}")


class Experiment(Module):
    """What all repeats share. `pool` holds fresh rows, or the whole population if `whole_pool`."""

    learner: Learner
    loss: Loss
    population: Population
    pool: PyTree = field(static=False)
    risk: Any
    n: int
    dtype: str
    orders: tuple[float, ...] = field(static=True)
    whole_pool: bool = False
    pool_chunk: int = 0
    closed_form: bool = False
    pairs: Any = field(static=True, default="all")
    premises: Any = None

    @property
    def exact_risk(self) -> bool:
        return self.whole_pool or self.risk is not None

    def draw(self, repeats: Array) -> tuple[PyTree, Array]:
        """For each repeat: the n raw rows of S, then u, then the probes; and a key for the rest."""
        size = self.n + 1 + PROBES * (self.pool is not None)
        keys = jax.vmap(lambda repeat: jax.random.split(self.population.key(repeat)))(repeats)
        rows = computed_once(repeats[0], jax.vmap(lambda key: self.population.raw(key, size)), keys[:, 0])
        return rows, keys[:, 1]


class Scores(NamedTuple):
    predictions: Array
    losses: Array


def score(learner: Learner, loss: Loss, model: PyTree, rows: PyTree, batch: int = sys.maxsize) -> Scores:
    predictions = predict_in_batches(learner, model, rows[0], batch)
    return Scores(predictions, row_losses(loss, predictions, rows[1]))


def _status(loss: Loss, *losses: Array) -> Array:
    # The sum shows a NaN, which the extremes may drop.
    status = jnp.int32(0)
    for values in losses:
        status |= loss_status(jnp.sum(values), loss, check_range=False)
        if loss.range is not None:
            status |= jnp.max(loss_status(jnp.stack([values.min(), values.max()]), loss))
    return status


def _fits(
    experiment: Experiment, rows: PyTree, key: Array, count: int
) -> tuple[list[PyTree], Array, Numeric]:
    """Models of S, S with u for row i, S without i, and S without i and j; their status; and i."""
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
    models, status = [take(stacked, 0), take(stacked, 1)], jnp.max(jax.vmap(learner.fit_status)(stacked))
    for removed in (i, j)[: count - 2]:
        sample = xp.where(xp.arange(len(sample) - 1) < removed, sample[:-1], sample[1:])
        models.append(learner.fit(*take(rows, sample)))
        status |= learner.fit_status(models[-1])
    return models, status, i


def _replacement(original: Scores, replaced: Scores, i: Numeric, n: int) -> dict[str, Array]:
    """The changes that need only S and u, which are the first n + 1 rows scored."""
    change = loss_change(replaced, original, original)
    shared = jnp.where(jnp.arange(n, dtype=jnp.result_type(i)) == i, 0, change[:n]) / (n - 1)
    return {
        "cv": jnp.abs(change[n]),
        "overlap": beyond_rounding(jnp.sum(shared), jnp.sum(jnp.abs(shared))),
        "weak_hypothesis": jnp.max(jnp.abs(change)),
        "training_error": jnp.mean(original.losses[:n]),
    }


def _by_closed_form(experiment: Experiment, rows: PyTree) -> tuple[list[Scores], Array, Flags]:
    """f_S and its replacement are the fits without the last and the first of n + 1 rows."""
    refits, everyone = experiment.learner.refits(*rows), jnp.arange(experiment.n + 1, dtype=jnp.int32)
    singles, removed = Singles(*refits.without_one(everyone)), jnp.array([experiment.n, 0], jnp.int32)
    predictions = refits.predict_without(singles, removed, everyone)
    scores = [Scores(each, row_losses(experiment.loss, each, rows[1])) for each in predictions]
    status = jnp.max(jnp.broadcast_to(singles.status, everyone.shape)[removed])
    return scores, status, refits.preparation_flags()


def closed_form_is_cheaper(experiment: Experiment, rows: PyTree) -> bool:
    """Whether a fast path's n + 1 leave-one-out fits cost less than two real ones."""
    learner = experiment.learner
    if not learner.symmetric:
        return False
    if not overrides(jax.eval_shape(lambda rows: learner.refits(*rows), rows), Refits.predict_without):
        return False
    fast = cost_of(_by_closed_form, experiment, rows)
    real = cost_of(lambda rows: predict_rows(learner, learner.fit(*rows), rows[0]), rows)
    return fast.flops < 2 * real.flops


def _on_pool(experiment: Experiment, model: PyTree, rows: int | None = None) -> Scores:
    pool = take(experiment.pool, slice(rows))
    return score(experiment.learner, experiment.loss, model, pool, experiment.pool_chunk)


def _risks(experiment: Experiment, models: list[PyTree], typical: Scores) -> tuple[dict[str, Array], Array]:
    """What needs the whole distribution: the risks of the first three models, and their noise."""
    original, replaced = _on_pool(experiment, models[0]), _on_pool(experiment, models[1])
    change, size = loss_change(replaced, original, typical), len(original.losses)
    scored: Array
    if experiment.risk is not None:
        risks = [jnp.asarray(experiment.risk(model), change.dtype) for model in models[:3]]
        if risks[0].size != 1:
            raise ValueError(f"risk(model) must return one number; it returned shape {risks[0].shape}.")
        risk, other, smaller = (value.reshape(()) for value in risks)
        moved, scored = beyond_rounding(other - risk, jnp.abs(risk)), jnp.stack([risk, other, smaller])
    else:
        scored = _on_pool(experiment, models[2], None if experiment.whole_pool else _ROWS_FOR_SPREAD).losses
        risk, smaller = jnp.mean(original.losses), jnp.mean(scored)
        moved = beyond_rounding(jnp.mean(change), jnp.mean(jnp.abs(change)))

    def noise(values: Array) -> Array:
        return jnp.zeros_like(risk) if experiment.exact_risk else jnp.var(values, ddof=1) / size

    return {
        "risk": risk,
        "smaller_risk": smaller,
        "weak_error": moved,
        "largest": jnp.max(jnp.abs(change)),
        "risk_variance": noise(original.losses),
        "weak_error_variance": noise(change),
    }, _status(experiment.loss, original.losses, replaced.losses, scored)


def _removals(experiment: Experiment, losses: list[Array], smaller_risk: Array) -> dict[str, Array]:
    """Norms over this repeat's probes, from the losses there at sizes n, n − 1 and n − 2."""
    orders = np.asarray(experiment.orders, experiment.dtype)
    deviations = losses[1] - jnp.mean(losses[1])
    spread = weighted_norm(jnp.abs(losses[1] - smaller_risk), 1 / PROBES, orders)
    # A loss less the mean of the others has, by Jensen, no smaller a norm than the loss less its risk.
    ceiling = weighted_norm(jnp.abs(deviations) * (PROBES / (PROBES - 1)), 1 / PROBES, orders)
    unbiased = ceiling * math.sqrt((PROBES - 1) / PROBES)
    return {
        "beta": weighted_norm(jnp.abs(losses[0] - losses[1]), 1 / PROBES, orders),
        "beta_before": weighted_norm(jnp.abs(losses[1] - losses[2]), 1 / PROBES, orders),
        "spread": jnp.where(orders == 2, unbiased, spread),
        "spread_ceiling": jnp.where(orders == 2, unbiased, spread if experiment.exact_risk else ceiling),
    }


def _outcome(values: dict[str, Array], flags: Flags) -> tuple[dict[str, Array], Flags]:
    """A failed repeat stays in the results, as NaN. Masks become counts, which a job can add."""
    values = {name: jnp.where(flags.ok, value, jnp.nan) for name, value in values.items()}
    return values, jax.tree.map(lambda mask: jnp.asarray(mask[0], jnp.int32), flags)


def _in_repeat(flags: Flags) -> Flags:
    flags = anywhere(flags.failures(), "some rows")
    named = tuple(dataclasses.replace(kind, cause=kind.cause + " (in {rows})") for kind in flags.kinds)
    return Flags(named, flags.masks)


def _one_repeat(experiment: Experiment, rows: PyTree, key: Array) -> tuple[dict[str, Array], Flags]:
    learner, loss, n = experiment.learner, experiment.loss, experiment.n
    rows, flags = experiment.population.cleaned(learner, rows, experiment.dtype)
    flags |= learner.input_flags(*take(rows, slice(n + 1)))
    if experiment.premises is not None:
        flags |= premise_flags(learner, experiment.premises, *rows)
    i: Numeric = 0
    if experiment.closed_form:
        scores, status, prepared = _by_closed_form(experiment, rows)
        flags |= prepared
    else:
        models, status, i = _fits(experiment, rows, key, 2 if experiment.pool is None else 4)
        scores = [score(learner, loss, model, rows) for model in models[:2]]
    values = _replacement(scores[0], scores[1], i, n)
    status |= _status(loss, scores[0].losses, scores[1].losses)
    if experiment.pool is not None:
        probes = take(rows, slice(n + 1, None))
        smaller = [score(learner, loss, model, probes).losses for model in models[2:]]
        risks, pool_status = _risks(experiment, models, scores[0])
        status |= pool_status | _status(loss, *smaller)
        values["weak_hypothesis"] = jnp.maximum(values["weak_hypothesis"], risks.pop("largest"))
        values |= _removals(experiment, [scores[0].losses[n + 1 :], *smaller], risks.pop("smaller_risk"))
        values |= risks
    faults = first_cause(jnp.asarray(status, jnp.int32)[None])
    return _outcome(values, _in_repeat(flags) | Flags(_FIT_FAULTS, tuple(faults)))


@cached_jit
def replacements(experiment: Experiment, repeats: Array) -> tuple[dict[str, Array], Flags]:
    return jax.vmap(functools.partial(_one_repeat, experiment))(*experiment.draw(repeats))


@cached_jit
def deletions(experiment: Experiment, repeats: Array) -> tuple[dict[str, Array], Flags]:
    """The deleted estimate and V_DEL on the same samples S, by the learner's fast path."""

    def one(rows: PyTree) -> tuple[dict[str, Array], Flags]:
        rows = take(rows, slice(experiment.n))
        X, y = experiment.population.cleaned(experiment.learner, rows, experiment.dtype)[0]
        problem = Problem(
            experiment.learner, experiment.loss, X, y, working_dtype((), experiment.dtype), Flags()
        )
        measured = measure_problem(problem, 2, experiment.pairs, None, Options(), reported=False)
        return _outcome({"estimate": measured.estimate, "v_del": measured.v_del}, _in_repeat(measured._flags))

    samples = experiment.draw(repeats)[0]
    return jax.lax.map(one, samples) if len(repeats) == 1 else jax.vmap(one)(samples)
