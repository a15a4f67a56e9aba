"""From the ladder's last model to the full fit, by how far apart two linear models can predict in a box."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab import losses
from jaxstab._certify.limits import Distances, Plan
from jaxstab._certify.prefixes import Evidence, Order, Scores, gather
from jaxstab._contracts.learner import NOT_FINITE
from jaxstab._core.flags import Flags, Kind, RowsError
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, Module, PyTree, is_concrete
from jaxstab._data.arrays import as_narwhals
from jaxstab._data.checks import per_group
from jaxstab._data.groups import Grouping
from jaxstab._data.problem import Problem
from jaxstab._data.tables import as_inputs
from jaxstab._results import text
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import HostData, cast, to_host
from jaxstab.bounds._constants import Premises

OUTSIDE_BOX = Kind(
    "premise",
    "X is outside x_range in {rows}",
    "State a range that holds for the whole population, or clip X to it first.",
)
NOT_LINEAR = Kind(
    "premise",
    "A model's output is not linear in X, as the bridge needs",
    'Put fixed features into X and use a linear learner, or use method="ladder".',
)
TOO_STEEP = Kind(
    "premise", "The loss changes faster between two models than lipschitz allows", "State a larger one."
)


class Box(Module):
    """The stated range of each column, the shuffled rows that lie in it, and the loss's `slope`."""

    low: Array
    high: Array
    table: Array
    grouping: Grouping | None
    slope: Array

    @property
    def centre(self) -> Array:
        return self.low + (self.high - self.low) / 2

    @property
    def scale(self) -> Array:
        """What brings each centred column into [−1, 1]; 0 for one whose range is a point."""
        return safe_divide(2, self.high - self.low)

    def outputs(self, weights: Array) -> Array:
        """Of the model with this level and these weights on the features, without a copy of the rows."""
        slopes = weights[1:] * self.scale
        return self.table @ slopes + (weights[0] - self.centre @ slopes)

    def rounding(self, weights: Array) -> Array:
        """How far rounding may move those outputs."""
        eps = jnp.finfo(weights.dtype).eps
        offsets = jnp.abs(self.centre) * self.scale
        return eps**0.5 * jnp.sum(jnp.abs(weights), axis=-1) + 16 * eps * jnp.abs(weights[..., 1:]) @ offsets

    def probes(self, X: PyTree) -> PyTree:
        """The centre, and the centre with each column in turn at its top, in the form of X."""
        at_top = np.eye(len(self.low) + 1, len(self.low), -1, bool)
        points = namespace(self.low, self.high).where(at_top, self.high[None], self.centre[None])
        if not isinstance(X, HostData):
            return points
        if isinstance(frame := as_narwhals(X.table), nw.DataFrame):
            columns = dict(zip(frame.columns, points.T, strict=True))
            points = nw.from_dict(columns, backend=frame.implementation).to_native()
        return HostData(points)

    @cached_jit
    def read(self, outputs: Array, probed: Array) -> tuple[Array, Array]:
        """A model's weights, from its outputs at the `probes`, and whether they give those on the rows."""
        if outputs.size != len(outputs):
            raise ValueError(
                f"The bridge needs one output for a row, but this model gives shape {outputs.shape[1:]}. "
                'It covers one target or two classes; otherwise use method="ladder".'
            )
        probed = probed.ravel().astype(outputs.dtype)
        weights = jnp.concatenate([probed[:1], probed[1:] - probed[0]])
        return weights, jnp.all(jnp.abs(outputs.ravel() - self.outputs(weights)) <= self.rounding(weights))

    def distances(self, weights: Array, failure: Array) -> Distances:
        """Bounds for the whole population. They fail, all together, with probability `failure`."""
        features = (self.table - self.centre[None]) * self.scale[None]
        weighted = features = jnp.pad(features, ((0, 0), (1, 0)), constant_values=1)
        count, d = features.shape
        if self.grouping is not None:
            count = self.grouping.count
            weighted /= self.grouping.counts[self.grouping.codes, None].astype(features.dtype)
        # By the matrix Chernoff bound, this is above the population's second moments.
        margin = d * jnp.log(d / failure) * jnp.eye(d, dtype=features.dtype)
        moments = (weighted.T @ features + margin) / (count * (1 - math.exp(-1)))
        gaps = weights[:, None] - weights[None]
        largest = jnp.minimum(1, self.slope * jnp.sum(jnp.abs(gaps), axis=-1))
        typical = self.slope * safe_sqrt(jnp.sum(gaps @ moments * gaps, axis=-1))
        return Distances(largest, jnp.minimum(largest, typical))

    def is_too_steep(self, weights: Array, losses: Array) -> Array:
        """Whether a loss breaks the slope, between any model and the next."""
        moved: Array = jnp.abs(jax.vmap(self.outputs)(jnp.diff(weights, axis=0)))
        if self.grouping is not None:
            moved = jax.vmap(self.grouping.mean)(moved)
        allowed = self.slope * (moved + 2 * jnp.max(self.rounding(weights))) + 16 * jnp.finfo(moved.dtype).eps
        return ~jnp.all(allowed >= jnp.abs(jnp.diff(losses, axis=0)))


def require_premises(method: str, premises: Any) -> None:
    if method != "bridge" and premises is not None:
        raise ValueError(f'method="{method}" assumes nothing. Leave premises out, or pass method="bridge".')
    if method == "bridge" and not (isinstance(premises, Premises) and premises.x_range is not None):
        raise ValueError(
            "The bridge needs premises=js.bounds.Premises(x_range=(low, high)): the range of each column in "
            "the whole population, not in this sample."
        )


def in_words(premises: Premises | None) -> dict[str, Any]:
    """What the bridge rests on, as `Basis.premises`."""
    stated: dict[str, Any] = {}
    if premises is not None:
        stated["X lies within x_range in the whole population, and every model is linear there"] = None
        if premises.lipschitz is not None:
            stated["the loss changes by at most {} for each unit of the prediction"] = premises.lipschitz
    return stated


def _numeric_table(problem: Problem) -> Array:
    """X as a matrix, also for a learner that runs on the host."""
    X = problem.X
    table = as_inputs(X.table).astype(problem.dtype) if isinstance(X, HostData) else X
    if getattr(table, "ndim", None) != 2:
        raise ValueError('The bridge needs X as one table of numbers. Use method="ladder".')
    d = table.shape[1] + 1
    remedy = 'Use fewer columns, or method="ladder".'
    Device.current().require_room(f"The bridge's {d:,}×{d:,} matrix", 4.0 * d**2 * table.itemsize, remedy)
    return table


def _range_ends(stated: Any, names: Sequence[Any]) -> list[Array]:
    count = len(names)
    if isinstance(stated, Mapping):
        if lacking := [name for name in names if name not in stated]:
            raise ValueError(f"x_range has no range for the column {lacking[0]!r} of X.")
        stated = tuple(zip(*(stated[name] for name in names), strict=True))
    xp = namespace(stated)
    low, high = map(xp.asarray, stated)
    if not {low.shape, high.shape} <= {(), (count,)}:
        raise ValueError(
            f"X has {count} columns, so each end of x_range must be one number or {count}; got the shapes "
            f"{low.shape} and {high.shape}."
        )
    return [xp.broadcast_to(end, (count,)) for end in (low, high)]


def _range_flags(problem: Problem, table: Array, low: Array, high: Array, names: Sequence[Any]) -> Flags:
    """Raises for a row outside the box, or flags it when traced."""
    inside = (table >= low[None]) & (table <= high[None])
    if not is_concrete(inside):
        flags = Flags().add(OUTSIDE_BOX, ~inside.all(axis=1))
        return flags if problem.grouping is None else per_group(flags, problem.grouping)
    if not inside.all():
        column = int(np.argmin(inside.all(axis=0)))
        message = (
            f"Column {names[column]!r} of X is outside its x_range "
            f"[{low[column]:g}, {high[column]:g}] in {{rows}}. {OUTSIDE_BOX.remedy}"
        )
        labels = problem.labels if problem.grouping is None else None
        raise RowsError(message, np.flatnonzero(~inside[:, column]), labels)
    return Flags()


def lipschitz_constant(loss: Any, premises: Premises) -> Array:
    """The most that the loss, brought into [0, 1], changes for each unit of the model's output."""
    low, high = loss.limits
    kind = type(loss)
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


@cached_jit.static("is_stated")
def _compare(box: Box, found: list[Scores], failure: Array, is_stated: bool) -> tuple[Distances, Flags]:
    losses, status, (weights, is_linear) = jax.tree.map(lambda *each: jnp.stack(each), *found)
    flags = Flags().add(NOT_LINEAR, jnp.any(~is_linear & (status & NOT_FINITE == 0)))
    if is_stated:
        flags = flags.add(TOO_STEEP, box.is_too_steep(weights, losses))
    return box.distances(weights, failure), flags


def gather_for_bridge(
    problem: Problem, order: Order, plan: Plan, progress: bool | None, premises: Premises, failure: Array
) -> Evidence:
    """`gather`, with the premises checked, and the distances between the models."""
    slope = lipschitz_constant(problem.loss, premises)
    table = _numeric_table(problem)
    names = problem.schema.names or range(table.shape[1])
    slope, low, high = cast((slope, *_range_ends(premises.x_range, names)), problem.dtype)
    flags = _range_flags(problem, table, low, high, names)
    box = Box(low, high, jax.device_put(order.pick(table)), order.grouping(0), slope)
    found = gather(problem, order, plan, progress, box)
    distances, faults = _compare(box, found.scores, failure, premises.lipschitz is not None)
    return found._replace(flags=found.flags | flags | to_host(faults), distances=distances)
