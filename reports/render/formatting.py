"""Formats numbers, names and tables as plain text, Markdown and CSV."""

import math
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
from tabulate import tabulate

from harness.reports.document import ABSENT, BestCell, Table


def is_absent(value: Any) -> bool:
    return value is None or math.isnan(value)


def percent(value: Any, digits: int = 1) -> str:
    return ABSENT if is_absent(value) else f"{value:.{digits}%}"


def decimal(value: Any, form: str = ".3f") -> str:
    return ABSENT if is_absent(value) else f"{value:{form}}"


def percent_interval(row: Any, column: str, low: str, high: str, digits: int = 1) -> str:
    """Format a share with its interval, or with its spread if it is a mean over seeds."""
    if is_absent(value := row.get(column)):
        return ABSENT
    if not is_absent(spread := row.get(f"{column}_spread")):
        return f"{value:.{digits}%} ± {100 * spread:.{digits}f}"
    return f"{value:.{digits}%} ({100 * row[low]:.{digits}f}–{100 * row[high]:.{digits}f})"


def auc_interval(row: Any, column: str = "auc") -> str:
    if is_absent(row.get(column)):
        return ABSENT
    if not is_absent(spread := row.get(f"{column}_spread")):
        return f"{row[column]:.3f} ± {spread:.3f}"
    return f"{row[column]:.3f} ({row[f'{column}_low']:.3f}–{row[f'{column}_high']:.3f})"


def listing(items: Iterable[object], most: int | None = 5) -> str:
    """Join items as in "a, b and c", and only count those beyond the first `most`."""
    *first, last = [str(item) for item in items]
    if most is not None and len(first) >= most:
        return f"{', '.join(first[:most])} and {len(first) + 1 - most} more"
    return f"{', '.join(first)} and {last}" if first else last


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|$~]|^#|^[+-](?= ))", r"\\\1", text)


def without_autolinks(markdown: str) -> str:
    """Keep GitHub from reading a name as a mention, an issue, an address or an emoji.

    It does so even after a backslash, so an invisible word joiner goes into each such place.
    """
    places = r"(?<!\w)@(?=\w)|@(?=[\w-]+\.\w)|#(?=\d)|:(?=//|[\w\\+-]+:)|\bwww(?=\.)"
    return re.sub(places, "\\g<0>\N{WORD JOINER}", markdown)


def markdown_code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def markdown_table(table: Table) -> str:
    def cell(text: str) -> str:
        return f"**{markdown_text(text)}**" if isinstance(text, BestCell) else markdown_text(text)

    rows = [[*map(cell, row)] for row in table.shown_rows]
    sides = ["left" if i < table.labels else "right" for i in range(len(table.header))]
    header = [*map(markdown_text, table.header)]
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides if rows else None)


def csv_table(frame: pd.DataFrame) -> str:
    """Write a table as CSV, with a quote before any text that a spreadsheet would run."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"\s*[=@]|\s*[-+](?![\d.]+%?$)", value)
        return f"'{value}" if is_formula else value

    frame = frame.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(inert))
    return str(frame.rename(columns=inert).to_csv(index=False, lineterminator="\n"))
