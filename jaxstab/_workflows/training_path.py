"""`training_path`: the risk and the stability at several steps of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, evolve, take
from jaxstab._data.problem import open_problem
from jaxstab._inference.approximate import default_interval
from jaxstab._inference.each import for_each
from jaxstab._inference.entry import entry_point
from jaxstab._inference.stability import describe, plan_pairs, summarize
from jaxstab._refits.folds import leaving_out
from jaxstab._refits.job import Options
from jaxstab._refits.stack import sum_jointly
from jaxstab._refits.stages import stages_of
from jaxstab._results import text
from jaxstab._results.moments import DEFAULT_ORDERS, check_orders
from jaxstab._results.table import Table
from jaxstab._runtime.precision import cast, to_host
from jaxstab._workflows.assess import Assessment, Estimate

EARLIER_FAILED = Kind(
    "step-failed",
    "The refits failed at some earlier steps, whose limits are infinite",
    "See result.at(step) for the cause.",
    fails=False,
)
_DEFAULT_COUNT = 10


class TrainingPath(Estimate):
    """`estimate`, `lower`, `upper` and `beta(q)` have an entry for each of `steps`.

    Each interval holds for its own step, not for one that was chosen by looking at them. `ok` and `findings`
    are those of the last step.
    """

    steps: tuple[int, ...]
    learner_name: str = ""
    loss_name: str = ""

    _brief = ("steps", "lower", "upper")

    def beta(self, q: float) -> Array:
        """At each step, the L_q norm of the change in held-out loss when one more row is removed."""
        return self.stability.beta(q)

    def at(self, step: int) -> Assessment:
        """The whole assessment at one of `steps`, with its bounds and findings."""
        if step not in self.steps:
            raise ValueError(f"Step {step} was not measured, only {self.steps}. Add it to steps=.")
        if np.ndim(self.estimate) != 1:
            raise TypeError("This is a batch of paths. Call at(step) inside the vmap.")
        interval, s = take((self.interval, self.stability), self.steps.index(step))
        result = Assessment(interval, s, None, self.learner_name, self.loss_name, _flags=interval._flags)
        return evolve(result, _wording=self._wording)

    @property
    def table(self) -> Table:
        """A row for each step."""
        columns = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
        if self.folds is None:
            columns["beta_2"] = self.beta(2)
        return Table.of("step", list(self.steps), columns)

    def _lines(self) -> list[str]:
        return [
            f"True risk of {self.learner_name} in training, {self.loss_name} loss ({self._sample_line()})",
            f"  Each interval holds on its own at {text.level(self.delta[-1])} ({self.guarantee}).",
            *self.table.lines(len(self.steps)),
        ]


def _checked_steps(learner: Learner, steps: Any) -> tuple[int, ...]:
    last = learner.training_steps
    if last is None:
        raise TypeError(
            f"{learner.printed_name} is not trained in steps. Use js.MLP, js.MLPClassifier or "
            "js.GradientLearner, or give your own learner training_steps and stopped_at."
        )
    if steps is None:
        steps = np.geomspace(1, last, _DEFAULT_COUNT).round().astype(int)
    chosen = np.unique(steps)
    if chosen.dtype.kind not in "iu" or not len(chosen) or chosen[0] < 1 or chosen[-1] > last:
        raise ValueError(f"steps must list whole numbers from 1 to the learner's {last}; got {steps!r}.")
    return tuple(chosen.tolist())


@entry_point
def training_path(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    steps: Sequence[int] | None = None,
    delta: float = 0.05,
    folds: Any = "auto",
    pairs: Any = "auto",
    orders: Any = DEFAULT_ORDERS,
    groups: Any = None,
    weights: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> TrainingPath:
    """`assess` at several steps of training, from one run of each refit.

    `steps` defaults to ten, evenly spaced in their logarithm. A schedule of learning rates stays that of the
    whole run. The other arguments are those of `assess`.

    >>> line = js.GradientLearner(lambda key, x: x, jnp.dot, js.losses.Squared(), learning_rate=0.1)
    >>> path = js.training_path(line, [1, 2, 3, 4, 5], [2, 4, 7, 8, 9], loss=js.losses.Squared())
    >>> print(path.steps[-1], path.estimate[-1] < path.estimate[0])
    200 True
    """
    needs_rows = orders is not DEFAULT_ORDERS
    orders = check_orders(orders)
    options = Options(tile, mesh, progress)
    problem = open_problem(learner, X, y, loss, groups=groups, weights=weights, classes=classes, dtype=dtype)
    steps = _checked_steps(learner, steps)
    (problem,), pairs = leaving_out([problem], folds, pairs, key, needs_rows=needs_rows)
    stack = stages_of(problem, steps, options)
    description, plan = describe(problem, stack, orders), plan_pairs(stack, pairs, key)
    sums = sum_jointly(stack, plan, description.moments, None, options)
    s = for_each(summarize, to_host((stack.losses, stack.flags, sums.each)), to_host(plan), description)
    intervals = for_each(default_interval, (s,), cast(delta, problem.dtype))
    ok = namespace(intervals).broadcast_to(intervals.ok, (len(steps),))
    flags = take(intervals._flags, -1).add(EARLIER_FAILED, ok[-1] & ~ok.all())
    names = text.describe(learner), text.describe(problem.loss)
    return TrainingPath(intervals, s, steps, *names, _flags=flags)
