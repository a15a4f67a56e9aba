import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import choosing_as_on, classification, names, refit_table
from scipy.optimize import linprog
from sklearn.svm import SVC, LinearSVC

import jaxstab as js
from jaxstab._learners import svm, svm_solver
from jaxstab.kernels import RBF, Kernel, Linear

# LIBSVM can stall at the rounding level of its kernel, above a tight tolerance.
pytestmark = pytest.mark.filterwarnings("ignore:Solver terminated early")

N = 14


class Blend(Kernel):
    """Linear at share 0 and RBF at share 1, so that one compilation serves both."""

    share: float = 1.0

    def __call__(self, x, x2):
        return (1 - self.share) * (x @ x2) + self.share * jnp.exp(-jnp.sum((x - x2) ** 2) / 2)


def gram(share, A, B):
    return (1 - share) * A @ B.T + share * np.exp(-np.sum((A[:, None] - B) ** 2, axis=-1) / 2)


def svc_predictor(alpha, share):
    """LIBSVM keeps the kernel in float32, which limits any agreement to about 1e-5."""

    def predict(X, y, at):
        if len(set(y)) == 1:
            return np.full(len(at), 2.0 * y[0] - 1)
        K, C, signs = gram(share, X, X), 1 / max(alpha, 1e-8), 2 * y - 1
        model, coef = SVC(C=C, kernel="precomputed", tol=1e-7, max_iter=10**4).fit(K, y), np.zeros(len(y))
        coef[model.support_], offset = model.dual_coef_[0], model.intercept_[0]
        at_bound = np.abs(coef) > C * (1 - 1e-14)
        if np.all(at_bound | (np.abs(coef) < C * 1e-14)):
            # LIBSVM takes a coefficient of 1e-16 for a free one, and then misses its own midpoint.
            ends, is_lower = signs - K @ coef, at_bound == (signs < 0)
            offset = (ends[is_lower].max() + ends[~is_lower].min()) / 2
        return gram(share, at, X) @ coef + offset

    return predict


@pytest.fixture(autouse=True, scope="module")
def small_buffers():
    """A buffer of 4 sweeps and a small basis of 6 take small samples down the paths of large ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(svm_solver, "_BUFFER", 4)
        patch.setattr(svm, "_SMALL_BASIS", 6)
        yield


@jax.jit
def weighted_fit(learner, X, y, weights):
    return learner.fit_weighted(X, y, weights)


def awkward_sample(seed, n=40):
    """Ties, duplicates with either label, rare classes, and any rank from 1 to 4."""
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < rng.choice([0.5, 0.1])).astype(int)
    y[:2] = 0, 1
    X = (rng.normal(size=(n, 4)) + rng.choice([0, 1, 4]) * y[:, None]) * (np.arange(4) <= rng.integers(4))
    if seed % 3 == 1:
        X = np.round(X)
    if seed % 3 == 2:
        X[n // 2 :], y[n // 2 :] = X[: n // 2], y[: n // 2] ^ (seed % 2)
    return X, y, (rng.random(n) < 0.9) | (np.arange(n) < 2)


@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_fits_close_the_duality_gap_on_awkward_samples(x64, intercept):
    for seed, share, alpha in itertools.product(range(18), (0.0, 1.0), (1e-3, 1.0, 100.0)):
        X, y, kept = awkward_sample(seed)
        model = jax.device_get(
            weighted_fit(js.SVM(alpha, Blend(share), intercept, classes=2), X, y, kept * 1.0)
        )
        coef, signs, K = model.dual_coef, 2 * y - 1, gram(share, X, X)
        assert model.status == 0
        assert np.all((signs * coef >= 0) & (signs * coef <= kept / alpha))
        assert abs(coef.sum() if intercept else model.intercept) < 1e-12 / alpha
        hinge = np.maximum(0, 1 - signs * (K @ coef + model.intercept))[kept].sum()
        assert hinge + alpha * coef @ K @ coef == pytest.approx(alpha * signs @ coef, abs=1e-8)


def test_a_hard_margin_is_found_exactly_when_the_classes_are_separable(x64):
    outcomes = set()
    for seed in range(60):
        X, y, kept = awkward_sample(seed)
        model = jax.device_get(weighted_fit(js.SVM(0.0, Blend(0.0), classes=2), X, y, kept * 1.0))
        signed = ((2 * y - 1)[:, None] * np.c_[X, np.ones(len(X))])[kept]
        separable = linprog(np.zeros(5), -signed, -np.ones(len(signed)), bounds=(None, None)).success
        outcomes.add(separable)
        assert (model.status == 0) == separable == np.isfinite(model.dual_coef).all()
        if separable:
            margins = X @ (X.T @ model.dual_coef) + model.intercept
            np.testing.assert_allclose(margins, svc_predictor(0, 0)(X[kept], y[kept], X), atol=1e-3)
            assert 2 <= model.support.sum() <= 5
    assert outcomes == {True, False}


def test_without_an_intercept_it_is_liblinears_fit(x64):
    X, y = classification(40, 4)
    model = weighted_fit(js.SVM(0.5, Blend(0.0), False, classes=2), X, y, np.ones(40))
    peer = LinearSVC(C=2, loss="hinge", fit_intercept=False, tol=1e-11, max_iter=10**6, random_state=0)
    np.testing.assert_allclose(X.T @ model.dual_coef, peer.fit(X, y).coef_[0], rtol=1e-7)


def test_fits_with_text_labels_at_an_offset_and_without_a_free_support_vector():
    X, y = classification(N, 2)
    labels = np.array(["no", "yes"])[y]
    for alpha in (0.1, 100.0):
        fitted = js.fit(js.SVM(alpha), X + 1e6, labels)
        peer = SVC(C=1 / alpha, kernel="linear", tol=1e-10).fit(X, labels)
        np.testing.assert_allclose(fitted.outputs(X + 1e6), peer.decision_function(X), atol=1e-5)
        assert fitted.predict(X + 1e6).tolist() == peer.predict(X).tolist()
        assert set(np.flatnonzero(fitted.model.support)) == set(peer.support_)
    assert np.all(np.abs(fitted.model.dual_coef) == 0.01)
    assert not js.fit(js.SVM(0.0), X, np.roll(labels, 1)).ok


def special_samples():
    X, y = classification(N, 2, seed=1)
    twice = np.tile(X[: N // 2], (2, 1)), np.tile(y[: N // 2], 2)
    return {
        "rbf": (0.3, 1.0, X, y),
        "linear": (0.1, 0.0, X, y),
        "hard-rbf": (0.0, 1.0, 3 * X, y),
        "hard-linear": (0.0, 0.0, X + 3 * y[:, None], y),
        "no-free-vector": (50.0, 1.0, X, y),
        "intercept-set-by-other-rows": (3.0, 0.0, X + y[:, None], y),
        "duplicates": (0.3, 0.0, *twice),
        "class-of-one": (0.3, 1.0, X, 1 * (np.arange(N) == 4)),
        "class-of-two": (0.3, 0.0, X, 1 * (np.arange(N) > 1)),
    }


@pytest.mark.parametrize("case", special_samples())
def test_every_pair_matches_scikit_learns_refit(case):
    alpha, share, X, y = special_samples()[case]
    table = js.leave_two_out(js.SVM(alpha, Blend(share)), X, y, tile=N)
    np.testing.assert_allclose(table, refit_table(svc_predictor(alpha, share), X, y), atol=1e-4)


def test_a_row_can_matter_only_once_another_has_left():
    X, y = np.c_[np.arange(N) - 6.5, np.zeros(N)], 1 * (np.arange(N) > 6)
    table = js.leave_two_out(js.SVM(0.0, Blend(0.0)), X, y, tile=N)
    # Row 8 is a support vector only without row 7; row 9 is not even then.
    np.testing.assert_allclose(table[[7, 8, 9], 7], [0, -1 / 3, 0], atol=1e-12)
    assert table[9, 7] == table[7, 7]


def test_inseparable_classes_are_flagged_for_a_hard_margin():
    X, y = classification(N, 2)
    with pytest.warns(RuntimeWarning) as warned:
        table = js.leave_two_out(js.SVM(0.0, Blend(0.0)), X, np.roll(y, 1), tile=N)
    assert np.isnan(table).all()
    assert any("not separable" in str(warning.message) for warning in warned)


def test_groups_of_three_classes_by_the_accelerators_path_and_the_limit_on_steps(monkeypatch, request):
    request.addfinalizer(choosing_as_on(False, svm_solver.__name__, svm.__name__).close)
    X, y = classification(N, 2, classes=3)
    y[y == 2], y[0] = 1, 2  # class 2 vanishes with group 0
    groups, predict = np.arange(N) // 3, svc_predictor(0.5, 1.0)
    expected = [
        [predict(X[groups != g], 1 * (y == k)[groups != g], X[[row]])[0] for k in range(3)]
        for row, g in enumerate(groups)
    ]
    held_out = js.leave_one_out(js.SVM(0.5, RBF()), X, y, groups=groups, dtype=np.float32)
    assert held_out.dtype == np.float32
    np.testing.assert_allclose(held_out, expected, atol=1e-4)
    assert names(js.fit(js.SVM(max_steps=2), X, y), fails=True) == {"not-converged"}


def test_vmapped_gradients_of_all_pairs_match_finite_differences(x64):
    X, y = classification(N, 2, seed=2)
    i, j = np.triu_indices(N, 1)
    nudge = np.random.default_rng(0).normal(size=X.shape)

    def summary(parameters):
        alpha, lengthscale, step = parameters
        refits = js.SVM(alpha, RBF(lengthscale), classes=2).refits(X + step * nudge, y)
        singles = refits.without_one(jnp.arange(N))
        on_j, on_i, status = refits.without_two(singles, i, j)
        others = refits.predict_without(singles, i[:2], j[:3]).sum() + refits.fitted().sum()
        return jnp.sum(jnp.sin(on_j + 2 * on_i)) + others, status.max()

    evaluate = jax.jit(jax.vmap(jax.value_and_grad(summary, has_aux=True)))
    for alpha, lengthscale in ((0.3, 1.1), (0.0, 0.5), (30.0, 1.1)):
        # The hard margin ignores a tiny alpha, of either sign.
        points = np.array([alpha, lengthscale, 0]) + 1e-6 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
        (values, status), gradients = jax.device_get(evaluate(points))
        assert not status.any()
        np.testing.assert_allclose(gradients[0], (values[1:4] - values[4:]) / 2e-6, rtol=1e-5, atol=1e-5)


def test_vmapped_float32_fits_find_the_two_support_vectors_on_a_line():
    x = np.random.default_rng(0).uniform(0.05, 1, size=(300, 10)).astype(np.float32) * np.float32([-1, 1] * 5)
    models = jax.jit(jax.vmap(js.SVM(0.0, Linear(), classes=2).fit))(x[..., None], 1 * (x > 0))
    inner = np.stack([x[:, ::2].max(axis=1), x[:, 1::2].min(axis=1)], axis=1)
    assert models.dual_coef.dtype == np.float32
    np.testing.assert_array_equal(models.support, (x[..., None] == inner[:, None]).any(axis=-1))


@pytest.mark.parametrize("options", [{"alpha": -1.0}, {"max_steps": 0}, {"max_steps": 1.5}])
def test_bad_hyperparameters_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        js.SVM(**options)
