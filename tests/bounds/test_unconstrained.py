"""`Unconstrained`: a plain optimiser on its leaves stays in the domain and finds the optimum."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import regression

import jaxstab as js
from jaxstab import bounds
from jaxstab.bounds import EfronStein, Unconstrained, published
from jaxstab.bounds import kutin_niyogi as kn

CASES = 40


def spread_over(low, high):
    """For each pair of powers of ten, a random number between them in every case."""
    powers = np.random.default_rng(0).uniform(low, high, (CASES, len(low)))
    return (10**powers).T.astype(np.float32)


def proxies():
    """Losses of sizes 1e-4 to 1e6. Where b is large, the optimum is on the domain's edge."""
    size, mean, v, c, b = spread_over([-4, -6, -12, -8, -4], [6, -2, -4, -2, -1])
    proxy = (mean * size**2, v * size**4, c * size**2, b * size)
    return js.Constants(100, beta={1: 0 * size, np.inf: 1e-3 * size}, spread={np.inf: size}, proxy=proxy)


def moments():
    beta = np.cumprod(spread_over([-7, 0, 0, 0], [-3, 0.5, 0.5, 0.5]), axis=0)
    spread = np.cumprod(spread_over([-2, 0, 0], [-1, 0.3, 0.3]), axis=0)
    return js.Constants(
        5000,
        range=1,
        beta=dict(zip((2, 4, 8, 16), beta, strict=True)),
        spread=dict(zip((2, 4, 8), spread, strict=True)),
    )


def stable():
    beta, failure = spread_over([-7, -30], [-3, -5])
    return kn.Stable(10_000, "training", beta=beta, failure=failure, range=1)


def by_adam(objective, start, steps=300):
    """The last parameters, and the objective at every step."""
    adam = optax.adam(0.1)

    def step(carry, _):
        value, slope = jax.value_and_grad(objective)(carry[0])
        with jax.numpy_dtype_promotion("standard"):
            updates, state = adam.update(slope, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    (last, _), values = jax.lax.scan(step, (start, adam.init(start)), length=steps)
    return last, values


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("bound", "source", "delta"),
    [
        (EfronStein(), proxies, 0.05),
        (bounds.Moment(), moments, 1e-3),
        slow(EfronStein(source="stability"), proxies, 0.05),
        slow(bounds.RelaxedEfronStein(), proxies, 0.05),
        slow(published.Lemma1(), proxies, 0.05),
        slow(bounds.Bernstein(), moments, 0.05),
        slow(kn.Explicit(), stable, 0.05),
        slow(kn.CV(), stable, 0.05),
        slow(kn.CV(), stable, 1e-3),
    ],
)
def test_adam_stays_in_the_domain_and_reaches_the_optimum(bound, source, delta):
    def radii(constants):
        return by_adam(lambda free: free(constants, delta=delta).radius, Unconstrained(bound))[1]

    batch = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(leaf), CASES), source())
    path = np.asarray(jax.jit(jax.vmap(radii))(batch))
    assert np.isfinite(path).all()
    ratio = path[:, -1] / bound(batch, delta=delta).radius
    assert ratio.min() > 0.999 and ratio.max() < 1.01


def test_any_real_coordinates_are_in_the_domain():
    free, constants = Unconstrained(EfronStein()), proxies()
    ends = np.float32([-np.inf, -1e30, -40, 0, 7, 1e30])
    grid = np.stack(np.meshgrid(ends, ends), axis=-1).reshape(-1, 1, 2, 1) * np.ones((1, 1, 1, 2), np.float32)
    free = jax.tree.map(lambda _: grid, free)
    interval, plain = free(constants, delta=0.05), free.constrained(constants, delta=0.05)
    assert interval.ok.all() and interval.radius.shape == (36, CASES)
    assert type(plain) is EfronStein and plain.a.shape == (36, CASES, 2)
    again = plain(constants, delta=0.05)
    # Row 21 is the start. Near an edge, float32's rounding of theta shows in the radius.
    assert again.ok.all() and again.radius[21] == pytest.approx(interval.radius[21], rel=1e-5)


@pytest.mark.parametrize(
    "bound", [EfronStein(), slow(EfronStein(a=20.0, theta=0.3)), slow(published.Lemma1())]
)
def test_the_gradient_in_the_constants_is_right_away_from_the_optimum(bound, x64):
    free = jax.tree.map(lambda zeros: zeros - 1, Unconstrained(bound))

    def radius(s):
        constants = js.Constants(100, beta={1: 0.0}, proxy=(1e-3 * s, 1e-7 * s**3, 1e-5, 0.01 * s))
        return free(constants, delta=0.05).radius

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(radius)))(np.array([1 - 1e-5, 1, 1 + 1e-5]))
    assert slopes[1] == pytest.approx(float(values[2] - values[0]) / 2e-5, rel=1e-6)


@pytest.mark.slow
def test_a_bound_and_a_penalty_descend_together():
    X, y = regression(30, 5)
    X, y = np.float32(X), np.float32(1000 * (y + X[:, 0]))

    def upper(bound, log_alpha):
        return bound(
            js.stability(js.Ridge(jnp.exp(log_alpha)), X, y, loss=js.losses.Squared()), delta=0.05
        ).upper

    start = Unconstrained(EfronStein()), np.float32(-2)
    _, path = jax.jit(lambda start: by_adam(lambda both: upper(*both), start))(start)
    on_grid = jax.jit(jax.vmap(lambda log_alpha: upper(EfronStein(), log_alpha)))(np.linspace(-2, 8, 101))
    assert np.isfinite(path).all() and path[0] > 1.1 * path[-1]
    assert path[-1] == pytest.approx(float(on_grid.min()), rel=2e-3)


class Own(bounds.Bound):
    """Its two coordinates are more than its one parameter suggests."""

    u: float | None = None

    free = ("u",)

    def terms(self, given, delta, side):
        return {"all": self.u + 4 / self.u}

    def starts(self, given, delta, side):
        return np.zeros((1, 2))

    def place(self, z, given, delta, side):
        return self.replace(u=jnp.exp(z.sum()))


def test_it_keeps_the_name_label_and_start_of_what_it_wraps():
    proved = js.proved_constants(js.KNNClassifier(k=1), n=1000, loss=js.losses.ZeroOne())
    assert Unconstrained(bounds.SecondMoment())(proved, delta=0.05) == bounds.SecondMoment()(
        proved, delta=0.05
    )
    with pytest.raises(ValueError, match=r"coordinates=np.zeros\(\(2,\)\)"):
        Unconstrained(Own())(proved, delta=0.05)
    own = Unconstrained(Own(), np.zeros(2))(proved, delta=0.05)
    assert (own.radius, own.guarantee) == (5, "assumed")

    constants = js.Constants(100, beta={1: 0.0}, proxy=(1e-3, 1e-7, 1e-5))
    free = pickle.loads(pickle.dumps(Unconstrained(EfronStein(a=20.0, theta=0.3))))
    plain = free.constrained(constants, delta=0.05)
    assert len(jax.tree.leaves(free)) == 1
    np.testing.assert_allclose([plain.a, plain.theta], [[20, 20], [0.3, 0.3]])
    with pytest.raises(TypeError, match="takes a bound"):
        Unconstrained(EfronStein)


@pytest.mark.slow
def test_the_built_in_optimiser_takes_it_too():
    constants = js.Constants(5000, range=1, beta={2: 1e-4})
    for bound in (bounds.Bernstein(), bounds.SecondMoment()):
        best = js.optimize(Unconstrained(bound), constants, delta=0.05)
        assert best(constants, delta=0.05).radius == pytest.approx(bound(constants, delta=0.05).radius)
