"""The user's code is traced for today's variables, and compiled only if that trace is new."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from reference import count_compilations, regression

import jaxstab as js
from jaxstab._runtime import compilation
from jaxstab._runtime.compilation import cached_jit, executable
from jaxstab._runtime.user_code import in_small_batches

X, Y = regression(20, 3)
SQUARED = js.losses.Squared()
SCALE = 1.0


def scale():
    return SCALE


def scaled(prediction, y):
    return scale() * (prediction - y) ** 2


class ScaledMean(js.Learner):
    def fit(self, X, y):
        return SCALE * jnp.mean(y)

    def predict(self, model, x):
        return model


def test_a_loss_reads_todays_global(monkeypatch):
    before = js.assess(js.Ridge(), X, Y, loss=scaled)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    after = js.assess(js.Ridge(), X, Y, loss=scaled)
    np.testing.assert_allclose([after.estimate, after.upper], [3 * before.estimate, 3 * before.upper])
    monkeypatch.undo()
    with count_compilations() as compiled:
        assert js.assess(js.Ridge(), X, Y, loss=scaled) == before
    assert compiled == []


def test_a_learner_reads_todays_global(monkeypatch):
    before = js.leave_two_out(ScaledMean(), X, Y, tile=64)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    np.testing.assert_allclose(js.leave_two_out(ScaledMean(), X, Y, tile=64), 3 * before)


def test_a_kernel_reads_todays_closure():
    width = 1.0

    def kernel(a, b):
        return jnp.exp(-jnp.sum((a - b) ** 2) / (2 * width**2))

    js.fit(js.KernelRidge(kernel=kernel), X, Y)
    width = 2.0
    gram = np.exp(-np.sum((X[:, None] - X[None]) ** 2, axis=-1) / 8)
    found = js.fit(js.KernelRidge(1.0, kernel, intercept=False), X, Y).predict(X)
    np.testing.assert_allclose(found, gram @ np.linalg.solve(gram + np.eye(20), Y), atol=1e-9)


@cached_jit
def applied(loss, x):
    return loss(x, x)


def holders():
    """Pairs of a function that reads 1 from outside, and of one that changes that to 2."""
    table, box, module = {"k": 1.0}, types.SimpleNamespace(k=1.0), types.ModuleType("settings")
    narrow, wide, items = np.ones(2, np.float32), np.ones(2), [1.0]
    module.k = 1.0

    class Own(js.Loss):
        def value(self, p, y):
            return p

    def attribute(p, y):
        return attribute.k * p

    def weighted(p, y):
        return table["k"] * p

    attribute.k = 1.0
    nested = Partial(functools.partial(weighted))
    return {
        "Partial": (js.Loss(Partial(weighted)), lambda: table.update(k=2.0)),
        "Partial of a partial": (js.Loss(nested), lambda: table.update(k=2.0)),
        "Partial in a closure": (js.Loss(lambda p, y: nested(p, y)), lambda: table.update(k=2.0)),
        "dict": (js.Loss(lambda p, y: table["k"] * p), lambda: table.update(k=2.0)),
        "list": (js.Loss(lambda p, y: items[-1] * p), lambda: items.append(2.0)),
        "object": (js.Loss(lambda p, y: box.k * p), lambda: setattr(box, "k", 2.0)),
        "module": (js.Loss(lambda p, y: module.k * p), lambda: setattr(module, "k", 2.0)),
        "attribute": (js.Loss(attribute), lambda: setattr(attribute, "k", 2.0)),
        "array": (js.Loss(lambda p, y: jnp.mean(p * narrow)), lambda: narrow.fill(2)),
        "narrowed array": (js.Loss(lambda p, y: jnp.mean(p * wide)), lambda: wide.fill(2)),
        "method": (Own(), lambda: setattr(Own, "value", lambda self, p, y: 2 * p)),
    }


@pytest.mark.parametrize("name", holders())
def test_a_change_is_seen_wherever_it_is_held(name):
    loss, change = holders()[name]
    assert applied(loss, np.float32(3)) == 3
    with count_compilations() as compiled:
        assert applied(loss, np.float32(4)) == 4
    assert compiled == []
    change()
    assert applied(loss, np.float32(3)) == 6
    assert jax.grad(lambda x: applied(loss, x))(3.0) == 2


def test_a_function_made_anew_shares_its_program():
    def assess():
        return js.assess(js.Ridge(), X, Y, loss=lambda p, y: jax.nn.relu(p - y))

    first = assess()
    with count_compilations() as compiled:
        assert assess().upper == first.upper
    assert compiled == []


def test_functions_that_differ_only_in_a_derivative_or_a_callback_share_nothing():
    def with_slope(slope):
        function = jax.custom_jvp(lambda p, y: p)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return js.Loss(function)

    def calling(back):
        return js.Loss(lambda p, y: jax.pure_callback(back, jax.typeof(p), p))

    assert [jax.grad(lambda x, k=k: applied(with_slope(k), x))(1.0) for k in (2.0, 3.0)] == [2, 3]
    assert [applied(calling(back), np.float32(3)) for back in (np.square, np.negative)] == [9, -3]


def test_a_threads_program_is_todays(monkeypatch):
    loss, x = js.Loss(lambda p, y: SCALE * p), np.float32(3)
    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert executable(applied.program((loss, x)), loss, x)(loss, x) == 3 * value


def test_code_that_reads_nothing_new_is_not_traced_again(monkeypatch):
    costs = {"under": np.ones(2)}

    def with_numpy(prediction, y):
        return np.pi * costs["under"][0] * (prediction - y) ** 2

    def calls():
        js.assess(js.Ridge(), X, Y, loss=scaled)
        js.leave_one_out(js.Ridge(), X, Y, loss=with_numpy)
        js.leave_two_out(ScaledMean(), X, Y, tile=64)

    calls()
    monkeypatch.delattr(cached_jit, "_copy")
    calls()


def test_built_ins_hold_no_user_code(monkeypatch):
    monkeypatch.setattr(compilation._Retraced, "__init__", None)
    for learner in (js.Pipeline(js.Standardize(), js.KernelRidge()), js.Tuned(js.Ridge()), js.MLP()):
        assert compilation.user_code(jax.tree.structure((learner, SQUARED)), ()) == ()
    assert js.assess(js.Ridge(), X[:, :2], Y, loss=SQUARED).ok


class ManyLengthscales(js.Learner):
    """Two independent batches of solves, which can deadlock XLA:CPU on JAX 0.10."""

    def fit(self, X, y):
        def solved(lengthscale):
            gram = jnp.exp(-jnp.sum((X[:, None] - X[None]) ** 2, axis=-1) / lengthscale)
            return sum(y @ jnp.linalg.solve(gram + alpha * jnp.eye(len(y)), y) for alpha in (1.0, 2.0))

        return jnp.mean(jax.vmap(solved)(jnp.linspace(1.0, 4.0, 16)))

    def predict(self, model, x):
        return model


@pytest.mark.skipif(jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu", reason="no deadlock")
def test_no_large_batch_of_lapack_calls_is_compiled(x64):
    X, y = regression(50, 2)
    lowered = jax.jit(cached_jit(ManyLengthscales.fit)).lower(ManyLengthscales(), X, y)
    calls = [line for line in lowered.as_text().splitlines() if "lapack_" in line]
    assert calls and not any("16x50x" in line for line in calls)
    grams = np.exp(-np.sum((X[1:, None] - X[None, 1:]) ** 2, -1) / np.linspace(1, 4, 16)[:, None, None])
    expected = sum(np.linalg.solve(grams + alpha * np.eye(49), y[1:]) @ y[1:] for alpha in (1, 2)).mean()
    assert js.leave_one_out(ManyLengthscales(), X, y)[0] == pytest.approx(expected)


def test_every_decomposition_is_the_same_in_a_loop(x64):
    def total(A):
        square = A @ A.mT + jnp.eye(24)[None, None]
        parts = (
            jnp.linalg.inv(square),
            jnp.linalg.cholesky(square),
            *jnp.linalg.qr(A),
            *jnp.linalg.eigh(square),
            jax.lax.cond(A[0, 0, 0, 0] < 9, jnp.linalg.svdvals, lambda A: A[..., 0], A),
        )
        return sum(jnp.sum(part**2) for part in parts)

    A = np.random.default_rng(0).normal(size=(4, 4, 24, 24))
    looped = jax.extend.core.jaxpr_as_fun(in_small_batches(jax.make_jaxpr(total)(A)))
    np.testing.assert_allclose(jax.jit(looped)(A)[0], jax.jit(total)(A), rtol=1e-12)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_array_changed_in_place_is_read_again_in_float32(shape):
    factor = np.ones(shape)

    def loss(prediction, y):
        return jnp.mean(jnp.asarray(factor) * (prediction - y) ** 2)

    before = js.assess(js.Ridge(), X, Y, loss=loss, dtype=np.float32)
    factor.fill(3)
    after = js.assess(js.Ridge(), X, Y, loss=loss, dtype=np.float32)
    np.testing.assert_allclose([after.estimate, after.upper], [3 * before.estimate, 3 * before.upper], 1e-5)
