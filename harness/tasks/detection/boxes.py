"""An image's objects, as rows of x1, y1, x2, y2 in pixels, the class id and the crowd flag."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.core.errors import InputError, describe
from harness.data.formats.arrays import as_array
from harness.data.images.whole_images import TruthForm, WholeImageSplit
from harness.data.limits import MAX_CLASSES

TASK = "detection"
CLASS, CROWD = 4, 5
_ROUNDING = 1.5
"""A box may overshoot its image by this many pixels. We chose it to allow for counting from 1."""


@dataclass(frozen=True)
class Boxes(TruthForm):
    def ids_in(self, truth: NDArray[Any]) -> list[int]:
        return [int(id_) for id_ in truth[:, CLASS]]

    def stack(self, truths: Sequence[NDArray[Any]]) -> Tensor:
        padded = torch.zeros(len(truths), max(1, *map(len, truths)), CROWD + 1)
        padded[..., CLASS] = -1
        for rows, truth in zip(padded, truths, strict=True):
            rows[: len(truth)] = torch.from_numpy(truth)
        return padded


def checked(
    rows: Any, size: tuple[int, int], known: Collection[int] | None, where: Callable[[int], str]
) -> NDArray[Any]:
    """Return the rows clipped to the image. `where` names a row, and `known` holds the classes."""
    objects = np.array(rows, np.float64).reshape(-1, CROWD + 1)
    height, width = size
    for index, (x1, y1, x2, y2, class_id, _) in enumerate(objects.tolist()):
        box = f"the box from ({x1:.6g}, {y1:.6g}) to ({x2:.6g}, {y2:.6g})"
        if not np.isfinite(objects[index]).all():
            fault = "a value is NaN or infinite. Correct or remove the object"
        elif x2 < x1 or y2 < y1:
            fault = f"{box} has a negative width or height. Check the order of its coordinates"
        elif max(-x1, -y1, x2 - width, y2 - height) > _ROUNDING:
            fault = (
                f"{box} reaches outside its image, which is {width} wide and {height} high. Clip "
                "the box, or scale it if the image was resized"
            )
        elif class_id % 1 or not 0 <= class_id < MAX_CLASSES:
            fault = f"the class is {class_id:g}. Give a whole number from 0 to {MAX_CLASSES - 1}"
        elif known and int(class_id) not in known:
            fault = (
                f"the class {class_id:g} is not among the data's classes. Name it, or correct it"
            )
        else:
            continue
        raise InputError(f"{where(index)}: {fault}.")
    objects[:, :CLASS] = objects[:, :CLASS].clip(0, [width, height, width, height])
    return objects.astype(np.float32)


def from_target(
    known: Collection[int] | None, target: Any, size: tuple[int, int], image: str
) -> NDArray[Any]:
    """Read torchvision's dict of "boxes" and "labels", or the list that CocoDetection gives."""
    try:
        if isinstance(target, Mapping):
            rows = _from_dict(target)
        else:
            rows = np.array(
                [coco_row(a["bbox"], a["category_id"], a.get("iscrowd")) for a in target]
            )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{image}: the truth cannot be read ({describe(error)}). Give a dict with 'boxes', "
            "M×4 as x1, y1, x2, y2 in pixels, and M numbers under 'labels'."
        ) from error
    objects = checked(rows, size, known, lambda index: f"{image}, object {index}")
    refuse_fractions(objects, image)
    return objects


def require_objects(split: WholeImageSplit, source: object) -> None:
    if not split.stored_ids:
        raise InputError(f"The test images of {source} have no objects. Give images with boxes.")


def refuse_fractions(objects: NDArray[Any], where: str) -> None:
    corners = objects[:, :CLASS]
    if (corners <= 1).all() and (corners % 1).any():
        raise InputError(
            f"{where}: all boxes lie within the first pixel, so they seem to be fractions of the "
            "image. Multiply them by its width and height."
        )


def coco_row(bbox: Sequence[float], class_id: int, is_crowd: Any) -> list[float]:
    x, y, width, height = bbox
    return [x, y, x + width, y + height, class_id, bool(is_crowd)]


def _from_dict(target: Mapping[str, Any]) -> NDArray[Any]:
    # torchvision's wrapper for CocoDetection gives only the id of an image without objects.
    if target.keys() == {"image_id"}:
        return np.zeros(0)
    boxes, labels = as_array(target["boxes"]), as_array(target["labels"]).reshape(-1)
    if (form := getattr(getattr(target["boxes"], "format", None), "name", "XYXY")) != "XYXY":
        raise ValueError(f"its boxes have the format {form}")
    if boxes.shape != (len(labels), 4) and (boxes.size or labels.size):
        raise ValueError(f"it has boxes of shape {boxes.shape} and {len(labels)} labels")
    crowd = as_array(target.get("iscrowd", np.zeros(len(labels)))) != 0
    return np.column_stack([boxes.reshape(-1, 4), labels, crowd]).astype(np.float64)
