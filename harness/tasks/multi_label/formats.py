"""Reading several labels for each image from arrays, tables and CSV lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness.core.errors import InputError, short_list
from harness.data.formats import headers
from harness.data.formats.csv import lists
from harness.data.formats.csv.columns import Columns, find_header, find_image_column
from harness.data.formats.csv.rows import Row, read_csv_rows
from harness.data.formats.stored_files import read_head
from harness.data.formats.tables.columns import class_label_names
from harness.data.formats.tables.dataset import Shards, divide_rows, require_alike
from harness.data.formats.tables.table import DataTable, nesting
from harness.data.images.image_files import from_image_files
from harness.data.labels.names import header_key
from harness.data.options import ReadingOptions
from harness.data.splits import Dataset, Labels
from harness.tasks.multi_label import columns, label_lists, matrices
from harness.tasks.multi_label.columns import Cells, Choice


class MultiLabelReader:
    """The usual readers find the images and the splits, and ask this one for the labels."""

    def from_arrays(
        self, raw: Mapping[str, Any], name: str, class_names: Sequence[str] | None
    ) -> Labels | None:
        if any(len({np.shape(row) for row in rows}) > 1 for rows in raw.values()):
            raise InputError(
                f"The images of {name} differ in their number of labels. Give each a vector with a "
                "0 or a 1 for every label."
            )
        arrays = {split: np.asarray(rows) for split, rows in raw.items()}
        if any(array.ndim != 2 or array.dtype.kind not in "biuf" for array in arrays.values()):
            return None
        if (test := arrays["test"]).shape[1] == 1 and (
            test.max() > 1 or len(class_names or ()) > 1
        ):
            return None
        return matrices.from_flags(
            arrays, class_names, name, lambda split, row: f"{name}, {split} image {row}"
        )

    def from_tables(
        self, name: str, splits: Shards, image: str, role: str | None, options: ReadingOptions
    ) -> tuple[Shards, Labels]:
        choice = choose_in_tables(splits["test"], image, options)
        splits, notes = divide_rows(splits, choice.headers, role, options.split_column)
        for header in choice.headers:
            require_alike(splits, image, header)

        def where(split: str, row: int) -> str:
            table, row = [(t, index) for t in splits[split] for index in range(t.rows)][row]
            return f"{table.name}, row {table.original_row(row)}"

        cells = {split: _cells(tables, choice.headers) for split, tables in splits.items()}
        names = class_label_names(splits["test"][0], choice.headers[0], in_lists=True)
        labels = _read(choice, cells, names, name, where)
        return splits, replace(labels, notes=(*notes, *choice.notes, *labels.notes))


def choose_in_tables(tables: Sequence[DataTable], image: str, options: ReadingOptions) -> Choice:
    first = tables[0]
    expected = (*columns.LIST_HEADERS, header_key(options.label_column or ""))

    def is_small(header: str) -> bool:
        """Tell whether a column could hold labels. A list of floats is mostly an embedding."""
        depth, values = nesting(first.types[header])
        is_vector = depth and pa.types.is_floating(values) and header_key(header) not in expected
        return depth < 2 and not (
            is_vector or pa.types.is_nested(values) or "binary" in str(values)
        )

    shared = [h for h in first.types if h != image and all(h in table.types for table in tables)]
    choice = columns.choose(_cells(tables, [*filter(is_small, shared)]), options, first.name)
    is_class = len(choice.headers) == 1 and class_label_names(first, choice.headers[0])
    return replace(choice, are_flags=False) if is_class else choice


def _cells(tables: Sequence[DataTable], wanted: Sequence[str]) -> Cells:
    return {h: [cell for table in tables for cell in table.whole(h).to_pylist()] for h in wanted}


def choose_in_csv(
    all_rows: Sequence[Row], options: ReadingOptions, path: Path
) -> tuple[Columns, Choice]:
    above, rows = lists.titles_and_entries(all_rows)
    keys = [header_key(options.label_column)] if options.label_column else headers.LABEL_HEADERS
    header = find_header(above, keys, rows[0].image_column or 0)
    image, paths, notes = find_image_column(header, rows[0], path)
    filled = {column for row in (header, *rows) for column, cell in enumerate(row.cells) if cell}
    # Beyond the header, a cell is the rest of a list that lacks its quotation marks.
    others = [c for c in sorted(filled - {*paths}) if header.cell(c) or not header.cells]
    positions = {header.title(column): column for column in others}
    if len(positions) < len(others):
        raise InputError(f"{path} has two columns of one name. Rename one.")
    table = {title: [row.cell(column) for row in rows] for title, column in positions.items()}
    choice = columns.choose(table, options, path.name)
    chosen = tuple(positions[title] for title in choice.headers)
    return Columns(header, image, chosen, (*notes, *choice.notes)), choice


def from_csv(path: Path, options: ReadingOptions) -> Dataset:
    read_head(path)
    all_rows = read_csv_rows(path)
    found, choice = choose_in_csv(all_rows, options, path)
    files, splits, notes = lists.list_entries(all_rows, found, options, path)
    if choice.are_flags:
        _refuse_short_rows([row for rows in splits.values() for row in rows], found.labels, path)
    names = [found.header.cell(column) or str(n) for n, column in enumerate(found.labels)]
    cells = {
        split: {n: [row.cell(c) for row in rows] for n, c in zip(names, found.labels, strict=True)}
        for split, rows in splits.items()
    }
    labels = _read(
        choice, cells, None, path.name, lambda split, row: f"{path}, line {splits[split][row].line}"
    )
    return from_image_files(path.stem, files, labels, options, notes)


def _refuse_short_rows(rows: Sequence[Row], labels: Sequence[int], path: Path) -> None:
    """Refuse a row that lacks a cell among 0s and 1s, since the labels after it have shifted."""
    short = [row.line for row in rows if len(row.cells) <= max(labels)]
    if short and any(row.cell(column) in ("0", "-1") for row in rows for column in labels):
        raise InputError(
            f"{path}, line {short_list(short)}: there are fewer cells than columns. Give every "
            "label a cell."
        )


def _read(
    choice: Choice,
    cells: Mapping[str, Cells],
    names: Sequence[str] | None,
    source: str,
    where: matrices.Where,
) -> Labels:
    if choice.are_flags:
        return columns.read_flags(cells, source, where)
    only = {split: next(iter(table.values())) for split, table in cells.items()}
    return label_lists.read_lists(only, names, source, where)
