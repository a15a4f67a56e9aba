import json

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from reference import names, regression

import jaxstab as js

X, Y = regression(12, 2)
LOSS = js.losses.Squared()
SGD = js.GradientLearner(lambda key, x: x, jnp.dot, LOSS, optax.sgd, 0.1, steps=11, batch_size=3)


@pytest.fixture(scope="module")
def path():
    return js.training_path(SGD, X, Y, loss=LOSS, steps=[11, 1, 4])


def assert_same(found, expected):
    np.testing.assert_allclose(found.stability.losses, expected.stability.losses, rtol=1e-9)
    np.testing.assert_allclose(found.stability.betas, expected.stability.betas, rtol=1e-8)
    np.testing.assert_allclose([found.lower, found.upper], [expected.lower, expected.upper], rtol=1e-8)


def test_a_step_equals_the_learner_that_stops_there(path):
    assert path.steps == (1, 4, 11) and path.ok and path.guarantee == "approximate"
    assert_same(path.at(4), js.assess(SGD.replace(steps=4), X, Y, loss=LOSS))
    assert path.beta(2)[1] == path.at(4).stability.beta(2)


def test_a_network_in_weighted_groups_of_sampled_pairs_ends_where_assess_does():
    learner = js.MLP(3, steps=5)
    shared = {"loss": LOSS, "groups": np.arange(12) // 2, "weights": 1 + np.arange(12) % 3}
    found = js.training_path(learner, X, Y, pairs=9, **shared).at(5)
    assert_same(found, js.assess(learner, X, Y, pairs=found.stability.pairs, **shared))


def test_all_steps_share_one_run_of_each_refit():
    calls = []

    def counted(rate):
        def update(gradient, state, params=None):
            jax.debug.callback(lambda _: calls.append(1), gradient)
            return jax.tree.map(lambda each: -rate * each, gradient), state

        return optax.GradientTransformation(lambda params: (), update)

    learner = SGD.replace(optimizer=counted, steps=4)
    js.training_path(learner, X[:5], Y[:5], loss=LOSS, steps=[1, 2, 3, 4], tile=5).check()
    jax.effects_barrier()
    assert 4 * (5 + 10) <= len(calls) < 2 * 4 * (5 + 10)


def test_stability_grows_with_steps_over_n_as_hardt_recht_and_singer_prove():
    """For a convex, smooth, L-Lipschitz loss, replacing a row moves the expected loss by
    at most 2·L²·rate·steps/n. Logistic loss on unit rows has L = 1, and a removal replaces a row's draws."""
    rate, steps = 0.05, np.array([10, 40, 160])
    learner = js.GradientLearner(
        lambda key, x: x, jnp.dot, js.losses.Log(), optax.sgd, rate, 160, batch_size=1, output="logits"
    )
    rows = np.random.default_rng(0).normal(size=(90, 5))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    scaled = []
    for n in (30, 90):
        found = js.training_path(learner, rows[:n], rows[:n, 0] > 0, loss=js.losses.Log(), steps=steps)
        assert np.all(found.beta(1) <= 2 * rate * steps / n) and np.all(np.diff(found.beta(1)) > 0)
        scaled.append(found.beta(1) * n / (rate * steps))
    assert np.max(scaled) < 4 * np.min(scaled)


def test_the_gradient_is_that_of_finite_differences(x64):
    def upper(rate):
        return js.training_path(SGD.replace(learning_rate=rate), X, Y, loss=LOSS, steps=[11, 1, 4]).upper[1]

    expected = (upper(0.1 + 1e-6) - upper(0.1 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.grad(upper))(0.1), expected, rtol=1e-5)


def test_divergence_is_flagged():
    failed = js.training_path(SGD.replace(learning_rate=5.0), X, Y, loss=LOSS, steps=[11, 1, 4])
    assert names(failed, fails=True) == {"not-converged"} and failed.upper[-1] == np.inf
    assert "FAILED" in repr(failed)


def test_it_is_stored_printed_and_plotted(path):
    assert js.from_dict(json.loads(json.dumps(path.to_dict()))) == path
    assert "on its own at 95%" in repr(path) and len(path.table.to_pandas()) == 3
    matplotlib.use("Agg")
    risk, stability = js.plot.training(path).figure.axes
    np.testing.assert_array_equal(risk.lines[0].get_ydata(), path.estimate)
    np.testing.assert_array_equal(stability.lines[0].get_ydata(), path.beta(2))


@pytest.mark.parametrize("steps", [[0], [12], [1.5], []])
def test_steps_outside_the_run_are_refused(steps):
    with pytest.raises(ValueError, match="from 1 to the learner's 11"):
        js.training_path(SGD, X, Y, loss=LOSS, steps=steps)


def test_a_pipeline_stops_its_last_step():
    stopped = js.Pipeline(js.Standardize(), SGD).stopped_at((2, 11), np.int32(0))
    expected = js.fit(js.Pipeline(js.Standardize(), SGD.replace(steps=2)), X, Y).predict(X)
    assert stopped.training_steps == 11
    np.testing.assert_allclose(js.fit(stopped, X, Y).predict(X), expected)


def test_a_learner_without_steps_is_refused():
    with pytest.raises(TypeError, match="Ridge is not trained in steps"):
        js.training_path(js.Ridge(), X, Y, loss=LOSS)
