"""Traces of the user's code: telling two apart, and rewriting what would hang."""

import hashlib
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxstab._runtime.cost import DECOMPOSITIONS, LAPACK_BATCH_WORK, decomposition_work
from jaxstab._runtime.device import Device

# Their other parameters are rules for grad and vmap, which are new functions in every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
# For the others, such as an SVD, jaxlib counts up to ten times the work.
_CHEAP_DECOMPOSITIONS = ("lu", "cholesky", "triangular_solve")


def digest(value: Any) -> Hashable:
    """A key for the contents of an array."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, digest(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    steps: list[Hashable] = [tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))]
    for equation in jaxpr.eqns:
        # A reduction keeps the function that it traced, beside the trace.
        parameters = [(key, value) for key, value in equation.params.items() if key != "computation"]
        if equation.primitive.name in _WITH_RULES:
            parameters = [(key, value) for key, value in parameters if isinstance(value, ClosedJaxpr | Jaxpr)]
        atoms = tuple(map(name, (*equation.invars, *equation.outvars)))
        steps.append((equation.primitive, equation.ctx, atoms, fingerprint(tuple(parameters))))
    return (*steps, tuple(map(name, jaxpr.outvars)))


def fingerprint(value: Any) -> Hashable:
    """A key that two jaxprs share only if they compute the same, from the same constants."""
    if isinstance(value, ClosedJaxpr):
        return _of_jaxpr(value.jaxpr), tuple(map(digest, value.consts))
    if isinstance(value, Jaxpr):
        return _of_jaxpr(value)
    if isinstance(value, tuple):
        return tuple(map(fingerprint, value))
    return value if isinstance(value, Hashable) else object()


def _copy_literals(jaxpr: Jaxpr) -> None:
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
                atom.val = np.array(atom.val)
        for inner in jaxprs_in_params(equation.params):
            _copy_literals(inner)


def with_own_constants(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, fit to be kept. While JAX's copy of a NumPy array lives, new traces get it for the array."""
    _copy_literals(jaxpr.jaxpr)
    return jaxpr.replace(consts=[np.array(c) if isinstance(c, np.ndarray) else c for c in jaxpr.consts])


def _batch_shape(equation: Any) -> tuple[int, ...]:
    return max((atom.aval.shape for atom in equation.invars), key=len)[:-2]


def _looped(equation: Any) -> Any:
    """A batched decomposition, as a loop over its matrices."""
    batch = _batch_shape(equation)
    count = math.prod(batch)

    def decompose(operands: list[jax.Array]) -> Any:
        return equation.primitive.bind(*operands, **equation.params)

    def loop(*operands: jax.Array) -> Any:
        stacked = [each.reshape(count, *each.shape[len(batch) :]) for each in operands]
        found = jax.lax.map(decompose, stacked)
        return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), found)

    (call,) = jax.make_jaxpr(jax.jit(loop))(*(atom.aval for atom in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _is_split(equation: Any) -> bool:
    """Whether jaxlib would spread this equation, or one inside it, over its pool of threads."""
    if equation.primitive.name in DECOMPOSITIONS:
        factor = 1 if equation.primitive.name in _CHEAP_DECOMPOSITIONS else 10
        work = factor * decomposition_work(equation)
        return math.prod(_batch_shape(equation)) > 1 and work > LAPACK_BATCH_WORK
    return any(_is_split(each) for inner in jaxprs_in_params(equation.params) for each in inner.eqns)


def _unsplit(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_unsplit(value.jaxpr))
    if isinstance(value, tuple) and any(isinstance(each, ClosedJaxpr | Jaxpr) for each in value):
        return jax.tree.map(_unsplit, value)
    if not isinstance(value, Jaxpr):
        return value

    def rewritten(equation: Any) -> Any:
        if not _is_split(equation):
            return equation
        if equation.primitive.name in DECOMPOSITIONS:
            return _looped(equation)
        return equation.replace(params={key: _unsplit(each) for key, each in equation.params.items()})

    return value.replace(eqns=list(map(rewritten, value.eqns)))


def in_small_batches(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """`jaxpr`, with loops for the batches of LAPACK calls that can deadlock jaxlib 0.10 on a CPU."""
    return _unsplit(jaxpr) if Device.current().is_cpu and jax.__version_info__ < (0, 12) else jaxpr
