"""A report as plain content, which the HTML and Markdown templates both render."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from harness.core.storage import digest

ABSENT = "–"


def slug(name: str) -> str:
    """A name that is safe in a path or a link. Different names stay different."""
    safe = re.sub(r"[^a-z0-9-]+", "-", name.lower()).strip("-")[:40]
    return name if safe == name else f"{safe}-{digest(name)[:4]}".lstrip("-")


@dataclass
class Text:
    kind: ClassVar[str] = "text"
    text: str
    style: str = ""
    """Empty, or one of verdict, notice, code, error, warning and info."""
    lead: str = ""
    dataset: str | None = None
    """Shown only while this data set, under this threat, is picked."""


@dataclass
class Table:
    kind: ClassVar[str] = "table"
    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many columns, from the left, hold words."""
    dataset: str | None = None
    budgets: list[float] | None = None
    """The budget of each row, for a table that the picker filters."""
    shown_budget: float | None = None

    @property
    def shown_rows(self) -> list[list[str]]:
        if self.budgets is None:
            return self.rows
        pairs = zip(self.rows, self.budgets, strict=True)
        return [row for row, eps in pairs if eps == self.shown_budget]


@dataclass
class Figure:
    kind: ClassVar[str] = "figure"
    name: str
    caption: str
    png: bytes
    pdf: bytes
    width: int
    """In CSS pixels."""
    dataset: str | None = None


Block = Text | Table | Figure


@dataclass
class Section:
    title: str
    blocks: list[Block]


@dataclass
class Picker:
    dataset: str
    budgets: dict[float, str]
    chosen: float


@dataclass
class Document:
    title: str
    sections: list[Section]
    pickers: list[Picker] = field(default_factory=list)
    colours: dict[str, str] = field(default_factory=dict)
    picker_label: str = "Data set"

    @property
    def blocks(self) -> list[Block]:
        return [block for section in self.sections for block in section.blocks]
