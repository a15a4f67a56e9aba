"""`Tuned`: the tuner as a learner, in JAX or outside it."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab import losses
from jaxstab._contracts.inputs import Metadata, RowGroups
from jaxstab._contracts.learner import Learner, fit_rows, float_dtype, overrides, refits_by_weights, requested
from jaxstab._contracts.predictions import Normal
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, PyTree, evolve, field
from jaxstab._data.groups import Grouping, encode_groups
from jaxstab._data.problem import Problem, bind_loss, check_learner_type
from jaxstab._data.weights import require_taken
from jaxstab._engine.folds import USUAL_FITS, USUAL_FOLDS, folds_of, is_auto, share_of_budget
from jaxstab._runtime.precision import HostData, cast, computing_in, on_host, working_dtype
from jaxstab._tuning.grid import Grid, GridModel, OneOf, estimate_of, first_best, fit_best
from jaxstab._tuning.tune import Goal, check_request, chosen_names, minimize

_SMOOTH_LOSSES = {
    "value": losses.Squared,
    "logits": losses.Log,
    "probabilities": losses.Brier,
    "margin": losses.Hinge,
}
_ONLY_GRID = (
    "With grid=, Tuned compares held-out estimates. Leave out parameters, unconstrained and objective."
)


class _Tuner(Wrapper):
    """The base of `Tuned` and `HostTuned`."""

    if TYPE_CHECKING:
        loss: Any
        grid: Any
        folds: Any

    # It tunes by a loss.
    takes_survival = False

    def __post_init__(self) -> None:
        folds = self.folds
        if not (folds is None or is_auto(folds) or (type(folds) is int and folds >= 2)):
            raise ValueError(
                f'Tuned deals the folds of each fit itself, so folds must be "auto", None or a count '
                f"of at least 2; got {folds!r}."
            )
        if self.grid is not None:
            vars(self).update(grid=Grid.of(self.learner, self.grid))
        super().__post_init__()

    def converged(self, model: Any) -> Array:
        """A search that ran out of steps still defines a learner; one with no finite value fails."""
        return model.found & super().converged(model)

    def _with_loss(self, problem: Problem) -> Problem:
        outline = problem.outline
        is_normal = outline is not None and outline.structure == jax.tree.structure(Normal._make([0, 0]))
        usual = losses.GaussianNLL if is_normal else _SMOOTH_LOSSES[self.output]
        loss = bind_loss(usual() if self.loss is None else self.loss, problem.learner, outline)
        return evolve(problem, loss=cast(loss, problem.dtype))

    def _with_folds(self, problem: Problem, families: list[Learner], trials: int) -> Problem:
        """With the folds, if any, by which to estimate each of the `families` so many times."""
        folds = self.folds
        # Within a traced fit, the size of a fold of groups is not known.
        needs_weights = problem.grouping is not None and not on_host(problem.X)
        by_weights = (refits_by_weights(family, problem.metadata) for family in families)
        if folds is None or (needs_weights and not all(by_weights)):
            return problem
        if is_auto(folds):
            costs = [share_of_budget(evolve(problem, learner=family)) for family in families]
            # The fit that tunes will itself be refitted.
            if trials * sum(costs) * USUAL_FITS <= 1:
                return problem
            folds = USUAL_FOLDS
        return problem if folds >= problem.units else evolve(problem, folds=folds_of(problem, folds, None, 2))


def _folds_field() -> Any:
    return field(static=True, default="auto", kw_only=True, repr=False, metadata={"added": True})


def _require_groups(count: int, fewest: int) -> None:
    if count < fewest:
        raise ValueError(
            f"Tuned needs {fewest} groups in each fit, to leave them out in turn, but one fit has "
            f"{count}. Assessing it takes at least {fewest + 2} groups."
        )


def _require_taken_by_all(learners: list[Learner], metadata: Metadata) -> None:
    """A grid may hold other learners than the one that the weights and the offset were offered to."""
    for learner, name in itertools.product(learners, {"weights", "offset"} & metadata.keys()):
        require_taken(learner, name)


class _HostWrapper(Wrapper, HostLearner):
    """Forwards to `learner` all but `map_refits`, so that refits within a refit start no more workers."""

    learner: HostLearner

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

    def for_loss(self, loss: losses.Loss | None) -> HostLearner:
        return evolve(self, learner=self.learner.for_loss(loss))

    def for_targets(self, y: Any) -> HostLearner:
        return evolve(self, learner=self.learner.for_targets(y))

    def predict_codes(self, model: PyTree, table: Any) -> np.ndarray | None:
        learner, model = self.inner_fit(model)
        return learner.predict_codes(model, table)  # type: ignore[attr-defined]


class HostTuned(_HostWrapper, _Tuner):
    """What `Tuned` returns for a learner that runs outside JAX."""

    loss: Any
    grid: Grid
    folds: Any = _folds_field()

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
        table = HostData(X)
        grouping = None
        if "groups" in metadata:
            grouping, _ = encode_groups(metadata["groups"], table.shape[0])
            _require_groups(grouping.count, 2)
        candidates = self.grid.families(self.inner)
        _require_taken_by_all(candidates, metadata)
        if "targets" in metadata:
            candidates = [candidate.for_targets(metadata["targets"]) for candidate in candidates]
        given = {name: HostData(value) for name, value in metadata.items()}
        dtype = working_dtype(())
        problem = Problem(self, None, table, cast(y, dtype), dtype, Flags(), grouping, metadata=given)
        with computing_in(dtype):
            problem = self._with_folds(self._with_loss(problem), candidates, 1)
            problems = (evolve(problem, learner=_HostWrapper(each)) for each in candidates)
            estimates = np.array(list(map(estimate_of, problems)))
        index = first_best(estimates)
        model = fit_rows(candidates[index], table, y, given)
        return GridModel(index, estimates, np.zeros((), np.int32), (candidates[index],), (model,))

    def inner_fit(self, model: GridModel) -> tuple[Any, PyTree]:
        return model.learner, model.model

    def __repr__(self) -> str:
        return f"Tuned({self.learner!r}, loss={self.loss!r}, grid={self.grid!r})"


class TunedModel(NamedTuple):
    learner: Learner
    model: PyTree
    found: Array


class Tuned(_Tuner):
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
    folds: Any = _folds_field()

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
        if isinstance(self.folds, int) and not self._by_estimate:
            raise ValueError('Tuning by a limit leaves out rows. Omit folds, or use objective="estimate".')
        if self.grid is None:
            # Settled now, while the starting values can be read.
            chosen, signed = chosen_names(self.learner, self.loss, self.parameters, self.unconstrained)
            vars(self).update(parameters=chosen, unconstrained=signed)
        elif isinstance(self.learner, HostLearner):
            raise TypeError("A subclass of Tuned cannot hold a learner that runs outside JAX.")
        elif self.parameters or self.unconstrained or not self._by_estimate:
            raise ValueError(_ONLY_GRID)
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
        return [self.learner] if self.grid is None else self.grid.families(self.learner)

    @property
    def has_fit_weighted(self) -> bool:
        """Masks serve only a search by the estimate: the pairs of a limit depend on the count of rows."""
        inner = all(each.has_fit_weighted and "groups" not in each.fit_metadata for each in self._families)
        return overrides(self, Learner.fit_weighted) and self._by_estimate and inner

    def fit(self, X: PyTree, y: PyTree, **metadata: Any) -> TunedModel | GridModel:
        _require_taken_by_all(self._families, metadata)
        return self._tune(X, y, metadata)

    def fit_weighted(
        self, X: PyTree, y: PyTree, weights: Array, groups: RowGroups | None = None, **metadata: Any
    ) -> TunedModel | GridModel:
        """One compilation then serves groups of every size."""
        if groups is not None:
            metadata["groups"] = groups
        return self._tune(X, y, {**metadata, "weights": weights})

    def _tune(self, X: PyTree, y: PyTree, metadata: Metadata) -> TunedModel | GridModel:
        classes = self.classes if self.output == "value" else self.classes or self.class_count(y)
        learner = evolve(self.learner, classes=classes)
        dtype = np.dtype(float_dtype(X))
        grouping = None
        if (groups := metadata.get("groups")) is not None:
            _require_groups(groups.count, 2 if self._by_estimate else 3)
            grouping = Grouping.of_kept(groups)
        masks = {"weights": metadata["weights"]} if "weights" in metadata else {}
        metadata = masks | requested(learner, metadata)
        problem = cast(Problem(learner, None, X, y, dtype, Flags(), grouping, metadata=metadata), dtype)
        problem = self._with_loss(problem.outlined())
        if self.grid is not None:
            families = cast(self.grid.families(learner), dtype)
            return fit_best(self._with_folds(problem, families, self.grid.places().shape[1]), self.grid)
        if self._by_estimate:
            problem = self._with_folds(problem, [problem.learner], self.steps)
        names: tuple[Any, Any] = self.parameters, self.unconstrained
        search, learner, *_ = minimize(Goal(problem, self.objective, *names, self.steps).prepared())
        return TunedModel(learner, fit_rows(learner, X, y, metadata), jnp.isfinite(search.value))

    def inner_fit(self, model: TunedModel | GridModel) -> tuple[Learner, PyTree]:
        if isinstance(model, GridModel) and len(model.learners) > 1:
            return OneOf(model.learners, model.family), model.models
        return model.learner, model.model


# So that help shows the fields.
Tuned.__new__.__wrapped__ = Tuned.__init__  # type: ignore[attr-defined]
