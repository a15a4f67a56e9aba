"""The bounds fed by simulations and by one sample's curves."""

import functools
import math

import numpy as np
import pytest
from reference import names
from scipy.stats import binom

import jaxstab as js
from jaxstab import examples
from jaxstab._core.flags import Flags, Kind
from jaxstab._results.curves import curve_of
from jaxstab.bounds import kutin_niyogi as kn

N, DELTA = 100, 0.2


@pytest.fixture(scope="module")
def simulation():
    """The majority vote where 30% of the labels are 1."""
    table = np.zeros(10), 1 * (np.arange(10) < 3)
    loss = js.losses.ZeroOne()
    return js.simulate(examples.MajorityVote(), table, n=N, loss=loss, repeats=10_000, fresh=0, key=0)


@functools.cache
def one_sample():
    X = np.random.default_rng(0).random(N)
    return js.stability_curves(examples.Memoriser(), X, X > 0.5, loss=js.losses.ZeroOne())


def test_a_simulation_spends_a_tenth_of_delta_and_covers(simulation):
    constants = kn.constants(simulation, "cv", delta=DELTA)
    assert constants.spent == pytest.approx(DELTA / 10)
    assert constants.at(0.0).failure > 2 * 0.3 * 0.7 * binom.pmf(N // 2, N - 1, 0.3)
    interval = kn.CV()(simulation, delta=DELTA)
    nu = math.sqrt(constants.at(0.0).failure)
    assert interval.radius == pytest.approx((2 * nu + math.hypot(0.05, nu)) / math.sqrt(0.9 * DELTA))
    assert (interval.guarantee, names(interval)) == ("simulated", {"no-centre"})
    assert np.mean(abs(0.3 - simulation.training_errors) > interval.radius) <= DELTA


def test_no_simulation_this_short_meets_the_premises_of_theorem_4_6(simulation):
    with pytest.raises(ValueError, match="minimises the training error"):
        kn.Theorem46()(simulation, delta=DELTA)
    interval = kn.Theorem46()(kn.constants(simulation, "cv", delta=DELTA, erm=True), delta=DELTA)
    assert names(interval, fails=True) == {"too-few-rows"}


def test_lower_limits_never_certify(simulation):
    for notion in ("weak_hypothesis", "uniform_hypothesis"):
        assert kn.constants(simulation, notion, delta=DELTA).guarantee == "plug-in"
        assert kn.constants(getattr(simulation, notion), "cv", delta=DELTA).guarantee == "plug-in"
    assert kn.McDiarmid()(simulation, delta=DELTA).guarantee == "plug-in"
    with pytest.raises(ValueError, match="does not imply"):
        kn.CV()(simulation.overlap, delta=DELTA)


def uniform_changes(changes, flags=None):
    labels = {"m": N, "notion": "cv", "range": (0.0, 1.0)}
    return curve_of(changes, independent=True, flags=flags or Flags(), **labels)


def test_every_point_that_a_bound_may_choose_holds_at_once():
    curves = uniform_changes(np.random.default_rng(0).random((4000, 200)))
    constants, estimates = kn.constants(curves, "cv", delta=0.5), curves.points()
    assert 0 < np.any(constants.failure < 1 - constants.beta, axis=1).mean() <= 0.05
    assert np.any(estimates[1] < 1 - estimates[0], axis=1).mean() > 0.9


def test_a_failed_curve_gives_a_failed_interval():
    curve = uniform_changes(np.full(10_000, np.nan), Flags().add(Kind("broken", "", ""), True))
    constants = kn.constants(curve, "cv", delta=DELTA, erm=True)
    interval = kn.Theorem46()(constants, delta=DELTA)
    assert (interval.upper, constants.mean_gap()) == (math.inf, math.inf)
    assert names(interval, fails=True) == {"broken"}


def test_one_sample_is_plug_in_centred_on_the_training_error_and_sees_a_memoriser():
    curves = one_sample()
    interval = kn.CV()(curves, delta=DELTA)
    nu = math.sqrt(curves.cv.failure(0.0))
    assert interval.radius == pytest.approx(
        (2 * nu + math.hypot(0.5 / (N - 1) ** 0.5, nu)) / math.sqrt(DELTA)
    )
    assert (interval.guarantee, interval.estimate, interval.upper) == ("plug-in", 0, 1)
    assert curves.estimate > 0.3


def test_only_a_training_error_is_a_centre(simulation):
    labels = 1 * (np.arange(N) < 25)
    curves = js.stability_curves(examples.MajorityVote(), np.zeros(N), labels, loss=js.losses.ZeroOne())
    constants = kn.constants(simulation, "cv", delta=DELTA)
    assert (constants.centred(curves).estimate, constants.centred(curves).guarantee) == (0.25, "simulated")
    with pytest.raises(ValueError, match="another learner"):
        constants.centred(one_sample())
    with pytest.raises(ValueError, match="the sample has 100"):
        constants.replace(n=50).centred(curves)
    with pytest.raises(TypeError, match="no one training error"):
        constants.centred(simulation)
    stability = object.__new__(js.Stability)
    with pytest.raises(TypeError, match="leave-one-out error"):
        constants.centred(stability)
    with pytest.raises(ValueError, match="1-NN on random labels"):
        kn.CV()(stability, delta=DELTA)
