"""Sets the best models in bold. The ranking decides, so a table agrees with the verdict."""

from collections.abc import Mapping, Sequence

from harness.records.schema import WORST_CASE
from harness.reports.document import BestCell
from harness.reports.render.formatting import is_absent
from harness.reports.sections.tables import goal_cell
from harness.reports.view import Row, View, ranked


def winners(ranking: list[Row]) -> list[str]:
    """Return the models of rank 1, or none if all the ranked models tie."""
    rows = ranked(ranking)
    best = [row["model"] for row in rows if row["rank"] == 1]
    return best if len(best) < len(rows) else []


def rows_with_best(view: View, columns: Sequence[Mapping[str, Row]]) -> list[list[str]]:
    """Return a row for each model, given each column's rows of the results by model."""
    rows = {name: [name] for name in view.names}
    for column in columns:
        best = _winners_of_column(view, column)
        for name, cells in rows.items():
            text = goal_cell(column.get(name, {}))
            cells.append(BestCell(text) if name in best else text)
    return [*rows.values()]


def bold_note(view: View) -> str:
    if len(view.names) == 1:
        return ""
    return (
        " Bold marks the best worst case and those that do not differ significantly from it, "
        "unless all tie."
    )


def _winners_of_column(view: View, column: Mapping[str, Row]) -> list[str]:
    """Only the worst case is ranked, since a lead under one attack may be that attack's fault."""
    row = next((row for row in column.values() if row.get("attack") == WORST_CASE), None)
    if row is None:
        return []
    return winners(view.ranking(None if is_absent(row["eps"]) else row["eps"], row["threat"]))
