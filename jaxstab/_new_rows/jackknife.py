"""Jackknife+ and CV+: order statistics over the refits (Barber, Candès, Ramdas and Tibshirani, 2021)."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.keys import is_too_wide_to_trace
from jaxstab._core.numerics import expand_to, namespace, stop_gradient, tie_width
from jaxstab._core.pytree import Array, Numeric, field, is_concrete
from jaxstab._data.groups import Folds, Grouping
from jaxstab._results import text
from jaxstab._results.text import Table
from jaxstab.losses import Log, _margin

_CACHED_ENTRIES = 2**17


class Votes(NamedTuple):
    """Vote v belongs to the refit `units[v]` and weighs `weights[v]`. None is a vote for each, of 1."""

    units: Array | None = None
    weights: Array | None = None

    @staticmethod
    def of(grouping: Grouping | None, folds: Folds | None, whole_groups: bool) -> "Votes":
        """Each row votes, and a group's rows share a weight of 1; or each of the `whole_groups` votes."""
        if grouping is None or whole_groups:
            return Votes(None if folds is None else folds.of_unit)
        sets = grouping if folds is None else folds.rows
        return Votes(sets.codes, 1 / grouping.counts[grouping.codes])

    def spread(self, table: Array) -> Array:
        return table if self.units is None else table[self.units]


def spare(delta: Numeric, n: int) -> Numeric:
    """The most weight that may lie beyond a limit; below 0, there is none. The new point weighs 1 too."""
    # A product that should be whole must not fall short by rounding.
    slack = 1e-11 if is_concrete(delta) else 4 * float(jnp.finfo(jnp.result_type(delta)).eps)
    return delta * (n + 1) * (1 + slack) - 1


def working_level(miss: Numeric, n: int, folds: int | None) -> Numeric:
    """The δ at which to run, for a proved probability of a miss. It inverts `proved_miss`."""
    return miss / 2 if folds is None else (miss / 2 * (n + folds) - folds + 1) / (n + 1)


def proved_miss(level: Numeric, n: int, folds: int | None) -> Numeric:
    """A limit on the probability of a miss at this δ. docs/prediction.md has the proof for folds."""
    return 2 * level if folds is None else 2 * (level * (n + 1) - 1 + folds) / (n + folds)


def _upper_limit(values: Array, weights: Array | None, beyond: Numeric) -> Array:
    """Along the last axis, the least value with a weight of at most `beyond` above it, or inf."""
    xp, last = namespace(values, beyond), values.shape[-1] - 1
    if weights is None:
        place = last - xp.clip(beyond, 0, last).astype(np.int32)
        found = (np.partition(values, place) if xp is np else jnp.sort(values))[..., place]
    else:
        order = xp.argsort(-stop_gradient(values))
        reached = xp.cumsum(xp.asarray(weights, float if xp is np else values.dtype)[order], axis=-1)
        place = xp.sum(reached <= xp.asarray(beyond, reached.dtype), axis=-1, keepdims=True)
        chosen = xp.take_along_axis(order, xp.minimum(place, last), axis=-1)
        found = xp.take_along_axis(values, chosen, axis=-1)[..., 0]
    return xp.where(beyond < 0, np.inf, found)


def limits(table: Array, errors: Array, votes: Votes, beyond: Numeric) -> tuple[Array, Array]:
    """From the refits' predictions (refits, points, ...) and each vote's absolute held-out residual."""
    xp, lower, upper = namespace(table, errors, beyond), [], []
    errors = xp.moveaxis(errors[:, None], 0, -1)
    # NumPy takes a few points at a time, which stay in cache while they are turned and ordered.
    step = max(1, _CACHED_ENTRIES // errors.size) if xp is np else table.shape[1]
    for start in range(0, table.shape[1], step):
        part = xp.moveaxis(votes.spread(table[:, start : start + step]), 0, -1).copy()
        lower.append(-_upper_limit(errors - part, votes.weights, beyond))
        upper.append(_upper_limit(part + errors, votes.weights, beyond))
    return xp.concatenate(lower), xp.concatenate(upper)


def kept_labels(table: Array, scores: Array, votes: Votes, beyond: Numeric) -> Array:
    """From the refits' scores (refits, points, classes) and each vote's own. Near ties keep a label."""
    xp, table = namespace(table, scores, beyond), votes.spread(table)
    conforms = expand_to(scores + tie_width(scores.dtype) * (1 + xp.abs(scores)), table) >= table
    weights = xp.asarray(np.ones(len(table)) if votes.weights is None else votes.weights, float)
    return xp.tensordot(weights, conforms.astype(weights.dtype), 1) > xp.asarray(beyond, float)


def probabilities(prediction: Array, output: str) -> Array:
    """One for each class, from one row's logits or probabilities."""
    if prediction.size > 1:
        return jax.nn.softmax(prediction) if output == "logits" else prediction
    last = prediction.reshape(())
    return jax.nn.sigmoid(jnp.stack([-last, last])) if output == "logits" else jnp.stack([1 - last, last])


def nonconformity(prediction: Array, output: str, classes: int, share: Array | None) -> Array:
    """Each label's nonconformity score for one row: the less likely, or the further behind, the higher.

    With a uniform `share`, the probability of the likelier labels plus that share of its own (Romano, Sesia
    and Candès, 2020).
    """
    if share is not None:
        p = probabilities(prediction, output)
        return jnp.sum(jnp.where(p[None] > p[:, None], p[None], 0), axis=1) + share * p
    if output == "probabilities":
        return 1 - probabilities(prediction, output)
    # The log loss is in the order of one less the probability, which would round to 1.
    score = Log(output=output) if output == "logits" else lambda scores, label: -_margin(scores, label)
    return jax.vmap(lambda label: score(prediction, label).reshape(()))(jnp.arange(classes, dtype=jnp.int32))


_ROWS_PRINTED = 8


class Prediction(text.Report):
    """`1 − delta` is the share of new rows covered, on average over samples and rows.

    The `guarantee` for that is "proved" or "approximate", and `proved_coverage` is proved in either case.
    Where the theorem needs `premises` that nothing has checked, "proved" gives way to "assumed".
    `folds` is their number for CV+, and None for jackknife+. `key` drew the folds and the random shares of
    adaptive sets: pass it as `key=` to repeat the call.
    """

    delta: Array
    proved_coverage: Array
    guarantee: str
    n: int
    unit: str
    whole_groups: bool
    learner_name: str
    premises: tuple[str, ...] = field(static=True, default=(), kw_only=True)
    folds: int | None = field(default=None, kw_only=True)
    key: Any = field(static=is_too_wide_to_trace, default=None, kw_only=True)

    @property
    def fits(self) -> int:
        """How many fits it took, whether by refitting or by a fast path."""
        return 1 + (self.folds or self.n)

    def _described(self, what: str, table: Table) -> list[str]:
        covered = "a new row" if self.unit == "row" else "a random row of a new group"
        if self.whole_groups:
            covered = "all rows of a new group at once"
        label = "assumed" if self.premises else "proved"
        level = text.level(self.delta)
        claim = f"at least {level} ({label})"
        if self.guarantee == "approximate":
            claim = f"usually {level}, and at least {text.level(1 - self.proved_coverage)} ({label})"
        method = "Jackknife+" if self.folds is None else f"{self.folds}-fold CV+"
        lines = [f"{method} {what} of {self.learner_name} ({self.n:,} {self.unit}s, {self.fits:,} fits)"]
        if self.ok:
            sentence = f"The chance of covering {covered} is {claim}, on average over samples and new rows."
            lines += [text.wrapped(sentence), *table.lines(_ROWS_PRINTED), *text.premise_lines(self.premises)]
        return lines + text.key_lines(self.key)


class PredictionInterval(Prediction):
    """`lower` and `upper` for each new row, ±inf unless `ok`, and the full fit's `prediction`.

    Where y has columns, each has its own interval, which covers that column alone.
    """

    lower: Array
    upper: Array
    prediction: Array

    _brief = ("lower", "upper")

    @property
    def table(self) -> Table:
        """A line for each new row, by position."""
        columns: dict[str, Array] = {}
        for name in ("prediction", "lower", "upper"):
            values = getattr(self, name).reshape(len(self.lower), -1).T
            columns |= {name if len(values) == 1 else f"{name} {k}": each for k, each in enumerate(values)}
        return Table.of("row", range(len(self.lower)), columns)

    def _lines(self) -> list[str]:
        return self._described("intervals", self.table)


class PredictionSet(Prediction):
    """`contains[r, k]` says whether the set of new row r holds `classes[k]`. Unless `ok`, all do."""

    contains: Array
    classes: tuple[Any, ...] = field(static=True)

    _brief = ("contains",)

    @property
    def sets(self) -> list[tuple[Any, ...]]:
        """Each new row's labels. A set may be empty."""
        return [tuple(itertools.compress(self.classes, row)) for row in np.asarray(self.contains)]

    @property
    def table(self) -> Table:
        """A line for each new row, by position."""
        return Table.of("row", range(len(self.contains)), {"set": self.sets})

    def _lines(self) -> list[str]:
        return self._described("sets", self.table)
