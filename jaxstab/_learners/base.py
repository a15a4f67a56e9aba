"""What the built-in learners share: checks, class weights, linear models and kernel matrices."""

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import Constrained
from jaxstab._core.numerics import read_weights, safe_divide, unit_weights
from jaxstab._core.pytree import Array, Module, PyTree, field, is_given
from jaxstab._runtime.device import Device
from jaxstab.kernels import Linear, _as_kernel


def optional_weights(owner: Module, weights: Array | None, dtype: Any) -> Array | None:
    return None if weights is None else read_weights(owner, weights, dtype)


def tile_size(bytes_each: int, most: int = sys.maxsize) -> int:
    """How many items fit in the device's tile, from 1 to `most`."""
    return max(1, min(Device.current().tile_bytes // bytes_each, most))


def in_chunks(function: Callable[..., PyTree], width: int, *arrays: Array) -> PyTree:
    """`function` on at most `width` entries at a time. The last entry is repeated to fill the last chunk."""
    count = len(arrays[0])
    if count <= width:
        return function(*arrays)
    index = jnp.minimum(jnp.arange(count + -count % width), count - 1).reshape(-1, width)
    results = jax.lax.map(lambda chunk: function(*chunk), [jnp.asarray(a)[index] for a in arrays])
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:count], results)


class BuiltInLearner(Constrained, Learner):
    symmetric = True
    fit_metadata: ClassVar[tuple[str, ...]] = ("weights",)

    def input_flags(self, X: PyTree, y: PyTree) -> Flags:
        return self._constraint_flags()

    def _row_weights(self, y: Array, weights: Array | None, dtype: Any) -> Array | None:
        return optional_weights(self, weights, dtype)

    def _require_table(self, X: Any, y: Any) -> None:
        if getattr(X, "ndim", None) != 2 or not hasattr(y, "ndim") or y.ndim > 2:
            raise ValueError(
                f"{type(self).__name__} needs X as one table of rows and columns, and y as an array."
            )

    def _read_table(self, X: Array, y: Array, weights: Array | None = None) -> tuple[Array, Array | None]:
        """X and the rows' weights, as floats."""
        self._require_table(X, y)
        self._require_scalars()
        X = jnp.asarray(X, jnp.result_type(X, 1.0))
        return X, self._row_weights(y, weights, X.dtype)

    def _targets(self, y: Array, dtype: Any) -> Array:
        """y as floats, or for a classifier as a column of 0 and 1 for each class."""
        return jnp.asarray(y, dtype) if self.output == "value" else self._one_hot(y, dtype)

    def _one_hot(self, y: Array, dtype: Any) -> Array:
        count = self.class_count(y)
        # Targets, residuals and held-out scores each take a column for each class.
        Device.current().require_room(
            f"{type(self).__name__} with {len(y):,} rows and {count:,} classes",
            8.0 * len(y) * count * np.dtype(dtype).itemsize,
            "Merge rare classes, or use fewer rows. If y is a quantity, use a regressor.",
        )
        return jax.nn.one_hot(jnp.asarray(y, jnp.int32), count, dtype=dtype)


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

    def growth(self, is_kept: Array) -> Array:
        """The relative change in each class's weight, of shape (classes, refits), without cancellation."""
        by_class = (self.weights[:, None] * self.members).T
        kept, lost = (by_class @ mask.astype(by_class.dtype) for mask in (is_kept, ~is_kept))
        all_kept, all_lost = (jnp.sum(part, axis=0, keepdims=True) for part in (kept, lost))
        growth = safe_divide(lost * all_kept - all_lost * kept, (all_kept + all_lost) * kept)
        before, after = (jnp.sum(t > 0, axis=0, keepdims=True, dtype=kept.dtype) for t in (kept + lost, kept))
        return growth + (1 + growth) * safe_divide(before - after, after)


class LinearModel(NamedTuple):
    """Its scores are `(x − x_mean) @ coef + level`. `status` is 0 for a good fit."""

    coef: Array
    x_mean: Array
    level: Array
    status: Array

    @property
    def intercept(self) -> Array:
        return self.level - self.x_mean @ self.coef

    def scores(self, X: Array) -> Array:
        return (X - self.x_mean[None]) @ self.coef + self.level[None]


class LinearLearner(BuiltInLearner):
    def predict(self, model: LinearModel, x: Array) -> Array:
        return (x - model.x_mean) @ model.coef + model.level

    def converged(self, model: LinearModel) -> Array:
        return model.status == 0

    def fit_status(self, model: LinearModel) -> Array:
        return super().fit_status(model) | model.status

    def _as_floats(self, X: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array]:
        X, weights = self._read_table(X, y, weights)
        return X, jnp.asarray(y, X.dtype), unit_weights(len(X), X.dtype) if weights is None else weights


class KernelLearner(BuiltInLearner):
    """A learner that declares the field `kernel`."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        _as_kernel(self.kernel)

    def _shifted(self: Any, X: Array, weights: Array | None) -> tuple[Array, Array]:
        """The rows less an origin, and that origin. It is 0 unless moving it changes no fit."""
        if not (self.intercept and type(self.kernel) is Linear):
            return X, jnp.zeros(X.shape[1], X.dtype)
        kept = None if weights is None else weights[:, None] > 0
        origin = jax.lax.stop_gradient(jnp.mean(X, axis=0, where=kept))
        return X - origin[None], origin

    def _gram(self: Any, X: Array, copies: int) -> Array:
        """The kernel matrix, if the device can hold `copies` of it."""
        n = len(X)
        Device.current().require_room(
            f"{type(self).__name__}'s {n:,}×{n:,} kernel matrix, with its working space,",
            float(copies) * n**2 * X.dtype.itemsize,
            "Use fewer rows, or Ridge or Logistic on explicit features.",
        )
        return _as_kernel(self.kernel).matrix(X)

    def _similarities(self: Any, x: Array, X: Array) -> Array:
        return _as_kernel(self.kernel).matrix(x[None], X)[0]

    def input_flags(self: Any, X: Array, y: Array) -> Flags:
        return self._constraint_flags() | _as_kernel(self.kernel).input_flags()
