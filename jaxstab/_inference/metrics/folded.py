"""Ranking and calibration by folds, from every row's scores without its own fold and each other one."""

import functools

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Kind
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, known
from jaxstab._inference.metrics.concordance import Counts, concordance_counts
from jaxstab._inference.metrics.scores import (
    Terms,
    calibrated,
    log_odds,
    ranking_errors,
    ranking_flags,
)
from jaxstab._refits.reader import FirstPass, Scorer, tie_between
from jaxstab._refits.readout import CrossSums

NO_PAIRS = Kind(
    "few-partners",
    "A ranking pairs rows within a fold, and no fold holds rows of different outcomes to pair",
    "Use folds=10, which stratifies them, or folds=None.",
)


def _by_fold(scorer: Scorer, changes: Array) -> Array:
    """From each row's part in a change, of shape (folds, rows), to (folds, folds)."""
    folds = known(scorer.units.folds)
    totals = jax.vmap(lambda line: folds.rows.reduce(line, "sum"))(changes)
    return jnp.where(jnp.eye(folds.count, dtype=bool), 0, totals) * scorer.units.fold_scale


def _ranking(scorer: Scorer, first: FirstPass, scores: Array) -> Terms:
    """Rows are ranked only within a fold, so no two models' scores are ever compared."""
    units, codes = scorer.units, known(scorer.units.folds).rows.codes
    outcomes = scorer.decoder.outcomes(scorer.y, scores.dtype)
    tie = first.rank_tie

    def counts(view: tuple[Array, Array]) -> Counts:
        outcome, score = view
        width = tie_between(score, score, tie)
        within = functools.partial(
            concordance_counts,
            outcomes=outcome,
            scores=jnp.stack([score - width, score, score + width]),
            weights=units.share,
            binary=bool(scorer.decoder.classes),
        )
        if units.grouping is None:
            return within(codes)
        return jax.tree.map(jnp.subtract, within(codes), within(units.grouping.codes))

    # The axes are the other fold, the view and the row.
    found = jax.lax.map(lambda line: jax.lax.map(counts, (outcomes.T, line.T)), scores)
    wins, ties, partners = (jnp.asarray(each)[codes, :, jnp.arange(len(codes))] for each in found)
    estimate, errors, scale = ranking_errors(units, wins, partners)
    total = jnp.sum(partners, axis=0)
    # Each pair is counted at both of its rows.
    changes = jnp.mean(scale[None] * (found.wins.mT - wins[None]), axis=2) / 2
    estimate = jnp.where(jnp.isnan(first.scores).any(), jnp.nan, estimate)
    tied = safe_divide(jnp.sum(ties, axis=0), total)
    typical = jnp.mean(jnp.abs(first.scores), axis=0)
    flags = ranking_flags(
        scorer, tie, tied, tie_between(typical, typical, tie), jnp.std(first.scores, axis=0)
    )
    return Terms(
        estimate + units.mean_within(units.sum(errors)),
        _by_fold(scorer, changes),
        None,
        flags.add(NO_PAIRS, flags.ok & ~jnp.all(total > 0)),
        jnp.asarray(True),
        jnp.concatenate([wins, partners], axis=1),
    )


def _calibration(slope: bool, scorer: Scorer, first: FirstPass, scores: Array) -> Terms:
    outcomes = scorer.decoder.outcomes(scorer.y, scores.dtype)[:, 0]
    table, at_end = log_odds(scorer.decoder, scores[..., 0])
    logits = log_odds(scorer.decoder, first.scores[:, 0])[0]
    certain = scorer.units.sum(at_end.any(axis=0).astype(scores.dtype)) > 0
    values, influence, flags, defined = calibrated(slope, scorer.units, logits, outcomes, certain)
    changes = influence(table, outcomes[None]) - influence(logits, outcomes)[None]
    return Terms(values, _by_fold(scorer, changes * scorer.units.share[None]), None, flags, defined)


def terms_by_folds(kind: str, scorer: Scorer, first: FirstPass, table: Array) -> Terms:
    """One learner's terms. `kind` names the metric."""
    codes = known(scorer.units.folds).rows.codes
    scores = jnp.asarray(table)[:, 0].at[codes, jnp.arange(len(codes))].set(first.scores.astype(table.dtype))
    if kind == "ranking":
        return _ranking(scorer, *jax.lax.stop_gradient((first, scores)))
    return _calibration(kind == "slope", scorer, first, scores)


def sums_by_folds(changes: Array) -> CrossSums:
    """From changes of shape (learners, folds, folds). No pair is sampled."""
    cross = jnp.einsum("kab,lba->kl", changes, changes) / 2
    squares = jnp.zeros_like(cross)
    return CrossSums(jnp.sum(changes, axis=2).T, cross, squares[None][:0], squares)
