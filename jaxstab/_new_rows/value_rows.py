"""`value_rows`: what each row does to the loss on a validation set."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Learner, require_class_scores
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, PyTree, evolve, field, is_concrete, not_none, take
from jaxstab._data.problem import open_problem, read_validation
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import fit_flags, loss_status, prediction_status, single_flags
from jaxstab._engine.held_out import change_in_loss
from jaxstab._engine.job import Options, require_same_on_all_hosts
from jaxstab._engine.pairs import table_of_pairs
from jaxstab._engine.points import PointStatistic, PointValues, in_turns, ready_for_pairs, without_each_unit
from jaxstab._engine.singles import prepare_refits
from jaxstab._results import text
from jaxstab._results.text import Table, plain_label
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import to_host

NEAR_ROUNDING = Kind(
    "near-rounding",
    "These values are differences of whole fits, and most are so small that rounding takes their digits",
    "Compute in float64.",
    fails=False,
)
_ROWS_PRINTED = 8
# Rounding in a fit's validation loss, in units of eps.
_NOISE = 100


class RowValues(text.Report):
    """`values[i]` is the validation loss without row i, minus `loss`, that of the fit to all rows.

    So a harmful row's value is negative. `interactions[i, j]`, if asked for, is the effect of removing both
    less their two values; its diagonal is 0. What a failed refit spoils is NaN. Groups are in sorted order.
    """

    values: Array
    loss: Array
    interactions: Array | None = None
    labels: tuple[Any, ...] | None = field(static=True, default=None)
    unit: str = "row"
    learner_name: str = ""
    loss_name: str = ""

    _brief = ("values", "loss")

    def _ranked(self, most: int | None) -> Table:
        order = np.argsort(np.nan_to_num(self.values, nan=-np.inf), kind="stable")[:most].tolist()
        index = order if self.labels is None else [self.labels[k] for k in order]
        return Table.of(self.unit, index, {"position": order, "value": self.values[order]})

    @property
    def table(self) -> Table:
        """The rows, the most harmful first, labelled by the DataFrame's index or the groups' labels."""
        return self._ranked(None)

    def _lines(self) -> list[str]:
        return [
            f"Values of {len(self.values):,} {self.unit}s to {self.learner_name}, whose {self.loss_name} "
            f"loss in validation is {text.number(self.loss)}",
            f"  Removing a {self.unit} adds its value to that. The lowest:",
            *self._ranked(_ROWS_PRINTED).lines(),
        ]


class _Effect(PointStatistic):
    """The change in the validation loss over some of the points, whose `shares` weigh them."""

    loss: Loss
    y: PyTree
    shares: Array

    def __call__(self, removed: RowSets, found: Predicted, at: Points) -> PointValues:
        before = jax.vmap(self.loss)(at.fitted, self.y)
        at_points = jax.vmap(functools.partial(change_in_loss, self.loss))
        changes = jax.vmap(at_points, (None, None, None, 0, 0))(
            self.y, at.fitted, before, found.after, found.change
        )
        total = changes.astype(at.fitted.dtype) @ self.shares
        predictions = found.change if found.after is None else found.after
        status = prediction_status(jnp.broadcast_to(found.status, total.shape), predictions, total)
        if self.loss.range is not None:
            status |= jnp.max(loss_status(before[None] + changes, self.loss), axis=1)
        is_subtracted = jnp.full((len(total), removed.width), found.change is None, jnp.int32)
        return PointValues(total, status, is_subtracted)

    @cached_jit
    def of_full_fit(self, at: Points) -> PointValues:
        losses = jax.vmap(self.loss)(at.fitted, self.y).astype(at.fitted.dtype)
        return PointValues(losses @ self.shares, at.status | jnp.max(loss_status(losses, self.loss)))


def _total(parts: list[PointValues]) -> PointValues:
    status = functools.reduce(operator.or_, [part.status for part in parts])
    return PointValues(sum(part.values for part in parts), status, parts[0].of_rows)


def _is_noise(loss: Array, values: Array) -> Array:
    xp = namespace(loss, values)
    sizes = xp.abs(values)
    is_small = sizes < _NOISE * float(np.finfo(sizes.dtype).eps) * xp.abs(loss)
    return 2 * xp.sum(is_small & (sizes > 0)) > xp.sum(sizes > 0)


@entry_point
def value_rows(
    learner: Learner,
    X: Any,
    y: Any,
    X_valid: Any,
    y_valid: Any,
    *,
    loss: Any,
    interactions: bool = False,
    groups: Any = None,
    weights: Any = None,
    weights_valid: Any = None,
    offset: Any = None,
    offset_valid: Any = None,
    classes: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> RowValues:
    """Each row's exact effect on the mean loss over a validation set: that without it, less that with it.

    With `groups`, whole groups are removed. `interactions=True` also refits without every two, for an n×n
    table. `weights` weigh the fit, and `weights_valid` the mean. The other arguments are as in `assess`.

    >>> X, y = [0, 1, 2, 3, 4], [0, 1, 9, 3, 4]
    >>> js.value_rows(js.Ridge(0.0), X, y, [1, 3], [1, 3], loss=js.losses.Squared()).values.round(2)[2]
    np.float64(-1.96)
    """
    if not isinstance(interactions, bool | np.bool_):
        raise TypeError(f"interactions must be True or False; got {interactions!r}.")
    options = Options(tile, mesh, progress)
    problem = open_problem(
        learner, X, y, loss, groups=groups, classes=classes, dtype=dtype, weights=weights, offset=offset
    )
    if problem.risk_weights is not None:
        raise ValueError("With fit=False these weights would weigh nothing. Pass weights_valid.")
    points, targets, shares, flags = read_validation(problem, X_valid, y_valid, weights_valid, offset_valid)
    require_same_on_all_hosts(mesh, (points, targets, shares))
    n = problem.units
    if interactions:
        remedy = "Leave interactions out, or put the rows in groups."
        Device.current().require_room(f"The {n:,}×{n:,} table of interactions", 48.0 * n**2, remedy)
    prepared = prepare_refits(problem, options)
    loss = prepared.scored_by(not_none(problem.loss))
    turns = [(part, _Effect(loss, take(targets, k), shares[k])) for k, part in in_turns(prepared, points)]
    losses, effects = [], []
    for part, effect in turns:
        found, at = without_each_unit(prepared, part, effect, options)
        require_class_scores(problem.learner, at.fitted.shape[1:])
        losses.append(to_host(effect.of_full_fit(at)))
        effects.append(found)
    full, alone = _total(losses), _total(effects)
    flags = to_host(flags | prepared.flags)
    flags |= fit_flags(full.status).where(flags.ok)
    sound = flags.ok
    flags |= single_flags(alone.status).where(sound)
    flags = flags.add(NEAR_ROUNDING, not_none(alone.of_rows).any() & _is_noise(full.values, alone.values))
    values = unless_failed(sound & (alone.status == 0), alone.values, np.nan)
    table = None
    if interactions:
        table = -values[:, None] - values[None]
        for part, effect in turns:
            both, faults = to_host(table_of_pairs(ready_for_pairs(prepared, part), effect, values, options))
            table = table + both
            flags |= faults
        xp = namespace(table)
        table = xp.where(np.eye(n, dtype=bool), 0 * values[None], table)
        table = unless_failed(~xp.isnan(table), table, np.nan)
    result = RowValues(
        values,
        unless_failed(sound, full.values, np.nan),
        table,
        unit=problem.unit,
        learner_name=text.describe(learner),
        loss_name=text.describe(problem.loss),
        _flags=flags,
    )
    if is_concrete(result) and problem.labels is not None:
        result = evolve(result, labels=tuple(map(plain_label, problem.labels)))
    return result
