"""Tables with a row for each model and the best in bold, as papers print them."""

from collections.abc import Iterator

from harness.records.schema import WORST_CASE
from harness.reports.document import ABSENT, BestCell, Table
from harness.reports.render.formatting import percent
from harness.reports.sections.bold import bold_note, rows_with_best, winners
from harness.reports.sections.tables import accuracy_cell, goal_cell, uncertainty_note
from harness.reports.sections.verdict import unranked
from harness.reports.view import Row, View

_MOST_HEADLINE_BUDGETS = 3
"""The headline table shows at most this many budgets. We chose it to fit in a terminal."""


def clean_column(view: View) -> dict[str, Row]:
    return {name: view.clean(name) for name in view.names}


def ranking_table(view: View) -> Iterator[Table]:
    if not view.attacks:
        return
    rows, budgets, is_certified = [], [], bool(_certified_column(view, view.eps))
    has_ranks = len(view.names) > 1
    for eps in view.budgets:
        ranking = view.ranking(eps)
        best = winners(ranking)
        for name, rank in ((row["model"], row["rank"]) for row in ranking):
            worst = view.worst_case(name, eps)
            result = BestCell(goal_cell(worst)) if name in best else goal_cell(worst)
            place = [str(rank or ABSENT)] if has_ranks else []
            cells = [name, *place, result, accuracy_cell(view.clean(name))]
            if is_certified:
                cells.append(percent(view.certified(name, eps).get("accuracy")))
            attack = worst.get("strongest")
            rows.append([*cells, attack if isinstance(attack, str) else ABSENT])
            budgets.append(eps)
    measure = "Target reached" if view.is_targeted else f"{view.robust_measure.capitalize()}"
    certified = ["Certified accuracy"] if is_certified else []
    labels = ["Model", "Rank"] if has_ranks else ["Model"]
    header = [*labels, measure, f"Clean {view.measure}", *certified, "Strongest attack"]
    caption = f"{view.measure.capitalize()} on {view.name}. {view.rule}"
    if view.is_targeted:
        caption = (
            f"Targeted success rate on {view.name}, not counting images of the target class. Lower "
            "is better for the model."
        )
    if has_ranks:
        caption += " A model's rank is 1 plus the number of models that are significantly better."
        caption += _unranked_note(view)
    caption += f" {uncertainty_note(view)}"
    yield Table(view.file("ranking"), caption, header, rows, row_budgets=budgets, main=measure)


def headline(view: View) -> Table:
    """Return the worst case at a few budgets, which is the table that the terminal prints."""
    budgets = view.budgets if view.attacks else []
    if len(budgets) > _MOST_HEADLINE_BUDGETS:
        others = (eps for eps in budgets if eps != view.eps)
        smaller = min(others, key=lambda eps: abs(eps - view.eps / 3))
        budgets = sorted({smaller, view.eps, budgets[-1]})
    header, columns, main = ["Model", "Clean"], [clean_column(view)], ""
    for eps in budgets:
        header.append(f"{'Reached at ' if view.is_targeted else ''}ε = {view.units.long(eps)}")
        columns.append({name: view.worst_case(name, eps) for name in view.names})
        main = header[-1] if eps == view.eps else main
    for eps in budgets or [view.eps]:
        if certified := _certified_column(view, eps):
            header.append(f"Certified at {view.units.short(eps)}")
            columns.append(certified)
    if not budgets:
        caption = f"{view.measure.capitalize()} on {view.images}."
    elif view.is_targeted:
        caption = (
            f"Clean accuracy on {view.images}, and how often any attack reached its target on the "
            f"images of other classes.{_unranked_note(view)}"
        )
    elif view.is_universal or not view.scoring.has_one_class:
        caption = f"{view.measure.capitalize()} on {view.images}. {view.rule}{_unranked_note(view)}"
    else:
        smaller_too = " or a smaller one" if view.models[0].threat.nested else ""
        caption = (
            f"Worst-case accuracy on {view.images}: an image counts only if no attack breaks it at "
            f"that budget{smaller_too}.{_unranked_note(view)}"
        )
    if 0 < len(budgets) < len(view.budgets):
        caption += (
            f" This table has {len(budgets)} of the run's {len(view.budgets)} budgets. The "
            "report's curves and its budget menu have all."
        )
    rows = rows_with_best(view, columns)
    caption += f" {uncertainty_note(view)}"
    return Table(view.file("headline"), caption, header, rows, main=main)


def by_attack(view: View) -> Iterator[Table]:
    """Yield the table with a column for each attack."""
    if not view.attacks:
        return
    rows, budgets, is_certified = [], [], bool(_certified_column(view, view.budgets[-1]))
    for eps in view.budgets:
        columns = [
            {
                name: view.row("robustness", model=name, attack=attack, eps=eps)
                for name in view.names
            }
            for attack in (*view.attacks, WORST_CASE)
        ]
        if is_certified:
            columns.append(_certified_column(view, eps))
        for name, *cells in rows_with_best(view, [clean_column(view), *columns]):
            rows.append([name, view.units.short(eps), *cells])
            budgets.append(eps)
    attacks = [f"{name}†" if view.cumulative_mark(name) else name for name in view.attacks]
    titles, measure = [*attacks, "Worst case"], view.measure.capitalize()
    if view.is_targeted:
        titles = [f"Reached by {name}" for name in (*attacks, "any")]
        measure = "Clean accuracy and targeted success rate"
    if is_certified:
        titles.append("Certified")
    note = view.cumulative_note("An attack marked †")
    caption = f"{measure} on {view.images}.{bold_note(view)} {uncertainty_note(view)}{note}"
    header, main = ["Model", "ε", "Clean", *titles], titles[len(attacks)]
    name = view.file("by-attack")
    yield Table(name, caption, header, rows, 2, budgets, main=main, footnote=note.strip())


def _unranked_note(view: View) -> str:
    """Repeat why any model is unranked, since a table may be read without the verdict."""
    return "".join(f" {sentence}" for sentence in unranked(view, view.ranking(view.eps)))


def _certified_column(view: View, eps: float) -> dict[str, Row]:
    return {name: row for name in view.names if (row := view.certified(name, eps))}
