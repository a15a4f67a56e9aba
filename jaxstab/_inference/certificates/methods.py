"""The four methods: which models each fits, and how it spends δ."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.pytree import Array
from jaxstab._inference.certificates.bridge import MOMENTS_SHARE, Distances, bridge
from jaxstab._inference.certificates.holdout import holdout
from jaxstab._inference.certificates.ladder import (
    Limits,
    Rungs,
    holdout_end,
    ladder,
    largest_stake,
    progressive,
    tenths,
    tenths_then_halves,
)
from jaxstab._runtime.compilation import staged

METHODS = ("ladder", "holdout", "progressive", "bridge")
# The share of δ that the ladder leaves to a hold-out, which limits the harm of an unstable learner.
_HOLDOUT_SHARE = 0.2
# With fewer rows than this the hold-out is the narrower: for the 0-1 loss, and for others.
_FEWEST_FOR_ZERO_ONE, _FEWEST = 1000, 500


class Plan(NamedTuple):
    """What is fixed before any fit. `zero_one` says that every loss is 0 or 1."""

    method: str
    rungs: Rungs
    side: str
    zero_one: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many rows or groups each fit takes."""
        return (*self.rungs.ends, self.rungs.n) if self.method == "bridge" else self.rungs.ends

    @property
    def covered(self) -> int:
        """The interval is about this many of the last fits."""
        return len(self.rungs.ends) if self.method == "progressive" else 1


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}; got {method!r}.")


def plan_for(method: str, n: int, side: str, zero_one: bool) -> Plan:
    if method == "holdout" or (method == "ladder" and n < (_FEWEST_FOR_ZERO_ONE if zero_one else _FEWEST)):
        return Plan("holdout", Rungs(n, (holdout_end(n),)), side, zero_one)
    return Plan(method, tenths_then_halves(n) if method == "bridge" else tenths(n), side, zero_one)


class Conclusion(NamedTuple):
    """On the scale of losses in [0, 1]. `weights` are progressive validation's, and `pad` the bridge's."""

    limits: Limits
    holdout_width: Array
    weights: Array | None = None
    pad: Array | None = None


def width_of(limits: Any, side: str) -> Array:
    """The distance between the limits, or from the estimate to the one that was asked for."""
    upper = limits.estimate if side == "lower" else limits.upper
    lower = limits.estimate if side == "upper" else limits.lower
    return upper - lower


def _settled(limits: Limits, side: str) -> Limits:
    """With the estimate between the limits, and the end of the range for a limit that was not asked for."""
    lower = jnp.zeros_like(limits.lower) if side == "upper" else limits.lower
    upper = jnp.ones_like(limits.upper) if side == "lower" else limits.upper
    # Crossed limits have missed already, so they may as well be swapped.
    lower, upper = jnp.minimum(lower, upper), jnp.maximum(lower, upper)
    return Limits(jnp.clip(jnp.clip(limits.estimate, lower, upper), 0, 1), lower, upper)


def _intersected(first: Limits, second: Limits) -> Limits:
    """The second, if they do not meet."""
    lower, upper = jnp.maximum(first.lower, second.lower), jnp.minimum(first.upper, second.upper)
    return jax.tree.map(
        functools.partial(jnp.where, lower <= upper), Limits(first.estimate, lower, upper), second
    )


@functools.partial(staged, static_argnames=("plan",))
def conclude(
    tables: tuple[Array, ...], distances: tuple[Distances, ...], delta: Array, plan: Plan
) -> Conclusion:
    """From one learner's losses for each fit, or from two learners' for their difference."""
    (method, rungs, side, zero_one), weights, pad = plan, None, None
    table = tables[0] if len(tables) == 1 else (1 + tables[0] - tables[1]) / 2
    table = table[: len(rungs.ends), rungs.ends[0] - rungs.n :]
    tail, end = delta / 2 if side == "both" else delta, holdout_end(rungs.n)
    tails = jnp.stack([tail, _HOLDOUT_SHARE * tail] if method == "ladder" else [tail])
    exact = holdout(table[rungs.ends.index(end), end - rungs.n :], tails, zero_one)
    plain, guard = (_settled(Limits(*(each[k] for each in exact)), side) for k in (0, -1))
    if method == "holdout":
        limits = plain
    elif method == "progressive":
        limits, weights = progressive(table, rungs, tail)
    elif method == "ladder":
        climbed = ladder(table, rungs, (1 - _HOLDOUT_SHARE) * tail, largest_stake(rungs))[0]
        limits = _intersected(_settled(climbed, side), guard)
    else:
        apart = jax.tree.map(lambda *each: sum(each) / len(each), *distances)
        limits, pad = bridge(table, rungs, (1 - MOMENTS_SHARE) * tail, apart)
    return Conclusion(_settled(limits, side), width_of(plain, side), weights, pad)
