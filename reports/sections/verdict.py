"""The sentences of the verdict under one threat, which are written from the ranking."""

from collections.abc import Iterator

from harness.analysis.comparison import why_not_alike
from harness.analysis.next_steps import change_command, threat_options
from harness.analysis.tables.ranking import DIFFERENT_SIZES, NOT_ATTACKED
from harness.core.errors import short_list
from harness.core.registry import without_options
from harness.reports.document import Text
from harness.reports.render.formatting import listing, percent
from harness.reports.sections import certificates, task_metrics
from harness.reports.sections.best_detector import best_detector
from harness.reports.sections.threat_model import describe_attack, describe_budget, describe_target
from harness.reports.sections.trust import trust
from harness.reports.view import Row, View, ranked


def verdict(view: View, eps: float) -> list[Text]:
    """Return paragraphs on the result, how far to trust it, the attack, and any detectors."""
    ranking, bounds = view.ranking(eps), [*certificates.sentences(view, eps)]
    if not view.attacks:
        sentences = [clean_only(view, is_certified=bool(bounds)), *bounds]
        sentences += [*task_metrics.sentences(view, eps), *unranked(view, ranking)]
        return [Text(" ".join(sentences), "verdict")]
    texts = [
        Text(
            " ".join(
                [*_outcome(view, eps), *task_metrics.sentences(view, eps), *unranked(view, ranking)]
            ),
            "verdict",
        )
    ]
    if command := _smaller_budgets_command(view, eps):
        texts.append(Text("To learn more, try smaller budgets:", command=command))
    parts = {
        "How far to trust it.": [*bounds, trust(view, eps)],
        "The attack.": [describe_budget(view, eps), *_strongest_attack(view, eps)],
        "Detection.": [*best_detector(view, eps)],
    }
    return texts + [Text(" ".join(part), lead=lead) for lead, part in parts.items() if any(part)]


def clean_only(view: View, *, is_certified: bool = False) -> str:
    figures = _by_model(view.lookup("clean"), "accuracy")
    caveat = "No attack was run." if is_certified else "This run does not measure robustness."
    return f"On {view.name}, the clean {view.measure} is {figures}. {caveat}"


def winner(view: View, rows: list[Row], opening: str = "") -> Iterator[str]:
    """Say which of several ranked models is the most robust, and by how much."""
    if len(rows) > 1:
        yield f"{opening}{most_robust(rows)}."
        if rows[1]["rank"] > 1:
            yield from _difference(view, rows[0])


def most_robust(rows: list[Row]) -> str:
    best = [row["model"] for row in rows if row["rank"] == 1]
    if len(best) == 1:
        return f"{best[0]} is the most robust"
    return f"{listing(best)} tie{' for first place' if len(best) < len(rows) else ''}"


def unranked(view: View, ranking: list[Row]) -> Iterator[str]:
    """Say why each model without a rank has none."""
    by_reason: dict[str, list[str]] = {}
    for row in ranking:
        if not row["rank"] and row["reason"] != NOT_ATTACKED:
            by_reason.setdefault(row["reason"], []).append(row["model"])
    if by_reason.pop(DIFFERENT_SIZES, None):
        first, *others = view.under_each_threat
        pairs = (pair for models in others for pair in zip(first, models, strict=True))
        yield next(filter(None, (why_not_alike(*pair) for pair in pairs)))
    # Each early checkpoint that is near chance would get a sentence with its own accuracy.
    if view.results.manifest.series and len(by_reason) > 2:
        models = short_list(name for names in by_reason.values() for name in names)
        yield f"{models} are not ranked, and the findings say why."
        return
    for reason, names in by_reason.items():
        subject = names[0] if len(names) == 1 else f"Each of {short_list(names)}"
        if len(ranking) > 1:
            yield f"{subject} is not ranked, as {reason}."
        else:
            yield f"Do not rely on the result for {subject}, as {reason}."


def _by_model(rows: list[Row], column: str, most: int = 12) -> str:
    return listing((f"{percent(row[column])} for {row['model']}" for row in rows), most)


def _outcome(view: View, eps: float) -> Iterator[str]:
    rows = ranked(view.ranking(eps))
    worst_cases = [row for name in view.names if (row := view.worst_case(name, eps))]
    where = f"On {view.dataset.name}, under {view.units.label} at ε = {view.units.short(eps)},"
    if view.is_targeted and worst_cases:
        yield (
            f"{where} with {describe_target(view)} as the target, the attack success rate is "
            f"{_by_model(worst_cases, 'reached_rate')}."
        )
        yield from winner(view, rows)
    elif not worst_cases:
        yield clean_only(view)
    elif not rows:
        yield f"{where} the {view.robust_measure} is {_by_model(worst_cases, 'accuracy')}."
    elif len(rows) == 1:
        seeds = view.seed_count(rows[0]["model"])
        mean = f", as a mean over {seeds} training seeds" if seeds > 1 else ""
        yield f"{where} {rows[0]['model']} has {_accuracies(view, rows[0])}{mean}."
    elif not rows[0]["standing"]:
        every = "every model" if len(rows) == len(view.ranking(eps)) else "every ranked model"
        yield f"{where} {every} has a {view.robust_measure} of 0%."
    elif rows[1]["rank"] > 1:
        yield f"{where} {most_robust(rows)}, with {_accuracies(view, rows[0])}."
        yield from _difference(view, rows[0])
    else:
        yield f"{where} {most_robust(rows)}."
        yield from _tie(view, [row for row in rows if row["rank"] == 1])
    if rows and not (rows[0]["standing"] or view.is_targeted):
        yield from _at_smaller_budgets(view, eps)


def _accuracies(view: View, row: Row) -> str:
    clean = percent(view.clean(row["model"])["accuracy"])
    return f"a {view.robust_measure} of {percent(row['standing'])} (clean {view.measure} {clean})"


def _tie(view: View, tied: list[Row]) -> Iterator[str]:
    seeds = min(view.seed_count(row["model"]) for row in tied)
    accuracy = f"{'mean ' if seeds > 1 else ''}{view.robust_measure}"
    best, worst = percent(tied[0]["standing"]), percent(tied[-1]["standing"])
    if best == worst:
        yield f"Each has a {accuracy} of {best}."
        return
    if len(tied) == 2:
        yield f"The {accuracy} is {_by_model(tied, 'standing')}."
    else:
        yield f"Their {accuracy} runs from {worst} to {best}."
    with_seeds = f" and {seeds} training seeds" if seeds > 1 else ""
    yield f"With {view.dataset.evaluated:,} images{with_seeds}, that gap could be chance."


def _difference(view: View, best: Row) -> Iterator[str]:
    """Say how far the winner is ahead of the next model, and what the interval covers."""
    yield (
        f"{best['model']} is {100 * best['lead']:.1f} points ahead of {best['next']} (95% interval "
        f"{100 * best['lead_low']:.1f} to {100 * best['lead_high']:.1f})."
    )
    trained_once = [name for name in (best["model"], best["next"]) if view.seed_count(name) == 1]
    if trained_once:
        subject = trained_once[0] if len(trained_once) == 1 else "Each model"
        yield f"{subject} was trained once, so that interval leaves out the training seed."
    else:
        yield (
            f"The figures are means over {view.seed_count(best['model'])} training seeds, and the "
            "interval allows for their spread."
        )


def _at_smaller_budgets(view: View, eps: float) -> Iterator[str]:
    """Point to the largest smaller budget at which the ranking says something."""
    rankings = {e: ranked(view.ranking(e)) for e in reversed(view.budgets) if e < eps}
    for smaller, rows in rankings.items():
        if any(row["rank"] > 1 for row in rows) or (len(rows) == 1 and rows[0]["standing"]):
            condition = (
                "they clearly differ" if len(rows) > 1 else f"any {view.scoring.unit} is robust"
            )
            yield (
                f"The largest budget at which {condition} is ε = {view.units.short(smaller)}, "
                f"where the {view.robust_measure} is {_by_model(rows, 'standing', 4)}."
            )
            return
    if any(rows[0]["standing"] for rows in rankings.values()):
        yield "They do not clearly differ at any smaller budget of this run."


def _smaller_budgets_command(view: View, eps: float) -> str:
    """Return a command with smaller budgets if no ranked model has a robust image up to `eps`."""
    rows = [row for e in view.budgets if e <= eps for row in ranked(view.ranking(e))]
    if view.is_targeted or not rows or any(row["standing"] for row in rows):
        return ""
    budgets = [view.budgets[0] / divisor for divisor in (8, 4, 2)]
    if view.units.unit == "pixels":
        budgets = sorted({int(budget) for budget in budgets} - {0})
    manifest = view.results.manifest
    options = threat_options(manifest, view.dataset.threat, budgets)
    return change_command(manifest, **options) if budgets else ""


def _strongest_attack(view: View, eps: float) -> Iterator[str]:
    by_method = {without_options(attack): attack for attack in view.strongest_attacks(eps)}
    if attacks := [describe_attack(view, attack) for attack in by_method.values()]:
        subject = "attack was" if len(attacks) == 1 else "attacks were"
        yield f"The strongest {subject} {listing(attacks, 3)}."
