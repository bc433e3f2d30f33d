"""The training curves of a hardening, which are measured on validation images."""

import math
from collections.abc import Iterator

from matplotlib.ticker import PercentFormatter

from harness.records.hardening import Hardening
from harness.reports.document import Block, Chart, Figure, Line, Panel, Series
from harness.reports.figures.plotting import (
    GREY,
    LINE_STYLES,
    LegendKey,
    add_legend,
    export_figure,
    model_colours,
    panels,
)


def blocks(hardening: Hardening | None) -> Iterator[Block]:
    if hardening is None:
        return
    epochs = [round(validation.epoch, 3) for validation in hardening.validations]
    series, names = [*_series(hardening)], _line_names(hardening)
    panel = Panel(series, x=epochs, x_title="Epoch", rule=epochs[hardening.kept])
    yield Chart(_caption(hardening), "epochs", [panel], "Validation accuracy", names)
    yield _figure(hardening, epochs, series)


def _line_names(hardening: Hardening) -> list[str]:
    """Return what the solid, the dashed and any dotted line stand for, in the order of `Line`."""
    if hardening.plan.method == "certified":
        return ["verified by interval bounds", "clean"]
    return ["under the validation attack", "clean", "under training's attack"]


def _series(hardening: Hardening) -> Iterator[Series]:
    validations = hardening.validations
    columns = {
        Line.SOLID: [validation.current.robust for validation in validations],
        Line.DASHED: [validation.current.clean for validation in validations],
    }
    if hardening.plan.method != "certified":
        attacked = (validation.under_training_attack for validation in validations)
        columns[Line.DOTTED] = [math.nan if value is None else value for value in attacked]
    notes = [f"training at {v.budget_share:.0%} of the budget" for v in validations]
    for line, values in columns.items():
        yield Series(hardening.hardened, values, notes=notes, line=line)


def _caption(hardening: Hardening) -> str:
    kept = "the running average of the weights was" if hardening.is_averaged else "the weights were"
    budgets = "The solid line is at the full budget"
    if hardening.plan.method != "certified":
        budgets += ", and the dotted one at the budget that training had reached"
    return (
        f"Accuracy during hardening, on {hardening.plan.validation_images:,} validation images, "
        f"which the original may have been trained on. {budgets}. The vertical line marks where "
        f"{kept} kept. These figures steer the training, and are no verdict."
    )


def _figure(hardening: Hardening, epochs: list[float], series: list[Series]) -> Figure:
    canvas, (accuracy, loss) = panels(2, (3.4, 2.8))
    names = _line_names(hardening)
    colours = model_colours(names)
    keys: list[LegendKey] = []
    for one in series:
        name = names[one.line]
        style = {"color": colours[name], "linestyle": LINE_STYLES[one.line], "marker": "."}
        accuracy.plot(epochs, one.y, **style)  # type: ignore[arg-type]
        keys.append((name, style))
    accuracy.set(xlabel="Epoch", ylabel="Validation accuracy", ylim=(-0.02, 1.02))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    losses = [math.nan if v.loss is None else v.loss for v in hardening.validations]
    loss.plot(epochs, losses, color="black", marker=".")
    loss.set(xlabel="Epoch", ylabel="Training loss", xlim=accuracy.get_xlim(), ylim=(0, None))
    marks = {"kept": ([epochs[hardening.kept]], GREY)}
    if hardening.recoveries:
        marks["went back"] = ([recovery.epoch for recovery in hardening.recoveries], "#cc79a7")
    for name, (positions, colour) in marks.items():
        keys.append((name, {"color": colour, "linewidth": 0.8}))
        for position in positions:
            accuracy.axvline(position, color=colour, linewidth=0.8)
    add_legend(canvas, keys)
    return export_figure(canvas, "hardening-curves", _caption(hardening))
