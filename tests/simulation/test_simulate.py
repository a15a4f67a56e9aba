import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from reference import names, ridge_predictor

import jaxstab as js
from jaxstab._simulation.repeats import PROBES, Population, seed_of
from jaxstab._simulation.result import fit_decay
from jaxstab.bounds import kutin_niyogi as kn

N, P = 5, 0.25
COIN = np.zeros(4), np.array([0.0, 0, 0, 1])
SQUARED = js.losses.Squared(range=1)
NOTIONS = ("cv", "overlap", "weak_hypothesis", "weak_error")


class Mean(js.Learner):
    scale: float = 1.0

    symmetric = True

    def fit(self, X, y):
        return self.scale * jnp.mean(y)

    def predict(self, model, x):
        return model


class LastRow(js.Learner):
    """It fails where the last target is above `limit`."""

    limit: float = np.inf

    def fit(self, X, y):
        return y[-1]

    def converged(self, model):
        return model < self.limit

    def predict(self, model, x):
        return model


def gaussian(key, n):
    normal = jax.random.normal(key, (3, n))
    return normal[:2].T, normal[2]


def output_itself(prediction, y):
    return prediction


def coin(key=0, **options):
    options = {"n": N, "repeats": 500, "deleted": 500, "orders": (2, 4), **options}
    return js.simulate(Mean(), COIN, loss=SQUARED, key=key, **options)


@functools.cache
def enumerated():
    """The probability of every (S, u), and each quantity there, for `Mean` on `COIN`."""
    rows = np.array(list(itertools.product([0.0, 1.0], repeat=N + 1)))
    S, u = rows[:, :N], rows[:, N]
    full, replaced, less, least = S.mean(1), rows[:, 1:].mean(1), S[:, 1:].mean(1), S[:, 2:].mean(1)

    def risk(model):
        return model**2 * (1 - P) + (1 - model) ** 2 * P

    def estimate(S):
        return np.mean(((S.sum(1, keepdims=True) - S) / (S.shape[1] - 1) - S) ** 2, axis=1)

    def change(z):
        return (replaced - z) ** 2 - (full - z) ** 2

    return np.prod(np.where(rows == 1, P, 1 - P), axis=1), {
        "beta": (full - u) ** 2 - (less - u) ** 2,
        "before": (less - u) ** 2 - (least - u) ** 2,
        "spread": (less - u) ** 2 - risk(less),
        "cv": change(u),
        "overlap": change(S[:, 1:].T).mean(0),
        "weak_hypothesis": np.maximum(abs(change(0)), abs(change(1))),
        "weak_error": risk(replaced) - risk(full),
        "risks": risk(full),
        "gen": risk(full) - S.var(1),
        "errors": estimate(S) - risk(full),
        "v_dels": sum((estimate(S) - estimate(np.delete(S, i, 1))) ** 2 for i in range(N)),
    }


def true_norm(name, q):
    weights, values = enumerated()
    return (weights @ abs(values[name]) ** q) ** (1 / q)


def true_failure(notion, beta):
    weights, values = enumerated()
    return (abs(values[notion]) > np.asarray(beta)[..., None] + 1e-9) @ weights


@pytest.fixture(scope="module")
def runs():
    return [coin(key) for key in range(40)]


def test_every_quantity_matches_enumeration(runs):
    weights, values = enumerated()
    assert runs[0].ok and runs[0].exact_risk and runs[0].risk_noise == 0 and not runs[0].findings
    assert runs[0].risks.dtype == np.float64 and runs[0].guarantee == "simulated"

    def assert_mean(estimates, truth):
        assert abs(np.mean(estimates) - truth) <= 4 * np.std(estimates) / len(estimates) ** 0.5 + 1e-12

    for q in (2, 4):
        assert_mean([s.beta(q) ** q for s in runs], true_norm("beta", q) ** q)
        assert_mean([s.beta(q, before=True) ** q for s in runs], true_norm("before", q) ** q)
        assert_mean([s.spread(q) ** q for s in runs], true_norm("spread", q) ** q)
    for notion, beta in itertools.product(NOTIONS, (0, 0.05, 0.15)):
        assert_mean([getattr(s, notion).failure(beta) for s in runs], true_failure(notion, beta))
    for name in ("risks", "gen", "errors", "v_dels"):
        assert_mean([np.mean(getattr(s, name) ** 2) for s in runs], weights @ values[name] ** 2)
    assert runs[0].uniform_hypothesis.beta(0) == pytest.approx(values["weak_hypothesis"].max())


def test_limits_cover_the_enumerated_values_and_are_tight(runs):
    misses = 0
    for sim in runs:
        constants = sim.constants(0.5)
        stated = {"beta": constants.beta, "before": constants.beta_before, "spread": constants.spread}
        ratios = [
            limit / true_norm(name, q) for name, limits in stated.items() for q, limit in limits.items()
        ]
        misses += min(ratios) < 1
        assert constants.beta[1] < 1.8 * true_norm("beta", 1)
        assert constants.spread[2] < 1.2 * true_norm("spread", 2)
        lower, upper = sim.beta(2, delta=0.05, side="both")
        misses += not lower <= true_norm("beta", 2) <= upper
    assert misses <= 2
    assert constants.spent == pytest.approx(0.05) and constants.guarantee == "simulated"
    for notion in ("cv", "weak_error"):
        points = [getattr(sim, notion).points(0.05) for sim in runs]
        assert sum(np.any(true_failure(notion, betas) > etas) for betas, etas in points) <= 2


def test_a_simulated_interval_covers_under_enumeration(runs):
    weights, values = enumerated()
    interval = js.bounds.SecondMoment()(runs[0], delta=0.5)
    assert interval.guarantee == "simulated" and interval.radius < 1
    assert weights @ (abs(values["errors"]) > interval.radius) <= 0.5


def test_estimates_are_plug_in_and_spend_nothing(runs):
    sim = runs[0]
    estimates, curve = sim.constants(0.05, limits=False), kn.constants(sim, "cv", delta=0.05, limits=False)
    assert (estimates.guarantee, estimates.spent, curve.guarantee, curve.spent) == ("plug-in", 0) * 2
    assert (estimates.beta[4], estimates.spread[2]) == (sim.beta(4), sim.spread(2))
    assert curve.at(0.0).failure == sim.cv.failure(0.0) < kn.constants(sim, "cv", delta=0.05).at(0.0).failure


def test_results_print_and_survive_storage(runs):
    sim = runs[0]
    for copy in (js.from_dict(sim.to_dict()), pickle.loads(pickle.dumps(sim))):
        assert copy == sim and repr(copy) == repr(sim)
    assert "v_del" in repr(sim) and "a lower limit" in repr(sim)
    assert sim.weak_hypothesis.lower_limit and sim.uniform_hypothesis.lower_limit and not sim.cv.lower_limit


def test_tile_mesh_and_kind_of_key_change_nothing(runs):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    other = coin(jax.random.key(3), deleted=0, tile=7, mesh=mesh)
    np.testing.assert_allclose(other.gen, runs[3].gen, atol=1e-14)
    np.testing.assert_allclose(other.beta(4, before=True), runs[3].beta(4, before=True))
    with pytest.raises(ValueError, match="deleted="):
        _ = other.v_del


def test_without_a_key_each_simulation_draws_its_own_and_says_which():
    first, second = coin(None), coin(None)
    assert first.key != second.key and not np.array_equal(first.risks, second.risks)
    assert coin(first.key) == first and f"key={first.key}" in str(first)
    with pytest.raises(ValueError, match="Pass key="):
        jax.jit(lambda: coin(None))()


def test_closed_forms_under_jit_vmap_and_grad():
    def measure(scale):
        sim = js.simulate(
            Mean(scale),
            gaussian,
            key=0,
            n=10,
            loss=output_itself,
            repeats=3000,
            deleted=0,
            risk=lambda model: model,
            fresh=32,
            orders=2,
        )
        return sim.beta(2), sim

    scales = np.float32([1, 3])
    (betas, sims), slopes = jax.jit(jax.vmap(jax.value_and_grad(measure, has_aux=True)))(scales)
    np.testing.assert_allclose(betas, scales / (10 * 9) ** 0.5, rtol=0.04)
    np.testing.assert_allclose(slopes, betas / scales, rtol=1e-4)
    np.testing.assert_allclose(sims.beta(2, before=True), scales / (9 * 8) ** 0.5, rtol=0.04)
    np.testing.assert_allclose(sims.cv.norm(2), scales * 2**0.5 / 10, rtol=0.04)
    np.testing.assert_allclose(sims.weak_error.betas, sims.cv.betas, atol=1e-5)
    assert sims.exact_risk and sims.weak_error.guarantee == "simulated"
    constants = sims.constants(0.05)
    assert constants.guarantee == "approximate" and np.all(constants.beta[2] > scales / 90**0.5)


def product(prediction, y):
    """Every model has risk 0, so any change in risk is noise."""
    return prediction * y


def last_row(limit):
    return js.simulate(
        LastRow(limit), gaussian, n=16, loss=product, repeats=1000, deleted=0, fresh=32, orders=2, key=0
    )


def test_order_and_noise_are_labelled():
    sim = last_row(np.inf)
    assert sim.ok and {"order-dependent", "noisy-weak-error", "noisy-risk"} == names(sim)
    assert sim.constants(0.05).averaged and sim.cv.lower_limit
    assert sim.weak_error.guarantee == "approximate" and names(sim.weak_error) == {"noisy-weak-error"}
    # Only the last of 16 positions matters.
    assert sim.cv.failure(0) == pytest.approx(1 / 16, abs=0.025)
    assert sim.spread(2) == pytest.approx(1, rel=0.07)


def test_failed_fits_are_flagged_and_kept():
    sim = last_row(2.5)
    (finding,) = (finding for finding in sim.findings if finding.fails)
    assert not sim.ok and finding.name == "not-converged" and "repeats" in finding.message
    assert finding.rows == tuple(np.flatnonzero(np.isnan(sim.risks))) and 0 < len(finding.rows) < 50
    assert np.isnan([sim.beta(2), sim.risk, sim.cv.failure(0)]).all()
    assert sim.beta(2, delta=0.05) == np.inf and sim.training.failure(1, delta=0.05) == 1
    assert not sim.constants(0.05).ok and "did not converge" in repr(sim)


def signs(key, n):
    X, noise = gaussian(key, n)
    return X, jnp.where(X[:, 0] + noise > 0, 1, -1)


@pytest.mark.parametrize("fresh", [0, 50], ids=["closed form", "weighted fits"])
def test_a_classifier_matches_real_refits_repeat_by_repeat(fresh):
    n, predict = 12, ridge_predictor(2.0)
    sim = js.simulate(
        js.RidgeClassifier(2.0),
        signs,
        n=n,
        key=0,
        loss=js.losses.Hinge(),
        repeats=4,
        deleted=0,
        fresh=fresh,
        orders=2,
    )
    population, size = Population(seed_of(0), signs), n + 1 + PROBES * bool(fresh)
    again = jax.jit(jax.vmap(lambda repeat: signs(jax.random.split(population.key(repeat))[0], size)))
    for repeat, (X, y) in enumerate(zip(*jax.device_get(again(np.arange(4))), strict=True)):
        samples = slice(n), slice(1, n + 1), slice(1, n), slice(2, n)
        full, replaced, less, least = (np.maximum(1 - y * predict(X[s], y[s], X), 0) for s in samples)
        expected = {
            "training_error": full[:n].mean(),
            "cv": abs(full - replaced)[n],
            "overlap": abs((full - replaced)[1:n].mean()),
        }
        if fresh:
            expected["beta"] = [np.mean(abs(full - less)[n + 1 :] ** q) ** (1 / q) for q in (1, 2)]
            expected["beta_before"] = [np.mean(abs(less - least)[n + 1 :] ** q) ** (1 / q) for q in (1, 2)]
        for name, value in expected.items():
            np.testing.assert_allclose(sim._values[name][..., repeat], value, atol=2e-5, err_msg=name)


def test_without_fresh_points_the_other_curves_are_plotted():
    ax = js.plot.curves(coin(fresh=0, deleted=0), ax=Figure().subplots())
    assert [line.get_label().split()[0] for line in ax.lines] == ["cv", "overlap", "weak"]


def test_sizes_show_the_trend():
    scaling = js.simulate_sizes(
        Mean(), COIN, sizes=(40, N), loss=SQUARED, repeats=500, deleted=0, orders=(2, 4), key=0
    )
    assert scaling.sizes == (N, 40) and scaling.beta(2)[0] == pytest.approx(true_norm("beta", 2), rel=0.1)
    assert (scaling.trend(2), scaling.trend(2, power=0.5)) == ("falls", "falls")
    assert scaling.trend(2, power=2) == "rises"
    # A replacement changes the mean 3/8 of the time, and a loss by 2/m at most.
    assert scaling.decay("cv", lam=0).verdict == "flat" and scaling.decay("cv", lam=2).verdict == "never"
    assert "√n·β2: falls" in repr(scaling) and js.from_dict(scaling.to_dict()) == scaling


@pytest.mark.parametrize(
    ("law", "trials", "verdict"),
    [
        (lambda m: np.exp(-0.05 * m), 5000, "exponential"),
        (lambda m: 3 / m, 5000, "polynomial"),
        (lambda m: 0.2 + 0 * m, 5000, "flat"),
        (lambda m: 3 / m, 30, "undecided"),
    ],
)
def test_laws_of_decay_are_told_apart(law, trials, verdict):
    sizes, rng = np.array([20.0, 40, 80, 160]), np.random.default_rng(0)
    fits = [fit_decay(sizes, rng.binomial(trials, law(sizes)), trials) for _ in range(10)]
    assert [found for found, _, _ in fits] == [verdict] * 10
    if verdict == "exponential":
        assert np.median([K for _, K, _ in fits]) == pytest.approx(0.05, rel=0.1)
    if verdict == "polynomial":
        assert np.median([power for _, _, power in fits]) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (lambda key, n: gaussian(key, 7), {}, "must return n rows"),
        (lambda key, n: gaussian(key, n)[0], {}, "must return the pair"),
        (lambda key, n: (np.ones((n, 1)), np.ones(n)), {}, "never uses its key"),
        (lambda key, n: tuple(map(np.asarray, gaussian(key, n))), {}, "one large table"),
        (np.ones((5, 2)), {}, "or a table"),
        (COIN, {"n": 2}, "n must be"),
        (COIN, {"deleted": 5000}, "cannot exceed"),
        (COIN, {"fresh": 1}, "at least 32"),
        (COIN, {"key": 0.5}, "key must be"),
    ],
)
def test_bad_input_is_refused(draw, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.simulate(Mean(), draw, **{"n": 5, "loss": SQUARED, **options})
