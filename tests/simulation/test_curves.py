import jax
import numpy as np
import pytest
from reference import Smoother, classification, names, regression, ridge_predictor
from scipy import stats

import jaxstab as js
from jaxstab._core.flags import Flags
from jaxstab._results.curves import chernoff_upper, curve_of, loss_change, training_curve

SQUARED = js.losses.Squared()


def simulated(changes, notion="cv"):
    return curve_of(changes, independent=True, flags=Flags(), m=10, notion=notion, range=(0.0, 1.0))


def test_a_curve_answers_both_ways():
    curve = simulated(np.array([0.4, 0, 0.2, 0.2, 0]))
    np.testing.assert_allclose(curve.failure([0, 0.1, 0.2, 0.4]), [0.6, 0.6, 0.2, 0])
    np.testing.assert_allclose(curve.beta([0, 0.19, 0.2, 0.6, 1]), [0.4, 0.4, 0.2, 0, 0])
    np.testing.assert_allclose(curve.norm([1, 2, np.inf]), [0.16, 0.048**0.5, 0.4])
    exact = stats.binomtest(3, 5).proportion_ci(0.9)
    np.testing.assert_allclose(curve.failure(0, delta=0.1, side="both"), exact)
    # Five draws cannot vouch for a rate of 0.1, but the range can.
    assert curve.beta(0.1, delta=0.05) == 1
    with pytest.raises(ValueError, match="failure must lie in"):
        curve.beta(5)


@pytest.mark.parametrize("steps", [4, 10**9], ids=["ties", "continuous"])
def test_limits_cover(steps):
    """Changes are uniform on {0, 1/steps, ...}, and each curve of the batch is one experiment."""
    rng = np.random.default_rng(0)
    cv, overlap = (simulated(rng.integers(steps, size=(1000, 200)) / steps) for _ in range(2))

    def eta(beta):
        return np.maximum(1 - (np.floor(beta * steps + 1e-6) + 1) / steps, 0)

    for curve in (cv, training_curve(cv, overlap)):
        betas, etas = curve.points(0.1)
        assert np.mean(np.any(eta(betas) > etas, axis=1)) <= 0.1
        assert (
            np.mean(np.min(betas + etas, axis=1)) < 0.9 if steps == 4 else np.median(etas - eta(betas)) < 0.1
        )
        lower, upper = curve.failure(0.6, delta=0.1, side="both")
        assert np.mean((lower > eta(0.6)) | (upper < eta(0.6))) <= 0.115
        lower, upper = curve.beta(0.3, delta=0.1, side="both")
        quantile = (np.ceil(0.7 * steps) - 1) / steps
        assert np.mean((lower > quantile) | (upper < quantile)) <= 0.115 and np.mean(upper - lower) < 0.3
    lower, upper = cv.norm(2, delta=0.1, side="both")
    norm = ((1 - 1 / steps) * (2 - 1 / steps) / 6) ** 0.5
    assert np.mean((lower > norm) | (upper < norm)) <= 0.1 and np.mean(upper - lower) < 0.17


def test_chernoffs_limit_solves_its_equation():
    means = np.array([0, 1e-9, 1e-3, 0.3, 0.9])
    for trials in (20, 10**6):
        limits = chernoff_upper(means, trials, 0.01)
        divergence = stats.entropy([means, 1 - means], [limits, 1 - limits])
        np.testing.assert_allclose(trials * divergence, np.log(100), rtol=1e-6)


def test_traced_limits_agree_with_plain_ones():
    curve = simulated(np.random.default_rng(0).random(300, np.float32))

    def limit(delta, curve):
        return curve.points(delta)[1][3] + curve.norm(2, delta=delta)

    value, slope = jax.jit(jax.value_and_grad(limit))(0.05, curve)
    assert value == pytest.approx(limit(0.05, curve), rel=1e-4)
    assert slope == pytest.approx((limit(0.051, curve) - limit(0.049, curve)) / 0.002, rel=0.01)


def test_rounding_is_no_change_but_a_jump_is():
    old = np.float32([1, 1, 1, 1]), np.float32([2, 1e-12, 0, 2])
    new = np.float32([1.1, 1 + 1e-7, 1 + 1e-7, 1.001]), np.float32([2 + 5e-7, 4e-12, 1, 2.0001])
    assert (jax.jit(loss_change)(new, old, old) != 0).tolist() == [False, False, True, True]


def brute_force(table):
    """Each notion's changes from `table[i, k]`, the loss on row k of the model without row i."""
    n, own = len(table), np.diag(table)
    off, others = ~np.eye(n, dtype=bool), table.sum(1) - own
    return {
        "cv": abs(own - table)[off],
        "overlap": abs(others - table.T - others[:, None] + table)[off] / (n - 2),
        "weak_hypothesis": np.array([abs(table - row).max(1) for row in table])[off] if n < 400 else None,
    }


def refitted(predict, X, y):
    return np.array([predict(np.delete(X, i, 0), np.delete(y, i), X) for i in range(len(X))])


def assert_matches(curves, table):
    for notion, changes in brute_force(table).items():
        np.testing.assert_allclose(getattr(curves, notion).betas[1:], np.sort(changes), atol=1e-10)
    assert curves.uniform_hypothesis.beta(0) == pytest.approx(np.ptp(table, axis=0).max())
    assert curves.estimate == pytest.approx(np.diag(table).mean())


def test_ridge_matches_brute_force():
    (X, y), predict = regression(20, 3), ridge_predictor(1.0)
    curves = js.stability_curves(js.Ridge(), X, y, loss=SQUARED, tile=7)
    assert_matches(curves, (refitted(predict, X, y) - y) ** 2)
    assert curves.training_error == pytest.approx(np.mean((predict(X, y, X) - y) ** 2))
    assert (curves.m, curves.cv.guarantee, curves.cv.exact, curves.findings) == (19, "plug-in", True, ())
    grid = np.geomspace(1e-4, 10, 50)
    worse = np.maximum(curves.cv.failure(grid), curves.overlap.failure(grid))
    np.testing.assert_array_equal(curves.training.failure(grid), worse)
    betas, etas = curves.training.points(0.05)
    assert np.all(etas >= curves.training.failure(betas)) and etas[-1] == 0
    assert js.from_dict(curves.to_dict()) == curves and "a lower limit" in repr(curves)
    with pytest.raises(ValueError, match="no confidence limits"):
        curves.cv.failure(0.1, delta=0.05)
    with pytest.raises(AttributeError, match="fresh points"):
        _ = curves.weak_error

    # Every model is the same line, to rounding.
    exact_fit = js.stability_curves(js.Ridge(0.0), X, X @ [1.0, 2, 3], loss=SQUARED, tile=7)
    assert exact_fit.weak_hypothesis.failure(0) == exact_fit.training.failure(0) == 0


class Vote(js.Learner):
    """The nearest row's label. Without the row at `needed`, it fails on rows to the right of 0."""

    needed: float = 0.0

    output = "margin"

    def fit(self, X, y):
        return X[:, 0], y

    def predict(self, model, x):
        X, y = model
        works = jax.numpy.isin(self.needed, X) | (self.needed == 0) | (x[0] < 0)
        return jax.numpy.where(works, 2 * y[jax.numpy.argmin(abs(X - x[0]))].astype(X.dtype) - 1, np.nan)


def test_a_users_classifier_its_order_and_its_failures():
    X, y = classification(20, 1)
    labels = np.array(["a", "b"])[y]
    curves = js.stability_curves(Vote(), X, labels, loss=js.losses.ZeroOne())
    assert_matches(curves, 1.0 * (refitted(lambda X, y, at: y[abs(at - X.T).argmin(1)], X, y) != y))
    assert curves.ok and names(curves) == names(curves.cv) == {"order-dependent"}

    row = int(np.argmin(X))
    failed = js.stability_curves(Vote(X[row, 0]), X, labels, loss=js.losses.ZeroOne())
    assert (failed.findings[0].name, failed.findings[0].rows) == ("not-finite", (row,))
    assert not failed.ok and np.isnan([failed.cv.failure(0), failed.training_error]).all()


def test_jit_vmap_and_grad(x64):
    X, y = regression(8, 2)

    def norm(bandwidth):
        return js.stability_curves(Smoother(bandwidth), X, y, loss=SQUARED).cv.norm(2)

    values, slopes = np.array(jax.jit(jax.vmap(jax.value_and_grad(norm)))(np.array([0.9999, 1, 1.0001])))
    assert slopes[1] == pytest.approx((values[2] - values[0]) / 0.0002, rel=1e-5)


@pytest.mark.parametrize(("n", "margin"), [(300, 0.003), (1100, 0.012)])
def test_large_samples_round_to_the_safe_side(n, margin):
    X, y = regression(n, 2)
    design = np.c_[X, np.ones(n)]
    hat = design @ np.linalg.solve(design.T @ design + np.diag([1.0, 1, 0]), design.T)
    residuals = y - hat @ y
    table = (residuals + hat * (residuals / (1 - np.diag(hat)))[:, None]) ** 2
    curves = js.stability_curves(js.Ridge(), X, y, loss=SQUARED)
    assert (curves.pairs == n * (n - 1)) == (n == 300) and not curves.cv.exact and len(curves.cv.betas) < 1100
    for notion, changes in brute_force(table).items():
        if changes is None:
            continue
        ordered = np.sort(changes)
        grid = ordered[-np.geomspace(1, len(ordered), 300).astype(int)] * (1 - 1e-8)
        true = 1 - np.searchsorted(ordered, grid, side="right") / len(ordered)
        excess = getattr(curves, notion).failure(grid) - true
        if notion == "weak_hypothesis":
            assert excess.min() > -0.2 and excess.max() <= 1e-12
        else:
            assert excess.min() >= -1e-12 and excess.max() < margin
    assert curves.cv.beta(0) == pytest.approx(abs(np.diag(table) - table).max())
    assert curves.uniform_hypothesis.beta(0) == pytest.approx(np.ptp(table, axis=0).max())
    assert curves.weak_hypothesis.beta(0.1) > curves.cv.beta(0.1)
