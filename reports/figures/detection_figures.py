"""Histograms, ROC curves and AUCs of detection signals, as static figures and as live charts."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.analysis.statistics import auc
from harness.records.model_records import ModelRecords
from harness.records.schema import Array
from harness.reports import signals
from harness.reports.document import Chart, Figure, Line, Panel, Series
from harness.reports.figures.accuracy_figures import budget_panel
from harness.reports.figures.plotting import (
    GREY,
    LINE_STYLES,
    Canvas,
    LegendKey,
    add_legend,
    export_figure,
    line_key,
    panels,
    shorten,
)
from harness.reports.view import View, detection_attacks, shown_signals

# These resolutions are our choice. A chart is coarser, since the page holds it for every budget.
_FEWEST_BINS, _MOST_BINS = 15, 50
_FIGURE_THRESHOLDS = 400
_CHART_FALSE_ALARMS = [0.0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
_OUTLYING_SHARE = 0.002
"""The axis may leave out this share of each histogram at each end. We chose it by eye."""
_CROWDED_SHARE = 0.05
"""An axis is logarithmic if half of the clean scores lie in this share of it, by our choice."""
_CLEAN = Line.DOTTED
"""A histogram has fills where a curve has line styles. The two attacks take the first two styles,
so the clean images take the third."""
# `templates/report.css` repeats these colours.
_FILLS = {Line.SOLID: "#e0301e", Line.DASHED: "#1f6fe0", _CLEAN: GREY}
_FILL_ALPHA = 0.4


@dataclass(frozen=True)
class _Bins:
    edges: Array
    is_logarithmic: bool

    @classmethod
    def fit(cls, clean: Array, attacked: list[Array]) -> "_Bins":
        """Return bins that cover all but the outlying scores of each group."""
        groups = [scores[np.isfinite(scores)] for scores in (clean, *attacked)]
        pool = np.concatenate(groups)
        # A signal whose clean values crowd against zero is unreadable on a linear axis.
        is_crowded = 0 < np.median(clean) < _CROWDED_SHARE * pool.max(initial=0)
        is_logarithmic = bool(pool.min(initial=0) >= 0 and is_crowded)
        if is_logarithmic:
            groups = [np.log10(scores[scores > 0]) for scores in groups]
        shares = [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE]
        ends = [np.quantile(s, shares, method="inverted_cdf") for s in groups if len(s)]
        low, high = (np.min(ends), np.max(ends)) if ends else (0, 0)
        count = int(np.clip(np.sqrt(len(clean)), _FEWEST_BINS, _MOST_BINS))
        return cls(np.linspace(low, high if high > low else low + 1, count + 1), is_logarithmic)

    def scaled(self, values: Any) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log10(values) if self.is_logarithmic else values

    def shares(self, values: Array) -> Array:
        """Return the share of all values in each bin. A value beyond the axis is in no bin."""
        return np.asarray(np.histogram(self.scaled(values), self.edges)[0] / len(values))

    def beyond(self, values: Array) -> str | None:
        """Say how many values the axis leaves out, if they are more than the usual outliers."""
        scaled = self.scaled(values)
        sides = {"left": scaled < self.edges[0], "right": scaled > self.edges[-1]}
        shares = {side: float(is_out.mean()) for side, is_out in sides.items()}
        notable = [f"{x:.1%} {side}" for side, x in shares.items() if x > 2 * _OUTLYING_SHARE]
        return f"{' and '.join(notable)} of the axis" if notable else None

    def threshold(self, model: ModelRecords, signal: str) -> float | None:
        threshold = float(self.scaled(model.detectors.thresholds.get(signal, np.inf)))
        return threshold if np.isfinite(threshold) else None

    def title(self, quantity: str) -> str:
        return f"log₁₀({quantity})" if self.is_logarithmic else quantity


def histograms(view: View) -> Iterator[Figure]:
    if not (shown := _shown_histograms(view)):
        return
    canvas, grid = panels(len(shown), (3.0, 2.4))
    for axes, (model, signal) in zip(grid, shown, strict=True):
        draw_histogram(view, {view.eps: axes}, model, signal)
        axes.set_title(f"{shorten(model.entry.model)}: {shorten(signal)}")
    histogram_legend(view, canvas)
    caption = (
        f"Signals on {view.name}, clean and attacked at ε = {view.units.long(view.eps)}. Images to "
        f"the right of the dotted line are flagged. {signals.explain(view, shown)}"
    )
    yield export_figure(canvas, view.file("histograms"), caption)


def draw_histogram(view: View, grid: dict[float, Axes], model: ModelRecords, signal: str) -> None:
    """Draw a signal on the axes of each budget, with the same bins in all of them."""
    clean, attacked = _clean_scores(model, signal), _attacked_scores(model, signal, grid)
    bins = _Bins.fit(clean, [*attacked.values()])
    title = bins.title(shorten(signals.axis_title(view, model, signal), 30))
    for eps, axes in grid.items():
        groups = {_CLEAN: clean} | {line: s for (line, at), s in attacked.items() if at == eps}
        for line, scores in groups.items():
            axes.stairs(bins.shares(scores), bins.edges, fill=True, **_fill(line))
            if beyond := bins.beyond(scores):
                style: dict[str, Any] = {"color": _FILLS[line], "size": 6.5, "va": "top"}
                axes.text(0.02, 1 - 0.08 * line, beyond, transform=axes.transAxes, **style)
        axes.stairs(bins.shares(clean), bins.edges, color="black", linewidth=0.7)
        if (threshold := bins.threshold(model, signal)) is not None:
            axes.axvline(threshold, color="black", linestyle=":")
        axes.set(xlabel=title, ylabel="Share of images")
        axes.xaxis.set_major_locator(MaxNLocator(4))


def histogram_legend(view: View, canvas: Canvas) -> None:
    names = {_CLEAN: "clean"} | dict(zip(Line, _attack_names(view), strict=False))
    keys = [(name, _fill(line) | {"linewidth": 8}) for line, name in names.items() if name]
    add_legend(canvas, [*keys, ("5% false alarms", {"color": "black", "linestyle": ":"})])


def histogram_chart(view: View) -> Iterator[Chart]:
    grid, shown = [], _shown_histograms(view)
    for model, signal in shown:
        name = model.entry.model
        clean, attacked = _clean_scores(model, signal), _attacked_scores(model, signal)
        bins = _Bins.fit(clean, [*attacked.values()])
        series = [
            Series(name, bins.shares(s).tolist(), remark=bins.beyond(s), line=line, eps=eps)
            for (line, eps), s in [((_CLEAN, None), clean), *attacked.items()]
        ]
        centres = ((bins.edges[1:] + bins.edges[:-1]) / 2).tolist()
        title = bins.title(signals.axis_title(view, model, signal))
        threshold = bins.threshold(model, signal)
        grid.append(Panel(series, f"{name}: {signal}", centres, title, threshold))
    if grid:
        caption = (
            f"Signals on {view.images}, clean and attacked at the chosen budget. Images to the "
            f"right of the vertical line are flagged. {signals.explain(view, shown)}"
        )
        yield Chart(caption, "histograms", grid, "Share of images", [*_attack_names(view), "clean"])


def auc_chart(view: View) -> Iterator[Chart]:
    """Yield each signal's AUC against the budget, if the run has several budgets."""
    grid: dict[str, list[Series]] = {}
    for model in _scored_models(view) if len(view.budgets) > 1 else []:
        name = model.entry.model
        for signal, (line, attack) in product(model.detectors.names, _attacks_by_line(model)):
            rows = view.lookup("detection", model=name, attack=attack, signal=signal)
            rows = [row for row in rows if row["eps"] in view.budgets]
            y, x, low, high = ([r[k] for r in rows] for k in ("auc", "eps", "auc_low", "auc_high"))
            grid.setdefault(signal, []).append(Series(name, y, x, low, high, line=line))
    if grid:
        caption = (
            f"AUC of each signal against the budget, on {view.images}. Higher is better, 0.5 is "
            "chance, and the vertical line is the chosen budget."
        )
        shown = [budget_panel(view, grid[signal], signal) for signal in _signals(view)]
        yield Chart(caption, "budgets", shown, "AUC", _attack_names(view), is_share=False)


def roc_curves(view: View) -> Iterator[Figure]:
    models, names = _scored_models(view), _signals(view)
    if not names:
        return
    canvas, grid = panels(len(names), (2.8, 2.7))
    for axes, signal in zip(grid, names, strict=True):
        for model in (model for model in models if signal in model.detectors.names):
            clean, attacked = np.sort(_clean_scores(model, signal)), _attacked_scores(model, signal)
            spread = np.linspace(0, len(clean) - 1, _FIGURE_THRESHOLDS).astype(int)
            thresholds = np.unique([-np.inf, *clean[spread], np.inf])
            for line in dict.fromkeys(line for line, _ in attacked):
                pooled = np.concatenate([s for key, s in attacked.items() if key[0] == line])
                curve = _flagged(clean, thresholds), _flagged(pooled, thresholds)
                colour = view.colours[model.entry.model]
                axes.plot(*curve, LINE_STYLES[line], color=colour, label=_auc_label(clean, pooled))
        # Each column of this legend holds up to twelve curves, which is as many as fit in a panel.
        axes.legend(
            loc="lower right", fontsize=6.5, labelspacing=0.2, ncols=1 + len(axes.lines) // 13
        )
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.5)
        axes.set(title=shorten(signal), xlabel="False-alarm rate", ylabel="Detection rate")
    keys = [(m.entry.model, {"color": view.colours[m.entry.model]}) for m in models]
    add_legend(canvas, [*keys, *_attack_keys(view)])
    caption = f"ROC curves on {view.name}, pooled over all budgets above 0. The diagonal is chance."
    yield export_figure(canvas, view.file("roc"), caption)


def roc_chart(view: View) -> Iterator[Chart]:
    grid = {
        s: Panel([], s, [*_CHART_FALSE_ALARMS, 1.0], "False-alarm rate") for s in _signals(view)
    }
    for model in _scored_models(view):
        name = model.entry.model
        for signal in model.detectors.names:
            clean = _clean_scores(model, signal)
            thresholds = np.unique(clean)
            false_alarms = _flagged(clean, thresholds)
            for (line, eps), scores in _attacked_scores(model, signal).items():
                rates = np.interp(_CHART_FALSE_ALARMS, false_alarms, _flagged(scores, thresholds))
                y, label = [*rates.tolist(), 1.0], _auc_label(clean, scores)
                grid[signal].series.append(Series(name, y, remark=label, line=line, eps=eps))
    if grid:
        caption = (
            f"ROC curves on {view.images} at the chosen budget. Higher is better, and the diagonal "
            "is chance."
        )
        yield Chart(caption, "curves", [*grid.values()], "Detection rate", _attack_names(view))


def _auc_label(clean: Array, attacked: Array) -> str:
    """Give the AUC of these very scores. With several seeds, the tables hold a mean instead."""
    origins = np.resize(np.arange(len(clean)), len(attacked))  # Each budget repeats the images.
    area, *_ = auc(clean, attacked, origins) or (np.nan,)
    return f"AUC {area:.3f}"


def _fill(line: Line) -> dict[str, Any]:
    return {"color": _FILLS[line], "alpha": _FILL_ALPHA}


def _flagged(scores: Array, thresholds: Array) -> Array:
    """Return the share of scores over each of the sorted thresholds, from the highest down.

    Clean scores give the x of an ROC curve, and attacked scores its y. Each threshold appears
    twice, without and with its ties, so that tied scores draw a straight line. scikit-learn's
    `roc_curve` is slower, and refuses the infinite scores that stand for NaN signals.
    """
    ranked = np.sort(scores)
    below = [ranked.searchsorted(thresholds, side) for side in ("left", "right")]
    return np.asarray(1 - np.stack(below, 1).ravel()[::-1] / len(scores))


def _clean_scores(model: ModelRecords, signal: str) -> Array:
    return np.asarray(model.detectors.scores(model.clean, signal)[model.attackable])


def _attacked_scores(
    model: ModelRecords, signal: str, budgets: Container[float] | None = None
) -> dict[tuple[Line, float], Array]:
    """Return the scores by the attack's line and the budget, at these budgets or at all above 0."""
    attacked = {}
    for line, attack in _attacks_by_line(model):
        by_budget = model.detectors.scores_by_budget(model.records(attack), signal)
        for eps, scores in zip(model.budgets, by_budget, strict=True):
            if eps and (budgets is None or eps in budgets):
                attacked[line, eps] = scores[model.attackable]
    return attacked


def _attacks_by_line(model: ModelRecords) -> list[tuple[Line, str]]:
    pairs = zip(Line, detection_attacks(model), strict=False)
    return [(line, attack) for line, attack in pairs if attack]


def _signals(view: View) -> list[str]:
    """Return the signals of all scored models, with their own signals before the others."""
    models = _scored_models(view)
    names = dict.fromkeys(signal for model in models for signal in model.detectors.names)
    return sorted(names, key=lambda name: not any(name in m.entry.signals for m in models))


def _scored_models(view: View) -> list[ModelRecords]:
    scored = set(view.rows("detection", eps=None)["model"])
    return [m for m in view.models if m.entry.model in scored and any(detection_attacks(m))]


def _shown_histograms(view: View) -> list[tuple[ModelRecords, str]]:
    return [(model, signal) for model in _scored_models(view) for signal in shown_signals(model)]


def _attack_names(view: View) -> list[str]:
    """Return the attacks of the solid line and of the dashed line, with "" for an absent line."""
    by_line = zip(*map(detection_attacks, _scored_models(view)), strict=True)
    return [" / ".join(dict.fromkeys(filter(None, attacks))) for attacks in by_line]


def _attack_keys(view: View) -> list[LegendKey]:
    return [line_key(name, Line(i)) for i, name in enumerate(_attack_names(view)) if name]
