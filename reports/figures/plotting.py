"""The style and the drawing helpers that all static figures share."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from harness.reports.document import Figure, Line, Series

Canvas = matplotlib.figure.Figure
LegendKey = tuple[str, dict[str, Any]]
"""A label, and the arguments of the `Line2D` beside it."""
GREY = "#6b7480"
HOLLOW: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 0.9}
LINE_STYLES = {Line.SOLID: "-", Line.DASHED: "--", Line.DOTTED: ":"}
# These colours come from Okabe and Ito's palette and Paul Tol's muted one, which are both safe for
# colour-blind readers. `templates/report.css` repeats them.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#000000"),
)
_MARKERS = "os^DvP"
_PNG_DPI = 130
"""We chose this resolution for PNG figures. A higher one is sharper, and slower to draw."""
_STYLE: dict[str, Any] = {
    **dict.fromkeys(["figure.facecolor", "axes.facecolor", "patch.edgecolor"], "white"),
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], ".15"),
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 10.08),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 9.24),
    "legend.title_fontsize": 10.08,
    "axes.axisbelow": True,
    "axes.grid": False,
    "axes.linewidth": 1.0,
    "axes.spines.left": True,
    "axes.spines.bottom": True,
    "grid.color": ".8",
    "grid.linestyle": "-",
    "grid.linewidth": 0.8,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.8,
    "lines.solid_capstyle": "round",
    "patch.force_edgecolor": True,
    "patch.linewidth": 0.8,
    "xtick.bottom": True,
    "xtick.top": False,
    "ytick.left": True,
    "ytick.right": False,
    **{
        f"{axis}tick.{name}": value
        for axis in "xy"
        for name, value in [
            *(("color", ".15"), ("direction", "out")),
            *(("major.size", 4.8), ("major.width", 1.0), ("minor.size", 3.2), ("minor.width", 0.8)),
        ]
    },
}
"""This is seaborn's style "ticks" in its context "paper". Importing it would load SciPy too."""


def model_colours(models: Sequence[str]) -> dict[str, str]:
    return dict(zip(models, cycle(_COLOURS)))


def model_style(model: str, colours: dict[str, str]) -> dict[str, Any]:
    """Return a model's colour and marker. Two models of one colour get different markers."""
    i = list(colours).index(model)
    return {"color": colours[model], "marker": _MARKERS[(i + i // len(_COLOURS)) % len(_MARKERS)]}


def model_keys(models: Sequence[str], colours: dict[str, str]) -> list[LegendKey]:
    return [(model, model_style(model, colours)) for model in models]


def line_key(label: str, line: Line) -> LegendKey:
    return label, {"color": GREY, "linestyle": LINE_STYLES[line]}


@contextmanager
def figure_style() -> Iterator[None]:
    settings: Any = {
        **_STYLE,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.autolayout": False,
        "figure.constrained_layout.use": False,
        "font.family": "DejaVu Sans",
        "legend.frameon": False,
        "pdf.fonttype": 42,  # Many journals refuse Type 3 fonts.
        "text.parse_math": False,  # A name such as $x$ must stay text.
        "text.usetex": False,
    }
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(
    count: int, size: tuple[float, float] = (3.3, 2.6), columns: int = 3, **shared: Any
) -> tuple[Canvas, list[Axes]]:
    """Return a canvas with a grid of `count` axes, each of this size in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    canvas = Canvas((size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(canvas.subplots(rows, columns, squeeze=False, **shared).flat)
    for i in range(count, len(axes)):
        axes[i].remove()
        axes[i - columns].tick_params(labelbottom=True)
    return canvas, axes[:count]


def draw_curve(axes: Axes, series: Series, colours: dict[str, str]) -> None:
    """Draw a series as a line with markers, and with its band if it has one."""
    style = model_style(series.model, colours) | (HOLLOW if series.line is Line.DOTTED else {})
    x, spacing = np.asarray(series.x), max(1, len(series.y) // 10)
    axes.plot(x, series.y, LINE_STYLES[series.line], markersize=4, markevery=spacing, **style)
    if series.low and series.high:
        axes.fill_between(x, series.low, series.high, color=style["color"], alpha=0.15, linewidth=0)


def dot_plot(labels: Sequence[str], row_inches: float, measure: str) -> tuple[Canvas, Axes]:
    """Return empty axes with a row for each label, and percentages along the x axis."""
    canvas, (axes,) = panels(1, (6.2, 0.9 + len(labels) * row_inches))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(labels) - 0.5, -0.5), xlabel=measure)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return canvas, axes


def dot_offset(position: int, count: int) -> float:
    """Return how far from the middle of a row to draw the dots of one of `count` models."""
    return 0.7 * ((position + 0.5) / count - 0.5)


def add_legend(canvas: Canvas, entries: Sequence[LegendKey]) -> None:
    """Add a legend beside the panels, and widen the canvas to make room for it."""
    labels = [wrap_name(label, 34) for label, _ in entries]
    lines = [line for label in labels for line in label.split("\n")]
    width, height = canvas.get_size_inches()
    canvas.set_size_inches(
        width + 0.7 + 0.075 * max(map(len, lines)), max(height, 0.2 * len(lines) + 0.3)
    )
    handles = [Line2D([], [], **style) for _, style in entries]
    drawn = canvas.legend(handles, ["."] * len(labels), loc="outside right upper")
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(label)  # `legend` itself would drop a label that starts with _.


def shorten(text: str, most: int = 26) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) + 1 :]}"


def wrap_name(name: str, width: int = 26) -> str:
    """Wrap a name on up to three lines, since `shorten` could make two names look the same."""
    lines = [""]
    for part in re.split(r"(?<=[:, /])|(?<=[a-z])(?=[A-Z])", name):
        if lines[-1] and len(lines[-1] + part) > width and len(lines) < 3:
            lines.append("")
        lines[-1] += part
    return "\n".join(shorten(line, width) for line in lines)


def export_figure(canvas: Canvas, name: str, caption: str) -> Figure:
    """Render the canvas as PNG and PDF."""
    png, pdf = io.BytesIO(), io.BytesIO()
    canvas.set_dpi(_PNG_DPI)
    if engine := canvas.get_layout_engine():
        engine.execute(canvas)
    canvas.set_layout_engine(None)  # With any engine, even "none", each saving draws twice.
    canvas.savefig(png, format="png", dpi=_PNG_DPI)
    canvas.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    width = round(96 * canvas.get_figwidth())
    return Figure(name, caption, png.getvalue(), pdf.getvalue(), width)
