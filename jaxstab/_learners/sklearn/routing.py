"""Fitting with groups and weights, by scikit-learn's metadata routing.

Each part of a copy requests what it takes. A part that routing would miss becomes a subclass that it reaches.
Pickles of fitted estimators name its classes, `_blank` and `_own_score`.
"""

import functools
import inspect
import multiprocessing
from collections.abc import Iterable
from typing import Any

from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter, get_routing_for_object

from jaxstab._learners.sklearn.estimators import is_frozen, is_stack, last_step, parameters, parts, within

WEIGHTS = "sample_weight"


def fitted(estimator: Any, X: Any, y: Any, groups: Any, weights: Any) -> Any:
    """A fitted copy, in which groups and weights have reached every part that takes them."""
    estimator = clone(estimator)
    # The workers fill the cores already. LightGBM's threads would spin on them, and take minutes.
    if multiprocessing.current_process().name.startswith("LokyProcess"):
        for part in parts(estimator):
            if "n_jobs" in parameters(part):
                part.set_params(n_jobs=1)
    metadata = {}
    if groups is not None and any(_takes(part, {"groups"}) for part in parts(estimator)):
        metadata["groups"] = groups
    if weights is not None:
        metadata[WEIGHTS] = weights
    if not metadata:
        estimator.fit(X, y)
        return estimator
    with config_context(enable_metadata_routing=True):
        wanted = _request_all(estimator, set(metadata))
        if weights is not None:
            _require_weights(estimator)
        is_router = _is_router(estimator)
    # None keeps the user's setting, for an estimator that routes nothing.
    with config_context(enable_metadata_routing=is_router or None):
        estimator.fit(X, y, **{name: metadata[name] for name in wanted})
    return estimator


def _is_router(part: Any) -> bool:
    return isinstance(get_routing_for_object(part), MetadataRouter)


def _keywords(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) if callable(function) else set()


def _takes(part: Any, names: set[str]) -> set[str]:
    """Those of `names` that a part takes for itself, unless the user declined them."""
    if hasattr(part, "get_n_splits"):
        return get_routing_for_object(part).consumes("split", names)
    if is_frozen(part):
        return set()
    names = names & _keywords(getattr(part, "fit", None))
    if not (names and hasattr(part, "set_fit_request")):
        return names
    try:
        requests = BaseEstimator.get_metadata_routing(part).fit.requests
    except ValueError:  # MultiTaskLasso's default requests are broken
        return names
    return {name for name in names if requests.get(name, False) is not False}


def _request_all(part: Any, names: set[str]) -> set[str]:
    """Have a part and those within it request what they take of `names`. Returns what its `fit` must get."""
    own = _takes(part, names)
    if is_frozen(part) or not hasattr(part, "fit"):
        return own
    children = list(within(parameters(part)))
    inner = [_request_all(child, names) for child in children]
    try:
        if own and hasattr(part, "set_fit_request"):
            part.set_fit_request(**dict.fromkeys(own, True))
        if WEIGHTS in names & _keywords(getattr(part, "set_score_request", None)):
            part.set_score_request(sample_weight=True)
        routing = get_routing_for_object(part)
    except (NotImplementedError, ValueError):  # AdaBoost; MultiTaskLasso
        if hasattr(part, "scoring"):
            raise  # an unknown name of a scorer
        return _adapt(part, _Unrouted, own)
    is_router = isinstance(routing, MetadataRouter)
    if is_router and hasattr(part, "scoring"):
        part.scoring = _weighted_scoring(part)
        routing = get_routing_for_object(part)
    routed = routing.consumes("fit", names)
    if own - routed:
        return _adapt(part, _Unrouted, own)
    if not is_router:
        if WEIGHTS in set().union(*inner) - own and inspect.getfullargspec(part.fit).varkw:
            return _adapt(part, _Unrouted, own | {WEIGHTS})  # a wrapper that hands its keywords on
        return own
    wanted = routed.union(*inner)
    if isinstance(part, TargetEncoder) and not wanted:
        return _adapt(part, _UnroutedEncoder, wanted)
    if is_stack(part):
        return _adapt(part, _Stack, wanted)
    if isinstance(part, CalibratedClassifierCV):
        return _adapt(part, _SplitFirst, wanted)
    # A search routes by its pipeline as given, though the grid may change which steps take groups.
    if isinstance(getattr(part, "estimator", None), Pipeline):
        fits = [each for child, each in zip(children, inner, strict=True) if hasattr(child, "fit")]
        if len(fits) > 1:
            _adapt(part.estimator, _Accepting, set().union(*fits))
    # A router's `fit_transform`, which a pipeline calls, may not ask for what its `fit` does.
    if hasattr(part, "fit_transform") and wanted - routing.consumes("fit_transform", names):
        return _adapt(part, _Accepting, wanted)
    return wanted


def _require_weights(estimator: Any) -> None:
    """Raise unless every part that makes the predictions takes weights. A transform may do without."""
    part = last_step(estimator)
    if is_frozen(part):
        return
    predictors = [child for child in within(parameters(part)) if hasattr(child, "predict")]
    if predictors and _is_router(part):
        for predictor in predictors:
            _require_weights(predictor)
    elif not get_routing_for_object(part).consumes("fit", [WEIGHTS]):
        raise ValueError(
            f"{type(part).__name__} takes no sample_weight. To weigh only the risk, pass "
            "weights=js.Weights(w, fit=False)."
        )


def _request(method: str, names: Iterable[str]) -> MetadataRequest:
    request = MetadataRequest(owner="from_sklearn")
    for name in names:
        getattr(request, method).add_request(param=name, alias=True)
    return request


class _WeightedScorer(functools.partial):
    def get_metadata_routing(self) -> MetadataRequest:
        return _request("score", [WEIGHTS])


def _own_score(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The estimator's `score`, to which routing brings no weights if the estimator is itself a router."""
    with config_context(enable_metadata_routing=False):
        if sample_weight is None or WEIGHTS not in _keywords(last_step(estimator).score):
            return estimator.score(X, y)
        return estimator.score(X, y, sample_weight=sample_weight)


def _weighted_scorer(scoring: Any) -> Any:
    scorer = get_scorer(scoring)
    if WEIGHTS not in _keywords(getattr(scorer, "_score_func", scorer)):
        return scorer
    if not hasattr(scorer, "set_score_request"):
        return _WeightedScorer(scorer)
    if scorer.get_metadata_routing().score.requests.get(WEIGHTS) is False:
        return scorer
    return scorer.set_score_request(sample_weight=True)


def _weighted_scoring(part: Any) -> Any:
    scoring = part.scoring
    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, dict):
        return {name: _weighted_scorer(each) for name, each in scoring.items()}
    if isinstance(part, LogisticRegressionCV) and scoring in (None, "warn"):
        return _weighted_scorer("accuracy")
    if scoring is None and hasattr(part, "estimator"):
        return _WeightedScorer(_own_score)
    return scoring and _weighted_scorer(scoring)


class _Accepting:
    """A router whose `fit` is given `_names`, whether or not it routes them."""

    _recipe: tuple[type, type, frozenset[str]]
    _names: frozenset[str]

    def get_metadata_routing(self) -> Any:
        router = super().get_metadata_routing()  # type: ignore[misc]
        return router.add_self_request(_request("fit", self._names))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, self._recipe, *super().__reduce_ex__(2)[2:]


class _Unrouted(_Accepting):
    """An estimator that takes `_names` only while routing is off, as AdaBoost does."""

    def get_metadata_routing(self) -> Any:
        return _request("fit", self._names)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **metadata: Any) -> Any:
        if sample_weight is not None:
            metadata[WEIGHTS] = sample_weight
        with config_context(enable_metadata_routing=False):
            return super().fit(X, y, **metadata)  # type: ignore[misc]


class _UnroutedEncoder(_Unrouted):
    """A `TargetEncoder`, which in scikit-learn 1.9 raises if routing is on and brings it no groups."""

    def fit_transform(self, X: Any, y: Any) -> Any:
        with config_context(enable_metadata_routing=False):
            return super().fit_transform(X, y)  # type: ignore[misc]


class _SplitFirst(_Accepting):
    """An estimator that calls `cross_val_predict` without the groups, and so needs its folds listed."""

    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, **metadata: Any) -> Any:
        splitter = self.cv
        if _takes(splitter, {"groups"}):
            self.cv = list(splitter.split(X, y, metadata.get("groups")))
        if sample_weight is not None:
            metadata[WEIGHTS] = sample_weight
        super().fit(X, y, **metadata)  # type: ignore[misc]
        self.cv = splitter
        return self


class _Stack(_SplitFirst):
    """Stacking, which hands its final estimator everything, requested or not."""

    def fit(self: Any, X: Any, y: Any, **metadata: Any) -> Any:  # type: ignore[override]
        final = self.final_estimator
        self.final_estimator = make_pipeline(final)
        _adapt(self.final_estimator, _Accepting, set(metadata))
        super().fit(X, y, **metadata)
        self.final_estimator = final
        self.final_estimator_ = self.final_estimator_[0]
        return self


@functools.cache
def _subclass(base: type, mixin: type, names: frozenset[str]) -> type:
    return type(base.__name__, (mixin, base), {"_recipe": (base, mixin, names), "_names": names})


def _blank(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))


def _adapt(part: Any, mixin: type, names: set[str]) -> set[str]:
    """Change the part's class, which unlike an attribute survives `clone`. Returns `names`."""
    base = part._recipe[0] if isinstance(part, _Accepting) else type(part)
    part.__class__ = _subclass(base, mixin, frozenset(names))
    return names
