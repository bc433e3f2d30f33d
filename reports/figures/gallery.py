"""Static grids of example images: clean, the perturbation, attacked, and reconstructed."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.analysis.examples import ExamplePair
from harness.records.model_records import ModelRecords
from harness.records.schema import MAX_SOFTMAX, Array, signal_column
from harness.reports.document import Figure, slug
from harness.reports.figures.plotting import Canvas, export_figure, shorten
from harness.reports.view import View, shown_signals

_WRONG = "#b8341b"
_TITLE_SIZE = 8.5
Strip = tuple[str, Array | Sequence[Array], Sequence[tuple[str, str]]]
"""A row of the grid: its title, its images, and the text and colour under each."""


def amplify(perturbation: Array) -> tuple[Array, float]:
    """Stretch a perturbation to fill [0, 1] around grey, and return it with the gain."""
    gain = 0.5 / (float(np.abs(perturbation).max()) or 0.5)
    return 0.5 + gain * perturbation, gain


def gallery_figure(view: View, pairs: Sequence[ExamplePair]) -> Figure:
    """Draw examples that share a model, an attack and a budget."""
    model, attack, eps = pairs[0].model, pairs[0].attack, pairs[0].eps
    rows = [pair.row for pair in pairs]
    before = _captions(model, model.clean.iloc[rows], with_label=True)
    after = _captions(model, model.at_budget(attack, eps).iloc[rows], with_label=False)
    amplified, gain = amplify(np.stack([pair.perturbation for pair in pairs]))
    strips: list[Strip] = [
        ("clean", np.stack([pair.clean for pair in pairs]), before),
        (f"perturbation\n×{gain:.3g}", amplified, []),
        ("attacked", np.stack([pair.attacked for pair in pairs]), after),
    ]
    reconstructions = zip(*(pair.reconstructions for pair in pairs), strict=True)
    for images, kind in zip(reconstructions, ("clean", "attacked"), strict=False):
        strips.append((f"reconstruction,\n{kind}", np.stack(images), []))
    name = model.entry.model
    caption = (
        f"{name} on random images of {view.name} under {attack} at ε = {view.units.long(eps)}. "
        "Wrong predictions are red and marked ✗. A signal over its threshold is marked ⚑."
    )
    return export_figure(image_grid(strips), view.file(f"gallery-{slug(name)}"), caption)


def image_grid(strips: Sequence[Strip], cell: float = 1.0, gap: float = 0.3) -> Canvas:
    """Draw rows of images, with `cell` and `gap` in inches.

    All images share one pair of axes, which is far faster than a pair for each image.
    """
    line_height = 0.135
    margin = max(0.95, *(_title_width(title) + 0.05 for title, _, _ in strips))
    heights = [
        cell + 0.08 + line_height * max((t.count("\n") + 1.3 for t, _ in texts), default=0)
        for _, _, texts in strips
    ]
    width = margin + max(len(images) for _, images, _ in strips) * (cell + gap)
    canvas = Canvas((width, sum(heights)))
    axes = canvas.add_axes((0, 0, 1, 1))
    top = 0.04
    for (title, images, texts), height in zip(strips, heights, strict=True):
        axes.text(margin - 0.02, top + cell / 2, title, ha="right", va="center", size=_TITLE_SIZE)
        for i, image in enumerate(images):
            left = margin + gap / 2 + i * (cell + gap)
            pixels = image[:3] if len(image) >= 3 else image[:1].repeat(3, 0)
            wide, tall = cell * np.array(image.shape[:0:-1]) / max(image.shape[1:])
            left, above = left + (cell - wide) / 2, top + (cell - tall) / 2
            box = (left, left + wide, above + tall, above)
            axes.imshow(pixels.transpose(1, 2, 0).clip(0, 1), extent=box, interpolation="none")
            if texts:
                words, colour = texts[i]
                below = left + wide / 2, top + cell + 0.04
                axes.text(*below, words, ha="center", va="top", fontsize=7.5, color=colour)
        top += height
    axes.set(xlim=(0, width), ylim=(sum(heights), 0))
    axes.axis("off")
    return canvas


def _title_width(title: str) -> float:
    trial = Canvas()
    return trial.text(0, 0, title, size=_TITLE_SIZE).get_window_extent().width / trial.dpi


def _captions(
    model: ModelRecords, records: pd.DataFrame, *, with_label: bool
) -> list[tuple[str, str]]:
    """Return the text and the colour under each image: its prediction and its signals."""
    names = [shorten(name.partition(",")[0], 14) for name in model.entry.class_names]
    captions = []
    for row in records.to_dict("records"):
        is_wrong = row["prediction"] != row["label"]
        prediction = names[row["prediction"]] if row["prediction"] >= 0 else "NaN"
        lines = [f"true: {names[row['label']]}"] if with_label else []
        lines.append(f"pred: {prediction}{' ✗' if is_wrong else ''}")
        for signal in shown_signals(model)[:3]:
            value = row[signal_column(signal)]
            is_flagged = value > model.detectors.thresholds.get(signal, np.inf)
            name = "1 − top p" if signal == MAX_SOFTMAX else shorten(signal, 12)
            lines.append(f"{name} {value:.2g}{' ⚑' if is_flagged else ''}")
        captions.append(("\n".join(lines), _WRONG if is_wrong else "black"))
    return captions
