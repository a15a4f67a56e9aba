"""Hyperparameters: their constraints, their values for each column, and their dotted names."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, is_concrete, is_float, is_static


class Constraint(NamedTuple):
    words: str
    allows: Callable[[Any], Any]

    def require(self, owner: Module, name: str, value: Any) -> None:
        if not is_concrete(value):
            return
        number = np.asarray(value)
        if number.dtype.kind not in "iuf" or not np.all(self.allows(number)):
            raise ValueError(f"{type(owner).__name__}'s {name} must be {self.words}; got {value!r}.")


POSITIVE = Constraint("finite and positive", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Constraint("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
SHARE = Constraint("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
COUNT = Constraint("a positive integer", lambda x: isinstance(x[()], numbers.Integral) and x > 0)


class ByName(Module):
    """A penalty given as a mapping: its `values` for the named `columns`, and its value for all `others`.

    The reader of X fills in `places`: for each column, the position of its value in `entries`.
    """

    columns: tuple[Any, ...] = field(static=True)
    values: Array
    others: float = 1.0
    places: tuple[int, ...] | None = field(default=None, compare=False)

    @staticmethod
    def of(mapping: Any) -> "ByName":
        named = dict(mapping.items())
        others = named.pop(..., 1.0)
        columns = tuple(column.item() if isinstance(column, np.generic) else column for column in named)
        return ByName(columns, _as_vector(list(named.values())), others)

    @property
    def entries(self) -> Array:
        return namespace(self).append(self.values, self.others)

    @property
    def known_places(self) -> np.ndarray:
        if self.places is None:
            raise ValueError(
                "A penalty by name must be in the learner that js.fit or a workflow gets, which reads the "
                'names. In Tuned, give the grid for "alpha.others".'
            )
        return np.array(self.places)

    def __repr__(self) -> str:
        values = self.entries.tolist() if is_concrete(self) else self.entries
        return repr(dict(zip((*self.columns, ...), values, strict=False))).replace("Ellipsis", "...")


def _as_vector(values: Any) -> Array:
    vector = np.asarray(values) if is_concrete(values) else jnp.asarray(values)
    return vector.astype(float) if vector.dtype.kind in "iu" else vector


def is_by_name(node: Any) -> bool:
    return isinstance(node, ByName)


def has_names(learner: PyTree) -> bool:
    return any(map(is_by_name, jax.tree.leaves(learner, is_by_name)))


def with_places(learner: PyTree, places: Callable[[ByName], Any]) -> PyTree:
    def placed(node: Any) -> Any:
        return evolve(node, places=tuple(map(int, places(node)))) if is_by_name(node) else node

    return jax.tree.map(placed, learner, is_leaf=is_by_name) if has_names(learner) else learner


class Constrained(Module):
    """A module whose fields obey its `_constraints`. One whose default is None may be None.

    With `_by_column`, its `alpha` may hold a penalty for each column, any of which may be 0.
    """

    _constraints: ClassVar[dict[str, Constraint]] = {}
    _by_column: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self._by_column:
            given = vars(self)["alpha"]
            if hasattr(given, "items"):
                vars(self)["alpha"] = ByName.of(given)
            elif np.iterable(given):
                vars(self)["alpha"] = _as_vector(given)
        for name in self._constraints:
            value, constraint = self._constrained(name)
            if value is not None or getattr(type(self), name) is not None:
                constraint.require(self, name, value)

    def _is_by_column(self, name: str) -> bool:
        value = getattr(self, name)
        return self._by_column and name == "alpha" and (is_by_name(value) or np.ndim(value) > 0)

    def _constrained(self, name: str) -> tuple[Any, Constraint]:
        value = getattr(self, name)
        if self._is_by_column(name):
            return value.entries if is_by_name(value) else value, NON_NEGATIVE
        return value, self._constraints[name]

    def _penalty(self: Any, X: Array) -> Array:
        """`alpha` as one number, or as a vector over the columns of X."""
        penalty = self.alpha
        if is_by_name(penalty):
            penalty = penalty.entries[penalty.known_places]
        if np.shape(penalty) not in ((), X.shape[1:]):
            raise ValueError(
                f"{type(self).__name__}'s alpha must be one number, or one for each of its "
                f"{X.shape[1]} columns; it has shape {np.shape(penalty)}. For a grid, use js.select."
            )
        return jnp.asarray(penalty, jnp.result_type(X, 1.0))

    def _constraint_flags(self) -> Flags:
        flags = Flags()
        for name in self._constraints:
            value, (words, allows) = self._constrained(name)
            if value is not None and not is_static(type(self), name, value):
                cause = f"{type(self).__name__}'s {name} is not {words}"
                allowed = jnp.all(allows(jnp.asarray(value)))
                flags = flags.add(Kind("bad-hyperparameter", cause, "Correct it."), ~allowed)
        return flags

    def _require_scalars(self) -> None:
        """For `fit`: the constructor accepts an array, which vmap may map over."""
        for name in self._constraints:
            if not self._is_by_column(name) and np.ndim(getattr(self, name)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be one number. "
                    "For a grid, use js.select or jax.vmap."
                )


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def float_parameters(learner: PyTree) -> dict[str, Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(learner) if is_float(leaf)}


def with_leaves(learner: PyTree, values: Mapping[str, Array]) -> PyTree:
    """Set float hyperparameters, without validation."""
    return jax.tree.map_with_path(lambda path, leaf: values.get(_name(path), leaf), learner)


def _with_value(node: Any, steps: list[str], value: Any, name: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(node, Module) and step in node._field_names:
        changed: Any = node.replace(**{step: _with_value(getattr(node, step), rest, value, name)})
        if isinstance(node, Constrained) and node._is_by_column(step) and not changed._is_by_column(step):
            raise ValueError(
                f"One number for {name!r} would replace the penalty of every column. List a vector for each "
                f"candidate; or give the penalty by name, and a grid for {name + '.others'!r}."
            )
        return changed
    if isinstance(node, tuple) and step.isdigit() and int(step) < len(node):
        k = int(step)
        return (*node[:k], _with_value(node[k], rest, value, name), *node[k + 1 :])
    fields = ", ".join(each for each in getattr(node, "_field_names", ()) if each[0] != "_") or "none"
    raise ValueError(
        f"There is no hyperparameter {name!r}: the fields of {type(node).__name__} are {fields}."
    )


def with_values(learner: Any, values: Mapping[str, Any]) -> Any:
    """Set any hyperparameters, static ones too, through the constructors."""
    for name, value in values.items():
        learner = _with_value(learner, name.split("."), value, name)
    return learner
