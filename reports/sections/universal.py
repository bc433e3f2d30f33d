"""The section that shows the perturbations of `--universal`."""

import base64
import io
from collections.abc import Iterator

from PIL import Image

from harness.records.manifest import UniversalEntry
from harness.reports.document import Block, Card, Cards, Picture, Table
from harness.reports.view import View

_LARGEST_SIDE = 224


def blocks(view: View) -> Iterator[Block]:
    fitted = [(m.entry.model, entry) for m in view.models for entry in m.entry.universal]
    cards = []
    for name, entry in fitted:
        if url := _data_url(view, entry):
            caption = _place(entry) or "Amplified to fill the range from black to white"
            title = f"{view.dataset.name} at ε = {view.units.short(entry.eps)}"
            cards.append(Card(name, title, [Picture(url, caption)], [entry.eps]))
    if cards:
        yield Cards("", cards)
    rows = [
        [name, view.units.short(e.eps), e.picture, f"{e.images:,}", f"{e.steps:,}"]
        for name, e in fitted
    ]
    if rows:
        caption = (
            "Each perturbation was fitted on images that are not scored. The .npz file beside each "
            "picture has its exact values."
        )
        header = ["Model", "ε", "Picture", "Images to fit on", "Steps"]
        yield Table(view.file("universal"), caption, header, rows, 3)


def _place(entry: UniversalEntry) -> str:
    if entry.place is None:
        return ""
    return "The patch lies {:.0%} of the way down and {:.0%} across".format(*entry.place)


def _data_url(view: View, entry: UniversalEntry) -> str:
    """Return a small copy of the picture, or "" if its file is gone."""
    try:
        with Image.open(view.results.path / entry.picture) as picture:
            picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST)
            file = io.BytesIO()
            picture.save(file, "png")
    except OSError:
        return ""
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
