"""From learners to each metric's joint moments, by one pass over rows or folds."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import ceil_div, namespace
from jaxstab._core.pytree import Array, PyTree, evolve, not_none, take
from jaxstab._data.groups import stated
from jaxstab._data.problem import Problem, bind_loss
from jaxstab._data.survival import urgency
from jaxstab._engine.candidates import Candidates
from jaxstab._engine.job import Options
from jaxstab._engine.plans import pair_count
from jaxstab._engine.stack import Family, Stack, family_of
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._risk.stability import plan_pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab.losses import Brier, Hinge, Loss, Squared, ZeroOne
from jaxstab.metrics._confusion import ConfusionMetric
from jaxstab.metrics._means import Metric, OfMeans, Risk
from jaxstab.metrics._moments import Fields, JointMoments, by_statistic, heavy_count
from jaxstab.metrics._pair_sums import MetricSums, sum_metrics
from jaxstab.metrics._ranking import PairRanking
from jaxstab.metrics._scoring import Decoder, FirstPass, Scorer, Statistic, Subgroups, decoder_of
from jaxstab.metrics._table import Band, ScoreStatistic, ScoreTable, Terms

WHOLE_FAILED = Kind("refits-failed", "The refits that all subgroups share failed", "See report.findings.")
# So many subgroups are computed at once, and share the sorting.
_BATCH = 16
_ROUNDING = 1e-3
# A ranking's estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


def scores_labels(metric: Metric, decoder: Decoder) -> bool:
    """Whether a metric scores the classes that the learner itself predicts."""
    if isinstance(metric, Risk):
        return isinstance(metric.loss, ZeroOne)
    return isinstance(metric, ConfusionMetric) and decoder.threshold is None


def _nothing(prediction: Array, y: PyTree) -> Array:
    return jnp.zeros((), prediction.dtype)


def with_loss(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> Problem:
    """The problem with a loss, finite if the refits are, by which to check them and sample pairs."""
    calls = [scores_labels(metric, decoder) for metric in metrics]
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
def _first_passes(family: Family, scorer: Scorer) -> FirstPass:
    return family.each(scorer.first_pass)


def _after_first_pass(family: Family, scorer: Scorer) -> Scorer:
    if family.alone:
        return evolve(scorer, first=take(to_host(scorer.first_pass(family.members)), None))
    return evolve(scorer, first=to_host(_first_passes(family, scorer)))


def _tables(
    families: list[Family], scorers: list[Scorer], band: Band | None, totals: MetricSums
) -> list[ScoreTable]:
    learners, sets = totals.failures.shape
    rest = [totals.tables.get("after"), totals.tables.get("scale")]
    rest = jax.tree.map(lambda table: namespace(table).moveaxis(table, 2, 0), rest)
    rest.append(totals.concordance.reshape(sets, learners, -1).swapaxes(0, 1))
    tables = []
    for family, scorer in zip(families, scorers, strict=True):
        first = scorer.first
        own = take(rest, slice(family.size))
        rest = take(rest, slice(family.size, None))
        sample = (scorer.decoder, scorer.units, scorer.y, band)
        tables.append(ScoreTable(*sample, first.scores, first.tie, first.rank_tie, *own))
    return tables


@cached_jit
def _summed(statistic: ScoreStatistic, tables: list[ScoreTable]) -> Fields:
    def of_family(table: ScoreTable) -> Terms:
        table = evolve(table, concordance=table.concordance[..., : 2 * table.decoder.views])
        return jax.lax.map(lambda k: statistic._terms(table.member(k)), jnp.arange(len(table.scores)))

    return tables[0].summed(jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(of_family, tables)))


@cached_jit
def _summed_within(statistic: ScoreStatistic | Scorer, table: ScoreTable, changes: Any) -> list[Fields]:
    """The fields of all subgroups, in batches: of a statistic, or of a scorer's from their `changes`."""
    by = not_none(table.by)

    def within(number: Array) -> list[Fields]:
        share = jnp.where(by.codes == number, by.share, 0)
        weights = table.units.sum(share)
        own = evolve(table, units=evolve(table.units, share=share, weights=weights))
        if isinstance(statistic, Scorer):
            sums = own.sums(jax.vmap(own.of_units, -1)(changes[:, :, 0]), None, weights > 0)
            means = statistic.means(take(statistic.first.values, 0), own.units)
            found = by_statistic([statistic.first._replace(means=take(means, None))], sums)
        else:
            own = own.member(0)
            if own.band is not None and own.concordance.size:
                counts = own.concordance.reshape(len(weights), -1, 2 * own.decoder.views)
                counts = counts[:, 1 if own.units.grouping is None else 1 + number]
                own = evolve(own, concordance=jnp.where(weights[:, None] > 0, counts, 0))
            found = [own.summed(take(statistic._terms(own), None), weights > 0)]
        return [fields | {"weights": weights, "rows": heavy_count(share)} for fields in found]

    # The last batch is filled up, so that all share one program.
    batches = (ceil_div(by.count, _BATCH), min(by.count, _BATCH))
    return jax.lax.map(jax.vmap(within), np.resize(np.arange(by.count, dtype=np.int32), batches))


def _within_subgroups(
    whole: JointMoments, scorer: Scorer, of_scores: Iterable[ScoreStatistic], table: ScoreTable, changes: Any
) -> list[list[JointMoments]]:
    """For each of the scorer's statistics and then each of `of_scores`, its moments in each subgroup.

    A subgroup is a sample of its own, to whose fits the other rows are added. So only pairs within it count.
    """
    by = not_none(table.by)
    if by.are_groups:
        n = len(by.codes)
        # The rows become the units, all in one fold: a group is the test set of one model.
        units = evolve(table.units, grouping=None, folds=stated(np.zeros(n, np.int32), None))
        after = np.zeros((1, n, 1, 1, table.decoder.views), by.share.dtype)
        changes = np.zeros((n, 1, 1, 1, len(whole.sums.cross)), by.share.dtype)
        table = evolve(table, units=units, band=None, after=after)
        whole = evolve(whole, plan=Pairs(n), unit="row")
    flags = take(Flags().add(WHOLE_FAILED, ~whole.is_sound), None)
    whole = evolve(whole, flags=flags, failures=np.zeros((1, whole.plan.sets), whole.failures.dtype))
    found = _summed_within(scorer, table, changes) if scorer.statistics else []
    found += [_summed_within(each, table, None)[0] for each in of_scores]
    places = [divmod(k, _BATCH) for k in range(by.count)]
    return [[whole.with_fields(take(fields, place)) for place in places] for fields in to_host(found)]


def _with_size_checked(joint: JointMoments, fewest: int) -> JointMoments:
    cause = f"The subgroup counts as fewer than {fewest} rows, or groups, which is too few for this interval"
    kind = Kind("small-subgroup", cause, "Merge it with another.")
    return evolve(joint, flags=joint.flags | take(Flags().add(kind, joint.size + _ROUNDING <= fewest), None))


class Measured(NamedTuple):
    """For each metric, its `moments` in the whole sample and then in each subgroup."""

    moments: list[list[JointMoments]]
    plan: Pairs
    scorer: Scorer  # of the first family


def measure_metrics(
    problems: Sequence[Problem],
    stacks: Sequence[Any],
    metrics: Sequence[Metric],
    positive: Any,
    threshold: Any,
    pairs: Any,
    key: Any,
    options: Options,
    by: Subgroups | None = None,
) -> Measured:
    """Many metrics of one learner, or one of many. Each problem and its stack make a `family_of`."""
    problem = problems[0]
    decoders = [decoder_of(each, positive, threshold) for each in problems]
    if threshold is not None and len({decoder.output == "margin" for decoder in decoders}) > 1:
        raise ValueError("One threshold cannot serve both a margin and a probability. Leave threshold out.")
    needed = cast([[metric._checked(decoder) for metric in metrics] for decoder in decoders], problem.dtype)
    if len({each.learner.classes for each in problems}) > 1:
        raise ValueError("The learners must all predict values, or all have the same classes in one order.")
    # Equal statistics are computed once. Leaves may be traced, so those that hold any count as different.
    names = [k if jax.tree.leaves(each) else each for k, each in enumerate(needed[0])]
    needed = [dict(zip(names, own, strict=True)) for own in needed]
    of_means = [name for name, each in needed[0].items() if isinstance(each, Statistic)]
    of_scores = {name: each for name, each in needed[0].items() if name not in of_means}
    ranks = any(isinstance(metric, PairRanking) for metric in metrics)
    by_pairs = None if by is None or by.are_groups else by  # a test set needs no pairs
    keeps: tuple[str, ...] = ("after",) if of_scores else ()
    if by_pairs and of_means:
        keeps += ("changes",)

    units = Shares.of(problem)
    y = urgency(problem.y) if decoders[0].censored else problem.y
    families, scorers = [], []
    for each, stack, decoder, own in zip(problems, stacks, decoders, needed, strict=True):
        families.append(family_of(with_loss(each, metrics, decoder), stack, options))
        scorer = Scorer(decoder, tuple(own[name] for name in of_means), units, y, ranks, keeps, by_pairs)
        scorers.append(_after_first_pass(families[-1], scorer))
    count = sum(family.size for family in families)
    candidates: Candidates = families[0].members if count == 1 else Stack.of(tuple(families))
    flags = to_host(candidates.flags)
    # A pair that changes no prediction is still ranked, and moves the null learner.
    if of_scores or any(each._needs_null for each in scorer.statistics):
        candidates = evolve(candidates, changing=None)

    n = candidates.n
    if ranks and isinstance(pairs, str):
        pairs = max(pair_count(pairs, n, candidates.work.pair_flops), _FEWEST_FOR_RANKING * n)
    plan = to_host(plan_pairs(candidates, pairs, key))
    band = None
    if keeps and plan.folds is None:
        band = Band.within(plan, count * units.kept_count**2 * decoders[0].views, key)
    totals = to_host(sum_metrics(candidates, families, scorers, plan, band, options))

    whole = JointMoments(
        values=np.zeros(0),
        sums=totals.sums,
        decoder=decoders[0],
        plan=plan,
        weights=units.weights,
        unit=problem.unit,
        rows=heavy_count(units.share),
        flags=take(flags, None) if count == 1 else flags,
        failures=totals.failures,
        causes=totals.causes,
        defined=np.ones(count, bool),
    )
    fields = by_statistic([each.first for each in scorers], totals.sums)
    found = {name: [whole.with_fields(each)] for name, each in zip(of_means, fields, strict=True)}
    tables = _tables(families, scorers, band, totals)
    if band is not None:
        whole = evolve(whole, plan=band.pairs)
    found |= {name: [whole.with_fields(to_host(_summed(each, tables)))] for name, each in of_scores.items()}
    if by is not None:
        table = evolve(tables[0], by=by)
        within = _within_subgroups(whole, scorers[0], of_scores.values(), table, totals.tables.get("changes"))
        for name, parts in zip(found, within, strict=True):
            found[name] += [_with_size_checked(each, metrics[names.index(name)]._fewest) for each in parts]
    return Measured([found[name] for name in names], plan, scorers[0])
