"""The two sides of a verdict: what is proved, what is broken, and the gap between."""

from collections.abc import Iterator
from typing import Any

from harness.analysis.results import select
from harness.reports.accuracy_figures import label_axes, model_keys
from harness.reports.document import Block, Figure, Table, Text
from harness.reports.formatting import percent
from harness.reports.plotting import GREY, finish, legend, marker_of, panels
from harness.reports.tables import accuracy_cell
from harness.reports.view import View


def sentences(view: View, eps: float) -> Iterator[str]:
    for model in view.models:
        name, noise = model.entry.model, model.entry.smoothing
        for row in select(_last_rows(view, name), eps=eps).to_dict("records"):
            least, most = row["accuracy"], 1 - row["broken"] / row["n"]
            digits = next((n for n in (1, 2, 3) if percent(least, n) != percent(most, n)), 1)
            span = f"between {percent(least, digits)} and {percent(most, digits)}"
            if least == most or not row["open"]:
                span = ("about " if noise else "exactly ") + percent(least, 1 + (row["n"] > 1000))
            odds = (
                f", at a confidence of {100 * (1 - noise.alpha):g}% for each proof" if noise else ""
            )
            yield f"The true robust accuracy of {name} on these images is {span}{odds}."


def blocks(view: View) -> Iterator[Block]:
    if view.rows("certified").empty:
        return
    yield _band(view)
    yield _table(view)
    for model in view.models:
        if (noise := model.entry.smoothing) and model.entry.certificates:
            row = _last_rows(view, model.entry.model).iloc[0]
            yield Text(
                f"{model.entry.model} is a classifier of its own, and what is proved of it does "
                f"not hold for {noise.of}. It answers as {noise.of} most often does under Gaussian "
                f"noise of {noise.sigma:g} pixel units. A certificate rests on {noise.draws:,} "
                f"draws, and is wrong with a chance of at most {100 * noise.alpha:g}%. It "
                f"abstained on {row['abstained']:,.0f} of {row['n']:,} images, where no class had "
                "a clear majority.",
                dataset=view.name,
            )


def _last_rows(view: View, model: str) -> Any:
    """Those of its last method, which count what the earlier ones proved."""
    return view.rows("certified", model=model).drop_duplicates("eps", keep="last")


def _table(view: View) -> Table:
    records = view.rows("certified").to_dict("records")
    records = [row for row in records if row["eps"] in view.budgets]
    rows = [
        [
            row["model"],
            row["method"],
            view.units.short(row["eps"]),
            *(f"{row[key]:,}" for key in ("certified", "open", "broken")),
            accuracy_cell(row),
            percent(1 - row["broken"] / row["n"]),
        ]
        for row in records
    ]
    caption = (
        f"Certificates on {view.dataset.evaluated:,} images of {view.name}. A method's row counts "
        "what the ones before it proved. Broken images include those that are wrong unattacked. "
        "Brackets hold 95% intervals."
    )
    header = ["Model", "Method", "ε", "Proved", "Open", "Broken", "At least", "At most"]
    budgets = [row["eps"] for row in records]
    return Table(view.file("certificates"), caption, header, rows, 3, view.name, budgets, view.eps)


def _band(view: View) -> Figure:
    canvas, (axes,) = panels(1, (5.6, 3.7))
    names = view.rows("certified")["model"].unique().tolist()
    for name in names:
        rows, clean = _last_rows(view, name), view.row("clean", model=name)["accuracy"]
        eps, least, most = [*rows["eps"]], [*rows["accuracy"]], [*(1 - rows["broken"] / rows["n"])]
        if eps[0]:
            eps, least, most = [0, *eps], [clean, *least], [clean, *most]
        style: dict[str, Any] = {"color": view.colours[name], "markersize": 4}
        style |= {"marker": marker_of(name, view.colours), "markevery": max(1, len(eps) // 10)}
        axes.fill_between(eps, least, most, color=style["color"], alpha=0.2, linewidth=0)
        axes.plot(eps, most, "-", **style)
        axes.plot(eps, least, ":", markerfacecolor="white", markeredgewidth=0.9, **style)
    label_axes(view, axes)
    lines = {"left by attacks": "-", "proved": ":"}
    keys = [key for key in model_keys(view) if key[0] in names]
    legend(
        canvas, keys + [(text, {"color": GREY, "linestyle": line}) for text, line in lines.items()]
    )
    caption = (
        f"Proved accuracy on {view.name} (dotted), and that which the attacks leave (solid). At "
        "each budget of the run, the true accuracy on these images lies in the band."
    )
    return finish(canvas, view.file("certificates"), caption, view.name)
