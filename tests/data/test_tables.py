"""Frames with gaps, text and categories, in pipelines that take them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import refit_table
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxstab as js
from jaxstab._data.problem import prepare

# "amber" is the first label, and only row 0 has it. Only row 1 has a note, and only row 2 a dose.
COLUMNS = {
    "colour": ["amber", "red", None, "blue", "red", "blue", "green", None, "green"],
    "age": [31.0, None, 45.0, 52.0, 28.0, None, 39.0, 61.0, 47.0],
    "site": ["b", "a", "a", None, "b", "a", "b", "b", "a"],
    "dose": [None, None, 2.5, None, None, None, None, None, None],
    "note": [None, "x", None, None, None, None, None, None, None],
}
FRAME = pd.DataFrame(COLUMNS).astype({"site": "category"})
Y = np.random.default_rng(0).normal(size=9)
LOSS = js.losses.Absolute(clip=10)
pytestmark = pytest.mark.filterwarnings("ignore:Skipping features", "ignore:Found unknown categories")


class Nearby(js.Learner):
    """Any column that a row to predict on has, and the fit's rows lack, changes its prediction."""

    width: float = 4.0

    symmetric = True

    def fit(self, X, y):
        return X, y

    def predict(self, model, x):
        return jnp.exp(-jnp.sum((model[0] - x[None]) ** 2, axis=1) / self.width) @ model[1]


PIPELINE = js.Pipeline(js.Impute(), js.Standardize(), js.OneHot(drop_first=True), Nearby())


def peer():
    table = FRAME.astype(object).to_numpy()

    def predict(rows, y, at):
        encode = [SimpleImputer(strategy="most_frequent")]
        encode.append(OneHotEncoder(drop="first", handle_unknown="ignore", sparse_output=False))
        steps = make_column_transformer(
            (make_pipeline(SimpleImputer(), StandardScaler()), [1, 3]),
            (make_pipeline(*encode), [0, 2, 4]),
        )
        kept, new = steps.fit_transform(table[rows]), steps.transform(table[at])
        return np.exp(-((new[:, None] - kept[None]) ** 2).sum(axis=2) / 4) @ y

    return predict


@pytest.fixture(scope="module")
def table():
    return js.leave_two_out(PIPELINE, FRAME, Y)


def test_every_refit_matches_scikit_learns_so_nothing_leaks(table):
    np.testing.assert_allclose(table, refit_table(peer(), np.arange(9), Y), atol=1e-12)


def test_polars_and_lists_give_the_same(table):
    polars = pl.DataFrame(COLUMNS).with_columns(pl.col("site").cast(pl.Categorical))
    for X in (polars, FRAME.convert_dtypes(), list(map(list, zip(*COLUMNS.values(), strict=True)))):
        np.testing.assert_array_equal(js.leave_two_out(PIPELINE, X, Y), table)


def test_a_gap_that_is_not_filled_is_a_label():
    pipeline = js.Pipeline(js.OneHot(), js.Impute(), Nearby())
    X, Z = FRAME[["colour", "note"]], np.zeros(9)
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    for j in range(9):
        kept = encoder.fit_transform(X.drop(index=j).astype(object))
        Z[j] = np.exp(-((kept - encoder.transform(X.iloc[[j]].astype(object))) ** 2).sum(1) / 4) @ np.delete(
            Y, j
        )
    np.testing.assert_allclose(js.leave_one_out(pipeline, X, Y), Z, atol=1e-12)


def test_a_fit_reads_new_rows_as_it_read_its_own_and_pickles(table):
    fitted = pickle.loads(pickle.dumps(js.fit(PIPELINE, FRAME.iloc[1:], Y[1:])))
    np.testing.assert_allclose(fitted.predict(FRAME.iloc[:1]), table[0, 0], atol=1e-12)
    empty = pd.DataFrame({name: [np.nan] for name in COLUMNS})
    typical = [["blue", FRAME.age[1:].mean(), "a", 2.5, "x"]]
    np.testing.assert_allclose(fitted.predict(empty), fitted.predict(typical), atol=1e-12)
    for X, message in [
        (FRAME.assign(age="old"), "Column 'age' of X holds text.*numbers in the fit"),
        (FRAME.assign(site=1), "Column 'site' of X holds labels such as 1, but held labels such as 'a'"),
        (typical[0], "X had 5 columns in the fit, but has 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.predict(X)


def test_numbers_are_categories_when_named_also_under_jit(x64):
    X = np.column_stack([Y**2, np.arange(9) % 3 + 5])
    expected = js.leave_one_out(Nearby(), np.column_stack([X[:, 0], np.eye(3)[np.arange(9) % 3]]), Y)
    named = js.Pipeline(js.OneHot(columns="ward"), Nearby())
    np.testing.assert_allclose(js.leave_one_out(named, pd.DataFrame(X, columns=["x", "ward"]), Y), expected)
    listed = js.Pipeline(js.OneHot(columns={1: [5, 6, 7]}), Nearby())
    np.testing.assert_allclose(jax.jit(lambda X: js.leave_one_out(listed, X, Y))(X), expected)
    with pytest.raises(ValueError, match=r"Column 1 of X holds 8\.0 in row 2, which OneHot's columns="):
        js.fit(listed, X + 1, Y)
    with pytest.raises(ValueError, match="Column 1 of X is traced"):
        jax.jit(lambda X: js.leave_one_out(js.Pipeline(js.OneHot(columns=[1]), Nearby()), X, Y))(X)


@pytest.mark.parametrize(
    ("steps", "X", "message"),
    [
        ((), FRAME, r"Column 'colour' of X holds text.*js\.OneHot\(\)"),
        ((js.Impute(),), FRAME, r"Column 'colour' of X holds text.*js\.OneHot\(\)"),
        (
            (js.Impute(), js.PCA(), js.OneHot()),
            FRAME,
            r"js\.OneHot\(\) in a js\.Pipeline, after no steps but",
        ),
        ((js.OneHot(),), FRAME, r"Column 'age' of X holds NaN.* rows 1, 5.*js\.Impute\(\) first"),
        ((js.Standardize(), js.Impute()), FRAME[["age"]], r"js\.Impute\(\) first"),
        (PIPELINE.transforms, FRAME.replace(2.5, np.inf), r"Column 'dose' of X holds infinity.* row 2\."),
        (PIPELINE.transforms, FRAME.assign(day=pd.Timestamp(0)), "Column 'day' of X holds datetime64"),
        ((js.OneHot(columns=["ward"]),), FRAME, "X has no column 'ward'"),
    ],
)
def test_a_refusal_names_the_column_and_the_step(steps, X, message):
    with pytest.raises(ValueError, match=message):
        js.assess(js.Pipeline(*steps, Nearby()), X, Y, loss=LOSS)


def test_a_column_that_identifies_the_rows_is_advised_against():
    def advice(X):
        return [found.message for found in prepare(PIPELINE, X, np.arange(12)).flags.findings()]

    X = pd.DataFrame({"site": list("abc" * 4), "name": [f"P{k}" for k in range(12)]})
    (message,) = advice(X)
    assert message.startswith("Column 'name' of X gives most rows a label") and not advice(X[["site"]])


def test_a_column_that_has_lost_its_digits_is_named():
    with pytest.raises(js.ResultError, match=r"lost the digits .* X, column 'age'"):
        js.fit(PIPELINE, FRAME.iloc[1:].assign(age=FRAME.age + 1e16), Y[1:]).check()


@pytest.mark.slow
def test_the_fast_selection_takes_categories_too():
    wide = pd.concat(
        [FRAME, pd.DataFrame(np.random.default_rng(1).normal(size=(9, 6))).add_prefix("g")], axis=1
    )
    pipeline = js.Pipeline(js.Impute(), js.OneHot(), js.SelectBest(3), Nearby())
    y = Y + 3 * (FRAME.site == "a")
    assert js.check_learner(pipeline, wide, y, checks="fast_path")["fast_path"] == "passed"


@pytest.mark.slow
def test_every_workflow_takes_the_frame(table):
    estimate, options = np.abs(table.diagonal() - Y).mean(), {"loss": LOSS}
    js.check_learner(PIPELINE, FRAME, Y).check()
    assert np.isclose(js.assess(PIPELINE, FRAME, Y, **options).estimate, estimate)
    assert js.assess(PIPELINE, FRAME, Y, groups=np.arange(9) // 2, **options).ok
    both = js.compare(PIPELINE, PIPELINE, FRAME, Y, columns=(None, ["site"]), **options)
    assert both.ok and np.isclose(both.estimates[0], estimate)
    chosen = js.select(PIPELINE, FRAME, Y, grid={"learner.width": [4, 9]}, **options)
    assert np.isclose(chosen.estimates[0], estimate)
    assert js.tune(PIPELINE, FRAME, Y, **options).estimate <= estimate
    assert js.diagnose(PIPELINE, FRAME, Y, **options).ok
    assert js.simulate(PIPELINE, (FRAME, Y), n=6, repeats=8, key=0, **options).ok
    new = FRAME.iloc[:1].assign(colour="pink")
    assert js.predict_interval(PIPELINE, FRAME, Y, new, delta=0.3).ok
    assert js.value_rows(PIPELINE, FRAME, Y, new, Y[:1], **options).ok
    certified = js.certify(PIPELINE, FRAME, Y, key=0, **options).model
    for fitted in (js.fit(js.Tuned(PIPELINE), FRAME, Y), certified):
        assert fitted.predict(new) == fitted.predict(new.assign(colour="grey")) != 0
