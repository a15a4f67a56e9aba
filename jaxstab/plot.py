"""Plots of results. Each draws on `ax`, or on a new figure, and returns the axes. They need matplotlib."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxstab._core.pytree import not_none
from jaxstab._results import text
from jaxstab._results.interval import Interval
from jaxstab._risk.assess import Assessment, TrainingPath
from jaxstab._risk.diagnose import Diagnosis
from jaxstab._selection.importance import Importance
from jaxstab._selection.select import Selection, varied_setting
from jaxstab._tuning.tune import Tuning
from jaxstab.bounds import Bound, EfronStein, optimize
from jaxstab.bounds.kutin_niyogi import OnGap, Theorem44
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

_BAND = {"alpha": 0.2, "linewidth": 0}
_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}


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


def _legend(ax: Any, title: str = "", **options: Any) -> Any:
    if title:
        ax.set_title(title, fontsize="medium")
    ax.legend(frameon=False, fontsize="small", **options)
    return ax


def _literal(label: Any) -> str:
    """A user's text, in which matplotlib would read `$...$` as a formula and `_...` as no label."""
    return re.sub("^_", " _", str(label).replace("$", r"\$"))


def _stability(result: Any) -> Any:
    return getattr(result, "stability", result)


def _interval(result: Any) -> Interval:
    return getattr(result, "interval", result)


def _named_intervals(results: Any) -> dict[str, Interval]:
    if isinstance(results, Assessment):
        return {"default": results.interval, **{i.name: i for i in results.intervals.values()}}
    if isinstance(results, Mapping):
        return {name: _interval(result) for name, result in results.items()}
    listed = list(map(_interval, results if isinstance(results, Sequence) else [results]))
    named = {interval.name: interval for interval in listed}
    return named if len(named) == len(listed) else {f"{k}: {i.name}": i for k, i in enumerate(listed)}


def _label_rows(ax: Any, labels: list[str], xlabel: str) -> Any:
    ax.set_yticks(range(len(labels)), list(map(_literal, labels)))
    ax.set(xlabel=xlabel, ylim=(len(labels) - 0.5, -0.5))
    return ax


def _draw_interval(ax: Any, row: int, interval: Interval, colour: str = "C0") -> None:
    """An infinite limit is left out."""
    limits = [interval.lower, interval.upper]
    if interval.ok and np.isfinite(limits).any():
        ends = np.where(np.isfinite(limits), limits, interval.estimate)
        ax.plot(ends, [row, row], "|-", color=colour, linewidth=2, markersize=10)
        ax.plot(interval.estimate, row, "o", color=colour)


def intervals(results: Any, *, ax: Any = None) -> Any:
    """Intervals side by side: all of one assessment's, or a list or dict of results or intervals."""
    named = _named_intervals(results)
    ax = _axes(ax, height=1 + 0.45 * len(named))
    labels = []
    for row, (name, interval) in enumerate(named.items()):
        _draw_interval(ax, row, interval)
        note = interval.guarantee + (", vacuous" if interval.vacuous else "")
        labels.append(f"{name} ({note if interval.ok else 'failed'})")
    return _label_rows(ax, labels, "true risk")


def terms(results: Any, *, ax: Any = None) -> Any:
    """Each bound's radius, split into its terms. It takes what `intervals` takes."""
    named = {name: interval for name, interval in _named_intervals(results).items() if interval.ok}
    ax = _axes(ax, height=1.4 + 0.45 * len(named))
    start = np.zeros(len(named))
    for name in dict.fromkeys(name for interval in named.values() for name in interval.terms):
        widths = np.array([interval.terms.get(name, 0) for interval in named.values()])
        ax.barh(range(len(named)), widths, left=start, label=_literal(name.replace("_", " ")))
        start = start + widths
    return _legend(_label_rows(ax, list(named), "radius"), loc="center left", bbox_to_anchor=(1, 0.5))


def landscape(constants: Any, *, delta: float = 0.05, term: str = "I", ax: Any = None) -> Any:
    """One Efron–Stein term, "I" or "II", over `a` and θ, with the optimiser's path, inside its domain."""
    if term not in ("I", "II"):
        raise ValueError(f'term must be "I" or "II"; got {term!r}.')
    constants = _stability(constants)
    chosen = np.array(["I", "II"]) == term
    path: Any = optimize(EfronStein(), constants, delta=delta, path=True)
    best = EfronStein(path.a[-1], path.theta[-1])(constants, delta=delta)
    steps = np.c_[path.a[:, chosen], path.theta[:, chosen]]
    if not np.isfinite(steps[-1, 0]):
        raise ValueError(f"Term {term} is 0 whatever a and theta are, so it has no landscape.")
    ax = _axes(ax, best)
    a, theta = steps[-1, 0] * np.geomspace(0.1, 10, 60), np.linspace(0.01, 0.99, 60)
    # The other term stays at its optimum, inside its domain.
    varied = np.where(chosen, a[:, None], path.a[-1]), np.where(chosen, theta[:, None, None], path.theta[-1])
    surface = EfronStein(*varied)(constants, delta=delta)
    ratio = np.where(surface.ok, np.maximum(surface.terms[term] / best.terms[term], 1), np.nan)
    levels = [1, 1.02, 1.1, 1.25, 1.5, 2, 3, 5, 10]
    filled = ax.contourf(a, theta, np.log(ratio), np.log(levels), cmap="viridis_r", extend="max")
    bar = ax.figure.colorbar(filled, ax=ax, label=f"term {term} over its least, {best.terms[term]:.4g}")
    bar.set_ticks(np.log(levels), labels=levels)
    ax.plot(*steps.T, ".-", color="crimson", linewidth=1, label="optimiser")
    ax.plot(*steps[-1], "*k", markersize=10, label="optimum")
    ax.set(xscale="log", xlabel="a", ylabel="θ", xlim=(a[0], a[-1]), ylim=(0, 1))
    return _legend(ax, loc="lower right")


def _scale(values: Any) -> str:
    return "log" if 0 < 30 * min(values) < max(values) else "linear"


def _log_axes(ax: Any, ticks: Sequence[float], xlabel: str, ylabel: str, yscale: str = "log") -> Any:
    ax.set(xscale="log", yscale=yscale, xlabel=xlabel, ylabel=ylabel)
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    return ax


def moments(result: Any, *, ax: Any = None) -> Any:
    """β_q against q, for an assessment, a `Stability` or a simulation. β_∞ is a dashed line."""
    result = _stability(result)
    ax = _axes(ax, result)
    orders = [q for q in result.orders if q < math.inf]
    (line,) = ax.plot(orders, [result.beta(q) for q in orders], "o-", label=f"n = {result.n:,}")
    if math.inf in result.orders:
        ax.axhline(result.beta(math.inf), linestyle="--", color=line.get_color(), label="largest seen")
    return _legend(_log_axes(ax, orders, "q", "$β_q$", "log" if result.beta(1) > 0 else "linear"))


def scaling(results: Any, *, orders: Sequence[float] = (1, 2, 4), ax: Any = None) -> Any:
    """β_q against n, from `simulate_sizes` or a list of results. Efron–Stein needs it to outrun 1/√n."""
    results = list(map(_stability, getattr(results, "simulations", results)))
    ax = _axes(ax, *results)
    sizes = [result.n for result in results]
    for q in orders:
        ax.plot(sizes, [result.beta(q) for result in results], "o-", label=f"q = {q:g}")
    ax.plot(sizes, results[0].beta(2) * sizes[0] ** 0.5 / np.sqrt(sizes), ":", color="grey", label="1/√n")
    return _legend(_log_axes(ax, sizes, "n", "$β_q(n)$"))


def bounds(result: Any, *, delta: float = 0.05, shown: Sequence[Bound] | None = None, ax: Any = None) -> Any:
    """Bounds against n, from `simulate_sizes`, beside the `1 − delta` quantile of the true deviation.

    Each is drawn on the simulation's confidence limits and on its estimates. By default they are the papers'
    main theorems: `EfronStein`, and for a bounded loss `Theorem44`, which is about the training error.
    """
    ax = _axes(ax, result, height=4.8)
    sims, sizes = result.simulations, result.sizes
    default: list[Bound] = [EfronStein()]
    if math.isfinite(sims[0]._width):
        default.append(Theorem44())
        ax.plot(sizes, [sim._width / 2 for sim in sims], ":", color="grey", label="vacuous above")
    for on_gap, name, colour, width in ((False, "leave-one-out", "C0", 7), (True, "training", "C1", 3)):
        family = [bound for bound in shown or default if isinstance(bound, OnGap) == on_gap]
        if family:
            truth = [np.quantile(np.abs(sim.gen if on_gap else sim.errors), 1 - delta) for sim in sims]
            ax.plot(sizes, truth, color=colour, linewidth=width, label=f"true deviation, {name} error")
        for bound, marker in zip(family, itertools.cycle("os^v")):
            for sources, style, fill in ((sims, "-", "full"), ([s._plug_in() for s in sims], "--", "none")):
                found = [bound(source, delta=delta) for source in sources]
                note = found[0].guarantee if any(each.ok for each in found) else "its premises fail"
                radii = [each.radius for each in found]
                label = _literal(f"{bound.name}, {note}")
                ax.plot(sizes, radii, style + marker, color=colour, fillstyle=fill, label=label)
    _log_axes(ax, sizes, "n", f"distance from the true risk, at {text.level(delta)}")
    return _legend(ax, **_ABOVE, ncol=2)


def curves(result: Any, *, ax: Any = None) -> Any:
    """Kutin and Niyogi's failure rates against β, from `simulate`, `stability_curves` or one curve."""
    notions = [notion for notion in getattr(result, "_notions", ()) if notion != "training"]
    shown = [getattr(result, notion) for notion in notions] or [result]
    ax = _axes(ax, result)
    positive = np.concatenate([curve.betas[curve.betas > 0] for curve in shown])
    low, high = (np.quantile(positive, 0.02) / 2, 2 * positive.max()) if len(positive) else (0.01, 1)
    betas = np.geomspace(low, high, 400)
    for curve in shown:
        rates = curve.failure(betas)
        label = curve.notion.replace("_", " ") + (" (a lower limit)" if curve.lower_limit else "")
        ax.step(betas, rates, where="post", label=label if rates.any() else f"{label} (never fails)")
    ax.set(xscale="log", yscale="log" if len(positive) else "linear", xlabel="β", ylabel="failure rate η(β)")
    return _legend(ax, f"m = {result.m:,}, {shown[0].guarantee}", loc="lower left")


def influence(result: Any, *, top: int = 5, ax: Any = None) -> Any:
    """Each row's influence against its held-out loss. The `top` are named, by their labels in a diagnosis."""
    s = _stability(result)
    s._require_rows("This plot")
    ax = _axes(ax, s)
    labels = {}
    if isinstance(result, Diagnosis):
        labels = dict(zip(result.rows["position"], result.rows.index, strict=True))
    ax.axhline(0, color="grey", linewidth=0.5)
    ax.scatter(s.losses, s.influence, s=12, alpha=0.6, linewidths=0)
    for row in np.argsort(-np.abs(s.influence))[:top]:
        point = s.losses[row], s.influence[row]
        ax.annotate(_literal(labels.get(row, row)), point, (3, 3), textcoords="offset points", size="small")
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
    beside.plot(path.steps, path.beta(q), "--C1", label=f"β{q:g} (right)")
    beside.set(ylabel=f"β{q:g}", ylim=(0, None))
    return _legend(ax, handles=[*ax.get_legend_handles_labels()[0], *beside.lines], **_ABOVE, ncol=3)


def tuning(result: Selection | Tuning, *, ax: Any = None) -> Any:
    """A selection's estimates with their joint band, or a tuning's objective with its final interval."""
    ax = _axes(ax, result)
    if isinstance(result, Tuning):
        ax.axhspan(result.lower, result.upper, **_BAND, label="final interval (no guarantee)")
        ax.plot(1 + np.arange(len(result.values)), result.values, ".-", label="least objective so far")
        ax.set(xlabel="step", ylabel="risk")
        return _legend(ax)
    name, values = "candidate", np.arange(len(result.candidates))
    if (varied := varied_setting(result.candidates)) and np.isfinite(varied[1]).all():
        name, values = varied
    order = np.argsort(values)
    kept = result.contenders
    band = f"{text.level(result.delta)} band, all at once"
    ax.fill_between(values[order], result.lowers[order], result.uppers[order], **_BAND, label=band)
    ax.plot(values[order], result.estimates[order], label="leave-one-out estimate")
    ax.plot(values[kept], result.estimates[kept], "oC0", markersize=4, label="not told from the best")
    label = "chosen" if result.simplest else "best"
    ax.plot(values[result.index], result.estimate, "*k", markersize=10, label=label)
    metric = result.metric_name or "risk"
    ax.set(xlabel=_literal(name.lstrip(".")), ylabel=_literal(metric), xscale=_scale(values))
    return _legend(ax)


def forest(report: Evaluation, *, metrics: Sequence[Any] | None = None, ax: Any = None) -> Any:
    """An evaluation's table as a forest plot, with baselines and subgroups. Name `metrics` of one scale."""
    parts = [(None, report), *report.by.items()]
    rows = list(itertools.product(report.names if metrics is None else metrics, parts))
    ax = _axes(ax, height=1.3 + (0.25 if report.by else 0.4) * len(rows))
    labels, baselines, figures = [], [], []
    for row, (metric, (group, part)) in enumerate(rows):
        _draw_interval(ax, row, part[metric], "C0" if part is report else "C1")
        k = not_none(part._position(metric))
        labels.append(report.labels[k] if part is report else f"{text.cell(group)} (n = {part._size:,})")
        baselines.append(part.baselines[k])
        figures.append("  ".join(part._figures(k)[:2]))
    if np.isfinite(baselines).any():
        ax.plot(baselines, range(len(rows)), "x", color="grey", label="baseline")
        _legend(ax, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    _label_rows(ax, labels, f"estimate and {text.level(report.delta)} interval ({report.guarantee})")
    if report.by:
        for tick in ax.get_yticklabels()[:: len(parts)]:
            tick.set_fontweight("bold")
    beside = ax.secondary_yaxis("right")
    beside.set_ticks(range(len(rows)), figures)
    beside.tick_params(length=0)
    return ax


def decision(reports: Evaluation | Mapping[Any, Evaluation], *, ax: Any = None) -> Any:
    """The decision curve: net benefit against its threshold, beside treating all and treating none.

    The evaluation needs `js.metrics.NetBenefit(thresholds)`. A dict of them gives a curve for each.
    """
    named = reports if isinstance(reports, Mapping) else {reports.learner_name: reports}
    ax = _axes(ax)
    top = 0.0
    for k, (name, report) in enumerate(named.items()):
        rows = []
        for interval, baseline in zip(report.intervals, report.baselines, strict=True):
            metric, _, threshold = interval.name.partition("@")
            if metric == "net_benefit":
                numbers = np.where(interval.ok, [interval.estimate, interval.lower, interval.upper], np.nan)
                rows.append((float(threshold), baseline, *numbers))
        if not rows:
            raise ValueError("The decision curve needs js.metrics.NetBenefit(thresholds) among the metrics.")
        thresholds, treat_all, estimates, lower, upper = np.transpose(sorted(rows))
        colour = ax.plot(thresholds, estimates, ".-", label=_literal(name))[0].get_color()
        # The band's edge shows a lone threshold's interval.
        ax.fill_between(thresholds, lower, upper, color=colour, alpha=0.2, linewidth=2)
        ax.plot(thresholds, treat_all, "x--", color=colour, linewidth=1, label=None if k else "treat all")
        top = np.nanmax([top, *upper, *treat_all])
    ax.axhline(0, color="black", linewidth=0.8, label="treat none")
    ax.set(xlabel="threshold probability", ylabel="net benefit", ylim=(-top / 5, 1.05 * top))
    return _legend(ax, f"{text.level(report.delta)} interval at each threshold ({report.guarantee})")


def importance(result: Importance, *, top: int = 20, ax: Any = None) -> Any:
    """The `top` columns that help most, with their intervals, which hold at once."""
    names = result.table.index[:top]
    ax = intervals({name: result[name] for name in names}, ax=ax)
    ax.axvline(0, color="grey", linewidth=0.8, zorder=0)
    xlabel = f"{_literal(result.metric_name)} without the column, less that with it\n"
    xlabel += f"({text.level(result.delta)} intervals, all at once; {result.guarantee})"
    return _label_rows(ax, [name if result[name].ok else f"{name} (failed)" for name in names], xlabel)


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
        rates = 1 - wins[rows, view] / partners[rows, view]
        weights = partners[rows, view]
        order = np.argsort(rates)
        heights = np.cumsum(weights[order]) / weights.sum()
        label = f"{name} against the rest, AUC {1 - rates @ weights / weights.sum():.3f}"
        ax.step(np.r_[0, rates[order], 1], np.r_[0, heights, 1], where="post", label=_literal(label))
    _legend(ax, f"{_literal(report.labels[place])} {estimate} {limits}", loc="lower right")
    return _unit_square(ax, "1 − specificity", "sensitivity")


def calibration(report: Evaluation, *, bins: int = 10, ax: Any = None) -> Any:
    """The share of positives against the held-out probability, in up to `bins` bins of equally many rows."""
    if report._probabilities is None:
        raise ValueError("The calibration curve needs a classifier's probabilities or logits.")
    if not (isinstance(bins, int) and bins >= 1):
        raise ValueError(f"bins must be a positive integer; got {bins!r}.")
    if not np.isfinite(report._probabilities).all():
        report.check()
    ax = _axes(ax, height=4.8)
    shares = not_none(report._shares)
    for view, name in enumerate(report._viewed):
        predicted, observed = report._probabilities[:, view], not_none(report._outcomes)[:, view]
        place = np.searchsorted(np.quantile(predicted[shares > 0], np.arange(1, bins) / bins), predicted)
        mass, *sums = (np.bincount(place, shares * each) for each in (1, predicted, observed))
        means = [each[mass > 0] / mass[mass > 0] for each in sums]
        (line,) = ax.plot(*means, "o-", markersize=5, label=_literal(name))
    if len(report._viewed) == 1:
        ax.plot(predicted, observed, "|", color=line.get_color(), alpha=0.3)
        return _unit_square(ax, f"held-out probability of {_literal(name)}", "observed share")
    return _unit_square(_legend(ax, loc="upper left"), "held-out probability", "observed share")
