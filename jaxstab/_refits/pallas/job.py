"""`backend="pallas"`: all pairs of a linear smoother, as a job whose tiles are launches of one kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab import losses
from jaxstab._contracts.smoother import SmootherRefits, StoredSmoother
from jaxstab._core.numerics import ceil_div, safe_divide
from jaxstab._core.pytree import Array
from jaxstab._refits.candidates import Candidate, Candidates
from jaxstab._refits.driver import run
from jaxstab._refits.job import Job, Options
from jaxstab._refits.moments import Moments, Sums
from jaxstab._refits.pairs import sum_over_pairs
from jaxstab._refits.pallas.kernel import BLOCK, Partials, Side, power
from jaxstab._refits.pallas.launch import Factored, multiplies_halves, reduce_tile
from jaxstab._refits.pallas.split import Split, can_split, split
from jaxstab._results.moments import Pairs
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance
from jaxstab._runtime.precision import computing_in

# A launch then has 4,096 programs, enough to fill a card many times over, and writes about 25 MB in float32.
_SIDE, _BLOCKS_IN_SPAN = 16384, 16
# The kernel is unrolled over the outputs.
_MOST_OUTPUTS = 16
_SUMMED_OVER_OUTPUTS = (losses.Squared, losses.Absolute, losses.Huber)
_OF_ONE_MARGIN = (losses.Hinge, losses.ZeroOne)


class FusedJob(Job):
    """The square tiles on one side of the n×n matrix's diagonal."""

    candidate: Candidate
    moments: Moments
    size: int
    interpret: bool

    @property
    def _layout(self) -> tuple[int, int]:
        """The side of a tile, made even over the rows, and the number of spans that its columns form."""
        blocks = ceil_div(self.candidate.n, BLOCK)
        blocks = ceil_div(blocks, ceil_div(blocks, ceil_div(self.size, BLOCK)))
        spans = ceil_div(blocks, _BLOCKS_IN_SPAN)
        return ceil_div(blocks, spans) * spans * BLOCK, spans

    @property
    def _strips(self) -> int:
        return ceil_div(self.candidate.n, self._layout[0])

    @property
    def tiles(self) -> int:
        return math.comb(self._strips + 1, 2)

    def empty(self) -> Sums:
        return self.moments.empty(self.candidate)

    def merge(self, first: Sums, second: Sums) -> Sums:
        return self.moments.merge(first, second)

    def _side(self, rows: Array, rank: Array) -> Side:
        refits: Any = self.candidate.held_out.refits
        by_output = (refits.t, self.candidate.held_out.singles.prediction, refits.y)
        values = (v[rows].reshape(len(rows), -1).T.astype(refits.t.dtype) for v in by_output)
        return Side(rank, refits.inverse_root[rows], refits.noise[rows], *values)

    def _coupling(self, i: Array, j: Array) -> Split | Factored | jax.Array:
        refits: Any = self.candidate.held_out.refits
        scale = refits.inverse_root
        if isinstance(refits, StoredSmoother):
            # The copy is cheap beside the inverse, and has no ragged edge, which Mosaic could not mask.
            return -refits.G[i[:, None], j[None]] * scale[i, None] * scale[None, j]
        left, right = (refits.U[rows] * scale[rows, None] for rows in (i, j))
        if can_split(refits.U) and (self.interpret or multiplies_halves()):
            return split(left, right, tolerance(refits.t.dtype))
        return Factored(left.T, right.T)

    def step(self, carry: Sums, tile: Array) -> Sums:
        n, (side, spans) = self.candidate.n, self._layout
        first, distance = tile % self._strips, tile // self._strips
        offsets = jnp.arange(side, dtype=jnp.int32)
        i, j = first * side + offsets, (first + distance) % self._strips * side + offsets
        rank_i, rank_j = jnp.where(i < n, jnp.where(distance == 0, i, -1), n), jnp.where(j < n, j, -1)
        i, j = jnp.minimum(i, n - 1), jnp.minimum(j, n - 1)
        partials = reduce_tile(
            self._coupling(i, j),
            self._side(i, rank_i),
            self._side(j, rank_j),
            self.candidate.loss,
            distance == 0,
            orders=self.moments.orders,
            spans=spans,
            interpret=self.interpret,
        )
        return self.merge(carry, self._sums(partials, tile, i, j))

    def _sums(self, partials: Partials, tile: Array, i: Array, j: Array) -> Sums:
        sums, largest = self.empty(), jnp.max(partials.largest)
        ratio, slot = safe_divide(partials.largest, largest), tile % len(sums.cross)
        powers = [
            jnp.sum(p * power(ratio, q)) for q, p in zip(self.moments.orders, partials.powers, strict=True)
        ]
        return sums._replace(
            largest=largest,
            powers=sums.powers.at[slot].set(jnp.stack(powers)),
            cross=sums.cross.at[slot].set(jnp.sum(partials.cross)),
            influence=sums.influence.at[i].add(partials.on_j.sum(0)).at[j].add(partials.on_i.sum(0)),
        )


def _obstacle(candidate: Candidates, plan: Pairs) -> str | None:
    """Why the kernel cannot serve this request, if it cannot."""
    if not isinstance(candidate, Candidate) or candidate.held_out.partition is not None:
        return "it leaves out single rows, not groups"
    if candidate.weights is not None:
        return "it takes no sampling weights"
    if not isinstance(candidate.held_out.refits, SmootherRefits):
        name = type(candidate.held_out.refits.learner).__name__
        return f"it needs the closed form of Ridge, RidgeClassifier or KernelRidge, which {name} lacks"
    if not plan.is_all:
        return f'it computes all pairs, but this call has {plan}. Pass pairs="all"'
    loss, outputs = candidate.loss, math.prod(candidate.held_out.singles.prediction.shape[1:])
    on_margin = type(loss) in _OF_ONE_MARGIN and loss.output == "margin" and outputs == 1
    if not (on_margin or type(loss) in _SUMMED_OVER_OUTPUTS):
        return "its losses are Squared, Absolute and Huber, and for two classes Hinge and ZeroOne"
    if any(np.size(leaf) != 1 for leaf in jax.tree.leaves(loss)):
        return "it needs one value of the loss's parameter for all outputs"
    if loss.range is not None:
        return "it cannot check a loss's stated range. Cap the loss with clip="
    if outputs > (_MOST_OUTPUTS if loss.clip is None else 1):
        return f"it takes up to {_MOST_OUTPUTS} outputs, or one with a clipped loss, and y has {outputs}"
    return None


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _all_pairs(candidate: Candidate, moments: Moments, options: Options) -> Sums:
    job = FusedJob(candidate, moments, options.tile or _SIDE, interpret=not Device.current().is_gpu)
    return run(job, options)


@_all_pairs.defjvp
def _all_pairs_jvp(moments: Moments, options: Options, primals: Any, tangents: Any) -> tuple[Sums, Sums]:
    def by_xla(candidate: Candidate) -> Sums:
        return sum_over_pairs(candidate, Pairs(candidate.n), moments, Options(options.tile, options.mesh))

    # JAX may call this rule after the caller has left its own scope of precision.
    with computing_in(np.float32):
        return jax.jvp(by_xla, primals, tangents)


def fused_sums(candidate: Candidates, plan: Pairs, moments: Moments, options: Options) -> Sums:
    """What `sum_over_pairs` gives for `moments`. Off a GPU, the kernel runs in Pallas's interpreter."""
    if obstacle := _obstacle(candidate, plan):
        raise ValueError(f'backend="pallas" cannot serve this call: {obstacle}. backend="xla" serves all.')
    assert isinstance(candidate, Candidate)
    return _all_pairs(candidate, moments, options)
