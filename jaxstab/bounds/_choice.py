"""Which bounds apply to some constants, the narrowest of them, and the rows that a radius needs."""

import bisect
import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array
from jaxstab._results.interval import check_delta
from jaxstab.bounds._bound import Bound, best_terms
from jaxstab.bounds._classical import Bernstein, BousquetElisseeff, Moment, SecondMoment, lacks_moments
from jaxstab.bounds._constants import Constants, read_constants
from jaxstab.bounds._efron_stein import EfronStein

_BOUNDS = {
    "efron_stein": EfronStein(),
    "second_moment": SecondMoment(),
    "bernstein": Bernstein(),
    "moment": Moment(),
    "bousquet_elisseeff": BousquetElisseeff(),
}
_MOST_ROWS = 2**50


def applicable(constants: Any, *, delta: float = 0.05) -> dict[str, Bound]:
    """The bounds that these constants suffice for, by name, with their parameters left to be optimised."""
    known = read_constants(constants, check_delta(delta))
    return {name: bound for name, bound in _BOUNDS.items() if bound.lacks(known) is None}


class Narrowest(Bound):
    """The narrowest applicable bound. Its one non-zero term is named after the winner.

    The choice spends no confidence only if the constants do not depend on the sample.
    """

    name = "narrowest bound"
    lacks = staticmethod(lacks_moments)

    def terms(self, given: Constants, delta: Array, side: str) -> dict[str, Array]:
        radii = {}
        for bound in _BOUNDS.values():
            if bound.lacks(given) is None:
                terms, faults = best_terms(bound, given, delta, side)
                radii[bound.name] = jnp.where(faults.ok, sum(terms.values()), jnp.inf)
        stacked = jnp.stack(list(radii.values()))
        winner = jnp.argmin(jnp.where(jnp.isnan(stacked), jnp.inf, stacked))
        return {name: jnp.where(winner == k, radius, 0) for k, (name, radius) in enumerate(radii.items())}


def rows_needed(
    bound: Bound, constants_at: Callable[[int], Any], *, radius: float, delta: float, side: str = "both"
) -> int:
    """The number of rows at which `bound(constants_at(n), ...)` first has at most this radius.

    It doubles n from 3 and then bisects, so the answer is the least such n if the radius falls with n, and
    otherwise an n that suffices where n − 1 does not. Not inside jit.
    """
    if not isinstance(radius, numbers.Real) or not float(radius) > 0:
        raise ValueError(f"radius must be a positive number; got {radius!r}.")
    seen = {}

    def suffices(n: int) -> bool:
        seen[n] = bound(constants_at(n), delta=delta, side=side)
        if np.ndim(seen[n].radius):
            raise ValueError("rows_needed takes one set of constants at each n, not a batch.")
        return bool(seen[n].radius <= radius)

    enough = 3
    while not suffices(enough):
        if enough > _MOST_ROWS:
            n = min(seen, key=lambda n: seen[n].radius)
            seen[n].check()
            raise ValueError(
                f"No n up to {_MOST_ROWS:.0e} gives radius {radius:g}; the least seen was "
                f"{seen[n].radius:.4g}, at n = {n:,}. The constants must fall with n: for a penalised "
                "learner, let alpha grow with n."
            )
        enough *= 2
    return bisect.bisect_left(range(enough), True, max(3, enough // 2 + 1), key=suffices)
