"""The kept rows' groups reach a `fit` that asks for them, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js

SQUARED = js.losses.Squared()
SITES = np.array(list("cabdcadaca"))
CODES = np.unique(SITES, return_inverse=True)[1]
X, Y = np.arange(10.0)[:, None], np.random.default_rng(0).normal(size=10)


class MeanOfGroups(js.Learner):
    fit_metadata = ("groups",)

    def fit(self, X, y, groups=None):
        if groups is None:
            return jnp.mean(y)
        totals, counts = (jax.ops.segment_sum(v, groups.codes, groups.count) for v in (y, jnp.ones_like(y)))
        return jnp.mean(totals / counts)

    def predict(self, model, x):
        return model


def mean_of_groups(*without):
    return np.mean([Y[g == CODES].mean() for g in range(4) if g not in without])


def test_every_refit_gets_the_groups_that_it_kept_through_a_wrapper():
    learner = js.Pipeline(MeanOfGroups())
    table = [[np.mean((Y[j == CODES] - mean_of_groups(i, j)) ** 2) for j in range(4)] for i in range(4)]
    np.testing.assert_allclose(js.leave_two_out(learner, X, Y, loss=SQUARED, groups=SITES), table)
    np.testing.assert_allclose(js.fit(learner, X, Y, groups=SITES).predict(X), mean_of_groups())
    np.testing.assert_allclose(js.fit(learner, X, Y).predict(X), Y.mean())


def test_a_host_learner_gets_the_labels_and_targets_as_they_were_passed():
    class Spy(js.extend.HostLearner):
        fit_metadata = ("groups", "targets")

        def fit(self, table, y, groups, targets):
            seen.append(("".join(groups), targets.tolist()))

        def predict(self, model, table):
            return np.zeros(len(table))

    seen, counts = [], np.arange(10)
    js.leave_one_out(Spy(), X, counts, groups=SITES)
    assert sorted(seen) == sorted(("".join(SITES[s != SITES]), counts[s != SITES].tolist()) for s in "abcd-")


def test_a_learner_that_did_not_ask_keeps_its_own_meaning_of_groups():
    class ByColumns(js.Learner):
        groups: int = 2

        def fit(self, X, y, groups=3):
            return jnp.float32(self.groups * groups)

        def predict(self, model, x):
            return model

    fitted = js.fit(js.Pipeline(ByColumns()), X, Y, groups=SITES)
    assert fitted.predict(X)[0] == 6 and not fitted.findings


def test_a_fit_that_drops_the_groups_on_their_way_is_refused():
    class Forgetful(js.Pipeline):
        def fit(self, X, y):
            return super().fit(X, y)

    class Holder(js.Learner):
        held: js.Learner

    forgetful = Forgetful(learner=js.Tuned(js.Ridge()), transforms=())
    for learner in (forgetful, js.Pipeline(forgetful), Holder(MeanOfGroups())):
        with pytest.raises(ValueError, match=r"drops the groups.*\*\*metadata"):
            js.assess(learner, X, Y, loss=SQUARED, groups=SITES)
    assert js.fit(Forgetful(learner=js.Baseline(), transforms=()), X, Y, groups=SITES).ok


def near_copies(sizes):
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.normal(size=(len(sizes), 3))
    y = (centres[:, 0] + 0.7 * rng.normal(size=len(sizes)))[groups]
    order = rng.permutation(len(y))
    return (centres[groups] + 0.01 * rng.normal(size=(len(y), 3)))[order], y[order], groups[order]


def ridge(X, y, at, alpha):
    A = X - X.mean(axis=0)
    return (at - X.mean(axis=0)) @ np.linalg.solve(A.T @ A + alpha * np.eye(3), A.T @ y) + y.mean()


def scaled(learn):
    return lambda X, y, at, *more: learn(X / X.std(axis=0), y, at / X.std(axis=0), *more)


def tuned_by_groups(learn):
    """Nested leave-one-group-out in NumPy."""
    from scipy.optimize import minimize_scalar

    def predict(X, y, at, groups):
        def risk(log_alpha):
            held_out = (groups == g for g in np.unique(groups))
            errors = (learn(X[~out], y[~out], X[out], np.exp(log_alpha)) - y[out] for out in held_out)
            return np.mean([np.mean(error**2) for error in errors])

        start = min(np.linspace(-8, 16, 25), key=risk)
        best = minimize_scalar(risk, bounds=(start - 1, start + 1), options={"xatol": 1e-8}).x
        return learn(X, y, at, np.exp(best))

    return predict


NESTINGS = {
    "plain": (js.Tuned(js.Ridge()), tuned_by_groups(ridge)),
    "around": (js.Tuned(js.Pipeline(js.Standardize(), js.Ridge())), tuned_by_groups(scaled(ridge))),
    "within": (js.Pipeline(js.Standardize(), js.Tuned(js.Ridge())), scaled(tuned_by_groups(ridge))),
}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("nesting", "sizes"),
    [("within", [3] * 10), *(pytest.param(name, [2, 4] * 5, marks=SLOW) for name in NESTINGS)],
)
def test_tuning_equals_nested_leave_one_group_out(nesting, sizes):
    (learner, reference), (X, y, groups) = NESTINGS[nesting], near_copies(sizes)
    expected = np.empty_like(y)
    for out in (groups == g for g in range(len(sizes))):
        expected[out] = reference(X[~out], y[~out], X[out], groups[~out])
    np.testing.assert_allclose(js.leave_one_out(learner, X, y, groups=groups), expected, atol=1e-3)


@SLOW
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_fit_tunes_by_groups_too(nesting):
    (learner, reference), (X, y, groups) = NESTINGS[nesting], near_copies([2, 4] * 5)
    expected = reference(X, y, X, groups)
    np.testing.assert_allclose(js.fit(learner, X, y, groups=groups).predict(X), expected, atol=1e-3)
    assert np.abs(js.fit(learner, X, y).predict(X) - expected).max() > 0.05


@SLOW
def test_refits_without_two_groups_tune_on_the_rest():
    (learner, reference), (X, y, groups) = NESTINGS["plain"], near_copies([3] * 10)
    kept, out = groups > 1, groups == 1
    expected = np.mean((reference(X[kept], y[kept], X[out], groups[kept]) - y[out]) ** 2)
    found = js.leave_two_out(learner, X, y, loss=SQUARED, groups=groups)[0, 1]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_tuning_needs_groups_to_leave_out():
    with pytest.raises(ValueError, match="Tuned needs 2 groups in each fit"):
        js.fit(js.Tuned(js.Ridge()), X, Y, groups=["a"] * 10)
