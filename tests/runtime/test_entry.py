"""A plain call that float32 spoils runs again in float64."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import names, regression

import jaxstab as js
from jaxstab._engine import entry
from jaxstab._runtime.device import Device

X, Y = (values.astype(np.float32) for values in regression(20, 3))
SQUARED = js.losses.Squared()
# A latitude, which decides y.
FAR = X + np.float32([0, 0, 51.5])
FAR[:, 2] = 51.5 + 1e-3 * Y


@pytest.fixture
def runs(monkeypatch):
    """A list with an entry for each run of a public call."""
    found, new_call = [], entry.new_call
    monkeypatch.setattr(entry, "new_call", lambda: found.append(None) or new_call())
    return found


def test_a_spoilt_call_gives_float64s_result_and_says_so():
    found = js.assess(js.Ridge(0.0), FAR, Y + X[:, 0] ** 2, loss=SQUARED)
    wide, narrow = (
        js.assess(js.Ridge(0.0), FAR, Y + X[:, 0] ** 2, loss=SQUARED, dtype=dtype)
        for dtype in (np.float64, np.float32)
    )
    assert found.ok and not narrow.ok and found.interval == wide.interval
    assert names(found) - names(wide) == {"float64"} and "ran again in float64" in str(found)
    assert js.from_dict(found.to_dict()) == found


@pytest.mark.parametrize("learner", [js.Ridge(), js.Pipeline(js.Standardize(), js.Ridge())])
def test_a_timestamp_in_a_float32_frame_keeps_its_digits(learner):
    seconds = np.arange(20) * 3
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "time": 1_700_000_000 + seconds})
    y = Y + seconds.astype(np.float32)
    expected = js.assess(learner, np.column_stack([X[:, :2], seconds]), y, loss=SQUARED)
    assert js.assess(learner, frame, y, loss=SQUARED).upper == pytest.approx(expected.upper, rel=1e-6)


class Mean(js.Learner):
    def fit(self, X, y):
        return jnp.mean(y)

    def predict(self, model, x):
        return model


def test_integers_beyond_32_bits_are_read_in_float64():
    data = {"x": X, "id": 2**40 + np.arange(20)}
    assert "float64" in names(js.assess(Mean(), data, Y, loss=SQUARED))
    with pytest.raises(ValueError, match="beyond 32 bits"):
        js.assess(Mean(), data, Y, loss=SQUARED, dtype=np.float32)


def test_a_loss_may_close_over_an_array_in_both_runs():
    factor = np.array([1.0, 3.0])
    found = js.assess(js.Ridge(0.0), FAR, Y, loss=lambda p, y: jnp.mean(jnp.asarray(factor) * (p - y) ** 2))
    assert found.estimate == pytest.approx(2 * js.assess(js.Ridge(0.0), FAR, Y, loss=SQUARED).estimate)


class NarrowOnly(Mean):
    def fit(self, X, y):
        return jax.lax.add(jnp.mean(y), jnp.float32(np.inf))


def test_the_first_result_stands_if_float64_cannot_run():
    found = js.assess(NarrowOnly(), X, Y, loss=SQUARED)
    assert names(found, fails=True) == {"not-finite"} and found.estimate.dtype == np.float32


def test_nothing_runs_twice_unless_float64_can_help(runs, monkeypatch):
    assert js.assess(js.Ridge(), X, Y, loss=SQUARED).estimate.dtype == np.float32
    assert not js.assess(js.Ridge(), X, Y, loss=js.losses.Squared(range=1e-3)).ok
    assert not js.assess(js.Ridge(0.0), 1e-9 * X.astype(float) + 1e4, Y, loss=SQUARED).ok
    with jax.enable_x64(True):
        traced = jax.eval_shape(lambda: js.assess(js.Ridge(0.0), FAR, Y, loss=SQUARED).estimate)
    assert traced.dtype == np.float32
    monkeypatch.setattr(Device, "has_float64", False)
    assert not js.assess(js.Ridge(0.0), FAR, Y, loss=SQUARED).ok
    assert len(runs) == 5


def test_the_signature_stays():
    assert {"learner", "loss", "dtype"} < set(inspect.signature(js.assess).parameters)


def test_a_vacuous_bound_is_not_printed():
    result = js.assess(js.Ridge(), X, Y, loss=js.losses.Squared(clip=1))
    assert result.ok and result.intervals["efron_stein"].vacuous and "Efron" not in str(result)


CALLS = {
    "fit": lambda **given: js.fit(js.Ridge(0.0), FAR, Y, **given).outputs(FAR),
    "stability": lambda **given: js.stability(js.Ridge(0.0), FAR, Y, loss=SQUARED, **given).estimate,
    "predict_interval": lambda **given: js.predict_interval(js.Ridge(0.0), FAR, Y, FAR, **given).upper,
    "select": lambda **given: js.select([js.Ridge(0.0), js.Ridge()], FAR, Y, loss=SQUARED, **given).uppers,
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls_run_again_too(name, runs):
    found = CALLS[name]()
    assert len(runs) == 2 and np.isfinite(found).all()
    np.testing.assert_array_equal(found, CALLS[name](dtype=np.float64))


def test_every_call_with_a_dtype_is_an_entry_point():
    functions = filter(inspect.isfunction, (getattr(js, name) for name in js.__all__))
    with_dtype = [each for each in functions if "dtype" in inspect.signature(each).parameters]
    assert len(with_dtype) >= 20 and all(each.__code__ is js.assess.__code__ for each in with_dtype)


def test_an_outlier_leaves_no_nan_among_the_held_out_predictions():
    y = np.where(np.arange(20) == 3, np.float32(1e7), Y)
    with pytest.warns(RuntimeWarning, match="ran again in float64") as caught:
        found = js.leave_one_out(js.Ridge(), X, y)
    assert [warning.filename for warning in caught] == [__file__]
    assert found[3] == pytest.approx(js.leave_one_out(js.Ridge(), X, Y, dtype=np.float64)[3])


def test_a_proved_call_runs_once_in_float64(runs):
    band = js.predict_interval(js.Ridge(0.0), FAR, Y, FAR, proved=True, delta=0.2)
    cert = js.certify(js.Ridge(0.0), FAR, Y, loss=js.losses.Squared(clip=1), key=0)
    assert band.ok and cert.ok and band.upper.dtype == cert.upper.dtype == np.float64 and len(runs) == 2


@pytest.mark.slow
def test_an_svm_on_unscaled_columns_gives_an_interval():
    inputs, labels = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    found = js.assess(js.SVM(), inputs.astype(np.float32), labels, loss=js.losses.ZeroOne())
    assert found.ok and found.upper < 0.2 and "float64" in names(found)


def saturated(offset):
    """X, with a last column that is nearly constant."""
    return jnp.asarray(X).at[:, 2].set(jnp.tanh(offset + 0.3 * X[:, 2]))


@pytest.mark.parametrize("offset", [5.0, 6.0, 7.0, 8.0])
def test_a_blurred_column_without_effect_is_no_failure(offset):
    inputs = np.asarray(saturated(offset))
    found = js.assess(js.Ridge(1.0), inputs, Y, loss=SQUARED, dtype=np.float32)
    exact = np.column_stack([X[:, :2], np.tanh(offset + 0.3 * X[:, 2].astype(float))])
    assert found.upper == pytest.approx(js.assess(js.Ridge(1.0), exact, Y, loss=SQUARED).upper, rel=1e-4)
    assert js.fit(js.Ridge(1.0), inputs, Y, dtype=np.float32).ok


def test_a_blurred_column_that_moves_the_fit_is_named():
    frame = pd.DataFrame(np.asarray(saturated(7.0)), columns=["a", "b", "gate"])
    with pytest.raises(js.ResultError, match="in X, column 'gate'"):
        js.assess(js.Ridge(1e-12), frame, Y, loss=SQUARED, dtype=np.float32).check()
    choice = js.select([js.Ridge(1.0), js.Ridge(1e-12)], frame, Y, loss=SQUARED, dtype=np.float32)
    assert np.isfinite(choice.uppers).tolist() == [True, False]


def test_a_traced_blurred_column_has_a_gradient_or_a_name():
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def slope(offset, alpha):
        found = js.stability(js.Ridge(alpha), saturated(offset), Y, loss=SQUARED)
        return found.estimate, found

    gradient, found = slope(7.0, 1.0)
    assert found.ok and abs(gradient) < 1e-6
    with pytest.raises(js.ResultError, match="in X, column 2 of 3"):
        slope(7.0, 1e-12)[1].check()
