"""A choice among a grid of hyperparameters by their held-out estimates, as a part of one fit."""

import contextlib
import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner, fit_rows
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.hyperparameters import float_parameters
from jaxstab._core.numerics import namespace, stop_gradient, tie_width, unless_failed, weighted_mean
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, is_concrete, plain_values
from jaxstab._data.problem import Problem
from jaxstab._engine.candidates import scored
from jaxstab._engine.job import Options
from jaxstab._engine.singles import leave_each_out
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast

_SILENT = Options(progress=False)
_MOST_CANDIDATES = 10_000
_MOST_STRUCTURES = 64


def _read_axis(name: str, values: Any, is_float: bool) -> tuple[Array | None, tuple | None]:
    """One name's values, either as floats or as static ones."""
    is_list = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    if not is_list or not len(values):
        raise ValueError(f"grid[{name!r}] must list at least one value; got {values!r}.")
    if is_float:
        with contextlib.suppress(TypeError, ValueError):
            floats = np.asarray(values) if is_concrete(values) else jnp.asarray(values)
            if floats.dtype.kind in "iuf":
                return floats.astype(float), None
    if not is_concrete(values):
        raise TypeError(
            f"{name} is no float hyperparameter, so its grid cannot be traced. Pass Python values."
        )
    return None, tuple(plain_values(np.asarray(values)) if hasattr(values, "ndim") else values)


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
        leaves = {} if is_host else float_parameters(learner)
        floats, static = zip(*(_read_axis(name, grid[name], name in leaves) for name in grid), strict=True)
        found = Grid(tuple(grid), floats, static)
        count = math.prod(found.shape)
        structures = math.prod(len(values) for values in static if values)
        if count > _MOST_CANDIDATES or (structures > _MOST_STRUCTURES and not is_host):
            raise ValueError(
                f"This grid has {count:,} candidates, of {structures:,} structures to compile. "
                f"The limits are {_MOST_CANDIDATES:,} and {_MOST_STRUCTURES}. Use a coarser one."
            )
        for family in found.families(learner):
            if family.output != learner.output:
                raise ValueError(
                    f"One loss scores the grid, but its outputs are {learner.output} and {family.output}."
                )
            for name, values in found._given(floats).items():
                for value in values if is_concrete(values) else values[:1]:
                    family.at_grid_point({name: value})
        return found

    def _given(self, kind: tuple) -> dict[str, Any]:
        return {name: values for name, values in zip(self.names, kind, strict=True) if values is not None}

    @property
    def axes(self) -> dict[str, Any]:
        return dict.fromkeys(self.names) | self._given(self.floats) | self._given(self.static)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def families(self, learner: Learner) -> list[Any]:
        """The learner at every combination of the static values."""
        axes = self._given(self.static)
        points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
        return [evolve(learner.at_grid_point(point), classes=learner.classes) for point in points]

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
        return repr({name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in self.axes.items()})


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

    def predict(self, model: tuple, x: PyTree, **metadata: Any) -> Array:
        fits = zip(self.learners, model, strict=True)
        return jax.lax.switch(self.family, [partial(each.predict, own, x, **metadata) for each, own in fits])

    def fit_status(self, model: tuple) -> Array:
        fits = zip(self.learners, model, strict=True)
        return jnp.stack([each.fit_status(own) for each, own in fits])[self.family]


def estimate_of(problem: Problem, options: Options = _SILENT) -> Array:
    """The held-out estimate of its learner, or inf if that fails."""
    found = scored(problem, leave_each_out(problem, options))
    return unless_failed(found.flags.ok, weighted_mean(found.losses, found.weights), np.inf)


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
    grid, families = cast((grid, grid.families(problem.learner)), problem.dtype)
    places = grid.places()
    fixed = (stop_gradient((evolve(problem, learner=family), grid)) for family in families)
    by_family = jnp.stack([_estimates(*each, row) for each, row in zip(fixed, places, strict=True)])
    position = jnp.asarray(np.argsort(places.ravel()), jnp.int32)
    estimates = by_family.ravel()[position]
    index = first_best(estimates)
    # Another family takes its own best, since the winner's floats might put NaN into a gradient.
    best = jnp.argmin(jnp.where(places == index, -np.inf, by_family), axis=1)
    # The floats of a member are the same in every family.
    numbers = jnp.asarray(places[0])[best]
    learners = tuple(each.at_grid_point(grid.floats_at(k)) for each, k in zip(families, numbers, strict=True))
    models = tuple(fit_rows(learner, problem.X, problem.y, problem.metadata) for learner in learners)
    return GridModel(index, estimates, position[index] // places.shape[1], learners, models)
