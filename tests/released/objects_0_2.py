"""What release 0.2.0 added to the objects that were pickled."""

import numpy as np
import pandas as pd

import jaxstab as js
from released import parts
from released.objects import COUNTS, NEW, THREE, TWO, X, Y

WEIGHTS = 1 + np.arange(12) % 3 / 2
GROUPS = list("aabbccddeeff")
TABLE = pd.DataFrame(
    {
        "size": np.where(np.arange(12) == 7, np.nan, X[:, 0]),
        "site": ["north", "south", None, "east"] * 3,
        "dose": pd.Categorical([1, 2, 4] * 4),
        "age": X[:, 1],
    }
)


def learners():
    """Each with the data that it was fitted to, and the options of that fit."""
    coded = js.Impute(), js.OneHot(), js.Standardize()
    on_host = js.from_sklearn(parts.LeastSquares(0.3), n_jobs=1)
    grid = {"alpha": [0.1, 9.0]}
    return {
        "Lasso": (js.Lasso(0.05), X, Y, {}),
        "ElasticNet": (js.ElasticNet(0.05, 0.3), X, Y, {}),
        "PLS": (js.PLS(1), X, Y, {}),
        "Baseline": (js.Baseline(), X, Y, {}),
        "Baseline-labels": (js.Baseline(), X, TWO, {}),
        "Logistic-l1": (js.Logistic(0.05, l1_ratio=0.5), X, TWO, {}),
        "Logistic-balanced": (js.Logistic(0.3, class_weight="balanced"), X, TWO, {}),
        "RidgeClassifier-by-class": (js.RidgeClassifier(0.3, class_weight={3: 2.0}), X, THREE, {}),
        "Ridge-weighted": (js.Ridge(0.3), X, Y, {"weights": WEIGHTS}),
        "Poisson-offset": (js.Poisson(0.3), X, COUNTS, {"offset": np.log(WEIGHTS)}),
        "MLP-minibatch": (js.MLP((3,), steps=8, batch_size=4), X, Y, {}),
        "Pipeline-PCA": (js.Pipeline(js.PCA(1), js.Ridge(0.3)), X, Y, {}),
        "Pipeline-SelectBest": (js.Pipeline(js.SelectBest(1), js.Logistic(0.3)), X, TWO, {}),
        "Pipeline-table": (js.Pipeline(*coded, js.Ridge(0.3)), TABLE, Y, {}),
        "Pipeline-listed": (
            js.Pipeline(js.Impute(), js.OneHot(True, columns={"dose": (1, 2, 4, 8)}), js.Logistic(0.3)),
            TABLE,
            TWO,
            {},
        ),
        "Ridge-frame": (js.Ridge(0.3), pd.DataFrame(X, columns=["size", "age"]), Y, {}),
        "Tuned-grid": (js.Tuned(js.Ridge(), grid=grid), X, Y, {}),
        "Tuned-groups": (js.Tuned(js.Ridge(), grid=grid), X, Y, {"groups": GROUPS}),
        "Tuned-from_sklearn": (js.Tuned(on_host, grid=grid), X, Y, {}),
        "from_sklearn-frame": (on_host, pd.DataFrame(X, columns=["size", "age"]), Y, {}),
    }


def new_rows(inputs, options):
    """What a fit to `inputs` predicts on, and the options that it needs there."""
    rows = inputs[:6] if isinstance(inputs, pd.DataFrame) else NEW[:, : inputs.shape[1]]
    return rows, {"offset": 0.3} if "offset" in options else {}


def results():
    ridge, logistic, stiff = js.Ridge(0.3), js.Logistic(0.3), js.Ridge(9.0)
    squared, clipped = js.losses.Squared(), js.losses.Absolute(clip=1)
    premises = js.bounds.Premises(x_range=(0, 1))
    named = pd.Series(Y, index=list("abcdefghijkl"))
    lone = np.c_[X, np.arange(12) == 4]
    table = learners()["Pipeline-table"][0]
    return {
        "Assessment-weighted": js.assess(ridge, X, Y, loss=squared, weights=WEIGHTS),
        "Assessment-named": js.assess(js.Ridge(0.0), lone, named, loss=squared),
        "Evaluation": js.evaluate(ridge, X, Y),
        "Evaluation-classes": js.evaluate(logistic, X, TWO, metrics=["roc_auc", "f1", "calibration_slope"]),
        "Evaluation-three": js.evaluate(js.RidgeClassifier(0.3), X, THREE),
        "Evaluation-grouped": js.evaluate(ridge, X, Y, groups=GROUPS, weights=WEIGHTS),
        "Evaluation-failed": js.evaluate(js.Ridge(0.0), lone, Y),
        "Comparison-metric": js.compare(ridge, stiff, X, Y, metric="r2"),
        "Selection-metric": js.select([ridge, stiff], X, Y, metric="r2"),
        "Selection-one-se": js.select(ridge, X, Y, loss=squared, grid={"alpha": [0.1, 1.0]}, rule="one-se"),
        "Certificate": js.certify(ridge, X, Y, loss=clipped, key=0),
        "Certificate-table": js.certify(table, TABLE, Y, loss=clipped, key=0),
        "Certificate-progressive": js.certify(ridge, X, Y, loss=clipped, key=0, method="progressive"),
        "Certificate-bridge": js.certify(
            ridge, X, Y, loss=clipped, key=0, method="bridge", premises=premises
        ),
        "Certificate-difference": js.certify_difference(ridge, stiff, X, Y, loss=clipped, key=0),
        "CertifiedChoice": js.certify_best([ridge, stiff], X, Y, loss=clipped, key=0),
        "PredictionInterval": js.predict_interval(ridge, X, Y, NEW, delta=0.2),
        "PredictionSet": js.predict_set(logistic, X, TWO, NEW, delta=0.2, adaptive=True, key=0),
        "RowValues": js.value_rows(ridge, X, Y, NEW, Y[:6], loss=squared, interactions=True),
        "TrainingPath": js.training_path(js.MLP((3,), steps=8), X, Y, loss=squared, steps=(2, 8)),
    }


def others():
    metrics = js.metrics
    found = (
        js.Impute(),
        js.OneHot(True, columns=["site"]),
        js.PCA(3),
        js.SelectBest(4),
        js.Weights(WEIGHTS, fit=False),
        metrics.AUC(),
        metrics.Concordance(),
        metrics.Accuracy(),
        metrics.BalancedAccuracy(),
        metrics.Recall(),
        metrics.Specificity(),
        metrics.Precision(),
        metrics.NPV(),
        metrics.F1(),
        metrics.MCC(),
        metrics.CalibrationIntercept(),
        metrics.CalibrationSlope(),
        metrics.RMSE(),
        metrics.R2(),
        metrics.Skill(js.losses.Brier()),
        metrics.OfMeans(parts.quartic, parts.root, name="root quartic"),
    )
    return {type(each).__name__: each for each in found}


def certified_outputs(name, certificate):
    """What the models in a certificate predict."""
    rows = TABLE[:6] if name.endswith("table") else NEW
    if isinstance(certificate.model, js.Mixture):
        return [model.outputs(rows).tolist() for model in certificate.model.models]
    if isinstance(certificate.model, tuple):
        return [model.outputs(rows).tolist() for model in certificate.model]
    return certificate.model.outputs(rows).tolist()
