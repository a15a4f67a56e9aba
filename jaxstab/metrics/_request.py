"""What is to be measured: metrics by name, and the checks and choices that come before any refit."""

import difflib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.pytree import Array, PyTree, evolve, is_concrete, plain_values
from jaxstab._data.problem import Problem, bind_loss, check_learner_type
from jaxstab._data.survival import ONLY_CONCORDANCE, Survival
from jaxstab._engine.job import Options
from jaxstab._engine.stack import family_of
from jaxstab._runtime.precision import cast
from jaxstab.losses import Brier, Hinge, Loss, Squared, ZeroOne
from jaxstab.metrics._classes import (
    AUC,
    F1,
    MCC,
    NPV,
    Accuracy,
    AveragePrecision,
    BalancedAccuracy,
    CalibrationIntercept,
    CalibrationSlope,
    Concordance,
    ConfusionMetric,
    Precision,
    Recall,
    Specificity,
)
from jaxstab.metrics._means import LOSS_NAMES, R2, RMSE, Metric, OfMeans, Risk, Shape, Skill
from jaxstab.metrics._measuring import measure_metrics
from jaxstab.metrics._moments import JointMoments
from jaxstab.metrics._net_benefit import NetBenefit
from jaxstab.metrics._readings import Decoder, Need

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
    if name.startswith("net_benefit"):
        raise ValueError("Net benefit needs its threshold: pass js.metrics.NetBenefit(0.2).")
    close = difflib.get_close_matches(name.removeprefix("neg_"), [*_NAMED, *_ALIASES], 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"There is no metric {given!r}. {hint}The names are {', '.join(_NAMED)}.")


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """By the key that each gets: a dict's own, the name as it was written, or the metric's."""
    if isinstance(metrics, Mapping):
        named = [(str(name), as_metric(each)) for name, each in metrics.items()]
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [metrics]
        named = [
            (each if isinstance(each, str) else as_metric(each).name, as_metric(each)) for each in listed
        ]
    found = {}
    for name, metric in named:
        rows = [(name, metric)]
        if isinstance(metric, NetBenefit) and np.ndim(metric.threshold):
            rows = [(f"{name}@{each:g}", NetBenefit(each)) for each in metric.threshold]
        for key, each in rows:
            if key in found:
                raise ValueError(f"Two metrics are named {key!r}. Pass a dict, with a name for each.")
            found[key] = each
    if not found:
        raise ValueError("metrics is empty. Leave it out to have the usual ones for this learner.")
    return found


def usual_metrics(decoder: Decoder, shape: Shape) -> list[str]:
    if decoder.censored:
        return ["concordance"]
    if decoder.classes:
        by_class = ["f1"] if decoder.positive is None else ["recall", "specificity", "precision", "npv"]
        proper = ["brier_score"] * (decoder.output != "margin" and decoder.sides == decoder.classes)
        if decoder.output != "margin" and decoder.positive is not None:
            proper += ["calibration_intercept", "calibration_slope"]
        return ["roc_auc", "accuracy", "balanced_accuracy", *by_class, *proper]
    if shape is None:
        raise TypeError(
            "There are no usual metrics unless y is one array. Pass metrics=[your loss], or for censored "
            "times pass y as js.Survival(time, event)."
        )
    if shape in ((), (1,)):
        return ["root_mean_squared_error", "mean_absolute_error", "r2"]
    return ["mean_squared_error", "mean_absolute_error", "skill"]


def loss_or_metric(loss: Any, metric: Any, positive: Any, threshold: Any) -> tuple[Any, Metric | None]:
    """For `compare` and `select`: exactly one of them. A metric that is a loss counts as that loss."""
    if (loss is None) == (metric is None):
        raise TypeError(
            "loss is required (one of js.losses, or a function loss(prediction, y)), or else metric (such as "
            '"roc_auc"), but not both.'
        )
    found = None if metric is None else as_metric(metric)
    loss, found = (found.loss, None) if isinstance(found, Risk) else (loss, found)
    if found is None and not (positive is threshold is None):
        raise TypeError('A loss takes no positive= or threshold=. They serve a metric, such as "accuracy".')
    return loss, found


def _is_for_classes(metric: Metric) -> bool:
    if isinstance(loss := getattr(metric, "loss", None), Loss):
        return isinstance(loss, ZeroOne) or "value" not in loss._reads
    return isinstance(
        metric,
        ConfusionMetric | AUC | AveragePrecision | NetBenefit | CalibrationIntercept | CalibrationSlope,
    )


def suited(learners: Sequence[Learner], metrics: Sequence[Metric], positive: Any) -> list[Learner]:
    """The learners. One that can be of either kind becomes a classifier if anything here asks for one."""
    for learner in learners:
        check_learner_type(learner)
    labelled = any(learner.output != "value" for learner in learners) or any(map(_is_for_classes, metrics))
    return [learner.for_labels() if labelled or positive is not None else learner for learner in learners]


def row_shape(problem: Problem) -> Shape:
    return problem.y.shape[1:] if hasattr(problem.y, "shape") else None


def _code_of(positive: Any, classes: tuple[Any, ...]) -> int | None:
    if positive is None:
        return 1 if len(classes) == 2 else None
    label = plain_values(positive) if isinstance(positive, np.generic) else positive
    if np.ndim(label) or label not in classes:
        raise ValueError(f"positive must be one of the classes {classes}; got {positive!r}.")
    return classes.index(label)


def decoder_of(problem: Problem, positive: Any, threshold: Any) -> Decoder:
    learner, grouped = problem.learner, problem.grouping is not None
    if learner.output == "value":
        if not (positive is threshold is None):
            raise ValueError(
                "positive= and threshold= are for a classifier, but this learner predicts values."
            )
        censored = isinstance(problem.y, Survival)
        return Decoder("value", 0, None, grouped=grouped, censored=censored, outline=problem.outline)
    code = _code_of(positive, learner.classes)
    if threshold is not None and code is None:
        raise ValueError(f"With {len(learner.classes)} classes, a threshold needs its class, as positive=.")
    if threshold is not None and is_concrete(threshold):
        is_number = isinstance(threshold, numbers.Real) or getattr(threshold, "shape", None) == ()
        if not (is_number and (np.isfinite(threshold) if learner.output == "margin" else 0 < threshold < 1)):
            wanted = "a margin" if learner.output == "margin" else "a probability between 0 and 1"
            raise ValueError(f"For this learner, threshold must be {wanted}; got {threshold!r}.")
        threshold = float(threshold)
    return Decoder(
        learner.output, len(learner.classes), code, cast(threshold, problem.dtype), grouped=grouped
    )


def needs_of(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> list[Need]:
    for metric in metrics:
        if decoder.censored and not isinstance(metric, Concordance):
            raise ValueError(f"{metric.name} {ONLY_CONCORDANCE}")
    if "offset" in problem.metadata and any(isinstance(metric, Skill) for metric in metrics):
        raise ValueError(
            "skill is against the mean of y, which knows no offset, so the offset alone would pass for "
            "skill. Use js.compare, with a heavily penalised copy of the learner as the null."
        )
    return cast([metric._need(decoder, row_shape(problem)) for metric in metrics], problem.dtype)


def judges_calls(metric: Metric, decoder: Decoder) -> bool:
    """Whether it scores the classes that the learner itself predicts."""
    if isinstance(metric, Risk):
        return isinstance(metric.loss, ZeroOne)
    return isinstance(metric, ConfusionMetric) and decoder.threshold is None


def _nothing(prediction: Array, y: PyTree) -> Array:
    return jnp.zeros((), prediction.dtype)


def with_carrier(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> Problem:
    """With the loss by which the engine checks the refits and samples pairs. It is finite if they are."""
    calls, loss = [judges_calls(metric, decoder) for metric in metrics], Loss(_nothing)
    # For the 0-1 loss, a host learner's scores give way to its own choice of class.
    if decoder.classes and (all(calls) if isinstance(problem.learner, HostLearner) else any(calls)):
        loss = ZeroOne()
    elif decoder.classes:
        loss = Hinge() if decoder.output == "margin" else Brier()
    elif not (decoder.censored or all(isinstance(metric, Risk | OfMeans) for metric in metrics)):
        loss = Squared()
    elif isinstance(first := metrics[0], Risk) and (len(metrics) == 1 or first.loss.fn is None):
        loss = evolve(first.loss, range=None)
    return evolve(problem, loss=cast(bind_loss(loss, problem.learner, problem.outline), problem.dtype))


def measure_several(
    problems: Sequence[Problem],
    together: Sequence[Any],
    metric: Metric,
    setting: tuple[Any, Any],
    pairs: Any,
    key: Any,
    options: Options,
) -> JointMoments:
    """`together` holds each problem's stacked learners, or None. `setting` is `(positive, threshold)`."""
    decoders = [decoder_of(each, *setting) for each in problems]
    if setting[1] is not None and len({decoder.output == "margin" for decoder in decoders}) > 1:
        raise ValueError("One threshold cannot serve both a margin and a probability. Leave threshold out.")
    needs = [needs_of(each, [metric], decoder) for each, decoder in zip(problems, decoders, strict=True)]
    if len({problem.learner.classes for problem in problems}) > 1:
        raise ValueError("The learners must all predict values, or all have the same classes in one order.")
    families = [
        family_of(with_carrier(problem, [metric], decoder), learners, options)
        for problem, learners, decoder in zip(problems, together, decoders, strict=True)
    ]
    return measure_metrics(problems[0], families, decoders, needs, pairs, key, options).moments[0]
