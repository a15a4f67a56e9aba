"""From learners to each metric's joint moments, by one pass over rows or folds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._data.problem import Problem, bind_loss
from jaxstab._data.survival import urgency
from jaxstab._engine.candidates import Candidates
from jaxstab._engine.job import Options
from jaxstab._engine.plans import pair_count
from jaxstab._engine.stack import Stack, family_of
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._risk.stability import plan_pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab.losses import Brier, Hinge, Loss, Squared, ZeroOne
from jaxstab.metrics._confusion import ConfusionMetric
from jaxstab.metrics._means import Metric, OfMeans, Risk
from jaxstab.metrics._moments import JointMoments, by_statistic, heavy_count
from jaxstab.metrics._pair_sums import ScoredFamily, sum_metrics
from jaxstab.metrics._ranking import Ranking
from jaxstab.metrics._scoring import Decoder, Need, Scorer, Statistic, decoder_of
from jaxstab.metrics._subgroups import Subgroups
from jaxstab.metrics._table import Band, ScoreStatistic, ScoreTable, Terms

# A ranking's estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


def judges_calls(metric: Metric, decoder: Decoder) -> bool:
    """Whether a metric scores the classes that the learner itself predicts."""
    if isinstance(metric, Risk):
        return isinstance(metric.loss, ZeroOne)
    return isinstance(metric, ConfusionMetric) and decoder.threshold is None


def _nothing(prediction: Array, y: PyTree) -> Array:
    return jnp.zeros((), prediction.dtype)


def with_loss(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> Problem:
    """With a loss by which the engine checks refits and samples pairs. It is finite if they are."""
    calls = [judges_calls(metric, decoder) for metric in metrics]
    loss = Loss(_nothing)
    # For the 0-1 loss, a host learner's scores give way to its own choice of class.
    if decoder.classes and (all(calls) if isinstance(problem.learner, HostLearner) else any(calls)):
        loss = ZeroOne()
    elif decoder.classes:
        loss = Hinge() if decoder.output == "margin" else Brier()
    elif not (decoder.censored or all(isinstance(metric, Risk | OfMeans) for metric in metrics)):
        loss = Squared()
    elif isinstance(first := metrics[0], Risk) and (len(metrics) == 1 or first.loss.fn is None):
        loss = evolve(first.loss, range=None)
    return evolve(problem, loss=cast(bind_loss(loss, problem.learner, problem.outline), problem.dtype))


@cached_jit
def _summed(need: ScoreStatistic, tables: list[ScoreTable]) -> dict[str, Any]:
    """The need's fields of `JointMoments`. Each family's table has a first axis over its members."""

    def of_family(table: ScoreTable) -> Terms:
        own = (table.first, table.of_pairs)
        return jax.lax.map(lambda own: need.terms(ScoreTable(table.scorer, table.band, *own)), own)

    return tables[0].summed(jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(of_family, tables)))


class Measured(NamedTuple):
    """Each metric's moments in the `whole` sample and in each subgroup. `table` is the first learner's."""

    whole: list[JointMoments]
    subgroups: list[list[JointMoments]]
    plan: Pairs
    table: ScoreTable


def measure_metrics(
    problems: Sequence[Problem],
    together: Sequence[Any],
    metrics: Sequence[Metric],
    positive: Any,
    threshold: Any,
    pairs: Any,
    key: Any,
    options: Options,
    subgroups: Subgroups | None = None,
) -> Measured:
    """Many metrics of one learner, or one of many. `together` holds the stacks for `family_of`."""
    problem = problems[0]
    decoders = [decoder_of(each, positive, threshold) for each in problems]
    if threshold is not None and len({decoder.output == "margin" for decoder in decoders}) > 1:
        raise ValueError("One threshold cannot serve both a margin and a probability. Leave threshold out.")
    needs = cast(
        [[metric._checked_need(decoder) for metric in metrics] for decoder in decoders], problem.dtype
    )
    if len({each.learner.classes for each in problems}) > 1:
        raise ValueError("The learners must all predict values, or all have the same classes in one order.")
    distinct = list(dict.fromkeys(needs[0]))
    of_scores = [need for need in distinct if isinstance(need, ScoreStatistic)]
    ranks = Ranking() in of_scores
    by = None if subgroups is None else subgroups.membership
    keeps = ["scores"] if of_scores else []
    if by is not None and len(of_scores) < len(distinct):
        keeps.append("changes")

    units = Shares.of(problem)
    y = urgency(problem.y) if decoders[0].censored else problem.y
    scored = []
    for each, learners, decoder, own in zip(problems, together, decoders, needs, strict=True):
        family = family_of(with_loss(each, metrics, decoder), learners, options)
        statistics = tuple(need for need in dict.fromkeys(own) if isinstance(need, Statistic))
        scored.append(ScoredFamily.of(family, Scorer(decoder, statistics, units, y, ranks, tuple(keeps), by)))
    count = sum(each.family.size for each in scored)
    candidates: Candidates
    if count == 1:
        candidates = family.members
        flags = take(to_host(candidates.flags), None)
        # A pair that leaves every prediction as it is is still ranked, and moves the null learner.
        if of_scores or any(each.needs_null for each in statistics):
            candidates = evolve(candidates, changing=None)
    else:
        candidates = Stack.of(tuple(each.family for each in scored))
        flags = to_host(candidates.flags)

    if ranks and isinstance(pairs, str):
        pairs = max(
            pair_count(pairs, candidates.n, candidates.work.pair_flops), _FEWEST_FOR_RANKING * candidates.n
        )
    plan = to_host(plan_pairs(candidates, pairs, key))
    band = None
    if keeps and plan.folds is None:
        band = Band.within(plan, count * units.kept_count**2 * decoders[0].views, key)
    totals = to_host(sum_metrics(candidates, scored, plan, band, options))

    shared = JointMoments(
        values=np.zeros(0),
        sums=totals.sums,
        decoder=decoders[0],
        plan=plan,
        weights=units.weights,
        unit=problem.unit,
        rows=heavy_count(units.share),
        flags=flags,
        failures=totals.failures,
        causes=totals.causes,
        defined=np.ones(count, bool),
    )
    of_pairs, tables = totals.by_learner(), []
    for member in scored:
        size = member.family.size
        tables.append(ScoreTable(member.scorer, band, member.first, take(of_pairs, slice(size))))
        of_pairs = take(of_pairs, slice(size, None))
    of_statistics = by_statistic([each.first for each in scored], totals.sums)
    fields: dict[Need, dict[str, Any]] = dict(zip(scored[0].scorer.statistics, of_statistics, strict=True))
    for need in of_scores:
        fields[need] = to_host(_summed(need, [each.only_scores().with_scorer(by=None) for each in tables]))
        fields[need]["plan"] = plan if band is None else band.pairs
    table = ScoreTable(tables[0].scorer, band, *take((tables[0].first, tables[0].of_pairs), 0))
    parts = [] if subgroups is None else subgroups.measure(needs[0], shared, table)
    return Measured([shared.with_fields(fields[need]) for need in needs[0]], parts, plan, table)
