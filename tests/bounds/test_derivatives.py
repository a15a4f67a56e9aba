"""Derivatives of optimised bounds, and of their optimal parameters, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import regression

import jaxstab as js
from jaxstab import bounds
from jaxstab.bounds import kutin_niyogi as kn
from jaxstab.bounds import published

pytestmark = pytest.mark.usefixtures("x64")
STEP = 0.02


def stated(n=500, **known):
    return js.Constants(n, range=(0, 1), **known)


def proxy(cap):
    return lambda s: stated(beta={1: 0.02 * s}, proxy=(4e-4 * s, 5e-7 * s**3, 4e-5, cap * s))


def uniform(s):
    return stated(uniform=2e-3 * s)


def growing(s):
    return stated(beta={2: 2e-3 * s}, growth=(1e-5, 2e-3))


class OnAMovingKink(bounds.Bound):
    a: float | None = None

    free = ("a",)

    def terms(self, given, delta, side):
        return {"all": jnp.maximum(1 / self.a, self.a**2 * given.beta[2] + 0.1)}

    def place(self, z, given, delta, side):
        return self.replace(a=jnp.exp(z[0]))


QUICK = {
    "Efron–Stein": (bounds.EfronStein(), proxy(0.0), 0.05),
    "Efron–Stein at its edge": (bounds.EfronStein(), proxy(0.1), 0.05),
    "a moving kink": (OnAMovingKink(), lambda s: stated(beta={2: 0.1 * s}), 0.05),
}
SLOW = {
    "Bernstein": (bounds.Bernstein(), lambda s: stated(beta={2: 2e-3 * s}), 0.05),
    "Efron–Stein from stability": (bounds.EfronStein(), uniform, 0.05),
    "Efron–Stein with theta given": (bounds.EfronStein(theta=0.5), proxy(0.0), 0.05),
    "relaxed": (bounds.RelaxedEfronStein(), proxy(0.0), 0.05),
    "relaxed at its kink": (bounds.RelaxedEfronStein(), proxy(0.1), 0.05),
    "moment": (bounds.Moment(), lambda s: stated(uniform=2e-4 * s), 1e-3),
    "moment at a stored order": (
        bounds.Moment(),
        lambda s: stated(beta={2: 2e-4 * s, 4: 2.2e-4 * s}),
        1e-3,
    ),
    "moment at its edge": (bounds.Moment(), lambda s: stated(beta={2: 2e-2 * s}), 0.05),
    "explicit": (
        kn.Explicit(),
        lambda s: kn.Stable(10_000, "training", beta=1e-4 * s, failure=1e-9, range=(0, 1)),
        0.05,
    ),
    "CV": (kn.CV(), lambda s: kn.Stable(10_000, "cv", beta=1e-5 * s, failure=1e-40, range=(0, 1)), 1e-3),
    "deviation": (
        kn.Deviation(),
        lambda s: kn.DifferenceBounded(1000, b=1.0, c=1e-3 * s, failure=1e-7),
        0.05,
    ),
    "Lemma 1": (published.Lemma1(), proxy(0.0), 0.05),
    "Lemma 3": (published.Lemma3(), growing, 0.05),
    "Lemma 5": (published.Lemma5(), growing, 0.05),
    "Theorem 4": (published.Theorem4(), growing, 0.05),
}


def assert_matches_differences(function, outer, inner):
    def with_slope(s):
        return (function(s), slope := inner(function)(s)), slope

    def all_three(s):
        second, (value, first) = outer(lambda s: with_slope(s)[::-1], has_aux=True)(s)
        return value, first, second

    below, at, above = map(jax.jit(all_three), (-STEP, 0.0, STEP))
    for order in (1, 2):
        difference = (above[order - 1] - below[order - 1]) / (2 * STEP)
        np.testing.assert_allclose(at[order], difference, rtol=2e-3, atol=3e-4)
    assert np.abs(at[2]).max() > 3e-3


def logs(bound, constants_at, delta):
    """Of the radius and the first entry of each parameter, in the log of the constants' scale."""

    def function(s):
        constants = constants_at(jnp.exp(s))
        best = js.optimize(bound, constants, delta=delta)
        values = best(constants, delta=delta).radius, *(getattr(best, name) for name in best.free)
        return jnp.log(jnp.stack([jnp.ravel(value)[0] for value in values]))

    return function


@pytest.mark.parametrize("name", QUICK)
def test_forward_derivatives(name):
    assert_matches_differences(logs(*QUICK[name]), jax.jacfwd, jax.jacfwd)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK | SLOW)
def test_reverse_derivatives(name):
    assert_matches_differences(logs(*(QUICK | SLOW)[name]), jax.jacrev, jax.jacrev)


def log_radius(cap):
    return lambda s: jnp.log(bounds.EfronStein()(proxy(cap)(jnp.exp(s)), delta=0.05).radius)


@pytest.mark.parametrize("cap", [0.0, pytest.param(0.1, marks=pytest.mark.slow)], ids=["inside", "edge"])
def test_only_a_second_derivative_of_efron_steins_radius_solves_a_system(cap):
    assert_matches_differences(log_radius(cap), jax.jacrev, jax.jacrev)
    assert "linear_solve" not in str(jax.make_jaxpr(jax.grad(log_radius(cap)))(0.0))


@pytest.mark.slow
def test_the_third_derivative_of_efron_steins_radius():
    assert_matches_differences(jax.grad(log_radius(0.0)), jax.jacfwd, jax.jacrev)


def test_a_constant_statistic_has_the_gradient_0_in_float32():
    def radius(proxy):
        return bounds.EfronStein()(stated(beta={1: 0.0}, proxy=tuple(proxy)), delta=0.05).radius

    np.testing.assert_array_equal(jax.jit(jax.grad(radius))(np.zeros(4, np.float32)), 0)


def test_the_hessian_of_an_optimised_radius():
    def radius(b):
        return bounds.Bernstein()(stated(beta={2: b}), delta=0.05).radius

    difference = (radius(2.02e-3) - 2 * radius(2e-3) + radius(1.98e-3)) / 2e-5**2
    assert difference == pytest.approx(-1120, rel=0.01)
    assert jax.jit(jax.hessian(radius))(2e-3) == pytest.approx(difference, rel=1e-3)


def test_the_optimisers_path_has_no_derivative():
    def last(b):
        return js.optimize(bounds.Bernstein(), stated(beta={2: b}), delta=0.05, path=True).split[-1]

    assert np.isnan(jax.jit(jax.grad(last))(2e-3))


@pytest.mark.slow
def test_a_tuned_penalty_has_a_second_derivative():
    X, y = regression(30, 5)

    def log_alpha(s):
        # A clear signal, since differences cannot resolve the optimum of a flat objective.
        tuned = js.tune(js.Ridge(), X, y + (1 + s) * X[:, 0] + X[:, 1], loss=js.losses.Squared())
        return jnp.log(tuned.learner.alpha)

    assert_matches_differences(log_alpha, jax.jacfwd, jax.jacfwd)
