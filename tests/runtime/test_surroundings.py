"""Threads, forks, limits on memory and cores, and back ends without float64."""

import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import proclimits
import pytest
from reference import names, refit_table, regression, ridge_predictor, run_script

import jaxstab as js
from jaxstab._engine import job, singles
from jaxstab._runtime import device, precision
from jaxstab.extend import Device

SQUARED = js.losses.Squared()
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or ulimit")


class Draws(js.Learner):
    """Every refit predicts the same random number."""

    def fit(self, X, y):
        return jax.random.normal(jax.random.key(0), (3,), y.dtype)[1]

    def predict(self, model, x):
        return model


def test_worker_threads_keep_the_callers_settings(monkeypatch):
    monkeypatch.setattr(job, "_lane_count", lambda job: 2)
    X, y = regression(6, 1)
    found = []
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            found.append(js.leave_one_out(Draws(), X, y, tile=2))
            with jax.enable_x64(True):
                np.testing.assert_allclose(found[-1], Draws().fit(X, y))
    assert found[0][0] != found[1][0]


def test_a_process_other_than_the_first_is_told_to_spawn(monkeypatch):
    monkeypatch.setattr(device, "_first_process", lambda: os.getpid() + 1)
    with pytest.raises(RuntimeError, match="spawn"):
        js.leave_one_out(js.Ridge(), *regression(6, 1))


@on_linux
@pytest.mark.slow
def test_a_forked_worker_fails_quickly():
    script = """
        import multiprocessing, numpy as np, jaxstab as js
        def work(n):
            return js.leave_one_out(js.Ridge(), np.arange(n), np.arange(n) % 3)
        work(5)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                pool.apply_async(work, (200_000,)).get(100)
            except RuntimeError as error:
                print(error)
    """
    assert "spawn" in run_script(script)


def test_a_containers_limits_bind(monkeypatch):
    cpu = Device(jax.devices("cpu")[0])
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 0.5)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: types.SimpleNamespace(limit=10**9))
    assert (cpu.cores, cpu.memory_bytes) == (1, 10**9)


@on_linux
@pytest.mark.slow
def test_ulimit_binds():
    script = """
        import resource, numpy as np, jaxstab as js
        resource.setrlimit(resource.RLIMIT_AS, (7 * 10**9, 7 * 10**9))
        try:
            js.leave_one_out(js.KernelRidge(), np.arange(20_000), np.arange(20_000))
        except MemoryError as error:
            print(error)
    """
    assert "20,000×20,000 kernel matrix" in run_script(script)


def test_xlas_failure_to_allocate_is_a_memory_error():
    with pytest.raises(MemoryError, match="fewer rows"), precision.computing_in(np.float32):
        jnp.zeros((2**24, 2**24)).block_until_ready()


def test_ctrl_c_ends_the_wait_for_a_preparation(monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(precision, "_LONG_AXIS", 0)
    monkeypatch.setattr(type(jnp.zeros(1)), "is_ready", lambda self: False)
    monkeypatch.setattr(precision, "time", types.SimpleNamespace(sleep=interrupt, perf_counter=lambda: 0))
    with pytest.raises(KeyboardInterrupt):
        js.leave_one_out(js.Ridge(), *regression(6, 1))


def test_a_back_end_without_float64_gets_float32_and_its_flags(monkeypatch):
    assert not Device(types.SimpleNamespace(platform="METAL")).has_float64
    monkeypatch.setattr(Device, "has_float64", False)
    X, y = regression(6, 1)
    result = js.assess(js.Ridge(), X, y, loss=SQUARED)
    assert result.ok and result.estimate.dtype == np.float32
    assert names(js.assess(js.Ridge(), X + 1e8, y, loss=SQUARED), fails=True) == {"precision"}
    with pytest.raises(ValueError, match="back end lacks"):
        js.assess(js.Ridge(), X, y, loss=SQUARED, dtype=np.float64)


WORKFLOWS = {
    "assess": js.assess,
    "diagnose": js.diagnose,
    "tune": js.tune,
    "compare": lambda learner, *data, **options: js.compare(js.RidgeClassifier(), learner, *data, **options),
    "select": lambda *arguments, **options: js.select(*arguments, grid={"alpha": [1, 2]}, **options),
}


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_too_many_pairs_are_refused_before_any_fit(workflow, monkeypatch):
    monkeypatch.setattr(singles, "prepare_refits", None)
    X, y = regression(70_000, 1)
    with pytest.raises(ValueError, match="beyond the limit"):
        WORKFLOWS[workflow](js.Logistic(), X, y > 0, loss=js.losses.Hinge(), pairs="all")


@pytest.mark.parametrize("learner", [js.RidgeClassifier(), js.KNNClassifier()])
def test_too_many_classes_are_refused(learner, monkeypatch):
    monkeypatch.setattr(Device, "memory_bytes", 16 * 10**9)
    rows = np.arange(100_000)
    with pytest.raises(MemoryError, match="100,000 rows and 5,000 classes"):
        js.leave_one_out(learner, rows, rows % 5000)


def test_data_that_a_float32_jit_closed_over_is_still_read_in_float64():
    X, y = regression(7, 1)
    own = jax.jit(lambda scale: scale * y + X[:, 0])
    own(1.0)
    found = js.leave_one_out(js.Ridge(), X, y)
    np.testing.assert_allclose(found, np.diag(refit_table(ridge_predictor(1.0), X, y)), rtol=1e-12)
