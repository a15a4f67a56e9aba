"""A choice among a grid of hyperparameters by their held-out estimates, as a part of one fit."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab import losses
from jaxstab._contracts.inputs import Metadata
from jaxstab._contracts.learner import Learner, fit_rows, refits_by_weights
from jaxstab._contracts.predictions import Normal, Outline
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.hyperparameters import float_parameters
from jaxstab._core.numerics import namespace, stop_gradient, tie_width, unless_failed, weighted_mean
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, is_concrete, plain_values
from jaxstab._data.problem import Problem, bind_loss
from jaxstab._data.weights import require_taken
from jaxstab._engine.candidates import scored
from jaxstab._engine.folds import USUAL_FITS, USUAL_FOLDS, folds_of, is_auto, share_of_budget
from jaxstab._engine.job import Options
from jaxstab._engine.singles import leave_each_out
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, on_host

_SILENT = Options(progress=False)
_MOST_CANDIDATES = 10_000
_MOST_STRUCTURES = 64
_SMOOTH_LOSSES = {
    "value": losses.Squared,
    "logits": losses.Log,
    "probabilities": losses.Brier,
    "margin": losses.Hinge,
}


def tuning_loss(loss: Any, learner: Learner, outline: Outline | None = None) -> losses.Loss:
    is_normal = outline is not None and outline.structure == jax.tree.structure(Normal._make([0, 0]))
    usual = losses.GaussianNLL if is_normal else _SMOOTH_LOSSES[learner.output]
    return bind_loss(usual() if loss is None else loss, learner, outline)


def require_groups(count: int, fewest: int) -> None:
    if count < fewest:
        raise ValueError(
            f"Tuned needs {fewest} groups in each fit, to leave them out in turn, but one fit has "
            f"{count}. Assessing it takes at least {fewest + 2} groups."
        )


def _listed(name: str, values: Any) -> Any:
    is_list = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    if not is_list or not len(values):
        raise ValueError(f"grid[{name!r}] must list at least one value; got {values!r}.")
    return values


def _as_floats(values: Any) -> Array | None:
    try:
        floats = np.asarray(values) if is_concrete(values) else jnp.asarray(values)
    except (TypeError, ValueError):
        return None
    return floats.astype(float) if floats.dtype.kind in "iuf" else None


def _as_static(name: str, values: Any) -> tuple[Any, ...]:
    if not is_concrete(values):
        raise TypeError(
            f"{name} is no float hyperparameter, so its grid cannot be traced. Pass Python values."
        )
    return tuple(plain_values(np.asarray(values)) if hasattr(values, "ndim") else values)


class Grid(Module):
    """Each name's values: `floats`, which share a compilation, or `static` ones, which may fix shapes."""

    names: tuple[str, ...]
    floats: tuple[Array | None, ...] = field(static=False)
    static: tuple[tuple[Any, ...] | None, ...] = field(static=True)

    @staticmethod
    def of(learner: Learner, grid: Any) -> "Grid":
        """From the user's mapping. Every value is put to the learner's constructor now."""
        grid = grid.axes if isinstance(grid, Grid) else grid
        if not isinstance(grid, Mapping) or not grid:
            raise ValueError(
                f'grid must map names to values, as in grid={{"alpha": [0.1, 1, 10]}}; got {grid!r}.'
            )
        is_host = isinstance(learner, HostLearner)
        axes = {name: _listed(name, values) for name, values in grid.items()}
        leaves = {} if is_host else float_parameters(learner)
        floats = tuple(_as_floats(values) if name in leaves else None for name, values in axes.items())
        static = tuple(
            _as_static(*axis) if v is None else None for axis, v in zip(axes.items(), floats, strict=True)
        )
        found = Grid(tuple(axes), floats, static)
        structures = math.prod(len(values) for values in static if values is not None)
        if math.prod(found.shape) > _MOST_CANDIDATES or (structures > _MOST_STRUCTURES and not is_host):
            raise ValueError(
                f"This grid has {math.prod(found.shape):,} candidates, of {structures:,} structures to "
                f"compile. The limits are {_MOST_CANDIDATES:,} and {_MOST_STRUCTURES}. Use a coarser one."
            )
        for family in found.families(learner):
            if family.output != learner.output:
                raise ValueError(
                    f"One loss scores the grid, but its outputs are {learner.output} and {family.output}."
                )
            for name, values in zip(found.names, floats, strict=True):
                for value in () if values is None else values if is_concrete(values) else values[:1]:
                    family.at_grid_point({name: value})
        return found

    @property
    def axes(self) -> dict[str, Any]:
        return {
            n: s if f is None else f for n, f, s in zip(self.names, self.floats, self.static, strict=True)
        }

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def families(self, learner: Learner) -> Iterator[Learner]:
        """The learner at every combination of the static values."""
        axes = {
            name: values for name, values in zip(self.names, self.static, strict=True) if values is not None
        }
        for point in itertools.product(*axes.values()):
            yield evolve(learner.at_grid_point(dict(zip(axes, point, strict=True))), classes=learner.classes)

    def places(self) -> np.ndarray:
        """(families, members): each candidate's number in the grid, whose last name runs fastest."""
        is_float = np.array([values is None for values in self.static])
        numbers = np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        members = math.prod(itertools.compress(self.shape, is_float))
        return numbers.transpose(np.argsort(is_float, kind="stable")).reshape(-1, members)

    def floats_at(self, number: Array) -> dict[str, Array]:
        steps = zip(self.names, self.floats, jnp.unravel_index(number, self.shape), strict=True)
        return {name: jnp.asarray(values)[k] for name, values, k in steps if values is not None}

    def __repr__(self) -> str:
        shown = {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in self.axes.items()}
        return repr(shown)


class GridModel(NamedTuple):
    """`index` counts through the grid, whose held-out `estimates` are inf where a candidate failed.

    Shapes cannot depend on the choice, so there is a fit for each structure; the winner's is at `family`.
    """

    index: Array  # type: ignore[assignment]  # hides the method of tuple
    estimates: Array
    family: Array
    learners: tuple[Learner, ...]
    models: tuple[PyTree, ...]

    @property
    def found(self) -> Array:
        return namespace(self.estimates).isfinite(self.estimates).any()

    def _chosen(self, each: tuple[Any, ...]) -> Any:
        if len(each) > 1 and not is_concrete(self.family):
            raise TypeError("Here the winner is no single learner of known structure. Use model.index.")
        return each[int(self.family) if len(each) > 1 else 0]

    @property
    def learner(self) -> Learner:
        """The winner."""
        return self._chosen(self.learners)

    @property
    def model(self) -> PyTree:
        """The winner's model."""
        return self._chosen(self.models)


class OneOf(Learner):
    """The one of `learners` at the traced `family`. Its model holds a model for each."""

    learners: tuple[Learner, ...]
    family: Array

    def _ask(self, method: str, models: tuple[PyTree, ...], *args: Any, **keywords: Any) -> PyTree:
        def answer(learner: Learner, model: PyTree) -> PyTree:
            return getattr(learner, method)(model, *args, **keywords)

        branches = [functools.partial(answer, *fit) for fit in zip(self.learners, models, strict=True)]
        return jax.lax.switch(self.family, branches)

    def predict(self, model: tuple[PyTree, ...], x: PyTree, **metadata: Any) -> Array:
        return self._ask("predict", model, x, **metadata)

    def fit_status(self, model: tuple[PyTree, ...]) -> Array:
        return self._ask("fit_status", model)


def tuning_folds_field() -> Any:
    return field(static=True, default="auto", kw_only=True, repr=False, metadata={"added": True})


def check_tuning_folds(folds: Any) -> None:
    if not (folds is None or is_auto(folds) or (type(folds) is int and folds >= 2)):
        raise ValueError(
            f'Tuned deals the folds of each fit itself, so folds must be "auto", None or a count '
            f"of at least 2; got {folds!r}."
        )


def with_tuning_folds(problem: Problem, folds: Any, families: Sequence[Learner], trials: int) -> Problem:
    """The problem with the folds, if any, by which to estimate each of the `families` so many times."""
    if folds is None:
        return problem
    # Within a traced fit, the size of a fold of groups is not known.
    needs_weights = problem.grouping is not None and not on_host(problem.X)
    if needs_weights and not all(refits_by_weights(family, problem.metadata) for family in families):
        return problem
    if is_auto(folds):
        costs = [share_of_budget(evolve(problem, learner=family)) for family in families]
        # The fit that tunes will itself be refitted.
        if trials * sum(costs) * USUAL_FITS <= 1:
            return problem
        folds = USUAL_FOLDS
    return problem if folds >= problem.units else evolve(problem, folds=folds_of(problem, folds, None, 2))


def estimate_of(problem: Problem, options: Options = _SILENT) -> Array:
    """The held-out estimate of its learner, or inf if that fails."""
    found = scored(problem, leave_each_out(problem, options))
    return unless_failed(found.flags.ok, weighted_mean(found.losses, found.weights), np.inf)


def require_taken_by_all(learners: Iterable[Learner], metadata: Metadata) -> None:
    """A grid may hold other learners than the one that the weights and the offset were offered to."""
    for learner, name in itertools.product(learners, {"weights", "offset"} & metadata.keys()):
        require_taken(learner, name)


def first_best(estimates: Array) -> Array:
    """Rounding must not decide between equal estimates, which the 0-1 loss often gives."""
    xp = namespace(estimates)
    least = xp.min(estimates)
    return xp.argmax(estimates <= least + tie_width(estimates.dtype) * xp.abs(least)).astype(np.int32)


@cached_jit
def _estimates(problem: Problem, grid: Grid, numbers: Array) -> Array:
    def estimate(number: Array) -> Array:
        return estimate_of(evolve(problem, learner=problem.learner.at_grid_point(grid.floats_at(number))))

    return jax.lax.map(estimate, numbers)


def fit_best(problem: Problem, grid: Grid) -> GridModel:
    """The choice is constant almost everywhere, so only the last fit is differentiated."""
    grid, families = cast((grid, list(grid.families(problem.learner))), problem.dtype)
    places = grid.places()
    by_family = [
        _estimates(*stop_gradient((evolve(problem, learner=family), grid)), numbers)
        for family, numbers in zip(families, places, strict=True)
    ]
    position = jnp.asarray(np.argsort(places.ravel()), jnp.int32)
    estimates = jnp.concatenate(by_family)[position]
    index = first_best(estimates)
    # Each family's own best fits well, where the winner's floats might put NaN into a gradient.
    best = (jnp.asarray(numbers)[first_best(own)] for numbers, own in zip(places, by_family, strict=True))
    family = position[index] // places.shape[1]
    numbers = [jnp.where(family == k, index, number) for k, number in enumerate(best)]
    learners = tuple(each.at_grid_point(grid.floats_at(k)) for each, k in zip(families, numbers, strict=True))
    models = tuple(fit_rows(learner, problem.X, problem.y, problem.metadata) for learner in learners)
    return GridModel(index, estimates, family, learners, models)
