"""Inputs on which a plausible wrong number would otherwise come back without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import Smoother, classification, names, regression

import jaxstab as js
from jaxstab._results.curves import binomial_limit

SQUARED = js.losses.Squared()
X, Y = regression(20, 3)


def test_too_few_scores_for_the_classes():
    class TwoLogits(Smoother):
        output = "logits"

        def predict(self, model, x):
            return x[:2]

    with pytest.raises(ValueError, match="3 classes"):
        js.assess(TwoLogits(), *classification(20, 3, classes=3), loss=js.losses.Log())


def test_errors_at_the_rounding_of_y():
    y = 100 * X.sum(axis=1) + 1e-5 * Y
    assert js.assess(js.Ridge(0.0), X, y, loss=SQUARED).ok
    assert "precision" in names(js.assess(js.Ridge(0.0), X, y, loss=SQUARED, dtype=np.float32), fails=True)
    assert "near-rounding" in names(js.assess(js.Ridge(0.0), X, X.sum(axis=1), loss=SQUARED), fails=False)


def test_a_function_loss_keeps_the_digits_of_a_small_change():
    prediction, change, y = np.float32([5000.5, 1e-5, 5000])
    assert js.Loss(lambda p, y: (p - y) ** 2).change(prediction, change, y) == pytest.approx(1e-5, rel=1e-3)
    assert js.Loss(lambda p, y: p > y).change(y, np.float32(1), y) == 1


def test_a_negative_poisson_mean_is_no_perfect_prediction():
    loss = js.losses.PoissonDeviance()
    assert (
        np.isnan(loss(-3.0, 0.0))
        and np.isnan(loss.change(1.0, -2.0, 0.0))
        and loss.change(0.0, 1.0, 0.0) == 2
    )


def test_tuning_without_a_finite_gradient_fails():
    class Kinked(Smoother):
        def predict(self, model, x):
            return jnp.mean(model[1]) + jnp.sqrt(self.bandwidth - self.bandwidth)

    result = js.tune(Kinked(), X, Y, loss=SQUARED)
    assert not result.converged and "gradient-not-finite" in names(result, fails=True)


def test_a_short_name_may_be_unconstrained():
    class Constant(js.Learner):
        level: float = 1.0

        def fit(self, X, y):
            return self.level

        def predict(self, model, x):
            return model

    result = js.tune(js.Pipeline(Constant()), X, Y - 5, loss=SQUARED, unconstrained="level")
    assert result.learner.learner.level == pytest.approx(Y.mean() - 5, rel=1e-4)


def test_a_column_mask_of_the_wrong_length():
    with pytest.raises(ValueError, match="mask"):
        js.compare(js.Ridge(), js.Ridge(), X, Y, loss=SQUARED, columns=(None, [False, True]))


def test_integers_are_not_narrowed():
    frame = pd.DataFrame({"a": X[:, 0].astype(np.float16), "b": 2049 + 2 * np.arange(20)})
    expected = js.leave_one_out(js.Ridge(), frame.astype(np.float32), Y)
    np.testing.assert_array_equal(js.leave_one_out(js.Ridge(), frame, Y), expected)
    with pytest.raises(ValueError, match="32 bits"):
        js.leave_one_out(Smoother(), {"time": np.arange(20) + 2**40}, Y, dtype=np.float32)


def test_a_constant_column_is_no_loss_of_precision():
    inputs = np.c_[X[:, :2], np.full(20, 1e4)].astype(np.float32)
    assert js.stability(js.Ridge(), inputs, Y.astype(np.float32), loss=SQUARED).ok


def test_an_interval_first_read_inside_jit_is_concrete_afterwards():
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED)
    traced = jax.jit(lambda: result.intervals["basic"].upper)()
    assert float(result.intervals["basic"].upper) == pytest.approx(float(traced), rel=1e-5)


@pytest.mark.parametrize("trials", [20_000, 200_000])
def test_a_traced_binomial_limit_errs_on_the_wide_side_in_float32(trials):
    counts = np.float32([0, 3, 40, 500, 9000])
    traced = jax.jit(binomial_limit, static_argnums=1)(counts, trials, np.float32(1e-3))
    ratio = np.asarray(traced) / binomial_limit(counts, trials, 1e-3)
    assert np.all((ratio > 1 - 1e-5) & (ratio < 1.1)), ratio
