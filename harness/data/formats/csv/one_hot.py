"""One-hot labels, which a CSV list gives as a column of 0 and 1 for each class."""

import re
from collections.abc import Sequence
from pathlib import Path

from harness.core.errors import InputError, short_list
from harness.data.formats.csv.rows import Row
from harness.data.split_rows import is_split_header

_OFF = re.compile(r"0([.,]0+)?|false|", re.I)
_ON = re.compile(r"1([.,]0+)?|true", re.I)
_PREFIX = re.compile(r"(label|class|category|target)[_ ]", re.I)


def flag_columns(header: Row, rows: Sequence[Row], candidates: Sequence[int]) -> list[int]:
    """Return the columns of 0 and 1 that could each stand for a class."""
    flags = [column for column in candidates if _is_flag(rows, column)]
    not_splits = [column for column in flags if not is_split_header(header.cell(column))]
    # A column headed "train" is the vehicle if the labels are one-hot with it.
    with_train = [c for c in flags if c in not_splits or header.cell(c).lower() == "train"]
    return with_train if is_one_hot(rows, with_train) else not_splits


def is_one_hot(rows: Sequence[Row], columns: Sequence[int]) -> bool:
    return all(len(_marked_classes(row, columns)) == 1 for row in rows)


def class_of(row: Row, columns: Sequence[int], path: Path) -> int:
    marked = _marked_classes(row, columns)
    if len(marked) != 1:
        raise InputError(
            f"{path}, line {row.line}: {len(marked)} of the {len(columns)} columns of 0 and 1 "
            "hold a 1, but an image must have exactly one class. Correct the row. For a "
            "two-class model that predicts just one of the columns, name it with --label-column. "
            "If an image may have several labels, give --task multi-label."
        )
    return marked[0]


def class_names(header: Row, columns: Sequence[int], path: Path) -> tuple[str, ...]:
    """Return the columns' headers, without the prefix that `pandas.get_dummies` adds."""
    names = [header.cell(column) or str(number) for number, column in enumerate(columns)]
    if all(map(_PREFIX.match, names)):
        names = [_PREFIX.sub("", name, count=1) for name in names]
    if len(set(names)) < len(names):
        raise InputError(f"{path} has a class twice among {short_list(names)}. Rename one column.")
    return tuple(names)


def _is_flag(rows: Sequence[Row], column: int) -> bool:
    values = {row.cell(column) for row in rows}
    return all(_OFF.fullmatch(value) or _ON.fullmatch(value) for value in values)


def _marked_classes(row: Row, columns: Sequence[int]) -> list[int]:
    return [number for number, column in enumerate(columns) if _ON.fullmatch(row.cell(column))]
