"""Plots of results. Each draws on `ax`, or on a new figure, and returns the axes. They need matplotlib."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxstab._core.pytree import Numeric, not_none
from jaxstab._results import text
from jaxstab._results.curves import Curve
from jaxstab._results.interval import Interval
from jaxstab._risk.assess import Assessment, TrainingPath
from jaxstab._risk.diagnose import Diagnosis
from jaxstab._selection.importance import Importance
from jaxstab._selection.select import Selection, varied_setting
from jaxstab._tuning.tune import Tuning
from jaxstab.bounds import Bound, EfronStein, optimize
from jaxstab.bounds._kn_bounds import OnGap, Theorem44
from jaxstab.metrics._evaluate import Evaluation

__all__ = [
    "bounds",
    "calibration",
    "curves",
    "decision",
    "forest",
    "importance",
    "influence",
    "intervals",
    "landscape",
    "moments",
    "roc",
    "scaling",
    "terms",
    "training",
    "tuning",
]

_GRID = 60
_LEGEND = {"frameon": False, "fontsize": "small"}
_BAND = {"alpha": 0.2, "linewidth": 0}
_BEST = {"color": "black", "markersize": 10}


def _axes(ax: Any, *results: Any, height: float = 3.6) -> Any:
    for result in results:
        result.check()
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib (the `plot` extra).") from error
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def _literal(label: Any) -> str:
    """A user's text, in which matplotlib would read `$...$` as a formula and `_...` as no label."""
    return re.sub("^_", " _", str(label).replace("$", r"\$"))


def _headline(result: Any) -> Any:
    return getattr(result, "interval", result)


def _named_intervals(results: Any) -> dict[str, Interval]:
    if isinstance(results, Assessment):
        return {"default": results.interval, **{i.name: i for i in results.intervals.values()}}
    if isinstance(results, Mapping):
        return {name: _headline(result) for name, result in results.items()}
    listed = [_headline(r) for r in (results if isinstance(results, Sequence) else [results])]
    distinct = len({interval.name for interval in listed}) == len(listed)
    return {
        interval.name if distinct else f"{k}: {interval.name}": interval for k, interval in enumerate(listed)
    }


def _label_rows(ax: Any, labels: list[str]) -> None:
    ax.set_yticks(range(len(labels)), list(map(_literal, labels)))
    ax.set_ylim(len(labels) - 0.5, -0.5)


def intervals(results: Any, *, ax: Any = None) -> Any:
    """Intervals side by side: all of one assessment's, or a list or dict of results or intervals."""
    named = _named_intervals(results)
    ax = _axes(ax, height=1 + 0.45 * len(named))
    for row, interval in enumerate(named.values()):
        limits = [interval.lower, interval.upper]
        if interval.ok and np.isfinite(limits).any():
            ends = np.where(np.isfinite(limits), limits, interval.estimate)
            ax.plot(ends, [row, row], "|-", color="C0", linewidth=2, markersize=10)
            ax.plot(interval.estimate, row, "o", color="black", markersize=4)
    notes = ["failed" if not i.ok else i.guarantee + ", vacuous" * bool(i.vacuous) for i in named.values()]
    _label_rows(ax, [f"{name} ({note})" for name, note in zip(named, notes, strict=True)])
    ax.set_xlabel("true risk")
    return ax


def terms(results: Any, *, ax: Any = None) -> Any:
    """Each bound's radius, split into its terms. It takes what `intervals` takes."""
    named = {name: interval for name, interval in _named_intervals(results).items() if interval.ok}
    ax, colours = _axes(ax, height=1.4 + 0.45 * len(named)), dict[str, str]()
    for row, interval in enumerate(named.values()):
        start: Numeric = 0.0
        for name, term in interval.terms.items():
            label = None if name in colours else _literal(name.replace("_", " "))
            ax.barh(row, term, left=start, label=label, color=colours.setdefault(name, f"C{len(colours)}"))
            start += term
    _label_rows(ax, list(named))
    ax.set_xlabel("radius")
    ax.legend(**_LEGEND, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def landscape(constants: Any, *, delta: float = 0.05, term: str = "I", ax: Any = None) -> Any:
    """One Efron–Stein term, "I" or "II", over `a` and θ, with the optimiser's path, inside its domain."""
    if term not in ("I", "II"):
        raise ValueError(f'term must be "I" or "II"; got {term!r}.')
    constants, position = getattr(constants, "stability", constants), ("I", "II").index(term)
    path: Any = optimize(EfronStein(), constants, delta=delta, path=True)
    best = EfronStein(path.a[-1], path.theta[-1])(constants, delta=delta)
    if not np.isfinite(path.a[-1, position]):
        raise ValueError(f"Term {term} is 0 whatever a and theta are, so it has no landscape.")
    ax = _axes(ax, best)
    a, theta = np.meshgrid(
        path.a[-1, position] * np.geomspace(0.1, 10, _GRID), np.linspace(0.01, 0.99, _GRID)
    )
    # The other term stays at its optimum, inside its domain.
    varied = [
        np.where(np.arange(2) == position, grid[..., None], visited[-1])
        for grid, visited in ((a, path.a), (theta, path.theta))
    ]
    surface = EfronStein(*varied)(constants, delta=delta)
    name = sorted(best.terms)[position]
    ratio = np.where(surface.ok, surface.terms[name] / best.terms[name], np.nan)
    levels = [1, 1.02, 1.1, 1.25, 1.5, 2, 3, 5, 10]
    filled = ax.contourf(
        a, theta, np.log(np.maximum(ratio, 1)), np.log(levels), cmap="viridis_r", extend="max"
    )
    bar = ax.figure.colorbar(filled, ax=ax, label=f"term {term} over its least, {best.terms[name]:.4g}")
    bar.set_ticks(np.log(levels), labels=[f"{level:g}" for level in levels])
    steps = path.a[:, position], path.theta[:, position]
    ax.plot(*steps, ".-", color="crimson", linewidth=1, label="optimiser")
    ax.plot(*(each[-1] for each in steps), "*", **_BEST, label="optimum")
    ax.set(xscale="log", xlabel="a", ylabel="θ", xlim=(a.min(), a.max()), ylim=(0, 1))
    ax.legend(frameon=False, loc="lower right")
    return ax


def moments(result: Any, *, ax: Any = None) -> Any:
    """β_q against q, for an assessment, a `Stability` or a simulation. β_∞ is a dashed line."""
    result = getattr(result, "stability", result)
    ax, orders = _axes(ax, result), [q for q in result.orders if math.isfinite(q)]
    (line,) = ax.plot(orders, [result.beta(q) for q in orders], "o-", label=f"n = {result.n:,}")
    if math.inf in result.orders:
        ax.axhline(result.beta(math.inf), linestyle="--", color=line.get_color(), label="largest seen")
    ax.set(xscale="log", yscale="log" if result.beta(1) > 0 else "linear", xlabel="q", ylabel="$β_q$")
    _plain_ticks(ax, orders)
    ax.legend(frameon=False)
    return ax


def _scale(values: Any) -> str:
    return "log" if 0 < 30 * min(values) < max(values) else "linear"


def _plain_ticks(ax: Any, values: Sequence[float]) -> None:
    ax.set_xticks(values, [f"{value:g}" for value in values])
    ax.set_xticks([], minor=True)


def scaling(results: Any, *, orders: Sequence[float] = (1, 2, 4), ax: Any = None) -> Any:
    """β_q against n, from `simulate_sizes` or a list of results. Efron–Stein needs it to outrun 1/√n."""
    results = [getattr(result, "stability", result) for result in getattr(results, "simulations", results)]
    ax, sizes = _axes(ax, *results), np.array([result.n for result in results])
    for q in orders:
        ax.loglog(sizes, [result.beta(q) for result in results], "o-", label=f"q = {q:g}")
    ax.loglog(sizes, results[0].beta(2) * np.sqrt(sizes[0] / sizes), ":", color="grey", label="1/√n")
    ax.set(xlabel="n", ylabel="$β_q(n)$")
    _plain_ticks(ax, sizes.tolist())
    ax.legend(frameon=False)
    return ax


def bounds(result: Any, *, delta: float = 0.05, shown: Sequence[Bound] | None = None, ax: Any = None) -> Any:
    """Bounds against n, from `simulate_sizes`, beside the `1 − delta` quantile of the true deviation.

    Each is drawn on the simulation's confidence limits and on its estimates. By default they are the papers'
    main theorems: `EfronStein`, and for a bounded loss `Theorem44`, which is about the training error.
    """
    sims, ax = result.simulations, _axes(ax, result, height=4.8)
    default: list[Bound] = [EfronStein()]
    if math.isfinite(sims[0]._width):
        default.append(Theorem44())
        ax.loglog(result.sizes, [sim._width / 2 for sim in sims], ":", color="grey", label="vacuous above")
    for on_gap, name, colour, width in ((False, "leave-one-out", "C0", 7), (True, "training", "C1", 3)):
        if not (family := [bound for bound in shown or default if isinstance(bound, OnGap) == on_gap]):
            continue
        errors = [sim.gen if on_gap else sim.errors for sim in sims]
        truth = [np.quantile(np.abs(each), 1 - delta) for each in errors]
        ax.loglog(result.sizes, truth, color=colour, linewidth=width, label=f"true deviation, {name} error")
        for bound, marker in zip(family, itertools.cycle("os^v")):
            for sources, style, fill in ((sims, "-", "full"), ([s._plug_in() for s in sims], "--", "none")):
                found = [bound(source, delta=delta) for source in sources]
                note = found[0].guarantee if any(each.ok for each in found) else "its premises fail"
                label, radii = _literal(f"{found[0].name}, {note}"), [each.radius for each in found]
                ax.loglog(result.sizes, radii, style + marker, color=colour, fillstyle=fill, label=label)
    ax.set(xlabel="n", ylabel=f"distance from the true risk, at {text.level(delta)}")
    _plain_ticks(ax, result.sizes)
    ax.legend(**_LEGEND, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=2)
    return ax


def curves(result: Any, *, ax: Any = None) -> Any:
    """Kutin and Niyogi's failure rates against β, from `simulate`, `stability_curves` or one curve."""
    notions = ("cv", "overlap", "weak_hypothesis", "weak_error")
    shown = (
        [result] if isinstance(result, Curve) else [getattr(result, n) for n in notions if hasattr(result, n)]
    )
    ax = _axes(ax, result)
    positive = np.concatenate([curve.betas[curve.betas > 0] for curve in shown])
    low, high = (np.quantile(positive, 0.02) / 2, 2 * positive.max()) if len(positive) else (0.01, 1)
    betas = np.geomspace(low, high, 400)
    for curve in shown:
        rates = curve.failure(betas)
        notes = " (a lower limit)" * curve.lower_limit + " (never fails)" * (not rates.any())
        ax.step(betas, rates, where="post", label=curve.notion.replace("_", " ") + notes)
    ax.set(xscale="log", yscale="log" if len(positive) else "linear", xlabel="β", ylabel="failure rate η(β)")
    ax.set_title(f"m = {shown[0].m:,}, {shown[0].guarantee}", fontsize="medium")
    ax.legend(**_LEGEND, loc="lower left")
    return ax


def influence(result: Any, *, top: int = 5, ax: Any = None) -> Any:
    """Each row's influence against its held-out loss. The `top` are named, by their labels in a diagnosis."""
    s = getattr(result, "stability", result)
    s._require_rows("This plot")
    ax = _axes(ax, s)
    labels = {}
    if isinstance(result, Diagnosis):
        labels = dict(zip(result.rows["position"], result.rows.index, strict=True))
    ax.axhline(0, color="grey", linewidth=0.5)
    ax.scatter(s.losses, s.influence, s=12, alpha=0.6, linewidths=0)
    for row in np.argsort(-np.abs(s.influence))[:top]:
        point = (s.losses[row], s.influence[row])
        ax.annotate(
            _literal(labels.get(row, row)), point, xytext=(3, 3), textcoords="offset points", fontsize="small"
        )
    ax.margins(0.08)
    ax.set(xlabel=f"the {s.unit}'s held-out loss", ylabel="others' loss, change on its removal")
    return ax


def training(path: TrainingPath, *, q: float = 2, ax: Any = None) -> Any:
    """The estimate and its interval along training, with β_q on a second scale. Failed steps are gaps."""
    ax = _axes(ax)
    estimate = np.where(np.isfinite(path.upper), path.estimate, np.nan)
    ax.plot(path.steps, estimate, ".-", label="leave-one-out estimate")
    band = f"{text.level(path.delta[-1])} interval at each step"
    ax.fill_between(path.steps, path.lower, path.upper, **_BAND, label=band)
    ax.set(xlabel="step", ylabel="risk", xscale=_scale(path.steps))
    beside = ax.twinx()
    beside.plot(path.steps, path.beta(q), "--", color="C1", label=f"β{q:g} (right)")
    beside.set(ylabel=f"β{q:g}", ylim=(0, None))
    handles = [*ax.get_legend_handles_labels()[0], *beside.lines]
    ax.legend(**_LEGEND, handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=3)
    return ax


def tuning(result: Selection | Tuning, *, ax: Any = None) -> Any:
    """A selection's estimates with their joint band, or a tuning's objective with its final interval."""
    ax = _axes(ax, result)
    if isinstance(result, Tuning):
        steps = np.arange(1, len(result.values) + 1)
        ax.axhspan(result.lower, result.upper, **_BAND, label="final interval (no guarantee)")
        ax.plot(steps, result.values, ".-", label="least objective so far")
        ax.set(xlabel="step", ylabel="risk")
    else:
        name, values = "candidate", np.arange(len(result.candidates))
        if (varied := varied_setting(result.candidates)) and np.isfinite(varied[1]).all():
            name, values = varied
        order, kept = np.argsort(values), result.contenders
        band = f"{text.level(result.delta)} band, all at once"
        ax.fill_between(values[order], result.lowers[order], result.uppers[order], **_BAND, label=band)
        ax.plot(values[order], result.estimates[order], label="leave-one-out estimate")
        ax.plot(values[kept], result.estimates[kept], "oC0", markersize=4, label="not told from the best")
        label = "chosen" if result.simplest else "best"
        ax.plot(values[result.index], result.estimate, "*", **_BEST, label=label)
        ax.set(
            xlabel=_literal(name.lstrip(".")),
            ylabel=_literal(result.metric_name or "risk"),
            xscale=_scale(values),
        )
    ax.legend(**_LEGEND)
    return ax


def forest(report: Evaluation, *, metrics: Sequence[Any] | None = None, ax: Any = None) -> Any:
    """An evaluation's table as a forest plot, with baselines and subgroups. Name `metrics` of one scale."""
    metrics = report.names if metrics is None else metrics
    parts = [(None, report), *report.by.items()]
    shown = [
        (label, part, part[each], not_none(part._position(each))) for each in metrics for label, part in parts
    ]
    ax = _axes(ax, height=1.3 + (0.25 if report.by else 0.4) * len(shown))
    for row, (_, part, interval, _) in enumerate(shown):
        colour, marker = ("C0", "s") if part is report else ("C1", "o")
        if interval.ok and np.isfinite([interval.lower, interval.upper]).all():
            ax.plot(
                [interval.lower, interval.upper], [row, row], "|-", color=colour, linewidth=2, markersize=8
            )
            ax.plot(interval.estimate, row, marker, color=colour, markersize=6)
    if np.isfinite(baselines := [part.baselines[k] for _, part, _, k in shown]).any():
        ax.plot(baselines, range(len(shown)), "x", color="grey", label="baseline")
        ax.legend(**_LEGEND, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    labels = [
        report.labels[k] if part is report else f"{text.cell(label)} (n = {part._size:,})"
        for label, part, _, k in shown
    ]
    _label_rows(ax, labels)
    if report.by:
        for tick in ax.get_yticklabels()[:: len(parts)]:
            tick.set_fontweight("bold")
    figures = ax.secondary_yaxis("right")
    figures.set_ticks(range(len(shown)), ["  ".join(part._figures(k)[:2]) for _, part, _, k in shown])
    figures.tick_params(length=0)
    ax.set_xlabel(f"estimate and {text.level(report.delta)} interval ({report.guarantee})")
    return ax


def decision(reports: Evaluation | Mapping[Any, Evaluation], *, ax: Any = None) -> Any:
    """The decision curve: net benefit against its threshold, beside treating all and treating none.

    The evaluation needs `js.metrics.NetBenefit(thresholds)`. A dict of them gives a curve for each.
    """
    named = reports if isinstance(reports, Mapping) else {reports.learner_name: reports}
    ax, top, treat_all = _axes(ax), 0.0, []
    for name, report in named.items():
        rows = sorted(
            (
                float(i.name.partition("@")[2]),
                baseline,
                *np.where(i.ok, [i.estimate, i.lower, i.upper], np.nan),
            )
            for i, baseline in zip(report.intervals, report.baselines, strict=True)
            if i.name.startswith("net_benefit@")
        )
        if not rows:
            raise ValueError("The decision curve needs js.metrics.NetBenefit(thresholds) among the metrics.")
        thresholds, baselines, estimates, lower, upper = np.array(rows).T
        (line,) = ax.plot(thresholds, estimates, ".-", label=_literal(name))
        band = ax.fill_between if len(rows) > 1 else ax.vlines
        band(thresholds, lower, upper, color=line.get_color(), alpha=0.2, linewidth=3 * (len(rows) == 1))
        treat_all.append((thresholds, baselines, line.get_color()))
        top = np.nanmax([top, *upper, *baselines])
    # Subgroups differ in their share of positives, and so in what treating all gives.
    are_alike = all(np.array_equal(each[1], treat_all[0][1]) for each in treat_all)
    for k, (thresholds, baselines, colour) in enumerate(treat_all[: 1 if are_alike else None]):
        style = {"color": "grey" if are_alike else colour, "label": None if k else "treat all"}
        ax.plot(thresholds, baselines, "--" if len(thresholds) > 1 else "x", linewidth=1, **style)
    ax.axhline(0, color="black", linewidth=0.8, label="treat none")
    ax.set(xlabel="threshold probability", ylabel="net benefit", ylim=(-top / 5, 1.05 * top))
    ax.set_title(
        f"{text.level(report.delta)} interval at each threshold ({report.guarantee})", fontsize="medium"
    )
    ax.legend(**_LEGEND)
    return ax


def importance(result: Importance, *, top: int = 20, ax: Any = None) -> Any:
    """The `top` columns that help most, with their intervals, which hold at once."""
    names = result.table.index[:top]
    ax = intervals({name: result[name] for name in names}, ax=ax)
    _label_rows(ax, [name if result[name].ok else f"{name} (failed)" for name in names])
    ax.axvline(0, color="grey", linewidth=0.8, zorder=0)
    ax.set_xlabel(
        f"{_literal(result.metric_name)} without the column, less that with it\n"
        f"({text.level(result.delta)} intervals, all at once; {result.guarantee})"
    )
    return ax


def _unit_square(ax: Any, xlabel: str, ylabel: str) -> Any:
    ax.plot([0, 1], [0, 1], ":", color="grey", zorder=0)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return ax


def roc(report: Evaluation, *, ax: Any = None) -> Any:
    """The ROC curve from held-out pairs, whose area is the reported AUC; for many classes, one for each.

    Each positive row stands at the share of negatives that outscore it, under the models that saw neither.
    """
    if report._contests is None:
        raise ValueError('The ROC curve needs an evaluation with "roc_auc" among its metrics, and no groups.')
    place = [interval.name for interval in report.intervals].index("roc_auc")
    ax = _axes(ax, report[report.names[place]], height=4.8)
    estimate, limits, _ = report._figures(place)
    wins, partners = np.split(report._contests, 2, axis=1)
    for view, name in enumerate(report._viewed):
        rows = not_none(report._outcomes)[:, view] & (partners[:, view] > 0)
        rates, weights = 1 - wins[rows, view] / partners[rows, view], partners[rows, view]
        order = np.argsort(rates)
        heights = np.cumsum(weights[order]) / weights.sum()
        label = f"{name} against the rest, AUC {1 - rates @ weights / weights.sum():.3f}"
        ax.step(np.r_[0, rates[order], 1], np.r_[0, heights, 1], where="post", label=_literal(label))
    ax.set_title(f"{_literal(report.labels[place])} {estimate} {limits}", fontsize="medium")
    ax.legend(**_LEGEND, loc="lower right")
    return _unit_square(ax, "1 − specificity", "sensitivity")


def calibration(report: Evaluation, *, bins: int = 10, ax: Any = None) -> Any:
    """The share of positives against the held-out probability, in up to `bins` bins of equally many rows."""
    if report._probabilities is None:
        raise ValueError(
            "The calibration curve needs an evaluation of a classifier with probabilities or logits."
        )
    if not (isinstance(bins, int) and bins >= 1):
        raise ValueError(f"bins must be a positive integer; got {bins!r}.")
    if not np.isfinite(report._probabilities).all():
        report.check()
    ax, shares = _axes(ax, height=4.8), not_none(report._shares)
    for view, name in enumerate(report._viewed):
        predicted, observed = report._probabilities[:, view], not_none(report._outcomes)[:, view]
        place = np.searchsorted(np.quantile(predicted[shares > 0], np.arange(1, bins) / bins), predicted)
        mass, *sums = (np.bincount(place, shares * each) for each in (1, predicted, observed))
        means = [each[mass > 0] / mass[mass > 0] for each in sums]
        (line,) = ax.plot(*means, "o-", markersize=5, label=_literal(name))
        if len(report._viewed) == 1:
            ax.plot(predicted, observed, "|", color=line.get_color(), alpha=0.3, markersize=6)
    if len(report._viewed) == 1:
        return _unit_square(ax, f"held-out probability of {_literal(report._viewed[0])}", "observed share")
    ax.legend(fontsize="small", loc="upper left")
    return _unit_square(ax, "held-out probability", "observed share")
