"""How often a GPU would wait for the host, counted by running its branches on the CPU.

XLA decides on the host whether a loop goes on and which branch is taken, unless the count of turns is static.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_cuda_lowering import pretending_gpu

import jaxstab as js
from benchmarks.curves import draw
from benchmarks.jobs import JOBS

MOST_WAITS = 500
# Their waits would grow with their size. The others take a CPU too long in a card's tiles.
AT_FULL_SIZE = ("card_lasso", "card_tied_neighbours")


@contextlib.contextmanager
def counting_waits():
    """Yields a list that grows by one for each wait."""
    waits = []
    while_loop, fori_loop, cond, switch = jax.lax.while_loop, jax.lax.fori_loop, jax.lax.cond, jax.lax.switch

    def awaited(answer, *, in_batches):
        def note(answer):
            if in_batches or answer.ndim == 0:
                waits.append(1)
            return answer

        answer = jnp.asarray(answer)
        # A batch is one call: its loop has one test, and its branches become a select, which has none.
        shape = jax.ShapeDtypeStruct(answer.shape, answer.dtype)
        return jax.pure_callback(note, shape, answer, vmap_method="expand_dims")

    def counted_while(goes_on, body, start):
        def tested(state):
            return awaited(goes_on(state), in_batches=True), state

        # The answer is carried, since vmap would repeat the test to select among the members.
        return while_loop(lambda at: at[0], lambda at: tested(body(at[1])), tested(start))[1]

    def counted_fori(lower, upper, body, start, **options):
        if not any(isinstance(end, jax.core.Tracer) for end in (lower, upper)):
            return fori_loop(lower, upper, body, start, **options)
        first = jnp.asarray(lower, jnp.result_type(lower, upper))
        return counted_while(lambda at: at[0] < upper, lambda at: (at[0] + 1, body(*at)), (first, start))[1]

    def counted_choice(choose, answer, *others):
        return choose(awaited(answer, in_batches=False), *others)

    with pretending_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "while_loop", counted_while)
        patch.setattr(jax.lax, "fori_loop", counted_fori)
        patch.setattr(jax.lax, "cond", functools.partial(counted_choice, cond))
        patch.setattr(jax.lax, "switch", functools.partial(counted_choice, switch))
        yield waits


@pytest.mark.slow
def test_the_count_of_a_known_program():
    def halved(x):
        x = jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x > 0, jnp.negative, jnp.abs, x), x)

    with counting_waits() as waits:
        jax.block_until_ready(jax.jit(halved)(16.0))
        assert len(waits) == 5 + 3
        waits.clear()
        jax.block_until_ready(jax.vmap(halved)(np.array([2.0, 16.0])))
        assert len(waits) == 5


@pytest.mark.slow
def test_a_simulation_measures_its_samples_as_one_batch():
    def simulated():
        return js.simulate(js.Ridge(), draw, n=30, loss=js.losses.Squared(), repeats=200, key=0)

    with jax.numpy_rank_promotion("allow"):
        expected = simulated()
        with counting_waits() as waits:
            actual = simulated()
    assert actual.deleted == 200 and len(waits) < 50
    for ours, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_a_job_of_the_benchmark_seldom_waits(job):
    call = job.prepare(job.size if job.name in AT_FULL_SIZE else job.small)
    # The benchmark's own learner broadcasts as a user's would.
    with counting_waits() as waits, jax.numpy_rank_promotion("allow"):
        jax.block_until_ready(call())
    assert len(waits) <= MOST_WAITS


@pytest.mark.slow
def test_the_svm_waits_for_rounds_of_steps_and_not_for_each():
    call = next(job for job in JOBS if job.name == "card_svm").prepare(200)
    with counting_waits() as waits:
        jax.block_until_ready(call())
    assert len(waits) <= 100
