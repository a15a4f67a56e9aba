"""A refit's status bits: how they are found, and the words for them."""

import functools
import math

import jax.numpy as jnp

from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED, NOT_FINITE, OUT_OF_RANGE, UNDETERMINED
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import all_finite, expand_to, namespace
from jaxstab._core.pytree import Array
from jaxstab._runtime.compilation import cached_jit

# In order of precedence: a fit that is undetermined is often not finite as well.
_FAULTS = {
    IMPRECISE: (
        "precision",
        "is too ill-conditioned for this precision",
        "Compute in float64, raise the penalty, or drop nearly collinear columns.",
    ),
    UNDETERMINED: (
        "undetermined",
        "does not determine the prediction there (leverage 1, to this precision)",
        "Raise the penalty, compute in float64, or drop the columns that only those rows use.",
    ),
    NOT_CONVERGED: (
        "not-converged",
        "did not converge, or failed",
        "Raise the penalty (separable classes have no finite fit without one), scale the columns, allow "
        "more iterations, or lower the learning rate.",
    ),
    NOT_FINITE: (
        "not-finite",
        "gave a prediction or a loss that is not finite",
        "Look at that fit with js.fit. An infinite loss needs clip=; the 0-1 loss needs labels, or a "
        "learner that declares its output.",
    ),
    OUT_OF_RANGE: (
        "out-of-range",
        "gave a loss outside the loss's stated range",
        "Correct range=, or cap the loss with clip=.",
    ),
}
BITS = tuple(_FAULTS)

SWAMPED = Kind(
    "precision",
    "y in {rows} is so far from the rest that its rounding swamps the fits that leave it out",
    "Compute in float64, or correct or drop it.",
)


def _kinds(subject: str) -> tuple[Kind, ...]:
    return tuple(Kind(name, f"{subject} {cause}", remedy) for name, cause, remedy in _FAULTS.values())


_SINGLE = _kinds("The fit without {rows}")
PAIR_KINDS = _kinds("A leave-two-out fit involving {rows}")
# These spoil only the entries of the refits that they name.
REFIT_KINDS = (*_SINGLE, *PAIR_KINDS, SWAMPED)


def loss_status(losses: Array, loss: Loss, check_range: bool = True) -> Array:
    status = jnp.where(jnp.isfinite(losses), 0, NOT_FINITE)
    if check_range:
        low, high = loss.limits
        size = max((abs(limit) for limit in loss.limits if math.isfinite(limit)), default=0)
        slack = 16 * jnp.finfo(losses.dtype).eps * size
        status |= jnp.where((losses < low - slack) | (losses > high + slack), OUT_OF_RANGE, 0)
    return status.astype(jnp.int32)


@cached_jit
def prediction_status(status: Array, *predictions: Array) -> Array:
    """`status`, with a bit for predictions that are not finite, which a 0-1 loss would score as a class."""
    finite = functools.reduce(jnp.logical_and, [all_finite(p, status.ndim) for p in predictions])
    return status.astype(jnp.int32) | jnp.where(finite, jnp.int32(0), jnp.int32(NOT_FINITE))


def mark_failed(values: Array, status: Array) -> Array:
    return jnp.where(expand_to(status == 0, values), values, jnp.nan)


def first_cause(status: Array) -> tuple[Array, ...]:
    """For each bit, where it is the leading cause."""
    return tuple((status & bit != 0) & (status & sum(BITS[:k]) == 0) for k, bit in enumerate(BITS))


def _flags(kinds: tuple[Kind, ...], status: Array) -> Flags:
    return Flags(kinds, first_cause(status.reshape(-1)))


single_flags = functools.partial(_flags, _SINGLE)
fit_flags = functools.partial(_flags, _kinds("The fit to all rows"))
certified_flags = functools.partial(_flags, _kinds("A fit that the certificate rests on"))


def pair_flags(failures: Array, causes: Array) -> Flags:
    """`failures` counts each row's failed pairs. A row that fails with every other is named alone."""
    culprits = (failures > 0) & (2 * failures >= namespace(failures).max(failures))
    return Flags(PAIR_KINDS, tuple(culprits & (count > 0) for count in causes))
