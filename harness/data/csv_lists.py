"""CSV lists of `path,label`, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from harness.core.errors import InputError
from harness.data.folders import IMAGE_SUFFIXES, SPLIT_NAMES
from harness.data.images import Listing
from harness.data.limits import MAX_CSV_BYTES
from harness.data.text import read_text

_LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "classid", "labelid", "labelname"),
    *("category", "target", "y"),
)
_SPLIT_HEADERS = ("split", "set", "subset")
_NO_LABEL = ("", "n/a", "#n/a", "na", "nan", "null")
Row = tuple[int, list[str]]


def list_csv(path: Path) -> dict[str, Listing]:
    """The (path, label) pairs of each split. Paths are relative to the list."""
    rows = _rows(read_text(path, MAX_CSV_BYTES), path)
    first = next(number for number, (_, cells) in enumerate(rows) if _image_column(cells) >= 0)
    image = _image_column(rows[first][1])
    header, label, split = _columns(rows[:first], rows[first][1], image, path)
    groups: dict[str, list[tuple[Path, str]]] = {}
    spellings: dict[str, str] = {}
    for line, cells in rows[first:]:
        if _image_column(cells) < 0 and _is_remark(cells, header):
            continue
        cells = cells + [""] * (max(image, label, split or 0) + 1 - len(cells))
        if cells[label].lower() in _NO_LABEL:
            raise InputError(f"{path}, line {line}: there is no label. Add it, or remove the row.")
        group = "test" if split is None else _spelling(cells[split]).lower()
        if not any(group in names for names in SPLIT_NAMES.values()):
            raise InputError(
                f"{path}, line {line}: the split '{group}' must be train, val or test."
            )
        name = spellings.setdefault(_spelling(cells[label]), cells[label])
        groups.setdefault(group, []).append((_locate(cells[image], path, line), name))
    listings: dict[str, Listing] = {
        key: found[0]
        for key, names in SPLIT_NAMES.items()
        if (found := [groups[name] for name in names if name in groups])
    }
    if "test" not in listings:
        raise InputError(f"{path} has no test rows. Mark some as test in its split column.")
    return listings


def _rows(text: str, path: Path) -> list[Row]:
    """The non-blank rows, cut at whichever delimiter sets most image paths apart."""

    def cut(delimiter: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
        except csv.Error:
            return []
        return [row for row in rows if any(row[1]) and not row[1][0].startswith(("# ", "```"))]

    def fit(rows: list[Row]) -> int:
        return sum(len(cells) > 1 and _image_column(cells) >= 0 for _, cells in rows)

    rows = max(map(cut, ",;\t| "), key=fit)
    if not fit(rows):
        raise InputError(f"{path} has no row like 'images/cat.png,cat'. List one image a row.")
    return rows


def _clean(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff\0")
    if cell.startswith('="') and cell.endswith('"'):  # a spreadsheet's way to keep text as it is
        return cell[2:-1]
    return cell[1:-1] if len(cell) > 1 and cell[0] + cell[-1] in ("''", "“”") else cell


def _spelling(cell: str) -> str:
    """Typed by hand, "Cat" and "cat." are one class. Single letters keep their case."""
    word = unicodedata.normalize("NFKC", cell)
    return word.casefold().rstrip(".") if len(word) > 1 else word


def _image_column(cells: list[str]) -> int:
    suffixes = tuple(IMAGE_SUFFIXES)
    return next((at for at, cell in enumerate(cells) if cell.lower().endswith(suffixes)), -1)


def _columns(
    above: list[Row], cells: list[str], image: int, path: Path
) -> tuple[list[str], int, int | None]:
    """The header row, and the positions of the label and the split."""
    for _, header in reversed(above):
        names = [re.sub(r"\(.*\)|[\W_]", "", cell).lower() for cell in header]
        labels = [names.index(name) for name in _LABEL_HEADERS if name in names]
        if labels := [at for at in labels if at != image]:
            splits = [names.index(name) for name in _SPLIT_HEADERS if name in names]
            return header, labels[0], splits[0] if splits else None
    others = [at for at, cell in enumerate(cells) if cell and at != image]
    if len(others) > 1:
        raise InputError(f"{path} has several columns that could be the label. Head one 'label'.")
    return above[-1][1] if above else [], others[0] if others else image + 1, None


def _is_remark(cells: list[str], header: list[str]) -> bool:
    """A repeated header, a total or a line of prose, as opposed to a row with a broken path."""
    filled = [cell for cell in cells if cell]
    prose = len(filled) == 1 and " " in filled[0]
    return cells == header or prose or filled[0].lower().rstrip(":") in ("total", "sum", "count")


def _locate(cell: str, listing: Path, line: int) -> Path:
    written = cell.replace("\\", "/")
    for form in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))):
        if (candidate := listing.parent / form).is_file():
            return candidate
    raise InputError(
        f"{listing}, line {line}: there is no image at '{cell}'. Paths are absolute, or relative "
        "to the folder of the list."
    )
