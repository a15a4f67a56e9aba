"""Metrics by name: scikit-learn's scorers' where it has one, without `neg_`."""

import difflib
from collections.abc import Mapping
from typing import Any

from jaxstab._contracts.loss import Loss
from jaxstab._refits.readings import Decoder
from jaxstab.metrics._classes import F1, MCC, NPV, Accuracy, BalancedAccuracy, Precision, Recall, Specificity
from jaxstab.metrics._means import LOSS_NAMES, R2, RMSE, Risk, Skill
from jaxstab.metrics._metric import Metric, Shape
from jaxstab.metrics._scores import AUC, CalibrationIntercept, CalibrationSlope, Concordance

_NAMED: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        *(cls() for cls in (RMSE, R2, Skill, Concordance, AUC, Accuracy, BalancedAccuracy, MCC)),
        *(cls(macro=macro) for macro in (False, True) for cls in (Recall, Specificity, Precision, NPV, F1)),
        CalibrationIntercept(),
        CalibrationSlope(),
        *(Risk(cls()) for cls in LOSS_NAMES),
    )
}
_ALIASES = {
    "auc": "roc_auc",
    "roc_auc_ovr": "roc_auc",
    "brier": "brier_score",
    "brier_score_loss": "brier_score",
    "calibration_in_the_large": "calibration_intercept",
    "mae": "mean_absolute_error",
    "mcc": "matthews_corrcoef",
    "mse": "mean_squared_error",
    "ppv": "precision",
    "r²": "r2",
    "rmse": "root_mean_squared_error",
    "sensitivity": "recall",
}


def standard_name(name: str) -> str:
    """One spelling for all of a metric's names."""
    name = name.lower()
    return _ALIASES.get(name, name if name in _NAMED else name.removesuffix("_score"))


def as_metric(given: Any) -> Metric:
    """From a metric, a name, one of scikit-learn's functions of the same name, or a loss."""
    if isinstance(given, Metric):
        return given
    if isinstance(given, type):
        raise TypeError(f"A metric must be an instance: write {given.__name__}().")
    if str(getattr(given, "__module__", "")).startswith("sklearn.") and hasattr(given, "__name__"):
        given = given.__name__
    if not isinstance(given, str):
        if not callable(given):
            raise TypeError(f"A metric is a name, one of js.metrics, or a loss; got {given!r}.")
        return Risk(given if isinstance(given, Loss) else Loss(given))
    if (name := standard_name(given)) in _NAMED:
        return _NAMED[name]
    close = difflib.get_close_matches(name.removeprefix("neg_"), [*_NAMED, *_ALIASES], 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"There is no metric {given!r}. {hint}The names are {', '.join(_NAMED)}.")


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """By the key that each gets: a dict's own, the name as it was written, or the metric's."""
    if isinstance(metrics, Mapping):
        found = {str(name): as_metric(each) for name, each in metrics.items()}
    else:
        found = {}
        for given in metrics if isinstance(metrics, list | tuple) else [metrics]:
            metric = as_metric(given)
            if (name := given if isinstance(given, str) else metric.name) in found:
                raise ValueError(f"Two metrics are named {name!r}. Pass a dict, with a name for each.")
            found[name] = metric
    if not found:
        raise ValueError("metrics is empty. Leave it out to have the usual ones for this learner.")
    return found


def usual_metrics(decoder: Decoder, shape: Shape) -> list[str]:
    if decoder.classes:
        by_class = ["f1"] if decoder.positive is None else ["recall", "specificity", "precision", "npv"]
        proper = ["brier_score"] * (decoder.output != "margin" and decoder.sides == decoder.classes)
        return ["roc_auc", "accuracy", "balanced_accuracy", *by_class, *proper]
    if shape is None:
        raise TypeError("There are no usual metrics unless y is one array. Pass metrics=[your loss].")
    if shape in ((), (1,)):
        return ["root_mean_squared_error", "mean_absolute_error", "r2"]
    return ["mean_squared_error", "mean_absolute_error", "skill"]
