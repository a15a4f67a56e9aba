"""jit, vmap and grad, the pytree rules, and precision."""

import subprocess
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Smoother, classification, count_compilations, regression

import jaxstab as js

SQUARED = js.losses.Squared()
X, Y = regression(20, 3)


def assert_gradient_matches_differences(function, *args):
    value, gradient = jax.jit(function), jax.jit(jax.grad(function, range(len(args))))(*args)
    rng = np.random.default_rng(0)
    for k, arg in enumerate(args):
        direction = rng.normal(size=np.shape(arg))
        ends = [value(*args[:k], arg + step * direction, *args[k + 1 :]) for step in (1e-6, -1e-6)]
        np.testing.assert_allclose(np.vdot(gradient[k], direction), (ends[0] - ends[1]) / 2e-6, rtol=2e-5)


@pytest.mark.parametrize(
    ("make", "d", "options"),
    [(js.Ridge, 3, {"tile": 8}), (js.Ridge, 30, {"pairs": 100}), (Smoother, 3, {"tile": 32})],
    ids=["blocks", "dual-sampled", "general"],
)
def test_gradients_match_finite_differences(x64, make, d, options):
    def outputs(value, X, y):
        result = js.assess(make(value), X, y, loss=SQUARED, **options)
        return result.upper + 0.3 * result.lower + jnp.sum(result.stability.betas) + result.stability.v_del

    assert_gradient_matches_differences(outputs, 0.8, *regression(20, d))


def test_a_gradient_in_one_hyperparameter_matches_finite_differences(x64):
    def upper(alpha):
        return js.assess(js.Ridge(alpha), X, Y, loss=SQUARED, pairs=100, key=jax.random.key(1)).upper

    assert_gradient_matches_differences(upper, 0.8)


def test_gradient_through_the_optimised_bound(x64):
    def upper(alpha):
        return js.assess(js.Ridge(alpha), X, Y, loss=SQUARED).intervals["efron_stein"].upper

    assert_gradient_matches_differences(upper, 0.8)


def test_vmap_over_a_numpy_grid_inside_jit():
    def upper(alpha, X):
        return js.assess(js.Ridge(alpha), X, Y, loss=SQUARED).upper

    grid = np.float32([0.5, 20])
    batch = jax.jit(lambda X: jax.vmap(upper, (0, None))(grid, X))(X)
    np.testing.assert_allclose(batch, [upper(alpha, X) for alpha in (0.5, 20.0)], rtol=1e-4)


def test_vmap_gives_each_members_result_and_a_failure_stays_in_its_member():
    def assess(alpha):
        return js.assess(js.Ridge(alpha), X, Y, loss=SQUARED)

    batch = jax.vmap(assess)(jnp.array([0.5, -0.5, 20.0]))
    assert batch.ok.tolist() == [True, False, True]
    np.testing.assert_allclose(batch.upper, [assess(0.5).upper, np.inf, assess(20.0).upper], rtol=1e-4)
    np.testing.assert_allclose(
        batch.intervals["basic"].upper[2], assess(20.0).intervals["basic"].upper, rtol=1e-4
    )
    assert "member 1" in batch.findings[0].message


def test_a_failure_has_a_nan_gradient():
    slope = jax.jit(jax.grad(lambda alpha: js.assess(js.Ridge(alpha), X, Y, loss=SQUARED).upper))
    assert np.isfinite(slope(0.5)) and np.isnan(slope(-0.5))


def test_new_values_compile_nothing():
    def upper(learner, delta=0.05):
        return js.assess(learner, X, Y, loss=SQUARED, delta=delta).upper

    upper(js.Ridge(1)), jax.grad(upper)(js.Ridge(1.0))
    with count_compilations() as compiled:
        assert upper(js.Ridge(2.5), 0.01) > upper(js.Ridge(np.float32(2.5)))
        assert np.isfinite(jax.grad(upper)(js.Ridge(3.0)).alpha)
    assert compiled == []


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_no_n_by_n_array_is_held(transform):
    rows, y = jax.ShapeDtypeStruct((20_000, 32), jnp.float32), jax.ShapeDtypeStruct((20_000,), jnp.float32)

    def upper(alpha, X, y):
        result = js.assess(js.Ridge(alpha), X, y, loss=SQUARED, pairs="all", tile=512)
        return result.upper + result.stability.beta(16)

    assert (
        jax.jit(transform(upper)).lower(1.0, rows, y).compile().memory_analysis().temp_size_in_bytes < 100e6
    )


def test_traced_labels_need_classes():
    X, y = classification(20, 3)

    def estimate(y, **classes):
        return js.stability(js.RidgeClassifier(), X, y, loss=js.losses.ZeroOne(), **classes)

    with pytest.raises(ValueError, match="classes="):
        jax.jit(estimate)(y)
    traced = jax.jit(lambda y: estimate(y, classes=(-1, 1)))
    assert traced(2 * y - 1).estimate == pytest.approx(estimate(y).estimate)
    assert not traced(y).ok


def test_results_follow_the_inputs_precision(either_x64):
    for dtype in (np.float32, np.float64):
        result = js.assess(js.Ridge(), X.astype(dtype), Y.astype(dtype), loss=SQUARED)
        assert type(result.upper) is type(result.stability.beta(2)) is type(result.standard_error) is dtype
    assert jax.config.read("jax_enable_x64") == either_x64


def test_a_tracer_in_a_closure_counts_as_traced():
    def estimate(scale):
        return js.stability(js.Ridge(), X, Y, loss=lambda p, y: scale * (p - y) ** 2).estimate

    assert jax.grad(estimate)(2.0) == pytest.approx(estimate(1.0), rel=1e-4)


def test_the_annotation_decides_what_is_a_leaf():
    class Mixed(js.Learner):
        rate: float = 1
        depth: int = 2
        activation: Callable = jnp.tanh
        weights: jax.Array = np.ones(2)
        inner: js.Learner = Smoother(3)
        frozen: float = js.field(static=True, default=0.5)

    leaves, structure = jax.tree.flatten(Mixed())
    assert [np.shape(leaf) for leaf in leaves] == [(), (2,), ()] and type(leaves[0]) is type(
        leaves[2]
    ) is float
    assert structure == jax.tree.structure(Mixed(rate=5)) != jax.tree.structure(Mixed(depth=3))
    assert jax.tree.map(jnp.negative, js.Ridge(2.0)).alpha == -2
    with pytest.raises(AttributeError):
        Mixed().rate = 2.0
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda depth: Mixed(depth=depth))(3)
    with pytest.raises(TypeError, match="no annotation"):
        type("Careless", (js.Learner,), {"rate": 0.1})


def test_importing_changes_no_setting_and_loads_no_optional_package():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jaxstab;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "print(*{'sklearn', 'matplotlib', 'pandas', 'polars', 'optax', 'tqdm', 'joblib'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == []
    )
