"""compare, select, tune and diagnose, and storing their results."""

import json
import pathlib
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from reference import Smoother, assert_moments_match, names, refit_table, regression, ridge_predictor

import jaxstab as js

SQUARED = js.losses.Squared()
X, Y = regression(20, 3)


def loss_table(alpha, X=X, y=Y):
    return (refit_table(ridge_predictor(alpha), X, y) - y) ** 2


def gaussian_sample(rng, n, d):
    X = rng.normal(size=(n, d))
    return X, X[:, 0] + rng.normal(size=n)


def true_risk(alpha, X, y):
    error = np.linalg.solve(X.T @ X + alpha * np.eye(X.shape[1]), X.T @ y) - np.eye(X.shape[1])[0]
    return 1 + error @ error


def test_compare_differences_the_losses_on_each_learners_columns():
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(note="unused text")
    result = js.compare(js.Ridge(1), js.Ridge(2), frame, Y, loss=SQUARED, columns=(slice(3), ["c", "a"]))
    assert_moments_match(result.stability, loss_table(1) - loss_table(2, X[:, [2, 0]]))
    swapped = js.compare(js.Ridge(2), js.Ridge(1), X, Y, loss=SQUARED, columns=([2, 0], None))
    np.testing.assert_allclose(
        [swapped.lower, swapped.p_value], [-result.upper, 1 - result.p_value], rtol=1e-9
    )
    with pytest.raises(ValueError, match="no column 'd'"):
        js.compare(js.Ridge(), js.Ridge(), frame, Y, loss=SQUARED, columns=(["a"], ["d"]))


def test_the_p_value_inverts_the_interval():
    def compare(delta):
        return js.compare(js.Ridge(1), Smoother(0.2), X, Y, loss=SQUARED, delta=delta)

    p = compare(0.05).p_value
    assert p < 0.4
    assert compare(2.02 * p).verdict == "The first has the lower risk."
    assert "cannot tell" in str(compare(1.98 * p))


def test_compare_covers_nested_models():
    rng, hits, learner = np.random.default_rng(0), [], js.Ridge(0.0, intercept=False)
    for _ in range(300):
        X, y = gaussian_sample(rng, 100, 10)
        result = js.compare(learner, learner, X, y, loss=SQUARED, columns=(None, range(9)))
        hits.append(result.lower <= true_risk(0, X, y) - true_risk(0, X[:, :9], y) <= result.upper)
    assert np.mean(hits) >= 0.93


@pytest.mark.slow
def test_select_covers_a_grid_at_little_cost_in_width():
    rng, alphas, hits = np.random.default_rng(0), np.geomspace(3, 100, 12), []
    for _ in range(150):
        X, y = gaussian_sample(rng, 50, 20)
        result = js.select(js.Ridge(intercept=False), X, y, loss=SQUARED, grid={"alpha": alphas})
        risks = np.array([true_risk(alpha, X, y) for alpha in alphas])
        assert result.learner.alpha == alphas[np.argmin(result.estimates)]
        assert 0.05 / 4 < result.candidate_delta < 0.05
        hits.append(
            [np.all((result.lowers <= risks) & (risks <= result.uppers)), result.contenders[risks.argmin()]]
        )
    assert np.mean(hits, axis=0).min() >= 0.92


def test_select_mixes_learners_and_sets_failures_aside():
    candidates = [Smoother(1.0), js.Ridge(1.0), Smoother(0.0), js.Ridge(1e6)]
    y = X[:, 0] + Y / 10
    result = js.select(candidates, X, y, loss=SQUARED)
    assert result.ok and result.learner is candidates[1] and "candidate-failed" in names(result)
    assert result.contenders[1] and not result.contenders[3] and result.uppers[2] == np.inf
    assert result.table.index == (1, 0, 3, 2) and "cannot be told from the best" in str(result)
    for k in (0, 1):
        alone = js.assess(candidates[k], X, y, loss=SQUARED, delta=result.candidate_delta)
        np.testing.assert_allclose(
            [result.lowers[k], result.uppers[k]], [alone.lower, alone.upper], rtol=1e-8
        )


def test_select_under_jit_and_grad():
    def winner(alphas):
        result = js.select(js.Ridge(alphas), X, Y, loss=SQUARED)
        return result.upper, result.learner

    slopes, learner = jax.jit(jax.grad(winner, has_aux=True))(np.array([1e5, 2.0]))
    assert learner.alpha == 2 and slopes[0] == 0 and abs(slopes[1]) > 0


@pytest.mark.parametrize("start", [1e-5, 1.0, 1e5])
def test_tune_matches_the_best_of_a_fine_grid(start):
    result = js.tune(js.Ridge(start), X, Y, loss=SQUARED)
    best = min(js.leave_one_out(js.Ridge(a), X, Y, loss=SQUARED).mean() for a in np.logspace(-3, 4, 200))
    assert result.converged and result.estimate <= best and result.guarantee == "none"
    assert np.all(np.diff(result.values) <= 0) and result.path["alpha"][-1] == pytest.approx(
        result.learner.alpha
    )
    assert (
        "js.Tuned" in str(result)
        and js.bounds.SecondMoment()(result.stability, delta=0.05).guarantee == "none"
    )


def test_tune_minimises_a_bound_jointly_with_its_parameters():
    def upper(alpha):
        return js.assess(js.Ridge(alpha), X, Y, loss=SQUARED).intervals["efron_stein"].upper

    result = js.tune(js.Ridge(), X, Y, loss=SQUARED, objective=js.bounds.EfronStein())
    alpha = result.learner.alpha
    assert upper(alpha) == pytest.approx(result.values[-1]) and upper(alpha) < min(
        upper(alpha * 1.1), upper(alpha / 1.1)
    )
    assert result.bound(result.stability, delta=0.05).upper == pytest.approx(upper(alpha))


def test_tune_finds_the_relevant_feature_and_leaves_the_rest_alone():
    inputs = np.random.default_rng(0).normal(size=(60, 3))
    learner = js.KernelRidge(0.01, js.kernels.RBF(np.ones(3)))
    result = js.tune(
        learner,
        inputs,
        np.sin(2 * inputs[:, 0]),
        loss=SQUARED,
        parameters="lengthscale",
        optimizer=optax.adam(0.3),
        steps=30,
    )
    scales = result.learner.kernel.lengthscale
    assert result.learner.alpha == 0.01 and 0 < 5 * scales[0] < min(scales[1:])
    assert not result.converged and "tuning-unfinished" in names(result, fails=False)


def test_an_objective_without_a_gradient_points_to_select():
    with pytest.raises(ValueError, match=r"js\.select"):
        js.tune(js.RidgeClassifier(), X, Y > 0, loss=js.losses.ZeroOne())
    with pytest.raises(ValueError, match=r"js\.select"):
        js.tune(js.KNNRegressor(), X, Y, loss=SQUARED, parameters="k")
    with pytest.raises(js.ResultError, match=r"js\.select"):
        js.tune(js.Ridge(), X, Y, loss=lambda p, y: abs(p - y) > 1).check()


def test_tuned_tunes_inside_every_refit():
    held_out = js.leave_one_out(js.Tuned(js.Ridge()), X, Y)
    for row in (0, 7):
        rest = np.delete(X, row, axis=0), np.delete(Y, row)
        alpha = js.tune(js.Ridge(), *rest, loss=SQUARED).learner.alpha
        assert held_out[row] == pytest.approx(ridge_predictor(alpha)(*rest, X[row]), rel=1e-5)


def test_a_tuned_value_has_a_gradient_in_the_data(x64):
    @jax.jit
    def slopes(y):
        def tuned(scale):
            result = js.tune(js.Ridge(), scale * X, y, loss=SQUARED, tolerance=1e-9)
            return result.learner.alpha, result.estimate

        return jax.jvp(tuned, (1.0,), (1.0,))

    (alpha, _), (slope, _) = slopes(Y)
    assert slope == pytest.approx(2 * float(alpha), rel=1e-4)  # scaling X by s scales the best alpha by s²
    # With nothing to learn, the best alpha is infinite: it has no derivative, though the estimate has.
    design = np.column_stack([X, np.ones(len(X))])
    _, (slope, of_estimate) = slopes(Y - design @ np.linalg.lstsq(design, Y)[0])
    assert np.isnan(slope) and abs(of_estimate) < 1e-6


def test_an_unfinished_tuning_has_no_derivative(x64):
    def estimate(scale):
        return js.tune(js.Ridge(1e3), scale * X, Y, loss=SQUARED, steps=1).estimate

    assert np.isnan(jax.jit(jax.grad(estimate))(1.0))


def test_tuning_through_a_while_loop_names_the_cause():
    class Looping(js.Learner):
        shrink: float = 0.5

        def fit(self, X, y):
            return jax.lax.while_loop(lambda level: level > 1, lambda level: level * self.shrink, y.max())

        def predict(self, model, x):
            return model

    with pytest.raises(TypeError, match=r"while_loop in it has none.*lax\.scan"):
        js.tune(Looping(), X, Y, loss=SQUARED)


def test_diagnose_ranks_rows_and_pairs_by_their_labels():
    labels = pd.date_range("2020-01-01", periods=20)
    result = js.diagnose(js.Ridge(), pd.DataFrame(X, index=labels), Y, loss=SQUARED, top=4, tile=8)
    D = loss_table(1) - loss_table(1).diagonal()
    removed, scored = np.unravel_index(np.argsort(-np.abs(D), axis=None)[:4], D.shape)
    assert result.rows.to_pandas().index.tolist() == labels[np.argsort(-np.abs(D.sum(axis=1)))[:4]].tolist()
    assert (
        list(result.pairs.index) == labels[removed].tolist()
        and result.pairs["scored"].tolist() == labels[scored].tolist()
    )
    np.testing.assert_allclose(result.pairs["change"], D[removed, scored])
    assert js.from_dict(json.loads(json.dumps(result.to_dict()))) == result
    assert "<td>" in result.rows._repr_html_() and str(labels[removed[0]]) in result._repr_html_()


def test_results_survive_json_and_pickle():
    failed = js.assess(js.Ridge(0.0), np.c_[X[:, :2], np.arange(20) == 4], Y, loss=SQUARED)
    results = [
        js.assess(js.Ridge(), X, Y, loss=SQUARED),
        js.compare(js.Ridge(1), Smoother(0.2), X, Y, loss=SQUARED),
        js.tune(js.Ridge(), X, Y, loss=SQUARED),
        js.select([Smoother(1.0), js.Ridge(1.0), Smoother(0.0), js.Ridge(1e6)], X, Y, loss=SQUARED),
        failed,
    ]
    for result in results:
        stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
        for copy in (type(result).from_dict(stored), pickle.loads(pickle.dumps(result))):
            assert copy.to_dict() == stored and str(copy) == str(result) and copy.ok == result.ok
    with pytest.raises(ValueError, match="format_version"):
        js.from_dict({**stored, "format_version": 2})


def holds(written, stored):
    """Whether all that was stored is written again. Newer fields may join it."""
    if isinstance(stored, dict):
        return all(key in written and holds(written[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(holds, written, stored))
    return written == stored


def test_results_stored_in_format_1_still_open():
    for entry in json.loads((pathlib.Path(__file__).parent / "stored_format_1.json").read_text()):
        result = js.from_dict(entry["stored"])
        assert holds(result.to_dict(), entry["stored"]) and type(result).__name__ in entry["stored"]["type"]
        assert str(result)
