"""Metrics by name, the usual ones, and the checks of a request that need no data."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.pytree import evolve
from jaxstab._data.problem import check_learner_type
from jaxstab.losses import Loss, ZeroOne
from jaxstab.metrics._confusion import (
    F1,
    MCC,
    NPV,
    Accuracy,
    BalancedAccuracy,
    Precision,
    Recall,
    Specificity,
)
from jaxstab.metrics._means import LOSS_NAMES, R2, RMSE, Metric, Risk, Skill
from jaxstab.metrics._probabilities import CalibrationIntercept, CalibrationSlope, NetBenefit
from jaxstab.metrics._ranking import AUC, AveragePrecision, Concordance
from jaxstab.metrics._scoring import Decoder

_NAMED: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        *(cls() for cls in (RMSE, R2, Skill, Concordance, AUC, Accuracy, BalancedAccuracy, MCC)),
        *(cls(macro=macro) for macro in (False, True) for cls in (Recall, Specificity, Precision, NPV, F1)),
        AveragePrecision(),
        CalibrationIntercept(),
        CalibrationSlope(),
        *(Risk(cls()) for cls in LOSS_NAMES),
    )
}
_ALIASES = {
    "auc": "roc_auc",
    "auprc": "average_precision",
    "pr_auc": "average_precision",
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
    """A metric, given as one, by name, as scikit-learn's function of that name, or as a loss."""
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
    if name.startswith("net_benefit"):
        raise ValueError("Net benefit needs its threshold: pass js.metrics.NetBenefit(0.2).")
    close = difflib.get_close_matches(name.removeprefix("neg_"), [*_NAMED, *_ALIASES], 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"There is no metric {given!r}. {hint}The names are {', '.join(_NAMED)}.")


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """The metrics by their keys: a dict's own, the name as it was written, or the metric's."""
    if isinstance(metrics, Mapping):
        given = [(str(name), each) for name, each in metrics.items()]
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [metrics]
        given = [(each if isinstance(each, str) else as_metric(each).name, each) for each in listed]
    found = {}
    for name, metric in given:
        rows = [(name, as_metric(metric))]
        if isinstance(metric, NetBenefit) and np.ndim(metric.threshold):
            rows = [(f"{name}@{each:g}", NetBenefit(each)) for each in metric.threshold]
        for key, each in rows:
            if key in found:
                raise ValueError(f"Two metrics are named {key!r}. Pass a dict, with a name for each.")
            found[key] = each
    if not found:
        raise ValueError("metrics is empty. Leave it out to have the usual ones for this learner.")
    return found


def usual_metrics(decoder: Decoder) -> list[Any]:
    if decoder.censored:
        return ["concordance"]
    if decoder.classes:
        usual: list[Any] = ["roc_auc", "accuracy", "balanced_accuracy"]
        usual += ["f1"] if decoder.positive is None else ["recall", "specificity", "precision", "npv"]
        if decoder.output != "margin" and decoder.sides == decoder.classes:
            usual.append("brier_score")
        if decoder.output != "margin" and decoder.positive is not None:
            usual += [evolve(cls(), _is_asked_for=False) for cls in (CalibrationIntercept, CalibrationSlope)]
        return usual
    if decoder.shape is None:
        raise TypeError(
            "There are no usual metrics unless y is one array. Pass metrics=[your loss], or for censored "
            "times pass y as js.Survival(time, event)."
        )
    if decoder.has_one_target:
        return ["root_mean_squared_error", "mean_absolute_error", "r2"]
    return ["mean_squared_error", "mean_absolute_error", "skill"]


def loss_or_metric(loss: Any, metric: Any, positive: Any, threshold: Any) -> tuple[Any, Metric | None]:
    """The loss and the metric, of which exactly one is given. A metric that is a loss counts as that loss."""
    if (loss is None) == (metric is None):
        raise TypeError(
            "loss is required (one of js.losses, or a function loss(prediction, y)), or else metric (such as "
            '"roc_auc"), but not both.'
        )
    found = None if metric is None else as_metric(metric)
    if isinstance(found, Risk):
        loss, found = found.loss, None
    if found is None and not (positive is threshold is None):
        raise TypeError('A loss takes no positive= or threshold=. They serve a metric, such as "accuracy".')
    return loss, found


def _is_for_classes(metric: Metric | None) -> bool:
    if isinstance(loss := getattr(metric, "loss", None), Loss):
        return isinstance(loss, ZeroOne) or "value" not in loss._reads
    return metric is not None and metric._reads in ("classes", "probabilities")


def suited(learners: Sequence[Learner], metrics: Iterable[Metric | None], positive: Any) -> list[Learner]:
    """The learners. One that can be of either kind becomes a classifier if anything here asks for one."""
    for learner in learners:
        check_learner_type(learner)
    labelled = any(learner.output != "value" for learner in learners) or any(map(_is_for_classes, metrics))
    return [learner.for_labels() if labelled or positive is not None else learner for learner in learners]
