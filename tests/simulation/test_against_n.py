"""The bounds against n: a simulation's floor, and the estimates and premises that lift it."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from reference import names
from scipy.stats import multinomial

import jaxstab as js
from jaxstab._core.pytree import evolve
from jaxstab.bounds import EfronStein, Premises, SecondMoment
from jaxstab.bounds import kutin_niyogi as kn

X, Y = np.array([1.0, 1.0, -0.5]), np.array([0.8, -0.4, 0.6])
UNIT, CLIPPED, SIZES = Premises(x_norm=1, y_bound=1), js.losses.Squared(clip=1), (30, 480)


def ridge(n):
    return js.Ridge(1.0 * n, intercept=False)


def simulated(n, loss=CLIPPED, draw=(X, Y), **options):
    options = {"repeats": 200, "deleted": 0, "orders": (2, np.inf), "key": 0, **options}
    return js.simulate(ridge(n), draw, n=n, loss=loss, **options)


@pytest.fixture(scope="module")
def scaling():
    options = {"repeats": 200, "deleted": 40, "orders": (2, np.inf), "premises": UNIT, "key": 0}
    return js.simulate_sizes(ridge, (X, Y), sizes=SIZES, loss=CLIPPED, **options)


def true_beta(n, q):
    """By enumeration of the rows that stay, the row removed and the fresh row."""
    counts = np.array([(i, j, n - 1 - i - j) for i in range(n) for j in range(n - i)])
    chances, total = multinomial.pmf(counts, n - 1, [1 / 3] * 3), 0

    def loss(counts, k):
        return (counts @ (X * Y) / (counts @ X**2 + n) * X[k] - Y[k]) ** 2

    for removed, k in itertools.product(range(3), repeat=2):
        total += chances @ np.abs(loss(counts + np.eye(3)[removed], k) - loss(counts, k)) ** q / 9
    return total ** (1 / q)


def test_with_premises_the_limits_cover_and_fall_with_n(scaling):
    for sim, q in itertools.product(scaling.simulations, (1, 2)):
        assert true_beta(sim.n, q) < sim.constants(0.05).beta[q] < 3.5 * true_beta(sim.n, q)
    for bound in (EfronStein(), SecondMoment(), kn.CV(q=2), kn.Theorem44()):
        small, large = (bound(sim, delta=0.05) for sim in scaling.simulations)
        assert small.radius > 3.5 * large.radius and large.guarantee == "simulated"
        assert "‖x‖ ≤ 1 in the whole population" in large.premises and "range-floor" not in names(large)
    assert pickle.loads(pickle.dumps(scaling)) == scaling == js.from_dict(scaling.to_dict())


def test_without_them_a_vacuous_result_names_the_floor(scaling):
    sim = evolve(scaling.simulations[0], _proved=None)
    for bound in (EfronStein(), kn.CV(q=2)):
        floored = bound(sim, delta=0.05)
        assert floored.vacuous and "range-floor" in names(floored)
        assert floored.radius > 1.5 * bound(scaling.simulations[0], delta=0.05).radius
    narrow = SecondMoment()(sim, delta=0.9)
    assert not narrow.vacuous and "range-floor" not in names(narrow)


def test_the_plot_draws_both_theorems_above_the_true_deviation(scaling):
    lines = {line.get_label(): line.get_ydata() for line in js.plot.bounds(scaling, ax=Figure().gca()).lines}
    large = scaling.simulations[1]
    estimated = EfronStein()(large.constants(0.05, limits=False), delta=0.05)
    assert (lines["Efron–Stein, plug-in"][1], estimated.guarantee) == (estimated.radius, "plug-in")
    assert lines["true deviation, training error"][1] == np.quantile(abs(large.gen), 0.95)
    for error, theorem in (("leave-one-out", "Efron–Stein"), ("training", "Kutin–Niyogi Theorem 4.4")):
        drawn = np.array([lines[f"true deviation, {error} error"], lines[f"{theorem}, plug-in"]])
        assert np.all(drawn[0] < drawn[1]) and np.all(drawn[1] < lines[f"{theorem}, simulated"])
        assert np.all(drawn[:, 1] < drawn[:, 0] / 2)


@pytest.mark.parametrize(
    ("premises", "message"),
    [
        (Premises(x_norm=0.9, y_bound=1), "x_norm is exceeded"),
        (Premises(x_norm=1, y_norms={4: 1}), "no uniform stability"),
    ],
)
def test_premises_that_fail_or_prove_too_little_are_refused(premises, message):
    with pytest.raises(ValueError, match=message):
        simulated(30, premises=premises)


@pytest.mark.slow
def test_a_row_that_breaks_a_premise_fails_its_repeat():
    def draw(key, n):
        u = jax.random.uniform(key, (n,))
        return u[:, None], jnp.where(u < 2e-5, 2.0, u)

    sim = simulated(480, draw=draw, premises=UNIT, repeats=1000, fresh=32)
    assert not sim.ok and names(sim, fails=True) == {"premise"} and 0 < np.isnan(sim.risks).sum() < 30


@pytest.mark.slow
def test_premises_bound_an_unbounded_loss_also_under_vmap_and_grad():
    def radius(y_bound):
        sim = simulated(30, js.losses.Squared(), premises=Premises(x_norm=1, y_bound=y_bound))
        interval, on_gap = SecondMoment()(sim, delta=0.05), kn.CV()(sim, delta=0.05)
        assert interval.guarantee == on_gap.guarantee == "simulated"
        return interval.radius, sim

    limits = np.float32([1, 0.99, 1.01, 0.5])
    (radii, sims), slopes = jax.device_get(
        jax.jit(jax.vmap(jax.value_and_grad(radius, has_aux=True)))(limits)
    )
    assert slopes[0] == pytest.approx((radii[2] - radii[1]) / 0.02, rel=1e-2) and radii[3] == np.inf
    np.testing.assert_allclose(SecondMoment()(sims, delta=0.05).radius, radii, rtol=1e-4)
    assert kn.CV()(sims, delta=0.05).ok.tolist() == [True, True, True, False]
