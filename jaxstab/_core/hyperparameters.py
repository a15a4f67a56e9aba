"""Constraints on hyperparameters: a concrete value that breaks one is refused, a traced one flagged."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.pytree import Module, is_static
from jaxstab._core.tracing import is_concrete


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
