"""Each claim of Kutin and Niyogi's examples, in simulation.

The replacements are real refits in a bare vmap, which compiles far sooner than `js.simulate`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

import jaxstab as js
from jaxstab import examples as ex
from jaxstab._runtime.compilation import XLA_UNOPTIMISED, supported
from jaxstab.bounds import kutin_niyogi as kn

quick_jit = functools.partial(jax.jit, compiler_options=supported(XLA_UNOPTIMISED))

POOL = 400_000
CUTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0], np.float32)
GRID = np.linspace(0, 1, 41, dtype=np.float32)[:, None], np.arange(41) % 2
ZERO_ONE = js.losses.ZeroOne(output="margin")
FINITE = ex.FiniteERM(lambda x: x - CUTS)
NOISY, BALANCED = ex.UnitInterval(noise=0.1), ex.UnitInterval(noise=0.5)


@quick_jit
def _draw(draw):
    return draw(jax.random.key(0, impl="rbg"), POOL)


@functools.cache
def pool(draw):
    return jax.tree.map(np.asarray, _draw(draw))


@quick_jit
def _refit(learner, loss, samples, probes):
    def losses(rows, kept):
        model = learner.fit(*(part[kept] for part in rows))
        X, y = (jnp.concatenate(parts) for parts in zip(rows, probes, strict=True))
        return model, jax.vmap(lambda x, y: loss(learner.predict(model, x), y))(X, y)

    m = samples[1].shape[1] - 1
    both = jax.vmap(losses, (None, 0))
    return jax.vmap(both, (0, None))(samples, np.arange(m) + np.arange(2)[:, None])


class Replaced(NamedTuple):
    """For each repeat. `models` and `on_probes` hold f_S and its replacement along their second axis."""

    models: np.ndarray
    training_error: np.ndarray
    cv: np.ndarray
    overlap: np.ndarray
    largest: np.ndarray
    on_probes: np.ndarray


def replace(learner, draw, m, repeats=None, probes=GRID, loss=ZERO_ONE):
    """S is the first m of m + 1 rows, and the last replaces the first."""
    repeats = repeats or POOL // (m + 1)
    samples = tuple(part[: repeats * (m + 1)].reshape(repeats, m + 1, *part.shape[1:]) for part in pool(draw))
    models, losses = jax.tree.map(np.asarray, _refit(learner, loss, samples, probes))
    change = losses[:, 0] - losses[:, 1]
    training_error, overlap = losses[:, 0, :m].mean(axis=1), change[:, 1:m].mean(axis=1)
    return Replaced(
        models, training_error, change[:, m], overlap, abs(change).max(axis=1), losses[..., m + 1 :]
    )


def last(draw, count):
    return tuple(part[-count:] for part in pool(draw))


def assert_rate(events, expected):
    low, high = binom.interval(0.9999, len(events), expected)
    assert low <= np.count_nonzero(events) <= high


def test_3_3_a_sign_learner_changes_by_1_however_rarely():
    run = replace(ex.MajorityVote(), BALANCED, 100)
    assert run.largest.max() == 1
    assert_rate(run.largest, binom.pmf(50, 99, 0.5) / 2)


def test_3_4_and_6_1_finite_erm_is_weakly_but_not_uniformly_stable():
    rates = {m: np.mean(replace(FINITE, NOISY, m).largest == 1) for m in (10, 40, 160)}
    assert rates[10] > 10 * rates[40] > 0 == rates[160]
    proved = ex.finite_class_stability(160, classifiers=5, gap=0.2)
    assert rates[160] <= proved.failure == pytest.approx(8 * math.exp(-3.2))
    assert (proved.notion, proved.beta, proved.erm) == ("weak_hypothesis", 0, True)


def test_5_1_the_risk_of_cv_stable_erm_nears_the_best():
    excess = []
    for m in (10, 40):
        run = replace(FINITE, NOISY, m)
        excess.append(NOISY.risk(CUTS[run.models[:, 0]]).mean() - 0.1)
        stable = kn.Stable(m, "cv", beta=0, failure=np.mean(run.cv != 0), range=1)
        assert excess[-1] <= stable.replace(erm=True).mean_excess_risk()
    with pytest.raises(ValueError, match="exact ERM"):
        stable.mean_excess_risk()
    assert 0 < excess[1] < excess[0] / 10


def test_3_7_the_threshold_rule_is_training_stable_at_rate_one_over_2m_only():
    m, draw = 40, ex.UnitInterval()
    run = replace(ex.ThresholdRule(), draw, m)
    # Two different thresholds disagree on the points between them.
    assert np.mean(run.models[:, 0] != run.models[:, 1]) > 0.99
    assert not run.training_error.any()
    assert not run.overlap.any()  # Remark 5.3
    risk = draw.risk(run.models[:, 0]).mean()
    assert risk == pytest.approx(1 / (2 * m), rel=0.06)
    assert_rate(run.cv, risk)  # Theorem 5.2


def test_3_11_the_memoriser_is_error_stable_and_does_not_generalise():
    m, cells = 20, (np.arange(8000, dtype=np.float32) + 0.5) / 8000
    run = replace(ex.Memoriser(), ex.UnitInterval(), m, 100, (cells[:, None], 1 * (cells >= 0.5)))
    risks = run.on_probes.mean(axis=2)
    assert 0 < abs(risks[:, 0] - risks[:, 1]).max() <= 4 / m**2
    assert not run.training_error.any()
    assert risks.min() >= 0.5 - 2 / m


def test_6_2_regularisation_is_uniformly_stable_at_rate_one_over_m():
    draw, loss, seen = ex.HalfSpace(noise=0.1), js.losses.Squared(), []
    for m in (20, 320):
        seen.append(m * replace(ex.Regularised(2.0), draw, m, 1000, last(draw, 41), loss).largest.max())
    assert seen[1] == pytest.approx(seen[0], rel=0.3)
    # Twice the removal bound 2ρ(1 + ρ)²/m at ρ = 1/strength.
    assert max(seen) <= 2 * 2 * 0.5 * 1.5**2


def test_6_3_adaboost_keeps_its_weak_learners_rate_and_stumps_have_none():
    draw, loss = ex.HalfSpace(noise=0.1), js.losses.Hinge()

    def typical(learner, m):
        return np.quantile(replace(learner, draw, m, 400, last(draw, 41), loss).largest, 0.99)

    assert 640 * typical(ex.StableAdaBoost(), 640) == pytest.approx(
        40 * typical(ex.StableAdaBoost(), 40), rel=0.3
    )
    assert typical(js.AdaBoost(5, classes=2), 160) > 0.5


def test_6_4_a_finite_language_is_learnt_at_an_exponential_rate():
    chances = np.array([0.1, 0.15, 0.25, 0.5])
    draw, words = (
        ex.Words(tuple(chances), language=(0, 1, 3)),
        (np.arange(4.0)[:, None], np.array([1, 1, 0, 1])),
    )
    for m in (10, 40):
        exact = 2 * (chances * (1 - chances) ** m) @ words[1]
        assert_rate(replace(ex.FiniteLanguage(), draw, m, probes=words).largest, exact)
        assert exact <= ex.finite_language_stability(m, rarest=0.1).failure == pytest.approx(2 * 0.9**m)


def test_corollary_5_4_is_false():
    for m in (10, 40):
        run = replace(ex.FiniteLanguage(), ex.rare_point(1 / (m + 1)), m)
        assert_rate(run.cv, (m / (m + 1)) ** m / (m + 1))
        assert m * np.mean(run.cv) == pytest.approx(1 / math.e, rel=0.25)


def test_6_5_erm_at_finite_vc_dimension_is_stable_at_rate_d_over_m():
    draw = ex.Cube(dimension=2)
    for m in (20, 160):
        run = replace(ex.SmallestBox(), draw, m, probes=last(draw, 1))
        low, high = (corner[:, 0] for corner in run.models)
        risk = np.mean(0.8**2 - np.prod(np.maximum(high - low, 0), axis=1))
        assert 3 / m < risk < 4.1 / (m + 1)
        assert_rate(run.cv, risk)
        assert not run.overlap.any()


def test_6_7_the_maximum_margin_moves_only_with_a_support_vector():
    m, draw = 20, ex.HalfSpace(gap=0.05)
    run = replace(js.SVM(alpha=0.0, classes=2), draw, m, 1000, last(draw, 200))
    assert not run.training_error.any()
    support = run.models.dual_coef != 0
    assert support.sum(axis=2).max() == 3
    # The count among m rows stands for that among m + 1: both are between 2 and 3, and barely differ.
    stable = ex.maximum_margin_stability(m, support=support.sum(axis=2).mean())
    assert stable.failure / 2 < np.mean(run.largest) <= stable.failure
    assert 0 < run.on_probes.mean() <= stable.failure / 2  # Remark 6.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ex.UnitInterval(noise=1.5), "noise must lie in"),
        (lambda: ex.Words((0.5, 0.6), (0,)), "add up to 1"),
        (lambda: ex.Words((0.5, 0.5), (2,)), "positions"),
        (lambda: js.fit(ex.ThresholdRule(), np.eye(2), [0, 1]), "one feature"),
        (lambda: js.fit(ex.MajorityVote(), [0, 1, 2], [0, 1, 2]), "two classes"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
