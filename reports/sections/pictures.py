"""Pictures of images before and after an attack, and the table of the most fragile images."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, zip_longest
from typing import TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from harness.analysis.examples import ExamplePair, first_broken_pairs, random_pairs
from harness.records.folder import RunFolder
from harness.records.model_records import ModelRecords
from harness.records.schema import MAX_SOFTMAX, Array, signal_column
from harness.reports.document import Block, Card, Cards, Picture, Table, Text
from harness.reports.figures.gallery import amplify, gallery_figure
from harness.reports.view import View

# These limits are our choice. They trade the number and quality of pictures for the page's size.
_BYTES_PER_SECTION = 600_000
_MOST_CARDS = 6
_MOST_CARDS_OF_ALL_THREATS = 24
_LISTED_IMAGES = 10
_LISTED_IMAGES_PER_THREAT = 3
_LARGEST_SIDE = 128
_LARGEST_PNG_SIDE = 64
_JPEG_QUALITY = 80
_FRAGILE_HEADER = [
    "Image",
    "True class",
    "Clean prediction",
    "Adversarial prediction",
    "Attack",
    "Broken at ε",
]
_Item = TypeVar("_Item")


class Album:
    """The pictures of one view. `view_count` is the number of views that share the page."""

    def __init__(self, view: View, view_count: int) -> None:
        self.view = view
        self.byte_limit = _BYTES_PER_SECTION // view_count
        self.files = RunFolder(view.results.path).file_names(view.dataset.name)
        self.first_broken = {m.entry.model: [*first_broken_pairs(m)] for m in view.models}
        self.random = {m.entry.model: [*random_pairs(m)] for m in view.models}

    def example(self, budgets: Sequence[float]) -> Iterator[Cards]:
        """Yield the verdict's picture for each budget, of the best model that has one."""
        chosen: dict[ExamplePair, list[float]] = {}
        for eps in budgets:
            names = (row["model"] for row in self.view.ranking(eps) if row["model"] in self.random)
            pairs = (p for name in names for p in (*self.first_broken[name], *self.random[name]))
            if within := [pair for pair in pairs if 0 < pair.eps <= eps]:
                best = max(within, key=lambda pair: (pair.eps, pair.is_broken))
                chosen.setdefault(best, []).append(eps)
        if chosen:
            yield Cards("", [self._card(pair, shown_at) for pair, shown_at in chosen.items()])

    def fragile(self) -> Iterator[Block]:
        """Yield pictures and a table of the images that are broken at the smallest budgets."""
        view, rows, budgets, pictures = self.view, [], [], []
        if not view.attacks:
            return
        for model in view.models:
            order, pairs = self._most_fragile(model)
            pictures.append(pairs)
            for row in order[:_LISTED_IMAGES]:
                shown_at = self._budgets_from(view.first_breaks[model.entry.model].eps[row])
                rows += [self._fragile_cells(model, row)] * len(shown_at)
                budgets += shown_at
        for eps in (eps for eps in view.budgets if eps not in budgets):
            yield Text(f"No attack broke an image of {view.name} at this budget.", budgets=[eps])
        shown = self._within_byte_limit(pictures)
        if cards := [self._card(pair, self._budgets_from(pair.eps)) for pair in shown]:
            caption = "Each image is shown at the smallest budget that broke it."
            yield Cards(caption, cards, budgets=self._budgets_from(min(p.eps for p in shown)))
        if rows:
            caption = (
                f"The images of {view.name} that are broken at the smallest budgets, up to the "
                "chosen one. tables/images.csv lists all images."
            )
            yield Table(
                view.file("fragile"),
                caption,
                ["Model", *_FRAGILE_HEADER],
                rows,
                labels=6,
                row_budgets=budgets,
                main=_FRAGILE_HEADER[-1],
                budgets=sorted(set(budgets)),
            )

    @classmethod
    def fragile_under_all_threats(cls, view: View) -> Iterator[Block]:
        """Yield a few of each model's most fragile images under each threat of a joint view."""
        rows, pictures = [], []
        for album in (cls(part, len(view.parts)) for part in view.parts if part.attacks):
            firsts = []
            for model in album.view.models:
                order, pairs = album._most_fragile(model)
                firsts += [(album, pair) for pair in pairs[:1]]
                for row in order[:_LISTED_IMAGES_PER_THREAT]:
                    name, *cells = album._fragile_cells(model, row)
                    rows.append([name, album.view.units.label, *cells])
            pictures.append(firsts)
        if shown := _in_turn(pictures)[:_MOST_CARDS_OF_ALL_THREATS]:
            cards = [album._card(pair, None) for album, pair in shown]
            yield Cards("Each image is shown at the smallest budget that broke it.", cards)
        if rows:
            caption = (
                f"The images of {view.name} that each threat breaks at the smallest budgets. "
                "tables/images.csv lists all images."
            )
            header = ["Model", "Threat", *_FRAGILE_HEADER]
            header[header.index("Adversarial prediction")] = "Changed prediction"
            yield Table(view.file("fragile"), caption, header, rows, 7, main=header[-1])

    def gallery(self) -> Iterator[Block]:
        """Yield the random examples, as a figure for each model and as cards for the page."""
        view, groups = self.view, []
        shown_at: dict[ExamplePair, list[float]] = {}
        for pairs in filter(None, self.random.values()):
            by_budget = {eps: [*group] for eps, group in groupby(pairs, lambda pair: pair.eps)}
            yield gallery_figure(view, by_budget[_nearest(view.eps, [*by_budget])])
            stored = [eps for eps in by_budget if eps]
            for eps in stored:
                groups.append(by_budget[eps])
                nearest_to = [budget for budget in view.budgets if _nearest(budget, stored) == eps]
                shown_at |= dict.fromkeys(by_budget[eps], nearest_to)
        if cards := [self._card(pair, shown_at[pair]) for pair in self._within_byte_limit(groups)]:
            yield Cards("Random test images. The run keeps pictures at only a few budgets.", cards)

    def _most_fragile(self, model: ModelRecords) -> tuple[list[int], list[ExamplePair]]:
        """Return the rows of the broken images by rising budget, and the pictures among them."""
        breaks, pictured = self.view.first_breaks[model.entry.model], self._pictured(model)
        # Among the images of one budget, those that have a picture come first.
        broken = np.flatnonzero(breaks.eps > 0)
        order = broken[np.lexsort((~np.isin(broken, [*pictured]), breaks.eps[broken]))].tolist()
        return order, [pictured[row] for row in order if row in pictured]

    def _pictured(self, model: ModelRecords) -> dict[int, ExamplePair]:
        """Return, by row, the examples that show the perturbation that first broke an image."""
        name = model.entry.model
        breaks = self.view.first_breaks[name]
        return {
            pair.row: pair
            for pair in (*self.random[name], *self.first_broken[name])
            if (breaks.eps[pair.row], breaks.attack[pair.row]) == (pair.eps, pair.attack)
        }

    def _fragile_cells(self, model: ModelRecords, row: int) -> list[str]:
        breaks = self.view.first_breaks[model.entry.model]
        index, label, before = model.clean[["index", "label", "prediction"]].iloc[row]
        classes = (_class_name(model, output) for output in (label, before, breaks.prediction[row]))
        eps = self.view.units.short(breaks.eps[row])
        return [model.entry.model, self._image_name(index), *classes, breaks.attack[row], eps]

    def _budgets_from(self, smallest: float) -> list[float]:
        return [eps for eps in self.view.budgets if eps >= smallest]

    def _within_byte_limit(self, groups: Sequence[Sequence[ExamplePair]]) -> list[ExamplePair]:
        """Return the first few examples of each group, as many as the page has room for."""
        if not (groups := [group for group in groups if group]):
            return []
        size = sum(len(picture.data_url) for picture in self._card(groups[-1][0], None).pictures)
        count = int(np.clip(self.byte_limit // (size * len(groups)), 1, _MOST_CARDS))
        return _in_turn([group[:count] for group in groups])

    def _image_name(self, index: int) -> str:
        name = None if self.files is None else self.files.get(index)
        return f"image {index}" if pd.isna(name) else str(name)

    def _card(self, pair: ExamplePair, budgets: Sequence[float] | None) -> Card:
        model = pair.model
        label, clean_prediction = model.clean[["label", "prediction"]].iloc[pair.row]
        clean_score = model.clean[signal_column(MAX_SOFTMAX)].iloc[pair.row]

        def classified(title: str, image: Array, prediction: int, score: float) -> Picture:
            caption = f"{title}: predicts {_class_name(model, prediction)}"
            if model.entry.diagnosis.offers != "labels" and prediction >= 0:
                caption += f" ({1 - score:.0%})"
            return Picture(_data_url(image), caption, is_wrong=bool(prediction != label))

        amplified, gain = amplify(pair.perturbation)
        changed = "Attacked" if model.threat.adversarial else "Corrupted"
        digits = 1 if gain < 10 else 0
        pictures = [
            classified("Clean", pair.clean, clean_prediction, clean_score),
            Picture(_data_url(amplified), f"Perturbation, amplified ×{gain:,.{digits}f}"),
            classified(changed, pair.attacked, pair.prediction, pair.max_softmax_score),
        ]
        for image, kind in zip(pair.reconstructions, ("clean", "attacked"), strict=False):
            pictures.append(Picture(_data_url(image), f"Reconstruction, {kind}"))
        cause = pair.attack if model.threat.adversarial else self.view.units.label
        if model.threat.adversarial and self.view.results.manifest.norm is None:
            cause += f" ({self.view.units.label})"
        title = (
            f"{self._image_name(pair.index)}, of the class {_class_name(model, label)}, under "
            f"{cause} at ε = {self.view.units.short(pair.eps)}"
        )
        return Card(model.entry.model, title, pictures, budgets)


def _in_turn(groups: Sequence[Sequence[_Item]]) -> list[_Item]:
    """Take an item from each group in turn, so that the page's first few cards are varied."""
    return [item for item in chain(*zip_longest(*groups)) if item is not None]


def _nearest(eps: float, budgets: Sequence[float]) -> float:
    return min(budgets, key=lambda budget: abs(budget - eps))


def _class_name(model: ModelRecords, output: int) -> str:
    return model.entry.class_names[output] if output >= 0 else "nothing"


def _data_url(image: Array) -> str:
    """Encode a small image exactly as a PNG, and a large one as a shrunken JPEG."""
    levels = (np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8)
    picture = Image.fromarray(levels[:3].transpose(1, 2, 0) if len(levels) >= 3 else levels[0])
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    kind = "png" if max(picture.size) <= _LARGEST_PNG_SIDE else "jpeg"
    file = io.BytesIO()
    picture.save(file, kind, quality=_JPEG_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
