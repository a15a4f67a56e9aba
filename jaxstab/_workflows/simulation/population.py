"""Where a simulation's rows come from: a function of a key, or a table taken as the population."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, row_count, take
from jaxstab._core.tracing import is_concrete, is_tracing
from jaxstab._data.checks import NOT_FINITE_DATA, UNKNOWN_LABEL
from jaxstab._data.problem import Problem, check_learner_type, open_problem, prepare
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import computing_in, to_host, working_dtype

PILOT_ROWS = 4096
# The rows that are shared by all repeats have a stream of their own.
_SHARED_STREAM = np.uint32(2**32 - 1)
# Named, since under vmap some generators give streams that depend on the batch. Philox is faster on a CPU,
# but in JAX 0.10 does not compile for a mesh of several devices.
_GENERATOR = "threefry2x32"


def seed_of(key: Any) -> Array:
    """Two words from a JAX key or an integer."""
    if isinstance(key, int):
        return np.array(divmod(key % 2**64, 2**32), np.uint32)
    is_key = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if is_key and key.shape == ():
        key = jax.random.key_data(key)
    elif not is_key and getattr(key, "shape", None) == () and key.dtype.kind in "iu":
        return jnp.stack([jnp.zeros_like(key), key]).astype(jnp.uint32)
    elif getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (4,)):
        raise TypeError(f"key must be one JAX key, an integer or None; got {key!r}.")
    words = np.asarray(key) if is_concrete(key) else key
    return words if len(words) == 2 else words[:2] ^ words[2:]


def anywhere(flags: Flags, rows: str) -> Flags:
    """Each kind as one boolean, with `rows` in place of the rows that it would name."""
    merged = Flags()
    for kind, mask in zip(flags.kinds, flags.masks, strict=True):
        cause = kind.cause.replace("{rows}", rows).replace("{columns}", "some columns")
        unnamed = dataclasses.replace(kind, cause=cause)
        merged = merged.add(unnamed, mask.any(axis=-1, keepdims=True))
    return merged


class Population(Module):
    """`draw(key, n)`, or the clean rows of a `table` drawn with replacement."""

    seed: Array
    draw: Any = None
    table: PyTree = field(static=False, default=None)

    def key(self, stream: Array | np.uint32) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(self.seed, impl=_GENERATOR), stream)  # type: ignore[arg-type]

    def raw(self, key: Array, size: int) -> PyTree:
        if self.table is not None:
            return take(self.table, jax.random.randint(key, (size,), 0, row_count(self.table), jnp.int32))
        rows = self.draw(key, size)
        if not isinstance(rows, tuple | list) or len(rows) != 2:
            raise TypeError("draw(key, n) must return the pair (X, y), in which y may be None.")
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(rows)]
        if any(shape[:1] != (size,) for shape in shapes):
            raise ValueError(f"draw(key, n) must return n rows, but for n = {size} its shapes were {shapes}.")
        return tuple(rows)

    def cleaned(self, learner: Learner, rows: PyTree, dtype: Any) -> tuple[PyTree, Flags]:
        """Raw rows as the learner takes them, and what is wrong with them."""
        if self.table is not None:
            return rows, Flags()
        problem = prepare(learner, *rows, dtype=dtype, fewest=1)
        others = tuple(k for k in problem.flags.kinds if k not in (NOT_FINITE_DATA, UNKNOWN_LABEL))
        return (problem.X, problem.y), anywhere(problem.flags.without(others), "a drawn row")


@functools.partial(staged, static_argnames=("size",))
def shared_rows(population: Population, size: int) -> PyTree:
    key = population.key(_SHARED_STREAM)
    try:
        traced = jax.make_jaxpr(lambda key: population.raw(key, size))(key).jaxpr
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "draw must be traceable by JAX. To simulate from NumPy code, generate one large table with it "
            "and pass that as (X, y)."
        ) from error
    if not any(used is traced.invars[0] for equation in traced.eqns for used in equation.invars):
        raise ValueError("draw never uses its key, so every repeat would be the same. Draw with jax.random.")
    return population.raw(key, size)


def read_population(
    learner: Learner, draw: Any, loss: Any, key: Any, rows: int, classes: Any, dtype: Any
) -> tuple[Population, Problem]:
    """The population, and a problem made of its table or of a pilot draw of at least `rows` rows."""
    check_learner_type(learner)
    if isinstance(learner, HostLearner):
        raise TypeError(
            "simulate batches its repeats inside JAX, and this learner runs outside it. "
            "Use a built-in learner, or write a js.Learner."
        )
    seed = seed_of(key)
    if not callable(draw):
        if not isinstance(draw, tuple) or len(draw) != 2:
            raise TypeError("draw must be a function draw(key, n) -> (X, y), or a table (X, y).")
        problem = open_problem(learner, *draw, loss, classes=classes, dtype=dtype, fewest=1)
        return Population(seed, table=(problem.X, problem.y)), problem
    population = to_host(Population(seed, draw))
    with computing_in(np.float32 if dtype is None else working_dtype((), dtype)):
        pilot = to_host(shared_rows(population, max(rows, PILOT_ROWS)))
    if is_tracing() and learner.output != "value" and classes is None and learner.classes is None:
        # Labels fix shapes, so they are read now, from a draw that no tracer enters unless draw holds one.
        with jax.ensure_compile_time_eval():
            labelled = shared_rows(evolve(population, seed=seed_of(0)), PILOT_ROWS)
            classes = prepare(learner, labelled[0], labelled[1]).learner.classes
    return population, open_problem(learner, pilot[0], pilot[1], loss, classes=classes, dtype=dtype)
