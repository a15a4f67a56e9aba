import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk
from sklearn.metrics.pairwise import linear_kernel, polynomial_kernel

import jaxstab as js
from jaxstab.kernels import RBF, Kernel, Linear, Matern, Polynomial

SCALES = [0.5, 1, 2, 3, 4, 5]
X = np.random.default_rng(0).normal(size=(12, 6))
X[3] = X[5]


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (RBF(2.0), sk.RBF(2.0)),
        (RBF(SCALES), sk.RBF(SCALES)),
        *[(Matern(2.0, nu), sk.Matern(2.0, nu=nu)) for nu in (0.5, 1.5, 2.5)],
        (Polynomial(3, 0.5, 2.0), lambda A, B: polynomial_kernel(A, B, 3, 0.5, 2.0)),
        (Linear(), linear_kernel),
    ],
    ids=["rbf", "rbf-columns", "matern-0.5", "matern-1.5", "matern-2.5", "polynomial", "linear"],
)
def test_kernels_match_scikit_learn(kernel, reference):
    expected = reference(X, X[:7])
    np.testing.assert_allclose(kernel.matrix(X, X[:7]), expected, rtol=1e-12)
    np.testing.assert_allclose(kernel(X[0], X[1].tolist()), expected[0, 1], rtol=1e-12)


@pytest.mark.parametrize("columns", [1, 6])
def test_near_and_equal_rows_keep_their_digits_in_float32_at_an_offset(columns):
    rng = np.random.default_rng(1)
    centres = np.repeat(10 * rng.normal(size=(20, columns)), 3, axis=0)
    rows = (1000 + centres + 0.3 * rng.normal(size=centres.shape)).astype(np.float32)
    rows[1] = rows[0]
    K = Matern(0.7, 0.5).matrix(rows)
    assert K.dtype == np.float32
    assert K[0, 1] == 1 and np.all(np.diag(K) == 1)
    np.testing.assert_allclose(K, np.exp(-cdist(rows, rows) / 0.7), atol=2e-5)


def test_gradients_are_right_at_zero_distance(x64):
    def total(kernel, rows):
        return jnp.sum(kernel.matrix(rows)) + kernel(rows[3], rows[5])

    by_kernel, by_rows = jax.jit(jax.grad(total, (0, 1)))(Matern(2.0, 0.5), X)
    r = cdist(X, X)
    slopes = np.divide(np.exp(-r / 2), r, where=r > 0, out=np.zeros_like(r))
    np.testing.assert_allclose(by_kernel.lengthscale, np.sum(np.exp(-r / 2) * r / 4))
    np.testing.assert_allclose(by_rows, -np.einsum("ij,ijk->ik", slopes, X[:, None] - X))


def test_a_subclass_does_not_inherit_the_matrix_of_its_parent():
    class Scaled(RBF):
        height: float = 3.0

        def __call__(self, x, x2):
            return self.height * super().__call__(x, x2)

    np.testing.assert_allclose(Scaled(2.0).matrix(X), 3 * sk.RBF(2.0)(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(0.0), "lengthscale must be finite and positive"),
        (lambda: Matern([1.0, -1.0]), "lengthscale must be finite and positive"),
        (lambda: Matern(nu=1), "nu must be"),
        (lambda: Polynomial(2.5), "degree must be a positive integer"),
        (lambda: Polynomial(coef0=-1), "coef0"),
        (lambda: RBF([1.0, 2.0]).matrix(X), "each of the 6 columns"),
        (lambda: RBF().matrix(X, X[:, :2]), "rows of X have shape"),
        (lambda: Kernel().matrix(X), "must define __call__"),
        (lambda: js.KernelRidge(kernel="rbf"), "js.kernels.RBF"),
        (lambda: js.KernelRidge(kernel=sk.RBF()), "js.kernels.RBF"),
        (lambda: js.SVM(kernel=RBF), r"write RBF\(\)"),
        (lambda: js.fit(js.KernelRidge(kernel=lambda a, b: a * b), X, X[:, 0]), "one number for two rows"),
    ],
)
def test_bad_kernels_are_refused(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
