"""Values computed independently, by real refits in NumPy."""

import numpy as np
import pytest
from reference import TOY_X, TOY_Y, run_script, standardized
from sklearn.datasets import load_diabetes

import jaxstab as js

DIABETES = [3000.009759, 21.80667628, 44.09843852, 109.1736715, 554.4204581, 1943.771506, 36778.2087]


@pytest.fixture(scope="module")
def diabetes():
    X, y = load_diabetes(return_X_y=True)
    return js.assess(js.Ridge(1.0), standardized(X), y, loss=js.losses.Squared())


def summary(s):
    return [s.estimate, s.beta(1), s.beta(2), s.beta(4), s.beta(16), s.cross, s.v_del]


def test_moments_of_the_toy():
    s = js.stability(js.Ridge(1.0), TOY_X, TOY_Y, loss=js.losses.Squared())
    expected = [1.696714744, 0.877989924, 1.154833775, 1.54380223, 2.233755067, 0.9498689007, 1.886110163]
    np.testing.assert_allclose(summary(s), expected, rtol=1e-8)


def test_moments_of_diabetes(diabetes):
    np.testing.assert_allclose(summary(diabetes.stability), DIABETES, rtol=1e-8)
    assert diabetes.stability.pairs.is_all


def test_moments_of_diabetes_with_xlas_optimiser_on(tmp_path):
    """As on a large sample, where every program is optimised."""
    X, y = load_diabetes(return_X_y=True)
    np.save(tmp_path / "rows.npy", np.column_stack([standardized(X), y]))
    script = f"""
        import numpy as np, jaxstab as js
        from jaxstab._runtime import compilation
        compilation._QUICK_ENTRIES = compilation._BRISK_ENTRIES = 0
        rows = np.load({str(tmp_path / "rows.npy")!r})
        s = js.stability(js.Ridge(1.0), rows[:, :-1], rows[:, -1], loss=js.losses.Squared())
        print(s.estimate, s.beta(1), s.beta(2), s.beta(4), s.beta(16), s.cross, s.v_del)
    """
    np.testing.assert_allclose(np.array(run_script(script).split(), float), DIABETES, rtol=1e-8)


def test_intervals_on_diabetes(diabetes):
    basic = diabetes.intervals["basic"]
    np.testing.assert_allclose([basic.lower, basic.upper], [2645.1544, 3402.4701], rtol=1e-7)
    np.testing.assert_allclose(diabetes.intervals["second_moment"].radius, 1056.582, rtol=1e-6)
    np.testing.assert_allclose(diabetes.intervals["efron_stein"].radius, 1033.024, rtol=1e-6)
    assert diabetes.lower <= basic.lower and basic.upper <= diabetes.upper < 1.02 * basic.upper


def test_print_out(diabetes):
    assert str(diabetes).splitlines() == [
        "True risk of Ridge, Squared loss (442 rows, all 97,461 pairs, 97,904 fits)",
        "  leave-one-out estimate  3000",
        "  95% interval            [2645, 3446]  approximate: coverage measured, not proved",
        "  Efron–Stein bound       [1967, 4033]  plug-in: a bound fed estimates, no certificate",
        "  Diagnostics: no warnings.",
    ]
