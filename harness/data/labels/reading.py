"""Turning labels in any common form into class indices.

Throughout, `order` is the value of --class-order, and `source` names the data in messages.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.core.errors import InputError, short_list
from harness.data.labels.names import as_text
from harness.data.limits import MAX_CLASSES
from harness.data.splits import Indices, Labels

_WHOLE_NUMBER = re.compile(r"[-+]?\d+([.,]0{1,2}|([.,]\d+)?[eE][-+]\d+|\.0+)?")
"""A spreadsheet may write a whole number as 12, 12,0 or 1.20E+01."""
_MAX_DIGITS = 100
"""Longer names are not numbers. We chose a length far below Python's limit for `int`."""
_PLACEHOLDERS = ("", "?", "??", "???", "-", "--", "–", "nan", "none", "unknown", "tbd", "todo")


def read_labels(
    raw: Mapping[str, ArrayLike],
    source: str,
    class_names: Sequence[str] | None = None,
    *,
    order: str | None = None,
    numbers_may_be_names: bool = False,
) -> Labels:
    """Return class indices. Numbers count by value, and names in sorted order over all splits.

    `numbers_may_be_names` is for folders and lists, whose numbers may be identifiers and not
    indices.
    """
    arrays = {split: np.asarray(values) for split, values in raw.items()}
    columns = {split: _as_column(array, source) for split, array in arrays.items()}
    words = sorted({word for c in columns.values() if c.dtype.kind == "U" for word in c.tolist()})
    if not all(map(_is_number, words)):
        return _from_names(columns, class_names, source)
    if numbers_may_be_names and not class_names and _are_ids(words):
        return _from_ids(columns, words, source, order)
    indices = {split: _as_indices(column, source) for split, column in columns.items()}
    top = max(int(column.max()) for column in indices.values())
    if class_names:
        if top >= len(class_names):
            raise InputError(
                f"{source}: the label {top} is out of range for {len(class_names)} class names. "
                "Number the classes from 0."
            )
        return _reorder(Labels(indices, tuple(class_names), False), order)
    widths = [array.shape[1] for array in arrays.values() if array.ndim == 2]
    labels = Labels(indices, tuple(map(str, range(max(top + 1, 2, *widths)))), False)
    present = np.unique(np.concatenate(list(indices.values()))).tolist()
    spellings = {number: str(number) for number in present} | {
        int(_parse_number(w)): w for w in words
    }
    in_text_order = sorted(spellings, key=spellings.__getitem__)
    if order == "text":
        return _renumber(labels, in_text_order, [spellings[n] for n in in_text_order])
    return replace(labels, assumed_order="number" if numbers_may_be_names and not order else None)


def read_folder_labels(
    words: Mapping[str, Sequence[str]], classes: Sequence[str], source: str, order: str | None
) -> Labels:
    """Read folder names as labels. `classes` has every class folder, even an empty one."""
    raw: dict[str, ArrayLike] = {**words, "folders": classes}
    values = [_parse_number(name) for name in classes if _is_number(name)]
    # Folders such as -1 and 123456, or 1 beside 01, cannot be the numbers of outputs.
    indices = {value for value in values if 0 <= value < MAX_CLASSES}
    if len(values) == len(classes) and len(indices) < len(classes):
        labels = _from_ids(
            {key: np.array(names) for key, names in raw.items()}, classes, source, order
        )
    else:
        labels = read_labels(raw, source, order=order, numbers_may_be_names=True)
    note = (
        f"The numbered classes of {source} count by value, for a model that has those outputs and "
        f"does not name its classes. ImageFolder sorts them as text ({short_list(classes, 4)}) "
        "and counts from 0: for a model that was trained that way, give --class-order text."
    )
    if labels.assumed_order and values != [*range(len(values))]:
        labels = replace(labels, notes=(*labels.notes, note))
    return replace(labels, by_split={key: labels.by_split[key] for key in words})


def _are_ids(words: Sequence[str]) -> bool:
    """Tell whether most numbers are too large to be outputs. A rare large one is a mistake."""
    long = [word for word in words if word.isdecimal() and _parse_number(word) >= MAX_CLASSES]
    return 2 * len(long) >= len(words) > 0


def _from_ids(
    columns: Mapping[str, NDArray[Any]], words: Sequence[str], source: str, order: str | None
) -> Labels:
    return _from_names(
        columns, sorted(words, key=_parse_number) if order == "number" else words, source
    )


def read_dataset_labels(
    raw: Mapping[str, ArrayLike], source: str, names: Sequence[str] | None, order: str | None
) -> Labels:
    """Read labels that index the data's own list of class names, as an ImageFolder's do."""
    return mark_own_numbering(read_labels(raw, source, names, order=order), names, source, order)


def mark_own_numbering(
    labels: Labels, names: Sequence[str] | None, source: str, order: str | None
) -> Labels:
    """Record that labels index class names that are themselves numbers, if that is so."""
    numbers = numbers_in(names) if names and order is None else None
    if not numbers:
        return labels
    note = (
        f"The numbered classes of {source} keep the Dataset's own labels, which count from 0 in "
        f"the order {short_list(numbers, 4)}. That fits a model trained through ImageFolder, "
        "which sorts folders as text. If each number is the model's output, give "
        '--class-order number (class_order="number" in Python).'
    )
    notes = () if numbers == [*range(len(numbers))] else (note,)
    return replace(labels, notes=(*notes, *labels.notes), assumed_order="text")


def numbers_in(names: Sequence[str]) -> list[int] | None:
    """Return the number that each name spells, if all names are distinct numbers."""
    if not all(name.isdecimal() and len(name) <= _MAX_DIGITS for name in names):
        return None
    numbers = [int(name) for name in names]
    return numbers if len(set(numbers)) == len(numbers) else None


def find_stray_word(labels: Sequence[str]) -> int | None:
    """Return the position of a word among numbers that looks like a mistake, not a class."""
    counts = Counter(labels)
    numbered = [count for label, count in counts.items() if _is_number(label)]
    words = {label: count for label, count in counts.items() if not _is_number(label)}
    if sum(numbered) < sum(words.values()) or len(numbered) < len(words):
        return None
    rare = max(1, min(numbered) / 2)
    strays = (w for w, count in words.items() if count <= rare or w.lower() in _PLACEHOLDERS)
    return next(map(labels.index, strays), None)


def refuse_counting_from_one(labels: Labels, source: str, how_to_name: str) -> None:
    """Refuse the labels 1…K, which would add an empty class 0 or shift every class by one."""
    values = np.concatenate(list(labels.by_split.values()))
    top = int(values.max())
    if top > 1 and len(values) >= 2 * top and set(values.tolist()) == set(range(1, top + 1)):
        raise InputError(
            f"{source}: the labels run from 1 to {top}, but classes are numbered from 0, so {top} "
            "is out of range. Subtract 1 (in SVHN's raw files, change 10 to 0). If class 0 is "
            f"just absent, {how_to_name} that names every class."
        )


def _from_names(
    columns: Mapping[str, NDArray[Any]], class_names: Sequence[str] | None, source: str
) -> Labels:
    texts = {split: column.astype(str) for split, column in columns.items()}
    names = list(class_names or sorted(set().union(*(c.tolist() for c in texts.values()))))
    indices = {split: _look_up(column, names, source) for split, column in texts.items()}
    words = [name for name in names if not _is_number(name)]
    if class_names or 2 * len(words) > len(names):
        return Labels(indices, tuple(names), True)
    note = (
        f"{source} has numbered classes beside {short_list(words)}, so all count as names, in text "
        f"order: {short_list(names)}. If the numbers are the model's outputs, remove the other "
        "labels."
    )
    return Labels(indices, tuple(names), True, (note,))


def _reorder(labels: Labels, order: str | None) -> Labels:
    """Put classes whose names are numbers in the order that the user asked for."""
    names, numbers = labels.class_names, numbers_in(labels.class_names)
    if order is None or numbers is None:
        return labels
    if order == "text":
        return _renumber(labels, np.argsort(names).tolist(), sorted(names))
    if max(numbers) >= MAX_CLASSES:
        rising = sorted(range(len(names)), key=numbers.__getitem__)
        return _renumber(labels, rising, [names[index] for index in rising])
    by_value = {split: np.array(numbers)[column] for split, column in labels.by_split.items()}
    return Labels(by_value, tuple(map(str, range(max(numbers) + 1))), False)


def _renumber(labels: Labels, old_labels: Sequence[int], names: Sequence[str]) -> Labels:
    """Return labels in which class i is the one that had the label `old_labels[i]`."""
    new = np.zeros(max(old_labels) + 1, np.int64)
    new[list(old_labels)] = np.arange(len(old_labels))
    return Labels({key: new[old] for key, old in labels.by_split.items()}, tuple(names), False)


def _as_column(array: NDArray[Any], source: str) -> NDArray[Any]:
    """Return one number or string for each image, from N, N×1 or one-hot labels."""
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise InputError(
                f"{source}: labels of shape {array.shape} are not one-hot. "
                "Give one class for each image, or --task multi-label if an image may have several."
            )
        return np.asarray(array.argmax(1))
    if array.ndim == 0 or array.size != len(array):
        raise InputError(f"{source}: labels have the shape {array.shape}. Give one for each image.")
    column = array.reshape(-1)
    if column.dtype.kind in "biuf":
        return column
    return np.array([as_text(word) for word in column.tolist()])


def _is_number(word: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(word))


def _parse_number(word: str) -> float:
    return float(word.replace(",", "."))


def _as_indices(column: NDArray[Any], source: str) -> Indices:
    if column.dtype.kind == "U":
        column = np.array([_parse_number(word) for word in column.tolist()])
    values = column.astype(np.float64)
    wrong = (values != np.round(values)) | (values < 0) | (values >= MAX_CLASSES)
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(
            f"{source}: the label {values[index]:g} of image {index} is out of range. Labels are "
            f"whole numbers from 0 to {MAX_CLASSES - 1}, or class names; remove unlabelled images."
        )
    return values.astype(np.int64)


def _look_up(column: NDArray[Any], names: list[str], source: str) -> Indices:
    index = {name: number for number, name in enumerate(names)}
    if unknown := sorted(set(column.tolist()) - index.keys()):
        raise InputError(
            f"{source}: the labels {short_list(unknown)} are not in 'class_names'. Add them."
        )
    return np.array([index[word] for word in column.tolist()], np.int64)
