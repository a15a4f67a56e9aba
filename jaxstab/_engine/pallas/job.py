"""`backend="pallas"`: the moments of a linear smoother's pairs, by launches of the fused kernel."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxstab import losses
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.smoother import SmootherRefits, StoredSmoother
from jaxstab._core.numerics import ceil_div, safe_divide
from jaxstab._core.pytree import Array
from jaxstab._engine.candidates import Candidate, Candidates
from jaxstab._engine.job import Options
from jaxstab._engine.moments import Moments, Sums
from jaxstab._engine.pairs import sum_over_pairs
from jaxstab._engine.pallas.kernel import (
    BLOCK,
    DEPTH_STEP,
    Coupling,
    Lanes,
    Partials,
    Side,
    Split,
    Walk,
    can_split,
    power,
    program,
    split,
    stretch,
    sum_of,
)
from jaxstab._engine.plans import Blocks, Tile, Tiling
from jaxstab._results.moments import Pairs
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance
from jaxstab._runtime.precision import computing_in

_TRITON = "jax.experimental.pallas.triton"
_MOSAIC = "jax.experimental.pallas.mosaic_gpu"
HAS_TRITON = importlib.util.find_spec(_TRITON) is not None
# Triton's products need sides that are powers of two, and at least this.
_DEPTH = 16
# In Mosaic, columns this far apart lie in one thread, so adding them needs no exchange between threads.
# Totals of this width take 4 registers each. Eight totals as whole blocks would take 256, of a thread's 255.
_LANES = 8
_NAME = "leave_two_out"


class Factored(NamedTuple):
    """`c = left.T @ right`."""

    left: jax.Array
    right: jax.Array


# From a block of columns to its couplings with a program's rows.
_Couplings = Callable[[jax.Array], Coupling]
_Operand = Split | Factored | jax.Array


def _block_sum(term: Callable[[jax.Array], jax.Array], count: int, walk: Walk, dtype: Any) -> jax.Array:
    return sum_of(term, count, jnp.zeros((BLOCK, walk.width), dtype))


def _stored(c: jax.Array, walk: Walk) -> _Couplings:
    return lambda column_block: Coupling(c[walk.rows, walk.columns(column_block)])


def _scaled(c: Split, walk: Walk, product: Callable[[jax.Array], jax.Array]) -> _Couplings:
    left = c.left_scale[walk.rows]
    noise = c.noise[walk.rows]

    def block(column_block: jax.Array) -> Coupling:
        right = walk.across(c.right_scale[walk.columns(column_block)])
        return Coupling(product(column_block) * walk.down(left) * right, walk.down(noise) * right)

    return block


def _by_dots(c: Factored, walk: Walk) -> _Couplings:
    def block(column_block: jax.Array) -> Coupling:
        def term(step: jax.Array) -> jax.Array:
            depth = stretch(step, _DEPTH)
            left, right = c.left[depth, walk.rows], c.right[depth, walk.columns(column_block)]
            return jnp.dot(left.T, right, precision="highest")

        return Coupling(_block_sum(term, c.left.shape[0] // _DEPTH, walk, c.left.dtype))

    return block


def _by_half_dots(c: Split, walk: Walk) -> _Couplings:
    def product(column_block: jax.Array) -> jax.Array:
        def term(step: jax.Array) -> jax.Array:
            depth = stretch(step, DEPTH_STEP)
            left, right = c.left[walk.rows, depth], c.right[walk.columns(column_block), depth]
            return jnp.dot(left, right.T, preferred_element_type=jnp.float32)

        return _block_sum(term, c.left.shape[1] // DEPTH_STEP, walk, jnp.float32)

    return _scaled(c, walk, product)


def _by_outer_products(c: Factored, walk: Walk) -> _Couplings:
    """Mosaic's own products run on tensor cores, which have no full float32."""

    def block(column_block: jax.Array) -> Coupling:
        def term(k: jax.Array) -> jax.Array:
            return walk.down(c.left[k, walk.rows]) * walk.across(c.right[k, walk.columns(column_block)])

        return Coupling(_block_sum(term, c.left.shape[0], walk, c.left.dtype))

    return block


def _by_wgmma(c: Split, walk: Walk, left: Any, right: Any, arrived: Any) -> _Couplings:
    """The rows stay in shared memory. The next columns are copied there while this block is being summed."""
    mosaic = importlib.import_module(_MOSAIC)

    def fetch(column_block: jax.Array) -> None:
        @pl.when(column_block < walk.stop)
        def _() -> None:
            mosaic.copy_gmem_to_smem(c.right.at[walk.columns(column_block)], right, arrived.at[1])

    mosaic.copy_gmem_to_smem(c.left.at[walk.rows], left, arrived.at[0])
    fetch(walk.start)
    mosaic.barrier_wait(arrived.at[0])

    def multiply(total: Any) -> jax.Array:
        mosaic.wgmma(total, left, right.transpose((1, 0)))
        return total[...]

    def product(column_block: jax.Array) -> jax.Array:
        mosaic.barrier_wait(arrived.at[1])
        # Reading the total waits for the product, after which `right` is free.
        block = pl.run_scoped(multiply, mosaic.ACC((BLOCK, walk.width), jnp.float32))
        fetch(column_block + 1)
        return block

    return _scaled(c, walk, product)


def _fold_slices(combine: Callable[[jax.Array, jax.Array], jax.Array], block: jax.Array) -> jax.Array:
    starts = range(0, block.shape[1], _LANES)
    return functools.reduce(combine, [block[:, start : start + _LANES] for start in starts])


_BY_SLICES = Lanes(
    _LANES,
    functools.partial(_fold_slices, jnp.add),
    functools.partial(_fold_slices, jnp.maximum),
    lambda lanes, width: jnp.concatenate([lanes] * (width // _LANES), axis=1),
)
# Triton cannot slice a block, and chooses for itself which thread holds which column.
_BY_ROWS = Lanes(
    1,
    functools.partial(jnp.sum, axis=1, keepdims=True),
    functools.partial(jnp.max, axis=1, keepdims=True),
    lambda lane, width: jnp.broadcast_to(lane, (BLOCK, width)),
)


def _width(out: Partials) -> int:
    """The columns of a block: as many as leave its values in the registers of a program's four warps."""
    return 32 if out.cross.dtype == np.float32 else 16


def _pallas_call(
    c: _Operand, operands: Any, out: Partials, grid: tuple[int, int], orders: Any, interpret: bool
) -> Partials:
    blocks: Any = _by_half_dots if isinstance(c, Split) else _stored
    if isinstance(c, Factored):
        blocks = _by_dots
        c = Factored(*(jnp.pad(side, ((0, -len(side) % _DEPTH), (0, 0))) for side in c))

    def kernel(c: Any, on_diagonal: Any, rows: Side, columns: Side, loss: Loss, out: Partials) -> None:
        walk = Walk.of(pl.program_id(0), pl.program_id(1), on_diagonal, out, _width(out))
        program(walk, blocks(c, walk), _BY_ROWS, rows, columns, loss, out, orders=orders)

    # The loads are small and come from cache, so deeper pipelining would only cost shared memory.
    tuning = None if interpret else importlib.import_module(_TRITON).CompilerParams(num_warps=4, num_stages=2)
    launch = pl.pallas_call(kernel, [out], grid=grid, compiler_params=tuning, interpret=interpret, name=_NAME)
    return launch(c, *operands)[0]


def _mosaic(c: _Operand, operands: Any, out: Partials, grid: tuple[int, int], orders: Any) -> Partials:
    mosaic = importlib.import_module(_MOSAIC)
    blocks: Any = _by_outer_products if isinstance(c, Factored) else _stored
    scratch = []
    if isinstance(c, Split):
        swizzled = (mosaic.TilingTransform((8, DEPTH_STEP)), mosaic.SwizzleTransform(128))
        shapes = [(count, c.left.shape[1]) for count in (BLOCK, _width(out))]
        scratch = [mosaic.SMEM(shape, jnp.float16, transforms=swizzled) for shape in shapes]
        scratch.append(mosaic.Barrier(num_barriers=2))
        blocks = _by_wgmma

    def kernel(
        c: Any, on_diagonal: Any, rows: Side, columns: Side, loss: Loss, out: Partials, *scratch: Any
    ) -> None:
        walk = Walk.of(jax.lax.axis_index("rows"), jax.lax.axis_index("span"), on_diagonal, out, _width(out))
        block = blocks(c, walk, *scratch)

        def coupling(column_block: jax.Array) -> Coupling:
            c, noise = block(column_block)
            # Every other value's layout in registers is inferred from this one.
            return Coupling(mosaic.layout_cast(c, mosaic.Layout.WGMMA), noise)

        program(walk, coupling, _BY_SLICES, rows, columns, loss, out, orders=orders)

    # With room for 8 copies of each of 4 warps' column sums, the warps exchange them in one round.
    tuning = mosaic.CompilerParams(reduction_scratch_bytes=8 * 4 * BLOCK * out.cross.dtype.itemsize)
    launch = mosaic.kernel(
        kernel,
        out_type=[out],
        scratch_types=scratch,
        compiler_params=tuning,
        grid=grid,
        grid_names=("rows", "span"),
        kernel_name=_NAME,
    )
    return launch(c, *operands)[0]


def reduce_tile(
    coupling: _Operand,
    rows: Side,
    columns: Side,
    loss: Loss,
    on_diagonal: jax.Array,
    *,
    orders: tuple[float, ...],
    spans: int,
    interpret: bool,
) -> Partials:
    """One launch, over a square tile whose side is a multiple of `spans · BLOCK`."""
    side = len(rows.rank)
    dtype = rows.t.dtype
    per_row = jax.ShapeDtypeStruct((spans, side), dtype)
    per_column = jax.ShapeDtypeStruct((side // BLOCK, side), dtype)
    out = Partials(per_row, (per_row,) * len(orders), per_row, per_row, per_column)  # type: ignore[arg-type]
    loss = jax.tree.map(lambda leaf: jnp.reshape(leaf, 1), loss)
    operands = (on_diagonal.astype(jnp.int32).reshape(1), rows, columns, loss)
    grid = (side // BLOCK, spans)
    if interpret or HAS_TRITON:
        out = _pallas_call(coupling, operands, out, grid, orders, interpret)
    else:
        out = _mosaic(coupling, operands, out, grid, orders)
    unwritten = on_diagonal & (jnp.arange(side)[None] // BLOCK < jnp.arange(side // BLOCK)[:, None])
    return out._replace(on_i=jnp.where(unwritten, 0, out.on_i))


# A launch then has 4,096 programs, enough to fill a card many times over, and writes about 25 MB in float32.
_SIDE = 16384
_BLOCKS_IN_SPAN = 16
_SUMMED_OVER_OUTPUTS = (losses.Squared, losses.Absolute, losses.Huber)
_OF_ONE_MARGIN = (losses.Hinge, losses.ZeroOne)


def _spans(blocks: int) -> int:
    return ceil_div(blocks, _BLOCKS_IN_SPAN)


class Squares(Blocks):
    """Tiles made even over the rows, whose columns form spans of equal length. The last may pass row n."""

    @property
    def side(self) -> int:
        blocks = ceil_div(self.n, BLOCK)
        blocks = ceil_div(blocks, ceil_div(blocks, ceil_div(self.size, BLOCK)))
        return ceil_div(blocks, _spans(blocks)) * _spans(blocks) * BLOCK

    def tile(self, index: Array) -> Tile:
        i, j = (edge + jnp.arange(self.side, dtype=jnp.int32) for edge in self.corner(index))
        return Tile(i, j, i < self.n)


def _side(held_out: Any, rows: Array, rank: Array) -> Side:
    refits = held_out.refits
    by_output = (refits.t, held_out.singles.prediction, refits.y)
    values = (v[rows].reshape(len(rows), -1).T.astype(refits.t.dtype) for v in by_output)
    # As wide as the floats, since Mosaic loads only whole cache lines.
    rank = rank.astype(f"int{8 * refits.t.dtype.itemsize}")
    return Side(rank, refits.inverse_root[rows], refits.noise[rows], *values)


def _coupling(refits: Any, i: Array, j: Array) -> _Operand:
    scale = refits.inverse_root
    if isinstance(refits, StoredSmoother):
        # The copy is cheap beside the inverse, and has no ragged edge, which Mosaic could not mask.
        return -refits.G[i[:, None], j[None]] * scale[i, None] * scale[None, j]
    left, right = (refits.U[rows] * scale[rows, None] for rows in (i, j))
    device = Device.current()
    # Mosaic's `wgmma` is an instruction of Hopper cards alone.
    if can_split(refits.U) and (HAS_TRITON or not device.is_gpu or device.handle.compute_capability == "9.0"):
        return split(left, right, tolerance(refits.t.dtype))
    return Factored(left.T, right.T)


class _FusedMoments(Moments):
    def tilings(self, candidate: Candidates, plan: Pairs, options: Options) -> list[Tiling]:
        return [Squares(plan.count, options.tile or _SIDE, plan.n)]

    def add(self, carry: Sums, candidate: Any, tile: Tile) -> Sums:
        n = candidate.n
        held_out = candidate.held_out
        on_diagonal = jnp.equal(tile.i[0], tile.j[0])
        i, j = jnp.minimum(tile.i, n - 1), jnp.minimum(tile.j, n - 1)
        partials = reduce_tile(
            _coupling(held_out.refits, i, j),
            _side(held_out, i, jnp.where(tile.valid, jnp.where(on_diagonal, i, -1), n)),
            _side(held_out, j, jnp.where(tile.j < n, j, -1)),
            candidate.loss,
            on_diagonal,
            orders=self.orders,
            spans=_spans(len(i) // BLOCK),
            interpret=not Device.current().is_gpu,
        )
        largest = jnp.max(partials.largest)
        ratio = safe_divide(partials.largest, largest)
        powers = [jnp.sum(p * power(ratio, q)) for q, p in zip(self.orders, partials.powers, strict=True)]
        sums = self.empty(candidate)
        slot = tile.number % len(sums.cross)
        sums = sums._replace(
            largest=largest,
            powers=sums.powers.at[slot].set(jnp.stack(powers)),
            cross=sums.cross.at[slot].set(jnp.sum(partials.cross)),
            influence=sums.influence.at[i].add(partials.on_j.sum(0)).at[j].add(partials.on_i.sum(0)),
        )
        return self.merge(carry, sums)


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
    loss = candidate.loss
    outputs = math.prod(candidate.held_out.singles.prediction.shape[1:])
    on_margin = type(loss) in _OF_ONE_MARGIN and loss.output == "margin" and outputs == 1
    if not (on_margin or type(loss) in _SUMMED_OVER_OUTPUTS):
        return "its losses are Squared, Absolute and Huber, and for two classes Hinge and ZeroOne"
    if any(np.size(leaf) != 1 for leaf in jax.tree.leaves(loss)):
        return "it needs one value of the loss's parameter for all outputs"
    if loss.range is not None:
        return "it cannot check a loss's stated range. Cap the loss with clip="
    if outputs > 1 and loss.clip is not None:
        return f"it takes only one output with a clipped loss, and y has {outputs}"
    return None


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _all_pairs(candidate: Candidates, moments: Moments, options: Options) -> Sums:
    return sum_over_pairs(candidate, Pairs(candidate.n), _FusedMoments(moments.orders), options)


@_all_pairs.defjvp
def _all_pairs_jvp(moments: Moments, options: Options, primals: Any, tangents: Any) -> tuple[Sums, Sums]:
    def by_xla(candidate: Candidate) -> Sums:
        return sum_over_pairs(candidate, Pairs(candidate.n), moments, options)

    # JAX may call this rule after the caller has left its own scope of precision.
    with computing_in(np.float32):
        return jax.jvp(by_xla, primals, tangents)


def fused_sums(candidate: Candidates, plan: Pairs, moments: Moments, options: Options) -> Sums:
    """What `sum_over_pairs` gives for `moments`. Off a GPU, the kernel runs in Pallas's interpreter."""
    if plan.folds is not None:
        raise ValueError('backend="pallas" serves all pairs of rows. Leave out backend or folds.')
    if obstacle := _obstacle(candidate, plan):
        raise ValueError(f'backend="pallas" cannot serve this call: {obstacle}. backend="xla" serves all.')
    return _all_pairs(candidate, moments, options)
