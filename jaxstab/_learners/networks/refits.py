"""Real refits of a network that share one matrix of inputs, so that a tile's first layer is one product.

A refit gives the rows that it leaves out a weight of 0, and folds its standardisation into its first layer.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.pytree import Array
from jaxstab._learners.transforms.standardize import Scaling
from jaxstab._runtime.compilation import BRISK, staged
from jaxstab._runtime.cost import batch_size, cost_of
from jaxstab._runtime.device import Device

# Each layer's weights, of shape (inputs, outputs), and biases.
Layers = list[tuple[Array, Array]]

# With any two of five rows left out, the median of the five lies within the range of the rest.
FEWEST_ROWS = 5
# One layer's values for a tile. A step holds a few such arrays, which should stay in a core's cache.
_CPU_LAYER_BYTES = 300_000


@jax.custom_jvp
def _product(weights: Array, columns: Array) -> Array:
    """`weights @ columns`, whose gradient is a product padded to whole vector registers, which is faster."""
    return weights @ columns


@_product.defjvp
@jax.default_matmul_precision("highest")
def _product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (weights, columns), extra = primals, (0, -len(primals[1]) % 8)
    padded = jnp.pad(tangents[0], [(0, 0), extra]) @ jnp.pad(columns, [extra, (0, 0)])
    return weights @ columns, padded + weights @ tangents[1]


class NetworkRefits(Refits):
    """`columns` is `((X − origin)/unit)ᵀ` above a row of ones, and `start` is the untrained network.

    A layer is trained as one block, whose rows hold a unit's weights and then its bias. Neither Adam nor the
    penalty depends on that layout.
    """

    learner: Any
    start: list[jax.Array]
    origin: Array
    unit: Array
    columns: Array

    @classmethod
    def of(cls, learner: Any, X: Array, y: Array, start: Layers) -> Refits:
        # The mean would follow an outlier, and the refit without that row would lose its digits.
        origin = jnp.sort(jax.lax.stop_gradient(X[:FEWEST_ROWS]), axis=0)[FEWEST_ROWS // 2]
        # A value that is not finite fails the refits that keep it through their scaling, and no others.
        shifted = jnp.where(jnp.isfinite(X - origin[None]), X - origin[None], 0)
        # Half way to the largest value, so that products stay in range both with that value and without it.
        largest = jnp.max(jnp.abs(jax.lax.stop_gradient(shifted)), axis=0)
        unit = jnp.where(largest > 0, jnp.sqrt(largest), 1)
        blocks = [jnp.column_stack([matrix.T, bias]).astype(X.dtype) for matrix, bias in start]
        columns = jnp.vstack([shifted.T / unit[:, None], jnp.ones(len(X), X.dtype)])
        return cls(learner, X, y, blocks, origin, unit, columns)

    def _outputs(self, kept: Array, inputs: Scaling, blocks: list[Array]) -> Array:
        """One refit's outputs on all rows. Rows run along the last axis, which is what a CPU vectorises."""
        at_origin = jnp.sum(blocks[0] * jnp.append(inputs.apply(self.origin), 1)[None], 1, keepdims=True)
        slopes = blocks[0] * jnp.append(self.unit / inputs.scale, 0)[None]
        folded = jnp.where(jnp.arange(len(self.columns)) == len(self.origin), at_origin, slopes)
        # A row left out may overflow, which its weight would not cancel, so the origin stands in for it.
        values = jnp.where(kept, _product(folded, self.columns), jax.lax.stop_gradient(at_origin))
        for block in blocks[1:]:
            values = block[:, :-1] @ jax.vmap(self.learner.activation, 1, 1)(values) + block[:, -1:]
        return values.T

    @staged
    def _model(self, rows: Array) -> Any:
        """The fit without the first and the last of `rows`, which may be the same."""
        index = jnp.arange(self.n, dtype=rows.dtype)
        kept = (index != rows[0]) & (index != rows[-1])
        weights, outputs = kept.astype(self.columns.dtype), functools.partial(self._outputs, kept)
        model = self.learner._train(self.X, self.y, weights, self.start, outputs)
        layers = [(block[:, :-1].T, block[:, -1]) for block in model.network.params]
        return model._replace(network=model.network._holding(layers))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        if removed.width > 2:
            return super().without(removed, at)
        # One trace of `_model` then serves single rows and pairs.
        ends = jnp.where(removed.is_row, removed.rows, removed.rows.min(axis=1, keepdims=True))[:, [0, -1]]
        return self.predictions_of(jax.vmap(self._model)(ends), removed, at)

    def refit_cost(self, width: int) -> Work:
        if width > 2:
            return super().refit_cost(width)
        cost = cost_of(self._model, jax.ShapeDtypeStruct((2,), jnp.int32))
        tile = batch_size(cost)
        if Device.current().is_cpu:
            layer_bytes = self.n * max(map(len, self.start)) * self.columns.dtype.itemsize
            tile = min(tile, max(1, _CPU_LAYER_BYTES // layer_bytes))
        return Work(tile, tile, cost.flops, options=BRISK)
