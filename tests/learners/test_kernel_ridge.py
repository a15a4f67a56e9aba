import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import TOY_X, TOY_Y, assert_moments_match, names, refit_table, regression, ridge_predictor
from sklearn.kernel_ridge import KernelRidge

import jaxstab as js
from jaxstab.kernels import RBF, Linear, Matern

SQUARED = js.losses.Squared()


def sklearn_predictor(alpha, lengthscale):
    model = KernelRidge(alpha=alpha, kernel="rbf", gamma=0.5 / lengthscale**2)
    return lambda X, y, at: model.fit(X, y).predict(at)


def test_fit_and_moments_match_scikit_learns_refits():
    X, y = regression(12, 6, outputs=2)
    learner, predict = js.KernelRidge(0.3, RBF(2.0)), sklearn_predictor(0.3, 2.0)
    np.testing.assert_allclose(js.fit(learner, X, y).predict(X + 0.1), predict(X, y, X + 0.1))
    table = np.sum((refit_table(predict, X, y) - y) ** 2, axis=-1)
    assert_moments_match(js.stability(learner, X, y, loss=SQUARED, tile=7), table)


@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (1e8, 1e6)])
def test_a_linear_kernel_with_an_intercept_is_ridge_at_any_offset(x_offset, y_offset):
    table = js.leave_two_out(
        js.KernelRidge(1.0, Linear(), intercept=True), TOY_X + x_offset, TOY_Y + y_offset
    )
    np.testing.assert_allclose(np.diag(table) - y_offset, [9 / 4, 77 / 39, 13 / 4, 125 / 39, 121 / 24])
    np.testing.assert_allclose(table - y_offset, refit_table(ridge_predictor(1.0), TOY_X[:, None], TOY_Y))


def test_more_columns_than_rows_with_almost_no_penalty():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 50)), rng.normal(size=20)
    losses = js.leave_one_out(js.KernelRidge(1e-12, Linear(), intercept=True), X, y, loss=SQUARED)
    assert losses.mean() == pytest.approx(0.685493, abs=1e-6)


def test_weighted_fits_and_refits_with_a_users_function_and_an_intercept(x64):
    X, y = regression(12, 3, outputs=2)
    learner, kept = js.KernelRidge(0.5, lambda a, b: a @ b, intercept=True), np.arange(12) % 3 > 0

    @jax.jit
    def predictions(weights):
        model = learner.fit_weighted(X, y, weights)
        return jax.vmap(lambda x: learner.predict(model, x))(X), learner.refits(X, y).fitted()

    weighted, fitted = predictions(kept.astype(float))
    np.testing.assert_allclose(weighted, ridge_predictor(0.5)(X[kept], y[kept], X))
    np.testing.assert_allclose(fitted, ridge_predictor(0.5)(X, y, X))


def test_gradients_of_the_fast_path_and_of_real_refits_on_equal_rows(x64):
    X, y = regression(8, 2)
    X[1] = X[0]

    def fast(learner, X, y):
        return jnp.sum(js.leave_one_out(learner, X, y) ** 2)

    def slow(learner, X, y):
        return jnp.sum(js.Refits(learner, X, y).without_one(jnp.arange(8)).prediction ** 2)

    learner = js.KernelRidge(0.5, Matern([1.0, 2.0], nu=0.5), intercept=True)
    fast = jax.jit(jax.value_and_grad(fast, (0, 1, 2)))
    ours, theirs = fast(learner, X, y), jax.jit(jax.value_and_grad(slow, (0, 1, 2)))(learner, X, y)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=1e-8)
    up, down = (fast(learner.replace(kernel=Matern([1 + h, 2.0], 0.5)), X, y)[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(ours[1][0].kernel.lengthscale[0], (up - down) / 2e-6, rtol=1e-6)


def test_repeated_eigenvalues_and_a_bad_traced_lengthscale():
    X, y = np.float32([[1, 0], [-1, 0], [0, 1], [0, -1]]), np.float32([1, 2, 3, 4])

    def estimate(scale):
        return js.leave_one_out(js.KernelRidge(1.0, Linear()), scale * X, y, loss=SQUARED).mean()

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(estimate))(1.0), (16.375, 10.75), rtol=1e-5)
    fits = jax.jit(jax.vmap(lambda scale: js.fit(js.KernelRidge(1.0, RBF(scale)), X, y).ok))
    assert fits(np.float32([1, -1])).tolist() == [True, False]


def test_float32_is_flagged_where_it_fails_and_only_there():
    X = np.linspace(0, 1, 100, dtype=np.float32)[:, None]
    y = np.sin(6 * X[:, 0]) + np.random.default_rng(0).normal(size=100).astype(np.float32)
    for alpha in (1e-7, 1e-5):  # Cholesky fails, and succeeds without accuracy
        with pytest.warns(RuntimeWarning, match="float64, raise the penalty"):
            assert np.isnan(js.leave_one_out(js.KernelRidge(alpha), X, y, dtype=X.dtype)).all()
        assert names(js.fit(js.KernelRidge(alpha), X, y, dtype=X.dtype), fails=True) == {"precision"}
    held_out = js.leave_one_out(js.KernelRidge(1e-2), X, y)
    assert held_out.dtype == np.float32 and js.fit(js.KernelRidge(1e-2), X, y).ok
    exact = sklearn_predictor(1e-2, 1.0)(np.float64(X[1:]), np.float64(y[1:]), np.float64(X[:1]))
    np.testing.assert_allclose(held_out[:1], exact, atol=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-11)])
def test_an_inverse_in_ragged_blocks_is_accurate_or_flagged(dtype, tolerance):
    X, y = regression(601, 5)
    G = np.linalg.inv(np.exp(-np.sum((X[:, None] - X) ** 2, axis=-1) / 18) + 0.1 * np.eye(601))
    held_out = js.leave_one_out(js.KernelRidge(0.1, RBF(3.0)), X, y, dtype=dtype)
    np.testing.assert_allclose(held_out, y - G @ y / np.diag(G), atol=tolerance)
    with pytest.warns(RuntimeWarning, match="raise the penalty"):
        assert np.isnan(js.leave_one_out(js.KernelRidge(0.0, RBF(300.0)), X, y, dtype=dtype)).all()


@pytest.mark.parametrize("learner", [js.KernelRidge(), js.SVM()], ids=["ridge", "svm"])
@pytest.mark.parametrize("call", [js.fit, js.leave_one_out])
def test_a_kernel_matrix_that_cannot_fit_is_refused_with_its_size(learner, call):
    x = np.arange(10**6)
    with pytest.raises(MemoryError, match=r"1,000,000×1,000,000 kernel matrix.* GB"):
        call(learner, x, x % 2)
