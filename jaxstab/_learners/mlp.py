"""A small fully connected network, for regression or classes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowNumbers, RowSets
from jaxstab._contracts.learner import Refits, Work
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import expand_to
from jaxstab._core.pytree import Array, Numeric, PyTree, field, row_count
from jaxstab._learners.descent import Batch, Descent, TrainedModel, is_one_integer, keys
from jaxstab._learners.descent import GradientLearner as GradientLearner  # pickles of 0.1 look here
from jaxstab._learners.preprocessing import Scaling, scaling_of
from jaxstab._runtime.compilation import XLA_FAST_COMPILE, cached_jit
from jaxstab._runtime.device import Device, batch_size, cost_of
from jaxstab.losses import Log, Loss, Squared

# A layer is trained as one block, whose rows hold a unit's weights and then its bias.
Blocks = list[jax.Array]

# With any two of five rows left out, the median of the five lies within the range of the rest.
FEWEST_ROWS = 5
# One layer's values for a tile. A step holds a few such arrays, which should stay in a core's cache.
_CPU_LAYER_BYTES = 300_000


def _layers(blocks: Blocks) -> list[tuple[Array, Array]]:
    """Each layer's weights, of shape (inputs, outputs), and biases."""
    return [(block[:, :-1].T, block[:, -1]) for block in blocks]


class NetworkRefits(Refits):
    """Real refits that share one matrix of inputs, so that a tile's first layer is one product.

    A refit gives the rows that it leaves out a weight of 0, and folds its standardisation into its first
    layer. `columns` is `((X − origin)/unit)ᵀ` above a row of ones, and `start` is the untrained network.
    """

    learner: Any
    start: Blocks
    origin: Array
    unit: Array
    columns: Array

    @classmethod
    def of(cls, learner: Any, X: Array, y: Array) -> Refits:
        # The mean would follow an outlier, and the refit without that row would lose its digits.
        origin = jnp.sort(jax.lax.stop_gradient(X[:FEWEST_ROWS]), axis=0)[FEWEST_ROWS // 2]
        # A value that is not finite fails the refits that keep it through their scaling, and no others.
        shifted = jnp.where(jnp.isfinite(X - origin[None]), X - origin[None], 0)
        # Half way to the largest value, so that products stay in range both with that value and without it.
        largest = jnp.max(jnp.abs(jax.lax.stop_gradient(shifted)), axis=0)
        unit = jnp.where(largest > 0, jnp.sqrt(largest), 1)
        columns = jnp.vstack([shifted.T / unit[:, None], jnp.ones(len(X), X.dtype)])
        return cls(learner, X, y, learner._start(X, y), origin, unit, columns)

    def _outputs(self, kept: Array, inputs: Scaling, blocks: Blocks) -> Array:
        """One refit's outputs on all rows. Rows run along the last axis, which is what a CPU vectorises."""
        at_origin = jnp.sum(blocks[0] * jnp.append(inputs.apply(self.origin), 1)[None], 1, keepdims=True)
        slopes = blocks[0] * jnp.append(self.unit / inputs.scale, 0)[None]
        folded = jnp.where(jnp.arange(len(self.columns)) == len(self.origin), at_origin, slopes)
        extra = (0, -len(self.columns) % 8)  # the gradient is faster in whole vector registers
        values = jnp.pad(folded, [(0, 0), extra]) @ jnp.pad(self.columns, [extra, (0, 0)])
        # As in `_train`, a row left out needs a stand-in.
        values = jnp.where(kept, values, jax.lax.stop_gradient(at_origin))
        for block in blocks[1:]:
            values = block[:, :-1] @ jax.vmap(self.learner.activation, 1, 1)(values) + block[:, -1:]
        return values.T

    @cached_jit
    def _model(self, kept: Array) -> "NetworkModel":
        outputs = functools.partial(self._outputs, kept)
        return self.learner._train(self.X, self.y, kept.astype(self.X.dtype), None, self.start, outputs)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        if removed.width > 2:
            return super().without(removed, at)
        return self.predictions_of(jax.vmap(self._model)(removed.kept), removed, at)

    def refit_cost(self, width: int) -> Work:
        if width > 2:
            return super().refit_cost(width)
        cost = cost_of(self._model, jax.ShapeDtypeStruct((self.n,), bool))
        tile = batch_size(cost)
        if Device.current().is_cpu:
            layer_bytes = self.n * max(map(len, self.start)) * self.columns.dtype.itemsize
            tile = min(tile, max(1, _CPU_LAYER_BYTES // layer_bytes))
        return Work(tile, tile, cost.flops, options=XLA_FAST_COMPILE)


class NetworkModel(NamedTuple):
    """`network.params` lists each layer's weights and biases, which act between the two scalings."""

    network: TrainedModel
    inputs: Scaling
    outputs: Scaling


class _Network(Descent):
    hidden: tuple[int, ...] = (32,)
    alpha: float = 3.0
    learning_rate: float = 0.03
    steps: int = 300
    seed: int | Array = field(static=is_one_integer, default=0)
    activation: Callable[[Numeric], Array] = field(
        static=True, default=jax.lax.tanh, kw_only=True, repr=False
    )
    batch_size: int | None = field(default=None, kw_only=True)

    refits_are_fits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hidden, tuple):
            object.__setattr__(self, "hidden", (self.hidden,))
        for width in self.hidden:
            COUNT.require(self, "width in hidden", width)
        if not callable(self.activation):
            raise TypeError(f"activation must be a function, such as jax.nn.gelu; got {self.activation!r}.")

    def _output_shape(self, y: Array) -> tuple[int, ...]:
        if self.output == "value":
            return jnp.shape(y)[1:]
        count = self.class_count(y)
        return () if count == 2 else (count,)

    def _start(self, X: Array, y: Array) -> Blocks:
        shapes = list(itertools.pairwise((X.shape[1], *self.hidden, math.prod(self._output_shape(y)))))
        sizes = [(a + 1) * b for a, b in shapes]
        # One float32 draw: both precisions start from the same network.
        draws = jax.random.uniform(keys(self.seed)[0], (sum(sizes),), jnp.float32, -1)
        parts = zip(jnp.split(draws, np.cumsum(sizes)[:-1]), shapes, strict=True)
        blocks = [part.reshape(-1, b) * (3 / a) ** 0.5 for part, (a, b) in parts]
        # A last layer of zeros starts at the constant model, which training then has to beat.
        blocks[-1] = jnp.zeros_like(blocks[-1])
        return [block.T.astype(X.dtype) for block in blocks]

    def _forward(self, layers: PyTree, x: Array) -> Array:
        for matrix, bias in layers[:-1]:
            x = self.activation(x @ matrix + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def _train(
        self,
        X: Array,
        y: Array,
        weights: Array | None,
        rows: RowNumbers | None,
        start: Blocks,
        on_all_rows: Callable[[Scaling, Blocks], Array] | None = None,
    ) -> NetworkModel:
        """`on_all_rows(inputs, blocks)`, if given, replaces `_forward` on the standardised X."""
        import optax

        if weights is not None:
            # A row left out may overflow, which its weight would not cancel, so a kept one stands in for it.
            X, y = (
                jnp.where(expand_to(weights > 0, each), each, each[jnp.argmax(weights)])
                for each in (X, jnp.asarray(y))
            )
        inputs = scaling_of(X, weights)
        loss: Loss
        if self.output == "value":
            y = jnp.asarray(y, X.dtype)
            outputs = scaling_of(y, weights)
            y = outputs.apply(y)
            loss = Squared()
        else:
            ones = jnp.ones(self._output_shape(y), X.dtype)
            outputs = Scaling(0 * ones, ones)
            y = jnp.asarray(y)
            loss = Log(output="logits")

        def losses(params: PyTree, batch: Batch) -> Array:
            if on_all_rows is not None:
                return jax.vmap(loss)(on_all_rows(inputs, params), batch.y)
            return jax.vmap(lambda x, y: loss(self._forward(params, x), y))(batch.X, batch.y)

        # At a constant rate and with a tiny epsilon, Adam jitters, and refits would differ by that noise.
        # `eps` changes no sum; at 0, XLA would take a reciprocal root, which is slow on a CPU.
        rate = optax.cosine_decay_schedule(self.learning_rate, self.steps)
        adam = optax.adam(rate, eps=1e-30, eps_root=1e-6)
        # Through `_forward`, the gradient of a block would transpose the hidden values at every step.
        first = _layers(start) if on_all_rows is None else start
        params, initial, final = self._descend(first, losses, adam, inputs.apply(X), y, weights, rows)
        layers = params if on_all_rows is None else _layers(params)
        network = TrainedModel.of(layers, X.dtype).replace(initial=initial, final=final)
        return NetworkModel(network, inputs, outputs)

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, rows: RowNumbers | None = None
    ) -> NetworkModel:
        X, weights = self._read_table(X, y, weights)
        return self._train(X, y, weights, rows, self._start(X, y))

    fit_weighted = fit

    def predict(self, model: NetworkModel, x: Array) -> Array:
        mean, scale = model.outputs
        return self._forward(model.network.params, model.inputs.apply(x)).reshape(mean.shape) * scale + mean

    def converged(self, model: NetworkModel) -> Array:
        return super().converged(model.network)

    def refits(self, X: Array, y: Array) -> Refits:
        if self.batch_size is not None or row_count(X) < FEWEST_ROWS:
            return super().refits(X, y)
        return NetworkRefits.of(self, self._read_table(X, y)[0], y)


class MLP(_Network):
    """A fully connected network for regression, with layers of the widths in `hidden`. `y` may have columns.

    Each fit standardises X and y, then takes `steps` steps of Adam on the summed squared error plus
    `(alpha/2)·‖params‖²`, at a rate that falls from `learning_rate` to 0.
    """


class MLPClassifier(_Network):
    """`MLP` on the log loss, with one logit for two classes and otherwise one for each class."""

    alpha: float = 1.0

    output = "logits"
