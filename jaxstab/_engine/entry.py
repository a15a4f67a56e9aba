"""The opening and closing of every public call, which runs again in float64 if float32 spoils it."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jaxstab._core.flags import Flagged, Flags, Kind
from jaxstab._core.pytree import evolve, is_tracing
from jaxstab._data.arrays import row_labels
from jaxstab._engine.folds import check_request
from jaxstab._results.interval import check_delta
from jaxstab._runtime.call import Call, new_call
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import NeedsFloat64, on_host, to_host

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Run = Callable[..., tuple[Call, Any]]

RAN_AGAIN = Kind(
    "float64",
    "This call failed in float32, so it ran again in float64",
    'Pass dtype="float64" to skip the first run.',
    fails=False,
)
# Findings that rounding may cause: failures, and advice that a part of the result is lost.
_BY_ROUNDING = {"precision", "undetermined", "not-converged", "not-finite", "not-separable"}
_BY_ROUNDING |= {"gradient-not-finite", "candidate-failed", "step-failed", "mostly-ties"}


def entry_point(function: Callable[_P, _T], *, proved: bool = False) -> Callable[_P, _T]:
    """A public function, whose body calls `open_problem` once and may return JAX arrays.

    Its `loss`, `folds`, `pairs` and `delta` are checked first. Its result goes to the host, and names the
    user's rows.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters
    needs_loss = "loss" in parameters and parameters["loss"].default is not None

    @functools.wraps(function)
    def entry(*args: _P.args, **keywords: _P.kwargs) -> _T:
        if needs_loss and keywords.get("loss") is None:
            raise TypeError("loss is required: one of js.losses, or a function loss(prediction, y).")
        if "pairs" in parameters:
            check_request(keywords.get("pairs", "auto"), keywords.get("folds"), "folds" in parameters)
        if "folds" in keywords:
            row_labels(X=signature.bind(*args, **keywords).arguments["X"], folds=keywords["folds"])
        if "delta" in keywords:
            keywords["delta"] = check_delta(keywords["delta"])

        def run(**changed: Any) -> tuple[Call, Any]:
            given: Any = keywords | changed
            with new_call() as call:
                result: Any = function(*args, **given)
                if call.problems and isinstance(result, Flagged):
                    first, *others = call.problems
                    result = first.named(to_host(result), *others)
                return call, result

        device = Device.holding((args, keywords)) or Device.current()
        if keywords.get("dtype") is not None or is_tracing() or not device.has_float64:
            call, result = run()
        elif proved or keywords.get("proved"):
            call, result = _in_float64(run)
        else:
            call, result = _again_if_spoilt(run)
        for finding in call.findings:
            ending = " What it spoils is NaN." if finding.fails else ""
            warnings.warn(finding.message + ending, RuntimeWarning, stacklevel=2)
        return result

    return entry


def proved_entry_point(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """An `entry_point` whose result is always proved, as others' are with `proved=True`."""
    return entry_point(function, proved=True)


def _in_float64(run: _Run) -> tuple[Call, Any]:
    """A proof covers one procedure, fixed beforehand. A choice between two runs could miss twice as often."""
    with contextlib.suppress(TypeError):  # the user's code takes only float32, whatever the rows
        return run(dtype=np.float64)
    return run()


def _again_if_spoilt(run: _Run) -> tuple[Call, Any]:
    try:
        first = run()
    except NeedsFloat64:
        return _again(run)
    if _is_spoilt(*first):
        with contextlib.suppress(MemoryError, TypeError):  # too large, or the user's code takes only float32
            return _again(run)
    return first


def _is_spoilt(call: Call, result: Any) -> bool:
    """Whether the call computed in float32, and went wrong in a way that float64 may mend."""
    if not any(problem.dtype == np.float32 for problem in call.problems):
        return False
    findings = result.findings if isinstance(result, Flagged) else call.findings
    names = {finding.name for finding in findings}
    # A learner on the host gets the user's table as it is, so its fits would fail again.
    if all(on_host(problem.X) for problem in call.problems):
        return "precision" in names
    return bool(names & _BY_ROUNDING)


def _again(run: _Run) -> tuple[Call, Any]:
    call, result = run(dtype=np.float64)
    if isinstance(result, Flagged):
        return call, evolve(result, _flags=result._flags.add(RAN_AGAIN, True))
    call.findings += Flags().add(RAN_AGAIN, True).findings()
    return call, result
