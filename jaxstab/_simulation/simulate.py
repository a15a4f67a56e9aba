"""`simulate` and `simulate_sizes`: stability measured on fresh samples from a known distribution."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags
from jaxstab._core.keys import storable
from jaxstab._core.pytree import Array, PyTree, evolve, not_none, row_count, shaped, take
from jaxstab._engine.entry import entry_point
from jaxstab._engine.job import Options, key_for_all_hosts, map_indices, require_same_on_all_hosts
from jaxstab._engine.plans import pair_count
from jaxstab._results.curves import ORDER_MATTERS
from jaxstab._results.moments import DEFAULT_ORDERS, check_orders
from jaxstab._results.record import Basis, stated_range
from jaxstab._risk.proved import constants_of
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device, batch_size, cost_of
from jaxstab._runtime.precision import cast
from jaxstab._simulation.repeats import (
    PROBES,
    Experiment,
    Values,
    anywhere,
    closed_form_is_cheaper,
    deletions,
    read_population,
    replacements,
    seed_of,
    shared_rows,
)
from jaxstab._simulation.result import NOISY_RISK, NOISY_WEAK_ERROR, Scaling, Simulation
from jaxstab.bounds import Premises

# The default number of fresh points: 32 for each row of S, within these limits and these operations a model.
_FRESH_PER_ROW = 32
_FRESH_LIMITS = 4096, 65536
_FEWEST_FRESH = 512
_POOL_FLOPS = 2e7
# An exact risk is worth this many times as much work.
_EXACT_ALLOWANCE = 4
_MOST_DELETED, _FEWEST_DELETED, _DELETED_FLOPS = 200, 5, 5e10
_ALL_PAIRS_FLOPS, _PAIRS_PER_ROW = 2e8, 16
# Noise is worth a word once it makes up this share of a mean square.
_NOISE_SHARE = 0.1
_SAME_SOURCE = {"the rows come from the distribution that was simulated": None}


def _count(name: str, value: Any, least: int, auto: bool = False) -> Any:
    if auto and isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        either = '"auto" or ' if auto else ""
        raise ValueError(f"{name} must be {either}a Python integer of at least {least}; got {value!r}.")
    return int(value)


@jax.tree_util.register_static
class _Plan(NamedTuple):
    """What follows from shapes alone. `cost` is that of one repeat, and `pairs` are those of its V_DEL."""

    fresh: int
    closed_form: bool
    cost: Any = None
    pairs: Any = None
    deletion_flops: float = 0.0


# Jitted so that its trace is kept, which would otherwise take longer than a small simulation.
@functools.partial(jax.jit, static_argnames=("fresh", "wanted", "pairs"))
def _plan(experiment: Experiment, rows: PyTree, fresh: int | None, wanted: int, pairs: Any) -> _Plan:
    learner, n = experiment.learner, experiment.n
    if fresh is None:
        model = jax.eval_shape(learner.fit, *shaped(n, rows))
        flops = cost_of(experiment.score, model, shaped(_FEWEST_FRESH, rows)).flops
        affordable = int(_POOL_FLOPS * _FEWEST_FRESH / flops)
        fresh = _FEWEST_FRESH
        if experiment.population.table is not None and row_count(rows) <= _EXACT_ALLOWANCE * affordable:
            fresh = row_count(rows)
        elif experiment.risk is None:
            fresh = max(fresh, min(wanted, affordable))
    plan = _Plan(fresh, not fresh and closed_form_is_cheaper(experiment, shaped(n + 1, rows)))
    plan = plan._replace(cost=cost_of(replacements, _planned(experiment, rows, plan), np.zeros(1, np.int32)))
    if pairs is None:
        return plan
    each = learner.refits(*jax.tree.map(jnp.zeros_like, shaped(n, rows))).refit_cost(1).pair_flops
    if pairs == "auto":
        pairs = "all" if math.comb(n, 2) * each <= _ALL_PAIRS_FLOPS else _PAIRS_PER_ROW * n
    return plan._replace(pairs=pairs, deletion_flops=each * (n + pair_count(pairs, n, each, sparse=False)))


@cached_jit.static("averaged")
def _gather(parts: list[tuple[Values, Flags]], flags: Flags, averaged: bool) -> tuple[Any, Flags]:
    values: Values = {}
    repeats = len(parts[0][0]["cv"])
    for measured, counts in parts:
        values |= {name: value.T for name, value in measured.items()}
        flags |= jax.tree.map(lambda count: jnp.pad(count > 0, (0, repeats - len(count))), counts)
    if "risk" in values:

        def is_noisy(variance: Array, measured: Array) -> Array:
            return jnp.mean(variance) > _NOISE_SHARE * jnp.mean(measured**2)

        flags = flags.add(NOISY_WEAK_ERROR, is_noisy(values["weak_error_variance"], values["weak_error"]))
        for centre in (values[name] for name in ("training_error", "estimate") if name in values):
            error = centre - values["risk"][: len(centre)]
            flags = flags.add(NOISY_RISK, is_noisy(values["risk_variance"], error))
    return values, flags.add(ORDER_MATTERS, averaged)


def _planned(experiment: Experiment, rows: PyTree, plan: _Plan) -> Experiment:
    if not (fresh := plan.fresh):
        return evolve(experiment, closed_form=plan.closed_form)
    is_table = experiment.population.table is not None
    whole = is_table and fresh >= row_count(rows)
    if not whole and fresh < PROBES:
        raise ValueError(f"fresh must be 0 or at least {PROBES}: fewer points cannot show their own noise.")
    if is_table and not whole:
        rows = shared_rows(experiment.population, fresh)
    return evolve(experiment, pool=take(rows, slice(fresh)), whole_pool=whole)


@entry_point
def simulate(
    learner: Learner,
    draw: Any,
    *,
    n: int,
    loss: Any,
    key: Any = None,
    repeats: int = 2000,
    fresh: int | str = "auto",
    risk: Callable[[PyTree], Array] | None = None,
    deleted: int | str = "auto",
    pairs: int | str = "auto",
    orders: Any = DEFAULT_ORDERS,
    premises: Premises | None = None,
    classes: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Simulation:
    """Measure a learner's stability, risk and generalisation at size `n` on independent samples.

    Args:
        learner, loss, mesh, progress: as for `js.stability`.
        draw: a JAX function `draw(key, n) -> (X, y)` of n independent rows, for any n; or a table `(X, y)`
            taken as the population, from which rows are drawn with replacement.
        n: the size of a training sample.
        key: a random JAX key or integer. By default a fresh one is drawn, and `key=sim.key` repeats the
            call. Inside jit, vmap or grad it must be given.
        repeats: the number of samples.
        fresh: how many fresh points estimate each true risk. As many as a table has rows makes it exact.
            0 is fastest, and measures only the curves that need none: CV, overlap, training and weak
            hypothesis stability.
        risk: the exact `risk(model)` of what `learner.fit` returns, if you know it.
        deleted: how many repeats also compute the deleted estimate and V_DEL. By default up to 200, and
            fewer or none where they cost much.
        pairs: for V_DEL: "all", a count to sample, or "auto" (all if cheap, else 16n).
        orders: the q for which `beta(q)` and `spread(q)` are wanted.
        premises: as for `js.proved_constants`. The proved uniform stability then caps a change in loss, in
            place of the loss's range, so that confidence limits fall with n as it does.
        classes: a classifier's labels. By default they are read from the table or a pilot draw.
        dtype: float32 or float64. By default, that of the rows.
        tile: repeats at a time. By default it suits the device.

    >>> table = [0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 0.0, 1.0]
    >>> loss = js.losses.Squared(clip=1)
    >>> sim = js.simulate(js.Ridge(), table, n=20, loss=loss, key=0, repeats=200, deleted=0)
    >>> sim.guarantee, sim.exact_risk, bool(sim.beta(2) < sim.beta(2, delta=0.05))
    ('simulated', True, True)
    """
    options = Options(tile, mesh, progress)
    n = _count("n", n, 3)
    repeats = _count("repeats", repeats, 2)
    points = _count("fresh", fresh, 0, auto=True)
    count = _count("deleted", deleted, 0, auto=True)
    if points == 0 and risk is not None:
        raise ValueError("fresh=0 measures no risk. Leave out either fresh or risk.")
    if risk is not None and not callable(risk):
        raise TypeError(f"risk must be a function risk(model); got {risk!r}.")
    if not isinstance(pairs, str | int | float | np.integer):
        raise TypeError('pairs must be "all", "auto" or a count here: each repeat has rows of its own.')
    if count is not None and count > repeats:
        raise ValueError(f"deleted counts repeats, so it cannot exceed repeats = {repeats}; got {count}.")
    wanted = int(np.clip(_FRESH_PER_ROW * n, *_FRESH_LIMITS)) if points is None else points
    key = key_for_all_hosts(mesh, key)
    population, problem = read_population(learner, draw, loss, key, n, wanted, classes, dtype)
    # Rows that a host has drawn itself may differ by rounding.
    require_same_on_all_hosts(mesh, (population.table, problem.learner, problem.loss, n, repeats))
    loss = not_none(problem.loss)
    rows = problem.X, problem.y
    flags = problem.flags
    proved = None
    basis = Basis.of(problem.learner, loss).resting_on(_SAME_SOURCE | stated_range(loss))
    if premises is not None:
        # A table shows every class, and a draw may lack one.
        stated = population.table is not None or classes is not None or learner.classes is not None
        proved = constants_of(evolve(problem, classes_stated=stated), premises, n)
        if proved._beta_order < math.inf:
            raise ValueError("These premises prove no uniform stability. Leave them out, or state y_bound.")
        flags = proved._flags
        basis = basis.resting_on(not_none(proved._basis).premises)
        proved = evolve(proved, uniform=proved._beta(math.inf), _flags=Flags())
    population, risk, premises = cast((population, risk, premises), problem.dtype)
    orders = check_orders(orders)
    averaged = not problem.learner.symmetric
    experiment = Experiment(problem.learner, loss, population, risk, premises, n, problem.dtype.name, orders)
    deletes = bool(count) or (count is None and points != 0)
    plan = _plan.eval_shape(experiment, rows, points, wanted, pairs if deletes else None)
    experiment = _planned(experiment, rows, plan)
    parts = [map_indices(replacements, experiment, repeats, tile or batch_size(plan.cost), options)]
    if deletes and count is None:
        budget = max(_DELETED_FLOPS, repeats * plan.cost.flops)
        count = int(min(_MOST_DELETED, repeats, budget / plan.deletion_flops))
        if count < min(_FEWEST_DELETED, repeats):
            count = 0
    if count:
        with_pairs = evolve(experiment, pairs=plan.pairs)
        size = 1
        if not Device.current().is_cpu:  # one sample at a time would leave a card idle
            size = batch_size(cost_of(deletions, with_pairs, np.zeros(1, np.int32)))
        parts.append(map_indices(deletions, with_pairs, count, size, options))
    values, flags = _gather(parts, anywhere(flags.failures(), "the population"), averaged=averaged)
    return Simulation(
        n=n,
        repeats=repeats,
        deleted=count or 0,
        fresh=row_count(experiment.pool) if plan.fresh else 0,
        exact_risk=experiment.exact_risk,
        averaged=averaged,
        orders=orders,
        range=loss.limits,
        key=storable(key),
        _values=values,
        _flags=flags,
        _basis=basis,
        _proved=proved,
    )


def simulate_sizes(
    learner: Learner | Callable[[int], Learner],
    draw: Any,
    *,
    sizes: Iterable[int],
    loss: Any,
    key: Any = None,
    **options: Any,
) -> Scaling:
    """`simulate` independently at each of `sizes`, to see how stability moves with the size.

    `learner` may be a function of the size, such as `lambda n: js.Ridge(alpha=0.1 * n)`. Other options are
    those of `simulate`. Telling an exponential fall from a polynomial one takes three sizes or more.
    """
    chosen = sorted(_count("Each of sizes", n, 3) for n in sizes)
    if len(chosen) < 2 or len(set(chosen)) < len(chosen):
        raise ValueError(f"sizes must list at least two sizes, each once; got {chosen}.")
    makes_learner = callable(learner) and not isinstance(learner, Learner | type)
    key = key_for_all_hosts(options.get("mesh"), key)
    simulations, flags = [], Flags()
    for n in chosen:
        # An odd multiplier spreads sizes over the word, away from the seeds that people choose.
        seed = seed_of(key) ^ np.array([n * 0x9E3779B1 % 2**32, 0], np.uint32)
        sized: Any = learner(n) if makes_learner else learner  # type: ignore[operator]
        simulations.append(simulate(sized, draw, n=n, loss=loss, key=seed, **options))
        flags |= anywhere(simulations[-1]._flags, f"some repeats at n = {n:,}")
    return Scaling(tuple(simulations), storable(key), _flags=flags)
