"""The bounds' values, their optimiser, and how they behave under JAX's transformations."""

import json
import math
import pickle

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_diabetes

import jaxstab as js
from jaxstab import bounds
from jaxstab._core.flags import Kind
from jaxstab._core.pytree import evolve
from jaxstab._results.moments import Pairs
from jaxstab.bounds import Bernstein, BousquetElisseeff, EfronStein, Moment, RelaxedEfronStein, SecondMoment
from jaxstab.bounds._constants import norm_at

LOG_80 = math.log(80)


@pytest.fixture(scope="module")
def diabetes():
    """Ridge with alpha=1 and a free intercept, from the hat matrix."""
    X, y = load_diabetes(return_X_y=True)
    n, A = len(y), np.c_[np.ones(len(y)), X / X.std(axis=0)]
    hat = A @ np.linalg.solve(A.T @ A + np.diag([0.0] + [1.0] * 10), A.T)
    m, off = 1 - np.diag(hat), ~np.eye(n, dtype=bool)
    t, c = (y - hat @ y) / np.sqrt(m), off * hat / np.sqrt(np.outer(m, m))
    step = c * (t[:, None] + c * t) / (1 - c**2)
    losses, D = t**2 / m, step * (2 * t + step) / m
    influence = D.sum(axis=1) / (n - 1)
    changes, orders = (losses - losses.mean()) / (n - 1) - influence, (1.0, 2.0, 4.0, 8.0, 16.0, math.inf)
    return js.Stability(
        losses=losses,
        estimate=losses.mean(),
        variance=losses.var(ddof=1),
        betas=np.array([np.linalg.norm(D[off], q) / off.sum() ** (1 / q) for q in orders]),
        cross=(D * D.T)[off].mean(),
        cross_error=np.float64(0),
        influence=influence,
        deleted_changes=changes,
        v_del=np.sum(changes**2),
        pairs=Pairs(n),
        n=n,
        orders=orders,
        range=(0.0, math.inf),
    )


def stated(**changes):
    known = {
        "range": (0, 1),
        "estimate": 0.3,
        "beta": {2: 1e-4, 8: 3e-4},
        "uniform": 1e-3,
        "spread": {2: 0.2},
    }
    return js.Constants(**{"n": 5000, **known, **changes})


def epsilon(a, theta, mean, v, c):
    return LOG_80 / a + a / (1 - theta) * (mean + a**2 * v / (2 * (theta - c * a**2)))


def least_epsilon(mean, v, c):
    def at(log_a):
        a = math.exp(log_a)
        return minimize_scalar(
            lambda t: epsilon(a, t, mean, v, c), bounds=(c * a**2, 1), options={"xatol": 1e-9}
        ).fun

    top = -math.log(max(c, math.sqrt(v / LOG_80))) / 2
    return minimize_scalar(at, bounds=(top - 8, top - 1e-9)).fun


def names(result):
    return [finding.name for finding in result.findings if finding.fails]


def test_reference_values_on_diabetes(diabetes):
    interval = EfronStein()(diabetes, delta=0.05)
    assert interval.terms == pytest.approx({"I": 968.228, "II": 42.990, "III": 21.80668}, rel=2e-6)
    assert (interval.lower, interval.upper) == pytest.approx((3000.00976 - 1033.024, 3000.00976 + 1033.024))
    assert (interval.guarantee, interval.ok, type(interval.radius)) == ("plug-in", True, np.float64)
    assert EfronStein(a=0.005, theta=0.2)(diabetes, delta=0.05).radius == pytest.approx(2015.947)
    assert SecondMoment()(diabetes, delta=0.05).radius == pytest.approx(1056.582)


def test_optimize_follows_a_falling_path_from_the_given_parameters(diabetes):
    start = EfronStein(a=0.005, theta=0.2)
    best = js.optimize(start, diabetes, delta=0.05)
    np.testing.assert_allclose([best.a, best.theta], [[0.0077285, 0.17413], [0.17120, 0.17074]], rtol=1e-4)
    path = js.optimize(start, diabetes, delta=0.05, path=True)
    np.testing.assert_allclose([path.a[0], path.theta[0]], [[0.005] * 2, [0.2] * 2])
    radii = path(diabetes, delta=0.05).radius
    assert np.all(np.diff(radii) < 1e-9) and radii[-1] == pytest.approx(1033.024)


def test_a_given_parameter_is_held(diabetes):
    held = EfronStein(a=0.005)(diabetes, delta=0.05).terms["I"]
    proxy = EfronStein().proxies(diabetes, delta=0.05)
    mean, v, c = proxy.mean[0], proxy.v[0], proxy.c[0]
    assert (mean, c) == pytest.approx((diabetes.v_del, np.max(diabetes.deleted_changes**2) / 3))
    assert held == pytest.approx(epsilon(0.005, np.linspace(c * 0.005**2, 1, 10**5)[1:-1], mean, v, c).min())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reference_optima_and_degenerate_cases_at_every_scale(dtype):
    scale = np.array([[1e-6], [1.0], [1e6]])
    table = np.array([[1e-3, 1e-7, 1e-5], [2e-4, 5e-6, 3e-3], [1e-3, 0, 0], [0, 1e-5, 0], [0, 0, 0]])
    proxy = tuple(
        (column * scale**power).astype(dtype) for column, power in zip(table.T, (2, 4, 2), strict=True)
    )
    constants = js.Constants(100, beta={1: 0}, proxy=proxy)
    best = js.optimize(EfronStein(), constants, delta=0.05)
    interval = best(constants, delta=0.05)
    least = [0.18089332, 0.42682506, 2 * math.sqrt(LOG_80 * 1e-3), least_epsilon(0, 1e-5, 0), 0]
    assert interval.ok.all() and interval.radius.dtype == dtype
    np.testing.assert_allclose(interval.terms["I"], scale * least, rtol=1e-6)
    np.testing.assert_allclose(best.a[:, :2, 0], [39.530, 12.0785] / scale, rtol=1e-4)
    np.testing.assert_allclose(best.theta[:, :2, 1], [[0.22562, 0.69997]] * 3, rtol=1e-4)


def test_measured_proxies_keep_their_digits_in_float32(diabetes):
    scale = np.array([1e-10, 1e4])

    def scaled(leaf, power=1):
        return np.multiply.outer(scale**power, leaf).astype(np.float32)

    squares = {name: scaled(getattr(diabetes, name), 2) for name in ("variance", "v_del")}
    interval = EfronStein()(evolve(jax.tree.map(scaled, diabetes), **squares), delta=0.05)
    np.testing.assert_allclose(interval.terms["II"], 42.99006 * scale, rtol=1e-5)
    np.testing.assert_allclose(interval.radius, 1033.0243 * scale, rtol=1e-5)


def test_optimum_matches_a_grid_and_never_exceeds_the_relaxation():
    mean, v, c, b = 10 ** np.random.default_rng(0).uniform([-6, -12, -8, -4], [-2, -4, -2, -1], (60, 4)).T
    constants = js.Constants(100, beta={1: 0}, proxy=(mean, v, c, b))
    best, relaxed = (bound(constants, delta=0.05).terms["I"] for bound in (EfronStein(), RelaxedEfronStein()))

    a = np.geomspace(1e-3, 1, 20_000)[:, None] / np.maximum(b, np.sqrt(c) * (1 + 1e-9))
    room, tail = 1 - c * a**2, a**2 * v / 2
    theta = c * a**2 + tail * room / (tail + np.sqrt(tail**2 + tail * room * mean))
    np.testing.assert_allclose(best, epsilon(a, theta, mean, v, c).min(axis=0), rtol=1e-5)
    assert np.all(best <= relaxed) and np.any(np.argmin(epsilon(a, theta, mean, v, c), axis=0) == len(a) - 1)

    a = np.geomspace(1, 1e4, 40_000)[:, None]
    lemma = 2 * np.sqrt((mean + a**2 * v / 2) * LOG_80) + np.maximum(b, a * c + 1 / a) * LOG_80
    np.testing.assert_allclose(relaxed, lemma.min(axis=0), rtol=2e-4)


def test_outer_gradients_obey_the_envelope_theorem_also_on_the_edge(x64):
    def radius(logs):
        mean, v, c, b, delta = jax.numpy.exp(logs)
        constants = js.Constants(100, beta={1: 0.0}, proxy=(mean, v, c, b))
        return js.optimize(EfronStein(), constants, delta=delta)(constants, delta=delta).radius

    points = np.log([[1e-3, 1e-7, 1e-5, 1e-3, 0.05], [1e-3, 1e-7, 1e-5, 0.1, 0.05]])
    steps = 1e-4 * np.concatenate([np.zeros((1, 5)), np.eye(5), -np.eye(5)])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(radius)))(
        (points[:, None] + steps).reshape(-1, 5)
    )
    values, gradients = np.reshape(values, (2, 11)), np.reshape(gradients, (2, 11, 5))[:, 0]
    np.testing.assert_allclose(gradients, (values[:, 1:6] - values[:, 6:]) / 2e-4, rtol=1e-4, atol=1e-7)
    assert gradients[1, 3] > 0.1


def test_parameters_outside_the_domain_fail_with_nan_gradients():
    constants = js.Constants(100, estimate=0.5, beta={1: 0}, proxy=(1e-3, 1e-7, 1e-4, 0.02))

    def radius(bound):
        interval = bound(constants, delta=0.05)
        return interval.radius, interval

    a, theta = np.float32([20, -1, 0, 51, 40, 20, np.nan]), np.float32([0.3, 0.3, 0.3, 0.9, 0.15, 1, 0.3])
    gradient, interval = jax.jit(jax.vmap(lambda a, t: jax.grad(radius, has_aux=True)(EfronStein(a, t))))(
        a, theta
    )
    slope = (epsilon(20.001, 0.3, 1e-3, 1e-7, 1e-4) - epsilon(19.999, 0.3, 1e-3, 1e-7, 1e-4)) / 0.001
    assert float(gradient.a[0]) == pytest.approx(slope, rel=1e-4)
    gradient, interval = jax.device_get((gradient, interval))
    assert interval.ok.tolist() == [True] + [False] * 6 and names(interval) == ["outside-domain"]
    assert np.isposinf([interval.radius[1:], interval.upper[1:], -interval.lower[1:]]).all()
    assert np.isnan([gradient.a[1:], gradient.theta[1:]]).all()


def test_efron_stein_from_stability_uses_the_best_envelope():
    constants = js.Constants(5000, range=1, beta={2: 1e-4, 4: 2e-4, 8: 3e-4, 16: 5e-4}, uniform=0.01)
    growth = EfronStein().growth(constants, delta=0.05)
    q, y = growth.q, growth.moments[1]
    np.testing.assert_allclose(y[[0, 1, 3, -1]], 4 * 5000 * np.array([2e-4, 3e-4, 5e-4, 0.01]) ** 2)
    assert growth.moments[0, 0] == pytest.approx(4 * 5000 * (2**0.5 / 2 / 5000 + 2e-4) ** 2)
    envelope = np.maximum(np.sqrt(q * growth.u[:, None]), q * growth.w[:, None])
    assert np.all(growth.moments <= envelope * (1 + 1e-12))

    splits = [(np.max(y[:k] ** 2 / q[:k], initial=0), np.max(y[k:] / q[k:], initial=0)) for k in range(34)]
    least = min(least_epsilon(5000 * 1e-8, 2 * (u + w**2), math.e / 2 * w) for u, w in splits)
    assert EfronStein()(constants, delta=0.05).terms["II"] == pytest.approx(least, rel=1e-4)


def test_efron_stein_needs_a_limit_at_every_order():
    constants = js.Constants(5000, beta={2: 1e-4}, spread={2: 0.2})
    interval = EfronStein(a=10, theta=0.5)(constants, delta=0.05)
    assert interval.radius == math.inf and names(interval) == ["unbounded-moments"]
    interval = EfronStein(a=10, theta=0.5)(constants.replace(growth=(1e-8, 1e-4)), delta=0.05)
    assert interval.terms["I"] == pytest.approx(epsilon(10, 0.5, 5000 * 1.4e-4**2, 4e-8, math.e / 2 * 1e-4))


@pytest.mark.parametrize(("side", "tails"), [("both", 2), ("upper", 1)])
def test_formulas(side, tails):
    def radius(bound, **changes):
        return bound(
            stated(beta_before={2: 2e-4, 8: 5e-4}, spent=0.01, **changes), delta=0.05, side=side
        ).radius

    n, log_term = 5000, math.log(tails / 0.01)
    assert radius(SecondMoment()) == pytest.approx((math.sqrt(0.04 / n + 4e-8) + 1e-4) / 0.2)
    assert radius(Bernstein(split=0.25)) == pytest.approx(
        math.sqrt(0.08 * log_term / n) + log_term / (3 * n) + (2**0.5 * 2e-4 + 1e-4) / 0.03**0.5
    )
    s_8 = min(0.2**0.25, 2**0.75 / 2)
    assert radius(Moment(q=8)) == pytest.approx(
        0.04**-0.125 * (3e-4 + s_8 * math.sqrt(7 / n) + 7 * 13 * 2**1.5 * 5e-4)
    )
    assert radius(BousquetElisseeff()) == pytest.approx(
        1e-3 + 21 * math.sqrt(math.log(tails / 0.04) / (2 * n))
    )
    stable = {"proxy": (1e-3, 0, 0), "uniform": 0}
    limit = 2 * (math.log(2 * tails / 0.04) / 50 + 50 * 1e-3 / 0.9)
    assert radius(EfronStein(a=50, theta=0.1), **stable) == pytest.approx(limit)


@pytest.mark.parametrize(
    ("bound", "name", "grid"),
    [(Bernstein, "split", np.linspace(1e-4, 1 - 1e-4, 4000)), (Moment, "q", np.geomspace(2, 64, 4001))],
)
def test_one_parameter_optima_match_a_grid(bound, name, grid):
    rng = np.random.default_rng(1)
    beta = np.cumprod(10 ** rng.uniform([-9, 0, 0, 0], [-3, 0.5, 0.5, 0.5], (30, 4)), axis=1).T
    spread = np.cumprod(10 ** rng.uniform([-2, 0, 0], [-1, 0.3, 0.3], (30, 3)), axis=1).T
    constants = stated(
        beta=dict(zip((2, 4, 8, 16), beta, strict=True)), spread=dict(zip((2, 4, 8), spread, strict=True))
    )
    on_grid = bound(**{name: grid[:, None]})(constants, delta=0.001).radius.min(axis=0)
    np.testing.assert_allclose(bound()(constants, delta=0.001).radius, on_grid, rtol=2e-4)


def test_interpolated_norms_are_upper_limits_and_exact_for_an_indicator():
    orders, wanted = (1.0, 2.0, 8.0, math.inf), np.float32([1, 1.5, 2, 3, 7.9, 8, 50])
    between = jax.jit(norm_at)
    for values, tight in [(np.random.default_rng(0).lognormal(size=50), False), (np.arange(50) < 3, True)]:
        norms = {q: np.linalg.norm(values, q) / 50 ** (1 / q) for q in (*orders, *wanted.tolist())}
        limits, exact = np.asarray(between({q: norms[q] for q in orders}, wanted)), [norms[q] for q in wanted]
        assert np.all(limits * (1 + 1e-6) >= exact) and np.allclose(limits, exact, rtol=1e-5) == tight


def test_a_sample_hands_on_its_failure_and_its_lack_of_guarantee(diabetes):
    flags = diabetes._flags.add(Kind("broken", "No fit without {rows}", "Mend it."), np.arange(442) == 3)
    failed = evolve(diabetes, _flags=flags, betas=diabetes.betas * np.nan, guarantee="none")
    for source in (failed, stated(n=442, range=None).centred(failed)):
        interval = SecondMoment()(source, delta=0.05)
        assert (interval.guarantee, interval.lower, interval.upper) == ("none", -math.inf, math.inf)
        assert [(finding.name, finding.rows) for finding in interval.findings] == [("broken", (3,))]
    assert stated(n=442).centred(diabetes).guarantee == "assumed"
    assert names(stated(n=442).centred(diabetes)) == ["out-of-range"]
    with pytest.raises(ValueError, match="the sample has 442"):
        stated().centred(diabetes)


def test_any_object_with_constants_serves_and_a_sample_maximum_weakens_it():
    class Simulation:
        def constants(self, delta):
            known = {"beta": {2: 1e-3, math.inf: 2e-3}, "sampled_sup": True, "guarantee": "simulated"}
            return js.Constants(1000, range=1, spent=delta / 10, **known)

    interval = SecondMoment()(Simulation(), delta=0.05)
    assert interval.radius == pytest.approx((math.sqrt(0.25e-3 + 1e-6) + 1e-3) / math.sqrt(0.045))
    assert (interval.guarantee, interval.delta, interval.lower) == ("simulated", 0.05, -interval.radius)
    assert [finding.name for finding in interval.findings] == ["no-centre"]
    assert BousquetElisseeff()(Simulation(), delta=0.05).guarantee == "plug-in"


def test_one_side_and_vacuity():
    interval = SecondMoment()(stated(), delta=0.05, side="lower")
    assert (interval.lower, interval.upper, interval.vacuous) == (0.3 - interval.radius, 1, False)
    wide = SecondMoment()(js.Constants(10, range=(0, math.inf), largest_loss=2, uniform=0.1), delta=0.05)
    assert wide.vacuous and wide.ok and any("vacuous" in advice for advice in wide.advice)


def test_traced_faults_are_flagged():
    def bound(beta, spent, split):
        return Bernstein(split)(stated(uniform=beta, spent=spent), delta=0.05)

    cases = np.float32([[1e-3, 0, 0.5], [-1, 0, 0.5], [np.nan, 0, 0.5], [1e-3, 0.06, 0.5], [1e-3, 0, 1]])
    intervals = jax.device_get(jax.jit(jax.vmap(bound))(*cases.T))
    found = [names(jax.tree.map(lambda leaf, k=k: leaf[k], intervals)) for k in range(5)]
    assert found == [[], ["bad-constant"], ["bad-constant"], ["delta-spent"], ["outside-domain"]]


def test_new_values_trace_nothing(capsys):
    # A list of traces would be an outer variable that changes, and so ask for a new one.
    class Counted(SecondMoment):
        def terms(self, *arguments):
            print("traced")
            return super().terms(*arguments)

    radii = {Counted()(stated(n=n, uniform=1 / n), delta=5 / n).radius for n in (100, 200, 10**12)}
    assert (len(radii), capsys.readouterr().out) == (3, "traced\n")


def test_applicable_bounds(diabetes):
    assert list(bounds.applicable(diabetes)) == ["efron_stein", "second_moment", "moment"]
    assert len(bounds.applicable(stated())) == 5
    assert list(bounds.applicable(stated(uniform=None, averaged=True))) == [
        "second_moment",
        "bernstein",
        "moment",
    ]
    assert bounds.applicable(js.Constants(10, range=1)) == {}


def test_rows_needed_inverts_the_radius():
    def radius_at(n):
        return (math.sqrt(0.25 / n + 1 / n**2) + 1 / n) / math.sqrt(0.05)

    def needed(uniform):
        return bounds.rows_needed(
            SecondMoment(), lambda n: js.Constants(n, range=1, uniform=uniform(n)), radius=0.01, delta=0.05
        )

    n = needed(lambda n: 1 / n)
    assert radius_at(n) <= 0.01 < radius_at(n - 1)
    with pytest.raises(ValueError, match="must fall with n"):
        needed(lambda n: 0.01)


def test_constants_can_be_stored():
    constants = stated(beta={2: 0.1, math.inf: 0.2}, proxy=(1, 2, 3), growth=((1, 2), (3, 4)))
    assert js.from_dict(json.loads(json.dumps(constants.to_dict(), allow_nan=False))) == constants
    assert pickle.loads(pickle.dumps(constants)) == constants
    assert repr(stated(spread=None)).startswith("Constants(n=5000, range=(0, 1), estimate=0.3")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stated(n=1), "n must be at least 2"),
        (lambda: stated(beta=0.1), "must map orders"),
        (lambda: stated(beta={2: -0.1}), "beta must hold numbers of at least 0"),
        (lambda: stated(uniform=math.nan), "uniform must hold"),
        (lambda: stated(range=(1, 0)), "low < high"),
        (lambda: stated(proxy=(1, 2)), r"\(EV, v, c\)"),
        (lambda: stated(guarantee="certain"), "guarantee must be one of"),
        (lambda: EfronStein(a=[1, 2, 3]), "a pair for terms I and II"),
        (lambda: EfronStein(source="guess"), "source must be one of"),
        (lambda: EfronStein(source="measured")(stated(), delta=0.05), "js.stability"),
        (lambda: EfronStein()(stated(averaged=True), delta=0.05), "not its average"),
        (lambda: Bernstein()(stated(range=None), delta=0.05), "finite range"),
        (lambda: BousquetElisseeff()(stated(uniform=None), delta=0.05), "uniform stability"),
        (lambda: SecondMoment()(stated(), delta=1.5), "delta must be"),
        (lambda: SecondMoment()(stated(), delta=0.05, side="left"), "side must be"),
        (lambda: SecondMoment()(stated(spent=0.05), delta=0.05), "have spent"),
        (lambda: SecondMoment()({"n": 5}, delta=0.05), "takes js.Constants"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_samples_constants_cannot_be_edited_to_negative_ones(diabetes, x64):
    measured = SecondMoment().read(diabetes, 0.05)
    with pytest.raises(ValueError, match="beta must hold numbers of at least 0"):
        measured.replace(beta={2: -1.0})
    is_ok = jax.jit(lambda beta: SecondMoment()(measured.replace(beta={2: beta}), delta=0.05).ok)
    assert is_ok(1.0) and not is_ok(-1.0)
