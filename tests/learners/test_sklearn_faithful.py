"""What `cross_val_predict` accepts gives the same predictions here, or a clear refusal."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from reference import TOY_X, TOY_Y, regression
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel, SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import get_scorer, pairwise_distances
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneOut, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeRegressor
from sklearn.utils import all_estimators, get_tags

import jaxstab as js

SQUARED, ZERO_ONE = js.losses.Squared(), js.losses.ZeroOne()
X, Y = regression(9, 2)
SITES = np.array(list("abcdabcda"))


def wrap(estimator, **options):
    return js.from_sklearn(estimator, n_jobs=1, **options)


def held_out(estimator, X, y, method="predict"):
    return cross_val_predict(estimator, X, y, cv=LeaveOneOut(), method=method)


def example_of(cls):
    """Default settings, but few trees and folds, and a simple estimator inside those that need one."""
    classifies = any(word in cls.__name__ for word in ("Classifier", "OneVs"))
    inner = linear_model.LogisticRegression() if classifies else linear_model.Ridge()
    parameters = inspect.signature(cls).parameters
    given = {name: inner for name, parameter in parameters.items() if parameter.default is parameter.empty}
    if cls.__name__ in ("SelfTrainingClassifier", "ClassifierChain", "RegressorChain"):
        given[next(iter(parameters))] = inner
    if cls.__name__ in ("CCA", "PLSCanonical"):
        given["n_components"] = 1
    if cls.__name__.endswith("CV") and "Ridge" not in cls.__name__:
        given["cv"] = 2
    small = {"n_estimators": 3, "thresholds": 5, "Cs": 2}
    given |= {"estimators": [("first", inner), ("second", clone(inner))], "final_estimator": inner, **small}
    return cls(**{name: value for name, value in given.items() if name in parameters})


def data_for(estimator):
    rng, tags = np.random.default_rng(0), get_tags(estimator)
    X = rng.permuted(np.arange(54).reshape(18, 3) % 4, axis=0) + rng.uniform(0, 0.5, (18, 3))
    y = X @ [[1, 0.2], [0.5, 1], [0.1, 0.3]] + rng.uniform(1, 2, (18, 2))
    if is_classifier(estimator):
        ranks = y.argsort(axis=0).argsort(axis=0)
        classes = 3 if tags.classifier_tags.multi_class else 2
        y = (
            np.array(list("bca"), object)[ranks * classes // 18]
            if tags.target_tags.single_output
            else ranks // 9
        )
    X = X if tags.input_tags.two_d_array else np.floor(X[:, :1])
    return X / 4 if "Radius" in type(estimator).__name__ else X, y[
        :, 0
    ] if tags.target_tags.single_output else y


QUICK = {"Lasso", "PLSRegression", "SVC", "ExtraTreeClassifier", "MultiOutputRegressor"}
ESTIMATORS = [
    pytest.param(cls, id=name, marks=() if name in QUICK else pytest.mark.slow)
    for name, cls in all_estimators(["regressor", "classifier"])
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_estimator_predicts_as_in_cross_val_predict(cls):
    learner = wrap(example_of(cls), accept_unconverged=True)
    estimator, (X, y) = learner.estimator, data_for(learner.estimator)
    method = "predict"
    if is_classifier(estimator) and y.ndim == 1:
        wrong = held_out(estimator, X, y) != y
        np.testing.assert_array_equal(js.leave_one_out(learner, X, y, loss=ZERO_ONE), wrong)
        method = next((m for m in ("predict_proba", "decision_function") if hasattr(estimator, m)), method)
        if method == "predict":
            found = np.unique(y)[js.leave_one_out(learner, X, y).argmax(axis=1)]
            np.testing.assert_array_equal(found, held_out(estimator, X, y))
            return
    expected = np.squeeze(held_out(estimator, X, y, method))
    np.testing.assert_allclose(js.leave_one_out(learner, X, y), expected, rtol=1e-9, equal_nan=False)


def requesting_weights(wrapper):
    wrapper = clone(wrapper)
    if sklearn.get_config()["enable_metadata_routing"]:
        for value in wrapper.get_params().values():
            if hasattr(value, "fit"):
                value.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        if hasattr(wrapper, "scoring"):
            wrapper.scoring = get_scorer(wrapper.scoring).set_score_request(sample_weight=True)
    return wrapper


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_estimator_takes_weights_in_a_pipeline_as_it_does_alone(cls):
    learner = wrap(make_pipeline(example_of(cls)), accept_unconverged=True)
    estimator, (X, y) = learner.estimator[0], data_for(learner.estimator[0])
    weights = np.linspace(0.2, 3, len(X))
    only_routed = ("Chain", "Threshold", "OneVs", "OutputCode", "SelfTraining")
    try:
        with sklearn.config_context(
            enable_metadata_routing=any(word in cls.__name__ for word in only_routed)
        ):
            expected = requesting_weights(estimator).fit(X, y, sample_weight=weights)
    except (TypeError, ValueError):
        with pytest.raises(ValueError, match="sample_weight"):
            js.fit(learner, X, y, weights=weights)
        return
    found = js.fit(learner, X, y, weights=weights).model.estimator
    method = next(m for m in ("predict_proba", "decision_function", "predict") if hasattr(expected, m))
    np.testing.assert_array_equal(getattr(found, method)(X), getattr(expected, method)(X))


SELECTED = SelectKBest(f_regression, k=1).fit(X, Y)
FROZEN, FITTED = FrozenEstimator(SELECTED), linear_model.Ridge().fit(X, Y)
UNSELECTED = Pipeline([("select", "passthrough"), ("ridge", linear_model.Ridge())])


class KeepsItsFit(StandardScaler):
    def __sklearn_clone__(self):
        return copy.deepcopy(self)


@pytest.mark.parametrize(
    "estimator",
    [
        FrozenEstimator(FITTED),
        make_pipeline(FROZEN, linear_model.Ridge()),
        make_pipeline(make_column_transformer((make_pipeline(FROZEN), [0, 1])), linear_model.Ridge()),
        ensemble.VotingRegressor([("old", FrozenEstimator(FITTED))]),
        GridSearchCV(UNSELECTED, [{"select": ["passthrough", FROZEN]}], cv=2),
        make_pipeline(FunctionTransformer(SELECTED.transform), linear_model.Ridge()),
        make_pipeline(KeepsItsFit().fit(X), linear_model.Ridge()),
        make_pipeline(SelectFromModel(FrozenEstimator(FITTED), prefit=True), linear_model.Ridge()),
        ensemble.StackingRegressor([("old", FrozenEstimator(FITTED))], linear_model.Ridge(), cv="prefit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*prefit")
def test_an_earlier_fit_is_refused_unless_it_saw_other_rows(estimator):
    with pytest.raises(ValueError, match=r"(?s)relies on an earlier fit.*fitted_on_other_rows=True"):
        wrap(estimator)
    other = np.random.default_rng(1).normal(size=X.shape)
    found = js.leave_one_out(wrap(estimator, fitted_on_other_rows=True), other, Y)
    np.testing.assert_allclose(found, held_out(estimator, other, Y))


def test_a_frozen_part_is_refused_in_a_grid_and_in_a_stored_learner():
    with pytest.raises(ValueError, match="relies on an earlier fit"):
        js.select(wrap(UNSELECTED), X, Y, loss=SQUARED, grid={"select": [FROZEN]})
    stored = wrap(UNSELECTED)
    stored.estimator.set_params(select=FROZEN)
    with pytest.raises(ValueError, match="relies on an earlier fit"):
        js.leave_one_out(pickle.loads(pickle.dumps(stored)), X, Y)


def test_a_frozen_model_of_other_rows_is_scored_as_it_stands():
    tree = ExtraTreeRegressor().fit(-X, Y)
    learner = wrap(FrozenEstimator(tree), fitted_on_other_rows=True)
    result = js.assess(learner, X, Y, loss=SQUARED, weights=np.ones(9), pairs=9)
    np.testing.assert_allclose(result.estimate, np.mean((tree.predict(X) - Y) ** 2))
    assert result.ok and tree.random_state is None and not hasattr(tree, "_metadata_request")


def test_a_frozen_classifier_may_not_predict_a_class_that_y_lacks():
    frozen = FrozenEstimator(KNeighborsClassifier(1).fit(-X, SITES))
    learner, labels = wrap(frozen, fitted_on_other_rows=True), np.array(list("abababcab"))
    with pytest.raises(ValueError, match=r"class 'd'.* classes="):
        js.leave_one_out(learner, X, labels)
    found = js.leave_one_out(learner, X, labels, classes=list("abcd"))
    np.testing.assert_array_equal(found, frozen.predict_proba(X))


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(SelectFromModel(FITTED, prefit=True), linear_model.Ridge()),
        ensemble.StackingRegressor([("old", FITTED)], cv="prefit"),
    ],
)
def test_prefit_needs_a_frozen_estimator(estimator):
    with pytest.raises(ValueError, match="hold it in a FrozenEstimator"):
        wrap(estimator, fitted_on_other_rows=True)


def test_a_warm_start_begins_afresh():
    boosting = ensemble.GradientBoostingRegressor(n_estimators=2, warm_start=True, random_state=0)
    expected = held_out(boosting, X, Y)
    np.testing.assert_allclose(js.leave_one_out(wrap(boosting.fit(X, Y)), X, Y), expected)


def test_estimators_in_a_param_grid_are_seeded():
    forest = ensemble.RandomForestRegressor(2)
    search = GridSearchCV(UNSELECTED, {"ridge": [forest]}, cv=2)
    found = js.fit(wrap(search, seed=4), X, Y).predict(X)
    assert forest.random_state is None
    np.testing.assert_allclose(found, forest.set_params(random_state=4).fit(X, Y).predict(X))


def test_precomputed_kernels_lose_their_columns_too():
    gram, learner = np.outer(TOY_X, TOY_X) + 1, wrap(KernelRidge(kernel="precomputed"))
    for form in (gram, gram.tolist(), pd.DataFrame(gram, columns=list("abcde"))):
        np.testing.assert_allclose(
            np.mean((js.leave_one_out(learner, form, TOY_Y) - TOY_Y) ** 2), 1.5996828366
        )
    js.check_learner(learner, gram, TOY_Y).check()
    with pytest.raises(ValueError, match=r"KernelRidge takes a precomputed .* shape \(9, 2\)"):
        js.leave_one_out(learner, X, Y)


def test_precomputed_distances_give_the_refits_of_the_rows():
    by_distance = wrap(make_pipeline(KNeighborsRegressor(2, metric="precomputed")))
    np.testing.assert_allclose(
        js.leave_two_out(by_distance, pairwise_distances(X), Y),
        js.leave_two_out(wrap(KNeighborsRegressor(2)), X, Y),
    )


class MeanOfSites(RegressorMixin, BaseEstimator):
    def fit(self, X, y, groups=None):
        self.mean_ = np.mean(y if groups is None else [y[groups == site].mean() for site in set(groups)])
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def searching(estimator, **grid):
    return GridSearchCV(estimator, grid, cv=GroupKFold(2), scoring="neg_mean_squared_error")


RIDGE_SEARCH = searching(linear_model.Ridge(), alpha=[0.01, 10])
# AdaBoost cannot be routed through.
BOOST_SEARCH = searching(ensemble.AdaBoostRegressor(random_state=0), n_estimators=[1])


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "estimator", [RIDGE_SEARCH, BOOST_SEARCH, MeanOfSites()], ids=["ridge", "boost", "own"]
)
def test_the_kept_rows_groups_reach_the_estimator(estimator, routing):
    expected = np.empty(9)
    for out in (site == SITES for site in "abcd"):
        expected[out] = clone(estimator).fit(X[~out], Y[~out], groups=SITES[~out]).predict(X[out])
    full = clone(estimator).fit(X, Y, groups=SITES).predict(X)
    with sklearn.config_context(enable_metadata_routing=routing):
        piped = wrap(make_pipeline("passthrough", estimator))
        np.testing.assert_allclose(js.leave_one_out(piped, X, Y, groups=SITES), expected)
        np.testing.assert_allclose(js.fit(wrap(estimator), X, Y, groups=SITES).predict(X), full)


def test_groups_follow_what_the_estimator_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        declining = MeanOfSites().set_fit_request(groups=False)
        only_routed = linear_model.LassoCV(alphas=[0.01, 1.0], cv=GroupKFold(2))
        expected = clone(only_routed).fit(X, Y, groups=SITES).predict(X)
    np.testing.assert_allclose(js.fit(wrap(declining), X, Y, groups=SITES).predict(X), Y.mean())
    np.testing.assert_allclose(js.fit(wrap(only_routed), X, Y, groups=SITES).predict(X), expected)


class MeanTime(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = np.asarray(y["time"])[np.asarray(y["event"])].mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def test_targets_reach_the_estimator_as_they_were_passed():
    frame = pd.DataFrame({"event": np.arange(9) % 3 > 0, "time": Y})
    records, expected = frame.to_records(index=False), held_out(MeanTime(), X, frame)
    np.testing.assert_allclose(js.leave_one_out(wrap(MeanTime()), X, frame), expected)
    losses = js.leave_one_out(
        wrap(MeanTime()), X, records, loss=lambda p, y: y["event"].astype(p.dtype) * (p - y["time"]) ** 2
    )
    np.testing.assert_allclose(losses, frame["event"] * (expected - Y) ** 2)


def test_a_multilabel_matrix_is_scored_by_the_predicted_labels():
    labels = (np.median(X, axis=0) < X).astype(int)
    expected = held_out(KNeighborsClassifier(3), X, labels)
    losses = js.leave_one_out(wrap(KNeighborsClassifier(3)), X, pd.DataFrame(labels), loss=ZERO_ONE)
    np.testing.assert_array_equal(losses, (expected != labels).any(axis=1))
    each = wrap(OneVsRestClassifier(KNeighborsClassifier(3)))
    np.testing.assert_array_equal(js.leave_one_out(each, X, scipy.sparse.coo_array(labels)), expected)
    with pytest.raises(ValueError, match="several columns"):
        js.leave_one_out(wrap(KNeighborsClassifier(3), output="probabilities"), X, labels)


@pytest.mark.filterwarnings("error")
def test_labels_in_any_form_give_one_result():
    bits = (np.median(Y) < Y).astype(int)
    expected = held_out(SVC(), X, bits, "decision_function")
    for form in (
        bits.astype(object),
        bits[:, None],
        bits.astype("datetime64[ns]"),
        bits.astype(np.dtypes.StringDType()),
        pd.Series(bits, dtype="category"),
        pd.Series(bits == 1, dtype="boolean"),
    ):
        np.testing.assert_allclose(js.leave_one_out(wrap(SVC()), X, form), expected)


def test_an_estimator_that_works_in_place_changes_no_data():
    estimator, mine = make_pipeline(StandardScaler(copy=False), linear_model.Ridge(copy_X=False)), X.copy()
    np.testing.assert_allclose(js.leave_one_out(wrap(estimator), mine, Y), held_out(estimator, X, Y))
    np.testing.assert_array_equal(mine, X)


def test_a_grid_sets_the_estimators_parameters():
    pipeline, alphas = make_pipeline(StandardScaler(), linear_model.Ridge()), [100.0, 0.1]
    result = js.select(wrap(pipeline), X, Y, loss=SQUARED, grid={"ridge__alpha": alphas}, pairs=9)
    tried = (clone(pipeline).set_params(ridge__alpha=alpha) for alpha in alphas)
    np.testing.assert_allclose(result.estimates, [np.mean((held_out(e, X, Y) - Y) ** 2) for e in tried])
    assert result.learner.estimator[-1].alpha == 0.1 and pipeline[-1].alpha == 1
    tree = ExtraTreeRegressor()
    swapped = wrap(pipeline, seed=5).at_grid_point({"ridge": tree, "ridge__max_depth": 2}).estimator[-1]
    assert (swapped.random_state, swapped.max_depth, tree.random_state, tree.max_depth) == (5, 2, None, None)
    with pytest.raises(ValueError, match="Invalid parameter 'alfa'"):
        js.select(wrap(pipeline), X, Y, loss=SQUARED, grid={"ridge__alfa": alphas})


def test_fits_that_warn_can_be_accepted():
    lasso = linear_model.Lasso(1e-3, max_iter=1)
    assert not js.assess(wrap(lasso), X, Y, loss=SQUARED, pairs=9).ok
    with pytest.warns(ConvergenceWarning):
        result = js.assess(wrap(lasso, accept_unconverged=True), X, Y, loss=SQUARED, pairs=9)
        np.testing.assert_allclose(result.estimate, np.mean((held_out(lasso, X, Y) - Y) ** 2))
    assert result.ok and str(result).startswith("True risk of Lasso,")
