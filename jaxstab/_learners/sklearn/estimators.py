"""Reading and copying a scikit-learn estimator, through its public interface."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def parameters(part: Any) -> dict[str, Any]:
    return part.get_params(deep=False) if hasattr(part, "get_params") else {}


def within(value: Any) -> Iterator[Any]:
    """The estimators, splitters and bound methods in a value, such as a list of steps or a grid."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value:
            yield from within(item)
    elif isinstance(value, type):
        return
    elif hasattr(value, "get_params") or hasattr(value, "get_n_splits") or inspect.ismethod(value):
        yield value


def parts(estimator: Any) -> Iterator[Any]:
    """The estimator and what is `within` it at any depth, innermost first. A frozen one is not opened."""
    if not is_frozen(estimator):
        for child in within(parameters(estimator)):
            yield from parts(child)
    yield estimator


def _steps(estimator: Any) -> list[Any]:
    from sklearn.pipeline import Pipeline

    return list(within(estimator.steps)) if isinstance(estimator, Pipeline) else []


def last_step(estimator: Any) -> Any:
    return last_step(steps[-1]) if (steps := _steps(estimator)) else estimator


def takes_any_columns(estimator: Any) -> bool:
    """Whether it is known to pick no column by name or position, as a list or a user's code might."""
    if steps := _steps(estimator):
        return all(map(takes_any_columns, steps))
    is_known = type(estimator).__module__.startswith(("sklearn.", "sksurv."))
    return is_known and all(each is None or np.isscalar(each) for each in parameters(estimator).values())


def predicts_time(fitted: Any) -> bool:
    """Whether scikit-survival's own `score` would reverse its predictions, to have a risk."""
    fitted = last_step(fitted)
    if hasattr(fitted, "_predict_risk_score"):
        return not fitted._predict_risk_score
    inner = ("best_estimator_", "final_estimator_", "estimator_")
    return any(predicts_time(getattr(fitted, name)) for name in inner if hasattr(fitted, name))


def name_of(estimator: Any) -> str:
    inner = ", ".join(map(name_of, _steps(estimator)))
    return type(estimator).__name__ + (f"({inner})" if inner else "")


def is_stack(part: Any) -> bool:
    from sklearn.ensemble import StackingClassifier, StackingRegressor

    return isinstance(part, StackingClassifier | StackingRegressor)


def is_frozen(part: Any) -> bool:
    """Whether it is its own clone, as a `FrozenEstimator` is."""
    from sklearn.base import BaseEstimator

    clone = getattr(type(part), "__sklearn_clone__", BaseEstimator.__sklearn_clone__)
    return clone is not BaseEstimator.__sklearn_clone__ and clone(part) is part


def keeps_a_fit(part: Any) -> bool:
    """Whether a part of a clone still holds what it learnt before."""
    if inspect.ismethod(part):
        return hasattr(part.__self__, "fit") and any(name.endswith("_") for name in vars(part.__self__))
    return is_frozen(part) or bool(vars(part).get("n_features_in_"))


def lost_its_fit(part: Any) -> bool:
    """Whether a part of a clone expects a fitted estimator, which only freezing would have kept."""
    settings = parameters(part)
    is_prefit = settings.get("prefit") is True or str(settings.get("cv")) == "prefit"
    return is_prefit and not any(map(keeps_a_fit, parts(part)))


def _shuffles_unseeded(part: Any) -> bool:
    """Whether it takes a seed only through a splitter, as `TargetEncoder` does since scikit-learn 1.9."""
    settings = parameters(part)
    is_retired = settings.get("random_state") == settings.get("shuffle") == "deprecated"
    return is_retired and isinstance(settings.get("cv"), int)


def seeded(estimator: Any, seed: int, changes: Mapping[str, Any]) -> Any:
    """A copy with these parameters changed, and with `seed` for every `random_state` left unset."""
    from sklearn.base import clone, is_classifier
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.model_selection import KFold, StratifiedKFold

    estimator = clone(estimator)
    # Values are copied too, or setting a parameter of one would change the user's own.
    estimator.set_params(**clone(dict(changes), safe=False))
    for part in parts(estimator):
        # A stack shows no `predict` until its default final estimator is spelt out.
        if is_stack(part) and part.final_estimator is None:
            part.final_estimator = LogisticRegression(random_state=seed) if is_classifier(part) else RidgeCV()
        if parameters(part).get("random_state", 0) is None:
            part.set_params(random_state=seed)
        elif hasattr(part, "get_n_splits") and getattr(part, "random_state", 0) is None:
            part.random_state = seed
        elif _shuffles_unseeded(part):
            splitter = StratifiedKFold if is_classifier(estimator) else KFold
            part.cv = splitter(part.cv, shuffle=True, random_state=seed)
    return estimator
