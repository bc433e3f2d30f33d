"""Histograms of signals, and ROC curves."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.records.model_records import ModelRecords
from harness.records.schema import Array
from harness.reports.document import Figure
from harness.reports.plotting import GREY, Canvas, finish, legend, panels, shorten
from harness.reports.view import View, detection_pair, shown_signals

_BINS = 45
_ROC_POINTS = 400
_LINES = ("-", "--")


def histograms(view: View) -> Iterator[Figure]:
    shown = [(m, s) for m in _scored_models(view) for s in shown_signals(m)]
    if not shown:
        return
    canvas, grid = panels(len(shown), (3.0, 2.4))
    for axes, (model, signal) in zip(grid, shown, strict=True):
        draw_histogram(view, {view.eps: axes}, model, signal)
        axes.set_title(shorten(model.entry.model))
    histogram_legend(view, canvas)
    caption = (
        f"Signals on {view.name}, clean and attacked at ε = {view.units.long(view.eps)}. Images to "
        "the right of the dotted line are flagged."
    )
    yield finish(canvas, view.file("histograms"), caption, view.name)


def draw_histogram(view: View, grid: dict[float, Axes], model: ModelRecords, signal: str) -> None:
    """The signal at each budget, on that budget's axes, with the same bins in all."""
    attacks = [pair for pair in zip(detection_pair(model), _LINES, strict=True) if pair[0]]
    clean = model.detectors.scores(model.clean, signal)[model.aimed]
    scores = {
        (line, eps): model.detectors.scores(model.at(str(attack), eps), signal)[model.aimed]
        for attack, line in attacks
        for eps in grid
    }
    pool = np.concatenate([clean, *scores.values()])
    pool = pool[np.isfinite(pool)] if np.isfinite(pool).any() else np.zeros(1)
    # A signal whose clean values crowd against zero is unreadable on a linear axis.
    logarithmic = pool.min() >= 0 and 0 < 20 * np.median(clean) < pool.max()

    def scaled(values: Any) -> Any:
        return np.log10(np.maximum(values, 1e-12)) if logarithmic else values

    low, high = np.quantile(scaled(pool), [0.001, 0.999])
    edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)

    def shares(values: Array) -> Array:
        counts = np.histogram(scaled(values).clip(edges[0], edges[-1]), edges)[0]
        return np.asarray(counts / len(values))

    colour, name = view.colours[model.entry.model], shorten(signal)
    for eps, axes in grid.items():
        axes.stairs(shares(clean), edges, fill=True, color=GREY, alpha=0.35)
        for _, line in attacks:
            axes.stairs(
                shares(scores[line, eps]), edges, color=colour, linestyle=line, linewidth=1.3
            )
        if np.isfinite(threshold := model.detectors.thresholds.get(signal, np.inf)):
            axes.axvline(scaled(threshold), color="black", linestyle=":")
        axes.set(xlabel=f"log₁₀ {name}" if logarithmic else name, ylabel="Share of images")
        axes.xaxis.set_major_locator(MaxNLocator(4))


def histogram_legend(view: View, canvas: Canvas) -> None:
    clean = ("clean", {"color": GREY, "alpha": 0.35, "linewidth": 8})
    threshold = ("5% false alarms", {"color": "black", "linestyle": ":"})
    legend(canvas, [clean, *_attack_keys(view), threshold])


def roc_curves(view: View) -> Iterator[Figure]:
    models = _scored_models(view)
    signals = list(dict.fromkeys(signal for model in models for signal in model.detectors.names))
    signals.sort(key=lambda name: not any(name in model.entry.signals for model in models))
    if not signals:
        return
    canvas, grid = panels(len(signals), (2.8, 2.7))
    for model in models:
        for attack, line in zip(detection_pair(model), _LINES, strict=True):
            if attack is not None:
                for signal in model.detectors.names:
                    by_budget = model.detectors.scores_by_budget(model.records(attack), signal)
                    attacked = compress(by_budget, model.budgets)  # leaves out ε = 0
                    clean = model.detectors.scores(model.clean, signal)[model.aimed]
                    curve = _roc(clean, (scores[model.aimed] for scores in attacked))
                    grid[signals.index(signal)].plot(
                        *curve, line, color=view.colours[model.entry.model]
                    )
    for axes, signal in zip(grid, signals, strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.5)
        axes.set(title=shorten(signal), xlabel="False-alarm rate", ylabel="Detection rate")
    keys = [(m.entry.model, {"color": view.colours[m.entry.model]}) for m in models]
    legend(canvas, [*keys, *_attack_keys(view)])
    caption = f"ROC curves on {view.name}, pooled over all budgets above 0. The diagonal is chance."
    yield finish(canvas, view.file("roc"), caption, view.name)


def _roc(clean: Array, attacked: Iterable[Array]) -> tuple[Array, Array]:
    """The curve at a few hundred of the clean scores, pooled over sets of attacked ones."""
    spread = np.linspace(0, len(clean) - 1, _ROC_POINTS).astype(int)
    thresholds = np.unique([-np.inf, *np.sort(clean)[spread], np.inf])

    def share_above(scores: Array) -> Array:
        # Both sides of each threshold, so that tied scores draw a straight line.
        ranked = np.sort(scores)
        ends = [ranked.searchsorted(thresholds, side) for side in ("left", "right")]
        return np.asarray(1 - np.stack(ends, 1).ravel() / len(scores))

    return share_above(clean), np.mean([*map(share_above, attacked)], 0)


def _scored_models(view: View) -> list[ModelRecords]:
    scored = set(view.rows("detection", eps=None)["model"])
    return [m for m in view.models if m.entry.model in scored and any(detection_pair(m))]


def _attack_keys(view: View) -> list[tuple[str, dict[str, Any]]]:
    sides = zip(*map(detection_pair, _scored_models(view)), strict=True)
    names = [" / ".join(dict.fromkeys(filter(None, side))) for side in sides]
    return [
        (n, {"color": GREY, "linestyle": line}) for n, line in zip(names, _LINES, strict=True) if n
    ]
