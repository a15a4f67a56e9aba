import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Smoother, classification, names, refit_table, regression
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxstab as js

X, Y = regression(9, 3)
# Unlike scales, a large offset, a constant column, and one that is constant without row 0.
X = np.column_stack([X * [1, 100, 1e-3] + [1e6, 0, 0], np.full(9, 0.1), np.arange(9) == 0])
GROUPS = np.array([0, 1, 2, 0, 1, 0, 2, 0, 1])
RIDGE = js.Pipeline(js.Standardize(), js.Ridge(2.0))


def theirs(X, y, at):
    return make_pipeline(StandardScaler(), linear_model.Ridge(2.0)).fit(X, y).predict(at)


def by_group(predict):
    return [predict(X[g != GROUPS], Y[g != GROUPS], X[j : j + 1])[0] for j, g in enumerate(GROUPS)]


class BestColumn(js.Transform):
    """Uses y, so it would leak if it were fitted once."""

    def fit(self, X, y):
        return jnp.argmax(jnp.abs((y - y.mean()) @ X))

    def apply(self, state, x):
        return x[state][None]


class Squash(js.Transform):
    width: float = 1.0

    symmetric = True

    def apply(self, state, x):
        return jnp.tanh(x / self.width)


def test_every_refit_matches_scikit_learns_pipeline():
    np.testing.assert_allclose(js.leave_two_out(RIDGE, X, Y), refit_table(theirs, X, Y), atol=1e-8)


def test_unequal_groups_use_weights():
    np.testing.assert_allclose(js.leave_one_out(RIDGE, X, Y, groups=GROUPS), by_group(theirs), atol=1e-8)


def test_a_users_transform_is_refitted_and_needs_no_weights():
    def predict(X, y, at):
        best = [np.argmax(np.abs((y - y.mean()) @ X))]
        return np.array([jax.nn.softmax(-((X[:, best] - x[best]) ** 2)[:, 0] / 1e4) @ y for x in at])

    held_out = js.leave_one_out(js.Pipeline(BestColumn(), Smoother(100.0)), X, Y, groups=GROUPS)
    np.testing.assert_allclose(held_out, by_group(predict), atol=1e-5)


def test_constant_columns_have_finite_gradients(x64):
    def total(X):
        state = js.Standardize().fit(X[1:], None)
        return jnp.sum(js.Standardize().apply(state, X) ** 2), state

    slope, state = jax.jit(jax.grad(total, has_aux=True))(X)
    assert np.isfinite(slope).all()
    np.testing.assert_allclose(state.scale, StandardScaler().fit(X[1:]).scale_, rtol=1e-9)


def test_standardize_takes_pytrees_and_extreme_scales():
    data = {
        "huge": np.float32([1e30, 3e30]),
        "image": np.float32([[[0, 1]], [[2, 1]]]),
        "id": np.int32([4, 7]),
    }
    scaled = jax.jit(lambda X: js.Standardize().apply(js.Standardize().fit(X, None), X))(data)
    for name, expected in {"huge": [-1, 1], "image": [[[-1, 0]], [[1, 0]]], "id": [4, 7]}.items():
        np.testing.assert_allclose(scaled[name], expected, rtol=1e-6)
        assert scaled[name].dtype == data[name].dtype


def test_output_classes_and_symmetry_pass_through():
    inner = js.Pipeline(Squash(), js.KNNClassifier(1, classes=("c", "b", "a")))
    pipeline = js.Pipeline(js.Standardize(), inner)
    assert (pipeline.output, pipeline.classes, pipeline.symmetric) == (
        "probabilities",
        ("c", "b", "a"),
        False,
    )
    assert RIDGE.symmetric and not js.Pipeline(BestColumn(), js.Ridge()).symmetric
    X, y = classification(9, 2)
    fitted = js.fit(pipeline, X, np.array(["a", "b"])[y])
    np.testing.assert_array_equal(fitted.outputs(X), np.eye(3)[2 - y])
    assert RIDGE.replace(learner=js.Ridge(3.0)) == js.Pipeline(js.Standardize(), js.Ridge(3.0))


def test_status_and_input_flags_pass_through():
    class Picky(Smoother):
        def converged(self, model):
            return False

    assert names(js.fit(js.Pipeline(Squash(), Picky()), X, Y)) == {"not-converged"}
    tiny = js.fit(js.Pipeline(Squash(1e200), js.KNNRegressor()), X, Y)
    assert names(tiny, fails=True) == {"precision"}


def test_a_subclass_that_changes_fit_loses_the_inherited_weights():
    class Median(js.Standardize):
        def fit(self, X, y):
            return super().fit(X, y)._replace(mean=jnp.median(X, axis=0))

    with pytest.raises(NotImplementedError, match="Median must define fit_weighted"):
        Median().fit_weighted(X, Y, np.ones(9))


def test_refusals():
    for steps in [(), (js.Standardize(),), (js.Ridge(), js.Standardize()), (StandardScaler(), js.Ridge())]:
        with pytest.raises(TypeError, match=r"then one js\.Learner"):
            js.Pipeline(*steps)
    with pytest.raises(TypeError, match="runs outside JAX"):
        js.Pipeline(js.Standardize(), js.from_sklearn(linear_model.Ridge()))


def test_gradients_pass_through_a_neighbour_search(x64):
    pipeline = js.Pipeline(js.Standardize(), js.KNNRegressor(2))

    def prediction(X, y):
        return pipeline.predict(pipeline.fit(X, y), X[3])

    in_X, in_y = jax.jit(jax.grad(prediction, (0, 1)))(X, Y)
    assert not np.any(in_X) and in_y[3] == 0.5 and sorted(in_y.tolist()) == [0] * 7 + [0.5] * 2
