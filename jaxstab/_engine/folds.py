"""What a call leaves out: each unit and pairs of them, or folds and every two of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.pytree import evolve, row_count
from jaxstab._data.groups import Folds, deal, read_folds, stated
from jaxstab._data.problem import Problem
from jaxstab._data.survival import Survival
from jaxstab._engine.plans import check_pairs
from jaxstab._engine.singles import Workload, announce
from jaxstab._results.moments import Pairs

# With fewer, the default interval covers too seldom: their models are too far from the fit to all rows.
USUAL_FOLDS = 10
USUAL_FITS = Pairs(USUAL_FOLDS).fits
# About half a minute on two cores.
_AFFORDABLE_FLOPS = 3e11
# For a learner outside JAX, whose cost cannot be read.
_AFFORDABLE_FITS = 1000
# Folds must save this factor in fits, to be worth what they give up.
_LEAST_SAVING = 4


def is_auto(request: Any) -> bool:
    return isinstance(request, str) and request == "auto"


def check_folds(folds: Any, fewest: int = USUAL_FOLDS) -> None:
    if folds is None or is_auto(folds):
        return
    is_count = isinstance(folds, int | np.integer) and not isinstance(folds, bool)
    if not is_count and (isinstance(folds, str) or not (hasattr(folds, "get_n_splits") or np.ndim(folds))):
        raise ValueError(
            f'folds must be "auto", None, a count, a label for each row (such as frame["fold"]) or a '
            f"scikit-learn splitter; got {folds!r}."
        )
    if is_count:
        _require_enough(int(folds), fewest)


def _require_enough(count: int, fewest: int) -> None:
    if count < fewest:
        reason = ", since with fewer the interval covers too seldom" if fewest == USUAL_FOLDS else ""
        raise ValueError(f"At least {fewest} folds are needed{reason}; got {count}. Use folds=10.")


def share_of_budget(problem: Problem) -> float:
    """What leaving out each unit costs, with no pairs. A call may cost 1."""
    return _share(problem, Workload.of(problem, None), 1 + USUAL_FOLDS)


def _share(problem: Problem, workload: Workload, fits_by_folds: int) -> float:
    if workload.has_shortcut or workload.fits < _LEAST_SAVING * fits_by_folds:
        return 0.0
    if isinstance(problem.learner, HostLearner):
        return (1 + workload.fits) * problem.learner.fits_inside / _AFFORDABLE_FITS
    return workload.fits * workload.flops / _AFFORDABLE_FLOPS


def folds_of(problem: Problem, folds: Any, key: Any, fewest: int) -> Folds:
    """So many folds, stratified by class or by event, or the user's own."""
    is_censored = isinstance(problem.y, Survival)
    y = problem.y.event.astype(np.int32) if is_censored else problem.y
    if not isinstance(folds, int | np.integer):
        found = read_folds(folds, y, problem.grouping, row_count(problem.X))
        _require_enough(found.count, fewest)
        return found
    require_units(problem, folds)
    n = row_count(problem.X)
    classes = y if is_censored or problem.learner.classes is not None else np.zeros(n, np.int32)
    present = np.ones(n, bool) if problem.weights is None else problem.weights > 0
    if (grouping := problem.grouping) is not None:
        classes = grouping.reduce(classes, "max", initial=0)
        present = grouping.reduce(present, "any")
    return deal(int(folds), key, grouping, classes, present)


def require_units(problem: Problem, folds: Any) -> None:
    if folds > problem.units:
        raise ValueError(
            f"{folds} folds need as many {problem.unit}s, but there are {problem.units}. Use folds=None."
        )


def check_request(folds: Any, pairs: Any) -> None:
    check_pairs(pairs, of_folds=True)
    check_folds(folds)
    if not (folds is None or is_auto(folds) or is_auto(pairs)):
        raise ValueError("pairs= chooses pairs of rows, and every two folds are left out. Give one of them.")


def leaving_out(
    problems: Sequence[Problem],
    folds: Any,
    pairs: Any,
    key: Any,
    *,
    candidates: Sequence[int] | None = None,
    needs_rows: bool = False,
) -> tuple[list[Problem], Any]:
    """The problems with their folds, if any, and the request for pairs that goes with them.

    Each problem stands for so many `candidates`. With `needs_rows`, "auto" stays with rows.
    """
    first = problems[0]
    candidates = candidates or [1] * len(problems)
    if isinstance(pairs, Pairs) and pairs.n != first.units:
        raise ValueError(f"These pairs were planned for n = {pairs.n}, but here n = {first.units}.")
    if is_auto(folds):
        folds = None
        if is_auto(pairs) and not needs_rows:
            workloads = [Workload.of(problem, pairs) for problem in problems]
            costs = [_share(*each, USUAL_FITS) for each in zip(problems, workloads, strict=True)]
            if np.dot(costs, candidates) <= 1:
                announce(workloads, candidates)
                return list(problems), pairs
            folds = USUAL_FOLDS
    found = None
    if folds is not None:
        found = folds_of(first, folds, key, USUAL_FOLDS)
        pairs = Pairs(first.units, folds=found.count, fold_of=found.of_unit)
    elif isinstance(pairs, Pairs) and pairs.folds is not None:
        found = stated(np.asarray(pairs.fold_of), first.grouping)
    problems = [evolve(problem, folds=found) for problem in problems]
    announce([Workload.of(problem, pairs) for problem in problems], candidates)
    return problems, pairs
