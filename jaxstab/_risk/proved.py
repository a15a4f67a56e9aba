"""Stability constants that are proved for the built-in learners. docs/mathematics.md has the proofs."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab import losses
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import mean_norm, namespace, safe_sqrt
from jaxstab._core.pytree import Array, Module, Numeric, evolve, is_built_in, is_concrete, is_tracing
from jaxstab._data.problem import Problem, bind_loss, check_learner_type, open_problem
from jaxstab._engine.entry import entry_point
from jaxstab._results.interval import Interval
from jaxstab._results.record import Basis, stated_range
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import NeedsFloat64, evaluate
from jaxstab.bounds._choice import Narrowest
from jaxstab.bounds._constants import Constants, Premises, capped, centring_norm

# The loss that each learner's proof is about.
_LOSSES = {
    "Logistic": losses.Log,
    "SVM": losses.Hinge,
    "Ridge": losses.Squared,
    "KernelRidge": losses.Squared,
    "KNNClassifier": losses.ZeroOne,
}
_LOOSEST_TOL = 1e-6
_STATE_ANOTHER = (
    "State a bound that holds for the whole population, or scale the data by a rule fixed in advance."
)
X_TOO_LARGE = Kind("premise", "x_norm is exceeded in {rows}", _STATE_ANOTHER)
Y_TOO_LARGE = Kind("premise", "y_bound is exceeded in {rows}", _STATE_ANOTHER)
NO_PENALTY = Kind("premise", "The proof needs a penalty, but alpha is not positive", "Use alpha > 0.")


def _refuse(reason: str) -> ValueError:
    return ValueError(f"No constants are proved here: {reason}.")


def _family(learner: Any, premises: Any, groups: Any) -> str:
    """The name of the built-in whose proof covers this learner."""
    cls = type(learner)
    base: Any = next(base for base in cls.__mro__ if is_built_in(base))
    if base.__name__ == "Pipeline":
        raise _refuse(
            "a pipeline may fit its steps to the data, which voids every proof. Transform X by a rule fixed "
            "in advance, and pass the last learner alone"
        )
    if base.__name__ not in _LOSSES:
        raise _refuse(f"there is a proof for {', '.join(_LOSSES)}, but not for {cls.__name__}")
    if getattr(learner, "class_weight", None) is not None:
        raise _refuse("the proofs are for rows of equal weight. Leave class_weight out")
    if getattr(learner, "l1_ratio", None) is not None:
        raise _refuse("the proof is for a squared penalty. Leave l1_ratio out")
    for name in sorted(dir(base), key=lambda name: name.startswith("_")):  # blame what the user wrote
        behaviour = name == "output" or (callable(getattr(base, name, None)) and not name.startswith("__"))
        owner = next(owner for owner in cls.__mro__ if name in vars(owner))
        if behaviour and name not in base._field_names and not is_built_in(owner):
            raise _refuse(
                f"{cls.__name__} overrides {name}, so the proof for {base.__name__} does not cover it"
            )
    if not isinstance(premises, Premises):
        raise TypeError(f"premises must be a js.bounds.Premises; got {premises!r}.")
    if groups is not None:
        raise _refuse("the proofs remove one row at a time, not a group")
    return base.__name__


def _check_kernel(kernel: Any) -> None:
    parts = [getattr(kernel, name) for name in getattr(kernel, "_field_names", ())]
    if not (isinstance(kernel, Module) and is_built_in(type(kernel))):
        raise _refuse("the kernel must be one of js.kernels, which are known to be positive definite")
    for part in jax.tree.leaves(parts, is_leaf=callable):
        if callable(part):
            _check_kernel(part)


def _least_penalty(learner: Any) -> Numeric:
    """Larger penalties on other columns amount to shrinking those, which keeps every premise."""
    alpha, _ = learner._constrained("alpha")
    return namespace(alpha).min(alpha) if learner._by_column else alpha


def _check_setting(family: str, learner: Any, loss: losses.Loss, premises: Premises) -> None:
    if type(loss) is not _LOSSES[family]:
        raise _refuse(
            f"the proof for {family} is about js.losses.{_LOSSES[family].__name__}(), clipped or not, and "
            f"says nothing of {type(loss).__name__} loss"
        )
    if family == "KNNClassifier":
        return
    if learner.intercept:
        raise _refuse("an unpenalised intercept voids the proof. Use intercept=False and a constant column")
    if is_concrete(learner.alpha) and not np.all(_least_penalty(learner) > 0):
        raise _refuse("the proof needs a penalty on every column, but alpha is 0")
    if getattr(learner, "tol", 0) > _LOOSEST_TOL:
        raise _refuse(f"the proof is about the exact minimiser, so tol must be at most {_LOOSEST_TOL:g}")
    if getattr(learner, "kernel", None) is not None:
        _check_kernel(learner.kernel)
    if premises.x_norm is None:
        raise _refuse(
            f"{family} needs premises=js.bounds.Premises(x_norm=...), a bound on ‖x‖ or on √k(x, x)"
        )
    if _LOSSES[family] is losses.Squared:
        if premises.y_bound is None and max(premises.y_norms or {0: 0}) < 4:
            raise _refuse(f"{family} needs y_bound, or y_norms of order 4 or higher, among its premises")
    elif learner.classes is None:
        raise _refuse("the constants depend on the number of classes. Without data, pass classes=")
    elif family == "SVM" and learner.class_count(None) > 2:
        raise _refuse("the proof for SVM covers two classes")


def _lipschitz(family: str, learner: Any, premises: Any, n: Array) -> dict[str, Any]:
    """Bousquet and Elisseeff's uniform stability, and the largest loss that the penalty allows."""
    count = learner.class_count(None)
    slope = premises.x_norm * (1.0 if count == 2 else math.sqrt(2))
    loss_at_zero = 1.0 if family == "SVM" else math.log(count)
    weight_norm = jnp.minimum(n * slope / learner.alpha, jnp.sqrt(n * loss_at_zero / learner.alpha))
    margin = slope * weight_norm
    largest = 1 + margin if family == "SVM" else jax.nn.softplus(margin + math.log(count - 1))
    return {"uniform": slope**2 / learner.alpha, "largest_loss": largest}


def _least_squares(learner: Any, premises: Any, n: Array, cap: float) -> dict[str, Any]:
    step = premises.x_norm**2 / learner.alpha
    y_norms = capped(premises.y_norms or {}, premises.y_bound)
    gain = jnp.minimum(n * step, jnp.sqrt(n * step) / 2)
    residuals = {p / 2: (1 + gain) * norm for p, norm in y_norms.items() if p >= 2}
    return {
        "beta": {q: 2 * step * r * jnp.minimum(r, math.sqrt(cap)) for q, r in residuals.items()},
        "spread": {q: centring_norm(q) * r**2 for q, r in residuals.items() if q >= 2},
        "largest_loss": residuals[math.inf] ** 2 if math.inf in residuals else None,
    }


def _neighbours(learner: Any, n: Array) -> dict[str, Any]:
    def norms(size: Array) -> dict[float, Array]:
        chance = jnp.minimum(learner.k / size, 1)
        return {1.0: chance, 2.0: jnp.sqrt(chance)}

    return {"beta": norms(n), "beta_before": norms(n - 1), "averaged": True}


def premise_flags(learner: Any, premises: Premises, X: Array, y: Array) -> Flags:
    def exceeds(norms: Array, limit: Numeric) -> Array:
        # Rows scaled to a norm of exactly the limit pass it by rounding.
        return ~(norms <= limit * (1 + 16 * jnp.finfo(norms.dtype).eps))

    def row_norms(table: Array) -> Array:
        rows = table.reshape(len(table), -1)
        return math.sqrt(rows.shape[1]) * mean_norm(rows, 2)

    flags = Flags()
    kernel = getattr(learner, "kernel", None)
    if premises.x_norm is not None:
        norms = row_norms(X) if kernel is None else safe_sqrt(jax.vmap(kernel)(X, X))
        flags = flags.add(X_TOO_LARGE, exceeds(norms, premises.x_norm))
    limit = capped(premises.y_norms or {}, premises.y_bound).get(math.inf)
    if limit is not None and learner.output == "value":
        flags = flags.add(Y_TOO_LARGE, exceeds(row_norms(y), limit))
    return flags


@cached_jit.static("family", "limits")
def _constants(
    family: str, limits: tuple[float, float], learner: Any, premises: Premises, n: Array, data: Any
) -> Constants:
    flags = Flags() if data is None else premise_flags(learner, premises, *data)
    if family == "KNNClassifier":
        proved = _neighbours(learner, n)
    else:
        learner = evolve(learner, alpha=_least_penalty(learner))
        flags = flags.add(NO_PENALTY, ~(learner.alpha > 0))
        if _LOSSES[family] is losses.Squared:
            proved = _least_squares(learner, premises, n, limits[1])
        else:
            proved = _lipschitz(family, learner, premises, n)
    # A stated range may be open below, but these losses are never negative.
    limits = (max(limits[0], 0.0), limits[1])
    return Constants(n, range=limits, guarantee="proved", spent=jnp.zeros_like(n), **proved, _flags=flags)


@entry_point
def proved_constants(
    learner: Any,
    X: Any = None,
    y: Any = None,
    *,
    loss: Any,
    premises: Premises | None = None,
    n: int | None = None,
    groups: Any = None,
    classes: Any = None,
    dtype: Any = None,
) -> Constants:
    """Constants that hold for every distribution that meets the `premises`, with the guarantee "proved".

    | learner, with `intercept=False` and `alpha > 0` | loss | premises |
    |---|---|---|
    | `Logistic`, `SVM` | `Log`, `Hinge` | `x_norm` |
    | `Ridge`, `KernelRidge` | `Squared` | `x_norm`, and `y_bound` or `y_norms` |
    | `KNNClassifier` | `ZeroOne` | none |

    Pass a sample `X, y`, which is checked against the premises, or only its size `n`. A broken premise
    raises, or is flagged when traced. Hyperparameters, features and scaling must be fixed before the sample
    is seen, which cannot be checked. The result has no estimate: give it one with `centred`.
    `Logistic` and `SVM` need `classes=` or boolean labels, or else the guarantee is "assumed".

    >>> c = js.proved_constants(js.KNNClassifier(k=1), n=10_000, loss=js.losses.ZeroOne())
    >>> print(f"{js.bounds.SecondMoment()(c, delta=0.05).radius:.4f}")
    0.0947
    """
    check_learner_type(learner)
    premises = Premises() if premises is None else premises
    family = _family(learner, premises, groups)
    if (X is None) == (n is None):
        raise ValueError("Pass either the sample X, y or its size n.")

    if X is not None:
        return constants_of(open_problem(learner, X, y, loss, classes=classes, dtype=dtype), premises)
    if is_concrete(n) and not (isinstance(n, numbers.Real) and float(n) >= 2):
        raise ValueError(f"n must be a number of at least 2; got {n!r}.")
    learner = learner if classes is None else learner.replace(classes=classes)
    return _prove(family, learner, bind_loss(loss, learner), premises, n, dtype)


def _prove(
    family: str,
    learner: Any,
    loss: Any,
    premises: Premises,
    n: Any,
    dtype: Any,
    data: Any = None,
    may_lack_class: bool = False,
) -> Constants:
    """The constants, with what they were proved for and what the proof rests on."""
    _check_setting(family, learner, loss, premises)
    like = None if dtype is None else np.zeros((), dtype)
    compute = functools.partial(_constants, family, loss.limits)
    constants = evaluate(compute, learner, premises, n * 1.0, data, like=like)
    rests_on = stated_range(loss)
    if family != "KNNClassifier":
        norm = "‖x‖" if getattr(learner, "kernel", None) is None else "√k(x, x)"
        rests_on[f"{norm} ≤ {{}} in the whole population"] = premises.x_norm
    if _LOSSES[family] is losses.Squared:
        if premises.y_bound is not None:
            rests_on["|y| ≤ {} in the whole population"] = premises.y_bound
        rests_on |= {f"the L{p:g} norm of y is at most {{}}": v for p, v in (premises.y_norms or {}).items()}
    # A class that no row has changes these fits. It never wins a vote of neighbours.
    elif family != "KNNClassifier" and may_lack_class:
        rests_on["the population has no class that this sample lacks (state classes= for a proof)"] = None
        constants = evolve(constants, guarantee="assumed")
    return evolve(constants, _basis=Basis.of(learner, loss).resting_on(rests_on))


def constants_of(problem: Problem, premises: Premises, n: int | None = None) -> Constants:
    """Proved constants at size `n`, by default the problem's, whose rows are checked against the premises."""
    if problem.draw != problem.unit:
        raise _refuse("the proofs are for rows without sampling weights or an offset. Leave premises= out")
    family = _family(problem.learner, premises, problem.grouping)
    learner = problem.learner
    n = n or problem.units
    data = (problem.X, problem.y)
    constants = _prove(
        family, learner, problem.loss, premises, n, problem.dtype, data, problem.may_lack_class
    )
    constants = evolve(constants, _flags=problem.flags.failures() | constants._flags)
    if not is_tracing() and not constants.ok:
        findings = problem.named(constants).findings
        error = _refuse(" ".join(finding.message for finding in findings).rstrip("."))
        if problem.dtype == np.float32 and any(finding.name == "precision" for finding in findings):
            raise NeedsFloat64(*error.args)
        raise error
    return constants


def narrowest_interval(constants: Constants, estimate: Any, *, delta: float) -> Interval:
    """The narrowest interval on proved constants, around a number or a `Stability`.

    Proved constants do not depend on the sample, so choosing among the bounds spends no confidence.
    """
    interval = Narrowest()(constants.centred(estimate), delta=delta)
    if is_tracing() or np.ndim(interval.radius) or not interval.ok:
        return interval
    winner = max(interval.terms, key=interval.terms.__getitem__)
    return evolve(interval, name=winner, terms={winner: interval.radius})
