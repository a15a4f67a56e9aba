"""Data as people hold it, and data that cannot be used, at every entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import TOY_X, TOY_Y, names

import jaxstab as js

pytestmark = pytest.mark.usefixtures("either_x64")
SQUARED = js.losses.Squared()
ENTRY_POINTS = {
    "assess": lambda X, y, **k: js.assess(js.Ridge(), X, y, loss=SQUARED, **k).upper,
    "stability": lambda X, y: js.stability(js.Ridge(), X, y, loss=SQUARED).betas,
    "leave_one_out": lambda X, y: js.leave_one_out(js.Ridge(), X, y),
    "leave_two_out": lambda X, y: js.leave_two_out(js.Ridge(), X, y),
    "compare": lambda X, y, **k: js.compare(js.Ridge(), js.Ridge(9), X, y, loss=SQUARED, **k).upper,
    "select": lambda X, y, **k: js.select([js.Ridge(), js.Ridge(9)], X, y, loss=SQUARED, **k).uppers,
    "tune": lambda X, y, **k: js.tune(js.Ridge(), X, y, loss=SQUARED, steps=3, **k).values,
    "diagnose": lambda X, y: js.diagnose(js.Ridge(), X, y, loss=SQUARED).rows["influence"],
    "stability_curves": lambda X, y: js.stability_curves(js.Ridge(), X, y, loss=SQUARED).cv.beta(0.5),
    "fit": lambda X, y: js.fit(js.Ridge(), X, y).predict(X),
}
WHOLE_X, WHOLE_Y = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]
FORMS = [
    (WHOLE_X, WHOLE_Y),
    ([[x] for x in WHOLE_X], tuple(WHOLE_Y)),
    (range(5), np.array(WHOLE_Y, np.uint8)[:, None]),
    (jnp.arange(5), np.array(WHOLE_Y, object)),
    (pd.DataFrame({"x": WHOLE_X}, index=list("edcba")), pd.Series(WHOLE_Y, index=list("edcba"))),
    (pd.DataFrame({"x": pd.array(WHOLE_X, "Int64")}), pd.DataFrame({"y": pd.array(WHOLE_Y, "Float64")})),
    (pd.Series(WHOLE_X, dtype="category"), pd.Series(WHOLE_Y, dtype="category")),
    (pl.DataFrame({"x": WHOLE_X}), pl.Series(WHOLE_Y)),
    (pl.Series(WHOLE_X).cast(pl.Decimal(5, 1)), pl.DataFrame({"y": WHOLE_Y})),
]
UNUSABLE = [
    (np.c_[TOY_X, [0, 0, np.nan, 0, 0]], TOY_Y, "Column 1 of X holds NaN.*row 2"),
    (TOY_X, [1, 2, 3, np.inf, 5], "y holds infinity.*row 3"),
    (pd.DataFrame({"age": pd.array([1, None, 3, 4, 5], "Int64")}), TOY_Y, "'age'.*missing.*row 1"),
    (pl.DataFrame({"age": [1, 2, 3, 4, None]}), TOY_Y, "'age'.*missing.*row 4"),
    (pl.DataFrame({"smokes": [True, None, False, True, True]}), TOY_Y, "'smokes'.*missing.*row 1"),
    (pd.DataFrame({"x": TOY_X, "site": list("abcde")}), TOY_Y, "'site' of X holds text"),
    (pd.DataFrame({"site": pd.Categorical(list("abcab"))}), TOY_Y, "'site' of X holds text"),
    (pl.DataFrame({"site": pl.Series(list("abcab"), dtype=pl.Categorical)}), TOY_Y, "'site' of X holds text"),
    (pd.DataFrame({"day": pd.date_range("2020-01-01", periods=5)}), TOY_Y, "'day' of X holds datetime"),
    ([[x, "a"] for x in WHOLE_X], TOY_Y, "Column 1 of X holds text"),
    ([[0], [1, 2], [3], [4], [5]], TOY_Y, "rows of X differ in length"),
    (np.ma.masked_equal(TOY_X, 2), TOY_Y, "missing value in row 2"),
    (TOY_X + 1j, TOY_Y, "complex"),
    (TOY_X, list("abcde"), "y holds text"),
    (TOY_X, TOY_Y[:4], "X has 5, y has 4"),
    (pd.Series(TOY_X), pd.Series(TOY_Y)[::-1], "different order"),
    ([], [], "n = 0"),
]


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_form_gives_the_result_of_clean_arrays(entry):
    expected = ENTRY_POINTS[entry](TOY_X[:, None], TOY_Y)
    for X, y in FORMS:
        np.testing.assert_array_equal(ENTRY_POINTS[entry](X, y), expected)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_unusable_data_is_named(entry):
    for X, y, message in UNUSABLE + ([] if entry == "fit" else [([0, 1], [0, 1], "At least 3 rows")]):
        with pytest.raises(ValueError, match=message):
            ENTRY_POINTS[entry](X, y)


@pytest.mark.parametrize("entry", ["assess", "compare", "select", "tune"])
def test_delta_is_checked(entry):
    for delta in (0, 1, 95, -0.1, np.nan, "0.05"):
        with pytest.raises(ValueError, match="delta"):
            ENTRY_POINTS[entry](TOY_X, TOY_Y, delta=delta)


def test_labels_in_every_form():
    bits = np.array([0, 1, 0, 1, 1])
    text = np.array(["no", "yes"])[bits]
    expected = js.leave_one_out(js.RidgeClassifier(), TOY_X, bits)
    forms = [
        2 * bits - 1,
        bits + 1.0,
        bits == 1,
        text,
        list(text),
        pd.Categorical(text),
        pd.array(bits == 1),
        pl.Series(text),
    ]
    for y in forms:
        np.testing.assert_array_equal(js.leave_one_out(js.RidgeClassifier(), TOY_X, y), expected)
        assert js.fit(js.RidgeClassifier(), TOY_X, y).predict([-9, 9]).tolist() == list(y)[:2]
    np.testing.assert_array_equal(
        js.leave_one_out(js.RidgeClassifier(), bits == 1, bits),
        js.leave_one_out(js.RidgeClassifier(), bits, bits),
    )


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None, "b", "a", "b"], "no usable label in row 1"),
        ([1] * 5, "two classes"),
        (TOY_Y / 3, "continuous"),
    ],
)
def test_unusable_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        js.leave_one_out(js.RidgeClassifier(), TOY_X, y)


def test_a_loss_outside_its_range_names_its_rows():
    def with_range(high):
        return js.assess(js.Ridge(), TOY_X, TOY_Y, loss=js.Loss(squared, range=(0, high)))

    def squared(prediction, y):
        return (prediction - y) ** 2

    with pytest.raises(js.ResultError, match="without row 3 gave a loss outside"):
        with_range(3).check()
    with pytest.raises(js.ResultError, match=r"leave-two-out.*outside"):
        with_range(4).check()


def test_traced_faults_are_flagged():
    assess = jax.jit(lambda X, delta: js.assess(js.Ridge(), X, TOY_Y, loss=SQUARED, delta=delta))
    assert assess(np.where(TOY_X == 2, np.nan, TOY_X), 0.05).findings[0].rows == (2,)
    assert "bad-delta" in names(assess(TOY_X, 1.5), fails=True)


def test_predicting_checks_the_columns():
    fitted = js.fit(js.Ridge(), pd.DataFrame({"a": TOY_X, "b": TOY_X**2}), TOY_Y)
    with pytest.raises(ValueError, match=r"lacks the columns \['a'\]"):
        fitted.predict(pd.DataFrame({"b": [1], "c": [1]}))
    with pytest.raises(ValueError, match="single row"):
        fitted.predict([1.0, 2.0])
