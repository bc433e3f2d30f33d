"""CSV lists of `path,label`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.csv_columns import Columns, find_columns
from harness.data.csv_rows import Row, read_rows
from harness.data.folders import ANY_SPLIT_NAME, SPLIT_NAMES, Listing
from harness.data.labels import find_stray_word
from harness.data.options import ReadingOptions

_NO_LABEL = ("", "n/a", "#n/a", "na", "nan", "null", "<na>")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#{3,}|Err:\d+")


def list_csv(path: Path, options: ReadingOptions) -> tuple[dict[str, Listing], list[str]]:
    """The (path, label) pairs of each split, and notes. Paths are relative to the list."""
    everything = read_rows(path)
    rows = [row for row in everything if not row.is_comment]
    pictured = [row for row in rows if row.image_column is not None]
    above = [row for row in rows if row.line < pictured[0].line]
    columns = find_columns(above, pictured, options.label_column, path)
    _refuse_broken_first_rows(above, pictured, columns, path)
    entries = [row for row in rows[len(above) :] if not _is_remark(row, columns)]
    labels = _labels(entries, columns, path, any_word=options.class_order == "text")
    groups: dict[str, Listing] = {}
    for row, label in zip(entries, labels, strict=True):
        group = "test" if columns.split is None else _spelling(row.cell(columns.split)).lower()
        if group not in ANY_SPLIT_NAME:
            raise InputError(
                f"{path}, line {row.line}: the split '{group}' must be train, val or test."
            )
        groups.setdefault(group, []).append((_locate(row, columns.image, path), label))
    used = {
        split: found[0]
        for split, names in SPLIT_NAMES.items()
        if (found := [name for name in names if name in groups])
    }
    if "test" not in used:
        raise InputError(f"{path} has no test rows. Mark some as test in its split column.")
    listings = {split: groups[name] for split, name in used.items()}
    notes = [*columns.notes, *_notes_on_lines(everything, entries, columns, path)]
    if unused := [f"{len(groups[name])} '{name}'" for name in groups if name not in used.values()]:
        notes.append(
            f"{path.name} is evaluated on its '{used['test']}' rows, and the "
            f"{short_list(unused)} rows are not used. Change the split column to use them."
        )
    counts = Counter(file for file, _ in listings["test"])
    if repeated := [file.name for file, count in counts.items() if count > 1]:
        notes.append(
            f"{path.name} has several rows for {short_list(repeated)}, and each row counts."
        )
    return listings, notes


def _labels(rows: Sequence[Row], columns: Columns, path: Path, any_word: bool) -> list[str]:
    spellings: dict[str, str] = {}
    labels = []
    for row in rows:
        cell = row.cell(columns.label)
        if cell.lower() in _NO_LABEL or _SPREADSHEET_ERROR.fullmatch(cell):
            found = f", but '{cell}'" if cell else ""
            raise InputError(
                f"{path}, line {row.line}: there is no label{found}. Add it, or remove the row."
            )
        labels.append(spellings.setdefault(_spelling(cell), cell))
    if not any_word and (stray := find_stray_word(labels)) is not None:
        raise InputError(
            f"{path}, line {rows[stray].line}: the label '{labels[stray]}' stands among whole "
            "numbers. Correct it, or remove the row. If it is a class, give --class-order text."
        )
    return labels


def _spelling(cell: str) -> str:
    """Typed by hand, "Cat" and "cat." are one class. Single letters keep their case."""
    word = unicodedata.normalize("NFKC", cell)
    return word.casefold().rstrip(".") if len(word) > 1 else word


def _refuse_broken_first_rows(
    above: Sequence[Row], pictured: Sequence[Row], columns: Columns, path: Path
) -> None:
    """A row with a broken path at the top would pass for a title or a header."""
    labels = {row.cell(columns.label) for row in pictured} - {""}
    for row in above:
        is_below_header = columns.header is None or row.line >= columns.header.line
        # pandas heads unnamed columns 0 and 1.
        is_numbering = row.filled == [str(number) for number in range(len(row.filled))]
        if is_below_header and not is_numbering and row.cell(columns.label) in labels:
            raise _no_image(row, columns.image, path)


def _is_remark(row: Row, columns: Columns) -> bool:
    """A repeated header, a total or a line of prose, as opposed to a row with a broken path."""
    if row.image_column is not None:
        return False
    prose = len(row.filled) == 1 and " " in row.filled[0]
    total = row.filled[0].lower().rstrip(":") in ("total", "sum", "count")
    return prose or total or _is_header(row, columns)


def _is_header(row: Row, columns: Columns) -> bool:
    return columns.header is not None and row.cells == columns.header.cells


def _notes_on_lines(
    rows: Sequence[Row], entries: Sequence[Row], columns: Columns, path: Path
) -> Iterator[str]:
    read = {row.line for row in entries}
    skipped = [row for row in rows if row.line not in read and not _is_header(row, columns)]
    if skipped:
        lines = short_list(f"line {row.line} ({row.filled[0][:30]!r})" for row in skipped)
        yield f"These lines of {path.name} were skipped as titles or remarks: {lines}."
    width = len((columns.header or entries[0]).cells)
    if longer := [row.line for row in entries if any(row.cells[max(width, columns.label + 1) :])]:
        yield (
            f"{path.name} has more cells than columns on line {short_list(longer)}, and the extra "
            "cells are not read. Put a label that holds the delimiter in quotation marks."
        )


def _locate(row: Row, column: int, listing: Path) -> Path:
    written = row.cell(column).replace("\\", "/")
    for form in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))):
        if (candidate := listing.parent / form).is_file():
            return candidate
    raise _no_image(row, column, listing)


def _no_image(row: Row, column: int, listing: Path) -> InputError:
    return InputError(
        f"{listing}, line {row.line}: there is no image at '{row.cell(column)}'. Paths are "
        "absolute, or relative to the folder of the list, and end in the file's suffix."
    )
