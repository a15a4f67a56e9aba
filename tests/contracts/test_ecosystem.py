"""jaxstab's objects hold those of other JAX libraries, and pass through `jax.export`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import regression

import jaxstab as js

X, Y = (each.astype(np.float32) for each in regression(8, 2))


class OneStep(js.Learner):
    """One step of an optimiser, from 0, on features that a network makes."""

    network: eqx.nn.MLP
    optimizer: optax.GradientTransformation

    def fit(self, X, y):
        start = jnp.zeros(2, X.dtype)
        return self.optimizer.update(-y @ jax.vmap(self.network)(X), self.optimizer.init(start))[0]

    def predict(self, model, x):
        return self.network(x) @ model


def test_a_network_and_an_optimiser_are_fields_whose_arrays_are_leaves():
    network = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    learner = OneStep(network, optax.sgd(0.1))

    def by_hand(network):
        features = jax.vmap(network)(X)
        return jnp.sum(0.1 * features * ((Y @ features)[None] - Y[:, None] * features), axis=1)

    np.testing.assert_allclose(js.leave_one_out(learner, X, Y), by_hand(network), rtol=1e-4)
    found = jax.jit(jax.grad(lambda learner: js.leave_one_out(learner, X, Y).sum()))(learner)
    expected = eqx.filter_jit(eqx.filter_grad(lambda network: by_hand(network).sum()))(network)
    np.testing.assert_allclose(
        found.network.layers[0].weight, expected.layers[0].weight, rtol=1e-4, atol=1e-7
    )
    assert found.network.activation is network.activation and len(jax.tree.leaves(learner)) == 4


def test_such_a_learner_is_replaced_and_pickled_whole():
    learner = OneStep(eqx.nn.MLP(2, 2, 3, 1, np.tanh, np.sin, key=jax.random.key(0)), optax.sgd(0.1))
    plain = learner.replace(optimizer=None)
    assert pickle.loads(pickle.dumps(plain)) == plain != learner


def test_a_result_survives_export_and_its_serialisation():
    assess = jax.jit(lambda learner: js.assess(learner, X, Y, loss=js.losses.Squared()))
    exported = jax.export.export(assess)(js.Ridge())
    found, expected = (jax.export.deserialize(exported.serialize()).call(js.Ridge()), assess(js.Ridge()))
    assert found == expected and found.ok


@pytest.mark.parametrize(
    "make", [lambda most: js.losses.Squared(range=(0, most)), lambda most: js.Constants(9, range=(0, most))]
)
def test_a_traced_range_is_refused_with_a_remedy(make):
    with pytest.raises(TypeError, match=r"range is static.*Pass a Python value"):
        jax.jit(make)(5.0)


def test_a_flax_module_is_a_field():
    nnx = pytest.importorskip("flax.nnx")
    network = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    learner = OneStep(network, optax.sgd(0.1))
    features = X @ network.kernel[...]
    expected = np.sum(0.1 * features * ((Y @ features)[None] - Y[:, None] * features), axis=1)
    np.testing.assert_allclose(js.leave_one_out(learner, X, Y), expected, rtol=1e-4)
    found = jax.jit(jax.grad(lambda learner: js.leave_one_out(learner, X, Y).sum()))(learner)
    # The predictions are quadratic in the kernel.
    np.testing.assert_allclose(
        np.vdot(found.network.kernel[...], network.kernel[...]), 2 * expected.sum(), 1e-4
    )


def test_a_lineax_solver_is_a_field():
    lineax = pytest.importorskip("lineax")

    class LeastSquares(js.Learner):
        solver: lineax.AbstractLinearSolver

        def fit(self, X, y):
            return lineax.linear_solve(lineax.MatrixLinearOperator(X), y, self.solver).value

        def predict(self, model, x):
            return x @ model

    expected = [X[i] @ np.linalg.lstsq(np.delete(X, i, 0), np.delete(Y, i))[0] for i in range(len(X))]
    np.testing.assert_allclose(js.leave_one_out(LeastSquares(lineax.QR()), X, Y), expected, rtol=1e-3)


@pytest.fixture
def guard_on_every_thread():
    yield lambda: jax.config.update("jax_transfer_guard", "disallow")
    jax.config.update("jax_transfer_guard", None)


def test_a_transfer_guard_stops_nothing(guard_on_every_thread, monkeypatch):
    monkeypatch.setattr("jaxstab._engine.job._lane_count", lambda job: 2)
    data, loss = jax.device_put((X, Y)), js.losses.Squared()
    expected = js.assess(js.Ridge(), *data, loss=loss, tile=4)
    slope = jax.jit(jax.grad(lambda X, y: js.assess(js.Ridge(), X, y, loss=loss).estimate))
    guard_on_every_thread()
    found = js.assess(js.Ridge(), *data, loss=loss, tile=4)
    assert found == expected and repr(found) == repr(expected)
    assert js.fit(js.Ridge(), *data).predict(data[0]).shape == slope(*data).shape[:1]
