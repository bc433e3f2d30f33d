"""Splitting a CSV list into rows and cells, however a person or a spreadsheet saved it."""

import csv
import io
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from harness.core.errors import InputError
from harness.data.formats.folders import IMAGE_SUFFIXES, is_image_path
from harness.data.labels.names import header_key
from harness.data.limits import MAX_CSV_BYTES
from harness.data.text import read_text

LIST_SUFFIXES = (".csv", ".tsv", ".txt")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def image_column(self) -> int | None:
        return next(
            (column for column, cell in enumerate(self.cells) if is_local_image(cell)), None
        )

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def key(self, column: int) -> str:
        return header_key(self.cell(column))

    def title(self, column: int) -> str:
        """Return a header's cell, or the column's number from 1 if that cell is blank."""
        return self.cell(column) or str(column + 1)


NO_HEADER = Row(0, [])


def read_csv_rows(path: Path, most_lines: int | None = None) -> list[Row]:
    """Return the rows that hold text, split at the delimiter that sets most image paths apart."""
    text = read_text(path, MAX_CSV_BYTES)
    text = "".join(islice(io.StringIO(text), most_lines)) if most_lines else text
    rows = max((_parse(text, delimiter) for delimiter in ",;\t| "), key=_count_entries)
    if not _count_entries(rows):
        raise _no_paths_error(_parse(text, ","), path)
    for row in rows:
        if any("\n" in cell and _holds_a_row(cell) for cell in row.cells):
            raise InputError(
                f"{path}, line {row.line}: a quotation mark is not closed, so the rows after it "
                "would be lost. Close or remove it."
            )
    return rows


def _parse(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, [_clean(cell) for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:
        return []
    return [row for row in rows if not _is_blank_or_markup(row)]


def _count_entries(rows: list[Row]) -> int:
    divided = (row for row in rows if len(row.cells) > 1 and not row.is_comment)
    return sum(row.image_column is not None for row in divided)


def is_local_image(cell: str) -> bool:
    return is_image_path(cell) and "://" not in cell


def _no_paths_error(rows: list[Row], path: Path) -> InputError:
    if any("://" in cell for row in rows for cell in row.cells):
        return InputError(
            f"{path} has addresses, which are not fetched, and no column of local paths. Bare ids "
            "do not name a file: add their folder and suffix, as in 'images/ID.png'."
        )
    return InputError(
        f"{path} has no row like 'images/cat.png,cat'. List one image a row, with its label, "
        "and write each file's name with its suffix (extension), such as .png or .jpg."
    )


def _holds_a_row(cell: str) -> bool:
    later_lines = cell.partition("\n")[2].lower()
    return any(
        suffix + delimiter in later_lines for suffix in IMAGE_SUFFIXES for delimiter in ",;\t|"
    )


def _is_blank_or_markup(row: Row) -> bool:
    return not "".join(row.cells).strip("-:") or row.cells[0].startswith(("```", "sep="))


def _clean(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff")
    if cell.startswith('="') and cell.endswith('"'):  # Spreadsheets protect text as ="007".
        return cell[2:-1]
    return cell[1:-1] if len(cell) > 1 and cell[0] + cell[-1] in ("''", "“”") else cell
