"""A learner's hyperparameters by dotted name, such as "kernel.lengthscale"."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxstab._core.pytree import Array, Module, PyTree, is_float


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
