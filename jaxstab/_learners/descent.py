"""Any differentiable model trained by optax from a fixed key."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import RowNumbers
from jaxstab._contracts.learner import OUTPUTS, Learner, float_dtype
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE, POSITIVE
from jaxstab._core.pytree import (
    Array,
    Module,
    Numeric,
    PyTree,
    evolve,
    field,
    is_concrete,
    is_float,
    row_count,
    take,
    tree_where,
)
from jaxstab._learners.base import BuiltInLearner, optional_weights
from jaxstab.losses import Loss, ZeroOne


def _is_key(seed: Any) -> bool:
    return isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)


def is_one_integer(seed: Any) -> bool:
    """Such a seed is static, so that `jax.grad` can be taken in the whole learner."""
    return is_concrete(seed) and not _is_key(seed) and np.ndim(seed) == 0


def keys(seed: Any) -> Array:
    """One key for the starting point, and one for the steps."""
    if jnp.ndim(seed) != 0:
        raise ValueError(
            f"seed must be one integer or jax.random.key; got shape {jnp.shape(seed)}. vmap over them."
        )
    return jax.random.split(seed if _is_key(seed) else jax.random.key(seed))


class Urn(Module):
    """Draws among the rows that a fit keeps. `kept` lists their places in its X, and `count` counts them.

    `place` says for each row of the full data where it stands in X, or −1 if it is left out.
    """

    place: Array
    kept: Array
    count: Array

    @staticmethod
    def of(rows: RowNumbers, weights: Array | None) -> "Urn":
        places = jnp.arange(len(rows.numbers), dtype=jnp.int32)
        is_kept = jnp.ones(len(places), bool) if weights is None else weights > 0
        place = jnp.full(rows.total, -1, jnp.int32).at[rows.numbers].set(jnp.where(is_kept, places, -1))
        kept = places if weights is None else jnp.argsort(~is_kept, stable=True).astype(jnp.int32)
        return Urn(place, kept, jnp.sum(is_kept, dtype=jnp.float32))

    def draw(self, key: Array, size: int) -> Array:
        """Uniform places, with replacement. Only a draw that hits a missing row is made again.

        The second try is among all rows too, so that two refits that both lack a row agree on its stand-in.
        """
        first = jax.random.uniform(key, (size,), jnp.float32)
        second, last = jax.random.uniform(jax.random.fold_in(key, 1), (2, size), jnp.float32)
        drawn = self.kept[(last * self.count).astype(jnp.int32)]
        for shares in (second, first):
            place = self.place[(shares * len(self.place)).astype(jnp.int32)]
            drawn = jnp.where(place < 0, drawn, place)
        return drawn


Step = Callable[[PyTree, Array], PyTree]


def repeat(step: Step, state: PyTree, steps: int) -> PyTree:
    """A loop whose gradient keeps about 2·√steps states, and the intermediate values of one step."""
    root = math.isqrt(steps)
    inner = next((size for size in range(root, root // 2, -1) if steps % size == 0), root)

    def one(state: PyTree, t: Array) -> tuple[PyTree, None]:
        new = step(state, t)
        if steps % inner:
            new = tree_where(t < steps, new, state)
        return new, None

    def several(state: PyTree, times: Array) -> tuple[PyTree, None]:
        return jax.lax.scan(jax.checkpoint(one, prevent_cse=False), state, times)

    times = jnp.arange(steps + -steps % inner, dtype=jnp.int32).reshape(-1, inner)
    return jax.lax.scan(jax.checkpoint(several, prevent_cse=False), state, times)[0]


class Stop(Module):
    """Training ends after `steps[index]` steps."""

    steps: tuple[int, ...]
    index: Array

    def params(self, step: Step, state: tuple[PyTree, PyTree]) -> PyTree:
        """The parameters at that step. The loop never sees `index`, so a vmap over it runs once."""
        slots = np.searchsorted(self.steps, np.arange(1, self.steps[-1] + 1)).astype(np.int32)

        def keeping(carry: PyTree, t: Array) -> PyTree:
            state = step(carry[0], t)
            slot = jnp.asarray(slots)[t]
            return state, jax.tree.map(
                lambda kept, new: jax.lax.dynamic_update_index_in_dim(kept, new, slot, 0), carry[1], state[0]
            )

        kept = jax.tree.map(lambda leaf: jnp.zeros((len(self.steps), *leaf.shape), leaf.dtype), state[0])
        return take(repeat(keeping, (state, kept), self.steps[-1])[1], self.index)


# Training has diverged if it ends with the objective this share above where it began.
_RISE_ALLOWED = 0.1


class TrainedModel(Module):
    """`params` is the trained pytree; `initial` and `final` are the objective before and after training."""

    _trained: Sequence[Array | None] = field(static=False, repr=False)
    _fixed: Sequence[Array | None] = field(static=False, repr=False)
    # The tree's structure and its leaves that are no arrays, such as an Equinox model's activations.
    _skeleton: Any = field(static=True, repr=False)
    initial: Array | None = None
    final: Array | None = None

    @staticmethod
    def of(params: PyTree, dtype: Any) -> "TrainedModel":
        leaves, structure = jax.tree.flatten(params)
        trained = [
            jnp.asarray(leaf, dtype) if _is_array(leaf) and is_float(leaf) else None for leaf in leaves
        ]
        if all(leaf is None for leaf in trained):
            raise ValueError(f"init must return a pytree with float arrays to train; got {params!r}.")
        fixed = [leaf if _is_array(leaf) and not is_float(leaf) else None for leaf in leaves]
        others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return TrainedModel(trained, fixed, (structure, others))

    def _with(self, trained: Sequence[Array | None]) -> PyTree:
        structure, others = self._skeleton
        choices = zip(trained, self._fixed, others, strict=True)
        return structure.unflatten([next(leaf for leaf in each if leaf is not None) for each in choices])

    @property
    def params(self) -> PyTree:
        return self._with(self._trained)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _adam(learning_rate: Any) -> Any:
    import optax

    # With the epsilon inside the root, a step is differentiable even where a gradient is 0.
    return optax.adam(learning_rate, eps=0.0, eps_root=1e-12)


class Batch(NamedTuple):
    """The rows of one step, with their `numbers` in the full data, and its `key` if it draws anything."""

    X: PyTree
    y: PyTree
    weights: Array | None
    numbers: Array
    key: Array | None = None


class Descent(BuiltInLearner):
    """Base of the learners trained by descent. Each declares its hyperparameters, in its own order."""

    _stop: Stop | None = field(static=False, default=None, kw_only=True, repr=False)

    _constraints: ClassVar = {
        "learning_rate": POSITIVE,
        "alpha": NON_NEGATIVE,
        "steps": COUNT,
        "batch_size": COUNT,
    }

    @property
    def _is_random(self: Any) -> bool:
        """Whether a step draws anything for the rows."""
        return self.batch_size is not None

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return not self._is_random

    @property
    def fit_metadata(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("weights", "rows") if self._is_random else ("weights",)

    @property
    def training_steps(self: Any) -> int:
        return self.steps

    def stopped_at(self, steps: tuple[int, ...], index: Array) -> Learner:
        return evolve(self, _stop=Stop(steps, index))

    def _descend(
        self: Any,
        start: PyTree,
        losses: Callable[[PyTree, Batch], Array],
        optimizer: Any,
        X: PyTree,
        y: PyTree,
        weights: Array | None,
        rows: RowNumbers | None,
    ) -> tuple[PyTree, Array, Array]:
        """The trained parameters, and the objective before and after training."""
        import optax

        optimizer = optax.with_extra_args_support(optimizer)
        dtype = float_dtype(start)
        rows = rows or RowNumbers.of_all(row_count(X))
        count = row_count(X) if weights is None else jnp.sum(weights)
        whole = Batch(X, y, weights, jnp.asarray(rows.numbers))
        urn = None if self.batch_size is None else Urn.of(rows, weights)
        key = keys(self.seed)[1] if self._is_random else None

        def objective(batch: Batch, params: PyTree) -> Array:
            each = losses(params, batch)
            mean = jnp.mean(each) if batch.weights is None else jnp.sum(batch.weights * each) / count
            penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params))
            return (mean + self.alpha * penalty / (2 * count)).astype(dtype)

        def batch_at(t: Array) -> Batch:
            if key is None:
                return whole
            batch = whole
            own_key = jax.random.fold_in(key, t)
            if urn is not None:
                batch = take(whole, urn.draw(own_key, self.batch_size))
                if batch.weights is not None:  # each draw stands for its share of the rows kept
                    batch = batch._replace(weights=batch.weights * urn.count.astype(dtype) / self.batch_size)
            return batch._replace(key=own_key)

        def step(state: PyTree, t: Array) -> PyTree:
            params, memory = state
            on_batch = functools.partial(objective, batch_at(t))
            value, grad = jax.value_and_grad(on_batch)(params)
            # optax raises floats to the power of its integer count of steps.
            with jax.numpy_dtype_promotion("standard"):
                updates, memory = optimizer.update(
                    grad, memory, params, value=value, grad=grad, value_fn=on_batch
                )
            new = optax.apply_updates(params, updates), memory
            return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), new, state)

        state = start, optimizer.init(start)
        trained = repeat(step, state, self.steps)[0] if self._stop is None else self._stop.params(step, state)
        # A loop compiles the objective once.
        ends = jax.tree.map(lambda *leaves: jnp.stack(leaves), start, trained)
        initial, final = jax.lax.map(functools.partial(objective, whole), ends)
        return trained, initial, final

    def converged(self, model: Any) -> Array:
        highest = model.initial + _RISE_ALLOWED * abs(model.initial)
        return jnp.isfinite(model.final) & (model.final <= highest)


class GradientLearner(Descent):
    """Takes `steps` steps on `(Σ objective(apply(params, x), y) + (alpha/2)·‖params‖²) / rows`.

    Args:
        init: `init(key, x) -> params`, any pytree whose float arrays are to be trained, such as an Equinox
            model. `x` is an input of zeros, for its shape.
        apply: `apply(params, x)`, the output on one input. If it has a parameter `key`, for dropout, that
            gets a key in training, and otherwise its default or None.
        objective: one of `js.losses`, or a function `objective(output, y)` of one row.
        optimizer: a function from the learning rate to an optax optimiser, such as `optax.sgd`. Adam if None.
        learning_rate, steps: every refit takes exactly this many steps.
        seed: an integer or a key, which every refit starts from. It may be traced.
        alpha: weight decay, as a penalty on the summed objective.
        batch_size: rows drawn, with replacement, for each step. All of them if None.
        output: what `apply` returns: "value", "logits", "probabilities" or "margin".

    A fit is flagged if its objective ends not finite, or over 10% above where it began.
    """

    init: Callable[[Array, PyTree], PyTree]
    apply: Callable[..., Array]
    objective: Callable[[Array, PyTree], Array]
    optimizer: Callable[[Numeric], Any] | None = None
    learning_rate: float = 0.01
    steps: int = 200
    seed: int | Array = field(static=is_one_integer, default=0)
    alpha: float = field(default=0.0, kw_only=True)
    batch_size: int | None = field(default=None, kw_only=True)
    output: str = field(default="value", kw_only=True)  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("init", "apply", "objective"):
            if not callable(getattr(self, name)):
                raise TypeError(f"GradientLearner's {name} must be a function; got {getattr(self, name)!r}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                "optimizer must be a function of the learning rate: pass optax.sgd, not optax.sgd(0.1), "
                "and give the rate as learning_rate=."
            )
        if self.output not in OUTPUTS:
            raise ValueError(f"output must be one of {OUTPUTS}; got {self.output!r}.")
        if isinstance(self.objective, ZeroOne):
            raise ValueError("The 0-1 loss has no gradient to train on. Use Log or Hinge as the objective.")

    @property
    def _key_parameter(self) -> inspect.Parameter | None:
        return inspect.signature(self.apply).parameters.get("key")

    @property
    def _is_random(self) -> bool:
        return self.batch_size is not None or self._key_parameter is not None

    def _output(self, params: PyTree, x: PyTree, key: Array | None = None) -> Array:
        parameter = self._key_parameter
        if parameter is None or (key is None and parameter.default is not parameter.empty):
            return self.apply(params, x)
        return self.apply(params, x, key=key)

    def fit(
        self, X: PyTree, y: PyTree, weights: Array | None = None, rows: RowNumbers | None = None
    ) -> TrainedModel:
        self._require_scalars()
        X, y = jax.tree.map(jnp.asarray, (X, y))
        dtype = float_dtype(X, y)
        loss = self.objective if isinstance(self.objective, Loss) else Loss(self.objective)
        loss = loss._for_output(self.output)
        # Zeros, so that no row can reach a fit that leaves it out.
        blank = jax.tree.map(jnp.zeros_like, take(X, 0))
        start = TrainedModel.of(self.init(keys(self.seed)[0], blank), dtype)

        def losses(trained: Sequence[Array | None], batch: Batch) -> Array:
            params = start._with(trained)
            by_row = None
            if batch.key is not None and self._key_parameter is not None:
                # A row's key depends on the step and on its number in the full data alone.
                key = jax.random.fold_in(batch.key, 2)
                by_row = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.numbers)
            return jax.vmap(lambda x, y, key: loss(self._output(params, x, key), y))(batch.X, batch.y, by_row)

        optimizer = (self.optimizer or _adam)(self.learning_rate)
        weights = optional_weights(self, weights, dtype)
        trained, initial, final = self._descend(start._trained, losses, optimizer, X, y, weights, rows)
        return start.replace(_trained=trained, initial=initial, final=final)

    fit_weighted = fit

    may_predict_pytrees = True

    def predict(self, model: TrainedModel, x: PyTree) -> PyTree:
        return self._output(model.params, x)
