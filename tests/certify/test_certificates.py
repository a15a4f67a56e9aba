"""The mathematics of certificates, on tables of losses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxstab as js
from benchmarks.coverage.certificates.study import plug_in_betting
from jaxstab._certify import limits as ladder
from jaxstab._certify.bridge import Box, lipschitz_constant
from jaxstab._certify.limits import conclude, holdout, peak_capital, plan_for
from jaxstab._data.groups import Grouping

pytestmark = pytest.mark.usefixtures("x64")
ROWS = np.arange(1, 1001)
PERIODIC = np.array([15 - k > ROWS % 50 for k in range(1, 9)], float)
TENTHS = plan_for("ladder", 1000, "both", True)
exact = jax.jit(holdout, static_argnums=2)
distances_of = jax.jit(Box.distances)


@jax.jit
def ladder_alone(table):
    return ladder.bet(table[:, 100:], TENTHS, 0.025)[0]


def test_a_ladder_small_enough_to_work_by_hand():
    table = np.array([[1, 0, 1, 0], [np.nan, np.nan, 0, 0]])
    limits = jax.jit(lambda t: ladder.bet(t, TENTHS._replace(n=6, ends=(2, 4)), 0.025)[0])(table)
    gains, expected = (
        np.array([0.2375, -0.35625, -0.7125, -0.178125]),
        0.475 * (1 / 2 + 3 / 4 + 1 / 2 + 3 / 8),
    )
    assert limits.lower == pytest.approx((expected + np.log1p(gains).sum() - np.log(40)) / 1.9)
    assert limits.upper == pytest.approx((expected - np.log1p(-gains).sum() + np.log(40)) / 1.9)


@pytest.mark.parametrize(
    ("method", "lower", "upper"),
    [("progressive", 0.169139562, 0.242545027), ("ladder", 0.086183624, 0.190431385)],
)
def test_reference_values_without_reading_a_models_own_rows(method, lower, upper):
    table = np.where(np.array(TENTHS.ends)[:, None] < ROWS, PERIODIC, np.nan)
    found = conclude((table,), (), np.float64(0.05), plan_for(method, 1000, "both", True))
    np.testing.assert_allclose(found.limits[1:], [lower, upper], atol=2e-8)
    np.testing.assert_allclose(found.holdout_width, 0.195945261 - 0.095087517, atol=4e-8)


def test_reference_values_of_the_ladder_alone_and_of_the_usual_hold_out():
    np.testing.assert_allclose(ladder_alone(PERIODIC)[1:], [0.088317073, 0.189298617], atol=1e-9)
    np.testing.assert_allclose(plug_in_betting(PERIODIC[-1, 800:]), [0.099527652, 0.214225945], atol=1e-7)


def test_reference_values_of_the_bridge():
    k = np.arange(1, 17)
    weights = (0.5 + 0.4 * (-1.0) ** k / k)[:, None]
    apart = distances_of(Box(np.zeros(0), np.zeros(0), np.zeros((1000, 0)), None, 1.0), weights, 0.005)
    plan = plan_for("bridge", 1000, "both", False)
    found = conclude((abs(weights - ROWS % 10 / 10),), (apart,), np.float64(0.05), plan)
    np.testing.assert_allclose(
        [found.pad, *found.limits[1:]], [0.22465812, -0.004735086, 0.559167309], atol=1e-8
    )


def test_every_stake_ends_on_the_last_model():
    for risks in np.random.default_rng(0).random((20, 8)):
        assert ladder_alone(np.repeat(risks[:, None], 1000, axis=1)).estimate == pytest.approx(risks[-1])


@pytest.mark.parametrize(("rows", "dtype"), [(200, np.float64), (200_000, np.float32)])
def test_the_binomial_limits_are_clopper_and_pearsons(rows, dtype):
    for count in (0, 1, 7, rows // 3, rows - 1, rows):
        tails = np.array([0.025, 1e-9])
        found = jax.device_get(exact((np.arange(rows) < count).astype(dtype), tails.astype(dtype), True))
        lower = stats.beta.ppf(tails, count, rows - count + 1) if count else 0 * tails
        upper = stats.beta.isf(tails, count + 1, rows - count) if count < rows else 0 * tails + 1
        slack = np.array([lower - found.lower, found.upper - upper])
        assert np.all(slack > -2 * np.finfo(dtype).eps)
        assert np.all(slack < (1e-6 if rows == 200 else 5e-3) * (upper - lower) + 2 * np.finfo(dtype).eps)


def test_the_bettors_peak_falls_as_the_mean_rises():
    """Otherwise a refuted mean would say nothing of those below it."""
    rng, means = np.random.default_rng(0), np.linspace(0.001, 0.999, 400)
    shapes = np.exp(rng.uniform(-3, 3, (2, 200, 1)))
    peaks = jax.jit(jax.vmap(lambda p: peak_capital(p, 0.1)(means)))(rng.beta(*shapes, (200, 60)))
    assert np.diff(peaks).max() <= 1e-12 and np.median(np.ptp(peaks, axis=1)) > 0.9


def test_the_betting_limits_keep_their_level_over_all_samples_of_two_values():
    draws = np.array(list(itertools.product([0, 1], repeat=10)))
    limits = jax.jit(jax.vmap(lambda p: holdout(p, jnp.array([0.2]), False)))(0.1 + 0.9 * draws)
    chance = np.linspace(0.005, 0.995, 199)
    ones, means = draws.sum(axis=1, keepdims=True), 0.1 + 0.9 * chance
    probabilities = chance**ones * (1 - chance) ** (10 - ones)
    for misses in (np.asarray(limits.lower) > means, np.asarray(limits.upper) < means):
        assert 0.1 < (probabilities * misses).sum(axis=0).max() <= 0.2


def test_the_hold_out_is_narrower_than_the_usual_one():
    samples = np.random.default_rng(0).beta(0.3, 1.6, (40, 200))
    ours = [np.diff(exact(p, np.array([0.025]), False)[1:], axis=0) for p in samples]
    assert np.mean(ours) < 0.92 * np.mean([np.diff(plug_in_betting(p)) for p in samples])


@pytest.mark.parametrize(
    ("method", "side"), [("ladder", "both"), ("ladder", "upper"), ("progressive", "lower")]
)
def test_coverage_when_each_models_risk_is_set_against_the_rows_before_it(method, side):
    """After lucky rows the next model is worse, which would flatter an interval that pooled the blocks."""
    draws = np.random.default_rng(0).random((1000, 1000))
    luck = np.stack([draws[:, :end].mean(axis=1) > 0.5 for end in TENTHS.ends], axis=1)
    risks = np.where(luck, 0.4, 0.2)
    plan = plan_for(method, 1000, side, True)
    found = jax.vmap(lambda table: conclude((table,), (), 0.3, plan))(
        1.0 * (draws[:, None] < risks[..., None])
    )
    truth = risks[:, -1] if method == "ladder" else (np.asarray(found.weights) * risks).sum(axis=1)
    lower, upper = map(np.asarray, found.limits[1:])
    assert 0.02 < np.mean((truth < lower) | (truth > upper)) < 0.3


@pytest.mark.parametrize("size", [1, 3])
def test_distances_bound_the_populations_even_along_a_column_that_the_sample_lacks(size):
    rng = np.random.default_rng(0)
    population = np.c_[rng.uniform(10, 30, 4000), rng.random(4000) < 0.005]
    weights = rng.normal(size=(6, 3)) / 20
    weights[1] = weights[0] + [0.2, 0, 0.2]
    sample = np.repeat(population[population[:, 1] == 0][:300], size, axis=0)
    units = Grouping.of(np.arange(300 * size) // size) if size > 1 else None
    box = Box(np.array([10.0, 0]), np.array([30.0, 1]), sample, units, 1.0)
    found = distances_of(box, weights, 0.005)
    outputs = weights[:, :1] + weights[:, 1:] @ (2 * (population - box.low) / (box.high - box.low) - 1).T
    gaps = abs(outputs[:, None] - outputs)
    assert np.all(gaps.max(axis=-1) <= found.largest + 1e-12)
    assert np.all(np.sqrt(np.mean(gaps**2, axis=-1)) <= found.typical)
    # Copies within a group are no more evidence than one row.
    np.testing.assert_allclose(
        found, distances_of(box.replace(table=sample[::size], grouping=None), weights, 0.005), atol=1e-12
    )


def test_the_lipschitz_constants_hold_and_are_nearly_reached():
    L, scores = js.losses, np.linspace(-12, 12, 24_001)
    on_values = [L.Absolute(clip=2), L.Squared(clip=3), L.Huber(0.5, clip=3), L.Huber(9.0, clip=3)]
    on_logits = [L.Brier(), L.Brier(clip=0.6), L.Hinge(clip=2), L.Log(clip=8)]
    bound = [loss.replace(output="value") for loss in on_values]
    bound += [loss.replace(output="logits") for loss in on_logits]
    values = jax.jit(lambda: [jax.vmap(loss, (0, None))(scores, 1) for loss in bound])()
    for loss, curve in zip(bound, values, strict=True):
        steepest = np.abs(np.diff(curve)).max() / 1e-3 / loss.limits[1]
        assert 0.99 < steepest / lipschitz_constant(loss, js.bounds.Premises()) < 1 + 1e-9
