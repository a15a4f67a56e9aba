"""The fit to all rows, which every interval is about, is compared with the refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import names, regression
from sklearn.svm import SVC

import jaxstab as js

N = 24
X, noise = regression(N, 2)
Y = 3 * X[:, 0] + noise / 10
ABSOLUTE = js.losses.Absolute()


class OddAtFullSize(js.Learner):
    """Half of least squares, except on all rows, where it is this share of it."""

    share: float = 0.5

    def fit(self, X, y):
        return (self.share if len(X) == N else 0.5) * (X[:, 0] @ y) / (X[:, 0] @ X[:, 0])

    def predict(self, model, x):
        return model * x[0] + 0.1 * x[1]


@pytest.mark.parametrize(
    ("share", "expected"), [(0.5, []), (-1.0, ["full-fit"]), (1.0, ["full-fit"]), (np.nan, ["not-finite"])]
)
def test_a_full_fit_that_is_worse_or_better_or_fails_is_reported(share, expected):
    result = js.assess(OddAtFullSize(share), X, Y, loss=ABSOLUTE)
    assert names(result) == set(expected) and result.ok == np.isfinite(share)


@pytest.mark.parametrize(
    "run",
    [
        lambda odd: js.assess(odd, X, Y, loss=ABSOLUTE, groups=np.arange(N) // 2),
        lambda odd: js.compare(OddAtFullSize(), odd, X, Y, loss=ABSOLUTE),
        lambda odd: js.select([odd, OddAtFullSize()], X, Y, loss=ABSOLUTE),
        lambda odd: js.diagnose(odd, X, Y, loss=ABSOLUTE),
        lambda odd: jax.jit(lambda odd: js.assess(odd, X, Y, loss=ABSOLUTE))(odd),
    ],
    ids=["groups", "compare", "select", "diagnose", "jit"],
)
def test_every_workflow_looks_at_the_full_fit(run):
    assert "full-fit" in names(run(OddAtFullSize(-1.0)))


def test_a_degenerate_svc_whose_interval_misses_is_named():
    inputs, labels = np.random.default_rng(0).normal(size=(79, 20)), (np.arange(79) < 20).astype(int)
    learner = js.from_sklearn(SVC(C=1e-7, class_weight="balanced"), n_jobs=1)
    result = js.assess(learner, inputs, labels, loss=js.losses.ZeroOne(), pairs=160)
    assert result.lower <= 59 / 79 <= result.upper or "full-fit" in names(result)


def test_a_model_trained_beforehand_is_suspected():
    class Frozen(js.Learner):
        slope: float

        def fit(self, X, y):
            return ()

        def predict(self, model, x):
            return self.slope * jnp.sum(x)

    assert "never-refits" in names(js.assess(Frozen(2.0), X, Y, loss=ABSOLUTE))
    assert "never-refits" not in names(js.assess(Frozen(0.0), X, Y, loss=ABSOLUTE))
