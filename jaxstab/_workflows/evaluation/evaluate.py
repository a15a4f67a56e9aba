"""`evaluate`: the figures that people publish, each with an interval, from one set of refits."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import Learner, refits_of
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, evolve
from jaxstab._core.wording import label_text
from jaxstab._data.problem import Problem, open_problem
from jaxstab._inference.entry import entry_point
from jaxstab._inference.metrics.measuring import Measured, measure_metrics
from jaxstab._inference.metrics.spread import JointMoments
from jaxstab._refits.folds import leaving_out
from jaxstab._refits.job import Options
from jaxstab._refits.readings import Decoder
from jaxstab._refits.stack import family_of
from jaxstab._refits.units import Shares
from jaxstab._results import text
from jaxstab._runtime.compilation import summary
from jaxstab._runtime.precision import cast
from jaxstab._workflows.evaluation import task
from jaxstab._workflows.evaluation.result import Evaluation
from jaxstab.losses import ZeroOne
from jaxstab.metrics._classes import ConfusionMetric, balance_bias
from jaxstab.metrics._means import Risk
from jaxstab.metrics._metric import Metric
from jaxstab.metrics._names import named_metrics, usual_metrics


def _overrules_its_scores(problem: Problem) -> bool:
    """Whether a host learner predicts other classes than its top scores, as with a tuned threshold."""
    assert isinstance(problem.learner, HostLearner)
    plain, following = (
        refits_of(problem.learner.for_loss(loss), problem.X, problem.y, problem.metadata).fitted()
        for loss in (None, ZeroOne())
    )
    if plain.ndim == 1:
        return not np.array_equal(plain > 0, following > 0)
    return not np.array_equal(plain.argmax(axis=1), following.argmax(axis=1))


def _passes(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> list[list[int]]:
    """The metrics that each pass serves: all, unless one output cannot give both classes and scores."""
    calls = [k for k, metric in enumerate(metrics) if task.judges_calls(metric, decoder)]
    mixed = isinstance(problem.learner, HostLearner) and decoder.classes and 0 < len(calls) < len(metrics)
    if mixed and _overrules_its_scores(problem):
        return [[k for k in range(len(metrics)) if k not in calls], calls]
    return [list(range(len(metrics)))]


@summary
def _conclude(metrics: list[Metric], moments: list[JointMoments], delta: Array) -> Evaluation:
    xp, both = namespace(moments), list(zip(metrics, moments, strict=True))
    decoder = moments[0].decoder
    intervals = tuple(metric._interval(joint, delta) for metric, joint in both)
    baselines = xp.stack([xp.asarray(metric._null(joint), delta.dtype) for metric, joint in both])
    calls = next(
        (joint for metric, joint in both if isinstance(metric, ConfusionMetric) and joint.plain), None
    )
    by_rows = moments[0].plan.folds is None
    return Evaluation(
        intervals,
        baselines,
        delta[()],
        moments[0].plan,
        (),
        tuple(metric._title(decoder) for metric in metrics),
        balance_bias(calls) if calls is not None and by_rows else None,
        moments[0].unit,
        threshold=decoder.threshold,
        effective_n=None if moments[0].weights is None else moments[0].size,
        _flags=functools.reduce(operator.or_, (interval._flags for interval in intervals)),
    )


def _for_plots(
    problem: Problem, metrics: Sequence[Metric], decoder: Decoder, measured: Measured
) -> dict[str, Any]:
    if not decoder.classes:
        return {}
    classes, scores = problem.learner.classes, measured.scores
    viewed = classes if decoder.positive is None else (classes[decoder.positive],)
    if decoder.output == "logits":
        scores = (1 + namespace(scores).tanh(scores / 2)) / 2
    overruled = isinstance(problem.learner, HostLearner) and all(
        task.judges_calls(m, decoder) for m in metrics
    )
    return {
        "setting": "" if decoder.positive is None else f"positive is {label_text(viewed[0])}",
        "_viewed": tuple(map(label_text, viewed)),
        "_probabilities": None if decoder.output == "margin" or overruled else scores,
        "_outcomes": decoder.outcomes(problem.y, np.dtype(bool)),
        "_shares": Shares.of(problem).share,
        "_contests": measured.concordance if problem.grouping is None else None,
    }


@entry_point
def evaluate(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    metrics: Any = None,
    positive: Any = None,
    threshold: float | None = None,
    delta: float = 0.05,
    folds: Any = "auto",
    pairs: Any = "auto",
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Evaluation:
    """Intervals on the true AUC, R², sensitivity and so on of `learner` fitted to all rows.

    Args:
        metrics: a list of names such as "roc_auc", of `js.metrics` and of losses, or a dict that names them.
            By default, the usual ones for a classifier or for a learner of values.
        positive: the label of the positive class; of two classes, by default the later in their order. Of
            more, metrics are macro averages unless it is given, and the other classes then count as one.
        threshold: a row is called positive if its probability, or else its margin, exceeds this. It must not
            have been chosen on these rows. By default the learner's own prediction stands.

    The other arguments are those of `assess`.

    >>> report = js.evaluate(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], metrics=["r2"])
    >>> print(f"{report['r2'].estimate:.2f} [{report['r2'].lower:.2f}, {report['r2'].upper:.2f}]")
    0.32 [-4.40, 0.92]
    """
    options = Options(tile, mesh, progress)
    asked = {} if metrics is None else named_metrics(metrics)
    (learner,) = task.suited([learner], list(asked.values()), positive)
    # Only this loss changes how y is read: it lets a learner of values predict labels that are text.
    on_labels = next(
        (m.loss for m in asked.values() if isinstance(m, Risk) and isinstance(m.loss, ZeroOne)), None
    )
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problem = open_problem(learner, X, y, on_labels, **data)
    decoder = task.decoder_of(problem, positive, threshold)
    asked = asked or named_metrics(usual_metrics(decoder, task.row_shape(problem)))
    listed = cast(list(asked.values()), problem.dtype)
    needs = task.needs_of(problem, listed, decoder)
    (problem,), pairs = leaving_out([problem], folds, pairs, key)
    moments: dict[int, JointMoments] = {}
    passes = []
    for served in _passes(problem, listed, decoder):
        family = family_of(task.with_carrier(problem, [listed[k] for k in served], decoder), None, options)
        passes.append(
            measure_metrics(problem, [family], [decoder], [[needs[k] for k in served]], pairs, key, options)
        )
        moments |= dict(zip(served, passes[-1].moments, strict=True))
    result = _conclude(listed, [moments[k] for k in sorted(moments)], cast(delta, problem.dtype))
    return evolve(
        result,
        names=tuple(asked),
        learner_name=text.describe(learner),
        pairs=passes[0].plan,
        # A constant knows no offset, so it would be no fair comparison.
        baselines=result.baselines * (np.nan if offset is not None else 1),
        **_for_plots(problem, listed, decoder, passes[0]),
    )
