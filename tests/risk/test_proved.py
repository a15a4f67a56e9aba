"""Proved constants against searched worst cases, their coverage by enumeration, and their refusals."""

import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, multinomial

import jaxstab as js
from jaxstab._data.tables import read_table
from jaxstab._risk.proved import narrowest_interval
from jaxstab.bounds import Premises, SecondMoment
from jaxstab.losses import Absolute, Hinge, Log, Squared, ZeroOne

UNIT = Premises(x_norm=1, y_bound=1)
X = np.array([[0.6, 0.8], [1.0, 0.0], [0.0, -0.5], [-0.3, 0.1], [0.5, 0.5]])
LABELS = np.array([0, 1, 1, 0, 1])


def ridge(alpha):
    return js.Ridge(alpha, intercept=False)


def kernel_ridge(alpha):
    return js.KernelRidge(alpha, kernel=js.kernels.RBF(0.5), intercept=False)


def logistic(alpha, classes=2):
    return js.Logistic(alpha, intercept=False, classes=classes)


def svm(alpha):
    return js.SVM(alpha, kernel=js.kernels.Linear(), intercept=False, classes=2)


def change_and_loss(learner, loss, X, y):
    """On the last row: the change in loss when the first of the others is removed, and the larger loss."""
    score = loss._for_output(learner.output)
    full, reduced = (score(learner.predict(learner.fit(X[k:-1], y[k:-1]), X[-1]), y[-1]) for k in (0, 1))
    return jnp.abs(full - reduced), jnp.maximum(full, reduced)


@pytest.mark.parametrize(
    ("make", "loss", "classes", "reached"),
    [
        (ridge, Squared(), None, 0.9),
        (ridge, Squared(clip=0.5), None, 0.6),
        (kernel_ridge, Squared(), None, 0.9),
        (logistic, Log(), 2, 0.24),
        (lambda alpha: logistic(alpha, 3), Log(), 3, 0.32),
        (svm, Hinge(), 2, 0.99),
    ],
    ids=["ridge", "ridge-clipped", "kernel-ridge", "logistic", "softmax", "svm"],
)
def test_no_searched_sample_exceeds_the_constants(make, loss, classes, reached):
    rng, n, population = np.random.default_rng(0), 4, 64
    alphas = np.float32([0.1, 1, 10, 300])
    limits = [js.proved_constants(make(float(a)), n=n, loss=loss, premises=UNIT) for a in alphas]
    beta = np.array([c.beta[math.inf] if c.uniform is None else c.uniform for c in limits])
    largest = np.array([min(c.largest_loss, c.range[1]) for c in limits])
    measure = jax.jit(jax.vmap(lambda alpha, X, y: change_and_loss(make(alpha), loss, X, y)))

    def ratios(genes):
        rows = genes[..., :2] / np.maximum(np.linalg.norm(genes[..., :2], axis=-1, keepdims=True), 1)
        y = np.clip(genes[..., 2], -1, 1) if classes is None else np.int32(np.floor(genes[..., 2]) % classes)
        found = measure(np.tile(alphas, population), rows.reshape(-1, n + 1, 2), y.reshape(-1, n + 1))
        return np.reshape(found, (2, population, -1)) / [[beta], [largest]]

    # Hill climbing from many starts: half of them on the change in loss, and half on the loss.
    goal = np.arange(population)[:, None] % 2
    genes = 2 * rng.standard_normal((population, len(alphas), n + 1, 3), np.float32)
    best, worst = np.zeros(genes.shape[:2]), np.zeros(2)
    for size in np.geomspace(1, 0.05, 40, dtype=np.float32):
        moved = genes + size * rng.standard_normal(genes.shape, np.float32)
        found = ratios(moved)
        score, worst = np.choose(goal, found), np.maximum(worst, found.max(axis=(1, 2)))
        genes, best = np.where((score > best)[..., None, None], moved, genes), np.maximum(best, score)
    assert reached < worst[0] <= 1.001 and 0.9 < worst[1] <= 1.001


def test_ridge_moments_hold_for_a_heavy_tailed_target():
    x, y, chance = np.array([1, -1, 0.5]), np.array([0.1, 0.3, 30.0]), np.array([0.6, 0.399, 0.001])
    premises = Premises(x_norm=1, y_norms={p: (chance @ y**p) ** (1 / p) for p in (4, 8)})
    rows = np.array(list(itertools.product(range(3), repeat=5)))
    weights = chance[rows].prod(axis=1)
    for alpha in (0.1, 5.0, 500.0):
        constants = js.proved_constants(ridge(alpha), n=4, loss=Squared(), premises=premises)
        full, reduced = (
            (x * y)[kept].sum(1) / ((x**2)[kept].sum(1) + alpha) for kept in (rows[:, :4], rows[:, 1:4])
        )
        after, before = ((y[rows[:, 4]] - w * x[rows[:, 4]]) ** 2 for w in (full, reduced))
        risk = (y - reduced[:, None] * x) ** 2 @ chance
        for q in (2, 4):
            assert (weights @ np.abs(after - before) ** q) ** (1 / q) <= constants.beta[q]
            assert (weights @ np.abs(before - risk) ** q) ** (1 / q) <= constants.spread[q]


@pytest.mark.parametrize("k", [1, 2, 3])
def test_neighbours_constant_holds_on_tied_features(k):
    n, learner = 5, js.KNNClassifier(k=k, classes=2)
    atoms = np.array(list(itertools.product(range(4), repeat=n)))
    features, labels = np.float32(atoms // 2)[..., None], atoms % 2

    def changed(X, y):
        def wrong(X, y):
            model = learner.fit(X, y)
            loss = ZeroOne()._for_output(learner.output)
            return jax.vmap(lambda x: loss(learner.predict(model, x), 0))(np.float32([[0], [1]]))

        kept = np.array([np.delete(np.arange(n), i) for i in range(n)])
        return jnp.mean(jax.vmap(wrong)(X[kept], y[kept]) != wrong(X, y)[None], axis=0)

    shares = np.asarray(jax.jit(jax.vmap(changed))(features, labels))
    chances = np.random.default_rng(0).dirichlet(np.full(4, 0.5), 500)
    at_each_x = chances[:, atoms].prod(axis=2) @ shares
    squares = np.sum(at_each_x * chances.reshape(-1, 2, 2).sum(axis=2), axis=1)
    limit = js.proved_constants(learner, n=n, loss=ZeroOne()).beta[2] ** 2
    assert limit == pytest.approx(k / n) and 0.15 * limit < squares.max() <= limit


def assert_covers(constants, errors, chances, *, narrower_than):
    assert chances.sum() == pytest.approx(1)
    for delta in (0.3, 0.05):
        interval = narrowest_interval(constants, 0.5, delta=delta)
        assert interval.guarantee == "proved" and not interval.vacuous and interval.radius < narrower_than
        assert chances @ (np.abs(errors) > interval.radius) <= delta


@pytest.mark.parametrize("family", ["ridge", "logistic", "svm"])
def test_proved_intervals_cover_on_every_sample_from_three_points(family):
    n, alpha, chance = 300, 600.0, np.array([0.5, 0.3, 0.2])
    x, sign = np.array([1.0, 1.0, -0.5]), np.array([1.0, -1.0, 1.0])
    margin = x * sign

    def weight(counts):
        if family == "ridge":
            return counts @ margin / (counts @ x**2 + alpha)
        w = np.zeros(len(counts))
        for _ in range(30):
            # A contraction, since alpha > n; for the same reason every hinge is active.
            w = (counts * (expit(-w[:, None] * margin) if family == "logistic" else 1)) @ margin / alpha
        return w

    make, loss, score = {
        "ridge": (ridge, Squared(), lambda m: (1 - m) ** 2),
        "logistic": (logistic, Log(), lambda m: np.logaddexp(0, -m)),
        "svm": (svm, Hinge(), lambda m: 1 - m),
    }[family]
    counts = np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)])
    estimates = sum(counts[:, k] * score(weight(counts - np.eye(3)[k]) * margin[k]) for k in range(3)) / n
    errors = estimates - score(weight(counts)[:, None] * margin) @ chance
    constants = js.proved_constants(make(alpha), n=n, loss=loss, premises=UNIT)
    assert_covers(constants, errors, multinomial.pmf(counts, n, chance), narrower_than=0.35)


def test_proved_interval_covers_for_one_neighbour_among_equal_rows():
    # Every tie goes to the earliest row: the model is the first label, and without that row the second.
    n, p = 2000, 0.4
    first, second, others = (grid.ravel() for grid in np.meshgrid([0, 1], [0, 1], np.arange(n - 1)))
    mistakes = 2 * (first != second) + np.where(first == 1, n - 2 - others, others)
    chances = binom.pmf(first, 1, p) * binom.pmf(second, 1, p) * binom.pmf(others, n - 2, p)
    constants = js.proved_constants(js.KNNClassifier(k=1), n=n, loss=ZeroOne())
    assert_covers(constants, mistakes / n - np.where(first == 1, 1 - p, p), chances, narrower_than=0.22)


def test_the_narrowest_interval_is_the_least_of_the_bounds():
    constants = js.proved_constants(js.KNNClassifier(k=1), n=2000, loss=ZeroOne())
    others = [bound(constants, delta=0.05) for bound in js.bounds.applicable(constants).values()]
    least = min(others, key=lambda interval: interval.radius)
    interval = narrowest_interval(constants, 0.5, delta=0.05)
    assert (interval.name, interval.upper) == (least.name, pytest.approx(0.5 + least.radius))


def test_a_sample_gives_the_constants_of_its_size():
    from_data = js.proved_constants(logistic(4.0, 2), X, LABELS, loss=Log(clip=1), premises=UNIT)
    assert (from_data.n, from_data.uniform, from_data.range, from_data.guarantee) == (
        5,
        0.25,
        (0, 1),
        "proved",
    )
    constants = js.proved_constants(ridge(10.0), X, LABELS, loss=Squared(), premises=UNIT)
    assert constants.beta[math.inf] == pytest.approx(2 * (1 + 0.5**0.5 / 2) ** 2 / 10)


def test_traced_premises_are_flagged_and_differentiable():
    def radius(alpha, x_norm):
        premises = Premises(x_norm=x_norm, y_bound=1)
        constants = js.proved_constants(ridge(alpha), X, LABELS, loss=Squared(), premises=premises)
        interval = SecondMoment()(constants, delta=0.05)
        return interval.radius, interval

    cases = np.float32([[10, 1], [10.1, 1], [9.9, 1], [10, 0.9], [0, 1]]).T
    gradient, interval = jax.device_get(jax.jit(jax.vmap(jax.grad(radius, has_aux=True)))(*cases))
    assert interval.ok.tolist() == [True, True, True, False, False] and np.isnan(gradient[3:]).all()
    assert gradient[0] == pytest.approx((interval.radius[1] - interval.radius[2]) / 0.2, rel=1e-3)
    assert [finding.rows for finding in interval.findings if finding.fails] == [(0, 1), ()]


def test_rows_needed_for_a_proved_radius():
    def constants_at(n):
        return js.proved_constants(js.KNNClassifier(k=1), n=n, loss=ZeroOne())

    n = js.bounds.rows_needed(SecondMoment(), constants_at, radius=0.05, delta=0.05)
    assert n == pytest.approx((1 + 1.25**0.5) ** 2 / 0.05**3, abs=2)


class Shifted(js.Ridge):
    def fit(self, X, y):
        return super().fit(X, y - y.mean())


class Renamed(js.Ridge):
    intercept: bool = False


def test_a_subclass_that_only_changes_defaults_is_covered():
    assert js.proved_constants(Renamed(), n=5, loss=Squared(), premises=UNIT).ok


@pytest.mark.parametrize(
    ("make", "changes", "reason"),
    [
        (lambda: js.Ridge(1.0), {}, "intercept"),
        (lambda: logistic(1.0).replace(tol=0.1), {"loss": Log()}, "exact minimiser"),
        (lambda: ridge(0.0), {}, "alpha is 0"),
        (lambda: Shifted(1.0, intercept=False), {}, "Shifted overrides fit"),
        (lambda: js.Pipeline(js.Standardize(), ridge(1.0)), {}, "pipeline"),
        (lambda: js.RidgeClassifier(intercept=False), {}, "not for RidgeClassifier"),
        (lambda: js.KernelRidge(kernel=lambda a, b: -a @ b), {}, "js.kernels"),
        (lambda: js.KernelRidge(kernel=js.kernels.Polynomial()), {}, "x_norm is exceeded"),
        (lambda: ridge(1.0), {"loss": Absolute()}, "nothing of Absolute"),
        (lambda: logistic(1.0), {"loss": ZeroOne()}, "nothing of ZeroOne"),
        (lambda: ridge(1.0), {"premises": None}, "x_norm"),
        (lambda: ridge(1.0), {"premises": Premises(x_norm=1, y_norms={2: 1})}, "order 4 or higher"),
        (lambda: ridge(1.0), {"premises": UNIT.replace(x_norm=0.9)}, "x_norm is exceeded in rows 0, 1"),
        (lambda: ridge(1.0), {"premises": UNIT.replace(y_bound=0.9)}, "y_bound is exceeded in rows 1, 2, 4"),
        (lambda: ridge(1.0), {"groups": [0, 0, 1, 2, 3]}, "not a group"),
        (lambda: ridge(1.0), {"n": 5}, "either the sample"),
    ],
)
def test_a_broken_premise_is_refused_with_the_reason(make, changes, reason):
    learner = make()
    with pytest.raises(ValueError, match=reason):
        js.proved_constants(learner, X, LABELS, **{"loss": Squared(), "premises": UNIT, **changes})


def test_assess_with_premises_reads_the_data_once():
    X, y = np.arange(12.0), np.arange(12) % 2
    with mock.patch("jaxstab._data.problem.read_table", wraps=read_table) as reader:
        result = js.assess(js.KNNClassifier(1), X, y, loss=js.losses.ZeroOne(), premises=js.bounds.Premises())
    assert reader.call_count == 1 and result.proved.guarantee == "proved"
