"""A bound in coordinates that an optimiser may move freely."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Numeric, evolve, field, is_concrete, not_none
from jaxstab._runtime.precision import cast
from jaxstab.bounds._bound import Bound, best_start, run_job
from jaxstab.bounds._constants import Inputs

# Coordinates are squashed to within π/2 times this of a start, where float32 does not yet overflow.
_SOFT_REACH = 10.0


class Unconstrained(Bound):
    """`bound` with leaves that may take any real value, for optax or any other optimiser.

    The one leaf, `coordinates`, starts at 0 and places every free parameter inside the domain, relative to
    the constants. So one learning rate suits any scale of loss, and the constants may change between steps.
    As in `js.optimize`, parameters that `bound` states are only where the search starts.
    """

    bound: Bound = field(static=True)
    coordinates: float | Array | None = None
    _shape: tuple[int, ...] = field(default=(), init=False, repr=False)

    free = ("coordinates",)

    def __post_init__(self) -> None:
        if not isinstance(self.bound, Bound) or not is_concrete(self.bound):
            raise TypeError(f"Unconstrained takes a bound that holds no traced value; got {self.bound!r}.")
        if self.coordinates is None:
            vars(self).update(coordinates=np.zeros(self.bound._shape))
        vars(self).update(_shape=np.shape(self.coordinates))  # type: ignore[arg-type]

    def constrained(self, constants: Any, *, delta: Numeric, side: str = "both") -> Any:
        """The wrapped bound, with the parameters that the coordinates stand for on these constants."""
        return run_job(_constrained, self, constants, delta, side)

    @property
    def name(self) -> str:  # type: ignore[override]
        """That of the wrapped bound."""
        return self.bound.name

    @property
    def _axes(self) -> dict[str, int]:  # type: ignore[override]
        return {"coordinates": len(self._shape)}

    def _claim(self, of_constants: str) -> str:
        return super()._claim(self.bound._claim(of_constants))

    def read(self, source: Any, delta: Array) -> Any:
        return self.bound.read(source, delta)

    def prepare(self, constants: Any, delta: Array, side: str) -> Any:
        return self.bound.prepare(constants, delta, side)

    def terms(self, given: Any, delta: Array, side: str) -> dict[str, Array]:
        return self._placed(given, delta, side).terms(given, delta, side)

    def faults(self, given: Any, delta: Array, side: str) -> Flags:
        return self._placed(given, delta, side).faults(given, delta, side)

    def place(self, z: Array, given: Any, delta: Array, side: str) -> Self:
        return evolve(self, coordinates=z)

    def _placed(self, given: Any, delta: Array, side: str) -> Bound:
        bound = cast(self.bound, delta.dtype)
        if not bound.free:
            return bound
        starts = jnp.asarray(bound.starts(given, delta, side), delta.dtype)
        step = _SOFT_REACH * jnp.arctan(not_none(self.coordinates) / _SOFT_REACH)
        if step.shape != starts.shape[1:]:
            raise ValueError(f"{type(bound).__name__} needs coordinates=np.zeros({starts.shape[1:]}).")
        bound = bound._cleared()
        return bound.place(best_start(bound, starts + step[None], given, delta, side), given, delta, side)


def _constrained(bound: Unconstrained, constants: Inputs, delta: Array, side: str) -> Bound:
    level = delta - constants.spent
    return bound._placed(bound.prepare(constants, level, side), level, side)
