import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure
from matplotlib.text import Text
from reference import regression

import jaxstab as js

matplotlib.use("Agg")
SQUARED = js.losses.Squared()
X, Y = regression(20, 3)


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def result():
    return js.assess(js.Ridge(), X, Y, loss=SQUARED)


def test_intervals_and_terms(result, ax):
    assert js.plot.intervals(result, ax=ax) is ax
    assert ax.lines[0].get_xdata().tolist() == [result.lower, result.upper]
    assert ax.get_yticklabels()[0].get_text() == "default (approximate)"
    bound = result.intervals["efron_stein"]
    bars = js.plot.terms(bound).patches
    assert len(bars) == 3 and sum(bar.get_width() for bar in bars) == pytest.approx(bound.radius)


def test_landscape_marks_the_optimum(result, ax):
    best = js.optimize(js.bounds.EfronStein(), result.stability, delta=0.05)
    marked = js.plot.landscape(result, term="II", ax=ax).lines[-1].get_xydata()
    np.testing.assert_allclose(marked, [[best.a[1], best.theta[1]]], rtol=1e-4)


def test_moments_scaling_and_influence(result, ax):
    s, small = result.stability, js.stability(js.Ridge(), X[:5, :1], Y[:5], loss=SQUARED)
    np.testing.assert_array_equal(js.plot.moments(result, ax=ax).lines[0].get_ydata(), s.betas[:-1])
    assert js.plot.scaling([small, s]).lines[1].get_xydata().tolist() == [[5, small.beta(2)], [20, s.beta(2)]]
    assert js.plot.influence(result).texts[0].get_text() == str(np.abs(s.influence).argmax())


def test_curves(ax):
    curves = js.stability_curves(js.Ridge(), X, Y, loss=SQUARED)
    betas, rates = js.plot.curves(curves, ax=ax).lines[0].get_data()
    np.testing.assert_array_equal(rates, curves.cv.failure(betas))
    assert "lower limit" in ax.lines[2].get_label()


def test_tuning(ax):
    chosen = js.select(js.Ridge(), X, Y, loss=SQUARED, grid={"alpha": [100, 1]})
    assert js.plot.tuning(chosen, ax=ax).get_xlabel() == "alpha"
    assert ax.lines[0].get_xydata().tolist() == [[1, chosen.estimates[1]], [100, chosen.estimates[0]]]
    tuned = js.tune(js.Ridge(), X, Y, loss=SQUARED)
    np.testing.assert_array_equal(js.plot.tuning(tuned).lines[0].get_ydata(), tuned.values)


MARKUP = "<u>p|q</u> $^$"


@pytest.fixture(scope="module")
def report():
    own = js.metrics.OfMeans(lambda p, y: (p.clip(-1, 1),), lambda p: p, name=MARKUP)
    labels = np.where(Y > 0, f"_{MARKUP}", "0")
    return js.evaluate(js.KNNClassifier(3), X, labels, metrics=[own, "roc_auc", "brier_score"])


def test_a_users_text_stays_text_in_tables(report):
    assert report.to_markdown().splitlines()[2].startswith(r"| \<u\>p\|q\</u\> \$\^\$ | ")
    for html in (report._repr_html_(), report.table._repr_html_()):
        assert "<u>" not in html and "<th>&lt;u&gt;p|q&lt;/u&gt; $^$</th>" in html
        assert html.startswith('<table class="tex2jax_ignore mathjax_ignore">')


def test_a_users_text_stays_text_in_plots(report, result):
    frame = pd.DataFrame(X, index=[f"{MARKUP}{k}" for k in range(len(X))])
    chosen = js.select(js.Ridge(), X, Y, loss=SQUARED, grid={"alpha": [100, 1]})
    for plot, shown in (
        (js.plot.forest, report),
        (js.plot.roc, report),
        (js.plot.calibration, report),
        (js.plot.intervals, {MARKUP: result}),
        (js.plot.terms, {MARKUP: result}),
        (js.plot.influence, js.diagnose(js.Ridge(), frame, Y, loss=SQUARED)),
        (js.plot.tuning, chosen.replace(metric_name=MARKUP)),
    ):
        texts = [each.get_text() for each in plot(shown, ax=Figure().subplots()).findobj(Text)]
        own = [each for each in texts if MARKUP in each.replace(r"\$", "$")]
        assert own and not any(map(is_math_text, own)), plot.__name__
    legend = js.plot.roc(report, ax=Figure().subplots()).get_legend()
    assert "_<u>" in legend.get_texts()[0].get_text()


def test_a_missing_extra_says_what_to_install(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        js.plot.intervals(result)
