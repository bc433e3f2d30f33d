"""Choosing and reading the columns of labels, alike for CSV lists and for other tables.

Throughout, a table is the cells under each header, without its columns of images.
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from harness.core.errors import InputError, short_list
from harness.data.formats import headers
from harness.data.formats.csv.lists import NO_LABEL
from harness.data.labels.names import as_text, header_key
from harness.data.options import ReadingOptions
from harness.data.split_rows import marks_split
from harness.data.splits import Labels
from harness.tasks.inputs import Claim
from harness.tasks.multi_label import label_lists, matrices

Cells = Mapping[str, Sequence[Any]]
LIST_HEADERS = (
    *headers.CLEAR_LABEL_HEADERS,
    *("tags", "classes", "categories", "attributes", "findinglabels", "targets"),
    *("category", "target", "y"),
)
_FLAGS = {
    **dict.fromkeys(("1", "+1", "true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("0", "false", "no", "n"), 0.0),
    **dict.fromkeys(("-1", "−1"), -1.0),
    **dict.fromkeys(NO_LABEL, math.nan),
}
_MOSTLY = 0.6
"""A column with this share of 0s and 1s is a label, and its other cells mistakes. We chose it."""
_REMARKS = re.compile(r"(note|comment|remark)s?|indexlevel\d*")
_PREFIX = re.compile(r"(label|class|category|target)[_ ]", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    headers: list[str]
    are_flags: bool
    """Whether each column is one label. If not, there is one column, which lists the labels."""
    claim: Claim
    notes: list[str]


def choose(table: Cells, options: ReadingOptions, source: str) -> Choice:
    if wanted := options.label_column:
        if not (found := headers.matching_headers(table, [header_key(wanted)])):
            raise InputError(
                f"{source} has no column '{wanted}' for --label-column. Beside the images, it has "
                f"{short_list(map(repr, table), 12) or 'none'}."
            )
        return _one_column(table, wanted if wanted in table else found[0], [])
    usable = [h for h, cells in table.items() if _may_be_labels(h, cells, options.split_column)]
    flags = _flag_columns({header: _flag_share(table[header]) for header in usable})
    others = [header for header in usable if header not in flags]
    headed = headers.matching_headers(others if len(flags) > 1 else usable, LIST_HEADERS)
    listed = _one_column(table, headed[0], []) if headed else None
    if len(flags) > 1 and not (listed and listed.claim):
        unread = short_list(repr(header) for header in table if header not in flags)
        notes = [f"The labels of {source} are its columns of 0 and 1, and not {unread}."]
        values = np.array([[_FLAGS.get(_key(cell), 0) for cell in table[h]] for h in flags]).T
        claim = matrices.claim_flags(values)
        # A classifier takes the column headed "label", whatever stands beside it.
        if headers.matching_headers(usable, headers.LABEL_HEADERS):
            claim = Claim.NO if listed else min(claim, Claim.MAYBE)
        return Choice(flags, True, claim, notes if unread else [])
    found = headed[:1] or others or usable
    if len(found) != 1:
        cause = "several columns that could list the labels" if found else "no column of labels"
        raise InputError(
            f"{source} has {cause}. Name the one that lists them with --label-column, or give each "
            "label a column of 0 and 1. In a CSV file, quote a cell that holds the delimiter."
        )
    unread_headers = [header for header in usable if header != found[0]]
    is_guess = not headed and not found[0].isdecimal()
    notes = headers.label_column_notes(source, found[0], unread_headers, is_guess)
    return _one_column(table, found[0], notes)


def read_flags(splits: Mapping[str, Cells], source: str, where: matrices.Where) -> Labels:
    """Read the columns of 0 and 1 of each split."""
    raw = {}
    for split, table in splits.items():
        for header, cells in table.items():
            if wrong := [row for row, cell in enumerate(cells) if _key(cell) not in _FLAGS]:
                raise InputError(
                    f"{where(split, wrong[0])}: the column '{header}' holds '{cells[wrong[0]]}'. "
                    "Give 1 for present, 0 for absent and -1 for unknown, or remove a column that "
                    "is no label."
                )
        raw[split] = np.array(
            [[_FLAGS[_key(cell)] for cell in cells] for cells in table.values()]
        ).T
    names = [*map(as_text, splits["test"])]
    if all(map(_PREFIX.match, names)):  # pandas.get_dummies adds such a prefix.
        names = [_PREFIX.sub("", name, count=1) for name in names]
    return matrices.from_flags(raw, names, source, where)


def _one_column(table: Cells, header: str, notes: list[str]) -> Choice:
    if all(_key(cell) in _FLAGS for cell in table[header]):
        return Choice([header], True, Claim.NO, notes)
    return Choice([header], False, label_lists.claim_lists(table[header]), notes)


def _may_be_labels(header: str, cells: Sequence[Any], split_column: str | None) -> bool:
    key, is_flag = header_key(header), _flag_share(cells) == 1
    is_named = key == header_key((split_column or "").partition("=")[0])
    # Pascal VOC and COCO have the label "train", which few images have, unlike the split's flag.
    if key == "train" and is_flag and not is_named:
        return 2 * sum(_FLAGS[_key(cell)] == 1 for cell in cells) < len(cells)
    if not (headers.NEVER_LABELS.fullmatch(key) or _REMARKS.fullmatch(key)):
        return not marks_split(header, {*map(str, cells)}, split_column)
    return False


def _flag_columns(shares: Mapping[str, float]) -> list[str]:
    """Return the columns of 0 and 1. One between them with many mistakes must not go unnoticed."""
    clear = [index for index, share in enumerate(shares.values()) if share >= _MOSTLY]
    between = [*shares][clear[0] : clear[-1] + 1] if clear else []
    return [header for header in between if shares[header]]


def _flag_share(cells: Sequence[Any]) -> float:
    """Return the share of the filled cells that say present, absent or unknown."""
    filled = [key for key in map(_key, cells) if key not in NO_LABEL]
    return sum(key in _FLAGS for key in filled) / len(filled) if filled else 1


def _key(cell: Any) -> str:
    return _spelling("" if cell is None else str(cell))


@lru_cache(256)
def _spelling(text: str) -> str:
    """Return a spelling under which 1, 1.0 and numpy.savetxt's 1.000e+00 are equal."""
    plain = unicodedata.normalize("NFKC", text).strip().lower()
    return re.sub(r"(?<=\d)([.,]0+)?(e[-+]0+)?$", "", plain)
