"""`tune`: hyperparameters by gradient descent on the leave-one-out estimate or an upper limit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxstab import bounds, losses
from jaxstab._contracts.learner import Learner
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Kind
from jaxstab._core.hyperparameters import float_parameters, with_leaves
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import (
    Array,
    Module,
    PyTree,
    evolve,
    field,
    is_concrete,
    is_tracing,
    take,
    tree_where,
)
from jaxstab._data.problem import Problem, open_problem
from jaxstab._engine.candidates import scored
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options, require_same_on_all_hosts
from jaxstab._engine.singles import leave_each_out
from jaxstab._results import text
from jaxstab._results.moments import DEFAULT_ORDERS, Pairs
from jaxstab._risk.approximate import default_interval
from jaxstab._risk.assess import Estimate
from jaxstab._risk.stability import measure_problem, plan_pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab._tuning.grid import estimate_of

USE_SELECT = "Use js.select on a list or a grid of candidates instead, or js.Tuned with grid=."
_PROBE_DECADES = (-2, -1, 1, 2)
_LONGEST_STEP = 1.5
_SUFFICIENT_DECREASE = 1e-4
# The longest Newton step that may remain at a minimum. On a plateau it stays near 1.
_NEAR_MINIMUM = 1e-2


class Goal(Module):
    """What is minimised, and how. A point has a coordinate for each entry of the hyperparameters `names`."""

    problem: Problem
    objective: Any
    names: tuple[str, ...]
    unconstrained: tuple[str, ...]
    steps: int
    tolerance: float | Any = None
    delta: Any = 0.05
    optimizer: Any = field(static=True, default=None)
    options: Options = field(static=True, default=Options())
    plan: Pairs | None = None

    def prepared(self, pairs: Any = "auto", key: Any = None) -> "Goal":
        """With one plan of pairs for the whole search, or the objective would jump between steps."""
        problem = self.problem
        usual = 1e-6 if problem.dtype == np.float64 else 1e-4
        tolerance = usual if self.tolerance is None else self.tolerance
        goal = cast(evolve(self, tolerance=tolerance), problem.dtype)
        if self.objective == "estimate":
            return goal
        candidate = scored(problem, leave_each_out(problem, self.options))
        return evolve(goal, plan=plan_pairs(candidate, pairs, key))

    @property
    def starts(self) -> dict[str, Array]:
        floats = float_parameters(self.problem.learner)
        return {name: floats[name] for name in self.names}

    def values_at(self, point: Array) -> dict[str, Array]:
        """Coordinates are logs of positive parameters, relative to the start, and offsets for the others."""
        moves = ravel_pytree(self.starts)[1](point)  # type: ignore[arg-type]
        return {
            name: start + moves[name] if name in self.unconstrained else start * jnp.exp(moves[name])
            for name, start in self.starts.items()
        }

    def learner_at(self, point: Array) -> Learner:
        return with_leaves(self.problem.learner, self.values_at(point))

    @property
    def probes(self) -> np.ndarray:
        """The first points tried. NaN keeps a coordinate of the best point so far.

        They step over plateaus and shallow minima, which the risk has in a penalty's logarithm.
        """
        owner = np.repeat(self.names, [np.size(start) for start in self.starts.values()])
        positive = [name for name in self.names if name not in self.unconstrained]
        jumps = [np.where(owner == name, k * np.log(10), np.nan) for name in positive for k in _PROBE_DECADES]
        return np.array([np.zeros(len(owner)), *jumps][: max(1, self.steps // 2)], self.problem.dtype)

    def value(self, point: Array) -> Array:
        problem = evolve(self.problem, learner=self.learner_at(point))
        if self.plan is None:
            return estimate_of(problem, self.options)
        s = measure_problem(problem, DEFAULT_ORDERS, self.plan, None, self.options, reported=False)
        if isinstance(self.objective, str):
            return default_interval(s, self.delta).upper
        # The bound optimises its own parameters, so descent on this is descent on all of them jointly.
        return s.estimate + self.objective(s, delta=self.delta).radius


def _is_positive(name: str, value: Array) -> bool:
    """A penalty for each column may hold zeros, which a log scale leaves as they are."""
    holds = np.any if ".alpha." in f".{name}." else np.all
    return not is_concrete(value) or bool(holds(np.asarray(value) > 0))


def chosen_names(
    learner: Learner, loss: Any, parameters: Any, unconstrained: Any
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The full names of the hyperparameters to tune, and of those among them that may change sign."""
    if isinstance(loss, losses.ZeroOne):
        raise ValueError(f"The 0-1 loss has no gradient. Tune a smooth loss such as Log, or: {USE_SELECT}")
    floats = {} if isinstance(learner, HostLearner) else float_parameters(learner)

    def full_names(given: str | Sequence[str] | None) -> set[str]:
        names = set()
        for wanted in [given] if isinstance(given, str) else given or ():
            found = {wanted} & floats.keys() or {name for name in floats if f".{wanted}." in f".{name}."}
            if not found:
                raise ValueError(
                    f"{type(learner).__name__} has no float hyperparameter {wanted!r} to take a gradient in "
                    f"(it has: {', '.join(floats) or 'none'}). {USE_SELECT}"
                )
            names |= found
        return names

    signed, asked = full_names(unconstrained), full_names(parameters)
    positive = {name for name, value in floats.items() if _is_positive(name, value)}
    # The named columns of a penalty may all have 0, beside the others.
    asked -= {name for name in asked - positive if name.replace("alpha.values", "alpha.others") in positive}
    names = (asked or positive) | signed
    if stuck := sorted((names or set(floats)) - positive - signed):
        raise ValueError(
            f"{stuck[0]} is tuned on a log scale: start it above 0, or put it in unconstrained=."
        )
    if not names:
        raise ValueError(
            f"{type(learner).__name__} has no float hyperparameter, so there is no gradient. {USE_SELECT}"
        )
    return tuple(sorted(names)), tuple(sorted(signed))


def check_request(objective: Any, steps: Any) -> None:
    if not (isinstance(objective, bounds.Bound) or objective in ("estimate", "upper")):
        raise ValueError(f'objective must be "estimate", "upper" or one of js.bounds; got {objective!r}.')
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"steps must be a positive integer; got {steps!r}.")


class Search(NamedTuple):
    """The best point so far. `points` and `values` hold it after each step."""

    point: Array
    value: Array
    gradient: Array
    direction: Array
    optimizer_state: PyTree
    step: Array
    converged: Array
    points: Array
    values: Array

    def is_running(self) -> Array:
        return ~self.converged & (self.step < len(self.values))


def _optimizer(goal: Goal) -> Any:
    import optax

    return goal.optimizer or optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))


@cached_jit
def _begin(goal: Goal) -> Search:
    zeros = jnp.asarray(goal.probes[0])
    worst = jnp.asarray(jnp.inf, zeros.dtype)
    state = _optimizer(goal).init(zeros)
    points = jnp.tile(zeros, (goal.steps, 1))
    values = jnp.full(goal.steps, worst)
    return Search(zeros, worst, zeros, zeros, state, jnp.int32(0), jnp.bool_(False), points, values)


@cached_jit
def _advance(search: Search, goal: Goal) -> Search:
    """One evaluation: first at each of the probes, then along the optimiser's direction, backing off."""
    probes = goal.probes
    probing = search.step < len(probes)
    probe = jnp.take(probes, search.step, axis=0, mode="clip")
    probe = jnp.where(jnp.isnan(probe), search.point, probe)
    point = jnp.where(probing, probe, search.point + search.direction)
    try:
        value, gradient = jax.value_and_grad(goal.value)(point)
    except ValueError as error:
        if "Reverse-mode differentiation does not work" not in str(error):
            raise
        raise TypeError(
            f"Tuning needs the gradient of {goal.problem.learner.printed_name}'s fit; a lax.while_loop in it "
            f"has none. Write the loop as a lax.scan of fixed length, or inside lax.custom_root. {USE_SELECT}"
        ) from error
    promised = jnp.where(probing, 0, _SUFFICIENT_DECREASE * search.gradient @ search.direction)
    better = jnp.isfinite(value) & jnp.all(jnp.isfinite(gradient)) & (value < search.value + promised)
    point, value, gradient = tree_where(better, (point, value, gradient), search[:3])

    # Relative to the objective, so that neither the optimiser nor the tolerance depends on the loss's units.
    tiny = jnp.finfo(value.dtype).tiny
    slope = gradient / jnp.maximum(jnp.abs(value), tiny)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes floats with its integer count of steps
        proposal, state = _optimizer(goal).update(slope, search.optimizer_state, point)
    steepest = -slope / jnp.maximum(jnp.max(jnp.abs(slope)), tiny)
    proposal = jnp.where(proposal @ slope < 0, proposal, steepest)
    proposal *= jnp.minimum(1, _LONGEST_STEP / jnp.max(jnp.abs(proposal)))
    descending = search.step >= len(probes) - 1
    turns = descending & (better | probing)
    direction = jnp.where(turns, proposal, search.direction / 4)
    state = tree_where(turns, state, search.optimizer_state)

    # At a kink, or at the limit of precision, the slope stays but no step helps.
    stalled = ~turns & (jnp.max(jnp.abs(direction)) < jnp.finfo(value.dtype).eps ** 0.5)
    converged = descending & ((jnp.max(jnp.abs(slope)) <= goal.tolerance) | stalled)
    later = jnp.arange(len(search.values), dtype=jnp.int32) >= search.step
    points = jnp.where(later[:, None], point, search.points)
    values = jnp.where(later, value, search.values)
    return Search(point, value, gradient, direction, state, search.step + 1, converged, points, values)


@jax.custom_jvp
def _at_optimum(point: Array, goal: Goal) -> tuple[Array, Array]:
    """`point` twice, moving with the data as the implicit function theorem says.

    Away from a minimum, and at a kink, both derivatives are NaN. On a plateau only the second is: the point
    is then arbitrary, but what is fitted there is not.
    """
    return point, point


@_at_optimum.defjvp
def _at_optimum_jvp(primals: tuple, tangents: tuple) -> tuple:
    # Through the rule again, so that higher derivatives see the point move too.
    point, reported = _at_optimum(*primals)
    goal = primals[1]
    curvature = jax.hessian(goal.value)(point)
    # A coordinate that is the log of a 0 has no curvature of its own.
    is_zero = {name: (start == 0) & (name not in goal.unconstrained) for name, start in goal.starts.items()}
    curvature += jnp.diag(jnp.where(ravel_pytree(is_zero)[0], jnp.max(jnp.abs(curvature)), 0))
    (value, slope), (_, drift) = jax.jvp(
        lambda problem: jax.value_and_grad(evolve(goal, problem=problem).value)(point),
        (goal.problem,),
        (tangents[1].problem,),
    )
    inverse = jnp.linalg.pinv(curvature, hermitian=True)
    is_curved = jnp.all(jnp.linalg.eigvalsh(jax.lax.stop_gradient(curvature)) > 0)
    is_isolated = is_curved & jnp.all(jnp.abs(inverse @ slope) < _NEAR_MINIMUM)
    is_level = jnp.all(jnp.abs(slope) <= goal.tolerance * jnp.abs(value))
    moves = (-inverse @ drift * jnp.where(ok, 1, np.nan) for ok in (is_isolated | is_level, is_isolated))
    return (point, reported), tuple(moves)


def minimize(goal: Goal) -> tuple[Search, Learner, Learner, dict[str, Array]]:
    """The search, the tuned learner to fit, the same to report (see `_at_optimum`), and the path."""
    if is_tracing():
        fixed = jax.lax.stop_gradient(goal)
        search = jax.lax.while_loop(Search.is_running, lambda search: _advance(search, fixed), _begin(fixed))
    else:
        search = _begin(goal)
        step = _advance.program((search, goal))
        with current_call().progress.job(goal.steps, goal.steps, goal.options.progress) as advance:
            while to_host(search).is_running():
                search = step(search, goal)
                advance(1)
    return search, *_outcome(search, goal)


@cached_jit
def _outcome(search: Search, goal: Goal) -> tuple[Learner, Learner, dict[str, Array]]:
    fitted, reported = map(goal.learner_at, _at_optimum(search.point, goal))
    return fitted, reported, jax.vmap(goal.values_at)(search.points)


FLAT = Kind("no-gradient", "The objective has no gradient in these hyperparameters", USE_SELECT)
NO_START = Kind(
    "gradient-not-finite",
    "The objective or its gradient is not finite at any point tried",
    "A square root or a norm at 0 has no gradient: guard it, or use js.select.",
)
UNFINISHED = Kind(
    "tuning-unfinished", "The tuning had not converged at its last step", "Raise steps=.", fails=False
)


class Tuning(Estimate):
    """The tuned `learner`, with an interval whose guarantee is "none", since these rows chose it.

    `values` holds the least objective after each of the `steps` evaluations, and `path` the hyperparameters
    there, by name. Inside jit both are padded with their last entry. `bound` is the optimised bound, if the
    objective was one.
    """

    learner: Learner
    converged: Array
    steps: Array
    values: Array
    path: dict[str, Array]
    bound: bounds.Bound | None = None

    _brief = ("learner", "converged")

    def _lines(self) -> list[str]:
        title = f"Tuned to {self.learner!r} ({self._sample_line()})"
        if not self.ok:
            return [title]
        outcome = "converged in" if self.converged else "stopped after"
        descent = f"from {self.values[0]:.6g}; {outcome} {self.steps} steps"
        limits = text.limits(self.lower, self.upper)
        rows = [
            ("objective", f"{self.values[-1]:.6g}", descent),
            (f"{text.level(self.delta)} interval", limits, text.claim(self.interval)),
        ]
        advice = "  These rows chose the learner. For an honest interval, assess js.Tuned(learner)."
        return [title, *text.table(rows), advice]


@entry_point
def tune(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    parameters: str | Sequence[str] | None = None,
    unconstrained: str | Sequence[str] = (),
    objective: str | bounds.Bound = "estimate",
    steps: int = 200,
    optimizer: Any = None,
    tolerance: float | None = None,
    delta: float = 0.05,
    pairs: Any = "auto",
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Tuning:
    """Tune float hyperparameters by gradient descent, starting from the learner's own.

    Args:
        parameters: names such as "alpha" or "kernel.lengthscale". By default, every positive float.
        unconstrained: those that may change sign. The others are tuned on a log scale, and stay positive.
        objective: "estimate", "upper" (the default interval's upper limit), or a bound, whose upper limit is
            minimised jointly with the parameters that it leaves out.
        steps: the most evaluations of the objective.
        optimizer: an optax optimiser; by default L-BFGS. A step that goes uphill is shortened.
        tolerance: the relative slope at which to stop; by default 1e-6, or 1e-4 in float32.

    The other arguments are those of `assess`. Assessing the result's learner on the same rows flatters it.

    >>> X, y = js.datasets.penguins()
    >>> result = js.tune(js.Ridge(alpha=1e5), X, y, loss=js.losses.Squared())
    >>> print(result.converged, result.learner.alpha < 1000, result.guarantee)
    True True none
    """
    check_request(objective, steps)
    options = Options(tile, mesh, progress)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    names = chosen_names(learner, loss, parameters, unconstrained)
    require_same_on_all_hosts(mesh, problem)
    leaving_out([problem], None, pairs)
    goal = Goal(problem, objective, *names, steps, tolerance, delta, optimizer, options).prepared(pairs, key)
    search, tuned, reported, path = minimize(goal)
    s = measure_problem(evolve(problem, learner=tuned), DEFAULT_ORDERS, goal.plan or pairs, key, options)
    s, search, path = to_host((s, search, path))

    found = namespace(search).isfinite(search.value)
    flat = found & (search.gradient == 0).all() & (search.step <= len(goal.probes))
    flags = s._flags.add(FLAT, flat).add(NO_START, s.ok & ~found).add(UNFINISHED, ~search.converged)
    s = evolve(s, guarantee="none", _flags=flags)
    interval = default_interval(s, goal.delta)
    bound = None if isinstance(objective, str) else bounds.optimize(goal.objective, s, delta=goal.delta)
    history = search.values, path
    if not is_tracing():
        history = take(history, slice(search.step))
    reported = evolve(reported, classes=learner.classes)
    converged = search.converged & interval.ok
    result = Tuning(interval, s, reported, converged, search.step, *history, bound, _flags=interval._flags)
    return to_host(result)
