"""Numbers and names as text, in each format that a report is written in."""

import math
import re
from typing import Any

import pandas as pd
from tabulate import tabulate

from harness.reports.document import ABSENT, Table

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "–": "--",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ε": r"$\varepsilon$",
    "σ": r"$\sigma$",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
}


def is_absent(value: Any) -> bool:
    return value is None or math.isnan(value)


def percent(value: Any, digits: int = 1) -> str:
    return ABSENT if is_absent(value) else f"{value:.{digits}%}"


def decimal(value: Any, form: str = ".3f") -> str:
    return ABSENT if is_absent(value) else f"{value:{form}}"


def percent_interval(value: Any, low: Any, high: Any, digits: int = 1) -> str:
    if is_absent(value):
        return ABSENT
    return f"{value:.{digits}%} ({100 * low:.{digits}f}–{100 * high:.{digits}f})"


def auc_interval(row: Any, column: str = "auc") -> str:
    if is_absent(row.get(column)):
        return ABSENT
    return f"{row[column]:.3f} ({row[f'{column}_low']:.3f}–{row[f'{column}_high']:.3f})"


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|$~]|^#|^[+-](?= ))", r"\\\1", text)


def markdown_code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def markdown_table(table: Table) -> str:
    rows = [[*map(markdown_text, row)] for row in table.shown_rows]
    sides = ["left" if at < table.labels else "right" for at in range(len(table.header))]
    header = [*map(markdown_text, table.header)]
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides if rows else None)


def latex_table(table: Table) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    def line(cells: list[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    sides = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(table.header), r"\midrule"]
    lines += [*map(line, table.shown_rows), r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join([f"% {escaped(table.caption)}", *lines])


def csv_table(frame: pd.DataFrame) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such text gets a quote."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"\s*[=@]|\s*[-+](?![\d.]+%?$)", value)
        return f"'{value}" if is_formula else value

    return frame.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")
