"""The bounds on stated constants. Most calls use a batch of three, so that each bound compiles once."""

import itertools
import json
import math
import pickle

import jax
import numpy as np
import pytest
from reference import names
from scipy.stats import binom

import jaxstab as js
from jaxstab.bounds import kutin_niyogi as kn

DELTA = 0.05
SIZES, SCALES = np.array([1e4, 1e4, 1e6]), np.array([0.0, 1, 10])


def three(value):
    return np.broadcast_to(np.asarray(value, float), 3)


def stable(n=SIZES, beta=SCALES / SIZES, failure=0.0, notion="weak_hypothesis"):
    return kn.Stable(three(n), notion, beta=three(beta), failure=three(failure), range=1, erm=True)


def variable(n, b, c, failure):
    return kn.DifferenceBounded(three(n), b=three(b), c=three(c), failure=three(failure))


def radius(bound, constants):
    return bound(constants, delta=DELTA).radius


@pytest.mark.parametrize(
    ("bound", "expected", "digits"),
    [
        (kn.Theorem44(), [0.794, 1.589, 0.874], 3),
        (kn.Explicit(), [0.0136, 0.0952, 0.0829], 4),
        (kn.CV(), [0.0224, 0.0233, 0.0023], 4),
    ],
)
def test_table_of_radii(bound, expected, digits):
    interval = bound(stable(failure=np.exp(-0.05 * SIZES)), delta=DELTA)
    np.testing.assert_allclose(interval.radius.round(digits), expected)
    np.testing.assert_allclose(sum(interval.terms.values()), interval.radius)
    assert interval.guarantee == "assumed"
    np.testing.assert_array_equal(interval.vacuous, interval.radius >= 0.5)


def test_radii_invert_the_printed_tails():
    m, scale, beta = SIZES, SCALES, SCALES / SIZES
    uniform = stable(notion="uniform_hypothesis")
    tails = [
        2 * np.exp(-((radius(kn.Theorem32(), uniform) - beta) ** 2) * m / (2 * (scale + 1) ** 2)),
        2 * np.exp(-2 * (radius(kn.McDiarmid(), uniform) - beta) ** 2 * m / (2 * scale + 1) ** 2),
        4 * np.exp(-(radius(kn.Theorem45(), stable()) ** 2) * m / (160 * (2 * scale + 1) ** 2)),
        4 * np.exp(-(radius(kn.Theorem46(), stable()) ** 2) * m / (160 * (2 * scale + 3) ** 2)),
        4 * np.exp(-(radius(kn.Theorem29(), variable(m, 1, 3 / m, 0)) ** 2) * m / (40 * 3**2)),
    ]
    np.testing.assert_allclose(tails, DELTA)


def test_theorem_4_4_is_wider_than_the_range_below_6310_rows():
    interval = kn.Theorem44()(stable([6310, 6311, 25_241], 0), delta=DELTA)
    assert (interval.radius > 1).tolist() == [True, False, False]
    assert interval.vacuous.tolist() == [True, True, False]


def raised(interval):
    members = (jax.tree.map(lambda leaf, k=k: leaf[k], interval) for k in range(3))
    return [names(member, fails=True) for member in members]


def test_each_premise_is_named_when_it_fails():
    interval = kn.Theorem44()(stable([1e6, 2, 1e6], 0, [1e-12, 2e-4, 0.5]), delta=DELTA)
    assert raised(interval) == [
        {"too-few-rows"},
        {"above-t-max"},
        {"below-t-min", "above-t-max", "too-few-rows"},
    ]
    assert np.isposinf(interval.radius).all()
    interval = kn.Theorem29()(
        variable([1e6, 2, 1e6], 1, [1e-6, 0.5, 1e-6], [1e-12, 2e-4, 1e-20]), delta=DELTA
    )
    assert raised(interval) == [{"too-few-rows"}, {"above-t-max"}, set()]


def test_wherever_the_premises_hold_the_explicit_forms_prove_the_theorems():
    rng, held = np.random.default_rng(0), 0
    pairs = [(kn.Theorem44(), "training"), (kn.Theorem45(), "weak_hypothesis"), (kn.Theorem46(), "erm")]
    for _ in range(40):
        m, beta, eta = 10 ** rng.uniform([[0.5], [-7], [-25]], [[6], [-0.5], [-2]], (3, 3))
        constants, x = stable(m, beta, eta), variable(m, 1, beta, eta)
        assert np.all(radius(kn.Deviation(), x) <= radius(kn.Theorem29(), x))
        for theorem, premise in pairs:
            tau = radius(theorem, constants)
            assert np.all(radius(kn.Explicit(premise=premise), constants) <= tau)
            held += np.isfinite(tau).sum()
    assert 150 < held < 330


def cv_form(m, nu, q, delta):
    """The radius at q = 2, and the least of those at the orders q."""
    c, chaining = 2 ** (1 - 2 / q), np.minimum(np.sqrt((q - 1) * m), (q - 1) * math.ceil(math.log2(m)))
    higher = delta ** (-1 / q) * ((1 + c + c**2 * chaining) * nu(q) + c / 2 * np.sqrt((q - 1) / m))
    return (2 * nu(2) + math.hypot(0.5 / math.sqrt(m), nu(2))) / math.sqrt(delta), higher.min()


@pytest.mark.parametrize("delta", [0.05, 1e-6])
def test_optimised_radii_are_the_least_of_a_fine_grid(delta):
    ms, betas, etas = [1e4, 1e5, 1e6], [1e-5, 1e-6, 1e-4], [1e-12, 1e-30, 1e-8]
    first = delta / (1 + np.exp(-np.linspace(-12, 25, 20_000)))
    expected = []
    for m, beta, eta in zip(ms, betas, etas, strict=True):
        root = np.sqrt(np.log(2 / first) / (2 * m))
        explicit = [
            np.min(beta + eta + (1 + k * m * beta) * root + j * m * eta / (delta - first))
            for k, j in [(6, 3), (4, 2), (4, 2)]
        ]
        deviation = np.min(2 * m * beta * root + m * (1 - beta) * eta / (delta - first))

        def nu(q, beta=beta, eta=eta):
            return ((1 - eta) * beta**q + eta) ** (1 / q)

        expected.append([*explicit, min(cv_form(m, nu, np.linspace(2, 40, 20_000), delta)), deviation])
    bounds = [kn.Explicit(premise=premise) for premise in ("training", "weak_hypothesis", "erm")] + [kn.CV()]
    found = [bound(stable(ms, betas, etas), delta=delta).radius for bound in bounds]
    found.append(kn.Deviation()(variable(ms, 1, betas, etas), delta=delta).radius)
    np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-5)


def majority_vote(m, p):
    """Exactly, for labels that are 1 with chance p: each count's probability and gap, and η(0)."""
    ones = np.arange(m + 1)
    gap = np.where(2 * ones > m, ones / m - p, p - ones / m)
    return binom.pmf(ones, m, p), gap, 2 * p * (1 - p) * binom.pmf(m // 2, m - 1, p)


@pytest.mark.parametrize(
    "bound",
    [kn.Theorem44(), kn.Theorem45(), kn.Theorem46(), kn.CV()]
    + [kn.Explicit(premise=premise) for premise in ("training", "weak_hypothesis", "erm")],
    ids=repr,
)
def test_bounds_cover_for_the_majority_vote(bound):
    m, chances = 100_000, [0.3, 0.485, 0.5]
    exact = [majority_vote(m, p) for p in chances]
    radii = radius(bound, stable(m, 0, [eta for *_, eta in exact]))
    assert radii[0] < 0.5
    for (mass, gap, _), width in zip(exact, radii, strict=True):
        assert mass[abs(gap) > width].sum() <= DELTA
    if isinstance(bound, kn.Explicit):
        mass, gap, _ = exact[0]
        assert mass[abs(gap) > radii[0] / 2].sum() > DELTA


@pytest.mark.parametrize("bound", [kn.McDiarmid(), kn.Theorem32()], ids=repr)
def test_uniform_bounds_cover_for_the_mean_in_absolute_loss(bound):
    m = 1000
    mean = np.arange(m + 1) / m
    gap = 0.3 * (1 - mean) + 0.7 * mean - 2 * mean * (1 - mean)
    width = radius(bound, stable(m, 1 / m, notion="uniform_hypothesis"))[0]
    assert width < 0.2
    assert binom.pmf(np.arange(m + 1), m, 0.3)[abs(gap) > width].sum() <= DELTA


def test_a_mean_with_a_rare_jump_is_covered_only_by_paying_for_it():
    m, cuts = 1000, np.array([650, 560, 520])
    mass, ones = binom.pmf(np.arange(m + 1), m, 0.5), np.arange(m + 1)
    X = ones / m + (ones > cuts[:, None])
    errors = abs(X - (X @ mass)[:, None])

    def missed(bound, failure):
        return (errors > radius(bound, variable(m, 1 + 1 / m, 1 / m, failure))[:, None]) @ mass

    failure = binom.pmf(cuts, m - 1, 0.5) / 2
    assert missed(kn.Deviation(), failure).max() <= DELTA < missed(kn.Deviation(), 0)[2]
    assert missed(kn.Theorem29(), failure).max() <= DELTA < missed(kn.Theorem29(), 0)[2]


def test_conversions_hold_for_random_learners_by_enumeration():
    """Each learner is a random table of costs for every multiset of m rows out of three points."""
    m, rng = 4, np.random.default_rng(0)
    rows = np.array(list(itertools.product(range(3), repeat=m + 1)))
    sample, replaced = rows[:, :m], rows[:, 1:]

    for _ in range(20):
        p = rng.dirichlet([0.5, 1, 5])
        table, mass = rng.random((m + 1, m + 1, 3)) ** 4, p[rows].prod(axis=1)
        f, g = (table[(S == 0).sum(axis=1), (S == 1).sum(axis=1)] for S in (sample, replaced))
        on_rows = np.take_along_axis(f - g, rows, 1)
        cv, overlap, risk = on_rows[:, -1], on_rows[:, 1:-1].mean(axis=1), (f - g) @ p
        errors = [np.take_along_axis(h, S, 1).mean(axis=1) for h, S in ((f, sample), (g, replaced))]
        gap, training = f @ p - errors[0], errors[0] - errors[1]
        assert mass @ gap == pytest.approx(mass @ cv)  # Lemma 4.1

        def rate(change, beta, mass=mass):
            return min(mass @ (abs(change) > beta), 1)

        beta = rng.uniform(0, 0.3)
        both = kn.Stable(m, "training", beta=beta, failure=max(rate(cv, beta), rate(overlap, beta)), range=1)
        assert both.failure <= rate(abs(f - g).max(axis=1), beta) + 1e-12  # Observation 3.15
        assert abs(mass @ gap) <= both.mean_gap()
        first, second = both.risk_differences(alpha=0.1), both.training_error_differences()
        for change, x in [(risk, first), (training, second), (risk - training, first - second)]:
            assert rate(change, x.c) <= x.failure + 1e-12
            assert abs(change).max() <= x.b
        nu = math.sqrt(mass @ cv**2)
        assert math.sqrt(mass @ gap**2) <= 2 * nu + math.hypot(0.5 / math.sqrt(m), nu)


def test_conversions_give_the_constants_of_the_proof_of_theorem_4_4():
    m, beta, eta, M = 100, 0.03, 1e-5, 2
    training = kn.Stable(m, "training", beta=beta, failure=eta, range=M, estimate=0.2, spent=0.001)
    assert training.mean_gap() == pytest.approx(beta + eta * M)
    gap = training.risk_differences(alpha=1 / m) - training.training_error_differences()
    assert (gap.b, gap.c, gap.failure) == pytest.approx((2 * M, 3 * beta + 3 * M / m, (2 * m + 1) * eta))
    assert (gap.range, gap.estimate, gap.spent) == ((-M, M), None, 0.002)
    assert training.replace(notion="weak_hypothesis").risk_differences().c == beta


def test_removal_stability_doubles_and_leaves_its_estimate_behind():
    removal = js.Constants(
        100, range=(0, math.inf), largest_loss=3, uniform=0.01, estimate=0.4, guarantee="proved"
    )
    interval = kn.McDiarmid()(removal, delta=DELTA, side="upper")
    assert interval.radius == pytest.approx(0.02 + (4 + 3) * math.sqrt(math.log(1 / DELTA) / 200))
    assert (interval.guarantee, names(interval)) == ("proved", {"no-centre"})
    assert kn.constants(removal, "cv", delta=DELTA, erm=True).guarantee == "assumed"


def test_a_curve_gives_its_best_point_and_all_points_bound_the_cv_moment():
    betas, etas = np.array([1e-4, 0, 1e-2]), np.array([1e-9, 0.9, 1e-30])
    curve = kn.StableCurve(1e4, "training", beta=betas, failure=etas, range=1, estimate=0.3)
    points = stable(1e4, betas, etas)
    for bound in (kn.Explicit(), kn.Theorem44()):
        assert radius(bound, curve) == pytest.approx(radius(bound, points).min())
    interval = kn.CV()(curve, delta=DELTA)
    nu = math.sqrt(0.9 * 1e-8 + 1e-9 * 1e-4)
    assert interval.radius == pytest.approx((2 * nu + math.hypot(0.005, nu)) / math.sqrt(DELTA))
    assert interval.radius < radius(kn.CV(), points).min()
    assert (interval.lower, interval.upper) == (0.3 - interval.radius, 0.3 + interval.radius)
    assert (curve.at(5e-3).failure, curve.mean_gap()) == (1e-9, 1e-4 + 1e-9)
    assert pickle.loads(pickle.dumps(curve)) == js.from_dict(json.loads(json.dumps(curve.to_dict()))) == curve


def test_optimize_and_gradients_inside_jit_in_float32():
    @jax.jit
    @jax.value_and_grad
    def width(beta):
        constants = kn.Stable(1e4, "cv", beta=beta, failure=0.0, range=1)
        return js.optimize(kn.CV(), constants, delta=1e-6)(constants, delta=1e-6).radius

    def exact(beta):
        return min(cv_form(1e4, lambda q: beta, np.linspace(2, 40, 20_000), 1e-6))

    np.testing.assert_allclose(width(1e-5), [exact(1e-5), (exact(1.001e-5) - exact(1e-5)) / 1e-8], rtol=2e-3)
    value, slope = width(-1.0)
    assert np.isposinf(value)
    assert np.isnan(slope)


def test_parameters_outside_their_domain_are_flagged():
    for bound in (kn.CV(q=[1.9, math.inf, 2]), kn.Explicit(split=[0, 1, 0.5])):
        assert raised(bound(stable(), delta=DELTA)) == [{"outside-domain"}, {"outside-domain"}, set()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: radius(kn.Theorem44(), stable(notion="cv")), "does not imply. The bound CV applies"),
        (lambda: radius(kn.Theorem45(), stable(notion="training")), "needs weak_hypothesis"),
        (lambda: radius(kn.Theorem32(), stable()), "needs uniform_hypothesis"),
        (lambda: radius(kn.CV(), stable(notion="weak_error")), "bounds no generalisation error"),
        (lambda: radius(kn.Explicit(), stable(notion="overlap")), "needs training"),
        (lambda: radius(kn.Theorem46(), stable().replace(erm=False)), "minimises the training error"),
        (lambda: radius(kn.CV(), js.Constants(100, range=1, beta={2: 0.1})), "1-NN on random labels"),
        (lambda: radius(kn.CV(), js.Constants(9, range=1, beta={math.inf: 0}, sampled_sup=True)), "1-NN"),
        (lambda: radius(kn.CV(), js.Constants(100, range=(0, math.inf), uniform=0.1)), "finite range"),
        (lambda: kn.Stable(100, "cv", beta=0, failure=0), "finite range"),
        (lambda: kn.Stable(100, "cv", beta=0, range=1), "needs failure="),
        (lambda: stable(failure=0.1, notion="uniform_hypothesis"), "never fails"),
        (lambda: stable(failure=2), "failure must be from 0 to 1"),
        (lambda: stable().centred(1.5), "outside the loss's range"),
        (lambda: stable(notion="hypothesis"), "notion must be one of"),
        (lambda: stable(notion="cv").implied("weak_error"), "Pass alpha="),
        (lambda: kn.StableCurve(9, "cv", beta=[0, 1], failure=[0.5], range=1), "the same points"),
        (lambda: variable(9, 1, 0, 0) + variable(10, 1, 0, 0), "the same rows"),
    ],
)
def test_what_does_not_apply_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
