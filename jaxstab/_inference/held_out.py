"""The refits themselves: held-out predictions or losses."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner, Singles
from jaxstab._core.flags import Flagged, Flags
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array
from jaxstab._core.tracing import is_tracing
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem, open_problem
from jaxstab._inference.entry import entry_point
from jaxstab._refits.candidates import scored
from jaxstab._refits.faults import (
    REFIT_KINDS,
    SWAMPED,
    mark_failed,
    single_flags,
)
from jaxstab._refits.held_out import HeldOut
from jaxstab._refits.job import Options
from jaxstab._refits.singles import announce, leave_each_out
from jaxstab._refits.statistics import LossAfter, PairStatistic, Prediction
from jaxstab._refits.table import table_of_pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import to_host


@staged
def _marked(singles: Singles, grouping: Grouping | None) -> tuple[Array, Flags]:
    status = singles.status if grouping is None else singles.status[grouping.codes]
    return mark_failed(singles.prediction, status), single_flags(singles.status)


def _diagonal(problem: Problem, held_out: HeldOut) -> tuple[Array, Flags, PairStatistic]:
    """The held-out predictions or losses, their flags, and the same statistic of a pair."""
    if problem.loss is None:
        predictions, flags = _marked(held_out.singles._replace(state=None), problem.grouping)
        return predictions, held_out.flags | flags, Prediction()
    found = scored(problem, held_out)
    return found.losses, found.flags, LossAfter(found.loss, found.losses, found.units)


def _deliver(values: Array, flags: Flags, problem: Problem, table: bool = False) -> Array:
    """A bare array has nowhere to keep flags: failures become NaN, and a warning where one can be given."""
    values, flags = to_host((values, flags))
    spoilt, xp = flags.without(REFIT_KINDS), namespace(values, flags)
    if SWAMPED in flags.kinds:
        swamped = flags.masks[flags.kinds.index(SWAMPED)]
        if problem.grouping is not None and problem.loss is None:
            swamped = swamped[problem.grouping.codes]
        if is_tracing() or swamped.any():
            values = xp.where(
                expand_to(swamped[:, None] | swamped if table else swamped, values), np.nan, values
            )
    if is_tracing():
        return jnp.where(spoilt.ok, values, jnp.nan)
    findings = problem.named(Flagged(_flags=flags)).findings
    current_call().findings = tuple(each for each in findings if each.fails)
    return values if spoilt.ok else values * math.nan


@entry_point
def leave_one_out(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Array:
    """Entry j is the prediction on row j of the model fitted without j; with `loss`, its loss.

    With `groups`, a row's whole group is left out, and losses are the groups' means. A failed refit gives
    NaN and a warning that names it. The other arguments are those of `stability`.

    >>> js.leave_one_out(js.Ridge(1.0), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).round(3)
    array([2.25 , 1.974, 3.25 , 3.205, 5.042])
    """
    options = Options(tile, mesh, progress)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    values, flags, _ = _diagonal(problem, leave_each_out(problem, options))
    return _deliver(values, flags, problem)


@entry_point
def leave_two_out(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Array:
    """Entry [i, j] is the prediction on row j of the model fitted without i and j; with `loss`, its loss.

    The diagonal holds `leave_one_out`, so `D = table - table.diagonal()` for losses. With `groups`, i and j
    are groups, and `loss` is required. This is the one function that holds an n×n array.

    >>> js.leave_two_out(js.Ridge(0.0), [0, 1, 2, 3], [1, 3, 5, 7])[0].round(6)
    array([1., 3., 5., 7.])
    """
    if groups is not None and loss is None:
        raise ValueError("With groups, leave_two_out returns each group's mean loss, so it needs loss=.")
    options = Options(tile, mesh, progress)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    n = problem.units

    def require_room(entries_in_row: int) -> None:
        remedy = "js.stability and js.diagnose give its moments and its largest entries without holding it."
        Device.current().require_room(
            f"The {n:,}×{n:,} table", 2.0 * n * entries_in_row * problem.dtype.itemsize, remedy
        )

    require_room(n)
    announce([problem], "all")
    held_out = leave_each_out(problem, options, "all", table=True)
    diagonal, flags, statistic = _diagonal(problem, held_out)
    require_room(diagonal.size)
    table, more_flags = table_of_pairs(held_out, statistic, diagonal, options)
    return _deliver(table, flags | more_flags, problem, table=True)
