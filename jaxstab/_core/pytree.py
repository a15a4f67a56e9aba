"""Frozen dataclasses that are pytrees: floats are leaves, structure is static, and any leaf may be traced."""

import dataclasses
import functools
import inspect
import numbers
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

# A JAX array while traced, a NumPy array once back on the host.
Array: TypeAlias = jax.Array | np.ndarray
# An array or a number. It mentions `float`, so a `Module` field of this type has its ints converted.
Numeric: TypeAlias = Array | float | np.number
PyTree: TypeAlias = Any

_STATIC_WORDS = frozenset({"int", "bool", "str", "type"})
_CONTAINER_WORDS = frozenset({"None", "NoneType", "Optional", "Union", "tuple", "Tuple", "Sequence"})
_T = TypeVar("_T")
_M = TypeVar("_M", bound="Module")


def field(*, static: bool | Callable[[Any], bool] | None = None, **options: Any) -> Any:
    """A dataclass field, with dataclasses' options.

    `static` overrides what the annotation implies. It may be a function that decides from the value.
    """
    return dataclasses.field(metadata={**options.pop("metadata", {}), "static": static}, **options)


def _annotation_words(annotation: Any) -> set[str]:
    # Read as text, so that postponed annotations need no evaluation.
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"Literal\[.*?\]", "str", text)
    text = re.sub(r"Callable\[.*\]", "Callable", text)
    return {word.rsplit(".", 1)[-1] for word in re.findall(r"[A-Za-z_][\w.]*", text)} - _CONTAINER_WORDS


def _as_float(value: Any) -> Any:
    if isinstance(value, numbers.Real) and not isinstance(value, np.floating):
        return float(value)
    if isinstance(value, list | tuple) and all(isinstance(item, numbers.Real) for item in value):
        return np.asarray(value, float) if isinstance(value, list) else tuple(map(float, value))
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "iub":
        return value.astype(float)
    return value


def plain_values(array: Any) -> Any:
    """`array.tolist()`, except for times so fine that it would turn them into integers."""
    if array.dtype.kind in "mM" and isinstance(np.zeros((), array.dtype).item(), int):
        return list(array) if array.ndim else array[()]
    return array.tolist()


def _as_static(owner: Any, name: str, value: Any) -> Any:
    parts = value if isinstance(value, tuple | list) else (value,)
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        raise TypeError(
            f"{type(owner).__name__}.{name} is static, so it cannot be traced by jit, vmap or grad. "
            "Pass a Python value; to choose among several, give js.select a list of learners."
        )
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = plain_values(value)
    return tuple(value) if isinstance(value, list | range) else value


def is_static(cls: type["Module"], name: str, value: Any) -> bool:
    if name in cls._declared_static:
        declared = cls._declared_static[name]
        return declared(value) if callable(declared) else declared
    return isinstance(value, str) or (callable(value) and jax.tree_util.all_leaves([value]))


def _prepare_class_body(cls: Any) -> None:
    annotated = inspect.get_annotations(cls)
    class_variables = {
        name
        for base in cls.__mro__
        for name, annotation in inspect.get_annotations(base).items()
        if "ClassVar" in _annotation_words(annotation)
    }
    for name, value in list(vars(cls).items()):
        inherited = None if name in annotated else getattr(super(cls, cls), name, None)
        if name.startswith("_") or name in class_variables or isinstance(inherited, property):
            continue
        is_array = isinstance(value, np.ndarray | jax.Array)
        if name not in annotated and (is_array or isinstance(value, numbers.Number)):
            raise TypeError(
                f"{cls.__name__}.{name} has no annotation, so it would be neither a field nor "
                f"differentiable. Write `{name}: float = ...` (or int, for a static value)."
            )
        if name in annotated and not isinstance(value, dataclasses.Field) and type(value).__hash__ is None:
            setattr(cls, name, dataclasses.field(default_factory=functools.partial(lambda v: v, value)))


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Module:
    """Base of learners, losses, kernels, bounds and results.

    `float`, arrays and nested pytrees are leaves; `int`, `bool`, `str` and plain functions are static.
    In a nested pytree that holds functions, such as an Equinox module, only arrays and floats are leaves.
    Validate in `__post_init__`: rebuilding from leaves skips it, so a gradient may be negative.
    """

    _field_names: ClassVar[tuple[str, ...]] = ()
    _declared_static: ClassVar[dict[str, bool | Callable[[Any], bool]]] = {}
    _float_fields: ClassVar[frozenset[str]] = frozenset()
    # For a member, the methods that it describes. A subclass that replaces one cannot inherit the member.
    _describes: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _prepare_class_body(cls)
        if (validate := vars(cls).get("__post_init__")) is not None:
            cls.__post_init__ = _after_conversion(validate)  # type: ignore[assignment, method-assign]
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._field_names = tuple(f.name for f in fields)
        cls._float_fields = frozenset(f.name for f in fields if "float" in _annotation_words(f.type))
        cls._declared_static = {}
        for f in fields:
            words = _annotation_words(f.type)
            if f.metadata.get("static") is not None:
                cls._declared_static[f.name] = f.metadata["static"]
            elif words and words <= _STATIC_WORDS:
                cls._declared_static[f.name] = True
        for base in cls.__mro__:
            for name, methods in vars(base).get("_describes", {}).items():
                reset_if_stale(cls, base, name, *methods)
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
        )

    def __post_init__(self) -> None:
        static = []
        for name in self._field_names:
            if not hasattr(self, name):
                continue
            value = getattr(self, name)
            if is_static(type(self), name, value):
                static.append(name)
                value = _as_static(self, name, value)
            elif name in self._float_fields:
                value = _as_float(value)
            object.__setattr__(self, name, value)
        if not is_built_in(type(self)) and (fixed := _fixed_leaves(self, static)):
            vars(self)["_static_leaves"] = fixed
            static.append("_static_leaves")
        object.__setattr__(self, "_static_names", tuple(static))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A field that is newer than the pickle takes its default, and may be static.
        if not state.keys() >= set(self._field_names):
            Module.__post_init__(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __eq__(self, other: object) -> bool:
        mine, structure = jax.tree.flatten(self)
        theirs, other_structure = jax.tree.flatten(other)
        return bool(structure == other_structure) and all(map(_same_values, mine, theirs))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        shown = (
            f"{f.name}={_brief(getattr(self, f.name))}"
            for f in dataclasses.fields(self)  # type: ignore[arg-type]
            if f.repr and not (f.kw_only and getattr(self, f.name) is None)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _same_values(first: Any, second: Any) -> bool:
    # A failed result holds NaN, and still equals its copy.
    return np.array_equal(first, second, equal_nan=is_float(first) and is_float(second))


def _after_conversion(validate: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(validate)
    def post_init(self: Module) -> None:
        Module.__post_init__(self)
        validate(self)

    return post_init


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray | np.floating | jax.Array) and not isinstance(value, jax.core.Tracer):
        if value.ndim == 0 and value.dtype.kind == "f":
            return f"{float(value):.6g}"
        return np.array2string(np.asarray(value), precision=4, threshold=8, separator=", ")
    return value.__name__ if inspect.isfunction(value) else repr(value)


def _fixed_leaves(module: Module, static: list[str]) -> tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]:
    """For each field that mixes functions with arrays, as an Equinox module does: its static leaves."""
    found = []
    for name in module._field_names:
        if name in static or name in module._declared_static:
            continue
        leaves = jax.tree.leaves_with_path(getattr(module, name, None))
        if any(callable(leaf) for _, leaf in leaves):
            named = ((jax.tree_util.keystr(path), leaf) for path, leaf in leaves)
            fixed = tuple(each for each in named if callable(each[1]) or type(each[1]) in (int, bool, str))
            found.append((name, fixed))
    return tuple(found)


def _with_leaves(tree: PyTree, leaves: dict[str, Any]) -> PyTree:
    def at(path: Any, leaf: Any) -> Any:
        return leaves.get(jax.tree_util.keystr(path), leaf)

    return jax.tree.map_with_path(at, tree, is_leaf=lambda node: node is None)


def _flatten(module: Module) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
    values = vars(module)
    if "_static_names" not in values:  # a subclass with its own __init__
        Module.__post_init__(module)
    static = values["_static_names"]
    children = {name: getattr(module, name) for name in module._field_names if name not in static}
    for name, fixed in values.get("_static_leaves", ()):
        children[name] = _with_leaves(children[name], dict.fromkeys(dict(fixed)))
    return list(children.values()), tuple([(name, getattr(module, name)) for name in static])


def _flatten_with_keys(module: Module) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
    children, static = _flatten(module)
    keys = [jax.tree_util.GetAttrKey(name) for name in module._field_names if name not in dict(static)]
    return list(zip(keys, children, strict=True)), static


def _unflatten(cls: type[_M], static: tuple[tuple[str, Any], ...], children: Any) -> _M:
    module = object.__new__(cls)
    fixed = dict(static)
    dynamic = (name for name in cls._field_names if name not in fixed)
    vars(module).update(fixed, _static_names=tuple(fixed))
    vars(module).update(zip(dynamic, children, strict=True))
    for name, leaves in fixed.get("_static_leaves", ()):
        vars(module)[name] = _with_leaves(getattr(module, name), dict(leaves))
    return module


def is_built_in(definition: Any) -> bool:
    module = definition.__module__ or ""  # None for a function made by exec
    return module.partition(".")[0] == "jaxstab"


def reset_if_stale(cls: type, base: type, name: str, *methods: str) -> None:
    """Give `cls` the `name` of `base` if the one it inherits describes `methods` that it has replaced."""
    owner = next(each for each in cls.__mro__ if {name, *methods} & vars(each).keys())
    if name not in vars(owner):
        setattr(cls, name, getattr(base, name))


def undefined(module: Module, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(module).__name__} must define {method}.")


def evolve(module: _M, **changes: Any) -> _M:
    """`replace` without validation or conversion, for values that the library computed."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


class Span(Module):
    """Consecutive rows, which can be sliced where others must be gathered."""

    start: Array
    length: int


def indices(rows: Array | Span) -> Array:
    """The row numbers of a `Span`, or the index vector as it is."""
    return rows.start + jax.lax.iota(np.int32, rows.length) if isinstance(rows, Span) else rows


def take(tree: PyTree, index: Any) -> PyTree:
    """Index every leaf along its first axis."""

    def rows(leaf: Array) -> Array:
        if not isinstance(index, Span):
            return leaf[index]
        if index.length == len(leaf):
            return leaf
        return jax.lax.dynamic_slice_in_dim(leaf, index.start, index.length, allow_negative_indices=False)

    return jax.tree.map(rows, tree)


def tree_where(condition: Any, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def shaped(rows: int, tree: PyTree) -> PyTree:
    """The shapes and types of so many rows like these."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), tree)


def not_none(value: _T | None) -> _T:
    """An optional value that has been filled in by now."""
    assert value is not None
    return value


def is_given(value: Any) -> bool:
    return value is not None


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def row_count(tree: PyTree) -> int:
    return int(jax.tree.leaves(tree)[0].shape[0])


def is_tracing() -> bool:
    """Whether the caller is inside jit, vmap or grad, even if only a closure holds the tracer."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != jax.extend.core.get_opaque_trace_state())


def is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
