import gc
import os
import pathlib

import jax
import pytest

# The tests start other processes on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Idle BLAS threads spin, on the cores that the other workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX's caches hold millions of objects, which each full collection walks.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Compiling is most of the suite's time on a CPU. JAXSTAB_OPTIMISE=1 tests optimised code instead.
if not os.environ.get("JAXSTAB_OPTIMISE"):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # The workers share their programs, and so do tests whose programs the library has since dropped.
    jax.config.update(
        "jax_compilation_cache_dir", str(pathlib.Path(__file__).parents[1] / ".pytest_cache/jax")
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left to finish one alone."""
    longest = ("folds", "metrics", "gradient_learner", "intervals", "programs", "engine", "docs", "mesh")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("JAXSTAB_FULL_CHECKS"):
        pytest.skip("slow: set JAXSTAB_FULL_CHECKS=1")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["x64-off", "x64-on"])
def either_x64(request):
    with jax.enable_x64(request.param):
        yield request.param
