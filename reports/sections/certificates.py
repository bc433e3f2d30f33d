"""The section on certificates: which images are verified, which broken, and which unknown."""

from collections.abc import Iterator

from harness.records.model_records import ModelRecords
from harness.reports.document import Block, Chart, Figure, Line, Series, Table, Text
from harness.reports.figures.accuracy_figures import budget_panel, label_axes
from harness.reports.figures.plotting import (
    add_legend,
    draw_curve,
    export_figure,
    line_key,
    model_keys,
    panels,
)
from harness.reports.render.formatting import listing, percent
from harness.reports.sections.tables import accuracy_cell
from harness.reports.view import Row, View

_LINES = {Line.SOLID: "under attack", Line.DOTTED: "certified"}


def is_settled(view: View, eps: float) -> bool:
    """Return whether every image is verified or broken for every model, with certainty."""
    if any(model.entry.smoothing for model in view.models):
        return False
    rows = (view.certified(name, eps) for name in view.names)
    return all(row and not row["open"] for row in rows)


def sentences(view: View, eps: float, opening: str = "The") -> Iterator[str]:
    """Yield the verdict's sentences on the bounds of the true robust accuracy."""
    models = _certified_models(view)
    bounds = [_describe_bounds(view, model, eps) for model in models]
    if len(view.models) > 1:
        bounds = [f"{text} for {m.entry.model}" for text, m in zip(bounds, models, strict=True)]
    if bounds:
        has_seeds = any(view.seed_count(name) > 1 for name in view.names)
        mean = ", as a mean over seeds," if has_seeds else ""
        yield f"{opening} true robust accuracy on these images{mean} is {listing(bounds, 4)}."
    if alphas := [model.entry.smoothing.alpha for model in models if model.entry.smoothing]:
        yield f"Each certificate from smoothing has a confidence of {100 * (1 - max(alphas)):g}%."


def blocks(view: View) -> Iterator[Block]:
    if view.rows("certified").empty:
        return
    yield Text(
        "An attack can only show that an image is broken. A certificate proves that nothing within "
        "the budget can break it, and the image is then verified. Any other image is unknown."
    )
    yield from _figures(view)
    yield _table(view)
    if any(row["open"] for row in view.lookup("certified", method="solver")):
        yield Text(
            "More time may settle the unknown images. Repeat the command with a larger N in "
            "--certify solver:seconds=N, and the solver goes on where it stopped."
        )
    for model in _certified_models(view):
        if noise := model.entry.smoothing:
            row = view.certified(model.entry.model, view.eps)
            yield Text(
                f"{model.entry.model} is a classifier of its own, and its certificates do not hold "
                f"for {noise.of}. It predicts the class that {noise.of} most often predicts under "
                f"Gaussian noise of {noise.sigma:g} pixel units. A certificate rests on "
                f"{noise.draws:,} draws, and is wrong with a probability of at most "
                f"{100 * noise.alpha:g}%. It abstained on {row['abstained']:,.0f} of {row['n']:,} "
                "images, where no class had a clear majority."
            )


def _certified_models(view: View) -> list[ModelRecords]:
    return [model for model in view.models if model.entry.certificates]


def _upper_bound(row: Row) -> float:
    return float(1 - row["broken"] / row["n"])


def _describe_bounds(view: View, model: ModelRecords, eps: float) -> str:
    row = view.certified(model.entry.model, eps)
    lower, upper = row["accuracy"], _upper_bound(row)
    if not row["open"]:
        qualifier = "about" if model.entry.smoothing else "exactly"
        return f"{qualifier} {percent(lower, 2 if row['n'] > 1000 else 1)}"
    digits = next((n for n in (1, 2, 3) if percent(lower, n) != percent(upper, n)), 4)
    return f"between {percent(lower, digits)} and {percent(upper, digits)}"


def _figures(view: View) -> Iterator[Figure | Chart]:
    names, series = [model.entry.model for model in _certified_models(view)], []
    for name in names:
        budgets = [eps for eps in view.budgets if eps]
        rows, clean = [view.certified(name, eps) for eps in budgets], view.clean(name)["accuracy"]
        lower = [clean, *(row["accuracy"] for row in rows)]
        upper = [clean, *map(_upper_bound, rows)]
        series.append(Series(name, upper, [0, *budgets], low=lower, high=upper))
        series.append(Series(name, lower, [0, *budgets], line=Line.DOTTED))
    caption = (
        f"Certified accuracy on {view.name} (dotted), and accuracy under attack (solid). At each "
        "budget of the run, the true robust accuracy on these images lies between them."
    )
    canvas, (axes,) = panels(1, (5.6, 3.7))
    for curve in series:
        draw_curve(axes, curve, view.colours)
    label_axes(view, axes)
    lines = [line_key(label, line) for line, label in _LINES.items()]
    add_legend(canvas, model_keys(names, view.colours) + lines)
    yield export_figure(canvas, view.file("certificates"), caption)
    labels = [_LINES.get(line, "") for line in Line]
    yield Chart(caption, "budgets", [budget_panel(view, series)], "Accuracy", labels)


def _table(view: View) -> Table:
    records = [row for row in view.lookup("certified") if row["eps"] in view.budgets]
    rows = [
        [
            row["model"],
            row["method"],
            view.units.short(row["eps"]),
            *(f"{row[key]:,.0f}" for key in ("certified", "open", "broken")),
            accuracy_cell(row),
            percent(_upper_bound(row)),
        ]
        for row in records
    ]
    caption = (
        f"Certificates on {view.images}, with the bounds that they give on the robust accuracy. "
        "Each method's row includes what the earlier methods verified. Misclassified clean images "
        "count as broken. Brackets give 95% intervals."
    )
    header = ["Model", "Method", "ε", "Verified", "Unknown", "Broken", "At least", "At most"]
    budgets = [row["eps"] for row in records]
    return Table(view.file("certificates"), caption, header, rows, 3, row_budgets=budgets)
