"""From the ladder's last model to the full fit, by how far apart two linear models can predict in a box."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab import losses
from jaxstab._certify.limits import MOST_AT_RISK, Limits, Rungs, ladder, largest_stake
from jaxstab._certify.prefixes import Scored, Scorer, Segments, score
from jaxstab._core.flags import Flags, Kind, RowsError
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Module, PyTree, is_concrete
from jaxstab._data.arrays import as_inputs, as_narwhals
from jaxstab._data.checks import per_group
from jaxstab._data.problem import Problem
from jaxstab._results import text
from jaxstab._results.record import stated_range
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, cast
from jaxstab.bounds._constants import Premises

_STATE_ANOTHER = "State a range that holds for the whole population, or clip X to it first."
OUTSIDE_BOX = Kind("premise", "X is outside x_range in {rows}", _STATE_ANOTHER)


class Box(Module):
    """The stated range of each column."""

    low: Array
    high: Array

    @property
    def centre(self) -> Array:
        return self.low + (self.high - self.low) / 2

    @property
    def scale(self) -> Array:
        """What brings each centred column into [−1, 1]; 0 for one whose range is a point."""
        return safe_divide(2, self.high - self.low)

    def features(self, X: Array) -> Array:
        return (X - self.centre[None]) * self.scale[None]

    def outputs(self, X: Array, weights: Array) -> Array:
        """Of the model with this level and these weights on the features, without a copy of X."""
        slopes = weights[1:] * self.scale
        return X @ slopes + (weights[0] - self.centre @ slopes)

    def probes(self) -> Array:
        """The centre, and then the centre with each column in turn at its top."""
        at_top = np.eye(len(self.low) + 1, len(self.low), -1, bool)
        return namespace(self).where(at_top, self.high[None], self.centre[None])


def require_premises(method: str, premises: Any) -> None:
    if method != "bridge" and premises is not None:
        raise ValueError(f'method="{method}" assumes nothing. Leave premises out, or pass method="bridge".')
    if method == "bridge" and not (isinstance(premises, Premises) and premises.x_range is not None):
        raise ValueError(
            "The bridge needs premises=js.bounds.Premises(x_range=(low, high)): the range of each column in "
            "the whole population, not in this sample."
        )


def in_words(loss: losses.Loss, premises: Premises | None) -> dict[str, Any]:
    """What a certificate rests on beyond independent rows, as `Basis.premises`."""
    stated = stated_range(loss)
    if premises is not None:
        stated["X lies within x_range in the whole population, and every model is linear there"] = None
        if premises.lipschitz is not None:
            stated["the loss changes by at most {} for each unit of the prediction"] = premises.lipschitz
    return stated


def numeric_table(problem: Problem) -> Array:
    """X as a matrix, also for a learner that runs on the host."""
    X = problem.X
    table = as_inputs(X.table).astype(problem.dtype) if isinstance(X, HostData) else X
    if getattr(table, "ndim", None) != 2:
        raise ValueError('The bridge needs X as one table of numbers. Use method="ladder".')
    d = table.shape[1] + 1
    needed, remedy = 4.0 * d**2 * table.dtype.itemsize, 'Use fewer columns, or method="ladder".'
    Device.current().require_room(f"The bridge's {d:,}×{d:,} matrix", needed, remedy)
    return table


def as_given(rows: Array, X: PyTree) -> PyTree:
    """A matrix in the form of X, which for a learner on the host may be a frame."""
    if not isinstance(X, HostData):
        return rows
    if not isinstance(frame := as_narwhals(X.table), nw.DataFrame):
        return HostData(rows)
    columns = dict(zip(frame.columns, np.asarray(rows).T, strict=True))
    return HostData(nw.from_dict(columns, backend=frame.implementation).to_native())


def box_of(premises: Premises, table: Array, names: list[Any] | None) -> Box:
    stated, count = premises.x_range, table.shape[1]
    if isinstance(stated, Mapping):
        if lacking := [name for name in names or range(count) if name not in stated]:
            raise ValueError(f"x_range has no range for the column {lacking[0]!r} of X.")
        stated = tuple(zip(*(stated[name] for name in names or range(count)), strict=True))
    xp = namespace(stated)
    low, high = map(xp.asarray, stated)
    if not {low.shape, high.shape} <= {(), (count,)}:
        raise ValueError(
            f"X has {count} columns, so each end of x_range must be one number or {count}; got the shapes "
            f"{low.shape} and {high.shape}."
        )
    return cast(Box(xp.broadcast_to(low, (count,)), xp.broadcast_to(high, (count,))), table.dtype)


def box_flags(problem: Problem, box: Box, table: Array, names: list[Any] | None) -> Flags:
    """Raises for a row outside the box, or flags it when traced."""
    inside = (table >= box.low[None]) & (table <= box.high[None])
    if not is_concrete(inside):
        flags = Flags().add(OUTSIDE_BOX, ~inside.all(axis=1))
        return flags if problem.grouping is None else per_group(flags, problem.grouping)
    if not inside.all():
        column = int(np.argmin(inside.all(axis=0)))
        message = (
            f"Column {names[column] if names else column!r} of X is outside its x_range "
            f"[{box.low[column]:g}, {box.high[column]:g}] in {{rows}}. {_STATE_ANOTHER}"
        )
        labels = problem.labels if problem.grouping is None else None
        raise RowsError(message, np.flatnonzero(~inside[:, column]), labels)
    return Flags()


def lipschitz_constant(loss: Any, premises: Premises) -> Array:
    """The most that the loss, brought into [0, 1], changes for each unit of the model's output."""
    (low, high), kind = loss.limits, type(loss)
    if isinstance(loss, losses.ZeroOne):
        raise ValueError(
            "The bridge needs a Lipschitz loss, and the 0-1 loss jumps. Use Brier, or a clipped Hinge or "
            'Log; or method="ladder", which covers the fit to 80% of the rows.'
        )
    if premises.lipschitz is not None:
        slope = premises.lipschitz
    elif loss.output == "probabilities":
        raise ValueError(
            "The bridge needs a learner whose output is linear, and this one's is probabilities. "
            'For a logistic model from scikit-learn, pass output="logits" to from_sklearn.'
        )
    elif kind in (losses.Absolute, losses.Hinge, losses.Log):
        slope = 1.0
    elif kind is losses.Brier:
        slope = 8 / 27
    elif kind is losses.Squared:
        slope = 2 * math.sqrt(high)
    elif kind is losses.Huber:
        slope = namespace(loss).minimum(loss.delta, math.sqrt(2 * high))
    else:
        raise ValueError(
            f"The bridge does not know how steep {text.describe(loss)} loss is. State the most that it "
            "changes for each unit of the prediction, as js.bounds.Premises(x_range=..., lipschitz=...)."
        )
    return slope / (high - low)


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


@cached_jit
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
        scores = score(self.loss, outputs, self.y, self.units)
        table = self.X if self.table is None else self.table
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


@cached_jit
def distances_of(
    weights: Array, box: Box, table: Array, units: Segments | None, slope: Array, failure: Array
) -> Distances:
    """Bounds for the whole population. They fail, all together, with probability `failure`."""
    gaps = weights[:, None] - weights[None]
    largest = jnp.minimum(1, slope * jnp.sum(jnp.abs(gaps), axis=-1))
    squares = jnp.sum(gaps @ _second_moments(box.features(table), units, failure) * gaps, axis=-1)
    return Distances(largest, jnp.minimum(largest, slope * safe_sqrt(squares)))


@cached_jit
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
