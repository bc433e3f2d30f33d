"""Pictures of masks, boxes and labels before and after an attack, which the task has drawn."""

import base64
import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from harness.core.scoring import CORRECT
from harness.records.drawings import ANSWER, PERTURBATION, TRUTH, StoredDrawing, read_drawings
from harness.records.folder import RunFolder
from harness.records.schema import CLEAN, WORST_CASE, Array
from harness.records.unit_records import ATTACK, BUDGET, UnitRecords
from harness.reports.document import Block, Card, Cards, Figure, Picture, Table, slug
from harness.reports.figures.gallery import Strip, image_grid
from harness.reports.figures.plotting import export_figure
from harness.reports.view import View

# These limits are our choice. They trade the number of pictures for the page's size.
_CARDS_ON_A_PAGE = 24
_IMAGES_IN_A_FIGURE = 4
_LISTED_IMAGES = 10
_CAPTION_WIDTH = 26


class _Example(NamedTuple):
    """One image with the drawings of its worst version at one budget."""

    model: str
    title: str
    units_lost: int
    truth: list[StoredDrawing]
    clean: StoredDrawing
    attacked: StoredDrawing
    perturbation: StoredDrawing


class DrawnAlbum:
    """The pictures of one view. `view_count` is the number of views that share the page."""

    def __init__(self, view: View, view_count: int) -> None:
        self.view = view
        self.files = RunFolder(view.results.path).file_names(view.dataset.name)
        self.models = [m for m in view.models if isinstance(m, UnitRecords) and m.has_worst_case]
        groups = view_count * len(view.budgets) * max(len(self.models), 1)
        self.most_images = max(_CARDS_ON_A_PAGE // groups, 1)
        self.examples = {model.entry.model: self._examples(model) for model in self.models}

    def example(self, budgets: Sequence[float]) -> Iterator[Cards]:
        """Yield the verdict's picture for each budget, of the best model that has one."""
        cards = []
        for eps in budgets:
            names = (row["model"] for row in self.view.ranking(eps))
            groups = (self.examples[name][eps] for name in names if name in self.examples)
            if group := next(filter(None, groups), None):
                shown = next((example for example in group if example.units_lost), group[0])
                cards.append(Card(shown.model, shown.title, _answers(shown), [eps], is_wide=True))
        if cards:
            yield Cards("", cards)

    def gallery(self) -> Iterator[Block]:
        cards = []
        for by_budget in self.examples.values():
            if at_headline := by_budget.get(self.view.eps):
                yield self._figure(at_headline[:_IMAGES_IN_A_FIGURE])
            for eps, examples in by_budget.items():
                for example in examples[: self.most_images]:
                    truth = [_picture(drawing) for drawing in example.truth]
                    pictures = [*truth, *_answers(example), _picture(example.perturbation)]
                    cards.append(Card(example.model, example.title, pictures, [eps], is_wide=True))
        if cards:
            caption = "Random test images, each under its most harmful perturbation."
            yield Cards(f"{caption} {self.view.scoring.drawing_key}".strip(), cards)

    def fragile(self) -> Iterator[Table]:
        """Yield the images that lose the most units."""
        view, unit, rows, budgets = self.view, self.view.scoring.unit, [], []
        for model in self.models:
            for eps, worst in zip(model.budgets, model.verdicts(WORST_CASE), strict=True):
                lost = model.clean_correct - worst[CORRECT]
                for row in np.argsort(-lost, kind="stable")[
                    : min(_LISTED_IMAGES, (lost > 0).sum())
                ]:
                    counts = (model.unit_counts, model.clean_correct, worst[CORRECT])
                    name = self._image_name(model.clean["index"].iloc[row])
                    cells = [model.entry.model, name, worst[ATTACK][row]]
                    rows.append([*cells, *(f"{values[row]:,}" for values in counts)])
                    budgets.append(eps)
        if rows:
            caption = (
                f"The images of {view.name} that lose the most {unit}s at the chosen budget. "
                "tables/images.csv lists all images."
            )
            header = ["Model", "Image", "Attack", f"{unit.capitalize()}s", "Right when clean"]
            header.append("Right under attack")
            name, shown_at = view.file("fragile"), sorted(set(budgets))
            yield Table(name, caption, header, rows, 3, budgets, main=header[-1], budgets=shown_at)

    def _examples(self, model: UnitRecords) -> dict[float, list[_Example]]:
        stored = {
            attack: read_drawings(model.folder, entry.files)
            for attack, entry in model.entry.attacks.items()
        }
        clean = stored[CLEAN]
        examples: dict[float, list[_Example]] = {}
        for eps, worst in zip(model.budgets, model.verdicts(WORST_CASE), strict=True):
            examples[eps] = []
            for (index, _), before in sorted(clean.items()):
                row = model.clean["index"].searchsorted(index)
                attack, used = worst[ATTACK][row], worst[BUDGET][row]
                after = stored[attack].get((index, used), {})
                if PERTURBATION not in after:  # No attack did the image any harm.
                    continue
                title = f"{self._image_name(index)}, under {attack}"
                title += f" at ε = {self.view.units.short(used)}"
                lost = int(model.clean_correct[row] - worst[CORRECT][row])
                truth = [drawing for part, drawing in before.items() if part.startswith(TRUTH)]
                drawings = before[ANSWER], after[ANSWER], after[PERTURBATION]
                examples[eps].append(_Example(model.entry.model, title, lost, truth, *drawings))
        return examples

    def _figure(self, examples: Sequence[_Example]) -> Figure:
        view, name = self.view, examples[0].model
        titles = [drawing.caption.partition(":")[0].lower() for drawing in examples[0].truth]
        rows = zip(*([*e.truth, e.clean, e.attacked] for e in examples), strict=True)
        strips: list[Strip] = [
            (title, [*map(_pixels, row)], [] if title in titles else [*map(_caption, row)])
            for title, row in zip([*titles, "clean", "attacked"], rows, strict=True)
        ]
        caption = (
            f"{name} on random images of {view.name}, clean and under the most harmful "
            f"perturbation within ε = {view.units.long(view.eps)}. {view.scoring.drawing_key}"
        ).strip()
        canvas = image_grid(strips, cell=1.5, gap=0.08)
        return export_figure(canvas, view.file(f"gallery-{slug(name)}"), caption)

    def _image_name(self, index: int) -> str:
        name = None if self.files is None else self.files.get(index)
        return f"image {index}" if pd.isna(name) else str(name)


def _answers(example: _Example) -> list[Picture]:
    return [_picture(example.clean, "Clean: "), _picture(example.attacked, "Attacked: ")]


def _picture(drawing: StoredDrawing, opening: str = "") -> Picture:
    encoded = base64.b64encode(drawing.jpeg).decode()
    return Picture(f"data:image/jpeg;base64,{encoded}", opening + drawing.caption)


def _caption(drawing: StoredDrawing) -> tuple[str, str]:
    return textwrap.fill(drawing.caption, _CAPTION_WIDTH, max_lines=3, placeholder="…"), "black"


def _pixels(drawing: StoredDrawing) -> Array:
    levels = np.asarray(Image.open(io.BytesIO(drawing.jpeg)))
    return np.asarray(levels.transpose(2, 0, 1) / 255)
