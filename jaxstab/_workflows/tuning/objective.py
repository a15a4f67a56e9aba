"""What tuning minimises, over which hyperparameters, and its implicit derivative."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np

from jaxstab import bounds, losses
from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import Learner
from jaxstab._core.parameters import float_parameters, with_leaves
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field
from jaxstab._core.tracing import is_concrete, is_tracing
from jaxstab._data.problem import Problem
from jaxstab._inference.approximate import default_interval
from jaxstab._inference.stability import measure_problem, plan_pairs
from jaxstab._refits.candidates import scored
from jaxstab._refits.job import Options
from jaxstab._refits.singles import leave_each_out
from jaxstab._results.moments import DEFAULT_ORDERS, Pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host
from jaxstab._workflows.tuning.grid import estimate_of
from jaxstab._workflows.tuning.search import Search, advance, begin, default_optimizer

USE_SELECT = "Use js.select on a list or a grid of candidates instead, or js.Tuned with grid=."
_PROBE_DECADES = (-2, -1, 1, 2)
# The longest Newton step that may remain at a minimum. On a plateau it stays near 1.
_NEAR_MINIMUM = 1e-2


class Goal(Module):
    """What is minimised, over which parameters, and how."""

    objective: Any
    names: tuple[str, ...]
    unconstrained: tuple[str, ...]
    steps: int
    tolerance: Any
    delta: Any = 0.05
    optimizer: Any = field(static=True, default=None)
    options: Options = field(static=True, default=Options())

    def learner_at(self, start: Learner, point: Array) -> Learner:
        """Coordinates are logs of positive parameters, relative to `start`, and offsets for the others."""
        values = {name: value for name, value in float_parameters(start).items() if name in self.names}
        moves = jax.flatten_util.ravel_pytree(values)[1](point)  # type: ignore[arg-type]
        moved = {
            n: v + moves[n] if n in self.unconstrained else v * jnp.exp(moves[n]) for n, v in values.items()
        }
        return with_leaves(start, moved)

    def probes(self, start: Learner) -> np.ndarray:
        sizes = {
            name: np.size(value)
            for name, value in sorted(float_parameters(start).items())
            if name in self.names
        }
        owner = np.repeat(list(sizes), list(sizes.values()))
        positive = [name for name in sizes if name not in self.unconstrained]
        jumps = [
            np.where(owner == name, k * math.log(10), np.nan) for name in positive for k in _PROBE_DECADES
        ]
        return np.stack([np.zeros(len(owner)), *jumps][: max(1, self.steps // 2)])

    def value(self, point: Array, problem: Problem, plan: Pairs | None) -> Array:
        problem = evolve(problem, learner=self.learner_at(problem.learner, point))
        if plan is None:
            return estimate_of(problem, self.options)
        s = measure_problem(problem, DEFAULT_ORDERS, plan, None, self.options, reported=False)
        if isinstance(self.objective, str):
            return default_interval(s, self.delta).upper
        # The bound optimises its own parameters, so descent on this is descent on all of them jointly.
        return s.estimate + self.objective(s, delta=self.delta).radius


def chosen_names(
    learner: Learner, loss: Any, parameters: Any, unconstrained: Any
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The full names of the hyperparameters to tune, and of those among them that may change sign."""
    if isinstance(loss, losses.ZeroOne):
        raise ValueError(f"The 0-1 loss has no gradient. Tune a smooth loss such as Log, or: {USE_SELECT}")
    floats = {} if isinstance(learner, HostLearner) else float_parameters(learner)

    def full_names(wanted: str) -> list[str]:
        if (
            found := [wanted]
            if wanted in floats
            else [name for name in floats if f".{wanted}." in f".{name}."]
        ):
            return found
        raise ValueError(
            f"{type(learner).__name__} has no float hyperparameter {wanted!r} to take a gradient in "
            f"(it has: {', '.join(floats) or 'none'}). {USE_SELECT}"
        )

    signed, asked = (
        {n for wanted in as_names(each) for n in full_names(wanted)} for each in (unconstrained, parameters)
    )
    positive = {
        name for name, value in floats.items() if not is_concrete(value) or np.all(np.asarray(value) > 0)
    }
    names = (asked or positive) | signed
    if stuck := sorted((names or set(floats)) - positive - signed):
        raise ValueError(
            f"{stuck[0]} is tuned on a log scale: start it above 0, or list it in unconstrained=."
        )
    if not names:
        raise ValueError(
            f"{type(learner).__name__} has no float hyperparameter, so there is no gradient. {USE_SELECT}"
        )
    return tuple(sorted(names)), tuple(sorted(signed))


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def check_request(objective: Any, steps: Any) -> None:
    if not (isinstance(objective, bounds.Bound) or objective in ("estimate", "upper")):
        raise ValueError(f'objective must be "estimate", "upper" or one of js.bounds; got {objective!r}.')
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"steps must be a positive integer; got {steps!r}.")


def fixed_plan(problem: Problem, goal: Goal, pairs: Any, key: Any) -> Pairs | None:
    """One plan for the whole search, or the objective would jump between steps."""
    if goal.objective == "estimate":
        return None
    return plan_pairs(scored(problem, leave_each_out(problem, goal.options)), pairs, key)


@staged
def _begin(problem: Problem, goal: Goal) -> Search:
    start = jnp.zeros(goal.probes(problem.learner).shape[1], problem.dtype)
    return begin(start, goal.optimizer or default_optimizer(), goal.steps)


@staged
def _advance(search: Search, problem: Problem, goal: Goal, plan: Pairs | None) -> Search:
    objective = functools.partial(goal.value, problem=problem, plan=plan)
    probes = jnp.asarray(goal.probes(problem.learner), problem.dtype)
    try:
        return advance(search, objective, goal.optimizer or default_optimizer(), probes, goal.tolerance)
    except ValueError as error:
        if "Reverse-mode differentiation does not work" not in str(error):
            raise
        raise TypeError(
            f"Tuning needs the gradient of {problem.learner.printed_name}'s fit; a lax.while_loop in it has "
            f"none. Write the loop as a lax.scan of fixed length, or inside lax.custom_root. {USE_SELECT}"
        ) from error


@jax.custom_jvp
def _at_optimum(point: Array, problem: Problem, goal: Goal, plan: Pairs | None) -> tuple[Array, Array]:
    """`point` twice, moving with the data as the implicit function theorem says.

    Away from a minimum, and at a kink, both derivatives are NaN. On a plateau only the second is: the point
    is then arbitrary, but what is fitted there is not.
    """
    return point, point


@_at_optimum.defjvp
def _at_optimum_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
    # Through the rule again, so that higher derivatives see the point move too.
    (point, reported), (_, problem, goal, plan) = _at_optimum(*primals), primals
    curvature = jax.jacfwd(jax.grad(goal.value))(point, problem, plan)
    (value, slope), (_, drift) = jax.jvp(
        lambda problem: jax.value_and_grad(goal.value)(point, problem, plan), (problem,), (tangents[1],)
    )
    inverse = jnp.linalg.pinv(curvature, hermitian=True)
    is_curved = jnp.all(jnp.linalg.eigvalsh(jax.lax.stop_gradient(curvature)) > 0)
    is_isolated = is_curved & jnp.all(jnp.abs(inverse @ slope) < _NEAR_MINIMUM)
    is_level = jnp.all(jnp.abs(slope) <= goal.tolerance * jnp.abs(value))
    moves = (-inverse @ drift * jnp.where(ok, 1, np.nan) for ok in (is_isolated | is_level, is_isolated))
    return (point, reported), tuple(moves)


def minimize(problem: Problem, goal: Goal, plan: Pairs | None) -> tuple[Learner, Learner, Search]:
    """The tuned learner to fit, the same to report (see `_at_optimum`), and the search."""
    fixed = jax.lax.stop_gradient((problem, goal, plan)) if is_tracing() else (problem, goal, plan)
    search = _begin(*fixed[:2])
    if is_tracing():
        search = jax.lax.while_loop(
            lambda search: search.is_running, lambda search: _advance(search, *fixed), search
        )
    else:
        step = _advance.program((search, *fixed))
        with current_call().progress.job(goal.steps, goal.steps, goal.options.progress) as advance:
            while to_host(search).is_running:
                search = step(search, *fixed)
                advance(1)
    return *_arrive(search.point, problem, goal, plan), search


@staged
def _arrive(point: Array, problem: Problem, goal: Goal, plan: Pairs | None) -> tuple[Learner, Learner]:
    fitted, reported = _at_optimum(point, problem, goal, plan)
    return goal.learner_at(problem.learner, fitted), goal.learner_at(problem.learner, reported)


def default_tolerance(dtype: Any) -> float:
    return 1e-6 if dtype == np.float64 else 1e-4
