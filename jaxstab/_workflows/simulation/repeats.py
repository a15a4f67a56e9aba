"""One repeat of a simulation: draw S and u, fit with and without them, and score the models."""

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
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, field, take
from jaxstab._data.problem import Problem
from jaxstab._inference.stability import measure_problem
from jaxstab._refits.faults import _kinds, first_cause, loss_status
from jaxstab._refits.job import Options
from jaxstab._refits.once import computed_once
from jaxstab._refits.prefixes import predict_in_batches
from jaxstab._refits.strips import row_losses
from jaxstab._results.confidence import weighted_norm
from jaxstab._results.curves import beyond_rounding, loss_change
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.cost import cost_of
from jaxstab._runtime.precision import working_dtype
from jaxstab._workflows.simulation.population import Population, anywhere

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
    """One model on some rows."""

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


@staged
def replacements(experiment: Experiment, repeats: Array) -> tuple[dict[str, Array], Flags]:
    return jax.vmap(functools.partial(_one_repeat, experiment))(*experiment.draw(repeats))


@staged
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

    return jax.lax.map(one, experiment.draw(repeats)[0])
