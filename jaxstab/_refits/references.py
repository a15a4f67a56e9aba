"""Reference rows, on which each refit's scores show their own origin and unit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, evolve
from jaxstab._refits.band import Band
from jaxstab._refits.candidates import Candidate
from jaxstab._refits.points import AtPoints, ready_for_pairs
from jaxstab._refits.stack import Family
from jaxstab._refits.units import Shares
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import HostData

# Where the band leaves pairs out, the reference rows are a sample too.
_SAMPLED_ROWS = 64


@staged
def reference_rows(units: Shares, band: Band) -> tuple[Array, Array]:
    """The rows, and their shares of 1."""
    rows, shares = (jnp.asarray(each)[band.order] for each in units.kept())
    if not band.is_whole:
        weightless = shares.sum(axis=1) == 0
        chosen = jnp.argsort(weightless, stable=True)[: _SAMPLED_ROWS // units.kept_count]
        rows, shares = rows[chosen], shares[chosen]
    return rows.ravel(), shares.ravel() / shares.sum()


def _at_rows(candidate: Candidate, rows: Array) -> AtPoints:
    refits: Any = candidate.held_out.refits

    def at_rows(leaf: Any) -> Any:
        if isinstance(leaf, HostData):
            return HostData(refits.learner.take_rows(leaf.table, np.asarray(rows)))
        return leaf[rows]

    ready = ready_for_pairs(candidate.held_out, jax.tree.map(at_rows, refits.predict_inputs))
    return evolve(ready, refits=None, partition=None)


@staged
def references_of(family: Family, rows: Array) -> AtPoints:
    """The reference `rows` as points of the family's refits. Like its members, they are stacked or alone."""
    if family.alone:
        return _at_rows(family.members, rows)
    return family.each(lambda member: _at_rows(member, rows))
