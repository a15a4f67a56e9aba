"""Support vector machines."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import IMPRECISE, Refits
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE
from jaxstab._core.numerics import settle_ties, unless_failed
from jaxstab._core.pytree import Array, evolve, field
from jaxstab._learners.class_weights import ClassWeighted, class_weight_field
from jaxstab._learners.kernel_base import KernelLearner
from jaxstab._learners.svm.machine import Machine, by_class, margin_rounding
from jaxstab._learners.svm.refits import FullFit, SVMRefits
from jaxstab._runtime.compilation import staged
from jaxstab.kernels import Kernel, Linear

NOT_SEPARABLE = Kind(
    "not-separable",
    "The classes are not separable with this kernel, to this precision, so no hard margin exists",
    "Use alpha > 0 or a richer kernel; a very narrow margin needs float64.",
)


class SVMModel(NamedTuple):
    """The margin is `kernel(x − origin, X) @ dual_coef + intercept`. A failed fit's coefficients are NaN.

    `dual_coef` has the sign of each row's label, and with more than two classes a column for each class.
    """

    dual_coef: Array
    intercept: Array
    status: Array
    X: Array
    origin: Array

    @property
    def support(self) -> Array:
        """Whether each row is a support vector, of any class's machine."""
        nonzero = self.dual_coef != 0
        return nonzero.any(axis=-1) if self.dual_coef.ndim == self.X.ndim else nonzero


class SVM(ClassWeighted, KernelLearner):
    """Minimises `Σ max(0, 1 − y·(f(x) + b)) + (alpha/2)·‖f‖²`, so `alpha = 1/C`; 0 is the hard margin.

    With `intercept`, b is free and unpenalised. More than two classes get one machine each, against the rest.
    `max_steps` limits the solver's steps in one fit, by default to 1,000 and 50 more for each row.
    `class_weight` is as for `Logistic`; with it or with `weights=`, refits are real.
    """

    alpha: float = 1.0
    kernel: Kernel | Callable[[Array, Array], Array] = Linear()
    intercept: bool = True
    max_steps: int | None = field(default=None, kw_only=True)
    class_weight: Any = class_weight_field()

    output = "margin"

    _constraints: ClassVar = {"alpha": NON_NEGATIVE, "max_steps": COUNT}

    def _machines(self, X: Array, y: Array) -> Machine:
        """The machines share everything but `signs`, which has a row for each."""
        count = self.class_count(y)
        positive = jnp.arange(1 if count == 2 else 0, count)
        K = self._gram(X, copies=5 + 4 * len(positive))
        signs = jnp.where(positive[:, None] == jnp.ravel(y).astype(positive.dtype)[None], 1, -1).astype(
            K.dtype
        )
        steps = min(self.max_steps or 1000 + 50 * len(X), 2**31 - 1)
        return Machine.of(K, signs, jnp.asarray(self.alpha, K.dtype), self.intercept, steps)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> SVMModel:
        X, weights = self._read_table(X, y, weights)
        X, origin = self._shifted(X, weights)
        coef, offset, status = _fit_machines(self._machines(X, y), weights)
        return SVMModel(coef, offset, status, X, origin)

    fit_weighted = fit

    def predict(self, model: SVMModel, x: Array) -> Array:
        margins = self._similarities(x - model.origin, model.X) @ model.dual_coef + model.intercept
        diagonal = jax.vmap(lambda row: self._similarities(row, row[None])[0])(jnp.asarray(model.X))
        width = margin_rounding(diagonal, model.dual_coef.T, self.intercept)
        return settle_ties(margins, width, lone=model.dual_coef.ndim == 1)

    def converged(self, model: SVMModel) -> Array:
        return model.status == 0

    def fit_status(self, model: SVMModel) -> Array:
        return jnp.where(model.status != 0, model.status, super().fit_status(model))

    def status_flags(self, status: Array) -> Flags:
        """Without a hard margin the coefficients grow until rounding swamps the margins."""
        return Flags().add(NOT_SEPARABLE, (self.alpha == 0) & (status == IMPRECISE))

    @property
    def refits_are_fits(self) -> bool:
        return self.class_weight is not None or super().refits_are_fits

    def refits(self, X: Array, y: Array) -> Refits:
        if self.class_weight is not None:
            return Refits(self, X, y)
        X, _ = self._read_table(X, y)
        machines = self._machines(self._shifted(X, None)[0], y)

        def fit(signs: Array) -> FullFit:
            machine = evolve(machines, signs=signs)
            solution, start = machine.dual(jnp.ones(len(X), bool)).solve()
            margins, matters = machine.margins(solution), machine.matters(solution)
            return FullFit(signs, margins, matters, solution.status, start, *machine.parameters(solution))

        full = jax.lax.map(fit, machines.signs)
        return SVMRefits(self, X, y, machines, full, self.status_flags(jnp.max(full.status)))


@staged
def _fit_machines(machines: Machine, weights: Array | None) -> tuple[Array, Array, Array]:
    if weights is not None:
        machines = evolve(machines, alpha=machines.alpha / jnp.where(weights == 0, 1, weights))

    def fit(signs: Array) -> tuple[Array, Array, Array]:
        machine = evolve(machines, signs=signs)
        solution, _ = machine.dual(jnp.ones(len(signs), bool) if weights is None else weights != 0).solve()
        return *machine.parameters(solution), solution.status

    coef, offset, status = jax.lax.map(fit, machines.signs)
    coef, offset = (unless_failed(jnp.all(status == 0), by_class(part), jnp.nan) for part in (coef, offset))
    return coef, offset, jnp.max(status)
