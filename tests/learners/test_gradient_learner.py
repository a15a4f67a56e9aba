import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import names, refit_table, regression, ridge_predictor
from sklearn import datasets

import jaxstab as js
from jaxstab._learners.descent import Urn
from jaxstab._learners.mlp import NetworkRefits

X, Y = regression(10, 2)
LINEAR = js.GradientLearner(lambda key, x: x, jnp.dot, js.losses.Squared(), optax.sgd, 0.1, steps=7)


def descend(X, y, at, rate=0.1):
    w = np.zeros(X.shape[1])
    for _ in range(7):
        w -= rate * 2 * X.T @ (X @ w - y) / len(y)
    return at @ w


def test_refits_take_exactly_the_steps_asked_for():
    np.testing.assert_allclose(js.leave_two_out(LINEAR, X, Y), refit_table(descend, X, Y), rtol=1e-12)


def test_weight_decay_is_a_penalty_on_the_summed_objective():
    fitted = js.fit(LINEAR.replace(alpha=3.0, steps=400), X, Y)
    np.testing.assert_allclose(fitted.predict(X), ridge_predictor(1.5, intercept=False)(X, Y, X), rtol=1e-9)


@pytest.mark.parametrize("rate", [5.0, 1e60])
def test_divergence_is_flagged(rate):
    assert js.fit(LINEAR, X, Y).ok
    assert names(js.fit(LINEAR.replace(learning_rate=rate), X, Y), fails=True) == {"not-converged"}


def test_minibatches_follow_the_seed_and_ignore_rows_of_weight_zero():
    learner = LINEAR.replace(batch_size=3)
    assert LINEAR.symmetric and not learner.symmetric
    js.check_learner(learner, X, Y, checks="fit_weighted").check()
    params = [js.fit(each, X, Y).model.params for each in (learner, learner.replace(seed=1))]
    assert not np.allclose(*params)


def test_the_gradient_in_the_learning_rate_is_right_and_takes_bounded_memory(x64):
    def slope(steps, X, y):
        def prediction(rate):
            learner = LINEAR.replace(learning_rate=rate, steps=steps)
            return learner.predict(learner.fit(X, y), X[0])

        return jax.jit(jax.grad(prediction)).lower(0.1).compile()

    expected = (descend(X, Y, X[0], 0.1 + 1e-6) - descend(X, Y, X[0], 0.1 - 1e-6)) / 2e-6
    np.testing.assert_allclose(slope(7, X, Y)(0.1), expected, rtol=1e-6)
    held = slope(10_000, *regression(50, 500)).memory_analysis().temp_size_in_bytes
    assert held < 10_000 * 500 * 8 / 10


def test_an_equinox_model_with_the_default_optimiser():
    learner = js.GradientLearner(
        init=lambda key, x: eqx.nn.MLP(x.size, 2, 8, 1, key=key),
        apply=lambda model, x: model(x),
        objective=js.losses.Log(),
        learning_rate=0.05,
        steps=49,
        output="logits",
    )
    inputs, labels = np.float32(X + 3 * np.sign(X[:, :1])), np.where(X[:, 0] > 0, "right", "left")
    fitted = js.fit(learner, inputs, labels)
    assert isinstance(fitted.model.params, eqx.nn.MLP) and fitted.predict(inputs).tolist() == labels.tolist()
    held_out = js.leave_one_out(learner, inputs, labels)
    assert held_out.dtype == np.float32 and (held_out.argmax(axis=1) == (X[:, 0] > 0)).all()


def test_the_default_network_learns_a_curve_from_unscaled_data():
    X, y = datasets.make_friedman1(400, noise=1, random_state=0)
    X, y = 1000 * X + 5000, np.column_stack([100 * y + 1e4, -y])
    errors = js.fit(js.MLP(), X[:200], y[:200]).predict(X[200:]) - y[200:]
    linear = ridge_predictor(0.0)(X[:200], y[:200], X[200:]) - y[200:]
    assert np.all(np.mean(errors**2, axis=0) < 0.6 * np.mean(linear**2, axis=0))


def test_the_default_classifier_learns_a_curved_boundary_and_keeps_an_absent_class():
    X, y = datasets.make_moons(400, noise=0.15, random_state=0)
    fitted = pickle.loads(pickle.dumps(js.fit(js.MLPClassifier(), X[:200], y[:200], classes=3)))
    assert fitted.outputs(X[200:]).shape == (200, 3) and np.mean(fitted.predict(X[200:]) == y[200:]) > 0.94


@jax.jit
def real_fit(learner, X, y, at):
    model = learner.fit(X, y)
    return jax.vmap(lambda x: learner.predict(model, x))(at)


@jax.jit
def shared_refits(learner, X, y):
    """Entry [i, j] is the prediction on row j without rows i and j, as in `leave_two_out`."""
    refits, (i, j) = learner.refits(X, y), np.indices((len(X), len(X))).reshape(2, -1)
    assert isinstance(refits, NetworkRefits)
    doubles = refits.without_two(None, i, j)
    return jax.tree.map(lambda leaf: leaf.reshape(len(X), len(X), *leaf.shape[1:]), doubles)


def real_refits(learner, X, y):
    rows = range(len(X))
    without = [[(np.delete(X, [i, j], 0), np.delete(y, [i, j], 0), X[[j]]) for j in rows] for i in rows]
    return np.array([[real_fit(learner, *each)[0] for each in row] for row in without])


SMALL = js.MLP(hidden=(4,), steps=9, activation=jax.nn.relu)
NETWORKS = {
    "columns": (js.MLP((4, 3), steps=9, seed=2, activation=jax.nn.softmax), np.column_stack([Y, Y**2])),
    "two classes": (js.MLPClassifier((), steps=9, classes=2), (Y > 0).astype(int)),
    "a class of one row": (js.MLPClassifier(4, steps=9, classes=3), np.r_[2, np.arange(9) % 2]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_refits_that_share_their_inputs_equal_real_ones(name, x64):
    learner, y = NETWORKS[name]
    np.testing.assert_allclose(js.leave_two_out(learner, X, y), real_refits(learner, X, y), rtol=1e-9)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


AWKWARD = {
    "an offset": (X + 1e9, Y),
    "tiny values": (X * 1e-303, Y),
    "two outliers": (changed(X, np.s_[:2, 0], 1e200), changed(Y, 0, 1e200)),
    "an outlier that overflows when scaled": (changed(X * 1e-10, (3, 1), 1e305), Y),
    "a column that only two rows vary": (changed(X, np.s_[2:, 1], 0.1), Y),
    "inputs that are not finite": (changed(X, np.s_[:2, 0], [np.nan, np.inf]), Y),
    "a target that is not finite": (X, changed(Y, 0, np.nan)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_row_left_out_does_not_reach_its_refit(name, x64):
    X, y = AWKWARD[name]
    found, expected = shared_refits(SMALL, X, y), real_refits(SMALL, X, y)
    np.testing.assert_allclose(found.on_j, expected, rtol=1e-5 if name == "an offset" else 1e-9)
    broken = np.flatnonzero(~np.isfinite(X.sum(axis=1) + y))
    fails = [[not {*broken} <= {i, j} for j in range(10)] for i in range(10)]
    np.testing.assert_array_equal(found.status != 0, fails)


def test_shared_refits_have_the_gradients_of_real_ones(x64):
    def shared(learner, X, y):
        return learner.refits(X, y).without_one(jnp.arange(1)).prediction[0]

    def real(learner, X, y):
        return learner.predict(learner.fit(X[1:], y[1:]), X[0])

    learner = js.MLP(3, steps=4)
    found, expected = (jax.jit(jax.grad(each, (0, 1, 2)))(learner, X, Y) for each in (shared, real))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8)


def test_minibatches_and_tiny_samples_are_refitted_in_the_general_way():
    for learner, n in ((SMALL.replace(batch_size=3), 10), (SMALL, 4)):
        assert type(learner.refits(X[:n], Y[:n])) is js.Refits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": optax.sgd(0.1)}, "function of the learning rate"),
        ({"steps": 0}, "steps must be a positive integer"),
        ({"batch_size": 0.5}, "batch_size must be a positive integer"),
        ({"learning_rate": -1.0}, "learning_rate must be finite and positive"),
        ({"output": "logit"}, "output must be one of"),
        ({"objective": js.losses.ZeroOne()}, "no gradient"),
        ({"objective": js.losses.Log()}, "reads logits or probabilities"),
        ({"objective": lambda output, y: jnp.stack([output, y])}, "one number for a row"),
        ({"init": lambda key, x: 1}, "float arrays to train"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.fit(LINEAR.replace(**changes), X, Y)


def test_the_instability_of_minibatches_falls_as_one_over_n():
    learner = LINEAR.replace(batch_size=8, steps=200, learning_rate=0.02)
    small, large = (
        js.stability(learner, *regression(n, 2), loss=js.losses.Squared(), pairs=8 * n).beta(1)
        for n in (100, 800)
    )
    assert 4 < small / large < 16


def test_draws_are_uniform_on_the_rows_kept_and_change_only_where_they_hit_a_missing_one():
    def draws(numbers):
        urn = Urn.of(js.extend.RowNumbers(np.array(numbers), 6), None)
        return np.array(numbers)[urn.draw(jax.random.key(0), 40_000)]

    full, kept = draws([0, 1, 2, 3, 4, 5]), draws([0, 2, 5])
    same = np.isin(full, [0, 2, 5])
    assert np.array_equal(full[same], kept[same])
    np.testing.assert_allclose(np.bincount(kept) / len(kept), np.array([1, 0, 1, 0, 0, 1]) / 3, atol=0.01)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_dropout_stays_the_same_for_a_row_in_every_refit_and_is_off_in_prediction(batch_size):
    def apply(params, x, key):
        return params @ (x if key is None else jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0))

    learner = LINEAR.replace(apply=apply, batch_size=batch_size)
    assert not learner.symmetric
    js.check_learner(learner, X, Y, checks="fit_weighted").check()
    fitted = js.fit(learner, X, Y)
    np.testing.assert_allclose(fitted.predict(X), X @ fitted.model.params)
    assert not np.allclose(fitted.model.params, js.fit(learner.replace(apply=jnp.dot), X, Y).model.params)


def test_seeds_can_be_mapped_over(x64):
    def held_out(seed):
        return js.leave_one_out(SMALL.replace(seed=seed, batch_size=3), X, Y)

    mapped = jax.vmap(held_out)(jnp.arange(2))
    np.testing.assert_allclose(mapped[1], held_out(1), rtol=1e-9)
    assert not np.allclose(*mapped)
    np.testing.assert_allclose(held_out(jax.random.key(1)), mapped[1], rtol=1e-9)


@pytest.mark.parametrize(("batch_size", "tolerance"), [(None, 1e-9), (20_000, 0.02)])
def test_a_weight_counts_a_row_that_many_times(batch_size, tolerance, x64):
    counts = np.arange(10) % 3
    found = X @ LINEAR.replace(batch_size=batch_size).fit(X, Y, weights=counts).params
    expected = descend(np.repeat(X, counts, 0), np.repeat(Y, counts), X)
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
