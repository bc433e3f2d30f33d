"""Building a data set from the tables of its splits. Encoded images are read as files are."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError, short_list
from harness.data.formats.arrays import from_labelled_arrays, read_array_labels
from harness.data.formats.tables import columns
from harness.data.formats.tables.table import DataTable, ImageCell, as_numpy
from harness.data.images.image_files import from_image_files
from harness.data.labels.reading import mark_own_numbering
from harness.data.options import ReadingOptions
from harness.data.split_rows import NO_COLUMN, choose_rows
from harness.data.splits import Dataset, Indices, Labels, LazyArray

Shards = Mapping[str, Sequence[DataTable]]
"""The tables of a data set are kept under "test" and perhaps "train"."""
_CHANNELS = {"L": 1, "RGB": 3}


def from_tables(
    name: str, splits: Shards, role: str | None, options: ReadingOptions, notes: Sequence[str] = ()
) -> Dataset:
    """Build a data set. `role` is the role of the name that the tables under "test" came with."""
    splits = {key: [table for table in tables if table.rows] for key, tables in splits.items()}
    if empty := [key for key, tables in splits.items() if not tables]:
        raise InputError(f"The {empty[0]} split of {name} is empty. Give it at least one image.")
    first = splits["test"][0]
    image, image_notes = columns.find_image_column(first)
    if options.label_reader:
        splits, labels = options.label_reader.from_tables(name, splits, image, role, options)
        notes = [*notes, *image_notes]
    else:
        label, label_notes = columns.find_label_column(first, image, options)
        splits, split_notes = divide_rows(splits, [label], role, options.split_column)
        require_alike(splits, image, label)
        labels = _read_labels(name, splits, label, options)
        notes = [*notes, *split_notes, *image_notes, *label_notes]
    if columns.is_array(first.types[image]):
        arrays = {key: _ArrayColumn(tables, image).lazy() for key, tables in splits.items()}
        return from_labelled_arrays(name, arrays, labels, options, notes)
    cells = {
        key: [ImageCell(table, image, row) for table in tables for row in range(table.rows)]
        for key, tables in splits.items()
    }
    channels = options.channels or _CHANNELS.get(str(first.feature(image).get("mode")))
    return from_image_files(name, cells, labels, replace(options, channels=channels), notes)


def divide_rows(
    splits: Shards, labels: Sequence[str], role: str | None, wanted: str | None
) -> tuple[Shards, list[str]]:
    """Keep only the test rows under "test". The training rows serve if "train" is missing."""
    if wanted == NO_COLUMN:
        return splits, []
    tables = splits["test"]
    headers = dict.fromkeys(name for table in tables for name in table.types if name not in labels)
    cells = {
        h: [cell for table in tables for cell in columns.read_cells(table, h)] for h in headers
    }
    starts = [0, *accumulate(table.rows for table in tables)]
    chosen, notes = choose_rows(tables[0].name, cells, starts[-1], wanted, role)
    if len(chosen["test"]) == starts[-1]:
        return splits, notes
    parts: dict[str, list[DataTable]] = {split: [] for split in chosen}
    for split, rows in chosen.items():
        for table, start in zip(tables, starts, strict=False):
            in_table = rows[(start <= rows) & (rows < start + table.rows)]
            if len(in_table):
                parts[split].append(table.subset(in_table - start))
    return {**parts, **splits, "test": parts["test"]}, notes


def require_alike(splits: Shards, image: str, label: str) -> None:
    """Refuse tables that differ in the column of images or in this column of labels."""
    for table in (table for tables in splits.values() for table in tables):
        _require_alike(splits["test"][0], table, image, label)


def _require_alike(first: DataTable, other: DataTable, image: str, label: str) -> None:
    if missing := [column for column in (image, label) if column not in other.types]:
        raise InputError(
            f"{other.name} has no column '{missing[0]}', unlike {first.name}. Give them the same "
            "columns."
        )
    if columns.is_array(first.types[image]) != columns.is_array(other.types[image]):
        raise InputError(
            f"{first.name} and {other.name} hold their images in different forms. Use one form."
        )
    ours, theirs = (columns.class_label_names(table, label, True) or () for table in (first, other))
    if ours != theirs:
        raise InputError(
            f"{first.name} and {other.name} name their classes differently: "
            f"{short_list(ours) or 'not at all'}, and {short_list(theirs) or 'not at all'}. Give "
            "them the same ClassLabel."
        )


def _read_labels(name: str, splits: Shards, column: str, options: ReadingOptions) -> Labels:
    parts = {
        key: [columns.read_label_column(t, column) for t in tables]
        for key, tables in splits.items()
    }
    if len({(a.dtype == object, a.shape[1:]) for arrays in parts.values() for a in arrays}) > 1:
        raise InputError(f"The parts of {name} hold '{column}' in different forms. Use one form.")
    raw = {key: np.concatenate(arrays) for key, arrays in parts.items()}
    names = columns.class_label_names(splits["test"][0], column)
    labels = read_array_labels(
        raw,
        name,
        names,
        options.class_order,
        how_to_name="make the column a ClassLabel",
        numbers_may_be_names=raw["test"].dtype == object,
    )
    return mark_own_numbering(labels, names, name, options.class_order)


class _ArrayColumn:
    """An array column joins one column of several tables into a lazy array of images."""

    def __init__(self, tables: Sequence[DataTable], column: str) -> None:
        self._tables, self._column = tables, column
        self._first_rows = [0, *accumulate(table.rows for table in tables)]
        self._form: tuple[Any, ...] | None = None  # All images share one type and shape.

    def lazy(self) -> LazyArray:
        first = self._read(0, 1)
        self._form = (first.dtype, first.shape[1:])
        return LazyArray((self._first_rows[-1], *first.shape[1:]), first.dtype, self._rows)

    def _rows(self, rows: Indices) -> NDArray[Any]:
        parts = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            start, stop = int(run[0]), int(run[-1]) + 1
            while start < stop:
                parts.append(self._read(start, stop - start))
                start += len(parts[-1])
        return np.concatenate(parts)

    def _read(self, start: int, most: int) -> NDArray[Any]:
        shard = bisect_right(self._first_rows, start) - 1
        table, row = self._tables[shard], start - self._first_rows[shard]
        images = as_numpy(table.read(self._column, row, most))
        if images is None or (self._form and self._form != (images.dtype, images.shape[1:])):
            raise InputError(
                f"The arrays in the column '{self._column}' of {table.name} differ in size or "
                "type, or have gaps. Make them alike, or store them as datasets.Image, which may "
                "have any size."
            )
        return images
