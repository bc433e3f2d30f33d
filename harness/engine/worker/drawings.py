"""Writing a work item's examples file for a task that draws its own answers.

The file holds JPEG pictures and their captions, under the names of `records/drawings.py`.
"""

import io

import numpy as np
from PIL import Image
from torch import Tensor

from harness.core.task import Drawing, as_picture
from harness.engine.executors.work import Work
from harness.engine.worker.proposals import Task
from harness.records.drawings import ANSWER, CAPTION, PERTURBATION, TRUTH, drawing_name
from harness.records.folder import to_npz
from harness.records.schema import Array

_JPEG_QUALITY = 80


class DrawingWriter:
    def __init__(self, work: Work, task: Task) -> None:
        self._work, self._task = work, task
        self._kept: dict[tuple[int, float], tuple[float, dict[str, Drawing]]] = {}
        """The margin and the drawings of the most harmful version, by image and budget."""

    def add(self, eps: float, positions: Array, images: Tensor, outputs: Tensor) -> None:
        """Draw those of the judged images that the report shows. `positions` are in the slice."""
        task = self._task.model.task
        for row in np.flatnonzero(np.isin(self._work.indices[positions], self._work.drawn)):
            position = positions[row]
            clean, truth = self._task.images[position], self._task.labels[position]
            margin = float(task.margin(outputs[row][None], truth[None]))
            key = int(self._work.indices[position]), eps
            if key in self._kept and self._kept[key][0] >= margin:
                continue
            drawings = {ANSWER: task.draw(images[row], outputs[row], truth)}
            if eps:
                drawings[PERTURBATION] = _amplified(images[row] - clean)
            else:
                drawings |= {f"{TRUTH}{i}": d for i, d in enumerate(task.draw_truth(clean, truth))}
            self._kept[key] = margin, drawings

    def file_content(self) -> bytes | None:
        arrays: dict[str, Array] = {}
        for (index, eps), (_, drawings) in self._kept.items():
            for part, (picture, caption) in drawings.items():
                name = drawing_name(index, eps, part)
                arrays |= {name: _as_jpeg(picture), name + CAPTION: np.array(caption)}
        return to_npz(arrays) if arrays else None


def _amplified(perturbation: Tensor) -> Drawing:
    gain = 0.5 / (float(perturbation.abs().max()) or 0.5)
    caption = f"Perturbation, amplified ×{gain:,.{1 if gain < 10 else 0}f}"
    return Drawing(as_picture(0.5 + gain * perturbation), caption)


def _as_jpeg(picture: Image.Image) -> Array:
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=_JPEG_QUALITY)
    return np.frombuffer(file.getvalue(), np.uint8)
