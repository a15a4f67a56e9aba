"""The base of every bound, and the optimisation of its free parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind, worded
from jaxstab._core.numerics import namespace, stop_gradient, unless_failed
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, is_built_in, is_concrete
from jaxstab._results.interval import VACUOUS, Interval, check_delta, check_side, make_interval, weakest
from jaxstab._results.record import unearned
from jaxstab._runtime.compilation import cached_jit, numpy_or_jit
from jaxstab._runtime.precision import evaluate
from jaxstab.bounds._constants import Constants, Inputs, read_constants

# Adam with a short memory moves at its learning rate whatever the gradient's size. So the early steps can
# follow a coordinate some 20 units out towards an edge of the domain, and the late ones fix 5 digits, at a
# kink too. A line search would take fewer steps but several times as long to compile.
_STEPS, _FIRST_RATE, _DECAY = 400, 0.8, 0.968
REACH = 30.0


def descend(radius: Callable[[Array], Array], starts: Array) -> Array:
    """The best point so far at each of Adam's steps, from the start that ends lowest."""
    import optax

    adam = optax.adam(optax.exponential_decay(_FIRST_RATE, 1, _DECAY), b1=0.5, b2=0.7, eps=1e-15)
    rounding = 1 + 16 * jnp.finfo(starts.dtype).eps

    def step(carry: PyTree, _: None) -> tuple[PyTree, Array]:
        point, state, best, least = carry
        value, gradient = jax.value_and_grad(radius)(point)
        relative = gradient / value
        with jax.numpy_dtype_promotion("standard"):  # optax mixes floats with its integer count of steps
            updates, state = adam.update(jnp.where(jnp.isfinite(relative), relative, 0), state)
        # Among values equal to rounding the later point is the better: the gradient resolves more digits.
        best = jnp.where(value <= least * rounding, point, best)
        return (jnp.clip(point + updates, -REACH, REACH), state, best, jnp.fmin(least, value)), best

    def run(start: Array) -> tuple[Array, Array]:
        first = (start, adam.init(start), start, jnp.asarray(jnp.inf, starts.dtype))
        (*_, least), path = jax.lax.scan(step, first, length=_STEPS)
        return path, least

    paths, least = jax.vmap(run)(starts)
    return paths[jnp.argmin(least)]


Radius = Callable[[Array, PyTree], Array]

# A Newton step is about 1 where a coordinate runs out to an edge, and about 0 at a smooth minimum.
_NEAR = 0.1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def at_optimum(radius: Radius, smooth: bool, z: Array, constants: PyTree) -> Array:
    """`z`, which minimises `radius(z, constants)`. If that is `smooth`, no kink is looked for."""
    return z


@at_optimum.defjvp
def _at_optimum_jvp(radius: Radius, smooth: bool, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """Each coordinate keeps its slope at 0, or stays on its kink, or stays out at its edge."""
    optimum = at_optimum(radius, smooth, *primals)
    constants = primals[1]
    z = optimum.ravel()
    identity = np.eye(optimum.size, dtype=optimum.dtype)
    step = float(np.finfo(z.dtype).eps) ** 0.25

    def value(z: Array, constants: PyTree) -> Array:
        return radius(z.reshape(optimum.shape), constants)

    def jumps(z: Array, constants: PyTree) -> Array:
        """For each coordinate, the branch above less the branch below, both continued to `z`."""
        points = z[None, None] + step * np.array([1, 2, -1, -2], z.dtype)[:, None, None] * identity[None]
        above, far_above, below, far_below = jax.vmap(jax.vmap(lambda z: value(z, constants)))(points)
        return 2 * (above - below) - (far_above - far_below)

    def linearised(equations: Radius) -> tuple[Array, Array, Array]:
        """Their Jacobian in `z`, its diagonal held fixed, and their change with the constants."""
        jacobian = jax.jacfwd(equations)(z, constants)
        change = jax.jvp(functools.partial(equations, z), (constants,), tangents[1:])[1]
        return jacobian, stop_gradient(jnp.diag(jacobian)), change

    slope = stop_gradient(jnp.abs(jax.grad(value)(z, constants)))
    hessian, curvature, drift = linearised(jax.grad(value))
    is_flat = slope < _NEAR * curvature
    matrix = jnp.where(is_flat[:, None], hessian, identity)
    drift = jnp.where(is_flat, drift, 0)
    if not smooth:
        turns, turn, kink_drift = linearised(jumps)
        rounding = step * jnp.abs(curvature) + step**3 * stop_gradient(jnp.abs(value(z, constants)))
        # At a minimum on a kink the slope jumps across 0.
        is_kink = (turn > rounding) & (2 * turn > slope)
        matrix = jnp.where(is_kink[:, None], turns, matrix)
        drift = jnp.where(is_kink, kink_drift, drift)
    scale = stop_gradient(jnp.diag(matrix))
    inverse = jnp.linalg.inv(matrix / scale[:, None]) / scale[None]
    return optimum, -jnp.sum(inverse * drift[None], axis=1).reshape(optimum.shape)


_B = TypeVar("_B", bound="Bound")

NO_CENTRE = Kind(
    "no-centre",
    "The constants hold no estimate, so these limits are on the risk minus its estimate",
    "For limits on the risk, use constants.centred(sample).",
    fails=False,
)
ALL_SPENT = Kind("delta-spent", "The constants have already spent all of delta", "Pass a larger delta.")
NO_RADIUS = Kind("no-radius", "The bound has no finite radius on these constants", "Give finite constants.")
NEGATIVE_RADIUS = Kind("negative-radius", "The bound's terms add up to less than 0", "Correct its terms.")


class Bound(Module):
    """A finite-sample bound, as a pytree of its free parameters. Those left as None are optimised.

    Call it as `bound(constants, delta=0.05, side="both")` for an `Interval`.

    A subclass declares its parameters as fields `float | None = None`, sets `name`, lists the parameters in
    `free`, and overrides `terms`; with free parameters, `place` too. The other hooks are optional.

    `read` and `lacks` run on the host, where they may raise but must not compute. The rest run inside jit, on
    one member of a batch. Their `delta` is already less what the constants spent, and `given` is what
    `prepare` returned.
    """

    name: ClassVar[str] = "bound"
    free: ClassVar[tuple[str, ...]] = ()
    # The most that the formula itself may claim. A user's formula claims at most "assumed".
    guarantee: ClassVar[str] = "proved"
    # Parameters that are not scalars, with their number of axes. Any axes before those are a batch.
    _axes: ClassVar[dict[str, int]] = {}
    # An answer of `lacks` that gives an infinite radius with a flag, and does not raise.
    _flagged_lack: ClassVar[str | None] = None

    def __call__(self, constants: Any, *, delta: Numeric, side: str = "both") -> Interval:
        return worded(run_job(_interval, self, constants, delta, side), getattr(constants, "_wording", None))

    def read(self, source: Any, delta: Array) -> Any:
        """The user's argument as an `Inputs`. Override it for another kind of constants."""
        constants = read_constants(source, delta)
        if constants.sampled_sup:
            if self.lacks(certain := constants._without_sampled_sup()) is None:
                return certain
            constants = evolve(constants, guarantee=weakest(constants.guarantee, "plug-in"))
        if (reason := self.lacks(constants)) not in (None, self._flagged_lack):
            raise ValueError(f"{type(self).__name__} {reason}.")
        return constants

    def lacks(self, constants: Constants) -> str | None:
        """Why the bound does not apply to these constants, or None. The default `read` asks."""
        return None

    def prepare(self, constants: Any, delta: Array, side: str) -> Any:
        """Anything that does not depend on the parameters, computed once. By default, the constants."""
        return constants

    def terms(self, given: Any, delta: Array, side: str) -> dict[str, Array]:
        """The parts of the radius, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define terms(self, given, delta, side).")

    def faults(self, given: Any, delta: Array, side: str) -> Flags:
        """Parameters out of their domain, and premises that fail. The radius is then +inf."""
        return Flags()

    def starts(self, given: Any, delta: Array, side: str) -> Array:
        """Starting coordinates, one start along the first axis. The best run wins."""
        return np.zeros((1, *self._shape))

    def place(self, z: Array, given: Any, delta: Array, side: str) -> Self:
        """The bound with each parameter that is None set from the coordinates `z`.

        Every real `z` must land in the domain, with the optimum within about 10 of a start whatever the
        loss's scale, or at an edge that `z` nears exponentially. Derivatives hold such a `z` fixed, so an
        edge that moves with the constants must stay differentiable.
        """
        raise NotImplementedError(f"{type(self).__name__} must define place(self, z, given, delta, side).")

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of the coordinates that `place` takes."""
        return (len(self.free),)

    def _claim(self, of_constants: str) -> str:
        """The guarantee of an interval on constants that have this one."""
        guarantee = weakest(of_constants, self.guarantee)
        return guarantee if is_built_in(type(self)) else unearned(guarantee)

    @property
    def _solves_itself(self) -> bool:
        """Whether `terms` and `faults` optimise on their own, and `_solve` gives the best coordinates."""
        return False

    def _runs_in_numpy(self, constants: Any) -> bool:
        """Whether every hook that these constants reach is written against `namespace`."""
        return False

    def _cleared(self) -> Self:
        return evolve(self, **dict.fromkeys(self.free))


def optimize(bound: _B, constants: Any, *, delta: Numeric, side: str = "both", path: bool = False) -> _B:
    """`bound` with all its free parameters set to minimise the radius. Works under jit, vmap and grad.

    The parameters and the radius have derivatives of any order in the constants. With `path=True` each
    parameter gains a leading axis that holds the best point so far at each of the optimiser's steps, and
    has none.
    """
    if not isinstance(bound, Bound):
        raise TypeError(f"optimize takes a bound, such as js.bounds.EfronStein(); got {bound!r}.")
    return run_job(_path if path else _optimum, bound, constants, delta, side)


def tail_count(side: str) -> int:
    return 2 if side == "both" else 1


def outside_domain(cause: str, inside: Array | bool) -> Flags:
    kind = Kind("outside-domain", cause, "Leave it out to have it optimised.")
    return Flags().add(kind, namespace(inside).logical_not(inside))


def run_job(job: Callable[..., Any], bound: Bound, source: Any, delta: Any, side: str) -> Any:
    delta = check_delta(delta)
    check_side(side)
    constants = bound.read(source, delta)
    if is_concrete((delta, constants.spent)) and np.any(np.asarray(constants.spent) >= delta):
        raise ValueError(f"The constants have spent {constants.spent} of delta = {delta}. Pass a larger one.")
    in_numpy = job is not _path and bound._runs_in_numpy(constants) and not any(_batch_shapes(constants))
    stage = _in_numpy if in_numpy else _compiled
    return evaluate(functools.partial(stage, job, side), bound, constants, delta, like=constants)


def _batch_shapes(module: Bound | Inputs) -> list[tuple[int, ...]]:
    return [
        np.shape(leaf)[: max(np.ndim(leaf) - module._axes.get(path[0].name, 0), 0)]
        for path, leaf in jax.tree.leaves_with_path(module)
    ]


def _over_batch(job: Callable[..., Any], side: str, bound: Bound, constants: Inputs, delta: Array) -> PyTree:
    leaves, structure = jax.tree.flatten((bound, constants))
    shapes = _batch_shapes(bound) + _batch_shapes(constants)
    batch = np.broadcast_shapes(*shapes)

    def member(*leaves: Array) -> PyTree:
        return job(*jax.tree.unflatten(structure, leaves), delta, side)

    for _ in batch:
        member = jax.vmap(member, in_axes=tuple(0 if shape else None for shape in shapes))
    spread = (
        jnp.broadcast_to(leaf, batch + leaf.shape[len(shape) :]) if shape else leaf
        for leaf, shape in zip(leaves, shapes, strict=True)
    )
    return member(*spread)


_compiled = cached_jit(_over_batch, static_argnames=("job", "side"))
_in_numpy = numpy_or_jit(_over_batch, static_argnames=("job", "side"))


def _radius_at(side: str, z: Array, operands: tuple[Bound, PyTree, Array]) -> Array:
    bound, given, delta = operands
    placed = bound.place(z, given, delta, side)
    total = sum(placed.terms(given, delta, side).values())
    return jnp.where(placed.faults(given, delta, side).ok, total, jnp.inf)


def best_start(bound: Bound, starts: Array, given: PyTree, delta: Array, side: str) -> Array:
    """Of the coordinates along the first axis, those with the least radius."""
    if len(starts) == 1:
        return starts[0]
    radii = jax.vmap(functools.partial(_radius_at, side), (0, None))
    return starts[jnp.argmin(radii(*stop_gradient((starts, (bound, given, delta)))))]


def _search(bound: _B, origin: _B, given: PyTree, delta: Array, side: str, path: bool = False) -> _B:
    """Fill the parameters that `bound` leaves out, starting from those of `origin`."""
    radius = functools.partial(_radius_at, side)
    operands = bound, given, delta
    # Nothing differentiable enters the search: its result is differentiated implicitly.
    origin, fixed = stop_gradient((origin, operands))
    if bound._solves_itself and not path:
        z = bound._solve(fixed[1])  # type: ignore[attr-defined]
    else:
        steps = descend(lambda z: radius(z, fixed), jnp.asarray(origin.starts(*fixed[1:], side), delta.dtype))
        z = steps[-1]
    if path:  # the optimiser's steps have no derivative
        steps = unless_failed(np.False_, steps + radius(z, operands), steps)
        return jax.vmap(lambda z: bound.place(z, given, delta, side))(steps)
    if not is_concrete(operands):
        z = at_optimum(radius, bound._solves_itself, z, operands)
    return bound.place(z, given, delta, side)


def _optimum(bound: _B, constants: Inputs, delta: Array, side: str, path: bool = False) -> _B:
    if not bound.free:
        return bound
    level = delta - constants.spent
    return _search(bound._cleared(), bound, bound.prepare(constants, level, side), level, side, path)


_path = functools.partial(_optimum, path=True)


def best_terms(bound: Bound, constants: Inputs, delta: Array, side: str) -> tuple[dict[str, Array], Flags]:
    """The terms and faults of `bound`, with the parameters that it leaves out optimised."""
    given = bound.prepare(constants, delta, side)
    if not bound._solves_itself and any(getattr(bound, name) is None for name in bound.free):
        bound = _search(bound, bound, given, delta, side)
    xp = namespace(delta)
    terms = {name: xp.asarray(term, delta.dtype) for name, term in bound.terms(given, delta, side).items()}
    return terms, bound.faults(given, delta, side)


def _plug_in_limits(constants: Inputs, radius: Numeric, delta: Array) -> tuple[Array, Array] | None:
    """A sample with no loss above 0 has constants of 0. Keep the limits that a missed rare loss allows."""
    xp = namespace(radius)
    low, high = constants.range
    if constants.estimate is None or low < 0 or math.isinf(high):
        return None
    margin = (high - low) * -xp.expm1(xp.log(delta / 2) / constants.n)
    lower, upper = constants.estimate - radius, constants.estimate + radius
    return xp.minimum(lower, high - margin), xp.maximum(upper, low + margin)


def _interval(bound: Bound, constants: Inputs, delta: Array, side: str) -> Interval:
    xp = namespace(delta)
    level = delta - constants.spent
    terms, faults = best_terms(bound, constants, level, side)
    radius = sum(terms.values())

    # Each stage is blamed only if those before it were sound.
    flags = constants._flags
    flags |= constants._faults().add(ALL_SPENT, (level <= 0) & (delta > 0)).where(flags.ok)
    sound_delta = (delta > 0) & (delta < 1)
    flags |= faults.where(flags.ok & sound_delta)
    flags = flags.add(NO_RADIUS, flags.ok & sound_delta & ~xp.isfinite(radius))
    flags = flags.add(NEGATIVE_RADIUS, flags.ok & (radius < 0))

    estimate = constants.estimate
    loss_range = constants.range
    if estimate is None:
        estimate = xp.zeros_like(radius)
        loss_range = -math.inf, math.inf
        flags = flags.add(NO_CENTRE, True)
    guarantee = bound._claim(constants.guarantee)
    interval = make_interval(
        bound.name,
        estimate=estimate,  # type: ignore[arg-type]
        terms={name: unless_failed(flags.ok, term, math.inf) for name, term in terms.items()},
        delta=delta,
        guarantee=guarantee,
        loss_range=loss_range,
        flags=flags,
        side=side,
        limits=_plug_in_limits(constants, radius, delta) if guarantee == "plug-in" else None,
    )
    interval = evolve(interval, _basis=constants._basis)
    if (width := constants._width()) is None:
        return interval
    too_wide = interval.ok & (tail_count(side) * radius >= width)
    flags = interval._flags.add(VACUOUS, too_wide) | constants._if_vacuous.where(too_wide)
    return evolve(interval, vacuous=interval.vacuous | too_wide, _flags=flags)
