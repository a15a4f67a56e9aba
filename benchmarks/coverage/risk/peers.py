"""Other people's error bars. Each returns a centre, a standard error and degrees of freedom."""

import itertools
from collections.abc import Callable

import numpy as np

# Rows to train on (fits × rows) and to score (fits × rows) -> their losses.
Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
Bar = tuple[float, float, float]

RESAMPLES = 15
FOLDS, NESTED_REPEATS = 5, 25


def usual(losses: np.ndarray) -> Bar:
    """The leave-one-out losses, treated as independent."""
    return losses.mean(), losses.std(ddof=1) / len(losses) ** 0.5, np.inf


def hold_out(score: Scorer, n: int, rng: np.random.Generator) -> Bar:
    rows = rng.permutation(n)[None]
    return *usual(score(rows[:, n // 5 :], rows[:, : n // 5])[0])[:2], n // 5 - 1


def resampled_t(score: Scorer, n: int, rng: np.random.Generator) -> Bar:
    """Nadeau and Bengio's correction, on random 90/10 splits."""
    rows, held = np.array([rng.permutation(n) for _ in range(RESAMPLES)]), n // 10
    means = score(rows[:, held:], rows[:, :held]).mean(axis=1)
    return means.mean(), (means.var(ddof=1) * (1 / RESAMPLES + held / (n - held))) ** 0.5, RESAMPLES - 1


def nested_cv(score: Scorer, n: int, rng: np.random.Generator) -> Bar:
    """Bates, Hastie and Tibshirani's, with their bias correction and their limits on the standard error."""
    K, size = FOLDS, n // FOLDS
    folds = np.array([rng.permutation(n)[: K * size].reshape(K, size) for _ in range(NESTED_REPEATS)])

    def without(sets: list[tuple[int, ...]]) -> np.ndarray:
        train = np.stack([np.delete(folds, held, axis=1) for held in sets], axis=1)
        test = np.stack([folds[:, held] for held in sets], axis=1)
        fits = NESTED_REPEATS * len(sets)
        return score(train.reshape(fits, -1), test.reshape(fits, -1)).reshape(test.shape)

    pairs = list(itertools.combinations(range(K), 2))
    outer, paired = without([(k,) for k in range(K)])[:, :, 0], without(pairs)
    inner = np.zeros((NESTED_REPEATS, K))
    for p, (a, b) in enumerate(pairs):
        inner[:, a] += paired[:, p, 1].mean(axis=1) / (K - 1)
        inner[:, b] += paired[:, p, 0].mean(axis=1) / (K - 1)
    squared_error = np.mean((inner - outer.mean(axis=2)) ** 2) - np.mean(outer.var(axis=2, ddof=1)) / size
    naive = paired.std() / n**0.5
    se = np.clip(max(squared_error * (K - 1) / K, 0) ** 0.5, naive, naive * K**0.5)
    bias = (1 + (K - 2) / K) * (inner.mean() - outer.mean())
    return inner.mean() - bias, se, np.inf


REFITTING = {"hold-out": hold_out, "resampled t": resampled_t, "nested CV": nested_cv}
