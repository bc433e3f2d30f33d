"""Tables with a row for each model and the best in bold, as papers print them."""

from collections.abc import Iterator, Mapping, Sequence

from harness.records.schema import WORST_CASE
from harness.reports.document import ABSENT, Best, Table
from harness.reports.formatting import percent
from harness.reports.tables import accuracy_cell, goal_cell, uncertainty
from harness.reports.view import Row, View

_MOST_HEADLINE_BUDGETS = 3


def with_best(
    view: View, columns: Sequence[Mapping[str, Row]], ranking: Sequence[Row]
) -> list[list[str]]:
    """Each column has a row of the results for each model. One that is not ranked is never best."""
    ranked = [row["model"] for row in ranking if row["rank"]]

    def merit(row: Row) -> float:
        return float(
            -row["reached_rate"] if isinstance(row.get("target"), str) else row["accuracy"]
        )

    def cell(column: Mapping[str, Row], name: str) -> str:
        rivals = [merit(column[other]) for other in ranked if column.get(other)]
        text = goal_cell(column.get(name, {}))
        is_best = name in ranked and column.get(name) and merit(column[name]) == max(rivals)
        return Best(text) if is_best and len(set(rivals)) > 1 else text

    return [[name, *(cell(column, name) for column in columns)] for name in view.names]


def clean_column(view: View) -> dict[str, Row]:
    return {name: view.clean(name) for name in view.names}


def ranking_table(view: View) -> Iterator[Table]:
    if not view.attacks:
        return
    rows, budgets, proofs = [], [], view.lookup("certified", "model", "eps")
    for eps in view.budgets:
        for place in view.ranking(eps):
            name = place["model"]
            worst = view.worst_case(name, eps)
            kept, attack = goal_cell(worst), worst.get("strongest")
            is_best = place["rank"] == 1 and any(
                (row["rank"] or 0) > 1 for row in view.ranking(eps)
            )
            proved = [percent(proofs.get((name, eps), [{}])[-1].get("accuracy"))] if proofs else []
            words = [
                name,
                attack if isinstance(attack, str) else ABSENT,
                str(place["rank"] or ABSENT),
            ]
            rows.append(
                [*words, accuracy_cell(view.clean(name)), Best(kept) if is_best else kept, *proved]
            )
            budgets.append(eps)
    measure = "Target reached" if view.is_targeted else "Under attack"
    header = ["Model", "Most damage by", "Rank", "Unattacked", measure, *["Proved"] * bool(proofs)]
    caption = (
        f"The share of the images of {view.name} that each model gets right. Models share a rank "
        f"unless the gap between them is more than chance. {uncertainty(view)}"
    )
    yield Table(view.file("ranking"), caption, header, rows, 2, budgets)


def headline(view: View) -> Table:
    budgets = view.budgets if view.attacks else []
    if len(budgets) > _MOST_HEADLINE_BUDGETS:
        smaller = min(budgets, key=lambda eps: abs(eps - view.eps / 3))
        budgets = sorted({smaller, view.eps, budgets[-1]})
    columns = [{name: view.worst_case(name, eps) for name in view.names} for eps in budgets]
    rows = with_best(view, [clean_column(view), *columns], view.ranking(view.eps))
    smaller_too = " and all smaller ones" * view.models[0].threat.nested
    images = f"{view.dataset.evaluated:,} images of {view.name}"
    caption = (
        f"Worst-case accuracy on {images}: an image counts only if it survives every attack at "
        f"that budget{smaller_too}."
    )
    if view.is_targeted:
        caption = (
            f"Clean accuracy on {images}, and how often any attack reached its target on those of "
            "other classes."
        )
    caption = f"{caption if budgets else f'Accuracy on {images}.'} {uncertainty(view)}"
    reached = "Reached at " * view.is_targeted
    header = ["Model", "Clean", *(f"{reached}ε = {view.units.long(eps)}" for eps in budgets)]
    return Table(view.file("headline"), caption, header, rows)


def by_attack(view: View) -> Iterator[Table]:
    if not view.attacks:
        return
    found, proofs = (
        view.lookup("robustness", "model", "attack", "eps"),
        view.lookup("certified", "model", "eps"),
    )
    attacks, rows, budgets = [*view.attacks, WORST_CASE], [], []
    for eps in view.budgets:
        columns = [
            {n: found.get((n, attack, eps), [{}])[0] for n in view.names} for attack in attacks
        ]
        columns += [{n: proofs.get((n, eps), [{}])[-1] for n in view.names}] * bool(proofs)
        own = with_best(view, [clean_column(view), *columns], view.ranking(eps))
        rows += [[name, view.units.short(eps), *cells] for name, *cells in own]
        budgets += [eps] * len(own)

    def title(attack: str) -> str:
        return attack + "†" * any(
            m.is_cumulative(attack) for m in view.models if attack in m.attacks
        )

    header = [
        "Model",
        "ε",
        "Clean",
        *map(title, view.attacks),
        "Worst case",
        *["Proved"] * bool(proofs),
    ]
    measure = (
        "Clean accuracy, and how often the target was reached," if view.is_targeted else "Accuracy"
    )
    note = view.cumulative_note.replace("A cumulative attack", "An attack marked †")
    caption = (
        f"{measure} on {view.dataset.evaluated:,} images of {view.name}. The best is in bold. "
        f"{uncertainty(view)}{note}"
    )
    yield Table(view.file("by-attack"), caption, header, rows, 2, budgets)
