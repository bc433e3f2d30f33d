"""YOLO's format: a data.yaml, and a text file of boxes for each image.

It is described at https://docs.ultralytics.com/datasets/detect/. Boxes lie on the upright image.
"""

import os
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from harness.core.errors import InputError, describe
from harness.data.formats.folders import images_under, visible
from harness.data.formats.stored_files import read_head
from harness.data.images.decoding import Header
from harness.data.images.whole_images import WholeFiles, assemble_whole
from harness.data.labels.class_lists import names_by_id
from harness.data.limits import MAX_CLASSES, MAX_CONFIG_BYTES, MAX_CSV_BYTES, MAX_DESCRIPTION_BYTES
from harness.data.loader import refusing_os_errors
from harness.data.options import ReadingOptions
from harness.data.split_rows import NO_COLUMN
from harness.data.splits import Dataset
from harness.data.text import printable, read_text
from harness.tasks.detection import boxes

SUFFIXES = (".yaml", ".yml")
_TEST_KEYS = ("test", "val", "valid", "validation")
_PIXEL_COORDINATE = 2
"""A coordinate above this is taken to be in pixels, and one below it to overshoot the image."""


def find_description(folder: Path) -> Path | None:
    """Return the folder's data.yaml, or else its only YAML file."""
    files = [file for file in visible(folder) if file.suffix.lower() in SUFFIXES]
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    return usual[0] if usual else files[0] if len(files) == 1 else None


class Description:
    """The contents of a data.yaml. Its `download` script is never run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        read_head(path)
        text = read_text(path, MAX_CONFIG_BYTES)
        try:
            content = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path} is not valid YAML ({describe(error)}). Correct it."
            ) from error
        self._content = content if isinstance(content, dict) else {}
        self.splits = [key for key in (*_TEST_KEYS, "train") if self._content.get(key)]
        if not self.splits:
            raise InputError(
                f"{path} is not YOLO's data.yaml, since it names no images. Add 'val: images/val'."
            )
        stated = self._content.get("path") or ""
        # `path` often names a folder on the author's machine, so the file's own folder comes next.
        self._roots = [
            path.parent / _native(stated if isinstance(stated, str) else ""),
            path.parent,
        ]

    def names(self) -> dict[int, str]:
        names, count = self._content.get("names"), self._content.get("nc")
        if names is None and type(count) is int and count <= MAX_CLASSES:
            names = [*map(str, range(count))]
        if not isinstance(names, list | dict):
            raise InputError(f"{self.path} lists no classes. Add them, as in 'names: [cat, dog]'.")
        if type(count) is int and count != len(names):
            raise InputError(f"{self.path} has 'nc: {count}' but {len(names)} names. Correct one.")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return names_by_id([*pairs], str(self.path))

    def places(self, split: str) -> list[Path]:
        """Return the folders and lists of a split, or none unless they are all there."""
        entries = self._content[split]
        found = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise InputError(f"{self.path}: '{split}' is no path. Give it a folder of images.")
            # Roboflow writes ../valid/images for a folder that lies beside the file.
            forms = (_native(entry).removeprefix("../"), _native(entry))
            found.append(_first_existing([root / form for root in self._roots for form in forms]))
        return [place for place in found if place] if all(found) else []

    def files(self, split: str) -> list[tuple[Path, Path | None]]:
        """Return each image of a split with its label file, or none if no image has one."""
        images = dict.fromkeys(i for place in self.places(split) for i in self._images_of(place))
        files = [(image, _first_existing([_label_file(image)])) for image in images]
        return files if any(labels for _, labels in files) else []

    def load(self, split: str, options: ReadingOptions) -> WholeFiles:
        with refusing_os_errors(str(self.path)):
            files = self.files(split)
        if not files:
            raise self.unlabelled_error(split)
        parse = partial(_read_boxes, self.names(), "kpt_shape" in self._content)
        loaded = WholeFiles(files, parse, boxes.Boxes(), str(self.path), options)
        if empty := sum(labels is None for _, labels in files):
            loaded.notes.append(
                f"{empty:,} of the {len(files):,} images of {self.path} have no label file, and "
                "count as images without objects."
            )
        return loaded

    def unlabelled_error(self, split: str) -> InputError:
        if not self.places(split):
            return InputError(
                f"{self.path}: '{split}' names {self._content[split]}, which is not there. Paths "
                "are relative to 'path' or to the file's folder, and nothing is downloaded."
            )
        return InputError(
            f"{self.path}: '{split}' has no image with a label file. The boxes of images/val/a.jpg "
            "belong in labels/val/a.txt."
        )

    def _images_of(self, place: Path) -> list[Path]:
        if place.is_dir():
            return images_under(place)
        images = []
        for number, line in _lines(place, MAX_CSV_BYTES):
            image = _first_existing([root / _native(line) for root in (place.parent, *self._roots)])
            if image is None:
                raise InputError(
                    f"{place}, line {number}: there is no image at '{line[:200]}'. Paths are "
                    "absolute, or relative to the folder of the list."
                )
            images.append(image)
        return images


def read_yolo(path: Path, options: ReadingOptions) -> Dataset:
    description = Description(path)
    names, notes = description.names(), []
    held_out = [key for key in description.splits if key != "train"]
    if not held_out and options.split_column != NO_COLUMN:
        raise InputError(
            f"{path} names only training images, on which a model seems better than it is. Add "
            f"'val'. If the model has not seen them, give --split-column {NO_COLUMN}."
        )
    candidates = held_out or ["train"]
    split = next(filter(description.files, candidates[:-1]), candidates[-1])
    test = description.load(split, options)
    if len(held_out) > 1:
        reason = "" if split == "test" else ", since 'test' has no labelled images"
        notes.append(f"{path} is evaluated on its split '{split}'{reason}.")
    training = description.places("train") if held_out and "train" in description.splits else []
    if is_shared := bool({*training} & {*description.places(split)}):
        notes.append(
            f"In {path}, '{split}' names training images, on which a model trained with this file "
            "seems better than it is."
        )
    train = partial(description.load, "train") if training and not is_shared else None
    is_generic = path.stem.lower() in ("data", "dataset")
    name = path.resolve().parent.name if is_generic else path.stem
    boxes.require_objects(test, path)
    return assemble_whole(name, boxes.TASK, test, train, names, options, notes)


def _read_boxes(
    known: Collection[int], has_keypoints: bool, path: Path | None, image: Path, header: Header
) -> NDArray[Any]:
    lines = _lines(path, MAX_DESCRIPTION_BYTES) if path else []
    places = [f"{printable(path)}, line {number}" for number, _ in lines]
    rows = [
        _read_row(line.split()[: 5 if has_keypoints else None], header.size, where)
        for (_, line), where in zip(lines, places, strict=True)
    ]
    return boxes.checked(rows, header.size, known, places.__getitem__)


def _read_row(words: Sequence[str], size: tuple[int, int], where: str) -> list[float]:
    """Read a box's centre and size, or a polygon's corners, as fractions of the image."""
    try:
        class_id, *values = map(float, words)
    except ValueError:
        values = []
    if len(values) < 4 or len(values) % 2:
        raise InputError(
            f"{where}: '{' '.join(words)[:80]}' is no box. Give five numbers with spaces between "
            "them: the class, the centre's x and y, the width and the height."
        )
    if max(values) > _PIXEL_COORDINATE:
        raise InputError(
            f"{where}: {max(values):g} seems to be in pixels, but YOLO's coordinates run from 0 to "
            "1. Divide them by the image's width and height."
        )
    if len(values) == 4:
        x, y, width, height = values
        corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    else:
        points = np.reshape(values, (-1, 2))
        corners = np.concatenate([points.min(0), points.max(0)])
    return [*(corners * np.tile(size[::-1], 2)), class_id, 0]


def _lines(path: Path, most_bytes: int) -> list[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_text(path, most_bytes).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def _label_file(image: Path) -> Path:
    """Return the path with labels/ for the last images/, as Ultralytics does."""
    before, found, after = image.absolute().with_suffix(".txt").as_posix().rpartition("/images/")
    beside = image.with_suffix(".txt")
    return _first_existing([Path(f"{before}/labels/{after}")] if found else []) or beside


def _first_existing(paths: Sequence[Path]) -> Path | None:
    return next(filter(os.path.exists, paths), None)  # Path.exists raises on long names.


def _native(written: str) -> str:
    return os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111
