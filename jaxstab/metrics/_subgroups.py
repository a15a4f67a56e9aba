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
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, row_count, take
from jaxstab._data.arrays import Table, naming_rows, row_labels
from jaxstab._data.groups import codes_of, encode_groups, stated
from jaxstab._data.problem import Problem
from jaxstab._data.weights import repeated
from jaxstab._engine.stack import stacked
from jaxstab._engine.units import Shares
from jaxstab._results.moments import Pairs
from jaxstab._results.text import plain_label
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import to_host
from jaxstab.metrics._moments import JointMoments, by_statistic, heavy_count
from jaxstab.metrics._scoring import Membership, Need
from jaxstab.metrics._table import ScoreStatistic, ScoreTable

WHOLE_FAILED = Kind("refits-failed", "The refits that all subgroups share failed", "See report.findings.")
# So many subgroups are computed at once, and share the sorting.
_BATCH = 16
_ROUNDING = 1e-3


def _with_size_checked(joint: JointMoments, fewest: int) -> JointMoments:
    cause = f"The subgroup counts as fewer than {fewest} rows, or groups, which is too few for this interval"
    flags = Flags().add(
        Kind("small-subgroup", cause, "Merge it with another."), joint.size + _ROUNDING <= fewest
    )
    return evolve(joint, flags=joint.flags | take(flags, None))


@cached_jit
def _summed_within(need: ScoreStatistic | None, table: ScoreTable, shares: PyTree, numbers: Array) -> PyTree:
    """For a batch of subgroups, the fields of `JointMoments`: of the `need`, or else of each statistic."""

    def within(shares: dict[str, Array], number: Array) -> list[dict[str, Any]]:
        own = table.with_scorer(units=evolve(table.scorer.units, **shares))
        present = shares["weights"] > 0
        if need is None:
            sums = own.sums(jax.vmap(own.of_units, -1)(own.of_pairs["changes"]), None, present)
            first = own.first._replace(means=take(own.scorer.means(own.first.values), None))
            return by_statistic([first], sums)
        if (counts := own.of_pairs.get("concordance")) is not None:
            counts = counts.reshape(len(counts), -1, 2 * own.scorer.decoder.views)
            counts = counts[:, 0 if own.scorer.units.grouping is None else number]
            own = evolve(own, of_pairs=own.of_pairs | {"concordance": jnp.where(present[:, None], counts, 0)})
        return [own.summed(take(need.terms(own), None), present)]

    return jax.vmap(within)(shares, numbers)


def _as_test_sets(table: ScoreTable) -> ScoreTable:
    """The rows as units, in one fold: a group's scores come from one model, which never saw the group."""
    scorer, n = table.scorer, len(table.scorer.units.share)
    units = evolve(scorer.units, grouping=None, folds=stated(np.zeros(n, np.int32), None))
    widths = {"scores": scorer.decoder.views, "changes": sum(each.shape[1] for each in table.first.values)}
    zeros = {name: np.zeros((n, 1, 1, width), units.share.dtype) for name, width in widths.items()}
    table = table.with_scorer(units=units, decoder=evolve(scorer.decoder, grouped=False))
    return evolve(table, band=None, of_pairs=zeros)


class Subgroups(Module):
    """The subgroups of `by=`, each with its shares in `units`. If they `are_groups`, rows are their units."""

    labels: tuple[Any, ...] = field(static=True)
    codes: Array
    units: list[Shares]
    are_groups: bool

    @staticmethod
    def of(problem: Problem, by: Any, copies: tuple[np.ndarray, int] | None, **tables: Any) -> "Subgroups":
        """`tables` are the user's, and `copies` their rows as frequency weights repeat them."""
        if isinstance(by, str):
            raise ValueError(f"by takes a label for each row, such as frame[{by!r}].")
        if len(columns := Table(by, "by").columns) > 1:
            raise ValueError(
                f"by takes one label for each row, but has {len(columns)} columns. Join them, as in "
                'frame["site"] + "/" + frame["sex"], or call evaluate for each.'
            )
        n = row_count(problem.X)
        index = row_labels(**tables, by=by)
        if copies is not None:
            by = repeated(by, "by", *copies)
        with naming_rows(index if copies is None else None):
            sets, labels = encode_groups(by, n, "by", check_spelling=True)
        codes, count = sets.codes, sets.count
        if categories := columns[0].order:
            order = np.argsort(codes_of(labels, categories))
            labels, codes = labels[order], np.argsort(order).astype(np.int32)[codes]
        if 2 * count > n:
            raise ValueError(f"by has {count:,} values in {n:,} rows. Cut it into a few subgroups.")
        are_groups = problem.grouping is not None and (
            count == problem.units == len(np.unique([codes, problem.grouping.codes], axis=1).T)
        )
        weights = np.ones(n, problem.dtype) if problem.weights is None else problem.weights
        problem = evolve(problem, risk_weights=None, grouping=None if are_groups else problem.grouping)
        inside = (namespace(weights).where(codes == k, weights, 0) for k in range(count))
        units = [Shares.of(evolve(problem, metadata={"weights": each})) for each in inside]
        return Subgroups(tuple(map(plain_label, labels)), codes, units, are_groups)

    @property
    def membership(self) -> Membership | None:
        """What the pass over the pairs needs. A group's rows are scored by one model, and need no pairs."""
        if self.are_groups:
            return None
        shares = [each.share for each in self.units]
        return Membership(self.codes, sum(shares[1:], shares[0]), len(shares))

    def _summed(self, need: ScoreStatistic | None, table: ScoreTable) -> list[list[dict[str, Any]]]:
        shares = [
            {name: getattr(each, name) for name in ("weights", "within", "share")} for each in self.units
        ]
        count, found = len(shares), []
        # The last batch is filled up, so that all share one program.
        for numbers in np.resize(
            np.arange(count, dtype=np.int32), (ceil_div(count, _BATCH), min(count, _BATCH))
        ):
            own = stacked([shares[k] for k in numbers], namespace(shares))
            batch = to_host(_summed_within(need, table, own, numbers))
            found += [take(batch, k) for k in range(len(numbers))]
        return found

    def measure(
        self, needs: Sequence[Need], whole: JointMoments, table: ScoreTable
    ) -> list[list[JointMoments]]:
        """For each subgroup, the moments of each need."""
        plan = whole.plan if table.band is None else table.band.pairs
        if self.are_groups:
            table = _as_test_sets(table)
            whole, plan = evolve(whole, decoder=table.scorer.decoder, unit="row"), Pairs(len(self.codes))
        elif "within" in table.of_pairs:
            table = evolve(table, of_pairs=table.of_pairs | {"concordance": table.of_pairs["within"]})
        flags = take(Flags().add(WHOLE_FAILED, ~whole.is_sound), None)
        whole = evolve(whole, plan=plan, flags=flags, failures=np.zeros((1, plan.sets), whole.failures.dtype))
        statistics = table.scorer.statistics
        of_statistics = self._summed(None, table) if statistics else []
        of_scores = {
            need: self._summed(need, table.only_scores())
            for need in dict.fromkeys(needs)
            if isinstance(need, ScoreStatistic)
        }

        def moments(need: Any, number: int) -> JointMoments:
            units = self.units[number]
            if need in statistics:
                fields = of_statistics[number][statistics.index(need)]
            else:
                (fields,) = of_scores[need][number]
            joint = whole.with_fields(fields | {"weights": units.weights, "rows": heavy_count(units.share)})
            return _with_size_checked(joint, need.fewest)

        return [[moments(need, number) for need in needs] for number in range(len(self.units))]
