"""NumPy `.npy` files of images and of labels. The images are memory-mapped a slice at a time."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.core.registry import canonical_name
from harness.data.formats.arrays import from_arrays, require_one_label_each
from harness.data.formats.npz import find_pairs, read_array_header
from harness.data.formats.stored_files import StoredFile, map_bytes
from harness.data.labels.names import read_name_array
from harness.data.limits import MAX_IMAGES, MAX_LABEL_BYTES, MAX_NPY_BYTES
from harness.data.options import ReadingOptions
from harness.data.split_rows import refuse_training_file
from harness.data.splits import Dataset, Indices, LazyArray

Pair = tuple[Path, Path]
_MASK_NAME = re.compile(r"mask|label|target|truth|(?<![a-z])(y|gt)(?![a-z])", re.IGNORECASE)
_ROWS_AT_ONCE = 64
"""The system maps up to 2 MiB around each row that is read, so this bounds memory at 128 MiB."""


class NpyFile(StoredFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, ".npy")
        if not self.head.startswith(np.lib.format.MAGIC_PREFIX):
            raise InputError(
                f"{self} is not an .npy file, but perhaps a pickle or an archive with that name. "
                "Save the array with numpy.save."
            )
        with self.opened() as file:
            self.shape, self._is_fortran, self.dtype = read_array_header(file, str(self))
            self._start = file.tell()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        stored = self.size - self._start
        if not 0 <= self.nbytes <= stored:
            raise self.unreadable(f"it is cut short: {stored:,} of {self.nbytes:,} bytes are there")

    def lazy(self) -> LazyArray:
        self._require_at_most(MAX_NPY_BYTES, "images")
        return LazyArray(self.shape, self.dtype, self._rows)

    def whole(self) -> NDArray[Any]:
        self._require_at_most(MAX_LABEL_BYTES, "labels")
        return self._mapped().copy()

    def _rows(self, rows: Indices) -> NDArray[Any]:
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        return np.concatenate([self._mapped()[part] for part in parts], dtype=self.dtype)

    def _mapped(self) -> NDArray[Any]:
        with self.opened() as file:
            content = map_bytes(file, 0, self.size)[self._start :]
            return np.ndarray(
                self.shape, self.dtype, content, order="F" if self._is_fortran else "C"
            )

    def _require_at_most(self, limit: int, what: str) -> None:
        if self.nbytes > limit or math.prod(self.shape[:1]) > MAX_IMAGES:
            raise InputError(
                f"{self} has the shape {self.shape} and takes {self.nbytes / 2**30:.1f} GiB, over "
                f"the limit of {MAX_IMAGES:,} {what} or {limit // 2**30} GiB. Save a part of it."
            )


def from_npy(
    name: str,
    pairs: Mapping[str, Pair],
    options: ReadingOptions,
    names_file: Path | None = None,
    notes: Sequence[str] = (),
) -> Dataset:
    refuse_training_file(pairs["test"][0], options.split_column)
    splits = {}
    for split, pair in pairs.items():
        images, labels = map(NpyFile, pair)
        require_one_label_each(images.shape, labels.shape, f"{images} with {labels}")
        splits[split] = images.lazy(), labels.whole()
    names = read_name_array(NpyFile(names_file).whole(), names_file) if names_file else None
    return from_arrays(name, splits, options, names, notes)


def named_pairs(paths: Sequence[Path]) -> tuple[dict[str, Pair], Path | None]:
    """Return each split's files and the file of class names, if they have .npz-style names."""
    files = {canonical_name(path.stem): path for path in paths}
    return find_pairs(files), files.get("classnames")


def pair_up(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the files of each data set. One file of labels may serve several of images."""
    pairs, names_file = named_pairs(paths)
    used = {names_file, *(path for pair in pairs.values() for path in pair)}
    is_one_set = pairs and used >= set(paths)
    return [list(paths)] if is_one_set else _pair_by_shape(paths)


def read_files(paths: Sequence[Path], options: ReadingOptions) -> Dataset:
    """Read one of the lists that `pair_up` returns."""
    pairs, names_file = named_pairs(paths)
    pairs = pairs or {"test": (paths[0], paths[1])}
    return from_npy(pairs["test"][0].stem, pairs, options, names_file)


def _without_masks(shapes: Mapping[Path, tuple[int, ...]]) -> list[Path]:
    """Return both files, unless one holds masks, as its name or its lack of colours shows."""
    masks = [path for path in shapes if _MASK_NAME.search(path.stem)]
    if len(masks) != 1:
        masks = [path for path, shape in shapes.items() if len(shape) == 3 or 1 in shape[1::2]]
    return [path for path in shapes if [path] != masks]


def _pair_by_shape(paths: Sequence[Path]) -> list[list[Path]]:
    shapes = {path: NpyFile(path).shape for path in paths}
    images = [path for path, shape in shapes.items() if len(shape) > 2]
    if len(images) == len(shapes) == 2:  # Masks have as many axes as grey images do.
        images = _without_masks(shapes)
    labels = [path for path in shapes if path not in images]
    if not images or len(labels) not in (1, len(images)):
        found = short_list(f"{path} of shape {shape}" for path, shape in shapes.items())
        raise InputError(
            f"Images and labels cannot be paired up from {found}. Give a file of images (N×H×W, "
            "N×H×W×C or N×C×H×W) and then one of labels, as in --dataset x.npy y.npy, or a folder "
            "with x_test.npy and y_test.npy."
        )
    return [[path, labels[index % len(labels)]] for index, path in enumerate(images)]
