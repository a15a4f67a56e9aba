"""What release 0.3.0 added to the objects that were pickled."""

import numpy as np
import pandas as pd

import jaxstab as js
from released import parts
from released.objects import NEW, TWO, X, Y

FRAME = pd.DataFrame(X, columns=["size", "age"])
TIMES = js.Survival(np.exp(np.sin(np.arange(12.0))), np.arange(12) % 4 != 0)
SITES = ["north", "south"] * 6


def learners():
    """Each with the data that it was fitted to, and the options of that fit."""
    return {
        "Cox": (js.Cox(0.3), X, TIMES, {}),
        "GaussianProcess": (js.GaussianProcess(js.kernels.RBF(0.7), noise=0.2), X, Y, {}),
        "own-objective": (parts.Robust(0.3), X, Y, {}),
        "Ridge-by-column": (js.Ridge([0.0, 0.3]), X, Y, {}),
        "Lasso-by-name": (js.Lasso({"size": 0.0, "age": 0.05}), FRAME, Y, {}),
        "Tuned-folds": (js.Tuned(js.Ridge(), grid={"alpha": [0.1, 9.0]}, folds=3), X, Y, {}),
    }


def results():
    ridge, logistic, stiff = js.Ridge(0.3), js.Logistic(0.3), js.Ridge(9.0)
    by_folds = {"loss": js.losses.Squared(), "folds": 10}
    metrics = ["accuracy", "average_precision", js.metrics.NetBenefit([0.2, 0.4])]
    return {
        "Assessment-folds": js.assess(ridge, X, Y, **by_folds),
        "Comparison-folds": js.compare(ridge, stiff, X, Y, **by_folds),
        "Selection-folds": js.select([ridge, stiff], X, Y, **by_folds),
        "Evaluation-folds": js.evaluate(ridge, FRAME, Y, folds=10),
        "Evaluation-subgroups": js.evaluate(logistic, FRAME, TWO, metrics=metrics, by=SITES),
        "Evaluation-survival": js.evaluate(js.Cox(0.3), X, TIMES),
        "Importance": js.importance(ridge, FRAME, Y, loss=js.losses.Squared()),
        "PredictionInterval-folds": js.predict_interval(ridge, X, Y, NEW, delta=0.2, folds=6, key=0),
    }


def others():
    found = (
        TIMES,
        js.losses.GaussianNLL(),
        js.metrics.AveragePrecision(),
        js.metrics.NetBenefit(0.2),
        js.bounds.Unconstrained(js.bounds.EfronStein()),
    )
    return {type(each).__name__: each for each in found}
