"""How functions are compiled, and for how long their programs are kept."""

import collections
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import jax.extend.core
import numpy as np

from jaxstab._core.pytree import is_tracing, not_none
from jaxstab._runtime.call import current_call
from jaxstab._runtime.device import Device, jaxpr_cost, require_unforked
from jaxstab._runtime.precision import on_host, to_host
from jaxstab._runtime.user_code import Snapshot, fingerprint, in_small_batches, user_code, with_own_constants

_T = TypeVar("_T")

CompilerOptions = tuple[tuple[str, Any], ...]
# How many times a program's work counts, or a function of its result's shapes that says so.
Runs = float | Callable[[Any], float]
# Unoptimised machine code compiles three times faster, and runs up to ten times slower.
XLA_UNOPTIMISED: CompilerOptions = (
    ("xla_backend_optimization_level", 0),
    ("xla_cpu_parallel_codegen_split_count", 4),
    ("xla_cpu_use_fusion_emitters", False),
)
# XLA:CPU uses half of an AVX-512 register unless told otherwise.
XLA_WIDE_VECTORS: CompilerOptions = (("xla_cpu_prefer_vector_width", 512),)
# The older code generator compiles up to twice as fast, but leaves some loops, such as a tanh's, scalar.
XLA_FAST_COMPILE: CompilerOptions = (*XLA_WIDE_VECTORS, ("xla_cpu_use_fusion_emitters", False))
# Enough for long loops of small steps.
XLA_LEVEL_1: CompilerOptions = (*XLA_WIDE_VECTORS, ("xla_backend_optimization_level", 1))
# Both savings, for a program of very many small steps.
XLA_FAST_LEVEL_1: CompilerOptions = (*XLA_LEVEL_1, ("xla_cpu_use_fusion_emitters", False))
# For a program that already runs on every core, splitting its operations among them only adds waits.
XLA_ONE_THREAD: CompilerOptions = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
# Up to this many array entries, the slower code of each costs about a millisecond.
_UNOPTIMISED_ENTRIES = 2e6
_FAST_COMPILE_ENTRIES = 3e7
# Beyond this many entries in an array, XLA's fused passes repay their compilation.
_NUMPY_ENTRIES = 2**15
# Programs kept for each function, and in `_returning`.
_RECENT = 20
_RETURNING = 128


@functools.cache
def supported(options: CompilerOptions) -> dict[str, Any]:
    """The longest prefix of these CPU options that this XLA knows; they are no stable interface."""
    for count in range(len(options), 0, -1):
        try:
            jax.jit(lambda: None).lower().compile(dict(options[:count]))
        except jax.errors.JaxRuntimeError:
            continue
        return dict(options[:count])
    return {}


class _Latest(collections.OrderedDict):
    """The `size` entries that were last put in."""

    def __init__(self, size: int) -> None:
        self.size = size

    def put(self, key: Hashable, value: Any) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self.size:
            self.popitem(last=False)


_lock = threading.Lock()
# Programs that were wanted again after their function had dropped them, as in a loop over many sizes.
_returning = _Latest(_RETURNING)


class cached_jit(Generic[_T]):
    """`jax.jit`, with a bounded number of programs, each optimised only if its work repays that.

    JAX keeps every program of a jitted function, and each holds memory mappings, of which Linux allows
    65,530. So each signature gets a function of its own, which takes its program with it when dropped.
    A call whose arguments hold `HostData` runs eagerly, and one that holds the user's code is `_Retraced`.
    """

    def __init__(
        self,
        function: Callable[..., _T],
        *,
        static_argnames: tuple[str, ...] = (),
        donate_argnums: tuple[int, ...] = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static = static_argnames
        self._jit = functools.partial(jax.jit, static_argnames=static_argnames, donate_argnums=donate_argnums)
        self._parameters = list(inspect.signature(function).parameters)
        self._recent = _Latest(_RECENT)
        self._seen = _Latest(_RETURNING)

    @staticmethod
    def static(*names: str) -> Callable[..., "cached_jit"]:
        """The decorator for a function whose arguments of these names are static."""
        return functools.partial(cached_jit, static_argnames=names)

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., _T]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> _T:
        return self.program(args, keywords)(*args, **keywords)

    def program(
        self,
        args: tuple[Any, ...],
        keywords: Any = None,
        *,
        runs: Runs = 1,
        options: CompilerOptions = XLA_WIDE_VECTORS,
    ) -> Callable[..., _T]:
        """What to call on such arguments. Its work counts `runs` times; `options` serve if that is large."""
        keywords = keywords or {}
        named = dict(zip(self._parameters, args, strict=False), **keywords)
        static = tuple(named.pop(name, None) for name in self._static)
        leaves, structure = jax.tree.flatten(named)
        if on_host(leaves):
            return self._function
        require_unforked()
        arrays = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves)
        # Only the outermost jit may carry compiler options.
        options = () if is_tracing() or not Device.current().is_cpu else options

        def build() -> Callable[..., _T]:
            if code := user_code(structure, static):
                return _Retraced(self, code, runs, options)
            own = self._copy()
            if not options:
                return self._jit(own)
            # JAX reuses this trace for the second jit of the same function.
            traced = self._jit(own).trace(*args, **keywords)
            return self._jit(own, compiler_options=supported(_options_for(options, traced, runs)))

        return self._kept((static, structure, arrays, runs, options), build)

    def _kept(self, signature: Hashable, build: Callable[[], Any]) -> Any:
        key = (self, signature)
        with _lock:
            cache = _returning if key in self._seen and key not in self._recent else self._recent
            program = cache.get(key)
        program = program or build()
        with _lock:
            cache.put(key, program)
            self._seen.put(key, None)
        return program

    def _copy(self) -> Callable[..., _T]:
        """The function as a new object, of which JAX has no trace."""

        @functools.wraps(self._function)
        def own(*args: Any, **keywords: Any) -> _T:
            return self._function(*args, **keywords)

        return own

    def _leaves(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """The arrays among the arguments, in the order of a trace's inputs."""
        named = [*zip(self._parameters, args, strict=False), *sorted(keywords.items())]
        return jax.tree.leaves([value for name, value in named if name not in self._static])


def _options_for(options: CompilerOptions, traced: Any, runs: Runs) -> CompilerOptions:
    """`options`, or ones that compile faster if the program's work is small."""
    entries = jaxpr_cost(traced.jaxpr.jaxpr).entries * (runs(traced.out_info) if callable(runs) else runs)
    if entries <= _UNOPTIMISED_ENTRIES:
        return XLA_UNOPTIMISED
    return XLA_FAST_COMPILE if entries <= _FAST_COMPILE_ENTRIES else options


@jax.tree_util.register_static
class _Settings:
    """Stands for one state of the settings that a trace depends on. JAX tells them apart only in `jit`."""


_settings = jax.jit(lambda: _Settings())


@dataclasses.dataclass(eq=False)
class _Retraced:
    """A program that holds the user's `code`, whose outer variables may change between calls.

    It is traced again if they may have changed, and compiled only if no kept program has that trace.
    """

    _jitted: cached_jit
    _code: tuple[Any, ...]
    _runs: Runs
    _options: CompilerOptions
    # The variables as they last were, and the programs that were traced with them.
    _latest: tuple[Snapshot, dict[Any, Any]] | None = None

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.resolved(args, keywords)(*args, **keywords)

    def _programs(self) -> dict[Any, Any]:
        """The programs for the variables as they are now. If changes cannot be seen, they last one call."""
        memo = current_call().memo
        names = tuple(map(id, self._code))
        if names not in memo:
            memo[names] = Snapshot(self._code)
        if memo[names].key is None:
            return memo.setdefault(self, {})
        latest = self._latest
        if latest is None or latest[0].key != memo[names].key:
            latest = self._latest = (memo[names], {})
        return latest[1]

    def traced(self, args: tuple[Any, ...], keywords: Any) -> tuple[Any, Any]:
        """The output's shapes with the current variables, and the flat program unless they hold a tracer."""
        jitted = self._jitted
        programs = self._programs()
        leaves = jitted._leaves(args, keywords)
        with jax.core.eval_context():
            key = (_settings(), *map(jax.typeof, leaves))
        if key not in programs:
            traced = jitted._jit(jitted._copy()).trace(*args, **keywords)
            if len(traced.jaxpr.in_avals) > len(leaves):
                return traced.out_info, None
            # A trace that lived on would keep JAX's converted copies of the user's arrays in use.
            programs[key] = traced.out_info, self._shared(traced)
        return programs[key]

    def resolved(self, args: tuple[Any, ...], keywords: Any, *, compiled: bool = False) -> Callable[..., Any]:
        """The program for the variables as they are now."""
        jitted = self._jitted
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return jitted._function
        shapes, flat = self.traced(args, keywords)
        if flat is None:
            return jitted._jit(jitted._copy())
        flat = executable(flat, *jitted._leaves(args, keywords)) if compiled else flat
        structure = jax.tree.structure(shapes)
        return lambda *args, **keywords: jax.tree.unflatten(structure, flat(*jitted._leaves(args, keywords)))

    def _shared(self, traced: Any) -> Any:
        options = self._options and _options_for(self._options, traced, self._runs)
        donated = tuple(k for k, info in enumerate(jax.tree.leaves(traced.args_info)) if info.donated)
        # A fingerprint leaves out custom derivatives, which a caller's grad may yet use.
        owner = self if is_tracing() else None

        def build() -> Any:
            jaxpr = in_small_batches(with_own_constants(traced.jaxpr))
            function = functools.partial(jax.extend.core.jaxpr_as_fun(jaxpr))
            function.__name__ = traced.fun_name  # type: ignore[attr-defined]
            return jax.jit(function, donate_argnums=donated, compiler_options=supported(options) or None)

        return self._jitted._kept((fingerprint(traced.jaxpr), options, donated, owner), build)


def output_shapes(program: Any, *args: Any) -> Any:
    """The shapes of a program's outputs, from the trace that a call then reuses."""
    if isinstance(program, _Retraced):
        return program.traced(args, {})[0]
    return program.trace(*args).out_info


def executable(program: Any, *args: Any) -> Callable[..., Any]:
    """A program compiled here, for other threads: they would trace it under settings of their own."""
    if isinstance(program, _Retraced):
        return program.resolved(args, {}, compiled=True)
    traced = program.trace(*args)
    # The latest is kept with the program, and dropped with it.
    jaxpr, compiled = getattr(program, "latest", (None, None))
    if jaxpr is not traced.jaxpr:
        compiled = traced.lower().compile()
        program.latest = traced.jaxpr, compiled
    return not_none(compiled)


def numpy_or_jit(function: Callable[..., _T], **options: Any) -> Callable[..., _T]:
    """`cached_jit` of a function that uses `namespace`. Small untraced arrays go to NumPy instead."""
    jitted = cached_jit(function, **options)

    @functools.wraps(function)
    def call(*args: Any) -> _T:
        leaves = jax.tree.leaves(args)
        if is_tracing() or any(getattr(leaf, "size", 1) > _NUMPY_ENTRIES for leaf in leaves):
            return jitted(*args)
        if any(isinstance(leaf, jax.Array) for leaf in leaves):
            args = to_host(args)
        with np.errstate(all="ignore"):  # as in JAX, what is not finite is data
            return function(*args)

    return call
