"""From the ladder's last model to the full fit, by how far apart two linear models can be."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, PyTree
from jaxstab._inference.certificates.ladder import MOST_AT_RISK, Limits, Rungs, ladder, largest_stake
from jaxstab._inference.certificates.order import Segments
from jaxstab._inference.certificates.premises import Box
from jaxstab._inference.certificates.scores import Scored, Scorer, score
from jaxstab._runtime.compilation import staged

# The share of δ that the bound on the features' second moments takes.
MOMENTS_SHARE = 0.1

NOT_LINEAR = Kind(
    "premise",
    "A model's output is not linear in X, as the bridge needs",
    'Put fixed features into X and use a linear learner, or use method="ladder".',
)
TOO_STEEP = Kind(
    "premise", "The loss changes faster between two models than lipschitz allows", "State a larger one."
)


class LinearScored(NamedTuple):
    """`Scored`, the model's level and its weight on each feature, and whether those miss a row's output."""

    losses: Array
    status: Array
    weights: Array
    curved: Array


class Distances(NamedTuple):
    """Between the losses of each two models: the largest gap on any row, and the gap's root mean square."""

    largest: Array
    typical: Array


def _rounding(box: Box, weights: Array) -> Array:
    """How far rounding may move the output of a model with these weights."""
    eps = jnp.finfo(weights.dtype).eps
    offsets = jnp.abs(box.centre) * box.scale
    return eps**0.5 * jnp.sum(jnp.abs(weights), axis=-1) + 16 * eps * jnp.abs(weights[..., 1:]) @ offsets


@staged
def _with_weights(scores: Scored, box: Box, table: Array, outputs: Array, probed: Array) -> LinearScored:
    weights = jnp.concatenate([probed[:1], probed[1:] - probed[0]])
    misfit = jnp.abs(outputs - box.outputs(table, weights))
    return LinearScored(*scores, weights, ~jnp.all(misfit <= _rounding(box, weights)))


class LinearScorer(Scorer):
    """Reads a model's weights from its outputs on the `probes`, and checks them on all rows of `table`."""

    box: Box
    probes: PyTree
    # X as a matrix, where it is not one already.
    table: Array | None

    def __call__(self, predict: Callable[[PyTree], Array]) -> LinearScored:  # type: ignore[override]
        outputs, probed = self.outputs(predict, self.X), self.outputs(predict, self.probes)
        if math.prod(outputs.shape[1:]) != 1:
            raise ValueError(
                f"The bridge needs one output for a row, but this model gives shape {outputs.shape[1:]}. "
                'It covers one target or two classes; otherwise use method="ladder".'
            )
        scores, table = (
            score(self.loss, outputs, self.y, self.units),
            self.X if self.table is None else self.table,
        )
        return _with_weights(scores, self.box, table, outputs.ravel(), probed.ravel())


def _second_moments(features: Array, units: Segments | None, failure: Array) -> Array:
    """A matrix above the population's `E φφᵀ`, but with probability `failure`. φ is 1 and the features."""
    count = len(features) if units is None else len(units.sizes)
    shares = jnp.ones(len(features), features.dtype)
    if units is not None:
        shares /= units.sizes[units.codes].astype(features.dtype)
    weighted = features if units is None else features * shares[:, None]
    totals = jnp.dot(shares, features)
    sums = jnp.block(
        [[jnp.sum(shares)[None, None], totals[None]], [totals[:, None], jnp.dot(weighted.T, features)]]
    )
    d = len(sums)
    return (sums + d * jnp.log(d / failure) * jnp.eye(d, dtype=sums.dtype)) / (count * (1 - math.exp(-1)))


@staged
def distances_of(
    weights: Array, box: Box, table: Array, units: Segments | None, slope: Array, failure: Array
) -> Distances:
    """Bounds for the whole population. They fail, all together, with probability `failure`."""
    gaps = weights[:, None] - weights[None]
    largest = jnp.minimum(1, slope * jnp.sum(jnp.abs(gaps), axis=-1))
    squares = jnp.sum(gaps @ _second_moments(box.features(table), units, failure) * gaps, axis=-1)
    return Distances(largest, jnp.minimum(largest, slope * safe_sqrt(squares)))


@staged
def steepness_flags(
    found: LinearScored, box: Box, table: Array, units: Segments | None, slope: Array
) -> Flags:
    """Checks a stated Lipschitz constant on every row, between each model and the next."""
    moved: Array = jnp.abs(jax.vmap(box.outputs, (None, 0), 1)(table, jnp.diff(found.weights, axis=0)))
    moved = (moved if units is None else units.means(moved)) + 2 * jnp.max(_rounding(box, found.weights))
    allowed = slope * moved + 16 * jnp.finfo(moved.dtype).eps
    return Flags().add(TOO_STEEP, ~jnp.all(allowed >= jnp.abs(jnp.diff(found.losses, axis=0)).T))


def bridge(table: Array, rungs: Rungs, tail: Array, distances: Distances) -> tuple[Limits, Array]:
    """Limits on the full fit's risk, and the pad that they include.

    `distances` covers the models of `table` and then the full fit.
    """
    cap, count = largest_stake(rungs), len(rungs.ends)
    limits, rates, total = ladder(table, rungs, tail, cap)
    earlier = np.tri(count, count - 1, -1, bool)
    largest, typical = (jnp.where(earlier, each[:count, : count - 1], 0) @ rates for each in distances)
    # A move is clipped only beyond `room`, and loses most against its square at twice that.
    room = MOST_AT_RISK - cap
    worst = jnp.clip(largest, room, 2 * room)
    rows = np.array([block.stop - block.start for block in rungs.blocks], table.dtype)
    clipped = rows @ (typical**2 * safe_divide(worst - room, worst**2))
    pad = clipped / total + distances.typical[count, count - 1]
    return Limits(limits.estimate, limits.lower - pad, limits.upper + pad), pad
