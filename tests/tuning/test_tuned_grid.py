"""Tuned(grid=...) against nested leave-one-out in plain loops."""

import inspect
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import classification, regression, ridge_predictor, standardized
from sklearn import linear_model, model_selection, neighbors, pipeline, preprocessing

import jaxstab as js

X, Y = regression(10, 3, seed=2)
ROWS, GROUPS = np.arange(10), np.array([0, 1, 1, 2, 3, 0, 4, 4, 2, 3])
slow = pytest.mark.slow


def nested(candidates, X, y, units, loss=lambda p, y: (p - y) ** 2):
    """Held-out predictions of the tuned learner, and which candidates it chose."""

    def estimate(predict, X, y, units):
        folds = [units == unit for unit in np.unique(units)]
        return np.mean([np.mean(loss(predict(X[~out], y[~out], X[out]), y[out])) for out in folds])

    found, chosen = np.zeros(len(y)), set()
    for out in (units == unit for unit in np.unique(units)):
        best = np.argmin([estimate(each, X[~out], y[~out], units[~out]) for each in candidates])
        found[out] = candidates[best](X[~out], y[~out], X[out])
        chosen.add(best)
    assert len(chosen) > 1
    return found


class First(js.Transform):
    count: int = 1

    def fit(self, X, y):
        return X[:, : self.count].mean(axis=0)

    def apply(self, state, x):
        return x[: self.count] - state


class Marginal(js.Learner):
    alpha: float = 1.0

    def fit(self, X, y):
        return y @ X / ((X**2).sum(axis=0) + self.alpha)

    def predict(self, model, x):
        return x @ model


def marginal(alpha, count):
    def predict(X, y, at):
        X, at = (each[:, :count] - X[:, :count].mean(axis=0) for each in (X, at))
        return at @ Marginal(alpha).fit(X, y)

    return predict


ALPHAS, COUNTS = [0.1, 3, 30], [1, 3]
STEPS = js.Tuned(
    js.Pipeline(First(), Marginal()), grid={"learner.alpha": ALPHAS, "transforms.0.count": COUNTS}
)
CANDIDATES = list(itertools.starmap(marginal, itertools.product(ALPHAS, COUNTS)))


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
def test_floats_and_shapes_are_chosen_inside_every_refit(groups):
    expected = nested(CANDIDATES, X, Y, ROWS if groups is None else groups)
    np.testing.assert_allclose(js.leave_one_out(STEPS, X, Y, groups=groups), expected, atol=1e-12)


def test_the_model_shows_the_choice():
    fitted = pickle.loads(pickle.dumps(js.fit(STEPS, X, Y)))
    held_out = [[each(X[i != ROWS], Y[i != ROWS], X[[i]])[0] for i in ROWS] for each in CANDIDATES]
    estimates = np.mean((held_out - Y) ** 2, axis=1)
    np.testing.assert_allclose(fitted.model.estimates, estimates)
    best, learner = np.argmin(estimates), fitted.model.learner
    assert fitted.model.index == best
    assert (learner.learner.alpha, learner.transforms[0].count) == (ALPHAS[best // 2], COUNTS[best % 2])
    np.testing.assert_allclose(fitted.predict(X), CANDIDATES[best](X, Y, X))


def test_a_traced_grid_skips_failures_and_only_the_winner_has_a_gradient(x64):
    def predict(alphas):
        learner = js.Tuned(Marginal(), grid={"alpha": alphas})
        model = learner.fit(X, Y)
        return learner.predict(model, X[0]), (model.index, learner.converged(model))

    slopes, (index, ok) = jax.jit(jax.vmap(jax.grad(predict, has_aux=True)))(
        jnp.array([[np.nan, 2], [np.nan] * 2])
    )
    assert index[0] == 1 and ok.tolist() == [True, False]
    np.testing.assert_allclose(slopes[0], [0, -X[0] @ (Y @ X / ((X**2).sum(axis=0) + 2) ** 2)])


def estimator_at(estimator):
    return lambda X, y, at: estimator.fit(X, y).predict(at)


@slow
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
def test_ridge_and_neighbours(groups):
    units = ROWS if groups is None else groups
    found = js.leave_one_out(js.Tuned(js.Ridge(), grid={"alpha": [0.1, 1, 3, 10, 100]}), X, Y, groups=groups)
    np.testing.assert_allclose(found, nested(list(map(ridge_predictor, [0.1, 1, 3, 10, 100])), X, Y, units))
    points, labels = classification(10, 2, seed=1)
    learner = js.Tuned(js.KNNClassifier(), js.losses.ZeroOne(), grid={"k": np.array([1, 3, 5])})
    peers = [estimator_at(neighbors.KNeighborsClassifier(k)) for k in (1, 3, 5)]
    found = js.leave_one_out(learner, points, labels, groups=groups).argmax(axis=1)
    np.testing.assert_array_equal(found, nested(peers, points, labels, units, np.not_equal))


def test_scikit_learn_is_tuned_by_groups_inside_every_refit():
    alphas = [0.1, 3, 30]
    estimator = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge())
    learner = js.Tuned(js.from_sklearn(estimator, n_jobs=1), grid={"ridge__alpha": alphas})

    def scaled(alpha):
        return lambda X, y, at: ridge_predictor(alpha)(standardized(X), y, (at - X.mean(0)) / X.std(0))

    expected = nested(list(map(scaled, alphas)), X, Y, GROUPS)
    np.testing.assert_allclose(js.leave_one_out(learner, X, Y, groups=GROUPS), expected)


def test_a_classifier_from_scikit_learn_makes_the_choice_of_its_grid_search():
    points, codes = classification(10, 2, seed=1)
    estimator, labels, grid = (
        neighbors.KNeighborsClassifier(),
        np.array(["a", "b"])[codes],
        {"n_neighbors": [1, 3, 5]},
    )
    search = model_selection.GridSearchCV(estimator, grid, cv=model_selection.LeaveOneOut()).fit(
        points, labels
    )
    fitted = js.fit(js.Tuned(js.from_sklearn(estimator), js.losses.ZeroOne(), grid=grid), points, labels)
    np.testing.assert_allclose(fitted.model.estimates, 1 - search.cv_results_["mean_test_score"])
    assert fitted.model.learner.estimator.n_neighbors == search.best_params_["n_neighbors"]
    assert pickle.loads(pickle.dumps(fitted)).predict(points).tolist() == search.predict(points).tolist()


@pytest.mark.parametrize(
    ("learner", "options", "words"),
    [
        (js.Ridge(), {"grid": {}}, "grid must map names"),
        (js.Ridge(), {"grid": {"alpha": 1.0}}, "must list at least one value"),
        (js.Ridge(), {"grid": {"alhpa": [1]}}, "no hyperparameter 'alhpa'"),
        (js.Ridge(), {"grid": {"alpha": [1, -1]}}, "alpha must be finite"),
        (js.Ridge(), {"grid": {"alpha": [1]}, "objective": "upper"}, "Leave out parameters"),
        (js.KNNRegressor(), {"grid": {"k": [1, 2.5]}}, "k must be a positive integer"),
        (js.KNNRegressor(), {"grid": {"k": range(1, 99)}}, "Use a coarser one"),
        (js.Pipeline(js.Logistic()), {"grid": {"learner": [js.SVM()]}}, "outputs are logits and margin"),
        (js.from_sklearn(linear_model.Ridge()), {"grid": {"alhpa": [1]}}, "alhpa"),
        (js.from_sklearn(linear_model.Ridge()), {}, "js.Tuned with grid="),
    ],
)
def test_refusals(learner, options, words):
    with pytest.raises(ValueError, match=words):
        js.Tuned(learner, **options)


def test_help_shows_the_fields():
    assert {"parameters", "grid"} <= set(inspect.signature(js.Tuned).parameters)
