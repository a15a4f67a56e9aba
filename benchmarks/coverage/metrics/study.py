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


def _subgroups(design: str, n: int, sizes: tuple[int, ...]) -> np.ndarray:
    """Of a sample's rows."""
    if design == "groups":
        return np.concatenate([np.arange(size) for size in _group_sizes(n)]) % len(sizes)
    return np.repeat(np.arange(len(sizes)), sizes)


def _one_sample(form: tuple, learners: tuple, population: tuple, rows: Any) -> tuple:
    """Our figures for each metric, the learner chosen, and the outputs: held out, and on the population."""
    design, names, n, pairs, classes, folds, sizes = form
    X, y, w = (each[rows] for each in population)
    groups = np.repeat(np.arange(n), _group_sizes(n)) if design == "groups" else None
    by = _subgroups(design, n, sizes) if sizes else None
    groups = by if design == "centres" else groups
    weights = {"weights": w} if design == "weights" else {}
    options = {"groups": groups, "classes": classes, **weights}
    if design == "differences":
        found = [js.compare(*learners, X, y, metric=OWN.get(name, name), **options) for name in names]
    elif design == "selection":
        found = [js.select(learners, X, y, metric=name, **options) for name in names]
    else:
        metrics = [OWN.get(name, name) for name in names]
        left_out = {"folds": folds} if folds else {"pairs": pairs}
        report = js.evaluate(learners[0], X, y, metrics=metrics, by=by, **left_out, **options)
        found = [each for part in report.by.values() or [report] for each in part.intervals]

    def on_population(learner: js.Learner, kept: Any = slice(None)) -> Any:
        learner = learner.replace(classes=classes)
        return jax.vmap(functools.partial(learner.predict, learner.fit(X[kept], y[kept], **weights)))(
            population[0]
        )

    def outputs(learner: js.Learner) -> tuple:
        sets = {"groups": np.arange(n) % folds} if folds else {}
        return js.leave_one_out(learner, X, y, **options | sets), on_population(learner)

    each = (
        jax.vmap(outputs)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *learners))
        if learners[1:]
        else jax.tree.map(lambda leaf: leaf[None], outputs(learners[0]))
    )
    if design == "centres":
        each = each[0], jnp.stack([on_population(learners[0], by != k) for k in range(len(sizes))])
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
    shares = w[rows] / (np.repeat(sizes, sizes) if problem.design == "groups" else 1)
    truths = [usual.values(*form, each[: len(y)], y, w[None] / w.sum()) for each in fitted]
    if problem.design == "differences":
        first, second = (usual.values(*form, each, y[rows], usual.nudged(shares)) for each in held_out)
        truth = {name: truths[0][name] - truths[1][name] for name in first}
        theirs = {name: usual.delta_method(first[name] - second[name]) for name in first}
    else:
        truth, theirs = truths[chosen], usual.limits(*form, held_out[chosen], y[rows], shares)
    return np.c_[
        [truth[name] for name in problem.metrics], figures, [theirs[name] for name in problem.metrics]
    ]


def _within_subgroups(
    problem: Problem, y: np.ndarray, codes: np.ndarray, rows: np.ndarray, found: tuple
) -> Iterator[tuple[str, np.ndarray]]:
    """As `_beside_the_truth`. `codes` has the population's subgroups."""
    figures, _, held_out, fitted = found
    for k, own in enumerate(np.split(figures, len(problem.by))):
        inside, form = codes[rows] == k, (problem.metrics, problem.learner.output)
        model = fitted[k if problem.design == "centres" else 0][codes == k]
        truth = usual.values(*form, model, y[codes == k], np.full((1, len(model)), 1 / len(model)))
        shares = np.ones(inside.sum())
        if problem.design == "groups":
            groups = np.repeat(np.arange(problem.n), _group_sizes(problem.n))[inside]
            shares /= np.bincount(groups)[groups]
        theirs = usual.limits(*form, held_out[0][inside], y[rows][inside], shares)
        for name, ours in zip(problem.metrics, own, strict=True):
            yield f"{name} in {inside.sum()}", np.r_[truth[name], ours, theirs[name]]


def _score(columns: np.ndarray, may_refuse: bool) -> dict[str, float]:
    """A flagged failure counts as a miss, unless it `may_refuse`. Samples without a value are left out."""
    refused = columns[4] == 0
    has_value = np.isfinite(columns[1])
    defined = np.isfinite(columns[0]) & (has_value & ~refused if may_refuse else has_value | refused)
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
    """A metric has no score if a subgroup mostly refuses it, or its estimate is nearly always exact."""
    columns = {name: np.transpose(rows) for name, rows in found.items()}
    scored = [
        name
        for name, each in columns.items()
        if (each[4].mean() > 0.5 or not problem.by) and np.mean(each[0] != each[1]) > 0.05
    ]
    return {"metrics": {name: _score(columns[name], bool(problem.by)) for name in scored}}


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, np.ndarray]]:
    X, y = problem.population(rng)
    w = np.exp(_WEIGHT_SPREAD * (X[:, 0] + rng.standard_normal(len(y))) * (problem.design == "weights"))
    batches = max(1, round(repeats / _BATCH))
    if problem.design == "groups":
        sizes = _group_sizes(problem.n)
        chosen = rng.integers(len(y) // GROUP_ROWS, size=(batches, _BATCH, problem.n))
        rows = GROUP_ROWS * np.repeat(chosen, sizes, axis=2) + np.concatenate(
            [np.arange(size) for size in sizes]
        )
        codes = np.arange(len(y)) % GROUP_ROWS % max(len(problem.by), 1)
    elif problem.by:
        blocks = np.argsort(X[:, 0] + 2 * rng.standard_normal(len(y))).reshape(len(problem.by), -1)
        codes = np.argsort(blocks.ravel()) // blocks.shape[1]
        drawn = rng.integers(blocks.shape[1], size=(batches, _BATCH, problem.n))
        rows = blocks[_subgroups(problem.design, problem.n, problem.by), drawn]
    else:
        rows = rng.integers(len(y), size=(batches, _BATCH, problem.n))
    classes = None if problem.learner.output == "value" else int(y.max()) + 1
    program = _program(
        (problem.design, problem.metrics, problem.n, problem.pairs, classes, problem.folds, problem.by)
    )
    # Rows beyond the population's own are never drawn, and give all populations one shape.
    X = np.pad(X, ((0, 0), (0, max(problem.columns - X.shape[1], 0))))
    population = tuple(each[np.arange(ROWS) % len(y)] for each in (X, y, w))
    for batch in rows:
        found = jax.device_get(program((problem.learner, *problem.rivals), population, batch))
        for drawn, *own in zip(batch, *found, strict=True):
            with np.errstate(all="ignore"):
                if problem.by:
                    figures = dict(_within_subgroups(problem, y, codes, drawn, own))
                else:
                    figures = dict(
                        zip(problem.metrics, _beside_the_truth(problem, y, w, drawn, own), strict=True)
                    )
            yield figures
