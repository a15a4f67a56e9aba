"""A bad hyperparameter is refused when it is concrete, and flagged when it was traced."""

import numpy as np
import pytest

import jaxstab as js
from jaxstab._core.hyperparameters import with_leaves

X, Y = np.eye(3), np.array([0, 1, 1])


@pytest.mark.parametrize(
    ("learner", "name", "bad"),
    [
        (js.RidgeClassifier(), "alpha", -1.0),
        (js.KernelRidge(), "alpha", np.inf),
        (js.SVM(), "alpha", np.nan),
        (js.Lasso(), "alpha", 0.0),
        (js.ElasticNet(), "l1_ratio", 1.5),
        (js.Logistic(l1_ratio=0.5), "l1_ratio", -0.5),
        (js.Poisson(), "alpha", -1.0),
        (js.AdaBoost(), "learning_rate", 0.0),
        (js.MLP(), "learning_rate", 0.0),
    ],
)
def test_a_bad_number_is_refused_or_flagged(learner, name, bad):
    for value in (bad, "1"):
        with pytest.raises(ValueError, match=f"{name} must be"):
            learner.replace(**{name: value})
    assert learner.input_flags(X, Y).ok
    (finding,) = with_leaves(learner, {name: bad}).input_flags(X, Y).findings()
    assert finding.fails and f"{name} is not" in finding.message


@pytest.mark.parametrize("bad", [0, 2.0, True, (1, 2), None])
def test_a_count_is_one_positive_integer(bad):
    for kind in (js.KNNRegressor, js.PLS, js.AdaBoost, js.PCA, js.SelectBest, js.kernels.Polynomial):
        assert kind(np.int64(2)) == kind(2)
        with pytest.raises(ValueError, match="must be a positive integer"):
            kind(bad)
