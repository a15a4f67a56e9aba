"""Results that convert to and from plain dicts, and what their guarantees were made for."""

import dataclasses
import datetime
import functools
import html
import json
import math
import numbers
import re
import types
import zlib
from collections.abc import Iterator
from typing import Any, Self, get_args

import jax
import numpy as np

from jaxstab._core.flags import Flagged, Flags, Kind, Wording, for_console
from jaxstab._core.numerics import namespace, stop_gradient
from jaxstab._core.pytree import (
    Array,
    Module,
    _flatten_with_keys,
    _unflatten,
    evolve,
    field,
    is_built_in,
    is_concrete,
    is_float,
    is_static,
)

FORMAT_VERSION = 1


class Record(Flagged):
    """Base of every result."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        describe: Any = cls.__repr__
        cls.__repr__ = functools.wraps(describe)(lambda self: for_console(describe(self)))  # type: ignore[method-assign]

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers, fit for strict JSON, with a `format_version`."""
        return {"format_version": FORMAT_VERSION, **_encode(self, strict=True)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        result = from_dict(stored)
        if not isinstance(result, cls):
            raise TypeError(f"This dict holds a {type(result).__name__}, not a {cls.__name__}.")
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle can hold what plain data cannot, such as a learner's functions.
        return from_dict, ({"format_version": FORMAT_VERSION, **_encode(self, strict=False)},)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def from_dict(stored: dict[str, Any]) -> Any:
    """Rebuild any result from its `to_dict()`. It imports nothing: define your own learner's class first.

    >>> constants = js.Constants(100, uniform=0.01, range=(0, 1))
    >>> js.from_dict(constants.to_dict()) == constants
    True
    """
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This release reads results of format_version {FORMAT_VERSION}; got {version!r}. "
            "Pass the dict that to_dict() returned, or upgrade jaxstab if a later release wrote it."
        )
    try:
        return _decode(stored)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        what = f"lacks the key {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise _damaged(f"result {what}") from error


def _damaged(what: str) -> ValueError:
    return ValueError(f"The stored {what}, so it is damaged. Pass all that to_dict() returned, unchanged.")


# Pickles name this function, so it must be found under its public name whatever file holds it.
from_dict.__module__ = "jaxstab"


def _type_name(cls: type) -> str:
    # The library's classes are stored without their module, which is free to move.
    return cls.__qualname__ if is_built_in(cls) else f"{cls.__module__}:{cls.__qualname__}"


def _types(base: type = Module) -> dict[str, Any]:
    """The subclasses by their stored name. A notebook's latest definition wins."""
    found = {}
    pending = [base]
    while pending:
        cls = pending.pop(0)
        found[_type_name(cls)] = cls
        pending.extend(type.__subclasses__(cls))
    return found


def register_for_export() -> None:
    """Let `jax.export` serialise functions that take or return the classes defined so far."""
    for name, cls in _types().items():
        if cls is not Module:
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=f"jaxstab.{name}",
                serialize_auxdata=lambda static: json.dumps(_encode(static, strict=True)).encode(),
                deserialize_auxdata=lambda text: _decode(json.loads(text)),
            )


def _find_type(name: str, base: type = Module) -> Any:
    found = _types(base).get(name)
    if found is None:
        raise ValueError(
            f"The stored result holds a {name}, which is not defined. Import or define it first."
        )
    return found


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    head = {"type": "array", "dtype": array.dtype.name, "shape": list(array.shape)}
    if array.dtype == bool:
        return {**head, "true": np.flatnonzero(array).tolist()}
    values = array.ravel().tolist()
    return {**head, "values": values if np.isfinite(array).all() else [str(value) for value in values]}


def _decode_array(stored: dict[str, Any]) -> Any:
    if "true" in stored:
        array = np.zeros(math.prod(stored["shape"]), bool)
        array[stored["true"]] = True
    elif None in stored["values"] or len(stored["values"]) != math.prod(stored["shape"]):
        raise _damaged("result lacks values of an array")
    else:
        array = np.array(stored["values"], stored["dtype"])
    return array.reshape(stored["shape"])[()]


def _encode(value: Any, strict: bool) -> Any:
    def each(items: Any) -> dict[str, Any]:
        return {name: _encode(item, strict) for name, item in items}

    if isinstance(value, Module):
        children, static = _flatten_with_keys(value)
        fields = each((key.name, child) for key, child in children)
        stored = {"type": _type_name(type(value)), "fields": fields, "static": each(static)}
        if isinstance(value, Flagged) and value._wording is not None:
            stored["wording"] = each(vars(value._wording).items())
        return stored
    if isinstance(value, Kind):
        return {"type": "flag", "fields": dataclasses.asdict(value)}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biuf":
        return _encode_array(np.asarray(value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, datetime.date):
        kind = "datetime" if isinstance(value, datetime.datetime) else "date"
        return {"type": kind, "value": value.isoformat()}
    if isinstance(value, np.datetime64):
        return {"type": "datetime64", "value": str(value)}
    if type(value) in (tuple, list):
        return {"type": type(value).__name__, "items": [_encode(item, strict) for item in value]}
    if type(value) is dict:
        return {"type": "dict", "items": [_encode(item, strict) for item in value.items()]}
    if strict and isinstance(value, tuple) and hasattr(value, "_fields"):  # a certificate's model
        return {"type": "named", "name": _type_name(type(value)), "fields": each(value._asdict().items())}  # type: ignore[attr-defined]
    if strict:
        raise TypeError(
            f"This result holds {value!r}, which is no plain data. Pickle the result instead, "
            "or store the parts that you need."
        )
    return {"type": "object", "value": value}


def _decode_time(text: str) -> Any:
    if not re.search(r"NaT|\.\d{7}", text):
        return datetime.datetime.fromisoformat(text)
    import pandas  # only it writes these, and datetime holds neither

    return pandas.Timestamp(text)


def _decode_each(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: _decode(item) for name, item in stored.items()}


def _decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    match stored["type"]:
        case "array":
            return _decode_array(stored)
        case "float":
            return math.nan if stored["value"] == "nan" else float(stored["value"])
        case "datetime":
            return _decode_time(stored["value"])
        case "date":
            return datetime.date.fromisoformat(stored["value"])
        case "datetime64":
            return np.datetime64(stored["value"])
        case "object":
            return stored["value"]
        case "named":
            return _find_type(stored["name"], tuple)(**_decode_each(stored["fields"]))
        case "flag":
            return Kind(**stored["fields"])
        case "tuple" | "list" | "dict" as container:
            return {"tuple": tuple, "list": list, "dict": dict}[container](map(_decode, stored["items"]))
    module = _decode_module(stored)
    if isinstance(module, Flags) and len(module.kinds) != len(module.masks):
        raise _damaged("result lacks some of its flags")
    if "wording" not in stored:
        return module
    return evolve(module, _wording=Wording(**_decode_each(stored["wording"])))


def _decode_module(stored: dict[str, Any]) -> Module:
    cls = _find_type(stored["type"])
    static, leaves = _decode_each(stored["static"]), _decode_each(stored["fields"])
    for declared in dataclasses.fields(cls):
        if declared.name not in static | leaves:
            value = _default(cls, declared)
            (static if is_static(cls, declared.name, value) else leaves)[declared.name] = value
        elif (static | leaves)[declared.name] is None and not _may_be_none(cls, declared):
            raise _damaged(f"{cls.__name__} has null for {declared.name!r}")
    # In the order of the fields, so that the structure equals that of a new result.
    fixed = tuple((name, static[name]) for name in (*cls._field_names, "_static_leaves") if name in static)
    return _unflatten(cls, fixed, [leaves[name] for name in cls._field_names if name not in static])


def _may_be_none(cls: type, field: dataclasses.Field) -> bool:
    is_optional = field.default is None or field.type is Any or type(None) in get_args(field.type)
    return is_optional or not (is_built_in(cls) and issubclass(cls, Flagged))


def _default(cls: type, field: dataclasses.Field) -> Any:
    """What a result that was stored before this field existed gets for it."""
    # Every release has stored the flags, and without them a failed result would pass for a good one.
    if field.name == "_flags" or field.default is field.default_factory is dataclasses.MISSING:
        raise _damaged(f"{cls.__name__} lacks {field.name!r}")
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


# Digests are floats, so that a result can still be differentiated whole. float32 holds these exactly.
_DIGESTS = 2**24
_REMEDY = "Measure the sample with the learner and loss that they were made for, by rows."
OTHER_SUBJECT = Kind("other-subject", "The constants were made for another learner, loss or unit", _REMEDY)


def unearned(guarantee: str) -> str:
    """The label of a claim that now rests on the user's word."""
    return "assumed" if guarantee in ("proved", "simulated") else guarantee


def _held_by(function: Any) -> list[Any]:
    """What a callable holds beside its code: bound arguments, defaults, attributes and outer variables."""
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    if isinstance(function, types.MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, types.FunctionType):
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        outer = [each for each in _outer_values(function) if callable(each) or isinstance(each, Array)]
        return [each for each in defaults if each is not None] + outer
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    return [each for name, each in getattr(function, "__dict__", {}).items() if not name.startswith("_")]


def _outer_values(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def _parts(value: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Words and numbers that tell one learner or loss from another, in any process and precision."""
    if any(value is outer for outer in within):  # a function may hold itself
        return
    within = (*within, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield type(value).__qualname__
        for f in dataclasses.fields(value):
            part = getattr(value, f.name, None)
            # A field newer than a stored digest leaves it as it was, until it is used.
            if not f.compare or (f.metadata.get("added") and repr(part) == repr(f.default)):
                continue
            if f.name == "classes" and isinstance(part, tuple):
                part = len(part)
            yield from _parts(part, within)
    elif isinstance(value, dict | tuple | list):
        items = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, dict) else value
        for item in items:
            yield from _parts(item, within)
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        known = (*code.co_consts, *_outer_values(value))
        plain = [each for each in known if isinstance(each, numbers.Number | str)]
        yield repr((code.co_code, code.co_names, plain))
        yield from _parts(_held_by(value), within)
    elif isinstance(value, float | np.ndarray | np.floating | jax.Array):
        yield value if is_float(value) else "array"
    else:
        yield repr(value) if isinstance(value, numbers.Number | str) else type(value).__qualname__
        if callable(value) and not isinstance(value, type):
            yield from _parts(_held_by(value), within)


def _digest(value: Any) -> Array:
    parts = list(_parts(value))
    floats = stop_gradient([part for part in parts if not isinstance(part, str)])
    xp = namespace(floats)
    words = " ".join(part for part in parts if isinstance(part, str))
    with np.errstate(over="ignore"):
        flat = [xp.asarray(each, np.float32).ravel() for each in floats]
    bits = xp.concatenate(
        [np.array([zlib.crc32(words.encode())], np.uint32), *(each.view(np.uint32) for each in flat)]
    )
    # Odd weights lose no bit, and the high bits of the sum depend on all of them.
    weights = (2 * xp.arange(len(bits), dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
    return (xp.sum(bits * weights, dtype=np.uint32) // np.uint32(2**32 // _DIGESTS)).astype(np.float32)


class Basis(Module):
    """Digests of a learner, a loss and the units left out. They are leaves, so that results still stack.

    `premises` maps a sentence to the number that fills its `{}`, or to None.
    """

    learner: Array
    loss: Array
    unit: Array
    premises: dict[str, Any] = field(static=False, default_factory=dict)

    @staticmethod
    def of(learner: Any, loss: Any, unit: str = "row") -> "Basis":
        return Basis(_digest(learner), _digest(loss), _digest(unit))

    def resting_on(self, premises: dict[str, Any]) -> "Basis":
        return evolve(self, premises=self.premises | premises)

    def mismatch(self, other: "Basis") -> Flags:
        """Raises if `other` is about something else, or flags it while traced."""
        differs = {name: getattr(self, name) != getattr(other, name) for name in ("learner", "loss", "unit")}
        if not is_concrete(differs):
            anywhere = namespace(differs).asarray(differs["learner"] | differs["loss"] | differs["unit"])
            return Flags().add(OTHER_SUBJECT, anywhere[..., None])
        if names := [name for name, mask in differs.items() if np.any(mask)]:
            raise ValueError(f"These constants were made for another {' and '.join(names)}. {_REMEDY}")
        return Flags()


def stated_range(loss: Any) -> dict[str, Any]:
    """The premise that a loss's `range=` makes. A natural range, or a cap, needs none."""
    return {} if loss.range is None else {"every loss lies in [{:g}, {:g}]".format(*loss.limits): None}


class Claim(Record):
    """A result whose guarantee holds for one learner, loss and size."""

    _basis: Basis | None = field(default=None, kw_only=True, repr=False)

    @property
    def premises(self) -> tuple[str, ...]:
        """In words, what the guarantee rests on beyond independent rows. Not inside jit."""
        stated = sorted({} if self._basis is None else self._basis.premises.items())
        return tuple(text if value is None else text.format(f"{np.max(value):.6g}") for text, value in stated)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. It is then "assumed" where it was "proved" or "simulated"."""
        changed = super().replace(**changes)
        return changed._untied() if changes and "guarantee" not in changes else changed

    def _plug_in(self) -> Self:
        """This result, from which a bound takes estimates in place of confidence limits."""
        return evolve(self, guarantee="plug-in")

    def _untied(self) -> Self:
        guarantee = vars(self).get("guarantee")
        return evolve(self, _basis=None, **({} if guarantee is None else {"guarantee": unearned(guarantee)}))
