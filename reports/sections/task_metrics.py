"""The report on a task's own metrics, such as mAP and mIoU, overall and for each class."""

from collections.abc import Iterator

import pandas as pd

from harness.reports.document import ABSENT, Block, Chart, Panel, Series, Table
from harness.reports.render.formatting import is_absent, listing, percent, percent_interval, plural
from harness.reports.sections import classes
from harness.reports.sections.tables import accuracy_cell
from harness.reports.view import Row, View

# These limits are our choice. They keep the verdict and the tables short.
_MOST_MODELS_IN_WORDS = 2
_MOST_CLASSES = 15


def sentences(view: View, eps: float) -> Iterator[str]:
    """Say what the attacks did to each metric, for the verdict."""
    scoring = view.scoring
    if len(view.names) > _MOST_MODELS_IN_WORDS or not scoring.metric_names:
        return
    for name in view.names:
        clean, worst = view.clean(name), view.worst_case(name, eps)
        titles = {column: _in_a_sentence(title) for column, title in scoring.metric_names.items()}
        if not worst:
            figures = (f"{title} is {percent(clean[c])}" for c, title in titles.items())
            yield f"For {name}, the clean {listing(figures)}."
            continue
        moves = (
            f"{title} from {percent(clean[column])} to {percent(worst[column])}"
            for column, title in titles.items()
        )
        opening = "The attacks" if len(view.names) == 1 else f"For {name}, the attacks"
        yield f"{opening} take the {listing(moves)}."
        if scoring.change_sentence:
            yield scoring.change_sentence.format_map(worst)


def table(view: View) -> Iterator[Table]:
    """Yield the task's metrics for each model, when clean and at each budget."""
    scoring, rows = view.scoring, []
    for name in view.names:
        versions = {"clean": view.clean(name)}
        versions |= {view.units.short(eps): view.worst_case(name, eps) for eps in view.budgets}
        for budget, row in versions.items():
            if row:
                metrics = (_with_interval(row, column) for column in scoring.metric_names)
                counts = (_count(row.get(column)) for column in scoring.change_names)
                rows.append([name, budget, accuracy_cell(row), *metrics, *counts])
    measure = view.measure.capitalize()
    header = ["Model", "ε", measure, *scoring.metric_names.values(), *scoring.change_names.values()]
    caption = (
        f"The {'worst case' if view.attacks else 'clean figures'} on {view.images}, with "
        f"{plural(view.clean(view.names[0])['n'], scoring.unit)}. {scoring.method} "
        f"{scoring.change_note} Brackets give 95% intervals over the images."
    )
    yield Table(view.file("metrics"), " ".join(caption.split()), header, rows, 2, main=measure)


def by_class(view: View) -> Iterator[Block]:
    """Yield a figure, a chart and a table of the classes that lose the most."""
    records = view.rows("classes")
    if records.empty:
        return
    yield classes.figure(view, records[records["eps"] == view.eps] if view.attacks else records)
    shown = {eps: _weakest(records[records["eps"] == eps]) for eps in records["eps"].unique()}
    count = records["label"].nunique()
    which = f"The {_MOST_CLASSES} of {count:,} classes" if count > _MOST_CLASSES else "The classes"
    caption = f"{which} of {view.name}, with no attack."
    if view.attacks:
        caption = f"{which} of {view.name}, starting with those that the attacks harm most."
        series = [
            Series(
                name, [r["worst_case_accuracy"] for r in own], [r["class"] for r in own], eps=eps
            )
            for eps, rows in shown.items()
            for name in view.names
            if (own := [r for r in rows if r["model"] == name and view.worst_case(name, eps)])
        ]
        yield Chart(caption, "dots", [Panel(series)], view.measure.capitalize())

    titles = {"accuracy": view.measure.capitalize(), **view.scoring.class_metric_names}
    listed = [row for rows in shown.values() for row in rows]
    cells = [
        [row["model"], row["class"], f"{row['n']:,}", *(_before_and_after(row, c) for c in titles)]
        for row in listed
    ]
    caption += " Each cell has the clean figure, and then the worst case." * bool(view.attacks)
    yield Table(
        view.file("by-class"),
        f"{caption} tables/classes.csv has all classes.",
        ["Model", "Class", f"{view.scoring.unit.capitalize()}s", *titles.values()],
        cells,
        labels=2,
        row_budgets=[row["eps"] for row in listed] if view.attacks else None,
        main=titles["accuracy"],
    )


def _weakest(rows: pd.DataFrame) -> list[Row]:
    """Return every model's rows for the classes that keep the least, the largest first in a tie."""
    kept = rows.assign(kept=rows["worst_case_accuracy"] / rows["clean_accuracy"])
    means = kept.groupby("class")[["kept", "n"]].mean()
    order = means.sort_values(["kept", "n"], ascending=[True, False]).index[:_MOST_CLASSES]
    return [row for name in order for row in rows[rows["class"] == name].to_dict("records")]


def _before_and_after(row: Row, column: str) -> str:
    before, after = row[f"clean_{column}"], row[f"worst_case_{column}"]
    return percent(before) if is_absent(after) else f"{percent(before)} → {percent(after)}"


def _with_interval(row: Row, column: str) -> str:
    if is_absent(row.get(f"{column}_low")):
        return percent(row[column])
    return percent_interval(row, column, f"{column}_low", f"{column}_high")


def _count(value: float | None) -> str:
    return ABSENT if is_absent(value) else f"{value:,.0f}"


def _in_a_sentence(title: str) -> str:
    return f"the share of images with {title.lower()}" if " " in title else title
