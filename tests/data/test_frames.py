"""pandas, polars and Arrow are read alike, from the files that people save."""

import datetime
import pathlib
import pickle

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from reference import TOY_X, TOY_Y
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxstab as js
from jaxstab._data.arrays import choose_columns
from jaxstab._data.problem import prepare

FILES = pathlib.Path(__file__).parent / "files"
FEATURES = ["age", "income", "bmi", "region", "smoker"]
PIPELINE = js.Pipeline(js.Impute(), js.OneHot(), js.Ridge())
SQUARED = js.losses.Squared()
READERS = {"pandas": pd.read_csv, "polars": pl.read_csv, "arrow": pyarrow.csv.read_csv}
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
each_library = pytest.mark.parametrize("library", READERS)


def load(library, name, columns=FEATURES, **options):
    frame = nw.from_native(READERS[library](FILES / f"{name}.csv", **options))
    return frame.select(columns).to_native(), frame["cost"].to_native()


def read(X, learner=PIPELINE):
    return prepare(learner, X, np.arange(len(X))).X


@pytest.fixture(scope="module")
def by_hand():
    """The predictions of ridge on visits.csv, with the table filled and encoded by pandas."""
    X, y = load("pandas", "visits")
    X = pd.get_dummies(X.fillna({"age": X.age.mean(), "region": "north"})).to_numpy(float)
    X = X - X.mean(axis=0)
    return X @ np.linalg.solve(X.T @ X + np.eye(7), X.T @ y) + y.mean()


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        *((library, "visits", {}) for library in READERS),
        ("pandas", "visits", {"dtype_backend": "pyarrow"}),
        ("pandas", "visits", {"dtype_backend": "numpy_nullable"}),
        ("pandas", "quote-all", {}),
        ("arrow", "quote-all", {}),
        ("pandas", "title-rows", {"skiprows": 2}),
        ("polars", "title-rows", {"skip_rows": 2}),
        ("pandas", "thousands-commas", {"thousands": ","}),
        ("pandas", "decimal-comma", {"sep": ";", "decimal": ","}),
        ("polars", "decimal-comma", {"separator": ";", "decimal_comma": True}),
    ],
)
def test_a_file_gives_the_same_fit_however_it_is_loaded(library, name, options, by_hand):
    X, y = load(library, name, **options)
    np.testing.assert_allclose(js.fit(PIPELINE, X, y).predict(X), by_hand, rtol=1e-9)


@pytest.mark.parametrize(
    ("library", "name", "options", "message"),
    [
        ("polars", "na-value", {}, "'bmi' of X holds text, such as 'n/a' in row 0.*marks for gaps"),
        ("pandas", "decimal-comma", {"sep": ";"}, "'bmi' of X holds text, such as '19,02' in row 0"),
        ("polars", "decimal-comma", {"separator": ";"}, "'bmi' of X holds text, such as '19,02' in row 0"),
        *((library, "thousands-commas", {}, "'income'.*'2,938' in row 0") for library in READERS),
        *((library, "value-case", {}, "'NORTH' in row 1, which looks like 'north'") for library in READERS),
    ],
)
def test_a_misread_file_is_refused_with_the_value_and_its_row(library, name, options, message):
    with pytest.raises(ValueError, match=message):
        js.fit(PIPELINE, *load(library, name, **options))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_dates_left_as_text_and_a_title_above_the_header_are_named(library):
    with pytest.raises(ValueError, match=r"'visit'.*'2024-01-03' in row 0.*reads as dates"):
        js.fit(PIPELINE, *load(library, "visits", ["age", "visit"]))
    for learner in (js.Ridge(), PIPELINE):
        with pytest.raises(ValueError, match=r"'age' in row 1.*skip the title above it"):
            read(READERS[library](FILES / "title-rows.csv"), learner)


@each_library
def test_numbers_held_as_text_are_categories_only_on_request(library):
    X = FRAMES[library]({"age": ["31", "45", "?", "31", "52"]})
    with pytest.raises(ValueError, match=r"'age' of X holds text, such as '\?' in row 2.*categorical type"):
        read(X)
    categorical = nw.from_native(X).with_columns(nw.col("age").cast(nw.Categorical)).to_native()
    for table in (read(categorical), read(X, js.Pipeline(js.OneHot(columns="age"), js.Ridge()))):
        assert table.codes.ravel().tolist() == [0, 1, 3, 0, 2]


def test_labels_with_digits_are_still_labels():
    for labels in (
        ["1st", "2nd", "3rd"],
        ["20-29", "30-39", "40+"],
        ["A1", "A2", "B1"],
        ["none", "few", "9"],
    ):
        assert read(labels).counts == (3,)


def test_a_target_of_numbers_held_as_text_is_no_list_of_classes():
    for y in (["1,5", "2,5", "3,1", "1,5", "4"], ["0", "1", "?", "0", "1"]):
        with pytest.raises(ValueError, match=r"y holds text.*reads as numbers.*classes="):
            js.fit(js.Baseline(), TOY_X, y)
    assert prepare(js.Logistic(), TOY_X, list("01201")).learner.classes == ("0", "1", "2")


def test_classes_and_groups_in_two_spellings_are_refused_unless_stated():
    y = ["yes", "no", "yes", "Yes", "yes "]
    with pytest.raises(ValueError, match=r"y holds 'Yes' in row 3, which looks like 'yes'.*classes="):
        js.fit(js.Logistic(), TOY_X, y)
    for labels, classes in (
        (pd.Categorical(y), None),
        (pl.Series(y, dtype=pl.Categorical), None),
        (y, y[1:]),
    ):
        assert len(prepare(js.Logistic(), TOY_X, labels, classes=classes).learner.classes) == 4
    groups = ["a", "a ", "b", "c", "c"]
    with pytest.raises(ValueError, match="groups holds 'a ' in row 1, which looks like 'a'"):
        js.assess(js.Ridge(), TOY_X, TOY_Y, loss=SQUARED, groups=groups)
    assert prepare(js.Ridge(), TOY_X, TOY_Y, groups=pd.Categorical(groups)).units == 4


def test_an_empty_cell_is_no_class():
    with pytest.raises(ValueError, match="y has no usable label in row 2"):
        js.fit(js.Logistic(), TOY_X, pa.array(["a", "b", "", "a", "b"]))


ENCODED = js.Pipeline(js.OneHot(drop_first=True), js.Ridge(0.0))


@each_library
def test_new_rows_whose_labels_are_written_another_way_are_refused(library):
    frame = FRAMES[library]
    X, y = frame({"side": ["east", "west"] * 3}), [1, 5] * 3
    fitted = js.fit(ENCODED, X, y)
    for labels, message in [
        (["East", "West"], "'East' in row 0, which looks like 'east'"),
        (["west", "east "], "'east ' in row 1, which looks like 'east'"),
        (["E", "W"], "such as 'E', but held labels such as 'east' in the fit, and none of these"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.predict(frame({"side": labels}))
        with pytest.raises(ValueError, match=f"In X_new.*{message}"):
            js.predict_interval(ENCODED, X, y, frame({"side": labels}), proved=True)
    np.testing.assert_allclose(fitted.predict(frame({"side": ["west", "north"]})), [5, 1])


def test_labels_match_across_precisions_and_units_of_time():
    days = pd.to_datetime(["2024-01-01", "2024-02-01"] * 3)
    floats = [np.array([0.1, 0.3] * 3, dtype) for dtype in ("f4", "f8")]
    dates = [
        days.as_unit("us"),
        days.as_unit("ns"),
        [datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)] * 3,
    ]
    learner = js.Pipeline(js.OneHot(drop_first=True, columns="c"), js.Ridge(0.0))
    for forms in (floats, dates):
        for old in forms:
            fitted = js.fit(learner, pd.DataFrame({"c": old}), [1.0, 5] * 3, dtype=np.float64)
            for new in forms:
                np.testing.assert_allclose(fitted.predict(pd.DataFrame({"c": new})), [1, 5] * 3)


COLUMNS = {"a": TOY_X, "b": TOY_X**2}
SHUFFLED = {"id": list("vwxyz"), "b": TOY_X**2, "a": TOY_X}
PLANE = 100 * TOY_X + TOY_X**2


@each_library
@pytest.mark.parametrize("learner", [js.Ridge(0.0), js.from_sklearn(LinearRegression())])
def test_columns_are_taken_by_name(library, learner):
    frame = FRAMES[library]
    fitted = pickle.loads(pickle.dumps(js.fit(learner, frame(COLUMNS), PLANE)))
    for other in FRAMES.values():
        np.testing.assert_allclose(fitted.predict(other(SHUFFLED)), PLANE, atol=1e-9)
    with pytest.raises(ValueError, match=r"X lacks the columns \['b'\]"):
        fitted.predict(frame({"a": TOY_X, "B": TOY_X}))


@each_library
def test_validation_rows_are_taken_by_name(library):
    def values(X_valid, y_valid):
        return js.value_rows(js.Ridge(), X, y, X_valid, y_valid, loss=SQUARED).values

    frame = FRAMES[library]
    X, y = frame(COLUMNS), frame({"u": TOY_Y, "v": PLANE})
    np.testing.assert_array_equal(values(frame(SHUFFLED), frame({"v": PLANE, "u": TOY_Y})), values(X, y))
    with pytest.raises(ValueError, match=r"y_valid lacks the columns \['u'\]"):
        values(X, frame({"v": PLANE, "w": TOY_Y}))


def test_a_parquet_dictionary_keeps_its_gaps(tmp_path):
    labels = ["b", None, "a", "c", None, "a"]
    pyarrow.parquet.write_table(
        pa.table({"c": pa.array(labels).dictionary_encode()}), tmp_path / "t.parquet", row_group_size=3
    )
    for reader in (pyarrow.parquet.read_table, pd.read_parquet, pl.read_parquet):
        table = read(reader(tmp_path / "t.parquet"))
        assert table.layout.labels == (("a", "b", "c"),) and table.codes.ravel().tolist() == [
            1,
            3,
            0,
            2,
            3,
            0,
        ]


def test_integer_categories_stay_apart():
    labels = [2**53, 2**53 + 1, None, 2**53]
    nullable = pd.DataFrame({"c": pd.array(labels, "Int64")})
    named = js.Pipeline(js.OneHot(columns="c"), js.Ridge())
    for table in (
        read(pa.table({"c": pa.array(labels).dictionary_encode()})),
        read(nullable.astype("category")),
        read(pa.table({"c": pa.array(labels).dictionary_encode()}).to_pandas(types_mapper=pd.ArrowDtype)),
        read(nullable, named),
        read(pl.DataFrame({"c": labels}), named),
    ):
        assert table.codes.ravel().tolist() == [0, 1, 2, 0]


def test_a_stated_order_is_the_order_of_the_classes():
    labels, order = ["low", "low", "low", "high", "high"], ["low", "mid", "high"]
    ordered = pd.Categorical(labels, order, ordered=True)
    in_arrow = pa.array(ordered)
    for y in (
        ordered,
        pl.Series(labels, dtype=pl.Enum(order)),
        in_arrow,
        pd.Series(in_arrow, dtype=pd.ArrowDtype(in_arrow.type)),
    ):
        for learner in (js.Logistic(), js.from_sklearn(LogisticRegression())):
            fitted = js.fit(learner, TOY_X, y)
            assert fitted.learner.classes == ("low", "high")
            assert fitted.predict_proba(TOY_X)[4, 1] > 0.5 and fitted.predict(TOY_X)[4] == "high"
    for y in (pd.Categorical(labels, order), pl.Series(labels, dtype=pl.Categorical)):
        assert prepare(js.Logistic(), TOY_X, y).learner.classes == ("high", "low")


def test_the_last_of_a_stated_order_is_the_positive_class():
    y = pd.Categorical(["low", "low", "high", "low", "low", "high", "low"], ["low", "high"], ordered=True)
    report = js.evaluate(js.RidgeClassifier(1e3), np.arange(7), y, metrics=["sensitivity", "specificity"])
    assert (report["sensitivity"].estimate, report["specificity"].estimate) == (0, 1)


def test_the_bridge_probes_a_host_learner_with_frames_of_its_own_kind():
    rows = np.random.default_rng(0).uniform(-1, 1, size=(2, 40))
    options = {"loss": js.losses.Absolute(clip=1), "premises": js.bounds.Premises(x_range=(-1, 1)), "key": 0}
    learner, y = js.from_sklearn(LinearRegression()), np.sin(rows[0])
    tables = [
        rows.T,
        pd.DataFrame(rows.T),
        *(frame({"a": rows[0], "b": rows[1]}) for frame in FRAMES.values()),
    ]
    uppers = [js.certify(learner, X, y, method="bridge", **options).upper for X in tables]
    np.testing.assert_allclose(uppers, uppers[0], rtol=1e-9)
    assert uppers[0] < 1


def test_a_name_for_a_column_and_a_series_for_a_row_are_told_what_to_write():
    frame = pd.DataFrame({**COLUMNS, "mpg": PLANE})
    with pytest.raises(ValueError, match=r"y=frame\['mpg'\].*frame\.drop\(columns='mpg'\)"):
        js.fit(js.Ridge(), frame, "mpg")
    for name in ("groups", "weights"):
        with pytest.raises(ValueError, match=rf"{name}=frame\['a'\]"):
            js.fit(js.Ridge(), frame, PLANE, **{name: "a"})
    fitted = js.fit(js.Ridge(0.0), frame.drop(columns="mpg"), frame["mpg"])
    with pytest.raises(ValueError, match=r"frame\.iloc\[\[0\]\]"):
        fitted.predict(frame.iloc[0])
    np.testing.assert_allclose(fitted.predict(frame.iloc[[0]]), PLANE[:1], atol=1e-9)


@each_library
def test_frequency_weights_and_chosen_columns_keep_a_frames_types(library):
    X, y = load(library, "visits")
    copies = prepare(PIPELINE, X, y, weights=js.Weights([2] * 14, "frequency")).X
    np.testing.assert_array_equal(copies.codes[::2], read(X).codes)
    chosen = read(choose_columns(X, ["region", "bmi"]))
    np.testing.assert_array_equal(chosen.codes, read(X).codes)
    assert chosen.numbers.shape == (14, 1) and chosen.numbers[0, 0] == 19.02
