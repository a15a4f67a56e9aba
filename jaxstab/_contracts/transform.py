"""What a step of a pipeline is."""

from typing import ClassVar

from jaxstab._contracts.inputs import Intake
from jaxstab._contracts.learner import overrides
from jaxstab._core.pytree import Array, Module, PyTree, undefined


class TransformRefits(Module):
    """What a transform prepared from all rows, from which it has its state without some of them."""

    def state_without(self, removed: Array) -> PyTree:
        """What `fit` returns without these rows. The vector may be padded with the number of rows."""
        raise undefined(self, "state_without")

    def flops(self) -> float:
        """About how many operations one `state_without` takes."""
        return 0.0


class Transform(Module):
    """Two pure JAX functions, `fit` and `apply`, with their hyperparameters as annotated fields.

    Class attributes that a transform may set, and that a new `fit` or `apply` must set again:

    - `symmetric`: the order of the rows does not matter.
    - `keeps_columns`: it treats each column of numbers alone, and at most shifts it, scales it and fills its
      gaps with its mean.
    - `selects_columns`: it picks columns, the same whether or not such steps came first, and keeps them all
      when it is given no others.
    """

    symmetric: ClassVar[bool] = False
    keeps_columns: ClassVar[bool] = False
    selects_columns: ClassVar[bool] = False
    _describes: ClassVar = {
        "fit_weighted": ("fit",),
        **dict.fromkeys(("symmetric", "keeps_columns", "selects_columns", "refits"), ("fit", "apply")),
    }

    def fit(self, X: PyTree, y: PyTree) -> PyTree:
        """What `apply` needs to know of these rows, as any pytree of arrays. By default, nothing."""
        return None

    def apply(self, state: PyTree, x: PyTree) -> PyTree:
        """One input, transformed."""
        raise undefined(self, "apply(self, state, x)")

    def fit_weighted(self, X: PyTree, y: PyTree, weights: Array) -> PyTree:
        """Optional: `fit`, counting each row as often as its weight says. A call with `weights=` needs it."""
        if not overrides(self, Transform.fit):
            return None
        raise undefined(self, "fit_weighted")

    def refits(self, X: PyTree, y: PyTree, weights: Array | None) -> TransformRefits | None:
        """Optional: a fast path, or None. With `selects_columns`, X is as yet unfilled and unscaled."""
        return None

    def intake(self, later: Intake) -> Intake:
        """Optional: what X may hold at this step, given what the `later` steps take. By default, numbers."""
        return Intake()

    def for_classes(self, count: int) -> "Transform":
        """Optional: the step to use when y holds labels of `count` classes, or values if that is 0."""
        return self

    @property
    def has_fit_weighted(self) -> bool:
        """Whether `fit_weighted` may be called."""
        return not overrides(self, Transform.fit) or overrides(self, Transform.fit_weighted)
