"""`Tuned`: the tuner as a learner, in JAX or outside it."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, RowGroups
from jaxstab._contracts.learner import Learner, fit_rows, float_dtype, overrides, requested
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, PyTree, evolve, field
from jaxstab._data.groups import Grouping, encode_groups
from jaxstab._data.problem import Problem, check_learner_type
from jaxstab._engine.folds import USUAL_FOLDS
from jaxstab._runtime.precision import HostData, cast, computing_in, working_dtype
from jaxstab._tuning.grid import (
    Grid,
    GridModel,
    OneOf,
    check_tuning_folds,
    estimate_of,
    first_best,
    fit_best,
    require_groups,
    require_taken_by_all,
    tuning_folds_field,
    tuning_loss,
    with_tuning_folds,
)
from jaxstab._tuning.tune import (
    Goal,
    as_names,
    check_request,
    chosen_names,
    default_tolerance,
    fixed_plan,
    minimize,
)


class _Around(HostLearner, Wrapper):
    """Forwards to `learner` all but `map_refits`, so that refits within a refit start no more workers."""

    learner: HostLearner

    @property
    def bad_fit(self) -> Any:  # type: ignore[override]
        return self.learner.bad_fit

    @property
    def printed_name(self) -> str:
        return self.learner.printed_name

    def read_table(self, X: Any) -> Any:
        return self.learner.read_table(X)

    def take_rows(self, table: Any, rows: np.ndarray) -> Any:
        return self.learner.take_rows(table, rows)

    def split_table(self, table: Any, kept: np.ndarray, at: np.ndarray) -> tuple[Any, Any]:
        return self.learner.split_table(table, kept, at)

    def new_table(self, points: Any, kept: np.ndarray, n: int) -> Any:
        return self.learner.new_table(points, kept, n)

    def for_loss(self, loss: Loss | None) -> HostLearner:
        return evolve(self, learner=self.learner.for_loss(loss))

    def for_targets(self, y: Any) -> HostLearner:
        return evolve(self, learner=self.learner.for_targets(y))

    def predict_codes(self, model: PyTree, table: Any) -> np.ndarray | None:
        learner, model = self.inner_fit(model)
        return learner.predict_codes(model, table)  # type: ignore[attr-defined]

    def fit_status(self, model: PyTree) -> Array:
        return self._inner_status(model)


class HostTuned(_Around):
    """What `Tuned` returns for a learner that runs outside JAX."""

    loss: Any
    grid: Grid
    folds: Any = tuning_folds_field()

    takes_survival = False

    def __post_init__(self) -> None:
        check_tuning_folds(self.folds)
        object.__setattr__(self, "grid", Grid.of(self.learner, self.grid))
        super().__post_init__()

    @property
    def fit_metadata(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(("groups", "targets", *self.learner.fit_metadata)))

    @property
    def printed_name(self) -> str:
        return f"Tuned({self.learner.printed_name})"

    @property
    def fits_inside(self) -> int:
        return math.prod(self.grid.shape) * (1 + USUAL_FOLDS) * self.learner.fits_inside

    def map_refits(self, refit: Callable[[list], list], tasks: list, pass_seconds: float) -> Iterable:
        return self.learner.map_refits(refit, tasks, pass_seconds)

    def fit(self, X: Any, y: PyTree, **metadata: Any) -> GridModel:
        table, grouping = HostData(X), None
        if "groups" in metadata:
            grouping, _ = encode_groups(metadata["groups"], table.shape[0])
            require_groups(grouping.count, 2)
        candidates: list[Any] = list(self.grid.families(self.inner))
        require_taken_by_all(candidates, metadata)
        if "targets" in metadata:
            candidates = [candidate.for_targets(metadata["targets"]) for candidate in candidates]
        given, dtype = {name: HostData(value) for name, value in metadata.items()}, working_dtype(())
        loss, targets = cast((tuning_loss(self.loss, self), y), dtype)

        problem = Problem(self, loss, table, targets, dtype, Flags(), grouping, metadata=given)
        with computing_in(dtype):
            problem = with_tuning_folds(problem, self.folds, candidates, 1)
            estimates = np.array([estimate_of(evolve(problem, learner=_Around(each))) for each in candidates])
        best = candidates[index := first_best(estimates)]
        return GridModel(
            index, estimates, np.zeros((), np.int32), (best,), (fit_rows(best, table, y, given),)
        )

    def inner_fit(self, model: GridModel) -> tuple[Any, PyTree]:
        return model.learner, model.model

    def fit_status(self, model: GridModel) -> Array:
        return super().fit_status(model) | np.int32(not model.found)

    def __repr__(self) -> str:
        return f"Tuned({self.learner!r}, loss={self.loss!r}, grid={self.grid!r})"


_ONLY_GRID = (
    "With grid=, Tuned compares held-out estimates. Leave out parameters, unconstrained and objective."
)


class TunedModel(NamedTuple):
    learner: Learner
    model: PyTree
    found: Array


class Tuned(Wrapper):
    """`tune` as a learner: each fit tunes on its own rows, so assessing it counts the cost of tuning.

    `loss` is the one tuned for; by default the squared, log, Brier or hinge loss, by the learner's output,
    and `GaussianNLL` for a Gaussian process. The other fields are those of `tune`. With `groups=`, it tunes
    by leaving out the groups that it kept.

    With `grid`, as in `select`, each fit takes the first candidate of least held-out estimate in place
    of descending. That serves whole numbers, the 0-1 loss and `from_sklearn` too. `js.fit(...).model` then
    has the winning `learner`, its `index` in the grid, and all `estimates`.

    `folds` is the number of folds behind each estimate. None leaves out rows, as "auto" does while cheap.

    >>> js.Tuned(js.Pipeline(js.Standardize(), js.Ridge())).parameters
    ('learner.alpha',)
    >>> js.fit(js.Tuned(js.KNNRegressor(), grid={"k": [1, 2]}), range(9), range(9)).model.learner
    KNNRegressor(k=2)
    """

    learner: Learner
    loss: Any = None
    parameters: tuple[str, ...] | str | None = None
    unconstrained: tuple[str, ...] | str = ()
    objective: Any = "estimate"
    steps: int = 50
    grid: Any = field(static=False, default=None, kw_only=True)
    folds: Any = tuning_folds_field()

    # It tunes by a loss.
    takes_survival = False

    def __new__(cls, learner: Any = None, loss: Any = None, *others: Any, **options: Any) -> Any:
        """The engine tells by its class that a learner runs outside JAX."""
        if cls is not Tuned or not isinstance(learner, HostLearner) or options.get("grid") is None:
            return super().__new__(cls)
        if others or set(options) - {"grid", "folds", "classes"}:
            raise ValueError(_ONLY_GRID)
        return HostTuned(learner, loss, **options)

    def __post_init__(self) -> None:
        check_learner_type(self.learner)
        check_request(self.objective, self.steps)
        check_tuning_folds(self.folds)
        if isinstance(self.folds, int) and not self._by_estimate:
            raise ValueError(
                'Tuning by a limit leaves out rows. Leave out folds, or use objective="estimate".'
            )
        if self.grid is None:
            # Settled now, while the starting values can be read.
            chosen, signed = chosen_names(self.learner, self.loss, self.parameters, self.unconstrained)
            vars(self).update(parameters=chosen, unconstrained=signed)
        elif isinstance(self.learner, HostLearner):
            raise TypeError("A subclass of Tuned cannot hold a learner that runs outside JAX.")
        elif self.parameters or self.unconstrained or not self._by_estimate:
            raise ValueError(_ONLY_GRID)
        else:
            vars(self).update(grid=Grid.of(self.learner, self.grid))
        super().__post_init__()

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        # Folds are dealt by position.
        by_rows = self._by_estimate and self.folds is None
        return by_rows and all(learner.symmetric for learner in self._families)

    @property
    def _by_estimate(self) -> bool:
        return self.objective == "estimate"

    @property
    def fit_metadata(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(("groups", *self.learner.fit_metadata)))

    @property
    def _families(self) -> list[Learner]:
        return [self.learner] if self.grid is None else list(self.grid.families(self.learner))

    @property
    def has_fit_weighted(self) -> bool:
        """Masks serve only a search by the estimate: the pairs of a limit depend on the count of rows."""
        inner = all(each.has_fit_weighted and "groups" not in each.fit_metadata for each in self._families)
        return overrides(self, Learner.fit_weighted) and self._by_estimate and inner

    def fit(self, X: PyTree, y: PyTree, **metadata: Any) -> TunedModel | GridModel:
        require_taken_by_all(self._families, metadata)
        return self._tune(X, y, metadata)

    def fit_weighted(
        self, X: PyTree, y: PyTree, weights: Array, groups: RowGroups | None = None, **metadata: Any
    ) -> TunedModel | GridModel:
        """One compilation then serves groups of every size."""
        return self._tune(
            X, y, {**metadata, "weights": weights} | ({} if groups is None else {"groups": groups})
        )

    def _tune(self, X: PyTree, y: PyTree, metadata: Metadata) -> TunedModel | GridModel:
        classes = self.classes if self.output == "value" else self.classes or self.class_count(y)
        learner, dtype = evolve(self.learner, classes=classes), np.dtype(float_dtype(X))
        grouping = None
        if (groups := metadata.get("groups")) is not None:
            require_groups(groups.count, 2 if self._by_estimate else 3)
            grouping = Grouping.of_kept(groups)
        masks = {"weights": metadata["weights"]} if "weights" in metadata else {}
        metadata = masks | requested(learner, metadata)
        problem = cast(Problem(learner, None, X, y, dtype, Flags(), grouping, metadata=metadata), dtype)
        problem = problem.outlined()
        problem = evolve(problem, loss=cast(tuning_loss(self.loss, learner, problem.outline), dtype))
        if self.grid is not None:
            families = cast(list(self.grid.families(learner)), dtype)
            problem = with_tuning_folds(problem, self.folds, families, self.grid.places().shape[1])
            return fit_best(problem, self.grid)
        if self._by_estimate:
            problem = with_tuning_folds(problem, self.folds, [problem.learner], self.steps)
        names = as_names(self.parameters), as_names(self.unconstrained)
        goal = cast(Goal(self.objective, *names, self.steps, default_tolerance(dtype)), dtype)
        learner, _, search = minimize(problem, goal, fixed_plan(problem, goal, "auto", None))
        return TunedModel(learner, fit_rows(learner, X, y, metadata), jnp.isfinite(search.value))

    def inner_fit(self, model: TunedModel | GridModel) -> tuple[Learner, PyTree]:
        if isinstance(model, GridModel) and len(model.learners) > 1:
            return OneOf(model.learners, model.family), model.models
        return model.learner, model.model

    def converged(self, model: TunedModel | GridModel) -> Array:
        """A search that ran out of steps still defines a learner; one with no finite value fails."""
        return model.found & super().converged(model)


# So that help shows the fields.
Tuned.__new__.__wrapped__ = Tuned.__init__  # type: ignore[attr-defined]
