"""The user's code: the outer variables that it reads, and its traces."""

import dis
import functools
import hashlib
import math
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxstab._core.keys import storable
from jaxstab._core.pytree import Module, is_built_in
from jaxstab._runtime.device import DECOMPOSITIONS, LAPACK_BATCH_WORK, Device, decomposition_work

# Their other parameters are rules for grad and vmap, which are new functions in every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
# For other decompositions, such as an SVD, jaxlib counts up to ten times the work.
_CHEAP_DECOMPOSITIONS = ("lu", "cholesky", "triangular_solve")


def digest(value: Any) -> Hashable:
    array = np.asarray(storable(value))
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, digest(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    steps: list[Hashable] = [tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))]
    for equation in jaxpr.eqns:
        # A reduction keeps the function that it traced, beside the trace.
        parameters = [(key, value) for key, value in equation.params.items() if key != "computation"]
        if equation.primitive.name in _WITH_RULES:
            parameters = [(key, value) for key, value in parameters if isinstance(value, ClosedJaxpr | Jaxpr)]
        atoms = tuple(map(name, (*equation.invars, *equation.outvars)))
        steps.append((equation.primitive, equation.ctx, atoms, fingerprint(tuple(parameters))))
    return (*steps, tuple(map(name, jaxpr.outvars)))


def fingerprint(value: Any) -> Hashable:
    """A key that two jaxprs share only if they compute the same, from the same constants."""
    if isinstance(value, ClosedJaxpr):
        return _of_jaxpr(value.jaxpr), tuple(map(digest, value.consts))
    if isinstance(value, Jaxpr):
        return _of_jaxpr(value)
    if isinstance(value, tuple):
        return tuple(map(fingerprint, value))
    return value if isinstance(value, Hashable) else object()


def _copy_literals(jaxpr: Jaxpr) -> None:
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
                atom.val = np.array(atom.val)
        for inner in jaxprs_in_params(equation.params):
            _copy_literals(inner)


def with_own_constants(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, fit to be kept. While JAX's copy of a NumPy array lives, new traces get it for the array."""
    _copy_literals(jaxpr.jaxpr)
    return jaxpr.replace(consts=[np.array(c) if isinstance(c, np.ndarray) else c for c in jaxpr.consts])


def _batch_shape(equation: Any) -> tuple[int, ...]:
    return max((atom.aval.shape for atom in equation.invars), key=len)[:-2]


def _looped(equation: Any) -> Any:
    """A batched decomposition, as a loop over its matrices."""
    batch = _batch_shape(equation)
    count = math.prod(batch)

    def decompose(operands: list[jax.Array]) -> Any:
        return equation.primitive.bind(*operands, **equation.params)

    def loop(*operands: jax.Array) -> Any:
        stacked = [each.reshape(count, *each.shape[len(batch) :]) for each in operands]
        found = jax.lax.map(decompose, stacked)
        return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), found)

    (call,) = jax.make_jaxpr(jax.jit(loop))(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _is_split(equation: Any) -> bool:
    """Whether jaxlib would spread this equation, or one inside it, over its pool of threads."""
    if equation.primitive.name in DECOMPOSITIONS:
        factor = 1 if equation.primitive.name in _CHEAP_DECOMPOSITIONS else 10
        work = factor * decomposition_work(equation)
        return math.prod(_batch_shape(equation)) > 1 and work > LAPACK_BATCH_WORK
    return any(_is_split(each) for inner in jaxprs_in_params(equation.params) for each in inner.eqns)


def _unsplit(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_unsplit(value.jaxpr))
    if isinstance(value, tuple) and any(isinstance(each, ClosedJaxpr | Jaxpr) for each in value):
        return jax.tree.map(_unsplit, value)
    if not isinstance(value, Jaxpr):
        return value

    def rewritten(equation: Any) -> Any:
        if not _is_split(equation):
            return equation
        if equation.primitive.name in DECOMPOSITIONS:
            return _looped(equation)
        return equation.replace(params={key: _unsplit(each) for key, each in equation.params.items()})

    return value.replace(eqns=list(map(rewritten, value.eqns)))


def in_small_batches(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, with loops for the batches of LAPACK calls that can deadlock jaxlib 0.10 on a CPU."""
    return _unsplit(jaxpr) if Device.current().is_cpu and jax.__version_info__ < (0, 12) else jaxpr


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


def user_code(structure: Any, static: tuple[Any, ...] = ()) -> tuple[Any, ...]:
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
    if not (callable(value) and _is_pure(getattr(value, "__module__", None))):
        return None
    # JAX's `Partial` keeps a `functools.partial` in an object of its own.
    return (value.fun,) if isinstance(getattr(value, "fun", None), functools.partial) else ()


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
