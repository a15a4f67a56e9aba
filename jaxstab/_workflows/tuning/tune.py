"""`tune`: hyperparameters by gradient descent on the leave-one-out estimate or an upper limit."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxstab import bounds
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.parameters import float_parameters
from jaxstab._core.pytree import Array, evolve
from jaxstab._core.tracing import is_tracing
from jaxstab._data.problem import open_problem
from jaxstab._inference.approximate import default_interval
from jaxstab._inference.entry import entry_point
from jaxstab._inference.stability import measure_problem
from jaxstab._refits.job import Options
from jaxstab._refits.mesh import require_same_on_all_hosts
from jaxstab._refits.singles import announce
from jaxstab._results import text
from jaxstab._results.moments import DEFAULT_ORDERS, Stability
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import cast, to_host
from jaxstab._workflows.assess import Estimate
from jaxstab._workflows.tuning.objective import (
    USE_SELECT,
    Goal,
    check_request,
    chosen_names,
    default_tolerance,
    fixed_plan,
    minimize,
)
from jaxstab._workflows.tuning.search import Search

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

    def __repr__(self) -> str:
        if not text.is_printable(self, self.estimate):
            return f"Tuning(learner={self.learner!r}, converged={self.converged}, ok={self.ok})"
        outcome = "converged in" if self.converged else "stopped after"
        lines = [f"Tuned to {self.learner!r} ({self._sample_line()})"]
        if self.ok:
            rows = [
                (
                    "objective",
                    f"{self.values[-1]:.6g}",
                    f"from {self.values[0]:.6g}; {outcome} {self.steps} steps",
                ),
                (
                    f"{text.level(self.delta)} interval",
                    text.limits(self.lower, self.upper),
                    text.claim(self.interval),
                ),
            ]
            lines += [
                *text.table(rows),
                "  These rows chose the learner. For an honest interval, assess js.Tuned(learner).",
            ]
        return "\n".join(lines + text.verdict_lines(self.findings))


@staged
def _path(points: Array, start: Learner, goal: Goal) -> dict[str, Array]:
    visited = jax.vmap(lambda point: float_parameters(goal.learner_at(start, point)))(points)
    return {name: visited[name] for name in goal.names}


def _conclude(s: Stability, search: Search, start: Learner, learner: Learner, goal: Goal) -> Tuning:
    xp = namespace(search)
    found = xp.isfinite(search.value)
    flat = found & xp.all(search.gradient == 0) & (search.step <= len(goal.probes(start)))
    flags = s._flags.add(FLAT, flat).add(NO_START, s.ok & ~found).add(UNFINISHED, ~search.converged)
    s = evolve(s, guarantee="none", _flags=flags)
    interval = default_interval(s, goal.delta)
    bound = None if isinstance(goal.objective, str) else bounds.optimize(goal.objective, s, delta=goal.delta)
    path, converged = _path(search.points, start, goal), search.converged & interval.ok
    return Tuning(
        interval, s, learner, converged, search.step, search.values, path, bound, _flags=interval._flags
    )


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
    names, unconstrained = chosen_names(learner, loss, parameters, unconstrained)
    tolerance = default_tolerance(problem.dtype) if tolerance is None else float(tolerance)
    goal = Goal(objective, names, unconstrained, steps, tolerance, delta, optimizer, options)
    goal = cast(goal, problem.dtype)
    require_same_on_all_hosts(mesh, problem)
    announce([problem], pairs)
    plan = fixed_plan(problem, goal, pairs, key)
    tuned, reported, search = minimize(problem, goal, plan)
    s = measure_problem(evolve(problem, learner=tuned), DEFAULT_ORDERS, plan or pairs, key, options)
    s, search = to_host((s, search))
    result = to_host(_conclude(s, search, problem.learner, reported, goal))
    result = evolve(result, learner=evolve(result.learner, classes=learner.classes))
    if is_tracing():
        return result
    values, path = jax.tree.map(lambda leaf: leaf[: result.steps], (result.values, result.path))
    return evolve(result, values=values, path=path)
