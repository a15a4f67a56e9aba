"""Failures and advice as data: masks that travel through jit, vmap and grad, and become words on the host."""

import dataclasses
import datetime
import functools
import operator
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

from jaxstab._core.pytree import Array, Module, Numeric, evolve, field

ROWS_SHOWN = 8
_SPELLINGS = {
    **{"−": "-", "–": "-", "×": "x", "·": "*", "±": "+-", "²": "^2", "‖": "|", "√": "sqrt "},
    **{"≤": "<=", "≥": ">=", "≈": "~", "∞": "inf", "ℓ": "l", "…": "...", "′": "'", "\u0302": ""},
}


def name_rows(rows: Any, unit: str = "row") -> str:
    listed = ", ".join(str(row) for row in rows[:ROWS_SHOWN])
    more = f" and {len(rows) - ROWS_SHOWN:,} more" if len(rows) > ROWS_SHOWN else ""
    return f"{unit}{'s' if len(rows) != 1 else ''} {listed}{more}"


def label_text(label: Any) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(label_text, label))})"
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto"))
    if isinstance(label, datetime.datetime):
        return str(label).removesuffix(" 00:00:00")
    return repr(str(label)) if isinstance(label, str) else str(label)


@dataclasses.dataclass(frozen=True)
class Wording:
    """How one result's messages name things.

    `labels` maps the positions that they show to text, or is None if rows have no labels. `remedies` adds a
    learner's own to those of the flags, by their name.
    """

    unit: str = "row"
    labels: Mapping[int, str] | None = None
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(unit: str, labels: Any, shown: Any, remedies: Mapping[str, str] | None = None) -> "Wording":
        """The wording that keeps, of all units' `labels`, those at the positions `shown`."""
        if labels is None:
            return Wording(unit, None, remedies or {})
        # A label that several rows share does not say which is meant.
        form = "{}" if not len(shown) or getattr(labels, "is_unique", True) else "{} (position {})"
        return Wording(unit, {int(k): form.format(label_text(labels[k]), k) for k in shown}, remedies or {})

    def rows(self, positions: Any) -> str:
        if self.labels is None:
            return name_rows(positions, self.unit)
        if not all(k in self.labels for k in positions[:ROWS_SHOWN]):
            return f"{name_rows(positions, self.unit)} (by position)"
        return name_rows([self.labels.get(k) for k in positions], self.unit)


class RowsError(ValueError):
    """A fault in some rows, named by position until the reader knows their labels."""

    def __init__(self, message: str, rows: Any, labels: Any = None) -> None:
        wording = Wording.of("row", labels, rows[:ROWS_SHOWN])
        note = " Rows count from 0." if labels is None else ""
        super().__init__(message.replace("{rows}", wording.rows(rows)) + note)
        self.template = message
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def _spelled(character: str, encoding: str) -> str:
    if character.encode(encoding, "ignore"):
        return character
    name = unicodedata.name(character, "")
    if name.startswith("GREEK"):
        return name.split()[-1].lower().replace("lamda", "lambda")
    plain = _SPELLINGS.get(character, unicodedata.normalize("NFKC", character))
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def for_console(text: str) -> str:
    """`text`, with the characters that the console cannot print spelled out, as β on a cp1252 one."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(each if each.isascii() else _spelled(each, encoding) for each in text)


_F = TypeVar("_F", bound="Flagged")


class ResultError(ValueError):
    """Raised by `check()` on a result that is not `ok`."""


@dataclasses.dataclass(frozen=True)
class Kind:
    """One thing that can go wrong. `cause` may hold `{rows}` or `{columns}`. Advice has `fails=False`."""

    name: str
    cause: str
    remedy: str
    fails: bool = True


@dataclasses.dataclass(frozen=True)
class Finding:
    """A raised flag, on the host. The message names rows by their labels, if they have any.

    `rows` are positions, counting from 0: of the sorted groups, if the call had `groups`.
    """

    name: str
    fails: bool
    rows: tuple[int, ...]
    message: str

    def __str__(self) -> str:
        return self.message


class Flags(Module):
    """A mask for each kind. Its last axis is over rows or columns, or has length 1; vmap adds others."""

    kinds: tuple[Kind, ...] = field(static=True, default=())
    masks: tuple[Array, ...] = ()

    def add(self, kind: Kind, mask: Numeric | np.bool_) -> "Flags":
        """Raise `kind` where `mask` (a boolean, or one for each row) is true."""
        mask = mask if hasattr(mask, "shape") else np.asarray(mask)
        mask = mask.reshape(1) if mask.ndim == 0 else mask  # type: ignore[union-attr]
        return self | evolve(self, kinds=(kind,), masks=(mask,))

    def __or__(self, other: "Flags") -> "Flags":
        merged = dict(zip(self.kinds, self.masks, strict=True))
        for kind, mask in zip(other.kinds, other.masks, strict=True):
            merged[kind] = merged[kind] | mask if kind in merged else mask
        return evolve(self, kinds=tuple(merged), masks=tuple(merged.values()))

    def without(self, kinds: tuple[Kind, ...]) -> "Flags":
        """These flags, less those of `kinds`."""
        kept = {kind: mask for kind, mask in zip(self.kinds, self.masks, strict=True) if kind not in kinds}
        return evolve(self, kinds=tuple(kept), masks=tuple(kept.values()))

    def failures(self) -> "Flags":
        """These flags, less the advice."""
        return self.without(tuple(kind for kind in self.kinds if not kind.fails))

    def where(self, condition: Array | np.bool_) -> "Flags":
        """These flags, cleared wherever `condition` is false."""
        return jax.tree.map(lambda mask: mask & condition, self)

    @property
    def ok(self) -> Array | np.bool_:
        """Whether no failure is raised."""
        # Masks of one shape are joined first, since each reduction compiles to kernels of its own.
        joined: dict[tuple[int, ...], Array] = {}
        for kind, mask in zip(self.kinds, self.masks, strict=True):
            if kind.fails:
                joined[mask.shape] = joined[mask.shape] | mask if mask.shape in joined else mask
        return ~functools.reduce(operator.or_, (mask.any(axis=-1) for mask in joined.values()), np.False_)

    def findings(self, wording: Wording | None = None) -> tuple[Finding, ...]:
        """The raised flags in words, failures first. Not inside jit."""
        wording = wording or Wording()
        found = []
        for kind, mask in zip(self.kinds, self.masks, strict=True):
            raised = np.asarray(mask).reshape(-1, mask.shape[-1])
            if not raised.any():
                continue
            positions = tuple(np.flatnonzero(raised.any(axis=0)).tolist())
            rows = positions if "{rows}" in kind.cause else ()
            cause = kind.cause.replace("{columns}", name_rows(positions, "column"))
            message = f"{cause.replace('{rows}', wording.rows(rows))}. {kind.remedy}"
            remedy = wording.remedies.get(kind.name, "")
            if remedy not in message:
                message += f" {remedy}"
            if mask.ndim > 1:
                message += f" (In the batch: {name_rows(np.flatnonzero(raised.any(axis=1)), 'member')}.)"
            found.append(Finding(kind.name, kind.fails, rows, for_console(message)))
        return tuple(sorted(found, key=lambda finding: not finding.fails))


class Flagged(Module):
    """A result that may have failed."""

    _flags: Flags = field(default=Flags(), kw_only=True, repr=False)
    # Set by `worded`. It is no field: labels would be static, and results of two samples would not stack.
    _wording: ClassVar[Wording | None] = None

    @property
    def ok(self) -> Array | np.bool_:
        """False if the numbers cannot be trusted. Advice leaves it true."""
        return self._flags.ok

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Failures first, then advice: each has `name`, `fails`, `rows` and `message`. Not inside jit."""
        return self._flags.findings(self._wording or Wording(getattr(self, "unit", "row")))

    @property
    def advice(self) -> tuple[str, ...]:
        """The messages of the findings that leave `ok` true."""
        return tuple(finding.message for finding in self.findings if not finding.fails)

    def check(self) -> None:
        """Raise `ResultError` with cause, rows and remedy unless `ok`."""
        if failures := [finding.message for finding in self.findings if finding.fails]:
            raise ResultError("\n".join(failures))


def _flagged_fields(result: Flagged) -> dict[str, Flagged]:
    return {name: part for name in result._field_names if isinstance(part := getattr(result, name), Flagged)}


def rows_shown(result: Flagged) -> set[int]:
    """The positions that the messages of a result, and of the results in it, name."""
    own = {row for finding in result._flags.findings() for row in finding.rows[:ROWS_SHOWN]}
    return own.union(*map(rows_shown, _flagged_fields(result).values()))


def worded(result: _F, wording: Wording | None) -> _F:
    """The result and those in it, with messages in these words, until JAX next takes it apart."""
    parts = {name: worded(part, wording) for name, part in _flagged_fields(result).items()}
    return evolve(result, **parts, _wording=wording)
