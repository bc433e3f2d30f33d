"""Images with boxes, in YOLO's or COCO's format, or as torchvision has them in Python."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from harness.core.errors import InputError
from harness.data.formats.pairs import inner_dataset, peek_truths, read_pairs
from harness.data.images.whole_images import assemble_whole
from harness.data.images.whole_items import WholeItems
from harness.data.loader import Loader, refusing_os_errors
from harness.data.options import ReadingOptions
from harness.data.paths import local_path
from harness.data.split_rows import refuse_split_column
from harness.data.splits import Dataset
from harness.tasks.detection import boxes, coco_json, yolo_labels
from harness.tasks.inputs import Claim

EXPECTED = (
    "YOLO's data.yaml, COCO's JSON file or a folder with one of them, or in Python images with "
    "dicts of 'boxes' and 'labels'"
)


def claim(source: Any) -> Claim:
    with suppress(Exception):
        if path := local_path(source):
            if not path.is_dir():
                is_ours = path.suffix.lower() in (".json", *yolo_labels.SUFFIXES)
            else:
                is_ours = _holds_yolo(path) or bool(coco_json.find_annotations(path))
            return Claim.YES if is_ours else Claim.NO
        for truth in peek_truths(source):
            if isinstance(truth, list | tuple) and not truth:
                continue  # CocoDetection gives an empty list for an image without objects.
            first = truth[0] if isinstance(truth, list | tuple) else truth
            keys = first.keys() if isinstance(first, Mapping) else set()
            return Claim.YES if keys & {"boxes", "bbox", "image_id"} else Claim.NO
    return Claim.NO


def _holds_yolo(folder: Path) -> bool:
    """Class folders may have a data.yaml too, so there must be label files."""
    if (path := yolo_labels.find_description(folder)) is None:
        return False
    if any(next(folder.glob(f"{above}labels/**/*.txt"), None) for above in ("", "*/")):
        return True
    with suppress(InputError):
        description = yolo_labels.Description(path)
        return any(map(description.files, description.splits))
    return False


def read(source: Any, loader: Loader) -> Dataset:
    refuse_split_column("data for detection", loader.split_column)
    if not isinstance(source, str):
        return _from_objects(source, loader)
    with refusing_os_errors(source):
        if (path := local_path(source)) and path.is_dir():
            if not _holds_yolo(path) and (files := coco_json.find_annotations(path)):
                return coco_json.read_folder(path, files, loader)
            path = yolo_labels.find_description(path)
        if path and path.suffix.lower() in yolo_labels.SUFFIXES:
            return yolo_labels.read_yolo(path, loader)
        if path and path.suffix.lower() == ".json":
            return coco_json.read_file(path, loader)
    raise InputError(f"{source} is not data for detection. Give {EXPECTED}.")


def _from_objects(source: Any, options: ReadingOptions) -> Dataset:
    pairs = read_pairs(source, options, EXPECTED)
    cocos = {key: getattr(inner_dataset(part), "coco", None) for key, part in pairs.splits.items()}
    names = dict(enumerate(pairs.class_names or ()))
    # A subclass of CocoDetection may renumber the classes, which its categories would misname.
    reader = type(inner_dataset(pairs.splits["test"])).__getitem__.__qualname__
    if reader.startswith("CocoDetection.") and isinstance(next(peek_truths(source), None), list):
        names = {id_: kind["name"] for id_, kind in getattr(cocos["test"], "cats", {}).items()}
    load = {
        key: partial(
            WholeItems,
            items,
            partial(_read_target, names, getattr(cocos[key], "imgs", {})),
            boxes.Boxes(),
            pairs.name,
            may_be_random=key != "test",
        )
        for key, items in pairs.splits.items()
    }
    test = load["test"](options)
    boxes.require_objects(test, pairs.name)
    train = load.get("train")
    return assemble_whole(pairs.name, boxes.TASK, test, train, names, options, pairs.notes)


def _read_target(
    names: Mapping[int, str],
    listed: Mapping[Any, Any],
    target: Any,
    size: tuple[int, int],
    image: str,
) -> NDArray[Any]:
    """Read an item's truth. `listed` holds a CocoDetection's description of each image."""
    if listed and isinstance(target, list) and target:
        stated = listed.get(target[0].get("image_id"), {})
        if (stated.get("height", size[0]), stated.get("width", size[1])) != size:
            raise InputError(
                f"{image} has another size than its annotations, so its boxes no longer fit. "
                "Remove Resize and crops from the transform."
            )
    return boxes.from_target(names, target, size, image)
