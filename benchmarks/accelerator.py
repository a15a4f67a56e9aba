"""A card against the host's CPU, the fused kernel against XLA, and the reference values on the card.

Without a card these cases run at small sizes and without targets, which checks the command and nothing more.
"""

import concurrent.futures
import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxstab as js
from benchmarks.harness import Row, disagreement, gemm_rate, regression, timed_in_turn
from benchmarks.jobs import JOBS, SQUARED, Call, Job, figures

Case = Callable[[bool], list[Row]]

_AT_MOST_TWICE_AS_SLOW = 1 / 2
_SECONDS_FOR_A_TRILLION = 2.0


def _is_small(quick: bool) -> bool:
    return quick or jax.default_backend() == "cpu"


def _worst(ours: list[Any], reference: list[Any]) -> float:
    # NumPy's max passes a NaN on, where Python's may drop it.
    return float(np.max([disagreement(*pair) for pair in zip(ours, reference, strict=True)]))


def _named(name: str, function: Callable[..., list[Row]], *arguments: Any) -> Case:
    case: Any = functools.partial(function, *arguments)
    case.__name__ = name
    return case


def reference_values(quick: bool) -> list[Row]:
    import pytest

    path = pathlib.Path(__file__).parents[1] / "tests" / "risk" / "test_reference_values.py"
    os.environ["JAXSTAB_OPTIMISE"] = "1"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = pytest.main([str(path), "-q", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider"])
    if status != 0:
        raise AssertionError(f"pytest ended with status {int(status)}:\n{printed.getvalue()}")
    return []


def _keep_to_the_cpu(cores: int | None) -> None:
    jax.config.update("jax_platforms", "cpu")
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    assert jax.default_backend() == "cpu", "an import started JAX's back end"


@functools.cache
def _prepared(name: str, size: int) -> Call:
    return next(job for job in JOBS if job.name == name).prepare(size)


def _on_the_host(name: str, size: int) -> tuple[list[Any], float]:
    """The figures and the seconds, which leave out the trip between the processes."""
    call = _prepared(name, size)
    start = time.perf_counter()
    found = jax.block_until_ready(call())
    return jax.device_get(found), time.perf_counter() - start


def against_the_cpu(job: Job, quick: bool) -> list[Row]:
    """The library picks its branches by JAX's default back end, so the CPU's side needs its own process."""
    size, shared = job.size, job.host_size or job.size
    if _is_small(quick):
        size, shared = job.small if size == shared else job.small * 9 // 8, job.small
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _keep_to_the_cpu, (job.host_cores,)
    ) as host:
        submit = functools.partial(host.submit, _on_the_host, job.name, shared)
        # The host's first call starts now, so that both sides compile at once.
        futures, host_seconds = itertools.chain([submit()], iter(submit, None)), []

        def theirs() -> list[Any]:
            found, seconds = next(futures).result()
            host_seconds.append(seconds)
            return found

        compared = None if shared == size else jax.device_get(job.prepare(shared)())
        ours, peer = timed_in_turn(job.prepare(size), theirs, rounds=2, repeats=2)
    apart = _worst(ours.result if compared is None else compared, peer.result)
    target = job.target or (None if job.host_size else _AT_MOST_TWICE_AS_SLOW)
    return [
        Row(
            job.work.format(size),
            job.dtype,
            ours.compile,
            ours.run,
            f"{job.host_cores} cores of the host's CPU" if job.host_cores else "the host's CPU",
            min(host_seconds[1:]) * (size / shared) ** job.power,
            None if _is_small(quick) else target,
            apart,
            note="" if shared == size else f"compared at {shared:,}; the CPU's time is scaled up from there",
            tolerance=job.tolerance,
        )
    ]


def ridge_in_numpy(X: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """In float64, for `js.Ridge()`: every leave-one-out loss, and β₂ over all pairs, in n·d² operations.

    With hat matrix H and held-out errors e, a change in loss is `2·e_i·e_j·H_ij / (1 − H_jj)` to first order.
    The rest alters β₂ by a share of the order of d/n².
    """
    n, d = X.shape
    X, y = X - X.mean(axis=0, dtype=float), y - y.mean(dtype=float)
    root = np.c_[X @ np.linalg.inv(np.linalg.cholesky(X.T @ X + np.eye(d))).T, np.full(n, n**-0.5)]
    leverage = np.einsum("nd,nd->n", root, root)
    losses = ((y - root @ (root.T @ y)) / (1 - leverage)) ** 2
    scored = losses / (1 - leverage) ** 2
    total = np.vdot((root.T * losses) @ root, (root.T * scored) @ root) - np.sum(
        losses * scored * leverage**2
    )
    return [losses, 2 * np.sqrt(total / (n * (n - 1)))]


def all_pairs_of_ridge(size: int, backend: str, quick: bool) -> list[Row]:
    """XLA has cases of its own, so that its figures survive a failure of the kernel."""
    n = 2000 if _is_small(quick) else size
    X, y = regression(n, 32)
    expected = ridge_in_numpy(X, y)

    def call(backend: str) -> Callable[[], js.Stability]:
        return lambda: js.stability(js.Ridge(), X, y, loss=SQUARED, pairs="all", backend=backend)

    ours, *rivals = timed_in_turn(*map(call, dict.fromkeys([backend, "xla"])), rounds=2, repeats=1)
    ours.result.check()
    apart = _worst([ours.result.losses, ours.result.beta(2)], expected)
    row = functools.partial(Row, f"ridge, all pairs, {n:,}×32, {backend}", "float32", ours.compile, ours.run)
    found = [
        row(
            "10¹² ordered pairs in 2 s",
            _SECONDS_FOR_A_TRILLION * n**2 / 1e12,
            1 if n == 1_000_000 else None,
            apart,
            share_of_limit=2 * n**2 * 32 / gemm_rate() / ours.run if size == 1_000_000 else None,
            note="compared with NumPy on the CPU: every loss, and β₂",
        )
    ]
    for xla in rivals:
        apart = _worst(figures(ours.result), figures(xla.result))
        note = f"{'pallas' if ours.run < xla.run else 'xla'} is faster"
        note += ", with the kernel interpreted" if jax.default_backend() != "gpu" else ""
        found.append(row("our XLA path", xla.run, None, apart, note=note))
    return found


CASES = (
    reference_values,
    _named("trillion_pairs", all_pairs_of_ridge, 1_000_000, "xla"),
    _named("trillion_pairs_fused", all_pairs_of_ridge, 1_000_000, "pallas"),
    _named("many_pairs", all_pairs_of_ridge, 200_000, "xla"),
    _named("many_pairs_fused", all_pairs_of_ridge, 200_000, "pallas"),
    _named("few_pairs_fused", all_pairs_of_ridge, 20_000, "pallas"),
    *(_named(job.name, against_the_cpu, job) for job in JOBS),
)
