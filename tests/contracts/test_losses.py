import jax
import numpy as np
import pytest
from reference import TOY_X, TOY_Y, Smoother
from scipy import special, stats
from sklearn import metrics

import jaxstab as js
from jaxstab._core.numerics import student_quantile

L = js.losses
RNG = np.random.default_rng(0)
VALUES, COUNTS = RNG.gamma(2, size=50), RNG.poisson(2, 50).astype(float)
SCORE, BIT = RNG.normal(size=50), RNG.integers(2, size=50)
SCORES, CLASS = RNG.normal(size=(50, 3)), RNG.integers(3, size=50)

CASES = [
    (L.Squared(), VALUES, COUNTS, metrics.mean_squared_error(COUNTS, VALUES)),
    (L.Squared(clip=1.0), VALUES, COUNTS, np.minimum((VALUES - COUNTS) ** 2, 1).mean()),
    (L.Absolute(), VALUES, COUNTS, metrics.mean_absolute_error(COUNTS, VALUES)),
    (L.Huber(0.7), VALUES, COUNTS, special.huber(0.7, VALUES - COUNTS).mean()),
    (L.PoissonDeviance(), VALUES, COUNTS, metrics.mean_poisson_deviance(COUNTS, VALUES)),
    (L.Log(output="logits"), SCORE, BIT, metrics.log_loss(BIT, special.expit(SCORE))),
    (L.Log(output="logits"), SCORES, CLASS, metrics.log_loss(CLASS, special.softmax(SCORES, 1))),
    (L.Brier(output="logits"), SCORE, BIT, metrics.brier_score_loss(BIT, special.expit(SCORE))),
    (
        L.Brier(output="logits"),
        SCORES,
        CLASS,
        metrics.brier_score_loss(CLASS, special.softmax(SCORES, 1)) / 2,
    ),
    (L.Hinge(), SCORE, BIT, metrics.hinge_loss(BIT, SCORE)),
    (L.Hinge(), SCORES, CLASS, metrics.hinge_loss(CLASS, SCORES)),
    (L.ZeroOne(output="margin"), SCORES, CLASS, metrics.zero_one_loss(CLASS, SCORES.argmax(1))),
]


@pytest.mark.parametrize(("loss", "prediction", "y", "expected"), CASES)
def test_values_and_changes(x64, loss, prediction, y, expected):
    @jax.jit
    @jax.vmap
    def evaluate(prediction, change, y):
        return loss(prediction, y), loss(prediction + change, y), loss.change(prediction, change, y)

    before, after, change = evaluate(
        prediction, np.random.default_rng(1).exponential(size=prediction.shape), y
    )
    np.testing.assert_allclose(np.mean(before), expected, rtol=1e-10)
    np.testing.assert_allclose(change, np.subtract(after, before), atol=1e-12)


def test_log_loss_reads_probabilities_and_extreme_logits():
    assert L.Log(output="probabilities")(np.array([0.2, 0.8]), 1) == pytest.approx(-np.log(0.8))
    assert L.Log(output="logits")(np.float32(-200), 1) == pytest.approx(200)


def test_a_subclass_does_not_inherit_the_formula_for_the_change():
    class Doubled(L.Squared):
        def value(self, prediction, y):
            return 2 * super().value(prediction, y)

    assert Doubled().change(1.0, 1.0, 0.0) == 6


def test_losses_refuse_outputs_that_they_cannot_read():
    with pytest.raises(ValueError, match="output = 'margin'"):
        js.assess(js.RidgeClassifier(), TOY_X, [0, 1, 0, 1, 1], loss=L.Log())
    with pytest.raises(ValueError, match="one number for a row"):
        js.assess(js.Ridge(), TOY_X, np.c_[TOY_Y, TOY_Y], loss=lambda p, y: (p - y) ** 2)
    with pytest.raises(TypeError, match=r"Squared\(\)"):
        js.assess(js.Ridge(), TOY_X, TOY_Y, loss=L.Squared)
    with pytest.raises(js.ResultError, match="0-1 loss needs labels"):
        js.stability(Smoother(), TOY_X, [0, 1, 0, 1, 1], loss=L.ZeroOne()).check()


def test_student_quantile_agrees_with_scipy(x64):
    tails, dof = np.meshgrid([0.9, 0.5, 0.05, 0.01, 1e-6], [2.0, 3, 4, 9, 29, 1e6])
    np.testing.assert_allclose(jax.jit(student_quantile)(tails, dof), stats.t.isf(tails / 2, dof), rtol=1e-5)


def test_a_users_loss_is_not_judged_by_its_name():
    def precision_error(prediction, y):
        return (1 / prediction - 1 / y) ** 2

    assert js.Loss(precision_error)(0.5, 1.0) == 1
