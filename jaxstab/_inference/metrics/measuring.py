"""From families of learners to a `Spread` for each metric, by one pass over their refits."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._data.problem import Problem
from jaxstab._inference.metrics.folded import sums_by_folds, terms_by_folds
from jaxstab._inference.metrics.scores import Terms, band_sums, band_terms, ranking_trials
from jaxstab._inference.metrics.spread import Spread, heavy_count
from jaxstab._inference.stability import plan_pairs
from jaxstab._refits.band import Band
from jaxstab._refits.candidates import Candidates
from jaxstab._refits.job import Options
from jaxstab._refits.plans import pair_count
from jaxstab._refits.reader import FirstPass, Reader
from jaxstab._refits.readings import Reading, Statistic
from jaxstab._refits.readout import CrossSums, ScoredFamily, Tally, sum_metrics
from jaxstab._refits.stack import Family, Stack
from jaxstab._refits.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host

# What a metric is computed from: the means of a statistic, or the name of a metric of scores.
Need = Statistic | str
# Here the estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


class Measured(NamedTuple):
    """`scores` and `contests` are the first learner's."""

    spreads: list[Spread]
    plan: Pairs
    scores: Array
    contests: Array | None


def _distinct(needs: Sequence[Need]) -> list[int]:
    """For each need, the first that is the same. Leaves may be traced, so those that hold any all differ."""
    keys = [
        k if isinstance(need, Statistic) and jax.tree.leaves(need) else need for k, need in enumerate(needs)
    ]
    return [keys.index(key) for key in keys]


def _plan(candidates: Candidates, ranks: bool, pairs: Any, key: Any) -> Pairs:
    if ranks and isinstance(pairs, str):
        count = pair_count(pairs, candidates.n, candidates.work.pair_flops, sparse=False)
        pairs = max(count, _FEWEST_FOR_RANKING * candidates.n)
    return plan_pairs(candidates, pairs, key)


def _of_means(scored: list[ScoredFamily], sums: CrossSums, k: int) -> tuple[Array, CrossSums]:
    """The values and sums of the k-th statistic. Its fixed part has the sums of a channel of zeros."""
    firsts = [each.first for each in scored]
    xp, channels = namespace(firsts, sums), len(sums.cross)
    values = xp.concatenate([xp.concatenate([each.moving[k], each.fixed[k]], axis=2) for each in firsts])
    start = sum(part.shape[-1] for part in firsts[0].moving[:k])
    own = np.arange(values.shape[-1])[None]
    moving = np.arange(len(values))[:, None] * (channels // len(values)) + start + own
    index = np.where(own < firsts[0].moving[k].shape[-1], moving, channels).ravel()
    squares = (xp.pad(each, [(0, 0), (0, 1), (0, 1)][-each.ndim :]) for each in sums[1:])
    padded = CrossSums(xp.pad(sums.influence, [(0, 0), (0, 1)]), *squares)
    return xp.swapaxes(values, 1, 2).reshape(len(index), -1), padded.pick(index)


@functools.partial(staged, static_argnames=("kind",))
def _terms_of(kind: str, reader: Reader, band: Band | None, first: FirstPass, tables: PyTree) -> Terms:
    """For each of a family's learners, over which the first axes run."""
    if band is None:
        return jax.lax.map(lambda own: terms_by_folds(kind, reader, *own), (first, tables[0]))
    return jax.lax.map(lambda own: band_terms(kind, reader, band, *own), (first, *tables))


@functools.partial(staged, static_argnames=("kind",))
def _joined(
    kind: str, reader: Reader, band: Band | None, parts: list[Terms]
) -> tuple[Terms, CrossSums, Array]:
    terms = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    sums = sums_by_folds(terms.changes) if band is None else band_sums(kind, reader, band, terms)
    return terms._replace(changes=None, moves=None), sums, ranking_trials(reader)


def _of_scores(
    kind: str, scored: list[ScoredFamily], band: Band | None, tally: Tally, shared: Spread
) -> tuple[Spread, Array | None]:
    """The spread of a ranking or a calibration, and the `contests` of a ranking."""
    learners, (sets, columns) = len(tally.failures), tally.contests.shape
    contests = tally.contests.reshape(sets, learners, columns // learners).swapaxes(0, 1)
    tables = (*(namespace(tally).moveaxis(each, 2, 0) for each in (tally.table, tally.scales)), contests)
    parts, start = [], 0
    for each in scored:
        own = take(tables, slice(start, start + each.family.size))
        parts.append(_terms_of(kind, each.reader, band, each.first, own))
        start += each.family.size
    terms, sums, trials = to_host(_joined(kind, scored[0].reader, band, parts))
    # What follows from a failed refit is not worth telling.
    sound = shared.flags.ok[:, None] & ~shared.failures.any(axis=1, keepdims=True)
    flags = shared.flags | terms.flags.where(sound)
    if band is not None:
        shared = evolve(shared, plan=Pairs(band.n) if band.is_whole else band.plan())
    found = evolve(shared, values=terms.values, sums=sums, flags=flags, defined=terms.defined, trials=trials)
    return found, take(terms.contests, 0)


def measure_metrics(
    problem: Problem,
    families: Sequence[Family],
    readings: Sequence[Reading],
    needs: Sequence[Sequence[Any]],
    pairs: Any,
    key: Any,
    options: Options,
) -> Measured:
    """Each family has its reading, and a `Need` for each metric. All share the rows of `problem`."""
    firsts, units = _distinct(needs[0]), Shares.of(problem)
    counted = [k for k in sorted(set(firsts)) if isinstance(needs[0][k], Statistic)]
    kinds = {need for need in needs[0] if isinstance(need, str)}
    scored = []
    for family, reading, own in zip(families, readings, needs, strict=True):
        statistics = tuple(own[k] for k in counted)
        reader = Reader(reading, statistics, units, problem.y, "ranking" in kinds, bool(kinds))
        scored.append(ScoredFamily.of(family, reader))
    learners = sum(family.size for family in families)
    candidates: Candidates
    if learners == 1:
        candidates, flags = families[0].members, take(to_host(families[0].members.flags), None)
        # A pair that leaves every prediction as it is still has a contest, and moves the null learner.
        if kinds or any(each.needs_null for each in statistics):
            candidates = evolve(candidates, changing=None)
    else:
        candidates = Stack.of(tuple(families))
        flags = to_host(candidates.flags)
    plan = to_host(_plan(candidates, "ranking" in kinds, pairs, key))
    band = None
    if kinds and plan.folds is None:
        band = Band.within(plan, learners * units.kept_count**2 * readings[0].views, key)
    tally = to_host(sum_metrics(candidates, scored, plan, band, options))
    shared = Spread(
        values=np.zeros(0),
        sums=tally.sums,
        reading=readings[0],
        flags=flags,
        failures=tally.failures,
        causes=tally.causes,
        defined=np.ones(learners, bool),
        plan=plan,
        weights=units.weights,
        unit=problem.unit,
        rows=heavy_count(units.share),
    )
    spreads, contests = {}, {}
    for k in set(firsts):
        if k in counted:
            values, sums = _of_means(scored, tally.sums, counted.index(k))
            spreads[k] = evolve(shared, values=values, sums=sums)
        else:
            spreads[k], contests[needs[0][k]] = _of_scores(needs[0][k], scored, band, tally, shared)
    return Measured([spreads[k] for k in firsts], plan, scored[0].first.scores[0], contests.get("ranking"))
