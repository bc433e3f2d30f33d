"""The data and the charting library that the page's scripts need."""

import math
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import platformdirs
import vl_convert

from harness.core.storage import write_text
from harness.reports.document import BestCell, Chart, Document, Table

_EXPORTS = "window.vegaEmbed = vegaEmbed;"
_DIGITS = 6
"""Charts keep this many significant digits. With fewer, rounding twice would often give a value
on hover that differs from the table's in its last digit."""
_LONG_CELL = 12
"""A column gets more room if a cell has more characters than this, as an interval has."""


def script_data(document: Document) -> dict[str, Any]:
    """Return the data for the scripts, with tables and charts under their block's position."""
    blocks = dict(enumerate(document.blocks))
    return {
        "models": [*document.colours],
        "choices": [vars(choice) for choice in document.choices],
        "tables": {
            i: _by_budget(block)
            for i, block in blocks.items()
            if isinstance(block, Table) and block.row_budgets is not None
        },
        "charts": {i: _compact(block) for i, block in blocks.items() if isinstance(block, Chart)},
    }


def column_classes(table: Table) -> list[str]:
    """Return the CSS classes of each column."""

    def classes(i: int, title: str) -> str:
        applies = {
            "number": i >= table.labels,
            "main": title == table.main,
            "budget": title == "ε" and table.row_budgets is not None,
            "long": any(len(row[i]) > _LONG_CELL for row in table.rows),
        }
        return " ".join(name for name, is_so in applies.items() if is_so)

    return [classes(i, title) for i, title in enumerate(table.header)]


def _by_budget(table: Table) -> list[tuple[float, list[list[Any]]]]:
    """Group a table's rows by budget. A bold cell becomes a list that holds its text."""
    rows: dict[float, list[list[Any]]] = {}
    for row, eps in zip(table.rows, table.row_budgets or (), strict=True):
        rows.setdefault(eps, []).append([[c] if isinstance(c, BestCell) else c for c in row])
    return [*rows.items()]


def _compact(value: Any) -> Any:
    """Convert a chart to JSON values, with short numbers and without empty fields."""
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}") if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [*map(_compact, value)]
    if not is_dataclass(value):
        return value
    values = {f.name: getattr(value, f.name) for f in fields(value) if f.name != "scope"}
    # A budget keeps all its digits, because the scripts compare it with the chosen one.
    return {k: v if k == "eps" else _compact(v) for k, v in values.items() if v is not None}


@cache
def charting_library() -> str:
    """Return Vega-Lite and Vega as one script. Bundling takes seconds, so it is cached."""
    name = f"vega-lite-{version('vl-convert-python')}.js"
    cached = platformdirs.user_cache_path("advharness") / name
    with suppress(OSError):
        return cached.read_text("utf-8")
    script = vl_convert.javascript_bundle(_EXPORTS)
    with suppress(OSError):  # A cache that cannot be written only costs time.
        write_text(cached, script)
    return script
