"""What a guarantee was made for, and what it rests on."""

import dataclasses
import numbers
import types
import zlib
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import held, namespace
from jaxstab._core.pytree import Array, Module, evolve, field, is_float
from jaxstab._core.tracing import is_concrete
from jaxstab._results.record import Record

# Labels that only the library awards.
EARNED = ("proved", "simulated")
# Digests are floats, so that a result can still be differentiated whole. float32 holds these exactly.
_DIGESTS = 2**24
_REMEDY = "Measure the sample with the learner and loss that they were made for, by rows."
OTHER_SUBJECT = Kind("other-subject", "The constants were made for another learner, loss or unit", _REMEDY)


def unearned(guarantee: str) -> str:
    """The label of a claim that now rests on the user's word."""
    return "assumed" if guarantee in EARNED else guarantee


def _parts(value: Any) -> Iterator[Any]:
    """Words and numbers that tell one learner or loss from another, in any process and precision."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield type(value).__qualname__
        for f in dataclasses.fields(value):
            name, part = f.name, getattr(value, f.name, None)
            # A field newer than a stored digest leaves it as it was, until it is used.
            if f.metadata.get("added") and repr(part) == repr(f.default):
                continue
            yield from _parts(len(part) if name == "classes" and isinstance(part, tuple) else part)
    elif isinstance(value, dict | tuple | list):
        for item in (
            sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, dict) else value
        ):
            yield from _parts(item)
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        cells = (cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        plain = [each for each in (*code.co_consts, *cells) if isinstance(each, numbers.Number | str)]
        yield repr((code.co_code, code.co_names, plain))
    elif isinstance(value, float | np.ndarray | np.floating | jax.Array):
        yield value if is_float(value) else "array"
    else:
        yield repr(value) if isinstance(value, numbers.Number | str) else type(value).__qualname__


def _digest(value: Any) -> Array:
    parts = list(_parts(value))
    floats = held([part for part in parts if not isinstance(part, str)])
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

    def _untied(self) -> Self:
        guarantee = vars(self).get("guarantee")
        return evolve(self, _basis=None, **({} if guarantee is None else {"guarantee": unearned(guarantee)}))
