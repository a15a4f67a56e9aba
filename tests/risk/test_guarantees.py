"""A label survives only while it is tied to what it was made for."""

import dataclasses
import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import classification, names, regression

import jaxstab as js
from jaxstab.bounds import Premises, SecondMoment
from jaxstab.bounds import kutin_niyogi as kn

X, Y = (np.tanh(each) / 2 for each in regression(12, 2))
RIDGE, SQUARED = js.Ridge(30.1, intercept=False), js.losses.Squared(clip=1)
PREMISES = Premises(x_norm=1.0, y_bound=0.5)


@pytest.fixture(scope="module")
def proved():
    return js.proved_constants(RIDGE, n=12, loss=SQUARED, premises=PREMISES)


@pytest.fixture(scope="module")
def simulation():
    return js.simulate(RIDGE, (X, Y), n=12, loss=SQUARED, repeats=20, deleted=0, key=0)


@pytest.fixture(params=["proved", "simulated"])
def constants(request, proved, simulation):
    return proved if request.param == "proved" else simulation.constants(0.05)


def test_constants_keep_their_label_on_their_own_sample_stored_or_in_float32(constants):
    sample = js.stability(RIDGE, X, Y, loss=SQUARED)
    stored = js.from_dict(json.loads(json.dumps(constants.to_dict())))
    narrow = js.stability(RIDGE, X, Y, loss=SQUARED, dtype="float32")
    for each in (stored.centred(pickle.loads(pickle.dumps(sample))), constants.centred(narrow)):
        interval = SecondMoment()(each, delta=0.05)
        assert interval.ok and interval.guarantee == constants.guarantee in ("proved", "simulated")
        assert interval.premises == constants.premises != ()


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda: js.stability(RIDGE.replace(alpha=30.0), X, Y, loss=SQUARED), "another learner"),
        (lambda: js.stability(RIDGE.replace(intercept=True), X, Y, loss=SQUARED), "another learner"),
        (lambda: js.diagnose(RIDGE.replace(alpha=3.0), X, Y, loss=SQUARED), "another learner"),
        (lambda: js.assess(RIDGE, X, Y, loss=js.losses.Absolute(clip=1)), "another loss"),
        (lambda: js.stability(RIDGE, X, Y, loss=SQUARED, groups=np.arange(12)), "groups"),
        (lambda: js.compare(RIDGE, RIDGE, X, Y, loss=SQUARED), "difference"),
    ],
)
def test_constants_refuse_the_sample_of_something_else(constants, measure, message):
    with pytest.raises(ValueError, match=message):
        constants.centred(measure())


def test_a_traced_sample_of_another_learner_is_flagged(proved):
    def centred(alpha):
        return proved.centred(js.stability(RIDGE.replace(alpha=alpha), X, Y, loss=SQUARED))

    batch = jax.jit(jax.vmap(centred))(np.float32([30.1, 3.0]))
    assert batch.ok.tolist() == [True, False] and names(batch, fails=True) == {"other-subject"}


def test_functions_that_differ_are_other_losses():
    from jaxstab._results.record import Basis

    def capped(most):
        return lambda p, y: jnp.minimum(abs(p - y), most)

    functions = [capped(1), capped(2), lambda p, y: p - y, lambda p, y: y - p, capped(1)]
    digests = [float(Basis.of(RIDGE, js.Loss(each)).loss) for each in functions]
    assert len(set(digests)) == 4 and digests[0] == digests[-1]


def pinball(prediction, y, level):
    return jnp.maximum(level * (y - prediction), (level - 1) * (y - prediction))


class Pinball:
    def __init__(self, level):
        self.level = level

    def __call__(self, prediction, y):
        return pinball(prediction, y, self.level)


def around(inner):
    def loss(prediction, y):
        return inner(prediction, y) if loss else None

    return loss


@pytest.mark.parametrize(
    "make",
    [
        lambda level: functools.partial(pinball, level=level),
        lambda level: jax.jit(functools.partial(pinball, level=level)),
        lambda level: around(Pinball(level)),
        lambda level: lambda p, y, level=level: pinball(p, y, level),
        lambda level: (lambda array: lambda p, y: pinball(p, y, array[0]))(np.array([level])),
        lambda level: Pinball(level).__call__,
    ],
    ids=["partial", "jit", "outer function", "default", "outer array", "method"],
)
def test_what_a_function_holds_makes_it_another_loss(make):
    from jaxstab._results.record import Basis

    first, other, again = (float(Basis.of(RIDGE, js.Loss(make(level))).loss) for level in (0.1, 0.9, 0.1))
    assert first == again != other


def test_uniform_stability_stays_tied_in_kutin_and_niyogis_terms():
    learner, premises = js.SVM(intercept=False, classes=2), Premises(x_norm=1.0)
    source = js.proved_constants(learner, n=12, loss=js.losses.Hinge(), premises=premises)
    with pytest.raises(ValueError, match="another learner and loss"):
        kn.constants(source, "cv", delta=0.05).centred(js.stability_curves(RIDGE, X, Y, loss=SQUARED))


def test_an_edited_result_is_at_most_assumed(constants, simulation):
    for edited in (constants.replace(n=10**9), dataclasses.replace(constants, n=10**9)):
        assert SecondMoment()(edited, delta=0.05).guarantee == "assumed" and edited.premises == ()
    assert SecondMoment()(constants, delta=0.05).replace(upper=0.0).guarantee == "assumed"
    assert SecondMoment()(simulation.replace(n=10**9), delta=0.05).guarantee == "assumed"
    assert simulation.replace(n=10**9).cv.guarantee == simulation.cv.replace(m=10**9).guarantee == "assumed"


def test_a_typed_estimate_becomes_a_premise(constants):
    interval = SecondMoment()(constants.centred(0.1), delta=0.05)
    assert interval.guarantee == constants.guarantee and "Premise: the estimate given" in str(interval)


class Typed(js.bounds.Bound):
    radius: float = 0.1

    def terms(self, given, delta, side):
        return {"all": self.radius}


def test_a_users_bound_is_at_most_assumed_and_never_negative(constants):
    assert Typed()(constants, delta=0.05).guarantee == "assumed"
    assert names(Typed(-0.1)(constants, delta=0.05), fails=True) == {"negative-radius"}


def test_a_proved_interval_prints_its_premises():
    result = js.assess(RIDGE, X, Y, loss=js.losses.Squared(range=(0, 2)), premises=PREMISES)
    for printed in (str(result), str(result.proved)):
        assert all(each in printed for each in ("‖x‖ ≤ 1 ", "|y| ≤ 0.5 ", "every loss lies in [0, 2]"))


@pytest.mark.parametrize(
    ("learner", "loss"),
    [(js.Logistic(intercept=False), js.losses.Log()), (js.SVM(intercept=False), js.losses.Hinge())],
)
def test_classes_read_from_the_sample_are_an_assumption(learner, loss):
    def constants(learner, labels, **more):
        return js.proved_constants(learner, X, labels, loss=loss, premises=Premises(x_norm=1.0), **more)

    codes = (Y > 0).astype(int)
    assert constants(learner, codes).guarantee == "assumed" and "classes=" in str(constants(learner, codes))
    stated = constants(learner, Y > 0), constants(learner, codes, classes=2)
    assert {each.guarantee for each in (*stated, constants(learner.replace(classes=2), codes))} == {"proved"}


def test_neighbours_need_no_stated_classes_since_an_absent_class_changes_no_fit():
    inputs, labels = classification(12, 2)
    for absent in ((-1, 0, 1), (0, 1, 2)):
        fits = (js.fit(js.KNNClassifier(2), inputs, labels, classes=each) for each in (None, absent))
        np.testing.assert_array_equal(*(fitted.predict(X) for fitted in fits))
    assert (
        js.proved_constants(js.KNNClassifier(2), inputs, labels, loss=js.losses.ZeroOne()).guarantee
        == "proved"
    )


def test_symmetry_is_not_inherited_across_a_new_fit():
    class LastRows(js.Ridge):
        def fit(self, X, y):
            return super().fit(X[-3:], y[-3:])

    class LastNeighbour(js.KNNRegressor):
        def predict(self, model, x):
            return model.targets[-1]

    class ByLastRows(js.Standardize):
        def fit(self, X, y):
            return super().fit(X[-3:], y[-3:])

    class Declared(LastRows):
        symmetric = True

    class Renamed(js.Ridge):
        alpha: float = 2.0

    assert not any(each.symmetric for each in (LastRows(), LastNeighbour(), js.Pipeline(ByLastRows(), RIDGE)))
    assert Declared().symmetric and Renamed().symmetric and js.Poisson().symmetric
