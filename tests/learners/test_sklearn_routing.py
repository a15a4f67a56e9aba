"""Weights and groups reach every part of an estimator that takes them.

The references use no metadata routing: they repeat rows, or fit each part by hand.
"""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn import ensemble, feature_selection, linear_model
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import StandardScaler, TargetEncoder

import jaxstab as js

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

# The heavy rows follow the first column, and the light ones the second.
RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 2))
W = np.where(np.arange(24) % 3 == 0, 30, 1)
Y = np.where(W > 1, 2 * X[:, 0], 3 * X[:, 1] - X[:, 0]) + 0.1 * RNG.normal(size=24)
LABELS = (np.median(Y) < Y).astype(int)
SITES = np.arange(24) % 4
ALPHAS = [0.1, 1000.0]


def wrap(estimator):
    return js.from_sklearn(estimator, n_jobs=1)


def fit(estimator, y=Y, **metadata):
    """Fitted by the library, then stored and opened."""
    return pickle.loads(pickle.dumps(js.fit(wrap(estimator), X, y, **metadata))).model.estimator


def on_repeated_rows(estimator, y=Y, kept=slice(None)):
    """Whole weights act as copies of rows, if copies share a fold. Each `cv` splits by site."""
    rows = np.repeat(np.arange(24)[kept], W[kept])
    folds = GroupKFold(2).split(X[kept], groups=SITES[kept])
    folds = [[np.flatnonzero(np.isin(SITES[rows], SITES[kept][side])) for side in fold] for fold in folds]
    splitters = {name: folds for name, value in estimator.get_params().items() if value is BY_SITE}
    return clone(estimator).set_params(**splitters).fit(X[rows], y[rows])


def r2_of(estimator, X, y, sample_weight=None):
    return r2_score(y, estimator.predict(X), sample_weight=sample_weight)


BY_SITE = GroupKFold(2)
SCALED = make_pipeline(StandardScaler(), Ridge(100))
VOTING = ensemble.VotingRegressor([("ridge", Ridge()), ("scaled", SCALED)])
SEARCH = GridSearchCV(Ridge(), {"alpha": ALPHAS}, cv=BY_SITE)
REGRESSORS = {
    "columns": make_pipeline(
        make_column_transformer((StandardScaler(), [0]), remainder=SCALED[:1]), SCALED[1]
    ),
    "union": make_pipeline(make_union(StandardScaler(), "passthrough"), Ridge(100)),
    "voting": VOTING,
    "target": TransformedTargetRegressor(SCALED),
    "from-model": make_pipeline(feature_selection.SelectFromModel(Ridge()), Ridge()),
    "sequential": make_pipeline(feature_selection.SequentialFeatureSelector(Ridge(), cv=BY_SITE), Ridge()),
    "elimination": feature_selection.RFECV(Ridge(), cv=BY_SITE),
    "search": make_pipeline(StandardScaler(), SEARCH),
    "stack": ensemble.StackingRegressor([("ridge", Ridge()), ("scaled", SCALED)], SCALED, cv=BY_SITE),
}


@pytest.mark.parametrize("name", REGRESSORS)
def test_weights_act_as_copies_of_rows(name):
    estimator = REGRESSORS[name]
    expected = on_repeated_rows(estimator).predict(X)
    np.testing.assert_allclose(fit(estimator, weights=W, groups=SITES).predict(X), expected)
    assert not np.allclose(fit(estimator, groups=SITES).predict(X), expected)


@pytest.mark.parametrize("name", ["columns", "stack"])
def test_each_refit_gets_the_kept_rows_weights_and_groups(name):
    estimator, expected = REGRESSORS[name], np.empty(24)
    for out in (site == SITES for site in range(4)):
        expected[out] = on_repeated_rows(estimator, kept=~out).predict(X[out])
    np.testing.assert_allclose(js.leave_one_out(wrap(estimator), X, Y, weights=W, groups=SITES), expected)


@pytest.mark.parametrize(
    ("inner", "name", "options"),
    [
        (Ridge(), "alpha", {"scoring": "r2"}),
        (Ridge(), "alpha", {"scoring": make_scorer(r2_score)}),
        (Ridge(), "alpha", {"scoring": r2_of}),
        (Ridge(), "alpha", {"scoring": ["neg_max_error", "r2"], "refit": "r2"}),
        (make_pipeline(Ridge()), "ridge__alpha", {}),
        (make_pipeline(VOTING), "votingregressor__ridge__alpha", {}),
    ],
)
def test_a_search_scores_with_the_weights(inner, name, options):
    search = GridSearchCV(inner, {name: ALPHAS}, cv=BY_SITE, **options)
    found, expected = fit(search, weights=W, groups=SITES), on_repeated_rows(search)
    assert found.best_params_ == expected.best_params_
    np.testing.assert_allclose(found.best_score_, expected.best_score_)


def test_a_search_over_an_ensemble_takes_groups_alone():
    search = GridSearchCV(make_pipeline(VOTING), {"votingregressor__ridge__alpha": ALPHAS}, cv=BY_SITE)
    expected = clone(search).fit(X, Y, groups=SITES).cv_results_["mean_test_score"]
    np.testing.assert_allclose(fit(search, groups=SITES).cv_results_["mean_test_score"], expected)


def test_steps_in_a_grid_get_what_they_take():
    steps = Pipeline([("first", "passthrough"), ("ridge", Ridge(100))])
    selector = feature_selection.SequentialFeatureSelector(Ridge(), cv=BY_SITE)
    search = GridSearchCV(steps, {"first": [StandardScaler(), selector]}, cv=KFold(2))
    expected = [
        [
            on_repeated_rows(clone(steps).set_params(first=first, **own), kept=train).score(
                X[test], Y[test], W[test]
            )
            for train, test in KFold(2).split(X)
        ]
        for first, own in ((StandardScaler(), {}), (clone(selector), {"first__cv": BY_SITE}))
    ]
    found = fit(search, weights=W, groups=SITES).cv_results_["mean_test_score"]
    np.testing.assert_allclose(found, np.mean(expected, axis=1))


@pytest.mark.parametrize(
    ("stack", "y"),
    [
        (ensemble.StackingRegressor([("ridge", Ridge())], cv=BY_SITE), Y),
        (ensemble.StackingClassifier([("logistic", LogisticRegression())], cv=BY_SITE), LABELS),
    ],
)
def test_stacking_with_its_default_final_estimator(stack, y):
    expected = clone(stack).set_params(cv=list(BY_SITE.split(X, groups=SITES))).fit(X, y, sample_weight=W)
    found = fit(stack, y, weights=W, groups=SITES)
    np.testing.assert_allclose(found.final_estimator_.coef_, expected.final_estimator_.coef_)
    assert stack.final_estimator is None and isinstance(found.cv, GroupKFold)


def test_a_stack_of_searches_by_group():
    found = fit(ensemble.StackingRegressor([("search", SEARCH)], Ridge(), cv=2), groups=SITES)
    inner = np.empty((24, 1))
    for train, test in KFold(2).split(X):
        inner[test, 0] = clone(SEARCH).fit(X[train], Y[train], groups=SITES[train]).predict(X[test])
    np.testing.assert_allclose(found.final_estimator_.coef_, Ridge().fit(inner, Y).coef_)


class Foreign:
    """An estimator that knows nothing of routing."""

    __sklearn_tags__ = Ridge().__sklearn_tags__

    def get_params(self, deep=True):
        return {}

    def fit(self, X, y, sample_weight=None):
        self.mean_ = np.average(y, weights=sample_weight)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


class HandsOn(RegressorMixin, BaseEstimator):
    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, X, y, **keywords):
        self.estimator_ = clone(self.estimator).fit(X, y, **keywords)
        return self

    def predict(self, X):
        return self.estimator_.predict(X)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("last", "y"),
    [
        (ensemble.AdaBoostRegressor(n_estimators=2, random_state=0), Y),
        (ensemble.BaggingRegressor(n_estimators=2, random_state=0), Y),
        (linear_model.RANSACRegressor(max_trials=3, random_state=0), Y),
        (linear_model.RANSACRegressor(Ridge(), min_samples=5, max_trials=3, random_state=0), Y),
        (linear_model.RidgeCV(), Y),
        (linear_model.LogisticRegressionCV(Cs=3, cv=2), LABELS),
        (CalibratedClassifierCV(LogisticRegression(), cv=2), LABELS),
        (Foreign(), Y),
        (HandsOn(Ridge()), Y),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_last_step_fits_as_it_does_with_routing_off(last, y):
    scaled = StandardScaler().fit_transform(X, sample_weight=W)
    expected = clone(last).fit(scaled, y, sample_weight=W)
    found = fit(make_pipeline(make_union(StandardScaler()), last), y, weights=W)
    method = "predict" if y is Y else "predict_proba"
    np.testing.assert_allclose(getattr(found, method)(X), getattr(expected, method)(scaled))


def test_a_target_encoder_is_seeded_and_lets_weights_pass():
    learner, codes = wrap(make_pipeline(TargetEncoder(), Ridge())), SITES[:, None]
    expected = clone(learner.estimator).fit(codes, Y, ridge__sample_weight=W).predict(codes)
    np.testing.assert_allclose(js.fit(learner, codes, Y, weights=W).predict(codes), expected)


def test_a_search_by_group_takes_an_estimator_whose_requests_are_broken():
    search, y = GridSearchCV(linear_model.MultiTaskLasso(), {"alpha": ALPHAS}, cv=BY_SITE), np.c_[Y, -Y]
    expected = clone(search).fit(X, y, groups=SITES).predict(X)
    np.testing.assert_allclose(fit(search, y, groups=SITES).predict(X), expected)


@pytest.mark.parametrize("each_fold", [True, False])
def test_calibration_splits_by_group(each_fold):
    calibrated = CalibratedClassifierCV(LogisticRegression(tol=1e-9), cv=BY_SITE, ensemble=each_fold)
    found = fit(make_pipeline(calibrated), LABELS, weights=W, groups=SITES).predict_proba(X)
    np.testing.assert_allclose(found, on_repeated_rows(calibrated, LABELS).predict_proba(X), atol=1e-6)


def test_a_threshold_is_tuned_with_the_weights():
    tuned = TunedThresholdClassifierCV(
        LogisticRegression(tol=1e-9), cv=BY_SITE, thresholds=np.array([0.2, 0.8])
    )
    found = fit(tuned, LABELS, weights=W, groups=SITES)
    np.testing.assert_allclose(found.best_score_, on_repeated_rows(tuned, LABELS).best_score_)


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), KNeighborsRegressor()),
        ensemble.VotingRegressor([("ridge", Ridge()), ("near", KNeighborsRegressor())]),
        ensemble.StackingRegressor([("ridge", Ridge())], KNeighborsRegressor()),
        GridSearchCV(SCALED, {"ridge": [Ridge(), KNeighborsRegressor()]}),
        CalibratedClassifierCV(KNeighborsClassifier()),
    ],
)
def test_whatever_predicts_must_take_the_weights(estimator):
    with pytest.raises(ValueError, match=r"KNeighbors\w+ takes no sample_weight"):
        fit(estimator, LABELS, weights=W)


def test_a_transform_may_decline_the_weights():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
    np.testing.assert_allclose(fit(make_pipeline(scaler, Ridge()), weights=W)[0].mean_, X.mean(axis=0))


@pytest.mark.parametrize("routing", [False, True])
def test_the_users_setting_and_estimator_stay_as_they_were(routing):
    estimator = GridSearchCV(
        REGRESSORS["stack"], {"passthrough": [True]}, scoring=make_scorer(r2_score), cv=2
    )
    before = pickle.dumps(estimator)
    with sklearn.config_context(enable_metadata_routing=routing):
        fit(estimator, weights=W, groups=SITES)
        with pytest.raises(ValueError, match="takes no sample_weight"):
            fit(KNeighborsRegressor(), weights=W)
        assert sklearn.get_config()["enable_metadata_routing"] is routing
    assert pickle.dumps(estimator) == before


def test_a_fitted_estimator_can_be_wrapped_again():
    first = fit(REGRESSORS["stack"], weights=W, groups=SITES)
    np.testing.assert_allclose(fit(first, weights=W, groups=SITES).predict(X), first.predict(X))
    plain = clone(REGRESSORS["stack"]).set_params(cv=2).fit(X, Y)
    np.testing.assert_allclose(fit(first.set_params(cv=2)).predict(X), plain.predict(X))
