"""A report as plain content, which the HTML and Markdown templates both render."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, Literal

from harness.core.storage import digest

ABSENT = "–"
ALL_THREATS = ""


def slug(name: str) -> str:
    """Return a name that is safe in a path or a link. Different names stay different."""
    safe = re.sub(r"[^a-z0-9-]+", "-", name.lower()).strip("-")[:40]
    return name if safe == name else f"{safe}-{digest(name)[:4]}".lstrip("-")


class BestCell(str):
    """A cell that is set in bold."""


@dataclass(frozen=True)
class Scope:
    """The choices on the page under which a block shows. None matches any choice."""

    dataset: str | None = None
    threat: str | None = None
    headline: float | None = None
    """The budget that is chosen at first. Markdown and the files show only that one."""


@dataclass(kw_only=True)
class _Scoped:
    scope: Scope = Scope()
    budgets: Sequence[float] | None = None
    """The page shows the block only while one of these budgets is chosen."""
    is_page_only: bool = False
    """True if Markdown leaves the block out, because another block says the same."""

    @property
    def is_at_headline(self) -> bool:
        return self.budgets is None or self.scope.headline in self.budgets


@dataclass
class Text(_Scoped):
    kind: ClassVar[str] = "text"
    text: str
    style: str = ""
    """The style is empty, or one of verdict, notice, code, error, warning and info."""
    lead: str = ""
    """The words in bold that open the paragraph."""
    command: str = ""
    """A command for the reader to copy, which follows the text."""
    models: Sequence[str] = ()
    """The page hides the text while the reader has filtered out all these models."""


@dataclass
class Table(_Scoped):
    kind: ClassVar[str] = "table"
    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    """The number of columns, from the left, that hold words and not numbers."""
    row_budgets: list[float] | None = None
    """The budget of each row, if the table shows only the rows of the chosen budget."""
    main: str = ""
    """The heading of a column that stays on the screen while a wide table scrolls."""
    footnote: str = ""
    """Explains a mark in the table. LaTeX prints it, because the user writes the caption there."""

    @property
    def shown_rows(self) -> list[list[str]]:
        if self.row_budgets is None:
            return self.rows
        pairs = zip(self.rows, self.row_budgets, strict=True)
        return [row for row, eps in pairs if eps == self.scope.headline]


@dataclass
class Figure(_Scoped):
    """A static figure for papers and Markdown. A page that has charts shows those instead."""

    kind: ClassVar[str] = "figure"
    name: str
    caption: str
    png: bytes
    pdf: bytes
    width: int
    """The width on the page, in CSS pixels."""


class Line(IntEnum):
    """The style of a line, which is also its position in a chart's `lines`."""

    SOLID = 0
    DASHED = 1
    DOTTED = 2


@dataclass
class Series:
    """The values of one model in a chart or a figure."""

    model: str
    y: Sequence[float]
    x: Sequence[float | str] | None = None
    """The x values, or None to use the panel's."""
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    """`low` and `high` are the edges of a band, or the ends of a bar through each dot."""
    notes: Sequence[str] | None = None
    """Further words to show on hover, for each value."""
    remark: str | None = None
    """Words on the whole series, which the page shows under its panel."""
    line: Line = Line.SOLID
    eps: float | None = None
    """The page shows the series only while this budget is chosen."""


@dataclass
class Panel:
    series: list[Series]
    title: str = ""
    x: Sequence[float | str] | None = None
    x_title: str = ""
    rule: float | str | None = None
    """An x value to mark with a vertical line."""


@dataclass
class Chart(_Scoped):
    """A live chart, which `templates/charts.js` draws on the page. Every y lies in [0, 1]."""

    kind: ClassVar[str] = "chart"
    caption: str
    form: Literal["budgets", "curves", "steps", "histograms", "dots", "checkpoints", "epochs"]
    """`budgets` marks the chosen budget. `dots` has names as x values, and swaps the axes.
    `checkpoints` has names as x values, in their order. `epochs` marks its panel's `rule`."""
    panels: list[Panel]
    y_title: str
    lines: Sequence[str] = ()
    """What the solid, the dashed and the dotted line stand for. A histogram fills them instead."""
    is_share: bool = True
    """True if y is shown as a percentage, and False if as a decimal."""


@dataclass
class Picture:
    data_url: str
    caption: str
    is_wrong: bool = False


@dataclass
class Card:
    """One image before and after an attack."""

    model: str
    title: str
    pictures: list[Picture]
    budgets: Sequence[float] | None = None
    is_wide: bool = False
    """True if the card takes a whole row, because its pictures have boxes or masks to read."""


@dataclass
class Cards(_Scoped):
    """A row of cards, which only the HTML page shows."""

    kind: ClassVar[str] = "cards"
    caption: str
    cards: list[Card]


Block = Text | Table | Figure | Chart | Cards


@dataclass
class Section:
    title: str
    blocks: list[Block]
    folded_behind: str = ""
    """If this is set, the page shows only these words until the reader opens the section."""


@dataclass
class Choice:
    """One data set under one threat, or under `ALL_THREATS`, as the page offers it."""

    dataset: str
    threat: str
    threat_label: str
    budgets: list[tuple[float, str]]
    headline: float | None


@dataclass
class Document:
    title: str
    sections: list[Section]
    choices: list[Choice] = field(default_factory=list)
    colours: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """The text of further files to write, by file name."""

    @property
    def blocks(self) -> list[Block]:
        return [block for section in self.sections for block in section.blocks]
