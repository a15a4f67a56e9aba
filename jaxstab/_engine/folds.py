"""What a call leaves out: each unit and pairs of them, or folds and every two of those."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.learner import SparseRefits
from jaxstab._contracts.wrapper import HOST_FLOPS, HostLearner
from jaxstab._core.pytree import evolve, row_count
from jaxstab._data.groups import Folds, deal, read_folds, stated
from jaxstab._data.problem import Problem
from jaxstab._data.survival import Survival
from jaxstab._engine.plans import pair_count, require_listable
from jaxstab._engine.singles import Demand, prepared_shapes
from jaxstab._results.moments import Pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.precision import on_host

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
    if isinstance(folds, int | np.integer) and not isinstance(folds, bool):
        _require_enough(int(folds), fewest)
    elif not (folds is None or is_auto(folds) or hasattr(folds, "get_n_splits") or np.ndim(folds)):
        raise ValueError(
            f'folds must be "auto", None, a count, a label for each row (such as frame["fold"]) or a '
            f"scikit-learn splitter; got {folds!r}."
        )


def _require_enough(count: int, fewest: int) -> None:
    if count < fewest:
        reason = ", since with fewer the interval covers too seldom" if fewest == USUAL_FOLDS else ""
        raise ValueError(f"At least {fewest} folds are needed{reason}; got {count}. Use folds=10.")


def _workload(problem: Problem, pairs: object) -> tuple[int, float, float]:
    """From shapes alone: the refits, their operations, and the share of a call's budget that they take.

    `pairs` is None if none are to follow. Too many pairs are refused.
    """
    demand = Demand.of(problem, pairs)
    each = HOST_FLOPS
    has_shortcut = is_sparse = False
    if not on_host(problem.X):
        prepared = prepared_shapes(problem, demand)
        each = prepared.work.pair_flops
        has_shortcut = prepared.has_shortcut
        is_sparse = has_shortcut and isinstance(prepared.refits, SparseRefits)
    count = 0 if pairs is None or is_sparse else pair_count(demand.pairs, demand.sets, each)
    if not (has_shortcut and count == math.comb(demand.sets, 2)):
        require_listable(count)
    fits = demand.sets + count
    fits_by_folds = 1 + USUAL_FOLDS if pairs is None else USUAL_FITS
    share = fits * each / _AFFORDABLE_FLOPS
    if has_shortcut or fits < _LEAST_SAVING * fits_by_folds:
        share = 0.0
    elif isinstance(problem.learner, HostLearner):
        share = (1 + fits) * problem.learner.fits_inside / _AFFORDABLE_FITS
    return fits, fits * each, share


def share_of_budget(problem: Problem) -> float:
    """What leaving out each unit costs, with no pairs. A call may cost 1."""
    return _workload(problem, None)[2]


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


def check_request(pairs: Any, folds: Any, takes_folds: bool) -> None:
    if isinstance(pairs, Pairs):
        if pairs.folds is not None and not takes_folds:
            raise ValueError("These pairs are of folds, but this call leaves out rows. Leave pairs out.")
    elif not (isinstance(pairs, str) and pairs in ("all", "auto")):
        is_whole = isinstance(pairs, int | np.integer) or (isinstance(pairs, float) and pairs.is_integer())
        if not is_whole or pairs < 2:
            raise ValueError(
                f'pairs must be "all", "auto", a count of at least 2, or a result\'s pairs; got {pairs!r}.'
            )
    check_folds(folds)
    if not (folds is None or is_auto(folds) or is_auto(pairs)):
        raise ValueError("pairs= chooses pairs of rows, and every two folds are left out. Give one of them.")


def leaving_out(
    problems: Sequence[Problem],
    folds: Any,
    pairs: Any,
    key: Any = None,
    *,
    candidates: Sequence[int] | None = None,
    needs_rows: bool = False,
) -> tuple[list[Problem], Any]:
    """The problems with their folds, if any, and the request for pairs that goes with them.

    Each problem stands for so many `candidates`, whose work is declared to the progress bar. With
    `needs_rows`, "auto" stays with rows.
    """
    first = problems[0]
    counts = candidates or [1] * len(problems)
    if isinstance(pairs, Pairs) and pairs.n != first.units:
        raise ValueError(f"These pairs were planned for n = {pairs.n}, but here n = {first.units}.")
    found = None
    if not (folds is None or is_auto(folds)):
        found = folds_of(first, folds, key, USUAL_FOLDS)
        pairs = Pairs(first.units, folds=found.count, fold_of=found.of_unit)
    elif isinstance(pairs, Pairs) and pairs.folds is not None:
        found = stated(np.asarray(pairs.fold_of), first.grouping)
    problems = [evolve(problem, folds=found) for problem in problems]
    fits, flops, share = np.dot(counts, [_workload(problem, pairs) for problem in problems]).tolist()
    if share > 1 and is_auto(folds) and is_auto(pairs) and not needs_rows:
        return leaving_out(problems, USUAL_FOLDS, pairs, key, candidates=counts)
    cheaper = "With folds=10, assess and evaluate take 56."
    if found is not None:
        cheaper = "To try something out, use fewer rows or a smaller model."
    current_call().progress.expect(flops, int(fits) + sum(counts), cheaper)
    return problems, pairs
