"""Each metric as a function of weighted rows, which gives its true value and the interval usual for it.

This shares no code with the library. The usual interval pools the leave-one-out scores as if one model had
made them, and takes the rows as independent: Wilson's for a proportion, Boyd's for average precision,
and otherwise the delta method, which for the AUC is DeLong's.
Weights have a row for each weighting of the data, and each row adds up to 1.
"""

import numpy as np
from scipy import special

Z, _NUDGE = 1.959964, 1e-6
PROPORTIONS = ("recall", "specificity", "precision", "npv", "accuracy")
# In a population, concordance is taken over this many partners of each row, to about 0.001.
_PARTNERS = 24


def _ranking(scores: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    if len(w) > 1:
        order = np.sign(y[:, None] - y[None])
        net, total = (
            np.sum(w @ m * w, axis=1) for m in (order * np.sign(scores[:, None] - scores[None]), order**2)
        )
    elif np.isin(y, (0, 1)).all():
        place = np.unique(scores.round(9), return_inverse=True)[1]
        negative, positive = (np.bincount(place, w[0] * side) for side in (1 - y, y))
        return np.array([positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum())])
    else:
        ours, theirs = np.stack([scores, y, w[0]])[:, None], np.stack([scores, y, w[0]])
        theirs = np.lib.stride_tricks.sliding_window_view(np.tile(theirs, 2), len(y), axis=1)[
            :, 7 : 7 + _PARTNERS
        ]
        order = np.sign(ours[1] - theirs[1]) * ours[2] * theirs[2]
        net, total = np.array([np.sum(order * np.sign(ours[0] - theirs[0]))]), np.abs(order).sum()
    return 0.5 + net / total / 2


def _average_precision(scores: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    order = np.argsort(-scores)
    ranked = -scores[order].round(9)
    last_tied = np.searchsorted(ranked, ranked, side="right") - 1
    calls, hits = w[:, order], (w * y)[:, order]
    precision = (hits.cumsum(axis=1) / np.maximum(calls.cumsum(axis=1), 1e-300))[:, last_tied]
    return np.sum(hits * precision, axis=1) / hits.sum(axis=1)


def _net_benefit(output: str, outputs: np.ndarray, y: np.ndarray, w: np.ndarray, cut: float) -> np.ndarray:
    treated = (special.expit(outputs) if output == "logits" else outputs[:, 1]) > cut + 1e-9
    return w @ (treated * np.where(y == 1, 1, -cut / (1 - cut)))


def _calibration(logits: np.ndarray, y: np.ndarray, w: np.ndarray, slope: bool) -> np.ndarray:
    """Solved for the first weighting; the others are so near it that one more step serves."""
    design, coefficients = np.c_[np.ones_like(logits), logits][:, : 1 + slope], np.zeros(1 + slope)
    for _ in range(30):
        p = special.expit(design @ coefficients + (0 if slope else logits))
        hessian = design.T * (w[0] * p * (1 - p)) @ design + 1e-12 * np.eye(1 + slope)
        steps = np.linalg.solve(hessian, (w * (y - p) @ design).T)
        if np.abs(steps[:, 0]).max() < 1e-4:
            break
        coefficients = coefficients + steps[:, 0] / max(1, np.abs(steps[:, 0]).max() / 3)
    return coefficients[-1] + steps[-1]


def _counts(outputs: np.ndarray, y: np.ndarray, w: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each ratio: its two parts for each class, or for the positive one."""
    called, count = (
        (outputs.argmax(axis=1), outputs.shape[1]) if outputs.ndim == 2 else (1 * (outputs > 0), 2)
    )
    table = (w @ np.eye(count**2)[count * y + called]).reshape(-1, count, count)
    hits, truth, calls = np.diagonal(table, 0, 1, 2), table.sum(axis=2), table.sum(axis=1)
    rejections, spreads = 1 - truth - calls + hits, [np.sum(x * (1 - x), axis=1) for x in (truth, calls)]
    ratios = {
        "recall": (hits, truth),
        "specificity": (rejections, 1 - truth),
        "precision": (hits, calls),
        "npv": (rejections, 1 - calls),
        "f1": (2 * hits, truth + calls),
    }
    scale = np.sqrt(np.maximum(spreads[0] * spreads[1], 1e-12))
    return {name: (a[:, count == 2 :], b[:, count == 2 :].round(14)) for name, (a, b) in ratios.items()} | {
        "balanced_accuracy": (hits, truth),
        "accuracy": (hits.sum(axis=1, keepdims=True), np.ones((1, 1))),
        "mcc": (np.sum(hits - truth * calls, axis=1, keepdims=True), scale[:, None]),
    }


def values(names: tuple[str, ...], output: str, outputs: np.ndarray, y: np.ndarray, w: np.ndarray) -> dict:
    """Of one model's `outputs`, for each weighting. `output` says what they are."""
    counts = {} if output == "value" else _counts(outputs, y, w)

    def value(name: str) -> np.ndarray:
        if name in counts:
            return np.mean(np.divide(*counts[name]), axis=1)
        if name.startswith("calibration"):
            return _calibration(outputs, y, w, name.endswith("slope"))
        if name.startswith("net_benefit"):
            return _net_benefit(output, outputs, y, w, float(name.partition("@")[2]))
        if name in ("roc_auc", "concordance", "average_precision"):
            of_scores = _average_precision if name == "average_precision" else _ranking
            if outputs.ndim == 1:
                return of_scores(outputs, y, w)
            viewed = range(outputs.shape[1] == 2, outputs.shape[1])
            return np.mean([of_scores(outputs[:, c], 1 * (y == c), w) for c in viewed], axis=0)
        if name == "relative error":
            return w @ np.abs(outputs - y) / (w @ np.abs(y))
        error = w @ ((special.expit(outputs) if output == "logits" else outputs) - y) ** 2
        if name == "brier_score":
            return error
        return np.sqrt(error) if name == "rmse" else 1 - error / (w @ y**2 - (w @ y) ** 2)

    return {name: value(name) for name in names}


def nudged(w: np.ndarray) -> np.ndarray:
    """The weights, and then each with one row's a little larger."""
    each = w * (1 + _NUDGE * np.eye(len(w) + 1, len(w), -1))
    return each / each.sum(axis=1, keepdims=True)


def delta_method(found: np.ndarray) -> tuple[float, float]:
    """From a metric's values under `nudged` weights."""
    slopes = (found[1:] - found[0]) / _NUDGE
    reach = Z * np.sqrt(slopes @ slopes * len(slopes) / (len(slopes) - 1))
    return found[0] - reach, found[0] + reach


def _on_logit_scale(estimate: float, positives: float) -> tuple[float, float]:
    """Boyd, Eng and Page's (2013), for average precision."""
    reach = Z / np.sqrt(positives * estimate * (1 - estimate))
    return special.expit(special.logit(estimate) - reach), special.expit(special.logit(estimate) + reach)


def limits(names: tuple[str, ...], output: str, held_out: np.ndarray, y: np.ndarray, w: np.ndarray) -> dict:
    w = nudged(w)
    figures = values(names, output, held_out, y, w)
    found = {name: delta_method(each) for name, each in figures.items()}
    if "average_precision" in names and y.max() == 1:
        positives = (w[0] @ y) ** 2 / (w[0] ** 2 @ y)
        found["average_precision"] = _on_logit_scale(figures["average_precision"][0], positives)
    for name, (hits, trials) in ({} if output == "value" else _counts(held_out, y, w[:1])).items():
        if name in names and name in PROPORTIONS and hits.size == 1:
            share, k = hits[0, 0] / trials[0, 0], Z**2 * (w[0] @ w[0]) / trials[0, 0]
            half = np.sqrt(k * share * max(1 - share, 0) + k**2 / 4)
            found[name] = (share + k / 2 - half) / (1 + k), (share + k / 2 + half) / (1 + k)
    return found
