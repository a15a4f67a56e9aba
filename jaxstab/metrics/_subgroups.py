"""Each metric within subgroups of the rows, from the table of the refits that served all rows.

A subgroup is a sample of its own, to whose fits the other rows are added. So only pairs within it count.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import ceil_div, namespace
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, not_none, row_count, take
from jaxstab._data.arrays import Table, naming_rows, row_labels
from jaxstab._data.groups import Grouping, codes_of, encode_groups, stated
from jaxstab._data.problem import Problem
from jaxstab._data.weights import repeated
from jaxstab._engine.stack import stacked
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._results.text import plain_label
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import to_host
from jaxstab.metrics._measuring import Measured, Summed, distinct, moments_of, summed
from jaxstab.metrics._moments import JointMoments, effective_count, heavy_count
from jaxstab.metrics._readings import Membership, Need
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms

WHOLE_FAILED = Kind("refits-failed", "The refits that all subgroups share failed", "See report.findings.")
# So many subgroups are computed at once, and share the sorting.
_BATCH = 16
_ROUNDING = 1e-3


def _too_small(fewest: int) -> Kind:
    cause = f"The subgroup counts as fewer than {fewest} rows, or groups, which is too few for this interval"
    return Kind("small-subgroup", cause, "Merge it with another.")


class Subgroups(Module):
    """`units` has each subgroup's shares. If they `are_groups`, their rows are the units."""

    labels: tuple[Any, ...] = field(static=True)
    codes: Array
    units: list[Shares]
    are_groups: bool

    @staticmethod
    def of(problem: Problem, by: Any, copies: tuple[np.ndarray, int] | None, **tables: Any) -> "Subgroups":
        """`tables` are the user's, and `copies` their rows as frequency weights repeat them."""
        if isinstance(by, str):
            raise ValueError(f"by takes a label for each row, such as frame[{by!r}].")
        n = row_count(problem.X)
        index = row_labels(**tables, by=by)
        if copies is not None:
            by = repeated(by, "by", *copies)
        with naming_rows(index if copies is None else None):
            sets, labels = encode_groups(by, n, "by", check_spelling=True)
        if categories := Table(by, "by").columns[0].order:
            order = np.argsort(codes_of(labels, categories))
            labels = labels[order]
            sets = Grouping.of(np.argsort(order).astype(np.int32)[sets.codes])
        if 2 * sets.count > n:
            raise ValueError(f"by has {sets.count:,} values in {n:,} rows. Cut it into a few subgroups.")
        are_groups = problem.grouping is not None and (
            sets.count == problem.units == len(np.unique([sets.codes, problem.grouping.codes], axis=1).T)
        )
        weights = np.ones(n, problem.dtype) if problem.weights is None else problem.weights
        problem = evolve(problem, risk_weights=None, grouping=None if are_groups else problem.grouping)
        inside = (namespace(weights).where(sets.codes == k, weights, 0) for k in range(sets.count))
        units = [Shares.of(evolve(problem, metadata={"weights": each})) for each in inside]
        return Subgroups(tuple(map(plain_label, labels)), sets.codes, units, are_groups)

    @property
    def membership(self) -> Membership | None:
        """What the pass over the pairs needs. A group's rows are scored by one model, and need no pairs."""
        if self.are_groups:
            return None
        shares = [each.share for each in self.units]
        return Membership(self.codes, sum(shares[1:], shares[0]), len(shares))


class _Means(ScoreStatistic):
    """All statistics' means, and their terms from a table of their `changes`."""

    held_out: PyTree
    changes: Array

    def terms(self, table: ScoreTable) -> Terms:
        changes = table.by_row(self.changes)
        found = jax.vmap(lambda channel: table.terms(jnp.zeros(0), channel, Flags()), -1)(changes)
        return found._replace(values=table.scorer.means(table.first.values, self.held_out))


@cached_jit
def _summed_within(need: ScoreStatistic, table: ScoreTable, shares: PyTree, numbers: Array) -> Summed:
    """For each of the subgroups of these `numbers`, which have these `shares`."""

    def within(shares: dict[str, Array], number: Array) -> Summed:
        scorer = evolve(table.scorer, units=evolve(table.scorer.units, **shares))
        present, counts = not_none(scorer.units.weights) > 0, table.concordance
        if counts.size:
            counts = counts.reshape(len(counts), -1, 2 * scorer.decoder.views)
            counts = jnp.where(present[:, None], counts[:, 0 if scorer.units.grouping is None else number], 0)
        terms = need.terms(evolve(table, scorer=scorer, concordance=counts))
        if not isinstance(need, _Means):
            terms = take(terms, None)
        if table.band is not None and terms.moves is not None:
            terms = terms._replace(moves=jnp.where(present[table.band.order, None][None], terms.moves, 0))
        return summed(terms, table.band, None if isinstance(need, _Means) else scorer)

    return jax.vmap(within)(shares, numbers)


def _each_summed(need: ScoreStatistic, table: ScoreTable, subgroups: Subgroups) -> list[Summed]:
    shares = [
        {name: getattr(each, name) for name in ("weights", "within", "share")} for each in subgroups.units
    ]
    count = len(shares)
    found = []
    # The last batch is filled up, so that all share one program.
    for numbers in np.resize(np.arange(count, dtype=np.int32), (ceil_div(count, _BATCH), min(count, _BATCH))):
        own = stacked([shares[k] for k in numbers], namespace(shares))
        batch = to_host(_summed_within(need, table, own, numbers))
        found += [take(batch, k) for k in range(len(numbers))]
    return found[:count]


def _as_test_sets(table: ScoreTable) -> tuple[ScoreTable, Array]:
    """The rows as units, in one fold: a group's scores come from one model, which never saw the group."""
    scorer, n = table.scorer, len(table.first.scores)
    units = evolve(scorer.units, grouping=None, folds=stated(np.zeros(n, np.int32), None))
    scorer = evolve(scorer, units=units, decoder=evolve(scorer.decoder, grouped=False))
    none = np.zeros(0, units.share.dtype)
    changes = np.zeros((1, 1, n, sum(each.shape[1] for each in table.first.values)), none.dtype)
    return ScoreTable(scorer, None, table.first, table.first.scores[None, None], none, none), changes


def measure_subgroups(
    subgroups: Subgroups, needs: Sequence[Need], measured: Measured, held_out: PyTree
) -> list[list[JointMoments]]:
    """For each subgroup, the moments of each need. `held_out` are the learner's predictions."""
    whole, totals = measured.shared, measured.totals
    table = evolve(measured.table, concordance=totals.within)
    changes: Array = totals.changes[:, :, 0]
    plan = whole.plan if table.band is None else table.band.pairs
    if subgroups.are_groups:
        table, changes = _as_test_sets(table)
        plan = Pairs(len(subgroups.codes))
    # By the place of each metric of scores, and under None those of all statistics.
    found: dict[int | None, list[Summed]] = {
        k: _each_summed(need, table.bare(), subgroups)
        for k in set(distinct(needs))
        if isinstance(need := needs[k], ScoreStatistic)
    }
    if table.scorer.statistics:
        found[None] = _each_summed(_Means(held_out, changes), table, subgroups)
    has_failed = ~(whole.flags.ok & ~whole.failures.any())

    def moments(number: int, units: Shares) -> list[JointMoments]:
        own = {k: each[number] for k, each in found.items()}
        if subgroups.are_groups:
            own = {k: each.without_dependence(plan.n) for k, each in own.items()}
        shared = evolve(
            whole,
            decoder=table.scorer.decoder,
            flags=take(Flags().add(WHOLE_FAILED, has_failed), None),
            failures=np.zeros((1, plan.sets), whole.failures.dtype),
            plan=plan,
            weights=units.weights,
            unit="row" if subgroups.are_groups else whole.unit,
            rows=heavy_count(units.share),
        )
        means = []
        if None in own:
            means, shared = [take(own[None].terms.values, None)], evolve(shared, sums=own[None].sums)
        joints = moments_of(needs, shared, means, own, plan)
        size = effective_count(not_none(units.weights)) + _ROUNDING
        small = [take(Flags().add(_too_small(need.fewest), ~(size > need.fewest)), None) for need in needs]
        return [evolve(joint, flags=joint.flags | each) for joint, each in zip(joints, small, strict=True)]

    return [moments(*each) for each in enumerate(subgroups.units)]
