"""Objects as plain data, read from attributes alone and never by the library's own encoder."""

import dataclasses
import datetime
import functools

import jax
import numpy as np

import jaxstab as js


def _parts_of(value):
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "get_params"):
        return vars(value)
    if isinstance(value, dict):
        return {repr(key): item for key, item in value.items()}
    if isinstance(value, tuple | list):
        return {"length": len(value), **dict(enumerate(value))}
    return None


def contents(value, path=""):
    """Every type and value inside `value`, by its path."""
    if (parts := _parts_of(value)) is not None:
        found = {path: type(value).__name__}
        for name, part in parts.items():
            found |= contents(part, f"{path}.{name}")
        return found
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return {path: f"{value.dtype}{list(value.shape)} {np.asarray(value).ravel().tolist()}"}
    if value is None or isinstance(value, bool | int | float | str | datetime.datetime):
        return {path: repr(value)}
    if isinstance(value, jax.tree_util.PyTreeDef):
        return contents(value.unflatten(range(value.num_leaves)), path)
    return {path: f"function {value.__name__}"}


def readings(result):
    """The numbers and words that a result works out from its fields when asked."""
    found = {}
    for name in dir(type(result)):
        if name.startswith("_") or not isinstance(
            getattr(type(result), name), property | functools.cached_property
        ):
            continue
        try:
            value = getattr(result, name)
        except (AttributeError, ValueError, js.ResultError):
            continue
        if isinstance(value, str | int | float | np.generic | np.ndarray):
            found[name] = np.asarray(value).tolist()
    return found
