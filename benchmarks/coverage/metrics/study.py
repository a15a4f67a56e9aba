"""Running one problem many times, a batch of samples at once."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxstab as js
from benchmarks.coverage.metrics import usual
from benchmarks.coverage.metrics.problems import GROUP_ROWS, OWN, ROWS, Problem
from benchmarks.coverage.runner import Found, Outcome, Report, score
from jaxstab._runtime.compilation import XLA_FAST_COMPILE, supported

_BATCH = 10
# Compiling is half of the study's time.
_OPTIONS = (*XLA_FAST_COMPILE, ("xla_backend_optimization_level", 1))
# Weights are log-normal with this spread, and grow with the first column: an effective size near 0.6 n.
_WEIGHT_SPREAD = 0.5


def _group_sizes(n: int) -> np.ndarray:
    return np.resize(np.arange(2, GROUP_ROWS + 1), n)


def _one_sample(form: tuple, learners: tuple, population: tuple, rows: Any) -> tuple:
    """Our figures for each metric, the learner chosen, and the outputs: held out, and on the population."""
    setting, names, n, pairs, classes = form
    X, y, w = (each[rows] for each in population)
    groups = np.repeat(np.arange(n), _group_sizes(n)) if setting == "groups" else None
    weights = {"weights": w} if setting == "weights" else {}
    options = {"groups": groups, "classes": classes, **weights}
    if setting == "differences":
        found = [js.compare(*learners, X, y, metric=name, **options) for name in names]
    elif setting == "selection":
        found = [js.select(learners, X, y, metric=name, **options) for name in names]
    else:
        metrics = [OWN.get(name, name) for name in names]
        found = js.evaluate(learners[0], X, y, metrics=metrics, pairs=pairs, **options).intervals

    def outputs(learner: js.Learner) -> tuple:
        learner = learner.replace(classes=classes)
        predict = functools.partial(learner.predict, learner.fit(X, y, **weights))
        return js.leave_one_out(learner, X, y, **options), jax.vmap(predict)(population[0])

    each = (
        jax.vmap(outputs)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *learners))
        if learners[1:]
        else jax.tree.map(lambda leaf: leaf[None], outputs(learners[0]))
    )
    figures = jnp.array([[i.estimate, i.lower, i.upper, jnp.asarray(i.ok, float)] for i in found])
    return figures, getattr(found[0], "index", 0), *each


@functools.cache
def _program(form: tuple) -> Any:
    batched = jax.vmap(functools.partial(_one_sample, form), (None, None, 0))
    return jax.jit(batched, compiler_options=supported(_OPTIONS))


def _beside_the_truth(
    problem: Problem, y: np.ndarray, w: np.ndarray, rows: np.ndarray, found: tuple
) -> np.ndarray:
    """For each metric: the true value, our estimate and limits, whether they are `ok`, and the usual ones."""
    (figures, chosen, held_out, fitted), form = found, (problem.metrics, problem.learner.output)
    sizes = _group_sizes(problem.n)
    shares = w[rows] / (np.repeat(sizes, sizes) if problem.setting == "groups" else 1)
    truths = [usual.values(*form, each[: len(y)], y, w[None] / w.sum()) for each in fitted]
    if problem.setting == "differences":
        first, second = (usual.values(*form, each, y[rows], usual.nudged(shares)) for each in held_out)
        truth = {name: truths[0][name] - truths[1][name] for name in first}
        theirs = {name: usual.delta_method(first[name] - second[name]) for name in first}
    else:
        truth, theirs = truths[chosen], usual.limits(*form, held_out[chosen], y[rows], shares)
    return np.c_[
        [truth[name] for name in problem.metrics], figures, [theirs[name] for name in problem.metrics]
    ]


def _score(columns: np.ndarray) -> dict[str, float]:
    """A flagged failure counts as a miss. Samples in which the metric has no value are left out."""
    defined = np.isfinite(columns[0]) & (np.isfinite(columns[1]) | (columns[4] == 0))
    truth, estimate, lower, upper, ok, *theirs = columns[:, defined]
    ours = Outcome(truth, estimate, lower, upper, ok > 0)
    scores = score(ours, ours.oracle())
    usual_scores = score(Outcome(truth, estimate, *theirs, ~np.isnan(theirs[1] - theirs[0])), ours.oracle())
    return {
        "coverage": scores["coverage"],
        "width": scores["width"],
        "usual_coverage": usual_scores["coverage"],
        "usual_width": usual_scores["width"],
        "undefined": float(1 - defined.mean()),
    }


def summarize(problem: Problem, found: Found) -> Report:
    return {"metrics": {name: _score(np.transpose(rows)) for name, rows in found.items()}}


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, np.ndarray]]:
    X, y = problem.population(rng)
    w = np.exp(_WEIGHT_SPREAD * (X[:, 0] + rng.standard_normal(len(y))) * (problem.setting == "weights"))
    batches = max(1, round(repeats / _BATCH))
    if problem.setting == "groups":
        sizes = _group_sizes(problem.n)
        chosen = rng.integers(len(y) // GROUP_ROWS, size=(batches, _BATCH, problem.n))
        rows = GROUP_ROWS * np.repeat(chosen, sizes, axis=2) + np.concatenate(
            [np.arange(size) for size in sizes]
        )
    else:
        rows = rng.integers(len(y), size=(batches, _BATCH, problem.n))
    classes = None if problem.learner.output == "value" else int(y.max()) + 1
    program = _program((problem.setting, problem.metrics, problem.n, problem.pairs, classes))
    # Rows beyond the population's own are never drawn, and give all populations one shape.
    X = np.pad(X, ((0, 0), (0, max(problem.columns - X.shape[1], 0))))
    population = tuple(each[np.arange(ROWS) % len(y)] for each in (X, y, w))
    for batch in rows:
        found = jax.device_get(program((problem.learner, *problem.rivals), population, batch))
        for drawn, *own in zip(batch, *found, strict=True):
            with np.errstate(all="ignore"):
                figures = _beside_the_truth(problem, y, w, drawn, own)
            yield dict(zip(problem.metrics, figures, strict=True))
