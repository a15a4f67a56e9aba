"""One learner at several steps of its training, as candidates that share each run."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, refits_of
from jaxstab._core.pytree import Array, PyTree, evolve
from jaxstab._data.problem import Problem
from jaxstab._refits.candidates import Candidate, candidate_of
from jaxstab._refits.job import Options
from jaxstab._refits.mesh import require_same_on_all_hosts
from jaxstab._refits.stack import Family, Stack
from jaxstab._runtime.compilation import staged


def _with_refits(candidate: Candidate, refits: Refits | None) -> Candidate:
    return evolve(candidate, held_out=evolve(candidate.held_out, refits=refits))


def _stopped(problem: Problem, steps: tuple[int, ...], index: Array) -> Problem:
    return evolve(problem, learner=problem.learner.stopped_at(steps, index))


class _Stages(Family):
    """The stages, without their refits: stacked, each would have a copy of the data and a run of its own.

    The refits are made anew inside each vmap, which then batches only what depends on the stage.
    """

    problem: Problem
    steps: tuple[int, ...]

    def each(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        def at(index: Array, stage: Candidate, *own: PyTree) -> PyTree:
            problem = _stopped(self.problem, self.steps, index)
            refits = refits_of(problem.learner, problem.X, problem.y, problem.metadata)
            return function(_with_refits(stage, refits), *own)

        return jax.vmap(at)(jnp.arange(self.size, dtype=jnp.int32), self.members, *others)


@functools.partial(staged, static_argnames=("steps", "options"))
def _at_each_step(problem: Problem, steps: tuple[int, ...], options: Options) -> Candidate:
    def stage(index: Array) -> Candidate:
        return _with_refits(candidate_of(_stopped(problem, steps, index), options), None)

    return jax.vmap(stage)(jnp.arange(len(steps), dtype=jnp.int32))


def stages_of(problem: Problem, steps: tuple[int, ...], options: Options) -> Stack:
    """A stack with a candidate for each of `steps`, whose pairs cost those of one."""
    require_same_on_all_hosts(options.mesh, problem)
    members = _at_each_step(problem, steps=steps, options=options)
    stages = _Stages(members, alone=False, in_turn=False, problem=problem, steps=steps)
    return evolve(Stack.of((stages,)), work=members.work)
