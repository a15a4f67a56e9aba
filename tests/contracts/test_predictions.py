"""A prediction that is a pytree gives, in every workflow, what the same numbers give as one array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import regression

import jaxstab as js

X, Y = regression(20, 3)
NEW = X[:4] + 0.5
slow = pytest.mark.slow


class AsArray(js.Learner):
    """A local mean, and two quantiles around it."""

    width: float = 1.0

    symmetric = True

    def fit(self, X, y):
        return X, y

    def predict(self, model, x):
        X, y = model
        mean = jax.nn.softmax(-jnp.sum((X - x[None]) ** 2, axis=1) / self.width) @ y
        return jnp.stack([mean - jnp.std(y), mean + jnp.std(y), mean])


class AsTree(AsArray):
    symmetric = True

    def predict(self, model, x):
        values = super().predict(model, x)
        return {"limits": values[:2], "mean": values[2]}


class Mean(AsArray):
    symmetric = True

    def predict(self, model, x):
        return super().predict(model, x)[2]


def on_array(prediction, y):
    return jnp.tanh(jnp.sum(jnp.abs(prediction[:2] - y)) / 9 + (prediction[2] - y) ** 2 / 9)


def on_tree(prediction, y):
    return on_array(jnp.append(prediction["limits"], prediction["mean"]), y)


def draw(key, n):
    rows = jax.random.normal(key, (n, 4))
    return rows[:, :3], rows[:, 0] + rows[:, 3]


def by_grid(learner, loss):
    return js.Tuned(learner, loss, grid={"width": [0.1, 3.0]})


WORKFLOWS = {
    "assess": lambda m, loss: js.assess(m, X, Y, loss=loss).upper,
    "folds": lambda m, loss: js.assess(m, X, Y, loss=loss, folds=10).upper,
    "groups": lambda m, loss: js.stability(m, X, Y, loss=loss, groups=np.arange(20) % 7).betas,
    "evaluate": lambda m, loss: js.evaluate(m, X, Y, metrics={"own": loss})["own"].upper,
    "compare": lambda m, loss: js.compare(m, m.replace(width=2.0), X, Y, loss=loss).upper,
    "select": lambda m, loss: js.select(m, X, Y, loss=loss, grid={"width": [1, 2]}).estimates,
    "importance": lambda m, loss: js.importance(m, X, Y, loss=loss)[0].upper,
    "tune": lambda m, loss: js.tune(m, X, Y, loss=loss, steps=3).values,
    "Tuned": lambda m, loss: js.leave_one_out(by_grid(m, loss), X, Y, loss=loss),
    "Pipeline": lambda m, loss: js.leave_one_out(js.Pipeline(js.Standardize(), m), X, Y, loss=loss),
    "value_rows": lambda m, loss: js.value_rows(m, X, Y, NEW, Y[:4], loss=loss).values,
    "certify": lambda m, loss: js.certify(m, X, Y, loss=js.Loss(loss, range=1), key=0).upper,
    "simulate": lambda m, loss: js.simulate(m, draw, n=10, loss=loss, repeats=20, key=0).beta(2),
    "diagnose": lambda m, loss: jax.tree.leaves(js.diagnose(m, X, Y, loss=loss))[-1],
    "grad": lambda m, loss: jax.grad(lambda m: js.assess(m, X, Y, loss=loss).upper)(m).width,
}


@pytest.mark.parametrize(
    "name", [name if name == "assess" else pytest.param(name, marks=slow) for name in WORKFLOWS]
)
def test_a_loss_gets_the_pytree(name):
    found = WORKFLOWS[name](AsTree(), on_tree)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, WORKFLOWS[name](AsArray(), on_array), rtol=1e-5)


def test_predictions_come_back_as_the_pytree():
    for predict in (lambda m: js.leave_one_out(m, X, Y), lambda m: js.fit(m, X, Y).predict(NEW)):
        tree, array = predict(AsTree()), predict(AsArray())
        np.testing.assert_allclose(tree["limits"], array[:, :2])
        np.testing.assert_allclose(tree["mean"], array[:, 2])


@slow
def test_a_prediction_interval_is_around_the_mean():
    tree, mean = (js.predict_interval(m, X, Y, NEW, delta=0.2) for m in (AsTree(), Mean()))
    np.testing.assert_allclose([tree.lower, tree.prediction], [mean.lower, mean.prediction])


@slow
def test_a_mixture_draws_all_parts_from_one_model():
    def outputs(learner, loss):
        certificate = js.certify(learner, X, Y, loss=js.Loss(loss, range=1), method="progressive", key=0)
        return certificate.model.predict(NEW, key=1)

    np.testing.assert_allclose(outputs(AsTree(), on_tree)["limits"], outputs(AsArray(), on_array)[:, :2])


class Pair(AsArray):
    def predict(self, model, x):
        return x[0], x[1]


class Classifier(Pair):
    output = "logits"


class OnHost(js.extend.HostLearner):
    def fit(self, X, y):
        return None

    def predict(self, model, X):
        return X[:, 0], X[:, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.leave_one_out(Pair(), X, Y, loss=js.losses.Squared()), 'named "mean"'),
        (lambda: js.predict_interval(Pair(), X, Y, NEW), 'named "mean"'),
        (lambda: js.fit(Classifier(), X, Y > 0), "one array, as for any classifier"),
        (lambda: js.fit(OnHost(), X, Y), "in its columns"),
        (lambda: js.leave_one_out(OnHost(), X, Y), "in its columns"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TypeError, match=message):
        call()
