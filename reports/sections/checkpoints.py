"""The curve of a series of checkpoints, and the paragraph that names the best one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pandas as pd
from matplotlib.ticker import PercentFormatter

from harness.records.manifest import checkpoint_label
from harness.records.schema import UNION
from harness.reports.document import Block, Chart, Figure, Line, Panel, Series, Text, slug
from harness.reports.figures.plotting import (
    GREY,
    LINE_STYLES,
    LegendKey,
    add_legend,
    export_figure,
    model_colours,
    panels,
    shorten,
)
from harness.reports.render.formatting import listing, percent, plural
from harness.reports.sections.all_threats import joint_ranking
from harness.reports.sections.tables import goal_cell
from harness.reports.view import Row, View, has_target, ranked

_MOST_TICKS = 16
"""We chose this many names under the axis. More would overlap."""
_BIAS = (
    "It was picked on the same test images that measure it, so its figure is biased in its favour. "
    "For a figure to quote, pick on validation images, and evaluate that one checkpoint on test "
    "images."
)


@dataclass
class _Curve:
    """One series at one budget, or with None at the setting that a joint view ranks by."""

    view: View
    model: str
    eps: float | None

    def __post_init__(self) -> None:
        view = self.view
        self.names = [*view.results.manifest.series[self.model]]
        ranking = joint_ranking(view) if self.eps is None else view.ranking(self.eps)
        self.threat = ranking[0]["threat"]
        self.budget: float | None = None if pd.isna(ranking[0]["eps"]) else ranking[0]["eps"]
        self.worst = {name: view.worst_case(name, self.budget, self.threat) for name in self.names}
        self.is_targeted = any(map(has_target, self.worst.values()))
        self.measure = "targeted success rate" if self.is_targeted else "robust accuracy"
        rows = [row for row in ranked(ranking) if row["model"] in self.names]
        self.ranked = sorted(rows, key=self._merit, reverse=True)
        """The checkpoints that have a rank, with the best first."""
        has_best = len(self.names) > 1 and self.ranked and self.ranked[0]["standing"]
        self.best: str | None = self.ranked[0]["model"] if has_best else None

    def _merit(self, row: Row) -> tuple[float, float]:
        return row["standing"], self.view.clean(row["model"])["accuracy"]

    @property
    def setting(self) -> str:
        if self.budget is None:
            return "under all threats" if self.threat == UNION else f"under the {self.threat}"
        units = next(p.units for p in self.view.parts if p.dataset.threat == self.threat)
        return f"under {units.label} at ε = {units.short(self.budget)}"

    @property
    def lines(self) -> list[str]:
        return [self.measure if any(self.worst.values()) else "", "clean accuracy"]

    @property
    def caption(self) -> str:
        attacked = f", and {self.measure} {self.setting} (solid)," if self.lines[0] else ""
        best = " The vertical line marks the best." if self.best else ""
        return (
            f"Clean accuracy (dashed){attacked} of each checkpoint of {self.model} on the same "
            f"{self.view.dataset.evaluated:,} images of {self.view.dataset.name}. Bands are 95% "
            f"intervals.{best}"
        )

    def label(self, name: str) -> str:
        return checkpoint_label(self.model, name)

    def series(self) -> Iterator[Series]:
        """Yield the lines. A checkpoint without a result leaves a gap."""
        accuracy = ("accuracy", "low", "high")
        goal = ("reached_rate", "reached_low", "reached_high") if self.is_targeted else accuracy
        for line, columns, rows in (
            (Line.SOLID, goal, [*self.worst.values()]),
            (Line.DASHED, accuracy, [*map(self.view.clean, self.names)]),
        ):
            if any(rows):
                y, low, high = ([row.get(column, math.nan) for row in rows] for column in columns)
                yield Series(self.model, y, None, low, high, line=line)


def best(view: View, eps: float | None) -> Iterator[Text]:
    """Yield a paragraph on the best checkpoint of each series."""
    for curve in _curves(view, eps):
        if curve.best:
            yield Text(" ".join(_sentences(curve, curve.best)), lead="The best checkpoint.")


def best_names(view: View, eps: float | None) -> list[str]:
    return [curve.best for curve in _curves(view, eps) if curve.best]


def blocks(view: View) -> Iterator[Block]:
    """Yield a live chart for each budget, and a figure at the headline budget."""
    budgets: list[float | None] = [None] if view.is_joint else [*view.budgets]
    for eps in budgets:
        for curve in _curves(view, eps):
            yield replace(_chart(curve), budgets=None if eps is None else [eps])
            if eps in (None, view.eps):
                yield _figure(curve)
    for curve in _curves(view, budgets[0]):
        entries = (model.entry for model in view.models if model.entry.model in curve.names)
        if len({entry.preprocessing for entry in entries}) > 1:
            warning = "They declare different ones. To give them the same, state it in the options."
            yield Text(
                warning, "notice", f"The checkpoints of {curve.model} differ in their input."
            )


def _curves(view: View, eps: float | None) -> Iterator[_Curve]:
    for model, names in view.results.manifest.series.items():
        if any(name in view.names for name in names):
            yield _Curve(view, model, eps)


def _sentences(curve: _Curve, best: str) -> Iterator[str]:
    among = plural(len(curve.ranked), "checkpoint")
    if len(curve.ranked) < len(curve.names):
        among = f"{len(curve.ranked)} ranked of the {len(curve.names)} checkpoints"
    yield (
        f"Among the {among} of {curve.model}, {curve.label(best)} is the best {curve.setting}, "
        f"with a {curve.measure} of {goal_cell(curve.worst[best])} and a clean accuracy of "
        f"{percent(curve.view.clean(best)['accuracy'])}."
    )
    first, *others = curve.ranked
    if tied := [curve.label(row["model"]) for row in others if row["rank"] == first["rank"]]:
        yield f"It shares its rank with {listing(tied, 4)}."
    last = curve.names[-1]
    if last != best and curve.worst[last]:
        yield f"The last one, {curve.label(last)}, has {goal_cell(curve.worst[last])}."
    yield _BIAS


def _chart(curve: _Curve) -> Chart:
    labels, rule = [*map(curve.label, curve.names)], curve.best and curve.label(curve.best)
    panel = Panel([*curve.series()], x=labels, x_title="Checkpoint", rule=rule)
    return Chart(curve.caption, "checkpoints", [panel], "Share of images", curve.lines)


def _figure(curve: _Curve) -> Figure:
    canvas, (axes,) = panels(1, (5.6, 3.7))
    positions, colours = range(len(curve.names)), model_colours(curve.lines)
    keys: list[LegendKey] = []
    for series in curve.series():
        label = curve.lines[series.line]
        style = {"color": colours[label], "linestyle": LINE_STYLES[series.line], "marker": "o"}
        axes.plot(positions, series.y, markersize=3.5, **style)  # type: ignore[arg-type]
        # A checkpoint with no neighbour has no band, so each also gets a bar.
        low, high = series.low or (), series.high or ()
        axes.vlines(positions, low, high, colours[label], alpha=0.3, linewidth=0.8)
        axes.fill_between(positions, low, high, color=colours[label], alpha=0.15, linewidth=0)
        keys.insert(0, (label, style | {"markersize": 3.5}))
    if curve.best:
        style = {"color": GREY, "linestyle": ":"}
        axes.axvline(curve.names.index(curve.best), **style)  # type: ignore[arg-type]
        keys.append((f"best: {curve.label(curve.best)}", style))
    ticks = positions[:: -math.ceil(len(positions) / _MOST_TICKS)]
    labels = [shorten(curve.label(curve.names[position])) for position in ticks]
    axes.set_xticks(ticks, labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set(xlabel=f"Checkpoint of {shorten(curve.model, 40)}", ylim=(-0.02, 1.02))
    axes.set_ylabel("Share of images" if curve.is_targeted else "Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=True, axis="y", alpha=0.35)
    add_legend(canvas, keys)
    return export_figure(canvas, curve.view.file(f"checkpoints-{slug(curve.model)}"), curve.caption)
