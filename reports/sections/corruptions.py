"""The section on threats that have no attacker, such as the common corruptions."""

from collections.abc import Iterator

from matplotlib.ticker import PercentFormatter

from harness.analysis.units import format_eps
from harness.core.errors import short_list
from harness.records.schema import WORST_CASE
from harness.reports.document import Block, Chart, Figure, Panel, Series, Table, Text
from harness.reports.figures.plotting import (
    add_legend,
    draw_curve,
    export_figure,
    model_keys,
    panels,
    shorten,
)
from harness.reports.render.formatting import decimal, percent
from harness.reports.sections.tables import signal_cell
from harness.reports.view import View

_Accuracies = dict[str, dict[str, dict[float, float]]]
"""The accuracy by threat, then by model, then by severity."""


def blocks(view: View) -> Iterator[Block]:
    threats = {n: t for n, t in view.results.manifest.threats.items() if not t.adversarial}
    groups = [*dict.fromkeys(threat.group for threat in threats.values() if threat.group)]
    rows = view.rows("robustness", attack=WORST_CASE).dropna(subset="eps")
    accuracies: _Accuracies = {}
    for name in [*threats, *groups]:
        for row in rows[rows["threat"] == name].to_dict("records"):
            by_model = accuracies.setdefault(f"{name} (mean)" if name in groups else name, {})
            by_model.setdefault(row["model"], {})[row["eps"]] = row["accuracy"]
    if not accuracies:
        return
    for effect in dict.fromkeys(threat.description.rstrip(".") for threat in threats.values()):
        names = [n for n, threat in threats.items() if threat.description.rstrip(".") == effect]
        if len(names) > 1:
            names = [*dict.fromkeys(threats[n].group or n for n in names)]
        yield Text(
            f"No attacker chooses {short_list(names)}, so these figures stay out of the union. "
            f"Each may {effect}."
        )
    yield from _figures(view, accuracies)
    yield _table(view, accuracies)
    yield from _auc_table(view, [*threats])


def _table(view: View, accuracies: _Accuracies) -> Table:
    budgets = sorted({eps for curves in accuracies.values() for c in curves.values() for eps in c})
    rows = []
    for model in view.results.manifest.models:
        for name, curves in accuracies.items():
            if curve := curves.get(model):
                values = [*map(curve.get, budgets), sum(curve.values()) / len(curve)]
                rows.append([model, name, *map(percent, values)])
    images = f"{view.dataset.evaluated:,} corrupted images of {view.name}"
    caption = f"{view.measure.capitalize()} on {images}."
    header = ["Model", "Corruption", *(f"ε = {format_eps(eps)}" for eps in budgets), "Mean"]
    return Table(view.file("corruptions"), caption, header, rows, labels=2, main="Mean")


def _figures(view: View, accuracies: _Accuracies) -> Iterator[Figure | Chart]:
    size = (1.9, 1.65) if len(accuracies) > 4 else (2.6, 2.3)
    canvas, grid = panels(len(accuracies), size, columns=4, sharey=True)
    chart_panels = []
    for axes, (name, by_model) in zip(grid, accuracies.items(), strict=True):
        series = []
        for model, curve in by_model.items():
            clean = view.clean(model)["accuracy"]
            series.append(Series(model, [clean, *curve.values()], [0, *curve]))
            draw_curve(axes, series[-1], view.colours)
            axes.set_xticks([0, *curve], ["0", *map(format_eps, curve)])
        axes.set(title=shorten(name), ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(visible=True, axis="y", alpha=0.35)
        chart_panels.append(Panel(series, name, x_title="Severity (0 is clean)"))
    canvas.supxlabel("Severity ε (0 is clean)", fontsize="medium")
    measure = view.measure.capitalize()
    canvas.supylabel(measure, fontsize="medium")
    add_legend(canvas, model_keys(view.names, view.colours))
    caption = f"{measure} on corrupted images of {view.name}."
    yield export_figure(canvas, view.file("corruptions"), caption)
    yield Chart(caption, "budgets", chart_panels, measure)


def _auc_table(view: View, threats: list[str]) -> Iterator[Table]:
    pooled = view.rows("detection", eps=None)
    pooled = pooled[pooled["threat"].isin(threats)]
    if pooled.empty:
        return
    signals = [*pooled["signal"].unique()]
    rows = []
    for (model, threat), pair_rows in pooled.groupby(["model", "threat"], sort=False):
        areas = dict(zip(pair_rows["signal"], pair_rows["auc"], strict=True))
        rows.append([str(model), str(threat), *(decimal(areas.get(name)) for name in signals)])
    caption = (
        f"AUC of each signal on {view.name}, clean against corrupted, pooled over the severities. "
        "0.5 is chance. tables/detection.csv has the intervals."
    )
    header = ["Model", "Corruption", *map(signal_cell, signals)]
    yield Table(view.file("corruptions-auc"), caption, header, rows, labels=2)
