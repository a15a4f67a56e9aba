"""The learner contract, as named checks that anyone can run on their own class."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, Points, Predicted, RowSets, serves, with_offset
from jaxstab._contracts.learner import (
    BlockRefits,
    Learner,
    Refits,
    Singles,
    SparseRefits,
    fit_and_predict,
    overrides,
    predict_rows,
    refits_of,
    require_class_scores,
)
from jaxstab._contracts.wrapper import HostLearner, rows_of
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import float_parameters, with_leaves
from jaxstab._core.numerics import expand_to
from jaxstab._core.pytree import Array, Module, PyTree, is_float, is_tracing, row_count, take
from jaxstab._data.problem import Problem, prepare
from jaxstab._results.record import Record
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import HostData, cast, computing_in

_PAIRS = 12
_STEP = 1e-5  # of finite differences
_GRADIENT_TOLERANCE = 1e-3


class LearnerReport(Record):
    """For each check in `names`: its outcome ("passed", "failed" or "skipped"), and a note on why."""

    learner: str
    names: tuple[str, ...]
    outcomes: tuple[str, ...]
    notes: tuple[str, ...]

    def __getitem__(self, name: str) -> str:
        return dict(zip(self.names, self.outcomes, strict=True))[name]

    def __repr__(self) -> str:
        counts = ", ".join(f"{self.outcomes.count(o)} {o}" for o in sorted(set(self.outcomes)))
        rows = zip(self.names, self.outcomes, self.notes, strict=True)
        lines = (f"  {name:<13}{outcome:<9}{note}".rstrip() for name, outcome, note in rows)
        return "\n".join([f"Checks of {self.learner}: {counts}", *lines])


class _Skipped(Exception):
    pass


class _Failed(Exception):
    pass


@cached_jit
def _probe(learner: Learner, X: PyTree, y: PyTree, pairs: Array, extras: Metadata) -> dict[str, Array]:
    """What each method of the learner's refits gives for these pairs of rows, by its name."""
    refits = refits_of(learner, X, y, extras)
    rows = jnp.arange(refits.n, dtype=jnp.int32)
    j, i = pairs.T
    singles = Singles(*refits.without_one(rows))
    on_j, on_i, status = refits.without_two(singles, i, j)
    origin = singles.prediction[pairs] if refits.changes else 0
    found = {
        "status": jnp.any(singles.status != 0) | jnp.any(status != 0),
        "without_one": singles.prediction[pairs],
        "without_two": origin + jnp.stack([on_j, on_i], axis=1),
    }
    if overrides(refits, Refits.predict_without):
        found["predict_without"] = refits.predict_without(singles, i, rows)
    if overrides(refits, Refits.fitted):
        found["fitted"] = refits.fitted()
    if isinstance(refits, BlockRefits):
        block = jnp.stack(refits.without_block(singles, i, j)[:2], axis=2)
        found["without_block"] = origin + block[np.diag_indices(len(pairs))]
    if isinstance(refits, SparseRefits):
        a, b, valid = (part[:, None] for part in refits.changing_pairs(singles))
        i, j = i[None], j[None]
        found["listed"] = jnp.sum(valid & (((a == i) & (b == j)) | ((a == j) & (b == i))), axis=0)
    return found


@cached_jit
def _probe_points(learner: Learner, X: PyTree, y: PyTree, removed: Array, new: PyTree) -> dict[str, Array]:
    """What the refits give without the rows `removed`, on those and at the `new` points."""
    refits = learner.refits(X, y)
    sets = RowSets.of(removed, refits.n)
    points = Points(*refits.read_points(new, sets.sizes))
    held_out, status, after, change = Predicted(*refits.without(sets, points))
    if after is change is None:
        raise _Failed("at new points, `without` gives neither after nor change")
    found = {"status": jnp.any(status) | (points.status != 0), "fitted": points.fitted, "held_out": held_out}
    if after is not None:
        found["after"] = after
    if change is not None:
        found["change"] = points.fitted[None] + change
    return found


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def _scaled(tree: PyTree, factor: float) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * factor if is_float(leaf) else leaf, tree)


def _rebuilt(value: Any) -> Any:
    """A copy made by the constructors, with every float leaf a little smaller."""
    if isinstance(value, Module):
        children = {path[0].name for path, _ in jax.tree.leaves_with_path(value)}
        return value.replace(**{name: _rebuilt(getattr(value, name)) for name in children})
    if type(value) in (tuple, list):
        return type(value)(map(_rebuilt, value))
    return _scaled(value, 0.99)


class _Checks:
    """Each method named in `_REMEDIES` is a check. It may return a note, or raise `_Failed` or `_Skipped`."""

    def __init__(self, given: Learner, problem: Problem, tolerance: float) -> None:
        self.given = given
        self.problem = problem
        self.tolerance = tolerance
        self.learner = problem.learner
        self.task: PyTree = (problem.learner, problem.X, problem.y)
        self.extras = {name: each for name, each in problem.metadata.items() if name in ("weights", "offset")}
        n = row_count(problem.X)
        self.rows = np.arange(n)
        rng = np.random.default_rng(0)
        drawn = [rng.choice(n, 2, replace=False)[::-1] for _ in range(_PAIRS - 2)]
        self.pairs = np.array([(n - 1, 0), (0, 1), *drawn], np.int32)

    def outcome(self, check: str) -> tuple[str, str]:
        if isinstance(self.learner, HostLearner) and check not in _ON_HOST:
            return "skipped", "the learner runs outside JAX"
        try:
            return "passed", getattr(self, check)() or ""
        except _Skipped as reason:
            return "skipped", str(reason)
        except _Failed as reason:
            return "failed", str(reason)
        except Exception as error:
            return "failed", f"raised {type(error).__name__}: {str(error).strip()}".splitlines()[0]

    def _real_fit(self, rows: np.ndarray, at: PyTree = None) -> np.ndarray:
        """The predictions on all rows, or `at` other points, of the fit to `rows`."""
        learner, X, y = self.task
        if isinstance(learner, HostLearner):
            kept, X = map(HostData, learner.split_table(X.table, rows, self.rows))
            metadata = rows_of(learner, self.problem.metadata, rows)
        else:
            kept, metadata = take((X, self.problem.metadata), rows)
        at = with_offset(X, self.extras) if at is None else at
        predictions, status = fit_and_predict(learner, kept, take(y, rows), at, metadata)
        if status != 0 or not np.isfinite(predictions).all():
            what = "reports a bad fit" if status != 0 else "predicts NaN or infinity"
            raise _Failed(f"the fit to {len(rows)} of the {len(self.rows)} rows {what}")
        return np.asarray(predictions)

    def _without(self, removed: np.ndarray, at: PyTree = None) -> np.ndarray:
        return np.array([self._real_fit(np.delete(self.rows, rows), at) for rows in removed])

    def _held_out(self, removed: np.ndarray) -> np.ndarray:
        return self._without(removed)[np.arange(len(removed))[:, None], removed]

    @functools.cached_property
    def _full(self) -> np.ndarray:
        return self._real_fit(self.rows)

    def _two_out(self, task: PyTree) -> Array:
        return _probe(*task, self.pairs, {})["without_two"]

    def _require_close(self, found: Array, expected: Array, what: str, against: str = "real refits") -> float:
        found, expected = np.asarray(found), np.asarray(expected)
        if found.shape != expected.shape:
            raise _Failed(f"{what} has shape {found.shape}, but {against} {expected.shape}")
        # Relative to how much the predictions vary, so that an offset in y hides nothing.
        rounding = 1e3 * np.finfo(float).eps * np.abs(self._full).max() / self.tolerance
        scale = max(np.ptp(self._full), np.ptp(expected), rounding, np.finfo(float).tiny)
        gap = float(np.abs(found - expected).max() / scale)
        if not gap <= self.tolerance:
            raise _Failed(f"{what} differs from {against} by {gap:.1e} of the predictions' range")
        return gap

    def _largest_gap(self, found: dict[str, Array], **expected: Array) -> float:
        if found["status"]:
            raise _Failed("the fast path reports a bad refit where real refits are good")
        return max(
            self._require_close(found[name], expected[name], name) for name in expected if name in found
        )

    def fit(self) -> None:
        require_class_scores(self.learner, self._full.shape[1:])
        if self.learner.output == "probabilities":
            sums_to_one = self._full[0].size == 1 or np.allclose(self._full.sum(axis=1), 1)
            if not (sums_to_one and np.all(np.abs(self._full - 0.5) <= 0.5 + 1e-9)):
                raise _Failed("the outputs are no probabilities; declare logits or a margin")

    def determinism(self) -> None:
        def lowered() -> Any:
            return jax.jit(lambda m, X, y: predict_rows(m, m.fit(X, y), X)).lower(*self.task)

        if not isinstance(self.learner, HostLearner):
            # What Python draws or counts during a trace is frozen into it, so trace twice.
            traces = lowered(), lowered()
            if traces[0].as_text() != traces[1].as_text():
                first, second = (trace.compile()(*self.task) for trace in traces)
                self._require_close(first, second, "one trace", "another")
        self._require_close(self._real_fit(self.rows), self._full, "a second fit", "the first")

    def symmetry(self) -> None:
        if not self.learner.symmetric:
            raise _Skipped("the learner does not declare symmetric = True")
        for order in (self.rows[::-1], np.random.default_rng(0).permutation(self.rows)):
            self._require_close(self._real_fit(order), self._full, "a fit to reordered rows", "the fit")

    def fit_weighted(self) -> None:
        if not self.learner.has_fit_weighted:
            raise _Skipped("the learner defines no fit_weighted")
        others = dict(self.extras)
        given = others.pop("weights", 1.0)
        if not serves(self.learner.fit_weighted, others):
            raise _Skipped("fit_weighted takes no offset, so it is not called with one")

        @cached_jit
        def weighted(learner: Learner, X: PyTree, y: PyTree, weights: Array) -> Array:
            model = learner.fit_weighted(X, y, weights, **others)
            return predict_rows(learner, model, with_offset(X, others))

        for pair, expected in zip(self.pairs, self._without(self.pairs[:3]), strict=False):
            found = weighted(*self.task, given * (1.0 - np.isin(self.rows, pair)))
            self._require_close(found, expected, "fit_weighted", "fit on the rows kept")

    def fast_path(self) -> str:
        if type(jax.eval_shape(refits_of, *self.task, self.extras)) is Refits:
            raise _Skipped("the learner has no fast path, so every refit is real")
        found = jax.device_get(_probe(*self.task, self.pairs, self.extras))
        doubles = self._held_out(self.pairs)
        singles = self._held_out(self.pairs.reshape(-1, 1)).reshape(doubles.shape)
        gap = self._largest_gap(
            found,
            without_one=singles,
            without_two=doubles,
            without_block=doubles,
            predict_without=self._without(self.pairs[:, 1]),
            fitted=self._full,
        )
        if "listed" in found:
            if found["listed"].max() > 1:
                raise _Failed("changing_pairs lists a pair twice")
            implied = np.where(expand_to(found["listed"], doubles), doubles, singles)
            self._require_close(implied, doubles, "a pair that changing_pairs omits", "its real refit")
        return f"within {gap:.0e} of real refits"

    def predictor(self) -> str:
        if not overrides(jax.eval_shape(refits_of, *self.task, {}), Refits.without):
            raise _Skipped("the refits define no `without`, so those for new points are real")
        # Points between the rows, since a shortcut may be right only on those.
        X = jax.device_get(self.problem.X)
        new = jax.tree.map(lambda a: 0.7 * a + 0.3 * np.roll(a, 1, axis=0) if is_float(a) else a, X)
        fitted = self._real_fit(self.rows, new)
        gaps = []
        for removed in (self.pairs[:, 1:], self.pairs):
            found = _probe_points(*self.task, removed, new)
            held_out = self._held_out(removed)
            after = self._without(removed, new)
            gaps.append(self._largest_gap(found, fitted=fitted, held_out=held_out, after=after, change=after))
        return f"within {max(gaps):.0e} of real refits"

    def jit(self) -> None:
        if not np.isfinite(self._two_out(self.task)).all():
            raise _Failed("compiled refits give NaN or infinity")

    def vmap(self) -> None:
        other = (_scaled(self.learner, 0.9), *take(self.task[1:], np.roll(self.rows, 1)))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), self.task, other)
        looped = np.array([self._two_out(self.task), self._two_out(other)])
        self._require_close(cached_jit(jax.vmap(self._two_out))(stacked), looped, "vmap", "a loop")

    def grad(self) -> str:
        given = dict(zip(("learner", "X", "y"), self.task, strict=True))
        floats = float_parameters(given)

        def held_out(changed: dict[str, Array]) -> Array:
            at = with_leaves(given, changed)
            found = _probe(at["learner"], at["X"], at["y"], self.pairs, {})
            return jnp.append(found["without_one"], found["without_two"])

        def summary(values: Array) -> Array:
            """One number that depends on all values, with weights that do not cancel."""
            return values @ _noise(values.size).astype(values.dtype)

        slopes = cached_jit(jax.grad(lambda changed: summary(held_out(changed))))(floats)
        checked = []
        for name, slope in jax.device_get(slopes).items():
            if not np.isfinite(slope).all():
                raise _Failed(f"the gradient in {name} is not finite")
            leaf = np.asarray(floats[name])
            size = np.abs(leaf) if name.startswith("learner") else np.ma.masked_invalid(leaf).std(axis=0)
            size = np.ma.filled(size, 0)  # of a column that is all gaps
            if not np.any(size) or not np.isfinite(size).all():
                continue
            direction = size * _noise(*leaf.shape)
            moved = {t: np.asarray(held_out({name: leaf + t * _STEP * direction})) for t in (1, -1, 3, -3)}
            near, far = ((moved[t] - moved[-t]) / (2 * t * _STEP) for t in (1, 3))
            allowed = _GRADIENT_TOLERANCE * np.linalg.norm(near) + 1e-6 * np.abs(self._full).max()
            # Where two step sizes disagree there is a jump or noise, and no slope to compare with.
            if not abs(summary(near - far)) <= allowed:
                continue
            ours, theirs = np.sum(slope * direction), summary(near)
            if abs(ours - theirs) > 3 * allowed:
                raise _Failed(f"the slope in {name} is {ours:.6g}, but finite differences give {theirs:.6g}")
            checked.append(name)
        if not checked:
            raise _Skipped("the gradients are finite, but nothing is smooth enough for finite differences")
        return f"in {', '.join(checked)}"

    def one_trace(self) -> None:
        first, second = (jax.tree.map(np.shape, each) for each in (self.given, _rebuilt(self.given)))
        if first != second:
            raise _Failed(
                "new values of the float fields would compile again: something static depends on them"
            )

    def dtype(self) -> None:
        def outputs(learner: Learner, X: PyTree, y: PyTree) -> dict[str, Array]:
            prediction = learner.predict(learner.fit(X, y), take(X, 0))
            return {"predict": prediction, **_probe(learner, X, y, self.pairs, {})}

        for dtype in (np.float32, np.float64):
            for name, shape in jax.eval_shape(outputs, *cast(self.task, dtype)).items():
                if is_float(shape) and shape.dtype != dtype and not shape.weak_type:
                    raise _Failed(f"{name} gives {shape.dtype} for {np.dtype(dtype)} data")


# In the order they run, with what to do about a failure.
_REMEDIES = {
    "fit": "Look at the fit with js.fit. fit and predict get traced arrays: use jax.numpy and jnp.where.",
    "determinism": "Draw any randomness from jax.random.key(self.seed).",
    "symmetry": "Remove symmetric = True, or make the fit ignore the order of the rows.",
    "fit_weighted": "Make rows of weight 0 count for nothing, or remove fit_weighted.",
    "fast_path": "Correct refits, or remove it. For an iterative fit, tighten both or raise tolerance=.",
    "predictor": "Correct the refits' `without` and `read_points`, or remove them.",
    "jit": "Use jax.numpy, and no Python branch on the value of an array or a float field.",
    "vmap": "Use only operations that JAX can batch.",
    "grad": "Use lax.scan or lax.custom_root for loops, and mask before dividing or taking roots.",
    "one_trace": "Keep floats in float fields, and build no closure in the constructor.",
    "dtype": "Create arrays with dtype=X.dtype, and use Python floats for constants.",
}
_ON_HOST = ("fit", "determinism", "symmetry", "fit_weighted")
_WITH_EXTRAS = ("fit", "symmetry", "fit_weighted", "fast_path")


def check_learner(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    checks: Sequence[str] | None = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    tolerance: float = 1e-6,
) -> LearnerReport:
    """Test a learner against its contract, in float64, on a small sample (a few dozen rows) that it can fit.

    Args:
        checks: some of "fit", "determinism", "symmetry", "fit_weighted", "fast_path", "predictor", "jit",
            "vmap", "grad", "one_trace" and "dtype". By default all. One that does not apply is skipped.
        weights, offset: as for `stability`. With them, the checks are "fit", "symmetry", "fit_weighted" and
            "fast_path".
        tolerance: how far predictions that should be equal may differ, as a share of their range.

    Print the report, index it by a check's name, or call `check()` to raise unless it is `ok`.

    >>> js.check_learner(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], checks=["symmetry", "one_trace"])
    Checks of Ridge: 2 passed
      symmetry     passed
      one_trace    passed
    """
    if is_tracing():
        raise TypeError("check_learner runs jit, vmap and grad itself. Call it plainly.")
    offered = list(_REMEDIES if weights is None and offset is None else _WITH_EXTRAS)
    checks = [checks] if isinstance(checks, str) else checks
    asked = offered if checks is None else list(checks)
    if not asked or not set(asked) <= set(offered):
        raise ValueError(f"checks must list some of {offered}; got {checks!r}.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1; got {tolerance!r}.")
    problem = prepare(learner, X, y, weights=weights, offset=offset, classes=classes, dtype=np.float64)
    names = tuple(name for name in _REMEDIES if name in asked)
    with computing_in(np.float64):
        outcomes, notes = zip(*map(_Checks(learner, problem, tolerance).outcome, names), strict=True)
    flags = Flags()
    for name, outcome, note in zip(names, outcomes, notes, strict=True):
        if outcome == "failed":
            flags = flags.add(Kind(name, f"Check {name} failed: {note.rstrip('.')}", _REMEDIES[name]), True)
    return LearnerReport(learner.printed_name, names, outcomes, notes, _flags=flags)
