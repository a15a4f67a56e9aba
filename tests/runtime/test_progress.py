"""A long call says so early, and one bar covers all its jobs. The clock is a fake that each fit advances."""

import types

import numpy as np
import pytest
from reference import regression

import jaxstab as js

SQUARED = js.losses.Squared()
CLOCK = types.SimpleNamespace(now=0.0, fit=0.0, fits=0)


class Slow(js.extend.HostLearner):
    def fit(self, X, y):
        CLOCK.now += CLOCK.fit
        CLOCK.fits += 1
        return y.mean()

    def predict(self, model, X):
        return np.full(len(X), model)


@pytest.fixture(autouse=True)
def fake_clock(monkeypatch):
    CLOCK.fits = 0
    monkeypatch.setattr("jaxstab._runtime.call.time", types.SimpleNamespace(perf_counter=lambda: CLOCK.now))


def test_a_long_call_gives_its_fits_its_time_and_the_cheaper_choice(capsys, monkeypatch):
    def stop(self, X, y, fit=Slow.fit):
        if CLOCK.fits == 4:
            raise KeyboardInterrupt
        return fit(self, X, y)

    CLOCK.fit = 10.0
    monkeypatch.setattr(Slow, "fit", stop)
    with pytest.raises(KeyboardInterrupt):
        js.assess(Slow(), *regression(44, 1), loss=SQUARED)
    told = "jaxstab: 991 fits will take about 2.8 hours. With folds=10, assess and evaluate take 56.\n"
    assert capsys.readouterr().err == told


@pytest.mark.parametrize(("seconds", "progress", "lines"), [(1.0, None, 0), (1.2, None, 1), (9.0, False, 0)])
def test_only_a_call_of_over_a_minute_says_so(capsys, seconds, progress, lines):
    CLOCK.fit = seconds
    js.assess(Slow(), *regression(44, 1), loss=SQUARED, folds=10, progress=progress)
    assert capsys.readouterr().err.count("56 fits will take about 1.1 minutes") == lines


def test_a_slow_start_is_not_taken_for_slow_fits(capsys, monkeypatch):
    def slow_at_first(self, X, y, fit=Slow.fit):
        CLOCK.fit = 0.2 if CLOCK.fits else 20.0
        return fit(self, X, y)

    monkeypatch.setattr(Slow, "fit", slow_at_first)
    js.assess(Slow(), *regression(44, 1), loss=SQUARED, folds=10)
    assert CLOCK.fits == 56 and not capsys.readouterr().err


def test_one_bar_moves_with_every_fit(monkeypatch):
    bars = []

    class Bar:
        def __init__(self, **options):
            self.n, self.seen = 0.0, []
            bars.append(self)

        def update(self, step):
            self.n += step
            self.seen.append(round(110 * self.n))

        def close(self):
            self.seen.append("closed")

    CLOCK.fit = 0.0
    monkeypatch.setattr("tqdm.tqdm", Bar)
    js.compare(Slow(), Slow(), *regression(44, 1), loss=SQUARED, folds=10, progress=True)
    assert [list(dict.fromkeys(bar.seen)) for bar in bars] == [[*range(1, 111), "closed"]]
