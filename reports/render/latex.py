"""Writes text and tables that pdfLaTeX compiles with no package but `booktabs`.

pylatexenc cannot do the escaping, because it writes commands that need further font encodings.
"""

import re
import textwrap
import unicodedata
from typing import Literal

from harness.reports.document import BestCell, Table

_SIGNS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "[": "{[}",
    "*": "{*}",
    "–": "--",
    "’": "'",
    "…": r"\ldots{}",
    "†": r"$^\dagger$",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ε": r"$\varepsilon$",
    "σ": r"$\sigma$",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
    "ß": r"{\ss}",
    **{"ø": r"{\o}", "Ø": r"{\O}", "æ": r"{\ae}", "Æ": r"{\AE}", "ł": r"{\l}", "Ł": r"{\L}"},
}
# Each combining mark is paired with the accent command that the default fonts have for it.
_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_MARKS, "`'^~=u.\"rHvc", strict=True))
_PAGE_WIDTH = 328
"""The text width of LaTeX's `article` in points, less the indent of a paragraph."""
_SMALL = r"\footnotesize\setlength{\tabcolsep}{4pt}"
_SMALL_SCALE, _SMALL_PADDING, _PADDING = 0.85, 8, 12
"""How wide `_SMALL` sets text against the usual size, and a column's padding in points in each."""
# These limits on the characters in a line are our choice, and are tried from the first to the last.
_LINE_LENGTHS = (45, 32, 24, 18, 14)
_HEADING_LENGTH = 11
_FOOTNOTE_WIDTH = 240
"""A footnote wraps at this many points, which we chose to be about three quarters of the page."""
_NARROW, _MEDIUM, _WIDE, _CODE_POINT = 3.9, 5.3, 8.4, 50
"""The widths in points of characters such as t, a and m, and of a code point such as (U+732B). They
are our estimates, and a test compiles the tables to check that these fit."""
_BOLD_SCALE = 1.15
"""Bold digits are this much wider than regular ones in Computer Modern."""
_BEFORE_AN_OPTION = re.compile(r"(?<=[:,])(?=[a-z])")
_WITH_UNCERTAINTY = re.compile(r"([\d.]+%?) (\(.+\)|± .+)")
_Cells = list[list[list[str]]]
"""The lines of each cell of each row, with the headings as the first row."""


class _Uncertainty(str):
    """An interval or a spread, which is set in small type under its figure."""


def escape_latex(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    # Two hyphens would join into a dash, so they are escaped apart and get an empty group between.
    latex = "-{}-".join("".join(map(_escape_character, part)) for part in text.split("--"))
    latex = latex.replace(r"$\ell$$_\infty$", r"$\ell_\infty$")
    return re.sub(r"\$\\ell\$(\d)", r"$\\ell_\1$", latex)


def _escape_character(character: str) -> str:
    """Escape a character, or give its code point if the fonts lack it, so that names differ."""
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if character in _SIGNS:
        return _SIGNS[character]
    if character.isascii() and character.isprintable():
        return character
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"


def latex_table(table: Table) -> str:
    """Return a table that fits the width of a page.

    If a plain `tabular` is too wide, the type gets smaller, text wraps, and intervals go under
    their figures. Columns that still do not fit go in a further part, under the first.
    """
    columns = range(len(table.header))
    cells = [[[text] for text in row] for row in (table.header, *table.shown_rows)]
    parts = [[*columns]]
    is_too_wide = sum(_width(cells, i) + _PADDING for i in columns) > _PAGE_WIDTH
    if is_too_wide:
        layouts = (_wrapped(table, length) for length in _LINE_LENGTHS)
        cells, parts = min(((c, _parts(table, c)) for c in layouts), key=lambda pair: len(pair[1]))
    pieces = [_tabular(table, cells, part) for part in parts]
    if footnote := escape_latex(table.footnote):
        pieces.append(rf"\parbox{{{_FOOTNOTE_WIDTH}pt}}{{\scriptsize {footnote}}}")
    body = " \\\\ \\noalign{\\medskip}\n".join(pieces)
    if len(pieces) > 1:
        body = f"\\begin{{tabular}}{{@{{}}l@{{}}}}\n{body}\n\\end{{tabular}}"
    if is_too_wide:
        body = f"{{{_SMALL}%\n{body}}}"
    return f"% {escape_latex(table.caption)}\n{body}\n"


def _wrap(text: str, length: int) -> list[str]:
    """Wrap text. A long name such as pgd:steps=9,restarts=1 breaks after its colon and commas."""
    if max(map(len, text.split()), default=0) > length:
        text = _BEFORE_AN_OPTION.sub(" ", text)
    return textwrap.wrap(text, length) or [""]


def _wrapped(table: Table, length: int) -> _Cells:
    def heading(text: str, i: int) -> list[str]:
        longest_word = max(map(len, _BEFORE_AN_OPTION.sub(" ", text).split()), default=0)
        short = max(_HEADING_LENGTH, longest_word) if i >= table.labels else length
        return _wrap(text, min(short, length))

    def lines(text: str, i: int) -> list[str]:
        """Each line keeps the type of its cell, so that a `BestCell` stays bold."""
        if i >= table.labels and (parts := _WITH_UNCERTAINTY.fullmatch(text)):
            return [type(text)(parts[1]), _Uncertainty(parts[2])]
        return [type(text)(line) for line in _wrap(text, length)]

    rows = ([lines(text, i) for i, text in enumerate(row)] for row in table.shown_rows)
    return [[heading(text, i) for i, text in enumerate(table.header)], *rows]


def _parts(table: Table, cells: _Cells) -> list[list[int]]:
    """Share out the columns among parts that fit. Each part repeats the first few labels."""
    widths = [_SMALL_SCALE * _width(cells, i) + _SMALL_PADDING for i in range(len(table.header))]
    # The repeated labels must leave room for the widest column, and a third of the page at least.
    room = min(_PAGE_WIDTH - max(widths[1:], default=0), _PAGE_WIDTH * 2 / 3)
    # In a table that is nearly all words, the first two columns are enough to identify a row.
    labels = table.labels if table.labels < len(widths) - 1 else 2
    repeated = [i for i in range(min(labels, len(widths))) if not i or sum(widths[: i + 1]) <= room]
    parts = [[*repeated]]
    for i in range(len(repeated), len(widths)):
        if sum(widths[j] for j in (*parts[-1], i)) > _PAGE_WIDTH:
            parts.append([*repeated])
        parts[-1].append(i)
    return parts


def _width(cells: _Cells, column: int) -> float:
    """Estimate a column's width in points, a little generously, in Computer Modern at 10 points."""
    lines = (line for row in cells for line in row[column])
    return max(
        sum(map(_character_width, line)) * (_BOLD_SCALE if isinstance(line, BestCell) else 1)
        for line in lines
    )


def _character_width(character: str) -> float:
    if character in " !'(),-./:;I[]fijlrt":
        return _NARROW
    if _escape_character(character).startswith("(U+"):
        return _CODE_POINT
    is_medium = character.isdigit() or (character.islower() and character not in "mw")
    return _MEDIUM if is_medium else _WIDE


def _tabular(table: Table, cells: _Cells, columns: list[int]) -> str:
    sides = {i: "l" if i < table.labels else "r" for i in columns}

    def row(lines: list[list[str]], level: Literal["t", "b"]) -> str:
        stacks = (_stacked([*map(_line, lines[i])], level, side) for i, side in sides.items())
        return " & ".join(stacks) + r" \\"

    lines = [rf"\begin{{tabular}}{{{''.join(sides.values())}}}", r"\toprule", row(cells[0], "b")]
    lines += [r"\midrule", *(row(each, "t") for each in cells[1:])]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _line(text: str) -> str:
    if isinstance(text, _Uncertainty):
        return rf"\scriptsize {escape_latex(text)}"
    if not isinstance(text, BestCell):
        return escape_latex(text)
    if parts := _WITH_UNCERTAINTY.fullmatch(text):
        return rf"\textbf{{{escape_latex(parts[1])}}} {escape_latex(parts[2])}"
    return rf"\textbf{{{escape_latex(text)}}}"


def _stacked(lines: list[str], level: Literal["t", "b"], side: str) -> str:
    """Stack lines in one cell, whose top or bottom line is level with the rest of its row."""
    body = r" \\[-0.4ex] ".join(lines)
    stack = rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{body}\end{{tabular}}"
    return stack if lines[1:] else body
