"""The user's code in a stage's arguments, and the outer variables that it reads."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxstab._core.pytree import Module, is_built_in
from jaxstab._runtime.jaxprs import digest

# Their functions depend on nothing but arguments and closures.
_PURE_PACKAGES = ("jaxstab", "jax", "jaxlib", "optax", "numpy", "math", "builtins")
_IMMUTABLE = (int, float, complex, str, bytes, range, types.NoneType, np.number, np.bool_, np.dtype)
# Those of their functions that do read something else.
_IMPURE_NAMES = frozenset({"open", "globals", "eval", "load", "loadtxt", "genfromtxt", "fromfile"})


def _is_pure(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _PURE_PACKAGES


def _callables(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _callables(item)
    elif callable(value):
        yield value


def _static_parts(structure: Any) -> Iterator[Any]:
    if (node := structure.node_data()) is None:
        return
    cls, static = node
    yield from _callables(static) if _parts(cls) == () else (cls, static)
    for child in structure.children():
        yield from _static_parts(child)


def user_code(structure: Any, static: tuple[Any, ...]) -> tuple[Any, ...]:
    """The classes and functions in a tree's structure, or among `static` values, that may read variables."""
    found = {id(part): part for part in (*_static_parts(structure), *_callables(static))}
    return tuple(part for part in found.values() if _parts(part) != ())


@functools.lru_cache(maxsize=512)
def _outer_names(code: types.CodeType) -> tuple[tuple[str, str], ...]:
    own = [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    inner = [
        name for each in code.co_consts if isinstance(each, types.CodeType) for name in _outer_names(each)
    ]
    return tuple(dict.fromkeys(own + inner))


def _read_by(function: types.FunctionType) -> Iterator[Any]:
    yield from (cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())
    if _is_pure(function.__globals__.get("__name__")):
        return
    yield from (function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values())
    yield from vars(function).values()
    for operation, name in _outer_names(function.__code__):
        if operation == "IMPORT_NAME":
            yield sys.modules.get(name)
        elif name in _IMPURE_NAMES:
            yield object()
        elif operation == "LOAD_GLOBAL":
            yield function.__globals__.get(name)


def _members(cls: type) -> Iterator[Any]:
    yield from cls.__bases__
    for name, member in vars(cls).items():
        is_bookkeeping = name.startswith("__") or name in vars(Module)
        if name == "__call__" or not is_bookkeeping:
            yield member


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What `value` depends on, or None if that cannot be listed."""
    if isinstance(value, (*_IMMUTABLE, types.CodeType)):
        return ()
    if isinstance(value, jax.Array):
        return None if isinstance(value, jax.core.Tracer) else ()
    if isinstance(value, tuple | frozenset):
        return (type(value), *value)
    if type(value) is list:
        return (list, *value)
    if type(value) is dict:
        return (dict, *value, *value.values())
    if isinstance(value, Module):
        return (type(value), *vars(value).values())
    if isinstance(value, types.FunctionType):
        return tuple(_read_by(value))
    if isinstance(value, types.MethodType):
        return (value.__func__, value.__self__)
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, types.ModuleType):
        return () if _is_pure(value.__name__) else None
    if isinstance(value, type) and issubclass(value, Module) and not is_built_in(value):
        return tuple(_members(value))
    if isinstance(value, type) and issubclass(value, np.generic):
        return ()
    return () if callable(value) and _is_pure(getattr(value, "__module__", None)) else None


class Snapshot:
    """All that some code can reach by name. While `key` is the same, and not None, so is the code's trace."""

    def __init__(self, code: tuple[Any, ...]) -> None:
        # These are held, so that no other object takes one's id.
        self._values = list(code)
        self.key = self._contents()

    def _contents(self) -> dict[int, Any] | None:
        contents: dict[int, Any] = {}
        for value in self._values:  # which grows
            if id(value) in contents:
                continue
            if type(value) is np.ndarray and not value.dtype.hasobject:
                contents[id(value)] = digest(value)
            elif (parts := _parts(value)) is None:
                return None
            else:
                contents[id(value)] = tuple(map(id, parts))
                self._values += parts
        return contents
