"""The default interval: its coverage against a known true risk, its diagnostics, and its properties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Smoother, names, regression

import jaxstab as js
from jaxstab._risk.approximate import default_interval

SQUARED = js.losses.Squared()


def test_covers_least_squares_where_the_usual_error_bar_does_not():
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        X = rng.normal(size=(100, 60))
        y = X[:, 0] + rng.normal(size=100)
        error = np.linalg.solve(X.T @ X, X.T @ y) - np.eye(60)[0]
        risk, result = 1 + error @ error, js.assess(js.Ridge(0.0, intercept=False), X, y, loss=SQUARED)
        usual = 1.96 * np.sqrt(result.stability.variance / 100)
        hits.append([result.lower <= risk <= result.upper, abs(result.estimate - risk) <= usual])
    ours, usual = np.mean(hits, axis=0)
    assert 0.92 <= ours <= 0.98 and usual < 0.72


class Ignores(js.Learner):
    def fit(self, X, y):
        return jnp.zeros(())

    def predict(self, model, x):
        return model


def as_loss(prediction, y):
    return y


def assess_losses(losses, **options):
    return js.assess(Ignores(), np.arange(len(losses)), losses, loss=js.Loss(as_loss, **options))


def test_covers_a_rare_large_loss_that_the_sample_may_miss():
    rng = np.random.default_rng(0)
    results = [assess_losses(np.where(rng.random(100) < 0.02, 1, 1e-6), range=(0, 1)) for _ in range(300)]
    assert np.mean([r.lower <= 0.02 <= r.upper for r in results]) >= 0.93


def test_efron_stein_covers_a_learner_that_ignores_its_data():
    rng = np.random.default_rng(0)
    results = [
        assess_losses(rng.integers(2, size=100), range=(0, 1)).intervals["efron_stein"] for _ in range(100)
    ]
    assert all(r.lower <= 0.5 <= r.upper and r.radius < 0.3 and r.guarantee == "plug-in" for r in results)


def test_covers_a_signed_loss():
    rng = np.random.default_rng(0)
    results = [assess_losses(rng.normal(-1, 1, size=100)) for _ in range(400)]
    assert 0.93 <= np.mean([r.lower <= -1 <= r.upper for r in results]) <= 0.985


@pytest.mark.parametrize("ranged", [False, True])
def test_limits_move_with_a_constant_added_to_the_loss(ranged):
    losses = np.random.default_rng(0).chisquare(1, 100)
    losses[17] = 60
    losses -= losses.min()

    def moved_back(shift):
        result = assess_losses(losses + shift, range=(shift, np.inf) if ranged else None)
        assert "heavy-tail" in names(result)
        return [result.lower - shift, result.upper - shift]

    for shift in (-1e-6, 1e-6, -5, 5):
        np.testing.assert_allclose(moved_back(shift), moved_back(0), rtol=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_of_no_stated_range_covers_a_long_tail_on_either_side(sign):
    rng = np.random.default_rng(0)
    results = [assess_losses(sign * (rng.exponential(size=100) ** 2 - 1)) for _ in range(400)]
    assert 0.95 <= np.mean([r.lower <= sign <= r.upper for r in results]) <= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("draw", "mean"), [("exponential", 1), ("normal", 0)])
def test_covers_a_gaussian_density_under_its_negative_log(draw, mean):
    class Gaussian(js.Learner):
        def fit(self, X, y):
            return jnp.stack([y.mean(), y.var()])

        def predict(self, model, x):
            return model

    def negative_log(prediction, y):
        return (jnp.log(prediction[1]) + (y - prediction[0]) ** 2 / prediction[1]) / 2

    def limits(y):
        result = js.assess(Gaussian(), np.arange(30), y, loss=negative_log)
        return result.lower, result.upper

    samples = getattr(np.random.default_rng(0), draw)(size=(2000, 30))
    lower, upper = jax.lax.map(limits, jnp.asarray(samples), batch_size=50)
    variances = samples.var(axis=1)
    risks = (np.log(variances) + (1 + (mean - samples.mean(axis=1)) ** 2) / variances) / 2
    assert 0.93 <= np.mean((lower <= risks) & (risks <= upper)) <= 0.99


def test_no_spread_needs_a_range():
    assert names(assess_losses(np.ones(100)), fails=True) == {"no-spread"}
    bounded = assess_losses(np.ones(100), range=(0, 1))
    assert bounded.ok and bounded.lower < 0.97 and bounded.upper == 1


def test_a_heavy_tail_draws_advice_that_names_the_row():
    losses = np.random.default_rng(0).chisquare(1, 100)
    assert assess_losses(losses).findings == ()
    losses[17] = 60
    result = assess_losses(losses)
    assert result.ok and {(f.name, f.rows) for f in result.findings} == {
        ("heavy-tail", (17,)),
        ("few-rows", (17,)),
    }


def test_a_dominant_pair_draws_advice():
    X, y = regression(20, 3)
    X[:, 2] = np.isin(np.arange(20), [4, 11])
    y[[4, 11]] = 50
    assert "few-pairs" in names(js.assess(js.Ridge(1e-3), X, y, loss=SQUARED))


def test_sampling_error_widens_the_interval():
    X, y = regression(80, 20)
    results = [js.assess(js.Ridge(), X, y, loss=SQUARED, pairs=640, key=seed) for seed in range(30)]
    exact = js.assess(js.Ridge(), X, y, loss=SQUARED)
    assert exact.radius < np.mean([result.radius for result in results]) < 1.1 * exact.radius


@pytest.mark.parametrize("learner", [js.Ridge(), Smoother()])
@pytest.mark.parametrize("seed", range(5))
def test_properties(learner, seed):
    rng = np.random.default_rng(seed)
    X, y = regression(20, 3, seed)
    y, order, scale = y * rng.standard_cauchy(20), rng.permutation(20), 10 ** rng.uniform(-4, 4)

    def limits(X, y, delta=0.05):
        result = js.assess(learner, X, y, loss=SQUARED, delta=delta)
        values = [result.lower, result.estimate, result.upper, result.intervals["efron_stein"].upper]
        assert result.ok and np.isfinite([*values, *result.stability.betas]).all()
        return np.array(values)

    base = limits(X, y)
    assert 0 <= base[0] < base[1] < base[2]
    np.testing.assert_allclose(limits(X[order], y[order]), base, rtol=1e-7)
    np.testing.assert_allclose(limits(X, y * scale), base * scale**2, rtol=1e-6)
    assert np.sign(limits(X, y, 0.01) - base).tolist() == [-1, 0, 1, 1]


@pytest.mark.parametrize("exponent", [-170, -90, 0, 70, 170])
def test_ok_implies_finite_numbers(exponent):
    X, y = regression(20, 3)
    for scaled in ((X * 10.0**exponent, y), (X, y * 10.0**exponent)):
        result = js.assess(js.Ridge(), *scaled, loss=SQUARED)
        assert np.isfinite([result.lower, result.upper]).all() == result.ok
        assert not result.ok or (np.isfinite(result.stability.betas).all() and result.lower < result.upper)


def test_premises_add_a_proved_interval():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1))
    result = js.assess(
        js.KNNClassifier(1), X, X[:, 0] > 0, loss=js.losses.ZeroOne(), premises=js.bounds.Premises()
    )
    proved = result.intervals["proved"]
    assert (proved.guarantee, result.guarantee) == (
        "proved",
        "approximate",
    ) and result.upper < proved.upper < 1
    assert "proved bound" in str(result)


@pytest.mark.parametrize(("loss", "positives"), [(js.losses.Brier(), 2), (js.losses.Log(), 5)])
def test_rare_positives_are_no_heavy_tail(loss, positives):
    class Rate(js.Learner):
        output = "probabilities"

        def fit(self, X, y):
            return jnp.mean(y.astype(X.dtype))

        def predict(self, model, x):
            return model

    result = js.assess(Rate(), np.arange(200.0), np.arange(200) < positives, loss=loss)
    assert result.stability.losses.max() > 2.8 * np.log(200) * result.estimate
    assert "heavy-tail" not in names(result)


def test_an_interval_over_many_orders_of_magnitude_is_marked():
    X, y = regression(12, 2)
    s = js.stability(js.Ridge(), X, y, loss=js.losses.Squared())
    healthy, wild = (default_interval(each, 0.05) for each in (s, s.replace(cross=100 * s.estimate**2)))
    assert wild.ok and wild.vacuous and "uninformative" in names(wild) and not healthy.vacuous
