"""Label matrices: N × labels of 1 for present, 0 for absent and −1 for unknown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.data.labels.reading import numbers_in
from harness.data.limits import MAX_LABEL_BYTES
from harness.data.splits import Indices, Labels
from harness.tasks.inputs import Claim

Where = Callable[[str, int], str]
"""Given a split and the index of an image in it, this names the image's row for a message."""
_MISTAKES = 0.02
"""Rows with several labels could be mistakes in one-hot labels up to this share. We chose it."""


def from_flags(
    raw: Mapping[str, NDArray[Any]], names: Sequence[str] | None, source: str, where: Where
) -> Labels:
    """Read N × labels numbers for each split, in which NaN stands for a blank."""
    widths = {values.shape[1] for values in raw.values()} | ({len(names)} if names else set())
    if len(widths) > 1:
        raise InputError(
            f"The splits and names of {source} differ in their number of labels: "
            f"{short_list(sorted(widths))}. Give them the same labels."
        )
    for split, values in raw.items():
        if len(wrong := np.argwhere(~(np.isin(values, (-1, 0, 1)) | np.isnan(values)))):
            row, column = wrong[0].tolist()
            raise InputError(
                f"{where(split, row)}: label {column} is {values[row, column]:g}. Give 1 for each "
                "label that is present, 0 for absent, and -1 for unknown."
            )
    has_zeros, has_negatives, has_blanks = (
        any(test(values).any() for values in raw.values())
        for test in (lambda v: v == 0, lambda v: v < 0, np.isnan)
    )
    blank, negative = -1 if has_zeros or has_negatives else 0, -1 if has_zeros else 0
    meaning = {0: "absent", -1: "unknown, and are not scored"}
    notes = [
        f"In {source}, labels that are {written} count as {meaning[value]}."
        for written, value, occurs in (
            ("blank", blank, has_blanks),
            ("-1", negative, has_negatives),
        )
        if occurs
    ]
    matrices = {
        split: np.select([np.isnan(v), v < 0], [blank, negative], v == 1).astype(np.int64)
        for split, v in raw.items()
    }
    if not (matrices["test"] == 1).any():
        raise InputError(f"No test image of {source} has a label. Mark those present with 1.")
    names = tuple(names or map(str, range(widths.pop())))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{source} has the label '{twice}' twice. Rename one.")
    return Labels(matrices, names, numbers_in(names) is None, tuple(notes))


def fits(images: int, labels: int) -> bool:
    return images * labels * np.dtype(np.int64).itemsize <= MAX_LABEL_BYTES


def zeros(images: int, labels: int, source: str) -> Indices:
    if not fits(images, labels):
        raise InputError(
            f"{source} has {images:,} images and {labels:,} labels, which is over the limit of "
            f"{MAX_LABEL_BYTES // 2**30} GiB of labels. Pass a part of it."
        )
    return np.zeros((images, labels), np.int64)


def claim_flags(values: NDArray[Any]) -> Claim:
    """Judge N × labels numbers, which a classifier could take if they were one-hot."""
    if values.ndim != 2 or values.shape[1] < 2 or values.dtype.kind not in "biuf":
        return Claim.NO
    if not (np.isin(values, (-1, 0, 1)) | np.isnan(values)).all():
        return Claim.NO
    has_several = ((values == 1).sum(1) > 1).mean() > _MISTAKES
    return Claim.YES if has_several or (values < 0).any() else Claim.MAYBE
