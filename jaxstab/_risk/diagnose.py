"""`diagnose`: the rows and pairs that move the held-out loss most."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.pytree import Array, PyTree, evolve, is_tracing, take
from jaxstab._data.problem import open_problem
from jaxstab._engine.candidates import Candidates, candidate_of
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.moments import Moments
from jaxstab._engine.pairs import Accumulator, sum_over_pairs
from jaxstab._engine.plans import Tile, largest_positions
from jaxstab._results import text
from jaxstab._results.moments import DEFAULT_ORDERS, Stability
from jaxstab._results.record import Basis, Record
from jaxstab._results.text import Table
from jaxstab._risk.stability import describe, plan_pairs, summarize
from jaxstab._runtime.precision import to_host


class _MomentsAndLargest(Accumulator):
    """The moments, and `(D_ij, i, j)` for the `count` entries of largest magnitude."""

    moments: Moments
    count: int

    def empty(self, candidates: Candidates) -> PyTree:
        rows = jnp.zeros(self.count, jnp.int32)
        return self.moments.empty(candidates), (jnp.zeros(self.count, candidates.losses.dtype), rows, rows)

    def _keep_largest(self, *parts: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        entries = jax.tree.map(lambda *leaves: jnp.concatenate([leaf.ravel() for leaf in leaves]), *parts)
        return take(entries, largest_positions(jnp.nan_to_num(jnp.abs(entries[0]), nan=jnp.inf), self.count))

    def add(self, carry: PyTree, candidates: Candidates, tile: Tile) -> PyTree:
        return self._add_changes(carry, tile, candidates.changes(tile))

    @compiled_if_eager
    def _add_changes(self, carry: PyTree, tile: Tile, changes: TileValues) -> PyTree:
        on_j, on_i = changes.values
        i, j = jnp.meshgrid(tile.i, tile.j, indexing="ij") if on_j.ndim == 2 else (tile.i, tile.j)
        largest = self._keep_largest(carry[1], (on_j, i, j), (on_i, j, i))
        return self.moments.add_changes(carry[0], tile, changes), largest

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return self.moments.merge(first[0], second[0]), self._keep_largest(first[1], second[1])


class Diagnosis(Record):
    """Two ranked tables, labelled by the DataFrame's index or the groups' labels where there are any.

    `rows`: `influence` is how much removing the row raises the others' mean held-out loss, so a harmful row's
    is negative. `pairs`: `change` is what removing one row does to the held-out loss of the row `scored`.
    """

    rows: Table
    pairs: Table
    stability: Stability

    @property
    def unit(self) -> str:
        """What was left out: "row" or "group"."""
        return self.stability.unit

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"The {self.unit}s whose removal most moves the others' held-out loss",
                *self.rows.lines(),
                f"The largest changes in one {self.unit}'s held-out loss ({self.stability.pairs})",
                *self.pairs.lines(),
                *(text.verdict_lines(self.findings) if self.findings else ()),
            ]
        )


@entry_point
def diagnose(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    top: int = 10,
    pairs: Any = "auto",
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Diagnosis:
    """The `top` rows and pairs that move the held-out loss most, found without holding the n×n matrix.

    The other arguments are those of `stability`. Inside jit, use `stability(...).influence`.

    >>> js.diagnose(js.Ridge(), range(6), [0, 1, 2, 3, 4, 50], loss=js.losses.Squared()).rows.index[0]
    5
    """
    if is_tracing():
        raise TypeError(
            "diagnose builds labelled tables on the host. Inside jit, use stability(...).influence."
        )
    if not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"top must be a positive integer; got {top!r}.")
    options = Options(tile, mesh, progress)
    problem = open_problem(
        learner, X, y, loss, groups=groups, weights=weights, offset=offset, classes=classes, dtype=dtype
    )
    leaving_out([problem], None, pairs)
    candidates = candidate_of(problem, options, pairs)
    description = describe(problem, candidates, DEFAULT_ORDERS)
    plan = plan_pairs(candidates, pairs, key)
    accumulator = _MomentsAndLargest(description.moments, int(top))
    sums, largest = sum_over_pairs(candidates, plan, accumulator, options)
    s, largest = to_host((summarize(candidates.losses, candidates.flags, sums, plan, description), largest))

    labels = range(s.n) if problem.labels is None else problem.labels
    rows = np.argsort(-np.nan_to_num(np.abs(s.influence), nan=np.inf), kind="stable")[:top]
    changes, removed, scored = take(largest, largest[0] != 0)
    row_columns = {"position": rows, "influence": s.influence[rows], "loss": s.losses[rows]}
    pair_columns = {"scored": [labels[j] for j in scored], "change": changes, "loss": s.losses[scored]}
    s = evolve(s, _basis=Basis.of(problem.learner, problem.loss, problem.draw))
    return Diagnosis(
        Table.of(s.unit, [labels[i] for i in rows], row_columns),
        Table.of("removed", [labels[i] for i in removed], pair_columns),
        s,
        _flags=s._flags,
    )
