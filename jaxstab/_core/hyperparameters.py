"""Hyperparameters: their constraints and their dotted names."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.pytree import Array, Module, PyTree, is_concrete, is_float, is_static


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


class Constrained(Module):
    """A module whose `_constraints` name fields. One whose default is None may be None."""

    _constraints: ClassVar[dict[str, Constraint]] = {}

    def __post_init__(self) -> None:
        for name, constraint in self._constraints.items():
            value = getattr(self, name)
            if value is not None or getattr(type(self), name) is not None:
                constraint.require(self, name, value)

    def _constraint_flags(self) -> Flags:
        flags = Flags()
        for name, (words, allows) in self._constraints.items():
            value = getattr(self, name)
            if value is not None and not is_static(type(self), name, value):
                cause = f"{type(self).__name__}'s {name} is not {words}"
                allowed = jnp.all(allows(jnp.asarray(value)))
                flags = flags.add(Kind("bad-hyperparameter", cause, "Correct it."), ~allowed)
        return flags

    def _require_scalars(self) -> None:
        """For `fit`: the constructor accepts an array, which vmap may map over."""
        for name in self._constraints:
            if np.ndim(getattr(self, name)):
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
        return node.replace(**{step: _with_value(getattr(node, step), rest, value, name)})
    if isinstance(node, tuple) and step.isdigit() and int(step) < len(node):
        return tuple(
            _with_value(item, rest, value, name) if k == int(step) else item for k, item in enumerate(node)
        )
    fields = ", ".join(each for each in getattr(node, "_field_names", ()) if each[0] != "_") or "none"
    raise ValueError(
        f"There is no hyperparameter {name!r}: the fields of {type(node).__name__} are {fields}."
    )


def with_values(learner: Any, values: Mapping[str, Any]) -> Any:
    """Set any hyperparameters, static ones too, through the constructors."""
    for name, value in values.items():
        learner = _with_value(learner, name.split("."), value, name)
    return learner
