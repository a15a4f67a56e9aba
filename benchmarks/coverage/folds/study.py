"""One sample: our interval by ten folds, the truth, and the peers."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import special, stats

import jaxstab as js
from benchmarks.coverage.folds.problems import Problem, Table
from benchmarks.coverage.metrics import usual
from benchmarks.coverage.risk import peers
from benchmarks.coverage.runner import Found, Outcome, Report, score
from benchmarks.harness import markdown

LOSSES = {
    "mean_squared_error": lambda outputs, y: (outputs - y) ** 2,
    "mean_absolute_error": lambda outputs, y: np.abs(outputs - y),
    "brier_score": lambda outputs, y: (special.expit(outputs) - y) ** 2,
}
PEERS = {
    "resampled t": (peers.resampled_t, peers.RESAMPLES),
    "nested CV": (peers.nested_cv, peers.NESTED_REPEATS * math.comb(peers.FOLDS + 1, 2)),
}


def draw(table: Table, n: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows, and the arguments that describe them. Groups have the same sizes in every sample."""
    if table.group_size is not None:
        groups = np.repeat(np.arange(n), 1 + np.arange(n) % table.group_size)
        chosen = rng.integers(len(table.y) // table.group_size, size=n)
        rows = chosen[groups] * table.group_size + rng.integers(table.group_size, size=len(groups))
        return rows, {"groups": groups}
    if table.chances is None:
        return rng.integers(len(table.y), size=n), {}
    rows = rng.choice(len(table.y), n, p=table.chances / table.chances.sum())
    return rows, {"weights": 1 / table.chances[rows]}


@jax.jit
def _traced_outputs(learner: Any, X: Any, y: Any, at: Any, weights: dict[str, Any]) -> Any:
    model = learner.fit(X, y, **weights)
    return jax.vmap(lambda x: learner.predict(model, x))(at)


def outputs_of(learner: Any, X: Any, y: Any, at: Any, **weights: Any) -> np.ndarray:
    """Of one real fit. Probabilities of two classes become log-odds."""
    if not isinstance(learner, js.extend.HostLearner):
        found = np.asarray(_traced_outputs(learner, X, y, at, weights))
    elif learner.output == "value":
        found = js.fit(learner, X, y).predict(at)
    else:
        found = js.fit(learner, X, y).predict_proba(at)
    if learner.output != "probabilities":
        return found
    return special.logit(np.clip(found if found.ndim == 1 else found[:, 1], 1e-12, 1 - 1e-12))


def truths(learner: Any, metrics: tuple[str, ...], table: Table, rows: np.ndarray, **weights: Any) -> dict:
    outputs = outputs_of(learner, table.X[rows], table.y[rows], table.X, **weights)
    others = tuple(name for name in metrics if name not in LOSSES)
    # Concordance pairs neighbouring rows, which must not be of one group.
    order = np.random.default_rng(0).permutation(len(outputs))
    evenly = np.full((1, len(outputs)), 1 / len(outputs))
    found = usual.values(others, learner.output, outputs[order], table.y[order], evenly)
    return {
        name: LOSSES[name](outputs, table.y).mean() if name in LOSSES else found[name][0] for name in metrics
    }


def _scorer(learner: Any, loss: Any, X: Any, y: Any, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    fits = zip(train, test, strict=True)
    return np.array([loss(outputs_of(learner, X[a], y[a], X[b]), y[b]) for a, b in fits])


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Outcome]]:
    table, metrics = problem.table(), problem.metrics
    classes = None if problem.learners[0].output == "value" else int(table.y.max()) + 1
    learners = [learner.replace(classes=classes) for learner in problem.learners]
    for repeat in range(repeats):
        rows, data = draw(table, problem.n, rng)
        X, y, options = table.X[rows], table.y[rows], {"folds": 10, "progress": False, **data}
        weights = {name: data[name] for name in data if name == "weights"}
        true = [truths(learner, metrics, table, rows, **weights) for learner in learners]
        found = {}
        if len(learners) == 1:
            report = js.evaluate(learners[0], X, y, metrics=list(metrics), **options)
            found = {name: Outcome.of(report[name], true[0][name]) for name in metrics}
        for name in metrics if len(learners) == 2 else ():
            result = js.compare(*learners, X, y, metric=name, **options)
            found[name] = Outcome.of(result, true[0][name] - true[1][name])
        for name in metrics if len(learners) > 2 else ():
            result = js.select(learners, X, y, metric=name, **options)
            found[name] = Outcome.of(result, true[result.index][name])
        if len(learners) == 1 and metrics[0] in LOSSES and not data:
            scorer = functools.partial(_scorer, learners[0], LOSSES[metrics[0]], X, y)
            is_nested = problem.nested is not None and repeat % problem.nested == 0
            for name in list(PEERS)[: 1 + is_nested]:
                centre, error, degrees = PEERS[name][0](scorer, len(y), rng)
                reach = stats.t.isf(0.025, degrees) * error
                found[name] = Outcome(true[0][metrics[0]], centre, centre - reach, centre + reach)
        yield found


def summarize(problem: Problem, found: Found) -> Report:
    """Each metric's width is in its own oracles, and a peer's in those of the first metric."""
    stacks = {name: Outcome.stack(outcomes) for name, outcomes in found.items()}
    units = {name: stacks[problem.metrics[0] if name in PEERS else name].oracle() for name in stacks}
    return {"n": problem.n, "methods": {name: score(stacks[name], units[name]) for name in stacks}}


def tables(reports: list[Report]) -> str:
    def cell(found: dict[str, float] | None) -> str:
        return "" if found is None else f"{found['coverage']:.3f} ({found['width']:.2f})"

    rows, by_metric = [], {}
    for report in reports:
        ours = {name: found for name, found in report["methods"].items() if name not in PEERS}
        (first, found), *_ = ours.items()
        worst = min(ours, key=lambda name: ours[name]["coverage"])
        others = [cell(report["methods"].get(name)) for name in PEERS]
        start = [report["name"], report["n"], report["repeats"], first]
        rows.append([*start, cell(found), *others, f"{worst} {cell(ours[worst])}"])
        for name, found in ours.items():
            by_metric.setdefault(name, []).append(found)
    fits = [f"{name}, {count} fits" for name, (_, count) in PEERS.items()]
    head = ["problem", "n", "samples", "metric", "folds, 56 fits", *fits, "the metric that covers least"]
    summary = [
        [
            name,
            len(scores),
            f"{np.average([s['coverage'] for s in scores], weights=[s['repeats'] for s in scores]):.3f}",
            f"{min(s['coverage'] for s in scores):.3f}",
            f"{np.median([s['width'] for s in scores]):.2f}",
        ]
        for name, scores in by_metric.items()
    ]
    summary_head = ["metric", "problems", "coverage", "least", "median width"]
    return f"{markdown(head, rows)}\n\n{markdown(summary_head, summary)}"
