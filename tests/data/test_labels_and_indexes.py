"""Labels and indexes: how they are read, and how messages and results hand them back."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
from reference import TOY_X, TOY_Y, names
from sklearn import metrics

import jaxstab as js
from jaxstab._data.checks import duplicate_flags

SQUARED, LETTERS = js.losses.Squared(), list("vwxyz")
# Without a penalty, the fit without the last row cannot predict on it.
LONE = np.array([0.0, 0, 0, 0, 1])
DAYS = pd.date_range("2020-01-01", periods=5, unit="ns")


@pytest.mark.parametrize(
    ("index", "named"),
    [
        (None, "row 4"),
        (LETTERS, "row 'z'"),
        (range(10, 5, -1), "row 6"),
        (DAYS, "row 2020-01-05"),
        (list("aabbb"), "row 'b' (position 4)"),
        (pd.MultiIndex.from_arrays([LETTERS, range(5)]), "row ('z', 4)"),
    ],
)
def test_a_failure_names_the_row_by_its_label(index, named):
    result = js.assess(js.Ridge(0.0), pd.Series(LONE, index), TOY_Y, loss=SQUARED)
    s = result.stability
    for part in (result, result.interval, s, result.intervals["basic"], js.bounds.EfronStein()(s, delta=0.1)):
        assert f"without {named} does" in part.findings[0].message and part.findings[0].rows == (4,)


def test_every_workflow_names_labels():
    learner, X = js.Ridge(0.0), pd.DataFrame({"x": LONE}, LETTERS)
    results = [
        run(learner, X, TOY_Y, loss=SQUARED) for run in (js.stability, js.diagnose, js.stability_curves)
    ]
    results += [
        js.compare(learner, js.Ridge(), X, TOY_Y, loss=SQUARED),
        js.select([learner], X, TOY_Y, loss=SQUARED),
    ]
    for result in results:
        with pytest.raises(js.ResultError, match="row 'z'"):
            result.check()
    with pytest.warns(RuntimeWarning, match="row 'z'"):
        js.leave_one_out(learner, X, TOY_Y)


def test_groups_are_named_by_their_labels_and_dates_stay_dates():
    for groups, named in ((LETTERS[::-1], "group 'v'"), (DAYS.to_numpy(), "group 2020-01-05")):
        result = js.assess(js.Ridge(0.0), LONE, TOY_Y, loss=SQUARED, groups=groups)
        assert named in str(result) and named in str(result.interval)
    found = js.diagnose(js.Ridge(), TOY_X, TOY_Y, loss=SQUARED, groups=DAYS.to_numpy())
    assert found.rows.to_pandas().index.equals(DAYS[found.rows["position"]])
    assert found.pairs["scored"].dtype.kind == "M" and js.from_dict(found.to_dict()) == found


def test_dates_as_classes_come_back_as_dates():
    y = DAYS.to_numpy()[[0, 0, 0, 1, 1]]
    for classes in (None, y[[4, 0]], list(DAYS[:2])):
        predicted = js.fit(js.RidgeClassifier(), TOY_X, y, classes=classes).predict(TOY_X)
        assert predicted.dtype.kind == "M" and np.array_equal(predicted, y)


@pytest.mark.parametrize(
    ("learner", "x", "y", "options"),
    [
        (js.Ridge(), [0, 1, np.nan, 3, 4], TOY_Y, {}),
        (js.Poisson(), TOY_X, [1, 1, -1, 1, 1], {}),
        (js.RidgeClassifier(), TOY_X, ["a", "b", np.nan, "a", "b"], {}),
        (js.RidgeClassifier(), TOY_X, list("abcab"), {"classes": ("a", "b")}),
        (js.Ridge(), TOY_X, TOY_Y, {"groups": ("a", "b", math.nan, "c", "d")}),
    ],
)
def test_an_error_names_the_row(learner, x, y, options):
    for X, named in ((x, r"in row 2\b.* count from 0"), (pd.Series(x, LETTERS), "in row 'x'")):
        with pytest.raises(ValueError, match=named):
            js.leave_one_out(learner, X, y, **options)


def test_the_word_nan_is_a_label_like_any_other():
    assert js.fit(js.RidgeClassifier(), TOY_X, ["a", "a", "a", "nan", "nan"]).predict(TOY_X)[4] == "nan"


def test_arrow_arrays_are_read_like_lists():
    arrow, text = pytest.importorskip("pyarrow"), list("ababb")
    expected = js.leave_one_out(js.RidgeClassifier(), TOY_X, text)
    forms = [
        arrow.array(text),
        arrow.array(text).dictionary_encode(),
        arrow.chunked_array([text[:2], text[2:]]),
    ]
    forms += [arrow.array([t == "b" for t in text]), pd.Series(text, dtype=pd.ArrowDtype(arrow.string()))]
    for y in forms:
        np.testing.assert_array_equal(
            js.leave_one_out(js.RidgeClassifier(), arrow.table({"x": TOY_X}), y), expected
        )
    with pytest.raises(ValueError, match="no usable label in row 1"):
        js.leave_one_out(js.RidgeClassifier(), TOY_X, arrow.array(["a", None, "b", "a", "b"]))


def test_tables_that_lost_different_rows_are_refused_and_the_remedy_works():
    x = np.array([0, np.nan, 1, 4, 2, 7, 3])
    frame = pd.DataFrame({"x": x, "y": np.where(x == 7, np.nan, 3 * np.nan_to_num(x))})
    X, y = frame[["x"]].dropna(), frame["y"].dropna()
    for call in (js.fit, js.leave_one_out, functools.partial(js.certify, loss=js.losses.Absolute(clip=9))):
        with pytest.raises(ValueError, match=r"X\.loc\[rows\] and y\.loc\[rows\].*y\.to_numpy\(\)"):
            call(js.Ridge(0.0), X, y)
    for name, other in {"groups": y, "weights": y, "offset": y}.items():
        with pytest.raises(ValueError, match=f"X and {name} have different indexes"):
            js.fit(js.Poisson(), X, y.to_numpy(), **{name: other})
    rows = X.index.intersection(y.index)
    np.testing.assert_allclose(
        js.fit(js.Ridge(0.0), X.loc[rows], y.loc[rows]).predict(TOY_X), 3 * TOY_X, atol=1e-9
    )


def test_a_fresh_index_beside_names_and_a_nullable_index_line_up():
    for index in (LETTERS, pd.Index(range(5), dtype="Int64")):
        assert not js.fit(js.Ridge(), pd.Series(TOY_X, index), pd.Series(TOY_Y)).findings


def test_a_shuffled_series_in_a_dict_is_refused():
    class Sum(js.Learner):
        def fit(self, X, y):
            return ()

        def predict(self, model, x):
            return x["a"] + x["b"]

    column = pd.Series(TOY_X)
    with pytest.raises(ValueError, match=r"X\['a'\] and X\['b'\] have different indexes"):
        js.fit(Sum(), {"a": column, "b": column[::-1]}, TOY_Y)


def test_no_columns_leave_the_intercept():
    for X in (np.empty((5, 0)), pd.DataFrame(index=range(5))):
        assert js.assess(js.Ridge(), X, TOY_Y, loss=SQUARED).estimate == pytest.approx(3.125)
        np.testing.assert_allclose(js.fit(js.Ridge(), X, TOY_Y).predict(X), 3)
    both = js.compare(js.Ridge(), js.Ridge(), TOY_X, TOY_Y, loss=SQUARED, columns=([], None))
    assert both.estimates[0] == pytest.approx(3.125)
    assert "duplicates" not in names(js.stability(js.Ridge(), X, [1.5, 1.5, 2, 3, 4], loss=SQUARED))


def bits(rng, *shape):
    return rng.integers(2, size=shape)


INDEPENDENT = {
    "three binary columns": lambda rng: (bits(rng, 50, 3), bits(rng, 50)),
    "y follows from them": lambda rng: (X := bits(rng, 50, 3), X.sum(axis=1)),
    "twelve binary columns": lambda rng: (bits(rng, 100, 12), bits(rng, 100)),
    "one-hot": lambda rng: (np.eye(20)[rng.integers(20, size=50)], bits(rng, 50)),
    "correlated ratings": lambda rng: (
        np.round(rng.normal(size=(200, 1)) + rng.normal(size=(200, 5))),
        bits(rng, 200),
    ),
    "rounded": lambda rng: (
        x := rng.normal(size=(300, 1)).round(1),
        (x + rng.normal(size=(300, 1))).round(1),
    ),
}
COPIED = {
    "one row of many": lambda rng: (rng.normal(size=(200, 3)), bits(rng, 200), [*range(200), 7]),
    "one column": lambda rng: (rng.normal(size=(25, 1)), bits(rng, 25), np.arange(50) // 2),
    "wide and binary": lambda rng: (bits(rng, 50, 40), bits(rng, 50), [*range(50), 7]),
    "few subjects": lambda rng: (rng.normal(size=(10, 2)), bits(rng, 10), np.arange(100) // 10),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_rows_that_coincide_by_chance_are_no_duplicates(kind):
    samples = (INDEPENDENT[kind](np.random.default_rng(seed)) for seed in range(200))
    assert np.mean([bool(duplicate_flags(X, y).findings()) for X, y in samples]) <= 0.05


@pytest.mark.parametrize("kind", COPIED)
def test_copies_are_duplicates(kind):
    for X, y, rows in (COPIED[kind](np.random.default_rng(seed)) for seed in range(200)):
        assert len(duplicate_flags(X[rows], y[rows]).findings()[0].rows) == len(rows) - len(X)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, y: np.abs(p - y), "jnp.abs for np.abs"),
        (lambda p, y: max(p - y, 0), "jnp.maximum for max"),
        (lambda p, y: math.fabs(p - y), "cannot call NumPy or math"),
        (metrics.brier_score_loss, r"Use js.losses.Brier\(\)"),
        ("neg_mean_squared_error", r"Use js.losses.Squared\(\)"),
        (metrics.mean_pinball_loss, "write one row's term"),
        (metrics.roc_auc_score, "no such mean"),
    ],
)
def test_a_loss_from_outside_jax_is_told_its_equivalent(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.assess(js.Ridge(), TOY_X, TOY_Y, loss=loss)


def test_a_comparison_names_the_learner_that_failed():
    printed = str(js.compare(js.Ridge(0.0), js.Ridge(), LONE, TOY_Y, loss=SQUARED))
    assert "Ridge (first) failed" in printed and "(second) failed" not in printed
