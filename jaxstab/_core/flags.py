"""Failures and advice as data: masks that travel through jit, vmap and grad, and become words on the host."""

import dataclasses
import functools
import operator
from typing import ClassVar, TypeVar

import jax
import numpy as np

from jaxstab._core.pytree import Array, Module, Numeric, evolve, field
from jaxstab._core.wording import ROWS_SHOWN, Wording, for_console, name_rows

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
        kept = [k for k, kind in enumerate(self.kinds) if kind not in kinds]
        return evolve(
            self, kinds=tuple(self.kinds[k] for k in kept), masks=tuple(self.masks[k] for k in kept)
        )

    def failures(self) -> "Flags":
        """These flags, less the advice."""
        return self.without(tuple(kind for kind in self.kinds if not kind.fails))

    def where(self, condition: Array | np.bool_) -> "Flags":
        """These flags, lowered wherever `condition` is false."""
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
        found, wording = [], wording or Wording()
        for kind, mask in zip(self.kinds, self.masks, strict=True):
            raised = np.asarray(mask).reshape(-1, mask.shape[-1])
            if not raised.any():
                continue
            positions = tuple(np.flatnonzero(raised.any(axis=0)).tolist())
            rows = positions if "{rows}" in kind.cause else ()
            cause = kind.cause.replace("{columns}", name_rows(positions, "column"))
            message = f"{cause.replace('{rows}', wording.rows(rows))}. {kind.remedy}"
            if (remedy := wording.remedies.get(kind.name, "")) not in message:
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
