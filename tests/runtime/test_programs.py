"""What a call compiles, and what a long run keeps."""

import gc

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from reference import count_compilations, regression
from sklearn.linear_model import Ridge

import jaxstab as js
from jaxstab._runtime import compilation
from jaxstab._runtime.compilation import cached_jit

SQUARED = js.losses.Squared()


def live_programs():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def test_a_stage_keeps_only_its_latest_programs_and_leaves_the_users_alone():
    stage, own = cached_jit(lambda x: x + 1), jax.jit(lambda x: x + 2)
    own(np.ones(3))
    for n in range(compilation._RECENT):
        stage(np.ones(n))
    level = live_programs()
    for n in range(compilation._RECENT, 2 * compilation._RECENT):
        np.testing.assert_array_equal(stage(np.ones(n)), np.full(n, 2))
    assert live_programs() <= level
    with count_compilations() as compiled:
        own(np.ones(3))
        stage(np.ones(2 * compilation._RECENT - 1))
    assert compiled == []


def test_a_loop_over_more_programs_than_that_stops_compiling():
    stage = cached_jit(lambda x: x + 1)
    counts = []
    for _ in range(3):
        with count_compilations() as compiled:
            for n in range(compilation._RECENT + 5):
                stage(np.ones(n))
        counts.append(len(compiled))
    assert counts[0] >= compilation._RECENT + 5 and counts[2] == 0


def redefined(X, y):
    class Mean(js.Learner):
        def fit(self, X, y):
            return jnp.mean(y)

        def predict(self, model, x):
            return model

    return str(js.assess(Mean(), X[:6], y[:6], loss=SQUARED))


WORK = {
    "assess": lambda X, y: str(js.assess(js.Ridge(), X, y, loss=SQUARED, pairs=9, key=jax.random.key(0))),
    "fit": lambda X, y: js.fit(js.RidgeClassifier(), X, y > 0).predict(X),
    "scikit-learn": lambda X, y: js.assess(js.from_sklearn(Ridge()), X, y, loss=SQUARED, pairs=9),
    "redefined": redefined,
}


@pytest.mark.parametrize("name", WORK)
def test_new_sizes_and_classes_leave_no_program_behind(name, monkeypatch):
    """With room for one program in each stage, anything compiled elsewhere shows as growth."""
    for stage in gc.get_objects():
        if type(stage) is cached_jit:
            monkeypatch.setattr(stage, "_recent", compilation._Latest(1))
            monkeypatch.setattr(stage, "_seen", compilation._Latest(0))
    counts = []
    for n in (131, 137):
        WORK[name](*regression(n, 2))
        counts.append(live_programs())
    assert counts[1] <= counts[0]


def test_printing_compiles_nothing_and_agrees_with_the_traced_path(x64):
    X, y = regression(20, 3)
    result = js.assess(js.Ridge(), X, y, loss=SQUARED)
    with count_compilations() as compiled:
        str(result)
    assert compiled == []

    def limits():
        again = js.assess(js.Ridge(), X, y, loss=SQUARED)
        return again.lower, again.upper, again.intervals["efron_stein"].upper, again.intervals["basic"].upper

    np.testing.assert_allclose(limits(), jax.jit(limits)(), rtol=1e-12)


def test_intervals_first_asked_for_inside_jit_keep_no_tracer():
    result = js.assess(js.Ridge(), *regression(20, 3), loss=SQUARED)
    assert jax.eval_shape(lambda: result.intervals["basic"].upper).shape == ()
    assert result.intervals["efron_stein"] == js.bounds.EfronStein()(result, delta=0.05)


def test_the_table_is_the_same_without_jit():
    X, y = regression(5, 1)
    with jax.disable_jit():
        stepped = js.leave_two_out(js.Ridge(), X, y)
    np.testing.assert_allclose(stepped, js.leave_two_out(js.Ridge(), X, y), rtol=1e-12)


class Descending(js.bounds.EfronStein):
    """A subclass gets the general search."""


def test_the_direct_efron_stein_optimum_is_the_one_that_descent_finds():
    rng = np.random.default_rng(0)
    proxy = 10.0 ** rng.uniform(-6, 2, (4, 200)) * (rng.random((4, 200)) > 0.2)
    constants = js.Constants(100, beta={1: 0}, proxy=tuple(proxy))
    direct, descended = (
        bound(constants, delta=0.05).radius for bound in (js.bounds.EfronStein(), Descending())
    )
    assert np.all(direct <= descended * (1 + 1e-9))
    np.testing.assert_allclose(direct, descended, rtol=1e-4)
    single = js.Constants(100, beta={1: 0}, proxy=tuple(proxy[:, 7]))
    assert js.bounds.EfronStein()(single, delta=0.05).radius == pytest.approx(direct[7], rel=1e-12)


def test_summaries_beyond_numpys_size_are_the_same(monkeypatch):
    X, y = regression(20, 3)
    small = js.compare(js.Ridge(), js.Ridge(30.0), X, y, loss=SQUARED)
    monkeypatch.setattr(compilation, "_NUMPY_ENTRIES", 0)
    large = js.compare(js.Ridge(), js.Ridge(30.0), X, y, loss=SQUARED)
    assert jax.tree.structure(small) == jax.tree.structure(large)
    for ours, theirs in zip(jax.tree.leaves(small), jax.tree.leaves(large), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_float32_stays_float32_in_numpy():
    X, y = (values.astype(np.float32) for values in regression(20, 3))
    for loss in (SQUARED, js.losses.Absolute(clip=1)):
        result = js.assess(js.Ridge(), X, y, loss=loss, pairs=40)
        others = js.compare(js.Ridge(), js.Ridge(30.0), X, y, loss=loss, pairs=40)
        found = (
            result,
            result.intervals["efron_stein"],
            result.intervals["basic"],
            result.standard_error,
            others,
        )
        assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32", "int32", "bool"}
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
