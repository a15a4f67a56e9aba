"""From families of learners to each metric's joint moments, by one pass over rows or folds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._data.problem import Problem
from jaxstab._data.survival import urgency
from jaxstab._engine.candidates import Candidates
from jaxstab._engine.job import Options
from jaxstab._engine.plans import pair_count
from jaxstab._engine.stack import Family, Stack
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._risk.stability import plan_pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import to_host
from jaxstab.metrics._moments import JointMoments, heavy_count
from jaxstab.metrics._ranking import Ranking, ranking_trials
from jaxstab.metrics._readings import Decoder, FirstPass, Scorer, Statistic
from jaxstab.metrics._readout import Band, CrossSums, MetricSums, ScoredFamily, sum_metrics
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms, sums_of

# What a metric is computed from: the means of a statistic, or a table of scores.
Need = Statistic | ScoreStatistic
# Here the estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


class Measured(NamedTuple):
    """`scores` and `concordance` are the first learner's."""

    moments: list[JointMoments]
    plan: Pairs
    scores: Array
    concordance: Array | None


def _distinct(needs: Sequence[Need]) -> list[int]:
    """For each need, the first that is the same. Leaves may be traced, so those that hold any all differ."""
    keys = [k if jax.tree.leaves(need) else need for k, need in enumerate(needs)]
    return [keys.index(key) for key in keys]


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


@cached_jit
def _terms_of(
    need: ScoreStatistic, scorer: Scorer, band: Band | None, first: FirstPass, tables: PyTree
) -> Terms:
    """For each of a family's learners, over which the first axes run."""
    return jax.lax.map(lambda own: need.terms(ScoreTable(scorer, band, *own)), (first, *tables))


@cached_jit
def _joined(scorer: Scorer, band: Band | None, parts: list[Terms]) -> tuple[Terms, CrossSums, Array]:
    terms = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    return terms._replace(changes=None, moves=None), sums_of(terms, band), ranking_trials(scorer)


def _of_scores(
    need: ScoreStatistic,
    scored: list[ScoredFamily],
    band: Band | None,
    totals: MetricSums,
    shared: JointMoments,
) -> tuple[JointMoments, Array | None]:
    """The moments of a ranking or a calibration, and the `concordance` of a ranking."""
    learners, (sets, columns) = len(totals.failures), totals.concordance.shape
    concordance = totals.concordance.reshape(sets, learners, columns // learners).swapaxes(0, 1)
    tables = (
        *(namespace(totals).moveaxis(each, 2, 0) for each in (totals.table, totals.scales)),
        concordance,
    )
    parts, start = [], 0
    for each in scored:
        own = take(tables, slice(start, start + each.family.size))
        parts.append(_terms_of(need, each.scorer, band, each.first, own))
        start += each.family.size
    terms, sums, trials = to_host(_joined(scored[0].scorer, band, parts))
    # What follows from a failed refit is not worth telling.
    sound = (shared.flags.ok & ~shared.failures.any(axis=1)).reshape(learners, 1)
    flags = shared.flags | terms.flags.where(sound)
    if band is not None:
        shared = evolve(shared, plan=Pairs(band.n) if band.is_whole else band.plan())
    found = evolve(shared, values=terms.values, sums=sums, flags=flags, defined=terms.defined, trials=trials)
    return found, take(terms.concordance, 0)


def measure_metrics(
    problem: Problem,
    families: Sequence[Family],
    decoders: Sequence[Decoder],
    needs: Sequence[Sequence[Any]],
    pairs: Any,
    key: Any,
    options: Options,
) -> Measured:
    """Each family has its decoder, and a `Need` for each metric. All share the rows of `problem`."""
    firsts, units = _distinct(needs[0]), Shares.of(problem)
    counted = [k for k in sorted(set(firsts)) if isinstance(needs[0][k], Statistic)]
    keeps = any(isinstance(need, ScoreStatistic) for need in needs[0])
    ranks = Ranking() in needs[0]
    y = urgency(problem.y) if decoders[0].censored else problem.y
    scored = []
    for family, decoder, own in zip(families, decoders, needs, strict=True):
        statistics = tuple(own[k] for k in counted)
        scorer = Scorer(decoder, statistics, units, y, ranks, keeps)
        scored.append(ScoredFamily.of(family, scorer))
    learners = sum(family.size for family in families)
    candidates: Candidates
    if learners == 1:
        candidates, flags = families[0].members, take(to_host(families[0].members.flags), None)
        # A pair that leaves every prediction as it is is still ranked, and moves the null learner.
        if keeps or any(each.needs_null for each in statistics):
            candidates = evolve(candidates, changing=None)
    else:
        candidates = Stack.of(tuple(families))
        flags = to_host(candidates.flags)
    if ranks and isinstance(pairs, str):
        count = pair_count(pairs, candidates.n, candidates.work.pair_flops, sparse=False)
        pairs = max(count, _FEWEST_FOR_RANKING * candidates.n)
    plan = to_host(plan_pairs(candidates, pairs, key))
    band = None
    if keeps and plan.folds is None:
        band = Band.within(plan, learners * units.kept_count**2 * decoders[0].views, key)
    totals = to_host(sum_metrics(candidates, scored, plan, band, options))
    shared = JointMoments(
        values=np.zeros(0),
        sums=totals.sums,
        decoder=decoders[0],
        flags=flags,
        failures=totals.failures,
        causes=totals.causes,
        defined=np.ones(learners, bool),
        plan=plan,
        weights=units.weights,
        unit=problem.unit,
        rows=heavy_count(units.share),
    )
    moments, concordance = {}, {}
    for k in set(firsts):
        if k in counted:
            values, sums = _of_means(scored, totals.sums, counted.index(k))
            moments[k] = evolve(shared, values=values, sums=sums)
        else:
            moments[k], concordance[needs[0][k]] = _of_scores(needs[0][k], scored, band, totals, shared)
    return Measured([moments[k] for k in firsts], plan, scored[0].first.scores[0], concordance.get(Ranking()))
