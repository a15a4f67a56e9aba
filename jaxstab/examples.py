"""The examples of Kutin and Niyogi (2002): toy learners, and distributions to run them on.

A distribution is called as `draw(key, n)`, as `js.simulate` expects. The paper's labels −1 and 1 are 0 and 1
here, and its classifiers' values are margins. A `stability` function returns what is proved of an example.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.hyperparameters import POSITIVE, SHARE
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Module, Numeric, is_concrete
from jaxstab._learners.ridge import Ridge, RidgeModel
from jaxstab.bounds.kutin_niyogi import Stable

__all__ = [
    "Cube",
    "FiniteERM",
    "FiniteLanguage",
    "HalfSpace",
    "MajorityVote",
    "Memoriser",
    "Regularised",
    "SmallestBox",
    "StableAdaBoost",
    "ThresholdRule",
    "UnitInterval",
    "Words",
    "finite_class_stability",
    "finite_language_stability",
    "maximum_margin_stability",
    "rare_point",
]


def _require_fraction(name: str, value: Any) -> None:
    if is_concrete(value) and not np.all(SHARE.allows(np.asarray(value))):
        raise ValueError(f"{name} must lie in [0, 1]; got {value!r}.")


class _Distribution(Module):
    def __post_init__(self) -> None:
        for name in self._float_fields:
            _require_fraction(f"{type(self).__name__}'s {name}", getattr(self, name))


def _flipped(key: Array, labels: Array, noise: Numeric) -> Array:
    return (labels ^ (jax.random.uniform(key, labels.shape) < noise)).astype(jnp.int32)


class UnitInterval(_Distribution):
    """x uniform on [0, 1], labelled 1 from `threshold` on. A label is flipped with probability `noise`."""

    threshold: float = 0.5
    noise: float = 0.0

    def __call__(self, key: Array, n: int) -> tuple[Array, Array]:
        for_x, for_noise = jax.random.split(key)
        X = jax.random.uniform(for_x, (n, 1))
        return X, _flipped(for_noise, X[:, 0] >= self.threshold, self.noise)

    def risk(self, threshold: Numeric) -> Numeric:
        """The exact 0-1 risk of predicting 1 from this threshold in [0, 1] on."""
        return self.noise + (1 - 2 * self.noise) * abs(threshold - self.threshold)  # type: ignore[operator]


class HalfSpace(_Distribution):
    """x uniform in the cube inside the unit ball, labelled 1 where `x[0] > 0`, flipped with chance `noise`.

    The middle share `gap` of the first coordinate's range is empty.
    """

    dimension: int = 2
    noise: float = 0.0
    gap: float = 0.0

    def __call__(self, key: Array, n: int) -> tuple[Array, Array]:
        for_x, for_noise = jax.random.split(key)
        X = jax.random.uniform(for_x, (n, self.dimension), minval=-1)
        positive = X[:, 0] > 0
        X = X.at[:, 0].set(jnp.where(positive, self.gap, -self.gap) + (1 - self.gap) * X[:, 0])
        return X / self.dimension**0.5, _flipped(for_noise, positive, self.noise)


class Cube(_Distribution):
    """x uniform in the unit cube, labelled 1 inside the central cube of this `side`."""

    dimension: int = 2
    side: float = 0.8

    def __call__(self, key: Array, n: int) -> tuple[Array, Array]:
        X = jax.random.uniform(key, (n, self.dimension))
        return X, jnp.all(abs(X - 0.5) <= self.side / 2, axis=1).astype(jnp.int32)


class Words(Module):
    """Word k, the number k, has probability `probabilities[k]`. Those in `language` are labelled 1."""

    probabilities: tuple[float, ...] | Array
    language: tuple[int, ...]

    def __post_init__(self) -> None:
        _require_fraction("Each probability", self.probabilities)
        if is_concrete(self.probabilities) and abs(np.sum(self.probabilities) - 1) > 1e-6:
            raise ValueError(f"probabilities must add up to 1; got {self.probabilities!r}.")
        if not set(self.language) <= set(range(len(self.probabilities))):
            raise ValueError(f"language must list positions in probabilities; got {self.language!r}.")

    def __call__(self, key: Array, n: int) -> tuple[Array, Array]:
        edges = jnp.cumsum(jnp.asarray(self.probabilities))[:-1]
        uniform = jax.random.uniform(key, (n, 1))
        words = jnp.sum(uniform >= edges[None], axis=1)
        in_language = np.isin(np.arange(len(self.probabilities)), self.language)
        return words[:, None].astype(uniform.dtype), jnp.asarray(in_language, jnp.int32)[words]


def rare_point(mass: float) -> Words:
    """The counterexample to Corollary 5.4: one word of this mass is labelled 1, and one other 0.

    `FiniteLanguage` is then ERM over two classifiers, and its CV stability fails with probability
    `mass·(1 − mass)^m`. At `mass = 1/(m + 1)` that is about `1/(e·m)`, which is not exponentially small.
    """
    return Words((mass, 1 - mass), language=(0,))


def _sign(positive: Array) -> Array:
    return jnp.where(positive, 1.0, -1.0)


class _TwoClasses(Learner):
    output = "margin"
    symmetric = True

    def _is_positive(self, y: Array) -> Array:
        if self.classes is not None and self.class_count(y) != 2:
            raise ValueError(f"{type(self).__name__} takes two classes; got {self.classes}.")
        return y == 1


def _only_column(learner: Learner, X: Array) -> Array:
    if X.shape[1:] != (1,):
        raise ValueError(f"{type(learner).__name__} takes one feature; X has shape {X.shape}.")
    return X[:, 0]


class MajorityVote(_TwoClasses):
    """Example 3.3: the commoner label, everywhere. Like every ±1 learner that is not constant, it has no
    uniform stability below 1: at a tie, one row changes every prediction."""

    def fit(self, X: Array, y: Array) -> Array:
        return 2 * jnp.sum(self._is_positive(y)) > len(y)

    def predict(self, model: Array, x: Array) -> Array:
        return _sign(model)


class FiniteERM(_TwoClasses):
    """Examples 3.4 and 6.1: the first of the classifiers with the fewest training errors, by its position.

    `rules(x)` returns a vector with each classifier's value, which is positive for class 1.
    """

    rules: Callable[[Array], Array]

    def fit(self, X: Array, y: Array) -> Array:
        return jnp.argmin(jnp.sum((jax.vmap(self.rules)(X) > 0) != self._is_positive(y)[:, None], axis=0))

    def predict(self, model: Array, x: Array) -> Array:
        return _sign(self.rules(x)[model] > 0)


class ThresholdRule(_TwoClasses):
    """Example 3.7, on [0, 1]: the threshold `a + mean(x)·(b − a)`, between the highest x labelled 0 and the
    lowest labelled 1. Every row moves it, so it is training stable but not weakly hypothesis stable."""

    def fit(self, X: Array, y: Array) -> Array:
        x = _only_column(self, X)
        positive = self._is_positive(y)
        a, b = jnp.max(jnp.where(positive, 0, x)), jnp.min(jnp.where(positive, x, 1))
        # Rounding must not put the threshold on a, which is labelled 0.
        least = jnp.nextafter(jax.lax.stop_gradient(jnp.minimum(a, b)), 2)
        return jnp.maximum(a + jnp.mean(x) * (b - a), least)

    def predict(self, model: Array, x: Array) -> Array:
        return _sign(x[0] >= model)


class Memoriser(_TwoClasses):
    """Example 3.11: the nearest row's label within `m^(−power)` of a row, and 1 elsewhere.

    For `power > 1` and a bounded density it is error stable, and yet it does not generalise.
    """

    power: float = 2.0

    def fit(self, X: Array, y: Array) -> tuple[Array, Array]:
        return _only_column(self, X), self._is_positive(y)

    def predict(self, model: tuple[Array, Array], x: Array) -> Array:
        rows, positive = model
        distances = jnp.abs(rows - x[0])
        to_negative = jnp.min(jnp.where(positive, jnp.inf, distances))
        return _sign((to_negative > distances.min()) | (to_negative > len(rows) ** -self.power))


class Regularised(Learner):
    """Example 6.2: minimises the *mean* squared error plus `strength·‖w‖²`, with no intercept.

    On bounded data it is uniformly stable at the rate 1/m. `js.Ridge` at a fixed `alpha` is not.
    """

    strength: float = 1.0

    symmetric = True

    def __post_init__(self) -> None:
        POSITIVE.require(self, "strength", self.strength)

    def fit(self, X: Array, y: Array) -> RidgeModel:
        return Ridge(self.strength * len(X), intercept=False).fit(X, y)

    def predict(self, model: RidgeModel, x: Array) -> Array:
        return Ridge().predict(model, x)

    def converged(self, model: RidgeModel) -> Array:
        return Ridge().converged(model)


class StableAdaBoost(_TwoClasses):
    """Example 6.3: AdaBoost on a uniformly stable weak learner, which the stumps of `js.AdaBoost` are not.

    Under weights p the weak classifier is `x · Σ pᵢyᵢxᵢ`, cut to [−1, 1]. For rows in the unit ball it moves
    by at most the L₁ change in p. The margin is the weighted mean of the weak classifiers.
    """

    rounds: int = 5

    def fit(self, X: Array, y: Array) -> tuple[Array, Array]:
        signed = jnp.where(self._is_positive(y)[:, None], X, -X)

        def one_round(margins: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            weights = jax.nn.softmax(-margins)
            direction = weights @ signed
            agreement = jnp.clip(signed @ direction, -1, 1)
            vote = jnp.arctanh(weights @ agreement * (1 - jnp.finfo(X.dtype).eps ** 0.5))
            return margins + vote * agreement, (direction, vote)

        return jax.lax.scan(one_round, jnp.zeros(len(X), X.dtype), length=self.rounds)[1]

    def predict(self, model: tuple[Array, Array], x: Array) -> Array:
        directions, votes = model
        return safe_divide(votes @ jnp.clip(directions @ x, -1, 1), jnp.abs(votes).sum())


class FiniteLanguage(_TwoClasses):
    """Example 6.4: the smallest language that holds every row labelled 1."""

    def fit(self, X: Array, y: Array) -> tuple[Array, Array]:
        return X, self._is_positive(y)

    def predict(self, model: tuple[Array, Array], x: Array) -> Array:
        words, positive = model
        return _sign(jnp.any(positive & jnp.all(words == x[None], axis=1)))


class SmallestBox(_TwoClasses):
    """Example 6.5: the smallest axis-parallel box around the rows labelled 1.

    On labels from a box this is ERM at VC dimension 2d, and its mean risk is at most `2d/(m + 1)`.
    """

    def fit(self, X: Array, y: Array) -> tuple[Array, Array]:
        positive = self._is_positive(y)[:, None]
        far = jnp.finfo(X.dtype).max
        return jnp.min(jnp.where(positive, X, far), axis=0), jnp.max(jnp.where(positive, X, -far), axis=0)

    def predict(self, model: tuple[Array, Array], x: Array) -> Array:
        return _sign(jnp.all((model[0] <= x) & (x <= model[1])))


def _never_moves(n: int, failure: Numeric, *, erm: bool) -> Stable:
    return Stable(n, "weak_hypothesis", beta=0.0, failure=np.minimum(failure, 1), range=(0, 1), erm=erm)


def finite_class_stability(n: int, *, classifiers: int, gap: float) -> Stable:
    """Example 6.1 in 0-1 loss: `(0, 2(#H − 1)·exp(−n·gap²/2))`, if the best risk leads the rest by `gap`."""
    _require_fraction("gap", gap)
    return _never_moves(n, 2 * (classifiers - 1) * np.exp(-n * gap**2 / 2), erm=True)


def finite_language_stability(n: int, *, rarest: float) -> Stable:
    """Example 6.4 in 0-1 loss: `(0, 2(1 − p)^n)`, if no word of the language is less likely than `rarest`."""
    _require_fraction("rarest", rarest)
    return _never_moves(n, 2 * (1 - rarest) ** n, erm=True)


def maximum_margin_stability(n: int, *, support: float) -> Stable:
    """Theorem 6.7 in 0-1 loss, for `js.SVM(alpha=0)` on separable data: `(0, 2·support/(n + 1))`.

    `support` bounds the mean number of support vectors among n + 1 rows. For x with a density in d dimensions
    d + 1 serves. The mean risk is at most half of this failure rate (Remark 6.8).
    """
    return _never_moves(n, 2 * support / (n + 1), erm=False)
