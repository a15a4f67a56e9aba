"""What a GPU would be given to run. Lowering for CUDA needs no card, and compiles nothing."""

import contextlib
import functools
import importlib
import math
import os
import re

import jax
import jax.extend.core
import numpy as np
import pytest

import jaxstab as js
from jaxstab import losses
from jaxstab._core.numerics import map_where
from jaxstab._engine.pallas.job import HAS_TRITON

_random = np.random.default_rng(0)
X = _random.normal(size=(45, 5)).astype(np.float32)
VALUES = X[:, 0] + _random.normal(size=45).astype(np.float32)
LABELS, COUNTS = (VALUES > 0).astype(np.int32), np.round(np.abs(VALUES))

BUILT_INS = {
    "Ridge": (js.Ridge(), VALUES, losses.Squared()),
    "RidgeClassifier": (js.RidgeClassifier(), LABELS, losses.Hinge()),
    "KernelRidge": (js.KernelRidge(), VALUES, losses.Squared()),
    "Logistic": (js.Logistic(), LABELS, losses.Log()),
    "Poisson": (js.Poisson(), COUNTS, losses.PoissonDeviance()),
    "KNNClassifier": (js.KNNClassifier(3), LABELS, losses.ZeroOne()),
    "KNNRegressor": (js.KNNRegressor(3), VALUES, losses.Squared()),
    "SVM": (js.SVM(), LABELS, losses.Hinge()),
    "AdaBoost": (js.AdaBoost(rounds=3), LABELS, losses.Hinge()),
    "MLP": (js.MLP(hidden=(4,), steps=5), VALUES, losses.Squared()),
    "Pipeline": (js.Pipeline(js.Standardize(), js.Ridge()), VALUES, losses.Squared()),
}
# cuSOLVER takes these one matrix at a time. Cholesky, LU and triangular solves have batched routines.
SERIAL_WHEN_BATCHED = {"eig", "eigh", "svd", "qr", "geqrf", "geqp3", "householder_product", "schur"}
H100 = ("NVIDIA H100", None, "gpu")


class Card:
    platform, compute_capability, limit = "gpu", "9.0", 60 * 2**30

    def memory_stats(self):
        return {"bytes_limit": self.limit}


@contextlib.contextmanager
def pretending_gpu():
    card = Card()
    # Traces remember which branch they took.
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(jax, "local_devices", lambda **_: [card])
        yield
    jax.clear_caches()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def lower(function, *args):
    """The equations and the text of the CUDA program."""
    card = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(*H100))
    with jax.sharding.use_abstract_mesh(card):
        traced = jax.jit(function).trace(*args)
        return list(equations(traced.jaxpr.jaxpr)), traced.lower(lowering_platforms=("cuda",)).as_text()


def faults(program, text=""):
    found = set(re.findall(r"@(\w*(?:callback|lapack)\w*)", text))
    for equation in program:
        name, operands = equation.primitive.name, [getattr(v, "aval", None) for v in equation.invars]
        if name == "dot_general" and operands[0].dtype == np.float32:
            if equation.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2:
                found.add("a product below highest precision")
        elif name in SERIAL_WHEN_BATCHED and math.prod(operands[0].shape[:-2]) > 1:
            found.add(f"batched {name}")
        elif "callback" in name or name == "debug_print":
            found.add("a host callback")
    return found


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def measure(name, X=X, **options):
    learner, y, loss = BUILT_INS[name]
    return js.stability(learner, X, y, loss=loss, pairs="all", orders=2, **options)


def fused(learner, loss, **options):
    return functools.partial(js.stability, learner, loss=loss, pairs="all", backend="pallas", **options)


def walk_over_columns(kernel):
    """The body of the outermost loop in a kernel's IR."""
    return re.search(r"^( +)%\S+ = scf\.for .*?^\1\}", kernel, re.M | re.S)[0]


@pytest.fixture
def lower_kernel(capsys, monkeypatch):
    """Gives the kernel's IR, from the back end that this JAX has, and the CUDA program around it."""
    path, name = ("", "pallas_call") if HAS_TRITON else (".mosaic_gpu", "kernel")
    module = importlib.import_module("jax.experimental.pallas" + path)
    monkeypatch.setattr(module, name, functools.partial(getattr(module, name), debug=True))
    call, heading, entry = (
        ("triton", "The Triton module", "tt.func")
        if HAS_TRITON
        else ("mosaic_gpu", "The Mosaic GPU module", "func.func")
    )

    def lowered(function, *args):
        program, text = lower(function, *args)
        assert re.search(rf"custom_call @\S*{call}", text) and not faults(program, text)
        kernel = capsys.readouterr().out.partition(heading)[2]
        # MLIR falls back to a quoted form for a module that fails verification.
        assert entry in kernel and f'"{entry}"' not in kernel
        return kernel, program

    return lowered


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
class TestLowering:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def gpu(cls):
        with pretending_gpu():
            yield

    def test_the_checks_see_each_fault(self):
        def careless(stack):
            jax.debug.callback(print, stack)
            return jax.numpy.linalg.eigh(stack @ stack)

        found = faults(equations(jax.make_jaxpr(jax.jit(careless))(shaped(3, 40, 40)).jaxpr))
        assert found == {"a product below highest precision", "batched eigh", "a host callback"}

    @pytest.mark.parametrize("name", BUILT_INS)
    def test_built_in(self, name):
        assert not faults(*lower(functools.partial(measure, name), X))

    @pytest.mark.parametrize("name", ["Ridge", "KernelRidge", "Logistic", "SVM", "MLP"])
    def test_gradient_of_a_jitted_call(self, name):
        """JAX then runs differentiation rules after the call's scope of precision has ended."""
        learner, y, loss = BUILT_INS[name]
        estimate = jax.jit(lambda X: js.leave_one_out(learner, X, y, loss=loss).mean())
        assert not faults(equations(jax.make_jaxpr(jax.grad(estimate))(X).jaxpr))

    def test_kernel_at_a_million_rows(self, lower_kernel):
        kernel, program = lower_kernel(fused(js.Ridge(), losses.Squared()), shaped(10**6, 32), shaped(10**6))
        assert not re.search(r"tf32|atomic", kernel)
        assert max(math.prod(v.aval.shape) for equation in program for v in equation.outvars) < 2 * 32 * 10**6
        # XLA would drop a cast to float16 and back, and with it the low halves.
        assert sum(equation.primitive.name == "reduce_precision" for equation in program) == 2
        walk = walk_over_columns(kernel)
        if HAS_TRITON:
            assert re.search(r"tt\.dot .*xf16> -> tensor<64x32xf32>", walk)
        else:
            assert walk.count("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16") == 128 // 16
            # Threads exchange only the column sums: 8 columns each, over 8 threads in 3 steps.
            assert walk.count("shfl.sync bfly") == 8 * 3 < kernel.count("shfl.sync bfly")
            # The next copy may overwrite the columns only when all four warps have read them.
            steps = re.findall(r"mbarrier\.try_wait|wgmma\.wait_group|bar\.sync|cp\.async\.bulk", walk)
            assert steps[:4] == ["mbarrier.try_wait", "wgmma.wait_group", "bar.sync", "cp.async.bulk"]

    @pytest.mark.parametrize(
        ("columns", "capability", "is_split"),
        [(255, "9.0", True), (256, "9.0", False), (7, "10.0", HAS_TRITON)],
    )
    def test_kernel_splits_only_where_the_card_can(
        self, lower_kernel, monkeypatch, columns, capability, is_split
    ):
        monkeypatch.setattr(jax.local_devices()[0], "compute_capability", capability)
        kernel, _ = lower_kernel(
            fused(js.Ridge(), losses.Squared(), orders=2), shaped(999, columns), shaped(999)
        )
        assert ("f16" in kernel) == is_split and "tf32" not in kernel

    def test_kernel_is_given_one_tile_of_a_matrix_beyond_int32(self, lower_kernel, monkeypatch):
        monkeypatch.setattr(js.extend.Device, "memory_bytes", 140 * 10**9)
        data = shaped(50_001, 30), shaped(50_001)
        _, program = lower_kernel(fused(js.KernelRidge(), losses.Huber(clip=2)), *data)
        launches = [
            equation for equation in program if equation.primitive.name in ("pallas_call", "mpmd_map")
        ]
        assert 10**8 < max(v.aval.size for launch in launches for v in launch.invars) <= 16384**2

    def test_kernel_under_vmap(self, lower_kernel):
        def measure(value):
            return fused(js.Ridge(value), losses.Huber(delta=value))(X, VALUES)

        kernel, _ = lower_kernel(jax.vmap(measure), shaped(2))
        assert re.search(r"(program|block)_id +z", kernel)

    @pytest.mark.parametrize(
        ("learner", "loss", "y"),
        [
            (js.Ridge(), losses.Absolute(), shaped(201, 3, dtype=np.float64)),
            (js.RidgeClassifier(classes=2), losses.ZeroOne(), shaped(201, dtype=np.int32)),
            (js.RidgeClassifier(classes=2), losses.Hinge(), shaped(201, dtype=np.int32)),
        ],
    )
    def test_kernel_on_ragged_float64(self, lower_kernel, x64, learner, loss, y):
        kernel, _ = lower_kernel(fused(learner, loss, orders=2.5), shaped(201, 30, dtype=np.float64), y)
        assert "xf64" in kernel and "xf32" not in kernel


@pytest.mark.parametrize("name", BUILT_INS if os.environ.get("JAXSTAB_EXHAUSTIVE") else ["AdaBoost"])
def test_accelerator_branches_give_the_same_numbers(name):
    expected = jax.device_get(jax.jit(functools.partial(measure, name))(X))
    with pretending_gpu():
        actual = jax.device_get(jax.jit(functools.partial(measure, name))(X))
    assert actual.ok and expected.ok and expected.beta(2) > 0
    np.testing.assert_allclose(actual.betas, expected.betas, rtol=2e-3)
    np.testing.assert_allclose(actual.influence, expected.influence, atol=2e-3 * expected.beta(2))


def test_a_plain_call_queues_its_tiles_and_stacks_its_chunks_of_rows():
    X = _random.normal(size=(33_000, 3)).astype(np.float32)
    call = functools.partial(js.stability, js.Ridge(), X, X[:, 0] ** 2, loss=losses.Squared(), pairs=5000)
    expected = call(tile=1000)
    with pretending_gpu():
        actual = call(tile=1000)
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(actual.betas, expected.betas, rtol=1e-4)


@pytest.mark.parametrize("wanted", [0, 7, 150, 201])
def test_chunks_tested_in_groups_give_values_and_slopes_only_where_needed(wanted):
    needed = _random.permutation(201) < wanted
    values = np.arange(201, dtype=np.float32)

    def total(values):
        found = map_where(needed, lambda positions: values[positions] ** 2, -values, chunk=2)
        return found.sum(), found

    slopes, found = jax.grad(total, has_aux=True)(jax.numpy.asarray(values))
    np.testing.assert_array_equal(found, np.where(needed, values**2, -values))
    np.testing.assert_array_equal(slopes, np.where(needed, 2 * values, -1))
