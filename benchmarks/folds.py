"""An interval by ten folds against scikit-learn's bare cross-validation, or a loop of the same fits."""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from sklearn import datasets
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxstab as js
from benchmarks.harness import Row, added_memory_mb, disagreement, regression, timed, timed_in_turn

PEER = "cross_val_score(cv=10), with workers or without, whichever is faster"


def _auc(name: str, estimator: Any, quick: bool) -> Row:
    n = 100 if quick else 1070
    X, y = datasets.make_classification(n, 17, n_informative=6, flip_y=0.2, random_state=0)
    validate = functools.partial(cross_val_score, X=X, y=y, cv=StratifiedKFold(10), scoring="roc_auc")
    ours, *peers = timed_in_turn(
        lambda: js.evaluate(js.from_sklearn(estimator), X, y, metrics=["roc_auc"]).fits,
        lambda: validate(clone(estimator).set_params(n_jobs=1), n_jobs=-1),
        lambda: validate(estimator),
        rounds=1 if quick else 2,
        repeats=1,
    )
    peer = min(peers, key=lambda timing: timing.run)
    work = f"AUC of {name}, {n:,} rows"
    return Row(work, "float64", ours.compile, ours.run, PEER, peer.run, 1 / 7, note=f"{ours.result} fits")


def forest(quick: bool) -> list[Row]:
    return [_auc("a random forest", RandomForestClassifier(random_state=0), quick)]


def boosting(quick: bool) -> list[Row]:
    from lightgbm import LGBMClassifier

    return [_auc("LightGBM", LGBMClassifier(verbose=-1), quick)]


def embeddings(n: int, d: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of the columns' covariance fall as 1/k, and the classes overlap."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    means = rng.normal(size=(classes, d)) * 2 / np.sqrt(d)
    scales = np.arange(1, d + 1) ** -0.5
    mixing = (scales / np.sqrt(np.mean(scales**2)))[:, None] * np.linalg.qr(rng.normal(size=(d, d)))[0]
    X = rng.standard_normal((n, d), np.float32) + means[y].astype(np.float32)
    return X @ mixing.astype(np.float32), y


def logistic_probe(quick: bool) -> list[Row]:
    n, d = (500, 20) if quick else (20_000, 768)
    X, y = embeddings(n, d, 10)

    def assess() -> Any:
        return js.assess(js.Logistic(), X, y, loss=js.losses.Log(), folds=10 if quick else "auto")

    ours = timed(assess, 1)
    ours.result.check()
    memory = added_memory_mb(assess)
    model, name = LogisticRegression(max_iter=1000), "cross_val_score(cv=10)"
    (peer,) = timed_in_turn(lambda: cross_val_score(model, X, y, cv=10), rounds=0, repeats=0)
    work = f"Logistic, {n:,}×{d}, 10 classes"
    return [Row(work, "float32", ours.compile, ours.run, name, peer.run, 2, working_mb=memory)]


def digits_network(steps: int) -> tuple[js.Learner, np.ndarray, np.ndarray]:
    import equinox

    X, y = datasets.load_digits(return_X_y=True)
    learner = js.GradientLearner(
        init=lambda key, x: equinox.nn.MLP(64, 10, 32, depth=1, key=key),
        apply=lambda network, x: network(x),
        objective=js.losses.Log(),
        output="logits",
        learning_rate=0.02,
        steps=steps,
        classes=10,
    )
    return learner, (X / 16).astype(np.float32), y.astype(np.int32)


def network_by_folds(quick: bool) -> list[Row]:
    learner, X, y = digits_network(2 if quick else 100)
    loss = js.losses.Log(output="logits")

    @jax.jit
    def losses(kept: Any, left: Any) -> Any:
        model = learner.fit(*kept)
        return jax.vmap(lambda x, y: loss(learner.predict(model, x), y))(*left)

    def assess() -> Any:
        return js.assess(learner, X, y, loss=loss, folds=folds).estimate

    def loop() -> float:
        found = {(): losses((X, y), (X, y))}
        for pair in itertools.combinations_with_replacement(range(10), 2):
            left = np.isin(folds, pair)
            found[pair] = losses((X[~left], y[~left]), (X[left], y[left]))
        jax.block_until_ready(found)
        return np.concatenate([found[k, k] for k in range(10)]).mean()

    folds = np.arange(len(y)) % 10
    ours, peer = timed_in_turn(assess, loop, rounds=1 if quick else 2, repeats=1)
    work, name = "an Equinox network, digits", "a loop over the same 56 jitted fits"
    worst = disagreement(ours.result, peer.result)
    return [Row(work, "float32", ours.compile, ours.run, name, peer.run, 1, worst, tolerance=1e-2)]


def tuned_pipeline(quick: bool) -> list[Row]:
    n, alphas = 100 if quick else 1000, np.geomspace(0.1, 1000, 10)
    X, y = regression(n, 10, np.float64)
    tuned = js.Tuned(js.Pipeline(js.Standardize(), js.Ridge()), grid={"learner.alpha": alphas})
    search = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": alphas}, cv=10)
    ours = timed(lambda: js.assess(tuned, X, y, loss=js.losses.Squared()).fits, 1)
    (peer,) = timed_in_turn(lambda: cross_val_score(search, X, y, cv=10), rounds=0, repeats=0)
    work, name = f"a tuned pipeline, grid of 10, {n:,}×10", "cross_val_score(GridSearchCV), 10 by 10 folds"
    return [Row(work, "float64", ours.compile, ours.run, name, peer.run, note=f"{ours.result} tuned fits")]


CASES = (forest, boosting, logistic_probe, network_by_folds, tuned_pipeline)
