"""`assess`: an interval on the true risk of a fitted model, or at several steps of its training."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstab import bounds
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Kind, Wording, worded
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, evolve, is_concrete, is_tracing, take
from jaxstab._data.problem import Problem, open_problem
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import PAIR_KINDS
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.stack import for_each, stages_of, sum_jointly
from jaxstab._results import text
from jaxstab._results.interval import Headline, Interval
from jaxstab._results.moments import DEFAULT_ORDERS, Pairs, Refitted, Stability, check_orders
from jaxstab._results.text import Table
from jaxstab._risk.approximate import basic_interval, default_interval, standard_error
from jaxstab._risk.proved import constants_of, narrowest_interval
from jaxstab._risk.stability import describe, measure_problem, plan_pairs, summarize
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import cast, evaluate, forward_if_scalar, to_host
from jaxstab.bounds._constants import read_constants

_standard_error = numpy_or_jit(standard_error)


@dataclasses.dataclass(eq=False, repr=False)
class _LazyIntervals(Mapping[str, Interval]):
    _recipes: dict[str, Callable[[], Interval]]
    _wording: Wording | None
    _hint: str = ""
    _computed: dict[str, Interval] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Interval:
        if name not in self:
            raise KeyError(f"There is no interval {name!r} here, only {', '.join(self)}.{self._hint}")
        if is_tracing():  # a stored tracer would outlive its trace
            return self._recipes[name]()
        if name not in self._computed:
            self._computed[name] = worded(self._recipes[name](), self._wording)
        return self._computed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))


def _over_batch(function: Callable[..., Any], stability: Stability, *args: Array) -> Any:
    """Apply a function of one result to one that may have come out of vmap."""
    for _ in range(np.ndim(stability.estimate)):
        function = jax.vmap(function)
    return evaluate(function, stability, *args, like=stability.losses)


class Estimate(Refitted, Headline):
    """A result whose `interval` is the default one, around the held-out estimate of its `stability`."""

    stability: Stability

    @property
    def _plan(self) -> Pairs:
        return self.stability.pairs

    @property
    def _estimate_name(self) -> str:
        return "leave-one-out estimate" if self.folds is None else f"{self.folds}-fold estimate"

    @property
    def radius(self) -> Array:
        """Half the interval's width, before it is cut to the loss's range."""
        return self.interval.radius

    @property
    def unit(self) -> str:
        """What was left out: "row" or "group"."""
        return self.stability.unit

    @property
    def standard_error(self) -> Array:
        """Of the estimate, counting the dependence between held-out losses."""
        return _over_batch(_standard_error, self.stability)

    def _surviving_estimate(self) -> list[str]:
        """If only refits without two units failed, the interval is lost but the estimate is not."""
        if self.ok or not self._flags.without(PAIR_KINDS).ok:
            return []
        return text.table([(self._estimate_name, text.number(self.estimate), "no interval")])

    def _sample_line(self) -> str:
        s = self.stability
        return f"{s._units}, {self._effort}" + ("; risk is per group" if s.unit == "group" else "")


class Assessment(Estimate):
    """`estimate`, `lower`, `upper` and `guarantee` are those of the default interval."""

    proved: Interval | None = None
    learner_name: str = ""
    loss_name: str = ""

    @functools.cached_property
    def intervals(self) -> Mapping[str, Interval]:
        """The other intervals by name, each computed when it is first asked for."""
        s = self.stability
        delta = self.delta
        basic = functools.partial(_over_batch, basic_interval, s, delta)
        if self.folds is not None:
            return _LazyIntervals({"basic": basic}, self._wording, " The bounds need folds=None.")
        level = delta if np.ndim(delta) == 0 else delta.ravel()[0]
        constants = read_constants(s, level)

        def evaluated(bound: bounds.Bound) -> Interval:
            if np.ndim(delta) == 0 or (isinstance(delta, np.ndarray) and np.all(delta == level)):
                # This mapping outlives a trace in which it may first be asked for.
                return bound(constants if is_concrete(constants) else s, delta=level)
            return _over_batch(lambda s, delta: bound(s, delta=delta), s, delta)

        applicable = bounds.applicable(constants).items()
        recipes: dict[str, Any] = {name: functools.partial(evaluated, bound) for name, bound in applicable}
        recipes["basic"] = basic
        if (proved := self.proved) is not None:
            recipes["proved"] = lambda: proved
        return _LazyIntervals(recipes, self._wording)

    def _lines(self) -> list[str]:
        lines = [f"True risk of {self.learner_name}, {self.loss_name} loss ({self._sample_line()})"]
        if self.ok:
            width = self.upper - self.lower
            shown = {f"{text.level(self.delta)} interval": self.interval}
            if "efron_stein" in self.intervals and not self.intervals["efron_stein"].vacuous:
                shown["Efron–Stein bound"] = self.intervals["efron_stein"]
            if self.proved is not None:
                shown["proved bound"] = self.proved
            rows = [(name, text.limits(i.lower, i.upper, width), text.claim(i)) for name, i in shown.items()]
            note = ""
            if self.folds is not None:
                shifted = self.estimate - self.stability.shift
                note = f"the learning curve suggests {text.number(shifted, width)}"
            lines += text.table([(self._estimate_name, text.number(self.estimate, width), note), *rows])
            if self.proved is not None:
                lines += [f"  Premise of the proved bound: {each}." for each in self.proved.premises]
        return lines + self._surviving_estimate()


@entry_point
def assess(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    delta: float = 0.05,
    folds: Any = "auto",
    pairs: Any = "auto",
    orders: Any = DEFAULT_ORDERS,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    premises: bounds.Premises | None = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
    backend: str = "xla",
) -> Assessment:
    """An interval on the true risk of `learner` fitted to all rows, with no data held out.

    `delta` is the probability of a miss, both sides together. `premises` states bounds on the population
    (`js.bounds.Premises`), and adds a proved interval. The other arguments are those of `stability`.

    `folds=10` leaves out ten folds and every two of them: 56 fits at any n. It may also be a label for each
    row, or a scikit-learn splitter. None leaves out rows, which β and the bounds need. "auto" does so while
    that is cheap, or if `pairs`, `orders` or `premises` is given. `key` deals the folds.

    The learner must not have been chosen or tuned on these rows: use `select`, or assess `Tuned(learner)`.

    >>> X, y = js.datasets.penguins()
    >>> result = js.assess(js.Ridge(alpha=1.0), X, y, loss=js.losses.Absolute())
    >>> print(result.ok, result.guarantee, result.lower < result.estimate < result.upper)
    True approximate True
    """
    options = Options(tile, mesh, progress, backend)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    constants = None if premises is None else constants_of(problem, premises)
    needs_rows = premises is not None or orders is not DEFAULT_ORDERS or backend != "xla"
    (problem,), pairs = leaving_out([problem], folds, pairs, key, needs_rows=needs_rows)
    if premises is not None and problem.folds is not None:
        raise ValueError("The proved bound needs each row left out. Leave out folds or premises.")

    def run(problem: Problem, pairs: Any, key: Any, delta: Any) -> tuple[Stability, Interval]:
        s = to_host(measure_problem(problem, orders, pairs, key, options))
        return s, default_interval(s, cast(delta, s.losses.dtype))

    s, interval = forward_if_scalar(run, problem, pairs, key, delta)
    proved = None if constants is None else narrowest_interval(constants, s, delta=delta)
    names = text.describe(learner), text.describe(problem.loss)
    return Assessment(interval, s, proved, *names, _flags=interval._flags)


EARLIER_FAILED = Kind(
    "step-failed",
    "The refits failed at some earlier steps, whose limits are infinite",
    "See result.at(step) for the cause.",
    fails=False,
)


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
        return Table.of("step", self.steps, columns)

    def _lines(self) -> list[str]:
        return [
            f"True risk of {self.learner_name} in training, {self.loss_name} loss ({self._sample_line()})",
            f"  Each interval holds on its own at {text.level(self.delta[-1])} ({self.guarantee}).",
            *self.table.lines(),
        ]


def _checked_steps(learner: Learner, steps: Any) -> tuple[int, ...]:
    last = learner.training_steps
    if last is None:
        raise TypeError(
            f"{learner.printed_name} is not trained in steps. Use js.MLP, js.MLPClassifier or "
            "js.GradientLearner, or give your own learner training_steps and stopped_at."
        )
    if steps is None:
        steps = np.geomspace(1, last, 10).round().astype(int)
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
    description = describe(problem, stack, orders)
    plan = plan_pairs(stack, pairs, key)
    sums = sum_jointly(stack, plan, description.moments, None, options)
    s = for_each(summarize, to_host((stack.losses, stack.flags, sums.each)), to_host(plan), description)
    intervals = for_each(default_interval, (s,), cast(delta, problem.dtype))
    ok = namespace(intervals).broadcast_to(intervals.ok, (len(steps),))
    flags = take(intervals._flags, -1).add(EARLIER_FAILED, ok[-1] & ~ok.all())
    names = text.describe(learner), text.describe(problem.loss)
    return TrainingPath(intervals, s, steps, *names, _flags=flags)
