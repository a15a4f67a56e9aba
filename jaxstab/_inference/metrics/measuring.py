"""From families of learners to a `Spread` for each metric, by one pass over their refits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._inference.metrics.folded import measure_folds
from jaxstab._inference.metrics.scores import Tabled, joined, terms_of
from jaxstab._inference.metrics.spread import Spread, heavy_count
from jaxstab._inference.stability import plan_pairs
from jaxstab._refits.band import Band
from jaxstab._refits.candidates import Candidates
from jaxstab._refits.job import Options
from jaxstab._refits.plans import pair_count
from jaxstab._refits.reader import FirstPass, Reader
from jaxstab._refits.readings import Reading, Statistic
from jaxstab._refits.readout import Panel, Tally, read_pairs
from jaxstab._refits.stack import Family, Stack
from jaxstab._refits.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host

# What a metric is computed from: the means of a statistic, or a kind of `terms_of`.
Need = Statistic | str
# Here the estimate itself rests on the pairs, so "auto" samples at least this many for each unit.
_FEWEST_FOR_RANKING = 24


class Entrant(NamedTuple):
    """A family, how its outputs are read, and what each metric needs of them."""

    family: Family
    reading: Reading
    needs: Sequence[Need]


class Measured(NamedTuple):
    """`scores` and `contests` are the first learner's."""

    spreads: list[Spread]
    plan: Pairs
    scores: Array
    contests: Array


def _distinct(needs: Sequence[Need]) -> list[int]:
    """For each need, the first that is the same. Leaves may be traced, so those that hold any all differ."""
    keys = [
        k if isinstance(need, Statistic) and jax.tree.leaves(need) else need for k, need in enumerate(needs)
    ]
    return [keys.index(key) for key in keys]


@staged
def _held_out(family: Family, reader: Reader) -> FirstPass:
    return family.each(reader.first_pass)


def _first_pass(family: Family, reader: Reader) -> FirstPass:
    if family.alone:
        return take(to_host(reader.first_pass(family.members)), None)
    return to_host(_held_out(family, reader))


def _plan(candidates: Candidates, ranks: bool, pairs: Any, key: Any) -> Pairs:
    if ranks and isinstance(pairs, str):
        count = pair_count(pairs, candidates.n, candidates.work.pair_flops, sparse=False)
        pairs = max(count, _FEWEST_FOR_RANKING * candidates.n)
    return plan_pairs(candidates, pairs, key)


def _of_means(held: Sequence[FirstPass], tally: Tally, k: int, shared: dict[str, Any]) -> Spread:
    """Of the k-th statistic. Its fixed part does not move, so its sums are those of a channel of zeros."""
    xp, (learners, channels) = namespace(held, tally), (len(shared["defined"]), len(tally.cross))
    values = xp.concatenate([xp.concatenate([each.moving[k], each.fixed[k]], axis=2) for each in held])
    start = sum(part.shape[-1] for part in held[0].moving[:k])
    own = np.arange(values.shape[-1])[None]
    moving = np.arange(learners)[:, None] * (channels // learners) + start + own
    index = np.where(own < held[0].moving[k].shape[-1], moving, channels).ravel()

    def square(sums: Array) -> Array:
        return xp.pad(sums, [(0, 1), (0, 1), (0, 0)][: sums.ndim])[index[:, None], index[None]]

    influence = xp.concatenate([tally.influence.T, xp.zeros((1, len(tally.influence)), values.dtype)])[index]
    cross, batches, squares = map(square, (tally.cross, xp.moveaxis(tally.batches, 0, -1), tally.squares))
    return Spread(
        xp.swapaxes(values, 1, 2).reshape(len(index), -1), influence, cross, batches, squares, **shared
    )


def _tabled(panel: Panel, band: Band, tally: Tally, kind: str) -> Tabled:
    xp, parts, start = namespace(tally), [], 0
    table, scales = (xp.moveaxis(each, 2, 0) for each in (tally.table, tally.scales))
    contests = xp.moveaxis(
        tally.contests.reshape(band.n, len(table), tally.contests.shape[1] // len(table)), 1, 0
    )
    for family, reader, held in zip(panel.families, panel.readers, panel.held, strict=True):
        own = take((table, scales, contests), slice(start, start + family.size))
        parts.append(terms_of(reader, band, held.scores, held.rank_tie, *own, kind=kind))
        start += family.size
    return joined(panel.readers[0], band, parts, kind=kind)


def _of_scores(tabled: Tabled, plan: Pairs, shared: dict[str, Any]) -> Spread:
    # What follows from a failed refit is not worth telling.
    sound = shared["flags"].ok[:, None] & ~shared["failures"].any(axis=1, keepdims=True)
    flags = shared["flags"] | tabled.flags.where(sound)
    return Spread(**{**shared, **tabled._asdict(), "flags": flags, "plan": plan})


def _measure_rows(
    candidates: Candidates, panel: Panel, kinds: set[str], plan: Pairs, key: Any, options: Options
) -> tuple[Tally, dict[str, Tabled], Pairs]:
    """Like `measure_folds`, and the pairs behind the scores' terms."""
    if not kinds:
        return read_pairs(candidates, panel, plan, None, options), {}, plan
    reader = panel.readers[0]
    band = Band.within(plan, panel.learners * reader.units.kept_count**2 * reader.reading.views, key)
    tally = to_host(read_pairs(candidates, panel, plan, band, options))
    tabled = {kind: _tabled(panel, band, tally, kind) for kind in kinds}
    contests = tally.contests[:, : tally.contests.shape[1] // panel.learners]
    return tally._replace(contests=contests), tabled, Pairs(band.n) if band.is_whole else band.plan()


def measure_metrics(
    entrants: Sequence[Entrant], units: Shares, y: PyTree, pairs: Any, key: Any, options: Options
) -> Measured:
    needs, firsts = entrants[0].needs, _distinct(entrants[0].needs)
    counted = [k for k in sorted(set(firsts)) if isinstance(needs[k], Statistic)]
    kinds = {need for need in needs if isinstance(need, str)}
    families = tuple(entrant.family for entrant in entrants)
    readers = tuple(
        Reader(each.reading, tuple(each.needs[k] for k in counted), units, y, "ranking" in kinds, bool(kinds))  # type: ignore[misc]
        for each in entrants
    )
    panel = Panel(families, readers, tuple(map(_first_pass, families, readers)))
    candidates: Candidates
    if panel.learners == 1:
        candidates, flags = families[0].members, take(to_host(families[0].members.flags), None)
        # A pair that leaves every prediction as it is still has a contest, and moves the null learner.
        if kinds or any(each.needs_null for each in readers[0].statistics):
            candidates = evolve(candidates, changing=None)
    else:
        candidates = Stack.of(families)
        flags = to_host(candidates.flags)
    plan = of_scores = to_host(_plan(candidates, "ranking" in kinds, pairs, key))
    if plan.folds is None:
        tally, tabled, of_scores = _measure_rows(candidates, panel, kinds, plan, key, options)
    else:
        tally, tabled = measure_folds(candidates, panel, kinds, plan, options)
    tally, tabled = to_host((tally, tabled))
    shared = {
        "flags": flags,
        "failures": tally.failures,
        "causes": tally.causes,
        "defined": np.ones(panel.learners, bool),
        "plan": plan,
        "weights": units.weights,
        "rows": heavy_count(units.share),
        "unit": "row" if units.grouping is None else "group",
    }
    spreads = {
        k: _of_scores(tabled[need], of_scores, shared)
        if isinstance(need := needs[k], str)
        else _of_means(panel.held, tally, counted.index(k), shared)
        for k in set(firsts)
    }
    return Measured([spreads[k] for k in firsts], plan, panel.held[0].scores[0], tally.contests)
