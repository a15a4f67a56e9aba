"""`stability_curves`: Kutin and Niyogi's notions, estimated from one sample a strip of models at a time.

With f_j the model fitted without row j, the pair (f_j, f_i) is distributed as (f_S, f_{S^{i,u}}) at
m = n − 1, with u = row j.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import NOT_FINITE, Learner, Refits, Singles, overrides
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import all_finite, ceil_div, namespace, same_rank, unless_failed
from jaxstab._core.pytree import Array, PyTree, field, not_none
from jaxstab._data.problem import open_problem
from jaxstab._data.weights import refuse_sampling_weights
from jaxstab._engine.candidates import _predictions
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import fit_flags, loss_status, single_flags
from jaxstab._engine.job import Job, Options, run
from jaxstab._engine.plans import Tiling
from jaxstab._engine.singles import leave_each_out
from jaxstab._results.curves import (
    ORDER_MATTERS,
    Curve,
    Notions,
    beyond_rounding,
    chernoff_upper,
    curve_of,
    loss_change,
)
from jaxstab._results.record import Basis
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device, batch_size, cost_of
from jaxstab._runtime.precision import to_host

# Up to this many rows, every pair is kept. Beyond it, about SAMPLED_PAIRS are.
ALL_PAIRS_ROWS, SAMPLED_PAIRS = 1024, 2**18
_CPU_STRIP_ENTRIES, _FEWEST_MODELS = 2**19, 16


class Partners(NamedTuple):
    """Which entries of the n×n table are kept: `columns[i]` for model i.

    They start with i's partners j, drawn independently and uniformly among the other rows. For each of
    those, `mirror[i]` says where in the flattened table model j's entry for row i is.
    """

    columns: Array
    mirror: Array


@functools.lru_cache(maxsize=4)
def draw_partners(n: int, seed: int) -> Partners:
    count = ceil_div(SAMPLED_PAIRS, n)
    chooser = np.repeat(np.arange(n, dtype=np.int32), count)
    chosen = (chooser + np.random.default_rng(seed).integers(1, n, len(chooser), np.int32)) % n
    order = np.argsort(chosen, kind="stable")
    times = np.bincount(chosen, minlength=n)
    slot = np.empty_like(chosen)
    slot[order] = count + np.arange(len(order)) - np.repeat(np.cumsum(times) - times, times)
    columns = np.zeros((n, count + times.max()), np.int32)
    columns[:, :count] = chosen.reshape(n, count)
    columns[chosen, slot] = chooser
    return Partners(columns, (chosen * columns.shape[1] + slot).astype(np.int32).reshape(n, count))


class Changes(NamedTuple):
    """Of `E_ik`, the loss on row k of the model without i, less that of the model fitted to all rows."""

    totals: jax.Array  # (n,): Σ_k E_ik over k ≠ i; NaN if a prediction or a loss is not finite
    highest: Array  # (n,): max_i E_ik over i ≠ k
    lowest: Array
    kept: jax.Array  # (n, columns)
    on_probes: jax.Array  # (n, probes)


def row_losses(loss: Loss, predictions: Array, y: PyTree) -> Array:
    """The loss on each row; NaN where the prediction is not finite, which a 0-1 loss would score."""
    losses = jax.vmap(loss)(predictions, y).astype(predictions.dtype)
    return jnp.where(all_finite(predictions, 1), losses, jnp.nan)


class StripJob(Job):
    refits: Refits
    singles: Singles
    loss: Loss
    # The predictions and the losses of the model fitted to all rows, and their typical sizes.
    fitted: tuple[Array, Array]
    sizes: tuple[Array, Array]
    columns: Array | None
    probes: Array

    def empty(self) -> Changes:
        n = self.refits.n
        full = functools.partial(jnp.full, dtype=self.fitted[1].dtype)
        kept = (n, n) if self.columns is None else self.columns.shape
        return Changes(
            full(n, 0), full(n, -jnp.inf), full(n, jnp.inf), full(kept, 0), full((n, len(self.probes)), 0)
        )

    def merge(self, first: Changes, second: Changes) -> Changes:
        return Changes(*super().merge(first, second))._replace(
            highest=jnp.maximum(first.highest, second.highest),
            lowest=jnp.minimum(first.lowest, second.lowest),
        )

    def step(self, carry: Changes, tile: Array) -> Changes:
        n = self.refits.n
        position = self.tiling.positions(tile)
        i = jnp.minimum(position, n - 1)
        rows = jnp.arange(n, dtype=jnp.int32)
        predictions = self.refits.predict_without(self.singles, i, rows).astype(carry.totals.dtype)
        own = i[:, None] == rows[None]

        losses = jax.vmap(row_losses, (None, 0, None))(self.loss, predictions, self.refits.y)
        strip = jnp.where(own, 0, loss_change((predictions, losses), self.fitted, self.sizes))
        kept = strip if self.columns is None else jnp.take_along_axis(strip, self.columns[i], axis=1)
        return Changes(
            carry.totals.at[position].add(strip @ jnp.ones(n, strip.dtype), mode="drop"),
            jnp.maximum(carry.highest, jnp.max(jnp.where(own, -jnp.inf, strip), axis=0)),
            jnp.minimum(carry.lowest, jnp.min(jnp.where(own, jnp.inf, strip), axis=0)),
            carry.kept.at[position].add(kept, mode="drop"),
            carry.on_probes.at[position].add(strip[:, self.probes], mode="drop"),
        )


def strip_size(refits: Refits, singles: Singles) -> int:
    """How many models to score at once."""
    n = refits.n
    device = Device.current()
    size = max(1, device.tile_bytes // (8 * singles.prediction.nbytes))
    if device.is_cpu:
        size = min(size, max(_FEWEST_MODELS, _CPU_STRIP_ENTRIES // n))
    if not overrides(refits, Refits.predict_without):
        cost = cost_of(Refits.fitted, refits)
        device.require_room("Scoring one model on all rows", cost.bytes / 8, "Use a subset of the rows.")
        size = min(size, batch_size(cost))
    return min(size, n)


OUTSIDE_RANGE = Kind(
    "out-of-range",
    "A leave-one-out model's loss on {rows} is outside the loss's stated range",
    "Correct range=, or cap the loss with clip=.",
)
# Weak hypothesis stability compares all rows up to the first size, and beyond it this many.
_ALL_PROBES_ROWS, _PROBES = 256, 16
# Up to this many rows a curve has a corner for each pair. Beyond it, it has about this many.
_ALL_CORNERS_ROWS, _CORNERS = 256, 1024
# The chance that the sampled pairs understate a curve anywhere.
_MISS = 1e-6


class StabilityCurves(Notions):
    """Kutin and Niyogi's notions at size `m = n − 1`, from one sample. All are "plug-in" estimates.

    - `cv`, `overlap`, `training`: a `Curve` each; `weak_hypothesis`, `uniform_hypothesis`: lower limits
    - `training_error`: of the model fitted to all n rows; `estimate`: the leave-one-out estimate
    - `pairs`: how many of the n(n−1) ordered pairs of rows were counted. If not all, rates are raised by
      their sampling margin (a lower limit's are lowered); the largest changes always come from all pairs
    - `probes`: on how many rows, besides its own two, `weak_hypothesis` compares a pair's models
    """

    cv: Curve
    overlap: Curve
    weak_hypothesis: Curve
    uniform_hypothesis: Curve
    training_error: Array
    estimate: Array
    n: int
    pairs: int
    probes: int
    range: tuple[float, float] = field(static=True)
    guarantee: str = "plug-in"

    @property
    def m(self) -> int:
        return self.n - 1

    @property
    def weak_error(self) -> Curve:
        raise AttributeError("weak_error needs fresh points, which one sample lacks. Use js.simulate.")

    def __repr__(self) -> str:
        total = self.n * self.m
        counted = f"{self.pairs:,} sampled pairs of {total:,}"
        if self.pairs == total:
            counted = f"all {total:,} pairs"
        head = f"Stability curves at m = {self.m:,} from one sample ({self.guarantee}), {counted}"
        if namespace(self) is jnp or np.ndim(self.estimate):
            return f"{head}, batch={np.shape(self.estimate)}"
        errors = f"training error {self.training_error:.5g}, leave-one-out estimate {self.estimate:.5g}"
        return "\n  ".join([head, errors, *(self._curve_lines() if self.ok else map(str, self.findings))])


@cached_jit.static("probes")
def _reference(refits: Refits, singles: Singles, loss: Loss, probes: int) -> tuple[Any, ...]:
    """The fit to all rows, and each row's held-out loss against it."""
    predictions, status, _ = _predictions(refits, None)
    predictions = jnp.asarray(predictions, singles.prediction.dtype)
    fitted = predictions, row_losses(loss, predictions, refits.y)
    held_out = row_losses(loss, singles.prediction, refits.y)
    sizes = jnp.mean(jnp.abs(predictions)), jnp.mean(jnp.abs(fitted[1]))
    own = loss_change((singles.prediction, held_out), fitted, sizes)
    # The rows whose own removal moves their prediction most are those that other models move most too.
    moved = jnp.abs(singles.prediction - predictions).reshape(len(own), -1).sum(axis=1)
    scores = jax.lax.stop_gradient(jnp.abs(own) + jnp.finfo(own.dtype).eps * moved).astype(jnp.float32)
    chosen = jnp.arange(probes) if probes == len(own) else jax.lax.top_k(scores, probes)[1]
    flags = fit_flags(status | jnp.max(loss_status(fitted[1], loss)))
    return fitted, sizes, held_out, own, chosen.astype(jnp.int32), flags


@cached_jit
def _pair_changes(table: Changes, own: Array, probes: Array, partners: Partners | None) -> dict[str, Array]:
    """Each notion's change for the pairs (i, j) counted, and the largest changes over all pairs."""
    n = len(own)
    rows = jnp.arange(len(own), dtype=jnp.int32)
    if partners is None:
        j: Array = (rows[:, None] + rows[None, 1:]) % n
        on_j, on_i = table.kept[rows[:, None], j], table.kept[j, rows[:, None]]
    else:
        count = partners.mirror.shape[1]
        j = partners.columns[:, :count]
        on_j, on_i = table.kept[:, :count], table.kept.ravel()[partners.mirror]

    def gap(first: Array, second: Array) -> Array:
        first, second = same_rank(first, second)
        return beyond_rounding(first - second, jnp.abs(first) + jnp.abs(second))

    cv = gap(own[j], on_j)
    size = jnp.mean(jnp.abs(table.kept), axis=1)
    overlap: Array = (table.totals[j] - on_i - (table.totals[:, None] - on_j)) / (n - 2)
    overlap = beyond_rounding(overlap, size[j] + size[:, None])
    on_probes = jnp.where(rows[:, None] == probes[None], own[:, None], table.on_probes)
    if len(probes) == n:
        largest = jax.lax.map(lambda i: jnp.max(gap(on_probes[i], on_probes[j[i]]), axis=1), rows)
    else:
        largest = functools.reduce(jnp.maximum, [gap(probe[:, None], probe[j]) for probe in on_probes.T])
    # A mean of changes is no larger than their maximum, so it serves the lower limit as well.
    largest = functools.reduce(jnp.maximum, [largest, cv, gap(own[:, None], on_i), overlap])
    widest_overlap = jnp.max(table.totals + table.highest) - jnp.min(table.totals + table.lowest)
    ranges = gap(jnp.maximum(own, table.highest), jnp.minimum(own, table.lowest))
    return {
        "cv": cv.ravel(),
        "overlap": overlap.ravel(),
        "weak_hypothesis": largest.ravel(),
        "uniform_hypothesis": jnp.max(ranges, keepdims=True),
        "largest cv": jnp.max(jnp.maximum(gap(own, table.highest), gap(own, table.lowest))),
        "largest overlap": jnp.maximum(widest_overlap, 0) / (n - 2),
    }


@cached_jit
def _faults(table: Changes, singles: Singles, loss: Loss, fitted: Array, held_out: Array) -> Flags:
    status = singles.status | loss_status(held_out, loss)
    # A row on which the full fit failed spoils every model's total, and is the thing to report.
    spoilt = ~jnp.isfinite(table.totals) & jnp.all(jnp.isfinite(fitted))
    flags = single_flags(status | jnp.where(spoilt, NOT_FINITE, 0))
    outside = loss_status(fitted + table.highest, loss) | loss_status(fitted + table.lowest, loss)
    return flags.add(OUTSIDE_RANGE, (outside != 0) & flags.ok & (loss.range is not None))


def _thinned(changes: Array, ceiling: Array | None, total: int, lower_limit: bool) -> tuple[Array, Array]:
    """Few corners, placed so that η is never understated (for a lower limit: never overstated).

    `ceiling` is no less than any of the `total` changes, of which `changes` may be a sample.
    """
    xp = namespace(changes)
    count = len(changes)
    ordered = xp.sort(changes)
    sampled = count != total
    spaced = np.geomspace(1, count, _CORNERS // 2), np.linspace(1, count, _CORNERS // 2)
    betas = ordered[count - np.unique(np.round(np.concatenate(spaced)).astype(np.int32))[::-1]]
    betas = xp.concatenate([xp.zeros_like(betas[:1]), betas])
    # Corners are order statistics, so the limits must hold at every rank.
    chance = _MISS / count
    if lower_limit:
        # Up to the next corner, at least the changes from that corner on lie above β.
        above = count - xp.maximum(xp.searchsorted(ordered, betas[1:]), xp.sum(ordered <= 0))
        rates = above / count
        if sampled:
            rates = xp.maximum(1 - chernoff_upper(1 - rates, count, chance), (above > 0) / float(total))
        # Of equal corners, only the last starts a step.
        rates = xp.append(rates, 0)
        return betas, rates[xp.searchsorted(betas, betas, side="right") - 1].astype(betas.dtype)
    rates = (count - xp.searchsorted(ordered, betas, side="right")) / count
    if not sampled:
        return betas, rates.astype(betas.dtype)
    rates = xp.append(chernoff_upper(rates, count, chance), 0).astype(betas.dtype)
    return xp.append(betas, xp.maximum(ceiling, betas[-1])), rates


@entry_point
def stability_curves(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    seed: int = 0,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> StabilityCurves:
    """Estimate CV, overlap, training and weak hypothesis stability from the n leave-one-out models.

    Every model is scored on every row. Up to 256 rows the curves are exact, and up to 1,024 rounded up to
    about 1,000 corners. Beyond that 2¹⁸ pairs are sampled, with a margin that fails with chance below 1e-6.

    Args:
        learner, X, y, loss, offset, classes, dtype, mesh, progress: as for `js.stability`.
        weights: only frequencies, as `js.Weights(counts, kind="frequency")`.
        seed: picks the sampled pairs.
        tile: models scored at a time. By default it suits the device.

    >>> X, y = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]
    >>> curves = js.stability_curves(js.Ridge(1.0), X, y, loss=js.losses.Squared())
    >>> print(f"{curves.m} {curves.training_error:.4f} {curves.cv.failure(1.0):.2f}")
    4 0.7306 0.50
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed fixes shapes, so it must be a Python integer of at least 0; got {seed!r}.")
    options = Options(tile, mesh, progress)
    refuse_sampling_weights(
        weights, "These curves count how often a loss changes among rows of equal weight. Use js.stability"
    )
    problem = open_problem(learner, X, y, loss, weights=weights, offset=offset, classes=classes, dtype=dtype)
    first_pass = leave_each_out(problem, options)
    refits, singles = first_pass.refits, first_pass.singles
    loss = first_pass.scored_by(not_none(problem.loss))
    n = refits.n
    probes = n if n <= _ALL_PROBES_ROWS else _PROBES
    fitted, sizes, held_out, own, chosen, flags = _reference(refits, singles, loss, probes=probes)
    partners = None if n <= ALL_PAIRS_ROWS else draw_partners(n, int(seed))
    columns = partners.columns if partners else None
    size = tile or strip_size(refits, singles)
    job = StripJob(Tiling(n, size), refits, singles, loss, fitted, sizes, columns, chosen, flops=200.0 * n**2)
    table = run(job, options)
    flags = first_pass.flags | flags | _faults(table, singles, loss, fitted[1], held_out)
    changes = _pair_changes(table, own, chosen, partners)
    changes, flags, losses, held_out = to_host((changes, flags, fitted[1], held_out))
    advice = Flags().add(ORDER_MATTERS, not problem.learner.symmetric)

    def curve(notion: str, lower_limit: bool = False) -> Curve:
        labels: Any = {"m": n - 1, "notion": notion, "range": loss.limits, "lower_limit": lower_limit}
        shared = flags.failures() | advice
        if n <= _ALL_CORNERS_ROWS or notion == "uniform_hypothesis":
            return curve_of(changes[notion], independent=False, flags=shared, **labels)
        corners = _thinned(changes[notion], changes.get(f"largest {notion}"), n * (n - 1), lower_limit)
        return Curve(*corners, exact=False, _flags=shared, **labels)

    return StabilityCurves(
        cv=curve("cv"),
        overlap=curve("overlap"),
        weak_hypothesis=curve("weak_hypothesis", lower_limit=True),
        uniform_hypothesis=curve("uniform_hypothesis", lower_limit=True),
        training_error=unless_failed(flags.ok, losses.mean(), math.nan),
        estimate=unless_failed(flags.ok, held_out.mean(), math.nan),
        n=n,
        pairs=len(changes["cv"]),
        probes=probes,
        range=loss.limits,
        _flags=flags | advice,
        _basis=Basis.of(problem.learner, loss, problem.draw),
    )
