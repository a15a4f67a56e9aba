"""Metrics by folds. Each reads a table of every row's predictions, without its own fold and each other."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import expand_to, safe_divide
from jaxstab._core.pytree import Array, known
from jaxstab._inference.metrics.concordance import Counts, concordance_counts
from jaxstab._inference.metrics.scores import Tabled, calibrated, log_odds, ranking_flags, ranking_trials
from jaxstab._refits.candidates import Candidates
from jaxstab._refits.fold_table import fold_tables
from jaxstab._refits.job import Options
from jaxstab._refits.reader import FirstPass, Reader, mean_of, tie_between
from jaxstab._refits.readout import Panel, Tally
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import staged

NO_PAIRS = Kind(
    "few-partners",
    "A ranking pairs rows within a fold, and no fold holds rows of different outcomes to pair",
    "Use folds=10, which stratifies them, or folds=None.",
)


class FoldTerms(NamedTuple):
    """One learner's errors, as those of a loss. `changes[a, b]` is that on fold b when a is left out too."""

    values: Array
    changes: Array
    flags: Flags
    defined: Array
    contests: Array | None = None


def _by_fold(reader: Reader, changes: Array) -> Array:
    """From each row's part in a change, of shape (folds, rows, ...), to (folds, folds, ...)."""
    folds = known(reader.units.folds)
    totals = jax.vmap(lambda line: folds.rows.reduce(line, "sum"))(changes)
    is_own = expand_to(jnp.eye(folds.count, dtype=bool), totals)
    return jnp.where(is_own, 0, totals) * (folds.count / jnp.sum(reader.units.share))


def _of_statistics(reader: Reader, first: FirstPass, table: Array) -> Array:
    def changes(fold: Array, predictions: Array) -> Array:
        nulls = None
        if first.null is not None:
            own, total = first.null
            nulls = jax.vmap(mean_of)((total - own[fold])[None] - own[known(reader.units.folds).rows.codes])
        after = jax.vmap(reader.values, (None, 0, 0, 0))(first.tie, predictions, nulls, reader.y)
        values = jnp.concatenate([first.values[:, :0], *after], axis=1)
        return (values - first.values) * reader.units.share[:, None]

    return _by_fold(reader, jax.lax.map(lambda line: changes(*line), (jnp.arange(len(table)), table)))


def _ranking(reader: Reader, first: FirstPass, scores: Array) -> FoldTerms:
    """Rows are ranked only within a fold, so no two models' scores are ever compared."""
    units, codes = reader.units, known(reader.units.folds).rows.codes
    outcomes = reader.reading.outcomes(reader.y, scores.dtype)
    tie = first.rank_tie

    def counts(view: tuple[Array, Array]) -> Counts:
        outcome, score = view
        width = tie_between(score, score, tie)
        within = functools.partial(
            concordance_counts,
            outcomes=outcome,
            scores=jnp.stack([score - width, score, score + width]),
            weights=units.share,
            binary=bool(reader.reading.classes),
        )
        if units.grouping is None:
            return within(codes)
        return jax.tree.map(jnp.subtract, within(codes), within(units.grouping.codes))

    # The axes are the other fold, the view and the row.
    found = jax.lax.map(lambda line: jax.lax.map(counts, (outcomes.T, line.T)), scores)
    wins, ties, partners = (jnp.asarray(each)[codes, :, jnp.arange(len(codes))] for each in found)
    total = jnp.sum(partners, axis=0)
    scale = safe_divide(2 * jnp.sum(units.share), total)[None]
    estimates = safe_divide(jnp.sum(wins, axis=0), total)
    errors = jnp.mean(scale * (wins - estimates[None] * partners), axis=1)
    # Each pair is counted at both of its rows.
    changes = jnp.mean(scale[None] * (found.wins.mT - wins[None]), axis=2) / 2
    has_pairs = jnp.all(total > 0)
    estimate = jnp.where(has_pairs & ~jnp.isnan(first.scores).any(), jnp.mean(estimates), jnp.nan)
    tied = safe_divide(jnp.sum(ties, axis=0), total)
    typical = jnp.mean(jnp.abs(first.scores), axis=0)
    flags = ranking_flags(
        reader, tie, tied, tie_between(typical, typical, tie), jnp.std(first.scores, axis=0)
    )
    return FoldTerms(
        estimate + units.mean_within(units.sum(errors)),
        _by_fold(reader, changes),
        flags.add(NO_PAIRS, flags.ok & ~has_pairs),
        jnp.asarray(True),
        jnp.concatenate([wins, partners], axis=1),
    )


def _calibration(slope: bool, reader: Reader, first: FirstPass, scores: Array) -> FoldTerms:
    outcomes = reader.reading.outcomes(reader.y, scores.dtype)[:, 0]
    table, at_end = log_odds(reader.reading, scores[..., 0])
    logits = log_odds(reader.reading, first.scores[:, 0])[0]
    certain = reader.units.sum(at_end.any(axis=0).astype(scores.dtype)) > 0
    values, influence, flags, defined = calibrated(slope, reader.units, logits, outcomes, certain)
    changes = influence(table, outcomes[None]) - influence(logits, outcomes)[None]
    return FoldTerms(values, _by_fold(reader, changes * reader.units.share[None]), flags, defined)


@functools.partial(staged, static_argnames=("kinds",))
def _terms_of(
    reader: Reader, first: FirstPass, held_out: Array, table: Array, *, kinds: tuple[str, ...]
) -> tuple[Array, dict[str, FoldTerms]]:
    """The changes in the statistics, and the terms of each of `kinds`. The first axes run over learners."""
    codes = known(reader.units.folds).rows.codes

    def one(own: tuple[FirstPass, Array, Array]) -> tuple[Array, dict[str, FoldTerms]]:
        first, held_out, table = own
        table = jnp.asarray(table).at[codes, jnp.arange(len(codes))].set(held_out)
        terms = {}
        for kind in kinds:
            scores = jax.vmap(jax.vmap(reader.reading.scores))(table)
            if kind == "ranking":
                terms[kind] = _ranking(reader, *jax.lax.stop_gradient((first, scores)))
            else:
                terms[kind] = _calibration(kind == "slope", reader, first, scores)
        return _of_statistics(reader, first, table), terms

    return jax.lax.map(one, (first, held_out, table))


def _summed(changes: Array) -> tuple[jax.Array, jax.Array]:
    """From changes of shape (folds, folds, channels), the sums of a `Tally`: `influence` and `cross`."""
    return jnp.sum(changes, axis=1), jnp.einsum("abk,bal->kl", changes, changes) / 2


@staged
def _joined(
    reader: Reader, parts: list[tuple[Array, dict[str, FoldTerms]]], counts: list[tuple[Array, Array]]
) -> tuple[Tally, dict[str, Tabled]]:
    """The families' terms, as the pass over pairs of rows gives them."""
    changes, by_kind = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    failures, causes = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *counts)
    learners, folds, _, statistics = changes.shape
    influence, cross = _summed(jnp.moveaxis(changes, 0, 2).reshape(folds, folds, learners * statistics))
    none = jnp.zeros((0, *cross.shape), cross.dtype)
    contests = by_kind["ranking"].contests[0] if "ranking" in by_kind else none
    tally = Tally(influence, cross, none, jnp.zeros_like(cross), contests, none, none, failures, causes)

    def tabled(terms: FoldTerms) -> Tabled:
        influence, cross = _summed(jnp.moveaxis(terms.changes, 0, 2))
        batches = jnp.zeros((*cross.shape, 0), cross.dtype)
        squares = jnp.zeros_like(cross)
        trials = ranking_trials(reader)
        return Tabled(terms.values, influence.T, cross, batches, squares, terms.flags, terms.defined, trials)

    return tally, {kind: tabled(terms) for kind, terms in by_kind.items()}


def measure_folds(
    candidates: Candidates, panel: Panel, kinds: set[str], plan: Pairs, options: Options
) -> tuple[Tally, dict[str, Tabled]]:
    """The sums of the panel's statistics, and the terms of each of the `kinds` of scores."""
    tables = fold_tables(candidates, panel.families, plan, options)
    parts = []
    for family, reader, first, table in zip(panel.families, panel.readers, panel.held, tables, strict=True):
        held_out = family.members.held_out.singles.prediction
        held_out = held_out[None] if family.alone else held_out
        parts.append(_terms_of(reader, first, held_out, table.predictions, kinds=tuple(sorted(kinds))))
    counts = [(table.failures, table.causes) for table in tables]
    return _joined(panel.readers[0], parts, counts)
