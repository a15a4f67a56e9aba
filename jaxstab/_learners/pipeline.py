"""Preprocessing that is refitted inside every refit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Intake, MixedTable, Points, Predicted, RowSets, WithOffset
from jaxstab._contracts.learner import Learner, Refits, Work, fit_rows, overrides
from jaxstab._contracts.transform import Transform, TransformRefits
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.hyperparameters import has_names, with_places
from jaxstab._core.pytree import Array, PyTree, evolve, is_built_in, take
from jaxstab._learners.preprocessing import OneHot, Scaling, Standardize  # noqa: F401  (for older pickles)
from jaxstab._runtime.compilation import XLA_WIDE_VECTORS, CompilerOptions
from jaxstab._runtime.device import Device, batch_size, cost_of


class NarrowedRefits(Refits):
    """`shortcut` gives the state of `step` in each refit, and `rest` is fitted to what that makes of X."""

    step: Transform
    shortcut: TransformRefits
    rest: Learner

    def _narrowed(self, state: PyTree, X: PyTree) -> PyTree:
        if isinstance(X, WithOffset):
            return X._replace(rows=self._narrowed(state, X.rows))
        if isinstance(X, MixedTable) and self.step.selects_columns:
            return evolve(X, numbers=self._narrowed(state, X.numbers))
        return jax.vmap(lambda x: self.step.apply(state, x))(X)

    def _real(self, state: PyTree) -> Refits:
        return Refits(self.rest, self._narrowed(state, self.X), self.y, _metadata=self._metadata)

    def _states(self, removed: Array) -> PyTree:
        if Device.current().is_cpu:  # one at a time, a state's work stays in cache
            return jax.lax.map(jax.checkpoint(self.shortcut.state_without, prevent_cse=False), removed)
        size = batch_size(cost_of(self.shortcut.state_without, removed[0]))
        return jax.lax.map(self.shortcut.state_without, removed, batch_size=min(size, len(removed)))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        def refit(each: tuple[PyTree, Array]) -> Predicted:
            state, rows = each
            points = None if at is None else at._replace(rows=self._narrowed(state, at.rows))
            return take(self._real(state).without(evolve(removed, rows=rows[None]), points), 0)

        sets = (self._states(removed.rows), removed.rows)
        # Under vmap, each set would run a fit of every size.
        return jax.vmap(refit)(sets) if len(removed.sizes) == 1 else jax.lax.map(refit, sets)

    def refit_cost(self, width: int) -> Work:
        state = jax.eval_shape(self.shortcut.state_without, jnp.zeros(2, jnp.int32))
        work = jax.eval_shape(lambda refits, state: refits._real(state), self, state).refit_cost(width)
        held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        tile = max(1, min(work.pair_tile, Device.current().tile_bytes // max(held, 1)))
        return work._replace(
            single_tile=tile, pair_tile=tile, pair_flops=work.pair_flops + self.shortcut.flops()
        )


class PipelineModel(NamedTuple):
    """What each transform's `fit` returned, and the learner's model."""

    states: tuple[PyTree, ...]
    model: PyTree


class Pipeline(Wrapper):
    """Transforms followed by a learner, all fitted afresh in every refit.

    The learner's own fast path is not used: it would hold the transforms fixed, which is the leak to avoid.

    >>> js.Pipeline(js.Standardize(), js.Ridge())
    Pipeline(Standardize(), Ridge(alpha=1.0, intercept=True))
    """

    transforms: tuple[Transform, ...]
    learner: Learner

    refits_are_fits = True

    def __init__(
        self, *steps: Any, transforms: Any = (), learner: Learner | None = None, classes: Any = None
    ) -> None:
        steps = (*transforms, *steps) if learner is None else (*transforms, *steps, learner)
        *before, last = steps or (None,)
        if not isinstance(last, Learner) or not all(isinstance(step, Transform) for step in before):
            raise TypeError(
                "Pipeline takes instances of js.Transform and then one js.Learner, as in "
                f"js.Pipeline(js.Standardize(), js.Ridge()); got {(*before, last)}. "
                "A scikit-learn pipeline goes whole into js.from_sklearn."
            )
        if isinstance(last, HostLearner):
            raise TypeError(
                "This learner runs outside JAX. Put its preprocessing in a scikit-learn pipeline, and pass "
                "that to js.from_sklearn."
            )
        vars(self).update(transforms=tuple(before), learner=last, classes=classes)
        if has_names(last) and not all(step.keeps_columns for step in self.transforms):
            raise ValueError(
                "A penalty by name can follow only steps that keep the columns, as Impute, Standardize and "
                "OneHot do. Give one number, or one for each column that the last step returns."
            )
        Wrapper.__post_init__(self)

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(map(repr, (*self.transforms, self.learner)))})"

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return self.learner.symmetric and all(step.symmetric for step in self.transforms)

    @property
    def compiler_options(self) -> CompilerOptions:
        is_plain = all(is_built_in(type(step)) for step in self.transforms)
        return self.learner.compiler_options if is_plain else XLA_WIDE_VECTORS

    @property
    def intake(self) -> Intake:
        intake = self.learner.intake
        for step in reversed(self.transforms):
            intake = step.intake(intake)
        return intake

    def _steps(self, weights: Array | None = None) -> tuple[Transform, ...]:
        """The transforms, knowing whether y holds labels. All must take any `weights`."""
        for step in self.transforms:
            if weights is not None and not step.has_fit_weighted:
                raise ValueError(
                    f"{type(step).__name__} takes no weights. Give it fit_weighted(self, X, y, weights), or "
                    "weigh only the risk by weights=js.Weights(w, fit=False)."
                )
        if self.classes is None and self.output != "value":
            return self.transforms
        count = self.classes if isinstance(self.classes, int) else len(self.classes or ())
        return tuple(step.for_classes(count) for step in self.transforms)

    def _preprocess(self, X: PyTree, y: PyTree, weights: Array | None) -> tuple[tuple[PyTree, ...], PyTree]:
        if weights is not None:
            # A transform that never saw a row may send it to infinity, which a weight of 0 would not cancel.
            stand_in = jnp.where(weights > 0, jnp.arange(len(weights)), jnp.argmax(weights))
            X = jax.tree.map(lambda leaf: jnp.asarray(leaf)[stand_in], X)
        states = []
        for step in self._steps(weights):
            states.append(step.fit(X, y) if weights is None else step.fit_weighted(X, y, weights))
            X = jax.vmap(functools.partial(step.apply, states[-1]))(X)
        return tuple(states), X

    def _inner_after(self, states: tuple[PyTree, ...], X: PyTree) -> Learner:
        """`inner`, in which a penalty by name follows its column to that column's indicators."""
        steps = zip(self.transforms, states, strict=True)
        encoded = [state for step, state in steps if isinstance(step, OneHot) and state]
        if not encoded:
            return self.inner
        numbers = np.delete(np.arange(X.layout.width), X.layout.positions)
        sources = np.append(numbers, np.repeat(X.layout.positions, list(map(len, encoded[0]))))
        return with_places(self.inner, lambda penalty: penalty.known_places[sources])

    def fit(self, X: PyTree, y: PyTree, **metadata: Any) -> PipelineModel:
        states, inputs = self._preprocess(X, y, metadata.get("weights"))
        return PipelineModel(states, fit_rows(self._inner_after(states, X), inputs, y, metadata))

    def fit_weighted(self, X: PyTree, y: PyTree, weights: Array) -> PipelineModel:
        states, inputs = self._preprocess(X, y, weights)
        return PipelineModel(states, self._inner_after(states, X).fit_weighted(inputs, y, weights))

    def predict(self, model: PipelineModel, x: PyTree, **metadata: Any) -> Array:
        for step, state in zip(self._steps(), model.states, strict=True):
            x = step.apply(state, x)
        return super().predict(model, x, **metadata)

    def refits(self, X: PyTree, y: PyTree, **metadata: Any) -> Refits:
        """Refits by the fast path of the first step, or of a selection after steps that keep the columns."""
        weights = metadata.get("weights")
        steps = self._steps(weights)
        place = next((k for k, step in enumerate(steps) if not step.keeps_columns), 0)
        if not steps or not overrides(step := steps[place], Transform.refits):
            return Refits(self, X, y)
        if step.selects_columns:
            # All steps are then fitted to the chosen columns alone.
            shortcut = step.refits(X.numbers if isinstance(X, MixedTable) else X, y, weights)
            rest = self
        else:
            shortcut = None if place else step.refits(X, y, weights)
            rest = evolve(self, transforms=self.transforms[1:])
        return Refits(self, X, y) if shortcut is None else NarrowedRefits(self, X, y, step, shortcut, rest)

    def inner_fit(self, model: PipelineModel) -> tuple[Learner, PyTree]:
        return self.inner, model.model

    def inner_inputs(self, X: PyTree, y: PyTree) -> PyTree:
        return self._preprocess(X, y, None)[1]

    @property
    def has_fit_weighted(self) -> bool:
        return super().has_fit_weighted and all(step.has_fit_weighted for step in self.transforms)
