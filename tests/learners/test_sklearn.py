import pickle
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import TOY_X, TOY_Y, assert_moments_match, classification, names, refit_table, regression
from sklearn import linear_model
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeRegressor

import jaxstab as js

SQUARED, ZERO_ONE = js.losses.Squared(), js.losses.ZeroOne()
# One size for nearly all tests, since the engine's eager operations compile for each.
N = 9
X, Y = regression(N, 2)
LABELS = np.array(list("abbabaaba"))


def wrap(estimator, **options):
    return js.from_sklearn(estimator, n_jobs=1, **options)


def held_out(estimator, X, y, method="predict"):
    rows = X.iloc if hasattr(X, "iloc") else X
    kept = [np.arange(len(y)) != j for j in range(len(y))]
    return np.array([getattr(clone(estimator).fit(rows[k], y[k]), method)(rows[~k])[0] for k in kept])


def test_refits_match_a_loop_and_the_moments_their_table():
    estimator = make_pipeline(StandardScaler(), linear_model.Ridge())
    table = refit_table(lambda X, y, at: clone(estimator).fit(X, y).predict(at), X, Y)
    np.testing.assert_allclose(js.leave_two_out(wrap(estimator), X, Y), table, rtol=1e-12)
    assert_moments_match(js.stability(wrap(estimator), X, Y, loss=SQUARED), (table - Y) ** 2)


def test_pairs_are_sampled_by_default_and_agree_with_a_built_in_on_the_same_plan():
    X, y = regression(52, 2)
    s = js.stability(wrap(linear_model.Ridge()), X, y, loss=SQUARED)
    assert s.ok and s.pairs.count == 16 * 52 < s.pairs.total
    ours = js.stability(js.Ridge(), X, y, loss=SQUARED, pairs=s.pairs)
    np.testing.assert_allclose([s.cross, *s.betas], [ours.cross, *ours.betas], rtol=1e-8)


def test_unequal_groups():
    groups = np.array([0, 1, 2, 3, 0, 1, 0, 2, 0])
    s = js.stability(wrap(DummyRegressor()), X, Y, loss=SQUARED, groups=groups)
    table = [
        [np.mean((Y[groups == j] - Y[(groups != i) & (groups != j)].mean()) ** 2) for j in range(4)]
        for i in range(4)
    ]
    assert_moments_match(s, np.array(table))


def test_worker_processes_give_the_same_numbers():
    serial = js.leave_one_out(wrap(ExtraTreeRegressor()), X, Y)
    np.testing.assert_array_equal(
        js.leave_one_out(js.from_sklearn(ExtraTreeRegressor(), n_jobs=2), X, Y), serial
    )


def test_frames_with_text_and_missing_values():
    frame = pd.DataFrame({"size": np.where(np.arange(N) == 4, np.nan, X[:, 0]), "kind": LABELS})
    columns = make_column_transformer((SimpleImputer(), ["size"]), (OneHotEncoder(), ["kind"]))
    estimator = make_pipeline(columns, linear_model.Ridge())
    np.testing.assert_allclose(js.leave_one_out(wrap(estimator), frame, Y), held_out(estimator, frame, Y))
    fitted = pickle.loads(pickle.dumps(js.fit(wrap(estimator), frame, Y)))
    np.testing.assert_allclose(fitted.predict(frame[:3]), estimator.fit(frame, Y).predict(frame[:3]))


def test_an_estimator_that_takes_no_text_is_told_how_to_encode_it():
    frame = pd.DataFrame({"size": X[:, 0], "kind": LABELS})
    search = GridSearchCV(ExtraTreeRegressor(), {"max_depth": [1]}, cv=2)
    for estimator in (ExtraTreeRegressor(), search):
        for call in (js.fit, js.leave_one_out):
            with pytest.raises(ValueError, match=r"^\w+ got text .*'[abc]'.*OneHotEncoder"):
                call(wrap(estimator), frame, Y)
    with pytest.raises(ValueError, match=r"LinearRegression got text.*OneHotEncoder"):
        js.fit(wrap(linear_model.LinearRegression()), frame.to_numpy().tolist(), Y)


def test_data_as_people_hold_it():
    learner, expected = wrap(linear_model.Ridge()), held_out(linear_model.Ridge(), X[:, :1], Y)
    for form in (
        X[:, 0],
        X[:, 0].tolist(),
        X[:, :1].tolist(),
        pd.Series(X[:, 0]),
        scipy.sparse.coo_array(X[:, :1]),
    ):
        np.testing.assert_allclose(js.leave_one_out(learner, form, Y[:, None]), expected, rtol=1e-6)
    texts = [f"{label}{label} word{k % 3}" for k, label in enumerate(LABELS)]
    reader = make_pipeline(CountVectorizer(), MultinomialNB())
    expected = held_out(reader, np.array(texts), LABELS, "predict_proba")
    np.testing.assert_allclose(js.leave_one_out(wrap(reader), texts, LABELS), expected)


@pytest.mark.parametrize(
    ("estimator", "asked", "output", "method"),
    [
        (linear_model.LogisticRegression(class_weight={"a": 3}), None, "probabilities", "predict_proba"),
        (linear_model.LogisticRegression(), "logits", "logits", "decision_function"),
        (SVC(), None, "margin", "decision_function"),
    ],
)
def test_the_output_follows_what_the_estimator_offers(estimator, asked, output, method):
    learner, expected = wrap(estimator, output=asked), held_out(estimator, X, LABELS, method)
    assert learner.output == output
    np.testing.assert_allclose(js.leave_one_out(learner, X, LABELS), expected)
    reversed_classes = js.leave_one_out(learner, X, LABELS, classes=("b", "a"))
    np.testing.assert_allclose(reversed_classes, expected[:, ::-1] if expected.ndim == 2 else -expected)


class LabelsOnly(KNeighborsClassifier):
    predict_proba = property()

    def predict(self, X):
        return self.classes_[(X[:, 0] > 0).astype(int)]


@pytest.mark.parametrize(
    "estimator",
    [
        FixedThresholdClassifier(GaussianNB(), threshold=0.05),
        FixedThresholdClassifier(SVC(), threshold=-1.0),
        DummyClassifier(strategy="uniform", random_state=0),
        LabelsOnly(),
    ],
)
def test_the_zero_one_loss_is_that_of_the_estimators_own_predict(estimator):
    losses = js.leave_one_out(wrap(estimator), X, LABELS, loss=ZERO_ONE)
    np.testing.assert_array_equal(losses, held_out(estimator, X, LABELS) != LABELS)
    predicted = js.fit(wrap(estimator), X, LABELS).predict(X)
    np.testing.assert_array_equal(predicted, clone(estimator).fit(X, LABELS).predict(X))


def test_other_losses_read_the_scores_as_they_are():
    estimator = FixedThresholdClassifier(GaussianNB(), threshold=0.05)
    expected = (held_out(estimator, X, LABELS, "predict_proba")[:, 1] - (LABELS == "b")) ** 2
    np.testing.assert_allclose(js.leave_one_out(wrap(estimator), X, LABELS, loss=js.losses.Brier()), expected)


def test_a_vanished_class_keeps_its_column_and_its_row_is_named():
    x, y = np.arange(9.0), np.array([0, 0, 0, 0, 2, 2, 2, 2, 1])
    np.testing.assert_array_equal(js.leave_one_out(wrap(KNeighborsClassifier(1)), x, y)[8], [0, 0, 1])
    margins = js.leave_one_out(wrap(SVC()), x, y)[8]
    assert margins[1] < margins[0] < 0 < margins[2]
    s = js.stability(wrap(KNeighborsClassifier(1)), x, y, loss=ZERO_ONE)
    assert s.ok and [(f.name, f.rows) for f in s.findings] == [("class-vanishes", (8,))]
    with pytest.warns(RuntimeWarning, match="A refit raised ValueError"):
        s = js.stability(wrap(SVC()), x, y == 1, loss=ZERO_ONE)
    assert not s.ok and s.findings[0].rows == (8,)


def test_an_unset_random_state_is_fixed_on_a_copy():
    estimator = make_pipeline(StandardScaler(), ExtraTreeRegressor())
    first, again, other = (js.leave_one_out(wrap(estimator, seed=seed), X, Y) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert estimator[-1].random_state is None
    assert wrap(ExtraTreeRegressor(random_state=7)).estimator.random_state == 7
    search = linear_model.RidgeCV(cv=KFold(2, shuffle=True))
    assert wrap(search, seed=3).estimator.cv.random_state == 3 and search.cv.random_state is None


class Fussy(RegressorMixin, BaseEstimator):
    """Complains when all the rows in `needs` are missing."""

    def __init__(self, needs=(), raises=False):
        self.needs, self.raises = needs, raises

    def fit(self, X, y):
        if not np.isin(Y[list(self.needs)], y).any():
            if self.raises:
                raise ArithmeticError("too few")
            warnings.warn("slow", ConvergenceWarning, stacklevel=1)
        self.mean_ = y.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.mark.filterwarnings("ignore:A refit raised ArithmeticError")
@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("rows", [(3,), (2, 5)])
def test_a_bad_refit_is_flagged_with_its_rows(rows, raises):
    s = js.stability(wrap(Fussy(rows, raises)), X, Y, loss=SQUARED)
    assert not s.ok and [(f.name, f.rows) for f in s.findings] == [("not-converged", rows)]


def test_the_fit_to_all_rows_raises_its_own_error_or_is_flagged():
    with pytest.raises(ArithmeticError, match="too few"):
        js.stability(wrap(Fussy(raises=True)), X, Y, loss=SQUARED)
    assert names(js.fit(wrap(Fussy()), X, Y), fails=True) == {"not-converged"}


def test_refusals(monkeypatch):
    learner = wrap(linear_model.Ridge())
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="no jit, vmap or gradients"):
            transform(lambda s: js.leave_one_out(learner, TOY_X, s * TOY_Y).sum())(1.0)
    with pytest.raises(TypeError, match="Pass an instance"):
        js.from_sklearn(SVC)
    with pytest.raises(TypeError, match="fit and predict"):
        js.from_sklearn(StandardScaler())
    with pytest.raises(ValueError, match="offers the outputs"):
        js.from_sklearn(SVC(), output="probabilities")
    with pytest.raises(ValueError, match="decision_function_shape"):
        js.fit(wrap(SVC(decision_function_shape="ovo")), *classification(N, 2, classes=3))
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r"pip install .jaxstab\[sklearn\]"):
        js.from_sklearn(SVC())


def test_a_bad_pair_leaves_the_estimate_in_sight_and_names_the_way_out():
    result = js.assess(wrap(Fussy((2, 5))), pd.DataFrame(X, list("abcdefghi")), Y, loss=SQUARED)
    printed = " ".join(str(result).split())
    assert not result.ok and f"estimate {np.mean((held_out(DummyRegressor(), X, Y) - Y) ** 2):.4g}" in printed
    assert all(words in printed for words in ("risk of Fussy", "rows 'c', 'f'", "accept_unconverged=True"))
    assert "leave-one-out estimate" not in str(js.assess(wrap(Fussy((3,))), X, Y, loss=SQUARED))


def test_an_estimator_takes_one_thread_in_a_worker_and_its_own_outside():
    class Threads(RegressorMixin, BaseEstimator):
        def __init__(self, n_jobs=4):
            self.n_jobs = n_jobs

        def fit(self, X, y):
            self.threads_ = self.n_jobs
            return self

        def predict(self, X):
            return np.full(len(X), self.threads_)

    for workers, threads in ((2, 1), (1, 4)):
        found = js.leave_one_out(js.from_sklearn(Threads(), n_jobs=workers), np.arange(4.0), np.arange(4.0))
        assert found.tolist() == [threads] * 4
