"""A classifier's `class_weight`: given by label, or balanced afresh in each fit."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Module, field, is_given
from jaxstab._learners.base import BuiltInLearner, optional_weights

BALANCED = "balanced"


def class_weight_field() -> Any:
    """Static, so that `tune` leaves it alone. While None it leaves a stored learner's structure as it was."""
    return field(static=is_given, default=None, kw_only=True, metadata={"added": True})


def _is_label_and_weight(pair: Any) -> bool:
    weight = pair[1] if isinstance(pair, tuple) and len(pair) == 2 else None
    return isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf


class ClassWeighted(BuiltInLearner):
    """A classifier that declares a `class_weight_field`. A mapping is kept as pairs, which can be hashed."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        given = self.class_weight
        if given is None or (isinstance(given, str) and given == BALANCED):
            return
        pairs = tuple(given.items()) if hasattr(given, "items") else given
        if not (isinstance(pairs, tuple) and all(map(_is_label_and_weight, pairs))):
            raise ValueError(
                f'{type(self).__name__}\'s class_weight must be "balanced", or a dict from labels to plain '
                f"numbers that are finite and at least 0; got {given!r}."
            )
        plain = ((label.item() if isinstance(label, np.generic) else label, float(w)) for label, w in pairs)
        object.__setattr__(self, "class_weight", tuple(sorted(plain, key=repr)))

    def _row_weights(self: Any, y: Array, weights: Array | None, dtype: Any) -> Array | None:
        """The rows' weights times their classes'. Balancing gives each class present an equal total."""
        weights = optional_weights(self, weights, dtype)
        if self.class_weight is None:
            return weights
        members = self._one_hot(jnp.ravel(y), dtype)
        weights = jnp.ones(len(members), dtype) if weights is None else weights
        if self.class_weight == BALANCED:
            totals = weights @ members
            equal_total = jnp.sum(totals) / jnp.sum(totals > 0, dtype=dtype)
            return weights * (members @ safe_divide(equal_total, totals))
        labels = self.classes if isinstance(self.classes, tuple) else range(members.shape[1])
        given = dict(self.class_weight)
        if unknown := [label for label in given if label not in labels]:
            raise ValueError(f"class_weight names {unknown[0]!r}, but the classes are {list(labels)}.")
        return weights * (members @ np.asarray([given.get(label, 1.0) for label in labels], dtype))


class Balance(Module):
    """How balanced class weights move when rows are removed. `weights` are the rows' own."""

    members: Array  # (rows, classes)
    weights: Array

    @staticmethod
    def of(learner: Any, y: Array, weights: Array | None, dtype: Any) -> "Balance | None":
        if learner.class_weight != BALANCED:
            return None
        weights = jnp.ones(len(y), dtype) if weights is None else jnp.asarray(weights, dtype)
        return Balance(learner._one_hot(y, dtype), weights)

    def growth(self, is_kept: Array) -> Array:
        """The relative change in each class's weight, of shape (classes, refits), without cancellation."""
        by_class = (self.weights[:, None] * self.members).T
        kept, lost = (by_class @ mask.astype(by_class.dtype) for mask in (is_kept, ~is_kept))
        all_kept, all_lost = (jnp.sum(part, axis=0, keepdims=True) for part in (kept, lost))
        growth = safe_divide(lost * all_kept - all_lost * kept, (all_kept + all_lost) * kept)
        before, after = (jnp.sum(t > 0, axis=0, keepdims=True, dtype=kept.dtype) for t in (kept + lost, kept))
        return growth + (1 + growth) * safe_divide(before - after, after)
