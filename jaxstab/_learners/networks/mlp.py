"""A small fully connected network, for regression or classes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits
from jaxstab._contracts.metadata import RowNumbers
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import expand_to
from jaxstab._core.pytree import Array, Numeric, PyTree, field, row_count
from jaxstab._learners.networks.gradient import Descent, GradientLearner, TrainedModel, has_descended
from jaxstab._learners.networks.randomness import is_one_integer, keys
from jaxstab._learners.networks.refits import FEWEST_ROWS, Layers, NetworkRefits
from jaxstab._learners.transforms.standardize import Scaling, scaling_of
from jaxstab.losses import Log, Loss, Squared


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

    def _targets(self, y: Array, weights: Array | None, dtype: Any) -> tuple[Array, Scaling, Loss]:
        """What the network is trained on, the scaling to undo, and the objective."""
        raise NotImplementedError

    def _output_count(self, y: Array) -> int:
        raise NotImplementedError

    def _start(self, X: Array, y: Array) -> Layers:
        shapes = list(itertools.pairwise((jnp.shape(X)[1], *self.hidden, self._output_count(y))))
        sizes = [(a + 1) * b for a, b in shapes]
        # One float32 draw: both precisions start from the same network.
        draws = jax.random.uniform(keys(self.seed)[0], (sum(sizes),), jnp.float32, -1)
        parts = zip(jnp.split(draws, np.cumsum(sizes)[:-1]), shapes, strict=True)
        blocks = [part.reshape(-1, b) * (3 / a) ** 0.5 for part, (a, b) in parts]
        # A last layer of zeros starts at the constant model, which training then has to beat.
        blocks[-1] = jnp.zeros_like(blocks[-1])
        return [(block[:-1], block[-1]) for block in blocks]

    def _forward(self, layers: Layers, x: Array) -> Array:
        for matrix, bias in layers[:-1]:
            x = self.activation(x @ matrix + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def _train(
        self,
        X: Array,
        y: Array,
        weights: Array | None,
        start: PyTree,
        on_all_rows: Callable[[Scaling, PyTree], Array] | None = None,
        rows: RowNumbers | None = None,
    ) -> NetworkModel:
        """`on_all_rows(inputs, params)`, if given, replaces `_forward` on the standardised X."""
        import optax

        if weights is not None:
            # A row left out may overflow, which its weight would not cancel, so a kept one stands in for it.
            X, y = (
                jnp.where(expand_to(weights > 0, each), each, each[jnp.argmax(weights)])
                for each in (X, jnp.asarray(y))
            )
        inputs = scaling_of(X, weights)
        targets, outputs, objective = self._targets(y, weights, X.dtype)

        def optimizer(rate: Numeric) -> Any:
            # At a constant rate and with a tiny epsilon, Adam jitters, and refits would differ by that noise.
            # `eps` changes no sum; at 0, XLA would take a reciprocal root, which is slow on a CPU.
            return optax.adam(optax.cosine_decay_schedule(rate, self.steps), eps=1e-30, eps_root=1e-6)

        trainer = GradientLearner(
            *(lambda key, x: start, self._forward, objective, optimizer),
            *(self.learning_rate, self.steps, self.seed),
            alpha=self.alpha,
            _stop=self._stop,
            batch_size=self.batch_size,
            output=self.output,
        )
        shortcut = None if on_all_rows is None else functools.partial(on_all_rows, inputs)
        return NetworkModel(
            trainer._train(inputs.apply(X), targets, weights, rows, shortcut), inputs, outputs
        )

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, rows: RowNumbers | None = None
    ) -> NetworkModel:
        X, weights = self._read_table(X, y, weights)
        return self._train(X, y, weights, self._start(X, y), rows=rows)

    fit_weighted = fit

    def predict(self, model: NetworkModel, x: Array) -> Array:
        mean, scale = model.outputs
        return self._forward(model.network.params, model.inputs.apply(x)).reshape(mean.shape) * scale + mean

    def converged(self, model: NetworkModel) -> Array:
        return has_descended(model.network)

    def refits(self, X: Array, y: Array) -> Refits:
        if self.batch_size is not None or row_count(X) < FEWEST_ROWS:
            return super().refits(X, y)
        X, _ = self._read_table(X, y)
        return NetworkRefits.of(self, X, y, self._start(X, y))


class MLP(_Network):
    """A fully connected network for regression, with layers of the widths in `hidden`. `y` may have columns.

    Each fit standardises X and y, then takes `steps` steps of Adam on the summed squared error plus
    `(alpha/2)·‖params‖²`, at a rate that falls from `learning_rate` to 0.
    """

    def _targets(self, y: Array, weights: Array | None, dtype: Any) -> tuple[Array, Scaling, Loss]:
        y = jnp.asarray(y, dtype)
        outputs = scaling_of(y, weights)
        return outputs.apply(y), outputs, Squared()

    def _output_count(self, y: Array) -> int:
        return math.prod(jnp.shape(y)[1:])


class MLPClassifier(_Network):
    """`MLP` on the log loss, with one logit for two classes and otherwise one for each class."""

    alpha: float = 1.0

    output = "logits"

    def _targets(self, y: Array, weights: Array | None, dtype: Any) -> tuple[Array, Scaling, Loss]:
        count = self._output_count(y)
        shape = () if count == 1 else (count,)
        return y, Scaling(jnp.zeros(shape, dtype), jnp.ones(shape, dtype)), Log()

    def _output_count(self, y: Array) -> int:
        count = self.class_count(y)
        return 1 if count == 2 else count
