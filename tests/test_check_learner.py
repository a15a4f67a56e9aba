import itertools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Smoother, classification, names, regression
from sklearn.linear_model import LogisticRegression

import jaxstab as js

X, Y = regression(16, 2)
LABELLED, COUNTS = classification(16, 2), (X, np.round(np.exp(Y / 2)))


class Mean(js.Learner):
    shrink: float = 0.5

    symmetric = True

    def fit(self, X, y):
        return self.shrink * y.astype(X.dtype).mean()

    def predict(self, model, x):
        return model


class MeanRefits(js.Refits):
    def without_two(self, singles, i, j):
        mean = self.learner.shrink * (self.y.sum() - self.y[i] - self.y[j]) / (self.n - self.learner.removed)
        return mean, mean, jnp.zeros(len(i), int)


class FastMean(Mean):
    removed: int = 2

    def refits(self, X, y):
        return MeanRefits(self, X, y)


class NotFinite(Mean):
    def fit(self, X, y):
        return jnp.log(y.min())


class NoProbabilities(Mean):
    output = "probabilities"

    def predict(self, model, x):
        return x


class Random(Mean):
    def fit(self, X, y, draws=itertools.count()):  # noqa: B008
        return y.mean() + next(draws)


class LastRow(Mean):
    symmetric = True

    def fit(self, X, y):
        return y[-1]


class ForgetsWeights(Mean):
    def fit_weighted(self, X, y, weights):
        return self.shrink * (weights * y).mean()


class Branches(Mean):
    def fit(self, X, y):
        return y.mean() if self.shrink > 0 else 0.0


class MixesTheBatch(Mean):
    def predict(self, model, x):
        same = jax.custom_batching.custom_vmap(lambda value: value)
        same.def_vmap(lambda size, batched, values: (values[::-1], True))
        return model * same(self.shrink)


class StopsTheGradient(Mean):
    def fit(self, X, y):
        return jax.lax.stop_gradient(self.shrink) * y.mean()


class NormAtZero(Mean):
    def fit(self, X, y):
        return y.mean() + jnp.linalg.norm(self.shrink * (y - y))


class HoldsAClosure(Mean):
    link: object = None

    def __post_init__(self):
        object.__setattr__(self, "link", lambda value: value)


class Widens(Mean):
    def fit(self, X, y):
        return y.mean().astype(np.float64)


@pytest.mark.parametrize(
    ("learner", "check", "words"),
    [
        (NotFinite(), "fit", "predicts NaN"),
        (NoProbabilities(), "fit", "no probabilities"),
        (Random(), "determinism", "one trace differs from another"),
        (LastRow(), "symmetry", "reordered rows"),
        (ForgetsWeights(), "fit_weighted", "differs from fit"),
        (FastMean(removed=1), "fast_path", "without_two differs from real refits"),
        (Branches(), "jit", "TracerBoolConversionError"),
        (MixesTheBatch(), "vmap", "vmap differs from a loop"),
        (StopsTheGradient(), "grad", r"slope in learner\.shrink is 0"),
        (NormAtZero(), "grad", "not finite"),
        (HoldsAClosure(link=abs), "one_trace", "would compile again"),
        (Widens(), "dtype", "gives float64 for float32 data"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_check_catches_a_broken_learner(learner, check, words):
    report = js.check_learner(learner, X, Y if learner.output == "value" else Y > 0, checks=[check])
    assert not report.ok and report[check] == "failed" and names(report) == {check}
    with pytest.raises(js.ResultError, match=words):
        report.check()


def test_a_users_class_passes_and_the_report_says_what_was_skipped():
    report = js.check_learner(Smoother(), X, Y)
    assert report.ok and repr(report).startswith("Checks of Smoother: 8 passed, 3 skipped\n")
    assert "fit_weighted skipped  the learner defines no fit_weighted" in repr(report)
    assert "in X, learner.bandwidth, y" in repr(report)
    assert js.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    assert js.check_learner(FastMean(), X, Y, checks="fast_path")["fast_path"] == "passed"


BUILT_INS = {
    "Ridge": (lambda: js.Ridge(), (X, Y)),
    "RidgeClassifier": (lambda: js.RidgeClassifier(), LABELLED),
    "KernelRidge": (lambda: js.KernelRidge(), (X, Y)),
    "GaussianProcess": (lambda: js.GaussianProcess(), (X, Y)),
    "Logistic": (lambda: js.Logistic(), LABELLED),
    "Poisson": (lambda: js.Poisson(), COUNTS),
    "SVM": (lambda: js.SVM(), LABELLED),
    "AdaBoost": (lambda: js.AdaBoost(), LABELLED),
    "KNNClassifier": (lambda: js.KNNClassifier(), LABELLED),
    "KNNRegressor": (lambda: js.KNNRegressor(), (X, Y)),
    "MLP": (lambda: js.MLP(4, steps=16), (X, Y)),
    "MLPClassifier": (lambda: js.MLPClassifier(4, steps=16), LABELLED),
    "Pipeline": (lambda: js.Pipeline(js.Standardize(), js.Ridge()), (X, Y)),
    "from_sklearn": (lambda: js.from_sklearn(LogisticRegression()), LABELLED),
}


@pytest.mark.parametrize("name", BUILT_INS)
def test_every_built_in_keeps_the_contract(name):
    make, data = BUILT_INS[name]
    # The other checks trace and compile every fast path several times, which takes minutes.
    quick = ["fit", "determinism", "symmetry", "one_trace"]
    js.check_learner(make(), *data, checks=None if os.environ.get("JAXSTAB_FULL_CHECKS") else quick).check()


def test_refusals():
    with pytest.raises(ValueError, match="checks must list some of"):
        js.check_learner(Mean(), X, Y, checks=["speed"])
    with pytest.raises(TypeError, match="Call it plainly"):
        jax.jit(lambda y: js.check_learner(Mean(), X, y))(Y)
