"""Ceilings on what an H100 would be asked to do, from its own compilers. No card is needed.

`.ci/h100` installs them and runs this file. Each ceiling is about a quarter above what was measured.
"""

import functools
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax_cuda13_plugin")
if not os.environ.get("JAXSTAB_OPTIMISE"):
    pytest.skip("the ceilings are those of optimised code: set JAXSTAB_OPTIMISE=1", allow_module_level=True)

import h100
from test_cuda_lowering import fused, pretending_gpu, shaped

import jaxstab as js
from jaxstab import losses
from jaxstab._engine.pallas import job as pallas_job
from jaxstab._engine.pallas.job import reduce_tile

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
SQUARED, RBF = losses.Squared(), js.kernels.RBF(4.0)


class UserRidge(js.Learner):
    def fit(self, X, y):
        return jnp.linalg.solve(X.T @ X + jnp.eye(X.shape[1], dtype=X.dtype), X.T @ y)

    def predict(self, model, x):
        return x @ model


class Robust(js.MEstimator):
    def init(self, X, y):
        return jnp.zeros(X.shape[1], X.dtype)

    def row_loss(self, params, x, y):
        return jnp.sqrt(1 + (x @ params - y) ** 2)

    def predict(self, params, x):
        return x @ params


def values(n, columns, dtype=np.float32):
    return shaped(n, columns, dtype=dtype), shaped(n, dtype=dtype)


def labels(n, columns, dtype=np.float32):
    return shaped(n, columns, dtype=dtype), shaped(n, dtype=np.int32)


def assessed(learner, loss=SQUARED, **options):
    options = {"backend": "xla"} | (options or {"pairs": "all"})
    return lambda X, y: js.assess(learner, X, y, loss=loss, **options).interval


def ridge_gradient(X, y):
    return jax.grad(lambda alpha: assessed(js.Ridge(alpha))(X, y).upper)(jnp.float32(2000))


def ridge_metrics(X, y):
    return js.evaluate(js.RidgeClassifier(classes=2), X, y, metrics=["accuracy", "f1", "roc_auc"])


def cox_concordance(X, time):
    return js.evaluate(js.Cox(), X, js.Survival(time, X[:, 0] > 0), pairs="all")


LINE = js.GradientLearner(lambda key, x: x, jnp.dot, SQUARED, batch_size=32)
STEPS = js.Impute(), js.Standardize(), js.SelectBest(8), js.PCA(4)

# Each job, and the shapes of its data.
JOBS = {
    "Ridge": (assessed(js.Ridge()), values(65_536, 32)),
    "Ridge, a million rows": (assessed(js.Ridge(), pairs="auto"), values(10**6, 32)),
    "Ridge, gradient": (ridge_gradient, values(20_000, 32)),
    "Ridge, folds": (assessed(js.Ridge(), folds=10), values(20_000, 32)),
    "RidgeClassifier, metrics": (ridge_metrics, labels(20_000, 20)),
    "KernelRidge": (assessed(js.KernelRidge(1.0, RBF)), values(15_000, 20)),
    "GaussianProcess": (assessed(js.GaussianProcess(RBF), losses.GaussianNLL()), values(5000, 20)),
    "Lasso": (assessed(js.Lasso(44.2)), values(442, 10, np.float64)),
    "ElasticNet, folds": (assessed(js.ElasticNet(), folds=10), values(442, 10)),
    "PLS": (assessed(js.PLS()), values(442, 10)),
    "Logistic": (assessed(js.Logistic(classes=2), losses.Log()), labels(569, 30, np.float64)),
    "Poisson": (assessed(js.Poisson(), losses.PoissonDeviance()), values(500, 10)),
    "MEstimator": (assessed(Robust()), values(512, 30)),
    "Cox": (cox_concordance, values(300, 10)),
    "SVM": (assessed(js.SVM(1.0, RBF, classes=2), losses.Hinge()), labels(569, 30, np.float64)),
    "KNNClassifier": (assessed(js.KNNClassifier(classes=2), losses.ZeroOne()), labels(20_000, 16)),
    "KNNRegressor": (assessed(js.KNNRegressor()), values(20_000, 16)),
    "AdaBoost": (assessed(js.AdaBoost(classes=2), losses.ZeroOne()), labels(200, 10)),
    "MLP": (assessed(js.MLP()), values(200, 10)),
    "MLPClassifier, folds": (assessed(js.MLPClassifier(classes=3), losses.Log(), folds=10), labels(2000, 10)),
    "GradientLearner": (assessed(LINE), values(200, 10)),
    "Baseline": (assessed(js.Baseline()), values(2000, 1)),
    "Pipeline": (assessed(js.Pipeline(*STEPS, js.Ridge()), folds=10), values(2000, 16)),
    "Tuned": (assessed(js.Tuned(js.Ridge()), folds=10), values(442, 10)),
    "Learner, a user's": (assessed(UserRidge()), values(442, 10, np.float64)),
}
# Launches in all, kernels in a turn of any loop, megabytes moved in all, and temporary megabytes.
CEILINGS = {
    "Ridge": (3900, 48, 81_000, 190),
    "Ridge, a million rows": (460, 61, 14_000, 660),
    "Ridge, gradient": (670, 34, 29_000, 910),
    "Ridge, folds": (460, 44, 2200, 240),
    "RidgeClassifier, metrics": (1300, 46, 30_000, 560),
    "KernelRidge": (450, 41, 65_000, 3400),
    "GaussianProcess": (340, 61, 9900, 380),
    "Lasso": (340_000, 63, 98_000, 35),
    "ElasticNet, folds": (510, 28, 23, 5),
    "PLS": (250_000, 68, 30_000, 16),
    "Logistic": (1400, 40, 11_000, 320),
    "Poisson": (1100, 44, 2900, 120),
    "MEstimator": (1900, 34, 4900, 95),
    "Cox": (71_000, 83, 8600, 11),
    "SVM": (670_000, 33, 8_100_000, 2000),
    "KNNClassifier": (950, 31, 22_000, 1500),
    "KNNRegressor": (950, 30, 22_000, 1500),
    "AdaBoost": (17_000, 54, 110_000, 150),
    "MLP": (75_000, 68, 1_400_000, 190),
    "MLPClassifier, folds": (33_000, 41, 45_000, 31),
    "GradientLearner": (12_000, 20, 34_000, 280),
    "Baseline": (59, 5, 130, 41),
    "Pipeline": (800, 93, 220, 10),
    "Tuned": (1300, 91, 50, 6),
    "Learner, a user's": (340, 43, 9800, 740),
}


def outline_of(function, shapes):
    with jax.enable_x64(shapes[0].dtype == np.float64):
        return h100.Outline(h100.compiled(function, *shapes))


def test_every_built_in_has_a_job():
    exported = {name: getattr(js, name) for name in js.__all__}
    learners = {
        name for name, kind in exported.items() if isinstance(kind, type) and issubclass(kind, js.Learner)
    }
    assert learners == {name.partition(",")[0] for name in JOBS}


def test_the_outline_of_a_known_program():
    def seven_sines(matrix):
        return jax.lax.fori_loop(0, 7, lambda _, matrix: jnp.sin(matrix), matrix)

    # A second kernel adds 1 to the counter.
    assert outline_of(seven_sines, [shaped(1000, 1000)]).loops == [h100.Loop(7, 2, 2 * 4_000_004)]


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_job_stays_under_its_ceilings(name):
    launches, kernels, megabytes, temporary_megabytes = CEILINGS[name]
    outline = outline_of(*JOBS[name])
    assert outline.launches <= launches
    assert max(loop.kernels for loop in outline.loops) <= kernels
    assert outline.bytes / 1e6 <= megabytes
    assert outline.temporary_bytes / 1e6 <= temporary_megabytes


def test_a_tile_of_ridge():
    side = 4096
    measure = functools.partial(js.stability, js.Ridge(), loss=SQUARED, pairs="all", tile=side, backend="xla")
    outline = outline_of(measure, values(8 * side, 32))
    (tile,) = (loop for loop in outline.loops if loop.turns == math.comb(8 + 1, 2))
    assert tile.kernels <= 26
    assert tile.bytes / side**2 <= 29
    assert outline.temporary_bytes / side**2 <= 11


@pytest.fixture(params=["Triton", "Mosaic"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(pallas_job, "HAS_TRITON", request.param == "Triton")


@pytest.mark.slow
def test_a_million_rows_through_the_fused_kernel(back_end):
    outline = outline_of(fused(js.Ridge(), SQUARED), values(10**6, 32))
    (tile,) = (loop for loop in outline.loops if loop.turns == 1953)
    assert tile.kernels <= 47
    assert tile.bytes / 1e6 <= 110
    assert outline.temporary_bytes / 1e6 <= 650


def spilled_bytes(learner, loss, X, y):
    """Of the fused kernel, compiled alone on what such a call gives it."""
    with jax.enable_x64(X.dtype == np.float64):
        with pretending_gpu(), mock.patch.object(pallas_job, "reduce_tile", wraps=reduce_tile) as launch:
            jax.eval_shape(fused(learner, loss), X, y)
        operands, options = launch.call_args
        return h100.spilled_bytes("leave_two_out", functools.partial(reduce_tile, **options), *operands)


def served(name, *call):
    return pytest.param(*call, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("learner", "loss", "shapes"),
    [
        pytest.param(js.Ridge(), SQUARED, values(4096, 32), id="Squared"),
        served("Absolute", js.Ridge(), losses.Absolute(), values(4096, 32)),
        served("Huber, clipped", js.Ridge(), losses.Huber(clip=2.0), values(4096, 32)),
        served("Hinge", js.RidgeClassifier(classes=2), losses.Hinge(), labels(4096, 32)),
        served("ZeroOne", js.RidgeClassifier(classes=2), losses.ZeroOne(), labels(4096, 32)),
        served("float64", js.Ridge(), SQUARED, values(4096, 32, np.float64)),
        served("16 outputs", js.Ridge(), losses.Huber(), (shaped(4096, 32), shaped(4096, 16))),
        served("300 columns", js.Ridge(), SQUARED, values(4096, 300)),
        served("a stored inverse", js.KernelRidge(), SQUARED, values(4096, 32)),
    ],
)
def test_the_fused_kernel_spills_no_register(back_end, learner, loss, shapes):
    assert spilled_bytes(learner, loss, *shapes) == 0


@pytest.mark.slow
def test_a_block_too_wide_is_seen_to_spill(back_end, monkeypatch):
    monkeypatch.setattr(pallas_job, "_width", lambda out: 64)
    assert spilled_bytes(js.Ridge(), SQUARED, *values(4096, 32, np.float64)) > 0
