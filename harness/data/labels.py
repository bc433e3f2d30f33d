"""Labels in any common form, as class indices."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.core.errors import InputError, some
from harness.data.limits import MAX_CLASSES
from harness.data.splits import Indices

_WHOLE_NUMBER = re.compile(r"[-+]?\d+([.,]0{1,2}|([.,]\d+)?[eE][-+]\d+|\.0+)?")


@dataclass(frozen=True)
class Labels:
    by_split: dict[str, Indices]
    class_names: tuple[str, ...]
    are_names: bool


def read_labels(
    raw: dict[str, ArrayLike], source: str, class_names: Sequence[str] | None = None
) -> Labels:
    """Numbers index classes by value. Names are indexed in sorted order, over all splits."""
    arrays = {split: np.asarray(values) for split, values in raw.items()}
    widths = [array.shape[1] for array in arrays.values() if array.ndim == 2]
    columns = {split: _column(array, source) for split, array in arrays.items()}
    worded = any(column.dtype.kind == "U" for column in columns.values())
    if worded:
        columns = {split: column.astype(str) for split, column in columns.items()}
        names = list(class_names or sorted(set().union(*(c.tolist() for c in columns.values()))))
        indices = {split: _look_up(column, names, source) for split, column in columns.items()}
    else:
        indices = {split: _whole(column, source) for split, column in columns.items()}
        top = max(int(column.max()) for column in indices.values())
        if class_names and top >= len(class_names):
            raise InputError(
                f"{source}: the label {top} is out of range for {len(class_names)} class names. "
                "Number the classes from 0."
            )
        names = list(class_names or map(str, range(max(top + 1, 2, *widths))))
    return Labels(indices, tuple(names), worded)


def refuse_counting_from_one(labels: Labels, source: str) -> None:
    """Labels 1…K would silently add an empty class 0, or shift every class by one."""
    values = np.concatenate(list(labels.by_split.values()))
    top = int(values.max())
    if top > 1 and len(values) >= 2 * top and set(values.tolist()) == set(range(1, top + 1)):
        raise InputError(
            f"{source}: the labels run from 1 to {top}, but classes are numbered from 0, so {top} "
            "is out of range. Subtract 1 (in SVHN's raw files, change 10 to 0). If class 0 is "
            "just absent, add an array 'class_names' that names every class."
        )


def _column(array: NDArray[Any], source: str) -> NDArray[Any]:
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise InputError(
                f"{source}: labels of shape {array.shape} are not one-hot. "
                "Give one class for each image."
            )
        return np.asarray(array.argmax(1))
    if array.ndim == 0 or array.size != len(array):
        raise InputError(f"{source}: labels have the shape {array.shape}. Give one for each image.")
    column = array.reshape(-1)
    if column.dtype.kind in "biuf":
        return column
    words = [
        unicodedata.normalize(
            "NFC", word.decode() if isinstance(word, bytes) else str(word)
        ).strip()
        for word in column.tolist()
    ]
    try:
        return np.array([_number(word) for word in words])
    except ValueError:
        return np.array(words)


def _number(word: str) -> float:
    if not _WHOLE_NUMBER.fullmatch(word):
        raise ValueError(word)
    return float(word.replace(",", "."))


def _whole(column: NDArray[Any], source: str) -> Indices:
    values = column.astype(np.float64)
    wrong = (values != np.round(values)) | (values < 0) | (values >= MAX_CLASSES)
    if wrong.any():
        at = int(wrong.argmax())
        raise InputError(
            f"{source}: the label {values[at]:g} of image {at} is out of range. Labels are whole "
            f"numbers from 0 to {MAX_CLASSES - 1}, or class names; remove unlabelled images."
        )
    return values.astype(np.int64)


def _look_up(column: NDArray[Any], names: list[str], source: str) -> Indices:
    index = {name: number for number, name in enumerate(names)}
    if unknown := sorted(set(column.tolist()) - index.keys()):
        raise InputError(
            f"{source}: the labels {some(unknown)} are not in 'class_names'. Add them."
        )
    return np.array([index[word] for word in column.tolist()], np.int64)
