"""One-sample curves against the all-pairs run, and simulated replacements against scikit-learn."""

import time
from typing import Any

import jax
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, alone, disagreement, timed
from jaxstab._simulation.repeats import PROBES, Population, seed_of

ROWS, COLUMNS = 200, 10
WEIGHTS = np.full(COLUMNS, COLUMNS**-0.5, np.float32)


def one_sample_curves(quick: bool) -> list[Row]:
    n, d = (3000 if quick else 10_000), 32
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), np.float32)
    y = X.sum(axis=1) / d**0.5 + rng.standard_normal(n, np.float32)
    learner, loss = js.Ridge(1.0), js.losses.Squared()
    ours = timed(lambda: js.stability_curves(learner, X, y, loss=loss))
    peer = timed(lambda: js.stability(learner, X, y, loss=loss, pairs="all"))
    ours.result.check()
    return [
        Row(
            f"one-sample curves, ridge, {n:,}×{d}",
            "float32",
            ours.compile,
            ours.run,
            'js.stability(pairs="all")',
            peer.run,
            target=1 / 3,
            disagreement=disagreement(ours.result.estimate, peer.result.estimate),
            note=f"every model on every row; rates from {ours.result.pairs:,} sampled pairs",
        )
    ]


def draw(key: Any, n: int) -> tuple[Any, Any]:
    normal = jax.random.normal(key, (COLUMNS + 1, n))
    return normal[1:].T, WEIGHTS @ normal[1:] + normal[0]


def draw_with_numpy(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    X = rng.standard_normal((n, COLUMNS), np.float32)
    return X, X @ WEIGHTS + rng.standard_normal(n, np.float32)


def sklearn_repeat(X: np.ndarray, y: np.ndarray, pool: tuple[np.ndarray, np.ndarray] | None) -> list[float]:
    """The training error and the CV, overlap and largest changes; with a pool, also risks and removals."""
    from sklearn.linear_model import Ridge

    def losses(model: Any, X: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.square(model.predict(X) - y)

    models = [Ridge(1.0).fit(X[kept], y[kept]) for kept in (slice(ROWS), slice(1, ROWS + 1))]
    original, replaced = (losses(model, X, y) for model in models)
    change = replaced - original
    found = [original[:ROWS].mean(), abs(change[ROWS]), abs(change[1:ROWS].mean()), abs(change).max()]
    if pool is None:
        return found
    smaller = [Ridge(1.0).fit(X[start:ROWS], y[start:ROWS]) for start in (1, 2)]
    probes = [original[ROWS + 1 :], *(losses(model, X[ROWS + 1 :], y[ROWS + 1 :]) for model in smaller)]
    risks = [losses(model, *pool).mean() for model in models]
    risks.append(losses(smaller[0], pool[0][:1024], pool[1][:1024]).mean())
    return [*found, *risks, *np.mean(np.diff(probes, axis=0) ** 2, axis=1)]


def _against_sklearn(what: str, quick: bool, target: float | None, **options: Any) -> Row:
    repeats, sampled = (1000, 100) if quick else (10_000, 500)
    ours = timed(
        lambda: js.simulate(
            js.Ridge(1.0), draw, n=ROWS, loss=js.losses.Squared(), repeats=repeats, key=0, **options
        ),
        repeats=1 if quick else 2,
    )
    sim, rng = ours.result, np.random.default_rng(0)
    size = ROWS + 1 + PROBES * bool(sim.fresh)
    pool = draw_with_numpy(rng, sim.fresh) if sim.fresh else None

    # The peer repeats our first samples, to compare the changes themselves.
    population = Population(seed_of(0), draw)
    again = jax.jit(jax.vmap(lambda repeat: draw(jax.random.split(population.key(repeat))[0], size)))
    samples = zip(*map(np.asarray, again(np.arange(20))), strict=True)
    reference = np.array([sklearn_repeat(X, y, pool)[:3] for X, y in samples]).T
    measured = sim.training_errors, sim._values["cv"], sim._values["overlap"]

    with alone():
        start = time.perf_counter()
        for _ in range(sampled):
            sklearn_repeat(*draw_with_numpy(rng, size), pool)
        seconds = time.perf_counter() - start
    return Row(
        f"{repeats:,} {what}, ridge, {ROWS}×{COLUMNS}",
        "float32",
        ours.compile,
        ours.run,
        "scikit-learn loop",
        seconds * repeats / sampled,
        target=target,
        disagreement=max(disagreement(a[:20], b) for a, b in zip(measured, reference, strict=True)),
        note=f"both draw Gaussian rows; peer timed on {sampled} repeats",
    )


def simulated_replacements(quick: bool) -> list[Row]:
    return [_against_sklearn("simulated replacements (fresh=0)", quick, 30, fresh=0)]


def simulated_risks(quick: bool) -> list[Row]:
    return [_against_sklearn("replacements, removals and risks (deleted=0)", quick, None, deleted=0)]


CASES = (one_sample_curves, simulated_replacements, simulated_risks)
