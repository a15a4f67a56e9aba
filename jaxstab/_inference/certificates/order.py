"""The order in which a certificate meets the rows, which must ignore their values."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab._contracts.host import HostLearner, rows_of
from jaxstab._contracts.metadata import Metadata, RowNumbers
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, Module, known
from jaxstab._core.tracing import is_concrete
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem
from jaxstab._refits.plans import shuffled
from jaxstab._refits.prefixes import pick
from jaxstab._runtime.precision import to_host

_STATE_CLASSES = "List every label in classes=."
LATE_CLASS = Kind(
    "late-class",
    "The first model's rows lack a class, and no model may learn of one from later rows",
    _STATE_CLASSES,
)


class Segments(Module):
    """For rows that lie group after group: each one's group, counting from 0, and the groups' sizes."""

    codes: Array
    sizes: Array

    def means(self, values: Array) -> Array:
        sums = jax.ops.segment_sum(values, self.codes, len(self.sizes), indices_are_sorted=True)
        return sums / expand_to(self.sizes.astype(sums.dtype), sums)


class Order(NamedTuple):
    """The rows in shuffled order, and the size of each group in that order, if there are groups."""

    rows: Array
    sizes: Array | None

    def row_count(self, units: int) -> int:
        """How many rows the first `units` rows or groups hold."""
        return units if self.sizes is None else int(self.sizes[:units].sum())

    def units_from(self, first: int) -> Segments | None:
        if self.sizes is None:
            return None
        sizes = self.sizes[first:]
        return Segments(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), sizes)


def shuffle(problem: Problem, key: Any) -> Order:
    """Groups stay whole, and keep the order of their rows."""
    order, grouping = to_host(shuffled(key, problem.units)), problem.grouping
    if grouping is None:
        return Order(order, None)
    if not is_concrete(order):
        raise ValueError(
            "With groups the key fixes array shapes, so inside jit or vmap it must be an integer."
        )
    rows = np.argsort(np.argsort(order)[grouping.codes], kind="stable")
    return Order(rows.astype(np.int32), grouping.counts[order])


def metadata_of(problem: Problem, order: Order, units: int) -> Metadata:
    """What the learner asked to know of the first `units` rows or groups, and nothing of the others."""
    if isinstance(problem.learner, HostLearner):
        return rows_of(problem.learner, problem.metadata, np.asarray(order.rows[: order.row_count(units)]))
    metadata: Metadata = {}
    if "rows" in problem.metadata:
        metadata["rows"] = RowNumbers.of_all(order.row_count(units))
    if "groups" in problem.metadata:
        codes = np.repeat(np.arange(units, dtype=np.int32), known(order.sizes)[:units])
        metadata["groups"] = Grouping.of(codes).row_groups
    if "offset" in problem.metadata:
        metadata["offset"] = pick(problem.metadata["offset"], order.rows[: order.row_count(units)])
    return metadata


def late_class_flags(problem: Problem, first_rows: Array) -> Flags:
    """Classes read from all of y are fair only if the first model's rows would have given the same."""
    classes, xp = problem.learner.classes, namespace(first_rows)
    if classes is None or isinstance(classes[0], bool):
        return Flags()
    lacking = ~(xp.asarray(problem.y)[first_rows][:, None] == np.arange(len(classes))[None]).any(axis=0)
    if is_concrete(lacking) and lacking.any():
        raise ValueError(
            f"The first model is fitted on {len(first_rows):,} rows, which lack the class "
            f"{classes[np.argmax(lacking)]!r}, and it may not learn of a class from later rows. "
            + _STATE_CLASSES
        )
    return Flags().add(LATE_CLASS, lacking.any())
