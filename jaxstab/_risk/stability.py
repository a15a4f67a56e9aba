"""The refits' held-out predictions and losses, and their moments: `leave_one_out` to `stability`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import UNDETERMINED, Learner, Singles
from jaxstab._contracts.predictions import unpacked
from jaxstab._core.flags import Flagged, Flags, Kind
from jaxstab._core.numerics import (
    expand_to,
    linearised,
    mean_norm,
    namespace,
    safe_power,
    safe_sqrt,
    sample_size,
    stop_gradient,
    unless_failed,
    weighted_mean,
)
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field, is_tracing, not_none, take
from jaxstab._data.groups import Grouping
from jaxstab._data.problem import Problem, open_problem
from jaxstab._engine.candidates import Candidate, Candidates, candidate_of, scored
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import (
    BITS,
    PAIR_KINDS,
    REFIT_KINDS,
    SWAMPED,
    mark_failed,
    pair_flags,
    single_flags,
)
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.held_out import HeldOut, LossAfter, PairStatistic, Prediction
from jaxstab._engine.job import Options
from jaxstab._engine.moments import Moments, Sums
from jaxstab._engine.pairs import sum_over_pairs, table_of_pairs
from jaxstab._engine.plans import pair_count, sample_pairs
from jaxstab._engine.singles import leave_each_out
from jaxstab._results.moments import DEFAULT_ORDERS, Pairs, Stability, check_orders
from jaxstab._results.record import Basis
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import cached_jit, numpy_or_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import forward_if_scalar, to_host
from jaxstab.losses import ZeroOne

OVERFLOW = Kind(
    "precision",
    "The squares of these losses are beyond this precision's range",
    "Rescale y, or compute in float64.",
)
NEAR_ROUNDING = Kind(
    "near-rounding",
    "The changes in loss are near the rounding level of this precision, so beta and cross may be noise",
    "Compute in float64 if you need them; they are too small to move the default interval.",
    fails=False,
)


class Description(Module):
    """What is known of the losses before any refit."""

    orders: tuple[float, ...] = field(static=True)
    range: tuple[float, float] = field(static=True)
    zero_one: bool
    unit: str
    # Whether changes are differences of two rounded losses.
    subtracts: bool
    difference: bool = False
    weights: Array | None = None

    @property
    def moments(self) -> Moments:
        return Moments(tuple(q for q in self.orders if math.isfinite(q)))


def describe(problem: Problem, candidates: Candidates, orders: tuple[float, ...]) -> Description:
    loss = not_none(problem.loss)
    held_out = candidates.held_out if isinstance(candidates, Candidate) else None
    return Description(
        orders=orders,
        range=loss.limits,
        zero_one=isinstance(loss, ZeroOne) and loss.limits == (0, 1) and problem.grouping is None,
        unit=problem.unit,
        subtracts=held_out is None or held_out.partition is not None or not held_out.refits.changes,
        weights=candidates.weights,
    )


def plan_pairs(candidates: Candidates, pairs: Any, key: Any) -> Pairs:
    if isinstance(pairs, Pairs):
        return pairs
    plan = Pairs(candidates.n)
    count = pair_count(pairs, plan.n, candidates.work.pair_flops, sparse=candidates.changing is not None)
    if count == plan.total:
        return plan
    return sample_pairs(candidates.sensitivities(), count, key, candidates.weights)


def _sampling_errors(sums: Sums, plan: Pairs, unit: Array, n: Numeric) -> tuple[Array, Array]:
    """The standard error of `cross`, and the sum over rows of the variance of `influence`. `n` rows count."""
    xp = namespace(unit)
    if plan.is_all:
        return xp.zeros_like(unit), xp.zeros_like(unit)
    share = plan.sampled / plan.total
    total, squares = sums.sampled_cross
    spread = safe_sqrt((squares - total**2 / float(plan.sampled)) * (1 - share))
    row_variance = sums.sampled_square * ((1 - share) / (share * (n - 1)) ** 2)
    return unit**2 * spread / (share * n * (n - 1) / 2), unit**2 * row_variance


def _failed_pairs(sums: Sums, plan: Pairs) -> Flags:
    # Blocks report a failed pair only as NaN in its two rows' sums.
    is_lost = ~namespace(sums).isfinite(sums.influence) & ~(sums.causes > 0).any()
    flags = pair_flags(sums.failures, sums.causes).add(PAIR_KINDS[BITS.index(UNDETERMINED)], is_lost)
    return flags if plan.fold_of is None else take(flags, plan.fold_of)


def _underflows(losses: Array) -> Array:
    """Whether the losses are so small, yet not all 0, that their squares lose digits."""
    xp = namespace(losses)
    limits = np.finfo(losses.dtype)
    least = math.sqrt(float(limits.tiny) * len(losses) / float(limits.eps) ** 0.5)
    squares = xp.maximum((stop_gradient(losses) / least) ** 2, limits.tiny)
    total = xp.sum(xp.where(losses == 0, 0, squares))
    return (total > 0) & (total < len(losses))


@numpy_or_jit
def summarize(losses: Array, flags: Flags, sums: Sums, plan: Pairs, description: Description) -> Stability:
    xp = namespace(losses)
    weights = description.weights
    n = sample_size(len(losses), weights)
    sets = plan.folds or n
    pair_total = sets * (sets - 1) / 2
    unit = stop_gradient(sums.largest)
    norms = [
        unit * safe_power(total / (2 * pair_total), 1 / q)
        for q, total in zip(description.moments.orders, xp.sum(sums.powers, axis=0), strict=True)
    ]
    betas = xp.stack(norms + [sums.largest] * (math.inf in description.orders))
    estimate = weighted_mean(losses, weights)
    # A failed single fit takes all its pairs with it, and is the thing to report.
    flags = flags | _failed_pairs(sums, plan).where(xp.isfinite(estimate))
    terms = linearised(losses, estimate, weights)
    variance = xp.var(losses, ddof=1) if weights is None else xp.sum((terms - estimate) ** 2) / (n - 1)
    influence = sums.influence / (sets - 1)
    cross = xp.sum(sums.cross) / pair_total
    if plan.folds is None:
        deleted_changes = (terms - estimate) / (n - 1) - influence
    else:
        deleted_changes = xp.full_like(influence, np.nan)
        cross = cross - xp.mean(influence) ** 2
    cross_error, added_by_sampling = _sampling_errors(sums, plan, unit, n)
    v_del = xp.maximum(xp.sum(deleted_changes**2) - added_by_sampling, 0)

    flags = flags.add(OVERFLOW, flags.ok & (_underflows(losses) | ~xp.isfinite(variance + cross)))
    if description.subtracts and not description.zero_one and plan.folds is None:
        beta_2 = betas[description.orders.index(2)]
        rounding = np.finfo(losses.dtype).eps * stop_gradient(mean_norm(losses, 2))
        flags = flags.add(NEAR_ROUNDING, (beta_2 > 0) & (beta_2 < 1000 * rounding))

    ok = flags.ok
    return Stability(
        losses=losses,
        estimate=unless_failed(ok, estimate, estimate),
        variance=variance,
        betas=unless_failed(ok, betas, np.nan),
        cross=unless_failed(ok, cross, np.nan),
        cross_error=cross_error,
        influence=influence,
        deleted_changes=deleted_changes,
        v_del=unless_failed(ok, v_del, np.nan),
        pairs=plan,
        n=len(losses),
        orders=description.orders,
        range=description.range,
        zero_one=description.zero_one,
        difference=description.difference,
        unit=description.unit,
        weights=weights,
        _flags=flags,
    )


def measure(
    candidates: Candidates, description: Description, pairs: Any, key: Any, options: Options
) -> Stability:
    plan = plan_pairs(candidates, pairs, key)
    if options.backend == "pallas":
        from jaxstab._engine.pallas.job import fused_sums  # importing Pallas is slow

        sums = fused_sums(candidates, plan, description.moments, options)
    else:
        sums = sum_over_pairs(candidates, plan, description.moments, options)
    return summarize(candidates.losses, candidates.flags, sums, plan, description)


def measure_problem(
    problem: Problem, orders: Any, pairs: Any, key: Any, options: Options, *, reported: bool = True
) -> Stability:
    """Only a result to be `reported` looks at the full fit."""
    orders = check_orders(orders)

    def run(problem: Problem, pairs: Any, key: Any) -> Stability:
        if reported:
            candidate = candidate_of(problem, options, pairs)
        else:
            candidate = scored(problem, leave_each_out(problem, options, pairs))
        return measure(candidate, describe(problem, candidate, orders), pairs, key, options)

    s = forward_if_scalar(run, problem, pairs, key)
    return evolve(s, _basis=Basis.of(problem.learner, problem.loss, problem.draw)) if reported else s


@entry_point
def stability(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    pairs: Any = "auto",
    orders: Any = DEFAULT_ORDERS,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
    backend: str = "xla",
) -> Stability:
    """Measure how a learner's held-out losses move when one more row is left out.

    Args:
        learner: a `Learner`.
        X, y: arrays, lists, frames or pytrees, with one entry for each row. `y` may be None.
        loss: one of `js.losses`, or any function `loss(prediction, y)`.
        pairs: "all", a count to sample, "auto" (all while that is cheap), or an earlier result's `pairs`.
        orders: the q for which `beta(q)` is wanted. 1 and 2 are always measured.
        groups: a label for each row. Groups are then left out whole, and risk is per group.
        weights: a sampling weight for each row, which weighs the fit and the risk; or a `Weights`.
        offset: a known term of each row's linear score, such as the log of its exposure.
        classes: a classifier's labels. Needed only if `y` is traced or lacks a class.
        key: a JAX key or an integer for sampling pairs; None is a fixed seed.
        dtype: float32 or float64. By default, that of the data.
        tile: refits at a time (the side of a block, for a closed form). By default it suits the device.
        mesh: a `jax.sharding.Mesh` to spread the refits over.
        progress: whether to show a bar. By default, for a long run on a terminal or in a notebook.
        backend: "pallas" opts in to the fused GPU kernel for all pairs of ridge and kernel ridge.

    >>> s = js.stability(js.Ridge(1.0), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], loss=js.losses.Squared())
    >>> print(f"{s.estimate:.4f} {s.beta(2):.4f} {s.pairs}")
    1.6967 1.1548 all 10 pairs
    """
    options = Options(tile, mesh, progress, backend)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    leaving_out([problem], None, pairs)
    return measure_problem(problem, orders, pairs, key, options)


@cached_jit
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


def _deliver(values: Array, flags: Flags, problem: Problem, table: bool = False) -> PyTree:
    """A bare array has nowhere to keep flags: failures become NaN, and a warning where one can be given."""
    outline = problem.outline if problem.loss is None else None
    values, flags = to_host((values, flags))
    xp = namespace(values, flags)
    if SWAMPED in flags.kinds:
        swamped = flags.masks[flags.kinds.index(SWAMPED)]
        if problem.grouping is not None and problem.loss is None:
            swamped = swamped[problem.grouping.codes]
        if is_tracing() or swamped.any():
            lost = swamped[:, None] | swamped if table else swamped
            values = xp.where(expand_to(lost, values), np.nan, values)
    is_sound = flags.without(REFIT_KINDS).ok
    if is_tracing():
        return unpacked(outline, jnp.where(is_sound, values, jnp.nan))
    findings = problem.named(Flagged(_flags=flags)).findings
    current_call().findings = tuple(each for each in findings if each.fails)
    return unpacked(outline, values if is_sound else values * math.nan)


def _require_room(problem: Problem, entries_in_row: int) -> None:
    n = problem.units
    size = 2.0 * n * entries_in_row * problem.dtype.itemsize
    remedy = "js.stability and js.diagnose give its moments and its largest entries without holding it."
    Device.current().require_room(f"The {n:,}×{n:,} table", size, remedy)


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
) -> PyTree:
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
) -> PyTree:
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
    _require_room(problem, problem.units)
    leaving_out([problem], None, "all")
    held_out = leave_each_out(problem, options, "all", table=True)
    diagonal, flags, statistic = _diagonal(problem, held_out)
    _require_room(problem, diagonal.size)
    table, more_flags = table_of_pairs(held_out, statistic, diagonal, options)
    return _deliver(table, flags | more_flags, problem, table=True)
