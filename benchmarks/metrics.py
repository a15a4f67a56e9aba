"""What `evaluate` costs beside `assess`, the AUC beside scikit-learn's loop, and subgroups beside none."""

import functools

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifier

import jaxstab as js
from benchmarks.harness import (
    Row,
    added_memory_mb,
    disagreement,
    regression,
    standardized,
    timed,
    timed_in_turn,
)

SIX = ["accuracy", "recall", "specificity", "precision", "f1", "matthews_corrcoef"]


def _labelled(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = regression(n, d, np.float64)
    return X, (y > 0).astype(int)


def six_metrics(quick: bool) -> list[Row]:
    """1.5 times the cost of `assess` is a ratio of 1/1.5."""
    X, y = load_breast_cancer(return_X_y=True)
    X, rows = standardized(X), []
    cases = [
        (js.Logistic(), X[:200], y[:200]),
        (js.RidgeClassifier(), X, y),
        (js.RidgeClassifier(), *_labelled(5000, 20)),
    ]
    for learner, X, y in cases[1:2] if quick else cases:
        ours = functools.partial(js.evaluate, learner, X, y, metrics=SIX, pairs="all")
        theirs = functools.partial(js.assess, learner, X, y, loss=js.losses.ZeroOne(), pairs="all")
        six, one = timed_in_turn(ours, theirs, rounds=3, repeats=2)
        accuracy, error = six.result["accuracy"], one.result
        rows.append(
            Row(
                f"six classification metrics, {learner.printed_name}, {len(X):,}×{X.shape[1]}",
                "float64",
                six.compile,
                six.run,
                "one assess, 0-1 loss",
                one.run,
                target=1 / 1.5,
                disagreement=disagreement(
                    [1 - accuracy.upper, 1 - accuracy.lower], [error.lower, error.upper]
                ),
                note=f"{six.run / one.run:.2f} times the cost",
            )
        )
    return rows


def ridge_auc(quick: bool) -> list[Row]:
    n, fits = (500, 5) if quick else (20_000, 40)
    X, y = _labelled(n, 20)
    call = functools.partial(js.evaluate, js.RidgeClassifier(), X, y, metrics=["roc_auc"], pairs="all")
    ours = timed(call, repeats=1)

    def loop() -> None:
        for pair in zip(*(np.flatnonzero(y == side)[:fits] for side in (0, 1)), strict=True):
            kept = np.delete(np.arange(n), pair)
            RidgeClassifier().fit(X[kept], y[kept]).decision_function(X[list(pair)])

    partners = float(y.sum()) * float(n - y.sum())
    return [
        Row(
            f"AUC with its interval, all pairs, RidgeClassifier, {n:,}×20",
            "float64",
            ours.compile,
            ours.run,
            "scikit-learn's loop over the pairs of unlike class",
            timed(loop, repeats=1).run * partners / fits,
            working_mb=added_memory_mb(call),
            note=f"peer timed on {fits} fits and scaled; it gives no interval",
        )
    ]


def ten_subgroups(quick: bool) -> list[Row]:
    """The usual table. Twice the cost of `evaluate` is a ratio of 1/2."""
    forest = js.from_sklearn(RandomForestClassifier(20, random_state=0))
    cases = [(js.RidgeClassifier(), 500), (js.RidgeClassifier(), 5000), (js.Logistic(), 1000), (forest, 1000)]
    rows = []
    for learner, n in cases[:1] if quick else cases:
        whole = functools.partial(js.evaluate, learner, *_labelled(n, 20))
        ten, one = timed_in_turn(functools.partial(whole, by=np.arange(n) % 10), whole, rounds=2, repeats=1)
        rows.append(
            Row(
                f"the usual table in ten subgroups, {learner.printed_name}, {n:,}×20",
                "float64",
                ten.compile,
                ten.run,
                "one evaluate",
                one.run,
                target=1 / 2,
                disagreement=disagreement(ten.result["roc_auc"].upper, one.result["roc_auc"].upper),
                note=f"{ten.run / one.run:.2f} times the cost",
            )
        )
    return rows


CASES = (six_metrics, ridge_auc, ten_subgroups)
