"""Finding the columns of a CSV list that hold the path and the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.formats import headers
from harness.data.formats.csv import one_hot
from harness.data.formats.csv.rows import NO_HEADER, Row, is_local_image
from harness.data.labels.names import header_key
from harness.data.options import ReadingOptions
from harness.data.split_rows import marks_split

_NEVER_IMAGES = re.compile(r"mask|^seg|annot|depth")


@dataclass(frozen=True)
class Columns:
    header: Row
    """A list without a header row has `NO_HEADER` here."""
    image: int
    labels: tuple[int, ...]
    """The labels fill one column, or a one-hot column for each class."""
    notes: tuple[str, ...]


def find_columns(
    above: Sequence[Row], rows: Sequence[Row], options: ReadingOptions, path: Path
) -> Columns:
    """Find the columns from the `rows` that name an image, and from the rows `above` those."""
    wanted = options.label_column
    keys: Sequence[str] = (header_key(wanted),) if wanted else headers.LABEL_HEADERS
    header = find_header(above, keys, rows[0].image_column or 0)
    image, paths, notes = find_image_column(header, rows[0], path)

    if not wanted:
        keys = headers.label_headers(has_x=bool(_columns_headed(header, ("x",), image)))
    headed = _columns_headed(header, keys, image)
    if wanted and not headed:
        titles = short_list(header.filled, 12)
        fix = f"Its columns are {titles}" if titles else "Add a header row"
        raise InputError(f"{path} has no column '{wanted}' for --label-column. {fix}.")
    if wanted:
        return Columns(header, image, (headed[0],), tuple(notes))

    filled = sorted({c for row in rows for c, cell in enumerate(row.cells) if cell} - {*paths})
    candidates = [
        c
        for c in filled
        if not marks_split(header.title(c), {row.cell(c) for row in rows}, options.split_column)
    ]
    if flags := _one_hot_columns(header, rows, filled, candidates, headed):
        return Columns(header, image, flags, tuple(notes))
    if headed:
        label = headed[0]
    else:
        label = _only_candidate(header, rows[0], candidates, path) if filled else image + 1
    others = [column for column in candidates if column != label and header.cell(column)]
    if header.key(label) in headers.CLEAR_LABEL_HEADERS:
        others = [column for column in others if headers.LABEL_LIKE.search(header.key(column))]
    guessed = bool(header.cell(label)) and not headed
    unread = [header.cell(column) for column in others]
    notes += headers.label_column_notes(path.name, header.cell(label), unread, guessed)
    return Columns(header, image, (label,), tuple(notes))


def find_image_column(header: Row, first: Row, path: Path) -> tuple[int, list[int], list[str]]:
    """Return the column of images, all columns of paths, and a note if there are several."""
    paths = [column for column, cell in enumerate(first.cells) if is_local_image(cell)]
    image = min(paths, key=lambda column: bool(_NEVER_IMAGES.search(header.key(column))))
    unread = [header.title(column) for column in paths if column != image]
    return image, paths, headers.image_column_notes(path.name, header.title(image), unread)


def find_header(above: Sequence[Row], keys: Sequence[str], image: int) -> Row:
    """Return the last row with a label's header, or else the last row if it has several cells."""
    for row in reversed(above):
        if _columns_headed(row, keys, image):
            return row
    return above[-1] if above and len(above[-1].cells) > 1 else NO_HEADER


def _columns_headed(header: Row, keys: Sequence[str], image: int) -> list[int]:
    """Return the columns with these headers, in that order. "label (text)" counts as "label"."""
    short = [header_key(re.sub(r"\(.*\)", "", cell)) for cell in header.cells]
    columns = [column for column in range(len(short)) if column != image]
    return [c for key in keys for c in columns if key in (header.key(c), short[c])]


def _one_hot_columns(
    header: Row,
    rows: Sequence[Row],
    filled: Sequence[int],
    candidates: Sequence[int],
    headed: Sequence[int],
) -> tuple[int, ...]:
    """Return the columns of a one-hot label, or none if a single column holds the label."""
    flags = one_hot.flag_columns(header, rows, _may_be_labels(header, filled))
    if len(flags) < (2 if header.cells and not headed else 3):
        return ()
    if headed:  # A class may be called "y" or "target".
        return tuple(flags) if headed[0] in flags and one_hot.is_one_hot(rows, flags) else ()
    are_alone = set(_may_be_labels(header, candidates)) <= set(flags)
    is_certain = len(flags) > 2 and one_hot.is_one_hot(rows, flags)
    return tuple(flags) if are_alone or is_certain else ()


def _may_be_labels(header: Row, columns: Sequence[int]) -> list[int]:
    return [column for column in columns if not headers.NEVER_LABELS.fullmatch(header.key(column))]


def _only_candidate(header: Row, first: Row, candidates: Sequence[int], path: Path) -> int:
    """Return the only column that can hold the labels, for a list whose header names none."""
    usable = _may_be_labels(header, candidates)
    if not usable:
        raise InputError(
            f"{path} has no column of labels, but only {short_list(header.filled) or 'splits'}. "
            "Add one headed 'label', or name the column with --label-column."
        )
    usable = [column for column in usable if first.cell(column)] or usable
    if len(usable) > 1:
        raise InputError(
            f"{path} has several columns that could be the label. Head one 'label' in a header "
            "row, or give its header to --label-column. If they are one-hot columns, put only 0 "
            "and 1 in them instead."
        )
    return usable[0]
