"""CSV lists of `path,label`."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.formats.csv import one_hot
from harness.data.formats.csv.columns import Columns, find_columns
from harness.data.formats.csv.rows import Row, read_csv_rows
from harness.data.labels.reading import (
    find_stray_word,
    numbers_in,
    read_dataset_labels,
    read_labels,
)
from harness.data.options import ReadingOptions
from harness.data.split_names import role_of_file
from harness.data.split_rows import choose_rows
from harness.data.splits import Labels

NO_LABEL = ("", "n/a", "#n/a", "na", "nan", "null", "<na>")
SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#{3,}|Err:\d+")


def list_csv(
    path: Path, options: ReadingOptions
) -> tuple[dict[str, list[Path]], Labels, list[str]]:
    """Return the image paths of each split, their labels, and notes."""
    all_rows = read_csv_rows(path)
    columns = find_columns(*titles_and_entries(all_rows), options, path)
    paths, splits, notes = list_entries(all_rows, columns, options, path)
    read = _one_hot_labels if len(columns.labels) > 1 else _column_labels
    return paths, read(splits, columns, path, options.class_order), notes


def titles_and_entries(all_rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Return the rows above the first that names an image, and all those that name one."""
    rows = [row for row in all_rows if not row.is_comment]
    image_rows = [row for row in rows if row.image_column is not None]
    return [row for row in rows if row.line < image_rows[0].line], image_rows


def list_entries(
    all_rows: Sequence[Row], columns: Columns, options: ReadingOptions, path: Path
) -> tuple[dict[str, list[Path]], dict[str, list[Row]], list[str]]:
    """Return the image paths and the rows of each split, and notes."""
    rows = [row for row in all_rows if not row.is_comment]
    above, image_rows = titles_and_entries(rows)
    _refuse_broken_first_rows(above, image_rows, columns, path)
    entries = [row for row in rows[len(above) :] if not _is_remark(row, columns)]
    _refuse_extra_cells(entries, columns, path)

    cells = _cells_by_header(entries, columns)
    role = role_of_file(path)
    chosen, notes = choose_rows(path.name, cells, len(entries), options.split_column, role)
    notes += [*columns.notes, *_skipped_line_notes(all_rows, entries, columns, path)]
    splits = {split: [entries[index] for index in indices] for split, indices in chosen.items()}
    files = {row.line: _locate(row, columns.image, path) for s in splits.values() for row in s}
    splits["test"], repeat_notes = _drop_repeats(splits["test"], files, columns, path)
    paths = {split: [files[row.line] for row in part] for split, part in splits.items()}
    return paths, splits, notes + repeat_notes


def _cells_by_header(rows: Sequence[Row], columns: Columns) -> dict[str, list[str]]:
    """Return the cells of each column except the labels. A repeated header becomes a number."""
    cells: dict[str, list[str]] = {}
    for column in range(max(len(row.cells) for row in rows)):
        if column not in columns.labels:
            title = columns.header.title(column)
            cells[str(column + 1) if title in cells else title] = [row.cell(column) for row in rows]
    return cells


def _drop_repeats(
    rows: Sequence[Row], files: Mapping[int, Path], columns: Columns, path: Path
) -> tuple[list[Row], list[str]]:
    """Return the first row of each image, and a note on the others."""
    first: dict[Path, Row] = {}
    repeated = []
    for row in rows:
        earlier = first.setdefault(files[row.line], row)
        if earlier is row:
            continue
        if any(_spelling(row.cell(c)) != _spelling(earlier.cell(c)) for c in columns.labels):
            raise InputError(
                f"{path}, line {row.line}: '{row.cell(columns.image)}' has another label on line "
                f"{earlier.line}, but an image must have exactly one class. Remove one row. "
                "For --task multi-label, list all of an image's labels in one row."
            )
        repeated.append(files[row.line].name)
    note = f"{path.name} has several rows for {short_list(repeated)}, and each image counts once."
    return [*first.values()], [note] if repeated else []


def _one_hot_labels(
    splits: Mapping[str, Sequence[Row]], columns: Columns, path: Path, order: str | None
) -> Labels:
    names = one_hot.class_names(columns.header, columns.labels, path)
    raw = {
        split: [one_hot.class_of(row, columns.labels, path) for row in rows]
        for split, rows in splits.items()
    }
    labels = read_dataset_labels(raw, path.stem, names, order)
    return replace(labels, are_names=numbers_in(names) is None)


def _column_labels(
    splits: Mapping[str, Sequence[Row]], columns: Columns, path: Path, order: str | None
) -> Labels:
    rows = sorted(row for part in splits.values() for row in part)
    spellings: dict[str, str] = {}
    words = {}
    for row in rows:
        cell = row.cell(columns.labels[0])
        if cell.lower() in NO_LABEL or SPREADSHEET_ERROR.fullmatch(cell):
            found = f", but '{cell}'" if cell else ""
            raise InputError(
                f"{path}, line {row.line}: there is no label{found}. Add it, or remove the row."
            )
        words[row.line] = spellings.setdefault(_spelling(cell), cell)
    if order != "text" and (stray := find_stray_word([*words.values()])) is not None:
        line = rows[stray].line
        raise InputError(
            f"{path}, line {line}: the label '{words[line]}' stands among whole numbers. Correct "
            "it, or remove the row. If it is a class, give --class-order text."
        )
    raw = {split: [words[row.line] for row in part] for split, part in splits.items()}
    return read_labels(raw, path.stem, order=order, numbers_may_be_names=True)


def _spelling(cell: str) -> str:
    """Return a spelling under which "Cat" and "cat." are equal. Single letters keep their case."""
    word = unicodedata.normalize("NFKC", cell)
    return word.casefold().rstrip(".") if len(word) > 1 else word


def _refuse_broken_first_rows(
    above: Sequence[Row], image_rows: Sequence[Row], columns: Columns, path: Path
) -> None:
    """Refuse a first entry with a broken path, which would otherwise pass for a title."""
    header, label = columns.header, columns.labels[0]
    labels = {row.cell(label) for row in image_rows} - {""}
    for row in above:
        # A header may look like labels, since pandas numbers unnamed and one-hot columns 0, 1, ….
        is_numbering = row.filled == [str(number) for number in range(len(row.filled))]
        if row.line < header.line or is_numbering or (row is header and len(columns.labels) > 1):
            continue
        has_path = row is not header and re.search(r"\w[./\\]\w", row.cell(columns.image))
        if row.cell(label) in labels or (header.cells and has_path and row.cell(label)):
            raise _no_image_error(row, columns.image, path)


def _refuse_extra_cells(rows: Sequence[Row], columns: Columns, path: Path) -> None:
    width = max(len(columns.header.cells or rows[0].cells), max(columns.labels) + 1)
    if longer := [row.line for row in rows if any(row.cells[width:])]:
        raise InputError(
            f"{path}, line {short_list(longer)}: there are more cells than columns, so the label "
            "may be cut short. Give each image one label, and put a cell that holds the delimiter "
            "in quotation marks."
        )


def _is_remark(row: Row, columns: Columns) -> bool:
    """Tell a repeated header, a total or a line of prose from a row with a broken path."""
    if row.image_column is not None:
        return False
    prose = len(row.filled) == 1 and " " in row.filled[0]
    total = row.filled[0].lower().rstrip(":") in ("total", "sum", "count")
    return prose or total or row.cells == columns.header.cells


def _skipped_line_notes(
    rows: Sequence[Row], entries: Sequence[Row], columns: Columns, path: Path
) -> list[str]:
    read = {row.line for row in entries}
    skipped = [row for row in rows if row.line not in read and row.cells != columns.header.cells]
    lines = short_list(f"line {row.line} ({row.filled[0][:30]!r})" for row in skipped)
    note = f"These lines of {path.name} were skipped as titles or remarks: {lines}."
    return [note] if skipped else []


def _locate(row: Row, column: int, listing: Path) -> Path:
    """Return a row's image file. Systems differ in their slashes and in how they store accents."""
    written = row.cell(column).replace("\\", "/")
    for form in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))):
        if (candidate := listing.parent / form).is_file():
            return candidate
    raise _no_image_error(row, column, listing)


def _no_image_error(row: Row, column: int, listing: Path) -> InputError:
    return InputError(
        f"{listing}, line {row.line}: there is no image at '{row.cell(column)}'. Paths are "
        "absolute, or relative to the folder of the list, and end in the file's suffix."
    )
