"""The precision that a call and its derivatives compute in, and how results return to the host."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxstab._core.pytree import PyTree, is_concrete, is_float, is_tracing
from jaxstab._runtime.device import Device
from jaxstab._runtime.user_code import user_code

_T = TypeVar("_T")
# Up to this many rows, one fit takes about a second at most.
_LONG_AXIS = 2048


class NeedsFloat64(ValueError):
    """Data that float32 cannot hold."""


class HostData:
    """A table as the user passed it, for a learner that runs outside JAX. It is one opaque leaf."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.shape = tuple(table.shape) if hasattr(table, "shape") else (len(table),)


def on_host(tree: PyTree) -> bool:
    return any(isinstance(leaf, HostData) for leaf in jax.tree.leaves(tree))


def own_dtype(data: PyTree) -> np.dtype:
    """float32 if all the float arrays in `data` are that or narrower, and otherwise float64."""
    arrays = (leaf for leaf in jax.tree.leaves(data) if hasattr(leaf, "dtype") and is_float(leaf))
    return np.dtype(np.float32 if max((a.dtype.itemsize for a in arrays), default=8) <= 4 else np.float64)


def working_dtype(data: PyTree, dtype: Any = None, device: Device | None = None) -> np.dtype:
    """`dtype` if it is given, and otherwise that of `data`, as far as the device and JAX's mode allow."""
    device = device or Device.current()
    is_narrow = not device.has_float64 or (is_tracing() and not jax.config.read("jax_enable_x64"))
    widest = np.dtype(np.float32 if is_narrow else np.float64)
    if dtype is None:
        return min(own_dtype(data), widest)
    dtype = np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}.")
    if dtype == np.float64 and not device.has_float64:
        raise ValueError(
            f"This call needs float64, which the {device.handle.platform} back end lacks. Ask for float32, "
            'or make the call inside `with jax.default_device("cpu"):`, on NumPy data.'
        )
    if dtype.itemsize > widest.itemsize:
        raise ValueError(
            "dtype=float64 inside your own jit, vmap or grad needs JAX's 64-bit mode: "
            'call jax.config.update("jax_enable_x64", True) first.'
        )
    return dtype


def cast(tree: PyTree, dtype: Any) -> PyTree:
    """Give float leaves this dtype. Concrete ones are cast by NumPy, which compiles nothing."""

    def cast_leaf(leaf: Any) -> Any:
        # JAX 0.10 remembers its float32 copy of an array that a user's jit closed over, by the array's
        # identity, and would hand it to a float64 program. A view is another object.
        leaf = leaf.view() if type(leaf) is np.ndarray else leaf
        if not is_float(leaf):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type:
            return leaf
        return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf, dtype)

    return jax.tree.map(cast_leaf, tree)


def transfers_meant() -> contextlib.AbstractContextManager[Any]:
    """A plain call reads its data and returns its results on the host, whatever the transfer guard."""
    return jax.transfer_guard("allow")


@contextlib.contextmanager
def computing_in(dtype: Any, device: Device | None = None) -> Iterator[None]:
    """Scope 64-bit mode if `dtype` needs it, and forbid TF32 products, also inside a user's `fit`."""
    with contextlib.ExitStack() as stack:
        if device is not None and device != Device.current():
            stack.enter_context(jax.default_device(device.handle))
        if dtype == np.float64 and not is_tracing():
            stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(transfers_meant())
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "Out of memory" not in str(error):
                raise
            raise MemoryError(f"{error} Use fewer rows, a smaller tile=, or float32.") from error


def interruptibly(tree: _T) -> _T:
    """`tree`, once its large arrays have been computed. JAX's own wait does not answer Ctrl-C."""
    started = time.perf_counter()
    for leaf in jax.tree.leaves(tree):
        is_large = isinstance(leaf, jax.Array) and max(leaf.shape, default=0) > _LONG_AXIS
        while is_large and is_concrete(leaf) and not leaf.is_ready():
            time.sleep(min(2e-4 + (time.perf_counter() - started) / 20, 0.1))
    return tree


def _needs_conversion(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array):
        return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return type(leaf) is np.ndarray and leaf.ndim == 0


def to_host(tree: _T) -> _T:
    """NumPy leaves after a plain call, since float64 JAX arrays break outside the 64-bit scope."""
    if is_tracing():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    moving = {k: leaf for k, leaf in enumerate(leaves) if _needs_conversion(leaf)}
    if not moving:
        return tree
    with transfers_meant():
        for k, copy in jax.device_get(moving).items():
            leaves[k] = copy[()]
    return jax.tree.unflatten(structure, leaves)


def evaluate(function: Callable[..., _T], *args: PyTree, like: PyTree = None) -> _T:
    """Call `function` on pytrees in the precision of `like` (or else theirs), and return to the host."""
    device = Device.holding(args)
    dtype = working_dtype(args if like is None else like, device=device)
    with computing_in(dtype, device):
        return to_host(function(*cast(args, dtype)))


def forward_if_scalar(function: Callable[..., _T], *args: PyTree) -> _T:
    """`function(*args)`. Differentiated in a single number, it is linearised once and then only scaled."""
    # A user's function may close over a tracer, which a custom derivative cannot see.
    if not is_tracing() or user_code(jax.tree.structure(args)):
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    # Inside `jit`, `custom_jvp` fails an assertion on a NumPy array that came straight from `vmap`.
    traced = {k: jnp.copy(leaf) for k, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    fixed = {k: leaf for k, leaf in enumerate(leaves) if k not in traced}

    def at(values: dict[int, Any]) -> _T:
        return function(*jax.tree.unflatten(structure, jax.tree.leaves(fixed | values)))

    def rule(primals: tuple[dict[int, Any]], tangents: tuple[dict[int, Any]]) -> tuple[_T, _T]:
        moving = {k: t for k, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        point = ({k: primals[0][k] for k in moving},)

        def moved(values: dict[int, Any]) -> _T:
            return at(primals[0] | values)

        with computing_in(np.float32):
            if [tangent.shape for tangent in moving.values()] != [()]:
                return jax.jvp(moved, point, (moving,))
            ((k, tangent),) = moving.items()
            result, slopes = jax.jvp(moved, point, ({k: np.ones((), tangent.dtype)},))
        return result, jax.tree.map(lambda s: s * tangent.astype(s.dtype) if is_float(s) else s, slopes)

    wrapped = jax.custom_jvp(at)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(traced)
