"""From families of learners to each metric's joint moments, by one pass over rows or folds."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, evolve, take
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
from jaxstab.metrics._readings import Decoder, Means, Membership, Need, Scorer, Statistic
from jaxstab.metrics._readout import Band, CrossSums, MetricSums, ScoredFamily, sum_metrics
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms, sums_of

# Here the estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


class Measured(NamedTuple):
    """The `moments` of each need, and what they have in common. `table` is the first learner's."""

    moments: list[JointMoments]
    shared: JointMoments
    totals: MetricSums
    table: ScoreTable


class Summed(NamedTuple):
    """Terms without their tables, the sums of those, and the `trials` of `JointMoments`."""

    terms: Terms
    sums: CrossSums
    trials: Array | None

    def without_dependence(self, units: int) -> "Summed":
        influence: Any = np.zeros((units, len(self.sums.cross)), self.sums.cross.dtype)
        return self._replace(sums=self.sums._replace(influence=influence))


def distinct(needs: Sequence[Need]) -> list[int]:
    """For each need, the first that is the same. Leaves may be traced, so those that hold any all differ."""
    keys = [k if jax.tree.leaves(need) else need for k, need in enumerate(needs)]
    return [keys.index(key) for key in keys]


def _of_means(means: list[Means], sums: CrossSums, k: int) -> tuple[Array, CrossSums]:
    """The values and sums of the k-th statistic. Its fixed part has the sums of a channel of zeros."""
    xp, channels = namespace(means, sums), len(sums.cross)
    values = xp.concatenate([xp.concatenate([each.moving[k], each.fixed[k]], axis=2) for each in means])
    start = sum(part.shape[-1] for part in means[0].moving[:k])
    own = np.arange(values.shape[-1])[None]
    moving = np.arange(len(values))[:, None] * (channels // len(values)) + start + own
    index = np.where(own < means[0].moving[k].shape[-1], moving, channels).ravel()
    squares = (xp.pad(each, [(0, 0), (0, 1), (0, 1)][-each.ndim :]) for each in sums[1:])
    padded = CrossSums(xp.pad(sums.influence, [(0, 0), (0, 1)]), *squares)
    return xp.swapaxes(values, 1, 2).reshape(len(index), -1), padded.pick(index)


def moments_of(
    needs: Sequence[Need], shared: JointMoments, means: list[Means], of_scores: dict[Any, Summed], band: Pairs
) -> list[JointMoments]:
    """For each need. `shared` has the sums of all statistics, and `band` the pairs behind `of_scores`."""
    firsts = distinct(needs)
    counted = [k for k in sorted(set(firsts)) if k not in of_scores]
    # What follows from a failed refit is not worth telling.
    sound = (shared.flags.ok & ~shared.failures.any(axis=1)).reshape(-1, 1)

    def moments(k: int) -> JointMoments:
        if k in counted:
            values, sums = _of_means(means, shared.sums, counted.index(k))
            return evolve(shared, values=values, sums=sums)
        terms, sums, trials = of_scores[k]
        flags = shared.flags | terms.flags.where(sound)
        own = {name: getattr(terms, name) for name in ("values", "defined", "baseline", "concordance")}
        return evolve(shared, **own, sums=sums, flags=flags, trials=trials, plan=band)

    found = {k: moments(k) for k in set(firsts)}
    return [found[k] for k in firsts]


def summed(terms: Terms, band: Band | None, scorer: Scorer | None) -> Summed:
    trials = None if scorer is None else ranking_trials(scorer)
    return Summed(terms._replace(changes=terms.changes[:, :0], moves=None), sums_of(terms, band), trials)


@cached_jit
def _summed(needs: list[ScoreStatistic], tables: list[ScoreTable]) -> Summed:
    """Over all learners. A family has a need and a table, whose arrays have a first axis over its members."""

    def of_family(need: ScoreStatistic, table: ScoreTable) -> Terms:
        own = (table.first, table.table, table.scales, table.concordance)
        return jax.lax.map(lambda own: need.terms(ScoreTable(table.scorer, table.band, *own)), own)

    terms = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(of_family, needs, tables))
    return summed(terms, tables[0].band, tables[0].scorer)


def _tables(scored: list[ScoredFamily], band: Band | None, totals: MetricSums) -> list[ScoreTable]:
    learners, (sets, columns) = len(totals.failures), totals.concordance.shape
    concordance = totals.concordance.reshape(sets, learners, columns // learners).swapaxes(0, 1)
    arrays = (
        *(namespace(totals).moveaxis(each, 2, 0) for each in (totals.table, totals.scales)),
        concordance,
    )
    ends = itertools.accumulate(each.family.size for each in scored)
    return [
        ScoreTable(each.scorer, band, each.first, *take(arrays, slice(end - each.family.size, end)))
        for each, end in zip(scored, ends, strict=True)
    ]


def measure_metrics(
    problem: Problem,
    families: Sequence[Family],
    decoders: Sequence[Decoder],
    needs: Sequence[Sequence[Any]],
    pairs: Any,
    key: Any,
    options: Options,
    by: Membership | None = None,
) -> Measured:
    """Each family has its decoder, and a `Need` for each metric. All share the rows of `problem`."""
    firsts, units = distinct(needs[0]), Shares.of(problem)
    counted = [k for k in sorted(set(firsts)) if isinstance(needs[0][k], Statistic)]
    keeps = any(isinstance(need, ScoreStatistic) for need in needs[0])
    ranks = Ranking() in needs[0]
    y = urgency(problem.y) if decoders[0].censored else problem.y
    scored = []
    for family, decoder, own in zip(families, decoders, needs, strict=True):
        statistics = tuple(own[k] for k in counted)
        scorer = Scorer(decoder, statistics, units, y, ranks, keeps, by)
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
    if (keeps or by) and plan.folds is None:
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
    tables = _tables(scored, band, totals)
    bare = [evolve(each, scorer=evolve(each.scorer, by=None)).bare() for each in tables]
    of_scores = {k: to_host(_summed([own[k] for own in needs], bare)) for k in set(firsts) - set(counted)}
    means = [each.first.means for each in scored]
    moments = moments_of(needs[0], shared, means, of_scores, plan if band is None else band.pairs)
    first = tables[0]
    table = ScoreTable(
        first.scorer, band, *take((first.first, first.table, first.scales, first.concordance), 0)
    )
    return Measured(moments, shared, totals, table)
