"""The section on each class, and the table of which output stands for which class."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from harness.analysis.tables.per_image import class_rows
from harness.records.manifest import ModelEntry
from harness.reports.document import ABSENT, Block, Chart, Figure, Panel, Series, Table
from harness.reports.figures.plotting import (
    HOLLOW,
    add_legend,
    dot_offset,
    dot_plot,
    export_figure,
    model_keys,
    model_style,
    shorten,
)
from harness.reports.render.formatting import percent
from harness.reports.view import Row, View

# These limits are our choice, so that a model with a thousand classes still gets a short report.
_MOST_CLASSES_IN_FIGURE = 25
_MOST_CLASSES_ON_PAGE = 12
_MOST_CLASSES_PER_THREAT = 3
_MOST_MAPPED_CLASSES = 50
_HEADER = ["Class", "Mistaken for", "Images", "Clean accuracy"]
_ON_MISTAKES = (
    "“Mistaken for” is the commonest prediction for the class's broken images, with their number "
    "in brackets."
)


def blocks(view: View) -> Iterator[Block]:
    yield figure(view, view.rows("classes"))
    which = _which_classes(view, _MOST_CLASSES_ON_PAGE)
    budgets = view.budgets if view.attacks else [view.eps]
    by_budget = {eps: _weakest_rows(view, eps) for eps in budgets}
    series = []
    for eps, all_rows in by_budget.items():
        for name in view.names:
            rows = [row for row in all_rows if row["model"] == name]
            accuracies, classes = [*map(_accuracy, rows)], [row["class"] for row in rows]
            notes = [f"clean accuracy: {percent(row['clean_accuracy'])}" for row in rows]
            shown_at = eps if view.attacks else None
            series.append(Series(name, accuracies, classes, notes=notes, eps=shown_at))
    measure = "robust accuracy at the chosen budget" if view.attacks else "clean accuracy"
    yield Chart(f"{which}: {measure}.", "dots", [Panel(series)], "Accuracy")
    if view.attacks:
        yield _table(view, [row for rows in by_budget.values() for row in rows], which)


def under_all_threats(view: View) -> Iterator[Table]:
    """Yield each model's weakest classes under each threat, including those with no attacker."""
    rows: list[list[str]] = []
    for part in view.parts:
        setting = f"{part.units.label}, {part.units.short(part.eps)}"
        for model in (model for model in part.models if model.has_worst_case):
            records = class_rows(model, part.first_breaks[model.entry.model], part.eps)
            weakest = sorted(records, key=_accuracy)[:_MOST_CLASSES_PER_THREAT]
            rows += ([row["model"], setting, *_cells(row)] for row in weakest)
    if rows:
        caption = (
            f"The weakest classes of {view.name} under each threat. {_ON_MISTAKES} "
            "tables/classes.csv has all classes."
        )
        header = ["Model", "Threat and ε", *_HEADER, "Accuracy"]
        yield Table(view.file("weakest-classes"), caption, header, rows, 4, main=header[-1])


def mapping(view: View) -> Iterator[Table]:
    entries = [model.entry for model in view.models]
    classes = list(enumerate(view.dataset.class_names))
    if len(classes) > _MOST_MAPPED_CLASSES:  # Numbered folders leave many classes without images.
        present = set(view.rows("classes", model=view.names[0])["label"])
        classes = [(i, name) for i, name in classes if entries[0].class_outputs[i] in present]
    rows = [
        [name, *(_output_cell(entry, entry.class_outputs[i], name) for entry in entries)]
        for i, name in classes[:_MOST_MAPPED_CLASSES]
    ]
    caption = f"Class mapping: each model's output for each class of {view.name}."
    if len(classes) > len(rows):
        caption += f" These are the first {len(rows)}; run.json has all."
    yield Table(view.file("mapping"), caption, ["Class", *view.names], rows, 1 + len(entries))


def _output_cell(entry: ModelEntry, output: int, class_name: str) -> str:
    """Give the output's number, and the model's name for it if that says anything new."""
    if output < 0:
        return ABSENT
    names = entry.class_names
    has_own_name = output < len(names) and names[output] not in (class_name, str(output))
    return f"{output}: {names[output]}" if has_own_name else str(output)


def _which_classes(view: View, most: int) -> str:
    count = view.rows("classes", model=view.names[0])["label"].nunique()
    which = f"The {most} weakest of {count:,} classes" if count > most else "Each class"
    return f"{which} of {view.name}"


def figure(view: View, records: pd.DataFrame) -> Figure:
    """Draw each class's accuracy, given its rows at the headline budget."""
    table = records.astype({"worst_case_accuracy": float})
    is_attacked = table["worst_case_accuracy"].notna().any()
    column = "worst_case_accuracy" if is_attacked else "clean_accuracy"
    means = table.groupby("class", sort=False)[column].mean()
    if len(means) > _MOST_CLASSES_IN_FIGURE:
        means = means.nsmallest(_MOST_CLASSES_IN_FIGURE)
    classes, count = list(means.index), len(view.names)
    row_height = min(0.14 + 0.07 * count, 0.6)
    canvas, axes = dot_plot([*map(shorten, classes)], row_height, view.measure.capitalize())
    axes.set_ylabel("Class")
    for i, name in enumerate(view.names):
        rows = table[(table["model"] == name) & table["class"].isin(classes)]
        heights = rows["class"].map(classes.index) + dot_offset(i, count)
        clean, robust = rows["clean_accuracy"], rows["worst_case_accuracy"]
        style = model_style(name, view.colours)
        axes.hlines(heights, robust, clean, style["color"], alpha=0.3)
        axes.plot(clean, heights, linestyle="", **style, **HOLLOW)
        axes.plot(robust, heights, linestyle="", **style)
    add_legend(canvas, model_keys(view.names, view.colours))
    caption = f"{_which_classes(view, _MOST_CLASSES_IN_FIGURE)}: clean {view.measure} (hollow)"
    if is_attacked:
        caption += f" and {view.robust_measure} at ε = {view.units.long(view.eps)} (filled)"
    return export_figure(
        canvas, view.file("classes"), f"{caption}. tables/classes.csv has the counts."
    )


def _table(view: View, records: list[Row], which: str) -> Table:
    rows = [[row["model"], *_cells(row)] for row in records]
    header, budgets = ["Model", *_HEADER, "Robust accuracy"], [row["eps"] for row in records]
    caption, name = f"{which}. {_ON_MISTAKES}", view.file("by-class")
    return Table(name, caption, header, rows, 3, row_budgets=budgets, main=header[-1])


def _cells(row: Row) -> list[str]:
    return [
        row["class"],
        f"{row['turns_into']} ({row['turned']:,})" if row["turned"] else ABSENT,
        f"{row['n']:,}",
        percent(row["clean_accuracy"]),
        percent(row["worst_case_accuracy"]),
    ]


def _accuracy(row: Row) -> float:
    worst = row["worst_case_accuracy"]
    return float(row["clean_accuracy"] if worst is None else worst)


def _weakest_rows(view: View, eps: float) -> list[Row]:
    """Return every model's rows for the classes that do worst on average."""
    models = [model for model in view.models if model.has_worst_case or not view.attacks]
    rows = [row for m in models for row in class_rows(m, view.first_breaks[m.entry.model], eps)]
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        totals[row["class"]] += _accuracy(row)
    weakest = sorted(totals, key=lambda name: totals[name])[:_MOST_CLASSES_ON_PAGE]
    return [row for row in rows if row["class"] in weakest]
