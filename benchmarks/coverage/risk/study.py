"""What each method finds on a sample, and its coverage over all samples."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import stats

import jaxstab as js
from benchmarks.coverage.risk import peers
from benchmarks.coverage.risk.problems import Problem, held_out_losses
from benchmarks.coverage.runner import Found, Outcome, Report, score
from jaxstab._risk.approximate import basic_interval, default_interval
from jaxstab._runtime.compilation import XLA_UNOPTIMISED, supported

DELTAS = (0.05, 0.01)
WARNINGS = (
    "heavy-tail",
    "few-rows",
    "few-pairs",
    "unstable",
    "full-fit",
    "never-refits",
    "uninformative",
    "duplicates",
)
# What pairs="auto" takes once all pairs are too costly.
SAMPLED_PER_ROW = 16
# The peers refit hundreds of times for each sample, so they see only the first samples.
PEER_SHARE = 0.15
# So do the bounds, which are optimised for each sample and all but never miss.
BOUND_REPEATS = 300


@jax.jit
def _split_losses(learner: js.Learner, loss: js.Loss, X: Any, y: Any, train: Any, test: Any) -> Any:
    def one(rows: Any) -> Any:
        return held_out_losses(learner, loss, (X[rows[0]], y[rows[0]]), (X[rows[1]], y[rows[1]]))

    return jax.lax.map(one, (train, test))


def _limits_of(batch: js.Stability, delta: Any, every_bound: bool) -> dict[str, Any]:
    intervals = {"default": jax.vmap(default_interval, (0, None))(batch, delta)}
    if every_bound:
        intervals["basic"] = jax.vmap(basic_interval, (0, None))(batch, delta)
        first = jax.tree.map(lambda leaf: leaf[:BOUND_REPEATS], batch)
        intervals |= {name: bound(first, delta=delta) for name, bound in js.bounds.applicable(first).items()}
    return {name: (i.lower, i.upper, i.ok) for name, i in intervals.items()}


@functools.cache
def _compiled_limits() -> Any:
    return jax.jit(_limits_of, static_argnums=2, compiler_options=supported(XLA_UNOPTIMISED))


def _our_limits(stabilities: list[js.Stability], delta: float, every_bound: bool) -> dict[str, Any]:
    """All repeats in one batch, through the functions behind `assess`."""
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *stabilities)
    return jax.device_get(_compiled_limits()(batch, delta, every_bound))


def _peer_limits(bars: list[peers.Bar], delta: float) -> tuple[Any, ...]:
    centre, se, dof = np.transpose(bars)
    reach = stats.t.isf(delta / 2, dof) * se
    return centre - reach, centre + reach, np.isfinite(reach)


def _one_sample(
    problem: Problem, population: Any, rng: np.random.Generator, with_peers: bool
) -> dict[str, Any]:
    X, y = population.draw(rng, problem.n)
    learners, loss, n = problem.learners, problem.loss, problem.n
    if len(learners) > 2:
        results = {delta: js.select(learners, X, y, loss=loss, delta=delta) for delta in DELTAS}
        winner = results[DELTAS[0]]
        bar = peers.usual(js.leave_one_out(winner.learner, X, y, loss=loss))
        return {
            "result": winner,
            "risk": population.risk(winner.learner, loss, X, y, None),
            "usual": bar,
            "each": results,
        }

    groups = None if population.group_size is None else np.arange(len(X)) // population.group_size

    def measure(pairs: Any) -> Any:
        if len(learners) == 1:
            return js.assess(*learners, X, y, loss=loss, pairs=pairs, groups=groups)
        return js.compare(*learners, X, y, loss=loss, columns=problem.columns, pairs=pairs)

    signed = list(zip((1, -1), learners, problem.columns, strict=False))

    def split_losses(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return sum(
            s * np.asarray(_split_losses(each, loss, X[:, c or slice(None)], y, train, test))
            for s, each, c in signed
        )

    auto = measure("auto")
    result = auto if auto.stability.pairs.is_all else measure("all")
    found = {
        "result": result,
        "risk": sum(sign * population.risk(each, loss, X, y, columns) for sign, each, columns in signed),
        "usual": peers.usual(result.stability.losses),
    }
    if problem.brief:
        return found
    return found | {
        "auto": auto.stability,
        "sampled": measure(min(SAMPLED_PER_ROW * n, n * (n - 1) // 4)).stability,
        **{
            name: peer(split_losses, n, np.random.default_rng(0))
            for name, peer in peers.REFITTING.items()
            if with_peers
        },
    }


def samples(problem: Problem, rng: np.random.Generator, repeats: int) -> Iterator[dict[str, Any]]:
    population = problem.population()
    for repeat in range(repeats):
        with_peers = problem.with_peers and repeat < max(2, PEER_SHARE * repeats)
        yield _one_sample(problem, population, rng, with_peers)


def _limits(problem: Problem, found: Found, delta: float) -> dict[str, tuple[Any, ...]]:
    """By method: the lower limits, the upper ones, and which are `ok`."""
    if "each" in found:
        limits = {"default": Outcome.stack(Outcome.of(each[delta], np.nan) for each in found["each"])[2:]}
    else:
        limits = _our_limits([result.stability for result in found["result"]], delta, not problem.brief)
    for name in ("auto", "sampled"):
        if name in found:
            limits[name] = _our_limits(found[name], delta, False)["default"]
    for name in ("usual", *peers.REFITTING):
        if name in found:
            limits[name] = _peer_limits(found[name], delta)
    return limits


def summarize(problem: Problem, found: Found) -> Report:
    """Coverage and width of every method, by δ and by name, and how often each warning fired."""
    results, risks = found["result"], np.array(found["risk"])
    ours = Outcome.stack(map(Outcome.of, results, risks))
    report: Report = {"n": problem.n, "weak": problem.weak, "methods": {}}
    for delta in DELTAS:
        # Some methods see only the first samples.
        report["methods"][str(delta)] = {
            name: score(Outcome(risks[: len(ok)], None, lower, upper, ok), ours.oracle(delta))
            for name, (lower, upper, ok) in _limits(problem, found, delta).items()
        }

    missed = ~((ours.lower <= risks) & (risks <= ours.upper))
    fired = {name: np.array([any(f.name == name for f in r.findings) for r in results]) for name in WARNINGS}
    fired["any"] = np.any(list(fired.values()), axis=0)
    report["warnings"] = {
        name: {"all": int(f.sum()), "misses": int(f[missed].sum())} for name, f in fired.items()
    }
    return report | {"misses": int(missed.sum())}
