"""Accuracy against the budget, as static figures and as live charts of the same series."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from harness.analysis.units import format_eps
from harness.core.traits import Kind
from harness.records.schema import WORST_CASE
from harness.reports.document import Chart, Figure, Line, Panel, Series
from harness.reports.figures.plotting import (
    add_legend,
    draw_curve,
    export_figure,
    line_key,
    model_keys,
    panels,
    shorten,
    wrap_name,
)
from harness.reports.view import View

_RADIUS_CHART_POINTS = 120
"""We chose this many points for a live curve. More make it smoother, and the page larger."""


def curves(view: View) -> Iterator[Figure]:
    """Yield a figure of the worst case, and one with a panel for each attack."""
    transfer = sorted(
        {name for model in view.models for name in model.attacks_of_kind(Kind.TRANSFER)}
    )
    direct = [name for name in view.attacks if name not in transfer]
    has_worst_case = any(model.has_worst_case for model in view.models)
    solid = direct[0] if direct and (len(direct) == 1 or not has_worst_case) else WORST_CASE
    yield _overview_figure(view, solid, transfer)
    if len(direct) > 1:
        canvas, grid = panels(len(view.attacks), (2.9, 2.3))
        for axes, attack in zip(grid, view.attacks, strict=True):
            _draw(view, axes, attack, Line.DASHED if attack in transfer else Line.SOLID)
            axes.set_title(wrap_name(attack) + view.cumulative_mark(attack).replace(" (", "\n("))
        add_legend(canvas, model_keys(view.names, view.colours))
        yield export_figure(canvas, view.file("attacks"), _each_attack_caption(view))


def overview_chart(view: View) -> Iterator[Chart]:
    series, lines = [*_accuracy_series(view, WORST_CASE)], ["worst case"]
    if transfer := next(
        (name for m in view.models for name in m.attacks_of_kind(Kind.TRANSFER)), None
    ):
        series += _accuracy_series(view, transfer, Line.DASHED)
        lines.append(transfer)
    if series:
        caption = (
            f"{view.robust_measure.capitalize()} on {view.images} against the budget. {view.rule} "
            "The vertical line is the chosen budget. Bands are 95% intervals, and appear while at "
            "most four models are shown."
        )
        yield Chart(
            caption, "budgets", [budget_panel(view, series)], view.measure.capitalize(), lines
        )


def each_attack_chart(view: View) -> Iterator[Chart]:
    if len(view.attacks) > 1 or not any(model.has_worst_case for model in view.models):
        grid = [
            budget_panel(view, [*_accuracy_series(view, name)], name + view.cumulative_mark(name))
            for name in view.attacks
        ]
        yield Chart(_each_attack_caption(view), "budgets", grid, view.measure.capitalize())


def radius_curves(view: View) -> Iterator[Figure | Chart]:
    """Yield the curve over all budgets that the minimum-norm attacks give."""
    if not view.radii:
        return
    measure = "Target not reached" if view.is_targeted else "Robust accuracy"
    caption = (
        f"{measure} on {view.name} at every budget, from the smallest adversarial perturbation "
        "found for each image."
    )
    canvas, (axes,) = panels(1, (5.6, 3.4))
    # All live curves share their budgets, so that the values on hover are exact for each model.
    found = np.unique([0, *(r for radii in view.radii.values() for r in radii if r < np.inf)])
    shared = found[np.unique(np.linspace(0, len(found) - 1, _RADIUS_CHART_POINTS).astype(int))]
    series = []
    for name, radii in view.radii.items():
        budgets = np.append(0, radii[np.isfinite(radii)])
        unbroken = 1 - np.arange(len(budgets)) / len(radii)
        axes.step(budgets, unbroken, where="post", color=view.colours[name])
        at_shared = 1 - radii.searchsorted(shared, "right") / len(radii)
        series.append(Series(name, at_shared.tolist(), shared.tolist()))
    label_axes(view, axes, measure)
    add_legend(canvas, [(name, {"color": view.colours[name]}) for name in view.radii])
    yield export_figure(canvas, view.file("radii"), caption)
    yield Chart(caption, "steps", [budget_panel(view, series)], measure)


def budget_panel(view: View, series: list[Series], title: str = "") -> Panel:
    units = ", ".join(filter(None, [view.units.label, view.units.name]))
    return Panel(series, title, x_title=f"Budget ε ({units})")


def label_axes(view: View, axes: Axes, measure: str = "") -> None:
    measure = measure or view.measure.capitalize()
    units = ", ".join(filter(None, [shorten(view.units.label), view.units.name]))
    axes.set(xlabel=f"ε ({units})", ylabel=measure, ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=True, axis="y", alpha=0.35)


def _accuracy_series(view: View, attack: str, line: Line = Line.SOLID) -> Iterator[Series]:
    """Yield each model's accuracy under this attack, starting from the clean accuracy at ε = 0."""
    for name in view.names:
        if attacked := view.lookup("robustness", model=name, attack=attack):
            rows = [view.clean(name) | {"eps": 0}, *(row for row in attacked if row["eps"])]
            y, x, low, high = ([row[k] for row in rows] for k in ("accuracy", "eps", "low", "high"))
            strongest = (row.get("strongest") for row in rows)
            notes = [f"strongest attack: {a}" if isinstance(a, str) else "" for a in strongest]
            yield Series(name, y, x, low, high, notes=notes, line=line)


def _overview_figure(view: View, solid: str, dashed: list[str]) -> Figure:
    canvas, (axes,) = panels(1, (5.6, 3.7))
    keys = model_keys(view.names, view.colours)
    for attack, line in ({solid: Line.SOLID} | dict.fromkeys(dashed, Line.DASHED)).items():
        _draw(view, axes, attack, line)
        keys.append(line_key(view.worst_case_label if attack == WORST_CASE else attack, line))
    if view.units.normalized:
        std = float(np.mean(view.units.std))
        to_pixels = (lambda eps: np.multiply(eps, std), lambda eps: np.divide(eps, std))
        note = " (mean over channels)" if len(set(view.units.std)) > 1 else ""
        axes.secondary_xaxis("top", to_pixels).set_xlabel(f"ε in pixel units{note}")
    add_legend(canvas, keys)
    under = f"in the {view.worst_case_label}" if solid == WORST_CASE else f"under {solid}"
    transfer = ", and under transfer from the surrogate (dashed)" if dashed else ""
    caption = f"{view.robust_measure.capitalize()} on {view.name} {under} (solid){transfer}."
    caption += " Bands are 95% intervals."
    return export_figure(canvas, view.file("accuracy"), caption)


def _each_attack_caption(view: View) -> str:
    return f"{view.measure.capitalize()} on {view.name} under each attack.{view.cumulative_note()}"


def _draw(view: View, axes: Axes, attack: str, line: Line) -> None:
    for series in _accuracy_series(view, attack, line):
        draw_curve(axes, series, view.colours)
    # A few well-spaced budgets get ticks of their own, so that 8/255 appears as a fraction.
    if len(view.budgets) <= 4 and view.budgets[0] > view.budgets[-1] / 6:
        axes.set_xticks([0, *view.budgets], ["0", *map(format_eps, view.budgets)])
    label_axes(view, axes)
