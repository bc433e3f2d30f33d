"""Reading the pictures that a task drew of its answers, from the examples files."""

import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from harness.records.folder import RunFolder

DRAWN_IMAGES = 6
"""The first images of a run are drawn. We chose their number to keep the report small."""
ANSWER, PERTURBATION, TRUTH = "answer", "perturbation", "truth"
"""The parts of an image's drawings. Those of the truth are numbered, and are clean images' only."""
CAPTION = " caption"


class StoredDrawing(NamedTuple):
    jpeg: bytes
    caption: str


def drawing_name(index: int, eps: float, part: str) -> str:
    return f"{index} {eps!r} {part}"


def read_drawings(
    folder: RunFolder, stems: Iterable[str]
) -> dict[tuple[int, float], dict[str, StoredDrawing]]:
    """Return the parts of the drawings in these work items, by the image's index and the budget."""
    found: dict[tuple[int, float], dict[str, StoredDrawing]] = {}
    for stem in stems:
        try:
            with np.load(folder.examples(stem)) as file:
                arrays = dict(file)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            continue  # Not every work item has drawings, and a report can do without them.
        for name in (name for name in arrays if not name.endswith(CAPTION)):
            index, eps, part = name.split()
            drawing = StoredDrawing(arrays[name].tobytes(), str(arrays[name + CAPTION]))
            found.setdefault((int(index), float(eps)), {})[part] = drawing
    return found
