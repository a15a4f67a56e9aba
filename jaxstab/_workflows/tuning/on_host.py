"""`Tuned` around a learner that runs outside JAX."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import fit_rows
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.wrapper import Wrapper
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, PyTree, evolve
from jaxstab._data.labels import encode_groups
from jaxstab._data.problem import Problem
from jaxstab._refits.folds import USUAL_FOLDS
from jaxstab._runtime.precision import HostData, cast, computing_in, working_dtype
from jaxstab._workflows.tuning.grid import (
    Grid,
    GridModel,
    check_tuning_folds,
    estimate_of,
    first_best,
    require_groups,
    require_taken_by_all,
    tuning_folds_field,
    tuning_loss,
    with_tuning_folds,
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
