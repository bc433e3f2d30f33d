"""A live Hugging Face `Dataset` or `DatasetDict`. The `datasets` package is never imported."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from torch.utils.data import Subset

from harness.core.errors import InputError, short_list
from harness.data.formats.arrays import as_array
from harness.data.formats.headers import IMAGE_HEADERS, LABEL_HEADERS, matching_headers
from harness.data.formats.pytorch.datasets import from_torch
from harness.data.formats.tables import columns
from harness.data.formats.tables.dataset import divide_rows, from_tables
from harness.data.formats.tables.table import DataTable, ImageCell, plain_array
from harness.data.options import ReadingOptions
from harness.data.split_names import choose_splits, role_of
from harness.data.splits import Dataset, Indices

_NAME = "dataset"
_DATASET_MODULE = "datasets.arrow_dataset"
_STREAM_MODULE = "datasets.iterable_dataset"
_ROWS_AT_ONCE = 1000
"""One read copies at most this many rows. We chose it to bound the memory of a read."""


def is_hugging_face(part: Any) -> bool:
    """Tell whether this is a Hugging Face Dataset, perhaps inside a torch `Subset`."""
    return _comes_from(_unwrap_subsets(part)[0], _DATASET_MODULE, _STREAM_MODULE)


def from_hugging_face(
    parts: Mapping[Any, Any], are_named: bool, options: ReadingOptions, notes: Sequence[str]
) -> Dataset:
    """Build a data set from a Dataset for each split. Their names are ours unless `are_named`."""
    named = {str(name): part for name, part in parts.items()}
    if any(_comes_from(_unwrap_subsets(part)[0], _STREAM_MODULE) for part in named.values()):
        raise InputError(
            "A streaming IterableDataset cannot be read by index. Load it without streaming=True, "
            "or keep some rows: Dataset.from_list(list(stream.take(1000)), stream.features)."
        )
    chosen, unused = choose_splits(named, "The DatasetDict", lambda name: f"dataset[{name!r}]")
    notes = [*notes, *unused]
    role = role_of(chosen["test"]) if are_named else None
    tables = {
        split: _LiveTable(named[name], f"the {name} split" if are_named else "the Dataset")
        for split, name in chosen.items()
    }
    shards = {key: [table] for key, table in tables.items()}
    if not any(table.is_transformed for table in tables.values()):
        return from_tables(_NAME, shards, role, options, notes)
    items = {key: _TransformedItems(table, options) for key, table in tables.items()}
    rows, split_notes = divide_rows(shards, [items["test"].label], role, options.split_column)
    if rows is not shards:
        items = {key: _TransformedItems(cast(_LiveTable, t), options) for key, (t,) in rows.items()}
    notes += split_notes
    notes += [note for transformed in items.values() for note in transformed.notes]
    return from_torch(_NAME, items, options, notes)


class _LiveTable(DataTable):
    """This table holds a Dataset's stored values. A format such as "torch" only changes types."""

    def __init__(self, part: Any, name: str) -> None:
        self.dataset, chosen = _unwrap_subsets(part)
        self.indices = np.arange(len(self.dataset)) if chosen is None else chosen
        form = self.dataset.format
        reader = type(self.dataset).__getitem__
        self.is_transformed = form["type"] == "custom" or reader.__module__ != _DATASET_MODULE
        self._stored = self.dataset.with_format("arrow")
        bases = type(self.dataset).__mro__
        self._base_class: Any = next(base for base in bases if base.__module__ == _DATASET_MODULE)
        shows_all = self.is_transformed or form["output_all_columns"]
        fields = [f for f in self._stored.data.schema if shows_all or f.name in form["columns"]]
        features = self.dataset.features.to_dict()
        super().__init__(name, len(self.indices), pa.schema(fields), features, (Path(),))

    def read(self, column: str, start: int, most: int) -> Any:
        rows = self.indices[start : start + min(most, _ROWS_AT_ONCE)].tolist()
        return plain_array(self._base_class.__getitem__(self._stored, rows).column(column))

    def whole(self, column: str) -> Any:
        one_column = self._stored.select_columns([column])  # The images need not be copied.
        return plain_array(
            self._base_class.__getitem__(one_column, self.indices.tolist()).column(column)
        )

    def subset(self, rows: Indices) -> DataTable:
        part = copy.copy(self)
        part.indices, part.rows = self.indices[rows], len(rows)
        return part

    def original_row(self, row: int) -> int:
        return int(self.indices[row])


class _TransformedItems:
    """The user's transform makes these (image, label) pairs, which are read as a torch Dataset."""

    def __init__(self, table: _LiveTable, options: ReadingOptions) -> None:
        self.indices = table.indices
        self.rows = table.dataset if table.is_transformed else table.dataset.with_format(None)
        if not table.rows:
            raise InputError(f"Nothing is left in {table.name}. Give it at least one image.")
        for column in table.types:
            feature = table.feature(column)
            if feature.get("_type") == "Image" and feature.get("decode", True):
                for row in range(table.rows):
                    # Reading the cell refuses a URL, which `datasets` would fetch.
                    ImageCell(table, column, row).content()
        keys = list(self.rows[int(self.indices[0])])
        # A key that the transform added is preferred to a stored column.
        added = [key for key in keys if key not in table.types]
        image = _find_key(added, IMAGE_HEADERS) or _find_key(keys, IMAGE_HEADERS)
        self.image = image or columns.find_image_column(table)[0]
        label = options.label_column or _find_key(added, LABEL_HEADERS)
        self.notes: list[str] = []
        if not label:
            label, self.notes = columns.find_label_column(table, self.image, options)
        self.label = label
        if self.image not in keys or self.label not in keys:
            raise InputError(
                f"The transform of {table.name} gives {short_list(map(repr, keys))}. Let it give "
                f"'{self.image}' and '{self.label}'."
            )
        if unread := [key for key in added if key not in (self.image, self.label)]:
            self.notes.append(
                f"The transform of {table.name} adds {short_list(map(repr, unread))}, but the "
                f"images come from '{self.image}' and the labels from '{self.label}'."
            )
        self.classes = self._class_names(table)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        item = self.rows[int(self.indices[index])]
        return item[self.image], item[self.label]

    def _class_names(self, table: DataTable) -> tuple[str, ...] | None:
        """Return the names of the stored column whose labels the transform leaves unchanged."""
        named = [column for column in table.types if columns.class_label_names(table, column)]
        for column in [self.label] if self.label in named else named:
            stored, rows = np.unique(table.whole(column).fill_null(-1), return_index=True)
            if [as_array(self[row][1]).tolist() for row in rows] == stored.tolist():
                return columns.class_label_names(table, column)
        if named:
            self.notes.append(
                f"The transform of {table.name} changes the labels, so they are taken as the "
                "numbers of the model's outputs, and the ClassLabel's names are not used."
            )
        return None


def _find_key(keys: list[str], usual: tuple[str, ...]) -> str | None:
    return next(iter(matching_headers(keys, usual)), None)


def _unwrap_subsets(part: Any) -> tuple[Any, Indices | None]:
    """Return the Dataset inside any `Subset`s, and the rows that they select, if any."""
    if type(part) is not Subset:
        return part, None
    inner, rows = _unwrap_subsets(part.dataset)
    chosen = np.asarray(part.indices, np.int64)
    return inner, chosen if rows is None else rows[chosen]


def _comes_from(part: Any, *modules: str) -> bool:
    return any(kind.__module__ in modules for kind in type(part).__mro__)
