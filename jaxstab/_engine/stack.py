"""Many candidates at once, so that one pass over the pairs gives their moments and covariances."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import accepted, serves
from jaxstab._contracts.learner import Learner, Refits, Work, refits_of
from jaxstab._core.flags import Flags
from jaxstab._core.numerics import for_each_row, safe_divide
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, is_tracing, row_count, take
from jaxstab._data.problem import Problem
from jaxstab._data.tables import blanked
from jaxstab._engine.candidates import Candidate, Candidates, candidate_of
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Options, compiled_if_eager, require_same_on_all_hosts
from jaxstab._engine.moments import Moments, Sums
from jaxstab._engine.pairs import Accumulator, sum_over_pairs
from jaxstab._engine.plans import Tile
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import XLA_WIDE_VECTORS, cached_jit, numpy_or_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import to_host

# A loop over this many takes a small part of the time that compiling would.
_FEW_TO_SUMMARIZE = 16


def stacked(trees: Sequence[PyTree], xp: Any) -> PyTree:
    return jax.tree.map(lambda *leaves: xp.stack([xp.asarray(leaf) for leaf in leaves]), *trees)


@cached_jit.static("function")
def _vmapped(function: Callable[..., PyTree], own: tuple[PyTree, ...], shared: tuple[PyTree, ...]) -> PyTree:
    return jax.vmap(lambda own: function(*own, *shared))(own)


def for_each(function: Callable[..., PyTree], own: tuple[PyTree, ...], *shared: PyTree) -> PyTree:
    """`function(*own, *shared)` for each candidate, stacked."""
    if is_tracing() or (count := row_count(own)) > _FEW_TO_SUMMARIZE:
        return to_host(_vmapped(function, own, shared))
    return stacked([function(*take(own, k), *shared) for k in range(count)], np)


# Up to this many candidates, treating every two of them costs little.
_FEW = 128
_BEARABLE = 1024
_MOST_ANCHORS = 64
# The share of a candidate's losses that may be missed, before intervals grow noticeably wider.
_MISSED = 0.01


class Anchors(NamedTuple):
    """Each candidate is close to its row of `weights` times the candidates at the sorted `index`."""

    index: Array  # type: ignore[assignment]  # hides the method of tuple
    weights: Array


def choose_anchors(losses: Array, zero_one: bool) -> Anchors | None:
    """By Gram–Schmidt with pivoting on the K×n losses; None where all candidates should be kept."""
    count, n = losses.shape
    # Equal 0-1 losses say little about the refits without two rows.
    if count <= (_BEARABLE if zero_one else _FEW):
        return None
    limits = np.finfo(losses.dtype)
    losses = np.asarray(losses, float)
    scales = np.max(np.abs(losses), axis=1)
    # A candidate that failed, or whose squares overflow, gets no weights.
    usable = (scales > 0) & (scales < float(limits.max) ** 0.5)
    scales[~usable] = 1
    rest = np.where(usable[:, None], losses, 0) / scales[:, None]
    index: list[int] = []
    coordinates = []
    norms = sizes = np.linalg.norm(rest, axis=1)
    while len(index) < min(_MOST_ANCHORS, n) and norms.max() > float(limits.eps) ** 0.75:
        index.append(int(np.argmax(norms)))
        direction = rest[index[-1]] / norms[index[-1]]
        coordinates.append(rest @ direction)
        rest -= coordinates[-1][:, None] * direction
        norms = np.sqrt(np.einsum("kn,kn->k", rest, rest))
    # Any n candidates would reproduce the losses, and nothing else.
    if not index or (count <= _BEARABLE and (len(index) == n or np.any(norms > _MISSED * sizes))):
        return None
    known = np.array(coordinates)
    weights = np.linalg.solve(np.triu(known[:, index]), known).T * scales[:, None] / scales[index]
    weights[index] = np.eye(len(index))
    return Anchors(np.sort(index), weights[:, np.argsort(index)])


# On a CPU, candidates taken in turn stay in cache, and run five times faster than a batch. Each turn
# copies a candidate's rows, which only pays while they are few, or a batch would make tiles tiny.
_FEW_ROWS = 4096
_MANY_CANDIDATES = 128
# A family's anchors are padded to a multiple of this, so that similar samples share a compilation.
_PADDING = 16
_FEWER = "Use a coarser grid, or js.tune."


class Family(Module):
    """Candidates of one structure: `members`, whose leaves have a leading axis, unless it is `alone`."""

    members: Candidate
    alone: bool = True
    in_turn: bool = False

    @property
    def size(self) -> int:
        return 1 if self.alone else len(self.members.losses)

    @property
    def pair_tile(self) -> int:
        return max(1, self.members.work.pair_tile // (1 if self.in_turn else self.size))

    def each(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        """Stack `function(member, *others)` over the members. `others` have a leading axis over them."""
        if self.alone:
            found = function(self.members, *take(others, 0))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], found)
        if self.in_turn:
            return jax.lax.map(lambda own: function(*own), (self.members, *others))
        return jax.vmap(function)(self.members, *others)


@cached_jit.static("options", "in_turn")
def _members(
    problem: Problem, learners: Learner | Array, shared: PyTree, options: Options, in_turn: bool
) -> Candidate:
    def member(own: Learner | Array) -> Candidate:
        if isinstance(own, Learner):
            return candidate_of(evolve(problem, learner=own), options, shared=shared)
        return candidate_of(evolve(problem, X=blanked(problem.X, own)), options)

    members = jax.lax.map(member, learners) if in_turn else jax.vmap(member)(learners)
    size = 2.0 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(members))
    Device.current().require_room(f"Holding {row_count(learners)} candidates at once", size, _FEWER)
    return members


def family_of(problem: Problem, learners: Learner | Array | None, options: Options) -> Family:
    """`learners` stacks the candidates' leaves, or the masks of the columns that the problem's own one sees.

    None stands for that learner alone.
    """
    if learners is None:
        return Family(candidate_of(problem, options))
    in_turn = True
    shared = None
    if isinstance(learners, Learner):
        # Real refits are batched within a candidate already, and a larger batch could deadlock LAPACK.
        in_turn = learners.refits_are_fits or not serves(learners.refits, problem.metadata)
        if serves(learners.prepare_grid, problem.metadata):
            keywords = accepted(learners.prepare_grid, problem.metadata)
            shared = learners.prepare_grid(problem.X, problem.y, **keywords)
    require_same_on_all_hosts(options.mesh, (problem, learners))
    members = _members(problem, learners, shared, options=options, in_turn=in_turn)
    count, n = members.losses.shape
    in_turn |= Device.current().is_cpu and (n <= _FEW_ROWS or count > _MANY_CANDIDATES)
    return Family(members, alone=False, in_turn=in_turn)


def _joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


@cached_jit
def _gathered(families: tuple[Family, ...]) -> tuple[Array, Flags]:
    losses = _joined([family.each(lambda member: member.losses) for family in families])
    # Every candidate gets every kind of flag, so that they stack.
    lowered = Flags()
    for family in families:
        lowered |= jax.tree.map(lambda mask: jnp.zeros(mask.shape[-1], bool), family.members.flags)
    return losses, _joined([family.each(lambda member: lowered | member.flags) for family in families])


class Stack(Candidates):
    """Families of candidates. Losses and flags have a leading axis over the candidates."""

    families: tuple[Family, ...]

    @classmethod
    def of(cls, families: tuple[Family, ...]) -> "Stack":
        members = [family.members for family in families]
        options = {each.work.options for each in members}
        work = Work(
            min(each.work.single_tile for each in members),
            min(family.pair_tile for family in families),
            sum(family.members.work.pair_flops * family.size for family in families),
            options=options.pop() if len(options) == 1 else XLA_WIDE_VECTORS,
        )
        outputs = [each.block_outputs for each in members]
        first = members[0]
        weights = first.weights if families[0].alone else take(to_host(first.weights), 0)
        stack = cls(*cls._losses_and_flags(families), work, weights, families, folds=first.folds)
        return evolve(stack, block_outputs=max(outputs) if all(outputs) else 0)

    @staticmethod
    def _losses_and_flags(families: tuple[Family, ...]) -> tuple[Array, Flags]:
        first, *others = families
        return _gathered(families) if others or first.alone else (first.members.losses, first.members.flags)

    @cached_jit
    def sensitivities(self) -> Array:
        # A host learner is alone and runs eagerly, where `each` would leave a program for every size.
        parts = [
            family.members.sensitivities() if family.alone else family.each(Candidate.sensitivities)
            for family in self.families
        ]
        return _relative_sum(parts)


@compiled_if_eager
def _relative_sum(parts: list[Array]) -> Array:
    stack = jnp.vstack(parts)
    return jnp.nansum(safe_divide(stack, jnp.mean(stack, axis=-1, keepdims=True)), axis=0)


class Difference(Stack):
    """Two learners, each alone, as one candidate: the first one's losses minus the second's."""

    @staticmethod
    def _losses_and_flags(families: tuple[Family, ...]) -> tuple[Array, Flags]:
        first, second = (family.members for family in families)
        return _minus(first.losses, second.losses, first.flags, second.flags)

    def changes(self, tile: Tile) -> TileValues:
        return _subtract(*(family.members.changes(tile) for family in self.families))


@numpy_or_jit
def _minus(first: Array, second: Array, first_flags: Flags, second_flags: Flags) -> tuple[Array, Flags]:
    return first - second, first_flags | second_flags


@compiled_if_eager
def _subtract(first: TileValues, second: TileValues) -> TileValues:
    # A fused multiply-add would leave a rounding error where the two are equal.
    values = jax.tree.map(lambda a, b: jnp.where(a == b, 0, a - b), first.values, second.values)
    return TileValues(values, first.status | second.status)


class JointSums(NamedTuple):
    each: Sums
    cross: Array  # Σ D_ij·D′_ji, for every two candidates, or every two anchors
    remainder: Array  # for each candidate, Σ ((E_ij + E_ji)/2)², where E is the part of D that anchors miss


def _flat_changes(changes: PyTree) -> tuple[Array, Array]:
    on_j, on_i = jax.lax.stop_gradient(changes.values)
    return on_j.ravel(), on_i.ravel()


def _weighted(tile: Tile, values: Array) -> Array:
    return values * for_each_row(jnp.asarray(tile.weight, values.dtype), values)


@compiled_if_eager
def _add_each(
    family: Family, moments: Moments, tile: Tile, anchored: Array | None, sums: Sums, weights: Array | None
) -> tuple[Sums, PyTree]:
    """Each member's sums with a tile added, and its changes there.

    Given each anchor's `D_ij + D_ji` as `anchored`, what the tile adds to its remainder replaces those.
    """

    def add(member: Candidate, own: Sums, weights: Array) -> tuple[Sums, PyTree]:
        changes = member.changes(tile)
        own = moments.add_changes(own, tile, changes)
        if anchored is None:
            return own, _flat_changes(changes)
        missed = (sum(_flat_changes(changes)) - weights @ anchored) / 2
        return own, jnp.vdot(_weighted(tile, missed), missed)

    return family.each(add, sums, weights)


@compiled_if_eager
def _changes_of_each(family: Family, tile: Tile) -> tuple[Array, Array]:
    return family.each(lambda member: _flat_changes(member.changes(tile)))


class _JointAccumulator(Accumulator):
    """Every candidate's moments, and the covariances of all. With `anchors`, only their changes are held."""

    moments: Moments
    anchors: tuple[Family, ...] = ()
    weights: Array | None = None

    def empty(self, stack: Stack) -> JointSums:
        count = len(stack.losses)
        dtype = stack.losses.dtype
        each = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), self.moments.empty(stack)
        )
        side = count if self.weights is None else self.weights.shape[1]
        return JointSums(each, jnp.zeros((side, side), dtype), jnp.zeros(count, dtype))

    def merge(self, first: JointSums, second: JointSums) -> JointSums:
        each = jax.vmap(self.moments.merge)(first.each, second.each)
        return JointSums(each, *jax.tree.map(jnp.add, first[1:], second[1:]))

    def add(self, carry: JointSums, stack: Stack, tile: Tile) -> JointSums:
        anchored = None
        if self.anchors:
            changes = _joined([_changes_of_each(family, tile) for family in self.anchors])
            # A failed anchor must not spoil the candidates that lean on it.
            on_j, on_i = (jnp.where(jnp.isfinite(half), half, 0) for half in changes)
            anchored = on_j + on_i
        parts = []
        for family, places in _places(stack):
            own = take((carry.each, self.weights), places)
            parts.append(_add_each(family, self.moments, tile, anchored, *own))
        each, found = _joined(parts)
        if self.anchors:
            carry = carry._replace(remainder=carry.remainder + found)
        else:
            on_j, on_i = found
        return carry._replace(each=each, cross=carry.cross + _weighted(tile, on_j) @ on_i.T)


def _places(stack: Stack) -> Iterator[tuple[Family, slice]]:
    start = 0
    for family in stack.families:
        yield family, slice(start, start + family.size)
        start += family.size


def _anchor_families(stack: Stack, index: Array) -> tuple[tuple[Family, ...], Array]:
    """The candidates at the sorted `index` as families, and which of their members are not padding."""
    families = []
    real = []
    for family, places in _places(stack):
        own = index[(places.start <= index) & (index < places.stop)] - places.start
        if len(own) and family.alone:
            families.append(family)
            real.append(True)
        elif len(own):
            padded = np.resize(own, min(len(own) + -len(own) % _PADDING, family.size))
            families.append(evolve(family, members=take(to_host(family.members), padded)))
            real.extend(np.arange(len(padded)) < len(own))
    return tuple(families), np.array(real)


def sum_jointly(
    stack: Stack, plan: Pairs, moments: Moments, anchors: Anchors | None, options: Options
) -> JointSums:
    """One pass over the pairs, for each candidate's moments and what their errors' covariance needs."""
    count = len(stack.losses)
    dtype = stack.losses.dtype
    if anchors is None:
        size = 10.0 * count**2 * dtype.itemsize
        Device.current().require_room(f"Comparing {count:,} candidates", size, _FEWER)
        return sum_over_pairs(stack, plan, _JointAccumulator(moments), options)
    families, real = _anchor_families(stack, anchors.index)
    weights = np.zeros((count, len(real)), dtype)
    weights[:, real] = anchors.weights
    sums = to_host(sum_over_pairs(stack, plan, _JointAccumulator(moments, families, weights), options))
    return sums._replace(cross=sums.cross[real][:, real])


def _with_refits(candidate: Candidate, refits: Refits | None) -> Candidate:
    return evolve(candidate, held_out=evolve(candidate.held_out, refits=refits))


def _stopped(problem: Problem, steps: tuple[int, ...], index: Array) -> Problem:
    return evolve(problem, learner=problem.learner.stopped_at(steps, index))


class _Stages(Family):
    """The stages, without their refits: stacked, each would have a copy of the data and a run of its own.

    The refits are made anew inside each vmap, which then batches only what depends on the stage.
    """

    problem: Problem = field(kw_only=True)
    steps: tuple[int, ...] = field(kw_only=True)

    def each(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        def at(index: Array, stage: Candidate, *own: PyTree) -> PyTree:
            problem = _stopped(self.problem, self.steps, index)
            refits = refits_of(problem.learner, problem.X, problem.y, problem.metadata)
            return function(_with_refits(stage, refits), *own)

        return jax.vmap(at)(jnp.arange(self.size, dtype=jnp.int32), self.members, *others)


@cached_jit.static("steps", "options")
def _at_each_step(problem: Problem, steps: tuple[int, ...], options: Options) -> Candidate:
    def stage(index: Array) -> Candidate:
        return _with_refits(candidate_of(_stopped(problem, steps, index), options), None)

    return jax.vmap(stage)(jnp.arange(len(steps), dtype=jnp.int32))


def stages_of(problem: Problem, steps: tuple[int, ...], options: Options) -> Stack:
    """A stack with a candidate for each of `steps`, whose pairs cost those of one."""
    require_same_on_all_hosts(options.mesh, problem)
    members = _at_each_step(problem, steps=steps, options=options)
    stages = _Stages(members, alone=False, problem=problem, steps=steps)
    return evolve(Stack.of((stages,)), work=members.work)
