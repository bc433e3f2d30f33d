"""COCO's format: one JSON file of images, categories and boxes.

It is described at https://cocodataset.org/#format-data.
"""

import os
import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from harness.core.errors import InputError, short_list
from harness.data.formats.folders import visible
from harness.data.formats.stored_files import read_head
from harness.data.images.decoding import Header
from harness.data.images.whole_images import WholeFiles, assemble_whole, needs_turning
from harness.data.labels.class_lists import names_by_id
from harness.data.limits import MAX_ANNOTATION_BYTES, MAX_DESCRIPTION_BYTES
from harness.data.loader import refusing_os_errors
from harness.data.options import ReadingOptions
from harness.data.split_names import choose_labelled_splits, role_of, role_of_file
from harness.data.split_rows import NO_COLUMN, refuse_training_file
from harness.data.splits import Dataset
from harness.data.text import printable, read_text
from harness.tasks.detection import boxes

_CLEAR_NAME = re.compile(r"_annotations\.coco|instances.*", re.IGNORECASE)
_LIKELY_NAME = re.compile(r"coco|annotation|label|train|val|test", re.IGNORECASE)
_MOST_FILES = 10
"""At most this many JSON files are searched for boxes. We chose it to cover all usual splits."""


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False


class _Category(BaseModel):
    id: int
    name: str | int


class _Content(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find_annotations(root: Path) -> list[Path]:
    """Return the files named as COCO's are, from a folder, its annotations/ and its splits."""
    inner = [f for f in visible(root) if f.name.lower() == "annotations" or role_of(f.name)]
    files = [f for folder in (root, *inner) for f in sorted(folder.glob("[!.]*.json"))]
    clear = [file for file in files if _CLEAR_NAME.fullmatch(file.stem)]
    likely = [file for file in files if _LIKELY_NAME.search(file.stem)]
    # Many such files are one for each image, as other formats have them.
    return clear or ([*filter(_has_boxes, likely)] if len(likely) <= _MOST_FILES else [])


def _has_boxes(path: Path) -> bool:
    """Tell COCO's format from the lists of classes that lie beside a classifier's data."""
    is_large = path.stat().st_size > MAX_DESCRIPTION_BYTES
    return is_large or '"bbox"' in read_text(path, MAX_DESCRIPTION_BYTES)


def read_folder(root: Path, files: Collection[Path], options: ReadingOptions) -> Dataset:
    named = {printable(file.relative_to(root)): file for file in files}
    chosen, notes = {"test": min(named)}, list[str]()
    if len(named) > 1 or role_of(chosen["test"]):
        chosen, notes = choose_labelled_splits(named, root, options.split_column == NO_COLUMN)
    train = named[chosen["train"]] if "train" in chosen else None
    return _assemble(root.resolve().name, named[chosen["test"]], train, options, notes)


def read_file(path: Path, options: ReadingOptions) -> Dataset:
    refuse_training_file(path, options.split_column)
    name = path.resolve().parent.name if path.name.startswith("_") else path.stem
    return _assemble(name, path, None, options, [])


def _assemble(
    name: str, path: Path, train: Path | None, options: ReadingOptions, notes: list[str]
) -> Dataset:
    content, names = _parse(path)
    test = _load(path, content, names, options)
    boxes.require_objects(test, path)
    load_train = partial(_load_training, train, names) if train else None
    return assemble_whole(name, boxes.TASK, test, load_train, names, options, notes)


def _load_training(path: Path, names: Mapping[int, str], options: ReadingOptions) -> WholeFiles:
    with refusing_os_errors(str(path)):
        content, own = _parse(path)
        if any(names.get(id_, name) != name for id_, name in own.items()):
            raise InputError(f"{path} numbers its categories unlike the test split. Use one list.")
        return _load(path, content, own, options)


def _parse(path: Path) -> tuple[_Content, dict[int, str]]:
    read_head(path)
    try:
        content = _Content.model_validate_json(read_text(path, MAX_ANNOTATION_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{p}]" if isinstance(p, int) else f" '{p}'" for p in first["loc"][:3])
        raise InputError(
            f"{path} is not in COCO's format ({place.strip() or 'the file'}: {first['msg']}). Give "
            "'images', 'categories', and 'annotations' with an image_id, a category_id and a bbox."
        ) from error
    return content, names_by_id([(c.id, c.name) for c in content.categories], str(path))


def _load(
    path: Path, content: _Content, names: Mapping[int, str], options: ReadingOptions
) -> WholeFiles:
    if not content.images:
        raise InputError(f"{path} lists no images. Add them under 'images'.")
    objects: dict[str, dict[int, list[float]]] = {str(image.id): {} for image in content.images}
    if len(content.images) > min(len(objects), len({i.file_name for i in content.images})):
        raise InputError(f"{path} has two images with one id or one file_name. List each once.")
    for index, item in enumerate(content.annotations):
        if (rows := objects.get(str(item.image_id))) is None:
            raise InputError(
                f"{path}, annotations[{index}]: no image has the id {item.image_id}. Add the "
                "image, or remove the annotation."
            )
        rows[index] = boxes.coco_row(item.bbox, item.category_id, item.iscrowd)
    written = [image.file_name.replace("\\", "/") for image in content.images]
    folder = _find_image_folder(path, written[0])
    files = [
        (folder / name, (image, objects[str(image.id)]))
        for name, image in zip(written, content.images, strict=True)
    ]
    return WholeFiles(files, partial(_read_boxes, path, names), boxes.Boxes(), str(path), options)


def _find_image_folder(path: Path, file_name: str) -> Path:
    """Return the folder that has this image. Splits may reuse file names, so it must be clear."""
    home = Path(os.path.abspath(path)).parent  # noqa: PTH100 (Path.absolute keeps "..".)
    bases = [home, home.parent] if home.name.lower().startswith("annotation") else [home]
    usual = [base / inner for base in bases for inner in ("", "images", "data")]
    nested = [inner for folder in usual if folder.is_dir() for inner in visible(folder)]
    named = [f for f in (*nested, *visible(home.parent)) if role_of(f.name) and f.name in path.stem]
    role = role_of_file(path)
    unopposed = [f for f in nested if role is None or role_of(f.name) in (None, role)]
    for folders in (named, usual[:1], usual, unopposed):
        found = sorted({f for f in folders if os.path.isfile(f / file_name)})  # noqa: PTH113
        if len({(folder / file_name).resolve() for folder in found}) > 1:
            raise InputError(
                f"{path} lists {file_name}, which is in several folders: {short_list(found)}. "
                "Move the JSON file into the right one."
            )
        if found:
            return found[0]
    raise InputError(
        f"{path} lists the image {file_name[:200]}, which is not there. Put the images beside the "
        "file, or in images/ beside it. Nothing is downloaded."
    )


def _read_boxes(
    path: Path,
    known: Collection[int],
    stored: tuple[_Image, dict[int, list[float]]],
    file: Path,
    header: Header,
) -> NDArray[Any]:
    image, rows = stored
    size = (image.height, image.width) if image.height and image.width else None
    is_turned = bool(rows) and needs_turning(size, file, header, f"what {path.name} says of it")
    frame = header.size[::-1] if is_turned else header.size
    if size not in (None, frame) and (rows or header.orientation == 1):
        raise InputError(
            f"{path} gives {image.file_name} the width {image.width} and the height "
            f"{image.height}, but the file has {frame[1]} and {frame[0]}. Use the images that were "
            "labelled, or scale the sizes and the boxes."
        )
    places = [f"{path}, annotations[{index}] of {image.file_name}" for index in rows]
    objects = boxes.checked([*rows.values()], frame, known, places.__getitem__)
    boxes.refuse_fractions(objects, f"{path}, {image.file_name}")
    if is_turned:
        objects[:, :4] = objects[:, [1, 0, 3, 2]]
        if header.orientation in (6, 7):
            objects[:, [0, 2]] = header.size[1] - objects[:, [2, 0]]
        if header.orientation in (7, 8):
            objects[:, [1, 3]] = header.size[0] - objects[:, [3, 1]]
    return objects
