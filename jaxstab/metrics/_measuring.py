"""From families of learners to each metric's joint moments, by one pass over rows or folds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Kind
from jaxstab._core.numerics import namespace, safe_divide
from jaxstab._core.pytree import Array, PyTree, evolve, not_none, take
from jaxstab._data.problem import Problem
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
from jaxstab.metrics._ranking import (
    Terms,
    band_sums,
    band_terms,
    calibrated,
    log_odds,
    ranking_errors,
    ranking_flags,
    ranking_trials,
)
from jaxstab.metrics._readings import Decoder, FirstPass, Scorer, Statistic, tie_between
from jaxstab.metrics._readout import Band, CrossSums, MetricSums, ScoredFamily, sum_metrics


class Counts(NamedTuple):
    """For each row, the weight of its pairs with rows of another outcome: a tie is half a win."""

    wins: Array
    ties: Array
    partners: Array


def _binary_counts(sets: tuple[Array, ...], is_high: Array, scores: Array, weights: Array) -> Counts:
    """Rows are paired if they agree in all of `sets`, and differ in `is_high`."""
    n = len(weights)
    keys = jnp.tile(jnp.stack(sets), 3)
    order = jnp.lexsort((scores.ravel(), *keys))
    sides = jnp.where(jnp.stack([~is_high, is_high], axis=1), weights[:, None], 0)
    totals = jnp.cumulative_sum(jnp.pad(sides, ((n, n), (0, 0)))[order], axis=0, include_initial=True)
    low, own, high = jnp.zeros_like(order).at[order].set(jnp.arange(3 * n, dtype=order.dtype)).reshape(3, n)
    runs = jnp.cumsum(jnp.any(keys[:, order] != jnp.roll(keys[:, order], 1, axis=1), axis=0))
    start, end = (jnp.searchsorted(runs, runs[own], side=side) for side in ("left", "right"))
    # The weight of the other side, up to each of these places in the order.
    start, low, high, end = (totals[place, jnp.where(is_high, 0, 1)] for place in (start, low, high, end))
    wins = jnp.where(is_high, low - start, end - high) + (high - low) / 2
    return Counts(weights * wins, weights * (high - low), weights * (end - start))


def concordance_counts(sets: Array, outcomes: Array, scores: Array, weights: Array, binary: bool) -> Counts:
    """Over the pairs of rows that are in one of `sets`. Outcomes that are `binary` are 0 or 1.

    `scores` has three lines: the least that ties with each row's score, that score, and the greatest.
    """
    if binary:
        return _binary_counts((sets,), outcomes == 1, scores, weights)
    ranks = jnp.searchsorted(jnp.sort(outcomes), outcomes).astype(jnp.int32)

    # Two ranks are paired at the highest bit in which they differ.
    def at_bit(bit: Array) -> Counts:
        return _binary_counts((ranks >> (bit + 1), sets), (ranks >> bit) % 2 == 1, scores, weights)

    by_bit = jax.lax.map(at_bit, jnp.arange(len(ranks).bit_length(), dtype=jnp.int32))
    return Counts(*(each.sum(axis=0) for each in by_bit))


NO_PAIRS = Kind(
    "few-partners",
    "A ranking pairs rows within a fold, and no fold holds rows of different outcomes to pair",
    "Use folds=10, which stratifies them, or folds=None.",
)


def _by_fold(scorer: Scorer, changes: Array) -> Array:
    """From each row's part in a change, of shape (folds, rows), to (folds, folds)."""
    folds = not_none(scorer.units.folds)
    totals = jax.vmap(lambda line: folds.rows.reduce(line, "sum"))(changes)
    return jnp.where(jnp.eye(folds.count, dtype=bool), 0, totals) * scorer.units.fold_scale


def _ranking(scorer: Scorer, first: FirstPass, scores: Array) -> Terms:
    """Rows are ranked only within a fold, so no two models' scores are ever compared."""
    units, codes = scorer.units, not_none(scorer.units.folds).rows.codes
    outcomes = scorer.decoder.outcomes(scorer.y, scores.dtype)
    tie = first.rank_tie

    def counts(view: tuple[Array, Array]) -> Counts:
        outcome, score = view
        width = tie_between(score, score, tie)
        within = functools.partial(
            concordance_counts,
            outcomes=outcome,
            scores=jnp.stack([score - width, score, score + width]),
            weights=units.share,
            binary=bool(scorer.decoder.classes),
        )
        if units.grouping is None:
            return within(codes)
        return jax.tree.map(jnp.subtract, within(codes), within(units.grouping.codes))

    # The axes are the other fold, the view and the row.
    found = jax.lax.map(lambda line: jax.lax.map(counts, (outcomes.T, line.T)), scores)
    wins, ties, partners = (jnp.asarray(each)[codes, :, jnp.arange(len(codes))] for each in found)
    estimate, errors, scale = ranking_errors(units, wins, partners)
    total = jnp.sum(partners, axis=0)
    # Each pair is counted at both of its rows.
    changes = jnp.mean(scale[None] * (found.wins.mT - wins[None]), axis=2) / 2
    estimate = jnp.where(jnp.isnan(first.scores).any(), jnp.nan, estimate)
    tied = safe_divide(jnp.sum(ties, axis=0), total)
    typical = jnp.mean(jnp.abs(first.scores), axis=0)
    flags = ranking_flags(
        scorer, tie, tied, tie_between(typical, typical, tie), jnp.std(first.scores, axis=0)
    )
    return Terms(
        estimate + units.mean_within(units.sum(errors)),
        _by_fold(scorer, changes),
        None,
        flags.add(NO_PAIRS, flags.ok & ~jnp.all(total > 0)),
        jnp.asarray(True),
        jnp.concatenate([wins, partners], axis=1),
    )


def _calibration(slope: bool, scorer: Scorer, first: FirstPass, scores: Array) -> Terms:
    outcomes = scorer.decoder.outcomes(scorer.y, scores.dtype)[:, 0]
    table, at_end = log_odds(scorer.decoder, scores[..., 0])
    logits = log_odds(scorer.decoder, first.scores[:, 0])[0]
    certain = scorer.units.sum(at_end.any(axis=0).astype(scores.dtype)) > 0
    values, influence, flags, defined = calibrated(slope, scorer.units, logits, outcomes, certain)
    changes = influence(table, outcomes[None]) - influence(logits, outcomes)[None]
    return Terms(values, _by_fold(scorer, changes * scorer.units.share[None]), None, flags, defined)


def terms_by_folds(kind: str, scorer: Scorer, first: FirstPass, table: Array) -> Terms:
    """One learner's terms. `kind` names the metric."""
    codes = not_none(scorer.units.folds).rows.codes
    scores = jnp.asarray(table)[:, 0].at[codes, jnp.arange(len(codes))].set(first.scores.astype(table.dtype))
    if kind == "ranking":
        return _ranking(scorer, *jax.lax.stop_gradient((first, scores)))
    return _calibration(kind == "slope", scorer, first, scores)


def sums_by_folds(changes: Array) -> CrossSums:
    """From changes of shape (learners, folds, folds). No pair is sampled."""
    cross = jnp.einsum("kab,lba->kl", changes, changes) / 2
    squares = jnp.zeros_like(cross)
    return CrossSums(jnp.sum(changes, axis=2).T, cross, squares[None][:0], squares)


# What a metric is computed from: the means of a statistic, or the name of a metric of scores.
Need = Statistic | str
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
    keys = [
        k if isinstance(need, Statistic) and jax.tree.leaves(need) else need for k, need in enumerate(needs)
    ]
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


@functools.partial(cached_jit, static_argnames=("kind",))
def _terms_of(kind: str, scorer: Scorer, band: Band | None, first: FirstPass, tables: PyTree) -> Terms:
    """For each of a family's learners, over which the first axes run."""
    if band is None:
        return jax.lax.map(lambda own: terms_by_folds(kind, scorer, *own), (first, tables[0]))
    return jax.lax.map(lambda own: band_terms(kind, scorer, band, *own), (first, *tables))


@functools.partial(cached_jit, static_argnames=("kind",))
def _joined(
    kind: str, scorer: Scorer, band: Band | None, parts: list[Terms]
) -> tuple[Terms, CrossSums, Array]:
    terms = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    sums = sums_by_folds(terms.changes) if band is None else band_sums(kind, scorer, band, terms)
    return terms._replace(changes=None, moves=None), sums, ranking_trials(scorer)


def _of_scores(
    kind: str, scored: list[ScoredFamily], band: Band | None, totals: MetricSums, shared: JointMoments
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
        parts.append(_terms_of(kind, each.scorer, band, each.first, own))
        start += each.family.size
    terms, sums, trials = to_host(_joined(kind, scored[0].scorer, band, parts))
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
    kinds = {need for need in needs[0] if isinstance(need, str)}
    scored = []
    for family, decoder, own in zip(families, decoders, needs, strict=True):
        statistics = tuple(own[k] for k in counted)
        scorer = Scorer(decoder, statistics, units, problem.y, "ranking" in kinds, bool(kinds))
        scored.append(ScoredFamily.of(family, scorer))
    learners = sum(family.size for family in families)
    candidates: Candidates
    if learners == 1:
        candidates, flags = families[0].members, take(to_host(families[0].members.flags), None)
        # A pair that leaves every prediction as it is is still ranked, and moves the null learner.
        if kinds or any(each.needs_null for each in statistics):
            candidates = evolve(candidates, changing=None)
    else:
        candidates = Stack.of(tuple(families))
        flags = to_host(candidates.flags)
    if "ranking" in kinds and isinstance(pairs, str):
        count = pair_count(pairs, candidates.n, candidates.work.pair_flops, sparse=False)
        pairs = max(count, _FEWEST_FOR_RANKING * candidates.n)
    plan = to_host(plan_pairs(candidates, pairs, key))
    band = None
    if kinds and plan.folds is None:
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
    return Measured([moments[k] for k in firsts], plan, scored[0].first.scores[0], concordance.get("ranking"))
