"""The learner contract, as named checks that anyone can run on their own class."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, Points, Predicted, RowSets, serves, with_offset
from jaxstab._contracts.learner import (
    BlockRefits,
    Doubles,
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
from jaxstab._core.pytree import Array, Module, PyTree, is_float, is_tracing, row_count, take
from jaxstab._data.problem import Problem, prepare
from jaxstab._results.record import Record
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import HostData, cast, computing_in

_PAIRS = 12
_DIFFERENCE_STEP = 1e-5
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
def _probe(learner: Learner, X: PyTree, y: PyTree, i: Array, j: Array, extras: Metadata) -> dict[str, Array]:
    """What the learner's refits give for the pairs (i, j), as the engine would ask for it."""
    refits, rows = refits_of(learner, X, y, extras), jnp.arange(row_count(X), dtype=jnp.int32)
    singles = Singles(*refits.without_one(rows))
    doubles = Doubles(*refits.without_two(singles, i, j))

    def predictions(on_j: Array, on_i: Array) -> Array:
        stacked = jnp.stack([on_j, on_i], axis=1)
        return stacked + singles.prediction[jnp.stack([j, i], axis=1)] if refits.changes else stacked

    found = {
        "without_one": singles.prediction[i],
        "without_two": predictions(doubles.on_j, doubles.on_i),
        "status": jnp.any(singles.status != 0) | jnp.any(doubles.status != 0),
    }
    if overrides(refits, Refits.predict_without):
        found["predict_without"] = refits.predict_without(singles, i, rows)
    if overrides(refits, Refits.fitted):
        found["fitted"] = refits.fitted()
    if isinstance(refits, BlockRefits):
        diagonal = (jnp.arange(len(i)),) * 2
        found["without_block"] = predictions(
            *(half[diagonal] for half in refits.without_block(singles, i, j)[:2])
        )
    if isinstance(refits, SparseRefits):
        a, b, valid = (part[:, None] for part in refits.changing_pairs(singles))
        found["listed"] = jnp.sum(valid & (((a == i) & (b == j)) | ((a == j) & (b == i))), axis=0)
    return found


@cached_jit
def _probe_points(learner: Learner, X: PyTree, y: PyTree, removed: Array, new: PyTree) -> dict[str, Any]:
    """What the refits give without the rows `removed`, on those and at the `new` points."""
    refits, sets = learner.refits(X, y), RowSets.of(removed, row_count(X))
    points = Points(*refits.read_points(new, sets.sizes))
    found = Predicted(*refits.without(sets, points))
    return {
        "status": (points.status != 0) | jnp.any(found.status != 0),
        "fitted": points.fitted,
        "held_out": found.held_out,
        "after": found.after,
        "change": None if found.change is None else points.fitted[None] + found.change,
    }


def _between(X: PyTree) -> PyTree:
    """Points that are no rows, since a shortcut may be right only on those."""
    return jax.tree.map(lambda a: 0.7 * a + 0.3 * np.roll(a, 1, axis=0) if is_float(a) else a, X)


def _weights(size: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=size)


def _scaled(tree: PyTree, factor: float) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * factor if is_float(leaf) else leaf, tree)


def _rebuilt(value: Any) -> Any:
    """Through the constructors, with every float leaf a little smaller."""
    if isinstance(value, Module):
        children = {path[0].name for path, _ in jax.tree.leaves_with_path(value)}
        return value.replace(**{name: _rebuilt(getattr(value, name)) for name in children})
    if type(value) in (tuple, list):
        return type(value)(map(_rebuilt, value))
    return _scaled(value, 0.99)


class _Checks:
    """Each method named in `_REMEDIES` is a check: it returns a note, or raises `_Failed` or `_Skipped`."""

    def __init__(self, given: Learner, problem: Problem, tolerance: float) -> None:
        self.given, self.tolerance = given, tolerance
        self.learner, self.X, self.y = problem.learner, problem.X, problem.y
        self.n, self.metadata = row_count(self.X), problem.metadata
        self.extras = {name: value for name, value in self.metadata.items() if name in ("weights", "offset")}
        rng = np.random.default_rng(0)
        drawn = [(0, self.n - 1), (1, 0)] + [rng.choice(self.n, 2, replace=False) for _ in range(_PAIRS - 2)]
        self.i, self.j = np.array(drawn, np.int32).T

    def _real_fit(self, rows: np.ndarray, at: PyTree = None) -> np.ndarray:
        """The predictions on all rows, or `at` other points, of the fit to `rows`."""
        learner, X = self.learner, self.X
        if isinstance(learner, HostLearner):
            kept, X = map(HostData, learner.split_table(X.table, rows, np.arange(self.n)))
            metadata = rows_of(learner, self.metadata, rows)
        else:
            kept, metadata = take((X, self.metadata), rows)
        at = with_offset(X, self.extras) if at is None else at
        predictions, status = fit_and_predict(learner, kept, take(self.y, rows), at, metadata)
        if status != 0 or not np.isfinite(predictions).all():
            what = "reports a bad fit" if status != 0 else "predicts NaN or infinity"
            raise _Failed(f"the fit to {len(rows)} of the {self.n} rows {what}")
        return np.asarray(predictions)

    def _without(self, *rows: int, at: PyTree = None) -> np.ndarray:
        return self._real_fit(np.delete(np.arange(self.n), list(rows)), at)

    @functools.cached_property
    def _full(self) -> np.ndarray:
        return self._without()

    def _found(self, learner: Learner, X: PyTree, y: PyTree) -> dict[str, Array]:
        return jax.device_get(_probe(learner, X, y, self.i, self.j, self.extras))

    def _require_close(self, found: Array, expected: Array, what: str, against: str = "real refits") -> float:
        if np.shape(found) != np.shape(expected):
            raise _Failed(f"{what} has shape {np.shape(found)}, but {against} {np.shape(expected)}")
        # Relative to how much the predictions vary, so that an offset in y hides nothing.
        rounding = 1e3 * np.finfo(float).eps * np.abs(self._full).max() / self.tolerance
        scale = max(np.ptp(self._full), np.ptp(expected), rounding, np.finfo(float).tiny)
        gap = float(np.abs(np.asarray(found) - expected).max() / scale)
        if not gap <= self.tolerance:
            raise _Failed(f"{what} differs from {against} by {gap:.1e} of the predictions' range")
        return gap

    def outcome(self, check: str) -> tuple[str, str]:
        if isinstance(self.learner, HostLearner) and check not in _ON_HOST:
            return "skipped", "the learner runs outside JAX"
        try:
            return "passed", getattr(self, check)()
        except _Skipped as reason:
            return "skipped", str(reason)
        except _Failed as reason:
            return "failed", str(reason)
        except Exception as error:
            return "failed", f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

    def fit(self) -> str:
        require_class_scores(self.learner, self._full.shape[1:])
        if self.learner.output == "probabilities":
            sums_to_one = self._full[0].size == 1 or np.allclose(self._full.sum(axis=1), 1)
            if not (sums_to_one and np.all(np.abs(self._full - 0.5) <= 0.5 + 1e-9)):
                raise _Failed("the outputs are no probabilities; declare logits or a margin")
        return ""

    def determinism(self) -> str:
        learner, X, y, again = self.learner, self.X, self.y, self._without()
        if not isinstance(learner, HostLearner):
            # What Python draws or counts during a trace is frozen into it, so trace twice.
            def lowered() -> Any:
                return jax.jit(lambda m, X, y: predict_rows(m, m.fit(X, y), X)).lower(learner, X, y)

            first, second = lowered(), lowered()
            if first.as_text() != second.as_text():
                values = [each.compile()(learner, X, y) for each in (first, second)]
                self._require_close(values[0], np.asarray(values[1]), "one trace", "another")
        self._require_close(again, self._full, "a second fit", "the first")
        return ""

    def symmetry(self) -> str:
        if not self.learner.symmetric:
            raise _Skipped("the learner does not declare symmetric = True")
        orders = np.arange(self.n)[::-1], np.random.default_rng(0).permutation(self.n)
        for order in orders:
            self._require_close(self._real_fit(order), self._full, "a fit to reordered rows", "the fit")
        return ""

    def fit_weighted(self) -> str:
        if not self.learner.has_fit_weighted:
            raise _Skipped("the learner defines no fit_weighted")
        others = dict(self.extras)
        given = others.pop("weights", 1.0)
        if not serves(self.learner.fit_weighted, others):
            raise _Skipped("fit_weighted takes no offset, so it is not called with one")

        @cached_jit
        def weighted(learner: Learner, X: PyTree, y: PyTree, weights: Array) -> Array:
            return predict_rows(
                learner, learner.fit_weighted(X, y, weights, **others), with_offset(X, others)
            )

        for pair in zip(self.i[:3], self.j[:3], strict=True):
            found = weighted(self.learner, self.X, self.y, given * (1.0 - np.isin(np.arange(self.n), pair)))
            self._require_close(found, self._without(*pair), "fit_weighted", "fit on the rows kept")
        return ""

    def fast_path(self) -> str:
        if type(jax.eval_shape(refits_of, self.learner, self.X, self.y, self.extras)) is Refits:
            raise _Skipped("the learner has no fast path, so every refit is real")
        found, pairs = self._found(self.learner, self.X, self.y), list(zip(self.i, self.j, strict=True))
        singles = {row: self._without(row) for row in {*self.i, *self.j}}
        doubles = np.array([self._without(i, j)[[j, i]] for i, j in pairs])
        if found.pop("status"):
            raise _Failed("the fast path reports a bad refit where real refits are good")
        if (listed := found.pop("listed", None)) is not None:
            if listed.max() > 1:
                raise _Failed("changing_pairs lists a pair twice")
            before = np.array([[singles[j][j], singles[i][i]] for i, j in pairs])
            before[listed == 1] = doubles[listed == 1]
            self._require_close(before, doubles, "a pair that changing_pairs omits", "its real refit")
        expected = {
            "without_one": np.array([singles[i][i] for i in self.i]),
            "without_two": doubles,
            "without_block": doubles,
            "predict_without": np.array([singles[i] for i in self.i]),
            "fitted": self._full,
        }
        gaps = [self._require_close(found[name], expected[name], name) for name in found]
        return f"within {max(gaps):.0e} of real refits"

    def predictor(self) -> str:
        if not overrides(jax.eval_shape(refits_of, self.learner, self.X, self.y, {}), Refits.without):
            raise _Skipped("the refits define no `without`, so those for new points are real")
        new = _between(jax.device_get(self.X))
        fitted = self._without(at=new)
        gaps = []
        for removed in (self.i[:, None], np.stack([self.i, self.j], axis=1)):
            found = jax.device_get(_probe_points(self.learner, self.X, self.y, removed, new))
            if found.pop("status"):
                raise _Failed("`without` reports a bad refit where real refits are good")
            if found["after"] is found["change"] is None:
                raise _Failed("at new points, `without` gives neither after nor change")
            after = np.array([self._without(*rows, at=new) for rows in removed])
            held_out = np.array([self._without(*rows)[rows] for rows in removed])
            expected = {"fitted": fitted, "held_out": held_out, "after": after, "change": after}
            for name, values in found.items():
                if values is not None:
                    gaps.append(self._require_close(values, expected[name], f"at new points, {name}"))
        return f"within {max(gaps):.0e} of real refits"

    def jit(self) -> str:
        found = self._found(self.learner, self.X, self.y)
        if not np.isfinite(found["without_two"]).all():
            raise _Failed("compiled refits give NaN or infinity")
        return ""

    def vmap(self) -> str:
        order = np.roll(np.arange(self.n), 1)
        members = [
            (self.learner, self.X, self.y),
            (_scaled(self.learner, 0.9), take(self.X, order), take(self.y, order)),
        ]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
        probe = cached_jit(jax.vmap(lambda m, X, y: _probe(m, X, y, self.i, self.j, {})["without_two"]))
        for found, member in zip(np.asarray(probe(*stacked)), members, strict=True):
            self._require_close(found, self._found(*member)["without_two"], "vmap", "a loop")
        return ""

    def grad(self) -> str:
        given = {"learner": self.learner, "X": self.X, "y": self.y}
        floats = float_parameters(given)

        def held_out(changed: dict[str, Array]) -> Array:
            at = with_leaves(given, changed)
            found = _probe(at["learner"], at["X"], at["y"], self.i, self.j, {})
            return jnp.concatenate([found["without_one"].ravel(), found["without_two"].ravel()])

        def summary(changed: dict[str, Array]) -> Array:
            """One number that depends on every held-out prediction, with weights that do not cancel."""
            values = held_out(changed)
            return values @ _weights(values.size).astype(values.dtype)

        checked = []
        for name, slope in jax.device_get(cached_jit(jax.grad(summary))(floats)).items():
            leaf = np.asarray(floats[name])
            if not np.isfinite(slope).all():
                raise _Failed(f"the gradient in {name} is not finite")
            size = np.abs(leaf) if name.startswith("learner") else np.ma.masked_invalid(leaf).std(axis=0)
            size = np.ma.filled(size, 0)  # of a column that is all gaps
            if not np.any(size) or not np.isfinite(size).all():
                continue
            step = _DIFFERENCE_STEP * size * _weights(leaf.size).reshape(leaf.shape)
            moved = {t: np.asarray(held_out({name: leaf + t * step})) for t in (1, -1, 3, -3)}
            near, far = ((moved[t] - moved[-t]) / (2 * t) for t in (1, 3))
            weights = _weights(near.size)
            allowed = _GRADIENT_TOLERANCE * np.linalg.norm(near) + 1e-11 * np.abs(self._full).max()
            # Where two step sizes disagree there is a jump or noise, and no slope to compare with.
            if not abs(weights @ (near - far)) <= allowed:
                continue
            ours, theirs = np.sum(slope * step) / _DIFFERENCE_STEP, weights @ near / _DIFFERENCE_STEP
            if abs(ours - theirs) * _DIFFERENCE_STEP > 3 * allowed:
                raise _Failed(f"the slope in {name} is {ours:.6g}, but finite differences give {theirs:.6g}")
            checked.append(name)
        if not checked:
            raise _Skipped("the gradients are finite, but nothing is smooth enough for finite differences")
        return f"in {', '.join(checked)}"

    def one_trace(self) -> str:
        traces: list[None] = []
        counting = jax.jit(lambda learner: traces.append(None))
        for learner in (self.given, _rebuilt(self.given)):
            counting.trace(cast(learner, np.float64))
        if len(traces) > 1:
            raise _Failed(
                "new values of the float fields would compile again: something static depends on them"
            )
        return ""

    def dtype(self) -> str:
        def outputs(learner: Learner, X: PyTree, y: PyTree) -> Iterator[tuple[str, Array]]:
            yield "predict", learner.predict(learner.fit(X, y), take(X, 0))
            yield from _probe(learner, X, y, self.i, self.j, {}).items()

        for dtype in (np.float32, np.float64):
            shapes = jax.eval_shape(
                lambda *a: dict(outputs(*a)), *cast((self.learner, self.X, self.y), dtype)
            )
            for name, shape in shapes.items():
                if is_float(shape) and shape.dtype != dtype and not shape.weak_type:
                    raise _Failed(f"{name} gives {shape.dtype} for {np.dtype(dtype)} data")
        return ""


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
    asked = offered if checks is None else [checks] if isinstance(checks, str) else list(checks)
    if not asked or not set(asked) <= set(offered):
        raise ValueError(f"checks must list some of {offered}; got {checks!r}.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1; got {tolerance!r}.")
    problem = prepare(learner, X, y, weights=weights, offset=offset, classes=classes, dtype=np.float64)
    names, suite = tuple(name for name in _REMEDIES if name in asked), _Checks(learner, problem, tolerance)
    with computing_in(np.float64):
        outcomes, notes = zip(*map(suite.outcome, names), strict=True)
    flags = Flags()
    for name, outcome, note in zip(names, outcomes, notes, strict=True):
        if outcome == "failed":
            flags = flags.add(Kind(name, f"Check {name} failed: {note.rstrip('.')}", _REMEDIES[name]), True)
    return LearnerReport(learner.printed_name, names, outcomes, notes, _flags=flags)
